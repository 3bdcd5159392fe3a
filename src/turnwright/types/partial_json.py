"""The JSON state at the resume offset of invalid arguments, from which the grammar for the rest is built."""

from msgspec import Struct

from turnwright.types.request import JsonObject


class OpenObject(Struct, frozen=True):
    schema: JsonObject  # self-contained: it includes the definitions that it references
    keys: tuple[str, ...]  # the members kept, the one still open included


class OpenArray(Struct, frozen=True):
    schema: JsonObject
    length: int  # the items kept, the one still open included


class PartialJsonState(Struct, frozen=True):
    """The containers that are open at the resume offset, outermost first.

    The offset is directly after the innermost container's opening bracket or after one of its values, before
    any comma. With `in_string`, it is between two characters of an unconstrained string value. Empty
    `containers` means that none of the arguments is kept. In tagged arguments, all containers except the root
    are inside one argument's JSON.
    """

    containers: tuple[OpenObject | OpenArray, ...] = ()
    in_string: bool = False
    quote: str = '"'  # that ends the open string, where a notation has several
