"""The result of reading one tool call's arguments: valid JSON, or an error with a resume offset."""

from typing import Literal, get_args

from msgspec import Struct

from turnwright.types.events import FaultAction
from turnwright.types.partial_json import PartialJsonState

Repair = Literal[
    "missing-closer",
    "surplus-closer",
    "trailing-comma",
    "raw-control",
    "unescaped-quote",
    "string-quotes",
    "inner-json",
    "key-spelling",
    "integer-as-float",
]
FaultRecord = tuple[str, FaultAction, str]  # a fault's kind, action and detail


class ValidArguments(Struct, frozen=True):
    """Arguments that satisfy the schema. Everything that the reader streamed is a prefix of `text`."""

    text: str
    repairs: tuple[Repair, ...] = ()
    faults: tuple[FaultRecord, ...] = ()

    @staticmethod
    def from_repairs(text: str, repairs: tuple[Repair, ...]) -> ValidArguments:
        """Return a result for `text` with `repairs` deduplicated and in a canonical order."""
        return ValidArguments(text, tuple(sorted(set(repairs), key=get_args(Repair).index)))


class InvalidArguments(Struct, frozen=True):
    """Arguments that must not be executed, with the prefix that a resume can keep."""

    # "bad-arguments" means well-formed JSON that violates the schema.
    kind: Literal["bad-json", "bad-arguments", "marker-in-value"]
    detail: str  # may name a key, never a value
    keep_length: int = 0  # in input characters; for tagged arguments, in complete arguments
    remainder: PartialJsonState = PartialJsonState()
    missing_keys: tuple[str, ...] = ()  # required keys absent from the innermost object when it was closed
    text: str | None = None  # the complete arguments, if they are well formed
    # The escaped quote with which a resume must start, if the kept prefix ends before an unescaped quote
    # inside a string. Under a grammar, the same unescaped quote would end the string.
    escaped_quote: str = ""
    value_keep_length: int = 0  # for tagged arguments: the characters to keep of the next JSON value
    ambiguities: tuple[str, ...] = ()  # labels; each is accepted as data if a retry repeats it
