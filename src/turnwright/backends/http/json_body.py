"""JSON request bodies that reference their large values instead of copying them.

All choices of a request send the same prompt and images, which can be tens of megabytes. A body only
references them, and a slice is copied when the socket is writable.
"""

import msgspec

from turnwright.types.prompt import TokenIds
from turnwright.types.request import JsonObject

# Below this size, a copy is cheaper than tracking the parts.
_LARGE_BYTES = 64 << 10
# This byte cannot occur in valid JSON.
_PLACEHOLDER_BYTE = b"\0"

# `(data, offset)`, which represents the JSON text `data[offset:]`. A `str` must be ASCII.
_Part = tuple[bytes | str, int]


class _SharedValue:
    """A serialized JSON value whose `parts` can be referenced by several request bodies."""

    def __init__(self, *parts: _Part) -> None:
        self.parts = parts


def build_shared_token_ids(*segments: TokenIds) -> object:
    """Return a `JsonBody` value that serializes as one array of all the ids in `segments`."""
    texts = [segment.joined for segment in segments if segment.count]
    if sum(map(len, texts)) < _LARGE_BYTES:
        return msgspec.Raw(b"[%b]" % b",".join(texts))
    separated = [(chunk, 0) for text in texts for chunk in (b",", text)]
    return _SharedValue((b"[", 0), *separated[1:], (b"]", 0))


def build_shared_text(text: str, start: int = 0) -> object:
    """Return a `JsonBody` value for `text[start:]`. `text` must need no JSON escapes, like base64."""
    if len(text) < _LARGE_BYTES or not text.isascii():
        return text[start:]
    return _SharedValue((b'"', 0), (text, start), (b'"', 0))


class JsonBody:
    """A serialized request body. `fields` may contain values from the `build_shared_*` functions."""

    __slots__ = ("parts", "size")

    def __init__(self, fields: JsonObject) -> None:
        shared: list[_SharedValue] = []

        def encode_placeholder(value: _SharedValue) -> msgspec.Raw:
            shared.append(value)
            return msgspec.Raw(_PLACEHOLDER_BYTE)

        first, *between = msgspec.json.encode(fields, enc_hook=encode_placeholder).split(_PLACEHOLDER_BYTE)
        self.parts: list[_Part] = [(first, 0)]
        for value, after in zip(shared, between, strict=True):
            self.parts += (*value.parts, (after, 0))
        self.size = sum(len(data) - start for data, start in self.parts)


class RequestUpload:
    """The bytes of one HTTP request that have not yet been written to the socket."""

    __slots__ = ("_remaining_parts",)

    def __init__(self, head: bytes, body: JsonBody | None) -> None:
        self._remaining_parts: list[_Part] = [*reversed(body.parts if body else ()), (head, 0)]

    @property
    def done(self) -> bool:
        return not self._remaining_parts

    def pop_bytes(self, size: int) -> bytes:
        """Remove and return the next `size` bytes, or all remaining bytes if there are fewer."""
        slices: list[bytes | memoryview] = []
        while self._remaining_parts and size:
            data, start = self._remaining_parts.pop()
            end = min(start + size, len(data))
            slices.append(
                _encode_string_content(data[start:end])
                if isinstance(data, str)
                else memoryview(data)[start:end]
            )
            size -= end - start
            if end < len(data):
                self._remaining_parts.append((data, end))
        return b"".join(slices)


def _encode_string_content(text: str) -> bytes:
    """Encode `text` as JSON string content, replacing quotes and backslashes with an invalid byte.

    Content-Length is already sent, so escaping is impossible. The engine rejects the invalid body.
    """
    return text.encode().replace(b'"', _PLACEHOLDER_BYTE).replace(b"\\", _PLACEHOLDER_BYTE)
