"""Reads arguments in the nested-element format, where each tag name is a key.

`<ids><item>1</item></ids>`, with the format's prefix before every tag, becomes `{"ids": [1]}`.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass, field

from msgspec.structs import replace

from turnwright.parser.arguments.json_builder import JsonBuilder
from turnwright.parser.arguments.results import FaultRecord, InvalidArguments, ValidArguments
from turnwright.parser.arguments.value_conversion import ValueWriter
from turnwright.schema.checking import CheckedSchema
from turnwright.schema.nodes import SchemaNode
from turnwright.schema.strict_json import MAX_VALUE_DEPTH, WHITESPACE
from turnwright.types.syntax import Elements

_MAX_NAME_LENGTH = 256
_LAST_TAG = re.compile(r"</?[\w-]*>?\s*\Z")
_MARKUP_AS_DATA: FaultRecord = ("marker-in-value", "reported", "markup in a value was taken as data")
_NOT_CLOSED = "an element was not closed"
# The template renders an empty element for these values.
_EMPTY_VALUES = {"array": "[]", "object": "{}", "null": "null"}


@dataclass(slots=True)
class _OpenElement:
    """An element whose closing tag has not been read yet."""

    name: str
    schema_node: SchemaNode
    start: int  # the input offset after the opening tag
    value: ValueWriter | None  # None once the element is known to have children
    key: str | None = None  # None for an array item
    is_blank: bool = True
    closing_bracket: str = "}"
    length: int = 0
    keys: set[str] = field(default_factory=set)


class ElementsReader:
    """Converts streamed elements to JSON. Inside text, a tag is data unless it names an open element."""

    def __init__(
        self, schema: CheckedSchema | None, repair: bool, form: Elements, seen: Collection[str] = ()
    ) -> None:
        self._json = JsonBuilder(schema, repair, nested=True)
        self._form = form
        self._seen = seen
        self._ambiguities: tuple[str, ...] = ()
        self._faults: tuple[FaultRecord, ...] = ()
        name = rf"(?:(?!{re.escape(form.tag_prefix[:2])})[^<>\n]){{0,{_MAX_NAME_LENGTH}}}"
        self._tag = re.compile(rf"{re.escape(form.tag_prefix)}(?:<(/?)({name})(>?))?")
        self._open_elements = [_OpenElement("", self._json.root_node, 0, None)]
        self._unread = ""
        self._offset = 0  # the input offset of the first unconsumed character
        self._whitespace: list[str] = []  # whitespace that is data only if no element follows it
        self._offsets = {0: 0, self._json.length: 0}  # maps JSON resume offsets to input offsets
        self._error: str | None = None

    def feed(self, text: str) -> str:
        """Append `text` and return the JSON that no later repair or resume can change."""
        text, final, position = self._unread + text, "", 0
        while position < len(text) and self._error is None:
            tag = self._tag.search(text, position)
            end = tag.start() if tag else _find_partial_marker(text, position, self._form.tag_prefix)
            # An unprefixed tag may be a corrupted closing tag, unless the real one follows it.
            is_closed = tag and tag[3] and tag[1] and tag[2] == self._open_elements[-1].name
            unprefixed_tag = (
                None if is_closed else _LAST_TAG.search(text, max(position, end - _MAX_NAME_LENGTH), end)
            )
            end = unprefixed_tag.start() if unprefixed_tag else end
            if is_closed and text.endswith(("<", "</"), position, end) and self._record_ambiguity("last"):
                break
            if end > position:
                final += self._read_text(text[position:end])
                position = end
            if self._error or tag is None or (not tag[3] and tag.end() == len(text)):
                break
            if not is_closed and self._is_ambiguous(text[end : tag.end() + 1]):
                break
            final += self._read_text(text[end : tag.start()]) if unprefixed_tag else ""
            # A false match may end in the start of a real tag, so consume only its first character.
            final += self._read_tag(tag[0], tag[2], bool(tag[1])) if tag[3] else self._read_text(tag[0][0])
            position = tag.end() if tag[3] else tag.start() + 1
        self._unread = text[position:] if self._error is None else ""
        return final

    def _is_ambiguous(self, markup: str) -> bool:
        """Return whether the tag prefix in `markup` stops the reader because it may be data or a tag.

        Inside text, a prefix is data only before a space or a quote, or if an earlier attempt also generated
        it.
        """
        element = self._open_elements[-1]
        in_text = element.value and not (
            element.is_blank and self._allows_children(element) and ">" in markup
        )
        if not in_text or markup.endswith(tuple(self._form.tag_prefix + character for character in " \"'`")):
            return False
        return self._record_ambiguity("prefix")

    def _record_ambiguity(self, cause: str) -> bool:
        """Record the ambiguity `cause` and return whether it stops the reader. One seen in an earlier attempt
        is data.
        """
        name = f"{'/'.join(element.name for element in self._open_elements)} {cause}"
        if name in self._seen:
            self._faults = (_MARKUP_AS_DATA,)
        else:
            self._error, self._ambiguities = "its markup has two readings", (name,)
        return name not in self._seen

    def _allows_children(self, element: _OpenElement) -> bool:
        return element.value is None or element.schema_node.types != {"string"}

    def flush(self) -> str:
        """Consume a buffered partial tag as text and return its JSON. Used for input kept by a resume."""
        unread, self._unread = self._unread, ""
        return (self._read_text(unread) if unread else "") + self._json.flush()

    def finish(self, closed: bool) -> ValidArguments | InvalidArguments:
        """Return the validation result. Open elements are repaired only if the model `closed` the call."""
        closed |= len(self._open_elements) == 1 and self._open_elements[0].length > 0
        error = self._error or (None if closed else "the call was not closed")
        if self._unread or self._open_elements[-1].value:
            error = error or _NOT_CLOSED
        # A closing tag added by repair is not in the input, so the resume offset must precede it.
        unrepaired = self._json.finish(error or _NOT_CLOSED) if len(self._open_elements) > 1 else None
        result = self._json.finish(error, self._open_elements[-1].closing_bracket)
        if isinstance(result, ValidArguments):
            return replace(result, faults=result.faults + self._faults)
        invalid = unrepaired if isinstance(unrepaired, InvalidArguments) else result
        kind = "marker-in-value" if self._ambiguities else invalid.kind
        ambiguities = self._ambiguities or invalid.ambiguities
        return replace(
            invalid, kind=kind, keep_length=self._offsets[invalid.keep_length], ambiguities=ambiguities
        )

    def finish_as_invalid(self) -> InvalidArguments:
        """Return an invalid result for a call whose markup after the arguments is malformed."""
        self._error = self._error or "the call was not closed"
        result = self.finish(closed=False)
        assert isinstance(result, InvalidArguments)
        return result

    def _read_text(self, text: str) -> str:
        element = self._open_elements[-1]
        self._offset += len(text)
        if element.is_blank and text.strip(WHITESPACE):
            element.is_blank = False
            if element.value is None:
                self._error = self._error or "text stands between the elements"
            elif text.startswith(">") and not self._whitespace and self._record_ambiguity("first"):
                return ""
            text = "".join(self._whitespace) + text
            self._whitespace.clear()
        if element.value is None:
            return ""
        if element.is_blank:
            self._whitespace.append(text)
            return ""
        final = self._json.write(element.value.feed(text))
        self._offsets[self._json.length] = self._offset
        if text.endswith(" "):
            self._offsets[self._json.length - 1] = self._offset - 1
        return final

    def _read_tag(self, raw_text: str, name: str, is_closing: bool) -> str:
        element = self._open_elements[-1]
        if is_closing and name == element.name and len(self._open_elements) > 1:
            return self._close_element(element, self._offset + len(raw_text))
        takes_elements = element.is_blank and self._allows_children(element)
        closes_outer = is_closing and any(name == outer.name for outer in self._open_elements[1:])
        # If either tag were data, a later closing tag would end this element and merge two elements.
        if closes_outer or (name == element.name and not takes_elements):
            self._error = _NOT_CLOSED
            return ""
        if is_closing or not takes_elements or len(self._open_elements) > MAX_VALUE_DEPTH:
            return self._read_text(raw_text)
        self._offset += len(raw_text)
        return self._open_child(element, name)

    def _open_child(self, parent: _OpenElement, name: str) -> str:
        final = ""
        self._whitespace.clear()
        if parent.value:
            is_item = name == self._form.item and name not in parent.schema_node.properties
            is_array = is_item and parent.schema_node.types & {"object", "array"} != {"object"}
            parent.value, parent.closing_bracket = None, "]" if is_array else "}"
            final = self._json.write("[" if is_array else "{")
            self._offsets[self._json.length] = parent.start
        if parent.closing_bracket == "]" and name != self._form.item:
            self._error = "an array holds an element that is not an item"
            return final
        key = (
            None
            if parent.closing_bracket == "]"
            else self._json.resolve_key(name, parent.schema_node, parent.keys)
        )
        schema_node = (
            parent.schema_node.get_item(parent.length)
            if key is None
            else parent.schema_node.get_declared_member(key)
        )
        final += self._json.start_entry(parent.length, key)
        parent.length += 1
        self._open_elements.append(
            _OpenElement(name, schema_node, self._offset, self._json.create_value_writer(schema_node), key)
        )
        return final

    def _close_element(self, element: _OpenElement, end: int) -> str:
        self._open_elements.pop()
        empty = [text for name, text in _EMPTY_VALUES.items() if name in element.schema_node.types]
        if element.value is None:
            final = self._json.end_value(element.closing_bracket)
        elif element.is_blank and empty and "string" not in element.schema_node.types:
            final = self._json.end_value(empty[0])
        else:
            parent = self._open_elements[-1]
            final = self._json.write(element.value.feed("".join(self._whitespace)))
            final += self._json.end_unquoted_value(element.value, parent.schema_node, element.key)
        self._whitespace.clear()
        self._offsets.setdefault(self._json.length - 1, self._offset)
        self._offsets[self._json.length] = self._offset = end
        return final


def _find_partial_marker(text: str, position: int, marker: str) -> int:
    """Return the offset of a suffix of `text` that may begin a tag, or `len(text)` if there is none."""
    start = text.find(marker[0], max(position, len(text) - len(marker) + 1))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return len(text) if start < 0 else start
