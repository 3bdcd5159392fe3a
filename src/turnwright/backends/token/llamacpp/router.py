"""The model cards of llama-server's router mode, where each model is a child process started on demand.

Any request that names a model loads it, and may unload another. Only `/v1/models` has no such effect.
"""

from contextlib import closing
from itertools import pairwise
from pathlib import PureWindowsPath
from urllib.parse import quote

from turnwright.backends.http.errors import UpstreamHttpError
from turnwright.backends.http.transport import ConnectionPool
from turnwright.backends.token.probes import fetch_first_json, fetch_model_cards, get_positive_int, send_probe
from turnwright.checkpoint import CheckpointFiles
from turnwright.types.errors import EngineUnavailableError, SetupError
from turnwright.types.request import JsonObject

_LOAD_TIMEOUT_SECONDS = 1800


def is_router_card(card: JsonObject) -> bool:
    return card.get("owned_by") == "llamacpp" and isinstance(card.get("status"), dict)


def is_unloaded(card: JsonObject) -> bool:
    """Return whether a request for the model of `card` would have to wait for the router to load it."""
    return is_router_card(card) and card["status"].get("value") != "loaded"


def get_model_source(card: JsonObject) -> str | None:
    """Return the GGUF path or the hub id from which the router loads the model of `card`."""
    return _get_flag(card, "--model", "-m") or _get_flag(card, "--hf-repo", "-hf")


def get_context_length(card: JsonObject) -> int | None:
    """Return the context length of one slot of the model `card`, or None if the server will choose it when it
    loads the model.

    The card's own `context_length` is the training length, which is only an upper bound.
    """
    if loaded_length := get_positive_int(card, "meta", "n_ctx"):
        return loaded_length
    if not (length := _get_count_flag(card, "--ctx-size", "-c")):
        return None
    if "--kv-unified" not in _get_arguments(card):
        length //= _get_count_flag(card, "--parallel", "-np") or 1
    return min(length, get_positive_int(card, "context_length") or length)


def find_router_card(cards: list[JsonObject], checkpoint: CheckpointFiles) -> JsonObject:
    """Return the one of `cards` that has the name or the file of `checkpoint`, or else the only card.

    Raises `SetupError` if there is none. Models can share a vocabulary, so no later check would notice.
    """
    sources = {checkpoint.hub_id, checkpoint.gguf and checkpoint.gguf.name} - {None}
    by_name = [card for card in cards if card.get("id") == checkpoint.name]
    by_source = [
        card
        for card in cards
        if (source := get_model_source(card)) and sources & {source, PureWindowsPath(source).name}
    ]
    if len(matches := by_name or by_source or cards) > 1:
        raise SetupError(
            f"Cannot determine which of the router's models is {checkpoint.name}. It has "
            f"{', '.join(str(card.get('id')) for card in matches)}. Set MODEL to that model's GGUF file, or "
            "omit MODEL to serve all of them."
        )
    return matches[0]


async def fetch_router_cards(url: str, api_key: str | None) -> list[JsonObject]:
    """Return the model cards of the router at `url`, or an empty list if the engine is not a router."""
    with closing(ConnectionPool(url, api_key)) as pool:
        return list(filter(is_router_card, await fetch_model_cards(pool)))


async def fetch_props(pool: ConnectionPool, card: JsonObject) -> JsonObject:
    """Return `/props` for the model of `card`. Raises `EngineUnavailableError` if a router cannot load that
    model.
    """
    if not is_router_card(card):
        return await fetch_first_json(pool, "/props")
    path = f"/props?model={quote(card['id'], safe='')}"
    response = await send_probe(pool, path, timeout_seconds=_LOAD_TIMEOUT_SECONDS)
    if response.status != 200:
        cause = (
            UpstreamHttpError.from_response_body(response.body).message
            or response.cause
            or f"HTTP {response.status}"
        )
        raise EngineUnavailableError(f"llama-server did not load {card['id']} ({cause[:300]}). See its log.")
    return response.fields


def _get_arguments(card: JsonObject) -> list[str]:
    arguments = card["status"].get("args") if is_router_card(card) else None
    return list(map(str, arguments)) if isinstance(arguments, list) else []


def _get_flag(card: JsonObject, *names: str) -> str | None:
    """Return the value of the flag that has one of `names` in the command line of the model of `card`."""
    return next((value for name, value in pairwise(_get_arguments(card)) if name in names), None)


def _get_count_flag(card: JsonObject, *names: str) -> int:
    value = _get_flag(card, *names) or ""
    return int(value) if value.isdecimal() else 0
