"""Tests of model routing, LoRA adapters, and detection of an engine whose model changes."""

import asyncio
from contextlib import asynccontextmanager

import aiohttp
import gguf
import numpy
import pytest

from tests.backends.recorder import wait_until
from tests.server.helpers import BODIES, CHAT, ServerFixture
from tests.support.checkpoints import get_checkpoint, get_checkpoint_directory
from tests.support.conversations import make_user_message
from tests.support.fake_chat import FakeChatEndpoint, RawHttpResponse, ScriptedCompletion
from tests.support.fake_engines import DisconnectStep, FakeEngine
from tests.support.fake_formats import MODEL
from tests.support.gguf_files import finalize_gguf
from tests.support.real_engines import LlamaServer, find_free_port
from tests.support.serving import serve_model_configs
from turnwright.backends.model_config import ModelConfig
from turnwright.tokenizer import Vocabulary, vocabulary
from turnwright.types.cache import BoundedCache
from turnwright.types.settings import TurnSettings

TRACEPARENT = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"


def create_fake_engine(kind="vllm"):
    return FakeEngine(kind, get_checkpoint("tiny").vocabulary, lambda _: "</think>By ids")


def build_token_config(fake, **fields):
    return ModelConfig(model=str(get_checkpoint_directory("tiny")), engine=fake.spec, **fields)


def build_chat_config(url, name, **fields):
    return ModelConfig(engine=f"chat={url}", served_model_name=name, **{"is_default": False} | fields)


@asynccontextmanager
async def serve_configs(*plans):
    async with serve_model_configs(*plans) as url, aiohttp.ClientSession(url) as client:
        yield ServerFixture(url, client, None)


async def list_model_names(server):
    return [card["id"] for card in (await (await server.client.get("/v1/models")).json())["data"]]


async def get_content_or_error(server, model=None):
    response = await server.post_json(model=model)
    return (
        response["choices"][0]["message"]["content"] if "choices" in response else response["error"]["code"]
    )


def override_responses(fake, answers):
    usual = type(fake.format).build_route_response
    fake.format.build_route_response = lambda path, body: answers.get(path) or usual(fake.format, path, body)


def build_model_cards(*adapters, **base):
    listed = [{"id": MODEL, "owned_by": "vllm", "max_model_len": 32768} | base]
    return {"/v1/models": {"data": [{"id": name, "parent": MODEL} for name in adapters] + listed}}


@pytest.mark.parametrize("has_default", [False, True])
async def test_router_resolves_name_and_alias_and_falls_back_to_default(has_default):
    with create_fake_engine() as engine:
        async with (
            FakeChatEndpoint(ScriptedCompletion("By chat")) as endpoint,
            serve_configs(
                build_token_config(
                    engine, served_model_name="kimi", aliases=("big",), is_default=has_default
                ),
                build_chat_config(endpoint.url, "small", aliases=("fast",)),
            ) as server,
        ):
            assert await list_model_names(server) == ["kimi", "big", "small", "fast"]
            other = "By ids" if has_default else "model_not_found"
            answers = [
                await get_content_or_error(server, name)
                for name in ("kimi", "big", "small", "fast", "large", None)
            ]
            assert answers == ["By ids", "By ids", "By chat", "By chat", other, other]
            assert [heard.body["model"] for heard in endpoint.recorded_requests] == ["small", "small"]
            assert [
                (await server.get_metrics(name))["turns_total", "stop"] for name in ("kimi", "small")
            ] == [
                2 + 2 * has_default,
                2,
            ]
            assert (await server.get_metrics("small"))["requests_total", CHAT, "200"] == 2
            for path in (*BODIES, "/v1/embeddings", "/tokenize") if not has_default else ():
                response = await server.post_request(path, model="kimy")
                assert response.status == 404
                assert "kimi, big, small, fast" in await response.text()


async def test_unavailable_engine_does_not_affect_other_models_and_is_retried():
    port = find_free_port()
    async with (
        FakeChatEndpoint(ScriptedCompletion("First")) as first,
        serve_configs(
            build_chat_config(first.url, "small"), build_chat_config(f"http://127.0.0.1:{port}", "large")
        ) as server,
    ):
        assert [await get_content_or_error(server, name) for name in ("small", "large")] == [
            "First",
            "engine_unavailable",
        ]
        probes = ("/ready", "/ready?model=small", "/ready?model=large")
        assert [(await server.client.get(path)).status for path in probes] == [200, 200, 503]
        async with FakeChatEndpoint(ScriptedCompletion("Second"), port=port):
            while (await server.client.get("/ready?model=large")).status != 200:
                pass
            await first.stop()
            assert [await get_content_or_error(server, name) for name in ("small", "large")] == [
                "engine_unavailable",
                "Second",
            ]


@pytest.mark.parametrize("path", ["/v1/embeddings", "/v1/rerank"])
async def test_embeddings_and_rerank_requests_are_proxied(path):
    async with (
        FakeChatEndpoint(RawHttpResponse(200, {"data": [1]})) as endpoint,
        serve_configs(build_chat_config(endpoint.url, "embed", model="large")) as server,
    ):
        assert await server.post_json(path, model="embed", input="a") == {"data": [1]}
    assert (endpoint.recorded_requests[0].path, endpoint.recorded_requests[0].body) == (
        path,
        {"model": "large", "input": "a"},
    )


@pytest.mark.parametrize(
    ("kind", "listing", "sent"),
    [
        ("vllm", build_model_cards("sql"), {"model": "sql"}),
        ("vllm-completions", build_model_cards("sql"), {"model": "sql"}),
        ("sglang", build_model_cards("sql", owned_by="sglang"), {"lora_path": "sql"}),
        (
            "llamacpp",
            {"/lora-adapters": [{"id": 3, "path": "a/sql.gguf"}]},
            {"lora": [{"id": 3, "scale": 1.0}]},
        ),
    ],
)
async def test_adapter_is_listed_and_routed_while_loaded(kind, listing, sent):
    with create_fake_engine(kind) as engine:
        async with serve_configs(build_token_config(engine)) as server:
            override_responses(engine, listing)
            assert (await server.post_json(model="sql"))["model"] == "sql"
            assert await list_model_names(server) == ["tiny", "sql"]
            await server.post_request(model="anything")
            adapted, plain = engine.recorded_requests
            assert adapted.body.items() >= sent.items()
            assert not plain.body.items() >= sent.items()
            override_responses(engine, {})
            assert (await list_model_names(server), await get_content_or_error(server, "sql")) == (
                ["tiny"],
                "model_not_found",
            )


CHANGES = {
    "vocabulary": {"/tokenize": {"tokens": [5, 6, 7]}},
    "name": build_model_cards(id="another"),
    "weights": build_model_cards(root="org/another"),
}


@pytest.mark.parametrize("change", CHANGES)
async def test_changed_engine_returns_503_until_restored(change, server_log):
    with create_fake_engine() as engine:
        async with serve_configs(build_token_config(engine, check_seconds=3600)) as server:
            assert await get_content_or_error(server) == "By ids"
            engine.kill()
            override_responses(engine, CHANGES[change])
            engine.start()
            assert (await server.client.get("/health")).status == 200
            assert (await get_content_or_error(server), (await server.client.get("/ready")).status) == (
                "engine_unavailable",
                503,
            )
            assert len(engine.recorded_requests) == 1
            assert server_log.text.count("the engine's model has changed") == 1
            override_responses(engine, {})
            assert await get_content_or_error(server) == "By ids"


async def test_resume_is_not_sent_to_changed_engine():
    def change_model_and_disconnect(_):
        override_responses(engine, CHANGES["vocabulary"])
        return ["</think>By", DisconnectStep()]

    with create_fake_engine() as engine:
        engine.script = change_model_and_disconnect
        async with serve_configs(
            build_token_config(engine, settings=TurnSettings(engine_wait_timeout=0.3))
        ) as server:
            assert (await get_content_or_error(server), len(engine.recorded_requests)) == (
                "engine_unavailable",
                1,
            )


async def test_periodic_check_detects_engine_change_without_disconnect(server_log):
    with create_fake_engine() as engine:
        async with serve_configs(build_token_config(engine, check_seconds=0)) as server:
            await server.post_request()
            override_responses(engine, CHANGES["vocabulary"])
            while (await server.client.get("/ready")).status == 200:
                pass
            await wait_until(lambda: "the engine's model has changed" in server_log.text)
            assert await get_content_or_error(server) == "engine_unavailable"


async def test_restarted_engine_updates_context_length():
    with create_fake_engine() as engine:
        async with serve_configs(build_token_config(engine)) as server:
            await server.post_request()
            engine.kill()
            override_responses(engine, build_model_cards(max_model_len=4))
            engine.start()
            assert (await server.client.get("/health")).status == 200
            assert await get_content_or_error(server) == "context_length_exceeded"


@pytest.mark.parametrize(("parent", "passed"), [(TRACEPARENT, TRACEPARENT), ("00-nonsense", None)])
async def test_trace_context_and_request_id_reach_token_and_chat_engines(parent, passed):
    with create_fake_engine() as engine:
        async with (
            FakeChatEndpoint() as endpoint,
            serve_configs(build_token_config(engine), build_chat_config(endpoint.url, "small")) as server,
        ):
            server.client.headers.update({"traceparent": parent, "tracestate": "a=1"})
            ids = [
                (await server.post_request(model=name)).headers["X-Request-Id"] for name in ("tiny", "small")
            ]
    for request_id, heard in zip(
        ids, (engine.recorded_requests[0], endpoint.recorded_requests[0]), strict=True
    ):
        assert (heard.headers["X-Request-Id"], heard.headers.get("traceparent")) == (request_id, passed)
        assert ("tracestate" in heard.headers) == bool(passed)


def test_shared_encoding_cache_separates_vocabularies(monkeypatch):
    monkeypatch.setattr(vocabulary, "_SHARED_CACHE", BoundedCache(500))
    first, second = Vocabulary.from_byte_tokens([]), Vocabulary.from_byte_tokens([])
    encoded, encode = [], Vocabulary._encode_batches
    monkeypatch.setattr(
        Vocabulary, "_encode_batches", lambda own, text: encoded.append(own) or encode(own, text)
    )
    for one in (first, first, second, first):
        one.encode_segments(["There is room for one."])
    assert encoded == [first, second, first]


def write_random_adapter(path):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 8.0)
    for part, shape in (("a", (8, 576)), ("b", (576, 8))):
        noise = numpy.random.default_rng(0).normal(0, 3, shape).astype("float32")
        writer.add_tensor(f"blk.0.attn_output.weight.lora_{part}", noise)
    finalize_gguf(writer)


async def test_real_llama_server_serves_adapter_and_changed_model_is_rejected(tmp_path):
    write_random_adapter(tmp_path / "noisy.gguf")
    with LlamaServer(flags=("--lora-scaled", f"{tmp_path / 'noisy.gguf'}:0")) as engine:
        async with serve_configs(
            ModelConfig(model=str(get_checkpoint_directory("smollm2")), engine=engine.url)
        ) as server:
            assert (await list_model_names(server))[1:] == ["noisy"]
            request_fields = {
                "messages": [make_user_message("What is the capital of France?")],
                "max_tokens": 4,
                "temperature": 0,
            }
            responses = [
                await server.post_json(model=name, **request_fields) for name in ("any", "noisy", "any")
            ]
            base, adapted, again = (response["choices"][0]["message"]["content"] for response in responses)
            assert base == again == "The capital of France" != adapted

            engine.kill()
            await asyncio.to_thread(engine.start, "--alias", "another")
            assert await get_content_or_error(server) == "engine_unavailable"
