"""Management of one llama-server for each GGUF model that has no `--engine`."""

import logging
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Self

from msgspec.structs import replace

from turnwright.backends.managed.llama_server import LlamaServer, build_command, selects_image_encoder
from turnwright.backends.model_config import ModelConfig
from turnwright.checkpoint import fetch_gguf, fetch_image_encoder, find_gguf
from turnwright.types.errors import SetupError

type _ServerKey = tuple[str | None, str | None, tuple[str, ...]]  # the model, its revision, the arguments


class ManagedEngines:
    """A context manager that owns the llama-servers. Enter it in the main thread.

    If one crashes after `start`, this process receives SIGTERM, and leaving the context raises a
    `SetupError` that quotes the engine's last lines. `min_context` is as for `LlamaServer`.
    """

    def __init__(self, min_context: int | None = None) -> None:
        self._min_context = min_context
        self._servers: dict[_ServerKey, LlamaServer] = {}

    def __enter__(self) -> Self:
        # Until the server installs its own handler, SIGTERM must still reach `__exit__`.
        self._previous_handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        return self

    def __exit__(self, *_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        servers = list(self._servers.values())  # a reload's thread may still add one
        for server in servers:
            server.stop()
        signal.signal(signal.SIGTERM, self._previous_handler)
        for server in servers:
            if server.error:
                raise server.error

    def start(self, models: Sequence[ModelConfig], *, wait: bool = True) -> tuple[ModelConfig, ...]:
        """Return `models` with `engine` set for each GGUF. With `wait`, return only once those have loaded.

        Models with the same file and arguments share one llama-server, in later calls too.
        """
        started = tuple(self._start_model(model, wait) for model in models)
        if any(model.engine_args for model in models) and not self._servers:
            raise SetupError("--engine-args is only for the llama-server of a GGUF that has no --engine.")
        return started

    def stop_unused(self, models: Sequence[ModelConfig]) -> None:
        """Stop each llama-server that none of `models`, a result of `start`, uses."""
        used_keys = {model.engine_api_key for model in models}
        for key, server in list(self._servers.items()):
            if server.api_key not in used_keys:
                server.stop()
                del self._servers[key]

    def _start_model(self, model: ModelConfig, wait: bool) -> ModelConfig:
        if model.engine or not model.model:
            return model
        context = ("-c", str(model.settings.context)) if model.settings.context else ()
        arguments = (*context, *model.engine_args)
        key = (model.model, model.revision, arguments)
        if key not in self._servers:
            if not (header_path := find_gguf(model.model, model.revision)):
                return model
            # Before the download, which can take an hour.
            command = build_command(arguments)
            if not selects_image_encoder(arguments) and (
                encoder_path := fetch_image_encoder(model.model, header_path)
            ):
                command += ["--mmproj", str(encoder_path)]
            self._start_server(key, command, fetch_gguf(model.model, header_path), wait)
        server = self._servers[key]
        return replace(model, engine=f"llamacpp={server.url}", engine_api_key=server.api_key)

    def _start_server(self, key: _ServerKey, command: Sequence[str], gguf: Path, wait: bool) -> None:
        is_loading = wait

        def on_crash() -> None:
            if not is_loading:
                os.kill(os.getpid(), signal.SIGTERM)

        server = LlamaServer(command, gguf, self._min_context, on_crash)
        try:
            if wait:
                with _show_loading(gguf):
                    server.wait_until_healthy()
        except BaseException:
            server.stop()
            raise
        self._servers[key], is_loading = server, False


def _show_loading(gguf: Path) -> AbstractContextManager[object]:
    """Return a context that shows a spinner and the elapsed time while `gguf` loads. Without a terminal, log
    one line.
    """
    description = f"llama-server is loading {gguf.name!r}"
    if not sys.stderr.isatty():
        logging.getLogger(__name__).info("%s", description)
        return nullcontext()
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    progress = Progress(*columns, console=Console(stderr=True), transient=True)
    progress.add_task(description, total=None)
    return progress
