"""Harmony's TypeScript tool declarations. Its quirks are reproduced, since the model was trained on them.

    // Reads a file.
    type read = (_: {
    // Where it is.
    path: string,
    limit?: number, // default: 10
    }) => any;

It supports `oneOf`, but renders `anyOf`, `allOf` and `$ref` as `any`. A keyword of the wrong type is ignored.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from turnwright.types.request import JsonObject

_LINE = re.compile(r"([^\n]*?)\r?\n|([^\n]+)")


def render_namespace(name: str, declarations: Sequence[JsonObject]) -> str:
    """Return the TypeScript namespace `name` with one function type for each of `declarations`."""
    return f"namespace {name} {{\n\n{''.join(map(_render_function, declarations))}}} // namespace {name}"


def _render_function(declaration: JsonObject) -> str:
    function = declaration["function"]
    description = _get_keyword(function, "description", str) or ""
    comment_lines = "".join(f"// {ended or last}\n" for ended, last in _LINE.findall(description))
    parameter = "" if function.get("parameters") is None else f"_: {_render_type(function['parameters'], '')}"
    return f"{comment_lines}type {function['name']} = ({parameter}) => any;\n\n"


def _render_type(schema: Any, indent: str) -> str:
    if (choices := _get_keyword(schema, "oneOf", list)) is not None:
        return "".join(
            _render_union_member(
                choice,
                indent,
                _get_keyword(choice, "description", str),
                _render_default(choice, quotes_enum=True),
            )
            for choice in choices
        )
    if names := _get_strings(schema, "type"):
        return " | ".join("number" if name == "integer" else name for name in names)
    match _get_keyword(schema, "type", str):
        case "object":
            required = _get_strings(schema, "required")
            members = "".join(
                "".join(_render_property(key if key in required else f"{key}?", member, indent))
                for key, member in (_get_keyword(schema, "properties", dict) or {}).items()
            )
            return (
                f"{_render_comment(_get_keyword(schema, 'description', str), indent)}{{\n{members}{indent}}}"
            )
        case "array":
            return f"{_render_type(schema['items'], indent)}[]" if "items" in schema else "Array<any>"
        case "string":
            return " | ".join(f'"{value}"' for value in _get_strings(schema, "enum")) or "string"
        case "number" | "integer":
            return "number"
        case "boolean":
            return "boolean"
    return "any"


def _render_property(label: str, value: object, indent: str) -> Iterator[str]:
    schema: JsonObject = value if isinstance(value, dict) else {}
    description, default = _get_keyword(schema, "description", str), _render_default(schema)
    if (title := _get_keyword(schema, "title", str)) is not None:
        yield f"{indent}// {title}\n{indent}//\n"
    if "oneOf" not in schema:
        yield _render_comment(description, indent)
    if _get_keyword(schema, "examples", list):
        yield _render_comment("Examples:", indent)
        yield from (_render_comment(f'- "{example}"', indent) for example in _get_strings(schema, "examples"))
    if (choices := _get_keyword(schema, "oneOf", list)) is None:
        comment = f" // {default}" if default and "oneOf" not in schema else ""
        yield f"{indent}{label}: {_render_nullable_type(schema, indent + '    ')},{comment}\n"
        return
    descriptions = [_get_keyword(choice, "description", str) for choice in choices]
    # The property's description replaces that of the first union member. If they are equal, both are omitted.
    if description is not None and descriptions[:1] != [description]:
        yield _render_comment(description, indent)
        descriptions[:1] = [None]
    yield f"{_render_comment(default, indent)}{indent}{label}:"
    for choice, member_description in zip(choices, descriptions, strict=False):
        yield _render_union_member(
            choice,
            indent,
            None if member_description == description else member_description,
            _render_default(choice),
        )
    yield f"\n{indent},\n"


def _render_union_member(schema: object, indent: str, *comments: str | None) -> str:
    present = [comment for comment in comments if comment is not None]
    suffix = f" // {' '.join(present)}" if present else ""
    return f"\n{indent} | {_render_nullable_type(schema, indent + '   ')}{suffix}"


def _render_nullable_type(schema: object, indent: str) -> str:
    rendered = _render_type(schema, indent)
    return (
        f"{rendered} | null"
        if _get_keyword(schema, "nullable", bool) and "null" not in rendered
        else rendered
    )


def _render_default(schema: object, quotes_enum: bool = False) -> str | None:
    if not isinstance(schema, dict) or "default" not in schema:
        return None
    value = schema["default"]
    if isinstance(value, str) and not _get_keyword(schema, "enum", list):
        return f'default: "{value}"'
    is_unquoted = isinstance(value, str) and not quotes_enum
    return f"default: {value if is_unquoted else msgspec.json.encode(value).decode()}"


def _render_comment(text: str | None, indent: str) -> str:
    return "" if text is None else f"{indent}// {text}\n"


def _get_strings(schema: object, key: str) -> list[str]:
    return [item for item in _get_keyword(schema, key, list) or () if isinstance(item, str)]


def _get_keyword[Kind](schema: object, key: str, kind: type[Kind]) -> Kind | None:
    value = schema.get(key) if isinstance(schema, dict) else None
    return value if isinstance(value, kind) else None
