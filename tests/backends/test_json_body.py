"""Tests for JSON request bodies that share large values."""

import asyncio
import json
import socket
import tracemalloc
from types import SimpleNamespace

import pytest
import uvloop

from tests.backends.recorder import GenerationRecorder, build_generation_request, wait_until
from turnwright.backends.http.json_body import (
    JsonBody,
    RequestUpload,
    build_shared_text,
    build_shared_token_ids,
)
from turnwright.backends.http.transport import ConnectionPool
from turnwright.backends.token.completions import CompletionChunkReader
from turnwright.backends.token.remote import AttemptStream, EngineRequest
from turnwright.types.prompt import TokenIds
from turnwright.types.request import Image

LONG_IDS = list(range(30_000))
LONG_URL = "data:image/png;base64," + "QUJD" * 30_000


def serialize_body(fields, size=1 << 30):
    body = JsonBody(fields)
    upload, slices = RequestUpload(b"", body), []
    while not upload.done:
        slices.append(upload.pop_bytes(size))
    assert max(map(len, slices)) <= size
    assert sum(map(len, slices)) == body.size
    return b"".join(slices)


@pytest.mark.parametrize("size", [7, 1 << 16, 1 << 30])
@pytest.mark.parametrize(("prompt", "kept"), [([1], []), ([1], [2]), (LONG_IDS, []), (LONG_IDS, [7, 8])])
def test_upload_slices_concatenate_to_plain_json(prompt, kept, size):
    escaped_text = 'é"\0' * 30_000
    fields = {
        "ids": build_shared_token_ids(TokenIds.from_ids(prompt), TokenIds.from_ids(kept)),
        "parts": [
            {"url": build_shared_text(LONG_URL)},
            build_shared_text(LONG_URL, 22),
            build_shared_text('a"b', 1),
        ],
        "text": [escaped_text, build_shared_text(escaped_text)],
    }
    assert json.loads(serialize_body(fields, size)) == {
        "ids": prompt + kept,
        "parts": [{"url": LONG_URL}, LONG_URL[22:], '"b'],
        "text": [escaped_text, escaped_text],
    }


def test_shared_text_with_quote_cannot_inject_field():
    with pytest.raises(json.JSONDecodeError):
        json.loads(serialize_body({"url": build_shared_text(LONG_URL + '","model":"other')}))


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_large_body_upload_completes_and_reuses_connection(kind, engine_factory, tiny):
    fake, engine = await engine_factory(kind, lambda asked: "ok")
    image, prompt = Image(LONG_URL * 50), [65] * 30_000
    request = build_generation_request(tiny, prompt, images=(image,), kept=TokenIds.from_ids([66]))
    for _ in range(2):
        assert (await GenerationRecorder(engine, request)).ending.reason == "stop"
        await wait_until(lambda: engine.pool.idle)
    assert [(asked.ids, asked.images) for asked in fake.recorded_requests] == [
        ([*prompt, 66], [image.url])
    ] * 2
    assert fake.recorded_requests[0].peer == fake.recorded_requests[1].peer


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def test_stalled_uploads_do_not_copy_shared_body(run):
    text = "A" * (32 << 20)

    async def measure_peak_bytes(port):
        pool = ConnectionPool(f"127.0.0.1:{port}")
        tracemalloc.start()
        try:
            exchanges = [
                pool.send("/", JsonBody({"url": build_shared_text(text)}), {}, None) for _ in range(16)
            ]
            await wait_until(lambda: len(pool.uploading) == 16)
            await asyncio.sleep(0.3)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        for exchange in exchanges:
            exchange.cancel()
        await wait_until(lambda: not pool.uploading)
        return peak

    with socket.create_server(("127.0.0.1", 0), backlog=16) as listener:
        assert run(measure_peak_bytes(listener.getsockname()[1])) < len(text) / 2


async def test_disconnect_during_upload_reports_body_limit(tiny):
    async def abort_connection(reader, writer):
        await reader.readline()
        writer.transport.abort()

    errors = []
    async with await asyncio.start_server(abort_connection, "127.0.0.1", 0) as server:
        pool = ConnectionPool(f"127.0.0.1:{server.sockets[0].getsockname()[1]}")
        stream = AttemptStream(
            pool, build_generation_request(tiny), SimpleNamespace(on_error=errors.append), lambda: None
        )
        stream.send(
            EngineRequest("/", {"url": build_shared_text("A" * (32 << 20))}, CompletionChunkReader(None))
        )
        await wait_until(lambda: errors)
    assert (errors[0].error_kind, errors[0].reached) == ("unavailable", False)
    assert "raise the body limit" in str(errors[0])
