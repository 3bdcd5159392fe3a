"""Every property, value and type of a tool's schema reaches the prompt."""

import json
import time

import pytest

from tests.support.checkpoints import NAMES
from tests.support.conversations import make_user_message
from tests.support.prompts import decode_segments, render_chat_request, render_with_transformers
from tests.support.public_templates import MODELS
from tests.support.turns import get_model
from turnwright.renderer.schema_inlining import inline_schema

GEMMA = "public/google-gemma-4-31B-it"
STRING = {"type": "string"}
NULL = {"type": "null"}


def build_object(**properties):
    return {"type": "object", "properties": properties}


def build_reference(name):
    return {"$ref": f"#/$defs/{name}"}


def build_tools(*schemas):
    functions = (
        {"name": f"tool_{index}", "description": "A tool.", "parameters": schema}
        for index, schema in enumerate(schemas)
    )
    return [{"type": "function", "function": function} for function in functions]


def render_tools(name, *schemas):
    body = {"messages": [make_user_message()], "tools": build_tools(*schemas)}
    return decode_segments(
        get_model(name).vocabulary, render_chat_request(name, body, get_model(name).format).pieces
    )


# Each word that begins with `zq` must be in the prompt.
SCHEMAS = [
    build_object(a=build_reference("A")) | {"$defs": {"A": build_object(zq_field=STRING)}},
    build_object(a={"$ref": "#/definitions/A"}) | {"definitions": {"A": STRING | {"enum": ["zq_value"]}}},
    build_object(a={"anyOf": [build_object(zq_optional=STRING), NULL]}),
    build_object(a={"anyOf": [build_object(zq_left=STRING), build_object(zq_right=STRING)]}),
    build_object(a={"type": "array", "items": build_reference("A")})
    | {"$defs": {"A": build_object(zq_item=STRING)}},
    build_object(a=build_reference("A")) | {"$defs": {"A": build_object(zq_next=build_reference("A"))}},
    build_object(a={"type": "object", "additionalProperties": build_object(zq_entry=STRING)}),
    build_object(a={"allOf": [build_object(zq_first=STRING), build_object(zq_second=STRING)]}),
    build_object(a=build_object(b=build_object(zq_nested=STRING | {"description": "zq_description"}))),
    build_object(a={"type": ["string", "null"], "enum": ["zq_nullable", None]}),
    build_object(a={"const": "zq_constant"}),
    build_object(description=STRING | {"enum": ["zq_keyword_name"]}),
    {"oneOf": [build_object(zq_root=STRING), build_object(b=STRING)]},
]


@pytest.mark.parametrize("name", [*NAMES, *(f"public/{name}" for name in MODELS)])
def test_prompt_has_every_name_and_value_of_the_schema(name):
    prompt = render_tools(name, *SCHEMAS)
    words = [word for word in json.dumps(SCHEMAS).split('"') if word.startswith("zq_")]
    assert [word for word in words if word not in prompt] == []


@pytest.mark.parametrize("name", [GEMMA, "gpt-oss"])
def test_optional_reference_is_declared_in_the_model_notation(name):
    level = STRING | {"enum": ["routine", "blocker"]}
    sent = build_object(level={"anyOf": [build_reference("Level"), NULL]}) | {"$defs": {"Level": level}}
    assert render_tools(name, sent) == render_tools(name, build_object(level=level | {"nullable": True}))
    assert "JSON Schema" not in render_tools(name, sent)


@pytest.mark.parametrize("name", [GEMMA, "gpt-oss"])
def test_reference_to_another_property_is_inlined(name):
    point = build_object(x=STRING)
    sent = build_object(start=point, end={"$ref": "#/properties/start"})
    assert render_tools(name, sent) == render_tools(name, build_object(start=point, end=point))


def test_gpt_oss_declares_any_of_as_a_union():
    prompt = render_tools("gpt-oss", build_object(size={"anyOf": [STRING, {"type": "integer"}]}))
    assert "size?:\n | string\n | number\n" in prompt


@pytest.mark.parametrize("name", ["qwen3", "qwen3-coder", "glm-5", "minimax-m2"])
def test_template_rendering_full_schema_keeps_prompt(name):
    assert render_tools(name, *SCHEMAS) == render_with_transformers(
        name, [make_user_message()], build_tools(*SCHEMAS)
    )


def test_schema_that_gemma_renders_is_unchanged():
    items = {"type": "array", "items": {"anyOf": [STRING, NULL]}}
    schema = build_object(mode=STRING | {"enum": ["a"]}, items=items, limit={"type": "integer", "minimum": 1})
    assert render_tools(GEMMA, schema) == render_with_transformers(
        GEMMA, [make_user_message()], build_tools(schema)
    )


def test_inline_schema_rejects_exponential_growth_quickly():
    definitions = {
        f"D{index}": build_object(**dict.fromkeys("abcdefgh", build_reference(f"D{index + 1}")))
        for index in range(12)
    }
    start = time.process_time()
    assert inline_schema(build_reference("D0") | {"$defs": definitions | {"D12": STRING}}, "anyOf") is None
    assert time.process_time() - start < 1
