"""Tests of stalled connections and the file descriptor limit."""

import asyncio
import json
from collections import Counter

import aiohttp
import pytest

from tests.server.helpers import CHAT, WAIT_FOREVER, ServerFixture
from tests.support.checkpoints import get_checkpoint, get_checkpoint_directory
from tests.support.fake_engines import FakeEngine
from tests.support.serving import build_ulimit_command, run_serve_command
from tests.support.turns import make_chat_body
from turnwright.server import connections

HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"


async def open_connection(server):
    return await asyncio.open_connection("127.0.0.1", int(server.url.rpartition(":")[2]))


@pytest.mark.parametrize("sent", [b"", b"POST /v1/chat/comp", b"GET /health HTTP/1.1\r\nHost: te"])
async def test_connection_with_incomplete_headers_is_closed_after_timeout(start_server, sent):
    reader, writer = await open_connection(await start_server(client_timeout=0.05))
    writer.write(sent)
    assert await asyncio.wait_for(reader.read(), 20) == b""
    writer.close()


async def test_client_timeout_applies_inside_headers_but_not_between_requests(start_server):
    reader, writer = await open_connection(await start_server(client_timeout=0.3))
    for idle_seconds in (0.4, 0):
        writer.write(HEALTH)
        assert (await reader.readuntil(b"}")).startswith(b"HTTP/1.1 200")
        await asyncio.sleep(idle_seconds)
    writer.write(HEALTH[:-4])
    assert await asyncio.wait_for(reader.read(), 20) == b""
    writer.close()


async def test_connection_limit_evicts_idle_connection_but_not_stream(start_server, monkeypatch):
    monkeypatch.setattr(connections, "compute_connection_limit", lambda _: 2)
    monkeypatch.setattr(connections, "_EVICT_AFTER_SECONDS", 0.2)
    server = await start_server(lambda _: ["</think>a", WAIT_FOREVER])
    stream, stream_writer = await server.send_raw_request(
        f"POST {CHAT} HTTP/1.1", json.dumps(make_chat_body(stream=True)).encode()
    )
    await stream.readuntil(b'"content":"a"')
    idle, idle_writer = await open_connection(server)
    assert (await server.client.get("/health")).status == 200
    assert await idle.read() == b""
    assert server.engine.running == 1
    stream_writer.close()
    idle_writer.close()


async def test_streams_over_descriptor_limit_get_429():
    limited = build_ulimit_command(n=160)
    with (
        FakeEngine("vllm", get_checkpoint("tiny").vocabulary, lambda _: ["</think>a", WAIT_FOREVER]) as fake,
        run_serve_command(get_checkpoint_directory("tiny"), "--engine", fake.spec, command=limited) as served,
    ):
        assert "allows 16 concurrent requests" in served.read_process_output()
        async with aiohttp.ClientSession(served.url, connector=aiohttp.TCPConnector(limit=0)) as client:
            server = ServerFixture(served.url, client, fake)
            responses = await asyncio.gather(*(server.post_request(stream=True) for _ in range(200)))
            assert Counter(response.status for response in responses) == {200: 16, 429: 184}
            for response in responses:
                if response.status == 200:
                    await response.content.readuntil(b'"content":"a"')
            assert (await client.get("/ready")).status == 200


async def test_client_not_reading_non_streaming_response_is_disconnected(start_server, monkeypatch):
    monkeypatch.setattr(connections, "compute_connection_limit", lambda _: 1)
    # A long model name makes the response larger than the socket buffers.
    server = await start_server(client_timeout=0.2, served_model_name="m" * 2**24)
    reader, writer = await server.send_raw_request("GET /v1/models HTTP/1.1")
    assert (await reader.readline()).startswith(b"HTTP/1.1 200")
    assert (await asyncio.wait_for(server.client.get("/health"), 10)).status == 200
    writer.close()
