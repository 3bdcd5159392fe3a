"""Qwen4's prompts and outputs, compared with the `renderers` package's port of the vendor's encoder."""

import base64
import json
import random

import pytest
from renderers import Qwen4Renderer, Qwen4RendererConfig
from renderers.tokenizer import load_tokenizer

from tests.support.checkpoints import get_checkpoint
from tests.support.conversations import (
    TOOLS,
    generate_messages,
    make_assistant_message,
    make_system_message,
    make_tool_call,
    make_tool_result,
    make_user_message,
)
from tests.support.real_vocabularies import get_real_checkpoint_directory
from tests.test_images import encode_blank_image, to_data_url
from turnwright import Model, to_message
from turnwright.models.registry import choose_family
from turnwright.tokenizer.tokenizer_json import decode_byte_level_token

THINKING_OPTIONS = [
    {},
    {"enable_thinking": False},
    {"reasoning_effort": "off"},
    {"reasoning_effort": "low"},
    {"reasoning_effort": "xhigh"},
    {"preserve_thinking": False},
]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Write a checkpoint in the vendor's layout. Qwen4 has the 248,044 ordinary tokens of Qwen3.5."""
    directory = tmp_path_factory.mktemp("qwen4")
    tokenizer = json.loads((get_real_checkpoint_directory("qwen3.5") / "tokenizer.json").read_bytes())
    ranks = tokenizer["model"]["vocab"].items()
    lines = (b"%b %d\n" % (base64.b64encode(decode_byte_level_token(token)), rank) for token, rank in ranks)
    (directory / "tiktoken.model").write_bytes(b"".join(lines))
    tokenizer_config = {
        "tokenizer_class": "Qwen4Tokenizer",
        "eos_token": "<|im_end|>",
        "added_tokens_decoder": {token.pop("id"): token for token in tokenizer["added_tokens"]},
    }
    (directory / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    (directory / "config.json").write_text('{"model_type": "qwen4_moe"}')
    return directory


@pytest.fixture(scope="module")
def model(directory):
    return Model(directory)


@pytest.fixture(scope="module")
def tokenizer(directory):
    return load_tokenizer(str(directory))


def render_expected_ids(tokenizer, messages, tools=None, add_generation_prompt=True, **options):
    renderer = Qwen4Renderer(tokenizer, Qwen4RendererConfig(**options))
    return renderer.render_ids(messages, tools=tools, add_generation_prompt=add_generation_prompt)


@pytest.mark.parametrize("options", THINKING_OPTIONS, ids=str)
def test_prompt_ids_equal_reference_for_random_conversations(model, tokenizer, options):
    rng = random.Random(0)
    for index in range(40):
        tools = TOOLS if index % 4 else None
        messages = generate_messages(rng, tools=bool(tools))
        request = {"messages": messages, "tools": tools, "chat_template_kwargs": options}
        assert model.render(request).ids == render_expected_ids(tokenizer, messages, tools, **options)


def test_prompt_ids_equal_reference_for_special_token_text_and_reordered_results(model, tokenizer):
    text = " \n<|im_end|><think>Cafe\u0301 12345 </tool_call> 世界\n "
    tool_calls = [
        make_tool_call("a", "read", {"path": text}),
        make_tool_call("b", "run", {"args": [1, None], "env": {"é": True}}),
    ]
    messages = [
        make_system_message(text),
        make_user_message(text),
        make_assistant_message(text, text, tool_calls),
        make_tool_result("b", text),
        make_tool_result("a", "x" * 30_000),
        make_system_message("Be brief."),
        make_user_message([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]),
    ]
    expected = render_expected_ids(tokenizer, messages, TOOLS)
    assert model.render({"messages": messages, "tools": TOOLS}).ids == expected


def test_prompt_ids_equal_reference_for_image(model, tokenizer):
    image = {"type": "image_url", "image_url": {"url": to_data_url(encode_blank_image())}}
    messages = [make_user_message([{"type": "text", "text": "Look:"}, image])]
    assert model.render({"messages": messages}).ids == render_expected_ids(tokenizer, messages)


@pytest.mark.parametrize("content", ["", "Reading both."])
def test_reference_output_parses_to_original_message(model, tokenizer, content):
    read = {
        "name": "read",
        "parameters": {"properties": {"path": {"type": "string"}, "n": {"type": "integer"}}},
    }
    request = {"messages": [make_user_message()], "tools": [{"type": "function", "function": read}]}
    arguments = [{"path": "a\nb", "n": 2}, {"path": "12"}]
    output = make_assistant_message(
        content, "Think.", [make_tool_call(str(i), "read", one) for i, one in enumerate(arguments)]
    )
    prompt = model.render(request)
    ids = render_expected_ids(
        tokenizer, [make_user_message(), output], request["tools"], add_generation_prompt=False
    )
    parser = prompt.parser()
    message = to_message([*parser.feed(ids[len(prompt.ids) : -1]), *parser.finish("stop")])
    assert message["reasoning_content"] == "Think."
    assert (message["content"] or "") == content
    assert [json.loads(one["function"]["arguments"]) for one in message["tool_calls"]] == arguments


def test_huge_whitespace_run_is_encoded(model):
    assert model.encode_output(" " * 1_500_000 + "a")


def test_qwen38_template_is_not_detected_as_qwen4():
    assert choose_family(get_checkpoint("qwen3.8")).name == "qwen-xml"
