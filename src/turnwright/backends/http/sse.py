"""The incremental decoder for server-sent events from engines and chat endpoints."""

MAX_EVENT_BYTES = 64 << 20  # vLLM's completions route echoes the prompt: about 7 MB for a million tokens


class EventTooLargeError(Exception):
    """An event exceeds `MAX_EVENT_BYTES`."""


class SseDecoder:
    """Splits a response body into its `data` payloads, up to `[DONE]` or an error event."""

    __slots__ = ("_in_error_event", "buffer", "done", "error_body")

    def __init__(self) -> None:
        self._in_error_event = False
        self.buffer = bytearray()  # an incomplete line
        self.done = False
        self.error_body: bytes | None = None  # of an error event, which follows the returned payloads

    def feed(self, data: bytes) -> list[bytes]:
        """Append `data` and return the payloads that it completes, or raise `EventTooLargeError`."""
        if self.buffer:
            self.append(data)
            if b"\n" not in data:
                return []
            data, self.buffer = bytes(self.buffer), bytearray()
        lines = data.split(b"\n")
        if incomplete_line := lines.pop():
            self.append(incomplete_line)
        payloads = []
        for line in lines:
            if not line or self.done:
                continue
            name, _, value = line.partition(b":")
            if not (value := value.strip()):
                continue
            if name == b"data" and not self._in_error_event:
                if value == b"[DONE]":
                    self.done = True
                else:
                    payloads.append(value)
            elif name == b"event":
                self._in_error_event = value == b"error"
            # Older llama-server releases use `error` as the field name.
            elif name in (b"data", b"error"):
                self.error_body = value
                break
        return payloads

    def append(self, data: bytes) -> None:
        """Add `data` to `buffer` without decoding it, or raise `EventTooLargeError`."""
        if len(self.buffer) + len(data) > MAX_EVENT_BYTES:
            raise EventTooLargeError(f"exceeds {MAX_EVENT_BYTES >> 20} MiB")
        self.buffer += data
