"""Parser for the header of a GGUF file, versions 2 and 3. The weights are never read.

    "GGUF", version, number of tensors, number of keys
    for each key:     name, type, value
    for each tensor:  name, dimensions, type, offset
    the weights

Numbers are little-endian. A string is its length and its bytes, and an array its type, count and items.
"""

import logging
import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from turnwright.types.errors import SetupError

log = logging.getLogger(__name__)

MAGIC = b"GGUF"
# Gemma 4's header, which is among the largest, has 16 MB and 1.3 million values.
_MAX_BYTES = 64 << 20
_MAX_VALUES = 3_000_000
_MAX_ENTRIES = 1 << 16  # keys, and tensors
_MAX_DIMENSIONS = 4

_STRUCT_FORMATS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_TRUNCATED = "is truncated inside its header"
_TOO_LONG = f"is corrupt: its header exceeds {_MAX_BYTES >> 20} MB"


@dataclass(frozen=True, slots=True)
class GgufHeader:
    path: Path
    name: str  # the display name for error messages
    metadata: dict[str, Any]
    min_file_bytes: int


class _InvalidHeaderError(Exception):
    """A header parse error. The message is appended to the file name, as in "is corrupt: ..."."""


class _FieldReader:
    """Reader of GGUF header fields. It checks each length and count against the limits before allocating."""

    def __init__(self, stream: BinaryIO) -> None:
        self._read = stream.read
        self.offset = len(MAGIC)
        self._value_count = 0

    def read_bytes(self, length: int) -> bytes:
        self.offset += length
        if self.offset > _MAX_BYTES:
            raise _InvalidHeaderError(_TOO_LONG)
        data = self._read(length)
        if len(data) < length:
            raise _InvalidHeaderError(_TRUNCATED)
        return data

    def read_numbers(self, struct_format: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{struct_format}", self.read_bytes(struct.calcsize(f"<{struct_format}")))

    def read_string(self) -> str:
        return self.read_strings(1)[0]

    def read_strings(self, count: int) -> list[str]:
        """Read `count` length-prefixed strings. `read_bytes` is inlined, because this is the hot loop."""
        read, offset, strings = self._read, self.offset, []
        for _ in range(count):
            prefix = read(8)
            length = int.from_bytes(prefix, "little")
            offset += 8 + length
            if offset > _MAX_BYTES:
                raise _InvalidHeaderError(_TOO_LONG)
            data = read(length)
            if len(data) < length or len(prefix) < 8:
                raise _InvalidHeaderError(_TRUNCATED)
            strings.append(data.decode("utf-8", "replace"))
        self.offset = offset
        return strings

    def read_value(self) -> Any:
        [value_type] = self.read_numbers("I")
        return (
            self._read_values(*self.read_numbers("IQ"))
            if value_type == _ARRAY
            else self._read_values(value_type, 1)[0]
        )

    def _read_values(self, value_type: int, count: int) -> list[Any]:
        self._value_count += count
        if self._value_count > _MAX_VALUES:
            raise _InvalidHeaderError(f"is corrupt: its header declares more than {_MAX_VALUES:,} values")
        if value_type == _STRING:
            return self.read_strings(count)
        if value_type not in _STRUCT_FORMATS:
            raise _InvalidHeaderError(f"is corrupt: its header has a value of the unknown type {value_type}")
        return list(self.read_numbers(f"{count}{_STRUCT_FORMATS[value_type]}"))

    def read_tensor_end_offset(self) -> int:
        """Read one tensor info, and return a lower bound on its end offset, at one bit per weight."""
        self.read_string()
        [rank] = self.read_numbers("I")
        if rank > _MAX_DIMENSIONS:
            raise _InvalidHeaderError(f"is corrupt: its header has a tensor of {rank:,} dimensions")
        *shape, _, offset = self.read_numbers(f"{rank}QIQ")
        return int(offset + math.prod(shape) // 8)


def read_header(stream: BinaryIO, path: Path, name: str) -> GgufHeader:
    try:
        start = stream.read(len(MAGIC))
        if start != MAGIC:
            raise _InvalidHeaderError(
                _TRUNCATED if MAGIC.startswith(start) else _describe_non_gguf_file(start)
            )
        fields = _FieldReader(stream)
        version, tensor_count, key_count = fields.read_numbers("IQQ")
        if version not in (2, 3):
            found = "big-endian" if version in (2 << 24, 3 << 24) else f"of version {version}"
            raise SetupError(
                f"{name} is a GGUF {found}, but only little-endian versions 2 and 3 are supported. "
                "Set MODEL to the original checkpoint."
            )
        if max(tensor_count, key_count) > _MAX_ENTRIES:
            raise _InvalidHeaderError(
                f"is corrupt: its header declares {key_count:,} keys and {tensor_count:,} tensors"
            )
        metadata = {fields.read_string(): fields.read_value() for _ in range(key_count)}
        weight_bytes = max((fields.read_tensor_end_offset() for _ in range(tensor_count)), default=0)
    except _InvalidHeaderError as error:
        raise SetupError(f"{name} {error}. Re-download it.") from None
    return GgufHeader(path, name, metadata, fields.offset + weight_bytes)


def read_local_header(path: Path) -> GgufHeader:
    try:
        with path.open("rb") as stream:
            header = read_header(stream, path, str(path))
        size = path.stat().st_size
    except OSError as error:
        raise SetupError(f"{path} cannot be read ({error.strerror}). Check the path.") from error
    if size < header.min_file_bytes:
        log.warning("%s has truncated weights. Its header is usable, but no engine can load the file.", path)
    return header


def _describe_non_gguf_file(start: bytes) -> str:
    kinds = {
        b"vers": "a Git LFS pointer",
        b"<!DO": "a web page",
        b"<!do": "a web page",
        b"<htm": "a web page",
    }
    return f"is not a GGUF file: it appears to be {kinds[start]}" if start in kinds else "is not a GGUF file"
