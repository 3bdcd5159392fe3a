import dataclasses
import subprocess
import sys

import pytest
from aiohttp import web

from tests.backends.recorder import GenerationRecorder, build_generation_request
from tests.support.checkpoints import get_checkpoint
from tests.support.fake_engines import KINDS, FakeEngine
from tests.support.fake_formats import MODEL
from tests.support.real_engines import find_free_port
from turnwright.backends.token.connect import CompletionsRoute, connect_engine, get_completions_route
from turnwright.tokenizer import Vocabulary
from turnwright.types.errors import SetupError


def create_fake_engine(kind, vocabulary, responses=None, **options):
    """Return a fake engine that outputs "ok". `responses` overrides routes; None removes a route."""
    fake = FakeEngine(kind, vocabulary, lambda asked: "ok", **options)
    get_default_response = fake.format.build_route_response
    fake.format.build_route_response = lambda path, body: (
        responses[path] if path in (responses or {}) else get_default_response(path, body)
    )
    return fake


async def get_connect_error(spec, checkpoint, **options):
    with pytest.raises(SetupError) as raised:
        await connect_engine(spec, checkpoint, **options)
    assert "\n" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize("kind", KINDS)
async def test_connect_without_kind_detects_engine_without_generating(kind, tiny):
    with create_fake_engine(kind, tiny.vocabulary, context=777) as fake:
        capabilities = (await connect_engine(fake.url, tiny)).capabilities
    assert capabilities.kind == fake.format.kind
    assert capabilities.context == (None if kind == "trtllm" else 777)
    assert capabilities.grammar_by_default == (kind != "trtllm")
    assert capabilities.images == (kind in ("vllm", "sglang", "sglang-incremental"))
    assert not fake.recorded_requests


@pytest.mark.parametrize(
    ("kind", "path"), [("vllm", "/version"), ("llamacpp", "/props"), ("sglang", "/get_model_info")]
)
async def test_connect_without_card_owner_detects_kind_from_routes(kind, path, tiny):
    responses = {"/model_info": None, path: {"version": "1"}}
    with create_fake_engine(kind, tiny.vocabulary, responses) as fake:
        fake.format.owner = "local"
        assert (await connect_engine(fake.url, tiny)).capabilities.kind == kind


@pytest.mark.parametrize("kind", ["vllm", "llamacpp", "sglang"])
async def test_connect_with_explicit_kind_requires_only_health_route(kind, tiny, caplog):
    with create_fake_engine(kind, tiny.vocabulary, bare=True) as fake:
        assert "KIND=" in await get_connect_error(fake.url, tiny)
        engine = await connect_engine(fake.spec, tiny)
        assert await engine.check_ready()
        assert (await GenerationRecorder(engine, build_generation_request(tiny))).ending.reason == "stop"
    assert "vocabulary was not checked" in caplog.text


@pytest.mark.parametrize("url_format", ["{}", "{}/", "{}/v1", "vllm={}/v1/", " VLLM={} "])
async def test_connect_normalizes_url_variants(url_format, tiny):
    with create_fake_engine("vllm", tiny.vocabulary, prefix="/team/a=b", api_key="secret") as fake:
        for url in (fake.url, fake.url.removeprefix("http://")):
            engine = await connect_engine(url_format.format(url), tiny, api_key="secret\n")
            assert (await GenerationRecorder(engine, build_generation_request(tiny))).ending.reason == "stop"
    headers = {"Authorization": "Bearer secret"}
    assert get_completions_route(engine) == CompletionsRoute(f"{fake.url}/v1/completions", headers, MODEL)


@pytest.mark.parametrize(
    ("spec", "expected_message"),
    [
        ("olama=http://127.0.0.1:1", "Unknown engine kind 'olama'"),
        ("vllm", "has no URL"),
        ("vllm=", "must look like"),
        ("ftp://127.0.0.1", "must look like"),
        ("http://127.0.0.1:port", "must look like"),
        ("http://me:secret@127.0.0.1:1", "--engine-api-key"),
        ("http://127.0.0.1:1/?key=secret", "--engine-api-key"),
    ],
)
async def test_connect_with_invalid_spec_reports_cause_without_secret(spec, expected_message, tiny):
    message = await get_connect_error(spec, tiny)
    assert expected_message in message
    assert "secret" not in message


async def test_connect_to_unreachable_engine_suggests_startup_wait(tiny):
    url = f"http://127.0.0.1:{find_free_port()}"
    message = await get_connect_error(url, tiny)
    assert f"Cannot reach the engine at {url} (connection refused)" in message
    assert "--startup-wait" in message, "vLLM refuses connections until it has loaded"


async def test_connect_with_wrong_path_suggests_base_url(tiny):
    with create_fake_engine("vllm", tiny.vocabulary) as fake:
        assert "base URL" in await get_connect_error(f"vllm={fake.url}/v1/chat/completions", tiny)


@pytest.mark.parametrize(
    ("location", "expected_url"),
    [
        ("https://me:secret@llm.example/v1/models?key=secret", "https://llm.example "),
        ("/a/v1/models", "{}/a "),
    ],
)
async def test_connect_with_redirect_reports_target_url(location, expected_url, tiny):
    redirect = web.Response(status=308, headers={"Location": location})
    with create_fake_engine("vllm", tiny.vocabulary, {"/v1/models": redirect}) as fake:
        message = await get_connect_error(fake.spec, tiny)
    assert f"redirects to {expected_url.format(fake.url)}" in message
    assert "secret" not in message


@pytest.mark.parametrize(("status", "ready"), [(403, True), (401, True), (302, True), (503, False)])
async def test_readiness_check_skips_health_route_denied_by_gateway(status, ready, tiny):
    with create_fake_engine("vllm", tiny.vocabulary, {"/health": web.Response(status=status)}) as fake:
        assert await (await connect_engine(fake.spec, tiny)).check_ready() == ready


@pytest.mark.parametrize(("labels", "ranks"), [([0], {None}), ([0, 1], {"0", "1"}), ([4, 5], {"0", "1"})])
async def test_vllm_python_frontend_receives_node_local_ranks(labels, ranks, tiny):
    gauge = "".join(f'vllm:num_requests_running{{engine="{n}",model_name="m"}} 0.0\n' for n in labels)
    with create_fake_engine("vllm", tiny.vocabulary) as fake:
        get_default_response = fake.format.build_route_response
        fake.format.build_route_response = lambda path, body: (
            web.Response(text=gauge) if path == "/metrics" else get_default_response(path, body)
        )
        engine = await connect_engine(fake.spec, tiny)
        for number in range(8):
            await GenerationRecorder(engine, build_generation_request(tiny, routing_key=str(number)))
    assert {asked.headers.get("X-data-parallel-rank") for asked in fake.recorded_requests} == ranks


async def test_trtllm_vocabulary_check_uses_internal_tokenize_route(tiny, caplog):
    other = Vocabulary.from_byte_tokens(reversed(list(tiny.vocabulary.special_token_ids)))
    with create_fake_engine("trtllm", other) as fake:
        assert "differs" in await get_connect_error(fake.spec, tiny)
    with create_fake_engine("trtllm", other, {"/_internal/tokenize": None}) as fake:
        await connect_engine(fake.spec, tiny)
    assert "vocabulary was not checked" in caplog.text


async def test_connect_with_missing_or_invalid_api_key_raises(tiny):
    with create_fake_engine("vllm", tiny.vocabulary, api_key="right") as fake:
        assert "requires an API key" in await get_connect_error(fake.spec, tiny)
        assert "secret" not in await get_connect_error(fake.spec, tiny, api_key="secret")
        assert "printable" in await get_connect_error(fake.spec, tiny, api_key="a\r\nX-Other: b")


@pytest.mark.parametrize("kind", ["vllm", "llamacpp", "sglang"])
async def test_vocabulary_check_rejects_reordered_special_tokens(kind, tiny):
    with create_fake_engine(
        kind, Vocabulary.from_byte_tokens(reversed(list(tiny.vocabulary.special_token_ids)))
    ) as fake:
        assert "differs" in await get_connect_error(fake.spec, tiny)


@pytest.mark.parametrize("kind", ["vllm", "llamacpp", "sglang"])
@pytest.mark.parametrize(("local_name", "engine_name"), [("kimi-k3", "kimi-k2.6"), ("kimi-k2.6", "kimi-k3")])
async def test_vocabulary_check_rejects_different_special_tokens(kind, local_name, engine_name):
    with create_fake_engine(kind, get_checkpoint(engine_name).vocabulary) as fake:
        assert "is missing or has a different id" in await get_connect_error(
            fake.spec, get_checkpoint(local_name)
        )
        assert (await connect_engine(fake.spec, get_checkpoint(engine_name))).capabilities.kind == kind


async def test_vocabulary_check_falls_back_to_detokenize(tiny):
    with create_fake_engine(
        "vllm", tiny.vocabulary, {"/tokenize": None, "/detokenize": {"prompt": "other"}}
    ) as fake:
        assert "differs" in await get_connect_error(fake.spec, tiny)


@pytest.mark.parametrize(("extra", "accepted"), [(0, True), (1000, True), (1001, False), (-1, False)])
async def test_vocabulary_check_accepts_padded_size(extra, accepted, tiny):
    size = tiny.vocabulary.size
    padded = dataclasses.replace(tiny, config={"vocab_size": size + 1000})
    models = {"data": [{"id": "m", "meta": {"n_vocab": size + extra}}]}
    props = {"default_generation_settings": {"n_ctx": 512}}
    with create_fake_engine("llamacpp", tiny.vocabulary, {"/v1/models": models, "/props": props}) as fake:
        if accepted:
            assert (await connect_engine(fake.spec, padded)).capabilities.context == 512
        else:
            assert "differs" in await get_connect_error(fake.spec, padded)


async def test_sglang_capabilities_come_from_server_info(tiny):
    responses = {
        "/server_info": {"max_req_input_len": 994, "context_length": None, "grammar_backend": "llguidance"},
        "/model_info": {"has_image_understanding": False},
    }
    with create_fake_engine("sglang", tiny.vocabulary, responses) as fake:
        capabilities = (await connect_engine(fake.spec, tiny)).capabilities
    assert (capabilities.context, capabilities.grammar, capabilities.images) == (995, False, False)


async def test_sglang_gateway_dropped_fields_are_unsupported(tiny):
    with create_fake_engine("sglang", tiny.vocabulary) as fake:
        fake.format.owner = "self_hosted"
        capabilities = (await connect_engine(fake.url, tiny)).capabilities
    assert (capabilities.grammar, capabilities.unsupported) == (False, {"logit_bias"})


async def test_real_llama_server_is_detected_and_vocabulary_verified(llama_server, tiny):
    capabilities = (await connect_engine(llama_server.url, get_checkpoint("smollm2"))).capabilities
    assert (capabilities.kind, capabilities.context) == ("llamacpp", 2048)
    assert "differs" in await get_connect_error(llama_server.url, tiny)


def test_embedded_engine_without_local_extra_suggests_install():
    program = """if True:
        import asyncio, sys
        from turnwright.backends.token.connect import connect_engine
        assert not {"numpy", "onnx", "onnxruntime", "llguidance"} & set(sys.modules)
        sys.modules["llguidance"] = None
        asyncio.run(connect_engine(None, None))"""
    stderr = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert "for small models requires llguidance" in stderr
    assert "[local]" in stderr
