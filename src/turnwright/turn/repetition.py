"""Detects output that repeats with an exact period, from one token to several paragraphs."""

from collections import deque
from collections.abc import Sequence

from msgspec import Struct

from turnwright.turn.result import OutputError

# The output is checked once per block, so a loop is detected within `WINDOW_TOKENS + BLOCK_TOKENS` tokens.
BLOCK_TOKENS = 512
WINDOW_TOKENS = 14 * BLOCK_TOKENS
# A tool call or structured content may hold a file of equal rows, which cancelling would lose.
MAX_DATA_LOOP_TOKENS = 2**17
_MIN_COPIES = 3
# The part of a detected loop that was emitted as one kind of text has a length within these bounds.
_MIN_RUN_LENGTH, _MAX_RUN_LENGTH = 512, 2**17

REPETITION = OutputError(kind="repetition", detail="the output repeated with an exact period")


class RepetitionDetector:
    """A sliding window over the last `WINDOW_TOKENS` tokens of one attempt's output."""

    __slots__ = ("_blocks", "_periodic_tokens", "_token_count", "_window")

    def __init__(self) -> None:
        self._window = ""
        self._blocks: deque[tuple[int, int]] = deque()  # each one's length in `_window`, and token count
        self._token_count = 0
        self._periodic_tokens = 0  # in the consecutive blocks after which the window was periodic

    def add_ids(self, ids: Sequence[int], *, in_data: bool = False) -> bool:
        """Append a block of token `ids`, and return whether the output is a loop. See `add_text`."""
        return self.add_text("".join(map(chr, ids)), len(ids), in_data=in_data)

    def add_text(self, text: str, token_count: int, *, in_data: bool) -> bool:
        """Append `text`, a block of `token_count` tokens, and return whether the output is a loop.

        If the block ends in a tool call's arguments or in structured content (`in_data`),
        `MAX_DATA_LOOP_TOKENS` applies.
        """
        blocks, start = self._blocks, 0
        blocks.append((len(text), token_count))
        self._token_count += token_count
        while self._token_count - blocks[0][1] >= WINDOW_TOKENS:
            length, count = blocks.popleft()
            start, self._token_count = start + length, self._token_count - count
        self._window = self._window[start:] + text
        if self._token_count < WINDOW_TOKENS or not _is_periodic(self._window):
            self._periodic_tokens = 0
            return False
        self._periodic_tokens += token_count
        return not in_data or WINDOW_TOKENS + self._periodic_tokens > MAX_DATA_LOOP_TOKENS


def _is_periodic(text: str) -> bool:
    """Return whether `text` has a period of at most a third of its length.

    By the Fine-Wilf theorem, only the first recurrence of its first two thirds needs to be checked.
    """
    period = text.find(text[: len(text) - len(text) // _MIN_COPIES], 1)
    return period > 0 and text.startswith(text[period:])


class PeriodicSuffix(Struct, frozen=True):
    start: int
    period: int


def find_periodic_suffix(items: Sequence[object]) -> PeriodicSuffix | None:
    """Return the longest suffix of `items` that has at least three periods, or None if it is short.

    This is the Knuth-Morris-Pratt prefix function of the reversed `items`. It runs only after a detection.
    """
    reversed_items = items[: -_MAX_RUN_LENGTH - 1 : -1]
    borders, border, suffix = [0], 0, None
    for length, item in enumerate(reversed_items[1:], 2):
        while border and item != reversed_items[border]:
            border = borders[border - 1]
        border += item == reversed_items[border]
        borders.append(border)
        if length >= _MIN_RUN_LENGTH and length >= _MIN_COPIES * (length - border):
            suffix = len(items) - length, length - border
    return PeriodicSuffix(*suffix) if suffix else None
