"""One private llama-server: on a free loopback port, with a key that only this process knows."""

import http.client
import os
import secrets
import shutil
import signal
import socket
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

from turnwright.backends.managed.process import OwnedProcess
from turnwright.types.errors import SetupError

_HOST = "127.0.0.1"
_POLL_INTERVAL = 0.1
_HEALTH_TIMEOUT = 5.0
_QUOTED_LINE_COUNT = 15
# What selects the model, the address or the keys: each flag, and the variable that can replace it.
_RESERVED_FLAGS = {
    "--host": "LLAMA_ARG_HOST",
    "--port": "LLAMA_ARG_PORT",
    "--api-prefix": "LLAMA_ARG_API_PREFIX",
    "--api-key": "LLAMA_API_KEY",
    "--api-key-file": "LLAMA_ARG_API_KEY_FILE",
    **dict.fromkeys(("-m", "--model"), "LLAMA_ARG_MODEL"),
    **dict.fromkeys(("-mu", "--model-url"), "LLAMA_ARG_MODEL_URL"),
    **dict.fromkeys(("-hf", "-hfr", "--hf-repo"), "LLAMA_ARG_HF_REPO"),
}
_IMAGE_ENCODER_FLAGS = {"-mm", "--mmproj", "-mmu", "--mmproj-url", "--no-mmproj", "--no-mmproj-auto"}


def selects_image_encoder(arguments: Sequence[str]) -> bool:
    """Return whether `arguments` name an image encoder or disable it."""
    return not _IMAGE_ENCODER_FLAGS.isdisjoint(map(_parse_flag_name, arguments))


def _parse_flag_name(argument: str) -> str:
    # llama-server reads an underscore in a flag as a hyphen.
    return argument.partition("=")[0].replace("_", "-")


def build_command(arguments: Sequence[str]) -> list[str]:
    """Return llama-server's path followed by `arguments`. Raise `SetupError` if it cannot run with them."""
    for argument in arguments:
        if (flag := _parse_flag_name(argument)) in _RESERVED_FLAGS:
            raise SetupError(
                f"--engine-args cannot contain {flag}: Turnwright sets llama-server's model, address and "
                "key. To choose them, start llama-server yourself and pass --engine URL."
            )
    if not (program := shutil.which("llama-server")):
        raise SetupError(
            "A GGUF needs llama-server, which is not on PATH. Install it with `brew install llama.cpp` or "
            "`conda install -c conda-forge llama.cpp`, or from "
            "https://github.com/ggml-org/llama.cpp/releases. For a running engine, pass --engine URL."
        )
    return [program, *arguments]


class LlamaServer:
    """Start `command` on the file `gguf`. `on_crash` is called, in a thread, if it exits before `stop`.

    `min_context` is the context length below which llama-server must not go to fit the model in memory.
    """

    def __init__(
        self, command: Sequence[str], gguf: Path, min_context: int | None, on_crash: Callable[[], None]
    ) -> None:
        with socket.create_server((_HOST, 0)) as listener:
            self._port: int = listener.getsockname()[1]
        self.url = f"http://{_HOST}:{self._port}"
        self.api_key = secrets.token_urlsafe(32)
        self.error: SetupError | None = None
        self._name = gguf.name
        self._on_crash = on_crash
        self._is_stopping = False
        environment = {
            name: value for name, value in os.environ.items() if name not in _RESERVED_FLAGS.values()
        }
        # Other users of the machine can read a command line, but not an environment.
        environment["LLAMA_API_KEY"] = self.api_key
        if min_context:
            environment.setdefault("LLAMA_ARG_FIT_CTX", str(min_context))
        address = ("--host", _HOST, "--port", str(self._port))
        self._process = OwnedProcess([*command, "-m", str(gguf), *address], environment, background=True)
        self._monitor = threading.Thread(target=self._monitor_process, daemon=True)
        self._monitor.start()

    def wait_until_healthy(self) -> None:
        """Return once the model has loaded. Raise `SetupError` if the process exits first."""
        while not self._is_healthy():
            self._monitor.join(_POLL_INTERVAL)
            if self.error:
                raise self.error

    def stop(self) -> None:
        self._is_stopping = True
        self._process.terminate()
        self._process.wait()

    def _is_healthy(self) -> bool:
        try:
            with closing(http.client.HTTPConnection(_HOST, self._port, _HEALTH_TIMEOUT)) as connection:
                connection.request("GET", "/health")
                return connection.getresponse().status == 200
        except OSError, http.client.HTTPException:
            return False

    def _monitor_process(self) -> None:
        """Read the output to its end, and set `error` if the process was not asked to stop."""
        assert self._process.output
        with self._process.output as output:
            last_lines = deque(filter(bytes.strip, output), _QUOTED_LINE_COUNT)
        status = self._process.wait()
        if self._is_stopping:
            return
        cause = f"exited with status {status}"
        if status == 128 + signal.SIGKILL:
            cause = "was killed, possibly for lack of memory (lower --max-model-len)"
        error = SetupError(f"llama-server for {self._name} {cause}." + " Its last lines:" * bool(last_lines))
        for line in last_lines:
            error.add_note(line.decode(errors="replace").rstrip())
        self.error = error
        self._on_crash()
