"""Finds the end of JSON arguments. Nested elements use the same scanner, without its string handling."""

import re

from msgspec.structs import replace

from turnwright.parser.arguments.ambiguities import AmbiguityTracker
from turnwright.parser.arguments.body_end import UNEXPECTED_SPECIAL_TOKEN, build_body_end
from turnwright.parser.compiled_syntax import CompiledSyntax, cache_per_syntax
from turnwright.parser.lexer import Lexeme, Lexer, Marker, MarkerSet, Symbol
from turnwright.parser.patterns import (
    ANYTHING,
    OPTIONAL_WHITESPACE,
    SPECIAL_TOKEN,
    match_any,
    match_characters,
    match_lookahead,
    match_lookahead_after_whitespace,
    match_optional,
    match_regex,
)
from turnwright.types.syntax import Elements, Json

_OPENING_QUOTE = re.compile(r'[^\\]"')
_ESCAPE_OR_QUOTE = re.compile(r'\\.?|"', re.DOTALL)
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"', re.DOTALL)


@cache_per_syntax
def get_body_markers(compiled: CompiledSyntax) -> MarkerSet:
    """Return the markers of `compiled` in a body of JSON or nested elements."""
    markers, following_patterns = build_body_end(compiled)
    if isinstance(compiled.unmarked_form, Elements):
        return MarkerSet(markers)
    brackets = match_characters("}]", 8) + match_optional(OPTIONAL_WHITESPACE + match_characters('"'))
    markers.append(Marker(Symbol.BRACKETS, brackets + match_lookahead_after_whitespace(*following_patterns)))
    if compiled.call_ends_with_json:
        # Text must start on a new line. After only a space, it may be a value's last word, out of order.
        new_line = match_characters("\n") + OPTIONAL_WHITESPACE + match_regex(r'[^\s,:"}\]]')
        last_brace = match_characters("}") + match_lookahead(match_any(SPECIAL_TOKEN, new_line))
        markers.append(Marker(Symbol.BRACKETS, last_brace, follower="text", is_punctuation=True))
    return MarkerSet([*markers, UNEXPECTED_SPECIAL_TOKEN])


@cache_per_syntax
def _get_string_markers(compiled: CompiledSyntax) -> MarkerSet:
    """Return the markers of `compiled` that locate the end of a JSON string."""
    escape = Marker(Symbol.TEXT, match_characters("\\") + match_regex(r"[\x20-\x7e]"))
    quote = Marker(Symbol.QUOTE, match_characters('"') + match_lookahead_after_whitespace(ANYTHING))
    call_ends = compiled.patterns.iter_call_end_markers()
    return MarkerSet([escape, quote, *call_ends, Marker(Symbol.FRAGMENT, SPECIAL_TOKEN)])


@cache_per_syntax
def _get_end_member_regex(compiled: CompiledSyntax) -> re.Pattern[str]:
    """Return a regex for text that ends with the JSON member in the call's end marker, if it has one."""
    end_marker = compiled.syntax.call.close
    member = compiled.patterns.match_marker(end_marker.lstrip(', "\n'))
    return re.compile(rf"{member.full}\s*\Z" if end_marker.lstrip().startswith(",") else "(?!)")


class BracketCounter:
    """Counts JSON quotes and brackets from offset `start`. Queried offsets must not decrease."""

    def __init__(self, lexer: Lexer, start: int) -> None:
        self._lexer = lexer
        self._quotes_until = self._brackets_until = start
        self._in_string = False
        self._depth: int | None = None  # None before the first opening bracket

    def is_in_string(self, offset: int) -> bool:
        quotes = _ESCAPE_OR_QUOTE.findall(self._lexer.get_text(self._quotes_until, offset)).count('"')
        self._quotes_until, self._in_string = offset, self._in_string != (quotes % 2 == 1)
        return self._in_string

    def is_complete(self, offset: int) -> bool:
        """Return whether all brackets are closed at `offset`. Before that, even `}, {"name": ` is data."""
        if self.is_in_string(offset):
            return False
        structure = _STRING.sub("", self._lexer.get_text(self._brackets_until, offset))
        opened, closed = (sum(map(structure.count, brackets)) for brackets in ("{[", "}]"))
        self._brackets_until = offset
        if opened or self._depth is not None:
            self._depth = (self._depth or 0) + opened - closed
        return self._depth is not None and self._depth <= 0


class BodyScanner:
    """Finds the end of one body. An end marker inside a JSON string is buffered until the string ends.

    {"a": "x</tool_call>y"}     the string ends validly, so the end marker is data
    {"a": "x}</tool_call>       the closing quote is missing, so the end marker ends the call
    """

    def __init__(
        self,
        compiled: CompiledSyntax,
        lexer: Lexer,
        form: Json | Elements,
        ambiguity_tracker: AmbiguityTracker,
    ) -> None:
        self._compiled, self._lexer, self._ambiguity_tracker = compiled, lexer, ambiguity_tracker
        self._markers = get_body_markers(compiled)
        self._is_json = isinstance(form, Json)
        self._tag_prefix = (
            compiled.detokenizer.to_placeholders(form.tag_prefix) if isinstance(form, Elements) else ""
        )
        self._bracket_counter = BracketCounter(lexer, lexer.offset)
        self._quotes_pair_up = True
        self._markup_end = 0  # the end offset of the last markup in the buffered string
        self.buffer_start: int | None = None

    def read_lexemes(self) -> list[Lexeme]:
        """Return the next lexemes for the parser, or `[]` if more text is needed."""
        while self.buffer_start is None:
            lexeme = self._lexer.read_lexeme(self._markers)
            if lexeme is None or lexeme.symbol in (Symbol.TEXT, Symbol.TRUNCATED):
                return [lexeme] if lexeme else []
            in_string = self._is_json and self._bracket_counter.is_in_string(lexeme.start)
            if lexeme.symbol is Symbol.STOP or lexeme.is_truncated:
                return self._end_unclosed_body(lexeme)
            if lexeme.is_punctuation and (lexeme.follower == "text" or not in_string):
                return self._read_punctuation(lexeme)
            if lexeme.symbol is Symbol.MISSING_END_MARKER and not in_string:
                return self._read_missing_end_marker(lexeme)
            if not in_string:
                is_text = lexeme.symbol is Symbol.BRACKETS or self._replaces_end_marker(lexeme)
                return [replace(lexeme, symbol=Symbol.TEXT) if is_text else lexeme]
            if lexeme.symbol is Symbol.FRAGMENT:
                ends_string = self._lexer.get_text(lexeme.end, lexeme.end + 1) == '"'
                return self._release_text(lexeme.start, lexeme.end, ends_string)
            if not self._quotes_pair_up:
                return [lexeme]
            self.buffer_start = lexeme.start
            self._lexer.seek(lexeme.start)
        return self._read_rest_of_string(self.buffer_start)

    def _replaces_end_marker(self, lexeme: Lexeme) -> bool:
        """Return whether `lexeme` is a special token after complete JSON. A valid call may follow it."""
        return (
            self._is_json
            and lexeme.symbol is Symbol.FRAGMENT
            and self._bracket_counter.is_complete(lexeme.start)
        )

    def _end_unclosed_body(self, end_lexeme: Lexeme) -> list[Lexeme]:
        start = end_lexeme.start
        if self._lexer.end_symbol is Symbol.TRUNCATED:
            return [Lexeme(Symbol.TRUNCATED, start)]
        # JSON shows whether it is complete. After an element's tag, a further element could have followed.
        prefix = re.escape(self._tag_prefix)
        last_tag = rf"{prefix}<[^<>]*>\s*(?:{prefix})?\Z"
        may_continue = not self._is_json and re.search(last_tag, self._lexer.get_text(start - 256, start))
        return [Lexeme(Symbol.STOP if may_continue else Symbol.MISSING_END_MARKER, start)]

    def _read_missing_end_marker(self, lexeme: Lexeme) -> list[Lexeme]:
        """Return the lexemes for MISSING_END_MARKER `lexeme`, whose text may be an envelope's closing
        brace.
        """
        start, counter = lexeme.start, self._bracket_counter
        is_last_brace = lexeme.text.startswith("}") and self._lexer.end_symbol and not self._lexer.unread
        if is_last_brace and not counter.is_complete(start) and counter.is_complete(start + 1):
            return [
                Lexeme(Symbol.TEXT, start, "}"),
                Lexeme(Symbol.MISSING_END_MARKER, start + 1, lexeme.text[1:]),
            ]
        # In `"arguments": { "id": "call1"}`, the arguments lost their brace and include the end marker.
        if _get_end_member_regex(self._compiled).search(self._lexer.get_text(start - 128, start)):
            return [*self._ambiguity_tracker.release_text(self._lexer, start, start, {"id": start}), lexeme]
        return [lexeme]

    def _read_punctuation(self, end_marker: Lexeme) -> list[Lexeme]:
        """Return the lexemes for the punctuation `end_marker`, which ends the body only if all brackets are
        closed.
        """
        if end_marker.symbol is Symbol.BRACKETS:
            text = replace(end_marker, symbol=Symbol.TEXT)
            is_last = self._bracket_counter.is_complete(end_marker.end)
            return [text, Lexeme(Symbol.MISSING_END_MARKER, end_marker.end)] if is_last else [text]
        if self._bracket_counter.is_complete(end_marker.start):
            lexeme = replace(end_marker, is_punctuation=False)
            return (
                self._read_missing_end_marker(lexeme)
                if lexeme.symbol is Symbol.MISSING_END_MARKER
                else [lexeme]
            )
        self._lexer.seek(end_marker.start + 1)
        return [
            Lexeme(
                Symbol.TEXT, end_marker.start, self._lexer.get_text(end_marker.start, end_marker.start + 1)
            )
        ]

    def _read_rest_of_string(self, start: int) -> list[Lexeme]:
        while lexeme := self._lexer.read_lexeme(_get_string_markers(self._compiled)):
            if lexeme.symbol in (Symbol.FRAGMENT, Symbol.CALL_CLOSE):
                self._markup_end = lexeme.end
            elif lexeme.symbol is Symbol.TRUNCATED:
                return [lexeme]
            elif lexeme.symbol is not Symbol.TEXT:  # a quote, or the end of the turn
                self.buffer_start = None
                following = self._lexer.get_text(lexeme.end, lexeme.end + 80).lstrip()
                if lexeme.text and following.startswith(tuple(",:}]")):
                    self._lexer.seek(lexeme.start)
                    return self._release_text(start, lexeme.start, self._markup_end == lexeme.start)
                self._quotes_pair_up = False
                self._lexer.seek(start)
                return self.read_lexemes()
        return []

    def _release_text(self, start: int, end: int, ends_string: bool) -> list[Lexeme]:
        """Release the text from `start` to `end`. Markup next to a quote is ambiguous, as they may be
        swapped.
        """
        at_edge = ends_string or _OPENING_QUOTE.fullmatch(self._lexer.get_text(start - 2, start))
        found = {f"edge {self._lexer.get_text(start, start + 1)}": start} if at_edge else {}
        return self._ambiguity_tracker.release_text(self._lexer, start, end, found)
