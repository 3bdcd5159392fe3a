"""Real engine routers on loopback. They are taken from the PATH."""

import shutil
import subprocess
from contextlib import contextmanager

import pytest

from tests.support.real_engines import find_free_port, wait_until_healthy

# By program: the kind of fake engine that it can route to, and its arguments.
ROUTERS = {
    "vllm-router": ("vllm", ["--policy", "consistent_hash"]),
    "smg": ("sglang-incremental", ["launch", "--policy", "manual"]),
}


@contextmanager
def run_router(name, urls):
    """Run the router `name` in front of the engines at `urls`, and yield its URL."""
    program = shutil.which(name) or pytest.skip(f"needs {name} on PATH")
    port = find_free_port()
    command = [program, *ROUTERS[name][1], "--worker-urls", *urls, "--host", "127.0.0.1", "--port", str(port)]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(find_free_port())]
    command += ["--worker-startup-check-interval", "1"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until_healthy(f"http://127.0.0.1:{port}/readiness", process)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()
