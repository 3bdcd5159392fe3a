"""Lookup of the likely cause and the fix of each fault in remedies.toml."""

import tomllib
from functools import cache
from importlib.resources import files

import msgspec
from msgspec import Struct

from turnwright.doctor.parser_names import ModelParsers

_ENGINES = ("vllm", "sglang", "llamacpp")
_UNKNOWN_MODEL = ModelParsers(reasoning_observed=True)


class Remediation(Struct, frozen=True, forbid_unknown_fields=True):
    cause: str
    fix: str
    turnwright: str
    flags: dict[str, list[str]] = {}  # by engine
    notes: dict[str, str] = {}  # by engine

    def list_flags(self, engine: str, model: ModelParsers) -> list[str]:
        """Return the flags for `engine`, with the parser names of `model`."""
        return list(filter(None, (model.fill_flag(flag, engine) for flag in self.flags.get(engine, ()))))

    def format_fix(self, engine: str = "", model: ModelParsers = _UNKNOWN_MODEL) -> str:
        """Return the fix with the flags and notes for `engine`, or for every engine if it is unknown."""
        lines = [self.fix]
        for name in (engine,) if engine in _ENGINES else _ENGINES:
            if advice := "; ".join(
                filter(None, (" ".join(self.list_flags(name, model)), self.notes.get(name)))
            ):
                lines.append(f"{name}: {advice}")
        return "\n".join(lines)


@cache
def _load_remediations() -> dict[str, Remediation]:
    table = tomllib.loads(files("turnwright.doctor").joinpath("remedies.toml").read_text(encoding="utf-8"))
    return msgspec.convert(table, dict[str, Remediation])


def get_remediation(check_id: str) -> Remediation:
    """Return the entry for the longest dotted prefix of `check_id`. Every fault kind has an entry."""
    return _load_remediations().get(check_id) or get_remediation(check_id[: check_id.rindex(".")])
