"""The temporary database for several workers, which the supervisor owns and serves over pipes.

Workers could only share a named SQLite file, and SIGKILL would leave that file on disk.
"""

import sqlite3
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import cast

from turnwright.server.store.config import StoreConfig
from turnwright.server.store.database import StoreUnavailableError
from turnwright.server.store.sqlite import SqliteDatabase


class SharedDatabaseServer:
    def __init__(self, config: StoreConfig) -> None:
        self._database = SqliteDatabase(None, config)
        self._lock = threading.Lock()

    def connect(self) -> Connection:
        """Return a connection for one `SharedDatabaseClient`. A thread serves it until it is closed."""
        server_end, client_end = Pipe()
        threading.Thread(target=self._serve_client, args=(server_end,), daemon=True).start()
        return client_end

    def _serve_client(self, connection: Connection) -> None:
        with connection, suppress(EOFError, OSError):
            while True:
                connection.send(self._call_method(*connection.recv()))

    def _call_method(self, name: str, arguments: Sequence[object]) -> object:
        try:
            with self._lock:
                return getattr(self._database, name)(*arguments)
        except sqlite3.Error as error:
            return StoreUnavailableError(str(error))


class SharedDatabaseClient:
    """A proxy for the supervisor's `SqliteDatabase`, for one thread at a time."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        return cast(list[bytes | None], self._call_method("get", keys))

    def put(self, tenant: str, records: Mapping[str, bytes]) -> bool:
        return bool(self._call_method("put", tenant, records))

    def delete(self, keys: Sequence[str]) -> None:
        self._call_method("delete", keys)

    def run_maintenance(self) -> None:
        self._call_method("run_maintenance")

    def close(self) -> None:
        self._connection.close()

    def _call_method(self, name: str, *arguments: object) -> object:
        try:
            self._connection.send((name, arguments))
            result = self._connection.recv()
        except EOFError, OSError:
            raise StoreUnavailableError("the supervisor has exited") from None
        if isinstance(result, StoreUnavailableError):
            raise result
        return result
