"""The aiohttp application: its routes, start-up and shutdown."""

import asyncio
import logging
import socket
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from aiohttp import web
from msgspec.structs import replace

from turnwright.inspector import routes as inspector_routes
from turnwright.inspector.buffer import RecordBuffer
from turnwright.inspector.queries import Inspector
from turnwright.protocol.chat_completions import CHAT
from turnwright.protocol.messages import MESSAGES
from turnwright.protocol.responses import RESPONSES
from turnwright.server.access import AccessPolicy
from turnwright.server.completions import CompletionHandler
from turnwright.server.connections import ConnectionAcceptor
from turnwright.server.descriptors import compute_request_limit
from turnwright.server.info_routes import InfoRouteHandler
from turnwright.server.logs import log_event, output
from turnwright.server.metrics import CONTENT_TYPE, ServerMetrics
from turnwright.server.middleware import RequestMiddleware
from turnwright.server.options import ServerOptions
from turnwright.server.proxy import EngineProxy
from turnwright.server.request_body import BODY_BUDGET, BodyMemoryBudget
from turnwright.server.routing import ModelRouter, ServedModel
from turnwright.server.store.store import RecordStore
from turnwright.server.stored_responses import StoredResponseHandler
from turnwright.types.errors import SetupError

if TYPE_CHECKING:
    from turnwright.server.tracing import SpanRecorder

_FLUSH_TIMEOUT = 5.0  # for finished responses to be flushed at shutdown


class HttpServer:
    """The HTTP server of one worker. The caller opens and closes the models' backends."""

    def __init__(self, served: Sequence[ServedModel], options: ServerOptions) -> None:
        self._models = models = ModelRouter(served)
        self._options = options = replace(options, max_requests=compute_request_limit(options.max_requests))
        self._tenants = _list_tenants(options)
        self._metrics = ServerMetrics()
        output.on_drop = self._metrics.log_lines_dropped.inc
        self._spans = _create_span_recorder(options.otlp_endpoint) if options.otlp_endpoint else None
        self._inspector, routes = None, inspector_routes.build_disabled_routes()
        if options.inspector:
            self._inspector = Inspector(
                RecordBuffer(options.inspector_bytes), options.inspector.socket_directory
            )
            routes = inspector_routes.build_routes(self._inspector, options.inspector.token)
        self._middleware = RequestMiddleware(options, self._metrics, self._spans, self._inspector)
        is_stateless = options.store.location == "off" or models.observed_model
        self._store = store = None if is_stateless else RecordStore(options.store, _log_store_health)
        self._stored_responses = StoredResponseHandler(store, self._metrics, options.max_body_bytes)
        self._completions = CompletionHandler(models, options, self._metrics, store, self._stored_responses)
        self._acceptor: ConnectionAcceptor | None = None
        app = web.Application(middlewares=[self._middleware.handle_request])
        app[BODY_BUDGET] = BodyMemoryBudget(options)
        app.on_response_prepare.append(self._middleware.add_headers)
        app.add_routes(
            self._build_routes(
                InfoRouteHandler(models, options, store, self._stored_responses), EngineProxy(models, options)
            )
        )
        app.add_routes(routes)
        # A client disconnect cancels the handler and its engine request. A TCP half-close is
        # indistinguishable, so it counts as a disconnect too.
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=_FLUSH_TIMEOUT)

    async def start(self, listener: socket.socket) -> None:
        await self._runner.setup()
        if self._inspector:
            await self._inspector.workers.start()
        assert self._runner.server
        options = self._options
        self._acceptor = ConnectionAcceptor(
            listener, self._runner.server, options.max_requests, options.client_timeout
        )

    async def stop(self) -> None:
        if self._acceptor:
            self._acceptor.close()
        await self._middleware.drain_requests(self._options.drain_timeout)
        await self._runner.cleanup()
        await self._completions.close()
        if self._inspector:
            self._inspector.workers.close()
        if self._store:
            await self._store.close()
        if self._spans:
            await asyncio.to_thread(self._spans.close)

    def reconfigure(self, served: Sequence[ServedModel], options: ServerOptions) -> None:
        """Serve later requests with the models `served`, and with the keys and access lists in `options`."""
        self._models.set_served_models(served)
        self._middleware.access = AccessPolicy(options)
        self._tenants = _list_tenants(options)

    async def wait_for_current_requests(self) -> None:
        await self._middleware.wait_for_current_requests()

    def abort_requests(self) -> None:
        """Abort the requests in progress, which `stop` is waiting for."""
        self._middleware.abort_requests()

    def _build_routes(self, info: InfoRouteHandler, proxy: EngineProxy) -> list[web.RouteDef]:
        routes = [
            web.post("/v1/chat/completions", partial(self._completions.handle_completion, CHAT)),
            web.post("/v1/messages", partial(self._completions.handle_completion, MESSAGES)),
            web.post("/v1/responses", partial(self._completions.handle_completion, RESPONSES)),
            web.get("/health", info.handle_health),
            web.get("/ready", info.handle_ready),
            web.get("/metrics", self._handle_metrics),
        ]
        if self._models.observed_model:
            return [*routes, web.route("*", "/v1/{path:.*}", proxy.handle_request)]
        return [
            *routes,
            web.post("/v1/messages/count_tokens", partial(info.handle_count_tokens, MESSAGES)),
            web.post("/v1/responses/input_tokens", partial(info.handle_count_tokens, RESPONSES)),
            web.post("/v1/responses/compact", info.handle_compact),
            web.get("/v1/responses/{id:resp_[^/]*}", self._stored_responses.handle_retrieve),
            web.delete("/v1/responses/{id:resp_[^/]*}", self._stored_responses.handle_delete),
            *(
                web.post(f"/v1/{name}", proxy.handle_request)
                for name in ("completions", "embeddings", "rerank")
            ),
            web.get("/v1/models", info.handle_list_models),
            web.get("/v1/models/{id:.+}", info.handle_get_model),
            web.post("/tokenize", info.handle_tokenize),
            web.post("/detokenize", info.handle_detokenize),
        ]

    async def _handle_metrics(self, _: web.Request) -> web.Response:
        # Create each model's series before its first request, or `rate()` would miss that request.
        for served in self._models.served:
            if served.name:
                for tenant in self._tenants:
                    self._metrics.get_model_metrics(served.name, tenant)
        text = await asyncio.to_thread(self._metrics.render_exposition)
        return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE})


def _list_tenants(options: ServerOptions) -> list[str]:
    """Return the values of the `client` label, with "" if some clients have no named key."""
    return [*options.tenant_keys, *([""] if options.api_key or not options.tenant_keys else [])]


def _log_store_health(cause: str | None) -> None:
    if cause is None:
        log_event("store_up", {})
    else:
        log_event("store_down", {"cause": cause}, logging.WARNING)


def _create_span_recorder(endpoint: str) -> SpanRecorder:
    try:
        from turnwright.server.tracing import SpanRecorder
    except ModuleNotFoundError:
        raise SetupError(
            "--otlp-traces-endpoint needs OpenTelemetry: install Turnwright with its [otel] extra."
        ) from None
    return SpanRecorder(endpoint)
