"""Middleware for every request: access control, admission, API-specific error responses and logging."""

import asyncio
import logging
import time
from typing import TYPE_CHECKING

from aiohttp import web
from aiohttp.typedefs import Handler

from turnwright.inspector.queries import Inspector
from turnwright.inspector.routes import ROUTE_PREFIX
from turnwright.protocol.api import ApiProtocol
from turnwright.protocol.api_error import ApiError
from turnwright.protocol.chat_completions import CHAT
from turnwright.protocol.messages import MESSAGES
from turnwright.server.access import AccessPolicy
from turnwright.server.connections import ClientConnection
from turnwright.server.context import REQUEST_CONTEXT, RequestContext, create_request_context
from turnwright.server.logs import log_crash, log_event
from turnwright.server.metrics import ServerMetrics
from turnwright.server.options import ServerOptions
from turnwright.server.responses import HttpError, to_web_response
from turnwright.types.errors import RequestError

if TYPE_CHECKING:
    from turnwright.server.tracing import SpanRecorder

_PROBE_ROUTES = ("/health", "/ready")
_UNCOUNTED_ROUTES = (*_PROBE_ROUTES, "/metrics")
_CLIENT_DISCONNECTED = 499  # nginx's status for a client disconnect


class RequestMiddleware:
    def __init__(
        self,
        options: ServerOptions,
        metrics: ServerMetrics,
        spans: SpanRecorder | None,
        inspector: Inspector | None,
    ) -> None:
        self._inspector = inspector
        self.access = AccessPolicy(options)
        self._spans = spans
        self._options = options
        self._metrics = metrics
        self._is_draining = False
        self._in_progress: set[asyncio.Timeout] = set()  # each request's deadline, unset until a shutdown
        self._handlers: set[asyncio.Task[object]] = set()  # aiohttp runs each request in its own task
        self._idle = asyncio.Event()
        self._idle.set()

    async def drain_requests(self, timeout: float) -> None:
        """Reject new requests, wait up to `timeout` seconds for those in progress, and abort the rest."""
        self._is_draining = True
        timer = asyncio.get_running_loop().call_later(timeout, self.abort_requests)
        await self._idle.wait()
        timer.cancel()

    async def wait_for_current_requests(self) -> None:
        """Return once the requests that are in progress now have ended. Later ones are not waited for."""
        if self._handlers:
            await asyncio.wait(set(self._handlers))

    def abort_requests(self) -> None:
        """Abort every request in progress with the error `server_shutting_down`."""
        for deadline in self._in_progress:
            if not deadline.expired():
                deadline.reschedule(asyncio.get_running_loop().time())

    @web.middleware
    async def handle_request(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        connection = ClientConnection.from_request(request)
        connection.mark_busy()
        task = asyncio.current_task()
        assert task
        self._handlers.add(task)
        try:
            if self.access.is_preflight(request):
                return web.Response(status=204)
            response = await self._handle_with_logging(request, handler)
        finally:
            self._handlers.discard(task)
            connection.mark_idle()
        # Free the descriptor for clients in the accept queue, unless the headers are already sent.
        if connection.acceptor.is_nearly_full and not response.prepared:
            response.force_close()
        return response

    async def _handle_with_logging(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        start_time = time.perf_counter()
        context = create_request_context(request)
        resource = request.match_info.route.resource
        route = resource.canonical if resource else "unknown"
        is_counted = route not in _UNCOUNTED_ROUTES and not route.startswith(ROUTE_PREFIX)
        status, spans = _CLIENT_DISCONNECTED, self._spans if is_counted else None
        response: web.StreamResponse | None = None
        if self._inspector and request.method == "POST":
            context.recorder = self._inspector.buffer.start_recording(
                context.id,
                request.rel_url.raw_path,
                request.headers.get("User-Agent", ""),
                context.log_fields,
            )
        span = (
            spans.start_span(f"{request.method} {route}" if resource else route, context.engine_headers)
            if spans
            else None
        )
        try:
            try:
                response = await self._admit_request(request, route, handler)
            except ConnectionError:
                raise asyncio.CancelledError from None
            except Exception as error:
                response = _build_error_response(request, context, _to_api_error(error, request, context))
            status = response.status
            return response
        finally:
            context.close()
            if is_counted:
                status = 200 if status == _CLIENT_DISCONNECTED and context.is_response_complete else status
                log_fields, failed = self._record_request(
                    context, route, status, time.perf_counter() - start_time
                )
                if spans and span:
                    spans.end_span(span, log_fields, failed)
                if context.recorder:
                    body = response.body if isinstance(response, web.Response) else None
                    context.recorder.finish_recording(log_fields, body, context.error)

    def _record_request(
        self, context: RequestContext, route: str, status: int, seconds: float
    ) -> tuple[dict[str, object], bool]:
        """Count and log a request. Return its log fields, and whether it failed."""
        self._metrics.requests.labels(route, status, context.log_fields.get("model", "")).inc()
        log_fields = {
            "id": context.id,
            "route": route,
            "status": status,
            "seconds": round(seconds, 3),
            **context.log_fields,
        }
        failed = status >= 500 or (status == 200 and "error" in log_fields)
        log_event("request", log_fields, logging.WARNING if failed else logging.INFO)
        return log_fields, failed

    async def _admit_request(self, request: web.Request, route: str, handler: Handler) -> web.StreamResponse:
        self.access.check_source(request.headers)
        if route.startswith(ROUTE_PREFIX):
            return await handler(request)  # It checks the inspector's own token.
        context = request[REQUEST_CONTEXT]
        if route not in _PROBE_ROUTES and (tenant := self.access.authenticate_client(request.headers)):
            context.tenant = context.log_fields["client"] = tenant
        if self._is_draining and route not in ("/health", "/metrics"):
            raise _build_shutdown_error()
        if self._inspector and request.method == "DELETE":
            # Also if the response was never stored, or the request is proxied to an observed endpoint.
            await self._inspector.delete_response(context.tenant, request.path.removeprefix("/v1/responses/"))
        if request.method != "POST":
            return await handler(request)
        if len(self._in_progress) >= self._options.max_requests:
            limit = self._options.max_requests
            message = f"Too many requests are in progress (--max-requests {limit}). Please try again in 1s."
            raise HttpError(429, "rate_limit_exceeded", message)
        deadline = asyncio.timeout(None)
        self._in_progress.add(deadline)
        self._idle.clear()
        try:
            with self._metrics.in_progress.track_inprogress():
                async with deadline:
                    return await handler(request)
        except TimeoutError:
            if deadline.expired():
                raise _build_shutdown_error() from None
            raise
        finally:
            self._in_progress.remove(deadline)
            if not self._in_progress:
                self._idle.set()

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        """Add the CORS, `Retry-After` and request id headers just before `response` sends its headers."""
        self.access.add_cors_headers(request, response)
        if response.status in (429, 503):
            response.headers.setdefault("Retry-After", "1")
        if context := request.get(REQUEST_CONTEXT):
            # OpenAI's clients read the first, and Anthropic's the second.
            for name in ("X-Request-Id", "Request-Id"):
                response.headers.setdefault(name, context.id)


def _build_shutdown_error() -> HttpError:
    return HttpError(503, "server_shutting_down", "The server is shutting down. Send the request again.")


def _to_api_error(error: Exception, request: web.Request, context: RequestContext) -> ApiError:
    match error:
        case HttpError():
            return error.api_error
        case RequestError():
            return ApiError.from_cause(error)
        case web.HTTPMethodNotAllowed():
            allowed = " or ".join(sorted(error.allowed_methods))
            message = f"Method {request.method} is not allowed on this route. Use {allowed}."
            return ApiError(405, message, "method_not_allowed")
        case web.HTTPNotFound():
            routes = ", ".join(
                path
                for path in dict.fromkeys(resource.canonical for resource in request.app.router.resources())
                if not path.startswith(ROUTE_PREFIX)
            )
            return ApiError(
                404, f"There is no such route. Check the base URL: this server has {routes}.", "not_found"
            )
    log_crash(context.id, error)
    return ApiError(
        500, f"Internal error. The server's log has the stack trace for id={context.id}.", "internal_error"
    )


def _build_error_response(
    request: web.Request, context: RequestContext, api_error: ApiError
) -> web.StreamResponse:
    context.set_error(api_error)
    if context.abort:
        return context.abort(api_error)
    response = to_web_response(_detect_protocol(request).error(api_error))
    if api_error.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    elif isinstance(http_exception := request.match_info.http_exception, web.HTTPMethodNotAllowed):
        response.headers["Allow"] = http_exception.headers["Allow"]
    if api_error.code == "server_shutting_down":
        response.force_close()
    return response


def _detect_protocol(request: web.Request) -> ApiProtocol:
    """Return the API whose error format the client expects. Responses shares that of Chat Completions."""
    if request.path.startswith(("/v1/chat", "/v1/responses")):
        return CHAT
    return (
        MESSAGES
        if request.path.startswith("/v1/messages") or "anthropic-version" in request.headers
        else CHAT
    )
