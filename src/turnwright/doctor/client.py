"""HTTP client for probes: single origin, with time and size limits, no redirects and no proxy."""

import asyncio
import json
import re
import shlex
from dataclasses import dataclass, field
from functools import cached_property
from time import monotonic
from typing import Any, Literal
from urllib.parse import urlsplit

import aiohttp

from turnwright.doctor.json_access import try_parse_json
from turnwright.types.errors import SetupError
from turnwright.types.request import JsonObject

KEY_VARIABLE = "TURNWRIGHT_DOCTOR_KEY"
FILLER = "word "  # at least one token in any vocabulary; a curl line writes long runs of it with `yes`

_MAX_RESPONSE_BYTES = 16 << 20
_LONG_FILLER = re.compile(f"(?:{FILLER}){{100,}}")


@dataclass(frozen=True, slots=True)
class SseEvent:
    text: str
    data: Any
    idle_seconds: float  # seconds since the previous event, or since the request


@dataclass
class HttpRecord:
    """One HTTP request and its response, recorded as evidence."""

    url: str
    headers: dict[str, str]  # with a shell variable in place of the key
    body: JsonObject | None
    status: int = 0
    raw: bytearray = field(default_factory=bytearray)
    events: list[SseEvent] = field(default_factory=list)
    # Why the response is incomplete. "enough" means that the caller's event limit was reached.
    interruption: Literal["connection", "silence", "time", "size", "enough"] | None = None
    seconds: float = 0.0

    @cached_property
    def text(self) -> str:
        return self.raw.decode(errors="replace")

    @cached_property
    def json(self) -> Any:
        return try_parse_json(self.text)

    @property
    def is_rejected(self) -> bool:
        return self.status in (400, 422)

    @property
    def is_route_missing(self) -> bool:
        return self.status in (404, 405, 501)

    @property
    def max_idle_seconds(self) -> float:
        silences = [event.idle_seconds for event in self.events]
        return max([*silences, self.seconds - sum(silences)])

    @property
    def outcome(self) -> str:
        match self.interruption:
            case "connection":
                return "the connection failed"
            case "silence" | "time":
                return "the request timed out (see --timeout)"
            case "size":
                return f"the response exceeded {_MAX_RESPONSE_BYTES >> 20} MiB"
            case _:
                return f"HTTP {self.status}: {self.text.strip()}"

    @property
    def curl(self) -> str:
        headers = " ".join(f'-H "{name}: {value}"' for name, value in self.headers.items())
        line = f"curl -sSNg {shlex.quote(self.url)} {headers}"
        if self.body is None:
            return line
        body = json.dumps(self.body)
        repeated = _LONG_FILLER.search(body)
        if repeated is None:
            return f"{line} -d {shlex.quote(body)}"
        before, after = shlex.quote(body[: repeated.start()]), shlex.quote(body[repeated.end() :])
        filler = f"yes {FILLER.strip()} | head -n {len(repeated[0]) // len(FILLER)} | tr '\\n' ' '"
        return f"{line} -d @<(printf %s {before}; {filler}; printf %s {after})"


class ProbeClient:
    """A blocking HTTP client, so that probes can be written as sequential code."""

    def __init__(self, url: str, key: str | None, timeout: float) -> None:
        try:
            parts = urlsplit(url)
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            usable = False
        if not usable:
            raise SetupError(
                "The endpoint URL is malformed. Expected a URL such as http://localhost:8000/v1."
            )
        if "@" in parts.netloc or parts.query:
            raise SetupError(
                "The URL must contain no credentials or query string. Pass the key with --api-key."
            )
        if key and not (key.isascii() and key.isprintable()):
            raise SetupError(
                "--api-key contains non-ASCII or control characters, which an HTTP header cannot carry."
            )
        path = parts.path.rstrip("/").removesuffix("/chat/completions")
        self.api = f"{parts.scheme}://{parts.netloc}{path}"
        if not re.search(r"/v\d\w*(/|$)", path):
            self.api += "/v1"
        self.timeout = timeout
        self.requests = 0
        self._key = key
        self._runner = asyncio.Runner()
        self._session: aiohttp.ClientSession | None = None

    @property
    def root(self) -> str:
        """The base URL of routes outside the OpenAI API, such as `/tokenize`."""
        return self.api.removesuffix("/v1")

    @property
    def has_key(self) -> bool:
        return bool(self._key)

    def close(self) -> None:
        if self._session:
            self._runner.run(self._session.close())
        self._runner.close()

    def send(
        self, url: str, body: JsonObject | None, timeout: float, max_events: int | None = None
    ) -> HttpRecord:
        """POST `body` to `url`, or GET it if `body` is None, and read at most `max_events` events.

        Transport errors and timeouts are not raised. They are recorded in the returned `HttpRecord`.
        """
        self.requests += 1
        record = HttpRecord(url, self._build_headers(url, f"${KEY_VARIABLE}"), body)
        self._runner.run(self._send_request(record, timeout, max_events))
        return record

    def _build_headers(self, url: str, key: str | None) -> dict[str, str]:
        headers = {"Content-Type": "application/json"}
        if self._key:
            headers["Authorization"] = f"Bearer {key}"
        if url.startswith(f"{self.api}/messages"):
            headers["anthropic-version"] = "2023-06-01"
            if self._key:
                headers["x-api-key"] = f"{key}"
        return headers

    async def _send_request(self, record: HttpRecord, timeout: float, max_events: int | None) -> None:
        if self._session is None:
            # Use one connection per request, because a stale connection would be reported as a fault.
            self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True))
        body = record.body
        streamed = bool(body and body.get("stream"))
        started = monotonic()
        try:
            async with (
                asyncio.timeout(timeout),
                self._session.request(
                    "GET" if body is None else "POST",
                    record.url,
                    data=None if body is None else aiohttp.BytesPayload(json.dumps(body).encode()),
                    headers=self._build_headers(record.url, self._key),
                    allow_redirects=False,
                    timeout=aiohttp.ClientTimeout(sock_read=self.timeout if streamed else None),
                ) as response,
            ):
                record.status = response.status
                await _read_body(response, record, started, max_events)
        except aiohttp.ServerTimeoutError:
            record.interruption = "silence"
        except TimeoutError:
            record.interruption = "time"
        except aiohttp.ClientError, OSError, UnicodeError:
            record.interruption = "connection"
        record.seconds = monotonic() - started


async def _read_body(
    response: aiohttp.ClientResponse, record: HttpRecord, last_event: float, max_events: int | None
) -> None:
    raw, line_start = record.raw, 0
    data: list[str] = []

    def dispatch_event() -> None:
        nonlocal last_event
        if text := "\n".join(data):
            now = monotonic()
            record.events.append(SseEvent(text, try_parse_json(text), now - last_event))
            last_event = now
        data.clear()

    async for chunk in response.content.iter_any():
        scanned = len(raw)
        raw += chunk
        while (line_end := raw.find(b"\n", scanned)) >= 0:
            line = raw[line_start:line_end].rstrip(b"\r")
            line_start = scanned = line_end + 1
            if line.startswith(b"data:"):
                data.append(line[5:].decode(errors="replace").strip())
            elif not line:
                dispatch_event()
        if len(raw) > _MAX_RESPONSE_BYTES:
            record.interruption = "size"
        elif max_events is not None and len(record.events) >= max_events:
            record.interruption = "enough"
        if record.interruption:
            return
    if raw.startswith(b"data:", line_start):
        data.append(raw[line_start + 5 :].decode(errors="replace").strip())
    dispatch_event()
