"""Redaction of the engine's API key in proxied errors. Model output is left unchanged."""

import json
import re
from urllib.parse import quote

# Inside a JSON string these quotes would be escaped, so generated text cannot match.
_ERROR_FIELD = re.compile(rb'"error"\s*:\s*[{"]|"(?:type|object)"\s*:\s*"error"')
# A shorter key is a placeholder such as "none", which may also be part of an ordinary word.
_MIN_SECRET_LENGTH = 8


class KeyRedactor:
    """Redactor of `api_key` in one response. An empty key changes nothing."""

    def __init__(self, api_key: str) -> None:
        escaped = json.dumps(api_key)[1:-1]
        encodings = (escaped.replace("/", r"\/"), escaped, quote(api_key, safe=""), api_key)
        pattern = "|".join(map(re.escape, encodings))
        if len(api_key) < _MIN_SECRET_LENGTH:
            pattern = rf"(?<!\w)(?:{pattern})(?!\w)"
        self._pattern = re.compile(pattern.encode()) if api_key else None
        self._partial_line = bytearray()

    def redact_header(self, value: str) -> str:
        return self._redact_key(value.encode(errors="surrogateescape")).decode(errors="surrogateescape")

    def redact_body(self, status: int, body: bytes) -> bytes:
        """Return `body` without the key if it is an error, which some endpoints send with `status` 200."""
        return (
            self._redact_key(body) if self._pattern and (status >= 300 or _ERROR_FIELD.search(body)) else body
        )

    def feed(self, chunk: bytes) -> bytes:
        """Return the lines of an event stream that `chunk` completes, since a key may span two chunks."""
        if self._pattern is None:
            return chunk
        end = max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1
        self._partial_line += chunk[:end]
        lines = self.flush() if end else b""
        self._partial_line += chunk[end:]
        return lines

    def flush(self) -> bytes:
        """Return all that is buffered, redacted."""
        lines = bytes(self._partial_line).splitlines(keepends=True)
        self._partial_line.clear()
        return b"".join(self.redact_body(200, line) for line in lines)

    def _redact_key(self, data: bytes) -> bytes:
        return self._pattern.sub(b"***", data) if self._pattern else data
