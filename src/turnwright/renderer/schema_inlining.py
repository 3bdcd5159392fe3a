"""Rewrites a schema with the keywords that most templates read: no `$ref`, `const` or union with null.

    {"anyOf": [{"$ref": "#/$defs/Level"}, {"type": "null"}]}
    {"type": "string", "enum": ["low", "high"], "nullable": true}

The result is only for the prompt. Tool calls are validated against the original schema.
"""

from typing import Any

import msgspec

from turnwright.renderer.schema_features import COMBINATORS, resolve_reference
from turnwright.types.request import JsonObject

_MAX_DEPTH = 32  # a recursive schema reaches this
_MAX_GROWTH = 4  # the inlined bytes, as a multiple of the schema's own size
_ANNOTATIONS = frozenset(("description", "title", "default", "examples"))
_DEFINITIONS = ("$defs", "definitions")


class _NotInlinableError(Exception):
    """The schema is recursive, grows too large, or has keywords that cannot be merged."""


def inline_schema(root: JsonObject, union_keyword: str) -> JsonObject | None:
    """Return `root` inlined, or None if that is impossible. `anyOf` is renamed to `union_keyword`."""
    try:
        inlined: JsonObject = _SchemaInliner(root, union_keyword).inline_subschema(root, 0)
    except _NotInlinableError:
        return None
    return inlined


class _SchemaInliner:
    def __init__(self, root: JsonObject, union_keyword: str) -> None:
        self._root, self._union_keyword = root, union_keyword
        self._remaining_bytes = _MAX_GROWTH * len(msgspec.json.encode(root))

    def inline_subschema(self, value: Any, depth: int) -> Any:
        """Return a subschema, or a list of them, inlined. Any other `value` is returned unchanged."""
        if depth > _MAX_DEPTH:
            raise _NotInlinableError
        if isinstance(value, list):
            return [self.inline_subschema(item, depth + 1) for item in value]
        if not isinstance(value, dict):
            return value
        schema = {key: item for key, item in value.items() if key not in _DEFINITIONS}
        if isinstance(properties := schema.get("properties"), dict):
            schema["properties"] = {
                name: self.inline_subschema(item, depth + 1) for name, item in properties.items()
            }
        for keyword in schema.keys() & {*COMBINATORS, "items", "prefixItems", "additionalProperties"}:
            schema[keyword] = self.inline_subschema(schema[keyword], depth + 1)
        if "$ref" in schema:
            target = self._resolve_target(schema.pop("$ref"))
            schema = _merge_schemas(self.inline_subschema(target, depth + 1), schema)
        for keyword in COMBINATORS:
            schema = _unwrap_single_branch(schema, keyword)
        if "anyOf" in schema and self._union_keyword not in schema:
            schema[self._union_keyword] = schema.pop("anyOf")
        return _simplify_type(schema)

    def _resolve_target(self, reference: object) -> JsonObject:
        target = resolve_reference(self._root, reference)
        self._remaining_bytes -= len(msgspec.json.encode(target))
        if not isinstance(target, dict) or self._remaining_bytes < 0:
            raise _NotInlinableError
        return target


def _merge_schemas(inner: JsonObject, outer: JsonObject) -> JsonObject:
    """Return the keywords of both schemas. An annotation of `outer` replaces that of `inner`."""
    if any(inner[key] != outer[key] for key in (inner.keys() & outer.keys()) - _ANNOTATIONS):
        raise _NotInlinableError
    return inner | outer


def _unwrap_single_branch(schema: JsonObject, keyword: str) -> JsonObject:
    """Merge the list under `keyword` into `schema` if it has one branch, apart from `{"type": "null"}`."""
    branches = schema.get(keyword)
    if not isinstance(branches, list):
        return schema
    non_null = [branch for branch in branches if branch != {"type": "null"}]
    if len(non_null) != 1 or not isinstance(non_null[0], dict):
        return schema
    outer = {key: value for key, value in schema.items() if key != keyword}
    return _merge_schemas(non_null[0], outer) | ({"nullable": True} if len(branches) > 1 else {})


def _simplify_type(schema: JsonObject) -> JsonObject:
    """Replace `const` with `enum` in `schema`, and state a single `type` where one is implied."""
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    match schema.get("type"), schema.get("enum"):
        case ([name, "null"] | ["null", name], _):
            return schema | {"type": name, "nullable": True}
        case (None, [_, *_] as values) if all(isinstance(value, str) for value in values):
            return schema | {"type": "string"}
        case (None, _) if "properties" in schema:
            return schema | {"type": "object"}
    return schema
