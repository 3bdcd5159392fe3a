"""Accessors for untrusted JSON. A value of the wrong type is treated as missing."""

import json
from typing import Any, NoReturn


def _reject_constant(name: str) -> NoReturn:
    raise ValueError(name)


def try_parse_json(source: str) -> Any:
    try:
        return json.loads(source, parse_constant=_reject_constant)
    except ValueError, RecursionError:
        return None


def get_path(value: Any, *path: str | int) -> Any:
    for key in path:
        if isinstance(key, int):
            value = value[key] if isinstance(value, list) and -len(value) <= key < len(value) else None
        else:
            value = value.get(key) if isinstance(value, dict) else None
    return value


def get_string(value: Any, *path: str | int) -> str:
    result = get_path(value, *path)
    return result if isinstance(result, str) else ""


def get_list(value: Any, *path: str | int) -> list[Any]:
    result = get_path(value, *path)
    return result if isinstance(result, list) else []


def get_int(value: Any, *path: str | int) -> int | None:
    result = get_path(value, *path)
    return result if type(result) is int and 0 <= result < 2**53 else None


def dump_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
