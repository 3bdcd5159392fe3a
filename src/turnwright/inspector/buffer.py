"""One worker's bounded buffer of records, and the recorder that fills a record during its request."""

import itertools
import secrets
import time
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

from turnwright.backends.backend import PreparedChoice
from turnwright.inspector.record import RequestRecord
from turnwright.protocol.api_error import ApiError
from turnwright.types.events import Finish

MAX_RECORDS = 1000
_RECORD_BYTES = 4096  # a record's objects, log fields and summary
_FAULT_BYTES = 400
_LOGPROB_BYTES = 2048  # one token's entry in `Finish.logprobs`, with its alternatives
_TOKEN_ID_BYTES = 40
# A stream reserves this much at a time, so that a token costs one append and one comparison.
_RESERVATION_BYTES = 16 * 2**10
_MAX_HEADER_CHARS = 200


class RecordBuffer:
    """The newest records that fit in `max_bytes`, running requests included. It is not thread-safe."""

    def __init__(self, max_bytes: int, max_records: int = MAX_RECORDS) -> None:
        self._max_bytes, self._max_records = max_bytes, max_records
        self._records: OrderedDict[str, RequestRecord] = OrderedDict()
        self._keys = map(f"{secrets.token_hex(4)}-{{}}".format, itertools.count(1))
        self.size_bytes = 0

    def list_records(self) -> list[RequestRecord]:
        """Return the records, newest first."""
        return list(reversed(self._records.values()))

    def get_record(self, key: str) -> RequestRecord | None:
        return self._records.get(key)

    def start_recording(
        self, request_id: str, path: str, user_agent: str, log_fields: dict[str, Any]
    ) -> RequestRecorder:
        """Add a record for a request that has just arrived. It shares the live `log_fields`."""
        path, user_agent = path[:_MAX_HEADER_CHARS], user_agent[:_MAX_HEADER_CHARS]
        record = RequestRecord(next(self._keys), request_id, time.time(), path, user_agent, log_fields)
        self._records[record.key] = record
        return RequestRecorder(self, record)

    def resize_record(self, record: RequestRecord, content_bytes: int) -> None:
        """Count `content_bytes` for `record`, and evict the oldest records until the buffer is in bounds.

        Content over half of the limit is discarded instead, so that one request cannot evict all others.
        """
        if record.is_content_discarded or 2 * content_bytes > self._max_bytes:
            record.discard_content()
            content_bytes = 0
        if record.key not in self._records:
            return
        self.size_bytes += _RECORD_BYTES + content_bytes - record.size_bytes
        record.size_bytes = _RECORD_BYTES + content_bytes
        while self.size_bytes > self._max_bytes or len(self._records) > self._max_records:
            self.remove_record(next(iter(self._records.values())))

    def remove_record(self, record: RequestRecord) -> None:
        del self._records[record.key]
        self.size_bytes -= record.size_bytes
        record.discard_content()


class RequestRecorder:
    """The recorder of one request. It keeps references and appends bytes, and never decodes anything."""

    __slots__ = ("_buffer", "_generation_start", "_reserved_response_bytes", "record")

    def __init__(self, buffer: RecordBuffer, record: RequestRecord) -> None:
        self._buffer, self.record = buffer, record
        self._generation_start: float | None = None
        self._reserved_response_bytes = 0

    def record_body(self, body: bytes) -> None:
        """Record the client's `body`, or on a later call the body with its stored items expanded."""
        record = self.record
        if not record.body:
            record.body = body
        elif body is record.body:
            return
        else:
            record.expanded_body = body
        self._buffer.resize_record(record, len(record.body) + len(record.expanded_body))

    def record_choices(
        self, choices: Sequence[PreparedChoice], finishes: Mapping[int, Finish], start_time: float
    ) -> None:
        """Record `choices` and their `perf_counter` start time. The caller adds to `finishes` as they end."""
        self.record.running_choices, self.record.finishes = choices, finishes
        self._generation_start = start_time

    def record_events(self, events: bytes) -> None:
        """Append the server-sent `events` to the response. This runs for every token of a stream."""
        record = self.record
        record.response += events
        if len(record.response) > self._reserved_response_bytes:
            self._reserve_response_bytes()

    def finish_recording(self, log_fields: dict[str, Any], body: object, error: ApiError | None) -> None:
        """Complete the record with the final `log_fields`, and with `body` if the response has one."""
        record = self.record
        record.log_fields, record.error = log_fields, error
        record.response = body if isinstance(body, bytes) else bytes(record.response)
        record.turns = [choice.take_snapshot() for choice in record.running_choices]
        record.running_choices = ()
        if self._generation_start is not None:
            record.generation_seconds = time.perf_counter() - self._generation_start
        size_bytes = len(record.body) + len(record.expanded_body) + len(record.response)
        for index, turn in enumerate(record.turns):
            size_bytes += turn.count_bytes(includes_prompt=not index)
        for finish in record.finishes.values():
            size_bytes += len(finish.faults) * _FAULT_BYTES + len(finish.logprobs or ()) * _LOGPROB_BYTES
            size_bytes += len(finish.token_ids or ()) * _TOKEN_ID_BYTES
        self._buffer.resize_record(record, size_bytes)

    def _reserve_response_bytes(self) -> None:
        record = self.record
        if not record.is_streamed:
            record.is_streamed, record.response = True, bytearray(record.response)
        reserved_bytes = len(record.response) + _RESERVATION_BYTES
        self._buffer.resize_record(record, len(record.body) + len(record.expanded_body) + reserved_bytes)
        self._reserved_response_bytes = 0 if record.is_content_discarded else reserved_bytes
