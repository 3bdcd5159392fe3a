"""Codex 0.182: each `-c KEY=VALUE` overrides one key of the user's `config.toml`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from turnwright.launcher.agents.agent import (
    API_KEY_VARIABLE,
    PROVIDER,
    AgentEndpoint,
    AgentInvocation,
    AgentSpec,
)


def _list_assignments(endpoint: AgentEndpoint) -> list[str]:
    provider = {
        "name": "Turnwright",
        "base_url": f"{endpoint.url}/v1",
        "env_key": API_KEY_VARIABLE,
        "stream_idle_timeout_ms": endpoint.timeout * 1000,
    }
    settings = {
        "model": endpoint.model,
        "model_provider": PROVIDER,
        "model_context_window": endpoint.context_length,
        "show_raw_agent_reasoning": True,
        "web_search": "disabled",  # it runs on OpenAI's servers
        **{f"model_providers.{PROVIDER}.{key}": value for key, value in provider.items()},
    }
    # A JSON scalar is valid TOML, except for escaped surrogate pairs.
    return [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in settings.items()]


@contextmanager
def _configure_agent(endpoint: AgentEndpoint, _: Path) -> Iterator[AgentInvocation]:
    overrides = [argument for assignment in _list_assignments(endpoint) for argument in ("-c", assignment)]
    # The shared background server would outlive us, and has another environment.
    yield AgentInvocation(["--no-daemon", *overrides])


CODEX = AgentSpec(
    install_command="npm install -g @openai/codex",
    min_context_length=16_384,
    config_path="~/.codex/config.toml, above its first table",
    format_config=lambda endpoint: "\n".join(_list_assignments(endpoint)),
    configure=_configure_agent,
)
