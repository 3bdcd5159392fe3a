"""Tests for each engine's request format and engine-specific response handling."""

import json
import random

import pytest

from tests.backends.recorder import GenerationRecorder, build_generation_request, wait_until
from tests.support.checkpoints import get_checkpoint
from tests.support.fake_engines import KINDS, RawBytesStep, WaitStep
from tests.support.fake_formats import FakeVllmCompletionsApi
from turnwright.backends.token.remote import ROUTING_HEADERS
from turnwright.backends.token.sglang import SglangApi
from turnwright.models.loaded_model import LoadedModel
from turnwright.types.generation import EngineCapabilities, GenerationRequest, SamplingParams
from turnwright.types.grammar_ast import LiteralRule
from turnwright.types.request import Image, Message, Request

IMAGE = Image("data:image/png;base64,aGk=", 1, 1)


@pytest.fixture
def request_sender(engine_factory, tiny):
    async def send_request(kind, **fields):
        fake, engine = await engine_factory(kind, lambda asked: "ok")
        assert (
            await GenerationRecorder(engine, build_generation_request(tiny, **fields))
        ).ending.reason == "stop"
        return fake.recorded_requests[-1]

    return send_request


def build_sse_event(fields):
    return RawBytesStep(b"data: %b\n\n" % json.dumps(fields).encode())


@pytest.mark.parametrize("kind", KINDS)
async def test_request_includes_neutral_sampling_and_max_tokens(kind, request_sender, tiny):
    asked = await request_sender(kind, sampler=SamplingParams(), max_tokens=99)
    neutral = {"temperature": 1, "top_p": 1, "min_p": 0, "presence_penalty": 0, "frequency_penalty": 0}
    neutral["repeat_penalty" if kind == "llamacpp" else "repetition_penalty"] = 1
    neutral["top_k"] = -1 if "sglang" in kind else 0
    assert neutral.items() <= asked.sampling.items()
    assert (asked.ids, asked.max_tokens, asked.grammar) == (
        build_generation_request(tiny).ids.tolist(),
        99,
        None,
    )


@pytest.mark.parametrize("kind", KINDS)
async def test_length_fields_and_priority_use_engine_format(kind, request_sender):
    asked = await request_sender(kind, ignore_eos=True, min_tokens=2, priority=3)
    assert asked.sampling["ignore_eos"] is True
    min_tokens = asked.sampling.get("min_new_tokens" if "sglang" in kind else "min_tokens")
    assert min_tokens == (None if kind == "llamacpp" else 2)
    assert asked.body.get("priority") == (3 if "vllm" in kind else None)
    assert not {"ignore_eos", "min_tokens", "min_new_tokens"} & (await request_sender(kind)).sampling.keys()


@pytest.mark.parametrize(("low_first", "sent_as"), [(False, -3), (True, 3)])
def test_sglang_priority_sign_follows_server_order(low_first, sent_as, tiny):
    api = SglangApi(tiny, EngineCapabilities("sglang", takes_priority=True), low_first)
    assert api.build_request(build_generation_request(tiny, priority=3)).body["priority"] == sent_as


@pytest.mark.parametrize("kind", KINDS)
async def test_seed_and_logit_bias_use_engine_format(kind, request_sender):
    sampling = (await request_sender(kind, sampler=SamplingParams(seed=7, logit_bias={65: -2.5}))).sampling
    assert sampling["sampling_seed" if "sglang" in kind else "seed"] == 7
    assert sampling["logit_bias"] == ([[65, -2.5]] if kind == "llamacpp" else {"65": -2.5})


@pytest.mark.parametrize("kind", KINDS)
async def test_grammar_uses_engine_format(kind, request_sender):
    asked = await request_sender(kind, rule=LiteralRule("ok"))
    if kind == "llamacpp":
        assert "root ::=" in asked.grammar
    else:
        assert (asked.grammar if kind == "trtllm" else json.loads(asked.grammar))["type"] == "structural_tag"
    assert asked.body.get("reasoning_ended") is (True if kind == "vllm" else None)


@pytest.mark.parametrize("kind", ["vllm", "vllm-completions", "sglang"])
async def test_cache_salt_and_routing_key_are_sanitized(kind, request_sender):
    plain = await request_sender(kind, cache_salt="tenant-1", routing_key="chat-1")
    assert plain.body["cache_salt"] == "tenant-1"
    assert {plain.headers[name] for name in ROUTING_HEADERS} == {"chat-1"}
    unsafe = await request_sender(kind, cache_salt="a/b@c" * 100, routing_key="é\r\nX-Forged: 1")
    assert unsafe.body["cache_salt"].isalnum()
    assert unsafe.headers["X-Session-ID"].isalnum()


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_request_with_images_includes_image_urls(kind, request_sender):
    assert (await request_sender(kind, images=(IMAGE, IMAGE))).images == [IMAGE.url] * 2


@pytest.mark.parametrize(
    ("name", "kind", "slot"),
    [
        ("kimi-k3", "vllm", "<|kimi_image_placeholder|>"),
        ("kimi-k3", "sglang", "<|media_pad|>"),
        ("kimi-k2.6", "vllm", None),
        ("kimi-k2.6", "sglang", None),
    ],
)
async def test_image_span_expanded_by_engine_is_replaced_with_placeholder(name, kind, slot, engine_factory):
    model, quoted = LoadedModel(get_checkpoint(name)), "<|kimi_image_placeholder|>"
    prompt = model.encode_prompt(Request((Message("user", (quoted, IMAGE, IMAGE, "What are these?")),)))
    fake, engine = await engine_factory(kind, lambda asked: "ok", checkpoint=model.checkpoint)
    await GenerationRecorder(
        engine, GenerationRequest(prompt.ids, 8, model.checkpoint.stop_ids, images=prompt.images)
    )
    rendered, sent = prompt.ids.tolist(), fake.recorded_requests[0].ids
    if slot is None:
        assert sent == rendered
        return
    vocabulary, frame = (
        model.vocabulary,
        "<|media_begin|>image 1x1<|media_content|><|media_pad|><|media_end|>",
    )
    assert vocabulary.decode(rendered).count(frame) == 2
    assert vocabulary.decode(sent) == vocabulary.decode(rendered).replace(frame, slot)
    slot_ids = vocabulary.encode_segments(vocabulary.split(slot)).tolist()
    assert sum(sent[start : start + len(slot_ids)] == slot_ids for start in range(len(sent))) == 2


@pytest.mark.parametrize("kind", ["vllm-completions", "trtllm", "llamacpp"])
async def test_images_on_text_only_engine_are_rejected(kind, engine_factory, tiny):
    fake, engine = await engine_factory(kind, lambda asked: "ok")
    assert "does not support images" in str(
        (await GenerationRecorder(engine, build_generation_request(tiny, images=(IMAGE,)))).error
    )
    assert not fake.recorded_requests


@pytest.mark.parametrize("disabled_paths", [FakeVllmCompletionsApi.disabled_paths, ()], ids=["403", "404"])
@pytest.mark.parametrize("images", [(), (IMAGE,)])
async def test_vllm_with_disabled_generate_route_falls_back_to_completions(
    images, disabled_paths, engine_factory, tiny
):
    fake, engine = await engine_factory("vllm", lambda asked: "ok")
    assert await engine.check_ready()
    fake.format = FakeVllmCompletionsApi(tiny.vocabulary, 32768)
    fake.format.disabled_paths = disabled_paths
    first = await GenerationRecorder(engine, build_generation_request(tiny, images=images))
    assert "--enable-scale-out" in str(first.error) if images else first.ending.reason == "stop"
    assert not engine.capabilities.images
    assert (await GenerationRecorder(engine, build_generation_request(tiny))).ending.reason == "stop"


async def test_vllm_stream_without_token_ids_is_rejected(engine_factory, tiny):
    _, engine = await engine_factory(
        "vllm-completions", lambda asked: [build_sse_event({"choices": [{"text": "Hi"}]})]
    )
    assert "without token ids" in str(
        (await GenerationRecorder(engine, build_generation_request(tiny))).error
    )


async def test_sglang_max_tokens_exceeding_context_is_retried_without_limit(engine_factory, tiny):
    fake, engine = await engine_factory("sglang", lambda asked: "x" * 100, context=30)
    result = await GenerationRecorder(engine, build_generation_request(tiny, prompt=[65] * 20, max_tokens=11))
    assert [asked.max_tokens for asked in fake.recorded_requests] == [11, None]
    assert (len(result.ids), result.ending.reason) == (10, "length")


def build_sglang_script(*chunks, finish=None):
    metas = [{"completion_tokens": total} for _, total in chunks]
    metas[-1]["finish_reason"] = finish
    events = [
        build_sse_event({"output_ids": ids, "meta_info": meta})
        for (ids, _), meta in zip(chunks, metas, strict=True)
    ]
    return lambda asked: [*events, RawBytesStep(b"data: [DONE]\n\n")]


@pytest.mark.parametrize(
    "chunks",
    [
        [([7], 1), ([7, 7], 2), ([7, 7, 7, 8], 4), ([7, 7, 7, 8], 4)],
        [([7], 1), ([7], 2), ([7, 8], 4), ([], 4)],
        [([], 0), ([7, 7], 2), ([7, 8], 4)],
        [([7, 7], 2), ([7, 7, 7, 8], 5)],  # the stop id is counted and not listed
    ],
)
async def test_sglang_reader_distinguishes_repeated_ids_from_cumulative_stream(chunks, engine_factory, tiny):
    _, engine = await engine_factory(
        "sglang", build_sglang_script(*chunks, finish={"type": "stop", "matched": 2})
    )
    result = await GenerationRecorder(engine, build_generation_request(tiny))
    assert (result.ids, result.ending.reason) == ([7, 7, 7, 8], "stop")


async def test_sglang_stream_with_missing_ids_fails(engine_factory, tiny):
    _, engine = await engine_factory("sglang", build_sglang_script(([7], 1), ([9], 3), ([9], 4)))
    result = await GenerationRecorder(engine, build_generation_request(tiny))
    assert (result.ids, result.error.error_kind) == ([7], "unavailable")


@pytest.mark.parametrize(
    ("status", "message", "error_kind"),
    [
        (400, "Failed to compile structural_tag grammar: bad", "grammar"),
        (400, "Input length (9 tokens) exceeds the maximum allowed length (8 tokens).", "overflow"),
        (503, "The request queue is full.", "overloaded"),
        (None, "Aborted", "unavailable"),
    ],
)
async def test_sglang_abort_event_maps_to_error_kind(status, message, error_kind, engine_factory, tiny):
    finish = {"type": "abort", "status_code": status, "message": message}
    _, engine = await engine_factory("sglang", build_sglang_script(([0], 1), finish=finish))
    result = await GenerationRecorder(engine, build_generation_request(tiny, rule=LiteralRule("a")))
    assert (result.ids, result.error.error_kind) == ([], error_kind)


async def test_llama_server_request_is_cancelled_at_custom_stop_id(engine_factory, tiny):
    fake, engine = await engine_factory("llamacpp", lambda asked: ["a</think>b", WaitStep(600)])
    result = await GenerationRecorder(
        engine, build_generation_request(tiny, stop_ids=(tiny.vocabulary.special_token_ids["</think>"],))
    )
    assert (tiny.vocabulary.decode(result.ids), result.ending.reason) == ("a</think>", "stop")
    assert result.ending.cached_tokens > 0
    await wait_until(lambda: fake.disconnect_count)


@pytest.mark.parametrize("name", ["tiny", "smollm2", "mimo-v2.6"])
async def test_llama_server_omitted_ids_are_restored_with_same_bytes_and_count(name, engine_factory):
    source, generator = get_checkpoint(name), random.Random(0)
    alphabet = "a é🦩龘𠮷字ก한\u200d👩\n" + "".join(map(chr, range(0x3400, 0x3410)))
    ids = source.vocabulary.encode("".join(generator.choices(alphabet, k=400)))
    _, engine = await engine_factory("llamacpp", lambda asked: ids, checkpoint=source)
    restored = (await GenerationRecorder(engine, build_generation_request(source, max_tokens=5000))).ids[:-1]
    assert (len(restored), source.vocabulary.decode(restored)) == (len(ids), source.vocabulary.decode(ids))


async def test_llama_server_invalid_utf8_becomes_replacement_character(engine_factory, tiny):
    first_byte_id = tiny.vocabulary.encode("🦩")[0]
    _, engine = await engine_factory("llamacpp", lambda asked: ["a", first_byte_id, "bc"])
    assert (
        tiny.vocabulary.decode((await GenerationRecorder(engine, build_generation_request(tiny))).ids)
        == "a\ufffdbc<|im_end|>"
    )
