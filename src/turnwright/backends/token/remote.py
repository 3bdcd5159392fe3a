"""Streaming of one attempt over HTTP. Each engine kind's `EngineApi` builds the request and its parser."""

import hashlib
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated, Protocol

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from turnwright.backends.http.errors import BODY_LIMIT_ADVICE, UpstreamHttpError
from turnwright.backends.http.json_body import JsonBody
from turnwright.backends.http.sse import EventTooLargeError, SseDecoder
from turnwright.backends.http.transport import ConnectionPool, HttpExchange
from turnwright.types.errors import EngineError
from turnwright.types.generation import (
    EngineCapabilities,
    EngineFinish,
    GenerationRequest,
    TokenCallbacks,
    TokenLogprob,
)
from turnwright.types.request import JsonObject

MAX_ERROR_BYTES = 16 << 20
# What vllm-router, SGLang's gateway and SGLang's newer router each hash to choose a replica.
ROUTING_HEADERS = ("X-Session-ID", "X-SMG-Routing-Key", "X-SGL-Routing-Key")
# JSON has no infinity, so engines send null for a token with zero probability.
MIN_LOGPROB = -9999.0

TokenId = Annotated[int, msgspec.Meta(ge=0)]


class EngineOutput(Struct):
    """Token ids, logprobs and finish status, accumulated from the SSE events of one socket read."""

    ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    ending: EngineFinish | None = None
    stream_done: bool = False  # no further events are needed
    still_generating: bool = False  # the engine ignored the stop id, so the request must be cancelled


class EventReader(Protocol):
    def read_event(self, event: bytes, output: EngineOutput) -> None:
        """Parse `event` into `output`. Raise `UpstreamHttpError` or `EngineError` if it reports an error."""


class EngineRequest(Struct, frozen=True):
    path: str
    body: JsonObject  # the fields for `JsonBody`
    reader: EventReader
    # Returns a fallback request, if this one is rejected before the first token.
    build_fallback: Callable[[UpstreamHttpError], EngineRequest | None] | None = None
    headers: dict[str, str] = field(default_factory=dict)
    # For an engine that ignores `cache_salt`, where the count would reveal another tenant's prompt.
    hides_cached_tokens: bool = False


class LoraAdapters(Struct, frozen=True):
    """An engine's LoRA adapters, as a map from each name to the value that selects it in a request."""

    named: dict[str, str] = field(default_factory=dict)
    base: str | None = None  # the value that selects the base model, if one is required


class EngineApi(Protocol):
    # Probed in order until one exists, because a router may not expose the engine's own route.
    ready_paths: tuple[str, ...]

    @property
    def capabilities(self) -> EngineCapabilities: ...
    def build_request(self, request: GenerationRequest, /) -> EngineRequest | Awaitable[EngineRequest]:
        """Build the HTTP request for `request`. Return an awaitable if that requires querying the engine."""


def sanitize_label(text: str) -> str:
    """Return `text`, or its SHA-256 digest if it is not valid as a header value and a vLLM cache salt."""
    if re.fullmatch(r"[\w.:+=-]{1,128}", text, re.ASCII):
        return text
    return hashlib.sha256(text.encode()).hexdigest()


def select_rank(request: GenerationRequest, ranks: Sequence[int]) -> int | None:
    """Return the one of `ranks` that `request.routing_key` hashes to, or None if there is no choice.

    Each data-parallel rank has its own prefix cache, so all turns of a conversation use the same rank.
    """
    if len(ranks) < 2 or not request.routing_key:
        return None
    digest = hashlib.sha256(request.routing_key.encode()).digest()
    return ranks[int.from_bytes(digest[:8]) % len(ranks)]


def build_token_logprob(
    id: int, logprob: float | None, top: list[tuple[int, float | None]], top_count: int
) -> TokenLogprob:
    """Return a `TokenLogprob` with `top` deduplicated, sorted and truncated to `top_count` entries.

    Engines include the sampled token in `top` regardless of its rank.
    """
    ranked = sorted({other: value for other, value in top if value is not None}.items(), key=lambda p: -p[1])
    return TokenLogprob(id, MIN_LOGPROB if logprob is None else logprob, tuple(ranked[:top_count]))


class AttemptStream:
    """The HTTP stream of one attempt. It parses SSE events and invokes the `receiver` callbacks."""

    __slots__ = (
        "_build_fallback",
        "_decoder",
        "_delivered",
        "_error_body",
        "_exchange",
        "_has_grammar",
        "_has_logprobs",
        "_headers",
        "_hides_cached_tokens",
        "_on_unavailable",
        "_output",
        "_paused",
        "_pool",
        "_reader",
        "_receiver",
    )  # fmt: skip

    def __init__(
        self,
        pool: ConnectionPool,
        request: GenerationRequest,
        receiver: TokenCallbacks,
        on_unavailable: Callable[[], None],
    ) -> None:
        """Initialize the stream. `on_unavailable` is called if the engine fails, as it may be replaced."""
        self._pool = pool
        self._on_unavailable = on_unavailable
        self._has_logprobs = request.top_logprobs is not None
        self._has_grammar = request.rule is not None
        key = request.routing_key
        self._headers = request.headers | (dict.fromkeys(ROUTING_HEADERS, sanitize_label(key)) if key else {})
        self._receiver: TokenCallbacks | None = receiver
        self._exchange: HttpExchange | None = None
        self._output = EngineOutput()
        self._paused = False
        self._delivered = False

    @property
    def cancelled(self) -> bool:
        return self._receiver is None

    def send(self, call: EngineRequest) -> None:
        self._reader, self._build_fallback = call.reader, call.build_fallback
        self._hides_cached_tokens = call.hides_cached_tokens
        self._decoder, self._error_body = SseDecoder(), bytearray()
        self._exchange = self._pool.send(call.path, JsonBody(call.body), self._headers | call.headers, self)
        self._exchange.set_paused(self._paused)

    def cancel(self) -> None:
        self._receiver = None
        if self._exchange:
            self._exchange.cancel()

    def pause(self) -> None:
        self._paused = True
        if self._exchange:
            self._exchange.set_paused(True)

    def unpause(self) -> None:
        self._paused = False
        if self._exchange:
            self._exchange.set_paused(False)

    def fail(self, error: EngineError) -> None:
        receiver = self._receiver
        self.cancel()
        if receiver:
            if error.error_kind == "unavailable":
                self._on_unavailable()
            receiver.on_error(error)

    def on_data(self, status: int, data: bytes) -> None:
        if status != 200:
            self._error_body += data
            if len(self._error_body) > MAX_ERROR_BYTES:
                self._handle_upstream_error(UpstreamHttpError(status, ""))
            return
        decoder, output = self._decoder, self._output
        error: UpstreamHttpError | EngineError | None = None
        try:
            for payload in decoder.feed(data):
                if not output.stream_done:
                    self._reader.read_event(payload, output)
            if decoder.error_body and not output.stream_done:
                error = UpstreamHttpError.from_response_body(decoder.error_body)
        except (UpstreamHttpError, EngineError) as reported_error:
            error = reported_error
        except EventTooLargeError as size_error:
            error = EngineError("rejected", f"An SSE event from the engine {size_error}.")
        except ValueError, RecursionError:
            error = EngineError("unavailable", "The engine sent a malformed SSE event.")
        if output.ids and self._receiver:
            ids, output.ids = output.ids, []
            self._delivered = True
            if not self._has_logprobs:
                self._receiver.on_tokens(ids, None)
            else:
                logprobs, output.logprobs = output.logprobs, []
                self._receiver.on_tokens(ids, logprobs if len(logprobs) == len(ids) else None)
        if error is None:
            if output.stream_done or decoder.done:
                self.on_close(status, "")
        elif isinstance(error, UpstreamHttpError):
            self._handle_upstream_error(error)
        else:
            self.fail(error)

    def on_close(self, status: int, cause: str) -> None:
        if status == 0 and self._exchange:
            self.fail(_build_no_response_error(self._exchange, cause))
        elif status != 200:
            self._handle_upstream_error(UpstreamHttpError.from_response_body(bytes(self._error_body), status))
        elif self._output.ending is None:
            self.fail(EngineError("unavailable", "The engine's SSE stream ended without a finish reason."))
        elif self._receiver and self._exchange:
            receiver, self._receiver = self._receiver, None
            (self._exchange.cancel if self._output.still_generating else self._exchange.release)()
            ending = self._output.ending
            receiver.on_finish(replace(ending, cached_tokens=0) if self._hides_cached_tokens else ending)

    def _handle_upstream_error(self, upstream_error: UpstreamHttpError) -> None:
        if self._receiver is None or self._exchange is None:
            return
        self._exchange.cancel()
        try:
            fallback = (
                self._build_fallback(upstream_error) if self._build_fallback and not self._delivered else None
            )
        except EngineError as error:
            self.fail(error)
            return
        if fallback:
            self.send(fallback)
        else:
            retry_after = self._exchange.headers.get("retry-after")
            self.fail(
                upstream_error.to_engine_error(
                    had_grammar=self._has_grammar, api_key=self._pool.api_key, retry_after=retry_after
                )
            )


def _build_no_response_error(exchange: HttpExchange, cause: str) -> EngineError:
    if exchange.out_of_descriptors:
        message = "Turnwright has run out of file descriptors. Retry, or raise ulimit -n on the server."
        return EngineError("overloaded", message, reached=False)
    if exchange.upload_interrupted:
        # A server that sends 413 and closes immediately can reset the connection before it is read.
        message = f"The engine disconnected during the upload, which may be too large. {BODY_LIMIT_ADVICE}"
        return EngineError("unavailable", message, reached=False)
    return EngineError("unavailable", f"The engine did not respond: {cause}.", reached=exchange.sent)
