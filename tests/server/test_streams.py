"""Tests of response streaming, backpressure, client disconnects and engine failures."""

import asyncio
import itertools
import json

import pytest

from tests.backends.recorder import wait_until
from tests.server.helpers import (
    BODIES,
    CHAT,
    MESSAGES,
    RESPONSES,
    TOOLS,
    WAIT_FOREVER,
    format_run_call,
    join_content,
    parse_chunks,
)
from tests.support.fake_engines import WaitStep
from tests.support.turns import get_model, make_chat_body
from turnwright.types.errors import EngineError

all_apis = pytest.mark.parametrize("path", BODIES)
both_stream_modes = pytest.mark.parametrize("stream", [False, True])


@all_apis
@both_stream_modes
async def test_response_has_served_model_name(start_server, path, stream):
    server = await start_server(served_model_name="org/ours")
    response = await server.post_request(path, stream=stream, model="anything")
    assert (response.status, response.content_type) == (
        200,
        "text/event-stream" if stream else "application/json",
    )
    assert '"model":"org/ours"' in await response.text()


async def test_stream_sends_token_before_generation_ends(start_server):
    server = await start_server(lambda _: ["</think>a", WAIT_FOREVER])
    response = await server.post_request(stream=True)
    await response.content.readuntil(b'"content":"a"')
    assert server.engine.running == 1


async def test_concurrent_choices_keep_separate_content(start_server):
    server = await start_server(lambda asked: f"</think>{'abc'[asked.number % 3] * 9}")
    whole = await server.post_json(n=3)
    stream = await (await server.post_request(n=3, stream=True)).read()
    expected = ["a" * 9, "b" * 9, "c" * 9]
    assert [choice["message"]["content"] for choice in whole["choices"]] == expected
    assert [join_content(stream, choice) for choice in range(3)] == expected


@pytest.mark.parametrize(
    ("path", "heartbeat"),
    [(CHAT, b'"choices":[]'), (MESSAGES, b"event: ping"), (RESPONSES, b"event: response.in_progress")],
)
@pytest.mark.parametrize("before", ["", "</think><tool_call><function=run>"], ids=["prefill", "holding"])
async def test_idle_stream_sends_api_specific_heartbeats(start_server, path, heartbeat, before):
    server = await start_server(lambda _: [before, WAIT_FOREVER], heartbeat_interval=0.01)
    response = await server.post_request(
        path, stream=True, tools=[TOOLS[path]], stream_options={"include_usage": True}
    )
    for _ in range(4):
        assert (await response.content.readuntil(heartbeat)).endswith(heartbeat)


@all_apis
@both_stream_modes
@pytest.mark.parametrize(("error_kind", "status"), [("unavailable", 503), ("overloaded", 429)])
async def test_unavailable_or_overloaded_engine_returns_retryable_status(
    start_server, path, stream, error_kind, status
):
    server = await start_server(lambda _: [EngineError(error_kind, "Not now.")])
    response = await server.post_request(path, stream=stream)
    assert (response.status, response.headers["Retry-After"]) == (status, "1")
    assert "Not now." in (await response.json())["error"]["message"]


@both_stream_modes
async def test_engine_retry_after_header_is_forwarded(start_server, stream):
    server = await start_server(lambda _: [EngineError("overloaded", "Not now.", retry_after="30")])
    response = await server.post_request(stream=stream)
    assert (response.status, response.headers["Retry-After"]) == (429, "30")


async def test_engine_failure_mid_stream_keeps_text_and_sends_error_event(start_server):
    server = await start_server(
        lambda _: ["</think>So far", EngineError("rejected", "No.")], engine={"tokens_per_step": 99}
    )
    stream = await (await server.post_request(stream=True)).read()
    assert join_content(stream) == "So far"
    assert parse_chunks(stream)[-1]["error"]["code"] == "engine_error"


async def test_first_token_timeout_returns_504(start_server):
    server = await start_server(lambda _: [WAIT_FOREVER], served=get_model("tiny", first_token_timeout=0.01))
    assert (await server.post_request()).status == 504
    assert server.engine.running == 0


@all_apis
@both_stream_modes
@pytest.mark.parametrize("before", ["", "</think>Hel"], ids=["prefill", "mid-reply"])
async def test_client_disconnect_cancels_engine_request(start_server, path, stream, before):
    server = await start_server(lambda _: [before, WAIT_FOREVER])
    _, writer = await server.send_raw_request(
        f"POST {path} HTTP/1.1", json.dumps(BODIES[path] | {"stream": stream}).encode()
    )
    await wait_until(lambda: server.engine.running and server.engine.written >= bool(before))
    writer.close()
    await wait_until(lambda: server.engine.disconnect_count == 1)
    metrics = await server.get_metrics()
    assert (metrics["requests_total", path, "499"], metrics["requests_in_progress",]) == (1, 0)
    assert (metrics["turns_total", "cancelled"], metrics["completion_tokens_total",]) == (
        1,
        server.engine.written,
    )


async def open_stalled_stream(start_server, **options):
    """Start an endless stream that is never read. Return the server, reader and writer once the engine
    pauses.
    """
    letter = get_model("tiny").vocabulary.encode("x")
    endless = itertools.chain(["</think>"], itertools.cycle(letter))
    # A long model name makes each event large, so that the socket buffers fill quickly.
    server = await start_server(lambda _: endless, served_model_name="m" * 4000, **options)
    reader, writer = await server.send_raw_request(
        f"POST {CHAT} HTTP/1.1", json.dumps(make_chat_body(stream=True)).encode()
    )
    written = 0
    while not written or written != server.engine.written:
        written = server.engine.written
        await asyncio.sleep(0.05)
    return server, reader, writer


async def test_slow_client_pauses_engine_until_it_reads(start_server):
    server, reader, writer = await open_stalled_stream(start_server)
    paused_at = server.engine.written
    assert server.engine.running == 1
    assert paused_at < 10_000
    while server.engine.written < paused_at + 100:
        assert await reader.read(65536)
    writer.close()
    await wait_until(lambda: server.engine.disconnect_count == 1)


async def test_stalled_client_is_disconnected_after_client_timeout(start_server):
    server, _, writer = await open_stalled_stream(start_server, client_timeout=0.2)
    await wait_until(lambda: server.engine.disconnect_count == 1)
    writer.close()


async def test_http_1_0_stream_has_no_chunked_encoding(start_server):
    server = await start_server()
    reader, writer = await server.send_raw_request(
        f"POST {CHAT} HTTP/1.0", json.dumps(make_chat_body(stream=True)).encode()
    )
    _, _, stream = (await reader.read()).partition(b"\r\n\r\n")
    writer.close()
    assert stream.startswith(b"data: ")
    assert stream.endswith(b"data: [DONE]\n\n")
    assert join_content(stream) == "Hello"


async def test_stream_resumes_after_engine_recovers(start_server):
    server = await start_server([["</think>One, ", EngineError("unavailable", "Gone.")], "two."])
    assert join_content(await (await server.post_request(stream=True)).read()) == "One, two."


async def test_requests_over_max_requests_get_429_and_probes_succeed(start_server):
    server = await start_server(lambda _: ["</think>a", WAIT_FOREVER], max_requests=2)
    first, _second = await server.post_request(stream=True), await server.post_request(stream=True)
    rejected = await server.post_request(MESSAGES)
    assert (rejected.status, rejected.headers["Retry-After"]) == (429, "1")
    assert (await rejected.json())["error"]["type"] == "rate_limit_error"
    assert (await server.client.get("/ready")).status == 200
    first.close()
    await wait_until(lambda: server.engine.disconnect_count == 1)
    assert (await server.post_request(stream=True)).status == 200


@both_stream_modes
async def test_internal_exception_returns_error_and_logs_crash(start_server, server_log, monkeypatch, stream):
    server = await start_server(lambda _: ["</think>a", WaitStep(0.05), format_run_call("ls")])
    monkeypatch.setattr("turnwright.turn.turn.Turn.end", lambda *_: int("the private prompt"))
    response = await server.post_request(stream=stream)
    body = await response.read()
    error = (parse_chunks(body)[-1] if stream else json.loads(body))["error"]
    assert (response.status, error["code"]) == (200 if stream else 500, "internal_error")
    assert f"crash id={response.headers['X-Request-Id']} error=ValueError" in server_log.text
    assert "private" not in server_log.text + error["message"]


async def test_context_overflow_is_event_in_responses_stream_and_http_error_otherwise(start_server):
    server = await start_server(engine={"context": 8})
    failed = parse_chunks(await (await server.post_request(RESPONSES, stream=True)).read())[-1]
    assert (failed["type"], failed["response"]["error"]["code"]) == (
        "response.failed",
        "context_length_exceeded",
    )
    assert (await server.post_json(stream=True))["error"]["code"] == "context_length_exceeded"
    assert (await server.post_json(MESSAGES))["error"][
        "message"
    ] == "prompt is too long: 21 tokens > 8 maximum"
    assert server.engine.recorded_requests == []
