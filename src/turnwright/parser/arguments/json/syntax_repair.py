r"""Repairs malformed JSON, unless a dropped, duplicated or swapped token could imply a different value.

Tokens mix structure with content (`":{"`, `.\`), so most edits that make a text parse are unsafe: `[133, ]`
may be missing an item, and `"done")"` the token `.\`. Each repair has its own guard, and only the escaping of
control characters combines with another repair.
"""

import re
from collections.abc import Iterator
from typing import Any

from turnwright.parser.arguments.json.lenient_parsing import (
    CLOSING_BRACKETS,
    STRING_PATTERN,
    escape_control_characters,
    find_first_error,
    read_string,
)
from turnwright.parser.arguments.results import Repair, ValidArguments
from turnwright.schema.nodes import SchemaNode
from turnwright.schema.strict_json import WHITESPACE, InvalidJsonError, decode_well_formed_json, is_json

# A string of this length streams, so a resume would keep its text too.
LONG_STRING_LENGTH = 256
_MAX_TOKEN_LENGTH = 12

_STRING_OR_BRACKET = re.compile(rf"{STRING_PATTERN}|[{{}}\[\]]", re.DOTALL)
_STRING_OR_TRAILING_COMMA = re.compile(rf"({STRING_PATTERN})|(?<=[^\s{{\[:,]),(?=\s*}})", re.DOTALL)
_SUSPICIOUS_KEY = re.compile(r"[{}\[\],:]|\A\s*\Z")
_KEY = re.compile(rf"{STRING_PATTERN}\s*:")
_FINAL_PUNCTUATION = re.compile(r"[^\w\s]* ?(?:[^\w\s]|_)*\s*\Z")
_COMPLETE_VALUE_ENDINGS = ('"', "}", "]", "true", "false", "null")


def repair_syntax(text: str, schema_node: SchemaNode, *, closed: bool, inner: bool) -> ValidArguments | None:
    """Return malformed `text` as well-formed JSON with the repairs made, or None if no repair is certain.

    Brackets are repaired only if the model `closed` the call. With `inner`, `text` is the content of a
    string. No grammar can constrain that in a resume, so one missing delimiter is inserted as well.
    """
    error_offset = find_first_error(text)
    edits = [(text, ())] if error_offset is None else _iter_edits(text, error_offset, closed, inner)
    for edited, repairs in edits:
        # Inside a string, a dropped token can turn the escape `\\n` into a control character.
        escaped = edited if inner or is_json(edited) else _escape_raw_control_characters(edited)
        if escaped is not None and is_json(escaped):
            if not _is_unambiguous_repair(escaped, schema_node, repairs, added_count=len(edited) - len(text)):
                return None
            return ValidArguments(escaped, repairs if escaped == edited else (*repairs, "raw-control"))
    return None


def _iter_edits(
    text: str, error_offset: int, closed: bool, inner: bool
) -> Iterator[tuple[str, tuple[Repair, ...]]]:
    """Yield each edit of `text` that may remove the syntax error at `error_offset`, with its repair."""
    if error_offset < 0:
        return
    before, after = text[:error_offset].rstrip(WHITESPACE), text[error_offset:]
    if not after:
        # A number at the very end may be truncated.
        if closed and text.endswith(_COMPLETE_VALUE_ENDINGS):
            yield text + _get_missing_brackets(text), ("missing-closer",)
        return
    if closed and not after.strip(WHITESPACE + "}"):
        yield before, ("surplus-closer",)
    if after.startswith((",", "}")):
        yield _STRING_OR_TRAILING_COMMA.sub(r"\1", text), ("trailing-comma",)
    if inner:
        for offset, delimiter in _iter_missing_delimiters(before, after, error_offset):
            yield text[:offset] + delimiter + text[offset:], ("inner-json",)


def _get_missing_brackets(text: str) -> str:
    """Return the closing brackets for the containers that are open at the end of `text`."""
    stack: list[str] = []
    for token in _STRING_OR_BRACKET.findall(text):
        if token in CLOSING_BRACKETS:
            stack.append(CLOSING_BRACKETS[token])
        elif token in "}]":
            stack.pop()
    return "".join(reversed(stack))


def _iter_missing_delimiters(before: str, after: str, error_offset: int) -> Iterator[tuple[int, str]]:
    """Yield an offset and a delimiter that may be missing near the error between `before` and `after`."""
    # Between scalar items, a doubled or swapped token looks like a missing comma: `[true true]`.
    starts_entry = _KEY.match(after) or (before.endswith("}") and after.startswith('{"'))
    if starts_entry and not _may_be_swapped(",", before):
        yield len(before), ","
    # With no space after the key, the missing token may be `:-`, or `":"` may be out of order.
    if before.endswith('"') and error_offset > len(before):
        yield len(before), ":"
    if before.endswith(",") and after.startswith("{"):
        # After a string, the opening brace may have been that string's last token.
        if before.endswith('",'):
            return
        value_end, bracket = len(before) - 1, "}"
    elif after.startswith(":"):
        value_end, bracket = before.rfind(","), "]"
    else:
        value_end, bracket = len(before), "]" if after.startswith("}") else "}"
    if not _may_be_swapped(bracket, before[:value_end]):
        yield value_end, bracket


def _may_be_swapped(delimiter: str, before: str) -> bool:
    """Return whether the final punctuation of `before` has `delimiter`, which may then be swapped."""
    return re.search(rf"\{delimiter}\W*\Z", before[-_MAX_TOKEN_LENGTH:]) is not None


def _escape_raw_control_characters(text: str) -> str | None:
    """Escape the control characters in the strings of `text`, or return None if one may be indentation."""
    chunks: list[str] = []
    position = 0
    while (start := text.find('"', position)) >= 0 and (string := read_string(text, start)):
        literal = text[start : string[1]]
        # In indented JSON, a single line feed may be indentation that was swapped into the string.
        if text[1] == "\n" and len(literal) < LONG_STRING_LENGTH and literal.count("\n") == 1:
            return None
        chunks += text[position:start], escape_control_characters(literal)
        position = string[1]
    return "".join(chunks) + text[position:]


def _is_unambiguous_repair(
    repaired: str, schema_node: SchemaNode, repairs: tuple[Repair, ...], added_count: int
) -> bool:
    """Return whether `repaired`, to which `repairs` added `added_count` brackets, is the only valid parse."""
    if repairs in ((), ("trailing-comma",)):
        return True
    try:
        value = decode_well_formed_json(repaired)
    except InvalidJsonError:
        return False
    if "surplus-closer" in repairs:
        return _has_certain_keys(value, schema_node) and not _may_have_lost_brace(_get_last_scalar(value))
    if _has_suspicious_key(value):
        return False
    return "inner-json" in repairs or not (
        _may_contain_bracket(_get_last_scalar(value), repaired[-added_count:])
        or _may_close_earlier(value, schema_node, open_count=added_count)
    )


def _get_last_scalar(value: Any) -> Any:
    while value and isinstance(value, dict | list):
        value = next(reversed(value.values() if isinstance(value, dict) else value))
    return value


def _has_suspicious_key(value: Any) -> bool:
    """Return whether a key in `value` is empty, as after a doubled `":{"`, or holds a swapped delimiter."""
    if isinstance(value, dict):
        return any(
            _SUSPICIOUS_KEY.search(key) or _has_suspicious_key(member) for key, member in value.items()
        )
    return isinstance(value, list) and any(map(_has_suspicious_key, value))


def _has_certain_keys(value: Any, schema_node: SchemaNode) -> bool:
    """Return whether a surplus final brace can explain no other structure than that of `value`.

    A dropped `":{"` joins two keys into an undeclared one, and a doubled `}` moves later keys up a level.
    """
    if isinstance(value, list):
        return all(_has_certain_keys(item, schema_node.get_item(index)) for index, item in enumerate(value))
    if not isinstance(value, dict):
        return True
    last_key = next(reversed(value), None)
    return all(
        key in schema_node.properties
        and (key == last_key or not isinstance(member, dict))
        and _has_certain_keys(member, schema_node.get_member(key))
        for key, member in value.items()
    )


def _may_have_lost_brace(last_scalar: Any) -> bool:
    """Return whether a surplus final brace may belong to `last_scalar`, as in `{"cmd": "echo ${x"}}`."""
    return isinstance(last_scalar, str) and (
        last_scalar.count("{") != last_scalar.count("}") or last_scalar[-1:].isspace()
    )


def _may_contain_bracket(last_scalar: Any, brackets: str) -> bool:
    """Return whether one of the missing `brackets` may be in `last_scalar`, as in `{"glob": "*.{ts}}"`."""
    if not isinstance(last_scalar, str):
        return False
    end_lexeme = _FINAL_PUNCTUATION.search(last_scalar[-_MAX_TOKEN_LENGTH:])
    assert end_lexeme
    return any(
        len(last_scalar) < LONG_STRING_LENGTH
        or last_scalar.count(closing) > last_scalar.count(opening, 0, last_scalar.rindex(closing))
        for opening, closing in CLOSING_BRACKETS.items()
        if closing in brackets and closing in end_lexeme[0]
    )


def _may_close_earlier(value: Any, schema_node: SchemaNode, open_count: int) -> bool:
    """Return whether a missing bracket may belong earlier, as in `{"a": {"x": 1, "y": 2}`.

    The model left the outermost `open_count` containers on the path to the last scalar of `value` open.
    """
    ancestors: list[tuple[dict[str, Any], SchemaNode]] = []
    in_open_array = False
    while value and isinstance(value, dict | list):
        if isinstance(value, list):
            # A dropped `],` joins `[[1],2]` into `[[12]`.
            if in_open_array:
                return True
            in_open_array = open_count > 0
            if not in_open_array:
                ancestors.clear()
            value, schema_node = value[-1], schema_node.get_item(len(value) - 1)
        else:
            key = next(reversed(value))
            if len(value) > 1 and key not in schema_node.required:
                own_score = _score_key(key, schema_node)
                if any(
                    key not in members and outer.get_member(key).types and _score_key(key, outer) >= own_score
                    for members, outer in ancestors
                ):
                    return True
            ancestors.append((value, schema_node))
            value, schema_node = value[key], schema_node.get_member(key)
        open_count -= 1
    return False


def _score_key(key: str, schema_node: SchemaNode) -> int:
    """Return 1 if `schema_node` declares `key`, -1 if it declares only other keys, and otherwise 0."""
    return 1 if key in schema_node.properties else -bool(schema_node.properties)
