"""An incremental lexer that splits placeholder text into markers and text."""

import io
import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Literal

from msgspec import Struct, field

from turnwright.parser.detokenizer import END_OF_TURN, PLACEHOLDERS
from turnwright.parser.patterns import MAX_WHITESPACE_LENGTH, MarkerPattern, collect_first_characters


class Symbol(Enum):
    """The kinds of lexeme, which are the input symbols of the parser's state machine."""

    TEXT = auto()
    SPACE = auto()
    STOP = auto()  # the model ended its turn
    TRUNCATED = auto()  # the output was truncated, for example by the token limit
    # A syntax's markers.
    THINK_OPEN = auto()
    THINK_CLOSE = auto()
    CONTENT_OPEN = auto()
    CONTENT_CLOSE = auto()
    MESSAGE_END = auto()
    SECTION_OPEN = auto()
    SECTION_CLOSE = auto()
    CALL_OPEN = auto()
    CALL_CLOSE = auto()
    ENVELOPE_OPEN = auto()
    BODY_OPEN = auto()
    ARGUMENT_OPEN = auto()
    ARGUMENT_CLOSE = auto()
    QUOTE = auto()  # of a string in a literal format
    ESCAPE = auto()  # in such a string
    HEADER = auto()  # a harmony message header, before its fields are parsed
    FRAGMENT = auto()  # a partial marker, or another family's marker
    # Symbols that are assigned after the context has been examined.
    UNEXPECTED_THINK_TAG = auto()
    LEFTOVER_MARKUP = auto()  # markup that is no part of a call, and is dropped
    MISSING_END_MARKER = auto()  # a value or a call ended without its end marker
    BRACKETS = auto()  # the final brackets of a JSON body with unbalanced quotes
    AMBIGUITY = auto()  # markup in a value, which may be data or an error
    MARKUP_AS_DATA = auto()  # the same markup, after a retry repeated it
    MALFORMED_CALL = auto()
    SPECULATIVE_START = auto()  # a possibly quoted call starts, and is parsed speculatively
    REPARSE = auto()  # speculative calls were confirmed, and the lexer is back at their start
    AS_CONTENT = auto()  # apparent markup is part of the content
    AS_REASONING = auto()  # apparent markup is part of the reasoning

    __hash__ = object.__hash__  # `Enum.__hash__` is Python code, and would run on every lookup


CALL_START_SYMBOLS = (Symbol.SECTION_OPEN, Symbol.CALL_OPEN, Symbol.ENVELOPE_OPEN)
# What a marker's lookahead matched: an argument, a call, the end of the turn, or other text. "answer"
# identifies a call's end marker that also ends the content.
Follower = Literal["", "argument", "call", "end", "text", "answer"]


@dataclass(frozen=True)
class Marker:
    """A pattern that the lexer matches, with the attributes of the resulting lexeme."""

    symbol: Symbol
    pattern: MarkerPattern
    padding: str = ""  # trailing whitespace, which is skipped if present
    tolerated: bool = False  # a variant that the template does not render
    follower: Follower = ""
    is_punctuation: bool = False  # such as `}`, which also occurs in arguments

    @cached_property
    def full(self) -> re.Pattern[str]:
        return re.compile(self.pattern.full)

    @cached_property
    def partial(self) -> re.Pattern[str]:
        return re.compile(self.pattern.partial)


class Lexeme(Struct, frozen=True):
    """A matched marker, or the text between two markers."""

    symbol: Symbol
    start: int
    text: str = ""
    slots: dict[str, str] = field(default_factory=dict)
    tolerated: bool = False
    follower: Follower = ""
    is_punctuation: bool = False
    is_truncated: bool = False  # the output ended inside the marker
    ambiguities: tuple[str, ...] = ()  # labels that identify each ambiguity across attempts

    @property
    def end(self) -> int:
        return self.start + len(self.text)


class MarkerSet:
    """The markers recognized in one state. If several match at one offset, the first has priority."""

    def __init__(self, markers: Iterable[Marker]) -> None:
        self.markers = tuple(markers)
        self.first_characters = collect_first_characters(marker.pattern for marker in self.markers)
        # Two cheap checks skip most offsets: the first character, and excessive whitespace.
        prefilter = rf"(?!\Z|[ \t\r\n]{{{MAX_WHITESPACE_LENGTH + 1}}})"
        if self.first_characters is not None:
            prefilter = f"(?=[{re.escape(''.join(sorted(self.first_characters)))}{PLACEHOLDERS}]){prefilter}"
        partial = "|".join(marker.pattern.partial for marker in self.markers) or "(?!)"
        self.possible_start = re.compile(f"{prefilter}(?:{partial})")


class Lexer:
    """A seekable lexer that retains all text. Offsets count characters, including the generation prompt."""

    __slots__ = ("_buffer", "_history", "_start", "end_symbol", "offset", "padding")

    def __init__(self) -> None:
        self.offset = 0
        self.padding = ""  # the unconsumed padding of the last marker
        self.end_symbol: Symbol | None = None  # STOP or TRUNCATED, after the input has ended
        self._history = io.StringIO()
        self._buffer = ""  # the unread text starts at index `_start`
        self._start = 0

    @property
    def unread(self) -> str:
        return self._buffer[self._start :].removesuffix(END_OF_TURN)

    def get_text(self, start: int, end: int) -> str:
        start = self._history.seek(max(start, 0))
        text = self._history.read(max(end - start, 0))
        self._history.seek(0, io.SEEK_END)
        return text.removesuffix(END_OF_TURN)

    def append_text(self, text: str) -> None:
        self._history.write(text)
        self._buffer, self._start = self._buffer[self._start :] + text, 0

    def close(self, end_symbol: Symbol) -> None:
        self.end_symbol = end_symbol
        self.append_text(END_OF_TURN if end_symbol is Symbol.STOP else "")

    def consume_plain_text(self, text: str, markers: MarkerSet) -> str:
        """Consume and return the buffered text plus `text`, if none of `markers` can start in it.

        `text` must have no special token. A buffered `<` and a new `b>` return `<b>`. If a marker can start,
        return "" without consuming `text`, which the caller must pass to `append_text`.
        """
        plain = self._buffer[self._start :] + text if self._buffer else text
        if self.padding or (self._buffer and not plain.isascii()):
            return ""
        first = markers.first_characters
        if (first is None or not first.isdisjoint(plain)) and markers.possible_start.search(plain):
            return ""
        self._history.write(text)
        self._buffer, self._start = "", 0
        self.offset += len(plain)
        return plain

    def seek(self, offset: int) -> None:
        self._start += offset - self.offset
        if self._start < 0:
            self._buffer, self._start = self.get_text(offset, offset - self._start) + self._buffer, 0
        self.offset, self.padding = offset, ""

    def read_lexeme(self, markers: MarkerSet) -> Lexeme | None:
        """Consume and return the one of `markers` at the current offset, or the text before the next one.

        Return None if more text is needed. `Hi</thi` returns the TEXT `Hi` and then None. After `nk>` is
        appended, it returns THINK_CLOSE.
        """
        buffer = self._buffer
        end = len(buffer) - (self.end_symbol is Symbol.STOP)
        while self.padding and self._start < end:
            padding = self.padding
            if buffer[self._start] == padding[0]:
                self.seek(self.offset + 1)
                self.padding = padding[1:]
            else:
                self.padding = ""
        start = position = self._start
        if start == end:
            if not self.end_symbol:
                self._buffer, self._start = "", 0
            return self.end_symbol and Lexeme(self.end_symbol, self.offset)
        while possible := markers.possible_start.search(buffer, position, end):
            position = possible.start()
            lexeme, marker = self._match_marker(markers, position, end)
            if lexeme and marker and position == start:
                self.seek(lexeme.end)
                self.padding = marker.padding
                return lexeme
            if marker:
                end = position
                break
            position += 1
        if end == start:
            return None
        lexeme = Lexeme(Symbol.TEXT, self.offset, buffer[start:end])
        self.seek(self.offset + end - start)
        return lexeme

    def _match_marker(
        self, markers: MarkerSet, position: int, end: int
    ) -> tuple[Lexeme | None, Marker | None]:
        """Return the first match at `position` and its marker. The lexeme is None if the match is
        incomplete.
        """
        partial_marker = None
        for marker in markers.markers:
            # A truncated standard marker must not match as a shorter, tolerated variant.
            is_truncated = partial_marker and marker.tolerated and self.end_symbol is Symbol.TRUNCATED
            if not is_truncated and (found := marker.full.match(self._buffer, position)):
                attributes = marker.tolerated, marker.follower, marker.is_punctuation
                return Lexeme(marker.symbol, self.offset, found[0], found.groupdict(), *attributes), marker
            if partial_marker is None and marker.partial.fullmatch(self._buffer, position, end):
                partial_marker = marker
                if not self.end_symbol:
                    return None, partial_marker
        return Lexeme(
            Symbol.FRAGMENT, self.offset, self._buffer[position:end], is_truncated=True
        ), partial_marker
