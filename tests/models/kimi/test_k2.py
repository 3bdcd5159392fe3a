"""Tests of K2.6 behaviour that the goldens do not cover, and of the earlier K2 models."""

import dataclasses
import re

import pytest
from msgspec.structs import replace

from tests.models.kimi.samples import USER, make_function_tool, make_tool_call_message
from tests.support.checkpoints import get_checkpoint
from tests.support.conversations import make_tool_result
from tests.support.prompts import (
    build_model_format,
    decode_segments,
    get_model_format,
    render_chat_request,
    render_prompt_text,
)
from tests.support.real_vocabularies import get_llama_cpp_template_directory
from turnwright.models.registry import choose_family
from turnwright.protocol.chat_completions import read_request
from turnwright.types.errors import RequestError
from turnwright.types.request import Image, Message

# A simplified version of the text-only models' templates: tools as JSON, and no reasoning start marker.
EARLIER_TEMPLATE = """\
{%- if tools %}<|im_system|>tool_declare<|im_middle|>{{ tools | tojson }}<|im_end|>{% endif -%}
{%- for m in messages -%}
  <|im_user|>{{ m.role }}<|im_middle|>THINK{{ m.tool_call_id }}
  {%- for part in ([{'text': m.content}] if m.content is string else m.content) -%}
    {{ part.text or '<|media_start|>image<|media_content|><|media_pad|><|media_end|>' }}
  {%- endfor -%}
  {%- for call in m.tool_calls or [] -%}
    <|tool_calls_section_begin|>{{ call.id }} {{ call.function.arguments }}
  {%- endfor -%}
  <|im_end|>
{%- endfor -%}
<|im_assistant|>assistant<|im_middle|>"""


def render_k2_prompt(*messages, **fields):
    return render_prompt_text("kimi-k2.6", {"messages": list(messages), **fields})


def build_earlier_checkpoint(thinks):
    reasoning_block = "{% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    template = EARLIER_TEMPLATE.replace("THINK", reasoning_block if thinks else "")
    return dataclasses.replace(
        get_checkpoint("kimi-k2.6"), template=template, config={"model_type": "kimi_k2"}
    )


def resolve_request(model_format, **fields):
    return model_format.policy(read_request({"messages": [USER], **fields}))


def add_image(request):
    return replace(request, messages=(Message("user", (Image("data:", 3584, 3584),)),))


def test_choose_family_detects_k2_by_model_type_or_template():
    k26 = get_checkpoint("kimi-k2.6")
    for loaded in (
        k26,
        dataclasses.replace(k26, config={}),
        build_earlier_checkpoint(True),
        build_earlier_checkpoint(False),
    ):
        assert choose_family(loaded).name == "kimi-k2"


def test_k2_renumbers_reused_tool_call_ids_per_turn():
    text = render_k2_prompt(
        USER,
        make_tool_call_message(("x", "a", "{}"), ("y", "b.c-d", "{}")),
        *(make_tool_result("y"), make_tool_result("x")),
        make_tool_call_message(("x", "e", "{}"), ("x", "f", "{}")),
        *(make_tool_result("x"), make_tool_result("x"), make_tool_result("y")),
    )
    calls = ["functions.a:0", "functions.b.c-d:1", "functions.e:2", "functions.f:3"]
    assert re.findall(r"call_begin\|>(.*?)<", text) == calls
    assert re.findall("Return of (.*)", text) == [calls[1], calls[0], calls[2], calls[3], "y"]


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({}, False),
        ({"thinking": {"keep": "all"}}, True),
        ({"thinking": {"type": "disabled", "keep": "all"}}, False),
        ({"thinking": {"keep": "all"}, "chat_template_kwargs": {"preserve_thinking": False}}, False),
        ({"chat_template_kwargs": {"preserve_thinking": True, "thinking": False}}, True),
    ],
)
def test_k2_keeps_history_reasoning_only_when_requested(fields, kept):
    answer = {"role": "assistant", "content": "A", "reasoning_content": "zebra"}
    assert ("zebra" in render_k2_prompt(USER, answer, USER, **fields)) == kept


def test_k2_declaration_cache_distinguishes_equal_values_of_different_types():
    for value, expected_text in ((1, "1"), (True, "True"), (1.0, "1.0")):
        assert f"a?: {expected_text}\n" in render_k2_prompt(
            USER, tools=[make_function_tool("f", {"properties": {"a": {"enum": [value]}}})]
        )


def test_k2_template_kwargs_cannot_override_tool_declaration():
    text = render_k2_prompt(
        USER, tools=[make_function_tool("f")], chat_template_kwargs={"tools_ts_str": "mine"}
    )
    assert "type f = (_: {}) => any;" in text
    assert "mine" not in text


@pytest.mark.parametrize(
    "schema",
    [{"enum": 1}, {"anyOf": {}}, {"type": [[]]}, {"type": 1}, {"$ref": 1}, "string"]
    + [{"type": "object", key: 1} for key in ("properties", "required", "$defs", "description")],
    ids=str,
)
def test_k2_declaration_with_malformed_schema_falls_back_to_json(schema):
    assert '<|im_middle|>[{"function":' in render_k2_prompt(
        USER, tools=[make_function_tool("f", {"properties": {"a": schema}})]
    )


def test_k2_temperature_defaults_by_thinking_mode_unless_set():
    model_format = get_model_format("kimi-k2.6")
    assert (model_format.defaults.sampling.temperature, model_format.defaults.sampling.top_p) == (1.0, 0.95)
    assert resolve_request(model_format).sampling.temperature is None
    assert resolve_request(model_format, reasoning_effort="none").sampling.temperature == 0.6
    assert resolve_request(model_format, reasoning_effort="none", temperature=1.5).sampling.temperature == 1.5


def test_k2_large_image_is_capped_at_4096_tokens():
    model_format = get_model_format("kimi-k2.6")
    assert model_format.render(add_image(resolve_request(model_format))).image_tokens == (4096,)


def test_k2_instruct_disables_thinking():
    model_format = build_model_format(build_earlier_checkpoint(False))
    assert model_format.syntax.reasoning is None
    assert model_format.defaults.sampling.temperature == 0.6
    assert resolve_request(model_format, reasoning_effort="high").thinking.enabled is False
    with pytest.raises(RequestError, match="cannot think"):
        resolve_request(model_format, thinking={"type": "enabled"})


def test_k2_thinking_model_hides_reasoning_when_thinking_is_disabled():
    model_format = build_model_format(build_earlier_checkpoint(True))
    assert resolve_request(model_format).thinking.enabled
    assert model_format.defaults.sampling.temperature == 1.0
    off = resolve_request(model_format, reasoning_effort="none")
    assert off.thinking.hidden
    assert off.sampling.temperature is None


def test_k2_template_with_hard_coded_thinking_always_thinks_and_keeps_reasoning():
    k26 = get_checkpoint("kimi-k2.6")
    fixed = "{% set thinking = true %}{% set preserve_thinking = true %}"
    model_format = build_model_format(dataclasses.replace(k26, template=fixed + k26.template))
    answered = {"role": "assistant", "content": "Hi", "reasoning_content": "zebra"}
    body = {"messages": [USER, answered, USER], "reasoning_effort": "none"}
    text = decode_segments(k26.vocabulary, render_chat_request(None, body, model_format).pieces)
    assert "<think>zebra</think>Hi" in text
    assert text.endswith("<think>")
    assert resolve_request(model_format, reasoning_effort="none").thinking.hidden


@pytest.mark.parametrize("thinks", [False, True])
def test_earlier_k2_models_use_native_call_ids_and_reject_images(thinks):
    loaded = build_earlier_checkpoint(thinks)
    model_format = build_model_format(loaded)
    body = {
        "messages": [USER, make_tool_call_message(("x", "f", '{"a":1}')), make_tool_result("x")],
        "tools": [make_function_tool("f")],
    }
    text = decode_segments(loaded.vocabulary, render_chat_request(None, body, model_format).pieces)
    assert '[{"type": "function"' in text
    assert 'functions.f:0 {"a":1}' in text
    assert "functions.f:0done" in text
    with pytest.raises(RequestError, match="no images"):
        model_format.render(add_image(resolve_request(model_format)))


@pytest.mark.parametrize("name", ["Kimi-K2-Instruct", "Kimi-K2-Thinking"])
def test_k2_sorts_tool_results_if_template_ignores_result_ids(name):
    source = (get_llama_cpp_template_directory() / f"{name}.jinja").read_text(encoding="utf-8")
    loaded = dataclasses.replace(get_checkpoint("kimi-k2.6"), template=source)
    messages = [
        USER,
        make_tool_call_message(("x", "f", "{}"), ("y", "g", "{}")),
        make_tool_result("y", "G"),
        make_tool_result("x", "F"),
    ]
    text = decode_segments(
        loaded.vocabulary,
        render_chat_request(None, {"messages": messages}, build_model_format(loaded)).pieces,
    )
    assert "Return of functions.f:0\nF" in text
    assert "Return of functions.g:1\nG" in text


def test_k2_template_without_history_tool_calls_emits_warning():
    loaded = build_earlier_checkpoint(False)
    first_release = dataclasses.replace(loaded, template=re.sub(r".*section_begin.*\n", "", loaded.template))
    assert not build_model_format(loaded).warnings
    assert "omits earlier tool calls" in build_model_format(first_release).warnings[0]
