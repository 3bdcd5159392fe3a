"""Tests that Kimi's tolerated markers parse like the canonical ones, without a resume."""

import pytest

from tests.support.turns import get_model, make_chat_body, make_tool, run_turn

K3 = (
    "Hm.<|close|>think<|sep|><|open|>response<|sep|>Go.<|close|>response<|sep|><|open|>tools<|sep|>"
    '<|open|>call tool="a:b.c" index="1"<|sep|><|open|>json type="object"<|sep|>{"n": 1}<|close|>json<|sep|>'
    "<|close|>call<|sep|><|close|>tools<|sep|><|close|>message<|sep|>"
)
K2 = (
    "Hm.</think>Go.<|tool_calls_section_begin|><|tool_call_begin|>functions.a:b.c:0"
    '<|tool_call_argument_begin|>{"n": 1}<|tool_call_end|><|tool_calls_section_end|>'
)


@pytest.mark.parametrize(
    ("name", "output", "called"),
    [
        ("kimi-k3", K3, "a:b.c"),
        ("kimi-k3", K3.replace("think<|sep|>", "think"), "a:b.c"),
        ("kimi-k3", K3.replace(' index="1"', ""), "a:b.c"),
        ("kimi-k3", "<|open|>think<|sep|>" + K3, "a:b.c"),
        ("kimi-k2.6", K2, "a:b.c"),
        ("kimi-k2.6", K2.replace("functions.", ""), "a:b.c"),
        ("kimi-k2.6", K2.replace("a:b.c:0", "a-b"), "a-b"),
        ("kimi-k2.6", K2.replace("calls_section", "call_section"), "a:b.c"),
        ("kimi-k2.6", K2 + "[EOS]", "a:b.c"),
    ],
)
def test_kimi_parser_with_tolerated_marker_returns_same_message(name, output, called):
    turn_result = run_turn(get_model(name), make_chat_body(make_tool(called, n="integer")), output)
    assert turn_result.message == ("Hm.", "Go.", [(called, {"n": 1})], "tool_calls")
    assert len(turn_result.recorded_requests) == 1


def test_k2_parser_treats_singular_section_marker_without_tool_call_as_content():
    turn_result = run_turn(
        get_model("kimi-k2.6"),
        make_chat_body(make_tool("f")),
        "</think>Write <|tool_call_section_begin|> there.",
    )
    assert turn_result.content == "Write <|tool_call_section_begin|> there."
