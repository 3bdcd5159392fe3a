"""A real Valkey or Redis server on loopback, with persistence disabled."""

import shutil
import signal
import socket
import subprocess
import tempfile
import time
from functools import cache

from filelock import FileLock

from tests.support.data import skip_missing_dependency
from tests.support.packages import CACHE
from tests.support.real_engines import find_free_port


@cache
def find_valkey_server():
    """Return the server executable on PATH, or else conda-forge's, which is installed once."""
    if program := shutil.which("valkey-server") or shutil.which("redis-server"):
        return program
    prefix = CACHE / "valkey"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{prefix}.lock"):
        if not (prefix / "bin/valkey-server").exists():
            if not shutil.which("micromamba"):
                skip_missing_dependency(
                    "needs valkey-server or redis-server on the PATH, or micromamba to install one"
                )
            create = ["micromamba", "create", "--quiet", "--yes", "--prefix", prefix]
            subprocess.run([*create, "-c", "conda-forge", "valkey-server"], check=True)
    return prefix / "bin/valkey-server"


class ValkeyServer:
    """A Valkey subprocess that can be killed, suspended, and restarted on the same port."""

    password = "hunter2"

    def __init__(self):
        self.port = find_free_port()
        self.url = f"redis://:{self.password}@127.0.0.1:{self.port}"

    def __enter__(self):
        self._directory = tempfile.TemporaryDirectory()
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        self._directory.cleanup()

    def start(self):
        flags = [
            "--bind",
            "127.0.0.1",
            "--port",
            str(self.port),
            "--save",
            "",
            "--requirepass",
            self.password,
        ]
        self._process = subprocess.Popen(
            [find_valkey_server(), *flags], cwd=self._directory.name, stdout=subprocess.DEVNULL
        )
        while True:
            assert self._process.poll() is None, "the server exited"
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return
            time.sleep(0.01)

    def suspend_process(self):
        self._process.send_signal(signal.SIGSTOP)

    def kill(self):
        self._process.kill()
        self._process.wait()
