"""Tests of SIGHUP, which reloads with `--config` and drains without it."""

import asyncio
import os
import signal
import sys
from contextlib import asynccontextmanager

import aiohttp
import pytest

from tests.backends.recorder import wait_until
from tests.server.helpers import CHAT, RESPONSES, ServerFixture, join_content
from tests.server.test_processes import list_worker_pids
from tests.support.checkpoints import get_checkpoint, get_checkpoint_directory
from tests.support.fake_engines import FakeEngine, WaitStep
from tests.support.serving import run_serve_command

NEW_SESSION = (sys.executable, "-c", "import os, sys; os.setsid(); os.execv(sys.argv[1], sys.argv[1:])")
SLOW_OUTPUT = ["</think>One, ", WaitStep(1.5), "two."]


@asynccontextmanager
async def run_server_process(*flags, build_flags, launcher=NEW_SESSION):
    """Yield the server process, in its own process group, and a client with one connection per request."""
    with FakeEngine("vllm", get_checkpoint("tiny").vocabulary, lambda _: "</think>Hello") as engine:
        command = (*launcher, sys.executable, "-m", "turnwright")
        with run_serve_command(*flags, *build_flags(engine), command=command) as served:
            connector = aiohttp.TCPConnector(force_close=True)
            async with aiohttp.ClientSession(served.url, connector=connector) as client:
                yield served, ServerFixture(served.url, client, engine)


@pytest.mark.parametrize("worker_count", [1, 2])
async def test_sighup_reloads_keys_and_models_and_keeps_old_config_if_invalid(tmp_path, worker_count):
    config = tmp_path / "server.toml"

    def write_config(engine, model="old", keys='[api-keys]\nsearch = "key-old"', extra=""):
        table = f'checkpoint = "{get_checkpoint_directory("tiny")}"\nengine = "{engine.spec}"\n{extra}'
        config.write_text(f"{keys}\n[models.{model}]\n{table}")
        return "--config", config

    async def reload_config(event, **changes):
        count = served.read_process_output().count(event)
        write_config(server.engine, **changes)
        os.killpg(served.process.pid, signal.SIGHUP)
        await wait_until(lambda: served.read_process_output().count(event) > count)

    async def collect_statuses(key, model):
        server.client.headers["x-api-key"] = key
        return {
            response.status
            for response in await asyncio.gather(*(server.post_request(model=model) for _ in range(8)))
        }

    async with run_server_process("--workers", worker_count, build_flags=write_config) as (served, server):
        server.client.headers["x-api-key"] = "key-old"
        response_id = (await server.post_json(RESPONSES, model="old"))["id"]
        new_keys = '[api-keys]\nsearch = "key-new"'
        await reload_config("not valid TOML", keys="[api-keys")
        await reload_config("disable authentication", keys="")
        await reload_config("There is no family", keys=new_keys, extra='family = "nope"')
        assert await collect_statuses("key-old", "old") == {200}

        workers = list_worker_pids(served)
        script, server.engine.script = server.engine.script, lambda _: SLOW_OUTPUT
        stream = await server.post_request(CHAT, model="old", stream=True)
        server.engine.script = script
        await reload_config("config_reloaded", model="new", keys=new_keys)
        assert join_content(await stream.read()) == "One, two."
        assert await collect_statuses("key-old", "new") == {401}
        assert await collect_statuses("key-new", "old") == {404}
        assert await collect_statuses("key-new", "new") == {200}
        assert (await server.client.get(f"{RESPONSES}/{response_id}")).status == 200
        assert served.read_process_output().count("model_loaded") == worker_count

        await reload_config("config_reloaded", model="new", keys=new_keys, extra='aliases = ["alias"]')
        assert await collect_statuses("key-new", "alias") == {200}
        assert served.read_process_output().count("model_loaded") == worker_count
        assert list_worker_pids(served) == workers


def build_model_flags(engine):
    return get_checkpoint_directory("tiny"), "--engine", engine.spec


@pytest.mark.parametrize("worker_count", [1, 2])
async def test_sighup_without_config_drains(worker_count):
    async with run_server_process("--workers", worker_count, build_flags=build_model_flags) as (
        served,
        server,
    ):
        server.engine.script = lambda _: SLOW_OUTPUT
        stream = await server.post_request(stream=True)
        os.killpg(served.process.pid, signal.SIGHUP)
        assert join_content(await stream.read()) == "One, two."
        assert served.process.wait(30) == 0


async def test_sighup_under_nohup_is_ignored():
    async with run_server_process(build_flags=build_model_flags, launcher=("nohup",)) as (served, server):
        served.process.send_signal(signal.SIGHUP)
        assert [(await server.post_request()).status for _ in range(2)] == [200, 200]
