"""Types that describe the server's endpoint and how to configure a coding agent for it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path

PROVIDER = "turnwright"
API_KEY_VARIABLE = "TURNWRIGHT_API_KEY"
_MAX_OUTPUT_TOKENS = 32_000


@dataclass(frozen=True, slots=True)
class AgentEndpoint:
    url: str  # without /v1
    api_key: str
    model: str
    context_length: int
    timeout: int  # in seconds, for the first token

    @property
    def max_output_tokens(self) -> int:
        """Agents subtract this from the context length to decide when to compact."""
        return min(_MAX_OUTPUT_TOKENS, self.context_length // 4)


@dataclass(frozen=True, slots=True)
class AgentInvocation:
    arguments: Sequence[str] = ()  # they precede the user's, and never hold the key
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True, kw_only=True)
class AgentSpec:
    install_command: str
    min_context_length: int
    config_path: str  # where the text from `format_config` belongs
    format_config: Callable[[AgentEndpoint], str]
    # Takes a private temporary directory. The agent runs inside the returned context.
    configure: Callable[[AgentEndpoint, Path], AbstractContextManager[AgentInvocation]]
