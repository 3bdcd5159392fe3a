"""The state machine of one assistant turn, in token mode and in chat mode."""

from enum import Enum, auto
from typing import Any

from turnwright.turn.attempt import Attempt, AttemptFactory
from turnwright.turn.result import AttemptResult, FinishReason, OutputError
from turnwright.turn.retry import NextStep
from turnwright.types.errors import EngineError
from turnwright.types.events import Event, Finish, TurnFailure, Usage


class Phase(Enum):
    QUEUED = auto()  # `Turn.attempt` is ready to start
    RUNNING = auto()
    FINISHED = auto()


class Turn[AttemptT: Attempt[Any]]:
    """A sequence of attempts that ends with one `Finish` event.

    A driver runs it like this, and forwards the events that each call returns:

        while attempt := turn.start_attempt():
            attempt.feed(...)    for each chunk of the response to `attempt.request`, while `wants_tokens`
            turn.end(finish)     or `recover`, `fail` or `abort`, if the engine failed
        turn.take_events()
    """

    __slots__ = ("_factory", "_phase", "_state", "attempt", "attempts", "settings")

    def __init__(self, factory: AttemptFactory[AttemptT]) -> None:
        self._factory, self._state = factory, factory.state
        self.settings = factory.state.settings
        self.attempts: list[AttemptT] = []  # those that have started
        self._phase = Phase.QUEUED
        self._queue_attempt(factory.create_first())

    def start_attempt(self) -> AttemptT | None:
        """Start the queued attempt and return it. Return None if there is none, as after the `Finish`."""
        if self._phase is not Phase.QUEUED:
            return None
        self._phase, attempt = Phase.RUNNING, self.attempt
        if self.attempts:
            attempt.is_first, attempt.is_resume = False, not self.attempts[-1].engine_failed
        self.attempts.append(attempt)
        self._state.attempt_count += 1
        return attempt

    def end(self, finish: object) -> list[Event]:
        """End the attempt, then finish the turn or queue a retry. See `Attempt.end` for `finish`."""
        self._apply_result(self.attempt.end(finish))
        return self.take_events()

    def recover(self, error: EngineError) -> list[Event]:
        """Queue an attempt that continues from the received output, after the transient `error`."""
        if not self.attempt.needs_engine:
            return self.end(None)
        self._queue_attempt(self._factory.create_recovery(self.attempt, error))
        return self.take_events()

    def fail(self, error: EngineError) -> list[Event]:
        """End the attempt after the permanent `error`. Incomplete output is not repaired or delivered."""
        if not self.attempt.needs_engine:
            return self.end(None)
        self._apply_result(self.attempt.fail(error))
        return self.take_events()

    def abort(self, failure: TurnFailure) -> list[Event]:
        """End the attempt with `failure`. This finishes the turn, unless only a retry was rejected."""
        self._apply_result(self.attempt.abort(failure))
        return self.take_events()

    def take_events(self) -> list[Event]:
        """Return and clear the buffered events. A turn can finish before its first attempt starts."""
        return self._state.events.take_events()

    def get_usage(self) -> Usage:
        """Return the tokens that all attempts have generated so far, and those of one prompt.

        Agents compact their history by `prompt_tokens`, so it must not grow with the number of attempts.
        """
        attempts = sorted(self.attempts or [self.attempt], key=lambda attempt: attempt.is_usage_estimated)
        usages = [attempt.get_usage() for attempt in attempts]
        prompt_usage = next((usage for usage in usages if usage.prompt_tokens), usages[0])
        return Usage(
            prompt_usage.prompt_tokens,
            sum(usage.completion_tokens for usage in usages),
            prompt_usage.cached_tokens,
            sum(usage.reasoning_tokens for usage in usages),
        )

    def _queue_attempt(self, attempt: AttemptT) -> None:
        self.attempt, self._phase = attempt, Phase.QUEUED
        if attempt.early_result:
            self._apply_result(attempt.early_result)

    def _apply_result(self, result: AttemptResult) -> None:
        """Finish the turn, or take the step that the retry policy chooses for the error in `result`."""
        attempt, error, faults = self.attempt, result.outcome, self._state.faults
        if not isinstance(error, OutputError):
            return self._finish_turn(error)
        decision = self._state.retry_policy.decide_next_step(result)
        if decision.action:
            faults.add(error.kind, decision.action, error.detail, decision.discarded_tokens)
        match decision.step:
            case NextStep.RETRY:
                faults.clear_omitted_offsets()
                self._queue_attempt(self._factory.create_retry(attempt))
            case NextStep.RESTORE_FALLBACK:
                self._queue_attempt(self._factory.create_fallback(attempt))
            case NextStep.DELIVER | NextStep.TRUNCATE:
                self._finish_turn(attempt.deliver_valid_output(truncated=decision.step is NextStep.TRUNCATE))
            case NextStep.FAIL:
                assert result.failure
                self._finish_turn(result.failure)

    def _finish_turn(self, outcome: FinishReason | TurnFailure) -> None:
        self._phase = Phase.FINISHED
        if any(attempt.is_usage_estimated for attempt in self.attempts):
            detail = "the endpoint returned no `usage`, so the token counts are estimated"
            self._state.faults.add("usage", "reported", detail)
        events, usage = self._state.events, self.get_usage()
        all_prompt_tokens = sum(attempt.get_usage().prompt_tokens for attempt in self.attempts)
        finish = Finish(
            "error" if isinstance(outcome, TurnFailure) else outcome,
            usage,
            self.attempt.list_faults(),
            failure=outcome if isinstance(outcome, TurnFailure) else None,
            retry_prompt_tokens=max(all_prompt_tokens - usage.prompt_tokens, 0),
            kept_reasoning=events.reasoning.text if events.reasoning.has_discarded else None,
            kept_content=events.content.text if events.content.has_discarded else None,
        )
        events.add_event(self.attempt.complete_finish(finish))
