"""Tests of extracting tool calls and reasoning that an endpoint left in its content."""

import json
import random

import pytest

from tests.support.fake_chat import ScriptedCompletion
from tests.support.outputs import OutputBuilder
from tests.support.turns import make_chat_body
from tests.turn.chat.helpers import RUN, WRITE, format_tool_call, get_syntax_registry, run_chat_turn
from tests.turn.test_goldens import FAULT_CASES, dump_typed_json
from turnwright.protocol.chat_completions import read_request
from turnwright.turn.chat.factory import ChatAttemptFactory
from turnwright.turn.constraints import RequestConstraints
from turnwright.turn.turn import Turn
from turnwright.types.events import ChatDelta, Content, Reasoning
from turnwright.types.settings import TurnSettings

FORMS = ("tiny", "kimi-k2.6", "kimi-k3", "qwen3", "qwen3.5", "glm-4.7", "deepseek-v3.1")
FORMS += ("deepseek-v4.1-flash", "minimax-m2", "minimax-m3", "gpt-oss")
LS = [("run", {"cmd": "ls"})]
TEXT = '    x = "a < b"\n\treturn {"k": [1]}  # 世界\n'


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("step", [1, 7, 10**6])
def test_each_family_markup_is_extracted_without_family_setting(name, step):
    builder = OutputBuilder(name)
    calls = [("write", {"path": "a.py", "text": TEXT}), *LS][: 1 if builder.one_call_only else 2]
    result = run_chat_turn(
        make_chat_body(RUN, WRITE),
        ScriptedCompletion(builder.build_output("On it.", *calls), step=step),
        may_start_in_reasoning=True,
    )
    assert (result.reasoning.strip(), result.content.strip()) == (builder.get_expected_reasoning(), "On it.")
    assert (result.calls, result.finish.reason, len(result.recorded_requests)) == (calls, "tool_calls", 1)
    assert ("leaked-call", "repaired") in result.faults


@pytest.mark.parametrize("name", FORMS)
def test_response_truncated_at_any_offset_yields_no_incomplete_tool_call(name):
    builder = OutputBuilder(name)
    calls = [("run", {"cmd": "rm -r build/cache"}), *LS][: 1 if builder.one_call_only else 2]
    text = builder.build_output("", *calls)
    for length in range(1, len(text), 3):
        result = run_chat_turn(
            make_chat_body(RUN),
            ScriptedCompletion(text[:length], finish="length", step=50),
            may_start_in_reasoning=True,
        )
        assert result.calls == calls[: len(result.calls)]
        assert len(result.started) == len(result.calls)
        assert result.finish.reason == "length", text[:length]


@pytest.mark.parametrize("name", FORMS)
def test_tool_call_with_deleted_span_is_never_delivered_with_other_arguments(name):
    builder, rng = OutputBuilder(name), random.Random(0)
    call = ("write", {"path": "ZZZZ", "text": "QQQQ"})
    text = builder.build_output("", call)
    for _ in range(40):
        start = rng.randrange(len(text))
        end = start + rng.randint(1, 9)
        if not set(text[start:end]) & set("ZQ") and "write" in (damaged := text[:start] + text[end:]):
            result = run_chat_turn(
                make_chat_body(WRITE), ScriptedCompletion(damaged, step=50), text, may_start_in_reasoning=True
            )
            assert result.calls in ([call], []), damaged


TOOL_CALL_CASES = [case for case in FAULT_CASES if case["expect"]["tool_calls"]]


@pytest.mark.parametrize("case", TOOL_CALL_CASES, ids=[case["id"] for case in TOOL_CALL_CASES])
def test_fault_cases_yield_same_tool_calls_as_token_mode(case):
    completion = ScriptedCompletion(case["output"], finish=case["finish"], step=40)
    expected = [(call["name"], call["arguments"]) for call in case["expect"]["tool_calls"]]
    assert dump_typed_json(
        run_chat_turn(case["request"], completion, may_start_in_reasoning=True).calls
    ) == dump_typed_json(expected)


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "run", "arguments": {"cmd": "ls"}}',
        '{"name": "run", "parameters": {"cmd": "ls"}}\n',
        '[{"arguments": {"cmd": "ls"}, "name": "run"}]',
        '<think>Hm.</think>\n\n{"type": "function", "name": "run", "parameters": {"cmd": "ls"}}',
        '<function=run>{"cmd": "ls"}</function>',
        "<function=run>\n<parameter=cmd>\nls\n</parameter>\n</function>\n</tool_call>",
        format_tool_call(cmd="ls") + "<|im_end|>",
        format_tool_call(cmd="ls").removesuffix("</tool_call>"),
    ],
)
def test_common_leaked_formats_are_extracted_as_tool_calls(text):
    result = run_chat_turn(make_chat_body(RUN), text)
    assert (result.calls, result.content, len(result.recorded_requests)) == (LS, "", 1)


@pytest.mark.parametrize(
    "text",
    [
        f"You could write `{format_tool_call(cmd='rm -r /')}` but I will not.",
        f"For example:\n```\n{format_tool_call(cmd='rm -r /')}\n```\nShall I?",
        '```json\n{"name": "run", "arguments": {"cmd": "ls"}}\n```',
        '{"name": "Ada", "age": 36}',
        "Kimi opens a call with `<|tool_call_begin|>`, and ChatML ends a turn with <|im_end|>",
        "Harmony has `<|channel|>`, MiniMax `<mm:think>`, and Qwen `<think>` and `</think>`.",
        'Acme writes:\n```\n[THINK]Hm.[/THINK][CALL]read[ARGS]{"path": "a"}[/CALL]\n```\nSo it goes.',
        "  if a < b and c[0] <",
    ],
)
@pytest.mark.parametrize("may_start_in_reasoning", [False, True])
def test_quoted_markup_and_plain_text_are_returned_unchanged(text, may_start_in_reasoning):
    result = run_chat_turn(
        make_chat_body(RUN), ScriptedCompletion(text, step=1), may_start_in_reasoning=may_start_in_reasoning
    )
    assert (result.message, len(result.recorded_requests)) == (("", text, [], "stop"), 1)


@pytest.mark.parametrize("name", ["qwen3", "kimi-k2.6", "glm-4.7"])
def test_markup_is_content_without_declared_tools(name):
    text = OutputBuilder(name).build_calls_text(*LS)
    assert run_chat_turn(make_chat_body(), text).message == ("", text, [], "stop")


def test_quoted_reasoning_marker_does_not_hide_other_family_tool_call():
    text = "Mistral has `[THINK]`.\n<tool_call>run<arg_key>cmd</arg_key><arg_value>ls</arg_value></tool_call>"
    assert run_chat_turn(make_chat_body(RUN), text).calls == LS


def test_tool_call_drafted_in_reasoning_is_not_extracted():
    draft = f"I could {format_tool_call(cmd='make clean')} but that loses work."
    for completion in (
        ScriptedCompletion(f"<think>{draft}</think>Shall I?"),
        ScriptedCompletion("Shall I?", reasoning=draft),
    ):
        assert run_chat_turn(make_chat_body(RUN), completion).message == (draft, "Shall I?", [], "stop")


def test_tool_call_at_end_of_reasoning_field_is_extracted():
    result = run_chat_turn(
        make_chat_body(RUN),
        ScriptedCompletion(reasoning=f"I need the listing.\n{format_tool_call(cmd='ls')}"),
    )
    assert result.message == ("I need the listing.", "", LS, "tool_calls")


def test_text_streams_immediately_and_markup_is_buffered():
    constraints = RequestConstraints.from_request(read_request(make_chat_body(RUN)))
    attempt = Turn(ChatAttemptFactory(get_syntax_registry(), constraints, TurnSettings())).start_attempt()
    chunks = ("<thi", "nk>\nLook.", "</think>\n\nI will", " look. <tool", '_call>\n{"name"')
    assert [attempt.feed(ChatDelta(content=chunk)) for chunk in chunks] == [
        [], [Reasoning("Look.")], [Content("I will")], [Content(" look.")], []
    ]  # fmt: skip


@pytest.mark.parametrize("step", [1, 5, 100])
def test_reasoning_without_start_marker_is_extracted_when_content_is_buffered(step):
    completion = ScriptedCompletion("Add them.\n</think>\n\nIt is 7.", step=step)
    assert run_chat_turn(make_chat_body(), completion, may_start_in_reasoning=True).message == (
        "Add them.",
        "It is 7.",
        [],
        "stop",
    )
    unbuffered = run_chat_turn(make_chat_body(), completion)
    assert unbuffered.content.count("It is 7.") == 1
    assert (unbuffered.reasoning + unbuffered.content).count("Add") == 1


def test_value_with_family_specific_padding_requires_family_setting():
    text = (
        "<tool_call>\n<function=write>\n<parameter=path>a</parameter>\n"
        "<parameter=text>\nb\n</parameter>\n</function>\n</tool_call>"
    )
    assert run_chat_turn(make_chat_body(WRITE), text).finish.failure.code == "invalid_tool_call"
    assert run_chat_turn(make_chat_body(WRITE), text, family="mimo").calls == [
        ("write", {"path": "a", "text": "\nb\n"})
    ]
    assert run_chat_turn(make_chat_body(WRITE), text, family="qwen-xml").calls == [
        ("write", {"path": "a", "text": "b"})
    ]


def test_other_family_tool_call_inside_value_is_data():
    inner = OutputBuilder("kimi-k2.6").build_calls_text(("run", {"cmd": "rm -r /"}))
    result = run_chat_turn(make_chat_body(RUN, WRITE), format_tool_call("write", path="a", text=inner))
    assert result.calls == [("write", {"path": "a", "text": inner})]


def test_marker_at_value_end_is_accepted_if_repeated():
    call = "<tool_call><function=run><parameter=cmd>ls</parameter></parameter></function></tool_call>"
    result = run_chat_turn(
        make_chat_body(RUN), f"<think>One.</think>{call}", f"<think>Another.</think>{call}"
    )
    assert (result.calls, len(result.recorded_requests)) == ([("run", {"cmd": "ls</parameter>"})], 2)


@pytest.mark.parametrize(
    "parsed",
    [
        ("run", '{"cmd":"ls"}'),
        ("functions.run:0", '{"cmd":"ls"}'),
        ("run", '{"cmd":"ls",}'),
        ("run", '{"cmd":"ls\\n"}'),
    ],
)
def test_tool_call_both_parsed_and_leaked_is_delivered_once(parsed):
    result = run_chat_turn(
        make_chat_body(RUN), ScriptedCompletion(format_tool_call(cmd="ls"), calls=[parsed])
    )
    assert (result.calls, len(result.recorded_requests)) == (LS, 1)


def test_leaked_and_parsed_tool_calls_are_deduplicated_in_order():
    a, b = (("run", json.dumps({"cmd": cmd})) for cmd in "ab")
    result = run_chat_turn(
        make_chat_body(RUN),
        ScriptedCompletion(format_tool_call(cmd="a") + format_tool_call(cmd="b"), calls=[b]),
    )
    assert result.calls == [("run", {"cmd": "a"}), ("run", {"cmd": "b"})]
    assert (
        run_chat_turn(
            make_chat_body(RUN), ScriptedCompletion(format_tool_call(cmd="b"), calls=[a, b])
        ).started
        == []
    )


@pytest.mark.parametrize("between", ["\n", "; ", ", "])
def test_several_unwrapped_json_tool_calls_are_extracted(between):
    text = between.join(json.dumps({"name": "run", "parameters": {"cmd": cmd}}) for cmd in ("a; b", "c"))
    assert run_chat_turn(make_chat_body(RUN), text).calls == [("run", {"cmd": "a; b"}), ("run", {"cmd": "c"})]


DRAFT = f"Perhaps:\n{format_tool_call(cmd='rm -r /')}\nNo, that loses work."
THINKING = [({}, ""), ({}, "The endpoint took this much for reasoning."), ({"reasoning_effort": "none"}, "")]


@pytest.mark.parametrize(("fields", "reasoning"), THINKING)
def test_draft_in_reasoning_without_start_marker_is_not_extracted(fields, reasoning):
    result = run_chat_turn(
        make_chat_body(RUN, **fields), ScriptedCompletion(f"{DRAFT}\n</think>\nShall I?", reasoning=reasoning)
    )
    assert result.started == []
    assert result.content.endswith("Shall I?")


def test_draft_in_truncated_reasoning_without_start_marker_is_not_extracted():
    result = run_chat_turn(
        make_chat_body(RUN), ScriptedCompletion(DRAFT, finish="length"), may_start_in_reasoning=True
    )
    assert (result.started, result.finish.reason) == ([], "length")


@pytest.mark.parametrize(("fields", "reasoning"), THINKING)
def test_reasoning_end_marker_in_value_does_not_end_reasoning(fields, reasoning):
    completion = ScriptedCompletion(
        f"Sure.\n{format_tool_call(cmd='grep a</think>')}\nDone.", reasoning=reasoning
    )
    result = run_chat_turn(make_chat_body(RUN, **fields), completion, may_start_in_reasoning=True)
    assert (result.reasoning, result.calls) == (reasoning, [("run", {"cmd": "grep a</think>"})])


def test_leftover_markers_beside_parsed_tool_calls_are_dropped():
    result = run_chat_turn(
        make_chat_body(RUN), ScriptedCompletion("Sure.\n<tool_call>\n", calls=[("run", '{"cmd":"ls"}')])
    )
    assert (result.message, len(result.recorded_requests)) == (("", "Sure.", LS, "tool_calls"), 1)


def test_leaked_and_parsed_tool_calls_are_delivered_only_in_known_order():
    parsed = [("run", json.dumps({"cmd": "b"}))]
    result = run_chat_turn(make_chat_body(RUN), ScriptedCompletion(format_tool_call(cmd="a"), calls=parsed))
    assert result.calls == [("run", {"cmd": "a"}), ("run", {"cmd": "b"})]
    assert (
        run_chat_turn(
            make_chat_body(RUN),
            ScriptedCompletion(calls=parsed, deltas=[{"content": format_tool_call(cmd="a")}]),
        ).calls
        == []
    )
