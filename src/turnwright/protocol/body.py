"""Decoding of a request body to a JSON object that is safe to traverse and to encode."""

import json
from typing import Any

import msgspec

from turnwright.protocol import limits
from turnwright.types.errors import RequestError
from turnwright.types.request import JsonObject

_decode = msgspec.json.Decoder().decode


def decode_body(data: bytes) -> JsonObject:
    """Decode `data` to a JSON object, and raise RequestError if it is invalid or exceeds a limit.

    Lone surrogates become U+FFFD, since agents truncate strings inside surrogate pairs.
    """
    check_value_count(data)
    body = decode_json_object(data)
    check_nesting(body)
    return body


def check_value_count(data: bytes) -> None:
    if (
        len(data) > limits.MAX_JSON_VALUES
        and sum(map(data.count, (b",", b"{", b"["))) > limits.MAX_JSON_VALUES
    ):
        raise RequestError(
            f"The body has more than {limits.MAX_JSON_VALUES} commas and brackets. Send fewer JSON values."
        )


def decode_json_object(data: bytes) -> JsonObject:
    try:
        try:
            body = _decode(data)
        except msgspec.DecodeError, UnicodeError:
            body = _decode_with_stdlib(data)
    except RecursionError:
        raise _build_nesting_error() from None
    if type(body) is not dict:
        raise RequestError("The request body must be a JSON object.")
    return body


def replace_lone_surrogates(text: str) -> str:
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def _decode_with_stdlib(data: bytes) -> Any:
    """Decode `data` with `json`, which is slower, but accepts a BOM and lone surrogates and reports error
    offsets.
    """
    try:
        text = json.dumps(json.loads(data), ensure_ascii=False, allow_nan=False)
        return _decode(replace_lone_surrogates(text))
    except json.JSONDecodeError as error:
        raise RequestError(f"The body is not valid JSON: {error}.") from None
    except UnicodeError:
        raise RequestError("The body is not valid JSON: encode it as UTF-8.") from None
    except ValueError:
        raise RequestError(
            "The body is not valid JSON: it contains NaN, Infinity or a number that is too large."
        ) from None


def check_nesting(body: JsonObject) -> None:
    level: list[Any] = [body]
    for _ in range(limits.MAX_NESTING_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if child.__class__ is dict or child.__class__ is list
        ]
        if not level:
            return
    raise _build_nesting_error()


def _build_nesting_error() -> RequestError:
    return RequestError(f"The body is nested more than {limits.MAX_NESTING_DEPTH} levels deep. Flatten it.")
