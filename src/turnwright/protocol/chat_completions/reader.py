"""Parsing of a Chat Completions body into a `Request`."""

from msgspec.structs import replace

from turnwright.protocol import limits
from turnwright.protocol.attachments import read_attachment
from turnwright.protocol.body_cache import HistoryEntries
from turnwright.protocol.chat_completions.known_fields import KNOWN_FIELDS, reject_unsupported_fields
from turnwright.protocol.chat_completions.vllm_fields import apply_vllm_fields
from turnwright.protocol.custom_input import build_custom_tool, wrap_custom_input
from turnwright.protocol.ignored_inputs import IgnoredInputs
from turnwright.protocol.json_reader import JsonObjectReader
from turnwright.protocol.options import (
    OUTPUT_LIMIT_FIELDS,
    read_key,
    read_output_limit,
    read_sampling,
    read_schema_format,
    read_stop,
)
from turnwright.protocol.thinking import read_template_arguments, read_thinking
from turnwright.protocol.tools import (
    apply_allowed_tools,
    check_tool_count,
    read_choice_mode,
    remove_nulls,
    serialize_arguments,
    validate_tools,
)
from turnwright.types.request import (
    ContentPart,
    Image,
    JsonObject,
    Message,
    Request,
    ResponseFormat,
    Role,
    Tool,
    ToolCall,
    ToolChoice,
)

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
}
_TOOL_TYPES = ("function", "custom")
_PART_TYPES = {
    "system": ("text",),
    "user": ("text", "image_url"),
    "assistant": ("text", "refusal"),
    "tool": ("text", "image_url"),
}


def read_request(body: JsonObject) -> Request:
    """Parse `body`, as returned by `decode_body`, and raise RequestError if it is invalid."""
    fields = JsonObjectReader(body)
    omissions = IgnoredInputs(fields, KNOWN_FIELDS)
    messages = _read_messages(fields, omissions)
    reject_unsupported_fields(fields)
    request = Request(
        messages=messages,
        tools=_read_tools(fields),
        tool_choice=_read_tool_choice(fields),
        parallel_calls=fields.get_bool("parallel_tool_calls") is not False,
        response_format=_read_response_format(fields),
        thinking=read_thinking(fields),
        sampling=read_sampling(fields),
        max_tokens=read_output_limit(fields, *OUTPUT_LIMIT_FIELDS),
        stop=read_stop(fields, "stop"),
        choices=fields.get_int("n", 1, limits.MAX_CHOICES) or 1,
        top_logprobs=_read_top_logprobs(fields),
        template_arguments=read_template_arguments(fields),
        cache_salt=read_key(fields, "cache_salt") or "",
        cache_key=read_key(fields, "prompt_cache_key"),
        omissions=omissions.faults,
    )
    if allowed := _read_allowed_tools(fields):
        request = apply_allowed_tools(
            request, allowed, set(map(_read_tool_name, allowed.iter_objects("tools")))
        )
    return apply_vllm_fields(validate_tools(request), fields)


def read_custom_tool_names(body: JsonObjectReader) -> frozenset[str]:
    """Return the names of the custom tools in `body`, which `read_request` has already validated."""
    owners = [body.data, *[message for message in body.get_array("messages") if "tools" in message]]
    entries = (entry for owner in owners for entry in owner.get("tools") or ())
    return frozenset(entry["custom"]["name"] for entry in entries if entry["type"] == "custom")


def _read_messages(body: JsonObjectReader, omissions: IgnoredInputs) -> tuple[Message, ...]:
    history = body.get_array("messages")
    messages = list(history.messages[: len(history) - 1]) if isinstance(history, HistoryEntries) else []
    entries = list(body.iter_objects("messages", len(messages)))
    if not entries:
        raise body.build_type_error("messages", "an array of one message or more")
    last, omitted_before = entries[-1], omissions.count
    messages += [_read_message(entry, omissions) for entry in entries]
    # A message with an ignored input is not cached, since each response must report it.
    if isinstance(history, HistoryEntries) and omissions.count == omitted_before:
        history.messages = tuple(messages)
    if last.get_bool("partial") or body.get_bool("continue_final_message"):
        if messages[-1].role != "assistant" or messages[-1].calls:
            owner, key = (last, "partial") if last.get("partial") else (body, "continue_final_message")
            raise owner.build_field_error(
                key, "needs the last message to be the assistant's, without tool calls."
            )
        messages[-1] = replace(messages[-1], partial=True)
    elif body.get_bool("add_generation_prompt") is False:
        raise body.build_field_error(
            "add_generation_prompt", "may be false only with `continue_final_message`."
        )
    return tuple(messages)


def _read_message(message: JsonObjectReader, omissions: IgnoredInputs) -> Message:
    role = _ROLES[message.get_enum("role", _ROLES)]
    parts = _read_content(message, role, omissions)
    name = message.get_string("name") or None
    if role == "system":
        return Message(role, parts, name, tools=_read_tools(message))
    if message.get_array("tools"):
        raise message.build_field_error(
            "tools", "is allowed only on a system message. Move it to one, or to the request."
        )
    if role == "assistant":
        if message.get("function_call") is not None:
            raise message.build_field_error("function_call", "is not supported. Use `tool_calls`.")
        reasoning = (
            message.get_string("reasoning_content")
            or message.get_string("reasoning")
            or _read_reasoning_details(message)
        )
        if not parts and (refusal := message.get_string("refusal")):
            parts = (refusal,)
        return Message(
            role, parts, name, reasoning, tuple(map(_read_tool_call, message.iter_objects("tool_calls")))
        )
    if message.get("tool_calls"):
        raise message.build_field_error("tool_calls", "is allowed only on an assistant message.")
    if role == "tool":
        return Message(role, parts, name, call_id=message.get_string("tool_call_id") or None)
    return Message(role, parts, name)


def _read_reasoning_details(message: JsonObjectReader) -> str:
    """Return the text of OpenRouter's `reasoning_details` in `message`, or its summary if
    there is no text.
    """
    details = list(message.iter_objects("reasoning_details"))
    text = "".join(detail.get_string("text") or "" for detail in details)
    return text or "".join(detail.get_string("summary") or "" for detail in details)


def _read_content(message: JsonObjectReader, role: Role, omissions: IgnoredInputs) -> tuple[ContentPart, ...]:
    content = message.get("content")
    if type(content) is str:
        return (content,) if content else ()
    if type(content) is list:
        parts = (_read_part(part, role, omissions) for part in message.iter_objects("content"))
        return tuple(filter(None, parts))
    if content is None and role != "user":
        return ()
    raise message.build_type_error("content", "a string or an array of parts")


def _read_part(part: JsonObjectReader, role: Role, omissions: IgnoredInputs) -> ContentPart:
    if part.require_string("type") not in _PART_TYPES[role]:
        if role == "assistant":
            omissions.record_skipped_input(part)
            return ""
        if role != "system":
            return read_attachment(part)
    kind = part.get_enum("type", _PART_TYPES[role])
    if kind != "image_url":
        return part.require_string(kind)
    if type(url := part.get("image_url")) is str:
        return Image(url)
    return Image(part.get_object("image_url").require_name("url"))


def _read_tool_call(call: JsonObjectReader) -> ToolCall:
    if call.get_enum("type", _TOOL_TYPES, "function") == "custom":
        custom = call.get_object("custom")
        return ToolCall(
            call.get_string("id") or "",
            custom.require_string("name"),
            wrap_custom_input(custom.get_string("input") or ""),
        )
    function = call.get_object("function")
    return ToolCall(
        call.get_string("id") or "",
        function.require_string("name"),
        serialize_arguments(function.get("arguments")),
    )


def _read_tools(owner: JsonObjectReader) -> tuple[Tool, ...]:
    check_tool_count(len(owner.get_array("tools")))
    return tuple(map(_read_tool, owner.iter_objects("tools")))


def _read_tool(entry: JsonObjectReader) -> Tool:
    if entry.get_enum("type", _TOOL_TYPES) == "custom":
        custom = entry.get_object("custom")
        return build_custom_tool(
            custom.require_name(), custom.get_string("description"), custom.get_object("format")
        )
    function = entry.get_object("function")
    function.get_string("description")
    # Clients move `cache_control` between requests, which would change the prompt's prefix.
    declaration = remove_nulls(entry.data | {"function": remove_nulls(function.data), "cache_control": None})
    return Tool(
        function.require_name(),
        function.get_dict("parameters"),
        declaration,
        bool(function.get_bool("strict")),
    )


def _read_tool_choice(body: JsonObjectReader) -> ToolChoice:
    if type(body.get("tool_choice")) is not dict:
        return read_choice_mode(body)
    return (
        ToolChoice()
        if _read_allowed_tools(body)
        else ToolChoice("required", _read_tool_name(body.get_object("tool_choice")))
    )


def _read_allowed_tools(body: JsonObjectReader) -> JsonObjectReader | None:
    choice = body.get("tool_choice")
    if type(choice) is not dict or choice.get("type") != "allowed_tools":
        return None
    return JsonObjectReader(choice.get("allowed_tools"), "tool_choice.allowed_tools")


def _read_tool_name(reference: JsonObjectReader) -> str:
    return reference.get_object(reference.get_enum("type", _TOOL_TYPES, "function")).require_name()


def _read_response_format(body: JsonObjectReader) -> ResponseFormat | None:
    if not body.get_dict("response_format"):
        return None
    spec = body.get_object("response_format")
    kind = spec.get_enum("type", ("text", "json_object", "json_schema"))
    if kind == "text":
        return None
    if kind == "json_schema":
        wrapper = spec.get_object("json_schema")
        return read_schema_format(wrapper, wrapper.get_string("name"))
    if spec.get("schema") is not None:
        return read_schema_format(spec, "response")
    return ResponseFormat("json_object")


def _read_top_logprobs(body: JsonObjectReader) -> int | None:
    top = body.get_int("top_logprobs", 0, limits.MAX_TOP_LOGPROBS)
    if body.get_bool("logprobs"):
        return top or 0
    if top:
        raise body.build_field_error("top_logprobs", "needs `logprobs` to be true.")
    return None
