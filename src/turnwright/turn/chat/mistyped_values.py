"""Converts the values to which an endpoint's parser gave the wrong type. A retry would get the same types."""

import json

import msgspec

from turnwright.parser.arguments.value_conversion import ValueWriter
from turnwright.schema.nodes import SchemaNode
from turnwright.schema.strict_json import InvalidJsonError, decode_json, is_json

_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_items = msgspec.json.Decoder(list[msgspec.Raw]).decode


def convert_mistyped_values(arguments: str, schema_node: SchemaNode) -> str:
    """Return `arguments` with each value converted that is invalid, and is valid as exactly one other value.

    For an integer `limit` and a string `sheet`, `{"limit": "50", "sheet": 3}` returns
    `{"limit": 50, "sheet": "3"}`. Arguments that are exactly a Python `repr` are converted too.
    """
    if not is_json(arguments) and (converted := _parse_unquoted(arguments, schema_node)).startswith("{"):
        return _convert_value(converted, schema_node)
    return _convert_value(arguments, schema_node)


def _convert_value(text: str, schema_node: SchemaNode) -> str:
    """Return the JSON `text`, converted for `schema_node` if possible. Valid values keep their exact text."""
    try:
        value = decode_json(text)
    except InvalidJsonError:
        return text
    if schema_node.is_valid(value):
        return text
    match value:
        case dict() | list():
            return _convert_container(text, schema_node, is_object=isinstance(value, dict))
        case str():
            converted = _parse_unquoted(value, schema_node)
            candidates = [] if converted.startswith('"') else [_convert_value(converted, schema_node)]
        case bool():
            candidates = [f'"{value}"', f'"{text}"']
        case int():
            candidates = [f'"{text}"']
        case _:
            # The generated text of a float or a null is unknown: 3.1 may have been `3.10`.
            candidates = []
    valid = [candidate for candidate in candidates if schema_node.is_valid(decode_json(candidate))]
    return valid[0] if len(valid) == 1 else text


def _convert_container(text: str, schema_node: SchemaNode, *, is_object: bool) -> str:
    if is_object:
        members = _decode_members(text)
        entries = [
            (f"{json.dumps(key)}: ", raw, schema_node.get_member(schema_node.resolve_key(key, members)))
            for key, raw in members.items()
        ]
    else:
        entries = [("", raw, schema_node.get_item(index)) for index, raw in enumerate(_decode_items(text))]
    original = [prefix + str(raw, "utf-8") for prefix, raw, _ in entries]
    converted = [prefix + _convert_value(str(raw, "utf-8"), node) for prefix, raw, node in entries]
    return text if converted == original else ("{%s}" if is_object else "[%s]") % ", ".join(converted)


def _parse_unquoted(text: str, schema_node: SchemaNode) -> str:
    """Return the JSON for `text`, as if it were a value in a tagged format. Unparsable text is quoted."""
    writer = ValueWriter(schema_node, None, repair=False)
    return writer.feed(text) + writer.close()
