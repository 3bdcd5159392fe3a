"""Storage of a turn's reasoning under its tool call ids, and its restoration in message history."""

import re
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from turnwright.server.store.format import pack_value
from turnwright.server.store.store import MAX_IDS, Records
from turnwright.types.events import CallStart, Event, Finish, Reasoning
from turnwright.types.request import Message

_SERVER_CALL_ID = re.compile(r"call_[0-9a-f]{24}")
_OPENING_TAG = re.compile(r"\s*<\w+>\s*")


class StoredReasoning(Struct, frozen=True, omit_defaults=True):
    """A reasoning record. A turn's first tool call has `text`, and its other calls have `first_call_id`."""

    text: str = ""
    first_call_id: str | None = None
    model: str | None = None  # the `ModelIdentity.id` of its author; records of format 1 have none


class ModelIdentity(Struct, frozen=True):
    """The identity of a request's model, which receives only its own stored reasoning."""

    id: str
    accepts_unlabeled: bool  # it may be sent the reasoning of format 1, which names no model

    def can_read(self, author_id: str | None) -> bool:
        return self.accepts_unlabeled if author_id is None else author_id == self.id


class ReasoningCollector:
    """A collector of one turn's reasoning and tool call ids, without the reasoning that it discards."""

    __slots__ = ("call_ids", "fragments")

    def __init__(self) -> None:
        self.fragments: list[str] = []
        self.call_ids: list[str] = []

    def feed(self, events: Iterable[Event]) -> None:
        for event in events:
            if type(event) is Reasoning:
                self.fragments.append(event.text)
            elif type(event) is CallStart:
                self.call_ids.append(event.id)
            elif type(event) is Finish and event.kept_reasoning is not None:
                self.fragments = [event.kept_reasoning]


def build_reasoning_records(text: str, call_ids: Sequence[str], model_id: str) -> Records:
    """Return a record for each of `call_ids`, even if `text` is empty, which would otherwise be a miss."""
    if not call_ids:
        return {}
    first, *others = call_ids
    packed = dict.fromkeys(others, pack_value(StoredReasoning(first_call_id=first, model=model_id)))
    packed[first] = pack_value(StoredReasoning(text, model=model_id))
    return {("reasoning", call_id): value for call_id, value in packed.items()}


def find_missing_reasoning(messages: Sequence[Message]) -> dict[int, str]:
    """Return a server-issued tool call id for each of `messages` that has no reasoning, by message index.

    Whitespace counts as no reasoning: clients send it to endpoints that require the field.
    """
    missing = [
        (index, call_id)
        for index, message in enumerate(messages)
        if message.calls and not message.reasoning.strip()
        if (call_id := next((call.id for call in message.calls if _SERVER_CALL_ID.fullmatch(call.id)), None))
    ]
    return dict(missing[-MAX_IDS:])


def apply_stored_reasoning(
    messages: Sequence[Message], missing: Mapping[int, str], records: Mapping[str, StoredReasoning]
) -> tuple[Message, ...]:
    """Return `messages` with the reasoning from `records` restored at the indexes in `missing`.

    `missing` is the result of `find_missing_reasoning`. If a client splits a turn into one message per tool
    call, only the first message gets the reasoning.
    """
    restored = list(messages)
    turns_seen: set[str] = set()
    for index, message in enumerate(messages):
        if (call_id := missing.get(index)) and (
            turn := get_first_call_id(call_id, records)
        ) not in turns_seen:
            turns_seen.add(turn)
            text = records[turn].text if turn in records else ""
            if text and not _is_sent_elsewhere(text.strip(), message, messages[max(index - 1, 0)]):
                restored[index] = replace(message, reasoning=text)
        turns_seen.update(call.id for call in message.calls)
    return tuple(restored)


def get_first_call_id(call_id: str, records: Mapping[str, StoredReasoning]) -> str:
    return records.get(call_id, StoredReasoning()).first_call_id or call_id


def _is_sent_elsewhere(text: str, message: Message, previous: Message) -> bool:
    """Return whether the reasoning `text` is in `previous`, or in tags at the start of `message`."""
    tag = _OPENING_TAG.match(message.text)
    is_tagged = tag is not None and message.text.startswith(text, tag.end())
    return bool(text) and (is_tagged or (not previous.calls and previous.reasoning.strip() == text))
