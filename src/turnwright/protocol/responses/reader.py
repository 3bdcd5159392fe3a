"""Parsing of a Responses body into a `Request`."""

from msgspec.structs import replace

from turnwright.protocol import limits
from turnwright.protocol.ignored_inputs import IgnoredInputs
from turnwright.protocol.json_reader import JsonObjectReader
from turnwright.protocol.options import (
    read_key,
    read_output_limit,
    read_sampling,
    read_schema_format,
    read_stop,
)
from turnwright.protocol.responses.items import InputItemReader
from turnwright.protocol.responses.tool_registry import ToolRegistry, iter_tool_entries
from turnwright.protocol.thinking import read_template_arguments, read_thinking
from turnwright.protocol.tools import apply_allowed_tools, read_choice_mode, validate_tools
from turnwright.types.request import Request, ResponseFormat, ToolChoice

_STATEFUL_FIELDS = {
    "previous_response_id": "needs the server's store, which is off. Send the full conversation in `input`.",
    "conversation": "is not supported. Use `previous_response_id`, or send the full conversation.",
    "prompt": "is not supported. Send its text in `instructions`.",
    "background": "is not supported. Send a synchronous or streaming request.",
}


def read_request(body: JsonObjectReader, registry: ToolRegistry, omissions: IgnoredInputs) -> Request:
    """Parse `body` into a `Request`, and register every declared tool in `registry`."""
    for key, reason in _STATEFUL_FIELDS.items():
        if body.get(key):
            raise body.build_field_error(key, reason)
    top_logprobs = body.get_int("top_logprobs", 0, limits.MAX_TOP_LOGPROBS)
    has_logprobs = top_logprobs or "message.output_text.logprobs" in body.get_array("include")
    tools, items = registry.register_tools(iter_tool_entries(body)), InputItemReader(registry, omissions)
    messages = items.read_messages(body)
    redeclared = {tool.name for message in messages for tool in message.tools}
    reasoning = body.get_object("reasoning").data | ({"effort": items.effort} if items.effort else {})
    request = Request(
        tools=tuple(tool for tool in tools if tool.name not in redeclared),
        messages=messages,
        tool_choice=replace(_read_tool_choice(body, registry), disallowed_tools=frozenset(items.removed)),
        parallel_calls=body.get_bool("parallel_tool_calls") is not False,
        response_format=_read_format(items.format or body.get_object("text").get_object("format")),
        thinking=read_thinking(JsonObjectReader(body.data | {"reasoning": reasoning})),
        sampling=read_sampling(body),
        max_tokens=read_output_limit(body, "max_output_tokens"),
        stop=read_stop(body, "stop"),
        top_logprobs=(top_logprobs or 0) if has_logprobs else None,
        template_arguments=read_template_arguments(body),
        cache_salt=read_key(body, "cache_salt") or "",
        cache_key=read_key(body, "prompt_cache_key"),
        omissions=omissions.faults,
    )
    if _has_allowed_tools(body):
        choice = body.get_object("tool_choice")
        names = {
            name for reference in iter_tool_entries(choice) for name in registry.resolve_reference(reference)
        }
        request = apply_allowed_tools(request, choice, names)
    return validate_tools(request)


def _has_allowed_tools(body: JsonObjectReader) -> bool:
    choice = body.get("tool_choice")
    return type(choice) is dict and choice.get("type") == "allowed_tools"


def _read_tool_choice(body: JsonObjectReader, registry: ToolRegistry) -> ToolChoice:
    if type(body.get("tool_choice")) is not dict:
        return read_choice_mode(body)
    if _has_allowed_tools(body):
        return ToolChoice()
    choice = body.get_object("tool_choice")
    kind = choice.get_enum("type", ("function", "custom", "shell", "local_shell", "apply_patch"))
    return ToolChoice("required", next(iter(registry.resolve_reference(choice)), kind))


def _read_format(spec: JsonObjectReader) -> ResponseFormat | None:
    match spec.get_enum("type", ("text", "json_object", "json_schema"), None if spec.data else "text"):
        case "json_schema":
            return read_schema_format(spec, spec.get_string("name") or "response")
        case "json_object":
            return ResponseFormat("json_object")
    return None
