"""The TypeScript-like tool declarations that K2.5 and K2.6 were trained on.

The checkpoint's template cannot render them: the vendor's tokenizer class computes the text and passes it as
a variable. It must match exactly, so its quirks are reproduced: names and strings are never escaped,
constants use Python syntax, and `interface` also declares non-object types.
"""

import json
from typing import Any

from turnwright.types.request import JsonObject

_INDENT = "  "
_LISTED_TYPES = {
    "string": "string",
    "number": "number",
    "integer": "number",
    "boolean": "boolean",
    "null": "null",
    "object": "{}",
    "array": "Array<any>",
}
_SHOWN_CONSTRAINTS = {
    "array": ("maxItems", "minItems"),
    "string": ("maxLength", "minLength", "pattern"),
    "number": ("maximum", "minimum"),
    "integer": ("maximum", "minimum"),
}
_ENUM_CLASSES: dict[str, type | tuple[type, ...]] = {
    "string": str,
    "number": (int, float),
    "integer": int,
    "boolean": bool,
}


class _UnsupportedSchemaError(Exception):
    """The schema cannot be expressed in the TypeScript notation."""


def render_typescript(declarations: list[JsonObject]) -> str | None:
    """Return the text for the key-sorted `declarations`, or None if any schema is unsupported.

    A tool `read` with a required string `path` is `type read = (_: {\\n  path: string\\n}) => any;`.
    """
    try:
        functions = [_FunctionWriter(entry["function"]).render_function() for entry in declarations]
    except _UnsupportedSchemaError:
        return None
    return "# Tools\n\n## functions\nnamespace functions {\n" + "\n".join(functions) + "\n}\n"


class _FunctionWriter:
    """The renderer of one function. A `$ref` resolves only to a definition that was already visited."""

    def __init__(self, function: JsonObject) -> None:
        self._function = function
        self._definitions: JsonObject = {}
        self._refers_to_root = False

    def render_function(self) -> str:
        root = _get_keyword(self._function, "parameters", dict) or {}
        fields, extra = self._render_fields(root, _INDENT)
        lines = []
        if self._refers_to_root:
            arguments = "parameters"
            lines.append("interface parameters " + _wrap_in_braces(list(fields.values()), ""))
        else:
            arguments = _wrap_in_braces(_sort_required_first(root, fields) + extra, "")
        # Iterate over a copy, since definitions nested inside these get no interface.
        for name, schema in list(self._definitions.items()):
            if not isinstance(schema, dict):
                raise _UnsupportedSchemaError
            lines.append(f"{_render_description(schema, '')}interface {name} {self._render_type(schema, '')}")
        name = self._function["name"]
        lines.append(f"{_render_description(self._function, '')}type {name} = (_: {arguments}) => any;")
        return "\n".join(lines)

    def _render_type(self, schema: Any, indent: str) -> str:
        if schema is False:
            return "null"
        if schema is True or schema == {}:
            return "any"
        if not isinstance(schema, dict):
            raise _UnsupportedSchemaError
        if "$ref" in schema:
            return self._render_reference(schema["$ref"])
        if "anyOf" in schema:
            return " | ".join(self._render_type(branch, indent) for branch in _require_list(schema["anyOf"]))
        if "enum" in schema:
            return _render_enum(schema)
        match schema.get("type"):
            case list(words) if all(isinstance(word, str) and word in _LISTED_TYPES for word in words):
                return " | ".join(_LISTED_TYPES[word] for word in words)
            case "object":
                fields, extra = self._render_fields(schema, indent + _INDENT)
                return _wrap_in_braces(_sort_required_first(schema, fields) + extra, indent)
            case "array":
                return self._render_array(schema.get("items") or True, indent)
            case "integer":
                return "number"
            case str(word):
                return word
        raise _UnsupportedSchemaError

    def _render_reference(self, target: Any) -> str:
        if target == "#":
            self._refers_to_root = True
            return "parameters"
        if isinstance(target, str) and target.startswith("#/$defs/"):
            name = target.rpartition("/")[2]
            if name in self._definitions:
                return name
        raise _UnsupportedSchemaError

    def _render_array(self, items: Any, indent: str) -> str:
        inner = indent + _INDENT
        if comments := _render_comments(items, inner):
            return f"Array<\n{comments}{inner}{self._render_type(items, inner)}\n{indent}>"
        return f"Array<{self._render_type(items, indent)}>"

    def _render_fields(self, schema: JsonObject, indent: str) -> tuple[dict[str, str], list[str]]:
        """Return the rendered properties of `schema` by name, and its `additionalProperties` line, if any."""
        self._definitions.update(_get_keyword(schema, "$defs", dict) or {})
        others = schema.get("additionalProperties")
        extra = []
        if others is not None:
            extra.append(
                f"{indent}[k: string]: {'never' if others is False else self._render_type(others, indent)}"
            )
        required = _get_required_names(schema)
        fields = {
            name: f"{_render_comments(value, indent)}{_render_default(value, indent)}"
            f"{indent}{name}{'' if name in required else '?'}: {self._render_type(value, indent)}"
            for name, value in (_get_keyword(schema, "properties", dict) or {}).items()
        }
        return fields, extra


def _get_keyword(schema: JsonObject, key: str, kind: type) -> Any:
    value = schema.get(key)
    if value is not None and not isinstance(value, kind):
        raise _UnsupportedSchemaError
    return value


def _require_list(value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise _UnsupportedSchemaError
    return value


def _get_required_names(schema: JsonObject) -> set[str]:
    return {name for name in _get_keyword(schema, "required", list) or () if isinstance(name, str)}


def _sort_required_first(schema: JsonObject, fields: dict[str, str]) -> list[str]:
    required = _get_required_names(schema)
    return [fields[name] for name in sorted(fields, key=lambda name: name not in required)]


def _wrap_in_braces(fields: list[str], indent: str) -> str:
    return "{\n" + ",\n".join(fields) + f"\n{indent}}}" if fields else "{}"


def _render_enum(schema: JsonObject) -> str:
    values = _require_list(schema["enum"])
    kind = schema.get("type")
    if isinstance(kind, list):
        others = [word for word in kind if word != "null"] or kind
        if len(others) != 1 or len(kind) > 2:
            raise _UnsupportedSchemaError
        kind = others[0]
    expected_class = _ENUM_CLASSES.get(kind, object) if isinstance(kind, str) else object
    if not all(value is None or isinstance(value, expected_class) for value in values):
        raise _UnsupportedSchemaError
    return " | ".join(f'"{value}"' if isinstance(value, str) else str(value) for value in values)


def _render_description(schema: JsonObject, indent: str) -> str:
    description = _get_keyword(schema, "description", str)
    if not description:
        return ""
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in description.split("\n"))


def _render_comments(schema: Any, indent: str) -> str:
    if not isinstance(schema, dict):
        return ""
    kind = schema.get("type")
    plain = isinstance(kind, str) and schema.keys().isdisjoint(("$ref", "anyOf", "enum"))
    keys = _SHOWN_CONSTRAINTS.get(schema["type"], ()) if plain else ()
    constraints = ", ".join(f"{key}: {schema[key]}" for key in keys if key in schema)
    return _render_description(schema, indent) + (f"{indent}// {constraints}\n" if constraints else "")


def _render_default(schema: Any, indent: str) -> str:
    value = schema.get("default") if isinstance(schema, dict) else None
    if value is None:
        return ""
    rendered = value if isinstance(value, int | float) else json.dumps(value, ensure_ascii=False)
    return f"{indent}// Default: {rendered}\n"
