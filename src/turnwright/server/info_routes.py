"""Handlers for the routes that do not generate: health probes, model listing and tokenization."""

import asyncio
import time
from datetime import UTC, datetime
from functools import partial

import msgspec
from aiohttp import web

from turnwright.backends.backend import Backend
from turnwright.backends.token.backend import TokenBackend
from turnwright.backends.token.router_backends import RouterBackends
from turnwright.protocol.api import ApiProtocol, HttpResponse
from turnwright.protocol.responses import RESPONSES
from turnwright.protocol.tokenize import (
    read_detokenize_request,
    read_tokenize_request,
    should_return_token_strs,
)
from turnwright.renderer.images.loading import load_images
from turnwright.server.incoming_request import read_incoming_request
from turnwright.server.options import ServerOptions
from turnwright.server.proxy import proxy_request
from turnwright.server.reasoning_restore import restore_reasoning
from turnwright.server.responses import HttpError, build_json_response, to_web_response
from turnwright.server.routing import ModelRouter, ServedModel
from turnwright.server.store.store import RecordStore
from turnwright.server.store_scope import build_store_access
from turnwright.server.stored_responses import StoredResponseHandler
from turnwright.types.errors import RequestError
from turnwright.types.request import Request

_READY_TIMEOUT = 5.0


class InfoRouteHandler:
    def __init__(
        self,
        models: ModelRouter,
        options: ServerOptions,
        store: RecordStore | None,
        stored_responses: StoredResponseHandler,
    ) -> None:
        self._stored_responses = stored_responses
        self._store = store
        self._models = models
        self._options = options
        self._created = int(time.time())

    async def handle_health(self, _: web.Request) -> web.Response:
        return build_json_response({"status": "ok"})

    async def handle_ready(self, http_request: web.Request) -> web.Response:
        """Return 200 if any engine is ready, or that of the `model` query parameter of `http_request`.
        Otherwise raise a 503.

        One is enough, or a load balancer would also remove the available models.
        """
        served = self._models.served
        if (name := http_request.query.get("model")) is not None:
            served = [one for listed, one in self._models.iter_listed_models() if listed == name]
        tasks = [asyncio.create_task(_is_backend_ready(one.backend)) for one in served if one.backend]
        try:
            for readiness in asyncio.as_completed(tasks):
                if await readiness:
                    return build_json_response({"status": "ready"})
        finally:
            for task in tasks:
                task.cancel()
                task.cancel()
        raise HttpError(503, "engine_unavailable", "No engine passed the readiness check.")

    async def handle_list_models(self, _: web.Request) -> web.Response:
        await self._models.refresh_models()
        cards = [self._build_model_card(name, served) for name, served in self._models.iter_listed_models()]
        first_id, last_id = (cards[0]["id"], cards[-1]["id"]) if cards else (None, None)
        page = {"has_more": False, "first_id": first_id, "last_id": last_id}
        return build_json_response({"object": "list", "data": cards} | page)

    async def handle_get_model(self, http_request: web.Request) -> web.Response:
        name, listed = http_request.match_info["id"], dict(self._models.iter_listed_models())
        if name not in listed:
            raise self._models.build_not_found_error(name)
        return build_json_response(self._build_model_card(name, listed[name]))

    async def handle_count_tokens(
        self, protocol: ApiProtocol, http_request: web.Request
    ) -> web.StreamResponse:
        incoming = await read_incoming_request(http_request, self._models, self._options)
        if incoming.route.served_model.config.observe:
            return await proxy_request(http_request, incoming, self._options)
        access = build_store_access(http_request, incoming, self._models)
        resolved = await self._stored_responses.resolve_references(protocol, incoming, access)
        body, backend = resolved.incoming.body, incoming.route.backend
        request, _ = await restore_reasoning(
            self._store, access, (await resolved.parse_request(protocol)).request
        )
        loaded = await load_images(request, self._options.images)
        count = {"input_tokens": await body.run_by_size(lambda: backend.count_tokens(loaded))}
        return build_json_response(
            ({"object": "response.input_tokens"} if protocol is RESPONSES else {}) | count
        )

    async def handle_compact(self, _: web.Request) -> web.Response:
        raise HttpError(404, "not_found", "Compaction is not supported. Ask for a summary in a message.")

    async def handle_tokenize(self, http_request: web.Request) -> web.Response:
        incoming = await read_incoming_request(http_request, self._models, self._options)
        body, backend = incoming.body, _require_token_backend(incoming.route.backend)
        tokenize_input = await body.run_by_size(lambda: read_tokenize_request(incoming.fields))
        if isinstance(tokenize_input, Request):
            request, _ = await restore_reasoning(
                self._store, build_store_access(http_request, incoming, self._models), tokenize_input
            )
            tokenize_input = await load_images(request, self._options.images)
        ids = await body.run_by_size(partial(backend.tokenize, tokenize_input))
        response_fields = {
            "count": ids.count,
            "max_model_len": backend.get_context_length(),
            "tokens": ids.to_json(),
        }
        if should_return_token_strs(incoming.fields):
            decode = backend.model.vocabulary.decode
            response_fields["token_strs"] = await body.run_by_size(
                lambda: [decode([one]) for one in ids.tolist()]
            )
        return build_json_response(response_fields)

    async def handle_detokenize(self, http_request: web.Request) -> web.Response:
        incoming = await read_incoming_request(http_request, self._models, self._options)
        vocabulary = _require_token_backend(incoming.route.backend).model.vocabulary
        max_bytes = self._options.max_body_bytes

        def build_response_body() -> bytes:
            ids = read_detokenize_request(incoming.fields, vocabulary.size)
            # One token can exceed 100 bytes, so a small body can request a very large response.
            if sum(map(len, map(vocabulary.token_bytes, ids))) > max_bytes:
                raise RequestError(
                    f"`tokens` decode to more than {max_bytes} bytes. Send fewer tokens.", "tokens"
                )
            return msgspec.json.encode({"prompt": vocabulary.decode(ids)})

        return to_web_response(HttpResponse(200, await incoming.body.run_by_size(build_response_body)))

    def _build_model_card(self, name: str, served: ServedModel) -> dict[str, object]:
        """Return the model card for `name`, with OpenAI's fields, `max_model_len` and Anthropic's fields."""
        served_name = served.name if name in served.config.aliases else name
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "turnwright",
            "max_model_len": served.backend.get_context_length(served_name or name)
            if served.backend
            else None,
            "type": "model",
            "display_name": name,
            "created_at": datetime.fromtimestamp(self._created, UTC),
        }


async def _is_backend_ready(backend: Backend | RouterBackends) -> bool:
    try:
        return await asyncio.wait_for(backend.check_ready(), _READY_TIMEOUT)
    except TimeoutError:
        return False


def _require_token_backend(backend: Backend) -> TokenBackend:
    if not isinstance(backend, TokenBackend):
        raise HttpError(
            404,
            "not_found",
            "`model` is behind a chat endpoint (--engine chat=URL), so its tokenizer is not known.",
        )
    return backend
