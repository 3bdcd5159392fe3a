"""Tests of MiMo on its stock files: exact prompts, defaults, and the syntax of earlier versions."""

import pytest

from tests.support.checkpoints import TINY_TEMPLATE, get_checkpoint, write_checkpoint
from tests.support.conversations import make_system_message, make_user_message
from tests.support.data import load_jsonl_params
from tests.support.prompts import build_model_format, decode_segments, get_model_format, render_chat_request
from turnwright.checkpoint import load_checkpoint
from turnwright.types.request import Sampling

NAME = "mimo-v2.6"


@pytest.mark.parametrize("row", load_jsonl_params("golden/mimo-v2.6.jsonl"))
def test_mimo_prompt_matches_golden(row):
    vocabulary = get_checkpoint(NAME).vocabulary
    pieces = render_chat_request(NAME, row["request"]).pieces
    assert decode_segments(vocabulary, pieces) == row["prompt_text"]
    assert vocabulary.encode_segments(pieces).tolist() == row["prompt_token_ids"]


def test_mimo_defaults_ignore_checkpoint_max_new_tokens():
    assert get_checkpoint(NAME).generation_config["max_new_tokens"] == 2048
    assert (get_model_format(NAME).defaults.max_tokens, get_model_format(NAME).context) == (
        131_072,
        1_048_576,
    )
    assert get_model_format(NAME).defaults.sampling == Sampling(
        temperature=1.0, top_p=0.95, repetition_penalty=1.05
    )


@pytest.mark.parametrize(
    ("hint", "fields", "hinted"),
    [
        (True, {"reasoning_effort": "max"}, True),
        (False, {"reasoning_effort": "max"}, False),
        (True, {"reasoning_effort": "high"}, False),
        (True, {"reasoning_effort": "max", "enable_thinking": False}, False),
    ],
)
def test_mimo_effort_hint_is_added_only_when_enabled_at_max_effort(hint, fields, hinted):
    tiny = get_checkpoint("tiny")
    rendered = render_chat_request(
        "tiny",
        {"messages": [make_system_message("Mine."), make_user_message()], **fields},
        build_model_format(tiny, effort_hint=hint),
    )
    assert (
        "system\nMine.\n\nThink thoroughly" in decode_segments(tiny.vocabulary, rendered.pieces)
    ) is hinted


def test_mimo_template_with_reasoning_prefill_does_not_duplicate_start_marker(tmp_path):
    patched = TINY_TEMPLATE.replace(
        "if enable_thinking is false", "if enable_thinking is false else '<think>'"
    )
    loaded = load_checkpoint(str(write_checkpoint(tmp_path, patched)))
    body = {"messages": [make_user_message()]}
    assert render_chat_request(None, body, build_model_format(loaded)) == render_chat_request("tiny", body)


def test_mimo_v25_syntax_has_line_feeds_between_tags():
    older = get_model_format("mimo-v2.5")
    assert older.syntax.call.open == "<tool_call>\n<function={name}>\n"
    assert older.defaults.max_tokens is None
