"""Discovery of local engines, and of the context length of an Ollama or LM Studio model."""

import asyncio
import re
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass

from turnwright.backends.http.transport import ConnectionPool
from turnwright.backends.token.probes import fetch_first_json, get_positive_int, send_probe
from turnwright.types.request import JsonObject

DEFAULT_PORTS = {"llama-server": 8080, "Ollama": 11434, "LM Studio": 1234, "vLLM": 8000}
_PROBE_TIMEOUT = 2.0
_LOAD_TIMEOUT = 600.0
# Embedding models cannot chat, and Ollama forwards its cloud models to a hosted service.
_EXCLUDED_MODEL = re.compile(r"embed|[:-]cloud$", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class FoundEngine:
    name: str  # of the engine that has this port by default
    url: str
    models: list[str]


def filter_local_chat_models(names: Iterable[str]) -> list[str]:
    return [name for name in names if not _EXCLUDED_MODEL.search(name)]


async def list_model_ids(url: str, api_key: str | None) -> list[str]:
    """Return the models of the engine at `url`: none if it does not respond, or is Turnwright itself."""
    with closing(ConnectionPool(url, api_key)) as pool:
        response = await send_probe(pool, "/v1/models", timeout_seconds=_PROBE_TIMEOUT)
    cards = [card for card in _get_objects(response.fields, "data") if card.get("owned_by") != "turnwright"]
    return [card["id"] for card in cards if isinstance(card.get("id"), str)]


async def find_engines(ports: Mapping[str, int]) -> list[FoundEngine]:
    """Return the engines at the loopback `ports` that list a local chat model."""

    async def query_port(name: str, port: int) -> FoundEngine:
        url = f"http://127.0.0.1:{port}"
        return FoundEngine(name, url, filter_local_chat_models(await list_model_ids(url, None)))

    engines = await asyncio.gather(*(query_port(name, port) for name, port in ports.items()))
    return [engine for engine in engines if engine.models]


async def query_context_length(url: str, api_key: str | None, model: str) -> int | None:
    """Return the context length with which Ollama or LM Studio, at `url`, has loaded `model`.

    Neither states it in `/v1/models`, and it is often far below the model's maximum.
    """
    with closing(ConnectionPool(url, api_key)) as pool:
        if "version" in await fetch_first_json(pool, "/api/version"):
            # Without a prompt, this only loads the model.
            await send_probe(
                pool, "/api/generate", {"model": model, "stream": False}, timeout_seconds=_LOAD_TIMEOUT
            )
            cards = _get_objects(await fetch_first_json(pool, "/api/ps"), "models")
            lengths = {card.get("name"): get_positive_int(card, "context_length") for card in cards}
        else:
            cards = _get_objects(await fetch_first_json(pool, "/api/v0/models"), "data")
            lengths = {card.get("id"): get_positive_int(card, "loaded_context_length") for card in cards}
    return lengths.get(model) or lengths.get(f"{model}:latest")


def _get_objects(fields: JsonObject, key: str) -> list[JsonObject]:
    items = fields.get(key)
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []
