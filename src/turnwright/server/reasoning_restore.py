"""Restoration of stored reasoning that a client omitted from its message history."""

from collections import Counter

from msgspec.structs import replace

from turnwright.server.store.database import StoreUnavailableError
from turnwright.server.store.reasoning import (
    StoredReasoning,
    apply_stored_reasoning,
    find_missing_reasoning,
    get_first_call_id,
)
from turnwright.server.store.store import RecordStore
from turnwright.server.store_scope import StoreAccess
from turnwright.types.request import Request


async def restore_reasoning(
    store: RecordStore | None, access: StoreAccess, request: Request
) -> tuple[Request, Counter[str]]:
    """Return `request` with its model's stored reasoning restored, and the lookups counted by outcome.

    Another model's reasoning counts as a miss. If `store` fails, `request` is returned unchanged.
    """
    if store is None or not (missing := find_missing_reasoning(request.messages)):
        return request, Counter()

    async def load_readable_records(call_ids: set[str]) -> dict[str, StoredReasoning]:
        found = await store.get("reasoning", access.scope, call_ids, StoredReasoning)
        return {call_id: record for call_id, record in found.items() if access.model.can_read(record.model)}

    try:
        records = await load_readable_records(set(missing.values()))
        turn_ids = [get_first_call_id(call_id, records) for call_id in missing.values()]
        records |= await load_readable_records(set(turn_ids) - set(missing.values()))
    except StoreUnavailableError:
        return request, Counter(unavailable=len(missing))
    outcomes = Counter("hit" if turn_id in records else "miss" for turn_id in turn_ids)
    messages = apply_stored_reasoning(request.messages, missing, records)
    has_later_calls = any(message.calls for message in messages[max(missing) + 1 :])
    is_restored = turn_ids[-1] in records and not has_later_calls
    return replace(request, messages=messages, has_restored_reasoning=is_restored), outcomes
