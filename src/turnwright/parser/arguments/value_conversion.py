"""Converts unquoted, untyped values to JSON, using the schema to choose their type."""

import ast
import json
import re
import warnings
from collections.abc import Iterator, Sequence
from itertools import chain, combinations, islice
from json.encoder import encode_basestring

from msgspec import Struct

from turnwright.parser.arguments.json.validation import is_valid, validate_or_repair
from turnwright.parser.arguments.results import FaultRecord, Repair, ValidArguments
from turnwright.schema.nodes import SchemaNode
from turnwright.schema.strict_json import WHITESPACE, InvalidJsonError, decode_json, decode_well_formed_json

_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_PYTHON_CONSTANT: FaultRecord = (
    "brittle-parse",
    "reported",
    "None, True or False was read as in Python, though a string would fit too",
)
_MAX_SCALAR_LENGTH = 64
_NUMERIC = re.compile(r"[-+.eE0-9 \t\n\r]*")
_OPENED_TYPES = {"{": "object", "[": "array"}


class ValueWriter:
    """Converts one value to JSON. A string streams once its type is certain, and other values are buffered.

    `12` becomes `"12"` if the schema allows only strings, and `12` if it also allows integers.
    """

    def __init__(self, schema_node: SchemaNode, json_type: str | None, repair: bool) -> None:
        """Initialize the writer. `json_type` is the type stated by the format, which overrides the
        schema's.
        """
        self._schema_node = schema_node
        self._repair = repair
        self._is_typed = json_type is not None
        self._may_be_string = "string" in schema_node.types if json_type is None else json_type == "string"
        self._is_string = self._may_be_string and (self._is_typed or len(schema_node.types) == 1)
        self._buffer: list[str] = []
        self._buffer_length = 0
        self._streaming = False
        self.repairs: tuple[Repair, ...] = ()
        self.faults: tuple[FaultRecord, ...] = ()

    def feed(self, text: str) -> str:
        if self._streaming:
            return encode_basestring(text)[1:-1]
        self._buffer.append(text)
        before, self._buffer_length = self._buffer_length, self._buffer_length + len(text)
        # Decide once, at a fixed length, so that the cost is linear and independent of chunking.
        if self._may_be_string and before < _MAX_SCALAR_LENGTH <= self._buffer_length:
            raw_text = "".join(self._buffer)
            self._streaming = self._is_string or not self._may_convert(raw_text[:_MAX_SCALAR_LENGTH])
            if self._streaming:
                return encode_basestring(raw_text)[:-1]
        return ""

    def close(self) -> str:
        if self._streaming:
            return '"'
        raw_text = "".join(self._buffer)
        converted = None if self._is_string else self._convert_to_json(raw_text.strip(WHITESPACE))
        if converted and self._may_be_string and self._is_intended_string(raw_text, converted):
            converted = None
        if converted and self._may_be_string and raw_text.strip(WHITESPACE) in _PYTHON_CONSTANTS:
            self.faults = (_PYTHON_CONSTANT,) if self._schema_node.is_valid(raw_text) else ()
        return encode_basestring(raw_text) if converted is None else converted

    def _is_intended_string(self, raw_text: str, converted: str) -> bool:
        """Return whether the raw text, which also parses as the JSON `converted`, stays a string.

        It does if an enum lists it, or if it is a valid string that no template would render for that value:
        `3.10`.
        """
        if not self._schema_node.is_valid(raw_text):
            return False
        enums = [
            *self._schema_node.list_keyword_values("string", "enum"),
            self._schema_node.list_keyword_values("string", "const"),
        ]
        if any(raw_text in listed for listed in enums):
            return True
        value = decode_well_formed_json(converted)
        if isinstance(value, float) and "number" not in self._schema_node.types:
            return True
        return raw_text not in _PYTHON_CONSTANTS and all(
            raw_text != json.dumps(value, ensure_ascii=is_ascii, separators=separators)
            for is_ascii in (False, True)
            for separators in ((", ", ": "), (",", ":"))
        )

    def get_alternative_json(self, closed: str) -> str | None:
        """Return the other JSON for a value that parses as both a string and a non-string, or None."""
        if self._streaming or self._is_typed:
            return None
        raw_text = "".join(self._buffer)
        if not closed.startswith('"'):
            return encode_basestring(raw_text)
        text = _PYTHON_CONSTANTS.get(raw_text.strip(WHITESPACE), raw_text.strip(WHITESPACE))
        try:
            return None if isinstance(decode_json(text), str) else text
        except InvalidJsonError:
            return None

    def _may_convert(self, start: str) -> bool:
        start = start.strip(WHITESPACE)
        is_short = len(start) <= len("false")
        return (
            is_short
            or _OPENED_TYPES.get(start[0]) in self._schema_node.types
            or bool(_NUMERIC.fullmatch(start))
        )

    def _convert_to_json(self, text: str) -> str | None:
        # Without a schema, `None` is as likely to be a string.
        if not (self._may_be_string and self._schema_node.is_unconstrained):
            text = _PYTHON_CONSTANTS.get(text, text)
        try:
            value = decode_json(text)
        except InvalidJsonError:
            return self._repair_container(text)
        if isinstance(value, str):
            return text if self._is_typed else None
        return None if self._may_be_string and not self._matches_schema(value) else text

    def _matches_schema(self, value: object) -> bool:
        """Return whether `value` is allowed. Containers match by type only, so that violations are
        reported.
        """
        if isinstance(value, dict | list):
            return ("object" if isinstance(value, dict) else "array") in self._schema_node.types
        return self._schema_node.is_valid(value)

    def _repair_container(self, text: str) -> str | None:
        if self._may_be_string or text[:1] not in _OPENED_TYPES:
            return None
        if printed := _convert_python_repr(text):
            return printed
        result = validate_or_repair(text, self._schema_node, repair=self._repair)
        if isinstance(result, ValidArguments):
            self.repairs = result.repairs
        return result.text


def _convert_python_repr(text: str) -> str | None:
    """Return `text` as JSON if it is exactly a Python `repr`, as some templates render: `{'a': [True]}`."""
    try:
        with warnings.catch_warnings(action="ignore"):
            as_json = json.dumps(ast.literal_eval(text), ensure_ascii=False, allow_nan=False)
        return as_json if repr(decode_json(as_json)) == text else None
    except SyntaxError, ValueError, TypeError, MemoryError, RecursionError, InvalidJsonError:
        return None


# Each trial validates the complete arguments again.
_MAX_TRIALS = 256


class AmbiguousValue(Struct, frozen=True):
    """A value that parses both as a string and as other JSON."""

    start: int  # the offset in the arguments' JSON
    chosen: str
    alternative: str
    branch_nodes: Sequence[SchemaNode]  # its schema in each branch of the enclosing object


def find_valid_typing(text: str, values: Sequence[AmbiguousValue], schema_node: SchemaNode) -> str | None:
    """Return valid arguments that differ from `text` only in the types of `values`, or None.

    If `by: "postcode"` requires a string, `{"by": "postcode", "value": 90210}` gets `"value": "90210"`.
    """
    for changed in islice(chain(_iter_changes_by_branch(values), _iter_changes_by_size(values)), _MAX_TRIALS):
        chunks: list[str] = []
        position = 0
        for value in changed:
            chunks += text[position : value.start], value.alternative
            position = value.start + len(value.chosen)
        if is_valid(trial := "".join(chunks) + text[position:], schema_node):
            return trial
    return None


def _iter_changes_by_branch(values: Sequence[AmbiguousValue]) -> Iterator[Sequence[AmbiguousValue]]:
    for branch in range(max((len(value.branch_nodes) for value in values), default=0)):
        yield [
            value
            for value in values
            if value.branch_nodes
            and not value.branch_nodes[branch % len(value.branch_nodes)].is_valid(
                decode_well_formed_json(value.chosen)
            )
        ]


def _iter_changes_by_size(values: Sequence[AmbiguousValue]) -> Iterator[Sequence[AmbiguousValue]]:
    for count in range(1, len(values) + 1):
        yield from combinations(values, count)
