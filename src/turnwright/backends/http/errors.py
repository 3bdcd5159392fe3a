"""Parsing of engines' error responses, and their classification into `EngineError` kinds."""

import re
from typing import Any

import msgspec

from turnwright.types.errors import EngineError

_GRAMMAR = re.compile(r"grammar|structur|schema|guided|response_format", re.IGNORECASE)
_CONTEXT = r"context[ _](length|size|window|limit)"
# Each alternative names the prompt or the context: "too long" alone also describes a tool name or an id.
_OVERFLOW = re.compile(
    rf"{_CONTEXT}.{{0,120}}(exceed|overflow|too (small|long|large)|not enough)"
    rf"|(exceed|max|longer|larger|greater|overflow|too (long|large)|fit).{{0,120}}{_CONTEXT}"
    r"|\b(prompt|inputs?|request|messages|conversation|sequence)( is| are| was)? too long"
    r"|\b(prompt|inputs?|messages)( token count| tokens| length)?( \(.{1,40}\)| of \d+)?( \w+)? exceed"
    r"|maximum (model|prompt|input) length|model token limit|range of input length|tokens \+ `max_new_tokens`"
    r"|reduce the length of the messages|max_(model|seq|input)_len|max_num_tokens",
    re.IGNORECASE,
)
_RATE_LIMIT = re.compile(r"rate.limit|tokens per (min|hour|day)|quota", re.IGNORECASE)
# llama-server sends this with status 500 when concurrent requests fill their shared KV cache.
_FULL_KV_CACHE = "Context size has been exceeded"
# A validation error's copy of the rejected value, which may contain any word.
_VALUE_ECHO = re.compile(r"""['"]input['"]: |input_value=""")
_SSE_PREFIX = re.compile(rb"\s*(?:(?:event|id)?:.*+\s++)*+data:")
_MAX_CAUSE_CHARS = 4000
_OVERLOAD = re.compile(
    r"queue|overload|capacity|busy|too many|no slot|backlog|waiting timeout|memory pressure", re.IGNORECASE
)
_RETRY_AFTER = re.compile(r"[\w ,:.]{1,40}", re.ASCII)  # seconds, or a date
# The start of echoed request data in a message: an object, a list of ids, an image or a second line.
_REQUEST_ECHO = re.compile(r"[\[{\r\n]|data:|\d+, ?\d+, ?\d")
_MAX_MESSAGE_CHARS = 300
_MAX_NESTING = 6
_MAX_VALIDATION_ERRORS = 16
BODY_LIMIT_ADVICE = (
    "Send fewer or smaller images, or raise the body limit of the engine or of its proxy "
    "(in nginx, client_max_body_size)."
)


class UpstreamHttpError(Exception):
    """An upstream error response. `message` may echo the request, so it is never shown in full."""

    def __init__(self, status: int, message: str, code: object = None, param: object = None) -> None:
        super().__init__(status)
        self.status = status
        self.message = message
        self.code = code[:100] if isinstance(code, str) else None
        self.param = param[:100] if isinstance(param, str) and " " not in param else None

    @classmethod
    def from_response_body(cls, body: bytes, status: int = 0) -> UpstreamHttpError:
        """Parse the error response or SSE error event `body`. If `status` is 0, it is read from `body`."""
        error = _decode_error(body)
        if not isinstance(error, dict):
            return cls(status or (500 if error is None else 400), _describe_error(error))
        code = error.get("code") or error.get("status_code")
        message = _describe_error(error)
        inferred_status = 400 if _OVERFLOW.search(message[:_MAX_CAUSE_CHARS]) else 503
        return cls(
            status or (code if isinstance(code, int) else inferred_status), message, code, error.get("param")
        )

    @property
    def cause(self) -> str:
        """The code, parameter and message to classify this error by, without any echo of a request value."""
        message = _VALUE_ECHO.split(self.message[:_MAX_CAUSE_CHARS], maxsplit=1)[0]
        return " ".join(filter(None, (self.code, self.param, message)))

    @property
    def is_kv_cache_full(self) -> bool:
        return self.status == 500 and _FULL_KV_CACHE in self.message

    @property
    def is_context_overflow(self) -> bool:
        """Whether the prompt exceeds the context length, so that the client must shorten it."""
        if self.status not in (400, 413, 422, 500) or self.is_kv_cache_full:
            return False
        return bool(_OVERFLOW.search(self.cause) and not _RATE_LIMIT.search(self.cause))

    def to_engine_error(
        self, *, had_grammar: bool, api_key: str, retry_after: str | None = None
    ) -> EngineError:
        """Classify this error and return an `EngineError` for the client, with `api_key` redacted.

        `had_grammar` is whether the request had a grammar, and `retry_after` is the Retry-After header.
        """
        status, retry_after = self.status, sanitize_retry_after(retry_after)
        message = self.message.replace(api_key, "***") if api_key else self.message
        detail = _REQUEST_ECHO.split(message, maxsplit=1)[0][:_MAX_MESSAGE_CHARS].strip(" :.")
        summary = f"The engine returned HTTP {status}" + (f": {detail}." if detail else ".")
        if status in (401, 403):
            return EngineError(
                "rejected", "The engine rejected Turnwright's API key: correct --engine-api-key."
            )
        if status in (404, 405):
            return EngineError("rejected", f"{summary} Check the kind and the URL in --engine.")
        if 300 <= status < 400:
            return EngineError(
                "rejected", f"{summary} Redirects are not followed: set --engine to the final URL."
            )
        if status == 413 and not self.is_context_overflow:
            return EngineError("rejected", f"{summary} The request is too large. {BODY_LIMIT_ADVICE}")
        if status in (429, 529) or (status == 503 and (retry_after or _OVERLOAD.search(message))):
            return EngineError("overloaded", summary, retry_after=retry_after)
        if had_grammar and _GRAMMAR.search(message):
            # These messages quote the client's schema, and vLLM's does not state the cause.
            return EngineError(
                "grammar",
                "The engine could not compile the grammar. Simplify the schema, or pass --grammar off.",
            )
        if status >= 500 or status == 408:
            return EngineError("unavailable", summary, retry_after=retry_after)
        return EngineError("overflow" if self.is_context_overflow else "rejected", summary)


def sanitize_retry_after(header: str | None) -> str | None:
    """Return the Retry-After value `header` if it is safe to forward to a client, or else None."""
    return header if _RETRY_AFTER.fullmatch(header or "") else None


def _decode_error(body: bytes) -> Any:
    """Return the error value in `body`, without its wrappers, or None if `body` is not JSON."""
    if prefix := _SSE_PREFIX.match(body[:_MAX_CAUSE_CHARS]):
        body = body[prefix.end() :].strip().partition(b"\n")[0]
    try:
        error = msgspec.json.decode(body)
    except ValueError, RecursionError:
        return None
    if isinstance(error, list) and len(error) == 1 and isinstance(error[0], dict):  # as Google wraps it
        [error] = error
    return error.get("error") or error.get("detail") or error if isinstance(error, dict) else error


def _describe_error(error: Any, depth: int = 0) -> str:
    """Return the message of the decoded `error`, including a cause that is nested in another field."""
    if depth > _MAX_NESTING:
        return ""
    if isinstance(error, list):
        return "; ".join(_describe_error(item, depth + 1) for item in error[:_MAX_VALIDATION_ERRORS])
    if not isinstance(error, dict):
        return str(error or "")
    location, param, metadata = error.get("loc"), error.get("param"), error.get("metadata")
    raw = metadata.get("raw") if isinstance(metadata, dict) else None  # OpenRouter's upstream error
    parts = (
        ".".join(map(str, location)) if isinstance(location, list) else None,  # in pydantic's errors
        error.get("message") or error.get("msg") or error.get("detail") or error.get("error"),
        param if isinstance(param, str) and " " in param else None,  # MiMo puts the explanation there
        (_decode_error(raw.encode()) or raw) if isinstance(raw, str) else raw,
    )
    return ": ".join(filter(None, (_describe_error(part, depth + 1) for part in parts)))
