"""The request handler shared by the Chat Completions, Messages and Responses APIs."""

import time
from collections.abc import Callable, Sequence
from functools import partial

from aiohttp import web

from turnwright.backends.backend import PreparedChoice, RequestMetadata
from turnwright.protocol.api import ApiProtocol, ResponseMetadata, ResponseWriter
from turnwright.protocol.api_error import ApiError
from turnwright.protocol.responses.writer import ResponsesWriter
from turnwright.renderer.images.loading import load_images
from turnwright.server.capture_writer import CaptureWriter
from turnwright.server.context import REQUEST_CONTEXT
from turnwright.server.incoming_request import IncomingRequest, read_incoming_request
from turnwright.server.metrics import ModelMetrics, RequestStats, ServerMetrics
from turnwright.server.options import ServerOptions
from turnwright.server.proxy import observe_request
from turnwright.server.reasoning_restore import restore_reasoning
from turnwright.server.request_body import RequestBody
from turnwright.server.response_streamer import ResponseStreamer
from turnwright.server.responses import to_web_response
from turnwright.server.routing import ModelRouter
from turnwright.server.store.responses import pack_input
from turnwright.server.store.store import RecordStore
from turnwright.server.store_scope import StoreAccess, build_store_access
from turnwright.server.store_writer import ReasoningStoreWriter, ResponseStoreWriter, StoreWriter
from turnwright.server.stored_responses import ResolvedRequest, StoredResponseHandler
from turnwright.types.errors import RequestError
from turnwright.types.events import Finish
from turnwright.types.request import Request


class CompletionHandler:
    def __init__(
        self,
        models: ModelRouter,
        options: ServerOptions,
        metrics: ServerMetrics,
        store: RecordStore | None,
        stored_responses: StoredResponseHandler,
    ) -> None:
        self._store = store
        self._stored_responses = stored_responses
        self._models = models
        self._options = options
        self._metrics = metrics
        self._capture_writer = (
            CaptureWriter(options.capture, options.capture_bytes) if options.capture else None
        )

    async def handle_completion(self, protocol: ApiProtocol, http_request: web.Request) -> web.StreamResponse:
        """Read, prepare and run one completion request in the API `protocol`, and send its response."""
        context = http_request[REQUEST_CONTEXT]
        incoming = await read_incoming_request(http_request, self._models, self._options)
        route = incoming.route
        metrics = self._metrics.get_model_metrics(route.label, context.tenant)
        if route.served_model.config.observe:
            return await observe_request(
                protocol, http_request, incoming, self._options, metrics, self._capture_writer
            )
        access = build_store_access(http_request, incoming, self._models)
        resolved = await self._stored_responses.resolve_references(protocol, incoming, access)
        incoming, body = resolved.incoming, resolved.incoming.body
        if context.recorder:
            context.recorder.record_body(body.get_bytes())
        api_request = await resolved.parse_request(protocol)
        context.log_fields["stream"] = api_request.stream
        name = route.name or route.backend.get_engine_model_name("")
        await route.check_backend()
        request, lookup_counts = await restore_reasoning(self._store, access, api_request.request)
        if lookup_counts:
            metrics.count_store_reads("reasoning", lookup_counts)
            context.log_fields["recall"] = lookup_counts
            body.reserve_extra_bytes(sum(len(message.reasoning) for message in request.messages))
        try:
            request = await load_images(request, self._options.images)
            # A small schema can still be slow to compile.
            run_function = (
                body.run_in_thread if request.all_tools or request.response_format else body.run_by_size
            )
            prepared = await run_function(
                partial(
                    route.backend.prepare_request,
                    request,
                    _build_request_metadata(protocol, http_request, incoming, api_request.stream),
                )
            )
        except RequestError as error:
            context.set_error(api_error := ApiError.from_cause(error))
            return to_web_response(api_request.writer(ResponseMetadata(name)).build_error_response(api_error))
        if (extends := prepared.extends_prefix) is not None:
            (metrics.prefix_extensions if extends else metrics.prefix_breaks).inc()
            context.log_fields["prefix"] = "extended" if extends else "broken"

        metadata = ResponseMetadata(
            name,
            prepared.prompt_tokens,
            prepared.always_streams_usage,
            prepared.sampling,
            prepared.prompt_ids,
            route.backend.settings.reasoning_field,
            is_stored=resolved.items_to_store is not None,
            previous_id=resolved.previous_id,
        )
        writer = api_request.writer(metadata)
        context.log_fields["response_id"] = protocol.response_id_prefix + metadata.id
        store_writer = await self._create_store_writer(request, resolved, access, writer, metrics)
        received_at = incoming.received_at
        del incoming, resolved  # Free the body early: generation can take an hour.
        stats = RequestStats(
            context, metrics, prepared, self._create_capture_callback(context.id, prepared.choices, body)
        )
        streamer = ResponseStreamer(writer, self._options, stats.on_choice_finished, store_writer)
        try:
            streamer.start_choices(prepared.choices)
            metrics.overhead.observe(time.perf_counter() - received_at)
            with metrics.duration.time():
                return await (
                    streamer.stream_response(http_request) if api_request.stream else streamer.send_response()
                )
        finally:
            streamer.cancel_choices()
            stats.close()

    async def close(self) -> None:
        if self._capture_writer:
            await self._capture_writer.close()

    async def _create_store_writer(
        self,
        request: Request,
        resolved: ResolvedRequest,
        access: StoreAccess,
        writer: ResponseWriter,
        metrics: ModelMetrics,
    ) -> StoreWriter | None:
        """Return the store writer for `request`, or None if nothing is to be stored.

        The Responses API stores reasoning only together with its response.
        """
        if (store := self._store) is None:
            return None
        if not isinstance(writer, ResponsesWriter):
            return (
                ReasoningStoreWriter(store, access, metrics, request.choices) if request.all_tools else None
            )
        if (items := resolved.items_to_store) is None:
            return None
        packed_input = await resolved.incoming.body.run_by_size(partial(pack_input, items))
        return ResponseStoreWriter(store, access, metrics, writer, packed_input)

    def _create_capture_callback(
        self, request_id: str, choices: Sequence[PreparedChoice], body: RequestBody
    ) -> Callable[[int, Finish], None] | None:
        """Return a callback that captures a choice. With captures off, discard `body` and return None."""
        if (capture_writer := self._capture_writer) is None:
            body.discard_bytes()
            return None
        return lambda choice, finish: capture_writer.queue_capture(
            request_id, lambda: choices[choice].take_snapshot().build_capture(body.decode_json(), finish)
        )


def _build_request_metadata(
    protocol: ApiProtocol, http_request: web.Request, incoming: IncomingRequest, stream: bool
) -> RequestMetadata:
    context = http_request[REQUEST_CONTEXT]
    return RequestMetadata(
        context.id, protocol, incoming.route.name, stream, incoming.fields, context.engine_headers
    )
