"""Test servers on a free loopback port: on the running event loop, in a thread, or as a subprocess."""

import asyncio
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import Future
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import uvloop

from turnwright.backends.model_config import ModelConfig
from turnwright.backends.token.backend import TokenBackend
from turnwright.server import routing
from turnwright.server.app import HttpServer
from turnwright.server.model_loader import ModelLoader
from turnwright.server.options import ServerOptions


@asynccontextmanager
async def serve_loaded_models(served, **options):
    """Serve the `ServedModel` list `served`, and yield the root URL, without /v1."""
    server = HttpServer(served, ServerOptions(**{"drain_timeout": 0} | options))
    listener = socket.create_server(("127.0.0.1", 0))
    await server.start(listener)
    try:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    finally:
        await server.stop()


@asynccontextmanager
async def serve_model_configs(*plans, **options):
    """Load each model config in `plans` as `turnwright serve` does, serve them, and yield the root URL."""
    served = [routing.ServedModel(plan) for plan in plans]
    loader = ModelLoader(served)
    try:
        await loader.wait_until_started(0)
        async with serve_loaded_models(served, **options) as url:
            yield url
    finally:
        await loader.close()


@asynccontextmanager
async def serve_on_current_loop(model, engine, served_model_name=None, **options):
    """Serve `model` on the running loop, and yield the URL. `engine` is an engine or an async factory."""
    created_engine = await engine() if callable(engine) else None
    backend = TokenBackend(model, created_engine or engine)
    served = routing.ServedModel(ModelConfig(served_model_name=served_model_name), backend)
    try:
        async with serve_loaded_models([served], **options) as url:
            yield url
    finally:
        if created_engine:
            await backend.close()


@contextmanager
def serve_in_thread(model, engine, **options):
    """Serve `model` on an event loop in another thread, for blocking clients, and yield the root URL."""
    started, done = Future(), Future()

    async def run_server():
        try:
            async with serve_on_current_loop(model, engine, **options) as url:
                started.set_result(url)
                await asyncio.wrap_future(done)
        except Exception as error:
            if started.done():
                raise
            started.set_exception(error)

    thread = threading.Thread(target=lambda: uvloop.run(run_server()), daemon=True)
    thread.start()
    try:
        yield started.result()
    finally:
        done.set_result(None)
        thread.join()


def build_clean_environment(**variables):
    """Return this process's environment without `TURNWRIGHT_*` variables, updated with `variables`."""
    return {
        name: value for name, value in os.environ.items() if not name.startswith("TURNWRIGHT_")
    } | variables


class ServerProcess:
    """A `turnwright serve` subprocess, with its URL and log."""

    def __init__(self, process, log):
        self.process = process
        self.url = None
        self._log = log

    def read_process_output(self):
        return self._log.read_text()

    def wait_for_output(self, pattern, timeout=120):
        """Return the first match of `pattern` in the output, waiting up to `timeout` seconds."""
        deadline = time.monotonic() + timeout
        while True:
            ended = self.process.poll() is not None
            if match := re.search(pattern, self.read_process_output()):
                return match
            assert not ended, f"no {pattern!r} in:\n{self.read_process_output()}"
            assert time.monotonic() < deadline, f"no {pattern!r} in:\n{self.read_process_output()}"
            time.sleep(0.02)


@contextmanager
def run_serve_command(
    *arguments, env=None, command=(sys.executable, "-m", "turnwright"), cwd=None, stderr=None
):
    """Run `turnwright serve` with `arguments`, and yield a `ServerProcess` once it is listening."""
    with tempfile.TemporaryDirectory() as directory, (Path(directory) / "output").open("w") as log:
        process = subprocess.Popen(
            [*command, "serve", *map(str, arguments)],
            env=build_clean_environment(TURNWRIGHT_PORT="0", TURNWRIGHT_DRAIN_TIMEOUT="5") | (env or {}),
            cwd=cwd,
            stdout=log,
            stderr=stderr or log,
        )
        try:
            served = ServerProcess(process, Path(log.name))
            served.url = served.wait_for_output(r'url\W+(http://[^\s"]+)/v1', timeout=600)[1]
            yield served
        finally:
            process.terminate()
            try:
                process.wait(30)
            finally:
                process.kill()


@contextmanager
def run_serve_with_config(models, *arguments, **options):
    """Run `turnwright serve` with the config tables `models`, such as {"a": {"engine": URL}}."""
    with tempfile.NamedTemporaryFile("w", suffix=".toml") as config:
        for name, table in models.items():
            config.write(f"[models.{name}]\n")
            config.writelines(f"{key} = {json.dumps(str(value))}\n" for key, value in table.items())
        config.flush()
        with run_serve_command("--config", config.name, *arguments, **options) as served:
            yield served


def build_ulimit_command(**limits):
    """Return a `command` for `run_serve_command` that applies `limits`: `n=1024` is `ulimit -n 1024`."""
    settings = "".join(f"ulimit -{option} {value} && " for option, value in limits.items())
    return ("sh", "-c", f'{settings}exec "$@"', "sh", sys.executable, "-m", "turnwright")
