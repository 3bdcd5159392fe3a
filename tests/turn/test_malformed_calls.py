"""Tests of malformed tool calls that resemble a valid tool call or content, and must be resumed."""

import pytest

from tests.support.outputs import OutputBuilder
from tests.support.turns import make_chat_body, make_tool, run_turn

STRINGS = {"type": "array", "items": {"type": "string"}}
BODY = make_chat_body(
    make_tool("ls", [], path="string", all="boolean"),
    make_tool("rm", paths=STRINGS),
    make_tool("write", text="string"),
)
LS = ("ls", {"path": "src", "all": True})
UNDECLARED = ("ls", {"path": "src", "note": "x"})
REMOVE = ("rm", {"paths": ["a", "b"]})
PREFIX = "]<]minimax[>["
K2_HEADER = "<|tool_call_begin|>functions.ls:0<|tool_call_argument_begin|>"
TAGGED = ("tiny", "qwen3.5", "glm-4.7", "kimi-k3", "deepseek-v4.1-flash", "minimax-m2")


@pytest.mark.parametrize(
    ("name", "call", "original", "malformed"),
    [
        ("qwen3", LS, '"arguments"', '"args"'),
        ("qwen3", LS, '"arguments": {"path": "src", "all": true}', '"path": "src"'),
        ("qwen3", REMOVE, '"b"]}}\n</tool_call>', '"b"]'),
        ("qwen3", LS, "<tool_call>", '<tool_call>\n{"name": "ls", "arguments":\n<tool_call>'),
        ("kimi-k2.6", LS, K2_HEADER, K2_HEADER * 2),
        ("kimi-k2.6", LS, "<|tool_call_begin|>", ""),
        ("glm-4.7", LS, "ls<arg_key>", "ls "),
        ("glm-4.7", LS, "</arg_value><arg_key>all</arg_key><arg_value>", "<arg_key>all</arg_key>"),
        ("tiny", LS, "<parameter=all>", "<all>"),
        ("qwen3.5", LS, "<parameter=all>", "<parameter>all>"),
        ("glm-4.5", LS, "all</arg_key>", "all"),
        ("kimi-k3", UNDECLARED, "src<|close|>argument<|sep|>", "src<|close|>argument"),
        ("deepseek-v4.1-flash", UNDECLARED, '"note" string="true"', '"note"'),
        ("minimax-m3", REMOVE, f"a{PREFIX}</item>", "a"),
        ("minimax-m3", REMOVE, f"a{PREFIX}</item>", "a</item>"),
        ("minimax-m3", LS, PREFIX + '<invoke name="ls">', 2 * (PREFIX + '<invoke name="ls">')),
        ("kimi-k2.6", ("write", {"text": "x = 1"}), '"x = 1"', '"""x = 1"""'),
        ("kimi-k2.6", ("write", {"text": "x"}), '"x"', '"print("a\\n")\nprint("b")\n"'),
    ],
)
def test_malformed_tool_call_is_neither_delivered_nor_returned_as_content(name, call, original, malformed):
    builder = OutputBuilder(name, resume="off")
    output = builder.build_output("", call)
    assert original in output
    result = run_turn(builder.model, BODY, output.replace(original, malformed))
    assert (result.calls, result.content, result.finish.reason) == ([], "", "error")


@pytest.mark.parametrize("lines", [20, 200], ids=["held", "streamed"])
@pytest.mark.parametrize("call_is_closed", [True, False])
@pytest.mark.parametrize("name", TAGGED)
def test_resume_starts_before_malformed_end_marker(name, call_is_closed, lines):
    builder, call = OutputBuilder(name), ("write", {"text": "a line of the file\n" * lines + "end"})
    value, end_marker, rest = builder.build_output("", call).rpartition(
        builder.syntax.call.arguments[0].close
    )
    for malformed_marker in ("</text>", end_marker.rstrip().removesuffix("<|sep|>").removesuffix(">")):
        script = [value + malformed_marker + (rest if call_is_closed else ""), end_marker + rest]
        assert run_turn(builder.model, BODY, script, grammar=False).calls == [call]


@pytest.mark.parametrize("name", ["qwen3", "kimi-k2.6", "minimax-m3"])
def test_complete_arguments_without_end_marker_are_delivered_before_next_call(name):
    builder = OutputBuilder(name)
    output = builder.build_output("", LS, REMOVE).replace(builder.syntax.call.close.lstrip("}\n"), "", 1)
    result = run_turn(builder.model, BODY, output)
    assert (result.calls, len(result.recorded_requests)) == ([LS, REMOVE], 1)


@pytest.mark.parametrize(
    ("message", "content", "calls"),
    [
        (
            '<|channel|>commentary to=ls <|constrain|>json<|message|>{"all": true}',
            "",
            [("ls", {"all": True})],
        ),
        (' to=functions.ls json<|message|>{"all": true}', "", [("ls", {"all": True})]),
        ('<|channel|>final json<|message|>{"a": 1}', '{"a": 1}', []),
    ],
)
def test_incomplete_harmony_header_is_parsed(message, content, calls):
    builder = OutputBuilder("gpt-oss")
    output = (
        builder.build_unclosed_reasoning("Hm.")
        + builder.syntax.reasoning.close
        + message
        + "<|call|>" * len(calls)
    )
    result = run_turn(builder.model, BODY, output)
    assert (result.content, result.calls, result.faults) == (
        content,
        calls,
        [("brittle-parse", "repaired")] * len(calls),
    )


@pytest.mark.parametrize("name", ["tiny", "glm-4.7", "minimax-m3"])
def test_value_type_is_inferred_from_declaring_union_branch(name):
    branches = [
        make_tool("", **properties)["function"]["parameters"]
        for properties in ({"text": "string"}, {"x": "integer"})
    ]
    body = make_chat_body(
        {"type": "function", "function": {"name": "act", "parameters": {"oneOf": branches}}}
    )
    builder = OutputBuilder(name)
    for call in (("act", {"text": "12345"}), ("act", {"x": 12345})):
        assert run_turn(builder.model, body, builder.build_output("", call)).calls == [call]
