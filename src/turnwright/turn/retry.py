"""The decision whether to retry, deliver or fail an attempt whose output has an error."""

from collections import Counter
from enum import Enum, auto
from typing import Literal

from msgspec import Struct

from turnwright.turn.result import AttemptResult, ForcedRetry, SingleRetry
from turnwright.types.events import FaultAction
from turnwright.types.settings import TurnSettings

_RetryCategory = Literal["error", "ambiguity"] | ForcedRetry | SingleRetry


class NextStep(Enum):
    """What the turn does after an attempt with an `OutputError`."""

    RETRY = auto()
    RESTORE_FALLBACK = auto()  # continue from an earlier attempt's well-formed output
    TRUNCATE = auto()  # deliver the valid output with the finish reason "length"
    DELIVER = auto()  # deliver the valid output
    FAIL = auto()


class RetryDecision(Struct, frozen=True):
    """The next step, and the action and token count of the fault that reports the error, if one does."""

    step: NextStep
    action: FaultAction | None = None
    discarded_tokens: int = 0


class RetryRules(Struct, frozen=True, kw_only=True):
    """The differences between the two modes' retry policies."""

    free_ambiguity_retries: int  # ambiguous output may be correct, so these do not count as `max_resumes`
    truncates_without_retry: bool  # the token limit reports "length" even if no retry was allowed anyway
    truncation_action: FaultAction | None  # None if `OutputProcessor.close` reports the truncation
    usable_output_action: FaultAction  # for an error that does not prevent delivery


TOKEN_MODE_RULES = RetryRules(
    free_ambiguity_retries=8,
    truncates_without_retry=True,
    truncation_action=None,
    usable_output_action="failed",
)
CHAT_MODE_RULES = RetryRules(
    free_ambiguity_retries=0,
    truncates_without_retry=False,
    truncation_action="withheld",
    usable_output_action="reported",
)


class RetryPolicy:
    """The retry limits and counts of one turn."""

    __slots__ = ("_counts", "_max_retries", "_rules")

    def __init__(self, settings: TurnSettings, rules: RetryRules) -> None:
        self._rules = rules
        self._max_retries = 0 if settings.resume == "off" else settings.max_resumes
        self._counts: Counter[_RetryCategory] = Counter()

    @property
    def can_retry(self) -> bool:
        """Whether the settings allow another retry for a model error."""
        return self._counts["error"] < self._max_retries

    def can_retry_once(self, category: SingleRetry) -> bool:
        """Return whether the turn's one retry of `category` is allowed and unused."""
        return self.can_retry and not self._counts[category]

    def record_retry(self, category: _RetryCategory) -> None:
        self._counts[category] += 1

    def decide_next_step(self, result: AttemptResult) -> RetryDecision:
        """Return the decision for `result`, whose outcome is an `OutputError`, and count it if it retries."""
        rules, category = self._rules, self._classify_retry(result)
        if result.single_retry == "repetition" and (result.is_out_of_tokens or not category):
            step = NextStep.RESTORE_FALLBACK if result.has_fallback else NextStep.TRUNCATE
            return RetryDecision(step, "cancelled", result.discarded_tokens)
        if result.is_out_of_tokens and (category or rules.truncates_without_retry):
            return RetryDecision(NextStep.TRUNCATE, rules.truncation_action, result.discarded_tokens)
        if category:
            self.record_retry(category)
            action: FaultAction = "forced" if category == result.forced_retry else "resumed"
            return RetryDecision(NextStep.RETRY, action, result.discarded_tokens)
        if result.has_fallback:
            return RetryDecision(NextStep.RESTORE_FALLBACK)
        if result.failure is None:
            return RetryDecision(NextStep.DELIVER, rules.usable_output_action)
        if result.has_valid_calls:
            return RetryDecision(NextStep.DELIVER, "withheld", result.omitted_tokens)
        return RetryDecision(NextStep.FAIL, "failed", result.omitted_tokens)

    def _classify_retry(self, result: AttemptResult) -> _RetryCategory | None:
        """Return the limit that a retry of `result` counts against, or None if no retry is allowed."""
        if not result.is_retryable:
            return None
        if result.forced_retry and not self._counts[result.forced_retry]:
            return result.forced_retry
        if result.single_retry:
            return result.single_retry if self.can_retry_once(result.single_retry) else None
        if not self.can_retry:
            return None
        if result.has_new_ambiguity and self._counts["ambiguity"] < self._rules.free_ambiguity_retries:
            return "ambiguity"
        return "error"
