"""Tests of the managed llama-servers across a SIGHUP reload."""

import os
import signal

import aiohttp
import pytest

from tests.backends.recorder import wait_until
from tests.managed.fake_llama_server import wait_for_exit
from tests.server.helpers import ServerFixture, join_content
from tests.support.serving import run_serve_command


@pytest.mark.parametrize("worker_count", [1, 2])
async def test_reload_stops_unused_engines_after_their_streams_end(
    llama_server, gguf, tmp_path, worker_count
):
    config = tmp_path / "server.toml"

    def write_config(engine_args, extra=""):
        config.write_text(f'[models.a]\ncheckpoint = "{gguf}"\nengine-args = "{engine_args}"\n{extra}')

    async def reload_config(engine_args, expected_event, extra=""):
        write_config(engine_args, extra)
        served.process.send_signal(signal.SIGHUP)
        await wait_until(lambda: expected_event in served.read_process_output())

    def get_engine_pid(index):
        return llama_server.read_starts()[index]["pid"]

    write_config("--slow")
    flags = ("--config", config, "--workers", worker_count)
    with run_serve_command(*flags, env=llama_server.environment) as served:
        async with aiohttp.ClientSession(served.url) as client:
            server = ServerFixture(served.url, client, None)
            stream = await server.post_request(model="a", stream=True, reasoning_effort="none")
            # A suspended engine keeps the stream open for the whole reload.
            os.kill(get_engine_pid(0), signal.SIGSTOP)
            await reload_config("-t 1", "config_reloaded")
            os.kill(get_engine_pid(0), signal.SIGCONT)
            assert join_content(await stream.read()) == "Hello"
            assert wait_for_exit(get_engine_pid(0))

            await reload_config("-t 2", "reload_failed", extra='family = "unknown"')
            assert wait_for_exit(get_engine_pid(2))
            assert (await server.post_request(model="a", reasoning_effort="none")).status == 200

        write_config("--hang")
        served.process.send_signal(signal.SIGHUP)
        await wait_until(lambda: len(llama_server.read_starts()) == 4)
        served.process.terminate()
        assert served.process.wait(30) == 0
        assert wait_for_exit(get_engine_pid(3))
