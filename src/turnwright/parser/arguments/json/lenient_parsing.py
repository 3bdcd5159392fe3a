"""Locates strings, quotes and syntax errors in text that may be invalid JSON."""

import json
import re
from collections.abc import Collection
from json.decoder import scanstring  # type: ignore[attr-defined]

from turnwright.schema.strict_json import WHITESPACE

# A quotation opens after a space, punctuation, an escape or a prefix such as Python's r and f.
_QUOTATION_START = re.compile(
    r'(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=\b[rbfu])|(?<=\b[rbf]{2}))"(?![\s,;:}\]]|\+\s*")(?=.)', re.ASCII
)
_KEY = re.compile(r'"((?:[^"\\]++|\\.){0,16}+)"\s*:')
_NEXT_MEMBER = re.compile(r'"[^"]{0,256}"[^"\\]{1,256}"\s*:')
_LOOKBACK = 256


def is_quotation_start(text: str, quote: int, keys: Collection[str] = ()) -> bool:
    """Return whether the unescaped quote at offset `quote` can only be the start of a quotation."""
    if not _QUOTATION_START.match(text, quote) or _NEXT_MEMBER.match(text, quote):
        return False
    # Before one of `keys`, or any key after a comma, the string's closing quote is missing instead.
    key = _KEY.match(text, quote)
    return not (key and (key[1] in keys or _get_preceding_text(text, quote).endswith(",")))


def _get_preceding_text(text: str, position: int) -> str:
    """Return the text before `position` without trailing whitespace, including escaped whitespace."""
    before = text[max(0, position - _LOOKBACK) : position]
    return before.replace("\\n", " ").replace("\\t", " ").replace("\\r", " ").rstrip(WHITESPACE)


CLOSING_BRACKETS = {"{": "}", "[": "]"}
STRING_PATTERN = r'"(?:[^"\\]++|\\.)*+"'

_NON_CONTROL_BYTES = bytes(range(0x20, 0x100))
_LENIENT = json.JSONDecoder(strict=False)


def read_string(text: str, start: int) -> tuple[str, int] | None:
    """Return the value and end offset of the string at `start`, or None. Raw control characters are
    allowed.
    """
    try:
        return _LENIENT.raw_decode(text, start)
    except ValueError:
        return None


def find_valid_string_end(text: str, position: int) -> int | None:
    """Return the closing quote's offset for the string around `position`, or None after an invalid escape."""
    try:
        value, end = scanstring(text, position, False)
        value.encode()
    except ValueError:
        return None
    return int(end) - 1


def find_first_error(text: str) -> int | None:
    """Return the offset of the first syntax error in `text`, ignoring raw control characters.

    Return None if there is no error, and -1 if `text` is too deeply nested or too large to parse.
    """
    try:
        end = _LENIENT.raw_decode(text)[1]
    except json.JSONDecodeError as error:
        return error.pos
    except RecursionError, ValueError:
        return -1
    return None if end == len(text) else len(text) - len(text[end:].lstrip(WHITESPACE))


def escape_control_characters(text: str) -> str:
    """Return `text`, the content of a JSON string, with its control characters escaped."""
    for code in set(text.encode(errors="ignore").translate(None, _NON_CONTROL_BYTES)):
        text = text.replace(chr(code), json.dumps(chr(code))[1:-1])
    return text
