"""The interface that the store needs from a database."""

from collections.abc import Mapping, Sequence
from typing import Protocol


class StoreUnavailableError(Exception):
    """The database failed or timed out. The message is safe to log."""


class Database(Protocol):
    """A key-value database of reference-counted records, limited by `max_bytes` and `ttl_seconds`.

    When it is full, it evicts the oldest record of the tenant that uses the most bytes. A tenant below an
    equal share therefore never loses a record. Each method except `close` can raise StoreUnavailableError.
    """

    async def get(self, keys: Sequence[str]) -> list[bytes | None]: ...

    async def put(self, tenant: str, records: Mapping[str, bytes]) -> bool:
        """Write `records` in order, as the newest of `tenant`, and add one reference to each.

        The first key must be new. Return False, and write nothing, if eviction would remove one of `records`
        at once: that is, if they do not fit even after every other tenant is reduced to their size.
        """

    async def delete(self, tenant: str, keys: Sequence[str]) -> None:
        """Remove one reference from each of `keys`, and erase those that have none left.

        Do nothing if the first key is missing, so that two concurrent deletions count once.
        """

    async def run_maintenance(self) -> None:
        """Check that the database responds, and erase expired records."""

    async def close(self) -> None: ...
