"""Start-up of the engine and gateway processes on loopback, and measurement of their CPU time and memory."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from benchmarks.cost.engine import MODEL
from tests.support.real_engines import find_free_port
from tests.support.vllm_rs import ONE_THREAD_EACH, RustFrontend

_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
# Without these LiteLLM fetches its price list and other files when it starts.
_LITELLM_FILES = (
    "MODEL_COST_MAP",
    "ANTHROPIC_BETA_HEADERS",
    "AUTOROUTER_PRESETS",
    "BLOG_POSTS",
    "POLICY_TEMPLATES",
)


class ServerProcess:
    core_address = None  # where vllm-rs waits for the engine

    def __init__(self, name, port, command, environment=None):
        self.name = name
        self.url = f"http://127.0.0.1:{port}"
        self.headers = {"Content-Type": "application/json"}
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._home = tempfile.TemporaryDirectory()
        inherited = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
        # A killed server leaves its files behind, so each one gets its own temporary directory.
        directories = dict.fromkeys(("HOME", "TMPDIR"), self._home.name)
        self.started = time.perf_counter()
        self._process = psutil.Popen(
            [str(word) for word in command],
            env=inherited | directories | _OFFLINE | (environment or {}),
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for process in self._list_process_tree():
            process.kill()
        self._process.wait()
        self._log.close()
        self._home.cleanup()

    def _list_process_tree(self):
        return (
            [*self._process.children(recursive=True), self._process] if self._process.poll() is None else []
        )

    def check_alive(self):
        if self._process.poll() is not None:
            self._log.seek(0)
            raise RuntimeError(f"{self.name} exited:\n{self._log.read().decode(errors='replace')[-3000:]}")

    def get_cpu_seconds(self):
        """Return the user and system CPU time of the process tree, from Linux's nanosecond process clock."""
        return sum(time.clock_gettime(~process.pid << 3 | 2) for process in self._list_process_tree())

    def get_resident_mb(self):
        return sum(process.memory_info().rss for process in self._list_process_tree()) / 1e6


class EngineProcess(ServerProcess):
    def __init__(self, checkpoint):
        port, self.grpc_port = find_free_port(), find_free_port()
        command = [sys.executable, "-m", "benchmarks.cost.engine", port, self.grpc_port, checkpoint]
        super().__init__("engine", port, command)


def start_turnwright(engine, checkpoint, *flags, name="Turnwright"):
    return _start_turnwright_server(name, checkpoint, "--engine", f"vllm={engine.url}", *flags)


def start_turnwright_chat_mode(engine):
    return _start_turnwright_server("Turnwright", "--engine", f"chat={engine.url}")


def _start_turnwright_server(name, *arguments):
    port = find_free_port()
    command = [sys.executable, "-m", "turnwright", "serve", "--port", port, "--log-level", "warning"]
    return ServerProcess(name, port, [*command, *arguments])


def start_smg(engine, checkpoint, *, one_thread, caches=True):
    port = find_free_port()
    command = [sys.executable, "-m", "smg.launch_router", "--host", "127.0.0.1", "--port", port]
    command += [
        "--prometheus-host",
        "127.0.0.1",
        "--prometheus-port",
        find_free_port(),
        "--log-level",
        "warn",
    ]
    command += ["--worker-urls", f"grpc://127.0.0.1:{engine.grpc_port}", "--model-path", checkpoint]
    # Its default policy keeps a tree of every prompt, which is routing work that Turnwright does not do.
    command += ["--policy", "round_robin", "--reasoning-parser", "kimi_k25", "--tool-call-parser", "kimik2"]
    command += ["--tokenizer-cache-enable-l0", "--tokenizer-cache-enable-l1"] if caches else []
    return ServerProcess("smg", port, command, {"TOKIO_WORKER_THREADS": "1"} if one_thread else {})


def start_vllm_rs(checkpoint, *, one_thread):
    flags = ["--reasoning-parser", "kimi_k2", "--tool-call-parser", "kimi_k2"]
    flags += ["--language-model-only", "--disable-log-stats"]
    frontend = RustFrontend(checkpoint, flags, environment=ONE_THREAD_EACH if one_thread else {})
    server = ServerProcess("vllm-rs", urlsplit(frontend.url).port, frontend.command, frontend.environment)
    server.core_address = frontend.core_address
    return server


def start_litellm(engine, program, directory):
    port, config = find_free_port(), Path(directory) / "litellm.yaml"
    upstream = {"model": f"openai/{MODEL}", "api_base": f"{engine.url}/v1", "api_key": "none"}
    config.write_text(json.dumps({"model_list": [{"model_name": MODEL, "litellm_params": upstream}]}))
    command = [program, "--config", config, "--host", "127.0.0.1", "--port", port]
    environment = {f"LITELLM_LOCAL_{name}": "True" for name in _LITELLM_FILES} | {"LITELLM_LOG": "ERROR"}
    key = f"sk-{secrets.token_hex(32)}"  # it does not start without one
    server = ServerProcess("LiteLLM", port, command, environment | {"LITELLM_MASTER_KEY": key})
    server.headers["Authorization"] = f"Bearer {key}"
    return server
