"""Creation of a connected `Engine` from the value of `--engine`."""

import asyncio
import logging
import re
import shlex
from collections.abc import Callable

from msgspec import Struct

from turnwright.backends.http.transport import ConnectionPool
from turnwright.backends.token import llamacpp, sglang, trtllm, vllm
from turnwright.backends.token.identity import EngineKind, ModelIdentityChecker
from turnwright.backends.token.llamacpp.router import find_router_card, is_router_card
from turnwright.backends.token.probes import (
    fetch_first_json,
    fetch_model_cards,
    select_model_card,
    send_probe,
)
from turnwright.backends.token.remote_engine import RemoteEngine
from turnwright.checkpoint import Checkpoint, download_weights
from turnwright.types.errors import SetupError
from turnwright.types.generation import Engine
from turnwright.types.request import JsonObject

log = logging.getLogger(__name__)


_KINDS = {
    "vllm": EngineKind(vllm.verify_vocabulary, vllm.create_api, ("vllm", vllm.RUST_OWNER)),
    "llamacpp": EngineKind(
        llamacpp.verify_vocabulary, llamacpp.create_api, ("llamacpp",), ("/props",), llamacpp.fetch_adapters
    ),
    "sglang": EngineKind(
        sglang.verify_vocabulary, sglang.create_api, ("sglang",), ("/model_info", "/get_model_info")
    ),
    "trtllm": EngineKind(trtllm.verify_vocabulary, trtllm.create_api, ("tensorrt_llm",)),
}
ENGINE_KINDS = tuple(_KINDS)
CHAT_KIND = "chat"  # any OpenAI-compatible endpoint, which is sent messages and not token ids


class CompletionsRoute(Struct, frozen=True):
    """The upstream URL, headers and model name for proxying a client's `/v1/completions` request."""

    url: str
    headers: dict[str, str]
    model: str  # the engine's model name; most engines reject any other


async def connect_engine(
    spec: str | None, checkpoint: Checkpoint, *, api_key: str | None = None, check_seconds: float = 10.0
) -> Engine:
    """Connect to the engine at `spec`, and verify that it serves `checkpoint`.

    `spec` is "KIND=URL", a URL alone to detect the kind, or None for the embedded engine. For the embedded
    engine, first call `fetch_embedded_weights`, which Ctrl-C can interrupt. `check_seconds` is the interval
    between model identity checks. Raises `SetupError` if the engine is unusable.
    """
    if spec is None:
        return await asyncio.to_thread(_import_embedded_engine(), checkpoint)
    kind, url = parse_engine_spec(spec)
    if kind == CHAT_KIND:
        raise SetupError(
            'engine="chat=..." is not supported by Model.connect, which sends token ids. '
            "Use `turnwright serve --engine chat=URL`."
        )
    pool = ConnectionPool(url, api_key)
    try:
        cards = await fetch_model_cards(pool)
        select_card = find_router_card if any(map(is_router_card, cards)) else select_model_card
        card = select_card(cards, checkpoint)
        if kind and (owner := _get_kind_from_card(card)) and kind != owner:
            log.warning("The engine reports that it is %s, not %s: correct KIND in --engine.", owner, kind)
        if not (kind := kind or await _detect_engine_kind(pool, card)):
            raise SetupError(
                f"Cannot detect the engine kind at {pool.url}: use --engine KIND={pool.url}, where "
                f"KIND is one of {', '.join(_KINDS)}."
            )
        checker = ModelIdentityChecker(pool, checkpoint, _KINDS[kind], card, check_seconds)
        await checker.run_initial_check(cards)
    finally:
        # Idle connections belong to this event loop, and the engine may be used on another.
        pool.close()
    return RemoteEngine(pool, checker, card["id"])


async def has_token_route(url: str, api_key: str | None) -> bool:
    """Return whether the server at `url` accepts token ids. Raise `SetupError` if it is unavailable."""
    pool = ConnectionPool(url, api_key)
    try:
        # A base URL such as /api/paas/v4 serves /models without a /v1 prefix.
        if (await send_probe(pool, "/v1/models")).status == 404 and await fetch_first_json(pool, "/models"):
            return False
        return await _detect_engine_kind(pool, next(iter(await fetch_model_cards(pool)), {})) is not None
    finally:
        pool.close()


def parse_engine_spec(spec: str) -> tuple[str | None, str]:
    """Split `spec` into `(kind, url)`. The kind is None if `spec` is only a URL."""
    spec_match = re.fullmatch(r"([\w.-]+)=(.*)", spec.strip())
    kind, url = (spec_match[1].lower(), spec_match[2]) if spec_match else (None, spec.strip())
    kinds = (*_KINDS, CHAT_KIND)
    if url in kinds or (kind and kind not in kinds):
        cause = f"Unknown engine kind {kind!r}" if kind else f"The engine {url} has no URL"
        raise SetupError(
            f"{cause}: use --engine KIND=URL, where KIND is one of {', '.join(_KINDS)}, or chat for "
            "Ollama, LM Studio and any other chat endpoint."
        )
    return kind, url


def get_completions_route(engine: Engine) -> CompletionsRoute | None:
    """Return the `/v1/completions` route of `engine`, or None for the embedded engine."""
    if not isinstance(engine, RemoteEngine):
        return None
    return CompletionsRoute(f"{engine.pool.url}/v1/completions", engine.pool.authorization, engine.model)


def _get_kind_from_card(card: JsonObject) -> str | None:
    return next((name for name, kind in _KINDS.items() if card.get("owned_by") in kind.owners), None)


async def _detect_engine_kind(pool: ConnectionPool, card: JsonObject) -> str | None:
    """Return the engine kind from `card`, or by probing routes if a router hides it. None if unknown."""
    if owner := _get_kind_from_card(card):
        return owner
    for name, kind in _KINDS.items():
        # LM Studio responds to an unknown route with HTTP 200 and an error body.
        if (payload := await fetch_first_json(pool, *kind.own_paths)) and "error" not in payload:
            return name
    # TensorRT-LLM has /version too, but no context length on its card.
    return "vllm" if "max_model_len" in card and await fetch_first_json(pool, "/version") else None


def fetch_embedded_weights(checkpoint: Checkpoint) -> None:
    """Download the weights of `checkpoint` for the embedded engine.

    Raises `SetupError` before the download, which may be large, if the engine cannot run them.
    """
    if checkpoint.gguf:
        model = f"-hf {checkpoint.hub_id}" if checkpoint.hub_id else f"-m {shlex.quote(str(checkpoint.gguf))}"
        raise SetupError(
            f"The embedded engine does not run GGUF files. Start `llama-server {model}`, "
            "then add --engine http://127.0.0.1:8080."
        )
    _import_embedded_engine()
    from turnwright.backends.token.embedded.architecture import read_architecture

    read_architecture(checkpoint)
    download_weights(checkpoint)


def _import_embedded_engine() -> Callable[[Checkpoint], Engine]:
    try:
        from turnwright.backends.token.embedded.engine import EmbeddedEngine
    except ModuleNotFoundError as error:
        raise SetupError(
            f"--engine is not set, and the embedded engine for small models requires {error.name}: "
            "install Turnwright with its [local] extra."
        ) from error
    return EmbeddedEngine
