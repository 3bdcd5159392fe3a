"""Conversion of history tool calls and tool results for K3's prompt, which contains no tool-call ids."""

import json
import re
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from msgspec.structs import replace

from turnwright.renderer.conversation import sort_tool_results
from turnwright.types.errors import RequestError
from turnwright.types.request import Message, ToolCall


def add_tool_names_to_results(messages: Sequence[Message]) -> list[Message]:
    """Return `messages` with tool results in call order, each with `name` set to its tool's name."""
    named: list[Message] = []
    calls: tuple[ToolCall, ...] = ()
    tools_by_id: dict[str | None, str] = {}
    result_count = 0
    for role, group in groupby(sort_tool_results(messages), lambda message: message.role):
        run = list(group)
        if role == "assistant":
            calls, result_count = run[-1].calls, 0
            tools_by_id = {call.id: call.name for call in reversed(calls)}
        if role != "tool":
            named += run
            continue
        # Ids are used only if every result in the run has a known one, since only such a run was sorted.
        matched = all(result.call_id in tools_by_id for result in run)
        for result in run:
            if matched:
                name = tools_by_id[result.call_id]
            else:
                name = result.name or _get_tool_name_by_index(calls, result_count, len(named))
            named.append(replace(result, name=name))
            result_count += 1
    return named


def _get_tool_name_by_index(calls: tuple[ToolCall, ...], call_index: int, message_index: int) -> str:
    if call_index < len(calls):
        return calls[call_index].name
    field = f"messages[{message_index}].tool_call_id"
    raise RequestError(
        f"{field} matches no tool call in the preceding assistant message. "
        "Include that tool call, or set this message's `name` to the tool's name.",
        field,
    )


_DECODER = json.JSONDecoder(strict=False)
_OBJECT_START = re.compile(r"[ \t\r\n]*\{[ \t\r\n]*")
_COLON = re.compile(r"[ \t\r\n]*:[ \t\r\n]*")
_AFTER_VALUE = re.compile(r"[ \t\r\n]*(?:(\})|,[ \t\r\n]*)")
_TYPES = {'"': "string", "{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}


class ToolCallArgument(NamedTuple):
    key: str
    type: str
    text: str


def split_arguments(source: str) -> list[ToolCallArgument] | None:
    """Return the members of the JSON object `source` in order, with duplicates, or None if invalid.

    A string is decoded. Any other value keeps its source text, so that the prompt repeats the tool call
    exactly as the model generated it. Text after the closing brace is ignored.

    `{"a": "x", "b": [1,2]}` returns ("a", "string", "x") and ("b", "array", "[1,2]").
    """
    if not source:
        return []
    object_start = _OBJECT_START.match(source)
    if object_start is None:
        return None
    if source.startswith("}", object_start.end()):
        return []
    try:
        return _parse_members(source, object_start.end())
    except ValueError, RecursionError:
        return None


def _parse_members(source: str, offset: int) -> list[ToolCallArgument] | None:
    members = []
    while source.startswith('"', offset):
        key, offset = _DECODER.raw_decode(source, offset)
        colon = _COLON.match(source, offset)
        if colon is None:
            break
        start = colon.end()
        value, offset = _DECODER.raw_decode(source, start)
        text = value if isinstance(value, str) else source[start:offset]
        members.append(ToolCallArgument(key, _TYPES.get(source[start], "number"), text))
        after = _AFTER_VALUE.match(source, offset)
        if after is None:
            break
        if after[1]:
            return members
        offset = after.end()
    return None
