"""A server-sent events response that a callback can write to without waking a task."""

from collections.abc import Callable, Mapping
from time import monotonic
from typing import cast

from aiohttp import HttpVersion11, web
from aiohttp.http import StreamWriter

from turnwright.protocol.api_error import ApiError
from turnwright.protocol.sse import EVENT_STREAM
from turnwright.server.connections import ClientConnection
from turnwright.server.context import REQUEST_CONTEXT

_HEADERS = {
    "Content-Type": EVENT_STREAM,
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # disables nginx's response buffering
}


class _EventStreamResponse(web.StreamResponse):
    _send_headers_immediately = False  # sent in one packet with the first events


class SseWriter:
    """Writer of one server-sent events response.

    `encode_error` returns the events that end the stream when the server aborts it. If it is None, aborting
    closes the connection.
    """

    __slots__ = (
        "_connection",
        "_encode_error",
        "_is_chunked",
        "_recorder",
        "_request",
        "_transport",
        "_written_at",
        "response",
    )

    def __init__(
        self,
        request: web.Request,
        encode_error: Callable[[ApiError], bytes] | None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        if request.transport is None:
            raise ConnectionResetError
        self.response = _EventStreamResponse(headers=_HEADERS)
        self.response.headers.update(headers or {})
        self._request = request
        self._recorder = request[REQUEST_CONTEXT].recorder
        self._encode_error = encode_error
        self._transport = request.transport
        self._connection = ClientConnection.from_request(request)
        # HTTP/1.0, which nginx uses for upstreams by default, has no chunked transfer encoding.
        self._is_chunked = request.version >= HttpVersion11
        self._written_at = monotonic()

    @property
    def idle_seconds(self) -> float:
        return monotonic() - self._written_at

    async def open(self, events: bytes = b"") -> None:
        """Send the headers and the initial `events` without yielding to the event loop."""
        await self.response.prepare(self._request)
        await cast(StreamWriter, self._request.writer).write(events, drain=False)
        if self._recorder:
            self._recorder.record_events(events)
        self._request[REQUEST_CONTEXT].abort = self.abort

    def write(self, events: bytes) -> bool:
        """Write `events`. Return False if the write buffer is full, in which case await `drain` next."""
        # An empty chunk would terminate the body.
        if events and not self._transport.is_closing():
            self._transport.write(b"%x\r\n%b\r\n" % (len(events), events) if self._is_chunked else events)
            self._written_at = monotonic()
            if self._recorder:
                self._recorder.record_events(events)
        return not self._connection.is_write_paused

    async def drain(self) -> None:
        """Wait for the write buffer to drain. After `--client-timeout`, the handler is cancelled instead."""
        await self._request.writer.drain()

    def abort(self, error: ApiError) -> web.StreamResponse:
        """End the stream with `error`, or close the connection if the stream has no error format."""
        if self._encode_error:
            self.write(self._encode_error(error))
        else:
            self._transport.close()
        return self.response
