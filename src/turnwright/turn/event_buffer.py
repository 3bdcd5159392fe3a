"""The events and faults of a turn. They outlive an attempt, so that a retry does not repeat them."""

import secrets
from collections.abc import Callable, Iterable
from itertools import groupby

from msgspec.structs import replace

from turnwright.turn.repetition import find_periodic_suffix
from turnwright.types.events import (
    CallArguments,
    CallEnd,
    CallStart,
    Content,
    DecodedLogprob,
    Event,
    Fault,
    FaultAction,
    Logprobs,
    Reasoning,
)

# A shorter tool call or structured content is buffered completely, so that the client never receives a failed
# attempt. The threshold is a size instead of a duration, so that results are deterministic.
MIN_STREAMING_CHARS = 1000


class SentText:
    """The part of one text that the client has received. A resume replays it, and only the rest is sent."""

    __slots__ = ("_replayed_length", "expected_replay", "has_discarded", "parts")

    def __init__(self) -> None:
        self.parts: list[str] = []
        self.has_discarded = False  # the client has also received text that is no longer in `parts`
        self.expected_replay = ""  # the sent text, until the replay has passed its end
        self._replayed_length: int | None = 0  # None once the replay has diverged

    @property
    def text(self) -> str:
        return "".join(self.parts)

    @property
    def is_started(self) -> bool:
        return bool(self.parts)

    def start_replay(self) -> None:
        self.expected_replay, self._replayed_length = self.text, 0

    def discard_from(self, length: int) -> None:
        """Remove the text after the first `length` characters, so that it is neither replayed nor stored."""
        text = self.text
        self.parts, self.expected_replay = [text[:length]] if length else [], ""
        self.has_discarded |= length < len(text)

    def discard_unreplayed(self) -> None:
        if self.expected_replay:
            self.discard_from(self._replayed_length or 0)

    def strip_sent_prefix(self, text: str) -> str:
        """Return the unsent part of the replayed `text`. After `abc`, `ab` returns "" and then `cd` returns
        `d`.
        """
        replayed = text[: len(self.expected_replay) - (self._replayed_length or 0)]
        if self._replayed_length is None or not self.expected_replay.startswith(
            replayed, self._replayed_length
        ):
            self._replayed_length = None
            return ""
        self._replayed_length += len(replayed)
        if self._replayed_length == len(self.expected_replay):
            self.expected_replay = ""
        return text[len(replayed) :]


class EventBuffer:
    """Buffers events until `take_events`, and omits text that the client has already received."""

    def __init__(self, hides_reasoning: bool) -> None:
        self._hides_reasoning = hides_reasoning
        self._buffered: list[Event] = []
        self.reasoning, self.content = SentText(), SentText()
        self.arguments: SentText | None = None  # of the tool call that is streaming
        self.tool_name = ""  # of that call
        self.started_calls: list[CallStart] = []
        self.delivered_count = 0
        self._logprobs: list[DecodedLogprob] = []  # of the tokens whose channel is not yet known

    def start_replay(self) -> None:
        """Expect the sent text again, because a new parser reads the output from its start."""
        self._logprobs.clear()
        for sent in filter(None, (self.reasoning, self.content, self.arguments)):
            sent.start_replay()

    def discard_repetition(self) -> None:
        """Keep only the first copy of the loop in which the reasoning or the content ends."""
        for sent in (self.reasoning, self.content):
            if suffix := find_periodic_suffix(sent.text):
                sent.discard_from(suffix.start + suffix.period)

    def add_logprob(self, token: DecodedLogprob) -> None:
        self._logprobs.append(token)

    def clear_logprobs(self) -> None:
        self._logprobs.clear()

    def send_reasoning(self, text: str) -> None:
        sent = self.reasoning
        if self._logprobs:
            self._logprobs.clear()
        if not self._hides_reasoning and (
            text := sent.strip_sent_prefix(text) if sent.expected_replay else text
        ):
            sent.parts.append(text)
            self._buffered.append(Reasoning(text))

    def send_content(self, text: str) -> None:
        sent = self.content
        if text := sent.strip_sent_prefix(text) if sent.expected_replay else text:
            sent.parts.append(text)
            self._buffered.append(Content(text))
            if self._logprobs:
                self._buffered.append(Logprobs(tuple(self._logprobs)))
                self._logprobs.clear()

    def send_arguments(self, name: str, text: str) -> None:
        if self.arguments is None:
            self.arguments, self.tool_name = SentText(), name
            self.started_calls.append(CallStart(self.delivered_count, f"call_{secrets.token_hex(12)}", name))
            self._buffered.append(self.started_calls[-1])
        sent = self.arguments
        if text := sent.strip_sent_prefix(text) if sent.expected_replay else text:
            sent.parts.append(text)
            self._buffered.append(CallArguments(self.delivered_count, text))

    def send_tool_call(self, name: str, arguments: str) -> None:
        """Emit a complete tool call, or the rest of the one that is streaming, and its `CallEnd`."""
        if self.arguments:
            self.arguments.start_replay()
        self.send_arguments(name, arguments)
        self._buffered.append(CallEnd(self.delivered_count))
        self.delivered_count, self.arguments = self.delivered_count + 1, None

    def add_event(self, event: Event) -> None:
        self._buffered.append(event)

    def take_events(self) -> list[Event]:
        """Return and clear the buffered events. Adjacent texts are merged, to reduce the number of SSE
        frames.
        """
        events, self._buffered = self._buffered, []
        if len(events) < 2:
            return events
        joined: list[Event] = []
        for _, group in groupby(events, type):
            first, *rest = group
            if isinstance(first, Reasoning | Content | CallArguments):
                texts = (
                    event.text for event in rest if isinstance(event, Reasoning | Content | CallArguments)
                )
                first, rest = replace(first, text=first.text + "".join(texts)), []
            joined += (first, *rest)
        return joined


class FaultLog:
    """A turn's faults. The parser has no token indices, so each is `unindexed` until `set_token_index`."""

    def __init__(self) -> None:
        self._faults: list[Fault] = []
        self.unindexed: list[Fault] = []
        self._unique_keys: set[tuple[str, FaultAction, str, int]] = set()
        self._omitted_offsets: dict[int, int] = {}  # by fault index, the start of the output that it omits

    def add(
        self,
        kind: str,
        action: FaultAction,
        detail: str,
        discarded_tokens: int = 0,
        omitted_offset: int | None = None,
    ) -> None:
        """Add a fault. With `omitted_offset`, it discards the tokens from there to the output's end."""
        if omitted_offset is not None:
            self._omitted_offsets[len(self._faults) + len(self.unindexed)] = omitted_offset
        self.unindexed.append(Fault(kind, action, detail, 0, discarded_tokens))

    def add_once(self, kind: str, action: FaultAction, detail: str, offset: int = 0) -> None:
        """Add a fault unless it was already added for `offset`, as when a resume parses the output again."""
        if (kind, action, detail, offset) not in self._unique_keys:
            self._unique_keys.add((kind, action, detail, offset))
            self.add(kind, action, detail)

    def extend(self, faults: Iterable[Fault]) -> None:
        self.unindexed += faults

    def set_token_index(self, token_index: int) -> None:
        self._faults += [replace(fault, token_index=max(token_index, 0)) for fault in self.unindexed]
        self.unindexed.clear()

    def clear_omitted_offsets(self) -> None:
        """Stop counting omitted tokens, because a resume discards them and its own fault counts them."""
        self._omitted_offsets.clear()

    def build_faults(
        self, last_token_index: int = 0, count_tokens_from: Callable[[int], int] = lambda offset: 0
    ) -> tuple[Fault, ...]:
        """Return all faults. `count_tokens_from` returns the number of tokens after an omitted offset."""
        self.set_token_index(last_token_index)
        offsets = self._omitted_offsets
        return tuple(
            replace(fault, discarded_tokens=count_tokens_from(offsets[index])) if index in offsets else fault
            for index, fault in enumerate(self._faults)
        )
