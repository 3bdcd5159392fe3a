"""Hermes 0.19: a temporary `HERMES_HOME` has an edited copy of `config.yaml`, and links to all else.

No flag or variable sets both the URL and the key. `HERMES_MANAGED_DIR` would, but Hermes then deletes
those keys from the user's own file whenever it saves a setting.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from turnwright.launcher.agents.agent import PROVIDER, AgentEndpoint, AgentInvocation, AgentSpec
from turnwright.types.errors import SetupError

_CONFIG_NAME = "config.yaml"
# With the last two, Hermes would switch to a profile's own config.
_UNLINKED_NAMES = (_CONFIG_NAME, "active_profile", "profiles")
# The settings that send requests to other models: sections, and keys of the `delegation` section.
_OTHER_MODEL_SECTIONS = ("auxiliary", "fallback_model", "fallback_providers")
_OTHER_MODEL_KEYS = ("provider", "model", "base_url", "api_key", "api_mode")
# Hermes would add an inline `api_key` to the credential pool in the user's `auth.json`. The name is not
# TURNWRIGHT_API_KEY, which the user's `.env` may override.
_KEY_VARIABLE = "TURNWRIGHT_LAUNCH_KEY"
_TIMEOUT_VARIABLES = ("HERMES_API_TIMEOUT", "HERMES_STREAM_READ_TIMEOUT", "HERMES_STREAM_STALE_TIMEOUT")


def _build_config(endpoint: AgentEndpoint, **credentials: str) -> dict[str, Any]:
    provider = {"base_url": f"{endpoint.url}/v1", **credentials}
    model = {"provider": PROVIDER, "default": endpoint.model, "context_length": endpoint.context_length}
    return {"model": model, "providers": {PROVIDER: provider}}


def _format_config(endpoint: AgentEndpoint) -> str:
    return msgspec.yaml.encode(_build_config(endpoint, api_key=endpoint.api_key)).decode().rstrip()


def _find_profile_directory() -> Path:
    """Return the directory of the user's active profile."""
    root = Path(os.environ.get("HERMES_HOME") or Path.home() / ".hermes").absolute()
    selection = root / "active_profile"
    profile = selection.read_text("utf-8").strip() if selection.exists() else ""
    return root if profile in ("", "default") else root / "profiles" / profile


def _merge_config(path: Path, endpoint: AgentEndpoint) -> dict[str, Any]:
    """Return the user's config at `path`, with `endpoint` as its only model."""
    try:
        text = path.read_bytes() if path.exists() else b""
        config = msgspec.yaml.decode(text, type=dict[str, Any] | None) or {}
    except (OSError, msgspec.DecodeError) as error:
        # The parser's message quotes the line, which may hold a key.
        raise SetupError(f"{path} cannot be read as a YAML mapping ({type(error).__name__}).") from None
    for section in _OTHER_MODEL_SECTIONS:
        config.pop(section, None)
    if isinstance(delegation := config.get("delegation"), dict):
        config["delegation"] = {key: delegation[key] for key in delegation if key not in _OTHER_MODEL_KEYS}
    # Left on `auto`, images go to any hosted provider whose key is set.
    config["auxiliary"] = {"vision": {"provider": PROVIDER}}
    return config | _build_config(endpoint, key_env=_KEY_VARIABLE)


@contextmanager
def _configure_agent(endpoint: AgentEndpoint, directory: Path) -> Iterator[AgentInvocation]:
    home = _find_profile_directory()
    (directory / _CONFIG_NAME).write_bytes(msgspec.yaml.encode(_merge_config(home / _CONFIG_NAME, endpoint)))
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    linked_names = {entry.name for entry in home.iterdir()}.difference(_UNLINKED_NAMES)
    for name in linked_names:
        (directory / name).symlink_to(home / name)
    environment = {"HERMES_HOME": str(directory), _KEY_VARIABLE: endpoint.api_key}
    environment |= dict.fromkeys(_TIMEOUT_VARIABLES, str(endpoint.timeout))
    try:
        yield AgentInvocation(("--provider", PROVIDER, "--model", endpoint.model), environment)
    finally:
        _save_state(directory, home, linked_names)


def _save_state(directory: Path, home: Path, linked_names: set[str]) -> None:
    """Move to `home` what Hermes wrote in `directory` itself: new entries, and files that replaced a link."""
    for entry in list(directory.iterdir()):
        if entry.is_symlink() or entry.name.startswith(_UNLINKED_NAMES):
            continue
        if not os.path.lexists(home / entry.name) or (entry.name in linked_names and entry.is_file()):
            shutil.move(entry, home / entry.name)


HERMES = AgentSpec(
    install_command="uv tool install hermes-agent",
    min_context_length=64_000,  # Hermes rejects less
    config_path="~/.hermes/config.yaml",
    format_config=_format_config,
    configure=_configure_agent,
)
