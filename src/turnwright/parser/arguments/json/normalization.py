"""Normalizes the keys and integers of well-formed arguments to match the schema, keeping all other text.

`{"dry_run": true, "count": 5.0}` becomes `{"dryRun": true, "count": 5}`. An open schema accepts both, but a
client ignores the first key, and one with typed integers rejects the number.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from turnwright.parser.arguments.json.lenient_parsing import STRING_PATTERN
from turnwright.parser.arguments.results import Repair, ValidArguments
from turnwright.schema.nodes import SchemaNode
from turnwright.schema.strict_json import decode_well_formed_json

_TOKEN = re.compile(rf'{STRING_PATTERN}|[^\s,:"{{}}\[\]]+|[{{}}\[\]]')
_ZERO_FRACTION = re.compile(r"(-?[0-9]+)\.0+")
_MAX_EXACT_INTEGER = 2**53

# Takes a string whose schema says that it holds JSON, and returns the string to deliver.
InnerJsonHandler = Callable[[str, SchemaNode], str]


def normalize_json(
    text: str, value: Any, schema_node: SchemaNode, on_inner_json: InnerJsonHandler
) -> ValidArguments:
    """Return `text`, which decodes to `value`, with the keys and integers that `schema_node` declares."""
    normalizer = _JsonNormalizer(text, on_inner_json)
    normalizer.visit_value(value, schema_node)
    return normalizer.get_result()


class _JsonNormalizer:
    """Walks a decoded value and the tokens of its text in step."""

    def __init__(self, text: str, on_inner_json: InnerJsonHandler) -> None:
        self._text = text
        self._tokens = _TOKEN.finditer(text)
        self._on_inner_json = on_inner_json
        self._chunks: list[str] = []
        self._position = 0
        self._repairs: list[Repair] = []

    def get_result(self) -> ValidArguments:
        return ValidArguments.from_repairs(
            "".join(self._chunks) + self._text[self._position :], tuple(self._repairs)
        )

    def visit_value(self, value: Any, schema_node: SchemaNode) -> None:
        token = next(self._tokens)
        if isinstance(value, dict):
            self._visit_members(value, schema_node)
        elif isinstance(value, list):
            for index, item in enumerate(value):
                self.visit_value(item, schema_node.get_item(index))
            next(self._tokens)
        elif isinstance(value, float) and schema_node.is_integer:
            if integer := _ZERO_FRACTION.fullmatch(token[0]):
                self._replace_token(token, integer[1], "integer-as-float")
            elif value.is_integer() and abs(value) < _MAX_EXACT_INTEGER:
                self._replace_token(token, str(int(value)), "integer-as-float")
        elif isinstance(value, str) and schema_node.content:
            repaired = self._on_inner_json(value, schema_node)
            if repaired != value:
                self._replace_token(token, json.dumps(repaired, ensure_ascii=False), "inner-json")

    def _visit_members(self, members: dict[str, Any], schema_node: SchemaNode) -> None:
        present_keys = set(members)
        while (token := next(self._tokens))[0] != "}":
            key = decode_well_formed_json(token[0]) if "\\" in token[0] else token[0][1:-1]
            declared_key = schema_node.resolve_key(key, present_keys)
            if declared_key != key:
                present_keys.add(declared_key)
                self._replace_token(token, json.dumps(declared_key, ensure_ascii=False), "key-spelling")
            self.visit_value(members[key], schema_node.get_declared_member(declared_key))

    def _replace_token(self, token: re.Match[str], replacement: str, repair: Repair) -> None:
        self._chunks += self._text[self._position : token.start()], replacement
        self._position = token.end()
        self._repairs.append(repair)
