"""Configuration reload in one worker, without interrupting its requests."""

import asyncio
import signal
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection

from turnwright.backends.daemon_thread import run_in_daemon_thread
from turnwright.server.app import HttpServer
from turnwright.server.model_loader import ModelLoader
from turnwright.server.options import WorkerConfig
from turnwright.server.reload import DRAINED, ConfigReloader, log_reload_failure, log_reload_success
from turnwright.server.routing import ServedModel
from turnwright.types.errors import SetupError


class WorkerReloader:
    def __init__(self, server: HttpServer, loader: ModelLoader, config: WorkerConfig) -> None:
        self._server = server
        self._loader = loader
        self._config = config
        self._closing: set[asyncio.Task[None]] = set()

    async def watch_updates(self, updates: ConfigReloader | Connection | None) -> None:
        """Apply each new configuration from `updates`, until cancelled."""
        if isinstance(updates, ConfigReloader):
            await self._watch_signal(updates)
        elif updates:
            await self._watch_supervisor(updates)

    async def _watch_signal(self, reloader: ConfigReloader) -> None:
        """Apply the configuration from `reloader` on each SIGHUP. Used by a single-process server."""
        requested, wakeup = asyncio.Event(), asyncio.Event()

        def request_reload() -> None:
            requested.set()
            wakeup.set()

        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, request_reload)
        reloader.replay_deferred_signal()
        # One loop does both, so that an engine is never stopped while a reload is about to use it.
        while await wakeup.wait():
            wakeup.clear()
            if requested.is_set():
                requested.clear()
                try:
                    config = await run_in_daemon_thread(partial(reloader.read_update, self._config))
                    await self._apply_config(config, on_drained=wakeup.set)
                except Exception as error:
                    log_reload_failure(error)
                else:
                    log_reload_success(self._config)
            if not self._closing:
                await asyncio.to_thread(reloader.stop_unused_engines, self._config)

    async def _watch_supervisor(self, supervisor: Connection) -> None:
        """Apply each config from `supervisor`, and reply with a SetupError, or None and then `DRAINED`."""
        loop, readable = asyncio.get_running_loop(), asyncio.Event()

        def report_drained() -> None:
            with suppress(OSError):
                supervisor.send(DRAINED)

        while True:
            readable.clear()
            loop.add_reader(supervisor.fileno(), readable.set)
            try:
                await readable.wait()
            finally:
                loop.remove_reader(supervisor.fileno())
            try:
                config = supervisor.recv()
            except EOFError, ConnectionError:
                return
            try:
                await self._apply_config(config, on_drained=report_drained)
            except Exception as error:
                supervisor.send(error if isinstance(error, SetupError) else SetupError(type(error).__name__))
            else:
                supervisor.send(None)

    async def _apply_config(self, config: WorkerConfig, on_drained: Callable[[], None]) -> None:
        """Serve later requests with `config`. Call `on_drained` once no request uses an older one."""
        removed = await self._loader.reload_models(config.models)
        self._server.reconfigure(self._loader.served, config.options)
        self._config = config

        def discard_task(task: asyncio.Task[None]) -> None:
            self._closing.discard(task)
            if not self._closing:
                on_drained()

        task = asyncio.create_task(self._close_when_unused(removed))
        self._closing.add(task)
        task.add_done_callback(discard_task)

    async def _close_when_unused(self, models: list[ServedModel]) -> None:
        await self._server.wait_for_current_requests()
        await self._loader.close_models(models)
