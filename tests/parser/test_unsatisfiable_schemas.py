import pytest

from tests.parser.samples import build_open_object, check_optional_schema
from turnwright.protocol.chat_completions import CHAT
from turnwright.protocol.messages import MESSAGES
from turnwright.protocol.responses import RESPONSES
from turnwright.turn.constraints import RequestConstraints
from turnwright.types.errors import RequestError

DATE, DATE_TIME = ({"type": "string", "format": name} for name in ("date", "date-time"))
ROOT = {"$ref": "#"}
LINKED_LIST = build_open_object(next=ROOT)
LOOP = {"$ref": "#/$defs/loop"}
DEFINITIONS = {"$defs": {"loop": build_open_object(next=LOOP)}}


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"oneOf": [DATE, DATE_TIME]}, "2026-03-01", 1),
        ({"oneOf": [{"$ref": "#/$defs/d"}, {"type": "string"}], "$defs": {"d": DATE}}, "a", 1),
        ({"oneOf": [{"type": "string", "description": text} for text in "ab"]}, "a", 1),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, 1.5, 1),
        ({"type": "array", "items": {"type": "string"}, "enum": ["EUR"]}, ["EUR"], [1]),
        ({"type": "integer", "enum": ["1", "2"]}, 1, "1"),
        ({"type": "number", "enum": [1, "2"]}, 1, 2),
        ({"type": "boolean", "const": "true"}, True, "true"),
        ({"type": "integer", "minimum": 5, "maximum": 1}, 3, "3"),
        ({"type": "string", "minLength": 2, "maxLength": 1}, "", 1),
    ],
)
def test_schema_enforces_only_satisfiable_keywords(schema, valid, invalid):
    assert check_optional_schema(schema).find_violation(valid) is None
    assert check_optional_schema(schema).find_violation(invalid) is not None


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        (LINKED_LIST, True),
        (ROOT, True),
        ({"properties": {"next": ROOT}, "required": ["next"]}, True),
        (build_open_object(label="string", next={"allOf": [ROOT]}), True),
        (build_open_object(children={"type": "array", "items": ROOT, "minItems": 1}), True),
        (build_open_object(next={"anyOf": [ROOT, build_open_object(inner=ROOT)]}), True),
        (build_open_object([], start=LOOP) | DEFINITIONS, True),
        (build_open_object(start={"anyOf": [LOOP, {"type": "null"}]}) | DEFINITIONS, False),
        (build_open_object([], next=ROOT), False),
        (build_open_object(children={"type": "array", "items": ROOT}), False),
        (build_open_object(next={"anyOf": [ROOT, {"type": "null"}]}), False),
        (build_open_object(next={**ROOT, "nullable": True}), False),
        ({**LINKED_LIST, "type": ["object", "null"]}, False),
    ],
)
def test_schema_detects_infinite_recursion(schema, expected):
    assert check_optional_schema(schema).is_infinite == expected


def read_request(api, *, strict=True, is_format=False):
    """Return a request in `api` whose tool, or with `is_format` whose response format, is `LINKED_LIST`."""
    turns = [{"role": "user", "content": "Go."}]
    tool = {"name": "link", "strict": strict}
    response_format = {"type": "json_schema", "name": "link", "strict": strict, "schema": LINKED_LIST}
    body, with_tool, with_format = {
        "chat": (
            {"messages": turns},
            {"tools": [{"type": "function", "function": {**tool, "parameters": LINKED_LIST}}]},
            {"response_format": {"type": "json_schema", "json_schema": response_format}},
        ),
        "messages": (
            {"messages": turns, "max_tokens": 9},
            {"tools": [{**tool, "input_schema": LINKED_LIST}]},
            {"output_config": {"format": {"type": "json_schema", "schema": LINKED_LIST}}},
        ),
        "responses": (
            {"input": turns},
            {"tools": [{"type": "function", **tool, "parameters": LINKED_LIST}]},
            {"text": {"format": response_format}},
        ),
    }[api.name]
    return api.read({"model": "m", **body, **(with_format if is_format else with_tool)}).request


@pytest.mark.parametrize("api", [CHAT, MESSAGES, RESPONSES], ids=lambda api: api.name)
@pytest.mark.parametrize(
    ("is_format", "owner"), [(False, "the strict tool link"), (True, "the response format")]
)
def test_strict_schema_without_finite_instance_is_rejected_by_name(api, is_format, owner):
    with pytest.raises(RequestError, match=f"schema of {owner} .* no finite instance"):
        RequestConstraints.from_request(read_request(api, is_format=is_format))


def test_non_strict_tool_without_finite_instance_is_accepted():
    assert "link" in RequestConstraints.from_request(read_request(CHAT, strict=False)).schemas
