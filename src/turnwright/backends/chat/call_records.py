"""The endpoint's own tool call ids and reasoning signatures, which some endpoints require in the history.

Clients receive Turnwright's ids, and most drop unknown fields, so both are kept in memory under those ids.
"""

from collections.abc import Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from turnwright.protocol.chat_completions.upstream_request import (
    UpstreamToolCall,
    add_sent_fields,
    get_sent_fields,
)
from turnwright.renderer.conversation import Messages
from turnwright.types.cache import BoundedCache
from turnwright.types.events import CallStart
from turnwright.types.request import JsonObject, Message, ToolCall

_MAX_CACHE_BYTES = 64 << 20
_SIGNATURE_KEYS = ("signature", "data")


class CallRecord(Struct):
    """What an endpoint sent with one tool call."""

    name: str = ""
    id: str = ""
    extra_content: JsonObject | None = None  # Gemini's thought signature
    reasoning_details: list[JsonObject] | None = None  # OpenRouter's signed reasoning, on a turn's first call


type CallRecordCache = BoundedCache[tuple[str, str, str], CallRecord]


def create_call_record_cache() -> CallRecordCache:
    return BoundedCache(_MAX_CACHE_BYTES)


class CallRecords:
    """The records in `cache` that belong to one `model` and `cache_salt`."""

    def __init__(self, cache: CallRecordCache, model: str, cache_salt: str) -> None:
        self._cache, self._scope = cache, (model, cache_salt)

    def save_response(
        self, delivered: Sequence[CallStart], received: Sequence[CallRecord], details: Sequence[JsonObject]
    ) -> None:
        """Store the `received` record of each `delivered` call, and the `details` fragments if signed."""
        remaining = list(received)
        is_signed = any(detail.get(key) for detail in details for key in _SIGNATURE_KEYS)
        for call in delivered:
            # A repair may have changed the name, and a call that was extracted from text has no record.
            index = next((i for i, record in enumerate(remaining) if record.name == call.name), 0)
            record = remaining.pop(index) if remaining else CallRecord()
            if is_signed and not call.index:
                record.reasoning_details = _merge_reasoning_details(details)
            size_bytes = len(msgspec.json.encode((record, self._scope)))
            self._cache.put((*self._scope, call.id), record, 2 * size_bytes)

    def restore_history(self, messages: Messages) -> tuple[Message, ...]:
        """Return `messages` with their records attached. A signature restores the endpoint's ids too."""
        restored, is_signed = list(messages), False
        for index, message in enumerate(messages):
            calls: list[ToolCall] = []
            for call in message.calls:
                if record := self._cache.get((*self._scope, call.id)):
                    sent = get_sent_fields(call)
                    if record.extra_content:
                        sent, is_signed = sent | {"extra_content": record.extra_content}, True
                    if details := record.reasoning_details:
                        message, is_signed = add_sent_fields(message, reasoning_details=details), True
                    call = UpstreamToolCall(call.id, call.name, call.arguments, sent, record.id)
                calls.append(call)
            if calls:
                restored[index] = replace(message, calls=tuple(calls))
        return tuple(restore_endpoint_ids(restored) if is_signed else restored)


def restore_endpoint_ids(messages: Messages) -> Messages:
    """Return `messages` with the endpoint's own id in each tool call that has one, and in its result."""
    ids = {
        call.id: call.endpoint_id
        for message in messages
        for call in message.calls
        if isinstance(call, UpstreamToolCall) and call.endpoint_id
    }
    return [
        replace(
            message,
            calls=tuple(replace(call, id=ids.get(call.id, call.id)) for call in message.calls),
            call_id=ids.get(message.call_id or "", message.call_id),
        )
        for message in messages
    ]


def _merge_reasoning_details(fragments: Sequence[JsonObject]) -> list[JsonObject]:
    """Join the streamed `fragments` of each block. A signature ends a block, and covers all of its text."""
    blocks: list[list[JsonObject]] = []
    for fragment in fragments:
        last = blocks[-1][-1] if blocks else None
        is_open = last is not None and not any(map(last.get, _SIGNATURE_KEYS))
        if last and is_open and all(last.get(key) == fragment.get(key) for key in ("type", "index")):
            blocks[-1].append(fragment)
        else:
            blocks.append([fragment])
    return [
        {key: value for fragment in block for key, value in fragment.items() if value is not None}
        | {
            key: "".join(str(fragment.get(key) or "") for fragment in block)
            for key in ("text", "summary")
            if any(key in fragment for fragment in block)
        }
        for block in blocks
    ]
