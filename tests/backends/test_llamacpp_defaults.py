"""llama-server's default sampling, its `--lora` adapters, and the engines that ignore `cache_salt`."""

from dataclasses import replace

import pytest

from tests.backends.recorder import GenerationRecorder, build_generation_request
from tests.support.checkpoints import get_checkpoint
from tests.support.fake_engines import FakeEngine
from tests.support.fake_formats import CACHED_TOKENS
from turnwright.backends.token.connect import connect_engine
from turnwright.models.loaded_model import LoadedModel
from turnwright.types.generation import EngineCapabilities, SamplingParams
from turnwright.types.request import Message, Request, Sampling

SERVER_PARAMS = {
    "temperature": 0.20000000298,
    "top_p": 0.95,
    "top_k": -1,
    "min_p": 0.05,
    "repeat_penalty": 1.10000002384,
    "presence_penalty": 0.5,
    "frequency_penalty": 0.0,
}
ROUTES = {
    "/props": {"default_generation_settings": {"params": SERVER_PARAMS}},
    "/lora-adapters": [{"id": 0, "path": "sql.gguf", "scale": 0.5}],
}


@pytest.fixture
async def configured_server(tiny):
    with FakeEngine("llamacpp", tiny.vocabulary, lambda _: "Hi") as fake:
        get_default_response = fake.format.build_route_response
        fake.format.build_route_response = lambda path, body: (
            ROUTES.get(path) or get_default_response(path, body)
        )
        engine = await connect_engine(fake.spec, tiny)
        yield fake, engine
        await engine.close()


def test_engine_sampling_applies_only_where_request_and_vendor_set_none():
    model = LoadedModel(replace(get_checkpoint("smollm2"), generation_config={"top_p": 0.7}))
    engine = EngineCapabilities("any", default_sampling=Sampling(temperature=0.2, top_p=0.5, top_k=40))
    request = Request((Message("user", ("Hi",)),), sampling=Sampling(top_k=5))
    assert model.encode_prompt(request, engine).request.sampling == Sampling(
        temperature=0.2, top_p=0.7, top_k=5
    )


async def test_server_penalties_keep_server_window(configured_server, tiny):
    fake, engine = configured_server
    assert engine.capabilities.default_sampling.top_k == 0
    for penalty in (1.1, 1.2):
        await GenerationRecorder(
            engine,
            build_generation_request(
                tiny, sampler=SamplingParams(repetition_penalty=penalty, presence_penalty=0.5)
            ),
        )
    from_server, from_client = (
        request.body.keys() & {"repeat_last_n", "logit_bias"} for request in fake.recorded_requests
    )
    assert from_server == set()
    assert from_client == {"repeat_last_n", "logit_bias"}


@pytest.mark.parametrize(("adapter", "scale"), [(None, 0.0), ("sql", 0.5)])
async def test_lora_adapter_applies_only_to_request_that_names_it(configured_server, tiny, adapter, scale):
    fake, engine = configured_server
    await GenerationRecorder(engine, build_generation_request(tiny, adapter=adapter))
    assert fake.recorded_requests[0].body["lora"] == [{"id": 0, "scale": scale}]


@pytest.mark.parametrize(("kind", "expected"), [("llamacpp", 0), ("trtllm", 0), ("vllm", CACHED_TOKENS)])
async def test_salted_request_reports_cached_tokens_only_if_engine_isolates_them(
    engine_factory, tiny, kind, expected
):
    _, engine = await engine_factory(kind, lambda _: "Hi")
    assert (
        await GenerationRecorder(engine, build_generation_request(tiny, cache_salt="team"))
    ).ending.cached_tokens == expected
