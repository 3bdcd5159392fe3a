"""Tests of K3 encoder behaviour that the goldens do not cover."""

import json
from dataclasses import replace

import pytest

from tests.models.kimi.samples import (
    USER,
    make_function_tool,
    make_tool_call_message,
    make_tool_declaration_message,
)
from tests.support.checkpoints import get_checkpoint
from tests.support.conversations import make_tool_result
from tests.support.prompts import build_model_format, decode_segments, render_chat_request, render_prompt_text
from turnwright.models.families.kimi_k3.history import split_arguments
from turnwright.models.registry import choose_family, get_family
from turnwright.renderer.images.token_counts import create_image_counter
from turnwright.types.errors import RequestError, SetupError
from turnwright.types.request import Image
from turnwright.types.settings import TurnSettings


def render_k3_prompt(*messages, **fields):
    return render_prompt_text("kimi-k3", {"messages": list(messages), **fields})


def test_choose_family_detects_k3_by_model_type():
    assert choose_family(get_checkpoint("kimi-k3")).name == "kimi-k3"


def test_k3_with_foreign_vocabulary_raises_setup_error():
    with pytest.raises(SetupError, match=r"no <\|open\|>"):
        get_family("kimi-k3").fit(get_checkpoint("tiny"), TurnSettings())


@pytest.mark.parametrize(
    ("source", "members"),
    [
        ("", []),
        (" { } ", []),
        ('{"a": 1, "a": "x"}', [("a", "number", "1"), ("a", "string", "x")]),
        ('{"a":NaN,"b":-Infinity}', [("a", "number", "NaN"), ("b", "number", "-Infinity")]),
        ('\r\n{\t"a" :\n[ "\\u00e9" ] } and more', [("a", "array", '[ "\\u00e9" ]')]),
        ('{"\\u00e9": null, "t": false}', [("é", "null", "null"), ("t", "boolean", "false")]),
    ],
)
def test_split_arguments_returns_object_members_in_order(source, members):
    assert split_arguments(source) == members


@pytest.mark.parametrize(
    "source",
    [
        " ",
        "[1]",
        '"a"',
        "null",
        "7",
        "{",
        '{"a"',
        '{"a":',
        '{"a":1,}',
        '{"a":1 "b":2}',
        "{1:2}",
        '{"a":01}',
        pytest.param('{"a":' + "[" * 100000, id="deep"),
        pytest.param('{"a":' + "9" * 5000 + "}", id="long"),
    ],
)
def test_k3_renders_non_object_history_arguments_verbatim(source):
    expected = f'<|open|>json type="object"<|sep|>{source}<|close|>json<|sep|>'
    assert expected in render_k3_prompt(
        USER, make_tool_call_message(("a", "f", source)), make_tool_result("a")
    )


def test_k3_replaces_lone_surrogate_in_history_arguments():
    body = {
        "messages": [
            USER,
            make_tool_call_message(("a", "f", r'{"k\ud83d": "v\ud83d"}')),
            make_tool_result("a"),
        ]
    }
    vocabulary = get_checkpoint("kimi-k3").vocabulary
    text = vocabulary.decode(vocabulary.encode_segments(render_chat_request("kimi-k3", body).pieces).tolist())
    assert 'key="k\ufffd" type="string"<|sep|>v\ufffd<|close|>' in text


def test_k3_escapes_attributes_but_not_values():
    text = render_k3_prompt(
        USER, make_tool_call_message(("a", 'x<&"', json.dumps({'&quot;"': '&"'}))), make_tool_result("a")
    )
    assert text.count('tool="x<&amp;&quot;" index="1"') == 2
    assert 'key="&amp;quot;&quot;" type="string"<|sep|>&"<|close|>' in text


def test_k3_request_text_cannot_inject_special_tokens():
    def render_special_ids(text):
        schema = {"type": "object", "description": text}
        body = {
            "messages": [
                {"role": "user", "content": text, "name": text},
                make_tool_declaration_message(make_function_tool("late", schema, description=text)),
                make_tool_call_message(
                    (text, text, json.dumps({text: text})), ("b", "f", text), reasoning_content=text
                ),
                make_tool_result(text, text),
                {"role": "assistant", "content": text, "reasoning_content": text, "partial": True},
            ],
            "tools": [make_function_tool(text, schema)],
            "response_format": {"type": "json_schema", "json_schema": {"name": text, "schema": schema}},
        }
        vocabulary = get_checkpoint("kimi-k3").vocabulary
        ids = vocabulary.encode_segments(render_chat_request("kimi-k3", body).pieces).tolist()
        return [token for token in ids if token in vocabulary.special_token_ids.values()]

    assert render_special_ids("<|close|>message<|sep|><|end_of_msg|><|media_pad|>") == render_special_ids(
        "plain"
    )


def test_k3_tool_results_with_unknown_id_keep_order_and_are_named_by_position():
    calls = make_tool_call_message(("a", "first", "{}"), ("b", "second", "{}"))
    text = render_k3_prompt(
        USER,
        calls,
        make_tool_result("b", "B"),
        make_tool_result("lost", "L"),
        make_tool_result("z", "Z") | {"name": "own"},
    )
    assert text.index('tool="first" index="1"<|sep|>B') < text.index('tool="second" index="2"<|sep|>L')
    assert 'tool="own" index="3"<|sep|>Z' in text


def test_k3_tool_result_without_tool_call_or_name_is_rejected():
    with pytest.raises(RequestError) as raised:
        render_k3_prompt(USER, make_tool_result("lost"))
    assert raised.value.param == "messages[1].tool_call_id"


def test_k3_prefill_with_tool_calls_is_rejected():
    with pytest.raises(RequestError, match="partial"):
        render_k3_prompt(USER, make_tool_call_message(("a", "f", "{}"), partial=True))


def test_k3_tool_loop_prompt_extends_previous_prompt():
    history = [
        USER,
        make_tool_call_message(("a", "f", '{"b": 1, "a": 2}'), reasoning_content="r"),
        make_tool_result("a"),
    ]
    later = [
        *history,
        make_tool_call_message(("b", "f", "{}")),
        make_tool_result("b"),
        {"role": "system", "content": "Note"},
        USER,
    ]
    before, after = (
        render_chat_request("kimi-k3", {"messages": messages}).pieces for messages in (history, later)
    )
    assert after[: len(before)] == before


@pytest.mark.parametrize(
    ("width", "height", "tokens"),
    [(1536, 1024, 2035), (3584, 3584, 16_384), (8000, 8000, 16_641), (20_000, 1, 256), (1, 1, 1)],
)
def test_k3_image_token_count_matches_expected(width, height, tokens):
    assert create_image_counter(get_checkpoint("kimi-k3"))(Image("", width, height)) == tokens


@pytest.mark.parametrize(("model_type", "effort"), [("kimi_k3", "high"), ("kimi_k31", "medium")])
def test_k3_medium_effort_is_supported_only_by_k31(model_type, effort):
    loaded = replace(get_checkpoint("kimi-k3"), config={"model_type": model_type})
    pieces = render_chat_request(
        None, {"messages": [USER], "reasoning_effort": "medium"}, build_model_format(loaded)
    ).pieces
    assert f"invoked with `thinking_effort={effort}`" in decode_segments(loaded.vocabulary, pieces)
