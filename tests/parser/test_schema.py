import json

import pytest

from tests.parser.samples import build_closed_object, build_open_object, check_optional_schema
from tests.support.data import get_data_path
from turnwright.schema.checking import check_schema, find_response_format_violation
from turnwright.types.errors import RequestError


def build_nested_schema(levels):
    schema = {"type": "string"}
    for _ in range(levels - 1):
        schema = {"type": "object", "properties": {"a": schema}}
    return schema


def build_reference_chain(length, link):
    definitions = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(length)}
    return {"$defs": {**definitions, f"d{length}": {"type": "string"}}, "$ref": "#/$defs/d0"}


INTEGER = {"type": "integer"}
DRAFT_7 = "http://json-schema.org/draft-07/schema#"


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"$id": "anyOf with refs", "$defs": {"n": INTEGER}, "$ref": "#/$defs/n"}, 1, "1"),
        ({"definitions": {"a/b c": INTEGER}, "items": {"$ref": "#/definitions/a~1b%20c"}}, [1], ["1"]),
        ({"properties": {"a": INTEGER, "b": {"$ref": "#/properties/a"}}}, {"b": 1}, {"b": "1"}),
        ({"$defs": {"n": {"$anchor": "n", **INTEGER}}, "$ref": "#n"}, 1, "1"),
        ({"$defs": {"n": {"$id": "urn:example:n", **INTEGER}}, "$ref": "urn:example:n"}, 1, "1"),
        ({"items": {"$id": "inner", "$defs": {"n": INTEGER}, "$ref": "#/$defs/n"}}, [1], ["1"]),
        ({"type": "array", "items": {"$ref": "#"}}, [[[]]], [[1]]),
        (
            {"$schema": DRAFT_7, "definitions": {"n": INTEGER}, "$ref": "#/definitions/n", "maximum": 0},
            1,
            "1",
        ),
        ({"$schema": "urn:example:unknown", **INTEGER}, 1, "1"),
        ({"minimum": 1, "exclusiveMinimum": True}, 2, 1),
        ({"items": [INTEGER], "additionalItems": False}, [1], [1, 2]),
        ({"dependencies": {"a": ["b"], "c": {"required": ["d"]}}}, {"a": 1, "b": 2}, {"c": 1}),
        ({"type": "string", "enum": ["a"], "nullable": True}, None, "b"),
        ({"type": "STRING"}, "a", 1),
        ({"type": "string", "format": "no-such-format", "maxLength": 524288}, "a", "a" * 524289),
        ({"type": "string", "pattern": "("}, "a", 1),
        ({"pattern": r"^(?!\.)[a-z.]+$"}, "a.b", ".ab"),
        ({"pattern": "^.{1,255}x$"}, "ax", "ay"),
        ({"pattern": "^(a+)+$"}, "aaa", "a" * 5000 + "b"),
        ({"type": "string", "oneOf": [{"pattern": "("}, {"pattern": "["}]}, "a", 1),
        ({"type": "object", "patternProperties": {"(": INTEGER}, "additionalProperties": False}, {"a": 1}, 1),
        ({"type": "object", "properties": {"a": {"$ref": "#/$defs/gone"}}}, {"a": 1}, 1),
        ({"type": "object", "properties": {"a": {"type": "any", "required": True}, "b": None}}, {"a": 1}, 1),
        ({"type": "object", "properties": None, "required": None, "enum": [], "minLength": "1"}, {}, 1),
        ({"properties": {"$ref": INTEGER}, "default": {"$ref": "other.json"}}, {"$ref": 1}, {"$ref": "1"}),
        ({"$ref": "#", **INTEGER}, 1, "1"),
        ({"$defs": {"a": {"anyOf": [{"$ref": "#/$defs/a"}]}}, "$ref": "#/$defs/a", **INTEGER}, 1, "1"),
        (build_reference_chain(30, lambda ref: {"anyOf": [ref, dict(ref)]}), "a", 1),
        (build_reference_chain(30, lambda ref: {"allOf": [ref, dict(ref)]}), "a", 1),
        (build_reference_chain(2000, lambda ref: {"type": "array", "items": ref}), [[]], [1]),
        (build_nested_schema(64), {}, {"a": 1}),
    ],
    ids=range(31),
)
def test_check_schema_enforces_nonstandard_client_schemas(schema, valid, invalid):
    assert check_optional_schema(schema).find_violation(valid) is None
    assert check_optional_schema(schema).find_violation(invalid) is not None


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (build_nested_schema(65), "64 levels"),
        (build_nested_schema(3000), "64 levels"),
        (build_reference_chain(100, lambda ref: ref), "64 levels"),
        ({"$ref": "https://schemas.invalid/a.json"}, "never fetched"),
        ({"$defs": {"unused": {"$ref": "file:///no/such/schema.json#/a"}}}, "never fetched"),
        ({"items": {"$dynamicRef": "other.json"}}, "never fetched"),
        ({"description": "x" * (1 << 20)}, "larger than"),
        ({"anyOf": [{}] * 20_001}, "subschemas"),
        ({"anyOf": [{"pattern": f"a{n}"} for n in range(257)]}, "patterns"),
    ],
    ids=range(9),
)
def test_check_schema_over_limit_raises_error_with_param(schema, cause):
    with pytest.raises(RequestError, match=cause) as error:
        check_schema(schema, "tools[3].function.parameters")
    assert error.value.param == "tools[3].function.parameters"


def test_find_violation_in_recursive_union_avoids_exponential_search():
    branch = {"type": "array", "items": {"$ref": "#"}}
    value = json.loads("[" * 100 + "1" + "]" * 100)
    assert "must be array" in check_optional_schema(
        {"anyOf": [branch, {**branch, "minItems": 1}]}
    ).find_violation(value)


def test_pattern_over_backtracking_limit_accepts_value():
    assert check_optional_schema({"pattern": r"^(a+)+\1(?=c)$"}).find_violation("a" * 60 + "b") is None


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({}, '$ lacks the required "mode", "sizes"'),
        ({"mode": "secret", "sizes": []}, """$["mode"] breaks its schema's enum"""),
        ({"mode": "a", "sizes": [1, "secret"]}, '$["sizes"][1] must be integer, not string'),
        ({"mode": "a", "sizes": [], "more": "secret"}, '$["more"] is not allowed'),
    ],
)
def test_violation_message_includes_path_but_not_value(value, cause):
    schema = build_closed_object(mode={"enum": ["a"]}, sizes={"type": "array", "items": INTEGER})
    assert check_optional_schema(schema).find_violation(value) == cause


def test_schema_cache_is_unaffected_by_caller_mutation():
    schema = {"enum": ["kept"]}
    first = check_optional_schema(schema)
    schema["enum"].append("added")
    assert check_optional_schema({"enum": ["kept"]}) is first
    assert first.find_violation("added") is not None


def test_response_format_check_reports_invalid_content():
    schema = check_optional_schema(build_open_object(n="integer"))
    assert find_response_format_violation(' {"n": 1}\n', schema) is None
    assert find_response_format_violation("[1]", check_optional_schema({"type": "array"})) is None
    assert "must be integer" in find_response_format_violation('{"n": "1"}', schema)
    assert "not valid JSON" in find_response_format_violation('{"n": 1', schema)
    assert "not a JSON object" in find_response_format_violation("[1]", None)


@pytest.mark.parametrize(
    ("schema", "types"),
    [
        ({"type": "number"}, {"number", "integer"}),
        ({"enum": [1, "a", None]}, {"integer", "string", "null"}),
        ({"allOf": [{"type": ["string", "null"]}, {"const": "a"}]}, {"string"}),
        ({"oneOf": [{"$ref": "#/$defs/n"}, {"type": "null"}], "$defs": {"n": INTEGER}}, {"integer", "null"}),
        ({"anyOf": [{"const": n} for n in range(1000)]}, {"integer"}),
        (build_reference_chain(30, lambda ref: {"anyOf": [ref, dict(ref)]}), {"string"}),
        ({"allOf": [{"anyOf": [{"const": n}, {"type": "null"}]} for n in range(3000)]}, {"integer", "null"}),
    ],
    ids=range(7),
)
def test_schema_node_resolves_types_through_combinators(schema, types):
    assert check_optional_schema(schema).root_node.types == types


@pytest.mark.parametrize(
    ("keywords", "holds_json"),
    [
        ({"contentMediaType": "application/json"}, True),
        ({"contentMediaType": "application/ld+json; charset=utf-8"}, True),
        ({"contentSchema": {"type": "object"}}, True),
        ({"description": "A JSON string with the plan."}, True),
        ({"description": "The tool's input, as stringified JSON"}, True),
        ({"description": "JSON-encoded list of ids, e.g. [1, 2]"}, True),
        ({"description": "Request body in JSON format"}, True),
        ({"description": "A JSON object or array, serialized to a string."}, True),
        ({"description": "Arguments (JSON)"}, True),
        ({"description": "Must be valid JSON."}, True),
        ({"contentMediaType": "text/plain", "description": "JSON"}, False),
        ({"description": "The text of the file."}, False),
        ({"description": "Path to a JSON file"}, False),
        ({"description": "Content to write, such as code or JSON"}, False),
        ({"description": "JSON or YAML document"}, False),
        ({"description": "Plain text, not JSON."}, False),
        ({"description": "JSONPath expression"}, False),
        ({"description": "JSON Lines, one record each"}, False),
        ({"description": "The new text for package.json"}, False),
    ],
)
def test_schema_node_detects_json_string_declarations(keywords, holds_json):
    assert (check_optional_schema({"type": "string", **keywords}).root_node.content is not None) == holds_json


def iter_schemas(node):
    if isinstance(node, list):
        yield from (schema for part in node for schema in iter_schemas(part))
    elif isinstance(node, dict):
        for key, part in node.items():
            yield from (
                [part] if key in ("parameters", "schema") and isinstance(part, dict) else iter_schemas(part)
            )


def test_check_schema_accepts_every_golden_schema():
    paths = get_data_path("golden").glob("*.jsonl")
    rows = [json.loads(line) for path in paths for line in path.read_bytes().splitlines()]
    schemas = {json.dumps(schema): schema for row in rows for schema in iter_schemas(row.get("request"))}
    assert len(schemas) > 200
    for schema in schemas.values():
        schema_node = check_optional_schema(schema).root_node
        assert all(schema_node.is_valid(value) <= bool(schema_node.types) for value in ({}, [], "a", 1, None))


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": ["string", "null"], "enum": ["a", "b"]}, [None, "a"], ["c"]),
        ({"type": "string", "enum": ["a"]}, ["a"], [None]),
        ({"type": ["boolean", "null"], "enum": [True]}, [True], [None]),
        ({"pattern": r"^\w+$"}, ["José", "Иван_1", "名前"], ["a b", "a\u3000b", "a→b", "🚀"]),
        ({"pattern": r"^[\w.-]{1,255}$"}, ["é.-"], ["é/", "é" * 256]),
        ({"pattern": r"^[a-z]\w$"}, ["aé"], ["éa"]),
        ({"pattern": r"^[^\w]\\w$"}, ["é\\w"], ["a\\w", "é\\é"]),
        ({"pattern": r"^(?!\w)"}, ["é"], ["a"]),
    ],
)
def test_check_schema_widens_nullable_enums_and_word_classes(schema, valid, invalid):
    checked = check_schema(schema, "schema")
    assert [value for value in valid + invalid if checked.find_violation(value) is None] == valid
