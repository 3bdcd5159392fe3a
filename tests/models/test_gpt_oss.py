"""Tests that gpt-oss's prompt ids equal those of OpenAI's `openai-harmony`."""

import base64
import random
from dataclasses import replace
from datetime import date

import openai_harmony as harmony
import pytest

from tests.renderer.test_unusual_schemas import ODD_TOOLS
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
from tests.support.prompts import (
    build_model_format,
    decode_segments,
    render_chat_request,
    render_prompt_text,
    render_with_transformers,
)
from tests.support.turns import get_model, make_chat_body
from turnwright.models.families.gpt_oss.typescript import render_namespace
from turnwright.protocol.chat_completions import read_request
from turnwright.renderer.tool_schemas import ToolSchemaAdapter
from turnwright.types.errors import RequestError

NAME = "gpt-oss"
ADAPTER = ToolSchemaAdapter(lambda declarations: render_namespace("functions", declarations))
ORDINARY_TOKENS = 199_998


@pytest.fixture(scope="module")
def encoding(tmp_path_factory):
    """Load harmony's encoding from local ranks instead of the network. Harmony verifies their hash."""
    directory, token_bytes = tmp_path_factory.mktemp("ranks"), get_checkpoint(NAME).vocabulary.token_bytes
    lines = (b"%b %d\n" % (base64.b64encode(token_bytes(rank)), rank) for rank in range(ORDINARY_TOKENS))
    (directory / "o200k_base.tiktoken").write_bytes(b"".join(lines))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIKTOKEN_ENCODINGS_BASE", str(directory))
        return harmony.load_harmony_encoding(harmony.HarmonyEncodingName.HARMONY_GPT_OSS)


def make_harmony_message(role, content, channel=None):
    message = harmony.Message.from_role_and_content(harmony.Role(role), content)
    return message.with_channel(channel) if channel else message


def to_harmony_messages(messages, tools, effort):
    """Yield `messages` converted as harmony's guide specifies. Each tool call is followed by its result."""
    level = harmony.ReasoningEffort[effort.upper()]
    system_content = harmony.SystemContent.new().with_conversation_start_date(date.today().isoformat())
    yield make_harmony_message("system", system_content.with_reasoning_effort(level))
    developer = harmony.DeveloperContent.new()
    if messages[0]["role"] == "system":
        developer, messages = developer.with_instructions(messages[0]["content"]), messages[1:]
    if tools:
        # Harmony receives the adapted declaration, instead of a schema that it would render incompletely.
        parsed = read_request({"messages": [make_user_message()], "tools": tools}).tools
        functions = (
            {"description": ""} | tool["function"] for tool in ADAPTER.build_declarations(parsed, "")
        )
        developer = developer.with_function_tools([harmony.ToolDescription(**f) for f in functions])
    if developer.instructions or tools:
        yield make_harmony_message("developer", developer)
    results = {m["tool_call_id"]: m["content"] for m in messages if m["role"] == "tool"}
    for index, message in enumerate(messages):
        if message["role"] == "system":
            yield make_harmony_message(
                "developer", harmony.DeveloperContent.new().with_instructions(message["content"])
            )
        elif message["role"] != "tool" and "tool_calls" not in message:
            yield make_harmony_message(
                message["role"], message["content"], "final" if message["role"] == "assistant" else None
            )
        elif message["role"] == "assistant":
            answered = any(m["role"] == "assistant" and "tool_calls" not in m for m in messages[index:])
            if "reasoning_content" in message and not answered:
                yield make_harmony_message("assistant", message["reasoning_content"], "analysis")
            if message["content"]:
                yield make_harmony_message("assistant", message["content"], "commentary")
            for tool_call in message["tool_calls"]:
                name = f"functions.{tool_call['function']['name']}"
                call_message = make_harmony_message(
                    "assistant", tool_call["function"]["arguments"], "commentary"
                )
                yield call_message.with_recipient(name).with_content_type("json")
                author = harmony.Author.new(harmony.Role.TOOL, name)
                result_message = harmony.Message.from_author_and_content(author, results[tool_call["id"]])
                yield result_message.with_channel("commentary").with_recipient("assistant")


def assert_matches_harmony(encoding, messages, tools=None, effort=None):
    conversation = harmony.Conversation.from_messages(
        list(to_harmony_messages(messages, tools, effort or "medium"))
    )
    expected_ids = encoding.render_conversation_for_completion(conversation, harmony.Role.ASSISTANT)
    body = {"messages": messages, "tools": tools, "reasoning_effort": effort}
    assert render_prompt_text(NAME, body) == encoding.decode(expected_ids)
    assert (
        get_checkpoint(NAME).vocabulary.encode_segments(render_chat_request(NAME, body).pieces).tolist()
        == expected_ids
    )


def test_gpt_oss_prompt_ids_match_harmony_for_random_conversations(encoding):
    for seed in range(150):
        rng = random.Random(seed)
        tools = TOOLS if rng.random() < 0.75 else None
        assert_matches_harmony(
            encoding, generate_messages(rng), tools, rng.choice((None, "low", "medium", "high"))
        )


def generate_schema(rng, depth):
    if rng.random() < 0.05:
        return rng.choice((True, {}, {"$ref": "#/$defs/a"}))
    values = {
        "description": ("Same.", "Same.", "Two\nlines", "", 7),
        "title": ("Title", None),
        "default": ("a", 'say "é"', 1.5, 1e-7, None, [1, "é"], {"b": True}),
        "enum": (["a", 'b"'], [1, "c"], [1], []),
        "examples": (["e", 2], [], "e"),
        "nullable": (True, False),
        "required": (["a"], ["b", "c", 1], True),
    }
    schema = {key: rng.choice(choices) for key, choices in values.items() if rng.random() < 0.3}
    types = (
        "string",
        "string",
        "integer",
        "number",
        "boolean",
        "null",
        "array",
        "object",
        ["integer", "null"],
        [],
    )
    if rng.random() < 0.85:
        schema["type"] = rng.choice(types)
    if depth and schema.get("type") == "object":
        schema["properties"] = {key: generate_schema(rng, depth - 1) for key in "cab"[: rng.randint(0, 3)]}
    if depth and rng.random() < 0.7 and schema.get("type") == "array":
        schema["items"] = generate_schema(rng, depth - 1)
    if depth and rng.random() < 0.25:
        choices = [generate_schema(rng, depth - 1) for _ in range(rng.randint(0, 3))]
        schema[rng.choice(("oneOf", "oneOf", "anyOf"))] = choices if rng.random() < 0.95 else "odd"
    return schema


def test_gpt_oss_tool_declarations_match_harmony_for_random_schemas(encoding):
    for seed in range(500):
        rng = random.Random(seed)
        parameters = {"type": "object", "properties": {key: generate_schema(rng, 3) for key in "cab"}}
        description = rng.choice(("", "One.", "One.\r\n\nTwo.\n", "\n", "One.\r"))
        function = {"name": "f", "description": description, "parameters": parameters}
        assert_matches_harmony(encoding, [make_user_message()], [{"type": "function", "function": function}])
    for tool in ODD_TOOLS:
        assert_matches_harmony(encoding, [make_user_message()], [tool])


def test_gpt_oss_renders_array_item_keys_and_unescaped_tool_results(encoding):
    edit = {
        "type": "object",
        "properties": {key: {"type": "string"} for key in ("file", "old_text", "new_text")},
    }
    parameters = {"type": "object", "properties": {"edits": {"type": "array", "items": edit}}}
    tools = [{"type": "function", "function": {"name": "edit", "description": "", "parameters": parameters}}]
    messages = [
        make_user_message(),
        make_assistant_message(calls=[make_tool_call("a", "edit", {})]),
        make_tool_result("a", 'x = "a"\ny'),
        make_system_message("Late"),
    ]
    assert_matches_harmony(encoding, messages, tools)
    actual, template_prompt = (
        render_prompt_text(NAME, {"messages": messages, "tools": tools}),
        render_with_transformers(NAME, messages, tools),
    )
    for text in ("old_text", 'x = "a"\ny', "Late"):
        assert text in actual
        assert text not in template_prompt


def test_gpt_oss_converts_orphan_tool_result_to_user_message():
    assert render_prompt_text(
        NAME, {"messages": [make_user_message(), make_tool_result("gone", "Stray")]}
    ) == render_prompt_text(NAME, {"messages": [make_user_message(), make_user_message("Stray")]})


def test_gpt_oss_late_tool_result_uses_name_of_matching_call():
    call_message = make_assistant_message(
        calls=[make_tool_call("a", "now", {}), make_tool_call("b", "edit", {})]
    )
    prompt = render_prompt_text(
        NAME,
        {
            "messages": [
                make_user_message(),
                call_message,
                make_tool_result("b", "B"),
                make_user_message(),
                make_tool_result("a", "A"),
            ]
        },
    )
    for name, text in (("edit", "B"), ("now", "A")):
        assert f"<|start|>functions.{name} to=assistant<|channel|>commentary<|message|>{text}" in prompt


def test_gpt_oss_supports_model_identity_and_rejects_builtin_tools():
    template_kwargs = {"model_identity": "You are a test."}
    assert render_prompt_text(
        NAME, make_chat_body(chat_template_kwargs=template_kwargs)
    ) == render_with_transformers(NAME, make_chat_body()["messages"], **template_kwargs)
    with pytest.raises(RequestError, match="builtin_tools"):
        get_model(NAME).encode_prompt(
            read_request(make_chat_body(chat_template_kwargs={"builtin_tools": ["python"]}))
        )


def test_gpt_oss_uses_custom_template_instead_of_encoder():
    loaded = replace(
        get_checkpoint(NAME), template=get_checkpoint(NAME).template.replace("ChatGPT", "Another")
    )
    call_message = make_assistant_message(
        "Said.", "Thought.", [make_tool_call("a", "now", {}), make_tool_call("b", "edit", {})]
    )
    body = {
        "messages": [make_user_message(), call_message, make_tool_result("a"), make_tool_result("b")],
        "tools": TOOLS,
    }
    prompt = decode_segments(
        loaded.vocabulary, render_chat_request(None, body, build_model_format(loaded)).pieces
    )
    assert "You are Another" in prompt
    assert "Thought.\n\nSaid." in prompt
    assert prompt.count("<|call|>") == 2
    with pytest.raises(RequestError, match="at most 4000 messages"):
        render_chat_request(None, {"messages": [make_user_message()] * 4001}, build_model_format(loaded))
