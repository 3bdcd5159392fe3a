"""Detection and cancellation of exact repetition, in both modes."""

import itertools
import random

import pytest

from tests.support.fake_chat import ScriptedCompletion
from tests.support.scripted import LENGTH, encode_output_text
from tests.support.turns import TurnResult, encode_chat_prompt, get_model, make_chat_body, make_tool, run_turn
from tests.turn.chat.helpers import run_chat_turn
from turnwright.protocol.content_blocks import remove_discarded_text
from turnwright.server.store.reasoning import ReasoningCollector
from turnwright.turn.repetition import BLOCK_TOKENS, PeriodicSuffix, RepetitionDetector, find_periodic_suffix
from turnwright.types.generation import EngineCapabilities

WRITE = make_tool("write", text="string")
CALL_START = '<tool_call>\n{"name": "write", "arguments": {"text": "'
CALL_END = '"}}\n</tool_call>\n'
MAX_LOOP_TOKENS = 8192


def count_tokens_until_detection(ids):
    detector = RepetitionDetector()
    blocks = enumerate(itertools.batched(ids, BLOCK_TOKENS, strict=False), 1)
    return next((number * BLOCK_TOKENS for number, block in blocks if detector.add_ids(block)), None)


def run_loop(prefix, period, *later_outputs, **fields):
    """Run a turn whose first attempt generates `prefix`, and then 9,000 tokens that repeat `period`."""
    model = get_model("qwen3")
    loop = itertools.islice(itertools.cycle(encode_output_text(model.vocabulary, period)), 9000)
    script = [[prefix, *loop, LENGTH], *later_outputs]
    return run_turn(model, make_chat_body(WRITE, **fields), script, chunks=lambda: 100)


@pytest.mark.parametrize("start", [0, 1, 511, 700])
@pytest.mark.parametrize("period", [1, 2, 97, 512, 2300])
def test_detector_reports_loop_within_8192_tokens_of_its_start(start, period):
    cycle = random.Random(0).choices(range(1000, 200_000), k=period)
    ids = [*range(start), *itertools.islice(itertools.cycle(cycle), 9000)]
    detected = count_tokens_until_detection(ids)
    assert detected - start <= MAX_LOOP_TOKENS
    assert find_periodic_suffix(ids[:detected]) == PeriodicSuffix(start, period)


def test_detector_accepts_long_runs_that_one_token_interrupts():
    assert count_tokens_until_detection([id for row in range(1, 5) for id in [0] * 7000 + [row]]) is None


def test_reasoning_loop_is_resumed_from_its_start_with_other_sampling_and_not_stored():
    result = run_loop("<think>Nine rows;", " count again", "ok</think>Done.", temperature=0.1)
    first, second = result.recorded_requests
    assert second.text == first.text + "<think>Nine rows;"
    assert second.job.sampler.temperature == 0.7
    assert result.faults == [("repetition", "resumed")]
    assert TurnResult(remove_discarded_text(result.events)).message == ("Nine rows;ok", "Done.", [], "stop")
    collector = ReasoningCollector()
    collector.feed(result.events)
    assert collector.fragments == ["Nine rows;ok"]


def test_second_reasoning_loop_ends_turn_as_truncated():
    result = run_loop("<think>", "ab ")
    assert result.faults[-1] == ("repetition", "cancelled")
    assert result.finish.reason == "length"
    assert result.finish.usage.completion_tokens < 2 * MAX_LOOP_TOKENS


def test_content_loop_is_cancelled_and_keeps_one_copy():
    result = run_loop("<think>Hm.</think>Rows;", " one, two")
    assert result.faults == [("repetition", "cancelled")]
    assert TurnResult(remove_discarded_text(result.events)).message == ("Hm.", "Rows; one, two", [], "length")


def test_file_of_equal_rows_in_arguments_is_delivered():
    output = "<think>Hm.</think>" + CALL_START + "0," * 4500 + CALL_END
    result = run_turn(get_model("qwen3"), make_chat_body(WRITE), output, chunks=lambda: 100)
    assert result.calls == [("write", {"text": "0," * 4500})]


def test_endless_loop_in_arguments_withholds_the_call():
    start = {"tool_calls": [{"index": 0, "function": {"name": "write", "arguments": '{"text": "'}}]}
    loop = itertools.repeat({"tool_calls": [{"index": 0, "function": {"arguments": "!" * 2048}}]}, 300)
    result = run_chat_turn(make_chat_body(WRITE), ScriptedCompletion(deltas=itertools.chain([start], loop)))
    assert (result.calls, result.finish.reason) == ([], "length")
    assert ("repetition", "cancelled") in result.faults


def test_ignore_eos_disables_detection():
    model = get_model("qwen3")
    prompt = encode_chat_prompt(model, make_chat_body(ignore_eos=True))
    [turn] = model.create_turns(prompt, EngineCapabilities(kind="scripted"))
    attempt = turn.start_attempt()
    attempt.feed(encode_output_text(model.vocabulary, "!") * 9000)
    assert attempt.wants_tokens


@pytest.mark.parametrize("streams", [False, True])
def test_chat_mode_retries_reasoning_loop_and_keeps_only_the_retry(streams):
    loop = ScriptedCompletion(deltas=itertools.repeat({"reasoning": "Wait, count again. " * 9}))
    result = run_chat_turn(
        make_chat_body(), loop, ScriptedCompletion("Done.", reasoning="So."), streams=streams
    )
    assert TurnResult(remove_discarded_text(result.events)).message == ("So.", "Done.", [], "stop")
    assert result.faults[0] == ("repetition", "resumed")


@pytest.mark.parametrize("streams", [False, True])
def test_chat_mode_cancels_content_loop_within_8192_deltas(streams):
    deltas = iter([{"content": "!"}] * MAX_LOOP_TOKENS)
    result = run_chat_turn(make_chat_body(), ScriptedCompletion("Hi", deltas=deltas), streams=streams)
    assert TurnResult(remove_discarded_text(result.events)).message == ("", "Hi!", [], "length")
    assert next(deltas)
