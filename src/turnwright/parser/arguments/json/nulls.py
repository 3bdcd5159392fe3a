"""Removes invalid nulls from optional members. On a retry, a model would invent a value instead."""

import re
from dataclasses import dataclass

from turnwright.parser.arguments.json.lenient_parsing import STRING_PATTERN
from turnwright.parser.arguments.json.validation import is_valid
from turnwright.parser.arguments.results import InvalidArguments, ValidArguments
from turnwright.schema.nodes import SchemaNode
from turnwright.schema.strict_json import decode_well_formed_json

_TOKEN = re.compile(STRING_PATTERN + r'|[^\s,:"{}\[\]]+|\S')


@dataclass(slots=True)
class _OpenContainer:
    """An object or array whose closing bracket has not been read yet."""

    schema_node: SchemaNode
    is_object: bool
    kept_until: int  # the offset after its opening bracket, or after the last kept entry
    length: int = 0  # the number of kept entries
    key: str | None = None  # the key of the current member


def remove_invalid_optional_nulls(
    result: ValidArguments | InvalidArguments, schema_node: SchemaNode
) -> ValidArguments | InvalidArguments:
    """Return `result` without the optional null members that `schema_node` rejects, if it is then valid.

    If `back` is an optional string, `{"to": "Oslo", "back": null}` becomes `{"to": "Oslo"}`.
    """
    if isinstance(result, ValidArguments) or result.text is None or "null" not in result.text:
        return result
    text = result.text
    chunks: list[str] = []
    position = 0
    stack: list[_OpenContainer] = []
    for token in _TOKEN.finditer(text):
        token_text, parent = token[0], stack[-1] if stack else None
        if token_text in ",:":
            # If no entry is kept before it, the comma is removed with the member.
            position = token.end() if token_text == "," and parent and not parent.length else position
        elif parent and parent.is_object and parent.key is None and token_text != "}":
            parent.key = decode_well_formed_json(token_text)
        elif token_text in "{[":
            stack.append(
                _OpenContainer(
                    _get_entry_node(parent) if parent else schema_node, token_text == "{", token.end()
                )
            )
        elif parent and token_text == "null" and _is_optional_and_not_nullable(parent):
            chunks.append(text[position : parent.kept_until])
            position, parent.key = token.end(), None
        else:
            if token_text in "}]":
                stack.pop()
            if stack:
                stack[-1] = _OpenContainer(
                    stack[-1].schema_node, stack[-1].is_object, token.end(), stack[-1].length + 1
                )
    repaired = "".join(chunks) + text[position:]
    if not (chunks and is_valid(repaired, schema_node)):
        return result
    return ValidArguments(
        repaired, faults=(("bad-arguments", "repaired", "a null for an optional member was left out"),)
    )


def _get_entry_node(container: _OpenContainer) -> SchemaNode:
    schema_node = container.schema_node
    return (
        schema_node.get_item(container.length)
        if container.key is None
        else schema_node.get_member(container.key)
    )


def _is_optional_and_not_nullable(container: _OpenContainer) -> bool:
    is_optional = (
        container.key in container.schema_node.properties
        and container.key not in container.schema_node.required
    )
    return is_optional and not _get_entry_node(container).is_valid(None)
