"""Tests of workarounds for stock templates. Each asserts the template's defect, then the corrected prompt."""

import jinja2
import pytest

from tests.support.checkpoints import get_checkpoint
from tests.support.conversations import (
    TOOLS,
    make_assistant_message,
    make_system_message,
    make_tool_call,
    make_tool_result,
    make_user_message,
)
from tests.support.prompts import render_chat_request, render_prompt_text, render_with_transformers

TWO_CALLS = [make_tool_call("a", "now", {}), make_tool_call("b", "read-file", {"path": "x"})]


def render_messages(name, messages, tools=None):
    return render_prompt_text(name, {"messages": messages, "tools": tools})


def is_missing_from_stock_prompt(word, name, messages, tools=None):
    try:
        return word not in render_with_transformers(name, messages, tools)
    except jinja2.TemplateError, TypeError:
        return True


def test_deepseek_v31_declares_tools_in_model_card_format():
    messages = [make_system_message("Be brief."), make_user_message()]
    assert is_missing_from_stock_prompt("The time.", "deepseek-v3.1", messages, TOOLS)
    rendered = render_chat_request("deepseek-v3.1", {"messages": messages, "tools": TOOLS[:1]})
    assert rendered.pieces[1].startswith(
        "Be brief.\n\n## Tools\nYou have access to the following tools:\n\n"
        "### now\nDescription: The time.\n\n"
        'Parameters: {"type": "object", "properties": {}}\n\nIMPORTANT: '
    )
    assert (
        rendered.pieces[2]
        == get_checkpoint("deepseek-v3.1").vocabulary.special_token_ids["<｜tool▁calls▁begin｜>"]
    )


@pytest.mark.parametrize("name", ["qwen3.5", "minimax-m2", "minimax-m3"])
def test_renderer_keeps_additional_system_messages(name):
    messages = [
        make_system_message("One"),
        make_system_message("Two"),
        make_user_message(),
        make_assistant_message("Hi"),
        make_system_message("Late"),
    ]
    assert is_missing_from_stock_prompt("Late", name, messages)
    expected = render_with_transformers(
        name,
        [
            make_system_message("One\n\nTwo"),
            make_user_message(),
            make_assistant_message("Hi"),
            make_user_message("Late"),
        ],
    )
    assert render_messages(name, messages) == expected


def test_deepseek_v31_renders_late_system_message_as_user_message():
    before = [make_system_message("One"), make_user_message(), make_assistant_message("Hi")]
    assert "One\n\nLate" in render_with_transformers("deepseek-v3.1", [*before, make_system_message("Late")])
    expected = render_with_transformers("deepseek-v3.1", [*before, make_user_message("Late")])
    assert render_messages("deepseek-v3.1", [*before, make_system_message("Late")]) == expected


@pytest.mark.parametrize("name", ["qwen3.5", "minimax-m2"])
def test_system_message_in_tool_loop_preserves_reasoning(name):
    before = [make_user_message(), make_assistant_message("", "zebra-41", TWO_CALLS[:1])]
    assert is_missing_from_stock_prompt(
        "zebra-41", name, [*before, make_tool_result("a", "A"), make_user_message("Note")]
    )
    expected = render_with_transformers(name, [*before, make_tool_result("a", "A\n\nNote")])
    assert (
        render_messages(name, [*before, make_tool_result("a", "A"), make_system_message("Note")]) == expected
    )


@pytest.mark.parametrize("name", ["qwen3", "qwen3-coder", "glm-4.7", "minimax-m2"])
def test_renderer_sorts_tool_results_in_call_order(name):
    before, results = (
        [make_user_message(), make_assistant_message(calls=TWO_CALLS)],
        [make_tool_result("a", "A"), make_tool_result("b", "B")],
    )
    expected = render_with_transformers(name, [*before, *results])
    assert render_with_transformers(name, [*before, *reversed(results)]) != expected
    assert render_messages(name, [*before, *reversed(results)]) == expected


@pytest.mark.parametrize("name", ["minimax-m2", "minimax-m3"])
def test_renderer_converts_orphan_tool_result_to_user_message(name):
    assert is_missing_from_stock_prompt(
        "Stray", name, [make_user_message(), make_tool_result("gone", "Stray")]
    )
    assert render_messages(
        name, [make_user_message(), make_tool_result("gone", "Stray")]
    ) == render_with_transformers(name, [make_user_message(), make_user_message("Stray")])


def test_qwen35_history_without_user_message_gets_empty_user_message():
    loop = [make_assistant_message("", "Hm", TWO_CALLS[:1]), make_tool_result("a", "Found")]
    assert is_missing_from_stock_prompt("Found", "qwen3.5", [make_system_message("One"), *loop])
    assert render_messages("qwen3.5", [make_system_message("One"), *loop]) == render_with_transformers(
        "qwen3.5", [make_system_message("One"), make_user_message(""), *loop]
    )


@pytest.mark.parametrize("name", ["qwen3", "qwen3-coder", "deepseek-v3.1"])
def test_renderer_joins_text_parts_for_string_only_template(name):
    multipart = [make_user_message([{"type": "text", "text": "One"}, {"type": "text", "text": "two"}])]
    assert is_missing_from_stock_prompt("One", name, multipart)
    assert render_messages(name, multipart) == render_with_transformers(name, [make_user_message("Onetwo")])


@pytest.mark.parametrize("name", ["qwen3", "glm-5", "minimax-m2"])
def test_renderer_merges_message_tools_with_request_tools(name):
    messages = [
        make_user_message(),
        make_assistant_message("Hi"),
        make_system_message("") | {"tools": TOOLS[1:]},
        make_user_message(),
    ]
    assert is_missing_from_stock_prompt("Reads a file.", name, messages, TOOLS[:1])
    assert render_messages(name, messages, TOOLS[:1]) == render_with_transformers(
        name, [*messages[:2], make_user_message()], TOOLS
    )


@pytest.mark.parametrize("name", ["qwen3-coder", "glm-5", "minimax-m3"])
def test_renderer_wraps_invalid_history_arguments_if_template_requires_object(name):
    def make_messages(arguments):
        return [
            make_user_message(),
            make_assistant_message(calls=[make_tool_call("a", "now", arguments)]),
            make_tool_result("a"),
        ]

    with pytest.raises((jinja2.TemplateError, TypeError)):
        render_with_transformers(name, make_messages('{"cmd": "l'), decode_arguments=False)
    expected = render_with_transformers(name, make_messages({"invalid_arguments": '{"cmd": "l'}))
    assert render_messages(name, make_messages('{"cmd": "l')) == expected


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "glm-4.7", "minimax-m2", "deepseek-v3.1"])
def test_renderer_preserves_content_containing_reasoning_end_marker(name):
    messages = [make_user_message(), make_assistant_message("The tag </think> ends it."), make_user_message()]
    assert is_missing_from_stock_prompt("The tag", name, messages)
    assert "The tag </think> ends it." in render_messages(name, messages)


def test_mistral_history_starting_with_assistant_gets_empty_user_message():
    name, messages = (
        "public/mistralai-Mistral-Nemo-Instruct-2407",
        [make_assistant_message("Welcome."), make_user_message()],
    )
    with pytest.raises(jinja2.TemplateError):
        render_with_transformers(name, messages)
    assert render_messages(name, messages) == render_with_transformers(
        name, [make_user_message(""), *messages]
    )
