"""Tests of Turnwright installed outside the checkout, with only its declared dependencies."""

import json
import shlex
import shutil
import subprocess
import sys

import openai
import pytest
from uv import find_uv_bin

from tests.support.data import ROOT
from tests.support.real_engines import get_smollm2_with_weights
from tests.support.serving import build_clean_environment, run_serve_command
from tests.support.turns import make_tool

NEVER_IMPORTED = ("torch", "transformers", "xgrammar")


def run_command(*command, cwd):
    result = subprocess.run(command, cwd=cwd, env=build_clean_environment(), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """Return a git repository with a copy of the build's input files, including uncommitted changes."""
    directory = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "src", directory / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, directory)
    run_command("git", "init", cwd=directory)
    run_command("git", "add", ".", cwd=directory)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    run_command("git", *identity, "commit", "-m", "Copy the source", cwd=directory)
    return directory


def install_package(source, directory):
    uv = find_uv_bin()
    run_command(uv, "venv", "--python", sys.executable, "env", cwd=directory)
    run_command(uv, "pip", "install", "--python", "env", f"turnwright[local] @ {source}", cwd=directory)


def read_files(root):
    paths = (path for path in root.rglob("*.*") if path.suffix != ".pyc")
    return {path.relative_to(root): path.read_bytes() for path in paths}


@pytest.fixture(scope="module")
def home(repository, tmp_path_factory):
    """Return a directory whose new virtual environment has the wheel installed."""
    directory, uv = tmp_path_factory.mktemp("wheel"), find_uv_bin()
    run_command(
        uv, "build", "--wheel", "--python", sys.executable, "--out-dir", directory, repository, cwd=directory
    )
    install_package(next(directory.glob("*.whl")).as_uri(), directory)
    return directory


def test_wheel_and_git_installs_contain_all_source_files(home, repository, tmp_path):
    install_package(f"git+{repository.as_uri()}", tmp_path)
    [from_git], [from_wheel] = (directory.glob("env/lib/*/site-packages") for directory in (tmp_path, home))
    assert (
        read_files(from_git / "turnwright")
        == read_files(from_wheel / "turnwright")
        == read_files(ROOT / "src/turnwright")
    )
    packages = [{path.name for path in site.glob("*.dist-info")} for site in (from_git, from_wheel)]
    assert packages[0] == packages[1]
    assert run_command(tmp_path / "env/bin/turnwright", "--version", cwd=tmp_path).startswith("turnwright ")


def test_serve_without_flags_returns_content_and_valid_tool_call(home):
    get_smollm2_with_weights()
    question = [{"role": "user", "content": "What is the capital of France?"}]
    request_fields = {"model": "any", "messages": question, "temperature": 0, "max_tokens": 24}
    weather = make_tool(
        "get_weather", city={"enum": ["Oslo", "Paris"]}, days={"type": "integer", "minimum": 1, "maximum": 7}
    )
    weather["function"]["parameters"]["additionalProperties"] = False

    with (
        run_serve_command(command=[home / "env/bin/turnwright"], cwd=home) as served,
        openai.OpenAI(base_url=f"{served.url}/v1", api_key="none", max_retries=0) as client,
    ):
        startup_output = served.read_process_output()
        content = client.chat.completions.create(**request_fields).choices[0].message.content
        chunks = client.chat.completions.create(**request_fields, stream=True)
        streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        [called] = client.chat.completions.create(
            **request_fields | {"max_tokens": 200},
            tools=[weather],
            tool_choice="required",
            parallel_tool_calls=False,
        ).choices
        suggested = served.wait_for_output(r"Try, in another terminal: (curl .*)\n")[1]
        curl_response = json.loads(run_command(*shlex.split(suggested), "--noproxy", "*", cwd=home))

    assert "warning" not in startup_output.lower()
    assert curl_response["choices"][0]["message"]["content"]
    assert "Paris" in content
    assert streamed == content
    [call] = called.message.tool_calls
    assert (called.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    valid = [{"city": city, "days": days} for city in ("Oslo", "Paris") for days in range(1, 8)]
    assert json.loads(call.function.arguments) in valid


@pytest.mark.parametrize(
    ("flag", "scheme", "extra"),
    [("--otlp-traces-endpoint", "http", "[otel]"), ("--store", "redis", "[redis]")],
)
def test_flag_with_missing_extra_exits_with_extra_name(home, flag, scheme, extra):
    command = (home / "env/bin/turnwright", "serve", "--port", "0", flag, f"{scheme}://127.0.0.1:1")
    result = subprocess.run(
        command, env=build_clean_environment(), capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 2
    assert extra in result.stderr


def test_all_modules_import_without_test_dependencies(home):
    code = f"""
import importlib, importlib.util, pkgutil, turnwright
assert not any(map(importlib.util.find_spec, {NEVER_IMPORTED}))
for module in pkgutil.walk_packages(turnwright.__path__, "turnwright."):
    # Each of these needs an extra.
    if module.name not in ("turnwright.server.tracing", "turnwright.server.store.redis"):
        importlib.import_module(module.name)
print(turnwright.__path__[0])
"""
    package = home / run_command(home / "env/bin/python", "-c", code, cwd=home).strip()
    assert package.is_relative_to(home)
