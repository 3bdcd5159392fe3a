"""The record store: access by kind, tenant and id, with a timeout on every database operation."""

import asyncio
import sqlite3
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from turnwright.server.store.config import StoreConfig
from turnwright.server.store.database import Database, StoreUnavailableError
from turnwright.server.store.format import Kind, RecordScope, build_key, unpack_value
from turnwright.server.store.shared import SharedDatabaseClient
from turnwright.server.store.sqlite import SqliteDatabase
from turnwright.types.errors import SetupError


class ThreadedDatabase:
    """An async `Database` that runs each SQLite operation on one thread, to completion even if cancelled."""

    def __init__(self, database: SqliteDatabase | SharedDatabaseClient) -> None:
        self._database = database
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="turnwright-store")

    async def get(self, keys: Sequence[str]) -> list[bytes | None]:
        return await self._run_in_thread(lambda: self._database.get(keys))

    async def put(self, tenant: str, records: Mapping[str, bytes]) -> bool:
        return await self._run_in_thread(lambda: self._database.put(tenant, records))

    async def delete(self, tenant: str, keys: Sequence[str]) -> None:
        await self._run_in_thread(lambda: self._database.delete(keys))

    async def run_maintenance(self) -> None:
        await self._run_in_thread(self._database.run_maintenance)

    async def close(self) -> None:
        await self._run_in_thread(self._database.close)
        self._executor.shutdown()

    async def _run_in_thread[Result](self, operation: Callable[[], Result]) -> Result:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._executor, operation)
        except sqlite3.Error as error:
            raise StoreUnavailableError(str(error)) from None


RecordId = tuple[Kind, str]
Records = Mapping[RecordId, bytes]

# The maximum number of ids that one request may look up, so that it cannot monopolize the database.
MAX_IDS = 10_000
_MAINTENANCE_INTERVAL = 60.0
# After a timeout, operations fail immediately for this long, so that not every request waits.
_BACKOFF_SECONDS = 5.0


class RecordStore:
    """A store of scoped records. `get`, `put` and `delete` can raise StoreUnavailableError."""

    def __init__(self, config: StoreConfig, on_health_change: Callable[[str | None], None]) -> None:
        """Open the database. `on_health_change` receives the cause on failure, and None on recovery."""
        self._config = config
        self._on_health_change = on_health_change
        self._database = _open_database(config)
        self._is_down = False
        self._retry_at = 0.0
        self._maintenance_task = asyncio.create_task(self._run_maintenance_loop())

    async def get[Value](
        self, kind: Kind, scope: RecordScope, ids: Collection[str], value_type: type[Value]
    ) -> dict[str, Value]:
        """Return the records that were found, by id, decoded as `value_type`."""
        if not ids:
            return {}
        keys = [build_key(kind, scope, identifier) for identifier in ids]
        found = await self._run_with_timeout(lambda: self._database.get(keys))

        def unpack_values() -> dict[str, Value]:
            values = (unpack_value(packed, value_type) if packed else None for packed in found)
            return {name: value for name, value in zip(ids, values, strict=True) if value is not None}

        return await asyncio.to_thread(unpack_values)

    async def put(self, scope: RecordScope, records: Records) -> bool:
        """Write all of `records`, as `Database.put` does, or return False if they are too large."""
        keyed = {build_key(kind, scope, identifier): packed for (kind, identifier), packed in records.items()}
        return await self._run_with_timeout(lambda: self._database.put(scope.tenant, keyed))

    async def delete(self, scope: RecordScope, record_ids: Iterable[RecordId]) -> None:
        """Remove one reference from each of `record_ids`, as `Database.delete` does."""
        keys = [build_key(kind, scope, identifier) for kind, identifier in record_ids]
        await self._run_with_timeout(lambda: self._database.delete(scope.tenant, keys))

    async def close(self) -> None:
        self._maintenance_task.cancel()
        await asyncio.wait([self._maintenance_task])
        with suppress(TimeoutError):
            await asyncio.wait_for(self._database.close(), self._config.timeout_seconds)

    async def _run_maintenance_loop(self) -> None:
        while True:
            with suppress(StoreUnavailableError):
                await self._run_with_timeout(self._database.run_maintenance)
            await asyncio.sleep(_MAINTENANCE_INTERVAL)

    async def _run_with_timeout[Value](self, operation: Callable[[], Awaitable[Value]]) -> Value:
        timeout = self._config.timeout_seconds
        timeout_message = f"timed out after {timeout:g} s (--store-timeout)"
        if time.monotonic() < self._retry_at:
            raise StoreUnavailableError(timeout_message)
        try:
            async with asyncio.timeout(timeout):
                result = await operation()
        except TimeoutError:
            self._retry_at = time.monotonic() + _BACKOFF_SECONDS
            self._report_health(timeout_message)
            raise StoreUnavailableError(timeout_message) from None
        except StoreUnavailableError as error:
            self._report_health(str(error))
            raise
        self._report_health(None)
        return result

    def _report_health(self, cause: str | None) -> None:
        if self._is_down != (cause is not None):
            self._is_down = cause is not None
            self._on_health_change(cause)


def _open_database(config: StoreConfig) -> Database:
    if isinstance(config.location, Path):
        return ThreadedDatabase(SqliteDatabase(config.location, config))
    if isinstance(config.location, Connection):
        return ThreadedDatabase(SharedDatabaseClient(config.location))
    if config.location == "temporary":
        return ThreadedDatabase(SqliteDatabase(None, config))
    if not config.location.startswith(("redis://", "rediss://")):
        raise SetupError("--store: a URL must begin with redis:// or rediss://. For SQLite, pass a path.")
    try:
        from turnwright.server.store.redis import RedisDatabase
    except ModuleNotFoundError:
        raise SetupError(
            "--store with a URL needs redis-py: install Turnwright with its [redis] extra."
        ) from None
    return RedisDatabase(config.location, config)
