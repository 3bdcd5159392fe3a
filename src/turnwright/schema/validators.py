"""Wraps `jsonschema_rs`, configured so that no schema causes network access or unbounded run time.

Only `is_valid` is called on a client's schema. It memoizes `$ref` results, whereas error reporting visits
every branch, which is exponential for a recursive `anyOf`.
"""

import re
from collections.abc import Callable
from hashlib import blake2b
from typing import Any

import jsonschema_rs
import msgspec

from turnwright.types.cache import BoundedCache
from turnwright.types.request import JsonObject

_SMALL_PATTERN_BYTES = 64 << 10
_LARGE_PATTERN_BYTES = 1 << 20
_SMALL = jsonschema_rs.RegexOptions(_SMALL_PATTERN_BYTES, _SMALL_PATTERN_BYTES)
_LARGE = jsonschema_rs.RegexOptions(_LARGE_PATTERN_BYTES, _SMALL_PATTERN_BYTES)
# Each backtracking step may rescan the text, so both the step count and the text length are bounded.
_BACKTRACKING = jsonschema_rs.FancyRegexOptions(10_000, _LARGE_PATTERN_BYTES, _SMALL_PATTERN_BYTES)
MAX_BACKTRACKED_CHARACTERS = 4096
_NEEDS_BACKTRACKING = re.compile(r"\(\?<?[=!]|\\[1-9k]")
# The Unicode blocks that contain letters. Coarse ranges keep a pattern such as `\w{1,255}` small.
_OTHER_LETTERS = "\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u167f\u1681-\u1fff\u3041-\ud7a3"
_CLASS_OR_ESCAPE = re.compile(r"\[(?:[^\]\\]|\\.)*+\]?|\\.", re.DOTALL)
_ESCAPE = re.compile(r"\\.", re.DOTALL)

# The library does not report its memory use, so this is an upper estimate.
_BYTES_PER_SCHEMA_BYTE = 20

_validators: BoundedCache[bytes, Callable[[Any], bool]] = BoundedCache(32 << 20)
_patterns: BoundedCache[str, SchemaPattern] = BoundedCache(64 << 20)


class SchemaPattern:
    """A compiled `pattern`: linear-time if possible, otherwise with bounded backtracking, or unusable."""

    def __init__(self, source: str) -> None:
        small = _compile_pattern(source, _SMALL)
        larger = _BACKTRACKING if _NEEDS_BACKTRACKING.search(source) else _LARGE
        self._validator = small or _compile_pattern(source, larger)
        self.is_usable = self._validator is not None
        self.is_linear = self.is_usable and (small is not None or larger is _LARGE)
        self.size_bytes = len(source) + (
            _LARGE_PATTERN_BYTES if self.is_usable and not small else _SMALL_PATTERN_BYTES
        )

    def is_match(self, text: str) -> bool:
        """Return whether `text` matches. Return True if the match cannot be decided within the limits."""
        if self._validator is None:
            return True
        if self.is_linear:
            return self._validator.is_valid(text)
        if len(text) > MAX_BACKTRACKED_CHARACTERS:
            return True
        return all(
            error.kind.name != "pattern" or "error" in error.kind.as_dict()
            for error in self._validator.iter_errors(text)
        )


def get_pattern(source: str) -> SchemaPattern:
    found = _patterns.get(source)
    if found is None:
        found = SchemaPattern(source)
        _patterns.put(source, found, found.size_bytes)
    return found


def widen_word_class(source: str) -> str:
    r"""Return the pattern `source` with `\w` extended to all alphabets, so that `^\w+$` accepts `José`.

    JSON Schema defines it as ASCII-only but pydantic does not, and after a rejection a model generates
    `Jose`. Negated uses are unchanged, since a wider class would then accept less.
    """

    def widen_class_escape(escape: re.Match[str]) -> str:
        # The second `\w` prevents a following hyphen from forming a range.
        return rf"\w{_OTHER_LETTERS}\w" if escape[0] == r"\w" else escape[0]

    def widen_token(part: re.Match[str]) -> str:
        if part[0] == r"\w":
            return rf"[\w{_OTHER_LETTERS}]"
        return part[0] if part[0].startswith("[^") else _ESCAPE.sub(widen_class_escape, part[0])

    return source if "(?!" in source or "(?<!" in source else _CLASS_OR_ESCAPE.sub(widen_token, source)


def _compile_pattern(
    source: str, engine: jsonschema_rs.RegexOptions | jsonschema_rs.FancyRegexOptions
) -> jsonschema_rs.Draft202012Validator | None:
    try:
        return jsonschema_rs.Draft202012Validator({"pattern": source}, pattern_options=engine)
    except ValueError:
        return None


class _PatternKeyword:
    """Replaces the library's `pattern` keyword, which uses one regex engine for an entire schema."""

    def __init__(self, parent_schema: JsonObject, value: Any, schema_path: list[str | int]) -> None:
        self._source = value

    def validate(self, instance: Any) -> None:
        if isinstance(instance, str) and not get_pattern(self._source).is_match(instance):
            raise ValueError(f"The string does not match the schema's pattern {self._source!r}.")


def hash_schema(schema: JsonObject) -> bytes:
    return blake2b(msgspec.json.encode(schema), digest_size=20).digest()


def get_validator(key: bytes, schema: Callable[[], JsonObject]) -> Callable[[Any], bool]:
    """Return the validation function cached under the hash `key`. `schema` is called only on a cache miss."""
    found = _validators.get(key)
    if found is None:
        source = schema()
        found = jsonschema_rs.Draft202012Validator(
            source,
            offline=True,
            validate_formats=False,
            pattern_options=_LARGE,
            keywords={"pattern": _PatternKeyword},
        ).is_valid
        _validators.put(key, found, len(msgspec.json.encode(source)) * _BYTES_PER_SCHEMA_BYTE)
    return found
