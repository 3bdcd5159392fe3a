"""Strict JSON decoding, which accepts only text that every client decodes to the same value."""

import json
import math
from typing import Any

import msgspec

from turnwright.types.request import JsonObject

MAX_VALUE_DEPTH = 128
WHITESPACE = " \t\n\r"
NOT_JSON = "it is not valid JSON"

_TOO_DEEP = f"it is nested more than {MAX_VALUE_DEPTH} levels deep"
_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    dict: "object",
    list: "array",
    type(None): "null",
}


class InvalidJsonError(ValueError):
    """The text is invalid JSON, or clients may decode it differently. The message never quotes it."""


def decode_json(text: str) -> Any:
    """Return the value of `text`, or raise `InvalidJsonError`.

    NaN, out-of-range numbers, lone surrogates and duplicate keys with different values are also rejected.
    """
    if not is_json(text):
        raise InvalidJsonError(NOT_JSON)
    return decode_well_formed_json(text)


def decode_well_formed_json(text: str) -> Any:
    """Return the value of `text`, which must have passed `is_json`, or raise `InvalidJsonError`."""
    try:
        value = _STRICT.decode(text)
    except RecursionError:
        raise InvalidJsonError(_TOO_DEEP) from None
    except InvalidJsonError:
        raise
    except ValueError:
        raise InvalidJsonError("a number is out of range") from None
    if isinstance(value, dict | list) and exceeds_depth(value, MAX_VALUE_DEPTH):
        raise InvalidJsonError(_TOO_DEEP)
    return value


def is_json(text: str) -> bool:
    """Return whether `text` is syntactically valid JSON. Several times faster than decoding it."""
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except msgspec.DecodeError, UnicodeError, RecursionError:
        return False
    return True


def get_json_type(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    return _TYPE_NAMES[type(value)]


def exceeds_depth(value: Any, levels: int) -> bool:
    """Return whether the container `value` is nested more than `levels` deep."""
    level = [value]
    for _ in range(levels):
        level = [
            part
            for container in level
            for part in (container.values() if isinstance(container, dict) else container)
            if isinstance(part, dict | list)
        ]
        if not level:
            return False
    return True


def _build_object(pairs: list[tuple[str, Any]]) -> JsonObject:
    members = dict(pairs)
    # Clients differ on which duplicate key wins. Compare by repr, because 1 == True in Python.
    if len(members) < len(pairs):
        last = {key: repr(value) for key, value in members.items()}
        if any(repr(value) != last[key] for key, value in pairs):
            raise InvalidJsonError("a duplicate key has conflicting values")
    return members


def _parse_finite_float(text: str) -> float:
    number = float(text)
    if math.isinf(number):
        raise ValueError
    return number


_STRICT = json.JSONDecoder(object_pairs_hook=_build_object, parse_float=_parse_finite_float)
