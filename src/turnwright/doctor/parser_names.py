"""Lookup of the engines' parser names for a model in parser_names.toml."""

import re
import tomllib
from collections.abc import Iterable
from functools import cache
from importlib.resources import files

import msgspec
from msgspec import Struct
from msgspec.structs import replace

TOOL_PARSER = "TOOL_PARSER"
REASONING_PARSER = "REASONING_PARSER"
TEMPLATE = "TEMPLATE"

FIXED_DIRECTORY = "fixed"

_MAX_NAME_LENGTH = 500


class ModelParsers(Struct, frozen=True, forbid_unknown_fields=True):
    """The parsers of one model. The defaults describe an unknown model."""

    name: str = ""
    markup: str = ""
    parsers: dict[str, list[str]] = {}  # by engine: the tool parser, then any reasoning parser
    has_template: bool = True
    reasoning_observed: bool = False

    def fill_flag(self, flag: str, engine: str) -> str | None:
        """Return `flag` with its placeholder value filled in for `engine`, or None if it does not apply.

        The placeholder of a parser whose name is unknown is kept.
        """
        option, _, placeholder = flag.partition(" ")
        values: dict[str, str | None] = {
            REASONING_PARSER: REASONING_PARSER if self.reasoning_observed else None,
            TEMPLATE: f"{FIXED_DIRECTORY}/chat_template.jinja" if self.has_template else None,
        }
        values |= zip((TOOL_PARSER, REASONING_PARSER), self.parsers.get(engine, ()), strict=False)
        if placeholder not in values:
            return flag
        return values[placeholder] and f"{option} {values[placeholder]}"


@cache
def load_model_parsers() -> list[ModelParsers]:
    source = files("turnwright.doctor").joinpath("parser_names.toml").read_text(encoding="utf-8")
    return msgspec.convert(tomllib.loads(source)["models"], list[ModelParsers])


def find_model_parsers(names: Iterable[str], output: str, reasoning_observed: bool) -> ModelParsers:
    """Return the parsers for the first known model in `names`, or else for the markup in `output`."""
    for name in names:
        # A parent directory or an organization may be named after another model, so match it last.
        for part in reversed(re.split(r"[/\\]", name[-_MAX_NAME_LENGTH:])):
            for model in load_model_parsers():
                if re.search(model.name, part, re.IGNORECASE):
                    return replace(model, reasoning_observed=reasoning_observed)
    for model in load_model_parsers():
        if model.markup and re.search(model.markup, output):
            # A reasoning parser can return all output of a non-thinking model as reasoning.
            count = 2 if reasoning_observed else 1
            parsers = {engine: values[:count] for engine, values in model.parsers.items()}
            return replace(model, parsers=parsers, reasoning_observed=reasoning_observed)
    return ModelParsers(reasoning_observed=reasoning_observed)
