"""Tests that thinking off on an always-thinking model uses its lowest effort and hides the reasoning."""

import pytest

from tests.models.test_prompt_properties import ALWAYS_THINK
from tests.support.conversations import (
    make_assistant_message,
    make_tool_call,
    make_tool_result,
    make_user_message,
)
from tests.support.outputs import OutputBuilder
from tests.support.prompts import render_prompt_text
from tests.support.scripted import script_outputs
from tests.support.turns import make_chat_body, make_tool, run_turn

pytestmark = pytest.mark.parametrize("name", ALWAYS_THINK)
OFF = {"thinking": {"type": "disabled"}}


def test_thinking_off_renders_lowest_effort_prompt(name):
    lowest = render_prompt_text(name, make_chat_body(reasoning_effort="minimal"))
    assert render_prompt_text(name, make_chat_body(reasoning_effort="none")) == lowest
    assert render_prompt_text(name, make_chat_body(reasoning_effort="high", **OFF)) == lowest
    assert (render_prompt_text(name, make_chat_body()) != lowest) == name.startswith(("glm", "gpt-oss"))


def test_thinking_off_counts_reasoning_tokens_without_sending_them(name):
    builder = OutputBuilder(name)
    shown, hidden = (
        run_turn(builder.model, make_chat_body(**fields), builder.build_output("A title"))
        for fields in ({}, OFF)
    )
    assert (shown.reasoning, hidden.reasoning, hidden.content) == ("Hm.", "", "A title")
    assert hidden.finish.usage.reasoning_tokens == shown.finish.usage.reasoning_tokens > 0


def test_thinking_off_resumes_tool_call_without_sending_reasoning(name):
    builder, expected = OutputBuilder(name), ("read", {"path": "a.py"})
    body = make_chat_body(make_tool("read", path="string"), **OFF)
    body["messages"] = [
        make_user_message(),
        make_assistant_message(calls=[make_tool_call("a", *expected)]),
        make_tool_result("a"),
    ]
    turn_result = run_turn(
        builder.model,
        body,
        script_outputs(builder.build_output("", ("read", {})), builder.build_output("", expected)),
    )
    assert (turn_result.reasoning, turn_result.calls, len(turn_result.faults)) == ("", [expected], 1)
