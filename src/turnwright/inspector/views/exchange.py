"""Decoding of a record's request and response bodies, with the credentials in them redacted."""

import re
from collections.abc import Iterator
from contextlib import suppress

import msgspec
from msgspec import Struct

from turnwright.backends.chat.observed_readers import READERS
from turnwright.backends.http.errors import UpstreamHttpError
from turnwright.captures.token_turn import TokenTurnSnapshot
from turnwright.inspector.record import RequestRecord
from turnwright.protocol.api_error import ApiError
from turnwright.protocol.body import decode_body
from turnwright.protocol.chat_completions import CHAT
from turnwright.turn.chat.deltas import ResponseAccumulator
from turnwright.types.errors import RequestError
from turnwright.types.events import ChatDelta
from turnwright.types.request import JsonObject, Request

# Gateways accept these at the top level, and MCP servers are declared with them.
_CREDENTIAL_FIELDS = ("api_key", "authorization", "authorization_token", "headers", "extra_headers")
# The same fields in a body that is not valid JSON.
_CREDENTIAL_TEXT = re.compile(
    rb'("(?:%b)"\s*:\s*)(?:"[^"]*"?|\{[^}]*\}?)' % "|".join(_CREDENTIAL_FIELDS).encode(), re.IGNORECASE
)
_REDACTED = "***"
_CALL_ID = re.compile(rb'"(?:id|call_id)":\s*"((?:call|toolu|chatcmpl-tool)[_-][\w-]{1,128})"')
_MAX_INDENTED_BYTES = 2**20


class Exchange(Struct, frozen=True):
    body: str  # as the client sent it
    fields: JsonObject  # with stored items expanded; empty if the body is not a JSON object
    request: Request | None  # None if the request did not reach a turn
    response: str
    message: ChatDelta | None  # the first choice, as a client parses it from `response`
    call_ids: list[str]
    error: ApiError | None


def has_id(record: RequestRecord, id: str) -> bool:
    """Return whether `id` is the key, request id, response id or a tool call id of `record`."""
    if id in (record.key, record.request_id, record.log_fields.get("response_id")):
        return True
    response, quoted_id = bytes(record.response), msgspec.json.encode(id)
    # Inside generated text these quotes would be escaped, so only a field of the response can match.
    return quoted_id in response and bool(
        re.search(rb'"(?:id|call_id)":\s*' + re.escape(quoted_id), response)
    )


def decode_exchange(record: RequestRecord) -> Exchange:
    body, response = record.body, bytes(record.response)
    fields = _try_decode_object(body)
    if fields is None:
        body, fields = _CREDENTIAL_TEXT.sub(rb'\1"***"', body), {}
    elif credentials := list(_redact_credentials(fields)):
        body = msgspec.json.encode(fields)
        for credential in credentials:  # A response may echo the request's tools.
            response = response.replace(msgspec.json.encode(credential), msgspec.json.encode(_REDACTED))
    if record.expanded_body:
        fields = decode_body(record.expanded_body)
        list(_redact_credentials(fields))
    message, response_error = _read_message(record)
    return Exchange(
        _format_json(body),
        fields,
        _read_request(record, fields),
        _format_json(response),
        message,
        [call_id.decode() for call_id in dict.fromkeys(_CALL_ID.findall(response))],
        record.error or response_error,
    )


def decode_request(record: RequestRecord) -> Request | None:
    """Return only the parsed request of `record`, which is cheaper than `decode_exchange`."""
    return _read_request(record, _try_decode_object(record.expanded_body or record.body) or {})


def _read_request(record: RequestRecord, fields: JsonObject) -> Request | None:
    protocol, turns = record.protocol, record.turns
    if protocol and turns:
        with suppress(RequestError):
            if isinstance(turns[0], TokenTurnSnapshot):
                return protocol.read(fields).request
            return protocol.read_known_fields(fields, CHAT.known_fields).request
    return None


def _read_message(record: RequestRecord) -> tuple[ChatDelta | None, ApiError | None]:
    """Return the message in the response of `record`, and the error that the response reports."""
    response, status = bytes(record.response), record.log_fields.get("status", 200)
    if status >= 400 and response and not record.is_streamed:
        return None, _to_api_error(UpstreamHttpError.from_response_body(response, status))
    if not (record.protocol and response):
        return None, None
    reader, received = READERS[record.protocol.name](streamed=record.is_streamed), ResponseAccumulator()
    try:
        # One event at a time, so that an error event does not hide the output before it.
        for chunk in response.splitlines(keepends=True) if record.is_streamed else [response]:
            for delta in reader.feed(chunk):
                received.add(delta)
        for delta in reader.close():
            received.add(delta)
    except UpstreamHttpError as error:
        return received.build_response(), _to_api_error(error)
    return received.build_response(), None


def _to_api_error(error: UpstreamHttpError) -> ApiError:
    return ApiError(error.status, error.message[:2000], error.code, error.param)


def _redact_credentials(fields: JsonObject) -> Iterator[str]:
    """Replace the credentials in `fields` and in its tools and MCP servers, and yield each old value."""
    lists = (fields.get("tools"), fields.get("mcp_servers"))
    for entry in (fields, *(entry for entries in lists if isinstance(entries, list) for entry in entries)):
        for name in _CREDENTIAL_FIELDS if isinstance(entry, dict) else ():
            if isinstance(value := entry.get(name), dict):
                yield from (header for header in value.values() if isinstance(header, str) and header)
                entry[name] = dict.fromkeys(value, _REDACTED)
            elif isinstance(value, str) and value:
                yield value
                entry[name] = _REDACTED


def _try_decode_object(data: bytes) -> JsonObject | None:
    try:
        return decode_body(data)
    except RequestError:
        return None


def _format_json(data: bytes) -> str:
    """Return `data` as text, indented if it is a JSON object of at most `_MAX_INDENTED_BYTES`."""
    if len(data) <= _MAX_INDENTED_BYTES and _try_decode_object(data):
        with suppress(ValueError):
            data = msgspec.json.format(data)
    return data.decode(errors="replace")
