"""The result of an attempt, in the form that `RetryPolicy` reads in both modes."""

from typing import Literal

from msgspec import Struct

from turnwright.types.events import TurnFailure

FinishReason = Literal["stop", "length", "tool_calls"]
# Retries that enforce the request, and so are not the model's error: the thinking budget, or a required call.
ForcedRetry = Literal["budget", "required_call"]
# Errors that get one retry per turn. A stall is an empty output, or a lead-in without its tool call.
SingleRetry = Literal["stall", "repetition"]


class OutputError(Struct, frozen=True, kw_only=True):
    """The reason why an attempt's output cannot be delivered. `kind` and `detail` become a `Fault`."""

    kind: str
    detail: str
    ambiguities: tuple[str, ...] = ()  # set if the output may be correct; accepted if a retry repeats them

    @property
    def is_well_formed(self) -> bool:
        """Whether the output is delivered as generated unless a retry replaces it."""
        return False


EMPTY_OUTPUT = OutputError(kind="empty-reply", detail="the turn ended with no answer and no call")


class AttemptResult(Struct, frozen=True):
    """How an attempt ended. The other fields apply only if `outcome` is an `OutputError`.

    If `outcome` is a finish reason, the attempt has already added its output to the `EventBuffer`.
    """

    outcome: FinishReason | TurnFailure | OutputError
    is_retryable: bool = False
    is_out_of_tokens: bool = False  # no tokens remain for a retry
    forced_retry: ForcedRetry | None = None
    single_retry: SingleRetry | None = None
    has_new_ambiguity: bool = False
    discarded_tokens: int = 0  # the number that a retry discards
    # The remaining fields describe the options without a retry.
    has_fallback: bool = False  # an earlier attempt's well-formed output can be restored
    has_valid_calls: bool = False  # complete tool calls can be delivered without the invalid one
    failure: TurnFailure | None = None  # None if the output is usable despite the error
    omitted_tokens: int = 0  # the number that are reported as not delivered
