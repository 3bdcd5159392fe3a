"""Configuration of the store."""

import os
from multiprocessing.connection import Connection
from pathlib import Path

from msgspec import Struct


class StoreConfig(Struct, frozen=True, kw_only=True):
    # A SQLite file, a Redis URL, "off", or "temporary" for a store that ends with the server.
    # Each of several workers gets a connection to its supervisor's temporary store instead.
    location: Path | str | Connection = "temporary"
    max_bytes: int = 256 * 2**20
    ttl_seconds: float = 7 * 24 * 3600.0
    timeout_seconds: float = 2.0


def parse_location(value: str) -> Path | str | None:
    """Parse the `--store` value `value` as a keyword, a URL or a path. Return None if it is empty.

    A URL is validated only when it is opened, since a flag's error message would print its password.
    """
    if value.lower() in ("off", "temporary"):
        return value.lower()
    if "://" in value:
        return value
    return Path(os.path.expanduser(value)) if value else None
