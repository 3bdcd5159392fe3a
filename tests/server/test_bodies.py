import asyncio
import gc
import gzip
import io
import json
import threading
import tracemalloc
import zlib

import pytest

from tests.backends.recorder import wait_until
from tests.server.helpers import BODIES, CHAT, MESSAGES, RUN, WAIT_FOREVER
from tests.support.turns import get_model, make_chat_body
from tests.test_images import build_png_with_declared_size, encode_blank_image, to_data_url
from turnwright.models.loaded_model import LoadedModel
from turnwright.server.request_body import zstd

COMPRESSORS = {"gzip": gzip.compress, "deflate": zlib.compress, "zstd": zstd.compress}
POST_PATHS = (*BODIES, "/v1/messages/count_tokens", "/tokenize", "/detokenize")


def build_padded_body(size):
    return json.dumps(make_chat_body()).encode().ljust(size)


async def post_bytes(server, data, encoding=None):
    headers = {"Content-Encoding": encoding} if encoding else {}
    return await server.client.post(CHAT, data=io.BytesIO(data), headers=headers)


@pytest.mark.parametrize("path", POST_PATHS)
async def test_malformed_body_returns_400_in_api_error_format(start_server, path):
    server = await start_server()
    for data in (
        b"",
        b"{",
        b"[]",
        b"null",
        b"{}",
        b"\xff\xfe\xfd",
        b"[" * 100_000,
        b'{"messages":7,"input":7}',
    ):
        response = await server.client.post(path, data=data)
        body = await response.json()
        assert (response.status, body["error"]["type"]) == (400, "invalid_request_error")
        assert body.get("type") == ("error" if path.startswith(MESSAGES) else None)


async def test_body_with_bom_lone_surrogate_and_no_content_type_is_accepted(start_server):
    server = await start_server()
    response = await post_bytes(
        server, b'\xef\xbb\xbf{"messages":[{"role":"user","content":"cut \\ud83d"}]}\r\n'
    )
    assert response.status == 200
    assert "cut \ufffd" in server.engine.recorded_requests[0].text


@pytest.mark.parametrize("encoding", [None, *COMPRESSORS])
async def test_max_body_size_applies_exactly_after_decompression(start_server, encoding):
    server = await start_server(max_body_bytes=50_000)
    compress = COMPRESSORS.get(encoding, bytes)
    assert (await post_bytes(server, compress(build_padded_body(50_000)), encoding)).status == 200
    rejected = await post_bytes(server, compress(build_padded_body(50_001)), encoding)
    assert (rejected.status, (await rejected.json())["error"]["code"]) == (413, "request_too_large")


async def test_decompression_bomb_returns_413(start_server):
    server = await start_server(max_body_bytes=2**20)
    # A frame header, then 250,000 blocks that each repeat one byte 128 K times: 32 GB in 1 MB.
    bomb = bytes.fromhex("28b52ffd0058") + bytes.fromhex("02001020") * 250_000
    assert (await post_bytes(server, bomb, "zstd")).status == 413


@pytest.mark.parametrize("encoding", COMPRESSORS)
async def test_corrupt_compressed_body_returns_400(start_server, encoding):
    server = await start_server()
    compressed = COMPRESSORS[encoding](build_padded_body(1000))
    for data in (build_padded_body(100), compressed[:-3], compressed + b"more"):
        response = await post_bytes(server, data, encoding)
        assert response.status == 400
        assert encoding in (await response.json())["error"]["message"]


async def test_unknown_content_encoding_returns_415(start_server):
    assert (await post_bytes(await start_server(), build_padded_body(100), "br")).status == 415


@pytest.mark.parametrize(
    ("header", "sent", "status"),
    [
        ("Content-Length: 99999999999", b"{", b"413"),
        ("Transfer-Encoding: chunked", b"7d1\r\n" + bytes(2001), b"413"),
        ("Content-Length: 50", b"{", b"408"),
    ],
    ids=["declared", "chunked", "stalled"],
)
async def test_oversized_or_stalled_body_is_rejected_before_upload_completes(
    start_server, header, sent, status
):
    server = await start_server(max_body_bytes=2000, client_timeout=0.2)
    reader, writer = await server.send_raw_request(f"POST {CHAT} HTTP/1.1\r\n{header}")
    writer.write(sent)
    assert (await reader.readline()).split()[1] == status
    writer.close()


async def test_large_body_renders_in_thread_and_small_body_on_event_loop(start_server, monkeypatch):
    server, threads, prompt = await start_server(), [], LoadedModel.encode_prompt
    monkeypatch.setattr(
        LoadedModel,
        "encode_prompt",
        lambda *a, **k: threads.append(threading.current_thread()) or prompt(*a, **k),
    )
    assert [(await post_bytes(server, build_padded_body(size))).status for size in (1000, 100_000)] == [
        200,
        200,
    ]
    assert [thread is threading.current_thread() for thread in threads] == [True, False]


async def test_default_limits_accept_million_tokens_with_images(start_server):
    server = await start_server(engine={"context": 1_200_000})
    image = {"type": "image_url", "image_url": {"url": to_data_url(encode_blank_image() + bytes(2**20))}}
    messages = [{"role": "user", "content": "0123456789" * 100}] * 1000 + [
        {"role": "user", "content": [image] * 20}
    ]
    response = await post_bytes(server, json.dumps({"messages": messages}).encode())
    assert (await response.json())["usage"]["prompt_tokens"] > 1_000_000
    assert len(server.engine.recorded_requests[0].job.images) == 20


async def test_image_data_url_reaches_engine_and_file_path_is_rejected(start_server, tmp_path):
    server, url = await start_server(), to_data_url(encode_blank_image())

    def build_image_messages(url):
        return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]

    assert (await server.post_request(messages=build_image_messages(url))).status == 200
    assert (await server.post_request(messages=build_image_messages(str(tmp_path / "a.png")))).status == 400
    [asked] = server.engine.recorded_requests
    assert [image.url for image in asked.job.images] == [url]
    assert get_model("tiny").vocabulary.special_token_ids["<|image_pad|>"] in asked.ids


@pytest.mark.parametrize("kind", ["served", "streamed", "cut short", "malformed", "bad image", "too long"])
async def test_large_request_is_freed_without_garbage_collection(start_server, kind):
    size = 500_000
    server = await start_server(engine={"context": 1000 if kind == "too long" else 2 * size})
    image = [
        {
            "type": "image_url",
            "image_url": {"url": to_data_url(build_png_with_declared_size(9000, 9000) + bytes(size))},
        }
    ]
    messages = [{"role": "user", "content": image if kind == "bad image" else "7" * size}]
    body = json.dumps({"messages": messages, "stream": kind == "streamed"}).encode()
    compressed = gzip.compress(body[:-1] if kind == "malformed" else body)[
        : -3 if kind == "cut short" else None
    ]

    async def measure_memory_after(requests):
        for _ in range(requests):
            await (await post_bytes(server, compressed, "gzip")).read()
            server.engine.recorded_requests.clear()
        return tracemalloc.get_traced_memory()[0]

    await measure_memory_after(1)
    gc.disable()
    tracemalloc.start()
    try:
        before = await measure_memory_after(2)
        assert await measure_memory_after(12) - before < 6 * size
    finally:
        tracemalloc.stop()
        gc.enable()


@pytest.mark.parametrize("encoding", [None, "zstd"])
async def test_body_budget_full_of_stalled_uploads_rejects_only_large_bodies(start_server, encoding):
    server = await start_server(max_body_bytes=100_000, max_body_memory_bytes=400_000)

    async def post_and_get_status(size):
        return (
            await post_bytes(server, COMPRESSORS.get(encoding, bytes)(build_padded_body(size)), encoding)
        ).status

    uploads = [
        await server.send_raw_request(f"POST {CHAT} HTTP/1.1\r\nContent-Length: 100000") for _ in range(3)
    ]
    assert await post_and_get_status(100_000) == 200, "Content-Length alone must not reserve memory"
    for _, writer in uploads:
        writer.write(bytes(99_000))
    await server.client.get("/health")
    assert [await post_and_get_status(size) for size in (100_000, 50_000, 1000)] == [429, 200, 200]
    for _, writer in uploads:
        writer.close()
    while (await server.get_metrics())["requests_in_progress",]:
        await asyncio.sleep(0.01)
    assert await post_and_get_status(100_000) == 200


@pytest.mark.parametrize(("captures", "statuses"), [(False, [200] * 5), (True, [200] * 3 + [429] * 2)])
async def test_body_stays_reserved_during_generation_only_with_capture(
    start_server, tmp_path, captures, statuses
):
    limits = {"max_body_bytes": 100_000, "max_body_memory_bytes": 400_000}
    server = await start_server(
        lambda _: ["</think>a", WAIT_FOREVER], capture=tmp_path if captures else None, **limits
    )
    body = json.dumps(make_chat_body(stream=True)).encode().ljust(100_000)
    streams = [await post_bytes(server, body) for _ in range(5)]
    assert [stream.status for stream in streams] == statuses


@pytest.mark.parametrize("encoding", [None, "gzip"])
async def test_small_tool_request_does_not_queue_behind_large_requests(start_server, monkeypatch, encoding):
    server, blocked_requests, unblock_event, prompt = (
        await start_server(),
        [],
        threading.Event(),
        LoadedModel.encode_prompt,
    )

    def block_unless_tools(self, request, *rest, **options):
        if not request.all_tools:
            blocked_requests.append(request)
            unblock_event.wait()
        return prompt(self, request, *rest, **options)

    monkeypatch.setattr(LoadedModel, "encode_prompt", block_unless_tools)
    body = COMPRESSORS.get(encoding, bytes)(build_padded_body(300_000))
    large = asyncio.gather(*(post_bytes(server, body, encoding) for _ in range(4)))
    try:
        await wait_until(lambda: len(blocked_requests) == 2)
        assert (await asyncio.wait_for(server.post_request(tools=[RUN]), 20)).status == 200
    finally:
        unblock_event.set()
    assert [response.status for response in await large] == [200] * 4
