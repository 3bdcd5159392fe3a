"""Runner of the client programs in `stock/`, with a temporary home directory and no telemetry."""

import asyncio
import hashlib
import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock
from uv import find_uv_bin

from tests.clients.sessions import require_program
from tests.support.packages import CACHE

_STOCK = Path(__file__).with_name("stock")
_OFFLINE_VARIABLES = {
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
    # In any other mode, LiteLLM loads the nearest .env file.
    "LITELLM_MODE": "PRODUCTION",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}


class ClientProcess:
    def __init__(self, process):
        self._process = process
        self.names = json.loads(process.stdout.readline())

    async def run(self, url):
        """Run each client's tool loop against `url`, and return its final text or error by client name."""
        print(f"{url}/v1", file=self._process.stdin, flush=True)
        return json.loads(await asyncio.to_thread(self._process.stdout.readline))


def start_python_clients(home):
    return _start_clients([_install_python_clients(), _STOCK / "loops.py"], home, _OFFLINE_VARIABLES)


def start_ai_sdk_clients(home):
    return _start_clients(
        ["node", _STOCK / "loops.cjs"], home, {"NODE_PATH": require_program("TURNWRIGHT_TEST_AI_SDK")}
    )


@contextmanager
def _start_clients(command, home, variables):
    environment = {"HOME": str(home), "PATH": os.environ["PATH"], **variables}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=home, env=environment, text=True, **pipes) as process:
        try:
            yield ClientProcess(process)
        finally:
            process.kill()


def _install_python_clients():
    requirements = _STOCK / "requirements.txt"
    version = hashlib.sha256(requirements.read_bytes() + sys.version.encode()).hexdigest()[:12]
    directory, uv = CACHE / f"clients-{version}", find_uv_bin()
    python = directory / "bin/python"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{directory}.lock"):
        if not python.exists():
            subprocess.run(
                [uv, "venv", "--quiet", "--clear", "--python", sys.executable, directory], check=True
            )
        subprocess.run([uv, "pip", "install", "--quiet", "--python", python, "-r", requirements], check=True)
    return python
