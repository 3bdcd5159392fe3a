"""Tests of the message transformations that families share."""

import hashlib
import re

import pytest

from tests.support.conversations import (
    TOOLS,
    make_assistant_message,
    make_tool_call,
    make_tool_result,
    make_user_message,
)
from tests.support.prompts import render_prompt_text
from turnwright.renderer.conversation import (
    extract_inline_reasoning,
    merge_system_messages,
    sort_tool_results,
)
from turnwright.renderer.thinking import find_nearest_effort
from turnwright.types.request import Image, Message, ToolCall
from turnwright.types.syntax import Block


def build_call_message(*ids):
    return Message("assistant", calls=tuple(ToolCall(call_id, "tool", "{}") for call_id in ids))


def build_tool_results(*ids):
    return [Message("tool", (str(index),), call_id=call_id) for index, call_id in enumerate(ids)]


@pytest.mark.parametrize(
    ("calls", "answered", "order"),
    [("abc", "cab", "120"), ("abc", "ca", "10"), ("ab", "bxa", "012"), ("aba", "baa", "120")],
    ids=["sorted", "one missing", "one unknown", "an id repeated"],
)
def test_tool_results_are_sorted_by_latest_calls(calls, answered, order):
    messages = sort_tool_results(
        [build_call_message(*reversed(calls)), build_call_message(*calls), *build_tool_results(*answered)]
    )
    assert "".join(message.text for message in messages) == order


@pytest.mark.parametrize(
    ("message", "reasoning", "text"),
    [
        (Message("assistant", ("\n<think>\nHm\n</think>\n\nHi </think>",)), "Hm", "Hi </think>"),
        (Message("assistant", ("Say <think>x</think>",)), "", "Say <think>x</think>"),
        (Message("assistant", ("<think>never closed",)), "", "<think>never closed"),
        (Message("assistant", ("<think>x</think>",), reasoning="own"), "own", "<think>x</think>"),
        (Message("user", ("<think>x</think>",)), "", "<think>x</think>"),
    ],
)
def test_reasoning_extraction_requires_complete_leading_block(message, reasoning, text):
    [extracted] = extract_inline_reasoning([message], Block("<think>\n", "\n</think>"))
    assert (extracted.reasoning, extracted.text) == (reasoning, text)


def test_merged_messages_preserve_image_positions():
    image = Image("data:,")
    messages = [build_call_message("a"), Message("tool", ("seen", image)), Message("system", ("note",))]
    assert merge_system_messages(messages, True)[1].parts == ("seen", image, "\n\nnote")


@pytest.mark.parametrize(
    ("effort", "level"),
    [("minimal", "low"), ("medium", "high"), ("HIGH", "high"), ("xhigh", "max"), ("odd", None), (None, None)],
)
def test_effort_maps_to_nearest_supported_level(effort, level):
    assert find_nearest_effort(effort, ("low", "high", "max")) == level


@pytest.mark.parametrize(
    "name", ["Mistral-Small-3.2-24B-Instruct-2506", "mistralai-Mistral-Nemo-Instruct-2407"]
)
def test_mistral_template_accepts_long_call_id_and_user_after_result(name):
    call_id = "call_" + "3f" * 12
    step = [
        make_assistant_message(calls=[make_tool_call(call_id, "now", {})]),
        make_tool_result(call_id, "Noon."),
    ]
    text = render_prompt_text(
        f"public/{name}",
        {"messages": [make_user_message(), *step, make_user_message("Stop.")], "tools": TOOLS},
    )
    assert text.count(hashlib.sha256(call_id.encode()).hexdigest()[:9]) == 2
    assert re.search(r"Noon\..*OK\.</s>.*\[INST\]Stop\.", text, re.DOTALL)


def test_gemma_renders_orphan_tool_result_as_user_message():
    step = [
        make_assistant_message(calls=[make_tool_call("a", "now", {})]),
        make_tool_result("a", "Noon."),
        make_tool_result("b", "Late."),
    ]
    text = render_prompt_text(
        "public/google-gemma-4-31B-it", {"messages": [make_user_message(), *step], "tools": TOOLS}
    )
    assert re.search(r"Noon\..*user\nLate\.", text, re.DOTALL)
