"""Empty outputs, lead-ins without a tool call, and tool calls that repeat earlier turns, in both modes."""

import pytest

from tests.support.fake_chat import ScriptedCompletion
from tests.support.turns import get_model, make_chat_body, run_turn
from tests.turn.chat.helpers import RUN, format_tool_call, run_chat_turn
from turnwright.types.errors import EngineError

LS = [("run", {"cmd": "ls"})]
LEAD_IN = "<think>Hm.</think>Let me look:"


def make_history(*results):
    messages = [{"role": "user", "content": "Go."}]
    for index, result in enumerate(results):
        call = {
            "id": f"c{index}",
            "type": "function",
            "function": {"name": "run", "arguments": '{"cmd":"ls"}'},
        }
        messages.append({"role": "assistant", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": f"c{index}", "content": result})
    return messages


@pytest.mark.parametrize("output", ["<think>Hm.</think>", LEAD_IN])
def test_stall_is_resumed_with_nothing_injected(output):
    result = run_turn(get_model("qwen3"), make_chat_body(RUN), [output, "\n" + format_tool_call(cmd="ls")])
    first, second = result.recorded_requests
    assert (second.text, second.job.min_tokens) == (first.text + output, 1)
    assert result.calls == LS


@pytest.mark.parametrize("second_output", ["", " something else", [EngineError("rejected", "No.")]])
def test_lead_in_is_delivered_unchanged_if_resume_adds_no_call(second_output):
    result = run_turn(get_model("qwen3"), make_chat_body(RUN), [LEAD_IN, second_output])
    assert (result.message, len(result.recorded_requests)) == (("Hm.", "Let me look:", [], "stop"), 2)


def test_empty_output_is_resumed_only_once():
    result = run_turn(get_model("qwen3"), make_chat_body(RUN), ["<think>Hm.</think>", ""])
    assert result.faults == [("empty-reply", "resumed"), ("empty-reply", "reported")]


@pytest.mark.parametrize(
    ("body", "content"),
    [
        (make_chat_body(), "Let me look:"),
        (make_chat_body(RUN, tool_choice="none"), "Let me look:"),
        (make_chat_body(RUN), "Let me look."),
        (make_chat_body(RUN), "```python\nif a:"),
        (make_chat_body(RUN), "word " * 101 + "so:"),
    ],
)
def test_content_that_is_no_lead_in_is_not_resumed(body, content):
    assert len(run_turn(get_model("qwen3"), body, f"<think>Hm.</think>{content}").recorded_requests) == 1
    assert len(run_chat_turn(body, content).recorded_requests) == 1


@pytest.mark.parametrize("streams", [False, True])
def test_chat_mode_retries_lead_in_once_and_accepts_only_a_call(streams):
    second = ScriptedCompletion("Let me look:", calls=[("run", '{"cmd": "ls"}')])
    result = run_chat_turn(make_chat_body(RUN), "Let me look:", second, streams=streams)
    assert result.message == ("", "Let me look:", LS, "tool_calls")
    assert not result.recorded_requests[1].note
    for other in ("Done.", "Again:", ScriptedCompletion("Wel", finish="length")):
        result = run_chat_turn(make_chat_body(RUN), "Let me look:", other, streams=streams)
        assert (result.message, len(result.recorded_requests)) == (("", "Let me look:", [], "stop"), 2)


@pytest.mark.parametrize(
    ("results", "cmd", "is_reported"),
    [("aaa", "ls", True), ("aa", "ls", False), ("aab", "ls", False), ("aaa", "pwd", False)],
)
def test_call_is_reported_if_it_repeats_three_turns_with_equal_results(results, cmd, is_reported):
    body, output = (
        make_chat_body(RUN, messages=make_history(*results)),
        "<think>Hm.</think>" + format_tool_call(cmd=cmd),
    )
    for result in (run_turn(get_model("qwen3"), body, output), run_chat_turn(body, output)):
        assert (("repeated-call", "reported") in result.faults) == is_reported
        assert result.calls == [("run", {"cmd": cmd})]
