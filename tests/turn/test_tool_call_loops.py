"""Tests of tool-call loop detection, and of which calls in a loop are delivered."""

import pytest

from tests.support.outputs import FORMS, OutputBuilder
from tests.support.scripted import encode_output_text
from tests.support.turns import make_chat_body, make_tool, run_turn

BODY = make_chat_body(make_tool("run", cmd="string"))


def make_run_calls(commands):
    return [("run", {"cmd": command}) for command in commands]


@pytest.mark.parametrize("name", [name for name in FORMS if name != "gpt-oss"])
@pytest.mark.parametrize(
    ("generated", "kept"),
    [("A" * 60, "A"), ("ABC" * 50, "ABC"), ("XAB" + "AC" * 54, "XABAC"), ("AEAC" + "P" * 60, "AEACP")],
)
def test_tool_call_loop_is_cancelled_and_first_cycle_is_delivered(name, generated, kept):
    builder = OutputBuilder(name)
    result = run_turn(builder.model, BODY, builder.build_output("", *make_run_calls(generated)))
    assert (result.calls, result.finish.reason) == (make_run_calls(kept), "tool_calls")
    assert result.faults == [("storm", "cancelled")]
    total_token_count = len(
        encode_output_text(builder.model.vocabulary, builder.build_output("", *make_run_calls(generated)))
    )
    assert result.finish.usage.completion_tokens < total_token_count / 3


@pytest.mark.parametrize("generated", ["AA", "ABAB", "1T2T3T", "ABCDEFGH"])
def test_few_repeated_tool_calls_are_delivered_without_fault(generated):
    builder = OutputBuilder("tiny")
    result = run_turn(builder.model, BODY, builder.build_output("", *make_run_calls(generated)))
    assert (result.calls, result.faults) == (make_run_calls(generated), [])


@pytest.mark.parametrize("generated", ["DDDE", "TSTSTSE", "A" * 15])
def test_repeats_below_storm_limit_are_delivered_and_reported(generated):
    builder = OutputBuilder("tiny")
    result = run_turn(builder.model, BODY, builder.build_output("", *make_run_calls(generated)))
    assert result.calls == make_run_calls(generated)
    assert result.faults == [("storm", "reported")]


def test_loop_reaching_max_calls_is_truncated_to_first_cycle():
    builder = OutputBuilder("tiny")
    assert run_turn(
        builder.model, BODY, builder.build_output("", *make_run_calls("X" + "ABCDEFGHIJ" * 14))
    ).calls == make_run_calls("XABCDEFGHIJ")


def test_repeated_long_tool_call_is_not_streamed():
    builder = OutputBuilder("tiny")
    long_calls = make_run_calls(["x" * 3000])
    assert len(run_turn(builder.model, BODY, builder.build_output("", *long_calls * 16)).started) == 1


def test_loop_in_reasoning_or_with_interleaved_text_is_cancelled():
    builder = OutputBuilder("tiny")
    for output in (
        "Hm." + builder.build_calls_text(*make_run_calls("A" * 500)),
        "Hm.</think>" + (builder.build_calls_text(*make_run_calls("A")) + "ok") * 500,
    ):
        result = run_turn(builder.model, BODY, output)
        assert result.calls == make_run_calls("A")
        assert result.finish.usage.completion_tokens < 3000


def test_tool_calls_beyond_default_max_calls_are_cancelled():
    builder = OutputBuilder("tiny")
    calls = make_run_calls(map(str, range(140)))
    assert run_turn(builder.model, BODY, builder.build_output("", *calls[:128])).faults == []
    result = run_turn(builder.model, BODY, builder.build_output("", *calls))
    assert (result.calls, result.faults) == (calls[:128], [("storm", "cancelled")])


def test_storm_repeats_and_max_calls_settings_override_defaults():
    builder = OutputBuilder("tiny", storm_repeats=5, max_calls=6)
    assert run_turn(
        builder.model, BODY, builder.build_output("", *make_run_calls("AAAA"))
    ).calls == make_run_calls("AAAA")
    assert run_turn(
        builder.model, BODY, builder.build_output("", *make_run_calls("ABCDEFGH"))
    ).calls == make_run_calls("ABCDEF")
