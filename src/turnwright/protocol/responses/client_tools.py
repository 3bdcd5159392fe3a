"""OpenAI's client-executed tools. The model sees each as a function, and each has its own call item type."""

import msgspec

from turnwright.protocol.json_reader import JsonObjectReader
from turnwright.protocol.tools import (
    build_function_tool,
    build_object_schema,
    build_string_schema,
    remove_nulls,
    serialize_arguments,
)
from turnwright.types.request import JsonObject, Tool

_STRINGS = {"type": "array", "items": {"type": "string"}, "minItems": 1}
_TIMEOUT = {"type": "integer", "description": "The longest that it may take, in milliseconds."}
_SHELL = {
    "commands": _STRINGS | {"description": "The command lines, which are run in order."},
    "timeout_ms": _TIMEOUT,
    "max_output_length": {"type": "integer", "description": "The most characters of output to return."},
}
_LOCAL_SHELL = {
    "command": _STRINGS | {"description": 'The program and its arguments, as in ["bash", "-lc", "ls"].'},
    "working_directory": build_string_schema("The folder to run it in."),
    "env": {"type": "object", "additionalProperties": {"type": "string"}},
    "timeout_ms": _TIMEOUT,
}
_APPLY_PATCH = {
    "type": {"type": "string", "enum": ["create_file", "update_file", "delete_file"]},
    "path": build_string_schema("The file's path."),
    "diff": build_string_schema(
        "For create_file, every line of the file with + before it. For update_file, one or more hunks: "
        "a line @@, then lines that begin with a space (kept), - (removed) or + (added), with three kept "
        "lines around each change. Write no file headers and no line numbers. For delete_file, nothing."
    ),
}
_DESCRIBED = {
    "shell": ("Runs shell commands, and returns their output.", build_object_schema(_SHELL, "commands")),
    "local_shell": ("Runs a program, and returns its output.", build_object_schema(_LOCAL_SHELL, "command")),
    "apply_patch": (
        "Creates, changes or deletes one file.",
        build_object_schema(_APPLY_PATCH, *_APPLY_PATCH),
    ),
    "tool_search": (
        "Finds further tools, which you can then call.",
        build_object_schema({"query": build_string_schema("What the tool should do.")}, "query"),
    ),
}
# For each call item type, the field that contains the arguments.
ARGUMENTS_KEYS = {
    "shell_call": "action",
    "local_shell_call": "action",
    "apply_patch_call": "operation",
    "tool_search_call": "arguments",
}


def build_client_tool(entry: JsonObjectReader) -> Tool | None:
    """Build the function tool for `entry`, or return None for a hosted tool, such as a shell
    in a container.
    """
    kind = entry.require_string("type")
    if kind not in _DESCRIBED or entry.get_object("environment").get("type") not in (None, "local"):
        return None
    description, schema = _DESCRIBED[kind]
    if kind == "tool_search":
        if entry.get("execution") != "client":
            return None
        description, schema = (
            entry.get_string("description") or description,
            entry.get_dict("parameters") or schema,
        )
    return build_function_tool(kind, description, schema, strict=False)


def build_call_item_fields(kind: str, arguments: str) -> JsonObject:
    """Convert `arguments` to the fields of a call item of type `kind`, excluding its ids and status."""
    parsed = msgspec.json.decode(arguments or "{}")
    match kind:
        case "shell_call":
            return {
                "action": parsed | {key: None for key in _SHELL if key not in parsed},
                "environment": None,
            }
        case "local_shell_call":
            return {"action": parsed | {"type": "exec", "env": parsed.get("env") or {}}}
        case "apply_patch_call" if parsed.get("type") == "delete_file":
            return {"operation": remove_nulls(parsed | {"diff": None})}
        case "apply_patch_call":
            return {"operation": parsed}
    return {"arguments": parsed, "execution": "client"}


def read_call_arguments(item: JsonObjectReader) -> str:
    """Convert the call `item` to JSON arguments. This is the inverse of `build_call_item_fields`."""
    kind = item.require_string("type")
    parsed = item.get(ARGUMENTS_KEYS[kind])
    if kind == "tool_search_call" or type(parsed) is not dict:
        return serialize_arguments(parsed)
    if kind == "local_shell_call":
        parsed = parsed | {"type": None, "env": parsed.get("env") or None}
    elif kind == "apply_patch_call":
        parsed = parsed | {"diff": parsed.get("diff") or ""}
    return serialize_arguments(remove_nulls(parsed))


def format_tool_output(item: JsonObjectReader) -> str:
    """Format a `shell_call_output` or `apply_patch_call_output` `item` as the text of a tool result."""
    if item.get("type") == "apply_patch_call_output":
        status = "The patch failed." if item.get("status") == "failed" else "The patch was applied."
        return "\n".join(filter(None, (status, item.get_string("output"))))
    return "\n\n".join(map(_format_command_output, item.iter_objects("output")))


def _format_command_output(output: JsonObjectReader) -> str:
    outcome = output.get_object("outcome")
    exit_status = (
        "Timed out." if outcome.get("type") == "timeout" else f"Exit code: {outcome.get('exit_code')}"
    )
    streams = (f"{name}:\n{text}" for name in ("stdout", "stderr") if (text := output.get_string(name)))
    return "\n".join((exit_status, *streams))
