"""Tests for connection handling and errors, which all remote engines share."""

import asyncio
import errno
import itertools
import ssl
import subprocess

import pytest
import uvloop

from tests.backends.recorder import GenerationRecorder, build_generation_request, wait_until
from tests.support.fake_engines import (
    KINDS,
    AbortStep,
    DisconnectStep,
    ErrorStep,
    FakeEngine,
    RawBytesStep,
    WaitStep,
)
from turnwright.backends.http import transport
from turnwright.backends.http.errors import UpstreamHttpError
from turnwright.backends.token.connect import connect_engine
from turnwright.types.errors import SetupError
from turnwright.types.grammar_ast import LiteralRule


async def wait_until_idle(engine):
    await wait_until(lambda: engine.pool.idle)


@pytest.mark.parametrize("kind", KINDS)
async def test_sequential_requests_reuse_connection(kind, engine_factory, tiny):
    fake, engine = await engine_factory(kind, lambda asked: "ok")
    for _ in range(3):
        (await GenerationRecorder(engine, build_generation_request(tiny))).generation.cancel()
        await wait_until_idle(engine)
    assert len({asked.peer for asked in fake.recorded_requests}) == 1


async def test_idle_connection_closes_after_timeout(engine_factory, tiny, monkeypatch):
    monkeypatch.setattr(transport, "IDLE_TIMEOUT_SECONDS", 0.01)
    _, engine = await engine_factory("vllm", lambda asked: "ok")
    assert (await GenerationRecorder(engine, build_generation_request(tiny))).ending.reason == "stop"
    await wait_until(lambda: not engine.pool.open)
    assert not engine.pool.idle


async def test_stale_connection_is_replaced(engine_factory, tiny):
    fake, engine = await engine_factory("vllm", lambda asked: "ok")
    await GenerationRecorder(engine, build_generation_request(tiny))
    await wait_until_idle(engine)
    # These block our loop, so it has not yet seen the connection close when the request is written.
    fake.kill()
    fake.start()
    assert (await GenerationRecorder(engine, build_generation_request(tiny))).ending.reason == "stop"
    assert len(fake.recorded_requests) == 2


async def test_stopped_engine_is_unavailable_and_not_ready(engine_factory, tiny):
    fake, engine = await engine_factory("vllm", lambda asked: "ok")
    fake.kill()
    error = (await GenerationRecorder(engine, build_generation_request(tiny))).error
    assert (error.error_kind, error.reached, await engine.check_ready()) == ("unavailable", False, False)
    fake.start()
    assert await engine.check_ready()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "end",
    [DisconnectStep(), AbortStep(), ErrorStep(500, "CUDA error"), RawBytesStep(b"data: {not json\n\n")],
    ids=repr,
)
async def test_interrupted_stream_delivers_tokens_then_fails(kind, end, engine_factory, tiny):
    _, engine = await engine_factory(kind, lambda asked: ["abc", end])
    result = await GenerationRecorder(engine, build_generation_request(tiny))
    assert tiny.vocabulary.decode(result.ids) == "abc"
    assert (result.error.error_kind, result.error.reached) == ("unavailable", True)


@pytest.mark.parametrize("kind", ["vllm", "llamacpp", "sglang", "trtllm"])
@pytest.mark.parametrize(
    ("status", "message", "error_kind"),
    [
        (429, "slow down", "overloaded"),
        (503, "The request queue is full.", "overloaded"),
        (503, "The engine has reached its prefill token backlog limit.", "overloaded"),
        (503, "Request waiting timeout reached.", "overloaded"),
        (503, "Loading model", "unavailable"),
        (400, "Request prompt exceeds the KV memory budget: input_len=9.", "overflow"),
        (400, "Failed to compile structural_tag grammar", "grammar"),
        (400, "top_p must be in (0, 1]", "rejected"),
    ],
)
async def test_error_response_maps_to_error_kind(kind, status, message, error_kind, engine_factory, tiny):
    _, engine = await engine_factory(kind, lambda asked: [ErrorStep(status, message)])
    assert (
        await GenerationRecorder(engine, build_generation_request(tiny, rule=LiteralRule("a")))
    ).error.error_kind == error_kind


@pytest.mark.parametrize(
    ("error_response", "error_kind", "expected_message", "retry_after"),
    [
        (ErrorStep(413, ""), "rejected", "client_max_body_size", None),
        (ErrorStep(413, "The input is too long"), "overflow", "too long", None),
        (ErrorStep(308, "", {"Location": "https://inner/"}), "rejected", "set --engine to the final", None),
        (ErrorStep(429, "too many grammars", {"Retry-After": "30"}), "overloaded", "429", "30"),
        (ErrorStep(503, "", {"retry-after": "30"}), "overloaded", "503", "30"),
        (ErrorStep(502, "", {"Retry-After": "5"}), "unavailable", "502", "5"),
        (ErrorStep(429, "", {"Retry-After": "<soon>"}), "overloaded", "429", None),
    ],
)
async def test_proxy_error_reports_fix_or_retry_after(
    error_response, error_kind, expected_message, retry_after, engine_factory, tiny
):
    _, engine = await engine_factory("vllm", lambda asked: [error_response])
    error = (await GenerationRecorder(engine, build_generation_request(tiny, rule=LiteralRule("a")))).error
    assert (error.error_kind, error.retry_after) == (error_kind, retry_after)
    assert expected_message in str(error)


async def test_file_descriptor_exhaustion_reports_overload(engine_factory, tiny, monkeypatch):
    async def raise_emfile(*arguments, **options):
        raise OSError(errno.EMFILE, "Too many open files")

    fake, engine = await engine_factory("vllm", lambda asked: [WaitStep(600)])
    GenerationRecorder(engine, build_generation_request(tiny))
    await wait_until(lambda: fake.running)
    monkeypatch.setattr(asyncio.get_running_loop(), "create_connection", raise_emfile)
    error = (await GenerationRecorder(engine, build_generation_request(tiny))).error
    assert (error.error_kind, error.reached) == ("overloaded", False)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("field", [b"error", b"unknown"])
async def test_event_nested_beyond_stack_size_fails_immediately(kind, field, engine_factory, tiny):
    # The recursion limit of a C extension is the stack size. An 8 MiB stack can skip 100,000 levels.
    depth = 2_000_000
    nested = RawBytesStep(b'data: {"%b": %b%b}\n\n' % (field, b"[" * depth, b"]" * depth))
    _, engine = await engine_factory(kind, lambda asked: [nested, WaitStep(600)])
    assert "malformed SSE event" in str(
        (await GenerationRecorder(engine, build_generation_request(tiny))).error
    )


@pytest.mark.parametrize(
    "body",
    [
        b'{"error": {"message": "top_p is wrong"}}',
        b'{"error": "top_p is wrong"}',
        b'{"detail": "top_p is wrong"}',
        b'{"object": "error", "message": "top_p is wrong", "code": 400}',
    ],
)
def test_error_parser_extracts_message_from_each_format(body):
    error = UpstreamHttpError.from_response_body(body, 400).to_engine_error(had_grammar=False, api_key="")
    assert (error.error_kind, str(error)) == ("rejected", "The engine returned HTTP 400: top_p is wrong.")


@pytest.mark.parametrize(
    "message",
    [
        "bad input {'prompt': [7001, 7002, 7003]}",
        "bad ids 7001, 7002, 7003",
        "bad image data:image/png;base64,7001",
        "bad header Bearer key-7001",
        "bad\nERROR forged line 7001",
        "Invalid grammar: root ::= 7001",
    ],
)
async def test_error_message_omits_request_data_and_api_key(message, engine_factory, tiny):
    _, engine = await engine_factory("vllm", lambda asked: [ErrorStep(400, message)], api_key="key-7001")
    assert "7001" not in str(
        (await GenerationRecorder(engine, build_generation_request(tiny, rule=LiteralRule("a")))).error
    )


async def test_sse_parser_accepts_comments_and_crlf(engine_factory, tiny):
    events = b': ping\r\n\r\nevent: x\r\ndata:{"choices":[{"token_ids":[65]}]}\r\n\r\n'
    _, engine = await engine_factory("vllm", lambda asked: [RawBytesStep(events)])
    assert tiny.vocabulary.decode(
        (await GenerationRecorder(engine, build_generation_request(tiny))).ids[:1]
    ) == tiny.vocabulary.decode([65])


async def test_event_exceeding_size_limit_is_rejected(engine_factory, tiny, monkeypatch):
    monkeypatch.setattr("turnwright.backends.http.sse.MAX_EVENT_BYTES", 1 << 20)
    fake, engine = await engine_factory(
        "vllm", lambda asked: itertools.cycle([RawBytesStep(b"x" * 65536), WaitStep(0)])
    )
    assert "event from the engine exceeds" in str(
        (await GenerationRecorder(engine, build_generation_request(tiny))).error
    )
    await wait_until(lambda: not fake.running)


async def test_cancel_during_prefill_disconnects_from_engine(engine_factory, tiny):
    fake, engine = await engine_factory("vllm", lambda asked: [WaitStep(600)])
    result = GenerationRecorder(engine, build_generation_request(tiny))
    await wait_until(lambda: fake.running)
    result.generation.cancel()
    await wait_until(lambda: fake.disconnect_count)
    assert not result.errors


async def test_pause_applies_backpressure_to_engine(engine_factory, tiny):
    written = []
    padding = RawBytesStep(b": " + b"x" * 65536 + b"\n\n")
    _, engine = await engine_factory(
        "vllm", lambda asked: (written.append(n) or padding for n in range(1000))
    )
    result = GenerationRecorder(engine, build_generation_request(tiny))
    result.generation.pause()
    await wait_until(lambda: written)
    await asyncio.sleep(0.2)
    assert len(written) < 500
    result.generation.unpause()
    assert (await result).ending.reason == "stop"


async def test_engine_close_fails_running_generations(engine_factory, tiny):
    fake, engine = await engine_factory("vllm", lambda asked: [WaitStep(600)])
    await engine.check_ready()
    result = GenerationRecorder(engine, build_generation_request(tiny))
    await wait_until(lambda: fake.running)
    await engine.close()
    assert (await result).error.error_kind == "unavailable"
    assert len(fake.recorded_requests) == 1


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def test_tls_connection_verifies_certificate(run, tiny, tmp_path, monkeypatch):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(certificate, key)

    async def generate_twice(spec):
        engine = await connect_engine(spec, tiny)
        results = [await GenerationRecorder(engine, build_generation_request(tiny)) for _ in range(2)]
        await engine.close()
        return [tiny.vocabulary.decode(result.ids) for result in results]

    with FakeEngine("vllm", tiny.vocabulary, lambda asked: "ok", tls=tls) as fake:
        with pytest.raises(SetupError, match="certificate is not trusted"):
            run(generate_twice(fake.spec))
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert run(generate_twice(fake.spec)) == ["ok<|im_end|>"] * 2
