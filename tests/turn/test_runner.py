"""Tests of `TurnRunner`: cancellation, engine restarts, timeouts and usage."""

import asyncio

import pytest

from tests.support.fake_engines import WaitStep
from tests.support.outputs import OutputBuilder
from tests.support.scripted import ScriptedEngine, get_remaining_output, script_outputs
from tests.support.turns import TurnResult, get_model, make_chat_body, make_tool
from turnwright.backends.runner import TurnRunner
from turnwright.protocol.chat_completions import read_request
from turnwright.types.errors import EngineError
from turnwright.types.events import Logprobs

RUN = make_tool("run", cmd="string", strict=True)
DISCONNECTED = EngineError("unavailable", "The engine dropped the stream.")
REFUSED = EngineError("unavailable", "Connection refused.", reached=False)
STALL = WaitStep(3600)


def start_runner(body, script, *, name="tiny", engine=None, **settings):
    loaded = get_model(name, **settings)
    scripted = ScriptedEngine(loaded.vocabulary, script, **engine or {})
    [turn] = loaded.create_turns(loaded.encode_prompt(read_request(body)), scripted.capabilities)
    result = TurnResult([], scripted.recorded_requests)
    return TurnRunner.from_engine(turn, scripted, result.events.extend), scripted, result


async def run_to_completion(body, script, **options):
    runner, engine, result = start_runner(body, script, **options)
    await asyncio.wait_for(runner.finished, 60)
    assert engine.running == 0
    return result


async def test_turn_continues_without_grammar_after_engine_restart():
    output = OutputBuilder("tiny").build_output("Voilà 🦩.", ("run", {"cmd": "ls"}))
    ids = get_model("tiny").vocabulary.encode_output(get_model("tiny").vocabulary.split(output))
    for offset in (2, 13, len(ids) - 9):
        result = await run_to_completion(
            make_chat_body(RUN), [[*ids[:offset], DISCONNECTED], [REFUSED], ids[offset:]]
        )
        assert result.message == ("Hm.", "Voilà 🦩.", [("run", {"cmd": "ls"})], "tool_calls")
        assert result.faults == [("engine-failure", "resumed")]
        first, _, last = result.recorded_requests
        assert first.job.rule
        assert not last.job.rule
        assert last.ids == first.ids + ids[:offset]
        assert result.finish.usage.completion_tokens == len(ids) + 1


async def test_engine_outage_fails_turn_without_partial_tool_call():
    partial_output = "Hm.</think>Text.<tool_call><function=run><parameter=cmd>rm -r bu"
    result = await run_to_completion(
        make_chat_body(RUN), [[partial_output, DISCONNECTED], [REFUSED]], engine_wait_timeout=0.3
    )
    assert (result.content, result.started, result.finish.failure.code) == ("Text.", [], "engine_unavailable")


async def test_repeated_engine_failures_end_turn():
    result = await run_to_completion(make_chat_body(), [["x", DISCONNECTED]])
    assert result.finish.failure.code == "engine_unavailable"
    assert len(result.recorded_requests) < 12


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (REFUSED, "engine_unavailable"),
        (EngineError("overloaded", "busy"), "engine_overloaded"),
        (EngineError("overflow", "long"), "context_length_exceeded"),
        (EngineError("rejected", "no"), "engine_error"),
    ],
)
async def test_failure_before_first_token_is_reported_without_retry(error, code):
    result = await run_to_completion(make_chat_body(RUN), [[error]])
    assert (result.finish.failure.code, len(result.recorded_requests)) == (code, 1)


async def test_rejected_grammar_is_dropped_and_tool_call_is_still_validated():
    builder = OutputBuilder("tiny")
    outputs = ["", builder.build_output("", ("run", {})), builder.build_output("", ("run", {"cmd": "ls"}))]

    def script(recorded):
        return (
            get_remaining_output(outputs[recorded.number], recorded.text)
            if recorded.number
            else [EngineError("grammar", "bad")]
        )

    result = await run_to_completion(make_chat_body(RUN), script)
    assert result.calls == [("run", {"cmd": "ls"})]
    assert result.faults == [("grammar-failure", "loosened"), ("bad-arguments", "resumed")]


async def test_resume_with_rejected_grammar_injects_missing_key():
    builder = OutputBuilder("tiny")
    invalid, valid = (builder.build_output("", ("run", arguments)) for arguments in ({}, {"cmd": "ls"}))
    result = await run_to_completion(
        make_chat_body(RUN), [invalid, [EngineError("grammar", "bad")], valid.split("cmd>")[1]]
    )
    assert result.recorded_requests[2].text.endswith("<function=run><parameter=cmd>")
    assert result.calls == [("run", {"cmd": "ls"})]


async def test_first_token_and_between_tokens_timeouts_are_independent():
    slow_start = await run_to_completion(
        make_chat_body(), [[WaitStep(0.5), "a</think>b"]], between_tokens_timeout=0.4
    )
    assert slow_start.content == "b"
    for script, setting in (([STALL], "first_token_timeout"), (["a", STALL], "between_tokens_timeout")):
        result = await run_to_completion(make_chat_body(), [script], **{setting: 0.05})
        assert result.finish.failure.code == "engine_timeout"


async def test_stalled_resume_fails_after_resume_timeout():
    invalid = OutputBuilder("tiny").build_output("", ("run", {}))
    result = await run_to_completion(make_chat_body(RUN), [invalid, [STALL]], resume_timeout=0.05)
    assert result.finish.failure.code == "invalid_tool_call"


async def test_paused_runner_reads_no_tokens_and_does_not_time_out():
    runner, engine, result = start_runner(
        make_chat_body(), "</think>" + "x" * 200, between_tokens_timeout=0.3
    )
    while not result.events:
        await asyncio.sleep(0)
    runner.pause()
    await asyncio.sleep(0.7)
    assert engine.written < 10
    runner.unpause()
    await runner.finished
    assert result.message == ("", "x" * 200, [], "stop")


async def test_runner_cancel_stops_engine_request():
    runner, engine, result = start_runner(make_chat_body(), [["a", STALL]])
    while not result.events:
        await asyncio.sleep(0)
    runner.cancel()
    assert (engine.running, engine.disconnect_count, runner.finished.done()) == (0, 1, True)


async def test_stop_string_ends_turn_when_engine_stalls():
    result = await run_to_completion(make_chat_body(stop="END"), [["</think>a END", STALL]])
    assert result.message == ("", "a ", [], "stop")


async def test_usage_takes_prompt_and_cached_tokens_from_first_attempt():
    builder = OutputBuilder("tiny")
    script = script_outputs(
        builder.build_output("", ("run", {})), builder.build_output("", ("run", {"cmd": "ls"}))
    )
    result = await run_to_completion(make_chat_body(RUN), script, engine={"cached_tokens": 7})
    first, second = result.recorded_requests
    assert (result.finish.usage.prompt_tokens, result.finish.usage.cached_tokens) == (len(first.ids), 7)
    assert first.job.routing_key == second.job.routing_key


@pytest.mark.parametrize("name", ["tiny", "kimi-k3", "qwen3", "gpt-oss"])
async def test_logprobs_cover_content_tokens(name):
    result = await run_to_completion(
        make_chat_body(logprobs=True, top_logprobs=2), OutputBuilder(name).build_output("né"), name=name
    )
    tokens = [token for event in result.events if isinstance(event, Logprobs) for token in event.tokens]
    assert b"".join(token.data for token in tokens) == "né".encode()
    assert {len(token.top) for token in tokens} == {2}


async def test_callback_exception_propagates_and_stops_engine():
    loaded = get_model("tiny")
    engine = ScriptedEngine(loaded.vocabulary, "abc")
    [turn] = loaded.create_turns(loaded.encode_prompt(read_request(make_chat_body())), engine.capabilities)
    with pytest.raises(ZeroDivisionError):
        await TurnRunner.from_engine(turn, engine, lambda events: 1 / 0).finished
    assert engine.running == 0
