"""Serialization of a `Request` as a Chat Completions body for a chat endpoint."""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import field
from msgspec.structs import asdict, replace

from turnwright.protocol.options import OUTPUT_LIMIT_FIELDS
from turnwright.protocol.thinking import THINKING_FIELDS
from turnwright.protocol.tools import serialize_arguments
from turnwright.renderer.tool_call_text import to_argument_object
from turnwright.types.errors import RequestError
from turnwright.types.request import Attachment, ContentPart, Image, JsonObject, Message, Request, ToolCall

# These are built from the `Request` only, regardless of the client's values.
_REBUILT_FIELDS = frozenset(
    {"cache_salt", "messages", "model", "n", "stream", "stream_options", "tools", *OUTPUT_LIMIT_FIELDS}
)
_TOOL_FIELDS = frozenset({"tool_choice", "parallel_tool_calls"})
_REBUILT_MESSAGE_FIELDS = ("role", "content", "tools", "tool_calls", "tool_call_id")
_REASONING_KEYS = ("reasoning_content", "reasoning")


class UpstreamMessage(Message, frozen=True):
    """A message with `sent`, the Chat Completions entry whose other fields are forwarded with it."""

    sent: JsonObject = field(default_factory=dict)


class UpstreamToolCall(ToolCall, frozen=True):
    """A tool call with its Chat Completions entry, and the id under which the endpoint generated it."""

    sent: JsonObject = field(default_factory=dict)
    endpoint_id: str = ""


def get_sent_fields(item: Message | ToolCall) -> JsonObject:
    return item.sent if isinstance(item, UpstreamMessage | UpstreamToolCall) else {}


def add_sent_fields[Item: (Message, ToolCall)](item: Item, /, **fields: object) -> Item:
    """Return `item` with `fields` added to its Chat Completions entry."""
    upstream_class: Any = UpstreamMessage if isinstance(item, Message) else UpstreamToolCall
    extended: Item = upstream_class(**asdict(item) | {"sent": get_sent_fields(item) | fields})
    return extended


def attach_sent_entries(messages: Sequence[Message], entries: Sequence[JsonObject]) -> list[Message]:
    """Return `messages` with a Chat Completions client's original `entries`, one for each."""
    attached = []
    for message, entry in zip(messages, entries, strict=True):
        if message.calls:
            calls = zip(message.calls, entry["tool_calls"], strict=True)
            message = replace(message, calls=tuple(add_sent_fields(call, **sent) for call, sent in calls))
        attached.append(add_sent_fields(message, **entry))
    return attached


def validate_endpoint_support(request: Request, sent: JsonObject) -> None:
    if request.return_token_ids:
        raise RequestError(
            "`return_token_ids` requires a token-id engine, but the backend is a chat endpoint.",
            "return_token_ids",
        )
    if request.all_tools and sent.get("stop_token_ids"):
        raise RequestError(
            "`stop_token_ids` cannot be combined with `tools` on a chat endpoint, which does not report "
            "when a stop token truncates a tool call. Remove it.",
            "stop_token_ids",
        )


def build_required_fields(request: Request, sent: JsonObject) -> JsonObject:
    """Build the upstream body for `request`, except `messages`.

    `sent` is a Chat Completions client's original body, whose other fields are forwarded.
    """
    tools = request.all_tools
    excluded = _REBUILT_FIELDS if tools else _REBUILT_FIELDS | _TOOL_FIELDS
    # An endpoint also matches a stop string in reasoning and in arguments, and reports a normal stop.
    if tools or request.thinking.enabled is not False:
        excluded |= {"stop"}
    if type(sent.get("tool_choice")) is dict:
        excluded |= {"tool_choice"}  # It may name a custom tool, or list the allowed ones.
    sampling = {name: value for name, value in asdict(request.sampling).items() if value is not None}
    fields = (
        sampling
        | _build_response_format_field(request)
        | (_build_tool_choice_fields(request) if tools else {})
    )
    if request.top_logprobs is not None:
        fields |= {"logprobs": True} | (
            {"top_logprobs": request.top_logprobs} if request.top_logprobs else {}
        )
    fields |= {key: value for key, value in sent.items() if key not in excluded and value is not None}
    return fields | ({"tools": [tool.declaration for tool in tools]} if tools else {}) | {"stream": True}


def build_optional_fields(request: Request, sent: JsonObject) -> JsonObject:
    """Build the optional upstream fields for `request`, with aliases for several endpoints. Each can be
    dropped if rejected.
    """
    fields: JsonObject = {"stream_options": {"include_usage": True}}
    thinking, arguments = request.thinking, dict(request.template_arguments)
    if THINKING_FIELDS.isdisjoint(key for key, value in sent.items() if value is not None):
        if thinking.enabled is not None:
            arguments |= {"enable_thinking": thinking.enabled, "thinking": thinking.enabled}
        if thinking.keep is not None:
            arguments |= {"preserve_thinking": thinking.keep, "clear_thinking": not thinking.keep}
        if effort := "none" if thinking.enabled is False else thinking.effort:
            fields["reasoning_effort"] = effort
        if arguments:
            fields["chat_template_kwargs"] = arguments
    if request.messages[-1].partial and not sent:
        fields |= {"continue_final_message": True, "add_generation_prompt": False}
    if request.cache_salt:
        fields["cache_salt"] = request.cache_salt
    if request.cache_key and not sent:
        fields["prompt_cache_key"] = request.cache_key
    return fields


def build_chat_messages(
    messages: Sequence[Message], reasoning_fields: Sequence[str], note: str
) -> list[JsonObject]:
    """Convert `messages` to Chat Completions format, appending `note` to the last non-assistant message."""
    entries = [_build_message(message, reasoning_fields) for message in messages]
    # A separate message would violate the role order that many templates require.
    last = next((entry for entry in reversed(entries) if entry["role"] != "assistant"), None)
    if note and last:
        content = last.get("content") or ""
        last["content"] = (
            [*content, _build_text_part(note)] if type(content) is list else f"{content}\n\n{note}"
        )
    return entries


def _build_message(message: Message, reasoning_fields: Sequence[str]) -> JsonObject:
    sent = get_sent_fields(message)
    # The client's own reasoning fields are kept unless they are rewritten: an endpoint may require even "".
    rebuilt = (*_REBUILT_MESSAGE_FIELDS, *(_REASONING_KEYS if message.reasoning and reasoning_fields else ()))
    entry: JsonObject = {"role": sent.get("role", "system") if message.role == "system" else message.role}
    entry |= {key: value for key, value in sent.items() if key not in rebuilt and value is not None}
    if message.parts or not (message.calls and "role" in sent):
        entry["content"] = _build_content(message.parts, sent.get("content"))
    elif "content" in sent:
        entry["content"] = sent["content"] and ""  # Endpoints differ in whether they accept null or "".
    if message.call_id and message.role == "tool":
        entry["tool_call_id"] = message.call_id
    if message.calls:
        entry["tool_calls"] = list(map(_build_tool_call, message.calls))
    for name in reasoning_fields if message.reasoning else ():
        if name == "content":
            text_parts = [_build_text_part(message.text)] if message.text else []
            entry[name] = [
                {"type": "thinking", "thinking": [_build_text_part(message.reasoning)]},
                *text_parts,
            ]
        else:
            entry[name] = message.reasoning
    return entry


def _build_content(parts: Sequence[ContentPart], sent: object) -> str | list[JsonObject]:
    """Serialize `parts`. A part that matches the client's `sent` content keeps its other fields."""
    sent_parts = [part for part in sent if part.get(part["type"]) != ""] if isinstance(sent, list) else []
    if len(sent_parts) != len(parts):
        sent_parts = [{}] * len(parts)
    pairs = list(zip(parts, sent_parts, strict=True))
    is_unchanged = bool(pairs) and all(_is_sent_text(*pair) for pair in pairs)
    if not is_unchanged and all(isinstance(part, str) for part in parts):
        # One string, since Ollama converts each part to a message and drops a tool result's call id.
        return "\n".join(map(str, parts))
    return [_build_part(*pair) for pair in pairs]


def _is_sent_text(part: ContentPart, sent: JsonObject) -> bool:
    return sent.get("type") in ("text", "refusal") and sent[sent["type"]] == part


def _build_part(part: ContentPart, sent: JsonObject) -> JsonObject:
    match part:
        case str():
            return sent if _is_sent_text(part, sent) else _build_text_part(part)
        case Image(url):
            options = sent.get("image_url")
            image = (options if isinstance(options, dict) else {}) | {"url": url}
            return {"type": "image_url", "image_url": image}
        case Attachment(chat_part=chat_part):
            assert chat_part
            return chat_part


def _build_text_part(text: str) -> JsonObject:
    return {"type": "text", "text": text}


def _build_tool_call(call: ToolCall) -> JsonObject:
    """Serialize `call`, converting invalid arguments to an object, since endpoints reject history that has
    them.
    """
    try:
        msgspec.json.decode(call.arguments, type=dict[str, msgspec.Raw])
        arguments = call.arguments
    except msgspec.DecodeError, RecursionError:
        arguments = serialize_arguments(to_argument_object(call))
    sent = {key: value for key, value in get_sent_fields(call).items() if key != "custom"}
    return sent | {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _build_tool_choice_fields(request: Request) -> JsonObject:
    choice = request.tool_choice
    fields: JsonObject = {} if request.parallel_calls else {"parallel_tool_calls": False}
    if choice.name:
        fields["tool_choice"] = {"type": "function", "function": {"name": choice.name}}
    elif choice.mode != "auto":
        fields["tool_choice"] = choice.mode
    return fields


def _build_response_format_field(request: Request) -> JsonObject:
    response_format = request.response_format
    if response_format is None:
        return {}
    schema = {"json_schema": {"name": response_format.name or "response", "schema": response_format.schema}}
    return {
        "response_format": {"type": response_format.kind} | ({} if response_format.schema is None else schema)
    }
