"""Reading of the input files of commands."""

import json
import sys
from pathlib import Path

from turnwright.types.errors import SetupError
from turnwright.types.request import JsonObject, Request

APIS = ("chat", "messages", "responses")


def read_file(name: str) -> bytes:
    """Return the bytes of the file `name`, or of standard input if `name` is `-`."""
    from turnwright.checkpoint import is_gguf

    if is_gguf(name):
        raise SetupError(
            f"{name} is a model, but a text file was expected. See --help for the position of MODEL."
        )
    try:
        return sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
    except OSError as error:
        raise SetupError(f"Cannot read {name}: {error.strerror}. Check the path.") from None


def read_text(name: str) -> str:
    """Return the file `name` decoded as UTF-8, or as PowerShell's UTF-16. Line endings are preserved."""
    data = read_file(name)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeError:
        raise SetupError(f"{name} is not UTF-8 text. Save it as UTF-8.") from None


def read_request(api: str, body: JsonObject, *, leniently: bool = False) -> Request:
    from turnwright.protocol.chat_completions import CHAT
    from turnwright.protocol.messages import MESSAGES
    from turnwright.protocol.responses import RESPONSES

    for protocol in (CHAT, MESSAGES, RESPONSES):
        if protocol.name == api:
            return (
                protocol.read_known_fields(body, CHAT.known_fields) if leniently else protocol.read(body)
            ).request
    raise SetupError(f"Unknown API {api!r}. Expected one of: {', '.join(APIS)}.")
