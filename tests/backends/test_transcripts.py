"""Tests that replay recorded responses of real engines, byte by byte and in one chunk."""

import asyncio
import re
from contextlib import asynccontextmanager
from functools import cache
from pathlib import Path

import pytest

from tests.backends.recorder import GenerationRecorder, build_generation_request
from tests.support.checkpoints import get_checkpoint
from turnwright.backends.token.connect import connect_engine
from turnwright.types.errors import SetupError
from turnwright.types.generation import EngineFinish
from turnwright.types.grammar_ast import LiteralRule

VLLM, LLAMA = "vllm-0.32.0-cpu", "llamacpp-b9222"


@cache
def load_transcript(server):
    """Return the route, status and body of each recorded case of `server`, keyed by title."""
    text = (Path(__file__).parent / "transcripts" / f"{server}.txt").read_text(encoding="utf-8")
    cases = re.findall(r"^## (.+)\n> \w+ (\S+).*\n< (\d+) (?:SSE\n((?:.+\n)+)|(.*))", text, re.MULTILINE)
    return {
        title: (
            path,
            int(status),
            re.sub(r',"\.\.\.\d+ items"', "", events.replace("\n", "\n\n") or body).encode(),
        )
        for title, path, status, events, body in cases
    }


@asynccontextmanager
async def serve_transcript(server, title, chunk_bytes=1 << 20):
    cases = [load_transcript(server)[name] for name in ("health", "models", title)]
    routes = {path: (status, body) for path, status, body in cases}

    async def handle_connection(reader, writer):
        head = (await reader.readuntil(b"\r\n\r\n")).decode()
        await reader.readexactly(sum(map(int, re.findall(r"Content-Length: (\d+)", head))))
        status, body = routes.get(head.split()[1], (404, b""))
        writer.write(b"HTTP/1.0 %d -\r\n\r\n" % status)  # no length: the body ends when the connection does
        for start in range(0, len(body), chunk_bytes):
            if not writer.is_closing():
                writer.write(body[start : start + chunk_bytes])
                await asyncio.sleep(0)
        writer.close()

    async with await asyncio.start_server(handle_connection, "127.0.0.1", 0) as listener:
        yield f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"


async def replay_transcript(server, title, chunk_bytes=1 << 20, **fields):
    async with serve_transcript(server, title, chunk_bytes) as url:
        engine = await connect_engine(url, get_checkpoint("smollm2"))
        assert engine.capabilities.context == 1024
        return await GenerationRecorder(engine, build_generation_request(get_checkpoint("smollm2"), **fields))


@pytest.mark.parametrize("chunk_bytes", [1, 1 << 20])
@pytest.mark.parametrize(
    ("server", "title", "stop_id", "ids", "ending"),
    [
        (VLLM, "generate: stream", 2, [6403, 1980, 253], EngineFinish("length", 0, 38)),
        (VLLM, "completions: stream", 2, [6403, 1980, 253], EngineFinish("length", 0, 38)),
        (VLLM, "generate: cache 2", 2, [2775], EngineFinish("length", 256, 300)),
        (VLLM, "generate: stop_token_ids", 253, [6403, 1980, 253], EngineFinish("stop", 0, 38)),
        (VLLM, "completions: stop_token_ids", 253, [6403, 1980, 253], EngineFinish("stop")),
        (VLLM, "generate: eos", 2, [56, 89, 2], EngineFinish("stop", 0, 38)),
        (VLLM, "generate: utf8 split", 2, [49, 10813, 116, 119, 50, 2], EngineFinish("stop", 0, 38)),
        (VLLM, "completions: utf8 split", 2, [49, 10813, 116, 119, 50, 2], EngineFinish("stop")),
        (LLAMA, "stream", 2, [6403, 1980, 253], EngineFinish("length", 37, 38)),
        # The server ended on <|endoftext|>, which is not our stop id.
        (LLAMA, "eos in stream", 2, [56, 89, 2], EngineFinish("stop", 37, 38)),
        # The server knows nothing of this stop id.
        (LLAMA, "stream", 1980, [6403, 1980], EngineFinish("stop", 0, 38)),
        # The same ids as the server gave unstreamed, four of which its stream leaves out.
        (
            LLAMA,
            "utf8 split stream",
            0,
            [49, 10813, 116, 119, 180, 139, 242, 50, 0],
            EngineFinish("stop", 37, 38),
        ),
    ],
)
async def test_recorded_stream_yields_expected_ids_and_finish(
    server, title, stop_id, ids, ending, chunk_bytes
):
    result = await replay_transcript(server, title, chunk_bytes, stop_ids=(stop_id,))
    assert (result.ids, result.ending) == (ids, ending)


async def test_events_in_one_read_produce_one_callback():
    assert (await replay_transcript(VLLM, "generate: stream")).batches == [[6403, 1980, 253]]


@pytest.mark.parametrize(("server", "title"), [(VLLM, "generate: logprobs"), (LLAMA, "logprobs")])
async def test_recorded_stream_yields_expected_logprobs(server, title):
    (entry,) = (await replay_transcript(server, title, top_logprobs=2)).logprobs
    assert (entry.id, entry.logprob) == (6403, pytest.approx(-0.1644, abs=1e-3))
    assert [id for id, _ in entry.top] == [6403, 2705]


async def test_restored_ids_have_zero_logprob():
    result = await replay_transcript(LLAMA, "utf8 split stream n_probs", top_logprobs=1)
    assert [entry.id for entry in result.logprobs] == result.ids == [49, 10813, 116, 119, 50, 2]
    assert [round(entry.logprob, 1) for entry in result.logprobs] == [-5.4, 0, 0, -7.6, -8.1, -11.9]


@pytest.mark.parametrize(
    ("server", "title", "ids", "error_kind"),
    [
        (VLLM, "generate: bad grammar", [], "grammar"),
        (VLLM, "generate: bad grammar stream", [], "grammar"),
        (VLLM, "completions: bad grammar stream", [], "grammar"),
        (VLLM, "generate: bad structural_tag", [], "grammar"),
        (VLLM, "generate: unknown token name in tag", [], "grammar"),
        (VLLM, "generate: stop_token_ids inside a grammar", [], "unavailable"),
        (VLLM, "generate: EOS token inside structural_tag", [81], "unavailable"),
        (VLLM, "generate: overflow", [], "overflow"),
        (VLLM, "generate: overflow stream", [], "overflow"),
        (VLLM, "completions: overflow stream", [], "overflow"),
        (VLLM, "generate: bad id stream", [], "rejected"),
        (VLLM, "generate: bad temperature", [], "rejected"),
        (VLLM, "generate: image on text model", [], "rejected"),
        (LLAMA, "overflow stream", [], "overflow"),
        (LLAMA, "bad schema", [], "grammar"),
        (LLAMA, "bad id", [], "rejected"),
    ],
)
async def test_recorded_error_maps_to_error_kind(server, title, ids, error_kind):
    result = await replay_transcript(server, title, rule=LiteralRule("a"))
    assert (result.ids, result.error.error_kind) == (ids, error_kind)


async def test_llama_server_vocabulary_size_mismatch_raises(tiny):
    async with serve_transcript(LLAMA, "props") as url:
        with pytest.raises(SetupError, match=r"vocabulary .* differs .*49,152 tokens"):
            await connect_engine(url, tiny)
