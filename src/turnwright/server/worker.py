"""A worker process, which loads the models, connects to their engines and serves until a stop signal."""

import asyncio
import ctypes
import gc
import multiprocessing
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

import uvloop

from turnwright.backends.backend import StartupInfo
from turnwright.server.app import HttpServer
from turnwright.server.logs import log_event
from turnwright.server.model_loader import ModelLoader
from turnwright.server.options import WorkerConfig
from turnwright.server.reload import ConfigReloader
from turnwright.server.routing import ServedModel
from turnwright.server.worker_reload import WorkerReloader
from turnwright.types.errors import SetupError

# While a thread renders a long prompt, the event loop waits this long for the GIL on every token of every
# stream. Python's default of 5 ms would add up to seconds.
_GIL_SWITCH_INTERVAL = 0.00005
# glibc's mallopt parameters, from malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def run_worker(
    config: WorkerConfig,
    listener: socket.socket,
    on_ready: Callable[[list[StartupInfo]], None],
    updates: ConfigReloader | Connection | None = None,
) -> None:
    """Serve `config` on `listener` until a stop signal, and call `on_ready` once the models have loaded.

    `updates` is the source of reloads: the configuration file or a connection to the supervisor.
    """
    _tune_allocator()
    uvloop.run(_serve_until_stopped(config, listener, on_ready, updates))


async def _serve_until_stopped(
    config: WorkerConfig,
    listener: socket.socket,
    on_ready: Callable[[list[StartupInfo]], None],
    updates: ConfigReloader | Connection | None,
) -> None:
    served = [ServedModel(model) for model in config.models]
    server, loader = HttpServer(served, config.options), ModelLoader(served)
    startup_task = asyncio.create_task(loader.wait_until_started(config.startup_timeout))
    reload_task = asyncio.create_task(WorkerReloader(server, loader, config).watch_updates(updates))
    try:
        if not config.startup_timeout:
            await startup_task
        await _start_listening(server, listener, config.port)
        stop_task = asyncio.create_task(
            _install_stop_handlers(server, stops_on_sighup=updates is None).wait()
        )
        try:
            if not startup_task.done():
                gc.enable()
                log_event("waiting", {"seconds": config.startup_timeout, "url": config.url})
                await asyncio.wait((startup_task, stop_task), return_when=asyncio.FIRST_COMPLETED)
            if startup_task.done():
                _tune_for_serving()
                on_ready(startup_task.result())
                await stop_task
                log_event("draining", {"seconds": config.options.drain_timeout})
        finally:
            await server.stop()
    finally:
        startup_task.cancel()
        reload_task.cancel()
        await loader.close()


async def _start_listening(server: HttpServer, listener: socket.socket, port: int) -> None:
    try:
        await server.start(listener)
    except OSError as error:
        raise SetupError(f"Cannot listen on port {port}: {error.strerror}. Choose another --port.") from None


def _tune_allocator() -> None:
    """Configure glibc's malloc to reuse memory between long prompts. Do nothing on another libc.

    By default it maps new pages for a block larger than any previous one, as each turn's body is, and keeps
    one arena per thread. Those page faults are half the cost of receiving a body.
    """
    with suppress(AttributeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 16 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 32 * 2**20)
        mallopt(_M_ARENA_MAX, 1)


def _tune_for_serving() -> None:
    # Start-up objects are permanent, so exclude them from garbage collections, which pause streams.
    gc.freeze()
    gc.enable()
    sys.setswitchinterval(_GIL_SWITCH_INTERVAL)
    # Loading a large tokenizer frees as much heap as the server uses. Only glibc can return it to the OS.
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def _install_stop_handlers(server: HttpServer, *, stops_on_sighup: bool) -> asyncio.Event:
    """Return an event that is set by SIGTERM, Ctrl-C, the supervisor's exit, or SIGHUP if `stops_on_sighup`.

    A second Ctrl-C aborts the requests in progress. A second SIGTERM does not, since a service manager and
    the supervisor may each send one.
    """
    loop = asyncio.get_running_loop()
    stop_event = asyncio.Event()

    def on_interrupt() -> None:
        stop_event.set()
        loop.add_signal_handler(signal.SIGINT, server.abort_requests)

    def on_supervisor_exit(sentinel: int) -> None:
        loop.remove_reader(sentinel)
        stop_event.set()

    loop.add_signal_handler(signal.SIGTERM, stop_event.set)
    loop.add_signal_handler(signal.SIGINT, on_interrupt)
    if stops_on_sighup and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        loop.add_signal_handler(signal.SIGHUP, stop_event.set)
    if supervisor := multiprocessing.parent_process():
        loop.add_reader(supervisor.sentinel, on_supervisor_exit, supervisor.sentinel)
    return stop_event
