"""The `turnwright.store_error` field of a Chat Completions or Messages response."""

import msgspec

from turnwright.protocol.sse import encode_json


def add_store_error(encoded: bytes, cause: str) -> bytes:
    """Return `encoded`, a JSON body or the end of a stream, with `cause` in its last JSON object."""
    if encoded.startswith(b"{"):
        return _add_to_object(encoded, cause)
    lines = encoded.split(b"\n")
    index = max(index for index, line in enumerate(lines) if line.startswith(b"data: {"))
    lines[index] = b"data: " + _add_to_object(lines[index].removeprefix(b"data: "), cause)
    return b"\n".join(lines)


def _add_to_object(encoded: bytes, cause: str) -> bytes:
    # Raw values keep the number formatting of a tool call's arguments.
    fields = msgspec.json.decode(encoded, type=dict[str, msgspec.Raw])
    report = msgspec.json.decode(fields.get("turnwright", b'{"faults": [], "discarded_tokens": 0}'))
    return encode_json(fields | {"turnwright": report | {"store_error": cause}})
