"""`Inspector`, which answers queries about the records of all workers."""

import asyncio
from pathlib import Path

import msgspec
from msgspec import Struct

from turnwright.inspector.buffer import RecordBuffer
from turnwright.inspector.record import RequestRecord
from turnwright.inspector.views.detail import build_detail
from turnwright.inspector.views.exchange import decode_exchange, has_id
from turnwright.inspector.views.prompt import (
    PreviousPrompt,
    PreviousPromptQuery,
    build_previous_prompt_query,
    find_previous_prompt,
)
from turnwright.inspector.views.summary import encode_summary
from turnwright.inspector.workers import WorkerGroup
from turnwright.types.events import Finish


class _ListQuery(Struct, tag=True):
    id: str


class _DetailQuery(Struct, tag=True):
    key: str


class _CaptureQuery(Struct, tag=True):
    key: str
    choice: int


class _DeleteQuery(Struct, tag=True):
    tenant: str
    response_id: str


_Query = _ListQuery | _DetailQuery | _CaptureQuery | _DeleteQuery | PreviousPromptQuery
_Entry = tuple[float, str, bytes]  # a record's time, key and JSON summary


class Inspector:
    """The records in `buffer`, and those of the workers whose sockets are in `socket_directory`.

    An `id` parameter is a request id, a response id, a tool call id or a record's key.
    """

    def __init__(self, buffer: RecordBuffer, socket_directory: Path | None = None) -> None:
        self.buffer = buffer
        self.workers = WorkerGroup(socket_directory, self._answer_query)

    async def list_summaries(self, id: str = "") -> list[bytes]:
        """Return the JSON summary of each record that has `id`, or of every record, newest first."""
        return [summary for _, _, summary in await self._list_entries(id)]

    async def get_detail(self, id: str) -> bytes | None:
        """Return the JSON view of the newest record that has `id`."""
        entries = await self._list_entries(id)
        answers = await self._broadcast_query(_DetailQuery(entries[0][1])) if entries else []
        return answers[0] if answers else None

    async def get_capture(self, id: str, choice: int) -> bytes | None:
        """Return the capture of `choice` in the newest record that has `id`, if that choice has ended."""
        entries = await self._list_entries(id)
        answers = await self._broadcast_query(_CaptureQuery(entries[0][1], choice)) if entries else []
        return answers[0] if answers else None

    async def delete_response(self, tenant: str, response_id: str) -> None:
        """Remove the record of `response_id`, if it belongs to `tenant`."""
        await self._broadcast_query(_DeleteQuery(tenant, response_id))

    async def load_record(self, record: RequestRecord) -> RequestRecord:
        """Return a copy of `record` that has all of its content, for a view to read in a thread."""
        return record.take_snapshot()

    async def _broadcast_query(self, query: _Query) -> list[bytes]:
        return await self.workers.broadcast_query(msgspec.msgpack.encode(query))

    async def _list_entries(self, id: str) -> list[_Entry]:
        answers = await self._broadcast_query(_ListQuery(id))
        entries = (entry for answer in answers for entry in msgspec.msgpack.decode(answer, type=list[_Entry]))
        return sorted(entries, reverse=True)

    async def _answer_query(self, data: bytes) -> bytes:
        """Answer the encoded query `data` from this worker's records. Decoding runs in a thread."""
        records = self.buffer.list_records()
        match msgspec.msgpack.decode(data, type=_Query):
            case _ListQuery(id):
                if id:
                    records = await asyncio.to_thread(lambda: [one for one in records if has_id(one, id)])
                return msgspec.msgpack.encode([(one.time, one.key, encode_summary(one)) for one in records])
            case _DetailQuery(key) if record := self.buffer.get_record(key):
                return await self._encode_detail(await self.load_record(record))
            case _CaptureQuery(key, choice) if record := self.buffer.get_record(key):
                return await asyncio.to_thread(_encode_capture, await self.load_record(record), choice)
            case _DeleteQuery(tenant, response_id):
                for record in records:
                    if (record.tenant, record.log_fields.get("response_id")) == (tenant, response_id):
                        self.buffer.remove_record(record)
            case PreviousPromptQuery() as query:
                if previous := await asyncio.to_thread(find_previous_prompt, records, query):
                    return msgspec.msgpack.encode(previous)
        return b""

    async def _encode_detail(self, record: RequestRecord) -> bytes:
        exchange = await asyncio.to_thread(decode_exchange, record)
        query = await asyncio.to_thread(build_previous_prompt_query, record, exchange.request)
        answers = await self._broadcast_query(query) if query else []
        candidates = [msgspec.msgpack.decode(answer, type=PreviousPrompt) for answer in answers]
        previous = max(candidates, key=lambda prompt: (prompt.issued_call, prompt.time), default=None)
        return await asyncio.to_thread(lambda: msgspec.json.encode(build_detail(record, exchange, previous)))


def _encode_capture(record: RequestRecord, choice: int) -> bytes:
    finish: Finish | None = record.finishes.get(choice)
    if finish is None or not record.turns:
        return b""
    return msgspec.json.encode(record.turns[choice].build_capture(decode_exchange(record).fields, finish))
