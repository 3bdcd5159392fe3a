"""Validates a JSON object incrementally, and releases the prefix that no repair or resume can change.

A quote may be an unescaped part of a string, and a number or bracket may be the start of something else. A
value is therefore released only after the following text confirms it, with an expected key or enough valid
JSON. `{"a": "x"` releases nothing. After `, "b":` follows, everything before the comma is released.

At the first error the validator stops, and the remainder is validated when the arguments are complete.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec import Struct

from turnwright.parser.arguments.json.lenient_parsing import (
    CLOSING_BRACKETS,
    escape_control_characters,
    find_valid_string_end,
    read_string,
)
from turnwright.parser.arguments.json.syntax_repair import LONG_STRING_LENGTH
from turnwright.parser.arguments.json.validation import is_final
from turnwright.parser.arguments.results import Repair
from turnwright.schema.nodes import UNCONSTRAINED, SchemaNode
from turnwright.schema.strict_json import MAX_VALUE_DEPTH
from turnwright.types.partial_json import OpenArray, OpenObject, PartialJsonState

# A string starts to stream at this length. This much valid JSON also confirms the values before it.
CONFIRMING_CHARACTERS = LONG_STRING_LENGTH
# Streamed text cannot be retracted, so a string with a `maxLength` streams only if it is at least this.
MIN_STREAMABLE_MAX_LENGTH = 32_768

_MAX_ESCAPE_LENGTH = len(r"\ud83d\ude80")
_MAX_SCALAR_LENGTH = 512
_LOWER_BOUNDS = ("minItems", "minProperties", "dependentRequired")
_ESCAPE = r'\\["\\/bfnrt]|\\u(?i:d[89ab][0-9a-f]{2}(?-i:\\u)d[c-f][0-9a-f]{2}|(?!d[89a-f])[0-9a-f]{4})'
_VALID_TEXT = re.compile(rf'(?:[^"\\\x00-\x1f\ud800-\udfff]++|{_ESCAPE})*+')
_TEXT_WITH_CONTROLS = re.compile(rf'(?:[^"\\\ud800-\udfff]++|{_ESCAPE})*+')
_SPACE = re.compile(r"[ \t\n\r]*")
_SCALAR = re.compile(r"[^ \t\n\r,}\]]*")
_NAME = re.compile(r"[\w$@./-]{1,64}")


@dataclass(slots=True)
class _OpenContainer:
    """An object or array whose closing bracket has not been read yet."""

    parent: _OpenContainer | None
    parent_length: int  # the parent's entry count, including this container
    schema_node: SchemaNode
    closing_bracket: str
    first_chunk: int
    buffered: bool  # validated and released only when complete
    keys: dict[str, None] = field(default_factory=dict)
    length: int = 0


class ResumePoint(Struct, frozen=True):
    """A position from which the model can regenerate the remaining arguments."""

    offset: int = 0  # in the input
    chunk_count: int = 0  # the number of output chunks before it
    container: _OpenContainer | None = None
    length: int = 0
    in_string: bool = False

    def get_partial_state(self) -> PartialJsonState:
        """Return the open containers and string state at this point, for building a resume grammar."""
        containers: list[OpenObject | OpenArray] = []
        container, length = self.container, self.length
        while container:
            schema = container.schema_node.schema
            is_object = container.closing_bracket == "}"
            containers.append(
                OpenObject(schema, (*container.keys,)[:length]) if is_object else OpenArray(schema, length)
            )
            length, container = container.parent_length, container.parent
        return PartialJsonState(tuple(reversed(containers)), self.in_string)

    def list_missing_keys(self) -> tuple[str, ...]:
        """Return the required keys that the innermost object does not have at this point."""
        if self.container is None or self.container.closing_bracket != "}":
            return ()
        kept = {*(*self.container.keys,)[: self.length]}
        return tuple(key for key in self.container.schema_node.required if key not in kept)


class JsonStreamValidator:
    """A state machine whose states read from an offset and return the next offset, or None to wait."""

    def __init__(self, schema_node: SchemaNode, repair: bool, nested: bool = True) -> None:
        """Initialize the validator. Without `nested`, resume points lie only in the root object and its
        strings.
        """
        self._repair = repair
        self._nested = nested
        self._state: Callable[[str, int], int | None] | None = self._read_root
        self._unread = ""
        self._offset = 0  # the input offset of the first unread character
        self._chunks: list[str] = []
        self._released = 0
        self._repairs: dict[Repair, int] = {}

        self._container: _OpenContainer | None = None
        self._schema_node = schema_node  # the schema of the next value
        self._first_chunk = 0  # the index of the open string's first chunk
        self._line_feed_count = 0  # raw line feeds in the open string
        self._is_key = False
        self._streams_from: int | None = None
        self.streaming = False

        self._final = ResumePoint()
        self._after_value = ResumePoint()
        self._unconfirmed = ResumePoint()  # becomes final after `CONFIRMING_CHARACTERS` more
        # The input before this point is valid, provided that the complete text is well formed.
        self.last_valid_point = ResumePoint()

    def feed(self, text: str) -> str:
        """Append `text` and return the JSON that has become final."""
        if self.streaming and not self._unread and _VALID_TEXT.fullmatch(text) and text[-1:] != " ":
            self._chunks.append(text)
            self._released += 1
            self._offset += len(text)
            return text
        if self._state is None:
            return ""
        text = self._unread + text
        position = 0
        while position < len(text) and self._state is not None:
            following = self._state(text, position)
            if following is None:
                break
            position = following
        self._unread = text[position:]
        self._offset += position
        return self._release_chunks()

    def flush(self) -> str:
        """Release and return the values read so far, which the caller knows to be complete."""
        if self._state == self._read_scalar:
            self._end_scalar(self._unread, len(self._unread))
            self._offset += len(self._unread)
            self._unread = ""
        elif self.streaming and self._unread == " ":
            self._chunks.append(" ")
            self._offset, self._unread = self._offset + 1, ""
        self._confirm_point(self._after_value)
        return self._release_chunks()

    @property
    def final_point(self) -> ResumePoint:
        """The resume point before which all text has been released."""
        return self._create_resume_point(0, in_string=True) if self.streaming else self._final

    def get_point_in_string(self) -> ResumePoint | None:
        """Return the resume point after the text read so far, if that ends in an unconstrained string."""
        is_in_string = self._state == self._read_string and self._streams_from is not None
        return self._create_resume_point(0, in_string=True) if is_in_string else None

    def get_released_text(self) -> tuple[str, tuple[Repair, ...]]:
        offset = self.final_point.offset
        repairs = tuple(repair for repair, repair_offset in self._repairs.items() if repair_offset < offset)
        return "".join(self._chunks[: self._released]), repairs

    def _release_chunks(self) -> str:
        start, self._released = (
            self._released,
            len(self._chunks) if self.streaming else self._final.chunk_count,
        )
        return "".join(self._chunks[start : self._released])

    def _create_resume_point(self, position: int, in_string: bool = False) -> ResumePoint:
        length = self._container.length if self._container else 0
        return ResumePoint(self._offset + position, len(self._chunks), self._container, length, in_string)

    def _confirm_point(self, point: ResumePoint) -> None:
        if point.offset > self._final.offset:
            self._final = point

    def _stop_scanning(self, position: int) -> int:
        self._state = None
        return position

    def _skip_whitespace(self, text: str, position: int) -> int:
        end = _find_match_end(_SPACE, text, position)
        if self._container:
            self._chunks.append(text[position:end])
        return end

    def _read_root(self, text: str, position: int) -> int:
        if text[position] in " \t\n\r":
            return self._skip_whitespace(text, position)
        return self._open_container("{", position) if text[position] == "{" else self._stop_scanning(position)

    def _read_entry(self, text: str, position: int) -> int:
        """Read the start of a member or item at `position` in `text`, after an opening bracket or a comma."""
        container = self._container
        assert container
        character = text[position]
        if character in " \t\n\r":
            return self._skip_whitespace(text, position)
        if character == container.closing_bracket and not container.length:
            return self._close_container(container, position)
        container.length += 1
        if container.closing_bracket == "}":
            return (
                self._open_string(position, is_key=True)
                if character == '"'
                else self._stop_scanning(position)
            )
        self._schema_node = (
            UNCONSTRAINED if container.buffered else container.schema_node.get_item(container.length - 1)
        )
        return self._read_value(text, position)

    def _read_colon(self, text: str, position: int) -> int:
        container = self._container
        assert container
        if text[position] in " \t\n\r":
            return self._skip_whitespace(text, position)
        if text[position] != ":":
            return self._stop_scanning(position)
        if not container.buffered and _is_expected_key(
            container, next(reversed(container.keys)), self._schema_node
        ):
            self._confirm_point(self._after_value)
        self._chunks.append(":")
        self._state = self._read_value
        return position + 1

    def _read_value(self, text: str, position: int) -> int:
        character = text[position]
        if character in " \t\n\r":
            return self._skip_whitespace(text, position)
        if self._offset + position >= self._unconfirmed.offset + CONFIRMING_CHARACTERS:
            self._confirm_point(self._unconfirmed)
            self._unconfirmed = self._after_value
        if character == '"':
            return self._open_string(position, is_key=False)
        if character in CLOSING_BRACKETS:
            return self._open_container(character, position)
        self._state = self._read_scalar
        return position

    def _read_separator(self, text: str, position: int) -> int:
        container = self._container
        assert container
        character = text[position]
        if character in " \t\n\r":
            return self._skip_whitespace(text, position)
        if character == container.closing_bracket:
            return self._close_container(container, position)
        if character != ",":
            return self._stop_scanning(position)
        self._chunks.append(",")
        self._state = self._read_entry
        return position + 1

    def _read_scalar(self, text: str, position: int) -> int | None:
        end = _find_match_end(_SCALAR, text, position)
        if end - position > _MAX_SCALAR_LENGTH:
            return self._stop_scanning(position)
        return self._end_scalar(text[position:end], end) if end < len(text) else None

    def _end_scalar(self, raw_text: str, end: int) -> int:
        self._chunks.append(raw_text)
        return (
            self._end_value(end)
            if is_final(raw_text, self._schema_node, self._repair)
            else self._stop_scanning(end)
        )

    def _open_container(self, bracket: str, position: int) -> int:
        parent = self._container
        depth, ancestor = 1, parent
        while ancestor:
            depth, ancestor = depth + 1, ancestor.parent
        if depth > MAX_VALUE_DEPTH:
            return self._stop_scanning(position)
        buffered = not self._schema_node.is_incrementally_validatable("object" if bracket == "{" else "array")
        buffered = buffered or (parent is not None and (parent.buffered or not self._nested))
        parent_length = parent.length if parent else 0
        self._container = _OpenContainer(
            parent, parent_length, self._schema_node, CLOSING_BRACKETS[bracket], len(self._chunks), buffered
        )
        self._chunks.append(bracket)
        if not buffered:
            self.last_valid_point = self._create_resume_point(position + 1)
        self._state = self._read_entry
        return position + 1

    def _close_container(self, container: _OpenContainer, position: int) -> int:
        self._chunks.append(container.closing_bracket)
        if container.parent is None or not self._is_complete(container):
            return self._stop_scanning(position)
        self._container = container.parent
        return self._end_value(position + 1)

    def _is_complete(self, container: _OpenContainer) -> bool:
        schema_node = container.schema_node
        json_type = "object" if container.closing_bracket == "}" else "array"
        if container.buffered or any(
            schema_node.list_keyword_values(json_type, keyword) for keyword in _LOWER_BOUNDS
        ):
            return self._is_final_value(schema_node, container.first_chunk)
        return json_type == "array" or all(key in container.keys for key in schema_node.required)

    def _open_string(self, position: int, is_key: bool) -> int:
        assert self._container
        self._is_key, self._line_feed_count = is_key, 0
        threshold = (
            None if is_key or self._container.buffered else _get_streaming_threshold(self._schema_node)
        )
        self._streams_from = None if threshold is None else self._offset + position + threshold
        self._first_chunk = len(self._chunks)
        self._chunks.append('"')
        self._state = self._read_string
        return position + 1

    def _read_string(self, text: str, position: int) -> int | None:
        end = self._find_text_end(text, position)
        streams = self._streams_from is not None and self._offset + end > self._streams_from
        if streams and end > position and text[end - 1 : end + 1] in (" ", ' "'):
            # A trailing space may precede the next key, if the string's closing quote is missing.
            if end - 1 > position:
                end -= 1
            elif end == len(text):
                return None
            else:
                self._final, self._streams_from = self._create_resume_point(position, in_string=True), None
        if end > position:
            raw_text = text[position:end]
            self._chunks.append(escape_control_characters(raw_text))
            if len(self._chunks[-1]) > len(raw_text):
                self._line_feed_count += raw_text.count("\n")
                self._repairs.setdefault("raw-control", self._offset + position)
        elif text[position] == "\\" and len(text) - position < _MAX_ESCAPE_LENGTH:
            return None
        else:
            if self.streaming:
                self._final, self.streaming = self._create_resume_point(position, in_string=True), False
            return self._close_string(position) if text[position] == '"' else self._stop_scanning(position)
        self.streaming = self._streams_from is not None and self._offset + end >= self._streams_from
        return end

    def _find_text_end(self, text: str, position: int) -> int:
        """Return the offset of the next quote in `text` from `position`, or of the next character that is
        invalid in a string.
        """
        if not self._repair:
            return _find_match_end(_VALID_TEXT, text, position)
        end = _TEXT_WITH_CONTROLS.match(text, position, position + CONFIRMING_CHARACTERS)
        assert end
        # The C parser is several times faster, which matters when a long string arrives in one chunk.
        if end.end() + _MAX_ESCAPE_LENGTH > position + CONFIRMING_CHARACTERS:
            return find_valid_string_end(text, position) or _find_match_end(
                _TEXT_WITH_CONTROLS, text, position
            )
        return end.end()

    def _close_string(self, position: int) -> int:
        container = self._container
        assert container
        self._chunks.append('"')
        # In indented JSON a single raw line feed may be misplaced, which `repair_syntax` decides.
        if (
            self._line_feed_count == 1
            and self._chunks[1][:1] == "\n"
            and self._final.chunk_count <= self._first_chunk
        ):
            return self._stop_scanning(position)
        if not self._is_key:
            is_valid_string = self._schema_node.accepts_any_string or self._is_final_value(
                self._schema_node, self._first_chunk
            )
            return self._end_value(position + 1) if is_valid_string else self._stop_scanning(position)
        key = read_string("".join(self._chunks[self._first_chunk :]), 0)
        if key is None or key[0] in container.keys:
            return self._stop_scanning(position)
        # Only the complete object shows whether the declared key is absent, and so replaces this one.
        if self._repair and container.schema_node.resolve_key(key[0], container.keys) != key[0]:
            return self._stop_scanning(position)
        container.keys[key[0]] = None
        self._schema_node = UNCONSTRAINED if container.buffered else container.schema_node.get_member(key[0])
        self._state = self._read_colon
        return position + 1

    def _is_final_value(self, schema_node: SchemaNode, first_chunk: int) -> bool:
        return schema_node.is_unconstrained or is_final(
            "".join(self._chunks[first_chunk:]), schema_node, self._repair
        )

    def _end_value(self, end: int) -> int:
        assert self._container
        if not self._container.buffered:
            self.last_valid_point = self._after_value = self._create_resume_point(end)
        self._state = self._read_separator
        return end


def _find_match_end(pattern: re.Pattern[str], text: str, position: int) -> int:
    found = pattern.match(text, position)
    return found.end() if found else position


def _is_expected_key(container: _OpenContainer, key: str, member: SchemaNode) -> bool:
    """Return whether `key` belongs to `container`, and cannot be its parent's after a missing bracket."""
    parent = container.parent
    if parent and key in parent.schema_node.properties and key not in parent.keys:
        return False
    if container.schema_node.properties:
        return key in container.schema_node.properties
    return bool(member.types) and _NAME.fullmatch(key) is not None


def _get_streaming_threshold(schema_node: SchemaNode) -> int | None:
    """Return the length at which a string of `schema_node` starts to stream, or None if it must be complete
    to validate.
    """
    if not schema_node.is_incrementally_validatable("string") or any(
        max_length < MIN_STREAMABLE_MAX_LENGTH
        for max_length in schema_node.list_keyword_values("string", "maxLength")
    ):
        return None
    min_length: int = max(schema_node.list_keyword_values("string", "minLength"), default=0)
    return max(CONFIRMING_CHARACTERS, min_length * _MAX_ESCAPE_LENGTH)
