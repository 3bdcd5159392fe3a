"""Turnwright: the chat layer for self-hosted open models.

The names listed here are the whole public interface. Every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from turnwright.api.connection import Connection
    from turnwright.api.model import Model
    from turnwright.api.parser import Parser, to_message
    from turnwright.api.prompt import Prompt
    from turnwright.api.repair import repair_arguments
    from turnwright.models.family import Family
    from turnwright.models.templated import template_format
    from turnwright.types.errors import RequestError, SetupError
    from turnwright.types.events import (
        CallArguments,
        CallEnd,
        CallStart,
        Content,
        Event,
        Fault,
        Finish,
        Logprobs,
        Reasoning,
    )
    from turnwright.types.request import Sampling
    from turnwright.types.syntax import Block, Braced, Call, Elements, Json, Keywords, Syntax, Tagged

__all__ = [
    "Block",
    "Braced",
    "Call",
    "CallArguments",
    "CallEnd",
    "CallStart",
    "Connection",
    "Content",
    "Elements",
    "Event",
    "Family",
    "Fault",
    "Finish",
    "Json",
    "Keywords",
    "Logprobs",
    "Model",
    "Parser",
    "Prompt",
    "Reasoning",
    "RequestError",
    "Sampling",
    "SetupError",
    "Syntax",
    "Tagged",
    "repair_arguments",
    "template_format",
    "to_message",
]

# Searched in this order, cheapest import first. Imports are lazy, so that the CLI starts quickly and a
# plug-in can import from here while families are being loaded.
_EXPORT_MODULES = (
    "types.errors",
    "types.events",
    "types.syntax",
    "types.request",
    "api.repair",
    "models.family",
    "models.templated",
    "api.parser",
    "api.prompt",
    "api.connection",
    "api.model",
)


def __dir__() -> list[str]:
    return list(__all__)


def __getattr__(name: str) -> object:
    if name in __all__:
        for module_name in _EXPORT_MODULES:
            names = vars(import_module(f"turnwright.{module_name}"))
            if name in names:
                return names[name]
    raise AttributeError(f"module 'turnwright' has no attribute {name!r}")
