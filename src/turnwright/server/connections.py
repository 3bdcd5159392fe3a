"""Client connections: acceptance within the file descriptor limit, and timeouts for stalled clients.

The event loop's own server accepts until no descriptor is left, after which every engine request fails. Here,
connections beyond the limit wait in the kernel's accept queue.
"""

import asyncio
import socket
from collections.abc import Callable
from time import monotonic
from typing import cast

from aiohttp import web

from turnwright.server.descriptors import SPARE_CONNECTIONS, compute_connection_limit

_BACKLOG = 4096
_RETRY_DELAY = 0.1
# A connection that has been idle for less may have a request in flight.
_EVICT_AFTER_SECONDS = 2.0


class ConnectionAcceptor:
    def __init__(
        self, listener: socket.socket, server: web.Server, max_requests: int, client_timeout: float
    ) -> None:
        self.server = server
        self.client_timeout = client_timeout
        self.idle_since: dict[ClientConnection, float] = {}  # the longest idle comes first
        self._listener = listener
        self._loop = asyncio.get_running_loop()
        self._free_slots = compute_connection_limit(max_requests)
        self._opening_tasks: set[asyncio.Task[None]] = set()
        self._retry_timer: asyncio.TimerHandle | None = None
        listener.setblocking(False)
        listener.listen(_BACKLOG)
        self._loop.add_reader(listener, self._accept_connection)

    @property
    def is_nearly_full(self) -> bool:
        return self._free_slots < SPARE_CONNECTIONS

    def close(self) -> None:
        """Stop listening, and leave established connections open."""
        self._resume_accepting()
        self._loop.remove_reader(self._listener)
        self._listener.close()

    def release_slot(self) -> None:
        """Free the slot of a closed connection, and resume accepting."""
        self._free_slots += 1
        self._resume_accepting()

    def _accept_connection(self) -> None:
        if self._free_slots <= 0:
            return self._evict_idle_connection()
        try:
            client, _ = self._listener.accept()
        except BlockingIOError, ConnectionError:
            return  # Another worker accepted it, or the client disconnected.
        except OSError:
            return self._evict_idle_connection()  # Something else has exhausted the descriptors.
        self._free_slots -= 1
        task = self._loop.create_task(self._open_connection(client))
        self._opening_tasks.add(task)
        task.add_done_callback(self._opening_tasks.discard)

    async def _open_connection(self, client: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(lambda: ClientConnection(self), client)
        except OSError:
            client.close()
            self.release_slot()

    def _evict_idle_connection(self) -> None:
        """Close the longest-idle connection, and pause accepting until one closes or a timer fires."""
        self._loop.remove_reader(self._listener)
        self._retry_timer = self._loop.call_later(_RETRY_DELAY, self._resume_accepting)
        for connection, since in self.idle_since.items():
            if monotonic() - since < _EVICT_AFTER_SECONDS:
                break
            if connection.transport and not connection.transport.get_write_buffer_size():
                return connection.force_close()

    def _resume_accepting(self) -> None:
        if self._retry_timer:
            self._retry_timer.cancel()
            self._retry_timer = None
            self._loop.add_reader(self._listener, self._accept_connection)


class ClientConnection(web.RequestHandler):
    """An aiohttp protocol with timeouts for a client to send its headers and to read its response."""

    __slots__ = ("_abort", "_header_deadline", "_read_deadline", "acceptor")

    def __init__(self, acceptor: ConnectionAcceptor) -> None:
        # aiohttp would decompress bodies on the event loop, and would continue after an error response.
        super().__init__(
            acceptor.server,
            loop=asyncio.get_running_loop(),
            auto_decompress=False,
            access_log=None,  # type: ignore[arg-type]
        )
        self.acceptor = acceptor
        self._header_deadline: asyncio.TimerHandle | None = None
        self._read_deadline: asyncio.TimerHandle | None = None

    @staticmethod
    def from_request(request: web.Request) -> ClientConnection:
        return cast(ClientConnection, request.protocol)

    @property
    def is_write_paused(self) -> bool:
        """Whether the write buffer is full, because the client reads too slowly."""
        return self._read_deadline is not None

    def mark_busy(self) -> None:
        self.acceptor.idle_since.pop(self, None)
        if self._header_deadline:
            self._header_deadline.cancel()
            self._header_deadline = None

    def mark_idle(self) -> None:
        if self.transport:
            self.acceptor.idle_since[self] = monotonic()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        # aiohttp drops its transport reference on close, but unsent data keeps the transport open.
        self._abort = cast(asyncio.Transport, transport).abort
        self.mark_idle()
        self._start_header_timer()

    def data_received(self, data: bytes) -> None:
        # There is no timeout between requests, since a reverse proxy keeps idle connections open.
        if data and not self._header_deadline and self in self.acceptor.idle_since:
            self._start_header_timer()
        super().data_received(data)

    def pause_writing(self) -> None:
        self._read_deadline = self._schedule_client_timeout(self._abort)
        super().pause_writing()

    def resume_writing(self) -> None:
        self._cancel_read_timer()
        super().resume_writing()

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        self.mark_busy()
        self._cancel_read_timer()
        self.acceptor.release_slot()

    def _start_header_timer(self) -> None:
        self._header_deadline = self._schedule_client_timeout(self.force_close)

    def _cancel_read_timer(self) -> None:
        if self._read_deadline:
            self._read_deadline.cancel()
            self._read_deadline = None

    def _schedule_client_timeout(self, close: Callable[[], None]) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(self.acceptor.client_timeout, close)
