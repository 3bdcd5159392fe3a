"""Encoding of reasoning in a field that clients treat as opaque and send back unchanged.

It is not encrypted: any replica must be able to decode it, with or without a store.
"""

import base64

_PREFIX = "turnwright.1."


def encode_reasoning(reasoning: str) -> str:
    return _PREFIX + base64.b64encode(reasoning.encode()).decode()


def decode_reasoning(encoded: str | None) -> str:
    """Decode the reasoning in `encoded`. Return `""` if it is missing, malformed or from another server."""
    if not encoded or not encoded.startswith(_PREFIX):
        return ""
    try:
        return base64.b64decode(encoded.removeprefix(_PREFIX)).decode()
    except ValueError:
        return ""
