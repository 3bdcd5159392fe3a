"""Custom tools, whose input is raw text. The model sees each as a function with one string argument."""

import json
import re

from msgspec.structs import replace

from turnwright.protocol.body import replace_lone_surrogates
from turnwright.protocol.json_reader import JsonObjectReader
from turnwright.protocol.tools import build_function_tool, serialize_arguments
from turnwright.types.request import JsonObject, Tool

_INPUT_SCHEMA: JsonObject = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}

_INPUT_PREFIX = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_MAX_PREFIX_CHARACTERS = 64
# Complete characters of a JSON string. A high surrogate matches only once the following character is known.
_CHARACTERS = re.compile(
    r"""(?: [^"\\]++ | \\[^u] | \\u(?![dD][89abAB])\w{4}
          | \\u[dD][89abAB]\w\w (?: \\u[dD][c-fC-F]\w\w | (?= [^\\] | \\[^u] | \\u\w{4} ) ) )*+""",
    re.VERBOSE,
)


def build_custom_tool(name: str, description: str | None, spec: JsonObjectReader) -> Tool:
    """Build the function tool for a custom tool. `spec` is its `format` field.

    Chat Completions nests the grammar one level deeper than Responses does.
    """
    if spec.get_enum("type", ("text", "grammar"), "text") == "text":
        return build_function_tool(name, description, _INPUT_SCHEMA, strict=False)
    grammar = spec.get_object("grammar") if spec.get("grammar") else spec
    syntax, definition = grammar.require_string("syntax"), grammar.require_string("definition")
    rule = f"`input` must follow this {syntax} grammar:\n{definition}"
    tool = build_function_tool(
        name, "\n\n".join(filter(None, (description, rule))), _INPUT_SCHEMA, strict=False
    )
    if syntax != "regex":
        return tool
    # Tool calls are validated against `parameters`. A `pattern` is unanchored, and a grammar is not.
    properties = {"input": {"type": "string", "pattern": f"^(?:{definition})$"}}
    return replace(tool, parameters=_INPUT_SCHEMA | {"properties": properties})


def wrap_custom_input(text: str) -> str:
    return serialize_arguments({"input": text})


def extract_custom_input(arguments: str) -> str:
    """Return the `input` string in the JSON `arguments`.

    Any other JSON, which only an unvalidated tool call can have, is returned unchanged.
    """
    match json.loads(arguments or "{}"):
        case {"input": str(text)}:
            return replace_lone_surrogates(text)
    return arguments


class CustomInputDecoder:
    """An incremental decoder of the `input` string in streamed JSON arguments. It runs in linear time."""

    def __init__(self) -> None:
        self.sent_characters = 0
        self._pending = ""
        self._opened = False
        self._is_done = False

    def feed(self, fragment: str) -> str:
        if self._is_done:
            return ""
        self._pending += fragment
        if not self._opened:
            prefix = _INPUT_PREFIX.match(self._pending)
            if prefix is None:
                self._is_done = len(self._pending) > _MAX_PREFIX_CHARACTERS
                return ""
            self._opened = True
            self._pending = self._pending[prefix.end() :]
        complete = _CHARACTERS.match(self._pending)
        end = complete.end() if complete else 0
        text = replace_lone_surrogates(json.loads(f'"{self._pending[:end]}"'))
        self._pending = self._pending[end:]
        self._is_done = self._pending.startswith('"')
        self.sent_characters += len(text)
        return text
