"""Tests of API key redaction and `--image-hosts` on proxied routes."""

import io
import json

import pytest
from PIL import Image

from tests.support.fake_chat import FakeChatEndpoint, RawHttpResponse
from turnwright.renderer.images.loading import ImageLimits
from turnwright.server.redaction import KeyRedactor

KEY = "sk-engine/secret"
EMBEDDINGS = "/v1/embeddings"
UNLISTED = "http://127.0.0.1:1/cat.png"


def build_image_message(url):
    return {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}


@pytest.mark.parametrize(("status", "observe"), [(200, False), (400, False), (429, True), (500, True)])
async def test_proxied_error_has_no_engine_key(start_chat_server, status, observe):
    error = RawHttpResponse(status, {"error": {"message": f"Bad key {KEY}."}})
    server = await start_chat_server(error, config={"engine_api_key": KEY, "observe": observe})
    response = await server.post_request(EMBEDDINGS, input="Hi")
    assert (response.status, await response.json()) == (status, {"error": {"message": "Bad key ***."}})


def test_redactor_removes_key_from_stream_errors_at_any_chunk_boundary_and_keeps_content():
    content = "data: " + json.dumps({"text": f'{{"error": "{KEY}"}}', "error": None}) + "\r\n\r\n"
    error = 'data: {"error": {"message": "%s"}}'
    stream = (content + error % KEY.replace("/", "\\/")).encode()
    for offset in range(len(stream)):
        redactor = KeyRedactor(KEY)
        relayed = redactor.feed(stream[:offset]) + redactor.feed(stream[offset:]) + redactor.flush()
        assert relayed.decode() == content + error % "***"


def test_redactor_keeps_words_that_contain_short_key():
    assert KeyRedactor("x").redact_body(400, b"max context, key x") == b"max context, key ***"


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (EMBEDDINGS, {"messages": [build_image_message(UNLISTED)]}),
        (EMBEDDINGS, {"input": [{"text": "Hi", "image": "/srv/cat.png"}]}),
        (EMBEDDINGS, {"messages": [{"content": [{"video_url": {"url": UNLISTED}}]}]}),
        ("/v1/rerank", {"query": "Hi", "documents": build_image_message(UNLISTED)}),
        ("/v1/rerank", {"query": [{"image_url": "file:///srv/cat.png"}], "documents": ["Hi"]}),
        ("/v1/completions", {"prompt": "Hi", "image_data": [UNLISTED]}),
    ],
)
async def test_proxy_rejects_unlisted_media_url(start_chat_server, path, fields):
    server = await start_chat_server()
    assert (await server.post_request(path, **fields)).status == 400
    assert server.engine.recorded_requests == []


async def test_proxy_inlines_image_from_listed_host_and_keeps_url_in_text(start_chat_server):
    Image.new("RGB", (2, 2)).save(png := io.BytesIO(), "PNG")
    async with FakeChatEndpoint(RawHttpResponse(200, png.getvalue())) as image_host:
        server = await start_chat_server(
            RawHttpResponse(200, {}), images=ImageLimits(hosts=(f"127.0.0.1:{image_host.port}",))
        )
        documents = [UNLISTED, build_image_message(f"{image_host.url}/v1/cat?png")]
        assert (await server.post_request("/v1/rerank", query="Hi", documents=documents)).status == 200
    text, image = server.engine.recorded_requests[0].body["documents"]
    assert text == UNLISTED
    assert image["content"][0]["image_url"]["url"].startswith("data:image/png;base64,iVBOR")


async def test_observe_checks_image_hosts_but_not_tool_arguments(start_chat_server):
    server = await start_chat_server(
        RawHttpResponse(200, {}), config={"observe": True}, images=ImageLimits(hosts=("127.0.0.1:2",))
    )
    tool_use = {"role": "assistant", "content": [{"type": "tool_use", "input": {"image": "nginx"}}]}
    messages = [tool_use, build_image_message("http://127.0.0.1:2/cat.png")]
    assert (await server.post_request("/v1/messages", messages=messages)).status == 200
    assert server.engine.recorded_requests[0].body["messages"] == messages
    image = {"role": "user", "content": [{"type": "image", "source": {"type": "url", "url": UNLISTED}}]}
    assert "--image-hosts" in await (await server.post_request("/v1/messages", messages=[image])).text()


@pytest.mark.parametrize(("hosts", "expected_status"), [((), 400), (("*",), 200)])
@pytest.mark.parametrize("extra_value", ["0", "NaN", "[" * 300 + "]" * 300], ids=["valid", "NaN", "nested"])
async def test_observe_forwards_image_url_only_if_host_is_listed(
    start_chat_server, hosts, expected_status, extra_value
):
    server = await start_chat_server(
        RawHttpResponse(200, {}), config={"observe": True}, images=ImageLimits(hosts=hosts)
    )
    body = f'{{"extra": {extra_value}, "messages": [{json.dumps(build_image_message(UNLISTED))}]}}'
    assert (await server.client.post("/v1/chat/completions", data=body)).status == expected_status
