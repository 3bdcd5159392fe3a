"""SGLang behind vllm-router, which silently drops the fields that vLLM's API does not have."""

from tests.backends.recorder import GenerationRecorder, build_generation_request
from tests.support.fake_engines import FakeEngine
from turnwright.backends.token.connect import connect_engine


async def test_fields_that_vllm_router_drops_are_declared_unsupported(tiny):
    with FakeEngine("sglang", tiny.vocabulary, lambda _: "Hi") as fake:
        get_engine_response = fake.format.build_route_response
        routes = {"/list_workers": {"urls": [fake.url]}}
        fake.format.build_route_response = lambda path, body: (
            routes.get(path) or get_engine_response(path, body)
        )
        engine = await connect_engine(fake.url, tiny)
        recording = await GenerationRecorder(engine, build_generation_request(tiny, cache_salt="team"))
        await engine.close()
    assert recording.ending.cached_tokens == 0
    assert not engine.capabilities.images
    assert not engine.capabilities.grammar
    assert engine.capabilities.unsupported == {"logit_bias", "logprobs", "min_tokens", "seed"}
