"""Tests of the generic family, on templates in the styles of unknown checkpoints."""

from dataclasses import replace

import pytest

from tests.support.checkpoints import get_checkpoint, write_checkpoint
from tests.support.conversations import (
    TOOLS,
    make_assistant_message,
    make_system_message,
    make_tool_call,
    make_tool_result,
    make_user_message,
)
from tests.support.prompts import (
    build_model_format,
    decode_segments,
    get_model_format,
    render_chat_request,
    render_prompt_text,
)
from tests.support.turns import make_chat_body, run_turn
from turnwright.checkpoint import load_checkpoint
from turnwright.models.loaded_model import LoadedModel
from turnwright.types.errors import RequestError
from turnwright.types.request import Sampling

SPECIAL_TOKENS = "<eos> <turn> <end> <think> </think> <calls>"
TURNS = "{% for m in messages %}<turn>{{ m.role }}:{{ m.content }}<end>{% endfor %}<turn>assistant:"
ALTERNATING = (
    "{% for m in messages %}{% if m.role != ('user', 'assistant')[loop.index0 % 2] %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}{% endfor %}" + TURNS
)
LOOP = [
    make_user_message("Go"),
    make_assistant_message(
        "Sure.", calls=[make_tool_call("a", "now", {}), make_tool_call("b", "edit", {"force": True})]
    ),
]
LOOP += [make_tool_result("b", "B"), make_tool_result("a", "A")]


def build_template_with_calls(written):
    return "{{ tools | tojson if tools }}" + TURNS.replace(
        "<end>", "{% for c in m.tool_calls or [] %}" + written + "{% endfor %}<end>"
    )


@pytest.fixture
def load(tmp_path):
    return lambda template: load_checkpoint(str(write_checkpoint(tmp_path, template, SPECIAL_TOKENS)))


def render_messages(loaded, messages, **fields):
    return decode_segments(
        loaded.vocabulary,
        render_chat_request(None, {"messages": messages, **fields}, build_model_format(loaded)).pieces,
    )


def test_generic_renders_tools_calls_and_results_for_template_without_tool_support():
    declared, history = render_prompt_text("smollm2", {"messages": LOOP, "tools": TOOLS[:1]}).split(
        "<|im_end|>\n", 1
    )
    assert declared.startswith("<|im_start|>system\nYou answer requests")
    assert '<tools>\n{"name": "now", "description"' in declared
    assert history == (
        "<|im_start|>user\nGo<|im_end|>\n<|im_start|>assistant\nSure.\n"
        '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>\n'
        '<tool_call>\n{"name": "edit", "arguments": {"force": true}}\n</tool_call><|im_end|>\n'
        "<|im_start|>user\n<tool_response>\nA\n</tool_response>\n<tool_response>\nB\n</tool_response><|im_end|>\n"
        "<|im_start|>assistant\n"
    )
    assert "Turnwright's words" in get_model_format("smollm2").startup_info["tools"]
    assert not get_model_format("smollm2").warnings


def test_generic_merges_messages_for_template_requiring_alternating_roles(load):
    messages = [make_system_message("Rules"), *LOOP, make_user_message("More"), make_system_message("Note")]
    text = render_messages(load(ALTERNATING), messages, tools=TOOLS)
    assert text.startswith("<turn>user:Rules\n\nYou answer requests")
    assert text.endswith("B\n</tool_response>\n\nMore\n\nNote<end><turn>assistant:")
    assert text.count("<turn>") == 4


@pytest.mark.parametrize(
    ("written", "markers"),
    [
        (
            '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}',
            ('{"name": "{name}", "parameters": ', "}"),
        ),
        ("<calls>{{ c.function.name }}: {{ c.function.arguments | tojson }}", ("<calls>{name}: ", "")),
    ],
)
def test_generic_parses_json_tool_calls_in_template_format(load, written, markers):
    loaded = load(build_template_with_calls(written))
    assert (
        build_model_format(loaded).syntax.call.open,
        build_model_format(loaded).syntax.call.close,
    ) == markers
    assert render_messages(loaded, [make_user_message()], tools=TOOLS).startswith('[{"type": "function"')
    assert not build_model_format(loaded).warnings
    output = markers[0].replace("{name}", "read-file") + '{"path": "a}"}' + markers[1]
    for choice in ("auto", "required"):
        turn_result = run_turn(LoadedModel(loaded), make_chat_body(*TOOLS, tool_choice=choice), output)
        assert (turn_result.content, turn_result.calls, turn_result.faults) == (
            "",
            [("read-file", {"path": "a}"})],
            [],
        )


def test_generic_uses_tool_template_for_requests_with_tools(load):
    written = "<calls>{{ c.function.name }}: {{ c.function.arguments | tojson }}"
    loaded = replace(load("plain" + TURNS), tool_template=build_template_with_calls(written))
    assert render_messages(loaded, [make_user_message()]).startswith("plain")
    assert render_messages(loaded, [make_user_message()], tools=TOOLS).startswith('[{"type"')
    assert build_model_format(loaded).syntax.call.open == "<calls>{name}: "


def test_generic_passes_content_parts_to_parts_only_template(load):
    only_parts = TURNS.replace("{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}")
    assert render_messages(load(only_parts), LOOP, tools=TOOLS) == render_messages(
        load(TURNS), LOOP, tools=TOOLS
    )


def test_generic_detects_end_of_turn_token_as_stop(load):
    assert build_model_format(load(TURNS)).syntax.stops == ("<end>", "<eos>")


def test_generic_detects_reasoning_tags_in_template_source(load):
    assert build_model_format(load(TURNS)).syntax.reasoning is None
    always = load(TURNS + "<think>")
    assert render_chat_request(
        None, {"messages": [make_user_message()]}, build_model_format(always)
    ).opening == (always.vocabulary.special_token_ids["<think>"],)
    turn_result = run_turn(
        LoadedModel(always),
        {"messages": [make_user_message()], "enable_thinking": False},
        "Hm.</think>A title",
    )
    assert (turn_result.reasoning, turn_result.content) == ("", "A title")
    on_request = load(TURNS + "{{ '<think>' if thinking }}")
    assert not render_messages(on_request, [make_user_message()]).endswith("<think>")
    assert render_messages(on_request, [make_user_message()], reasoning_effort="low").endswith("<think>")


def test_generic_reads_sampling_defaults_from_generation_config():
    config = {"temperature": 0.3, "top_k": 5, "do_sample": False, "max_new_tokens": 16}
    defaults = build_model_format(replace(get_checkpoint("smollm2"), generation_config=config)).defaults
    assert (defaults.sampling, defaults.max_tokens) == (Sampling(temperature=0.3, top_k=5), None)


def test_generic_rejects_image_if_template_has_no_placeholder(load):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    with pytest.raises(RequestError, match="takes no images") as raised:
        render_messages(load(TURNS), [make_system_message("Hi"), make_user_message([image])])
    assert raised.value.param == "messages[1].content"


def test_generic_warns_if_reasoning_has_no_end_marker(load):
    [warning] = build_model_format(
        load(TURNS.replace("{{ m.content }}", "{{ m.reasoning_content }} {{ m.content }}"))
    ).warnings
    assert "arrives as content" in warning
