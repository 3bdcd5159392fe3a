"""Responses API state: `previous_response_id`, `item_reference`, retrieval and deletion."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import msgspec
from aiohttp import web

from turnwright.protocol.api import ApiProtocol, ApiRequest
from turnwright.protocol.json_reader import JsonObjectReader, format_value
from turnwright.protocol.responses import RESPONSES
from turnwright.server.access import scope_cache_salt
from turnwright.server.context import REQUEST_CONTEXT
from turnwright.server.incoming_request import IncomingRequest
from turnwright.server.metrics import ModelMetrics, ServerMetrics
from turnwright.server.request_body import run_in_thread
from turnwright.server.responses import HttpError, build_json_response
from turnwright.server.store.database import StoreUnavailableError
from turnwright.server.store.format import RecordScope
from turnwright.server.store.responses import (
    Items,
    add_model_label,
    delete_response,
    get_input_items,
    iter_references,
    load_conversation,
    load_items,
    load_response,
    replace_reasoning_with_reference,
    restrict_to_model,
)
from turnwright.server.store.store import MAX_IDS, RecordStore
from turnwright.server.store_scope import StoreAccess
from turnwright.types.errors import RequestError
from turnwright.types.request import JsonObject

_NOT_FOUND_HINT = (
    "It may have expired or been deleted, or was made with `store` false or another `cache_salt`."
)
_INPUT_INDEX = re.compile(r"^(`?input\[)(\d+)")


@dataclass(frozen=True, slots=True)
class ResolvedRequest:
    """A request whose references to stored items have been expanded."""

    incoming: IncomingRequest
    previous_id: str | None = None
    items_to_store: Items | None = None  # the full input in stored form, if the response is to be stored
    earlier_item_count: int = 0

    async def parse_request(self, protocol: ApiProtocol) -> ApiRequest:
        incoming = self.incoming
        try:
            return await incoming.body.run_by_size(
                partial(incoming.route.backend.parse_request, protocol, incoming.fields)
            )
        except RequestError as error:
            raise self._renumber_error(error) from None

    def _renumber_error(self, error: RequestError) -> RequestError:
        """Return `error` with its `input[N]` index relative to the client's input, without earlier items."""

        def renumber_index(found: re.Match[str]) -> str:
            return f"{found[1]}{int(found[2]) - self.earlier_item_count}"

        param = error.param and _INPUT_INDEX.sub(renumber_index, error.param)
        return RequestError(_INPUT_INDEX.sub(renumber_index, str(error)), param, error.code)


class StoredResponseHandler:
    def __init__(self, store: RecordStore | None, metrics: ServerMetrics, max_body_bytes: int) -> None:
        self._store = store
        self._metrics = metrics
        self._max_body_bytes = max_body_bytes

    async def resolve_references(
        self, protocol: ApiProtocol, incoming: IncomingRequest, access: StoreAccess
    ) -> ResolvedRequest:
        """Expand the stored items that `incoming` names. Without a store, the reader rejects those."""
        if (store := self._store) is None or protocol is not RESPONSES:
            return ResolvedRequest(incoming)
        body = incoming.fields
        fields = JsonObjectReader(body)
        if (items := get_input_items(body)) is None:
            raise fields.build_type_error("input", "a string, or an array of one message or more")
        is_stored = fields.get_bool("store") is not False
        previous_id = fields.get_string("previous_response_id") or None
        referenced_ids = dict(iter_references(items))
        labeled = [add_model_label(item, access.model.id) for item in items] if is_stored else None
        if not (previous_id or referenced_ids):
            return ResolvedRequest(incoming, items_to_store=labeled)
        with _count_store_read(self._metrics.get_model_metrics(incoming.route.label)):
            earlier = await _load_previous_items(store, access.scope, previous_id) if previous_id else []
            full_input = await _expand_previous_items(store, access, earlier)
            found = await _load_referenced_items(store, access.scope, referenced_ids)
        full_input += (
            restrict_to_model(found[index], access.model) if index in found else item
            for index, item in enumerate(items)
        )
        await run_in_thread(partial(self._check_size, full_input))
        expanded = body | {"input": full_input, "previous_response_id": None}
        # Later steps, including captures, see the expanded body.
        await incoming.body.replace_fields(expanded)
        if labeled is not None:
            for index, item in found.items():
                labeled[index] = replace_reasoning_with_reference(item)
            labeled = earlier + labeled
        return ResolvedRequest(replace(incoming, fields=expanded), previous_id, labeled, len(earlier))

    async def handle_retrieve(self, http_request: web.Request) -> web.Response:
        if http_request.query.get("stream", "").lower() == "true":
            raise RequestError("`stream` is not supported for a stored response. Omit it.", "stream")
        store, scope, response_id = self._read_response_key(http_request)
        with _count_store_read(self._metrics.get_model_metrics("")):
            if (response := await load_response(store, scope, response_id)) is None:
                raise _build_not_found_error(response_id)
        return build_json_response(response)

    async def handle_delete(self, http_request: web.Request) -> web.Response:
        store, scope, response_id = self._read_response_key(http_request)
        with _count_store_read(self._metrics.get_model_metrics("")):
            if not await delete_response(store, scope, response_id):
                raise _build_not_found_error(response_id)
        return build_json_response({"id": response_id, "object": "response.deleted", "deleted": True})

    def _read_response_key(self, http_request: web.Request) -> tuple[RecordStore, RecordScope, str]:
        if self._store is None:
            raise HttpError(
                404, "response_not_found", "No response is stored, since the server has --store off."
            )
        tenant = http_request[REQUEST_CONTEXT].tenant
        salt = scope_cache_salt(tenant, http_request.query.get("cache_salt", ""))
        return self._store, RecordScope(tenant, salt), http_request.match_info["id"]

    def _check_size(self, items: Items) -> None:
        """Raise a 413 if `items` exceed `--max-body-size` once serialized.

        A small request can reference one large stored item many times.
        """
        remaining_bytes = self._max_body_bytes
        for item in items:
            remaining_bytes -= len(msgspec.json.encode(item))
            if remaining_bytes < 0:
                message = (
                    f"With its stored items expanded, `input` exceeds {self._max_body_bytes} bytes. "
                    "Send fewer items, or raise --max-body-size."
                )
                raise HttpError(413, "request_too_large", message)


async def _load_previous_items(store: RecordStore, scope: RecordScope, response_id: str) -> Items:
    if (items := await load_conversation(store, scope, response_id)) is None:
        message = (
            f"Previous response {format_value(response_id)} was not found. {_NOT_FOUND_HINT} "
            "Send the full conversation in `input`."
        )
        raise HttpError(404, "previous_response_not_found", message, "previous_response_id")
    return items


async def _expand_previous_items(store: RecordStore, access: StoreAccess, stored_items: Items) -> Items:
    """Return `stored_items` with the reasoning that they refer to, where it is stored and is this model's."""
    ids = {index: str(item_id) for index, item_id in iter_references(stored_items)}
    reasoning = await load_items(store, access.scope, list(ids.values())[-MAX_IDS:])
    return [
        restrict_to_model(reasoning.get(ids[index]) if index in ids else item, access.model)
        for index, item in enumerate(stored_items)
    ]


async def _load_referenced_items(
    store: RecordStore, scope: RecordScope, referenced_ids: dict[int, object]
) -> dict[int, JsonObject]:
    """Return the stored item for each of `referenced_ids`, by its index in `input`."""
    if len(referenced_ids) > MAX_IDS:
        raise RequestError(f"`input` has more than {MAX_IDS} references. Send the items themselves.", "input")
    ids = {
        index: JsonObjectReader({"id": item_id}, f"input[{index}]").require_name("id")
        for index, item_id in referenced_ids.items()
    }
    items = await load_items(store, scope, ids.values())
    for index, item_id in ids.items():
        if item_id not in items:
            message = f"Item {format_value(item_id)} was not found. {_NOT_FOUND_HINT} Send the item itself."
            raise HttpError(404, "item_not_found", message, f"input[{index}].id")
    return {index: items[item_id] for index, item_id in ids.items()}


def _build_not_found_error(response_id: str) -> HttpError:
    return HttpError(
        404, "response_not_found", f"Response {format_value(response_id)} was not found. {_NOT_FOUND_HINT}"
    )


@contextmanager
def _count_store_read(metrics: ModelMetrics) -> Iterator[None]:
    """Count a store read in `metrics` by its outcome. Convert `StoreUnavailableError` to a retryable 503."""
    try:
        yield
    except StoreUnavailableError:
        metrics.count_store_reads("response", {"unavailable": 1})
        message = "The response store is unavailable. Retry, or send the full conversation in `input`."
        raise HttpError(503, "store_unavailable", message) from None
    except HttpError:
        metrics.count_store_reads("response", {"miss": 1})
        raise
    metrics.count_store_reads("response", {"hit": 1})
