"""The scope of a request's store access: its tenant, its cache salt and its model's identity."""

import hashlib
from dataclasses import dataclass

import msgspec
from aiohttp import web

from turnwright.backends.chat.backend import ChatBackend
from turnwright.protocol.json_reader import JsonObjectReader
from turnwright.protocol.options import read_key
from turnwright.server.context import REQUEST_CONTEXT
from turnwright.server.incoming_request import IncomingRequest
from turnwright.server.routing import ModelRoute, ModelRouter
from turnwright.server.store.format import RecordScope
from turnwright.server.store.reasoning import ModelIdentity


@dataclass(frozen=True, slots=True)
class StoreAccess:
    scope: RecordScope
    model: ModelIdentity


def build_store_access(
    http_request: web.Request, incoming: IncomingRequest, models: ModelRouter
) -> StoreAccess:
    salt = read_key(JsonObjectReader(incoming.fields), "cache_salt") or ""
    return StoreAccess(
        RecordScope(http_request[REQUEST_CONTEXT].tenant, salt), _identify_model(incoming.route, models)
    )


def _identify_model(route: ModelRoute, models: ModelRouter) -> ModelIdentity:
    """Return the identity of the model that `route` leads to, which is the same after a restart.

    A model that takes token ids is self-hosted, and is identified by its served name, on any engine.
    A chat model is identified by its endpoint's URL and its name there, so that a served name that is
    pointed at another provider does not take its reasoning along.
    """
    backend = route.backend
    if not isinstance(backend, ChatBackend):
        return ModelIdentity(_hash_names(route.name), accepts_unlabeled=True)
    is_only_model = len(models.served) == 1 and (bool(backend.name) or len(backend.endpoint.models) == 1)
    model_id = _hash_names(backend.endpoint.client.base_url, backend.get_engine_model_name(route.name))
    return ModelIdentity(model_id, accepts_unlabeled=is_only_model)


def _hash_names(*names: str) -> str:
    return hashlib.sha256(msgspec.json.encode(names)).hexdigest()[:24]
