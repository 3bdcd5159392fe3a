"""vLLM's real Rust frontend, which needs no GPU, weights or torch.

    with RustFrontend(directory) as frontend, ScriptedCore(frontend.core_address, script):
        frontend.wait_until_ready()

It serves nothing until an engine core for each rank has connected to `core_address`.
"""

import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.packages import PIP_DOWNLOAD, PinnedPackage, get_package_directory
from tests.support.real_engines import find_free_port, wait_until_healthy

VERSION = "0.36.0"
MODEL = "served"
_WHEEL = PinnedPackage(
    (*PIP_DOWNLOAD, "--only-binary", ":all:", f"vllm=={VERSION}"),
    "5c3646be753395bb16f0f393ff9d9c4b2200037fa76ecf3438d0cbc8d08ca675",
    "vllm/",
    ("vllm-rs",),
)
_OFFLINE = dict.fromkeys(
    ("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"), "1"
)
# For `environment`. Otherwise each of its three runtimes has a thread for every core.
ONE_THREAD_EACH = dict.fromkeys(
    ("TOKIO_WORKER_THREADS", "VLLM_RS_REQUEST_WORKER_THREADS", "VLLM_RS_ZMQ_WORKER_THREADS"), "1"
)


def get_vllm_rs_executable() -> Path:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.skip("the pinned vLLM wheel is for Linux on x86-64")
    program = get_package_directory("vllm", _WHEEL) / "vllm-rs"
    program.chmod(0o755)
    return program


class RustFrontend:
    """A frontend process that serves a checkpoint directory on loopback, as `MODEL`, with telemetry off."""

    def __init__(self, directory, flags=("--enable-scale-out",), *, ranks=1, environment=None):
        port, core_port = find_free_port(), find_free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.core_address = f"tcp://127.0.0.1:{core_port}"
        self.command = [str(get_vllm_rs_executable()), "serve", str(directory), "--served-model-name", MODEL]
        self.command += ["--host", "127.0.0.1", "--port", str(port)]
        self.command += ["--data-parallel-address", "127.0.0.1", "--data-parallel-rpc-port", str(core_port)]
        self.command += ["--data-parallel-size", str(ranks), "--data-parallel-size-local", "0"]
        self.command += ["--log-level", "WARNING", "--disable-access-log", *flags]
        self.environment = {"PATH": os.environ["PATH"], **_OFFLINE, **(environment or {})}

    def __enter__(self):
        self._home = tempfile.TemporaryDirectory()
        self._log = Path(self._home.name, "log")
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                self.command, env=self.environment | {"HOME": self._home.name}, stdout=log, stderr=log
            )
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
        self._home.cleanup()

    @property
    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def wait_until_ready(self):
        try:
            wait_until_healthy(f"{self.url}/health", self.process)
        except RuntimeError as error:
            raise RuntimeError(f"{error}:\n{self.log}") from None
