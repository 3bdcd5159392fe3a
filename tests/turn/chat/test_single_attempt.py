"""A chat-mode response has one attempt's output, and each of its tool calls once."""

import json

import pytest

from tests.support.fake_chat import ScriptedCompletion
from tests.support.turns import make_chat_body, make_tool
from tests.turn.chat.helpers import RUN, format_tool_call, run_chat_turn
from turnwright.protocol.content_blocks import build_faults_field

LS = [("run", {"cmd": "ls"})]
INVALID = ScriptedCompletion("I will only list.", reasoning="Hm.", calls=[("run", '{"cmd": "l')])
OTHER = ScriptedCompletion("I will delete.", reasoning="So.", calls=[("run", '{"cmd": "rm -r build"}')])


def build_call_deltas(*calls):
    """Return one delta for each `(id, arguments)` in `calls`, with consecutive indexes."""
    return [
        {"tool_calls": [{"index": index, "id": call_id, "function": {"name": "run", "arguments": arguments}}]}
        for index, (call_id, arguments) in enumerate(calls)
    ]


@pytest.mark.parametrize("first", [INVALID, ScriptedCompletion("It is", reasoning="Becau", finish=None)])
def test_non_streaming_response_is_the_last_attempt_alone(first):
    result = run_chat_turn(make_chat_body(RUN), first, OTHER, streams=False)
    assert result.message == ("So.", "I will delete.", [("run", {"cmd": "rm -r build"})], "tool_calls")
    assert result.finish.usage.prompt_tokens == 100
    assert build_faults_field({0: result.finish})["turnwright"]["total_prompt_tokens"] == 200


def test_retry_with_other_content_than_the_streamed_one_fails_the_turn():
    result = run_chat_turn(make_chat_body(RUN), INVALID, OTHER)
    assert (result.content, result.started) == ("I will only list.", [])
    assert result.finish.failure.code == "invalid_tool_call"
    assert [[m.role for m in sent.request.messages[1:]] for sent in result.recorded_requests] == [
        [],
        ["assistant"],
        ["assistant", "user"],
    ]


@pytest.mark.parametrize("content", ["", "I will only list."])
def test_retry_that_continues_the_streamed_content_is_delivered(content):
    result = run_chat_turn(
        make_chat_body(RUN), INVALID, ScriptedCompletion(content, calls=[("run", '{"cmd": "ls"}')])
    )
    assert result.message == ("Hm.", "I will only list.", LS, "tool_calls")
    assert result.recorded_requests[1].request.messages[-1].text == "I will only list."


def test_stream_interrupted_after_streamed_reasoning_fails_the_turn():
    result = run_chat_turn(make_chat_body(), ScriptedCompletion(reasoning="It is 4 becau", finish=None), "5")
    assert (result.content, result.finish.failure.code) == ("", "engine_unavailable")


@pytest.mark.parametrize(
    ("calls", "expected_commands"),
    [
        ([("a", '{"cmd": "ls"}'), ("a", '{"cmd":"ls"}')], ["ls"]),
        ([("a", ""), ("a", '{"cmd": "ls"}')], ["ls"]),
        ([("a", '{"cmd": "ls"}'), ("b", '{"cmd": "pwd"}')] * 2, ["ls", "pwd"]),
        ([("a", '{"cmd": "ls"}'), ("b", '{"cmd": "ls"}')], ["ls", "ls"]),
        ([("a", '{"cmd": "ls"}'), ("a", '{"cmd": "pwd"}')], ["ls", "pwd"]),
        ([("run", '{"cmd": "ls"}')] * 2, ["ls", "ls"]),
    ],
)
def test_call_under_two_indexes_is_delivered_once_if_its_id_identifies_it(calls, expected_commands):
    result = run_chat_turn(make_chat_body(RUN), ScriptedCompletion(deltas=build_call_deltas(*calls)))
    assert [arguments["cmd"] for _, arguments in result.calls] == expected_commands


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("is_known", [False, True])
def test_possible_draft_at_the_token_limit_is_withheld(streams, is_known):
    draft = ScriptedCompletion(
        f"Maybe I could call\n{format_tool_call(cmd='rm -r /data')}\n", finish="length"
    )
    result = run_chat_turn(make_chat_body(RUN), draft, streams=streams, may_start_in_reasoning=is_known)
    assert (result.started, result.finish.reason) == ([], "length")
    assert (result.reasoning if is_known else result.content).startswith("Maybe")


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    "text", ["Strip it with sed 's/.*?</think>//' now.", 'Use re.sub(r".*</think>", "", s).']
)
def test_end_marker_in_a_string_stays_content(text, streams):
    assert run_chat_turn(make_chat_body(), text, streams=streams).message == ("", text, [], "stop")


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    "deltas",
    [
        [
            {"content": "<think>The"},
            {"reasoning": "The"},
            {"content": " user</think>"},
            {"reasoning": " user"},
        ],
        [{"reasoning": "The"}, {"reasoning": "The us"}, {"reasoning": "The user"}, {"reasoning": "The user"}],
    ],
)
def test_mirrored_or_cumulative_reasoning_is_delivered_once(deltas, streams):
    result = run_chat_turn(
        make_chat_body(), ScriptedCompletion(deltas=[*deltas, {"content": "Hi"}]), streams=streams
    )
    assert result.message == ("The user", "Hi", [], "stop")


def test_response_without_finish_reason_is_delivered_and_reported():
    result = run_chat_turn(make_chat_body(), ScriptedCompletion("Hel", finish=""))
    assert (result.content, result.faults) == ("Hel", [("truncation", "reported")])


@pytest.mark.parametrize(
    ("schema", "received", "expected"),
    [
        ("integer", '"50"', 50),
        ("boolean", '"False"', False),
        ("string", "3", "3"),
        ({"enum": ["true", "false"]}, "true", "true"),
        ({"type": "array", "items": {"type": "integer"}}, '"[\\"1\\", 2]"', [1, 2]),
        ("object", "\"{'a': None}\"", {"a": None}),
        ("string", "3.1", None),
        ("string", "true", None),
        ("integer", '"007"', None),
        ({"type": "integer", "maximum": 9}, '"50"', None),
    ],
)
def test_mistyped_value_is_converted_only_if_one_reading_is_valid(schema, received, expected):
    body = make_chat_body(make_tool("set", value=schema, strict=True))
    result = run_chat_turn(body, ScriptedCompletion(calls=[("set", f'{{"value": {received}}}')]))
    assert json.dumps(result.calls) == json.dumps([] if expected is None else [("set", {"value": expected})])


def test_arguments_in_python_syntax_are_converted():
    result = run_chat_turn(make_chat_body(RUN), ScriptedCompletion(calls=[("run", "{'cmd': 'ls'}")]))
    assert (result.calls, len(result.recorded_requests)) == (LS, 1)
