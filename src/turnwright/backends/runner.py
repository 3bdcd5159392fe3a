"""Runs one turn on an engine or a chat endpoint: starts its attempts, and applies timeouts and recovery."""

import asyncio
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from turnwright.turn.attempt import Attempt
from turnwright.turn.token.attempt import TokenAttempt
from turnwright.turn.turn import Turn
from turnwright.types.errors import EngineError
from turnwright.types.events import ChatDelta, Event, TurnFailure
from turnwright.types.generation import Engine, GenerationHandle, TokenLogprob

if TYPE_CHECKING:
    from turnwright.turn.chat.attempt import ChatAttempt

EventCallback = Callable[[list[Event]], None]
# Sends an attempt's request. The response goes to the runner's `on_*` methods, never during this call.
type GenerationStarter[AttemptT: Attempt[Any]] = Callable[[AttemptT, TurnRunner[AttemptT]], GenerationHandle]

_RECONNECT_DELAY_SECONDS = 0.25
# If the engine fails this often during one turn, that turn is probably the cause.
_MAX_OUTAGES = 8


class TurnRunner[AttemptT: Attempt[Any] = Any]:
    """Starts `turn` on the next loop iteration, and passes its events to `emit`.

    The last event is a `Finish`, unless the runner is cancelled. `finished` has the exception of a callback.
    """

    __slots__ = (
        "_emit", "_generation", "_is_paused", "_last_token_time", "_loop", "_outage_count",
        "_recovery_deadline", "_start_generation", "_start_time", "_timer", "_turn", "finished",
        "first_token_seconds", "has_tokens",
    )  # fmt: skip

    def __init__(
        self, turn: Turn[AttemptT], start_generation: GenerationStarter[AttemptT], emit: EventCallback
    ) -> None:
        self._turn, self._start_generation, self._emit = turn, start_generation, emit
        self._loop = asyncio.get_running_loop()
        self._generation: GenerationHandle | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._start_time = self._last_token_time = self._loop.time()
        self._is_paused = False
        self._outage_count = 0
        self._recovery_deadline: float | None = None
        self.has_tokens = False  # the running attempt has received a token
        self.first_token_seconds: float | None = None
        self.finished: asyncio.Future[None] = self._loop.create_future()
        self._loop.call_soon(self._run_step, self._start_attempt)

    @staticmethod
    def from_engine(
        turn: Turn[TokenAttempt], engine: Engine, emit: EventCallback
    ) -> TurnRunner[TokenAttempt]:
        """Return a runner that sends each attempt's request to `engine` unchanged."""
        return TurnRunner(turn, lambda attempt, runner: engine.start(attempt.request, runner), emit)

    def cancel(self) -> None:
        self._cancel_generation()
        if not self.finished.done():
            self.finished.set_result(None)

    def pause(self) -> None:
        """Stop reading the response and suspend the timeouts, until `unpause`."""
        self._is_paused = True
        if self._generation:
            self._generation.pause()

    def unpause(self) -> None:
        self._is_paused = False
        self._last_token_time = self._loop.time()
        if self._generation:
            self._generation.unpause()

    def restart_timeout(self) -> None:
        """Start the timeout that applies to the attempt's current state."""
        self._last_token_time = self._loop.time()
        self._set_timer(self._get_timeout())

    def on_tokens(
        self: TurnRunner[TokenAttempt], ids: Sequence[int], logprobs: Sequence[TokenLogprob] | None
    ) -> None:
        """Feed an engine's `ids` to the attempt's reader, without an intermediate call per token."""
        if not ids:
            return
        attempt = self._turn.attempt
        self._last_token_time = self._loop.time()
        try:
            if not self.has_tokens:
                self._record_first_token()
            self._emit(attempt.reader.feed(ids, logprobs))
            if attempt.reader.winding_down and self._generation:
                if attempt.wants_tokens:
                    self._set_timer(attempt.wind_down_timeout)
                else:
                    self._advance_turn(self._turn.end(None))
        except Exception as error:
            self.on_exception(error)

    def on_delta(self: TurnRunner[ChatAttempt], delta: ChatDelta) -> None:
        """Feed an endpoint's `delta` to the attempt. An empty one is a keep-alive, and resets no timeout."""
        if delta.reasoning or delta.content or delta.calls or delta.finish_reason:
            self._last_token_time = self._loop.time()
            if not self.has_tokens:
                self._record_first_token()
        if events := self._turn.attempt.feed(delta):
            self._emit(events)

    def on_finish(self, finish: object) -> None:
        self._run_step(lambda: self._advance_turn(self._turn.end(finish)))

    def on_error(self, error: EngineError) -> None:
        self._run_step(lambda: self._recover_or_fail(error))

    def on_failure(self, failure: TurnFailure) -> None:
        """End the turn with an endpoint's `failure`, which is never retried."""
        self._run_step(lambda: self._advance_turn(self._turn.abort(failure)))

    def on_exception(self, error: Exception) -> None:
        """Make `error` the result of `finished`. Otherwise the event loop would drop it, and callers hang."""
        self._cancel_generation()
        if not self.finished.done():
            self.finished.set_exception(error)

    def _run_step(self, step: Callable[[], None]) -> None:
        """Call `step` unless the runner has finished, and pass any exception to `on_exception`."""
        if self.finished.done():
            return
        try:
            step()
        except Exception as error:
            self.on_exception(error)

    def _start_attempt(self) -> None:
        attempt = self._turn.start_attempt()
        if attempt is None:
            if events := self._turn.take_events():
                self._emit(events)
            return self.cancel()
        self.has_tokens = False
        self.restart_timeout()
        self._generation = self._start_generation(attempt, self)
        if self._is_paused:
            self._generation.pause()

    def _cancel_generation(self) -> None:
        if self._timer:
            self._timer.cancel()
        generation, self._generation = self._generation, None
        if generation:
            generation.cancel()

    def _advance_turn(self, events: list[Event], delay_seconds: float = 0.0) -> None:
        """Cancel the running request, emit `events`, and start the next attempt, if there is one."""
        self._cancel_generation()
        if events:
            self._emit(events)
        if delay_seconds:
            self._timer = self._loop.call_later(delay_seconds, self._run_step, self._start_attempt)
        else:
            self._run_step(self._start_attempt)

    def _record_first_token(self) -> None:
        self.has_tokens = True
        self._recovery_deadline = None
        if self.first_token_seconds is None:
            self.first_token_seconds = self._last_token_time - self._start_time
        self._set_timer(self._get_timeout())

    def _recover_or_fail(self, error: EngineError) -> None:
        turn = self._turn
        if turn.attempt.winding_down:
            self._advance_turn(turn.end(None))
        elif turn.attempt.has_grammar and error.reached and error.error_kind in ("grammar", "unavailable"):
            # The grammar may have caused the error, so the turn continues immediately without it.
            self._recovery_deadline = (
                self._recovery_deadline or self._loop.time() + turn.settings.engine_wait_timeout
            )
            self._advance_turn(turn.recover(error))
        elif self._should_wait_for_engine(error):
            self._advance_turn(turn.recover(error), _RECONNECT_DELAY_SECONDS)
        else:
            self._advance_turn(turn.fail(error))

    def _should_wait_for_engine(self, error: EngineError) -> bool:
        """Return whether to reconnect after `error`. Before the first token, the client retries instead."""
        has_started = self.first_token_seconds is not None or (
            self._recovery_deadline is not None and not error.reached
        )
        if not has_started or error.error_kind not in ("unavailable", "overloaded"):
            return False
        if self._recovery_deadline is None:
            self._outage_count += 1
            self._recovery_deadline = self._loop.time() + self._turn.settings.engine_wait_timeout
        return self._outage_count <= _MAX_OUTAGES and self._loop.time() < self._recovery_deadline

    def _get_timeout(self) -> float:
        """Return the maximum number of seconds to wait for the next token."""
        attempt, settings = self._turn.attempt, self._turn.settings
        if attempt.winding_down:
            return attempt.wind_down_timeout
        if self.has_tokens:
            return settings.between_tokens_timeout
        if attempt.is_resume:
            return min(settings.resume_timeout, settings.first_token_timeout)
        return settings.first_token_timeout

    def _set_timer(self, seconds: float) -> None:
        """Schedule `_check_timeout` in `seconds`. It reads the last token's time, so tokens need not move the
        timer.
        """
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_later(seconds, self._run_step, self._check_timeout)

    def _check_timeout(self) -> None:
        timeout = self._get_timeout()
        remaining = timeout if self._is_paused else self._last_token_time + timeout - self._loop.time()
        if remaining > 0.001:
            return self._set_timer(remaining)
        upstream, token = self._turn.attempt.upstream_name, "next" if self.has_tokens else "first"
        self._recover_or_fail(
            EngineError("timeout", f"The {upstream} timed out after {timeout:g} s before the {token} token.")
        )
