"""Reading of a request body, and routing by its `model` field."""

import time
from dataclasses import dataclass

import msgspec
from aiohttp import web

from turnwright.protocol.body_cache import decode_body_cached
from turnwright.protocol.json_reader import JsonObjectReader
from turnwright.protocol.options import read_key
from turnwright.server.access import scope_cache_salt
from turnwright.server.context import REQUEST_CONTEXT
from turnwright.server.options import ServerOptions
from turnwright.server.request_body import RequestBody, receive_body
from turnwright.server.routing import ModelRoute, ModelRouter
from turnwright.types.errors import RequestError
from turnwright.types.request import JsonObject


@dataclass(frozen=True, slots=True)
class IncomingRequest:
    body: RequestBody
    fields: JsonObject
    route: ModelRoute
    received_at: float  # `perf_counter` time of the body's last byte
    is_modified: bool = False  # `fields` differs from the bytes in `body`

    def build_upstream_body(self) -> bytes:
        """Return the body to proxy, with a configured model name replaced by the engine's name for it."""
        route, requested_model = self.route, self.fields.get("model")
        name = route.backend.get_engine_model_name(route.name)
        is_renamed = (
            route.is_configured_name
            and name
            and name != requested_model
            and (requested_model or not route.served_model.config.observe)
        )
        fields = self.fields | {"model": name} if is_renamed else self.fields
        return msgspec.json.encode(fields) if is_renamed or self.is_modified else self.body.get_bytes()


async def read_incoming_request(
    http_request: web.Request, models: ModelRouter, options: ServerOptions
) -> IncomingRequest:
    """Read the body and find its model. In the result's `fields`, `cache_salt` is scoped to the tenant."""
    context = http_request[REQUEST_CONTEXT]
    body = await receive_body(http_request, options)
    received = time.perf_counter()
    if context.recorder:
        context.recorder.record_body(body.get_bytes())
    try:
        fields = await body.run_by_size(lambda: decode_body_cached(body.get_bytes(), context.tenant))
    except RequestError:
        # With `--observe`, the endpoint decides how to handle an invalid body.
        if not models.observed_model:
            raise
        fields = {}
    route = await models.resolve_route(fields.get("model"))
    context.log_fields["model"] = route.label
    if not route.served_model.config.observe:
        client_salt = read_key(JsonObjectReader(fields), "cache_salt") or ""
        if (salt := scope_cache_salt(context.tenant, client_salt)) != client_salt:
            return IncomingRequest(body, fields | {"cache_salt": salt}, route, received, is_modified=True)
    return IncomingRequest(body, fields, route, received)
