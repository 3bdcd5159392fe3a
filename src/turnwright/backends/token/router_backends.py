"""The models of a llama-server in router mode. Each gets its own backend when a request first names it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress

from turnwright.backends.backend import Backend, StartupInfo
from turnwright.backends.http.transport import ConnectionPool
from turnwright.backends.token.llamacpp.router import get_context_length
from turnwright.backends.token.probes import fetch_model_cards
from turnwright.types.errors import SetupError
from turnwright.types.request import JsonObject
from turnwright.types.settings import TurnSettings

log = logging.getLogger(__name__)


class RouterBackends:
    """`open_model` returns the backend for one of the router's model ids, and makes the router load it."""

    name = None

    def __init__(
        self,
        pool: ConnectionPool,
        cards: list[JsonObject],
        settings: TurnSettings,
        open_model: Callable[[str], Awaitable[Backend]],
    ) -> None:
        self._pool, self._settings, self._open_model = pool, settings, open_model
        self._cards = _index_cards(cards)
        self._backends: dict[str, Backend] = {}
        self._open_tasks: dict[str, asyncio.Task[Backend]] = {}

    def find_model_id(self, name: str) -> str | None:
        """Return the id of the model that `name` means. A router's only model accepts any name."""
        if card := self._cards.get(name):
            return str(card["id"])
        model_ids = self._list_model_ids()
        return model_ids[0] if len(model_ids) == 1 else None

    async def get_backend(self, model_id: str) -> Backend:
        """Return the backend of `model_id`. Raises `SetupError` if it cannot be opened now."""
        if backend := self._backends.get(model_id):
            return backend
        if (task := self._open_tasks.get(model_id)) is None or task.done():
            task = self._open_tasks[model_id] = asyncio.create_task(self._open_backend(model_id))
        # Concurrent requests share the task, so one client's disconnect must not cancel it.
        return await asyncio.shield(task)

    def list_extra_models(self) -> Mapping[str, bool]:
        return dict.fromkeys(self._cards, True)

    def get_context_length(self, name: str) -> int | None:
        """Return the context length of the model `name`, or None if it is unknown until that is loaded."""
        if (model_id := self.find_model_id(name)) is None:
            return None
        length = get_context_length(self._cards[model_id])
        if length is None and (backend := self._backends.get(model_id)):
            length = backend.get_context_length(model_id)
        return min(filter(None, (length, self._settings.context)), default=None)

    def get_startup_info(self) -> StartupInfo:
        startup_fields = {
            "engine": f"llamacpp router at {self._pool.url}",
            "models": f"{', '.join(self._list_model_ids())} (each is loaded by its first request)",
        }
        return StartupInfo(startup_fields, ())

    async def refresh_models(self) -> None:
        await self.check_ready()

    async def check_ready(self) -> bool:
        with suppress(SetupError):
            self._cards = _index_cards(await fetch_model_cards(self._pool))
            return True
        return False

    async def close(self) -> None:
        for task in self._open_tasks.values():
            task.cancel()
        await asyncio.gather(*self._open_tasks.values(), return_exceptions=True)
        await asyncio.gather(*(backend.close() for backend in self._backends.values()))
        self._pool.close()

    def _list_model_ids(self) -> list[str]:
        return list(dict.fromkeys(card["id"] for card in self._cards.values()))

    async def _open_backend(self, model_id: str) -> Backend:
        try:
            backend = await self._open_model(model_id)
            summary = backend.get_startup_info()
        except SetupError as error:
            log.error("Cannot serve %s. %s", model_id, error)
            raise
        for warning in summary.warnings:
            log.warning("%s: %s", model_id, warning)
        self._backends[model_id] = backend
        return backend


def _index_cards(cards: list[JsonObject]) -> dict[str, JsonObject]:
    """Return `cards` by model id and by alias."""
    cards = [card for card in cards if isinstance(card.get("id"), str)]
    by_alias = {alias: card for card in cards for alias in card.get("aliases") or ()}
    return by_alias | {card["id"]: card for card in cards}
