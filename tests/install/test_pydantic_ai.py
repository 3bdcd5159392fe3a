"""An end-to-end test of the wheel, a SmolLM3-3B GGUF, llama-server and unmodified pydantic-ai."""

import json
import os
import subprocess
import sys

import pytest
from uv import find_uv_bin

from tests.support.data import ROOT
from tests.support.real_engines import LlamaServer
from tests.support.serving import build_clean_environment, run_serve_command

AGENT = '''
import json, sys
from pydantic_ai import Agent, ModelRetry
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

agent = Agent(OpenAIChatModel("any", provider=OpenAIProvider(base_url=sys.argv[1], api_key="none")))

@agent.tool_plain
def find_user(name: str) -> dict:
    """Find the id of the user with this name."""
    return {"name": name, "user_id": 4172 if name == "Ada" else None}

@agent.tool_plain
def get_balance(user_id: int) -> dict:
    """Get the balance of a user, by the id that find_user gave."""
    if user_id != 4172:
        raise ModelRetry("Unknown id. Call get_balance with the user_id that find_user gave.")
    return {"user_id": user_id, "balance": "93 euros"}

result = agent.run_sync("Find the user named Ada, and tell me her balance.")
parts = [part for message in result.all_messages() for part in message.parts]
calls = [[part.tool_name, part.args_as_dict()] for part in parts if part.part_kind == "tool-call"]
print(json.dumps({"calls": calls, "answer": result.output}))
'''
NO_TELEMETRY = {"DO_NOT_TRACK": "1", "PYDANTIC_AI_NO_VERSION_CHECK": "1", "LOGFIRE_SEND_TO_LOGFIRE": "false"}


@pytest.fixture(scope="module")
def gguf():
    return os.environ.get("TURNWRIGHT_SMOLLM3_GGUF") or pytest.skip("opt-in: set TURNWRIGHT_SMOLLM3_GGUF")


@pytest.fixture(scope="module")
def bin_directory(gguf, tmp_path_factory):
    directory, uv = tmp_path_factory.mktemp("home"), find_uv_bin()
    subprocess.run(
        [uv, "build", "--wheel", "--python", sys.executable, "--out-dir", directory, ROOT], check=True
    )
    subprocess.run([uv, "venv", "--python", sys.executable, directory / "env"], check=True)
    wheel = next(directory.glob("*.whl"))
    subprocess.run([uv, "pip", "install", "--python", directory / "env", wheel, "pydantic-ai"], check=True)
    return directory / "env/bin"


def test_pydantic_ai_agent_completes_two_dependent_tool_calls(gguf, bin_directory, tmp_path):
    offline_variables = NO_TELEMETRY | {
        "PYTHONPATH": "",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_CACHE": str(tmp_path),
    }
    flags = ["--defaults", '{"reasoning_effort": "none"}']
    with (
        LlamaServer(gguf, slots=1) as engine,
        run_serve_command(
            "--engine", engine.url, *flags, command=[bin_directory / "turnwright"], env=offline_variables
        ) as served,
    ):
        command = [bin_directory / "python", "-c", AGENT, f"{served.url}/v1"]
        result = subprocess.run(
            command, env=build_clean_environment(**offline_variables), capture_output=True, text=True
        )
        print(served.read_process_output(), result.stdout, result.stderr)
    outcome = json.loads(result.stdout)
    assert ["find_user", {"name": "Ada"}] in outcome["calls"]
    assert ["get_balance", {"user_id": 4172}] in outcome["calls"]
    assert "93" in outcome["answer"]
