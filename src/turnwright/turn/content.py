"""Applies a request's stop strings and response format to the content, which is never rewritten."""

import json

from turnwright.parser.arguments.json.reader import JsonReader
from turnwright.parser.arguments.results import InvalidArguments
from turnwright.schema.checking import CheckedSchema, find_response_format_violation
from turnwright.turn.event_buffer import MIN_STREAMING_CHARS


class StructuredContent:
    """Content with a response format. It is buffered until valid, unless it is a long JSON object."""

    def __init__(self, schema: CheckedSchema | None, prefill: str, *, is_json: bool = True) -> None:
        self._is_json = is_json
        self._schema = schema
        self._prefill = prefill
        self._parts: list[str] = []
        self._size = 0
        self._streamed_length = 0
        self._reader: JsonReader | None = None

    @property
    def text(self) -> str:
        return "".join(self._parts)

    def feed(self, text: str) -> str:
        """Append `text` and return the part that is safe to stream.

        Return `""` until `MIN_STREAMING_CHARS` are buffered.
        """
        self._parts.append(text)
        self._size += len(text)
        if self._reader:
            final = self._reader.feed(text)
        elif self._size - len(text) < MIN_STREAMING_CHARS <= self._size:
            final = self._start_streaming()
        else:
            return ""
        self._streamed_length += len(final)
        return final

    def _start_streaming(self) -> str:
        text = self.text
        body = text.lstrip()
        if self._prefill or not (self._is_json and body.startswith("{")):
            return ""
        self._reader = JsonReader(self._schema, False)
        return text[: len(text) - len(body)] + self._reader.feed(body)

    def flush(self) -> str:
        """Return the content that has not been streamed."""
        rest, self._streamed_length = self.text[self._streamed_length :], self._size
        return rest

    def find_format_error(self) -> str | None:
        """Return how the content violates the response format, or None if it is valid."""
        text = self._prefill + self.text
        return find_response_format_violation(text if self._is_json else json.dumps(text), self._schema)

    def find_valid_prefix(self) -> tuple[int, InvalidArguments] | None:
        """Return the length of the streamed content's valid prefix and the error after it, or None if there
        is none.
        """
        result = self._reader.finish(False) if self._reader else None
        if not isinstance(result, InvalidArguments):
            return None
        text = self.text
        return len(text) - len(text.lstrip()) + result.keep_length, result


class StopStringMatcher:
    """Finds the first stop string in streamed text."""

    def __init__(self, stops: list[str]) -> None:
        """Create a matcher for `stops`, which has at least one string and no empty one."""
        self._stops = stops
        self._buffer = ""
        self.matched: str | None = None

    def feed(self, text: str) -> str:
        """Append `text` and return the part that cannot be in a stop string. For `END`, `aEN` returns `a`."""
        text = self._buffer + text
        # The stop string that ends first is used, so that the result does not depend on chunking.
        matches = [
            (index + len(stop), index, stop) for stop in self._stops if (index := text.find(stop)) >= 0
        ]
        if matches:
            _, start, self.matched = min(matches)
            self._buffer = ""
            return text[:start]
        safe_length = min(_find_partial_match(text, stop) for stop in self._stops)
        self._buffer = text[safe_length:]
        return text[:safe_length]

    def flush(self) -> str:
        buffered, self._buffer = self._buffer, ""
        return buffered


def _find_partial_match(text: str, stop: str) -> int:
    """Return the start of the longest suffix of `text` that is a prefix of `stop`, or `len(text)`."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
