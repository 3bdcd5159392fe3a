"""Queries between workers. Each keeps its own records, and answers the others on a Unix socket."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from pathlib import Path

from turnwright.types.errors import SetupError

_QUERY_TIMEOUT = 30.0


class WorkerGroup:
    """The workers whose sockets are in `directory`, which only their user can read.

    `answer_query` answers for this worker. If `directory` is None, there are no others.
    """

    def __init__(self, directory: Path | None, answer_query: Callable[[bytes], Awaitable[bytes]]) -> None:
        self._path = directory / f"{os.getpid()}.sock" if directory else None
        self._answer_query = answer_query
        self._server: asyncio.Server | None = None

    async def start(self) -> None:
        if self._path is None:
            return
        try:
            self._server = await asyncio.start_unix_server(self._serve_connection, self._path)
        except OSError as error:
            raise SetupError(
                f"The inspector cannot listen on {self._path}: {error}. Set TMPDIR to a short, writable path."
            ) from None

    def close(self) -> None:
        if self._server:
            self._server.close()

    async def broadcast_query(self, query: bytes) -> list[bytes]:
        """Return the non-empty answers of all workers to `query`."""
        others = set(self._path.parent.glob("*.sock")) - {self._path} if self._path else set()
        answers = await asyncio.gather(
            self._answer_query(query), *(_send_query(path, query) for path in others)
        )
        return [answer for answer in answers if answer]

    async def _serve_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(ConnectionError):
            if query := await reader.read():
                answer = await self._answer_query(query)
                writer.writelines((len(answer).to_bytes(8), answer))
                await writer.drain()


async def _send_query(path: Path, query: bytes) -> bytes:
    """Return the answer to `query` from the worker at `path`, or empty bytes if that worker has exited."""
    with suppress(OSError, EOFError):
        async with asyncio.timeout(_QUERY_TIMEOUT):
            reader, writer = await asyncio.open_unix_connection(path)
            with closing(writer):
                writer.write(query)
                writer.write_eof()
                return await reader.readexactly(int.from_bytes(await reader.readexactly(8)))
    return b""
