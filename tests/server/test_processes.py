"""Tests of `turnwright serve` as a subprocess: start-up, signals and workers."""

import json
import os
import signal
import socket
from contextlib import ExitStack
from pathlib import Path

import aiohttp
import pytest

from tests.backends.recorder import wait_until
from tests.server.helpers import CHAT, RESPONSES, WAIT_FOREVER, ServerFixture, join_content, parse_chunks
from tests.support.checkpoints import get_checkpoint, get_checkpoint_directory
from tests.support.fake_engines import FakeEngine, WaitStep
from tests.support.serving import run_serve_command


@pytest.fixture
async def start_process():
    """Yield a function that runs `turnwright serve` on a fake engine and returns it with a client."""
    with ExitStack() as stack:
        fake = stack.enter_context(
            FakeEngine("vllm", get_checkpoint("tiny").vocabulary, lambda _: "</think>Hello")
        )
        # Each request gets a new connection, and so may reach any worker.
        async with aiohttp.TCPConnector(force_close=True) as connector:

            def run_serve(*flags, stderr=None, **variables):
                env = {
                    "TURNWRIGHT_MODEL": str(get_checkpoint_directory("tiny")),
                    "TURNWRIGHT_ENGINE": fake.url,
                }
                served = stack.enter_context(run_serve_command(*flags, env=env | variables, stderr=stderr))
                return served, ServerFixture(
                    served.url, aiohttp.ClientSession(served.url, connector=connector), fake
                )

            yield run_serve


def is_port_closed(server):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(server.url.rpartition(":")[2]))) != 0


def list_worker_pids(served):
    pid = served.process.pid
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return [int(child) for child in children if b"spawn_main" in Path(f"/proc/{child}/cmdline").read_bytes()]


async def test_serve_prints_startup_info_and_listens_on_loopback(start_process):
    served, server = start_process(
        "--defaults", '{"temperature": 0.3, "thinking": false}', TURNWRIGHT_API_KEY="sk-private"
    )
    startup_fields = dict(line.split(maxsplit=1) for line in served.read_process_output().splitlines())
    assert startup_fields == {
        "model": "tiny",
        "family": "mimo",
        "engine": f"vllm at {server.engine.url}",
        "context": "32768 tokens",
        "defaults": "temperature=0.3 top_p=0.95 repetition_penalty=1.05 max_tokens=131072 thinking=false",
        "grammar": "strict",
        "url": f"{server.url}/v1",
    }
    assert server.url.startswith("http://127.0.0.1:")
    assert (await server.post_request()).status == 401


@pytest.mark.parametrize("workers", [1, 2])
async def test_sigterm_drains_requests_and_aborts_them_after_drain_timeout(start_process, workers):
    served, server = start_process("--workers", workers, "--drain-timeout", 2, "--log-format", "json")
    server.engine.script = lambda _: ["</think>One, ", WaitStep(0.5), "two."]
    short = await server.post_request(stream=True)
    server.engine.script = lambda _: ["</think>One, ", WAIT_FOREVER]
    endless = await server.post_request(stream=True)
    served.process.terminate()
    await wait_until(lambda: is_port_closed(server))
    assert join_content(await short.read()) == "One, two."
    assert parse_chunks(await endless.read())[-1]["error"]["code"] == "server_shutting_down"
    assert served.process.wait(30) == 0
    events = [json.loads(line)["event"] for line in served.read_process_output().splitlines()]
    assert sorted(events) == ["draining"] * workers + ["request"] * 2 + ["serving"]


async def test_second_sigint_aborts_drain(start_process):
    served, server = start_process("--drain-timeout", 3600)
    server.engine.script = lambda _: ["</think>One, ", WAIT_FOREVER]
    endless = await server.post_request(stream=True)
    served.process.send_signal(signal.SIGINT)
    served.wait_for_output("draining")
    served.process.send_signal(signal.SIGINT)
    assert parse_chunks(await endless.read())[-1]["error"]["code"] == "server_shutting_down"
    assert served.process.wait(30) == 0


@pytest.mark.skipif(not Path("/proc/thread-self/children").exists(), reason="finds the workers through /proc")
async def test_workers_aggregate_metrics_restart_and_exit_with_supervisor(start_process, tmp_path):
    served, server = start_process("--workers", 2, TMPDIR=str(tmp_path))
    first, second = list_worker_pids(served)
    for stopped in (first, second):
        os.kill(stopped, signal.SIGSTOP)
        assert (await server.post_request()).status == 200
        os.kill(stopped, signal.SIGCONT)
    assert (await server.get_metrics())["requests_total", CHAT, "200"] == 2

    os.kill(first, signal.SIGKILL)
    await wait_until(lambda: len(set(list_worker_pids(served)) - {first}) == 2)
    os.kill(second, signal.SIGSTOP)
    assert (await server.post_request()).status == 200
    os.kill(second, signal.SIGCONT)
    assert (await server.get_metrics())["requests_total", CHAT, "200"] == 3

    [metrics_directory] = tmp_path.glob("turnwright-*")
    assert metrics_directory.stat().st_mode & 0o777 == 0o700
    served.process.kill()
    await wait_until(lambda: is_port_closed(server) and not metrics_directory.exists())


@pytest.mark.parametrize(("workers", "stop"), [(1, signal.SIGKILL), (2, signal.SIGTERM)])
async def test_default_store_leaves_no_files_after_exit(start_process, tmp_path, workers, stop):
    served, server = start_process("--workers", workers, TMPDIR=str(tmp_path))
    response = await server.post_json(RESPONSES)
    assert (await server.client.get(f"{RESPONSES}/{response['id']}")).status == 200
    served.process.send_signal(stop)
    served.process.wait(30)
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(not Path("/proc/thread-self/children").exists(), reason="finds the workers through /proc")
async def test_temporary_store_is_shared_by_workers_and_leaves_no_file_after_sigkill(start_process, tmp_path):
    served, server = start_process("--workers", 2, "--store-timeout", 60, TMPDIR=str(tmp_path))
    first, second = list_worker_pids(served)
    os.kill(second, signal.SIGSTOP)
    # This exceeds SQLite's page cache, so that it reaches the disk.
    stored = await server.post_json(RESPONSES, metadata={"padding": os.urandom(4 * 2**20).hex()})
    os.kill(first, signal.SIGSTOP)
    os.kill(second, signal.SIGCONT)
    retrieved = await server.client.get(f"{RESPONSES}/{stored['id']}")
    retrieved_body = await retrieved.json()
    for pid in (served.process.pid, first, second):
        os.kill(pid, signal.SIGKILL)
    assert retrieved_body == stored
    leftover_files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [path for path in leftover_files if b"turnwright:1:" in path.read_bytes()] == []


@pytest.mark.parametrize("workers", [1, 2])
async def test_blocked_log_pipe_drops_lines_without_blocking_requests_or_exit(start_process, workers):
    unread, log = os.pipe()
    served, server = start_process("--workers", workers, stderr=log)
    requests = 4600  # more than the queue and the pipe hold
    reader, writer = await server.send_raw_request("GET /nowhere HTTP/1.1")
    writer.write(
        b"GET /v1/models/tiny HTTP/1.1\r\nHost: localhost\r\nX-Request-Id: %b\r\n\r\n"
        % (b"i" * 128)
        * requests
    )
    for _ in range(requests):
        await reader.readuntil(b"HTTP/1.1 200")
    writer.close()
    assert (await server.post_request()).status == 200
    assert 0 < (await server.get_metrics())["log_lines_dropped_total",] < requests - 4096
    served.process.terminate()
    assert served.process.wait(30) == 0
    os.close(unread)
    os.close(log)
