"""Writers of a finished request's records to the store."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from turnwright.protocol.responses.writer import ResponsesWriter
from turnwright.protocol.store_error import add_store_error
from turnwright.server.metrics import ModelMetrics
from turnwright.server.store.database import StoreUnavailableError
from turnwright.server.store.reasoning import ReasoningCollector, build_reasoning_records
from turnwright.server.store.responses import PackedInput, build_response_records
from turnwright.server.store.store import Records, RecordStore
from turnwright.server.store_scope import StoreAccess
from turnwright.types.events import Event


class StoreWriter(Protocol):
    def record_events(self, choice: int, events: Sequence[Event]) -> None: ...

    async def save_records(self, final_bytes: bytes) -> bytes:
        """Write the records, and return the bytes to send instead of `final_bytes`, the response's end."""


class ReasoningStoreWriter:
    """Writer of a Chat or Messages request's tool-call reasoning. A failure is set in `store_error`."""

    def __init__(
        self, store: RecordStore, access: StoreAccess, metrics: ModelMetrics, choice_count: int
    ) -> None:
        self._write = partial(_write_records, store, access, metrics, "reasoning")
        self._model_id = access.model.id
        self._turns = [ReasoningCollector() for _ in range(choice_count)]

    def record_events(self, choice: int, events: Sequence[Event]) -> None:
        self._turns[choice].feed(events)

    async def save_records(self, final_bytes: bytes) -> bytes:
        outcomes = await asyncio.gather(
            *(
                self._write(
                    partial(build_reasoning_records, "".join(turn.fragments), turn.call_ids, self._model_id)
                )
                for turn in self._turns
                if turn.call_ids
            )
        )
        cause = next((outcome for outcome in outcomes if outcome != "stored"), None)
        return add_store_error(final_bytes, cause) if cause else final_bytes


class ResponseStoreWriter:
    """Writer of a Responses request's input, response and reasoning. A failure is set in `store_error`."""

    def __init__(
        self,
        store: RecordStore,
        access: StoreAccess,
        metrics: ModelMetrics,
        writer: ResponsesWriter,
        packed_input: PackedInput,
    ) -> None:
        self._write = partial(_write_records, store, access, metrics, "response")
        self._model_id = access.model.id
        self._writer = writer
        self._packed_input = packed_input

    def record_events(self, choice: int, events: Sequence[Event]) -> None:
        """Ignore `events`, which the `ResponsesWriter` collects."""

    async def save_records(self, final_bytes: bytes) -> bytes:
        if (response := self._writer.response) is None:
            return final_bytes
        outcome = await self._write(
            partial(build_response_records, response, self._packed_input, self._model_id)
        )
        return final_bytes if outcome == "stored" else self._writer.report_store_error(final_bytes, outcome)


async def _write_records(
    store: RecordStore,
    access: StoreAccess,
    metrics: ModelMetrics,
    kind: str,
    build_records: Callable[[], Records],
) -> str:
    """Write the result of `build_records`, and return the outcome: stored, too_large or unavailable."""
    try:
        is_stored = await store.put(access.scope, await asyncio.to_thread(build_records))
        outcome = "stored" if is_stored else "too_large"
    except StoreUnavailableError:
        outcome = "unavailable"
    metrics.count_store_write(kind, outcome)
    return outcome
