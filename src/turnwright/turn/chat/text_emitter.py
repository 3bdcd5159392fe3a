"""Emits the text of one chat-mode attempt, so that a response never mixes independent attempts."""

from collections.abc import Iterator, Sequence

from turnwright.turn.chat.text_streamer import TextStreamer, get_unsent_suffix
from turnwright.turn.chat.validation import ValidatedResponse
from turnwright.turn.event_buffer import EventBuffer
from turnwright.types.events import ChatDelta, DecodedLogprob


class TextEmitter:
    """Passes the text from `streamer` to `events`. With `is_buffered`, nothing is emitted before `finish`.

    An attempt that starts after content was emitted is a continuation of that content, and must be buffered.
    """

    __slots__ = (
        "_events",
        "_follows_reasoning",
        "_is_buffered",
        "_logprobs",
        "continued_content",
        "streamer",
    )

    def __init__(self, events: EventBuffer, streamer: TextStreamer, *, is_buffered: bool) -> None:
        self._events, self.streamer, self._is_buffered = events, streamer, is_buffered
        self.continued_content = events.content.text
        self._follows_reasoning = events.reasoning.is_started  # that of an earlier attempt
        self._logprobs: list[DecodedLogprob] = []

    def feed(self, delta: ChatDelta) -> None:
        reasoning, content = self.streamer.feed(delta)
        logprobs = delta.logprobs if delta.content else ()
        if self._is_buffered:
            self._logprobs += logprobs
            return
        for logprob in logprobs:
            self._events.add_logprob(logprob)
        self._send_text(reasoning, content)

    def has_diverged(self, validated: ValidatedResponse) -> bool:
        """Return whether `validated` has content that does not start with `continued_content`."""
        content = validated.content
        return bool(content.strip()) and get_unsent_suffix(self.continued_content, content) is None

    def finish(self, validated: ValidatedResponse) -> None:
        """Emit the rest of the text, after `validated` has been chosen as the turn's response."""
        events = self._events
        if not self._is_buffered:
            reasoning, content = self.streamer.get_remaining_text(validated)
            if validated.calls or validated.error:
                events.clear_logprobs()
            return self._send_text(reasoning, content if content.strip() or events.content.is_started else "")
        events.clear_logprobs()
        if self.continued_content:
            return events.send_content(get_unsent_suffix(self.continued_content, validated.content) or "")
        self._send_text(validated.reasoning, "")
        for logprob in _iter_content_logprobs(self._logprobs, validated.content):
            events.add_logprob(logprob)
        self._send_text("", validated.content if validated.content.strip() else "")

    def _send_text(self, reasoning: str, content: str) -> None:
        events = self._events
        if self._follows_reasoning:
            if reasoning:
                self._follows_reasoning = False
                events.send_reasoning("\n\n")
            events.reasoning.discard_from(0)
        if reasoning:
            events.send_reasoning(reasoning)
        if content:
            events.send_content(content)


def _iter_content_logprobs(tokens: Sequence[DecodedLogprob], content: str) -> Iterator[DecodedLogprob]:
    """Yield the `tokens` that overlap `content`, or all of them if their bytes do not contain it."""
    data, encoded = b"".join(token.data for token in tokens), content.encode()
    start, offset = data.rfind(encoded), 0
    for token in tokens:
        if start < 0 or start - len(token.data) < offset < start + len(encoded):
            yield token
        offset += len(token.data)
