"""OpenCode 1.19: `OPENCODE_CONFIG_CONTENT` is merged over the user's and the project's config files."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from turnwright.launcher.agents.agent import PROVIDER, AgentEndpoint, AgentInvocation, AgentSpec

# The user's config may give each of these a model of its own, from a provider that is now disabled.
_BUILT_IN_AGENTS = ("build", "plan", "general", "explore", "compaction", "summary", "title")


def _build_config(endpoint: AgentEndpoint) -> dict[str, object]:
    model = f"{PROVIDER}/{endpoint.model}"
    limit = {"context": endpoint.context_length, "output": endpoint.max_output_tokens}
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{endpoint.url}/v1", "apiKey": endpoint.api_key, "timeout": False},
        "models": {endpoint.model: {"limit": limit}},
    }
    return {
        "model": model,
        "small_model": model,
        "enabled_providers": [PROVIDER],
        "provider": {PROVIDER: provider},
    }


@contextmanager
def _configure_agent(endpoint: AgentEndpoint, _: Path) -> Iterator[AgentInvocation]:
    config = _build_config(endpoint)
    config["agent"] = {name: {"model": config["model"]} for name in _BUILT_IN_AGENTS}
    yield AgentInvocation(environment={"OPENCODE_CONFIG_CONTENT": json.dumps(config)})


OPENCODE = AgentSpec(
    install_command="npm install -g opencode-ai",
    min_context_length=16_384,
    config_path="~/.config/opencode/opencode.json",
    format_config=lambda endpoint: json.dumps(_build_config(endpoint), indent=2),
    configure=_configure_agent,
)
