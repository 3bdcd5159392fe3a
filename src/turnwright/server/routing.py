"""Routing of a request's `model` field to a served model and its backend."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from turnwright.backends.backend import Backend
from turnwright.backends.model_config import ModelConfig
from turnwright.backends.token.router_backends import RouterBackends
from turnwright.protocol.json_reader import format_value
from turnwright.server.responses import HttpError
from turnwright.types.errors import EngineError, SetupError

_REFRESH_TIMEOUT = 2.0
_MAX_UNKNOWN_NAMES = 1024
_MAX_NAME_LENGTH = 256
_MAX_NAMES_IN_ERROR = 20


@dataclass(slots=True, eq=False)
class ServedModel:
    """A configured model. `backend` is None until its engine is available."""

    config: ModelConfig
    backend: Backend | RouterBackends | None = None
    unsalted_paths: set[str] = field(default_factory=set)  # proxied paths that rejected `cache_salt`

    @property
    def name(self) -> str | None:
        return self.config.served_model_name or (self.backend.name if self.backend else None)

    def list_extra_models(self) -> dict[str, bool]:
        """Return the engine's adapters, or a default chat endpoint's other models, each with its
        availability.
        """
        backend = self.backend
        return (
            dict(backend.list_extra_models()) if backend and (backend.name or self.config.is_default) else {}
        )


@dataclass(frozen=True, slots=True)
class ModelRoute:
    """The model and backend that one request is routed to."""

    served_model: ServedModel
    backend: Backend
    name: str  # for the backend and the response; empty if no model name is known
    label: str  # for metrics and logs: from the configuration or the engine, never the client
    is_configured_name: bool  # the client sent a configured name or alias, or no name

    async def check_backend(self) -> None:
        """Raise a 503 `HttpError` if the backend's engine is unavailable or has changed."""
        try:
            await self.backend.check_engine()
        except EngineError as error:
            raise HttpError(503, "engine_unavailable", str(error)) from None


class ModelRouter:
    """Router from model names to served models."""

    def __init__(self, served: Sequence[ServedModel]) -> None:
        self.set_served_models(served)

    def set_served_models(self, served: Sequence[ServedModel]) -> None:
        """Route later requests to `served`. A request that already has its `ModelRoute` is unaffected."""
        self.served = served
        self._default = next((model for model in served if model.config.is_default), None)
        self._unknown_names: set[str] = set()  # names that no engine listed after a refresh

    @property
    def observed_model(self) -> ServedModel | None:
        """The served model if it is the only one and has `observe` set, or else None."""
        return self.served[0] if len(self.served) == 1 and self.served[0].config.observe else None

    def iter_listed_models(self) -> Iterator[tuple[str, ServedModel]]:
        """Yield each unique model name with its served model, configured names first."""
        seen = set()
        configured = [
            (name, model) for model in self.served for name in (model.name, *model.config.aliases) if name
        ]
        extra_models = [
            (name, model)
            for model in self.served
            for name, is_available in model.list_extra_models().items()
            if is_available
        ]
        for name, model in (*configured, *extra_models):
            if name not in seen:
                seen.add(name)
                yield name, model

    async def refresh_models(self) -> None:
        """Refresh all engines' model lists concurrently, within `_REFRESH_TIMEOUT`."""
        backends = [model.backend for model in self.served if model.backend]
        with suppress(TimeoutError):
            async with asyncio.timeout(_REFRESH_TIMEOUT):
                await asyncio.gather(*(backend.refresh_models() for backend in backends))

    async def resolve_route(self, requested_model: object) -> ModelRoute:
        """Return the route for `requested_model`. Raise HttpError if it is unknown or its engine is down.

        Configured names and aliases take precedence, then the names that an engine lists, such as its
        adapters, and then the default model. With a default `kimi` whose engine has the adapter `sql`, "sql"
        routes to that adapter, and "gpt-4o" to `kimi`.
        """
        name = requested_model if isinstance(requested_model, str) else ""
        served = self._find_model(name)
        if served is None and name and name not in self._unknown_names and len(name) <= _MAX_NAME_LENGTH:
            # An adapter may have just been loaded, and its requests must not fall back to the base model.
            await self.refresh_models()
            if (served := self._find_model(name)) is None:
                self._unknown_names = (
                    {name, *self._unknown_names} if len(self._unknown_names) < _MAX_UNKNOWN_NAMES else {name}
                )
        if served is None and not any(name in model.list_extra_models() for model in self.served):
            served = self._default or (self.served[0] if len(self.served) == 1 and not name else None)
        if served is None:
            raise self.build_not_found_error(name)
        if (backend := served.backend) is None:
            raise HttpError(503, "engine_unavailable", "The engine for this `model` is not available yet.")
        if isinstance(backend, RouterBackends):
            return await self._resolve_router_model(served, backend, name)
        extra_models = served.list_extra_models()
        is_own = not name or name == served.name or name in served.config.aliases
        if is_own or not (name in extra_models or backend.name is None):
            name = served.name or ""
            if extra_models.get(name) is False:
                raise self.build_not_found_error(name)
            return ModelRoute(
                served, backend, name, name or backend.get_engine_model_name("") or "other", is_own
            )
        label = next((known for known in (name, f"{name}:latest") if known in extra_models), "other")
        return ModelRoute(served, backend, name, label, is_configured_name=False)

    async def _resolve_router_model(
        self, served: ServedModel, router: RouterBackends, name: str
    ) -> ModelRoute:
        """Return the route to the model `name` of `router`, once the router has loaded that model.

        If `served` is named after one of the router's models, its aliases and `default` refer to that one.
        """
        if (model_id := router.find_model_id(name) or router.find_model_id(served.name or "")) is None:
            raise self.build_not_found_error(name)
        try:
            backend = await router.get_backend(model_id)
        except SetupError:
            message = (
                f"The model {format_value(model_id)} could not be loaded. The server's log has the cause."
            )
            raise HttpError(503, "engine_unavailable", message) from None
        return ModelRoute(served, backend, model_id, model_id, is_configured_name=True)

    def _find_model(self, name: str) -> ServedModel | None:
        configured = (model for model in self.served if name == model.name or name in model.config.aliases)
        return next(configured, None) or next(
            (model for model in self.served if model.list_extra_models().get(name)), None
        )

    def build_not_found_error(self, name: str) -> HttpError:
        names = ", ".join([known for known, _ in self.iter_listed_models()][:_MAX_NAMES_IN_ERROR])
        cause = (
            f"The model {format_value(name)} was not found" if name else "The request has no `model` field"
        )
        return HttpError(404, "model_not_found", f"{cause}. Set `model` to one of: {names}.")
