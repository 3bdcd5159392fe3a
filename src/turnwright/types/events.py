"""The events that a turn emits. An emitted event is never retracted.

Reasoning, content and tool calls usually come in that order, but may alternate. Tool calls never overlap. A
tool call without a `CallEnd` is truncated or invalid, and must be omitted or left unclosed.
"""

from typing import Literal

from msgspec import Struct, field

from turnwright.types.errors import EngineError, EngineErrorKind

FaultAction = Literal[
    "repaired",
    "resumed",
    "forced",
    "forwarded",
    "dropped",
    "withheld",
    "cancelled",
    "loosened",
    "reported",
    "failed",
]

# These kinds describe a request or an endpoint, not an error in the output, and occur in healthy traffic.
_NOTICE_KINDS = frozenset((
    "ignored-field", "skipped-tool", "skipped-input", "reasoning-replay", "unchecked-schema", "refused-field",
    "usage",
))  # fmt: skip


class Fault(Struct, frozen=True):
    kind: str  # one of the kinds in docs/faults.md
    action: FaultAction
    detail: str  # may name a tool or a key, never a value; not for logs
    token_index: int = 0
    discarded_tokens: int = 0

    @property
    def is_notice(self) -> bool:
        return self.kind in _NOTICE_KINDS


class Usage(Struct, frozen=True):
    prompt_tokens: int
    completion_tokens: int  # reasoning and discarded tokens included
    cached_tokens: int = 0
    reasoning_tokens: int = 0


FailureCode = Literal[
    "invalid_tool_call",
    "invalid_response_format",
    "engine_unavailable",
    "engine_overloaded",
    "engine_timeout",
    "engine_error",
    "context_length_exceeded",
]
_ENGINE_FAILURES: dict[EngineErrorKind, FailureCode] = {
    "unavailable": "engine_unavailable",
    "overloaded": "engine_overloaded",
    "timeout": "engine_timeout",
    "overflow": "context_length_exceeded",
    "grammar": "engine_error",
    "rejected": "engine_error",
}


class EndpointErrorDetails(Struct, frozen=True):
    """The HTTP status, `code` and `param` of a chat endpoint's error, which are forwarded to the client."""

    status: int
    code: str | None = None
    param: str | None = None


class TurnFailure(Struct, frozen=True, omit_defaults=True):
    """The error code and message of a turn that produced no usable output."""

    code: FailureCode
    message: str
    endpoint: EndpointErrorDetails | None = None
    retry_after: str | None = None  # the Retry-After header of the engine or the endpoint

    @classmethod
    def from_engine_error(cls, error: EngineError) -> TurnFailure:
        return cls(_ENGINE_FAILURES[error.error_kind], str(error), retry_after=error.retry_after)

    @classmethod
    def from_invalid_output(cls, code: FailureCode, detail: str) -> TurnFailure:
        is_call = code == "invalid_tool_call"
        description = (
            " did not produce a valid tool call" if is_call else "'s answer does not fit response_format"
        )
        return cls(code, f"The model{description} ({detail}). Retry the request.")


class Reasoning(Struct, frozen=True):
    text: str


class Content(Struct, frozen=True):
    text: str


class CallStart(Struct, frozen=True):
    index: int
    id: str
    name: str


class CallArguments(Struct, frozen=True):
    index: int
    text: str


class CallEnd(Struct, frozen=True):
    index: int


class DecodedLogprob(Struct, frozen=True):
    data: bytes
    logprob: float
    top: tuple[DecodedLogprob, ...] = ()


class Logprobs(Struct, frozen=True):
    """The logprobs of the tokens in the preceding `Content` event."""

    tokens: tuple[DecodedLogprob, ...]


class Finish(Struct, frozen=True):
    """The last event of every turn. `failure` is set if and only if `reason` is "error"."""

    reason: Literal["stop", "length", "tool_calls", "error"]
    usage: Usage
    faults: tuple[Fault, ...] = ()
    stop_string: str | None = None
    failure: TurnFailure | None = None
    filled_context: bool = False  # "length" was caused by the context length, not by `max_tokens`
    # These three are set for `return_token_ids`. The ids follow the prompt's, and exclude discarded ids.
    token_ids: tuple[int, ...] | None = None
    written_token_indices: tuple[int, ...] = ()  # the indices of ids that were injected, not sampled
    logprobs: tuple[DecodedLogprob, ...] | None = None  # one for each id
    retry_prompt_tokens: int = 0  # that a chat endpoint counted for retries, in addition to `usage`
    # If set, the text to keep in the history. The emitted text also has a loop or a discarded attempt.
    kept_reasoning: str | None = None
    kept_content: str | None = None


Event = Reasoning | Content | CallStart | CallArguments | CallEnd | Logprobs | Finish


class ToolCallDelta(Struct, frozen=True, omit_defaults=True):
    index: int | None = None
    id: str = ""
    name: str = ""
    arguments: str = ""


class ChatDelta(Struct, frozen=True, omit_defaults=True):
    """One chunk of a streamed response. A non-streaming response is a single delta."""

    reasoning: str = ""
    content: str = ""
    calls: tuple[ToolCallDelta, ...] = ()
    logprobs: tuple[DecodedLogprob, ...] = field(name="scores", default=())  # the key in stored captures
    finish_reason: str | None = None
    usage: Usage | None = None
