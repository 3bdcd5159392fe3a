"""Command-line flags that can also be set by a TURNWRIGHT_* environment variable, and their value types."""

import argparse
import difflib
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from turnwright.server.store.config import parse_location

type Commands = "argparse._SubParsersAction[argparse.ArgumentParser]"

_PREFIX = "TURNWRIGHT_"
_SIZE = re.compile(r"(\d+) ?(?:([kmg])i?)?b?", re.IGNORECASE)
_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30}
_SWITCH_VALUES = dict.fromkeys(("on", "true", "yes", "1"), True) | dict.fromkeys(
    ("off", "false", "no", "0"), False
)


@dataclass(frozen=True, slots=True)
class FlagType:
    metavar: str
    expected: str  # completes the sentence "It must be ..."
    parse_value: Callable[[str], object]  # returns None, or raises ValueError, if invalid
    format_value: Callable[[object], str] = str
    rejects_empty_variable: bool = False  # otherwise an empty variable counts as unset

    def try_parse(self, raw_value: str) -> object:
        """Return the parsed `raw_value`, or None if it is invalid for this type."""
        try:
            return self.parse_value(raw_value.strip())
        except ValueError:
            return None


@dataclass(frozen=True, slots=True)
class CliFlag:
    name: str
    kind: FlagType
    help: str
    default: object = None
    implicit_value: object = None  # the value if the flag is passed without one

    @property
    def attribute(self) -> str:
        return self.name.lstrip("-").replace("-", "_")

    @property
    def variable(self) -> str:
        return _PREFIX + self.attribute.upper()

    def parse_value(self, raw_value: str) -> object:
        value = self.kind.try_parse(raw_value)
        if value is None:
            source = f" from {self.variable}" if os.environ.get(self.variable) == raw_value else ""
            display_value = (
                "the value" if self.kind.metavar == "KEY" and raw_value.strip() else repr(raw_value)
            )
            raise argparse.ArgumentTypeError(
                f"{display_value}{source} is not valid. It must be {self.kind.expected}"
            )
        return value


class _StoreAction(argparse.Action):
    """A store action that also appends each occurrence of the flag to `namespace.given`."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        value: object,
        name: str | None = None,
    ) -> None:
        setattr(namespace, self.dest, value)
        if name or value != self.default:
            namespace.given = (*namespace.given, self.dest)


def add_flags(parser: argparse.ArgumentParser, title: str, flags: Iterable[CliFlag]) -> None:
    group = parser.add_argument_group(title)
    parser.set_defaults(given=())
    for flag in flags:
        display_value = None if flag.default is None else flag.kind.format_value(flag.default)
        variable = os.environ.get(flag.variable)
        is_set = variable is not None if flag.kind.rejects_empty_variable else bool(variable)
        group.add_argument(
            flag.name,
            action=_StoreAction,
            nargs=None if flag.name.startswith("-") and flag.implicit_value is None else "?",
            const=flag.implicit_value,
            metavar=flag.kind.metavar,
            type=flag.parse_value,
            # argparse parses a string default like a command-line value.
            default=variable if is_set else flag.default,
            help=f"{flag.help} (default: {display_value})" if display_value else flag.help,
        )


def find_misspelled_variables(flags: Iterable[CliFlag]) -> Iterator[tuple[str, str]]:
    """Yield each unknown TURNWRIGHT_* variable that resembles one of `flags`, with the likely name.

    Other unknown variables are ignored, since Kubernetes sets some with this prefix.
    """
    known = [flag.variable.removeprefix(_PREFIX) for flag in flags]
    for variable in os.environ:
        name = variable.removeprefix(_PREFIX)
        if variable.startswith(_PREFIX) and name not in known:
            for nearest in difflib.get_close_matches(name.upper(), known, n=1, cutoff=0.85):
                yield variable, _PREFIX + nearest


def make_text_type(metavar: str) -> FlagType:
    return FlagType(metavar, "a non-blank string", lambda raw_value: raw_value or None)


def make_choice_type(*choices: str) -> FlagType:
    known = {choice: choice for choice in choices}
    return FlagType(
        "|".join(choices), "one of " + ", ".join(choices), lambda raw_value: known.get(raw_value.lower())
    )


def make_integer_type(minimum: int, maximum: float = math.inf) -> FlagType:
    bounds = f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
    return FlagType(
        "N",
        f"an integer {bounds}",
        lambda raw_value: int(raw_value) if minimum <= int(raw_value) <= maximum else None,
    )


def make_duration_type(minimum: float) -> FlagType:
    return FlagType(
        "SECONDS",
        f"a number of seconds, at least {minimum:g}",
        lambda raw_value: float(raw_value) if minimum <= float(raw_value) < math.inf else None,
        lambda value: f"{value:g}",
    )


def _parse_size(raw_value: str) -> int | None:
    match = _SIZE.fullmatch(raw_value)
    return (int(match[1]) * _UNITS[(match[2] or "").lower()] or None) if match else None


SWITCH = FlagType(
    "on|off",
    "on or off",
    lambda raw_value: _SWITCH_VALUES.get(raw_value.lower()),
    lambda on: "on" if on else "off",
)
SIZE = FlagType(
    "SIZE", "a size such as 65536, 512K, 64M or 1G", _parse_size, lambda size: f"{int(str(size)) >> 20}M"
)


_ORIGIN = re.compile(r"\*|file://|[a-z][a-z\d+.-]*://(\*|[\w.:\[\]-]+)", re.ASCII)
_HOST_NAME = re.compile(r"(\*|(?:\*\.)?[\w.-]+?)\.?(?::\d+)?", re.ASCII)
# The syntax of shells, Compose, Kubernetes, cmd.exe and template engines.
_VARIABLE_REFERENCE = re.compile(r"\$[A-Za-z_]\w*|\$\{.*\}|\$\(.*\)|%\w+%|\$?\{\{.*\}\}", re.ASCII)
_SWITCH_WORD = re.compile(r"none|null|nil|false|no|0|off|disabled?|true|yes|1|on|enabled?", re.IGNORECASE)
_DATABASE_WORD = re.compile(r":?memory:?|temp|tmp|default|sqlite|redis|valkey|[\w.-]+:\d+", re.IGNORECASE)


def _read_origins(raw_value: str) -> tuple[str, ...] | None:
    entries = raw_value.lower().replace(",", " ").split()
    origins = tuple(entry if entry.endswith("://") else entry.removesuffix("/") for entry in entries)
    return origins if origins and all(map(_ORIGIN.fullmatch, origins)) else None


def _read_host_names(raw_value: str) -> tuple[str, ...] | None:
    """Return the host names in `raw_value` without their ports, since a proxy or a container may map the
    port.
    """
    matches = [_HOST_NAME.fullmatch(entry) for entry in raw_value.lower().replace(",", " ").split()]
    return tuple(match[1] for match in matches if match) if matches and all(matches) else None


def _read_engine_key(raw_value: str) -> str | None:
    return raw_value if raw_value and not _VARIABLE_REFERENCE.fullmatch(raw_value) else None


def _read_client_key(raw_value: str) -> str | None:
    return None if _SWITCH_WORD.fullmatch(raw_value) else _read_engine_key(raw_value)


def _make_path_parser(read: Callable[[str], object], reserved: re.Pattern[str]) -> Callable[[str], object]:
    """Wrap the path parser `read` so that it rejects a `reserved` word or an unexpanded variable."""

    def read_path(raw_value: str) -> object:
        if raw_value.lower() == "off":
            return read("off")
        is_invalid = not raw_value or reserved.fullmatch(raw_value) or _VARIABLE_REFERENCE.match(raw_value)
        return None if is_invalid else read(raw_value)

    return read_path


ORIGINS = FlagType("ORIGINS", "* or comma-separated origins, such as http://localhost:5173", _read_origins)
HOST_NAMES = FlagType(
    "HOSTS", "* or comma-separated host names, such as llm.example.com,*.example.org", _read_host_names
)
ENGINE_KEY = FlagType("KEY", "the key itself, not empty or an unexpanded variable", _read_engine_key)
CLIENT_KEY = FlagType(
    "KEY",
    'the key itself, not empty, an unexpanded variable or a word such as "none". For no key, leave it unset',
    _read_client_key,
    rejects_empty_variable=True,
)
STORE = FlagType(
    "FILE|URL|off",
    "off, temporary, a redis:// URL or a path such as ./store.sqlite",
    _make_path_parser(
        parse_location, re.compile(f"{_SWITCH_WORD.pattern}|{_DATABASE_WORD.pattern}", re.IGNORECASE)
    ),
)
CAPTURE_DIRECTORY = FlagType("DIR", "off or a path such as ./captures", _make_path_parser(Path, _SWITCH_WORD))
