"""The stored form of keys and values, which is the same in every database."""

import hashlib
from compression import zstd
from typing import Literal

import msgspec

Kind = Literal["reasoning", "response", "input", "output", "segment"]

PREFIX = "turnwright:1:"
# This is charged for each record's key and its index entries.
_OVERHEAD_BYTES = 320


class RecordScope(msgspec.Struct, frozen=True):
    """The owner of records. `tenant` is the name of an API key, or empty if keys have no names."""

    tenant: str = ""
    salt: str = ""


def build_key(kind: Kind, scope: RecordScope, identifier: str) -> str:
    """Return the database key of a record. It reveals neither `scope` nor `identifier`."""
    parts = [scope.tenant, scope.salt, identifier] if scope.tenant else [scope.salt, identifier]
    return f"{PREFIX}{kind}:{hashlib.sha256(msgspec.json.encode(parts)).hexdigest()[:32]}"


def pack_value(value: object) -> bytes:
    return zstd.compress(msgspec.json.encode(value), options={zstd.CompressionParameter.checksum_flag: 1})


def unpack_value[Value](packed: bytes, value_type: type[Value]) -> Value | None:
    """Decompress `packed` and decode it as `value_type`. Return None if it is corrupt."""
    try:
        return msgspec.json.decode(zstd.decompress(packed), type=value_type)
    except zstd.ZstdError, msgspec.DecodeError:
        return None


def compute_charged_bytes(packed: bytes) -> int:
    """Return the size that the record `packed` counts toward `--store-size`."""
    return len(packed) + _OVERHEAD_BYTES
