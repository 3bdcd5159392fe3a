"""The interfaces that each mode implements for `Turn`: an attempt, and the factory that creates attempts."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from turnwright.turn.event_buffer import EventBuffer, FaultLog
from turnwright.turn.result import AttemptResult, FinishReason
from turnwright.turn.retry import RetryPolicy
from turnwright.types.errors import EngineError
from turnwright.types.events import Fault, Finish, TurnFailure, Usage
from turnwright.types.settings import TurnSettings


@dataclass(slots=True)
class TurnState:
    """The part of a `Turn` that its attempts use. It has no reference to them, which avoids a cycle."""

    settings: TurnSettings
    events: EventBuffer
    faults: FaultLog
    retry_policy: RetryPolicy
    attempt_count: int = 0  # of the attempts that have started


class Attempt[FinishT](ABC):
    """One request to the engine, and the parser state of its output.

    Each subclass has the `request` to send, and a `feed` method that takes its kind of output and returns
    the new events. `FinishT` is how the engine reports the end of that output.
    """

    __slots__ = ("early_result", "engine_failed", "has_grammar", "is_first", "is_resume")

    upstream_name: ClassVar[str]  # for error messages
    wind_down_timeout: ClassVar[float]  # in seconds

    def __init__(self) -> None:
        self.early_result: AttemptResult | None = None  # set if the attempt ended without a request
        self.is_first = True
        self.is_resume = False  # the engine served the previous attempt, so this one should hit its cache
        self.has_grammar = False
        self.engine_failed = False

    @property
    @abstractmethod
    def wants_tokens(self) -> bool:
        """Whether to keep reading the response. If not, cancel the request and call `Turn.end`."""

    @property
    @abstractmethod
    def winding_down(self) -> bool:
        """Whether the output is complete, so that only the engine's usage is still to come."""

    @property
    def needs_engine(self) -> bool:
        """Whether the result still depends on the engine. If not, an engine error only ends the attempt."""
        return not self.winding_down

    @property
    def is_usage_estimated(self) -> bool:
        return False

    @abstractmethod
    def end(self, finish: FinishT | None) -> AttemptResult:
        """Validate the output and return the result. `finish` is None if the caller cancelled the request."""

    @abstractmethod
    def fail(self, error: EngineError) -> AttemptResult:
        """Return the result after `error`, from which the engine will not recover."""

    def abort(self, failure: TurnFailure) -> AttemptResult:
        """Return the result after `failure`, in any state of the attempt."""
        return AttemptResult(failure)

    @abstractmethod
    def deliver_valid_output(self, *, truncated: bool) -> FinishReason:
        """Emit the buffered output that precedes the attempt's error, and return the finish reason."""

    @abstractmethod
    def get_usage(self) -> Usage:
        """Return the tokens that this attempt has consumed so far."""

    @abstractmethod
    def list_faults(self) -> tuple[Fault, ...]:
        """Return the turn's faults, with their token indices and counts."""

    @abstractmethod
    def complete_finish(self, finish: Finish) -> Finish:
        """Return `finish` with the fields that only the last attempt knows, such as the stop string."""


class AttemptFactory[AttemptT: Attempt[Any]](Protocol):
    """Creates one turn's attempts. `previous` is the attempt that has just ended."""

    state: TurnState

    def create_first(self) -> AttemptT: ...

    def create_retry(self, previous: AttemptT, /) -> AttemptT:
        """Return an attempt that corrects the `OutputError` of `previous`."""

    def create_fallback(self, previous: AttemptT, /) -> AttemptT:
        """Return an attempt that restores the well-formed output which an earlier retry discarded."""

    def create_recovery(self, previous: AttemptT, error: EngineError, /) -> AttemptT:
        """Return an attempt that continues `previous` after the transient `error`."""
