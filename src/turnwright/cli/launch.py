"""The `turnwright launch` command."""

import argparse
import os
import shlex
import shutil
import sys
from dataclasses import replace
from pathlib import Path

from turnwright.backends.model_config import ModelConfig
from turnwright.cli import serve
from turnwright.cli.flags import CliFlag, Commands, add_flags, make_text_type
from turnwright.cli.inspector_token import read_inspector_options
from turnwright.cli.terminal import escape_for_terminal
from turnwright.launcher.agents import AGENTS
from turnwright.launcher.agents.agent import API_KEY_VARIABLE, AgentEndpoint
from turnwright.server.options import InspectorOptions, ServerOptions
from turnwright.types.errors import SetupError

_MODEL = CliFlag(
    "model", make_text_type("MODEL"), "a GGUF, a hub id or a checkpoint (default: look for a running engine)"
)
_SERVE_URL = "http://127.0.0.1:8000"
_PLACEHOLDER_KEY = "my-key"


def add_parser(subparsers: Commands) -> None:
    parser = subparsers.add_parser(
        "launch",
        help="run a coding agent on a model, without changing the agent's settings",
        usage="%(prog)s AGENT [MODEL] [--engine [KIND=]URL] [flags] [-- AGENT_ARGUMENTS]",
        description="Start a private server, run the agent against it, and return the agent's exit status.",
    )
    parser.add_argument("agent", choices=AGENTS, metavar="AGENT", help=", ".join(AGENTS))
    parser.add_argument(
        "--print-config", action="store_true", help="print the agent's settings for `serve`, and exit"
    )
    parser.add_argument("--log-file", type=Path, metavar="FILE", help="append the server's log to FILE")
    for title in serve.MODEL_GROUPS:
        add_flags(parser, title, [_MODEL if flag.name == "model" else flag for flag in serve.FLAGS[title]])
    add_flags(parser, "records", [flag for flag in serve.FLAGS["records"] if flag.name == "--capture"])
    parser.set_defaults(run=run_command)


def run_command(arguments: argparse.Namespace) -> int:
    import uvloop

    from turnwright.backends.managed.engines import ManagedEngines
    from turnwright.server.logs import output, start_logging

    agent = AGENTS[arguments.agent]
    if not arguments.print_config and not shutil.which(arguments.agent):
        raise SetupError(f"{arguments.agent} is not on PATH. Install it with `{agent.install_command}`.")
    selected_model = None
    if not (arguments.model or arguments.engine):
        arguments.engine, selected_model = _choose_engine(arguments.agent)
        # The variable may hold a hosted service's key, and any program can listen on a default port.
        if "engine_api_key" not in arguments.given:
            arguments.engine_api_key = None
    model_config, inspector = serve.read_model_config(arguments), read_inspector_options()
    if model_config.settings.context and model_config.settings.context < agent.min_context_length:
        raise _build_context_error(arguments.agent, model_config.settings.context, "Raise --max-model-len")
    # An engine's metrics directory would mix its counts with ours.
    os.environ.pop("PROMETHEUS_MULTIPROC_DIR", None)
    start_logging(as_json=False, level="warning")
    try:
        with ManagedEngines(agent.min_context_length) as engines:
            [model_config] = engines.start([model_config])
            return uvloop.run(_run_session(arguments, model_config, selected_model, inspector))
    finally:
        output.flush()


async def _run_session(
    arguments: argparse.Namespace,
    model_config: ModelConfig,
    selected_model: str | None,
    inspector: InspectorOptions | None,
) -> int:
    from turnwright.launcher.server import run_private_server, summarize_turns
    from turnwright.launcher.session import run_agent
    from turnwright.server.capture_writer import create_capture_directory
    from turnwright.server.logs import redirect_logging

    name, agent = arguments.agent, AGENTS[arguments.agent]
    capture = None if arguments.capture == Path("off") else arguments.capture
    if capture:
        create_capture_directory(capture)
    options = ServerOptions(capture=capture, inspector=inspector)
    async with run_private_server(model_config, selected_model, options) as (endpoint, warnings):
        for warning in warnings:
            _print_message(f"warning: {warning}")
        if endpoint.context_length < agent.min_context_length:
            raise _build_context_error(name, endpoint.context_length, _describe_context_flag(arguments))
        if arguments.print_config:
            _print_config(name, endpoint)
            return 0
        if inspector:
            _print_message(f"inspector at {inspector.format_url(endpoint.url)}")
        redirect_logging(arguments.log_file)
        status = await run_agent(agent, name, arguments.agent_arguments, endpoint)
        _print_message(await summarize_turns(endpoint))
        return status


def _choose_engine(agent_name: str) -> tuple[str, str]:
    """Return the URL of a running engine and one of its models. Ask the user if there are several."""
    import asyncio

    from turnwright.launcher.discovery import DEFAULT_PORTS, find_engines

    engines = asyncio.run(find_engines(DEFAULT_PORTS))
    choices = [(engine, model) for engine in engines for model in engine.models]
    if not choices:
        ports = ", ".join(f"{name} on {port}" for name, port in DEFAULT_PORTS.items())
        raise SetupError(
            f"No engine with a model responds on this machine ({ports}). Name a GGUF, as in "
            f"`turnwright launch {agent_name} model.gguf`, or pass --engine URL."
        )
    labels = [
        escape_for_terminal(f"{model} at {engine.url} ({engine.name}'s port)") for engine, model in choices
    ]
    if sys.stdin.isatty():
        index = _prompt_for_index(labels)
    elif len(choices) == 1:
        index = 0
        _print_message(f"using {labels[0]}")
    else:
        error = SetupError("Several models are available, and stdin is not a terminal. Choose one:")
        for engine, model in choices:
            model_arguments = [model] if len(engine.models) > 1 else []
            error.add_note(
                shlex.join(["turnwright", "launch", agent_name, *model_arguments, "--engine", engine.url])
            )
        raise error
    engine, model = choices[index]
    return engine.url, model


def _prompt_for_index(labels: list[str]) -> int:
    from rich.console import Console
    from rich.prompt import IntPrompt

    numbers = [str(number) for number in range(1, len(labels) + 1)]
    for number, label in zip(numbers, labels, strict=True):
        print(f"{number:>3}. {label}", file=sys.stderr)
    try:
        console = Console(stderr=True)
        return IntPrompt.ask("Model", console=console, choices=numbers, show_choices=False, default=1) - 1
    except EOFError:
        raise SetupError("No model was chosen.") from None


def _describe_context_flag(arguments: argparse.Namespace) -> str:
    length = AGENTS[arguments.agent].min_context_length
    if not arguments.engine:
        return (
            f"Pass --max-model-len {length}, without a lower -c or an -np in --engine-args. It cannot "
            "exceed the length that the model was trained for"
        )
    return (
        f"Restart the engine with more: `llama-server -c {length} -np 1`, `vllm serve --max-model-len "
        f"{length}`, `OLLAMA_CONTEXT_LENGTH={length} ollama serve` or `lms load --context-length {length}`"
    )


def _build_context_error(agent_name: str, context_length: int, remedy: str) -> SetupError:
    minimum = AGENTS[agent_name].min_context_length
    return SetupError(
        f"The context is {context_length} tokens, and {agent_name} needs at least {minimum}. {remedy}."
    )


def _print_config(agent_name: str, endpoint: AgentEndpoint) -> None:
    agent = AGENTS[agent_name]
    _print_message(
        f"Merge this into {agent.config_path}. It expects `turnwright serve` at {_SERVE_URL}, with the "
        f"same model and flags. If that has a key, replace {_PLACEHOLDER_KEY}. "
        f"Codex needs {API_KEY_VARIABLE} set, to any value if there is no key."
    )
    print(agent.format_config(replace(endpoint, url=_SERVE_URL, api_key=_PLACEHOLDER_KEY)))


def _print_message(message: str) -> None:
    print("turnwright:", escape_for_terminal(message), file=sys.stderr, flush=True)
