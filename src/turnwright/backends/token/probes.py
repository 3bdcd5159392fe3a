"""Metadata requests to an engine: its model list and vocabulary verification.

Routers and minimal servers omit many routes, so a missing route is not in itself an error.
"""

import asyncio
import re
from typing import Any

import msgspec
from msgspec import Struct

from turnwright.backends.http.json_body import JsonBody
from turnwright.backends.http.transport import ConnectionPool
from turnwright.checkpoint import Checkpoint
from turnwright.types.errors import EngineUnavailableError, SetupError
from turnwright.types.request import JsonObject

_MAX_RESPONSE_BYTES = 4 << 20
_SAMPLE_TEXT = "The quick brown fox reads 1,024 files: def main(argv): return naïve 世界"
_SAMPLE_SPECIAL_TOKEN_COUNT = 24  # from each end of the list


class ProbeResponse(Struct, frozen=True):
    status: int  # 0 if there was no response
    cause: str
    fields: JsonObject  # empty unless the status is 200 and the body is JSON; an array is under "data"
    body: bytes = b""
    location: str = ""  # the Location header of a redirect


class _ResponseCollector:
    def __init__(self) -> None:
        self.body = bytearray()
        self.outcome: asyncio.Future[tuple[int, str]] = asyncio.get_running_loop().create_future()

    def on_data(self, status: int, data: bytes) -> None:
        self.body += data
        if len(self.body) > _MAX_RESPONSE_BYTES:
            self.on_close(status, f"the response exceeds {_MAX_RESPONSE_BYTES >> 20} MiB")

    def on_close(self, status: int, cause: str) -> None:
        if not self.outcome.done():
            self.outcome.set_result((status, cause))


async def send_probe(
    pool: ConnectionPool, path: str, body: JsonObject | None = None, *, timeout_seconds: float = 15
) -> ProbeResponse:
    """Send a GET to `path`, or a POST if `body` is set. The status is 0 on a timeout or connection error."""
    collector = _ResponseCollector()
    exchange = pool.send(path, None if body is None else JsonBody(body), {}, collector)
    try:
        status, cause = await asyncio.wait_for(collector.outcome, timeout_seconds)
    except TimeoutError:
        return ProbeResponse(0, f"timed out after {timeout_seconds:g} s", {})
    finally:
        exchange.cancel()
    try:
        fields = msgspec.json.decode(collector.body, type=JsonObject | list[Any]) if status == 200 else {}
    except ValueError, RecursionError:
        fields = {}
    fields = {"data": fields} if isinstance(fields, list) else fields
    return ProbeResponse(status, cause, fields, bytes(collector.body), exchange.headers.get("location", ""))


async def fetch_first_json(pool: ConnectionPool, *paths: str) -> JsonObject:
    """Return the first non-empty JSON response from `paths` on `pool`, or an empty dict."""
    for path in paths:
        if fields := (await send_probe(pool, path)).fields:
            return fields
    return {}


def get_positive_int(value: Any, *keys: str) -> int | None:
    """Return the positive integer at the nested `keys` of `value`, or None."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, int) and value > 0 else None


def select_model_card(cards: list[JsonObject], checkpoint: Checkpoint) -> JsonObject:
    """Return the entry of `cards` for `checkpoint`, skipping LoRA adapters. The result always has an `id`."""
    cards = [card for card in cards if not card.get("parent")] or cards
    matches = [card for card in cards if checkpoint.name in (card.get("id"), card.get("root"))]
    return {"id": checkpoint.name} | next(iter(matches or cards), {})


async def fetch_model_cards(pool: ConnectionPool) -> list[JsonObject]:
    """Return the model cards from `/v1/models` on `pool`. Raise `SetupError` if the engine is unavailable."""
    response = await send_probe(pool, "/v1/models")
    entries = response.fields.get("data")
    if response.status in (404, 405, 501):
        response = await send_probe(pool, "/health")
    _require_access(pool, response, denied_statuses=(401, 403))
    if response.status == 0:
        raise EngineUnavailableError(
            f"Cannot reach the engine at {pool.url} ({response.cause}): start it, or correct --engine. "
            "If it is still loading, increase --startup-wait."
        )
    if response.status >= 500:
        raise EngineUnavailableError(
            f"The engine at {pool.url} is not ready (HTTP {response.status}): wait until it has loaded "
            "its model, or increase --startup-wait."
        )
    if 300 <= response.status < 400:
        raise SetupError(
            f"The server at {pool.url} redirects to {_get_redirect_base_url(response.location, pool)} (HTTP "
            f"{response.status}), and redirects are not followed: set --engine to the final URL."
        )
    if response.status != 200:
        raise SetupError(
            f"The server at {pool.url} has no /v1/models or /health (HTTP {response.status}): set "
            "--engine to the engine's base URL, or to chat=URL for a chat endpoint."
        )
    return [card for card in entries if isinstance(card, dict)] if isinstance(entries, list) else []


def _get_redirect_base_url(location: str, pool: ConnectionPool) -> str:
    """Return the base URL of the redirect `location`, without userinfo or query, which may have secrets."""
    address = re.sub(r"(?<=//)[^/]*@|[?#].*", "", location)
    if address.startswith("/") and not address.startswith("//"):
        address = "/".join(pool.url.split("/")[:3]) + address
    return address.removesuffix("/v1/models").removesuffix("/health")[:200] or "no address"


async def check_vocabulary(
    pool: ConnectionPool,
    checkpoint: Checkpoint,
    text_field: str,
    options: JsonObject,
    size: int | None = None,
    tokenize_paths: tuple[str, ...] = ("/tokenize",),
) -> bool:
    """Verify that the engine's token ids match `checkpoint`. Return False if no route allows verification.

    `text_field` and `options` form the request body for `tokenize_paths`, and `size` is the engine's reported
    vocabulary size. Raises `SetupError` on a mismatch. The engine only receives ids, so its tokenization may
    differ: its ids for a sample need only decode to that sample in the checkpoint's vocabulary.
    """
    vocabulary = checkpoint.vocabulary
    if size is not None and not _is_padded_size(size, checkpoint):
        raise _build_mismatch_error(pool, checkpoint, f"it has {size:,} tokens, not {vocabulary.size:,}")

    special_tokens = sorted(vocabulary.special_token_ids, key=vocabulary.special_token_ids.__getitem__)
    # A conversion may rename reserved tokens, so only those that the template uses must match.
    template_text = checkpoint.template or " ".join(name for name in special_tokens if "reserved" not in name)
    in_use = [name for name in special_tokens if name.strip() and name in template_text][
        : 2 * _SAMPLE_SPECIAL_TOKEN_COUNT
    ]
    sample = "".join(
        [
            _SAMPLE_TEXT,
            *in_use,
            *special_tokens[:_SAMPLE_SPECIAL_TOKEN_COUNT],
            *special_tokens[-_SAMPLE_SPECIAL_TOKEN_COUNT:],
        ]
    )
    for path in tokenize_paths:
        response = await send_probe(pool, path, {text_field: sample, **options})
        _require_access(pool, response, denied_statuses=(401,))
        if ids := response.fields.get("tokens"):
            break
    if isinstance(ids, list) and ids and all(isinstance(id, int) for id in ids):
        decoded = vocabulary.decode([id for id in ids if 0 <= id < vocabulary.size])
        # A special token that the engine is missing is encoded as text, which also decodes to the sample.
        missing = [name for name in in_use if vocabulary.special_token_ids[name] not in ids]
        if missing and not set(ids).isdisjoint(vocabulary.special_token_ids.values()):
            raise _build_mismatch_error(
                pool, checkpoint, f"special token {missing[0]} is missing or has a different id"
            )
    else:
        sample = _SAMPLE_TEXT
        response = await send_probe(pool, "/detokenize", {"tokens": vocabulary.encode(sample)})
        decoded = next(filter(None, map(response.fields.get, ("prompt", "content", "text"))), "")
        if not decoded:
            return False
    # A tokenizer may add a BOS token, and add or drop spaces around special tokens.
    if "".join(sample.split()) not in "".join(str(decoded).split()):
        raise _build_mismatch_error(pool, checkpoint, "the same ids decode to different text")
    return True


def _is_padded_size(size: int, checkpoint: Checkpoint) -> bool:
    """Return whether `size` can be the padded embedding size of `checkpoint`, which engines report."""
    token_count = checkpoint.vocabulary.size
    embedding_size = get_positive_int(checkpoint.config, "vocab_size") or get_positive_int(
        checkpoint.config, "text_config", "vocab_size"
    )
    return size == embedding_size or token_count <= size <= (
        max(embedding_size, token_count + 256) if embedding_size else token_count + 2048
    )


def _build_mismatch_error(pool: ConnectionPool, checkpoint: Checkpoint, detail: str) -> SetupError:
    return SetupError(
        f"The vocabulary of the engine at {pool.url} differs from that of {checkpoint.name} "
        f"({detail}): set MODEL to the checkpoint that the engine serves."
    )


def _require_access(pool: ConnectionPool, response: ProbeResponse, denied_statuses: tuple[int, ...]) -> None:
    if response.status in denied_statuses:
        detail = "rejected the API key" if pool.api_key else "requires an API key"
        raise SetupError(f"The engine at {pool.url} {detail} (HTTP {response.status}): set --engine-api-key.")
