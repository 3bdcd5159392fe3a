"""Per-request state shared by the middleware, the handlers and the log."""

import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field

from aiohttp import web

from turnwright.inspector.buffer import RequestRecorder
from turnwright.protocol.api_error import ApiError

_VALID_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
# A path such as `messages[2].content`. The name of an unknown field could be any text, and is not logged.
_LOGGABLE_PARAM = re.compile(r"[\w.\[\]]{1,64}", re.ASCII)
# W3C Trace Context. Invalid values are dropped, as the specification requires.
_TRACEPARENT = re.compile(r"(?!ff)[\da-f]{2}-(?!0{32})[\da-f]{32}-(?!0{16})[\da-f]{16}-[\da-f]{2}", re.ASCII)
_TRACESTATE = re.compile(r"[ -~]{1,512}")


@dataclass(slots=True)
class RequestContext:
    id: str
    engine_headers: dict[str, str]  # correlate the engine's logs and spans with ours
    tenant: str = ""  # the name of the API key in `[api-keys]`, if it has one
    log_fields: dict[str, object] = field(default_factory=dict)  # never contains client-supplied text
    # Set once a stream has started, after which an error can no longer change the status.
    abort: Callable[[ApiError], web.StreamResponse] | None = None
    release_body: Callable[[], None] | None = None  # releases the body's memory reservation
    is_response_complete: bool = False  # if so, a disconnect is not a failure: SDKs close at the last event
    error: ApiError | None = None
    recorder: RequestRecorder | None = None  # set if the inspector is on

    def set_error(self, error: ApiError) -> None:
        """Record `error` as the reason why the request failed, and add it to the log fields."""
        self.error = error
        self.log_fields["error"] = error.code or "invalid_request"
        self.set_error_param(error.param)

    def set_error_param(self, param: str | None) -> None:
        if param and _LOGGABLE_PARAM.fullmatch(param):
            self.log_fields["param"] = param

    def close(self) -> None:
        if self.release_body:
            self.release_body()
        # Break the reference cycle with the request, which would keep the response until a collection.
        self.abort = None


REQUEST_CONTEXT = web.RequestKey("context", RequestContext)


def create_request_context(request: web.Request) -> RequestContext:
    """Create the context of `request` and attach it. A valid `X-Request-Id` header is kept as its id."""
    client_request_id = request.headers.get("X-Request-Id", "")
    request_id = (
        client_request_id
        if _VALID_REQUEST_ID.fullmatch(client_request_id)
        else f"req_{secrets.token_hex(12)}"
    )
    headers = {"X-Request-Id": request_id}
    if _TRACEPARENT.fullmatch(parent := request.headers.get("traceparent", "")):
        headers["traceparent"] = parent
        if _TRACESTATE.fullmatch(state := request.headers.get("tracestate", "")):
            headers["tracestate"] = state
    context = request[REQUEST_CONTEXT] = RequestContext(request_id, headers)
    return context
