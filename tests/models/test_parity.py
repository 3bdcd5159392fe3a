"""Tests that prompts equal those of transformers, as text and token ids, wherever the template is correct."""

import random
from functools import cache

import pytest
from tokenizers import Tokenizer

from tests.support.checkpoints import (
    FAMILY_OF,
    REAL_VOCABULARY,
    TEST_VOCABULARY,
    get_checkpoint,
    get_checkpoint_directory,
)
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
    decode_segments,
    render_chat_request,
    render_prompt_text,
    render_with_transformers,
)

# These are compared with their vendors' encoders in separate tests.
ENCODED = [
    n for n in REAL_VOCABULARY if FAMILY_OF[n] in ("deepseek-v3.2", "deepseek-v4", "deepseek-v4.1", "gpt-oss")
]
TEMPLATES = (
    "smollm2",
    "mimo-v2.6",
    *(name for name in REAL_VOCABULARY if name not in ENCODED),
    *TEST_VOCABULARY,
)

# Each case has the request's thinking fields, and the equivalent template variables that the vendor
# documents.
UNSET = ({}, {})
ON = ({"thinking": {"type": "enabled"}}, {"enable_thinking": True})
OFF = ({"reasoning_effort": "none"}, {"enable_thinking": False})
KEEP = ({"thinking": {"keep": "all"}}, {"preserve_thinking": True})
KEEP_GLM = ({"thinking": {"keep": "all"}}, {"clear_thinking": False})


def make_effort_case(requested, expected_effort):
    return {"reasoning_effort": requested}, {"reasoning_effort": expected_effort}


def make_kwargs_case(**variables):
    return {"chat_template_kwargs": variables}, variables


def make_mode_case(switch, word):
    return switch[0], {"thinking_mode": word}


SWITCHES = {
    "mimo-v2.6": (ON, OFF, ({"reasoning_effort": "max"}, {})),
    "qwen3": (ON, OFF),
    "qwen3-coder": (OFF, ({"reasoning_effort": "high"}, {})),
    "qwen3.5": (ON, OFF),
    "qwen3.6": (ON, OFF, KEEP),
    "qwen3.8": (
        OFF,
        make_kwargs_case(preserve_thinking=False),
        make_effort_case("high", "xhigh"),
        make_effort_case("minimal", "low"),
    ),
    "glm-4.5": (ON, OFF),
    "glm-4.7": (ON, OFF, KEEP_GLM),
    "glm-5": (ON, OFF, make_kwargs_case(clear_thinking=False)),
    "glm-5.1": (ON, OFF, KEEP_GLM),
    "glm-5.2": (OFF, KEEP_GLM, make_effort_case("low", "high"), make_effort_case("xhigh", "max")),
    "glm-5.3": (
        ON,
        make_kwargs_case(clear_thinking=True),
        make_effort_case("low", "low"),
        make_effort_case("medium", "high"),
    ),
    "deepseek-v3.1": ((ON[0], {"thinking": True}), OFF, ({"reasoning_effort": "low"}, {"thinking": True})),
    "minimax-m2": (ON, make_kwargs_case(model_identity="You are a test.")),
    "minimax-m3": (
        make_mode_case(ON, "enabled"),
        make_mode_case(OFF, "disabled"),
        make_kwargs_case(thinking_mode="adaptive"),
    ),
}


@cache
def load_reference_tokenizer(path):
    return Tokenizer.from_file(str(path))


def render_vendor_prompt(name, messages, tools, variables):
    prompt = render_with_transformers(
        name, messages, tools, decode_arguments=name != "deepseek-v3.1", **variables
    )
    return prompt + "<think>" if name == "mimo-v2.6" and variables.get("enable_thinking", True) else prompt


@pytest.mark.parametrize("name", TEMPLATES)
def test_prompt_matches_transformers_for_random_conversations(name):
    vocabulary = get_checkpoint(name).vocabulary
    tokenizer = load_reference_tokenizer((get_checkpoint_directory(name) / "tokenizer.json").resolve())
    switches = (UNSET, *SWITCHES.get(name, ()))
    for seed in range(60):
        rng = random.Random(seed)
        messages = generate_messages(rng, tools=name != "smollm2")
        tools = None if name in ("smollm2", "deepseek-v3.1") or rng.random() < 0.25 else TOOLS
        fields, variables = switches[seed % len(switches)]
        expected = render_vendor_prompt(name, messages, tools, variables)
        pieces = render_chat_request(name, {"messages": messages, "tools": tools, **fields}).pieces
        assert decode_segments(vocabulary, pieces) == expected, seed
        assert vocabulary.encode_segments(pieces).tolist() == tokenizer.encode(expected).ids, seed


@pytest.mark.parametrize("name", ["mimo-v2.6", "qwen3.5", "glm-5.3", "deepseek-v4.1-flash", "minimax-m3"])
def test_prompt_matches_transformers_for_content_parts_and_images(name):
    def make_messages(image):
        parts = [{"type": "text", "text": "One"}, image, {"type": "text", "text": "two"}]
        return [
            make_user_message(parts),
            make_assistant_message("", "Hm", [make_tool_call("a", "now", {})]),
            make_tool_result("a", parts),
        ]

    sent = make_messages({"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}})
    expected = render_vendor_prompt(name, make_messages({"type": "image"}), None, {})
    assert render_prompt_text(name, {"messages": sent}) == expected


@pytest.mark.parametrize("name", ["mimo-v2.6", "qwen3", "qwen3-coder", "glm-5", "deepseek-v4.1-flash"])
def test_prompt_matches_transformers_for_additional_system_messages(name):
    messages = [
        make_system_message("One"),
        make_system_message("Two"),
        make_user_message(),
        make_assistant_message("Hi"),
        make_system_message("Three"),
        make_user_message(),
    ]
    assert render_prompt_text(name, {"messages": messages}) == render_vendor_prompt(name, messages, None, {})


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "glm-4.5", "glm-5.3", "minimax-m2", "deepseek-v3.1"])
def test_prompt_matches_transformers_for_reasoning_block_in_content(name):
    echoed = "<think>Weigh it.</think>Hi"
    messages = [
        make_user_message(),
        make_assistant_message(echoed),
        make_user_message(),
        make_assistant_message(echoed, calls=[make_tool_call("a", "now", {})]),
        make_tool_result("a"),
    ]
    messages = messages[:3] if name == "deepseek-v3.1" else messages
    pieces = render_chat_request(name, {"messages": messages}).pieces
    assert list(pieces) == get_checkpoint(name).vocabulary.split(
        render_vendor_prompt(name, messages, None, {})
    )
