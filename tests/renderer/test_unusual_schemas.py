"""Tests that real templates render the unusual tool schemas that MCP servers send."""

import json
from functools import cache

import pytest

from tests.support.checkpoints import NAMES
from tests.support.conversations import TOOLS, make_user_message
from tests.support.prompts import render_prompt_text
from tests.support.real_vocabularies import get_llama_cpp_template_directory
from turnwright.renderer.template import ChatTemplate
from turnwright.tokenizer import Vocabulary
from turnwright.types.errors import RequestError

TEXT = {"type": "string", "description": "Some text."}
PROPERTIES = [
    *(True, False, {}, {"type": "string"}, {"type": "null"}, {"$ref": "#/$defs/Text"}),
    TEXT | {"required": True},
    TEXT | {"description": None},
    TEXT | {"type": ["string", "null"]},
    TEXT | {"enum": ["a", None]},
    {"enum": [1, None, "a"], "default": 1},
    {"anyOf": [TEXT, {"type": "null"}], "default": None},
    {"oneOf": [TEXT, True, {"const": 1}], "default": 1},
    *({"type": "array"} | more for more in ({}, {"items": True}, {"items": {}}, {"items": [TEXT]})),
    {"type": "array", "items": {"type": ["object", "null"], "properties": {"any": True}}},
    *({"type": "object"} | more for more in ({}, {"additionalProperties": False}, {"properties": {}})),
    {"type": "object", "required": True, "properties": {"inner": TEXT | {"required": False}}},
]
USUAL = {"type": "object", "properties": {"zebra": TEXT}, "required": ["zebra"], "$defs": {"Text": TEXT}}
PARAMETERS = [
    *(USUAL | {"properties": {"zebra": schema}} for schema in PROPERTIES),
    *(USUAL | {"required": required} for required in (True, None, ["absent"])),
    USUAL | {"properties": dict.fromkeys(("zebra", "items", "type", "properties", "keys", "get"), TEXT)},
    *({}, {"type": "object"}, {"type": "object", "properties": None}, {"properties": {"zebra": TEXT}}),
    *({"anyOf": [USUAL]}, {"$ref": "#/$defs/All", "$defs": {"All": USUAL}}),
]
FUNCTIONS = [
    *({"description": "Odd.", "parameters": parameters} for parameters in PARAMETERS),
    *({"parameters": USUAL}, {"description": "Odd."}, {}),
]
ODD_TOOLS = [{"type": "function", "function": {"name": "odd_one"} | function} for function in FUNCTIONS]


@cache
def load_template(name):
    source = (get_llama_cpp_template_directory() / f"{name}.jinja").read_text(encoding="utf-8")
    return ChatTemplate(source, Vocabulary.from_byte_tokens([]), {"bos_token": "<s>", "eos_token": "</s>"})


def try_render_unmodified(name, tools):
    try:
        return load_template(name).render_plain([make_user_message()], tools, {})
    except RequestError:
        return None


def test_templates_with_tool_support_render_unusual_schemas():
    names = [path.stem for path in get_llama_cpp_template_directory().glob("*.jinja")]
    names = [name for name in names if "The time." in (try_render_unmodified(name, TOOLS[:1]) or "")]
    simplified = set()
    for name in names:
        for tool in ODD_TOOLS:
            actual, reference = (
                load_template(name).render([make_user_message()], [tool], {}),
                try_render_unmodified(name, [tool]),
            )
            if reference is None:
                simplified.add(name)
                assert "odd_one" in actual, (name, tool)
                assert "zebra" in actual or "zebra" not in json.dumps(tool), (name, tool)
            else:
                assert len(actual) == len(reference), (name, tool)  # some print the time of day
    assert len(names) > 50
    assert {"google-gemma-4-31B-it", "ByteDance-Seed-OSS"} < simplified


@pytest.mark.parametrize("name", NAMES)
def test_builtin_family_renders_unusual_schemas(name):
    for tool in ODD_TOOLS:
        assert "odd_one" in render_prompt_text(name, {"messages": [make_user_message()], "tools": [tool]}), (
            tool
        )


def test_draft3_required_flag_is_normalized_without_changing_other_tools():
    def build_tools(parameters):
        return [
            *TOOLS,
            {"type": "function", "function": ODD_TOOLS[0]["function"] | {"parameters": parameters}},
        ]

    inner = {"description": "A box.", "type": "object", "properties": {"zebra": TEXT}}
    sent = build_tools({"type": "object", "properties": {"box": inner | {"required": True}}})
    expected = build_tools({"type": "object", "properties": {"box": inner}, "required": ["box"]})
    name = "google-gemma-4-31B-it"
    assert try_render_unmodified(name, sent) is None
    assert load_template(name).render([make_user_message()], sent, {}) == try_render_unmodified(
        name, expected
    )


def test_unsimplifiable_schema_is_appended_to_description():
    parameters = USUAL | {"properties": {"zebra": TEXT | {"type": ["integer", "null"], "minimum": 3}}}
    tool = {"type": "function", "function": {"name": "odd", "description": "Odd.", "parameters": parameters}}
    prompt = load_template("NousResearch-Hermes-3-Llama-3.1-8B-tool_use").render(
        [make_user_message()], [tool], {}
    )
    assert f"odd(zebra: int) - Odd. Its arguments follow this JSON Schema: {json.dumps(parameters)}" in prompt
