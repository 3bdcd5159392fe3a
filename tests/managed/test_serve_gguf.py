"""`turnwright serve MODEL.gguf` starts, shares and stops its own llama-server."""

import json
import os
import signal
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import pytest

from tests.managed.fake_llama_server import wait_for_exit
from tests.support.checkpoints import get_checkpoint_directory
from tests.support.gguf_files import write_header
from tests.support.hub import COMMIT, serve_fake_hub
from tests.support.real_engines import find_llama_server, get_smollm2_gguf
from tests.support.serving import build_clean_environment, run_serve_command, run_serve_with_config
from turnwright.backends.managed.engines import ManagedEngines
from turnwright.backends.managed.process import OwnedProcess
from turnwright.backends.model_config import ModelConfig
from turnwright.types.errors import SetupError


def post_chat(url, model="any"):
    body = {"model": model, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8}
    body["reasoning_effort"] = "none"
    with urllib.request.urlopen(f"{url}/v1/chat/completions", json.dumps(body).encode()) as response:
        return json.load(response)["choices"][0]["message"]["content"]


def run_serve(*arguments, env):
    command = [sys.executable, "-m", "turnwright", "serve", "--port", "0", *arguments]
    return subprocess.run(
        command, env=build_clean_environment(**env), capture_output=True, text=True, timeout=120
    )


def test_config_with_workers_shares_one_engine_that_exits_after_sigkill(llama_server, gguf):
    table = {"model": gguf, "engine-args": "-t 1 --lora 'a b.gguf'", "max-model-len": 4096}
    with run_serve_with_config(
        {"a": table, "b": table}, "--workers", 2, env=llama_server.environment
    ) as served:
        assert post_chat(served.url, "b") == "Hello"
        [start] = llama_server.read_starts()
        expected = ["-c", "4096", "-t", "1", "--lora", "a b.gguf", "-m", str(gguf), "--host", "127.0.0.1"]
        assert start["arguments"][:-2] == expected
        assert start["key"] not in served.read_process_output()
        served.process.kill()
        assert wait_for_exit(start["pid"])


def test_serve_exits_and_quotes_output_when_engine_crashes(llama_server, gguf):
    with run_serve_command(gguf, env=llama_server.environment) as served:
        os.kill(llama_server.read_starts()[0]["pid"], signal.SIGKILL)
        assert served.process.wait(30) == 2
        assert "llama-server for tiny.gguf was killed" in served.read_process_output()
        assert f"  loading {gguf}\n  \\u001b[2J\n" in served.read_process_output()


def test_serve_downloads_all_shards_and_image_encoder_and_quotes_load_failure(llama_server, tmp_path):
    with serve_fake_hub(tmp_path) as hub:
        (hub.root / "org/model/Q8_0").mkdir(parents=True)
        write_header(hub.root / "org/model/Q8_0/m-Q8_0.gguf", get_checkpoint_directory("tiny"), shards=2)
        for name in ("mmproj-BF16.gguf", "mmproj-F16.gguf"):
            (hub.root / "org/model" / name).write_text(name)
        environment = hub.environment | llama_server.environment
        result = run_serve("org/model:Q8_0", "--engine-args=--fail", env=environment)
    assert result.returncode == 2
    assert "llama-server is loading 'm-Q8_0-00001-of-00002.gguf'" in result.stderr
    assert "exited with status 1. Its last lines:" in result.stderr
    assert result.stderr.endswith("  error: unknown model architecture\n")
    snapshot = hub.home / f"hub/models--org--model/snapshots/{COMMIT}/Q8_0"
    arguments = llama_server.read_starts()[0]["arguments"]
    assert str(snapshot / "m-Q8_0-00001-of-00002.gguf") in arguments
    assert Path(arguments[arguments.index("--mmproj") + 1]).read_text() == "mmproj-F16.gguf"
    for shard in (hub.root / "org/model/Q8_0").iterdir():
        assert (snapshot / shard.name).read_bytes() == shard.read_bytes()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "llama-server, which is not on PATH. Install it with"),
        ({"engine_args": ("--host", "localhost")}, "cannot contain --host"),
        ({"engine_args": ("--api_key=secret",)}, "cannot contain --api-key: "),
        ({"engine_args": ("-t", "1"), "engine": "http://127.0.0.1:1"}, "only for the llama-server of a GGUF"),
    ],
)
def test_start_rejects_missing_program_and_invalid_arguments(gguf, monkeypatch, tmp_path, fields, message):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SetupError, match=message), ManagedEngines() as engines:
        engines.start([ModelConfig(model=str(gguf), **fields)])


def test_terminate_kills_process_that_ignores_sigterm():
    process = OwnedProcess(["/bin/sh", "-c", "trap '' TERM; echo; exec sleep 60"], {}, background=True)
    with process.output:
        process.output.readline()
    process.terminate()
    assert process.wait() == 128 + signal.SIGKILL


def test_terminate_stops_child_of_wrapper_script():
    process = OwnedProcess(["/bin/sh", "-c", "sleep 60 & echo $!; wait"], {}, background=True)
    with process.output:
        child_pid = int(process.output.readline())
    process.terminate()
    process.wait()
    assert wait_for_exit(child_pid)


def test_real_llama_server_requires_key_and_stops_with_serve():
    environment = {"PATH": str(Path(find_llama_server()).parent)}
    flags = ("--max-model-len", 512, "--engine-args", "-t 1 --poll 0 --offline")
    with run_serve_command(get_smollm2_gguf(), *flags, env=environment) as served:
        assert post_chat(served.url)
        engine_url = served.wait_for_output(r"llamacpp at (\S+)")[1]
        with pytest.raises(urllib.error.HTTPError, match="401"):
            urllib.request.urlopen(f"{engine_url}/tokenize", b'{"content": "a"}')
    with pytest.raises(urllib.error.URLError, match="refused"):
        urllib.request.urlopen(f"{engine_url}/health")
