"""Tests of the properties that every family's prompts must have."""

import json
import random
import re

import pytest

from tests.support.checkpoints import NAMES, get_checkpoint
from tests.support.conversations import (
    TOOLS,
    generate_tool_step,
    make_assistant_message,
    make_system_message,
    make_tool_call,
    make_tool_result,
    make_user_message,
)
from tests.support.prompts import decode_segments, get_model_format, render_chat_request, render_prompt_text
from turnwright.protocol.chat_completions import read_request
from turnwright.types.errors import RequestError

pytestmark = pytest.mark.parametrize("name", NAMES)

# These never render history reasoning: the models do not think, or their template drops it.
NO_REPLAY = ("smollm2", "qwen3-instruct-2507", "qwen3-coder", "qwen3-coder-next", "deepseek-v3.1")
NEVER_THINK = NO_REPLAY[:-1]
ALWAYS_THINK = (
    *("qwen3-thinking-2507", "glm-5.3", "glm-5.3-flash", "gpt-oss"),
    *("minimax-m2", "minimax-m2.5", "minimax-m2.7"),
)


def render_special_token_ids(name, body):
    return [piece for piece in render_chat_request(name, body).pieces if isinstance(piece, int)]


def build_request_with_text(text):
    """Return a request with `text` in every field that can reach the prompt."""
    schema = {"type": "object", "properties": {text: {"type": "string", "description": text, "enum": [text]}}}
    tool = {"type": "function", "function": {"name": text, "description": text, "parameters": schema}}
    half = len(text) // 2
    calls = [
        make_tool_call(text, text, {text: text, "nested": {text: [text]}}),
        make_tool_call("broken", text, "{" + text),
    ]
    return {
        "messages": [
            make_system_message(text),
            make_user_message([{"type": "text", "text": text[:half]}, {"type": "text", "text": text[half:]}])
            | {"name": text},
            make_assistant_message(f"So {text}", text, calls),
            make_tool_result(text, text),
            make_tool_result("broken", text),
            make_system_message(text),
            make_assistant_message(f"So {text}", text) | {"partial": True},
        ],
        "tools": [tool],
        "response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}},
        "chat_template_kwargs": {"model_identity": text, text: text},
    }


def test_request_text_cannot_inject_special_tokens(name):
    token_texts = [
        s
        for s in get_checkpoint(name).vocabulary.special_token_ids
        if not re.search("reserved|place▁holder", s)
    ]
    harmless = render_special_token_ids(name, build_request_with_text("harmless"))
    for text in (*token_texts, "".join(token_texts)):
        assert render_special_token_ids(name, build_request_with_text(text)) == harmless, text


def test_special_token_text_in_message_is_encoded_as_ordinary_text(name):
    vocabulary = get_checkpoint(name).vocabulary
    text = "".join(vocabulary.special_token_ids)
    ids = vocabulary.encode_segments(
        render_chat_request(name, {"messages": [make_user_message(text)]}).pieces
    ).tolist()
    assert text in vocabulary.decode(ids)
    in_prompt = [token_id for token_id in ids if token_id in vocabulary.special_token_ids.values()]
    assert in_prompt == render_special_token_ids(name, {"messages": [make_user_message()]})


def test_escaped_surrogates_in_history_arguments_render_without_special_tokens(name):
    def make_body(value):
        return {
            "messages": [
                make_user_message(),
                make_assistant_message(calls=[make_tool_call("a", "edit", json.dumps({"to": value}))]),
                make_tool_result("a"),
            ]
        }

    hostile = make_body("".join(map(chr, range(0xDC00, 0xE000))) + "\ud83d")
    assert render_special_token_ids(name, hostile) == render_special_token_ids(name, make_body("plain"))
    assert (
        get_checkpoint(name).vocabulary.encode_segments(render_chat_request(name, hostile).pieces).count > 0
    )


def test_tool_loop_prompt_extends_previous_prompt(name):
    vocabulary = get_checkpoint(name).vocabulary
    for seed in range(8):
        rng = random.Random(seed)
        messages, history = [make_system_message("Be brief."), make_user_message()], ""
        for step in range(5):
            rendered = render_chat_request(name, {"messages": messages, "tools": TOOLS})
            prompt = decode_segments(vocabulary, rendered.pieces)
            assert prompt.startswith(history), (seed, step)
            # A template's reasoning markers in history may differ from those in its generation prompt.
            history = prompt.removesuffix(decode_segments(vocabulary, rendered.opening))
            messages += generate_tool_step(rng, step)
            if rng.random() < 0.4:
                messages.append(make_system_message(f"{900 - step} tokens left"))


def test_late_system_message_keeps_its_position_in_prompt(name):
    prompt = render_prompt_text(
        name,
        {
            "messages": [
                make_system_message("FIRST"),
                make_user_message(),
                make_assistant_message("REPLY"),
                make_system_message("NOTE"),
                make_user_message("END"),
            ]
        },
    )
    assert prompt.index("FIRST") < prompt.index("REPLY") < prompt.index("NOTE") < prompt.index("END")


def test_prompt_contains_each_part_of_tool_turn_once(name):
    calls = [
        make_tool_call("a", "read-file", {"path": "ALPHA"}),
        make_tool_call("b", "read-file", {"path": "BETA"}),
    ]
    messages = [
        make_system_message("SYS1"),
        make_system_message("SYS2"),
        make_user_message("QUERY"),
        make_assistant_message("SAID", "zebra-41", calls),
    ]
    messages += [
        make_tool_result("a", "FOUND1"),
        make_tool_result("b", [{"type": "text", "text": t} for t in ("FOUND2", "FOUND3")]),
    ]
    prompt = render_prompt_text(name, {"messages": messages, "tools": TOOLS, "reasoning_effort": "high"})
    for word in (
        "SYS1",
        "SYS2",
        "Reads a file.",
        "QUERY",
        "SAID",
        "ALPHA",
        "BETA",
        "FOUND1",
        "FOUND2",
        "FOUND3",
    ):
        assert prompt.count(word) == 1, word
    assert prompt.count("zebra-41") == (name not in NO_REPLAY)


def test_reasoning_and_reasoning_content_render_same_prompt(name):
    def render_with_field(field):
        call_message = make_assistant_message(calls=[make_tool_call("a", "now", {})]) | {field: "zebra-41"}
        return render_prompt_text(
            name, {"messages": [make_user_message(), call_message, make_tool_result("a")], "tools": TOOLS}
        )

    assert render_with_field("reasoning") == render_with_field("reasoning_content")


def test_prompt_declares_message_tools_and_request_tools(name):
    for position in (0, 2):
        messages = [make_user_message(), make_assistant_message("Hi"), make_user_message()]
        messages.insert(position, {"role": "system", "tools": TOOLS[1:2]})
        prompt = render_prompt_text(name, {"messages": messages, "tools": TOOLS[:1]})
        assert (prompt.count("The time."), prompt.count("Reads a file.")) == (1, 1)


@pytest.mark.parametrize(
    "arguments", ['{"cmd": "l', "[1]", "null", " ", "", "[" * 5000, '{"n": ' + "9" * 5000 + "}"]
)
def test_invalid_history_arguments_do_not_fail_rendering(name, arguments):
    messages = [
        make_user_message(),
        make_assistant_message(calls=[make_tool_call("a", "now", arguments)]),
        make_tool_result("a", "BAD CALL"),
    ]
    assert "BAD CALL" in render_prompt_text(name, {"messages": messages, "tools": TOOLS})


def test_prefill_is_suffix_of_generation_prompt(name):
    vocabulary = get_checkpoint(name).vocabulary
    rendered = render_chat_request(
        name, {"messages": [make_user_message("QUERY"), make_assistant_message("Dear ") | {"partial": True}]}
    )
    generation_prompt = decode_segments(vocabulary, rendered.opening)
    assert generation_prompt.endswith("Dear ")
    assert "QUERY" not in generation_prompt
    assert decode_segments(vocabulary, rendered.pieces).endswith(generation_prompt)


def test_policy_rejects_only_enable_thinking_on_non_thinking_model(name):
    def is_thinking_enabled(**fields):
        return (
            get_model_format(name)
            .policy(read_request({"messages": [make_user_message()], **fields}))
            .thinking.enabled
        )

    if name in NEVER_THINK:
        with pytest.raises(RequestError) as raised:
            is_thinking_enabled(enable_thinking=True)
        assert raised.value.param == "thinking"
    else:
        assert is_thinking_enabled(enable_thinking=True) is True
    assert is_thinking_enabled(enable_thinking=False) is (name in ALWAYS_THINK)
    for effort in ("minimal", "low", "medium", "high", "xhigh", "max", "unheard-of"):
        assert is_thinking_enabled(reasoning_effort=effort) is (name not in NEVER_THINK)
        assert render_chat_request(
            name, {"messages": [make_user_message()], "reasoning_effort": effort}
        ).pieces
