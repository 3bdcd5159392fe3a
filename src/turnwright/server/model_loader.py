"""Model loading: opening each backend, retrying unavailable engines, and replacing models on a reload."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Sequence

from msgspec.structs import replace

from turnwright.backends.backend import StartupInfo
from turnwright.backends.factory import BackendFactory
from turnwright.backends.model_config import ModelConfig
from turnwright.server.logs import log_event
from turnwright.server.routing import ServedModel
from turnwright.types.errors import EngineUnavailableError, SetupError

_RETRY_DELAY = 0.5
_SETUP_ERROR_RETRY_DELAY = 10.0


class ModelLoader:
    def __init__(self, served: Sequence[ServedModel]) -> None:
        self.served = served
        self._outcomes: dict[ServedModel, StartupInfo | SetupError] = {}
        self._tasks: dict[ServedModel, asyncio.Task[None]] = {}
        self._changed = asyncio.Event()
        self._announced: set[ServedModel] = set()  # later changes of these models' state are logged
        self._start_backend_tasks(served)

    async def wait_until_started(self, timeout: float) -> list[StartupInfo]:
        """Return once all models were attempted and one is open, waiting up to `timeout` for an engine.

        Raise SetupError if any model's configuration is invalid, or if no engine is available in time.
        """
        loop = asyncio.get_running_loop()
        deadline = loop.time() + timeout

        def has_started() -> bool:
            if not self._check_all_attempted(self.served):
                return False
            if any(model.backend for model in self.served):
                return True
            if loop.time() >= deadline:
                prefix, model = (
                    f"--startup-wait timed out after {timeout:g} s. " if timeout else "",
                    self.served[0],
                )
                raise SetupError(prefix + _add_table_name(model, str(self._outcomes[model])))
            return False

        await self._wait_until(has_started)
        self._announced.update(self.served)
        return [self._build_summary(model) for model in self.served]

    async def reload_models(self, configs: Sequence[ModelConfig]) -> list[ServedModel]:
        """Replace `served` with the models of `configs`, and return the models that were removed.

        A model keeps its backend if only its aliases or `default` changed. As at start-up, an unavailable
        engine is retried. Any other SetupError is raised, and nothing is replaced.
        """
        served = [self._find_unchanged_model(config) or ServedModel(config) for config in configs]
        added = [model for model in served if model not in self.served]
        self._start_backend_tasks(added)
        try:
            await self._wait_until(lambda: self._check_all_attempted(added))
        except Exception:
            await self.close_models(added)
            raise
        for model, config in zip(served, configs, strict=True):
            model.config = config
        self._announced.update(added)
        for model in added:
            self._log_summary(model)
        removed = [model for model in self.served if model not in served]
        self.served = served
        return removed

    async def close_models(self, models: Sequence[ServedModel]) -> None:
        """Close those of `models` that are not closed yet."""
        models = [model for model in models if model in self._tasks]
        tasks = [self._tasks.pop(model) for model in models]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for model in models:
            self._outcomes.pop(model, None)
            self._announced.discard(model)
        await asyncio.gather(*(model.backend.close() for model in models if model.backend))

    async def close(self) -> None:
        await self.close_models(list(self._tasks))

    def _find_unchanged_model(self, config: ModelConfig) -> ServedModel | None:
        for model in self.served:
            if replace(model.config, aliases=config.aliases, is_default=config.is_default) == config:
                return model
        return None

    def _check_all_attempted(self, models: Sequence[ServedModel]) -> bool:
        """Return whether all `models` were attempted. Raise any error except an engine outage."""
        for model in models:
            if self._tasks[model].done():
                self._tasks[model].result()
            outcome = self._outcomes.get(model)
            if isinstance(outcome, SetupError) and not isinstance(outcome, EngineUnavailableError):
                raise SetupError(_add_table_name(model, str(outcome)))
        return all(model in self._outcomes for model in models)

    async def _wait_until(self, predicate: Callable[[], bool]) -> None:
        while not predicate():
            await self._changed.wait()

    def _notify_waiters(self) -> None:
        self._changed.set()
        self._changed.clear()

    def _start_backend_tasks(self, models: Iterable[ServedModel]) -> None:
        for model in models:
            self._tasks[model] = asyncio.create_task(self._open_backend(model))
            self._tasks[model].add_done_callback(lambda _: self._notify_waiters())

    async def _open_backend(self, model: ServedModel) -> None:
        factory = BackendFactory(model.config)
        while model.backend is None:
            try:
                backend = await factory.open_backend()
                self._outcomes[model], model.backend = backend.get_startup_info(), backend
            except SetupError as error:
                is_down = isinstance(error, EngineUnavailableError)
                if model in self._announced and not is_down and str(error) != str(self._outcomes[model]):
                    log_event("model_failed", {"model": model.name, "cause": str(error)}, logging.ERROR)
                self._outcomes[model] = error
                self._notify_waiters()
                await asyncio.sleep(_RETRY_DELAY if is_down else _SETUP_ERROR_RETRY_DELAY)
        if model in self._announced:
            self._log_summary(model)

    def _log_summary(self, model: ServedModel) -> None:
        startup_info = self._build_summary(model)
        for warning in startup_info.warnings:
            log_event("warning", {"text": warning}, logging.WARNING)
        if model.backend:
            log_event("model_loaded", startup_info.fields)

    def _build_summary(self, model: ServedModel) -> StartupInfo:
        outcome = self._outcomes[model]
        fields = {"model": model.name or "whichever the request names"}
        if model.config.aliases:
            fields["aliases"] = ", ".join(model.config.aliases)
        if isinstance(outcome, SetupError):
            warning = f"{outcome} Until it is available, requests for this model get 503."
            return StartupInfo(fields | {"engine": "not available yet"}, (_add_table_name(model, warning),))
        warnings = tuple(_add_table_name(model, text) for text in outcome.warnings)
        return StartupInfo(fields | outcome.fields, warnings)


def _add_table_name(model: ServedModel, text: str) -> str:
    """Prefix `text` with the model's table in the configuration file, as in `models.kimi: ...`."""
    return f"{model.config.key}: {text}" if model.config.key else text
