"""Transparent proxying of requests to the engine.

It covers the routes that only the engine serves, and with `--observe` all routes, whose faults are recorded.
"""

import asyncio
import dataclasses
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import aiohttp
from aiohttp import web
from msgspec.structs import replace
from multidict import CIMultiDict

from turnwright.backends.backend import RequestMetadata
from turnwright.backends.chat.observer import ResponseObserver
from turnwright.backends.http.errors import UpstreamHttpError
from turnwright.protocol.api import ApiProtocol
from turnwright.protocol.api_error import ApiError
from turnwright.protocol.chat_completions import CHAT
from turnwright.protocol.sse import EVENT_STREAM
from turnwright.server.capture_writer import CaptureWriter
from turnwright.server.context import REQUEST_CONTEXT, RequestContext
from turnwright.server.incoming_request import IncomingRequest, read_incoming_request
from turnwright.server.logs import log_crash
from turnwright.server.metrics import ModelMetrics, RequestStats, has_handled_fault
from turnwright.server.options import ServerOptions
from turnwright.server.proxy_media import check_media_hosts, find_remote_media, inline_images
from turnwright.server.redaction import KeyRedactor
from turnwright.server.responses import HttpError
from turnwright.server.routing import ModelRouter
from turnwright.server.sse_writer import SseWriter
from turnwright.types.errors import RequestError

# Headers that apply to one connection or one content encoding, and must not be forwarded.
_HOP_BY_HOP_HEADER = re.compile(
    r"connection|keep-alive|proxy-.*|te|trailer|transfer-encoding|upgrade|host|expect|date|server"
    r"|content-length|content-encoding|accept-encoding",
    re.IGNORECASE,
)
_CREDENTIAL_HEADER = re.compile(
    r"auth|api[-_]?key|token|secret|cookie|password|signature|access", re.IGNORECASE
)
# The first `id` of a response. Inside generated text these quotes would be escaped.
_RESPONSE_ID = re.compile(rb'"id":\s*"((?!call_|toolu_)[\w.:-]{1,128})"')


class EngineProxy:
    def __init__(self, models: ModelRouter, options: ServerOptions) -> None:
        self._models = models
        self._options = options

    async def handle_request(self, http_request: web.Request) -> web.StreamResponse:
        incoming = await read_incoming_request(http_request, self._models, self._options)
        if incoming.route.served_model.config.observe:
            return await proxy_request(http_request, incoming, self._options)
        if incoming.fields.get("grammar"):
            message = (
                "`grammar` is not supported, since a raw grammar can crash an engine. Use a JSON schema."
            )
            raise RequestError(message, "grammar")
        if media := await incoming.body.run_by_size(partial(find_remote_media, incoming.fields)):
            fields = await inline_images(incoming.fields, media, self._options.images)
            await incoming.body.replace_fields(fields)
            incoming = dataclasses.replace(incoming, fields=fields)
        if http_request[REQUEST_CONTEXT].tenant:
            return await self._proxy_for_tenant(http_request, incoming)
        return await proxy_request(http_request, incoming, self._options)

    async def _proxy_for_tenant(
        self, http_request: web.Request, incoming: IncomingRequest
    ) -> web.StreamResponse:
        """Proxy with the tenant's `cache_salt`, or without it if the engine's error names that field."""
        unsalted_paths = incoming.route.served_model.unsalted_paths
        if http_request.path not in unsalted_paths:
            response = await proxy_request(http_request, incoming, self._options)
            body = response.body if isinstance(response, web.Response) else None
            if not (response.status in (400, 422) and isinstance(body, bytes) and b"cache_salt" in body):
                return response
        fields = {key: value for key, value in incoming.fields.items() if key != "cache_salt"}
        response = await proxy_request(
            http_request, dataclasses.replace(incoming, fields=fields), self._options
        )
        # Only a successful retry shows the cause, since the error may have just quoted the request.
        if response.status == 200:
            unsalted_paths.add(http_request.path)
        return response


async def proxy_request(
    http_request: web.Request,
    incoming: IncomingRequest,
    options: ServerOptions,
    on_chunk: Callable[[aiohttp.ClientResponse, bytes], None] | None = None,
) -> web.StreamResponse:
    """Forward `incoming` to the engine and return its response. Call `on_chunk` for each response chunk."""
    backend, is_observing = incoming.route.backend, incoming.route.served_model.config.observe
    if (client := backend.client) is None:
        raise HttpError(
            404, "not_found", f"This engine does not support {http_request.path}. Use /v1/chat/completions."
        )
    if ".." in http_request.path.split("/"):
        raise HttpError(404, "not_found", "Only paths under /v1/ are proxied. Remove the `..` segment.")
    if is_observing:
        body_bytes = incoming.body.get_bytes()
        await incoming.body.run_by_size(
            partial(check_media_hosts, incoming.fields, body_bytes, options.images)
        )
    await incoming.route.check_backend()
    redactor = KeyRedactor(client.api_key)
    data = await incoming.body.run_by_size(incoming.build_upstream_body)
    headers: CIMultiDict[str] = CIMultiDict()
    if is_observing:
        forwarded = (
            pair
            for pair in http_request.headers.items()
            if pair[1].isascii() and not _CREDENTIAL_HEADER.search(pair[0])
        )
        headers.extend([pair for pair in forwarded if not _HOP_BY_HOP_HEADER.fullmatch(pair[0])])
    headers.update(http_request[REQUEST_CONTEXT].engine_headers)
    path = (http_request.rel_url.raw_path_qs if is_observing else http_request.path).removeprefix("/v1")
    try:
        async with client.send(
            http_request.method, path, data or None, headers, backend.settings.first_token_timeout
        ) as upstream:
            response_headers = CIMultiDict(
                (name, redactor.redact_header(value) if upstream.status >= 300 else value)
                for name, value in upstream.headers.items()
                if (
                    not _HOP_BY_HOP_HEADER.fullmatch(name) and not name.lower().startswith("access-control-")
                    if is_observing
                    else name.lower() in ("content-type", "retry-after")
                )
            )
            if upstream.status == 200 and upstream.content_type == EVENT_STREAM:
                sse_writer = SseWriter(
                    http_request, None if is_observing else _encode_error_event, response_headers
                )
                await sse_writer.open()
                try:
                    async for chunk in upstream.content.iter_any():
                        is_writable = sse_writer.write(lines := redactor.feed(chunk))
                        if on_chunk:
                            on_chunk(upstream, lines)
                        if not is_writable:
                            await sse_writer.drain()
                finally:
                    if last_line := redactor.flush():
                        sse_writer.write(last_line)
                        if on_chunk:
                            on_chunk(upstream, last_line)
                return sse_writer.response
            body = redactor.redact_body(upstream.status, await upstream.read())
    except TimeoutError:
        raise HttpError(
            504, "engine_timeout", "The engine request timed out (--first-token-timeout)."
        ) from None
    except aiohttp.ClientError:
        raise HttpError(
            503, "engine_unavailable", "The engine is unreachable or closed the connection. Check --engine."
        ) from None
    if on_chunk:
        on_chunk(upstream, body)
    return web.Response(status=upstream.status, body=body, headers=response_headers)


def _encode_error_event(api_error: ApiError) -> bytes:
    """Encode `api_error` as an SSE event, after a blank line that terminates any partial event."""
    return b"\n\ndata: %b\n\n" % CHAT.error(api_error).body


async def observe_request(
    protocol: ApiProtocol,
    http_request: web.Request,
    incoming: IncomingRequest,
    options: ServerOptions,
    metrics: ModelMetrics,
    captures: CaptureWriter | None,
) -> web.StreamResponse:
    """Proxy `incoming` unchanged, and record the response's faults in `metrics` and `captures`."""
    context = http_request[REQUEST_CONTEXT]
    observer = _ResponseObserver(context)
    origin = RequestMetadata(context.id, protocol, incoming.route.name, False, incoming.fields, {})
    with observer.suppress_errors():
        observer.response = await incoming.body.run_in_thread(
            partial(ResponseObserver, incoming.route.backend, origin)
        )
    is_disconnected = False
    try:
        with metrics.duration.time():
            return await proxy_request(http_request, incoming, options, observer.on_response_chunk)
    except asyncio.CancelledError, ConnectionError:
        is_disconnected = True
        raise
    finally:
        with observer.suppress_errors():
            observer.record_result(incoming, metrics, captures, is_disconnected)


class _ResponseObserver:
    def __init__(self, context: RequestContext) -> None:
        self._context = context
        self._start_time = time.perf_counter()
        self._first_token_seconds: float | None = None
        self.response: ResponseObserver | None = None

    @contextmanager
    def suppress_errors(self) -> Iterator[None]:
        """Suppress an exception and stop observing, so that it never affects the client's response."""
        try:
            yield
        except Exception as error:
            self.response = None
            if not isinstance(error, RequestError):
                log_crash(self._context.id, error)

    def on_response_chunk(self, upstream: aiohttp.ClientResponse, data: bytes) -> None:
        context = self._context
        if upstream.status != 200:
            context.set_error_param(UpstreamHttpError.from_response_body(data, upstream.status).param)
        elif "response_id" not in context.log_fields and (found := _RESPONSE_ID.search(data)):
            context.log_fields["response_id"] = found[1].decode()
        if self.response:
            with self.suppress_errors():
                self.response.feed(
                    upstream.status, is_streamed := upstream.content_type == EVENT_STREAM, data
                )
                if is_streamed and self._first_token_seconds is None and self.response.has_output:
                    self._first_token_seconds = time.perf_counter() - self._start_time

    def record_result(
        self,
        incoming: IncomingRequest,
        metrics: ModelMetrics,
        captures: CaptureWriter | None,
        is_disconnected: bool,
    ) -> None:
        context, response = self._context, self.response
        finish = response.finish(client_left=is_disconnected) if response else None
        context.log_fields["observed"] = finish is not None
        if response is None or finish is None:
            return
        context.is_response_complete = response.ended
        # No action was taken, so these faults must not be counted as repairs or resumes.
        reported = tuple(replace(fault, action="reported", discarded_tokens=0) for fault in finish.faults)
        stats = RequestStats(context, metrics, response.prepared, None)
        stats.on_choice_finished(0, replace(finish, faults=reported), self._first_token_seconds)
        stats.close()
        if context.recorder:
            context.recorder.record_choices(response.prepared.choices, {0: finish}, self._start_time)
        if captures:
            captures.count_turn(incoming.route.label, faulty=has_handled_fault(finish))
            if has_handled_fault(finish):
                captures.queue_capture(
                    context.id, lambda: response.choice.take_snapshot().build_capture(incoming.fields, finish)
                )
