"""The supervisor process, which starts, replaces, reloads and stops the workers that share one port."""

import logging
import multiprocessing
import os
import shutil
import signal
import socket
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path

from msgspec.structs import replace

from turnwright.backends.backend import StartupInfo
from turnwright.backends.daemon_thread import start_daemon_thread
from turnwright.server.logs import log_event, output, start_logging
from turnwright.server.options import WorkerConfig
from turnwright.server.reload import ConfigReloader, log_reload_failure, log_reload_success
from turnwright.server.store.shared import SharedDatabaseServer
from turnwright.types.errors import SetupError

_RESTART_DELAY = 1.0
_POLL_INTERVAL = 0.05


class _StopRequestedError(Exception):
    pass


def supervise_workers(
    config: WorkerConfig,
    listener: socket.socket,
    on_ready: Callable[[list[StartupInfo]], None],
    reloader: ConfigReloader | None,
) -> None:
    """Run `config.workers` workers on `listener` until a stop signal. Call `on_ready` once all listen."""
    # This directory holds the workers' metrics and the inspector's sockets, and has mode 0700.
    with tempfile.TemporaryDirectory(prefix="turnwright-") as metrics_directory:
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = metrics_directory
        workers = _WorkerPool(config, listener, metrics_directory, reloader)
        try:
            with suppress(_StopRequestedError):
                # Start one worker first, so that a download or a configuration error happens once.
                [startup_infos] = workers.add_workers(1)
                workers.add_workers(config.workers - 1)
                on_ready(startup_infos)
                while True:
                    workers.handle_next_event()
        finally:
            listener.close()
            workers.stop()


class _WorkerPool:
    def __init__(
        self,
        config: WorkerConfig,
        listener: socket.socket,
        metrics_directory: str,
        reloader: ConfigReloader | None,
    ) -> None:
        self._config = config
        self._metrics_directory = metrics_directory
        self._listener = listener
        store = config.options.store
        self._temporary_store = SharedDatabaseServer(store) if store.location == "temporary" else None
        self._reloader = reloader
        self._workers: dict[BaseProcess, Connection] = {}  # each with its control connection
        # The control connections of the workers whose requests may still use an older configuration.
        self._draining: set[Connection] = set()
        # A signal only makes this pipe readable, so that it can interrupt nothing but a wait.
        self._stop_pipe, stop_writer = os.pipe()
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(signal_number, lambda *_: os.write(stop_writer, b"."))
        self._reload_pipe, reload_writer = os.pipe()
        if reloader:
            signal.signal(signal.SIGHUP, lambda *_: os.write(reload_writer, b"."))
            reloader.replay_deferred_signal()
        elif signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
            signal.signal(signal.SIGHUP, lambda *_: os.write(stop_writer, b"."))

    def add_workers(self, count: int) -> list[list[StartupInfo]]:
        """Start `count` workers, wait until all of them listen, and return each one's start-up info."""
        connections = [self._start_worker() for _ in range(count)]
        return [self._receive_startup_result(supervisor_end) for supervisor_end in connections]

    def handle_next_event(self) -> None:
        """Wait for SIGHUP, a worker's exit or its `DRAINED` message, and handle it."""
        sentinels = [worker.sentinel for worker in self._workers]
        readable = self._wait_for_readable(
            [self._reload_pipe, *sentinels, *(control.fileno() for control in self._draining)]
        )
        for control in [control for control in self._draining if control.poll()]:
            self._draining.remove(control)
            with suppress(EOFError, OSError):
                control.recv()
        self._replace_dead_workers()
        if self._reloader and self._reload_pipe in readable:
            os.read(self._reload_pipe, 4096)
            self._reload_config(self._reloader)
        if self._reloader and not self._draining:
            self._reloader.stop_unused_engines(self._config)

    def _reload_config(self, reloader: ConfigReloader) -> None:
        """Apply the new configuration in one worker and, if that succeeds, in all the others."""
        # It can download and load a GGUF, which must not delay a stop signal.
        update = start_daemon_thread(partial(reloader.read_update, self._config))
        while not update.done():
            self._wait_for_readable([], _POLL_INTERVAL)
        try:
            config = update.result()
        except Exception as error:
            return log_reload_failure(error)
        is_accepted = False
        for worker, control in self._workers.items():
            try:
                failure = self._send_config(control, config)
            except EOFError, OSError:
                continue  # It has exited, and its replacement starts with `self._config`.
            if failure and not is_accepted:
                return log_reload_failure(failure)
            if failure:
                log_event("worker_failed", {"cause": str(failure)}, logging.ERROR)
                worker.terminate()  # It drains, and is replaced.
            self._draining.add(control)
            is_accepted = True
        self._config = config
        log_reload_success(config)

    def _send_config(self, control: Connection, config: WorkerConfig) -> SetupError | None:
        """Have the worker at `control` apply `config`, and return its error, if any."""
        control.send(config)
        while True:
            self._wait_for_readable([control.fileno()])
            reply: SetupError | str | None = control.recv()
            if not isinstance(reply, str):
                return reply
            self._draining.discard(control)  # `DRAINED`, for an earlier reload

    def _replace_dead_workers(self) -> None:
        from prometheus_client.multiprocess import mark_process_dead

        for dead in [worker for worker in self._workers if not worker.is_alive()]:
            self._draining.discard(self._workers[dead])
            self._workers.pop(dead).close()
            mark_process_dead(dead.pid)  # type: ignore[no-untyped-call]
            log_event("worker_died", {"pid": dead.pid, "exit_code": dead.exitcode}, logging.ERROR)
            self._wait_for_readable([], _RESTART_DELAY)
            try:
                self.add_workers(1)
            except SetupError as error:
                # The failed worker exits too, so the next iteration retries.
                log_event("worker_failed", {"cause": str(error)}, logging.ERROR)

    def stop(self) -> None:
        for worker in self._workers:
            worker.terminate()
        for worker in self._workers:
            worker.join()

    def _start_worker(self) -> Connection:
        context = multiprocessing.get_context("spawn")
        supervisor_end, worker_end = context.Pipe()
        config = self._config
        if inspector := config.options.inspector:
            inspector = replace(inspector, socket_directory=Path(self._metrics_directory))
            config = replace(config, options=replace(config.options, inspector=inspector))
        with worker_end, ExitStack() as inherited:
            if self._temporary_store:
                connection = inherited.enter_context(self._temporary_store.connect())
                store = replace(config.options.store, location=connection)
                config = replace(config, options=replace(config.options, store=store))
            worker = context.Process(
                target=_run_worker_process, args=(config, self._listener, worker_end, self._metrics_directory)
            )
            # The child inherits the mask, so a SIGHUP to the process group is handled only here.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
            worker.start()
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])
        self._workers[worker] = supervisor_end
        return supervisor_end

    def _receive_startup_result(self, supervisor_end: Connection) -> list[StartupInfo]:
        self._wait_for_readable([supervisor_end.fileno()])
        try:
            outcome: list[StartupInfo] | SetupError = supervisor_end.recv()
        except EOFError:
            raise SetupError(
                "A worker exited during start-up. Check free memory, or lower --workers."
            ) from None
        if isinstance(outcome, SetupError):
            raise outcome
        return outcome

    def _wait_for_readable(self, descriptors: list[int], timeout: float | None = None) -> Sequence[object]:
        """Return those of `descriptors` that are readable within `timeout`, or raise on a stop signal."""
        if self._stop_pipe in (readable := wait([self._stop_pipe, *descriptors], timeout)):
            raise _StopRequestedError
        return readable


def _run_worker_process(
    config: WorkerConfig, listener: socket.socket, worker_end: Connection, metrics_directory: str
) -> None:
    # A broken pipe means that the supervisor has aborted the start-up.
    with suppress(KeyboardInterrupt, BrokenPipeError):
        from turnwright.server.worker import run_worker

        start_logging(config.json_logs, config.log_level)
        try:
            run_worker(config, listener, worker_end.send, worker_end)
        except SetupError as error:
            worker_end.send(error)
        finally:
            output.flush()
    # A supervisor that was killed could not remove the metrics directory.
    if (supervisor := multiprocessing.parent_process()) and not supervisor.is_alive():
        shutil.rmtree(metrics_directory, ignore_errors=True)
