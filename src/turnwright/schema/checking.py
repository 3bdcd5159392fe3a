"""Checks a client's schema against the limits once, and reports how values violate it."""

import json
from collections.abc import Iterable
from typing import Any

import msgspec

from turnwright.schema.nodes import SchemaNode
from turnwright.schema.normal_form import MAX_DEPTH, build_schema_error, normalize_schema
from turnwright.schema.strict_json import InvalidJsonError, decode_json, exceeds_depth, get_json_type
from turnwright.types.cache import BoundedCache
from turnwright.types.errors import RequestError
from turnwright.types.request import JsonObject

MAX_SCHEMA_BYTES = 1 << 20
# One schema level is up to two JSON levels, and a `const` or `default` may add more.
_MAX_JSON_DEPTH = 3 * MAX_DEPTH
_BYTES_PER_SCHEMA_BYTE = 30
_MAX_QUOTED_KEY_LENGTH = 64
_SIMPLE_KEYWORDS = (
    *("enum", "const", "pattern", "minLength", "maxLength", "minItems", "maxItems", "uniqueItems"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minProperties", "maxProperties", "dependentRequired"),
)

_schemas: BoundedCache[bytes, CheckedSchema] = BoundedCache(64 << 20)


class CheckedSchema:
    """A schema that is within the limits, in normal form. Instances are cached and shared."""

    def __init__(self, normal_form: JsonObject, unchecked: list[str], is_infinite: bool) -> None:
        self.normal_form = normal_form  # see normal_form.py; must not be mutated
        self.unchecked_keywords = unchecked  # dropped during normalization
        self.is_infinite = is_infinite  # the root or a declared member has no finite instance
        self.root_node = SchemaNode.from_schema(normal_form)

    def find_violation(self, value: Any) -> str | None:
        """Return why `value` is invalid, or None. The message may name a key but never quotes a value."""
        return find_schema_violation(self.root_node, value)


def check_schema(schema: JsonObject, param: str) -> CheckedSchema:
    """Return `schema` normalized, from the cache if possible.

    Raise `RequestError`, naming `param`, if it exceeds a limit or has an external `$ref`.
    """
    too_deep = f"is nested more than {MAX_DEPTH} levels deep. Flatten it"
    try:
        key = msgspec.json.encode(schema)
    except RecursionError:
        raise build_schema_error(param, too_deep) from None
    found = _schemas.get(key)
    if found is None:
        if len(key) > MAX_SCHEMA_BYTES:
            raise build_schema_error(
                param, f"is larger than {MAX_SCHEMA_BYTES} bytes. Split it or shorten it"
            )
        if exceeds_depth(schema, _MAX_JSON_DEPTH):
            raise build_schema_error(param, too_deep)
        # Normalize a copy, because the caller may mutate `schema` later.
        found = CheckedSchema(*normalize_schema(msgspec.json.decode(key), param))
        _schemas.put(key, found, len(key) * _BYTES_PER_SCHEMA_BYTE)
    return found


def require_finite_instance(schema: CheckedSchema, param: str, owner: str) -> None:
    """Raise `RequestError`, naming `param` and `owner`, if generation under `schema` might never end."""
    if schema.is_infinite:
        raise RequestError(
            f"The schema of {owner} in {param} has a recursive $ref with no finite instance. "
            "Make the recursive member optional or nullable.",
            param,
            "invalid_schema",
        )


def find_response_format_violation(text: str, schema: CheckedSchema | None) -> str | None:
    """Return why `text` violates the response format, or None. If `schema` is None, any object is valid."""
    try:
        value = decode_json(text)
    except InvalidJsonError as error:
        return str(error)
    if schema is None:
        return None if isinstance(value, dict) else "it is not a JSON object"
    return schema.find_violation(value)


def find_schema_violation(schema_node: SchemaNode, value: Any, path: str = "$") -> str | None:
    """Return why `value` at `path` is invalid, such as `$["lines"][0] must be integer, not string`, or
    None.
    """
    if schema_node.is_valid(value):
        return None
    json_type = get_json_type(value)
    if not schema_node.types:
        return f"{path} is not allowed"
    if json_type not in schema_node.types:
        expected_types = (
            schema_node.types - {"integer"} if "number" in schema_node.types else schema_node.types
        )
        return f"{path} must be {' or '.join(sorted(expected_types))}, not {json_type}"
    parts: Iterable[tuple[SchemaNode, Any, str]] = ()
    if isinstance(value, dict):
        missing = [_quote_key(key) for key in schema_node.required if key not in value]
        if missing:
            return f"{path} lacks the required {', '.join(missing)}"
        parts = (
            (schema_node.get_member(key), part, f"{path}[{_quote_key(key)}]") for key, part in value.items()
        )
    elif isinstance(value, list):
        parts = ((schema_node.get_item(index), part, f"{path}[{index}]") for index, part in enumerate(value))
    for part in parts:
        if found := find_schema_violation(*part):
            return found
    if len(schema_node.get_branches(json_type)) == 1:
        for keyword in _SIMPLE_KEYWORDS:
            if not all(
                SchemaNode.from_schema({keyword: rule}).is_valid(value)
                for rule in schema_node.list_keyword_values(json_type, keyword)
            ):
                return f"{path} breaks its schema's {keyword}"
    return f"{path} is in none of the forms that its schema allows"


def _quote_key(key: str) -> str:
    return json.dumps(key[:_MAX_QUOTED_KEY_LENGTH])
