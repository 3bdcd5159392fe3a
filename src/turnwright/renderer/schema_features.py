"""Lists what a tool's schema tells the model, as features that a template can be tested for.

A feature is one keyword at one position, without its value. `{"properties": {"n": {"enum": [1, 2]}}}` has
two: a property of the root, and a non-string `enum` in a property. Constraints such as `minimum` are not
features: most templates omit them by design, and the model was trained that way.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from turnwright.schema.normal_form import resolve_pointer
from turnwright.types.request import JsonObject

COMBINATORS = ("anyOf", "oneOf", "allOf")
_LIST_KEYWORDS = (*COMBINATORS, "prefixItems")
_SCHEMA_KEYWORDS = ("items", "additionalProperties", "then", "else")
_TYPES = ("string", "integer", "number", "boolean", "array", "object", "null")
# Gemma 4's first template omits a property that has the name of one of these keywords.
_KEYWORD_NAMES = ("description", "type", "properties", "required", "nullable")
_PROPERTY_NAME = "member"
_STRING = {"type": "string", "description": "Text."}
# Templates that render this depth are recursive, so deeper subschemas need no test.
_MAX_PATH_LENGTH = 12


class SchemaPathStep(NamedTuple):
    """A keyword, with what templates branch on in the subschema that has it."""

    types: tuple[str, ...]
    has_properties: bool
    keyword: str


class SchemaFeature(NamedTuple):
    path: tuple[SchemaPathStep, ...]  # from the root to the keyword itself
    sample: str | int = _PROPERTY_NAME  # a property's name, or a value for `enum` or `const`


def resolve_reference(root: JsonObject, reference: object) -> Any:
    """Return the subschema of `root` that a `$ref` points to, or None unless it is a local JSON pointer."""
    is_local = isinstance(reference, str) and reference.startswith("#")
    return resolve_pointer(root, str(reference)[1:]) if is_local else None


def find_features(root: JsonObject) -> set[SchemaFeature]:
    """Return the features of the schema `root`.

    A repeated `$ref` target contributes only its `type`, which keeps the time linear.
    """
    features: set[SchemaFeature] = set()
    visited = {id(root)}
    pending: list[tuple[JsonObject, tuple[SchemaPathStep, ...]]] = [(root, ())]
    while pending:
        schema, path = pending.pop()
        declared = schema.get("type")
        names = declared if isinstance(declared, list) else [declared]
        types = tuple(name for name in _TYPES if name in names)
        has_properties = bool(schema.get("properties"))
        for keyword, sample in _iter_keywords(schema, path):
            features.add(SchemaFeature((*path, SchemaPathStep(types, has_properties, keyword)), sample))
        for keyword, child in _iter_subschemas(schema, root):
            if not isinstance(child, dict) or len(path) >= _MAX_PATH_LENGTH:
                continue
            is_repeated = keyword == "$ref" and id(child) in visited
            visited.add(id(child))
            subschema = {"type": child.get("type") or "object"} if is_repeated else child
            pending.append((subschema, (*path, SchemaPathStep(types, has_properties, keyword))))
    return features


def build_sample_schema(feature: SchemaFeature, *, has_feature: bool) -> JsonObject:
    """Return a minimal schema with `feature`, or one that differs from it only in that feature."""
    *steps, last = feature.path
    schema, keyword = _build_subschema(last), last.keyword
    if keyword == "type":
        schema |= {} if has_feature else {keyword: "string" if "boolean" in last.types else "boolean"}
    elif keyword == "properties":
        schema[keyword] |= {feature.sample: _STRING} if has_feature else {}
    elif keyword == "nullable":
        schema |= {keyword: True} if has_feature else {}
    else:
        value = feature.sample if has_feature else feature.sample * 2
        schema[keyword] = [value] if keyword == "enum" else value
    definitions: JsonObject = {}
    for step in reversed(steps):
        parent, keyword = _build_subschema(step), step.keyword
        if keyword == "properties":
            parent[keyword][_PROPERTY_NAME] = {"description": "Text."} | schema
        elif keyword == "$ref":
            definitions[name := f"Definition{len(definitions)}"] = schema
            parent[keyword] = f"#/$defs/{name}"
        else:
            parent[keyword] = [schema] if keyword in _LIST_KEYWORDS else schema
        schema = parent
    return schema | ({"$defs": definitions} if definitions else {})


def _iter_keywords(schema: JsonObject, path: tuple[SchemaPathStep, ...]) -> Iterator[tuple[str, str | int]]:
    """Yield the keyword and the sample value of each feature in `schema` itself."""
    if isinstance(properties := schema.get("properties"), dict):
        yield from (("properties", name if name in _KEYWORD_NAMES else _PROPERTY_NAME) for name in properties)
    if not path:
        return
    if schema.get("type"):
        yield "type", ""
    if schema.get("nullable") is True:
        yield "nullable", ""
    if path[-1].keyword == "properties" and schema.get("description"):
        yield "description", "text"
    if isinstance(values := schema.get("enum"), list):
        yield from (("enum", _get_sample_value(value)) for value in values if value is not None)
    if "const" in schema:
        yield "const", _get_sample_value(schema["const"])


def _iter_subschemas(schema: JsonObject, root: JsonObject) -> Iterator[tuple[str, object]]:
    for keyword, value in schema.items():
        if keyword == "properties" and isinstance(value, dict):
            yield from ((keyword, child) for child in value.values())
        elif keyword in _LIST_KEYWORDS and isinstance(value, list):
            yield from ((keyword, child) for child in value)
        elif keyword == "items" and isinstance(value, list):  # draft 7's name for `prefixItems`
            yield from (("prefixItems", child) for child in value)
        elif keyword in _SCHEMA_KEYWORDS:
            yield keyword, value
        elif keyword == "$ref":
            yield keyword, resolve_reference(root, value)


def _get_sample_value(value: object) -> str | int:
    return "text" if isinstance(value, str) else 1


def _build_subschema(step: SchemaPathStep) -> JsonObject:
    types = step.types
    schema: JsonObject = {"type": types[0] if len(types) == 1 else list(types)} if types else {}
    return schema | ({"properties": {"other": _STRING}, "required": []} if step.has_properties else {})
