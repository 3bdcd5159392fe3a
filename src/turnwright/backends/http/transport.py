"""Streaming HTTP client for engines. It parses in `data_received`, so that no task wakes per token."""

import asyncio
import errno
import os
import re
import socket
import ssl
from collections.abc import Mapping
from typing import Protocol, cast
from urllib.parse import quote, urlsplit

import httptools

from turnwright.backends.http.json_body import JsonBody, RequestUpload
from turnwright.types.errors import SetupError

CONNECT_TIMEOUT_SECONDS = 10.0
# Below the 5 s after which the engines' own servers close an idle connection.
IDLE_TIMEOUT_SECONDS = 4.0
# The total that all uploads may write per event loop iteration, so that streams are not delayed.
_UPLOAD_BYTES_PER_PASS = 2 << 20
_MIN_SLICE_BYTES = 32 << 10
_KEPT_HEADERS = (b"location", b"retry-after")


class BodyListener(Protocol):
    """Callbacks for a response body: `on_data` once per socket read, then `on_close` exactly once."""

    def on_data(self, status: int, data: bytes) -> None: ...

    def on_close(self, status: int, cause: str) -> None:
        """Handle the end of the exchange. `status` is 0 with no response; `cause` is "" if it completed."""


class ConnectionPool:
    """Keep-alive connection pool for one engine, with its URL and API key."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            self.port = parts.port or {"http": 80, "https": 443}.get(parts.scheme)
            authority = parts.netloc.encode("idna").decode()
            usable = parts.scheme in ("http", "https") and parts.hostname and not parts.query
        except ValueError:
            usable = False
        # The URL is not quoted back, since it may hold a password.
        if not usable or "@" in authority:
            raise SetupError(
                "The engine's URL must look like http://HOST:PORT or https://HOST/PREFIX, with no "
                "userinfo or query: correct --engine, and pass any API key with --engine-api-key."
            )
        self.api_key = (api_key or "").strip()
        if not re.fullmatch(r"[ -~]*", self.api_key):
            raise SetupError("--engine-api-key must contain only printable ASCII characters.")

        self.host = parts.hostname
        self.tls = ssl.create_default_context() if parts.scheme == "https" else None
        # Accept an OpenAI-style base URL, which ends in /v1.
        self._prefix = quote(parts.path.rstrip("/").removesuffix("/v1"), safe="/%:@=+,;")
        self.url = f"{parts.scheme}://{authority}{self._prefix}"
        self.authorization = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        self._headers = {"Host": authority, "User-Agent": "turnwright", **self.authorization}
        self.idle: list[_HttpConnection] = []
        self.open: set[_HttpConnection] = set()
        self.uploading: set[_HttpConnection] = set()

    def send(
        self, path: str, body: JsonBody | None, headers: Mapping[str, str], listener: BodyListener
    ) -> HttpExchange:
        """POST `body` to `path`, or GET if `body` is None. `listener` is never called synchronously."""
        fields = {**self._headers, **headers}
        if body is not None:
            fields |= {"Content-Type": "application/json", "Content-Length": str(body.size)}
        lines = [f"{'GET' if body is None else 'POST'} {self._prefix}{path} HTTP/1.1"]
        lines += [f"{name}: {value}" for name, value in fields.items()]
        return HttpExchange(self, "\r\n".join([*lines, "", ""]).encode(), body, listener)

    def close(self) -> None:
        for connection in list(self.open):
            connection.abort("Turnwright closed the connection")


class HttpExchange:
    """One request and its response."""

    __slots__ = (
        "_body",
        "_connecting",
        "_connection",
        "_head",
        "_listener",
        "_may_be_stale",
        "_paused",
        "_pool",
        "headers",
        "out_of_descriptors",
        "sent",
        "upload_interrupted",
    )  # fmt: skip

    def __init__(
        self, pool: ConnectionPool, head: bytes, body: JsonBody | None, listener: BodyListener
    ) -> None:
        self._pool = pool
        self._head, self._body = head, body
        self._listener: BodyListener | None = listener
        self._connection: _HttpConnection | None = None
        self._connecting: asyncio.Task[None] | None = None
        self._paused = False
        self._may_be_stale = False  # the connection was reused, and has not responded yet
        self.sent = False  # the engine may have seen the request
        self.upload_interrupted = False  # the engine closed the connection before all of the body was written
        self.out_of_descriptors = False  # no socket could be opened (EMFILE or ENFILE)
        self.headers: dict[str, str] = {}  # those of the response that are in `_KEPT_HEADERS`
        while pool.idle:
            connection = pool.idle.pop()
            if not connection.transport.is_closing():
                self._may_be_stale = True
                self._write_request(connection)
                return
        self._connecting = asyncio.create_task(self._connect())

    def cancel(self) -> None:
        """Close the connection, which makes the engine abort the generation."""
        if self._connecting:
            self._connecting.cancel()
        if connection := self._detach_connection():
            connection.transport.abort()

    def release(self) -> None:
        """Detach the listener, but drain the response so that the connection can be reused."""
        self.set_paused(False)
        if connection := self._detach_connection():
            connection.start_idle_timer()

    def set_paused(self, paused: bool) -> None:
        if paused == self._paused:
            return
        self._paused = paused
        if self._connection and not self._connection.transport.is_closing():
            transport = self._connection.transport
            (transport.pause_reading if paused else transport.resume_reading)()

    def on_body_chunk(self, status: int, data: bytes, is_complete: bool) -> None:
        """Forward the body chunk `data` to the listener. `is_complete` marks the end of the response."""
        self._may_be_stale = False
        self._body = None
        if is_complete:
            self.set_paused(False)
            self._connection = None
        if data and self._listener:
            self._listener.on_data(status, data)
        if is_complete:
            self._notify_close(status, "")

    def on_connection_lost(self, status: int, cause: str, *, by_engine: bool) -> None:
        """Handle a disconnect before the end of the response. Reconnect if a reused connection was stale.
        `by_engine` is whether the engine closed it.
        """
        self._connection = None
        if by_engine and self._may_be_stale:
            # The engine closed this idle connection just as we reused it.
            self._may_be_stale = False
            self._connecting = asyncio.create_task(self._connect())
        else:
            self._notify_close(status, cause)

    async def _connect(self) -> None:
        pool = self._pool
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_SECONDS):
                _, connection = await asyncio.get_running_loop().create_connection(
                    lambda: _HttpConnection(pool),
                    str(pool.host),
                    pool.port or 0,
                    ssl=pool.tls,
                )
        except OSError as error:
            self._connecting = None
            self.out_of_descriptors = error.errno in (errno.EMFILE, errno.ENFILE)
            self._notify_close(0, describe_connection_error(error))
            return
        self._connecting = None
        if connection.transport.is_closing():
            self._notify_close(0, describe_connection_error(None))
        else:
            self._write_request(connection)

    def _write_request(self, connection: _HttpConnection) -> None:
        self._connection = connection
        self.sent, self.upload_interrupted = True, False
        connection.start_exchange(self, RequestUpload(self._head, self._body))
        if self._paused:
            connection.transport.pause_reading()

    def _detach_connection(self) -> _HttpConnection | None:
        connection, self._connection, self._listener = self._connection, None, None
        if connection:
            connection.exchange = None
        return connection

    def _notify_close(self, status: int, cause: str) -> None:
        listener, self._listener = self._listener, None
        if listener:
            listener.on_close(status, cause)


class _HttpConnection(asyncio.Protocol):
    __slots__ = (
        "_body", "_idle_timer", "_is_complete", "_parser", "_pool", "_reusable", "_socket_full", "_status",
        "_upload", "exchange", "on_body", "transport",
    )  # fmt: skip

    transport: asyncio.Transport

    def __init__(self, pool: ConnectionPool) -> None:
        self.exchange: HttpExchange | None = None
        self._pool = pool
        self._parser: httptools.HttpResponseParser | None = None
        self._idle_timer: asyncio.TimerHandle | None = None
        self._status = 0
        self._is_complete = False
        self._reusable = False
        self._upload: RequestUpload | None = None
        self._socket_full = False
        self._body: list[bytes] = []
        # httptools calls this and the other `on_` methods. A list's own method costs no Python frame.
        self.on_body = self._body.append

    def start_exchange(self, exchange: HttpExchange, upload: RequestUpload) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        self.exchange = exchange
        self._parser = httptools.HttpResponseParser(self)
        self._status = 0
        self._is_complete = False
        self._upload = upload
        self._pool.uploading.add(self)
        self._write_slice()

    def _write_slice(self) -> None:
        """Write one slice of the upload, and schedule the next unless the write buffer is full."""
        if self._upload is None or self._socket_full or self.transport.is_closing():
            return
        slice_bytes = max(_UPLOAD_BYTES_PER_PASS // len(self._pool.uploading), _MIN_SLICE_BYTES)
        self.transport.write(self._upload.pop_bytes(slice_bytes))
        if self._upload.done:
            self._end_upload()
        elif not self._socket_full:
            asyncio.get_running_loop().call_soon(self._write_slice)

    def _end_upload(self) -> None:
        self._upload = None
        self._pool.uploading.discard(self)

    def pause_writing(self) -> None:
        self._socket_full = True

    def resume_writing(self) -> None:
        self._socket_full = False
        asyncio.get_running_loop().call_soon(self._write_slice)

    def start_idle_timer(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        self._idle_timer = asyncio.get_running_loop().call_later(IDLE_TIMEOUT_SECONDS, self.transport.abort)

    def abort(self, cause: str) -> None:
        self.transport.abort()
        self._notify_connection_lost(cause, by_engine=False)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._pool.open.add(self)

    def data_received(self, data: bytes) -> None:
        if self._parser is None:  # no request is in flight
            self.transport.abort()
            return
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError, httptools.HttpParserUpgrade:
            self.abort("the response is not valid HTTP")
            return
        body = b"".join(self._body)
        self._body.clear()
        if self._is_complete:
            self._finish_response(body)
        elif self.exchange:
            self.exchange.on_body_chunk(self._status, body, False)

    def _finish_response(self, body: bytes) -> None:
        exchange, self.exchange, self._parser = self.exchange, None, None
        # If the engine rejected the request early, part of it is unsent and the connection is unusable.
        if self._reusable and not (self._upload or self.transport.get_write_buffer_size()):
            self._pool.idle.append(self)
            self.start_idle_timer()
        else:
            self.transport.abort()
        if exchange:
            exchange.on_body_chunk(self._status, body, True)

    def on_header(self, name: bytes, value: bytes) -> None:
        if self.exchange and name.lower() in _KEPT_HEADERS:
            self.exchange.headers[name.lower().decode()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        if self._parser:
            self._status = self._parser.get_status_code()
            self._reusable = self._parser.should_keep_alive()

    def on_message_complete(self) -> None:
        self._is_complete = self._status >= 200

    def connection_lost(self, exc: Exception | None) -> None:
        if self.exchange:
            self.exchange.upload_interrupted = self._upload is not None
        self._end_upload()
        self._pool.open.discard(self)
        if self in self._pool.idle:
            self._pool.idle.remove(self)
        if self._idle_timer:
            self._idle_timer.cancel()
        self._notify_connection_lost(describe_connection_error(exc), by_engine=True)

    def _notify_connection_lost(self, cause: str, *, by_engine: bool) -> None:
        exchange, self.exchange, self._parser = self.exchange, None, None
        if exchange:
            exchange.on_connection_lost(self._status, cause, by_engine=by_engine)


def describe_connection_error(error: Exception | None) -> str:
    """Return a description of the connection failure `error` that contains no address."""
    match error:
        case ssl.SSLCertVerificationError():
            return f"its certificate is not trusted: {error.verify_message}"
        case ssl.SSLError():
            return "the TLS handshake failed"
        case socket.gaierror():
            return "its host name does not resolve"
        case TimeoutError():
            return "the connection timed out"
        case OSError(errno=int(number)):
            return os.strerror(number).lower()
        case _:
            return "the connection closed" if error is None else "the connection failed"
