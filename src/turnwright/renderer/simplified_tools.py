"""Simplified tool declarations, for a template that raises an error on the client's declaration.

Each has all the information of the original. Tool calls are still validated against the original.
"""

import json
from collections.abc import Iterator

from turnwright.types.request import JsonObject

_TYPES = ("string", "integer", "number", "boolean", "array", "object")
SCHEMA_HEADING = "Its arguments follow this JSON Schema:"


def replace_function_fields(declaration: JsonObject, **fields: object) -> JsonObject:
    return declaration | {"function": declaration["function"] | fields}


def append_schema(description: str, schema: JsonObject) -> str:
    """Return `description` followed by `schema` as JSON, unless a schema was already appended."""
    if SCHEMA_HEADING in description:
        return description
    return f"{description} {SCHEMA_HEADING} {json.dumps(schema, ensure_ascii=False)}".lstrip()


def iter_simplified_declarations(declaration: JsonObject) -> Iterator[JsonObject]:
    """Yield `declaration`, and then progressively simpler forms of it."""
    yield declaration
    function = declaration["function"]
    description, original = function.get("description") or "", function.get("parameters") or {}
    standard: JsonObject = {"type": "object", "properties": {}, "required": []} | _normalize_schema(original)

    def build_declaration(description: str, parameters: JsonObject) -> JsonObject:
        return replace_function_fields(declaration, description=description, parameters=parameters)

    # A template that requires `properties` would omit these keywords.
    if not standard.keys() & {"$ref", "anyOf", "oneOf", "allOf"}:
        yield build_declaration(description, standard)
    description = append_schema(description, original)
    properties = {name: _summarize_property(member) for name, member in standard["properties"].items()}
    required = [name for name in standard["required"] if isinstance(name, str) and name in properties]
    yield build_declaration(description, {"type": "object", "properties": properties, "required": required})
    yield build_declaration(description, {"type": "object", "properties": {}, "required": []})


def _normalize_schema(schema: object) -> JsonObject:
    """Return an equivalent of `schema` in which each keyword has the JSON type that templates expect."""
    if not isinstance(schema, dict):
        return {"not": {}} if schema is False else {}
    expected = {"description": str, "properties": dict, "required": list}
    normalized: JsonObject = {
        key: value for key, value in schema.items() if isinstance(value, expected.get(key, object))
    }
    if members := normalized.get("properties"):
        normalized["properties"] = {
            name: {"description": ""} | _normalize_schema(member) for name, member in members.items()
        }
        # Draft 3 marked each required property in its own schema, and many MCP servers still do.
        listed = normalized.get("required", [])
        normalized["required"] = listed + [
            name
            for name, member in members.items()
            if isinstance(member, dict) and member.get("required") is True and name not in listed
        ]
    if isinstance(normalized.get("items"), dict | bool):
        normalized["items"] = _normalize_schema(normalized["items"])
    for key in ("anyOf", "oneOf", "allOf"):
        if isinstance(normalized.get(key), list):
            normalized[key] = [_normalize_schema(choice) for choice in normalized[key]]
    return normalized


def _summarize_property(schema: JsonObject) -> JsonObject:
    """Return the `description` of `schema`, and its `type` if it has exactly one besides null."""
    stated = schema.get("type")
    types = [name for name in _TYPES if name == stated or (isinstance(stated, list) and name in stated)]
    summary: JsonObject = {"type": types[0]} if len(types) == 1 else {}
    if types == ["object"]:
        summary["additionalProperties"] = True
    return summary | {"description": schema["description"]}
