"""Tests of `turnwright launch` with a fake agent. tests/clients/test_agents.py runs the real agents."""

import json
import os
import signal
import subprocess
import sys
import time
import tomllib
import urllib.error
import urllib.request
from contextlib import contextmanager

import msgspec
import pytest

from tests.managed.conftest import gguf, llama_server  # noqa: F401
from tests.managed.fake_llama_server import wait_for_exit
from tests.support.serving import build_clean_environment
from turnwright.launcher.agents import AGENTS
from turnwright.launcher.agents.agent import AgentEndpoint

# Prints what it was given, survives SIGINT as an interactive agent does, and exits with the status it reads.
FAKE_AGENT = """#!/bin/sh
trap 'echo interrupted' INT
echo "$$ $ANTHROPIC_BASE_URL $ANTHROPIC_AUTH_TOKEN $CLAUDE_CODE_MAX_CONTEXT_TOKENS"
shift 2; printf '%s|' "$@"; echo
until read -r status; do :; done
exit "$status"
"""
ENDPOINT = AgentEndpoint("http://127.0.0.1:1", "one-time-key", 'org/a "b" 🦩:Q4_K_M', 65_536, 7200)


@pytest.fixture
def launch_agent(tmp_path, gguf, llama_server):  # noqa: F811
    (tmp_path / "claude").write_text(FAKE_AGENT)
    (tmp_path / "claude").chmod(0o755)

    @contextmanager
    def start_process(*arguments):
        command = [sys.executable, "-m", "turnwright", "launch", "claude", gguf, *arguments]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        environment = build_clean_environment(**llama_server.environment, TMPDIR=str(tmp_path))
        with subprocess.Popen(
            command, env=environment, text=True, start_new_session=True, **pipes
        ) as process:
            try:
                yield process
            finally:
                process.kill()

    start_process.get_engine_pid = lambda: llama_server.read_starts()[0]["pid"]
    return start_process


def post_message(url, key):
    messages = [{"role": "user", "content": "Hi"}]
    body = json.dumps({"messages": messages, "max_tokens": 64, "thinking": {"type": "disabled"}})
    request = urllib.request.Request(f"{url}/v1/messages", body.encode(), {"x-api-key": key})
    with urllib.request.urlopen(request) as response:
        return response.status


def test_launch_survives_ctrl_c_and_returns_agent_status(launch_agent, tmp_path):
    flags = ("--max-model-len", "65536", "--log-file", tmp_path / "log")
    with launch_agent(*flags, "--", "-p", "a b", "--", "--engine") as process:
        _, url, key, context_length = process.stdout.readline().split()
        assert context_length == "65536"
        assert process.stdout.readline() == "-p|a b|--|--engine|\n"
        os.killpg(process.pid, signal.SIGINT)
        assert process.stdout.readline() == "interrupted\n"
        assert post_message(url, key) == 200
        with pytest.raises(urllib.error.HTTPError, match="401"):
            post_message(url, "another-key")
        stdout, stderr = process.communicate("7\n", timeout=30)
    assert process.returncode == 7
    assert stdout == ""
    assert stderr.endswith("turnwright: 1 turn, 0 repairs, 0 resumes\n")
    assert "route=" not in stderr
    assert "route=/v1/messages status=200" in (tmp_path / "log").read_text()
    assert wait_for_exit(launch_agent.get_engine_pid(), timeout=0)
    assert list(tmp_path.glob("turnwright-*")) == []


def test_ctrl_c_during_teardown_keeps_agent_status(launch_agent):
    with launch_agent("--max-model-len", "65536") as process:
        process.stdin.write("7\n")
        process.stdin.flush()
        next(line for line in process.stderr if "0 turns" in line)
        while process.poll() is None:
            process.send_signal(signal.SIGINT)
            time.sleep(0.005)
    assert process.returncode == 7


def test_sigkill_of_launch_stops_agent_and_engine(launch_agent):
    with launch_agent("--max-model-len", "65536") as process:
        agent_pid = int(process.stdout.readline().split()[0])
        process.kill()
        assert wait_for_exit(agent_pid)
        assert wait_for_exit(launch_agent.get_engine_pid())


def test_engine_crash_stops_agent_and_is_reported(launch_agent):
    with launch_agent("--max-model-len", "65536") as process:
        process.stdout.readline()
        os.kill(launch_agent.get_engine_pid(), signal.SIGKILL)
        assert process.wait(30) == 2
        assert "llama-server for tiny.gguf was killed" in process.stderr.read()


def test_launch_rejects_small_context_and_names_flag(launch_agent):
    with launch_agent() as process:
        stdout, stderr = process.communicate(timeout=60)
    assert process.returncode == 2
    assert stdout == ""
    assert "and claude needs at least 40960. Pass --max-model-len 40960" in stderr


@pytest.mark.parametrize("name", AGENTS)
def test_configure_keeps_key_out_of_arguments(name, tmp_path, monkeypatch):
    monkeypatch.setenv("HERMES_HOME", str(tmp_path / "hermes"))
    (tmp_path / "private").mkdir()
    with AGENTS[name].configure(ENDPOINT, tmp_path / "private") as invocation:
        assert ENDPOINT.api_key not in " ".join(invocation.arguments)


def test_format_config_escapes_model_name():
    assert tomllib.loads(AGENTS["codex"].format_config(ENDPOINT))["model"] == ENDPOINT.model
    assert msgspec.yaml.decode(AGENTS["hermes"].format_config(ENDPOINT))["model"]["default"] == ENDPOINT.model


def test_hermes_uses_active_profile_and_keeps_its_config_and_state(tmp_path, monkeypatch):
    profile, directory = tmp_path / "profiles/work", tmp_path / "private"
    profile.mkdir(parents=True)
    directory.mkdir()
    (tmp_path / "active_profile").write_text("work\n")
    config = "display: {skin: mono}\nfallback_model: {provider: openrouter}\n"
    config += "delegation: {model: m, max_iterations: 3}\n"
    (profile / "config.yaml").write_text(config)
    (profile / "auth.json").write_text("old")
    monkeypatch.setenv("HERMES_HOME", str(tmp_path))
    with AGENTS["hermes"].configure(ENDPOINT, directory):
        merged = msgspec.yaml.decode((directory / "config.yaml").read_bytes())
        assert merged["display"] == {"skin": "mono"}
        assert merged["delegation"] == {"max_iterations": 3}
        assert "fallback_model" not in merged
        assert "api_key" not in merged["providers"]["turnwright"]
        assert (directory / "auth.json").read_text() == "old"
        (directory / "auth.json").unlink()
        for name in ("auth.json", "state.db", "config.yaml.bak"):
            (directory / name).write_text("new")
    expected = {"config.yaml": config, "auth.json": "new", "state.db": "new"}
    assert {path.name: path.read_text() for path in profile.iterdir()} == expected
