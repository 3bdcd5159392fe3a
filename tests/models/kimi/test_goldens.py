"""Tests that Kimi's prompts equal the golden token ids from the vendor's encoders."""

import pytest

from tests.support.checkpoints import get_checkpoint
from tests.support.data import load_jsonl_params
from tests.support.prompts import decode_segments, get_model_format
from turnwright.protocol.chat_completions import read_request
from turnwright.renderer.images.loading import ImageLimits, load_images


async def assert_matches_golden(name, row):
    model_format, vocabulary = get_model_format(name), get_checkpoint(name).vocabulary
    rendering = model_format.render(
        model_format.policy(await load_images(read_request(row["request"]), ImageLimits()))
    )
    ids = vocabulary.encode_segments(rendering.pieces)
    assert decode_segments(vocabulary, rendering.pieces) == row["prompt_text"]
    assert ids.tolist() == row["prompt_token_ids"]
    assert ids.count - rendering.unbilled_tokens == row["prompt_tokens"]
    assert tuple(rendering.pieces[-len(rendering.opening) :]) == rendering.opening
    return rendering


@pytest.mark.parametrize(
    "row", load_jsonl_params("golden/kimi-k3.jsonl") + load_jsonl_params("golden/kimi-k3.kvv.jsonl")
)
async def test_k3_prompt_matches_golden(row):
    rendering = await assert_matches_golden("kimi-k3", row)
    assert list(rendering.image_tokens) == (row.get("image_tokens") or [])


@pytest.mark.parametrize(
    "row",
    load_jsonl_params("golden/kimi-k2.6.jsonl") + load_jsonl_params("golden/kimi-k2.6.tool_declare.jsonl"),
)
async def test_k2_prompt_matches_golden(row):
    await assert_matches_golden("kimi-k2.6", row)
