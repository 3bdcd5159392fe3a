"""The TOML file of `serve --config`, which configures several models with flag names as keys."""

import argparse
import datetime
import difflib
import json
import os
import re
import tomllib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from turnwright.cli.files import read_text
from turnwright.cli.flags import CLIENT_KEY, SWITCH, CliFlag
from turnwright.types.errors import SetupError

_VARIABLE = re.compile(r"\$\$(?=\{)|\$\{(\w+)\}")
# What is left of a reference that `_VARIABLE` does not expand, such as $KEY or ${KEY:?required}.
_UNEXPANDED = re.compile(r"\$\{|(?<![\w$])\$[A-Z_][A-Z\d_]+\b|^\$[A-Za-z_]\w*$")
_TENANT_NAME = re.compile(r"[\w.@-]{1,64}")
_API_KEYS = CliFlag("--api-keys", CLIENT_KEY, "each tenant's key, by its name")
_UNQUOTED_KEY = re.compile(r"[\w-]+", re.ASCII)
_STRING_METAVARS = ("MODEL", "NAME", "KEY", "FILE", "DIR", "HOST", "URL", "[KIND=]URL")
_DEFAULT = CliFlag("--default", SWITCH, "serve this model for any name that matches no other model")
_EXAMPLE = 'as in [models.kimi] with engine = "vllm=http://127.0.0.1:8001" under it'


@dataclass(frozen=True, slots=True)
class ModelEntry:
    key: str  # its TOML path, for error messages
    arguments: argparse.Namespace
    aliases: tuple[str, ...]
    is_default: bool


class ConfigFile:
    """A parsed configuration file. Precedence: model key, flag, environment variable, top-level key."""

    def __init__(self, file: Path, model_flags: Iterable[CliFlag], server_flags: Iterable[CliFlag]) -> None:
        self._file = file
        self._model_flags = {flag.name.lstrip("-"): flag for flag in model_flags}
        self._model_flags["checkpoint"] = self._model_flags["model"]
        self._server_flags = {flag.name.lstrip("-"): flag for flag in server_flags}
        try:
            self._top = tomllib.loads(read_text(str(file)))
        except tomllib.TOMLDecodeError as error:
            raise SetupError(f"{file} is not valid TOML: {error}.") from None
        if not self._top:
            raise SetupError(f"{file} has no settings. Add a table for each model, {_EXAMPLE}.")

    def read_settings(self, arguments: argparse.Namespace) -> tuple[argparse.Namespace, list[ModelEntry]]:
        """Return `arguments` merged with the top-level keys, and the file's model entries, if any."""
        top = {key: value for key, value in self._top.items() if key != "models"}
        tenant_keys = self._read_tenant_keys(top)
        tables = self._top.get("models", {})
        if not isinstance(tables, dict) or ("models" in self._top and not tables):
            raise self.build_error("models", f"must hold a table for each model, {_EXAMPLE}.")
        values = {
            flag.attribute: value
            for flag, value in self._parse_table(top, "", self._model_flags | self._server_flags).items()
            if flag.attribute not in arguments.given and not os.environ.get(flag.variable)
        }
        shared = argparse.Namespace(**vars(arguments) | values | {"tenant_keys": tenant_keys})
        if tables and shared.served_model_name:
            raise self.build_error(
                "served-model-name", "cannot be shared by all models. Set it in a model's table."
            )
        entries = [self._read_model_entry(name, table, shared) for name, table in tables.items()]
        self._check_names(entries)
        self._check_tenant_keys(shared, entries)
        if shared.engine_api_key:
            self._check_shared_engine_key(zip(entries, tables.values(), strict=True))
        return shared, entries

    def build_error(self, key: str, message: str) -> SetupError:
        """Return a SetupError that names this file, the TOML path `key` and `message`."""
        return SetupError(f"{self._file}: {key} {message}")

    def _read_tenant_keys(self, top: dict[str, Any]) -> dict[str, str]:
        """Remove the `[api-keys]` table from `top`, and return each tenant's key by its name."""
        if "api-keys" not in top and "api_keys" not in top:
            return {}
        table = top.pop("api-keys" if "api-keys" in top else "api_keys")
        if not isinstance(table, dict) or not table:
            raise self.build_error(
                "api-keys", 'must be a table of named keys, such as search = "${SEARCH_KEY}".'
            )
        keys = {}
        for name, value in table.items():
            path = f"api-keys.{_quote_key(name)}"
            # Otherwise a misplaced `engine = "..."` would silently become a valid key.
            if name.replace("_", "-") in self._model_flags | self._server_flags:
                raise self.build_error(path, "is the name of a setting. Move it above the [api-keys] table.")
            if not _TENANT_NAME.fullmatch(name):
                raise self.build_error(
                    path, "must be a name of up to 64 letters, digits and the characters . @ _ -"
                )
            keys[name] = str(self._parse_value(_API_KEYS, value, path))
        return keys

    def _check_tenant_keys(self, shared: argparse.Namespace, entries: list[ModelEntry]) -> None:
        """Raise SetupError if two tenants share a key, or a model in `entries` cannot separate tenants."""
        owners = {shared.api_key: "api-key"}
        for name, key in shared.tenant_keys.items():
            path = f"api-keys.{_quote_key(name)}"
            if owners.setdefault(key, path) != path:
                raise self.build_error(path, f"has the same key as {owners[key]}. Each tenant needs its own.")
        models = [entry.arguments for entry in entries] or [shared]
        if shared.tenant_keys and any(model.observe for model in models):
            message = "cannot be used with `observe`, which adds no tenant's cache_salt. Use one api-key."
            raise self.build_error("api-keys", message)

    def _check_shared_engine_key(self, models: Iterable[tuple[ModelEntry, Mapping[str, Any]]]) -> None:
        """Raise SetupError if `models`, each with its table, would send the shared key to two servers."""
        recipients: dict[str, str] = {}
        for entry, table in models:
            engine = entry.arguments.engine
            if engine not in (None, "embedded") and "engine-api-key" not in (
                k.replace("_", "-") for k in table
            ):
                recipients.setdefault(_parse_engine_address(engine), entry.key)
        if len(recipients) > 1:
            raise self.build_error(
                "engine-api-key",
                "(or --engine-api-key, or TURNWRIGHT_ENGINE_API_KEY) would be sent to the different servers "
                f'of {" and ".join(recipients.values())}. Set engine-api-key = "${{NAME}}" in the table of '
                'each model that needs a key, and engine-api-key = "" in the others.',
            )

    def _read_model_entry(self, name: str, table: Any, shared: argparse.Namespace) -> ModelEntry:
        path = f"models.{_quote_key(name)}"
        if not isinstance(table, dict) or not name.strip():
            raise self.build_error(path, f"must be a table with a name, {_EXAMPLE}.")
        aliases = table.get("aliases", [])
        aliases = [aliases] if isinstance(aliases, str) else aliases
        if not isinstance(aliases, list) or not all(
            isinstance(alias, str) and alias.strip() for alias in aliases
        ):
            raise self.build_error(f"{path}.aliases", 'must be a list of names, such as ["gpt-4o", "fast"].')
        model_keys = {key: value for key, value in table.items() if key != "aliases"}
        values = self._parse_table(model_keys, f"{path}.", self._model_flags | {"default": _DEFAULT})
        is_default = bool(values.pop(_DEFAULT, False))
        model_values = {flag.attribute: value for flag, value in values.items()}
        arguments = argparse.Namespace(**vars(shared) | model_values)
        arguments.served_model_name = arguments.served_model_name or name
        if not (arguments.engine or arguments.model):
            raise self.build_error(path, f"needs an engine or a checkpoint, {_EXAMPLE}.")
        return ModelEntry(path, arguments, tuple(aliases), is_default)

    def _parse_table(
        self, table: Mapping[str, Any], prefix: str, flags: Mapping[str, CliFlag]
    ) -> dict[CliFlag, object]:
        values: dict[CliFlag, object] = {}
        for key, value in table.items():
            path = prefix + _quote_key(key)
            flag = flags.get(key.replace("_", "-"))
            if key == "model" and isinstance(value, dict):
                raise self.build_error(path, "is not a table. A model's table is [models.NAME].")
            if flag is None:
                raise self.build_error(path, self._describe_unknown_key(key, value, prefix, flags))
            if flag in values:
                raise self.build_error(
                    path, "duplicates another key for the same setting. Remove one of them."
                )
            values[flag] = self._parse_value(flag, value, path)
        return values

    def _describe_unknown_key(self, key: str, value: Any, prefix: str, known: Collection[str]) -> str:
        name = key.replace("_", "-").lstrip("-").lower()
        if prefix and name in self._server_flags:
            return "is a server-level setting. Move it above the first [models.NAME] table."
        if prefix and name == "api-keys":
            return "is a server-level setting. Write it as a top-level table, [api-keys]."
        if not prefix and name in ("aliases", "default"):
            return "is a per-model setting. Put `aliases = [...]` or `default = true` in the model's table."
        nearest = difflib.get_close_matches(
            name, [*known, *(["aliases"] if prefix else ["models", "api-keys"])], n=1, cutoff=0.7
        )
        if prefix and isinstance(value, dict) and nearest != ["defaults"]:
            dotted_name = prefix.removeprefix("models.").replace('"', "") + key
            return f'is not a setting. A name with a dot needs quotes: [models."{dotted_name}"].'
        return "is not a setting. " + (
            f"Did you mean {nearest[0]}?" if nearest else "See `turnwright serve --help`."
        )

    def _parse_value(self, flag: CliFlag, value: Any, path: str) -> object:
        """Convert the TOML `value` to its command-line form, and parse it with `flag`.

        `path` is its TOML path, for error messages.
        """
        metavar = flag.kind.metavar
        if metavar == "JSON" and isinstance(value, dict):
            return json.dumps(value, default=str)
        if isinstance(value, list) and metavar in ("HOSTS", "ORIGINS"):
            value = ",".join(map(str, value))
        if not isinstance(value, str):
            if metavar in _STRING_METAVARS or isinstance(value, list | dict | datetime.date | datetime.time):
                expected = "a string in quotes" if metavar in _STRING_METAVARS else flag.kind.expected
                raise self.build_error(path, f"must be {expected}.")
            value = ("on" if value else "off") if isinstance(value, bool) else str(value)
        # An empty string lets one model unset a top-level value, such as an engine's API key.
        if value == "" and flag.kind is not CLIENT_KEY:
            return flag.default
        if metavar != "JSON" and _UNEXPANDED.search(_VARIABLE.sub("_", value).strip()):
            raise self.build_error(path, "has a variable that would not be expanded. Write it as ${NAME}.")
        text = _VARIABLE.sub(lambda match: self._expand_variable(match[1], path), value).strip()
        read = flag.kind.try_parse(text)
        if read is None:
            raise self.build_error(path, f"is not valid. It must be {flag.kind.expected}.")
        if isinstance(read, Path) and text.lower() != "off":
            return self._file.parent / read.expanduser()
        local_path = self._file.parent / os.path.expanduser(text)
        return str(local_path) if metavar == "MODEL" and os.path.exists(local_path) else read

    def _expand_variable(self, name: str | None, path: str) -> str:
        if name and not os.environ.get(name):
            raise self.build_error(path, f"names the variable {name}, which is not set.")
        return os.environ[name] if name else "$"

    def _check_names(self, entries: list[ModelEntry]) -> None:
        owners: dict[str, str] = {}
        for entry in entries:
            for name in (entry.arguments.served_model_name, *entry.aliases):
                if owners.setdefault(name, entry.key) != entry.key:
                    raise self.build_error(
                        entry.key, f"has the name {json.dumps(name)}, as {owners[name]} does."
                    )
        if len(defaults := [entry.key for entry in entries if entry.is_default]) > 1:
            raise self.build_error(
                f"{defaults[1]}.default", f"is true, as {defaults[0]}.default is. Keep one."
            )


def _parse_engine_address(engine: str) -> str:
    """Return the scheme, host and port in the `--engine` value `engine`."""
    url = re.sub(r"^[\w.-]+=", "", engine.lower())
    scheme, separator, address = url.partition("://")
    return f"{scheme}://{address.partition('/')[0]}" if separator else f"http://{url.partition('/')[0]}"


def _quote_key(key: str) -> str:
    return key if _UNQUOTED_KEY.fullmatch(key) else json.dumps(key, ensure_ascii=False)
