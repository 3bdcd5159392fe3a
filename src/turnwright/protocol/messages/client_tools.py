"""Schemas for Anthropic's client-executed tools.

Requests omit them, since Claude was trained on these tools.
"""

from turnwright.protocol.tools import build_function_tool, build_object_schema, build_string_schema
from turnwright.types.request import JsonObject, Tool

_VIEW_RANGE = {
    "type": "array",
    "items": {"type": "integer"},
    "minItems": 2,
    "maxItems": 2,
    "description": "For view: the first and last line, counted from 1. A last line of -1 is the end.",
}
_EDITS = {
    "view_range": _VIEW_RANGE,
    "file_text": build_string_schema("For create: the whole text of the file."),
    "old_str": build_string_schema("For str_replace: the text to replace. It must occur exactly once."),
    "new_str": build_string_schema("For str_replace: the text to put in its place."),
    "insert_line": {"type": "integer", "description": "For insert: the line to insert after; 0 is the top."},
}
_INSERT_TEXT = {"insert_text": build_string_schema("For insert: the text to insert.")}
_COMMANDS = ("view", "create", "str_replace", "insert")
# Before this version an insertion's text went in `new_str`.
_FIRST_WITH_INSERT_TEXT = "20250728"
_FIRST_WITHOUT_UNDO = "20250429"


def build_client_tool(kind: str, name: str) -> Tool | None:
    """Build the tool `name` for the type `kind`, such as `bash_20250124`, or return None for
    an unknown type.
    """
    family, _, version = kind.rpartition("_")
    match family:
        case "bash":
            description = "Runs a command in a bash session, which keeps its state between calls."
            restart = {"type": "boolean", "description": "True starts a new session, and needs no command."}
            schema = build_object_schema(
                {"command": build_string_schema("The command to run."), "restart": restart}
            )
        case "text_editor":
            description = "Views a file or a folder, creates a file, or edits one."
            schema = _build_editor_schema(version)
        case "memory":
            description = (
                "Reads and writes your notes, which are files under /memories and outlast this "
                "conversation. View /memories before you begin a task, and note your progress there."
            )
            schema = _build_memory_schema()
        case _:
            return None
    return build_function_tool(name, description, schema, strict=False)


def _build_editor_schema(version: str) -> JsonObject:
    commands = [*_COMMANDS, *(["undo_edit"] if version < _FIRST_WITHOUT_UNDO else [])]
    older = {"new_str": build_string_schema("For str_replace and insert: the new text.")}
    members = {
        "command": {"type": "string", "enum": commands},
        "path": build_string_schema("The absolute path of the file or folder."),
        **_EDITS,
        **(older if version < _FIRST_WITH_INSERT_TEXT else _INSERT_TEXT),
    }
    return build_object_schema(members, "command", "path")


def _build_memory_schema() -> JsonObject:
    members = {
        "command": {"type": "string", "enum": [*_COMMANDS, "delete", "rename"]},
        "path": build_string_schema("A path under /memories. Every command but rename needs it."),
        **_EDITS,
        **_INSERT_TEXT,
        "old_path": build_string_schema("For rename: the present path."),
        "new_path": build_string_schema("For rename: the new path."),
    }
    return build_object_schema(members, "command")
