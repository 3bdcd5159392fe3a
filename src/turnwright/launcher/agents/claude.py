"""Claude Code 2.1: `--settings` is merged over the user's and the project's settings files."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from turnwright.launcher.agents.agent import AgentEndpoint, AgentInvocation, AgentSpec

_MODEL_VARIABLES = (
    "ANTHROPIC_MODEL",
    *(f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in ("FABLE", "OPUS", "SONNET", "HAIKU")),
)
# Each would send requests elsewhere than ANTHROPIC_BASE_URL, or add a real credential to them.
_CLEARED_VARIABLES = (
    "ANTHROPIC_API_KEY",
    "ANTHROPIC_CUSTOM_HEADERS",
    "ANTHROPIC_UNIX_SOCKET",
    "CLAUDE_CODE_OAUTH_TOKEN",
    "CLAUDE_CODE_USE_ANTHROPIC_AWS",
    "CLAUDE_CODE_USE_ANTHROPIC_GOOGLE_CLOUD",
    "CLAUDE_CODE_USE_BEDROCK",
    "CLAUDE_CODE_USE_FOUNDRY",
    "CLAUDE_CODE_USE_GATEWAY",
    "CLAUDE_CODE_USE_MANTLE",
    "CLAUDE_CODE_USE_VERTEX",
)
# This tool runs on Anthropic's servers.
_PERMISSIONS = {"deny": ["WebSearch"]}


def _build_variables(endpoint: AgentEndpoint) -> dict[str, str]:
    return {
        "ANTHROPIC_BASE_URL": endpoint.url,
        "ANTHROPIC_AUTH_TOKEN": endpoint.api_key,
        **dict.fromkeys(_MODEL_VARIABLES, endpoint.model),
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(endpoint.context_length),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(endpoint.max_output_tokens),
        "API_TIMEOUT_MS": str(endpoint.timeout * 1000),
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS": str(endpoint.timeout * 1000),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }


def _format_config(endpoint: AgentEndpoint) -> str:
    return json.dumps({"env": _build_variables(endpoint), "permissions": _PERMISSIONS}, indent=2)


@contextmanager
def _configure_agent(endpoint: AgentEndpoint, directory: Path) -> Iterator[AgentInvocation]:
    # The `env` of the user's settings overrides the environment, so the variables go in both.
    variables = dict.fromkeys(_CLEARED_VARIABLES, "") | _build_variables(endpoint)
    path = directory / "settings.json"
    path.write_text(json.dumps({"env": variables, "permissions": _PERMISSIONS, "apiKeyHelper": ""}))
    yield AgentInvocation(("--settings", str(path)), variables)


CLAUDE = AgentSpec(
    install_command="npm install -g @anthropic-ai/claude-code",
    min_context_length=40_960,  # at 32,768, its own prompt already triggers compaction
    config_path="~/.claude/settings.json",
    format_config=_format_config,
    configure=_configure_agent,
)
