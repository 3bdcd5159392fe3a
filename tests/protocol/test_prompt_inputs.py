"""Request fields that have no Chat Completions equivalent reach the prompt, in token mode and chat mode."""

import json

import pytest

from tests.support.conversations import (
    make_assistant_message,
    make_tool_call,
    make_tool_result,
    make_user_message,
)
from turnwright.protocol import chat_completions as chat
from turnwright.protocol import messages
from turnwright.protocol.chat_completions.upstream_request import build_chat_messages, build_optional_fields
from turnwright.protocol.responses import RESPONSES
from turnwright.schema.checking import check_schema
from turnwright.types.request import Image, Message

IMAGE_URL = "https://example.com/a.png"
TASK_HEADER = "Message Type: NEW_TASK\nTask name: /root/review\nSender: /root\nPayload:\n"


def read_messages_request(*entries, **fields):
    return messages.read_request({"messages": [make_user_message(), *entries]} | fields)


def read_agent_message(payload):
    content = [
        {"type": "input_text", "text": TASK_HEADER},
        {"type": "encrypted_content", "encrypted_content": payload},
    ]
    item = {"type": "agent_message", "author": "/root", "recipient": "/root/review", "content": content}
    return RESPONSES.read({"input": [item]}).request


def build_endpoint_messages(request):
    return build_chat_messages(request.messages, (), "")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (None, ("[The tool call failed.]",)),
        ("No such file", ("[The tool call failed.]\nNo such file",)),
        (
            [{"type": "image", "source": {"type": "url", "url": IMAGE_URL}}],
            ("[The tool call failed.]", Image(IMAGE_URL)),
        ),
    ],
)
def test_tool_result_with_is_error_states_the_failure(content, expected):
    tool_use = {"type": "tool_use", "id": "a", "name": "run", "input": {}}
    tool_result = {"type": "tool_result", "tool_use_id": "a", "content": content, "is_error": True}
    request = read_messages_request(make_assistant_message([tool_use]), make_user_message([tool_result]))
    assert request.messages[-1].parts == expected
    assert "[The tool call failed.]" in json.dumps(build_endpoint_messages(request)[-1])


def test_document_title_and_context_precede_its_text():
    source = {"type": "text", "media_type": "text/plain", "data": "Body."}
    document = {"type": "document", "source": source, "title": "Lease", "context": "Expired in May."}
    assert (
        read_messages_request(make_user_message([document])).messages[-1].text
        == "Lease\nExpired in May.\nBody."
    )


def test_tool_input_examples_follow_its_description():
    tool = {"name": "run", "description": "Runs.", "input_schema": {}, "input_examples": [{"cmd": "ls"}]}
    [declared] = read_messages_request(tools=[tool]).tools
    assert declared.declaration["function"]["description"] == 'Runs.\n\nExample arguments:\n{"cmd": "ls"}'


@pytest.mark.parametrize(
    ("keep", "fields", "expected"),
    [
        ("all", {}, True),
        ({"type": "all"}, {}, True),
        ({"type": "thinking_turns", "value": 1}, {}, None),
        ("all", {"thinking": {"type": "disabled"}}, None),
        ("all", {"chat_template_kwargs": {"preserve_thinking": False}}, False),
    ],
)
def test_clear_thinking_edit_sets_keep(keep, fields, expected):
    edits = [{"type": "clear_tool_uses_20250919"}, {"type": "clear_thinking_20251015", "keep": keep}]
    request = read_messages_request(context_management={"edits": edits}, **fields)
    assert request.thinking.keep is expected
    assert (
        build_optional_fields(request, {}).get("chat_template_kwargs", {}).get("preserve_thinking")
        is expected
    )


def test_agent_message_with_plain_payload_is_a_user_message():
    request = read_agent_message("Review a.py.")
    assert request.messages == (Message("user", (f"{TASK_HEADER}Review a.py.",)),)
    assert request.omissions == ()
    assert build_endpoint_messages(request) == [make_user_message(f"{TASK_HEADER}Review a.py.")]


def test_agent_message_with_ciphertext_reports_the_skipped_payload():
    request = read_agent_message("gAAAAAB" + "x_-9" * 30 + "=")
    assert "gAAAAA" not in request.messages[0].text
    assert [fault.kind for fault in request.omissions] == ["skipped-input"]


def test_assistant_refusal_without_content_is_its_text():
    refusal = {"role": "assistant", "content": None, "refusal": "I cannot."}
    assert (
        chat.read_request({"messages": [make_user_message(), refusal, make_user_message()]}).messages[1].text
        == "I cannot."
    )


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ('{"cmd": "l', {"invalid_arguments": '{"cmd": "l'}),
        ("[1]", {"invalid_arguments": "[1]"}),
        ("null", {}),
        ("", {}),
    ],
)
def test_endpoint_history_wraps_arguments_that_are_not_an_object(arguments, expected):
    history = [
        make_user_message(),
        make_assistant_message(calls=[make_tool_call("a", "run", arguments)]),
        make_tool_result("a"),
    ]
    [tool_call] = build_endpoint_messages(chat.read_request({"messages": history}))[1]["tool_calls"]
    assert json.loads(tool_call["function"]["arguments"]) == expected


@pytest.mark.parametrize(("text", "is_valid"), [("12:30", True), ("noon", True), ("at 12:30", False)])
def test_custom_tool_input_is_validated_against_its_regex(text, is_valid):
    grammar = {"type": "grammar", "syntax": "regex", "definition": r"\d\d:\d\d|noon"}
    body = {"input": "When?", "tools": [{"type": "custom", "name": "alarm", "format": grammar}]}
    [tool] = RESPONSES.read(body).request.tools
    assert (check_schema(tool.parameters, "tools").find_violation({"input": text}) is None) == is_valid
