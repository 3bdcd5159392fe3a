"""Typed access to a JSON object. Null means absent, and each error names the field and the fix."""

import difflib
import json
from collections.abc import Collection, Iterator
from typing import Any

from turnwright.protocol import limits
from turnwright.types.errors import RequestError
from turnwright.types.request import JsonObject

_MAX_VALUE_CHARACTERS = 60


class JsonObjectReader:
    """A JSON object with typed getters. `path` is its location in the request body, for error messages."""

    __slots__ = ("data", "path")

    def __init__(self, data: Any, path: str = "") -> None:
        if type(data) is not dict:
            raise build_mismatch_error(path, "an object", data)
        self.data: JsonObject = data
        self.path = path

    def get_field_path(self, key: str) -> str:
        return f"{self.path}.{key}" if self.path else key

    def get(self, key: str) -> Any:
        return self.data.get(key)

    def build_type_error(self, key: str, expected: str) -> RequestError:
        return build_mismatch_error(self.get_field_path(key), expected, self.data.get(key))

    def build_field_error(self, key: str, reason: str) -> RequestError:
        """Return a RequestError for `key`. `reason` follows the field path, as in "is not supported." """
        return RequestError(f"`{self.get_field_path(key)}` {reason}", self.get_field_path(key))

    def get_string(self, key: str) -> str | None:
        value = self.data.get(key)
        if value is None or type(value) is str:
            return value
        raise self.build_type_error(key, "a string")

    def require_string(self, key: str) -> str:
        """Return the string at `key`, and raise RequestError if it is missing or has another type."""
        value = self.data.get(key)
        if type(value) is str:
            return value
        raise self.build_type_error(key, "a string")

    def require_name(self, key: str = "name") -> str:
        """Return the non-empty string at `key`, and raise RequestError for any other value."""
        value = self.data.get(key)
        if type(value) is str and value:
            return value
        raise self.build_type_error(key, "a string that is not empty")

    def get_enum(self, key: str, choices: Collection[str], default: str | None = None) -> str:
        """Return the string at `key`, or `default` if absent.

        Raise RequestError unless it is in `choices`.
        """
        value = self.data.get(key)
        if value is None:
            value = default
        if type(value) is str and value in choices:
            return value
        raise self.build_type_error(key, format_choices(choices))

    def get_bool(self, key: str) -> bool | None:
        value = self.data.get(key)
        if value is None or type(value) is bool:
            return value
        raise self.build_type_error(key, "true or false")

    def get_int(self, key: str, minimum: int, maximum: int) -> int | None:
        value = self.data.get(key)
        if value is None:
            return None
        # Languages with one number type send 100.0 for 100.
        if type(value) in (int, float) and minimum <= value <= maximum and value == int(value):
            return int(value)
        raise self.build_type_error(key, f"an integer from {minimum} to {maximum}")

    def get_float(self, key: str, minimum: float, maximum: float) -> float | None:
        value = self.data.get(key)
        if value is None:
            return None
        if type(value) in (int, float) and minimum <= value <= maximum:
            return float(value)
        raise self.build_type_error(key, f"a number from {minimum:g} to {maximum:g}")

    def get_dict(self, key: str) -> JsonObject | None:
        value = self.data.get(key)
        if value is None or type(value) is dict:
            return value
        raise self.build_type_error(key, "an object")

    def get_object(self, key: str) -> JsonObjectReader:
        """Return a reader for the object at `key`, or for an empty object if `key` is absent."""
        value = self.data.get(key)
        return JsonObjectReader({} if value is None else value, self.get_field_path(key))

    def get_array(self, key: str) -> list[Any]:
        value = self.data.get(key)
        if value is None:
            return []
        if isinstance(value, list):
            return value
        raise self.build_type_error(key, "an array")

    def iter_objects(self, key: str, start: int = 0) -> Iterator[JsonObjectReader]:
        """Return a reader for each object in the array at `key`, beginning at index `start`."""
        items = self.get_array(key)
        if len(items) > limits.MAX_ARRAY_ENTRIES:
            raise self.build_field_error(
                key, f"may have at most {limits.MAX_ARRAY_ENTRIES} entries, not {len(items)}."
            )
        path = self.get_field_path(key)
        return (JsonObjectReader(item, f"{path}[{index}]") for index, item in enumerate(items[start:], start))

    def iter_unknown_field_errors(self, known: Collection[str]) -> Iterator[RequestError]:
        for key, value in self.data.items():
            if key not in known and value is not None:
                key = key[:_MAX_VALUE_CHARACTERS]
                nearest = difflib.get_close_matches(key, known, n=1, cutoff=0.8)
                fix = f"Did you mean `{nearest[0]}`?" if nearest else "Leave it out."
                yield self.build_field_error(key, f"is not a known field. {fix}")

    def reject_unknown_fields(self, known: Collection[str]) -> None:
        for error in self.iter_unknown_field_errors(known):
            raise error


def get_first_non_null(*values: Any) -> Any:
    """Return the first of `values` that is not None, or None if all are."""
    return next((value for value in values if value is not None), None)


def format_choices(choices: Collection[str]) -> str:
    *leading, last = (f'"{choice}"' for choice in choices)
    return f"{', '.join(leading)} or {last}" if leading else last


def build_mismatch_error(param: str, expected: str, value: Any) -> RequestError:
    if value is None:
        return RequestError(f"`{param}` is missing: it must be {expected}.", param)
    return RequestError(f"`{param}` must be {expected}, not {format_value(value)}.", param)


def format_value(value: Any) -> str:
    """Format the client's `value` for an error message, truncating long text."""
    if isinstance(value, dict | list):
        return ("an " if value else "an empty ") + ("object" if isinstance(value, dict) else "array")
    text = json.dumps(
        value[: _MAX_VALUE_CHARACTERS + 1] if isinstance(value, str) else value, ensure_ascii=False
    )
    return text if len(text) <= _MAX_VALUE_CHARACTERS else text[:_MAX_VALUE_CHARACTERS] + "..."
