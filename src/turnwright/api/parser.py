"""The library API for parsing output token ids into events, and events into an assistant message."""

from collections.abc import Iterable
from operator import index
from typing import Any, Literal

from turnwright.protocol.chat_completions.writer import build_assistant_message
from turnwright.protocol.content_blocks import remove_discarded_text
from turnwright.turn.token.attempt import TokenAttempt
from turnwright.turn.turn import Turn
from turnwright.types.events import Event
from turnwright.types.generation import EngineFinish


class Parser:
    """An incremental parser for one output, created by `Prompt.parser`. It repairs tool calls, but cannot
    resume.
    """

    def __init__(self, turn: Turn[TokenAttempt]) -> None:
        self._turn: Turn[TokenAttempt] | None = turn

    def feed(self, ids: Iterable[int]) -> list[Event]:
        """Parse `ids` and return the new events. `ids` may also be an integer array or tensor."""
        return self._get_active_turn().attempt.reader.feed([index(token_id) for token_id in ids])

    def finish(self, reason: Literal["stop", "length"]) -> list[Event]:
        """Return the remaining events, ending with `Finish`. Pass `reason="stop"` only if the model ended its
        turn.
        """
        if reason not in ("stop", "length"):
            raise ValueError(f'`reason` must be "stop" or "length", not {reason!r}.')
        turn, self._turn = self._get_active_turn(), None
        return turn.end(EngineFinish(reason))

    def _get_active_turn(self) -> Turn[TokenAttempt]:
        if self._turn is None:
            raise ValueError("This parser has finished. Call `Prompt.parser()` again for each output.")
        return self._turn


def to_message(events: Iterable[Event]) -> dict[str, Any]:
    """Convert a turn's `events` to an assistant message for the next request, omitting
    truncated tool calls.
    """
    return build_assistant_message(remove_discarded_text(list(events)))
