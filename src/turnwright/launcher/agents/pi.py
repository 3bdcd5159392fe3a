"""pi 1.12: an extension, loaded for one run, registers the provider.

pi's only timeout is for an idle connection, which the server's heartbeats prevent.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from turnwright.launcher.agents.agent import PROVIDER, AgentEndpoint, AgentInvocation, AgentSpec


def _build_provider(endpoint: AgentEndpoint) -> dict[str, object]:
    model = {
        "id": endpoint.model,
        "name": endpoint.model,
        "reasoning": True,
        "thinkingLevelMap": {"off": "none"},
        "input": ["text"],
        "cost": dict.fromkeys(("input", "output", "cacheRead", "cacheWrite"), 0),
        "contextWindow": endpoint.context_length,
        "maxTokens": endpoint.max_output_tokens,
    }
    connection = {"baseUrl": f"{endpoint.url}/v1", "apiKey": endpoint.api_key, "api": "openai-completions"}
    return {**connection, "models": [model]}


def _format_config(endpoint: AgentEndpoint) -> str:
    return json.dumps({"providers": {PROVIDER: _build_provider(endpoint)}}, indent=2)


@contextmanager
def _configure_agent(endpoint: AgentEndpoint, directory: Path) -> Iterator[AgentInvocation]:
    # A name of its own, since pi applies the `models.json` entry of a permanent set-up over an extension's.
    name = f"{PROVIDER}-launch"
    path = directory / f"{PROVIDER}.js"
    provider = json.dumps(_build_provider(endpoint))
    path.write_text(f'export default (pi) => pi.registerProvider("{name}", {provider});\n')
    yield AgentInvocation(("--extension", str(path), "--provider", name, "--model", endpoint.model))


PI = AgentSpec(
    install_command="npm install -g @earendil-works/pi-coding-agent",
    min_context_length=8192,  # pi never uses the last 4,096 tokens
    config_path="~/.pi/agent/models.json",
    format_config=_format_config,
    configure=_configure_agent,
)
