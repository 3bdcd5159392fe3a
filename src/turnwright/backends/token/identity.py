"""Verification that the engine still serves its startup model, since token ids are model-specific."""

import asyncio
import logging
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from msgspec import Struct

from turnwright.backends.http.transport import ConnectionPool
from turnwright.backends.token.llamacpp.router import get_model_source, is_unloaded
from turnwright.backends.token.probes import fetch_model_cards, get_positive_int, send_probe
from turnwright.backends.token.remote import EngineApi, LoraAdapters
from turnwright.checkpoint import Checkpoint
from turnwright.types.errors import EngineError, EngineUnavailableError, SetupError
from turnwright.types.request import JsonObject

log = logging.getLogger(__name__)

_MODEL_CHANGED_MESSAGE = (
    "The engine no longer serves the model that Turnwright started with. The log has the cause."
)


async def list_card_adapters(pool: ConnectionPool, card: JsonObject, cards: list[JsonObject]) -> LoraAdapters:
    """Return the LoRA adapters in `cards`, which are the model cards that have a `parent`."""
    names = [entry["id"] for entry in cards if entry.get("parent") and isinstance(entry.get("id"), str)]
    return LoraAdapters({name: name for name in names})


class EngineKind(Struct, frozen=True):
    """The detection rules and the setup functions for one kind of engine."""

    verify_vocabulary: Callable[
        [ConnectionPool, Checkpoint, JsonObject], Awaitable[bool]
    ]  # as `check_vocabulary`
    connect: Callable[[ConnectionPool, Checkpoint, JsonObject], Awaitable[EngineApi]]
    owners: tuple[str, ...]  # the `owned_by` of its model cards
    own_paths: tuple[str, ...] = ()  # routes that no other kind has
    fetch_adapters: Callable[[ConnectionPool, JsonObject, list[JsonObject]], Awaitable[LoraAdapters]] = (
        list_card_adapters
    )


class ModelIdentityChecker:
    """Checker that verifies, every `interval_seconds`, that the engine serves the same model.

    An engine cannot be replaced while a connection to it stays open. A request therefore waits for a check
    only if no connection is open or one was lost. Otherwise checks run in the background.
    """

    api: EngineApi

    def __init__(
        self,
        pool: ConnectionPool,
        checkpoint: Checkpoint,
        kind: EngineKind,
        card: JsonObject,
        interval_seconds: float,
    ) -> None:
        self.adapters = LoraAdapters()
        self._pool, self._checkpoint, self._kind, self._card = pool, checkpoint, kind, card
        self._interval_seconds = interval_seconds
        self._has_card = self._has_tokenizer = self._trusted = self._needs_reconnect = False
        self._mismatch_message = ""
        self._checked_at = 0.0
        self._check_task: asyncio.Task[EngineError | None] | None = None

    async def run_initial_check(self, cards: list[JsonObject]) -> None:
        """Record the baseline for later checks from `cards`. Raise `SetupError` if the engine is unusable."""
        self._has_card = any(card.get("id") == self._card["id"] for card in cards)
        self._has_tokenizer = await self._kind.verify_vocabulary(self._pool, self._checkpoint, self._card)
        if not self._has_tokenizer and not get_positive_int(self._card, "meta", "n_vocab"):
            log.warning("The engine offers no tokenizer route, so its vocabulary was not checked.")
        self.api = await self._kind.connect(self._pool, self._checkpoint, self._card)
        self.adapters = await self._kind.fetch_adapters(self._pool, self._card, cards)

    def invalidate(self) -> None:
        """Mark the engine as unverified after a failure, so that the next request waits for a check."""
        self._trusted, self._needs_reconnect = False, True

    def is_trusted(self) -> bool:
        """Return whether a request can be sent without waiting. Start a background check if one is due."""
        self._trusted &= bool(self._pool.open)
        if self._trusted and time.monotonic() - self._checked_at >= self._interval_seconds:
            self._start_check()
        return self._trusted

    async def wait_until_verified(self, *, fresh: bool = False) -> None:
        """Wait until the engine is verified, or raise `EngineError`. `fresh` forces a new check."""
        if fresh or not self.is_trusted():
            error = await asyncio.shield(self._start_check())
            if error and not self._trusted:
                raise EngineError(error.error_kind, str(error), reached=False)

    async def close(self) -> None:
        if self._check_task and not self._check_task.done():
            self._check_task.cancel()
            with suppress(asyncio.CancelledError):
                await self._check_task

    def _start_check(self) -> asyncio.Task[EngineError | None]:
        if self._check_task is None or self._check_task.done():
            self._check_task = asyncio.create_task(self._run_check())
        return self._check_task

    async def _run_check(self) -> EngineError | None:
        self._checked_at = time.monotonic()
        try:
            await self._compare_model()
        except EngineUnavailableError:
            return EngineError(
                "unavailable", "The engine at --engine cannot be reached, or is still loading."
            )
        except SetupError as error:
            if str(error) != self._mismatch_message:
                log.error("Requests are rejected, because the engine's model has changed. %s", error)
            self._mismatch_message = str(error)
            self.invalidate()
            return EngineError("unavailable", _MODEL_CHANGED_MESSAGE)
        self._trusted, self._needs_reconnect, self._mismatch_message = True, False, ""
        return None

    async def _compare_model(self) -> None:
        """Compare the engine's model with the baseline, and refresh `api` and `adapters`.

        Raises `SetupError` if the model changed, and `EngineUnavailableError` if a required route fails.
        """
        pool, baseline = self._pool, self._card
        try:
            cards = await fetch_model_cards(pool)
        except EngineUnavailableError:
            # vllm-router always proxies /v1/models to its first worker, even if that worker is down. In that
            # case only the vocabulary can be compared, on another worker.
            if self._mismatch_message or not await _has_healthy_workers(pool):
                raise
            return await self._compare_vocabulary(baseline)
        card = next((card for card in cards if card.get("id") == baseline["id"]), None)
        if self._has_card and not cards:
            raise EngineUnavailableError
        if self._has_card and (card is None or _get_source_name(card) != _get_source_name(baseline)):
            current = card or cards[0]
            raise SetupError(
                f"It serves {current.get('root') or current.get('id')}, "
                f"not {baseline.get('root') or baseline['id']}: restore that model, or restart Turnwright."
            )
        card = card or baseline
        if is_unloaded(card):
            # A further probe would load the model. This card states no context, so the next check reconnects.
            self._card = card
            return
        await self._compare_vocabulary(card)
        if (
            self._needs_reconnect
            or _get_reported_context_length(card) is None
            or _get_reported_context_length(card) != _get_reported_context_length(baseline)
        ):
            self.api = await self._kind.connect(pool, self._checkpoint, card)
        self.adapters = await self._kind.fetch_adapters(pool, card, cards)
        self._card = card

    async def _compare_vocabulary(self, card: JsonObject) -> None:
        if not await self._kind.verify_vocabulary(self._pool, self._checkpoint, card) and self._has_tokenizer:
            raise EngineUnavailableError


async def _has_healthy_workers(pool: ConnectionPool) -> bool:
    """Return whether `pool` leads to a router that reports at least one healthy engine."""
    response = await send_probe(pool, "/readiness", timeout_seconds=2)
    return bool(get_positive_int(response.fields, "healthy_workers"))


def _get_source_name(card: JsonObject) -> str:
    """Return the base name of the model in `card`. The directory is omitted, as replicas may differ in it."""
    return os.path.basename(str(card.get("root") or get_model_source(card) or "").rstrip("/"))


def _get_reported_context_length(card: JsonObject) -> int | None:
    return get_positive_int(card, "max_model_len") or get_positive_int(card, "meta", "n_ctx")
