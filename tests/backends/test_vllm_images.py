"""Tests in which SmolVLM on a real vLLM reads a word that occurs only in an image.

Start it with `--enable-scale-out`, and give its URL in TURNWRIGHT_VLLM_VISION_URL.
"""

import os

import openai
import pytest

from tests.backends.recorder import GenerationRecorder, build_generation_request
from tests.backends.test_real_images import HARBOUR, PROMPT, QUESTION, render_word_image, send_image_request
from tests.support.serving import run_serve_command
from turnwright.backends.token.connect import connect_engine
from turnwright.checkpoint import load_checkpoint
from turnwright.types.request import Image

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture(scope="module")
def engine_url():
    url = os.environ.get("TURNWRIGHT_VLLM_VISION_URL")
    return url or pytest.skip(f"needs a vLLM on {MODEL}: set TURNWRIGHT_VLLM_VISION_URL")


@pytest.fixture(scope="module")
def url(engine_url):
    with run_serve_command("--engine", engine_url) as served:
        yield served.url


def test_image_response_and_usage_match_vllm_chat_route(url, engine_url):
    actual, expected = send_image_request(url, QUESTION), send_image_request(engine_url, QUESTION, MODEL)
    assert "HARBOUR" in actual.choices[0].message.content
    assert actual.choices[0].message.content == expected.choices[0].message.content
    assert actual.usage.prompt_tokens == expected.usage.prompt_tokens > 64


def test_special_token_text_with_image_is_encoded_as_text(url):
    plain, with_marker_text = send_image_request(url, QUESTION), send_image_request(url, f"<image>{QUESTION}")
    assert "HARBOUR" in with_marker_text.choices[0].message.content
    assert 1 < with_marker_text.usage.prompt_tokens - plain.usage.prompt_tokens < 8


def test_image_in_tool_result_reaches_model(url):
    image_url = {"url": f"data:image/jpeg;base64,{render_word_image('LEMON', 'JPEG')}"}
    call = {"id": "a", "type": "function", "function": {"name": "screenshot", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": "Take a screenshot."},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": [{"type": "image_url", "image_url": image_url}]},
        {"role": "user", "content": QUESTION},
    ]
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        response = client.chat.completions.create(
            model="any", messages=messages, temperature=0, max_tokens=16
        )
    assert "LEMON" in response.choices[0].message.content.upper()


async def test_resume_includes_image(engine_url):
    smolvlm = load_checkpoint(MODEL)
    vocabulary, engine = smolvlm.vocabulary, await connect_engine(engine_url, smolvlm)
    kept = vocabulary.encode_segments([' The word in the picture is "'])
    resumed = await GenerationRecorder(
        engine, build_generation_request(smolvlm, PROMPT, images=(Image(HARBOUR),), kept=kept, max_tokens=6)
    )
    await engine.close()
    assert vocabulary.decode(resumed.ids).startswith("HARBOUR")
