"""JSON encoding for response bodies and server-sent events."""

from typing import Any

import msgspec

EVENT_STREAM = "text/event-stream"

_encode = msgspec.json.Encoder().encode


def encode_json(value: Any) -> bytes:
    data = _encode(value)
    if data.isascii():
        return data
    # JSON allows these unescaped, but clients that use str.splitlines treat them as line breaks.
    return (
        data.replace(b"\xc2\x85", b"\\u0085")
        .replace(b"\xe2\x80\xa8", b"\\u2028")
        .replace(b"\xe2\x80\xa9", b"\\u2029")
    )


def encode_data_event(payload: dict[str, Any]) -> bytes:
    return b"data: %b\n\n" % encode_json(payload)


def encode_named_event(kind: str, fields: dict[str, Any]) -> bytes:
    """Encode an SSE event with `kind` as both its event name and its `type` field, since
    clients read either.
    """
    return b"event: %b\n%b" % (kind.encode(), encode_data_event({"type": kind, **fields}))


# A placeholder in an SSE event. JSON never contains a raw NUL, so client text cannot collide with it.
SLOT = msgspec.Raw(b"\0")


def build_event_template(frame: bytes) -> bytes:
    """Convert `frame`, which contains `SLOT` placeholders, to a `%` format string.

    Each token then needs only one string to be encoded.
    """
    return frame.replace(b"%", b"%%").replace(b"\0", b"%b")
