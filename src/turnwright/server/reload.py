"""Configuration reload on SIGHUP, limited to the settings that can change without a restart."""

import logging
import signal
from collections.abc import Callable

from msgspec.structs import asdict, replace

from turnwright.backends.managed.engines import ManagedEngines
from turnwright.server.logs import log_crash, log_event
from turnwright.server.options import WorkerConfig
from turnwright.types.errors import SetupError

# A worker's message to its supervisor: the requests from before its last reload have ended.
DRAINED = "drained"
_RELOADABLE_OPTIONS = ("api_key", "tenant_keys", "allowed_hosts", "cors_origins")


class ConfigReloader:
    """Reader of configuration updates. Create it in the main thread.

    `read_config` reads the file, and `initial` is its result at start-up.
    """

    def __init__(
        self, read_config: Callable[[], WorkerConfig], initial: WorkerConfig, engines: ManagedEngines
    ) -> None:
        self._read_config = read_config
        self._initial = initial
        self._engines = engines
        self._is_pending = False
        signal.signal(signal.SIGHUP, self._defer_signal)

    def replay_deferred_signal(self) -> None:
        """Raise again a SIGHUP that arrived during start-up. Call it after installing the real handler."""
        if self._is_pending:
            signal.raise_signal(signal.SIGHUP)

    def _defer_signal(self, *_: object) -> None:
        self._is_pending = True

    def read_update(self, running: WorkerConfig) -> WorkerConfig:
        """Return `running` with the file's current models, keys and access lists.

        Raise SetupError if the file is invalid, or if applying it would be unsafe.
        """
        config = self._read_config()
        if running.options.requires_key and not config.options.requires_key:
            raise SetupError(
                "The config file no longer sets an API key. Restart the server to disable authentication."
            )
        if _is_observing(config) != _is_observing(running):
            raise SetupError(
                "Switching `observe` for the whole server changes its routes. Restart the server."
            )
        initial, current = _get_fixed_settings(self._initial), _get_fixed_settings(config)
        if changed := [name for name, value in current.items() if value != initial[name]]:
            log_event(
                "warning", {"text": f"These changes need a restart: {', '.join(changed)}."}, logging.WARNING
            )
        options = asdict(config.options)
        reloaded = replace(running.options, **{name: options[name] for name in _RELOADABLE_OPTIONS})
        return replace(running, models=self._engines.start(config.models), options=reloaded)

    def stop_unused_engines(self, running: WorkerConfig) -> None:
        """Stop the managed engines that `running` does not use. No request may still use an older config."""
        self._engines.stop_unused(running.models)


def log_reload_success(config: WorkerConfig) -> None:
    log_event("config_reloaded", {"models": len(config.models), "clients": len(config.options.tenant_keys)})


def log_reload_failure(error: Exception) -> None:
    if not isinstance(error, SetupError):
        log_crash("reload", error)
    cause = str(error) if isinstance(error, SetupError) else type(error).__name__
    log_event("reload_failed", {"cause": cause, "action": "kept the old configuration"}, logging.ERROR)


def _is_observing(config: WorkerConfig) -> bool:
    return len(config.models) == 1 and config.models[0].observe


def _get_fixed_settings(config: WorkerConfig) -> dict[str, object]:
    settings = asdict(config) | asdict(config.options)
    excluded = ("models", "options", *_RELOADABLE_OPTIONS)
    return {name: value for name, value in settings.items() if name not in excluded}
