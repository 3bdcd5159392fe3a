"""Recognizes a tool call that is written in plain text, in a format other than the model's own."""

import ast
import json
import re
from collections.abc import Collection

_ARGUMENT_KEYS = {"arguments", "parameters", "args", "input"}
_JSON_SEPARATOR = re.compile(r"\s*[,;]?\s*")
_WRAPPER_TAG = r"</?(?:\w+:)?(?:tool_calls?|tool_use|function_calls?)>"
_JSON_WRAPPER = re.compile(rf"\A(?:{_WRAPPER_TAG}|\[TOOL_CALLS\])\s*|\s*{_WRAPPER_TAG}\Z")
_TAGGED_CALL = re.compile(
    rf"""(?:{_WRAPPER_TAG}\s*)*(?:<function=|<(?:function|invoke|tool)\sname=["']|<name>|(?<=[>\n]))
    (?P<name>[\w.:/-]+)["']?\s*[<>].*</[\w:]+>""",
    re.DOTALL | re.VERBOSE,
)
_MISTRAL_CALL = re.compile(r"\[TOOL_CALLS\](?P<name>[\w.:/-]+)\[ARGS\]\{.*\}", re.DOTALL)
_DECODER = json.JSONDecoder()


def is_plain_call(text: str, tool_names: Collection[str]) -> bool:
    """Return whether all of `text` parses as calls that have one of `tool_names` in the name position.

    `run(cmd="ls")` and `{"name": "run", "arguments": {}}` do. `run() returns 0 (on success)` does not.
    """
    text = text.strip()
    if match := _TAGGED_CALL.fullmatch(text) or _MISTRAL_CALL.fullmatch(text):
        return match["name"] in tool_names
    try:
        names = _read_call_names(_JSON_WRAPPER.sub("", text))
    except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
        return False
    return bool(names) and all(name in tool_names for name in names)


def _read_call_names(text: str) -> list[str | None]:
    """Return the tool name of each JSON or Python value in `text`, or None for a value that is no call."""
    try:
        values, position = [], 0
        while position < len(text):
            value, position = _DECODER.raw_decode(text, position)
            values += value if isinstance(value, list) else [value]
            position += len(separator[0]) if (separator := _JSON_SEPARATOR.match(text, position)) else 0
        return [_get_object_name(value) for value in values]
    except json.JSONDecodeError:
        # Backslashes are removed because an invalid escape sequence would print a SyntaxWarning.
        root = ast.parse(re.sub(r"\\.", "_", text), mode="eval").body
        nodes = root.elts if isinstance(root, ast.List) else [root]
        return [_get_python_name(node) for node in nodes]


def _get_python_name(node: ast.expr) -> str | None:
    if isinstance(node, ast.Call):
        return None if node.args else ast.unparse(node.func)
    return _get_object_name(ast.literal_eval(node))


def _get_object_name(value: object) -> str | None:
    if not isinstance(value, dict):
        return None
    if isinstance(value.get("function"), dict):
        return _get_object_name(value["function"])
    name = value.get("name") or value.get("tool") or value.get("function")
    arguments = next((value[key] for key in value if key in _ARGUMENT_KEYS), None)
    is_declaration = isinstance(arguments, dict) and "properties" in arguments
    has_arguments = isinstance(arguments, dict | str) and not is_declaration
    return name if isinstance(name, str) and has_arguments else None
