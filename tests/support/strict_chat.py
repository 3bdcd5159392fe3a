"""Request rules of strict chat endpoints, for `FakeChatEndpoint`. The errors imitate those of real ones."""

import re
from itertools import pairwise

from tests.support.fake_chat import RawHttpResponse


def list_part_types(body, *roles):
    """Return the type of each content part in `body`, optionally only in messages with one of `roles`."""
    messages = [message for message in body["messages"] if not roles or message["role"] in roles]
    return [part["type"] for m in messages if isinstance(m.get("content"), list) for part in m["content"]]


def list_roles(body):
    return [message["role"] for message in body["messages"]]


def list_tool_calls(body):
    return [call for message in body["messages"] for call in message.get("tool_calls") or ()]


def breaks_alternation(body):
    """Return whether Mistral's templates would reject the role order. They skip tool calls and results."""
    messages = body["messages"][list_roles(body)[0] == "system" :]
    roles = [m["role"] for m in messages if m["role"] != "tool" and not m.get("tool_calls")]
    has_user_after_result = ("tool", "user") in pairwise(list_roles(body))
    return has_user_after_result or any(role != ("user", "assistant")[i % 2] for i, role in enumerate(roles))


def get_format_type(body):
    return body.get("response_format", {}).get("type")


# The predicate for a rejected body, the status and the message.
RULES = {
    "text-only": (
        lambda body: "image_url" in list_part_types(body),
        400,
        "this model does not support image input",
    ),
    "no-result-images": (
        lambda body: "image_url" in list_part_types(body, "tool"),
        400,
        "Invalid 'messages[2]'. Image URLs are only allowed for messages with role 'user'.",
    ),
    "no-files": (lambda body: "file" in list_part_types(body), 400, "invalid message format"),
    "system-first": (
        lambda body: bool({"system", "developer"} & set(list_roles(body)[1:])),
        500,
        "Jinja Exception: System message must be at the beginning.",
    ),
    "no-developer": (
        lambda body: "developer" in list_roles(body),
        400,
        "messages[0].role: unknown variant `developer`, expected one of `system`, `user`, `assistant`",
    ),
    "no-system": (lambda body: "system" in list_roles(body), 400, "System role not supported"),
    "user-required": (lambda body: "user" not in list_roles(body), 400, "No user query found in messages."),
    "alternating-roles": (
        breaks_alternation,
        500,
        "After the optional system message, conversation roles must alternate user and assistant roles "
        "except for tool calls and results.",
    ),
    "reasoning-required": (
        lambda body: any(m.get("tool_calls") and "reasoning_content" not in m for m in body["messages"]),
        400,
        "The `reasoning_content` in the thinking mode must be passed back to the API.",
    ),
    "no-reasoning-field": (
        lambda body: any("reasoning" in message for message in body["messages"]),
        400,
        "property 'reasoning' is unsupported",
    ),
    "short-call-ids": (
        lambda body: not all(re.fullmatch("[a-zA-Z0-9]{9}", call["id"]) for call in list_tool_calls(body)),
        400,
        "Tool call id was call_1 but must be a-z, A-Z, 0-9, with a length of 9.",
    ),
    "no-null-content": (
        lambda body: any(message.get("content") is None for message in body["messages"]),
        400,
        "content is required",
    ),
    "no-named-choice": (
        lambda body: isinstance(body.get("tool_choice"), dict),
        400,
        "Invalid tool_choice type: 'object'. Supported string values: none, auto, required",
    ),
    "no-required-choice": (
        lambda body: body.get("tool_choice") == "required",
        400,
        "Thinking mode does not support this tool_choice",
    ),
    "no-json-schema": (
        lambda body: get_format_type(body) == "json_schema",
        400,
        "This response_format type is unavailable now",
    ),
    "no-json-object": (
        lambda body: get_format_type(body) == "json_object",
        400,
        "'response_format.type' must be 'json_schema' or 'text'",
    ),
    "max-tokens-range": (
        lambda body: body.get("max_tokens", 1) > 8192,
        400,
        "Invalid max_tokens value, the valid range of max_tokens is [1, 8192]",
    ),
    "newer-limit-field": (
        lambda body: "max_tokens" in body,
        400,
        "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead.",
    ),
    "no-streamed-tools": (
        lambda body: bool(body.get("stream") and body.get("tools")),
        500,
        "Cannot use tools with stream",
    ),
    "no-stream-options": (lambda body: "stream_options" in body, 400, "Param Incorrect"),
}


def check_rules(names, body):
    """Return the error response of the first rule in `names` that `body` violates, or None."""
    for is_rejected, status, message in map(RULES.get, names):
        if is_rejected(body):
            return RawHttpResponse(status, {"error": {"message": message}})
    return None
