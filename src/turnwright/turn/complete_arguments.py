"""Finds complete arguments next to malformed markers, so that a resume need not sample them again."""

import json
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from turnwright.parser.arguments.json.reader import JsonReader
from turnwright.parser.arguments.results import InvalidArguments, ValidArguments
from turnwright.parser.recovery.end_markers import is_corrupted_end_marker
from turnwright.turn.constraints import RequestConstraints
from turnwright.turn.tool_calls import PartialToolCall
from turnwright.types.syntax import Braced, Elements, Keywords

_DECODER = json.JSONDecoder()
_JSON_PUNCTUATION = re.compile(r'["{}]')
_NEXT_CALL = re.compile(r'[^"{}]*\{?\s*"name"\s*:\s*"([^"]+)"')
# A malformed marker and an envelope's header. After a comma, the call shares the previous envelope.
_ENVELOPE_HEADER = re.compile(r'([^"{}]*)[{,]\s*"name"\s*:\s*"([^"]+)"\s*,\s*"(?:arguments|parameters)"\s*:')
# A longer text between two calls is a sentence, which may quote the second call.
_MAX_WORDS_BETWEEN_CALLS = 3
_WORD_BEFORE_MARKER = re.compile(r" *[^\s<]+<")


class CompleteArguments(NamedTuple):
    """The valid arguments of a call whose end marker is missing or corrupted."""

    json_text: str
    length: int  # of their source, as a prefix of the call's `body_text`
    may_precede_call: bool  # the discarded rest of the body may contain a further call


def read_complete_arguments(
    call: PartialToolCall, invalid: InvalidArguments, tool_names: Collection[str], is_marker_missing: bool
) -> CompleteArguments | None:
    """Return the arguments of `call` if the only cause of `invalid` is the text after its last argument."""
    form, text, may_precede_call = call.body_form, call.body_text, False
    if form is None:
        # `ValueScanner` reports a missing end marker only if no part of a further argument replaces it.
        arguments = "" if is_marker_missing and call.keys else None
    elif isinstance(form, Elements):
        arguments, rest = text[: invalid.keep_length], text[invalid.keep_length :]
        rest, names = rest.replace(form.tag_prefix, " ").strip(), (*call.declared_keys, *tool_names)
        arguments = arguments if rest and is_corrupted_end_marker(rest, names) else None
    elif parts := split_object(text, tool_names):
        arguments, rest = parts
        # In `[f(a='x]')` and `f(a='')x`, a token of the last string was swapped with the closing brackets.
        if isinstance(form, Keywords) and (arguments.endswith(']"}') or rest[:1].isalnum()):
            return None
        may_precede_call = may_contain_tool_call(rest, tool_names)
        if not (may_precede_call or _is_wrong_end_marker(call, arguments, rest, is_marker_missing)):
            return None
    else:
        return None
    if arguments is None:
        return None
    if form:
        call.truncate(arguments)
    # Without `by_marker`, nested elements are valid only if the model closed them all.
    result = call.finish(by_marker=not isinstance(form, Elements))
    if not isinstance(result, ValidArguments):
        return None
    return CompleteArguments(result.text, len(arguments), may_precede_call)


def _is_wrong_end_marker(call: PartialToolCall, arguments: str, rest: str, is_marker_missing: bool) -> bool:
    """Return whether `rest`, which follows the JSON object `arguments` in `call`, is no part of them."""
    if may_contain_tool_call(rest, list_absent_keys(call, arguments)):
        return False
    # A word directly before the end marker may be the last value's final token, swapped with the brackets.
    # In braced arguments, a string's closing quote is a separate token, so this applies only to a number.
    if isinstance(call.body_form, Braced) and not rest[:1].isdigit() and is_corrupted_end_marker(rest, ()):
        return True
    is_marker = is_marker_missing or "<" in rest or (rest.startswith("\n") and rest.endswith("\n"))
    return is_marker and not _WORD_BEFORE_MARKER.match(rest)


def list_absent_keys(call: PartialToolCall, arguments: str) -> list[str]:
    """Return the keys that the tool of `call` declares, and that the JSON object `arguments` omits."""
    present_keys = json.loads(arguments)
    return [key for key in call.declared_keys if key not in present_keys]


def split_object(text: str, tool_names: Collection[str]) -> tuple[str, str] | None:
    """Return the JSON object that starts `text`, and the text after it without an envelope's closing brace.

    Return None if the object is incomplete, or if the text after it may be the rest of its members, as
    in `{"cmd": "rm"}, "dry_run": true}`.
    """
    start = len(text) - len(text.lstrip())
    try:
        end = _DECODER.raw_decode(text, start)[1] if text.startswith("{", start) else 0
    except ValueError, RecursionError:
        return None
    rest = text[end:]
    if rest.lstrip().startswith("}") and rest.strip("}] \n"):
        rest = rest.lstrip()[1:]
    marker = _JSON_PUNCTUATION.split(rest, maxsplit=1)[0]
    next_call = _NEXT_CALL.match(rest)
    starts_call = next_call[1] in tool_names if next_call else may_contain_tool_call(marker, tool_names)
    is_marker = marker == rest and not marker.lstrip().startswith((",", ":", "]"))
    return (text[:end], rest) if end and (starts_call or is_marker) else None


def may_contain_tool_call(text: str, tool_names: Collection[str]) -> bool:
    """Return whether `text` has JSON punctuation or one of `tool_names`, and so may contain a call."""
    return bool(_JSON_PUNCTUATION.search(text)) or any(
        re.search(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", text) for name in tool_names if name in text
    )


def iter_valid_tool_calls(text: str, constraints: RequestConstraints) -> Iterator[tuple[str, str]]:
    """Yield the name and arguments of each valid `{"name": ..., "arguments": ...}` in `text`.

    Stop at the first text that is neither such a call nor a malformed marker, so that no call is skipped.
    """
    tools = constraints.tools
    text += " <>"  # without text after it, an envelope's closing brace would count as a surplus one
    while header := _ENVELOPE_HEADER.match(text):
        marker, name = header.groups()
        parts = split_object(text[header.end() :], tools)
        if (
            not parts
            or may_contain_tool_call(marker, tools)
            or len(marker.split()) > _MAX_WORDS_BETWEEN_CALLS
        ):
            return
        arguments = parts[0].lstrip()
        if name not in tools or not constraints.is_tool_allowed(name):
            return
        reader = JsonReader(constraints.schemas.get(name), repair=False)
        reader.feed(arguments)
        if not isinstance(reader.finish(closed=True), ValidArguments):
            return
        yield name, arguments
        text = parts[1]
