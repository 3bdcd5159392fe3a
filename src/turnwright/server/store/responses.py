"""Storage of Responses API responses as records, and lookup of the items that a request references.

A response has an "input", an "output" and a "response" record, so that a reference to one of its items need
not read its input. The input includes all earlier turns, so it outlives earlier responses. Two rules apply to
it:

- It is split from the start into segments, which are stored by their hash. The turns of a conversation
  share those, whether the client sends `previous_response_id` or the full history, so storage is linear.
- It only references the reasoning of earlier responses, which is therefore deleted with them.

Each stored reasoning item is labeled with its model.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from turnwright.server.store.format import RecordScope, pack_value
from turnwright.server.store.reasoning import ModelIdentity, build_reasoning_records
from turnwright.server.store.store import RecordId, Records, RecordStore
from turnwright.types.request import JsonObject

Items = list[Any]

# An item's id is its type's prefix, its response's digits, and its index in that response.
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{24})[0-9a-f]{4,}")
_MIN_SEGMENT_BYTES = 16 * 2**10
_MODEL_LABEL = "turnwright_model"


class SegmentedInput(msgspec.Struct, frozen=True):
    """An "input" record. In format 1 that record is a plain list of items."""

    segment_ids: list[str]
    last_items: Items  # those that do not fill a segment


class PackedInput(msgspec.Struct, frozen=True):
    record: bytes
    segments: Records


def pack_input(items: Items) -> PackedInput:
    """Split `items` into segments, so that any list that starts with them has the same first segments."""
    segment_ids: list[str] = []
    segments: dict[RecordId, bytes] = {}
    pending: list[msgspec.Raw] = []
    pending_bytes = 0
    for item in items:
        pending.append(msgspec.Raw(msgspec.json.encode(item)))
        pending_bytes += len(pending[-1])
        if pending_bytes >= _MIN_SEGMENT_BYTES:
            packed = pack_value(pending)
            segment_ids.append(hashlib.sha256(packed).hexdigest()[:32])
            segments["segment", segment_ids[-1]] = packed
            pending, pending_bytes = [], 0
    return PackedInput(pack_value(SegmentedInput(segment_ids, pending)), segments)


def build_response_records(response: JsonObject, packed_input: PackedInput, model_id: str) -> Records:
    """Return all the records of `response`, in the order in which they may be evicted."""
    output, response_id = response["output"], response["id"]
    reasoning = "".join(part["text"] for item in output if is_reasoning(item) for part in item["content"])
    return {
        **build_reasoning_records(reasoning, _list_call_ids(output), model_id),
        ("input", response_id): packed_input.record,
        ("output", response_id): pack_value([add_model_label(item, model_id) for item in output]),
        ("response", response_id): pack_value(response | {"output": []}),
        **packed_input.segments,
    }


async def load_response(store: RecordStore, scope: RecordScope, response_id: str) -> JsonObject | None:
    """Return the response `response_id` in `scope` as its client received it, or None if it is not stored."""
    response = await store.get("response", scope, [response_id], JsonObject)
    output = await store.get("output", scope, [response_id], Items)
    if not (response and output):
        return None
    return response[response_id] | {"output": [_remove_model_label(item) for item in output[response_id]]}


async def load_conversation(store: RecordStore, scope: RecordScope, response_id: str) -> Items | None:
    """Return the input and output of `response_id` in stored form, or None if a record is missing."""
    stored_input = await _load_input(store, scope, response_id)
    output = await store.get("output", scope, [response_id], Items)
    if stored_input is None or not output:
        return None
    segment_ids = set(stored_input.segment_ids)
    segments = await store.get("segment", scope, segment_ids, Items)
    if len(segments) < len(segment_ids):
        return None
    return [
        *(item for segment_id in stored_input.segment_ids for item in segments[segment_id]),
        *stored_input.last_items,
        *map(replace_reasoning_with_reference, output[response_id]),
    ]


async def load_items(
    store: RecordStore, scope: RecordScope, item_ids: Iterable[str]
) -> dict[str, JsonObject]:
    """Return by id the output items of the responses that `item_ids` belong to."""
    response_ids = {f"resp_{found[1]}" for found in map(_ITEM_ID.fullmatch, item_ids) if found}
    outputs = await store.get("output", scope, response_ids, Items)
    return {item["id"]: item for output in outputs.values() for item in output}


async def delete_response(store: RecordStore, scope: RecordScope, response_id: str) -> bool:
    """Delete `response_id` with its reasoning and its unshared segments. Return False if it is not stored."""
    if not await store.get("response", scope, [response_id], JsonObject):
        return False
    stored_input = await _load_input(store, scope, response_id)
    output = await store.get("output", scope, [response_id], Items)
    record_ids: list[RecordId] = [("response", response_id), ("input", response_id), ("output", response_id)]
    record_ids += [("reasoning", call_id) for call_id in _list_call_ids(output.get(response_id, []))]
    if stored_input:
        record_ids += [("segment", segment_id) for segment_id in set(stored_input.segment_ids)]
    await store.delete(scope, record_ids)
    return True


async def _load_input(store: RecordStore, scope: RecordScope, response_id: str) -> SegmentedInput | None:
    record_type: Any = SegmentedInput | Items
    found = (await store.get("input", scope, [response_id], record_type)).get(response_id)
    return SegmentedInput([], found) if isinstance(found, list) else found


def _list_call_ids(output: Items) -> list[str]:
    return [item["call_id"] for item in output if "call_id" in item]


def is_reasoning(item: object) -> bool:
    return type(item) is dict and item.get("type") == "reasoning"


def add_model_label(item: Any, model_id: str) -> Any:
    return item | {_MODEL_LABEL: model_id} if is_reasoning(item) else item


def _remove_model_label(item: JsonObject) -> JsonObject:
    return {key: value for key, value in item.items() if key != _MODEL_LABEL}


def replace_reasoning_with_reference(item: JsonObject) -> JsonObject:
    return {"type": "item_reference", "id": item["id"]} if is_reasoning(item) else item


def restrict_to_model(item: JsonObject | None, model: ModelIdentity) -> JsonObject:
    """Return the stored `item` as `model` may read it. None stands for reasoning that is no longer stored.

    Missing or foreign reasoning becomes an empty item, which adds nothing to the prompt and keeps the
    indexes of the other items.
    """
    if item is None or (is_reasoning(item) and not model.can_read(item.get(_MODEL_LABEL))):
        return {"type": "reasoning"}
    return _remove_model_label(item)


def get_input_items(body: JsonObject) -> Items | None:
    """Return the `input` field of `body` as a list of items, or None if it has an invalid type."""
    value = body.get("input")
    if type(value) is str:
        return [{"role": "user", "content": value}]
    return [] if value is None else value if isinstance(value, list) else None


def iter_references(items: Items) -> Iterator[tuple[int, object]]:
    """Yield the index and id of each item reference in `items`. A reference may omit its `type`."""
    for index, item in enumerate(items):
        if type(item) is dict:
            kind = item.get("type")
            if kind == "item_reference" or (kind is None and "id" in item and "role" not in item):
                yield index, item.get("id")
