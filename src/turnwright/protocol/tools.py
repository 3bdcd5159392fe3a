"""Normalization of tools and tool calls from any API to the format that templates read."""

import json
from collections.abc import Collection
from typing import Any

import msgspec
from msgspec.structs import replace

from turnwright.protocol import limits
from turnwright.protocol.json_reader import JsonObjectReader, format_value
from turnwright.types.errors import RequestError
from turnwright.types.request import JsonObject, Request, Tool, ToolChoice

_spaced_json = json.JSONEncoder(ensure_ascii=False).encode


def build_function_tool(
    name: str, description: str | None, parameters: JsonObject | None, strict: bool | None
) -> Tool:
    """Build the tool `name` with a Chat Completions declaration, so that all APIs produce the same prompt."""
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return Tool(name, parameters, {"type": "function", "function": remove_nulls(function)}, bool(strict))


def build_object_schema(members: JsonObject, *required: str) -> JsonObject:
    """Build an object schema with the properties `members`, for a built-in tool definition.

    Additional properties are disallowed, because a client would silently ignore a misnamed one.
    """
    return {"type": "object", "properties": members, "required": [*required], "additionalProperties": False}


def build_string_schema(description: str) -> JsonObject:
    return {"type": "string", "description": description}


def remove_nulls(entry: JsonObject) -> JsonObject:
    return {key: value for key, value in entry.items() if value is not None}


def serialize_arguments(arguments: Any) -> str:
    """Return `arguments` as text without validating them, since rejecting history would block the
    conversation.
    """
    if type(arguments) is str:
        return arguments
    return "" if arguments is None else _spaced_json(arguments)


def read_choice_mode(body: JsonObjectReader) -> ToolChoice:
    """Parse OpenAI's `tool_choice` in `body`, if it is a mode string or absent."""
    match body.get("tool_choice"):
        case None:
            return ToolChoice()
        case "auto" | "none" | "required" as mode:
            return ToolChoice(mode)
    raise body.build_type_error(
        "tool_choice", '"auto", "none", "required" or an object that names a function'
    )


def apply_allowed_tools(request: Request, choice: JsonObjectReader, names: Collection[str]) -> Request:
    """Apply OpenAI's `allowed_tools` `choice` to `request`, disallowing every tool that is not in `names`."""
    disallowed = request.tool_choice.disallowed_tools | {
        tool.name for tool in request.all_tools if tool.name not in names
    }
    is_required = choice.get_enum("mode", ("auto", "required"), "auto") == "required"
    return replace(request, tool_choice=ToolChoice("required" if is_required else "auto", None, disallowed))


def check_tool_count(count: int) -> None:
    if count > limits.MAX_TOOLS:
        raise RequestError(
            f"`tools` may have at most {limits.MAX_TOOLS} tools, not {count}. Declare fewer.", "tools"
        )


def validate_tools(request: Request) -> Request:
    """Return `request` without its disallowed tools.

    Raise RequestError if the tools exceed a limit, or if no declared tool satisfies `tool_choice`.
    """
    if disallowed := request.tool_choice.disallowed_tools:
        # A model would call a disallowed tool in its prompt, and then be forced to call an unintended one.
        request = replace(request, tools=tuple(tool for tool in request.tools if tool.name not in disallowed))
    tools = request.all_tools
    check_tool_count(len(tools))
    if len(msgspec.json.encode([tool.parameters for tool in tools])) > limits.MAX_TOOL_SCHEMA_BYTES:
        raise RequestError(
            f"The schemas in `tools` may take at most {limits.MAX_TOOL_SCHEMA_BYTES} bytes. Declare fewer.",
            "tools",
        )
    choice = request.tool_choice
    if choice.mode == "required" and not tools:
        raise RequestError(
            "`tool_choice` requires a tool call, but there is no tool. Declare one in `tools`, or use auto.",
            "tool_choice",
        )
    if choice.name is not None and all(tool.name != choice.name for tool in tools):
        raise RequestError(
            f"`tool_choice` names {format_value(choice.name)}, which is not in `tools`. Declare it there.",
            "tool_choice",
        )
    return request
