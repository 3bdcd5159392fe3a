"""The store's SQLite database, which the processes of one machine can share."""

import os
import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from turnwright.server.store.config import StoreConfig
from turnwright.server.store.format import compute_charged_bytes
from turnwright.types.errors import SetupError

_APPLICATION_ID = int.from_bytes(b"Trnw")
_VERSION = 2
# Values have their own table, so that adding a reference does not rewrite a large row.
_SCHEMA = (
    "CREATE TABLE entries (sequence INTEGER PRIMARY KEY, key TEXT UNIQUE, tenant TEXT, size INTEGER, "
    "reference_count INTEGER, written REAL)",
    "CREATE INDEX entries_by_tenant ON entries (tenant, sequence)",
    "CREATE INDEX entries_by_age ON entries (written)",
    "CREATE TABLE contents (key TEXT PRIMARY KEY, value BLOB)",
    "CREATE TABLE usage (tenant TEXT PRIMARY KEY, size INTEGER)",
    """CREATE TRIGGER entry_inserted AFTER INSERT ON entries BEGIN
        INSERT INTO usage VALUES (new.tenant, new.size) ON CONFLICT DO UPDATE SET size = size + new.size;
    END""",
    """CREATE TRIGGER entry_resized AFTER UPDATE OF size ON entries BEGIN
        UPDATE usage SET size = size + new.size - old.size WHERE tenant = old.tenant;
    END""",
    """CREATE TRIGGER entry_deleted AFTER DELETE ON entries BEGIN
        UPDATE usage SET size = size - old.size WHERE tenant = old.tenant;
        DELETE FROM contents WHERE key = old.key;
    END""",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {_VERSION}",
)
_MIGRATION_FROM_1 = (
    *_SCHEMA,
    "INSERT INTO entries SELECT NULL, key, '', size, 1, created FROM records ORDER BY start",
    "INSERT INTO contents SELECT key, value FROM records",
    "DROP TABLE records",
)
_SELECT_VALUE = "SELECT value FROM entries JOIN contents USING (key) WHERE key = ? AND written > ?"
_UPSERT_ENTRY = """
    INSERT INTO entries VALUES ((SELECT max(sequence) + 1 FROM entries), ?, ?, ?, 1, ?)
    ON CONFLICT (key) DO UPDATE SET sequence = excluded.sequence, size = excluded.size,
        reference_count = reference_count + 1, written = excluded.written
"""
_UPSERT_VALUE = """
    INSERT INTO contents VALUES (?, ?)
    ON CONFLICT DO UPDATE SET value = excluded.value WHERE value != excluded.value
"""
_EVICT_ONE = """
    DELETE FROM entries WHERE sequence = (
        SELECT min(sequence) FROM entries WHERE tenant = (SELECT tenant FROM usage ORDER BY size DESC LIMIT 1)
    )
"""


class SqliteDatabase:
    """The blocking form of `Database`, for one thread at a time. Its methods raise sqlite3.Error."""

    def __init__(self, path: Path | None, config: StoreConfig) -> None:
        """Open `path`. For None, SQLite uses an unlinked file, which not even SIGKILL leaves behind."""
        self._config = config
        try:
            self._connection = _open_connection(path, config.timeout_seconds)
        except (OSError, sqlite3.Error) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise SetupError(f"--store: cannot use {path}: {cause}. Choose another file.") from None

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        cutoff = self._get_expiry_cutoff()
        with _begin_transaction(self._connection, "DEFERRED"):
            rows = (self._connection.execute(_SELECT_VALUE, (key, cutoff)).fetchone() for key in keys)
            return [row[0] if row else None for row in rows]

    def put(self, tenant: str, records: Mapping[str, bytes]) -> bool:
        execute, max_bytes = self._connection.execute, self._config.max_bytes
        size = sum(map(compute_charged_bytes, records.values()))
        with _begin_transaction(self._connection, "IMMEDIATE"):
            [(reserved,)] = execute("SELECT total(min(size, ?)) FROM usage WHERE tenant != ?", (size, tenant))
            if size + reserved > max_bytes:
                return False
            for key, value in records.items():
                execute(_UPSERT_ENTRY, (key, tenant, compute_charged_bytes(value), time.time()))
                execute(_UPSERT_VALUE, (key, value))
            while execute("SELECT total(size) FROM usage").fetchone()[0] > max_bytes:
                if not execute(_EVICT_ONE).rowcount:
                    raise sqlite3.DatabaseError("the usage table counts records that do not exist")
        return True

    def delete(self, keys: Sequence[str]) -> None:
        execute = self._connection.execute
        with _begin_transaction(self._connection, "IMMEDIATE"):
            if execute("SELECT 1 FROM entries WHERE key = ?", (keys[0],)).fetchone():
                for key in keys:
                    execute("DELETE FROM entries WHERE key = ? AND reference_count = 1", (key,))
                    execute("UPDATE entries SET reference_count = reference_count - 1 WHERE key = ?", (key,))

    def run_maintenance(self) -> None:
        self._connection.execute("DELETE FROM entries WHERE written <= ?", (self._get_expiry_cutoff(),))
        # The write-ahead log contains deleted records until it is truncated. If a backup is reading the file,
        # defer that to the next call rather than block the queued requests.
        self._connection.execute("PRAGMA busy_timeout = 0")
        try:
            self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
        finally:
            self._connection.execute(f"PRAGMA busy_timeout = {int(self._config.timeout_seconds * 1000)}")

    def close(self) -> None:
        self._connection.close()

    def _get_expiry_cutoff(self) -> float:
        return time.time() - self._config.ttl_seconds


@contextmanager
def _begin_transaction(connection: sqlite3.Connection, mode: str) -> Iterator[None]:
    with connection:
        connection.execute(f"BEGIN {mode}")
        yield


def _open_connection(path: Path | None, timeout_seconds: float) -> sqlite3.Connection:
    if path and not path.exists():
        # SQLite creates its -wal and -shm files with the mode of this one.
        os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
    connection = sqlite3.connect(
        path.absolute() if path else "",
        timeout=timeout_seconds,
        isolation_level=None,
        check_same_thread=False,
    )
    try:
        connection.execute("PRAGMA secure_delete = ON").fetchall()
        _upgrade_schema(connection, path)
        _use_write_ahead_log(connection, timeout_seconds)
        connection.execute("PRAGMA synchronous = NORMAL")
    except SetupError, sqlite3.Error:
        connection.close()
        raise
    return connection


def _use_write_ahead_log(connection: sqlite3.Connection, timeout_seconds: float) -> None:
    """Switch `connection` to WAL mode, retrying on SQLITE_BUSY for up to `timeout_seconds`.

    SQLite's busy timeout does not apply to this lock, and workers open a new file concurrently.
    """
    deadline = time.monotonic() + timeout_seconds
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL").fetchall()
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
        time.sleep(0.01)


def _upgrade_schema(connection: sqlite3.Connection, path: Path | None) -> None:
    """Create the schema in an empty database, or migrate an older one, in one transaction on `connection`."""
    if _list_upgrade_statements(connection, path):
        with _begin_transaction(connection, "IMMEDIATE"):
            # Another process may have taken the lock first.
            for statement in _list_upgrade_statements(connection, path):
                connection.execute(statement)


def _list_upgrade_statements(connection: sqlite3.Connection, path: Path | None) -> Sequence[str]:
    """Return the statements that make the schema of `connection` current. Raise SetupError for an unknown
    database.
    """
    if not connection.execute("SELECT 1 FROM sqlite_master").fetchall():
        return _SCHEMA
    [(application, version)] = connection.execute("SELECT * FROM pragma_application_id, pragma_user_version")
    if application != _APPLICATION_ID:
        raise SetupError(f"--store: {path} is another program's database. Choose another file.")
    if version not in (1, _VERSION):
        raise SetupError(
            f"--store: {path} has format version {version}, and this release reads up to {_VERSION}. "
            "Upgrade Turnwright, or choose another file."
        )
    return _MIGRATION_FROM_1 if version == 1 else ()
