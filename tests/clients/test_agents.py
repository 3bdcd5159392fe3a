"""The real agents on a scripted engine, through `launch` or with `--print-config`'s settings. Opt-in."""

import re
import sys
from contextlib import contextmanager

import pytest

from tests.clients.agents import (
    USER_INSTRUCTION,
    AgentWorkspace,
    ClaudeCodeDriver,
    CodexCatalogDriver,
    CodexDriver,
    HermesDriver,
    OpenCodeDriver,
    PiDriver,
)
from tests.clients.sessions import FAMILIES, KEY, ScriptedSession, build_outputs, require_program
from tests.doctor.http_server import serve_http
from tests.support.checkpoints import get_checkpoint_directory
from tests.support.fake_engines import FakeEngine
from tests.support.scripted import LENGTH
from tests.support.serving import serve_in_thread
from tests.support.turns import get_model
from turnwright.launcher.agents import AGENTS
from turnwright.launcher.agents.agent import AgentEndpoint
from turnwright.types.errors import EngineError


@pytest.fixture(
    params=[ClaudeCodeDriver, CodexDriver, CodexCatalogDriver, HermesDriver, OpenCodeDriver, PiDriver]
)
def agent(request):
    require_program(request.param.variable)
    return request.param()


@pytest.fixture
def workspace(tmp_path):
    return AgentWorkspace(tmp_path)


@contextmanager
def mock_hosted_service():
    """Yield the URL of a server that rejects everything, and the paths of its POST requests.

    It is also the agent's proxy, since no switch stops some downloads.
    """
    paths = []

    def reject_request(handler, body):
        paths.extend([handler.path] if handler.command == "POST" else [])
        return 400, {"error": {"message": "This is the hosted service."}}

    with serve_http(reject_request) as url:
        yield url, paths


def run_on_engine(agent, workspace, family, engine):
    """Run `agent` with its printed config against a server on `engine`, and return the finished process."""
    with serve_in_thread(get_model(family), engine, api_key=KEY) as url, mock_hosted_service() as (proxy, _):
        config = AGENTS[agent.name].format_config(AgentEndpoint(url, KEY, "mimo-v2.6", 262_144, 7200))
        workspace.write_files(agent.build_files(config))
        variables = {"TURNWRIGHT_API_KEY": KEY, "HTTPS_PROXY": proxy, "NO_PROXY": "127.0.0.1"}
        return workspace.run(agent, [agent.name, *agent.arguments], variables)


def run_with_config(agent, workspace, family, script, expected_output="All done."):
    engine = ScriptedSession(family, get_model(family).vocabulary, script, agent.marker)
    result = run_on_engine(agent, workspace, family, engine)
    assert re.search(expected_output, result.stdout + result.stderr)
    return engine


def test_launch_edits_file_at_minimum_context_despite_hosted_settings(agent, workspace):
    vocabulary = get_model("mimo-v2.6").vocabulary
    script, prompts = build_outputs("mimo-v2.6", agent.build_steps(workspace)), []

    def generate_output(request):
        if agent.marker not in (prompt := vocabulary.decode(request.ids)):
            return script[-1]
        prompts.append(prompt)
        return script[min(len(prompts), len(script)) - 1]

    context = AGENTS[agent.name].min_context_length
    with (
        FakeEngine("vllm", vocabulary, generate_output, context=context) as engine,
        mock_hosted_service() as hosted,
    ):
        url, hosted_paths = hosted
        files = agent.build_files(agent.build_hosted_config(url)) | {
            agent.instructions_path: USER_INSTRUCTION
        }
        workspace.write_files(files)
        variables = dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), "hosted-key")
        variables |= dict.fromkeys(
            ("OPENAI_BASE_URL", "ANTHROPIC_BASE_URL", "HTTP_PROXY", "HTTPS_PROXY"), url
        )
        command = [
            sys.executable,
            "-m",
            "turnwright",
            "launch",
            agent.name,
            get_checkpoint_directory("mimo-v2.6"),
        ]
        flags = ["--engine", engine.spec, "--served-model-name", "mimo-v2.6"]
        result = workspace.run(agent, [*command, *flags, "--", *agent.arguments], variables)
    prompt_lengths = [len(request.ids) for request in engine.recorded_requests]
    print(f"\n{agent.name}: prompt tokens {prompt_lengths}\n{result.stderr}")
    assert result.returncode == 0, result.stdout
    assert workspace.note.read_text() == "hello world\n"
    assert result.stderr.endswith(
        f"turnwright: {len(engine.recorded_requests)} turns, 0 repairs, 0 resumes\n"
    )
    assert hosted_paths == []
    assert USER_INSTRUCTION in prompts[0]
    assert "Thought 0." in prompts[-1]
    assert {name: (workspace.home / name).read_text() for name in files} == files


@pytest.mark.parametrize("family", FAMILIES)
def test_agent_with_printed_config_reads_and_edits_file(agent, workspace, family):
    engine = run_with_config(agent, workspace, family, build_outputs(family, agent.build_steps(workspace)))
    assert workspace.note.read_text() == "hello world\n"
    assert "helo wrld" in engine.turns[1].text
    assert all(f"Thought {turn}." in engine.turns[2].text for turn in (0, 1))
    print(f"\n{type(agent).__name__} on {family}: (reused, of) {engine.measure_prefix_reuse()}")
    engine.assert_prompts_extend_prefix()


@pytest.mark.parametrize("cause", [LENGTH, EngineError("rejected", "It broke.")], ids=["limit", "failure"])
def test_agent_does_not_run_truncated_tool_call(agent, workspace, cause):
    complete, done = build_outputs("mimo-v2.6", [[agent.build_long_call(workspace)]])
    # Codex ends its turn at the limit, and pi at a failure. The others send another request.
    expected_output = "All done|It broke" if agent.name == "pi" else "All done|max_output_tokens"
    run_with_config(agent, workspace, "mimo-v2.6", [[complete[:-200], cause], done], expected_output)
    assert not (workspace.project / "new.txt").exists()


@pytest.mark.parametrize("family", ["mimo-v2.6", "kimi-k3"])
def test_claude_code_deferred_tool_keeps_prompt_prefix(workspace, family):
    script = build_outputs(family, [[("ToolSearch", {"query": "select:NotebookEdit", "max_results": 1})]])
    engine = run_with_config(ClaudeCodeDriver(), workspace, family, script)
    assert ["notebook_path" in turn.text for turn in engine.turns] == [False, True]
    engine.assert_prompts_extend_prefix()


def test_claude_code_compacts_after_context_overflow(workspace):
    agent = ClaudeCodeDriver()
    *steps, done = build_outputs("mimo-v2.6", agent.build_steps(workspace))
    script = [*steps, [EngineError("overflow", "Too long.")], "</think><summary>zebra-41</summary>", done]
    engine = run_with_config(agent, workspace, "mimo-v2.6", script)
    assert "zebra-41" in engine.turns[-1].text
    assert "Thought 0." not in engine.turns[-1].text
