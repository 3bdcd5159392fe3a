"""Tests of proxying /v1/completions to a fake engine over a real socket."""

import json

import aiohttp
import pytest

from tests.backends.recorder import wait_until
from tests.server.helpers import WAIT_FOREVER, ServerFixture, parse_chunks
from tests.support.fake_engines import DisconnectStep, ErrorStep, FakeEngine
from tests.support.serving import serve_on_current_loop
from tests.support.turns import get_model
from turnwright.backends.token.connect import connect_engine

PATH = "/v1/completions"
REQUEST_FIELDS = {"prompt": [1, 2], "max_tokens": 50, "stream": True}


@pytest.fixture
async def proxy_server():
    tiny = get_model("tiny")
    # This engine is driven through /v1/completions, so its fake has that route.
    with FakeEngine("trtllm", tiny.vocabulary, lambda _: "Hello", api_key="theirs") as fake:

        async def connect_fake_engine():
            return await connect_engine(fake.spec, tiny.checkpoint, api_key="theirs")

        async with (
            serve_on_current_loop(tiny, connect_fake_engine, api_key="ours") as url,
            aiohttp.ClientSession(url, headers={"x-api-key": "ours"}) as client,
        ):
            fake.recorded_requests.clear()
            yield ServerFixture(url, client, fake)


async def test_proxy_forwards_body_and_stream_unchanged_with_engine_key(proxy_server):
    proxied = await (await proxy_server.post_request(PATH, **REQUEST_FIELDS, model="an-adapter")).read()
    [asked] = proxy_server.engine.recorded_requests
    assert asked.body == REQUEST_FIELDS | {"model": "an-adapter"}
    assert "ours" not in str(asked.headers)
    async with aiohttp.ClientSession(headers={"Authorization": "Bearer theirs"}) as client:
        assert proxied == await (await client.post(proxy_server.engine.url + PATH, json=asked.body)).read()


@pytest.mark.parametrize("named", [{}, {"model": "tiny"}])
async def test_proxy_replaces_served_model_name_with_engine_name(proxy_server, named):
    await (await proxy_server.post_request(PATH, **REQUEST_FIELDS, **named)).read()
    assert (
        proxy_server.engine.recorded_requests[0].body["model"]
        == proxy_server.engine.format.build_route_response("/v1/models", None)["data"][0]["id"]
    )


async def test_proxy_returns_engine_error_unchanged(proxy_server):
    proxy_server.engine.script = lambda _: [ErrorStep(422, "Not so.")]
    response = await proxy_server.post_request(PATH, **REQUEST_FIELDS)
    assert (response.status, await response.json()) == (
        422,
        proxy_server.engine.format.build_error_payload(422, "Not so."),
    )


async def test_proxy_returns_error_when_engine_disconnects_or_is_down(proxy_server):
    proxy_server.engine.script = lambda _: ["Hel", DisconnectStep()]
    assert (
        parse_chunks(await (await proxy_server.post_request(PATH, **REQUEST_FIELDS)).read())[-1]["error"][
            "code"
        ]
        == "engine_unavailable"
    )
    proxy_server.engine.kill()
    assert (await proxy_server.post_request(PATH, **REQUEST_FIELDS)).status == 503


async def test_client_disconnect_cancels_proxied_request(proxy_server):
    proxy_server.engine.script = lambda _: ["Hel", WAIT_FOREVER]
    (await proxy_server.post_request(PATH, **REQUEST_FIELDS)).close()
    await wait_until(lambda: proxy_server.engine.disconnect_count == 1)


async def test_proxy_rejects_raw_grammar(proxy_server):
    assert (await proxy_server.post_json(PATH, **REQUEST_FIELDS, grammar='root ::= "a"'))["error"][
        "param"
    ] == "grammar"
    assert proxy_server.engine.recorded_requests == []


async def test_unsupported_route_returns_404_with_alternative(start_server):
    response = await (await start_server()).post_request(PATH, **REQUEST_FIELDS)
    assert response.status == 404
    assert "/v1/chat/completions" in json.dumps(await response.json())
