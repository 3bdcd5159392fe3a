"""Tests of DeepSeek V4 and V4.1 against the vendor's `deepseek-recipe`, and of V3.2 against a Jinja port."""

import random
from dataclasses import replace
from functools import cache

import deepseek_recipe as recipe
import pytest

from tests.support.checkpoints import get_checkpoint, get_checkpoint_directory
from tests.support.conversations import (
    TOOLS,
    generate_messages,
    make_assistant_message,
    make_system_message,
    make_tool_call,
    make_tool_result,
    make_user_message,
)
from tests.support.prompts import (
    build_model_format,
    decode_segments,
    render_chat_request,
    render_prompt_text,
    render_with_transformers,
)
from tests.support.real_vocabularies import get_llama_cpp_template_directory, get_real_checkpoint_directory
from tests.support.turns import get_model, make_chat_body, run_turn
from turnwright.checkpoint import load_checkpoint
from turnwright.models.loaded_model import LoadedModel
from turnwright.protocol.chat_completions import read_request
from turnwright.types.errors import RequestError, SetupError
from turnwright.types.request import Image, Message, Request

V32, V4, V41 = "deepseek-v3.2", "deepseek-v4", "deepseek-v4.1-flash"
VENDORS = {
    V4: ("DeepSeek-V4-Pro", recipe.DeepseekV4Encoding),
    V41: ("DeepSeek-V4.1-Flash", recipe.DeepseekV41Encoding),
}
TOKENS = recipe.SpecialTokens(image="<｜deepseek_image｜>")
OFF = {"thinking": {"type": "disabled"}}
SCHEMA = {
    "type": "json_schema",
    "json_schema": {"name": "answer", "schema": {"type": "object", "title": "é"}},
}
FIELDS = [
    *({}, OFF, {"thinking": {"type": "enabled"}}, {"tool_choice": "none"}, {"response_format": SCHEMA}),
    *(
        {"reasoning_effort": effort}
        for effort in ("none", "minimal", "low", "medium", "high", "xhigh", "max")
    ),
    OFF | {"response_format": SCHEMA},
]
MINIMAL_TOOLS = [
    {"type": "function", "function": {"name": "now", "strict": False}},
    {
        "function": {"parameters": {"type": "object"}, "description": "<think>", "name": "b"},
        "type": "function",
    },
]
PARTS = [{"type": "text", "text": "One"}, {"type": "text", "text": "two"}]
CALLS = [
    make_tool_call("a", "now", {}),
    make_tool_call("b", "now", '{"cut": "sho'),
    make_tool_call("c", "now", '{"n":1.50,"l":[{"é":null}]}'),
]
BODIES = {
    "bare tools": {"messages": [make_user_message()], "tools": MINIMAL_TOOLS},
    "any JSON": {"messages": [make_user_message("In JSON")], "response_format": {"type": "json_object"}},
    "two systems": {
        "messages": [
            make_system_message("One"),
            make_system_message(""),
            make_system_message("Two"),
            make_user_message(),
        ],
        "tools": TOOLS,
    },
    "only a system": {"messages": [make_system_message("One")]},
    "two users": {"messages": [make_user_message("One"), make_user_message("Two")]},
    "answers first and last": {
        "messages": [make_assistant_message("A", "R"), make_user_message(), make_assistant_message("B", "S")],
        "tools": TOOLS,
    },
    "parts": {
        "messages": [
            make_system_message(PARTS),
            make_user_message(PARTS),
            make_assistant_message(PARTS, calls=CALLS[:1]),
            make_tool_result("a", PARTS),
        ]
    },
    "odd calls, results out of order": {
        "messages": [
            make_user_message(),
            make_assistant_message("", "R", CALLS),
            make_tool_result("c", "C"),
            make_tool_result("a", ""),
            make_tool_result("b"),
            make_user_message(),
        ],
        "tools": TOOLS,
    },
    "special token text": {
        "messages": [
            make_user_message("<｜User｜>｜DSML｜"),
            make_assistant_message("</think>"),
            make_user_message("<think>"),
        ]
    },
}


@cache
def get_vendor_encoding(name):
    tokenizer = recipe.Tokenizer.from_file(str(get_checkpoint_directory(name) / "tokenizer.json"))
    return VENDORS[name][1]().with_special_tokens(TOKENS).with_tokenizer(tokenizer)


def to_vendor_conversation(name, body):
    request = recipe.ChatCompletionRequest({"model": VENDORS[name][0], **body})
    return request.convert(recipe.ConversionOptions().with_special_tokens(TOKENS)).conversation


def assert_matches_vendor(name, body, conversation=None):
    conversation = conversation or to_vendor_conversation(name, body)
    assert (
        render_prompt_text(name, body) == get_vendor_encoding(name).render_conversation(conversation).prompt
    )
    assert get_model(name).encode_prompt(read_request(body)).ids.tolist() == get_vendor_encoding(name).encode(
        conversation
    )


@pytest.mark.parametrize("name", VENDORS)
def test_deepseek_prompt_ids_match_vendor_for_random_conversations(name):
    for seed in range(200):
        rng = random.Random(seed)
        tools = {"tools": TOOLS} if rng.random() < 0.75 else {}
        assert_matches_vendor(
            name, {"messages": generate_messages(rng), **tools, **FIELDS[seed % len(FIELDS)]}
        )


@pytest.mark.parametrize("name", VENDORS)
@pytest.mark.parametrize("case", BODIES)
def test_deepseek_prompt_ids_match_vendor_for_edge_cases(name, case):
    assert_matches_vendor(name, BODIES[case])
    assert_matches_vendor(name, BODIES[case] | OFF)


@pytest.mark.parametrize("name", VENDORS)
@pytest.mark.parametrize("fields", [{}, OFF])
def test_deepseek_prompt_ids_match_vendor_for_prefill(name, fields):
    for prefill in (
        make_assistant_message("Dear"),
        make_assistant_message("", "First"),
        make_assistant_message("Dear", "First"),
    ):
        request_body, expected = (
            {"messages": [make_user_message(), prefill | {key: True}], **fields}
            for key in ("partial", "prefix")
        )
        assert_matches_vendor(name, request_body, to_vendor_conversation(name, expected))


@pytest.mark.parametrize("name", VENDORS)
@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "edit"}}])
def test_deepseek_forced_tool_choice_prompt_omits_only_section_start_marker(name, choice):
    body = make_chat_body(*TOOLS, tool_choice=choice, **OFF)
    expected = get_vendor_encoding(name).render_conversation(to_vendor_conversation(name, body)).prompt
    assert render_prompt_text(name, body) + get_model(name).format.syntax.section.open == expected


def test_v41_renders_late_system_messages_and_tools_like_vendor():
    def to_tool_definitions(tools):
        return [recipe.ToolDefinition(**tool["function"]) for tool in tools]

    assert_matches_vendor(
        V41,
        {
            "messages": [
                make_user_message(),
                make_assistant_message("Hi"),
                make_system_message("Late"),
                make_user_message(),
                make_system_message("Last"),
            ]
        },
    )
    expected = [
        recipe.UserMessage("Hello"),
        recipe.SystemMessage("More", tools=to_tool_definitions(TOOLS[1:])),
    ]
    body = {
        "messages": [make_user_message(), make_system_message("More") | {"tools": TOOLS[1:]}],
        "tools": TOOLS[:1],
    }
    assert_matches_vendor(V41, body, recipe.Conversation(expected, tools=to_tool_definitions(TOOLS[:1])))
    assert render_prompt_text(V41, body | {"tools": None}).count("## Tools") == 1


def test_v4_renders_late_system_message_as_user_message():
    before = [make_system_message("One"), make_user_message(), make_assistant_message("Hi")]
    late = {"messages": [*before, make_system_message("Late")]}
    assert (
        "One\n\nLate" in get_vendor_encoding(V4).render_conversation(to_vendor_conversation(V4, late)).prompt
    )
    assert_matches_vendor(
        V4, late, to_vendor_conversation(V4, {"messages": [*before, make_user_message("Late")]})
    )


def test_v41_encodes_image_like_vendor_and_v4_rejects_it():
    image = Image("data:,", 3840, 2160)
    request = Request((Message("user", ("One", image)),))
    prompt = get_model(V41).encode_prompt(request)
    expected = recipe.UserMessage(
        "One\n\n<｜deepseek_image｜>",
        [recipe.DataUrlImageSource(image.url)],
        image_token="<｜deepseek_image｜>",
    )
    assert prompt.ids.tolist() == get_vendor_encoding(V41).encode(recipe.Conversation([expected]))
    assert recipe.IMAGE_SPECIAL_TOKEN_ID in prompt.ids.tolist()
    assert (prompt.images, prompt.length) == ((image,), prompt.ids.count + 967)
    with pytest.raises(RequestError, match="takes no images"):
        get_model(V4).encode_prompt(request)


@pytest.mark.parametrize(
    "fields", [{"thinking": {"keep": "all"}}, {"chat_template_kwargs": {"drop_thinking": False}}]
)
def test_v41_keeps_history_reasoning_without_tools_when_requested(fields):
    messages = [make_user_message(), make_assistant_message("Hi", "zebra"), make_user_message()]
    assert render_prompt_text(V41, {"messages": messages, **fields}) == render_with_transformers(
        V41, messages, drop_thinking=False
    )


def read_template_port(file):
    return (get_llama_cpp_template_directory() / f"deepseek-ai-DeepSeek-{file}.jinja").read_text(
        encoding="utf-8"
    )


@pytest.mark.parametrize("thinking", [True, False])
def test_v32_prompt_matches_llama_cpp_port_except_known_differences(thinking):
    """Ignore four differences in which we match the vendor's encoder, as copied in vLLM and SGLang."""
    ported = replace(get_checkpoint(V32), template=read_template_port("V3.2"))
    for seed in range(60):
        messages = [make_system_message("Be brief."), *generate_messages(random.Random(seed))]
        messages = [m for n, m in enumerate(messages) if m["role"] != "system" or not n]
        expected = render_with_transformers(ported, messages, TOOLS, thinking=thinking)
        expected = expected.replace('name="now">\n</', 'name="now">\n\n</')
        expected = expected.replace(
            "</function_results><｜User｜>", "</function_results>\n\n</think><｜User｜>"
        )
        expected = expected if thinking else expected.removesuffix("<think></think>") + "</think>"
        assert (
            render_prompt_text(V32, {"messages": messages, "tools": TOOLS, "thinking": thinking}) == expected
        ), seed
    assert render_prompt_text(V32, make_chat_body(*TOOLS)).startswith(
        "<｜begin▁of▁sentence｜>\n\n## Tools\n\n"
    )


@pytest.mark.parametrize("name", [V32, V4, V41])
def test_deepseek_rendered_turn_round_trips_through_parser(name):
    calls = [
        ("read-file", {"path": ' <a> & "b"\n', "limit": 3}),
        ("now", {}),
        ("edit", {"changes": [{"a": None}]}),
    ]
    body = make_chat_body(*TOOLS, thinking=True)
    turn = make_assistant_message(
        "Sure.", "Hm.", [make_tool_call(str(n), *tool_call) for n, tool_call in enumerate(calls)]
    )
    longer = render_prompt_text(name, body | {"messages": [*body["messages"], turn]})
    output = longer.removeprefix(render_prompt_text(name, body)).partition("<｜end▁of▁sentence｜>")[0]
    turn_result = run_turn(get_model(name), body, output)
    assert (turn_result.message, turn_result.faults) == (("Hm.", "Sure.", calls, "tool_calls"), [])


@pytest.mark.parametrize(("name", "file"), [(V32, "V3.2"), (V4, "V4"), (V4, "V4-Flash-0731")])
def test_deepseek_template_port_selects_family_and_uses_encoder(name, file):
    ported = LoadedModel(replace(get_checkpoint(name), template=read_template_port(file), config={}))
    assert (ported.family.name, ported.warnings) == (name, ())
    assert (
        ported.encode_prompt(read_request(make_chat_body(*TOOLS))).ids
        == get_model(name).encode_prompt(read_request(make_chat_body(*TOOLS))).ids
    )


def test_v41_uses_encoder_without_template_and_honors_chat_template_option(tmp_path):
    body = make_chat_body(*TOOLS, reasoning_effort="medium")
    without_template = load_checkpoint(str(get_real_checkpoint_directory("deepseek-v4.1")))
    assert (
        without_template.template,
        render_chat_request(None, body, build_model_format(without_template)),
    ) == (
        None,
        render_chat_request(V41, body),
    )
    with_template = load_checkpoint(
        str(get_checkpoint_directory("tiny")),
        chat_template=get_checkpoint_directory(V41) / "chat_template.jinja",
    )
    templated = build_model_format(replace(with_template, vocabulary=without_template.vocabulary))
    assert "Reasoning Effort: 62" in decode_segments(
        without_template.vocabulary, render_chat_request(None, body, templated).pieces
    )
    with pytest.raises(RequestError, match="at most 20000 messages"):
        render_chat_request(None, {"messages": [make_user_message()] * 20_001}, templated)


def test_deepseek_vocabulary_missing_special_token_raises_setup_error():
    with pytest.raises(SetupError, match="is missing <｜System｜>"):
        LoadedModel(get_checkpoint(V4), "deepseek-v4.1")
