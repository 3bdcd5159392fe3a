"""Tests of real clients in a two-step tool loop, against `turnwright serve` and a scripted engine.

All clients run concurrently. Between their first and second steps, a test can replace the server.
"""

import asyncio
import os
import re
import signal
from contextlib import ExitStack
from pathlib import Path

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from tests.clients.sessions import KEY
from tests.clients.stock_clients import start_ai_sdk_clients, start_python_clients
from tests.server.test_processes import list_worker_pids
from tests.support.checkpoints import get_checkpoint, get_checkpoint_directory
from tests.support.fake_engines import FakeEngine
from tests.support.serving import run_serve_command
from tests.support.valkey import ValkeyServer

REMEMBERED, FORGOTTEN = "I remember.", "I forgot."
# These omit reasoning from their history. The chained ones send only ids, and so require the store.
OMITS_REASONING = re.compile(r"(langchain|agents|openai)-chat(-streamed)?")
CHAINED = re.compile(r"agents-responses-chained|openai-responses(-streamed)?")


@pytest.fixture(scope="module", params=[start_python_clients, start_ai_sdk_clients], ids=["python", "ai-sdk"])
def clients(request, tmp_path_factory):
    with request.param(tmp_path_factory.mktemp("home")) as started:
        yield started


class PrefixCheckingScript:
    """A model script that outputs `REMEMBERED` only if the second prompt extends the first and its output."""

    def __init__(self, vocabulary):
        self._vocabulary = vocabulary
        self._first_steps = {}

    def __call__(self, request):
        prompt = self._vocabulary.decode(request.ids)
        name = re.search(r"Weather in \[(.+?)\]", prompt)[1]
        if "sunny" in prompt:
            return f"Hm.</think>{REMEMBERED if prompt.startswith(self._first_steps[name]) else FORGOTTEN}"
        call = "<tool_call><function=weather><parameter=city>Oslo</parameter></function></tool_call>"
        output = f"I think of {name}.</think>{call}"
        self._first_steps[name] = prompt + output
        return output


@pytest.fixture
def start_server():
    vocabulary = get_checkpoint("tiny").vocabulary
    with ExitStack() as stack:
        engine = stack.enter_context(FakeEngine("vllm", vocabulary, PrefixCheckingScript(vocabulary)))
        common = (
            get_checkpoint_directory("tiny"),
            "--engine",
            engine.url,
            "--api-key",
            KEY,
            "--store-timeout",
            60,
        )
        yield lambda *flags: stack.enter_context(run_serve_command(*common, *flags))


async def run_loops(clients, first, between):
    """Run the clients' first steps on `first`, and their second on the server that `between` returns."""
    waiting, arrived = [], asyncio.Event()

    async def switch_server():
        await arrived.wait()
        return await asyncio.to_thread(between)

    async def forward_request(request):
        body, served = await request.read(), first
        if b"sunny" in body:
            waiting.append(request)
            if len(waiting) == len(clients.names):
                arrived.set()
            # A client that failed its first step never arrives, and the others must still report.
            asyncio.get_running_loop().call_later(60, arrived.set)
            served = await asyncio.shield(second)
        url = served.url + request.path_qs
        async with aiohttp.request("POST", url, data=body, headers=request.headers) as response:
            return web.Response(
                status=response.status, body=await response.read(), content_type=response.content_type
            )

    second = asyncio.create_task(switch_server())
    app = web.Application()
    app.router.add_post("/{path:.*}", forward_request)
    async with TestServer(app, host="127.0.0.1") as proxy:
        return await clients.run(f"http://127.0.0.1:{proxy.port}")


async def test_stock_clients_get_reasoning_restored_by_default(clients, start_server):
    assert await clients.run(start_server().url) == dict.fromkeys(clients.names, REMEMBERED)


@pytest.mark.skipif(not Path("/proc/thread-self/children").exists(), reason="finds the workers through /proc")
async def test_reasoning_is_restored_by_another_worker(clients, start_server):
    served = start_server("--workers", 2)
    one, other = list_worker_pids(served)

    def swap_workers():
        os.kill(one, signal.SIGSTOP)
        os.kill(other, signal.SIGCONT)
        return served

    os.kill(other, signal.SIGSTOP)
    try:
        assert await run_loops(clients, served, swap_workers) == dict.fromkeys(clients.names, REMEMBERED)
    finally:
        for worker in (one, other):
            os.kill(worker, signal.SIGCONT)


async def test_reasoning_is_restored_from_sqlite_file_after_crash(clients, start_server, tmp_path):
    served = start_server("--store", tmp_path / "store")

    def restart_server():
        served.process.kill()
        return start_server("--store", tmp_path / "store")

    assert await run_loops(clients, served, restart_server) == dict.fromkeys(clients.names, REMEMBERED)


async def test_reasoning_is_restored_by_another_replica_and_store_crash_fails_no_chat_request(
    clients, start_server
):
    with ValkeyServer() as valkey:
        one, other = start_server("--store", valkey.url), start_server("--store", valkey.url)
        assert await run_loops(clients, one, lambda: other) == dict.fromkeys(clients.names, REMEMBERED)

        def kill_store():
            valkey.kill()
            return one

        answers = await run_loops(clients, one, kill_store)
    assert not any(
        answers.pop(name) in (REMEMBERED, FORGOTTEN) for name in filter(CHAINED.fullmatch, clients.names)
    )
    assert answers == {name: FORGOTTEN if OMITS_REASONING.fullmatch(name) else REMEMBERED for name in answers}
    assert valkey.password not in one.read_process_output()
