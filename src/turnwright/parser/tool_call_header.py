"""Reads the tool name from a start marker, a JSON envelope or a harmony message header."""

import re
from collections.abc import Collection
from typing import Literal

import msgspec
from msgspec.structs import replace

from turnwright.parser.compiled_syntax import CompiledSyntax
from turnwright.parser.detokenizer import Detokenizer
from turnwright.parser.lexer import Lexeme, Symbol
from turnwright.parser.recovery.markers import (
    get_markup_only_regex,
)
from turnwright.types.syntax import MessageHeader

_PLAUSIBLE_NAME = re.compile(r"\w[\w.:/-]*(?<![.:])")
_NAMESPACE_SEPARATOR = re.compile(r"__|[.:/]")
_WORD_SEPARATOR = re.compile(r"[-_.:/ ]")


class _ToolCallEnvelope(msgspec.Struct, forbid_unknown_fields=True):
    """A tool call as one JSON object. Unknown fields are rejected, because they may contain arguments."""

    name: str
    id: str | int | None = None
    type: Literal["function", "tool_call", "tool_use", None] = None
    arguments: msgspec.Raw = msgspec.Raw()
    parameters: msgspec.Raw = msgspec.Raw()


def read_envelope(text: str) -> tuple[str | None, str]:
    """Return the tool name and raw arguments of the JSON object `text`. The name is None if it is invalid."""
    try:
        envelope = msgspec.json.decode(text, type=_ToolCallEnvelope)
    except msgspec.DecodeError, RecursionError:
        return None, ""
    name = envelope.name if _PLAUSIBLE_NAME.fullmatch(envelope.name) else None
    return name, bytes(envelope.arguments or envelope.parameters).decode()


def match_tool_name(name: str, tools: Collection[str]) -> str | None:
    """Return the only one of `tools` that equals `name` but for case, separators or a missing namespace."""
    if name in tools:
        return name
    normalized = _normalize_name(name)
    matches = [tool for tool in tools if _normalize_name(tool) == normalized] or [
        tool for tool in tools if _normalize_name(_NAMESPACE_SEPARATOR.split(tool)[-1]) == normalized
    ]
    return matches[0] if normalized and len(matches) == 1 else None


def _normalize_name(name: str) -> str:
    return _WORD_SEPARATOR.sub("", name).casefold()


def read_tool_name(start_marker: Lexeme, tools: Collection[str], compiled: CompiledSyntax) -> str | None:
    """Return the tool name in a start marker, or None if the marker may be ordinary text or corrupted.

    If `tools` has `read_file`, the undeclared name `search` is returned unchanged, but `ad_file` returns
    None.
    """
    name = compiled.unescape_name(start_marker.slots["name"].strip())
    if (
        start_marker.slots.get("name_again", start_marker.slots["name"]).strip()
        != start_marker.slots["name"].strip()
    ):
        return None
    if name in tools:
        return name
    # The name's last token may be swapped with the following marker, and then parses as an id.
    if any(
        tool.startswith(name) and tool in compiled.detokenizer.remove_placeholders(start_marker.text)
        for tool in tools
    ):
        return None
    is_index_missing = "index" not in start_marker.slots and "{index}" in compiled.syntax.call.open
    follows_a_word = f" {name}" in start_marker.text and not compiled.syntax.call.open.startswith("{name}")
    if follows_a_word or (
        start_marker.tolerated and (is_index_missing or not compiled.has_structural_marker(start_marker.text))
    ):
        return None
    # The remainder of a corrupted `functions.` prefix must not be accepted as the name.
    namespace = re.search(r"(\w+)\.{name}", compiled.syntax.call.open)
    if namespace and start_marker.tolerated and set(re.split("[._]", name)[0]) <= set(namespace[1]):
        return None
    if match_tool_name(name, tools):
        return name
    is_corrupted = any(_is_corrupted_name(name, tool, compiled) for tool in tools)
    return name if _PLAUSIBLE_NAME.fullmatch(name) and not is_corrupted else None


def _is_corrupted_name(name: str, tool: str, compiled: CompiledSyntax) -> bool:
    """Return whether `name` looks like `tool` with a token dropped, duplicated or moved.

    For `read_file`, this is true of `ad_file`, `read.read_file` and `read_file0`, but not of `read_files`.
    """
    if name in tool:
        return not re.search(rf"(?<![a-z]){re.escape(name)}(?![a-z])", tool)
    before, found, after = (part.strip(".") for part in name.partition(tool))
    if not found:
        return len(name) == len(tool) and name in tool * 2
    is_joined = re.search(rf"[a-z\d]{re.escape(tool)}|{re.escape(tool)}(?!s\b)[a-z\d]", name)
    repeats = (before and tool.startswith(before)) or (after[1:] and after in tool)
    return bool(
        is_joined
        or repeats
        or ("_" not in before + after and get_markup_only_regex(compiled).fullmatch(before + after))
    )


def has_malformed_type(start_marker: Lexeme, compiled: CompiledSyntax) -> bool:
    """Return whether the type word in an argument's `start_marker`, such as `stringls`, may include the start
    of its value.
    """
    known, word = (
        compiled.tagged.type_words.values() if compiled.tagged else (),
        start_marker.slots.get("type", ""),
    )
    return word not in known and any(other in word or word in other for other in known)


def read_message_header(lexeme: Lexeme, header: MessageHeader, detokenizer: Detokenizer) -> Lexeme:
    """Convert the harmony header `lexeme` to the equivalent start marker, or to FRAGMENT if it is malformed.

    `<|channel|>analysis to=run code<|message|>` starts a call to `run`, and is marked as tolerated.
    """
    fields = (
        detokenizer.expand_placeholders(lexeme.text)
        .strip()
        .removeprefix(header.start)
        .removesuffix(header.end)
    )
    channel, recipient, content_type = map(re.escape, (header.channel, header.recipient, header.content_type))
    field = re.compile(
        rf"\s*{channel}\s*(?P<channel>\w+)|\s*{recipient}(?P<recipient>[\w.:/-]+)"
        rf"|(?:\s*{content_type}\s*|\s+)(?P<type>[a-zA-Z]\w*)"
    )
    found: dict[str | None, list[str]] = {"channel": [], "recipient": [], "type": []}
    position = 0
    while match := field.match(fields, position):
        found[match.lastgroup].append(match[match.lastindex or 0])
        position = match.end()
    recipients = {name for name in found["recipient"] if name != header.role}
    channels = found["channel"][-1:]
    # On the tool call channel, only a tool call has a content type.
    is_recipient_missing = not recipients and found["type"] and channels == [header.call_channel]
    if (
        fields[position:].strip()
        or len(recipients) > 1
        or is_recipient_missing
        or not (recipients or channels)
    ):
        return replace(lexeme, symbol=Symbol.FRAGMENT)
    if not recipients:
        symbol = Symbol.THINK_OPEN if channels == [header.reasoning_channel] else Symbol.CONTENT_OPEN
        return replace(lexeme, symbol=symbol, tolerated=len(found["channel"]) > 1)
    name = recipients.pop()
    is_standard = name.startswith(header.namespace) and found["channel"] == [header.call_channel]
    slots = {"name": name.removeprefix(header.namespace)}
    return replace(lexeme, symbol=Symbol.CALL_OPEN, slots=slots, tolerated=not is_standard)
