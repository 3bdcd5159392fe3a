"""Translates arguments in a literal format to JSON, which `JsonReader` then validates, repairs and streams.

    path='a.py', tags=[True, None]      {"path": "a.py", "tags": [true, null]}
    {path:«a.py«,tags:[true,null]}      the same

Only the syntax changes, and nothing is evaluated. A missing quote is detectable only later, so the most
recent JSON is buffered. The first error or ambiguity discards the buffer, which a resume regenerates.
"""

import re
from collections import deque
from collections.abc import Collection
from json.encoder import encode_basestring

from msgspec.structs import replace

from turnwright.parser.arguments.ambiguities import AmbiguityTracker
from turnwright.parser.arguments.body_end import UNEXPECTED_SPECIAL_TOKEN, build_body_end
from turnwright.parser.compiled_syntax import CompiledSyntax, cache_per_syntax
from turnwright.parser.detokenizer import PLACEHOLDERS
from turnwright.parser.lexer import Lexeme, Lexer, Marker, MarkerSet, Symbol
from turnwright.parser.listener import ParserContext, SourceMap
from turnwright.parser.patterns import (
    ANYTHING,
    MAX_WHITESPACE_LENGTH,
    OPTIONAL_WHITESPACE,
    SPECIAL_TOKEN,
    match_any,
    match_characters,
    match_lookahead_after_whitespace,
    match_optional,
    match_regex,
    match_words,
)
from turnwright.types.syntax import UNQUOTED_KEY, Braced, Keywords, Notation

_BUFFERED_CHARACTERS = 256
_MIN_RELEASE_LENGTH = 16
_MAX_UNQUOTED_LENGTH = 2048
_PYTHON_QUOTES = "\"'"
_PUNCTUATION_OR_WORD = re.compile(r"([{}\[\]),:=])|[^{}\[\]),:=]+")
# A string without quotes. One that starts like a constant may be a corrupted constant.
_UNQUOTED_STRING = re.compile(r"(?!(?i:true|false|null|none|nan|inf|undefined))(?:[^\W\d]|\.*/)[\w ./@-]*")
_NUMBER = re.compile(r"-?[0-9][0-9.eE+-]*")
_WORDS = {"True": "true", "False": "false", "None": "null", "true": "true", "false": "false", "null": "null"}
_VERBATIM_OR_NOT = re.compile(rf'[^"\\\x00-\x1f{PLACEHOLDERS}]+|.', re.DOTALL)
_AFTER_A_STRING = re.compile(rf"\s*[,:=)\]}}{PLACEHOLDERS}]")
_BEFORE_A_QUOTATION = tuple(" \n([{=:,")
_ENDS_LIKE_A_KEY = re.compile(r"([\w.-]+)\s*=\s*\Z")
_AT_AN_EDGE = re.compile(rf"\A\s*[{PLACEHOLDERS}]|[{PLACEHOLDERS}]\s*\Z")


@cache_per_syntax
def get_literal_markers(compiled: CompiledSyntax) -> MarkerSet:
    """Return the markers of `compiled` outside strings: the end of the body, opening quotes and other special
    tokens.
    """
    if isinstance(compiled.unmarked_form, Braced):
        quotes = [compiled.patterns.match_marker(compiled.unmarked_form.quote), match_characters('"')]
    else:
        quotes = [match_words(quote * 3 for quote in _PYTHON_QUOTES), match_characters(_PYTHON_QUOTES)]
    quote_markers = (Marker(Symbol.QUOTE, quote) for quote in quotes)
    return MarkerSet([*build_body_end(compiled).markers, *quote_markers, UNEXPECTED_SPECIAL_TOKEN])


@cache_per_syntax
def _get_string_markers(compiled: CompiledSyntax, quote: str) -> MarkerSet:
    """Return the markers inside a string that starts with `quote`."""
    markers = [Marker(Symbol.QUOTE, match_words([quote]) + match_lookahead_after_whitespace(ANYTHING))]
    if isinstance(compiled.unmarked_form, Keywords):
        backslash, digit = match_characters("\\"), match_regex("[0-9a-fA-F]")
        code_points = (
            sum([digit] * digit_count, match_characters(letter))
            for letter, digit_count in (("x", 2), ("u", 4), ("U", 8))
        )
        # Neither Python nor JSON emits `\1` or `\a`, so a model that does may mean a literal backslash.
        character = match_regex(rf"[^xuUNav0-7/\r\n{PLACEHOLDERS}]")
        markers.append(Marker(Symbol.ESCAPE, backslash + match_any(*code_points, character)))
        markers.append(Marker(Symbol.FRAGMENT, backslash))
    elif _is_foreign_quote(compiled, quote):
        # A backslash is literal in the format's own strings, but starts an escape sequence in JSON.
        markers.append(Marker(Symbol.FRAGMENT, match_any(match_characters("\\"), SPECIAL_TOKEN)))
    return MarkerSet(markers)


@cache_per_syntax
def _get_call_boundary_regex(compiled: CompiledSyntax) -> re.Pattern[str]:
    """Return a regex for one call's end marker followed by the next call's start marker in `compiled`."""
    patterns = compiled.patterns
    call_end = patterns.match_marker(compiled.syntax.call.close) + OPTIONAL_WHITESPACE
    return re.compile((call_end + match_optional(patterns.call_separator) + patterns.call_starts[0]).full)


def _is_foreign_quote(compiled: CompiledSyntax, quote: str) -> bool:
    """Return whether `quote` is JSON's, in braced arguments that define another."""
    return isinstance(compiled.unmarked_form, Braced) and quote == '"' != compiled.unmarked_form.quote


def _convert_escape_to_json(escape: str) -> str | None:
    r"""Convert the Python `escape` to JSON: `\x41` to `A`, and `\d` to `\\d`. Return None if out of range."""
    letter, digits = escape[1], escape[2:]
    if letter in '"\\bfnrtu':
        return escape
    if digits and (int(digits, 16) > 0x10FFFF or 0xD800 <= int(digits, 16) <= 0xDFFF):
        return None
    return encode_basestring(chr(int(digits, 16)) if digits else letter if letter == "'" else escape)[1:-1]


class LiteralScanner:
    """Translates one call's Python keywords or Gemma braces. `keys` are the tool's declared keys."""

    def __init__(
        self,
        compiled: CompiledSyntax,
        lexer: Lexer,
        form: Notation,
        context: ParserContext,
        keys: Collection[str],
        ambiguity_tracker: AmbiguityTracker,
    ) -> None:
        self._compiled, self._lexer, self._context = compiled, lexer, context
        self._ambiguity_tracker = ambiguity_tracker
        self._markers = get_literal_markers(compiled)
        self._is_python = isinstance(form, Keywords)
        self._member_pattern = re.compile(r", ?([\w.-]{1,64})=" if self._is_python else r",([\w.-]{1,64}):")
        self._missing_keys = set(keys)
        self.source_map = SourceMap(lexer.offset)
        self.buffer_start: int | None = lexer.offset
        self._released = lexer.offset
        self._buffer: deque[tuple[str, int, str]] = deque()  # JSON, source end offset, open quote
        self._depth = 0
        self._unquoted = ""  # the text since the last punctuation or string
        self._after_value = self._failed = False
        self._object_end: int | None = None  # the offset after the outermost `}` of braced arguments
        self._quote = ""  # the opening quote of the current string
        self._string_start = 0
        self._in_quotation = False  # between two unescaped quotes in the open string
        if self._is_python:
            self._buffer_json("{", lexer.offset)
            self._depth = 1

    def read_lexemes(self) -> list[Lexeme]:
        """Return the next lexemes for the parser, with JSON as their text, or `[]` if more text is needed."""
        compiled, lexer = self._compiled, self._lexer
        while lexeme := lexer.read_lexeme(
            _get_string_markers(compiled, self._quote) if self._quote else self._markers
        ):
            if lexeme.symbol is Symbol.TRUNCATED or (
                lexeme.is_truncated and lexer.end_symbol is Symbol.TRUNCATED
            ):
                return [Lexeme(Symbol.TRUNCATED, lexeme.start)]
            if lexeme.symbol in (Symbol.CALL_CLOSE, Symbol.MISSING_END_MARKER, Symbol.STOP):
                return self._end_body(lexeme)
            if lexemes := self._read_in_string(lexeme) if self._quote else self._read_outside_string(lexeme):
                return lexemes
        # Text kept from an earlier attempt may already be streamed, so it is not buffered.
        limit = max(lexer.offset - _BUFFERED_CHARACTERS, *self._context.injected_ends[-1:], 0)
        if not self._buffer or self._buffer[0][1] > limit:
            return []
        if limit < min(lexer.offset, self._released + _MIN_RELEASE_LENGTH):
            return []
        found = self._find_ambiguities(lexer.offset, is_end=False) if self._quote else []
        return found if found and found[0].symbol is Symbol.AMBIGUITY else [*found, self._release_json(limit)]

    def _buffer_json(self, json: str, end: int) -> None:
        if not self._failed:
            self._buffer.append((json, end, self._quote))

    def _release_json(self, limit: int) -> Lexeme:
        start, chunks = self._released, []
        while self._buffer and self._buffer[0][1] <= limit:
            json, self._released, quote = self._buffer.popleft()
            self.source_map.add_segment(len(json), self._released, quote)
            chunks.append(json)
        return Lexeme(Symbol.TEXT, start, "".join(chunks))

    def _abort_translation(self) -> None:
        """Stop translating. The call is still read to its end, because its length sets the resume's token
        limit.
        """
        self._failed, self._quote = True, ""
        self._buffer.clear()

    def _end_body(self, lexeme: Lexeme) -> list[Lexeme]:
        is_closed = lexeme.symbol is Symbol.CALL_CLOSE
        if self._object_end is not None:
            # What follows the object is passed on untranslated, as it is after a JSON body.
            rest = self._compiled.detokenizer.expand_placeholders(
                self._lexer.get_text(self._object_end, lexeme.start)
            )
            self._buffer_json(rest.rstrip(), lexeme.start)
        self._end_unquoted_word(lexeme.start, is_key=False)
        closes_keywords = self._is_python and self._object_end is None
        self._depth -= is_closed and closes_keywords
        last = "".join(json for json, _, _ in self._buffer)
        # A missing bracket may have been swapped with the last string's closing quote.
        is_well_formed = self._depth <= 0 or (is_closed and not last.endswith(('}"', ']"')))
        if self._failed or self._quote or not is_well_formed:
            if self._failed or "unescaped-quote" in self.source_map.repairs:
                self.source_map.unread_until = lexeme.start
            return [Lexeme(Symbol.MALFORMED_CALL, lexeme.start)]
        self._buffer_json("}" * closes_keywords, lexeme.start)
        end_lexeme = (
            replace(lexeme, is_punctuation=False)
            if is_closed
            else Lexeme(Symbol.MISSING_END_MARKER, lexeme.start, lexeme.text)
        )
        return [self._release_json(lexeme.start), end_lexeme]

    def _read_outside_string(self, lexeme: Lexeme) -> list[Lexeme]:
        if self._failed or self._object_end is not None:
            return []
        # At the end of the output, `) word` is an incomplete end marker, because a call could follow.
        is_text = lexeme.symbol is Symbol.TEXT or (lexeme.is_truncated and lexeme.text.startswith(")"))
        if lexeme.symbol is Symbol.QUOTE and not (self._after_value or self._unquoted.strip()):
            self._quote, self._string_start, self._unquoted = lexeme.text, lexeme.end, ""
            self._buffer_json('"', lexeme.end)
            if _is_foreign_quote(self._compiled, lexeme.text):
                self._repair_quotes()
        elif is_text and len(self._unquoted) < _MAX_UNQUOTED_LENGTH:
            for token in _PUNCTUATION_OR_WORD.finditer(lexeme.text):
                if self._object_end is not None:
                    break
                if token[1]:
                    self._read_punctuation(token[1], lexeme.start + token.start())
                else:
                    self._unquoted += token[0]
        else:
            self._abort_translation()
        return []

    def _repair_quotes(self) -> None:
        """Record a braced string that has JSON quotes or none, or stop translating if repairs are off."""
        self.source_map.repairs["string-quotes"] = None
        if not self._context.repairs:
            self._abort_translation()

    def _read_punctuation(self, punctuation: str, offset: int) -> None:
        self._end_unquoted_word(offset, is_key=punctuation in ":=")
        among_keywords = self._is_python and self._depth == 1
        if punctuation == ")":
            if not among_keywords:
                return self._abort_translation()
            self._depth, self._object_end = 0, offset + 1
            return self._buffer_json("}", offset)
        if punctuation in (":]}" if among_keywords else "=") or (punctuation in "[{" and self._after_value):
            return self._abort_translation()
        # Python allows `[1,]`, but `[1, ]` may have lost an item.
        has_trailing_comma = (
            self._is_python and punctuation == "]" and self._buffer and self._buffer[-1][0] == ", "
        )
        if has_trailing_comma and self._lexer.get_text(offset - 2, offset) != ", ":
            self._buffer.pop()
        self._depth += (punctuation in "[{") - (punctuation in "]}")
        self._after_value = punctuation in "]}"
        self._buffer_json(
            ": " if punctuation in ":=" else ", " if punctuation == "," else punctuation, offset + 1
        )
        if punctuation == "}" and not (self._depth or self._is_python or self._failed):
            self._object_end = offset + 1

    def _end_unquoted_word(self, offset: int, is_key: bool) -> None:
        """Translate the unquoted word that ends at `offset`: a key, a number, or a constant such as
        `True`.
        """
        end, word, self._unquoted = (
            offset - len(self._unquoted) + len(self._unquoted.rstrip()),
            self._unquoted.strip(),
            "",
        )
        if not word:
            return
        if not (is_key or self._is_python or self._after_value) and _UNQUOTED_STRING.fullmatch(word):
            self._after_value = True
            self._buffer_json(encode_basestring(word), end)
            return self._repair_quotes()
        if self._after_value or not (
            UNQUOTED_KEY.fullmatch(word) if is_key else word in _WORDS or _NUMBER.fullmatch(word)
        ):
            return self._abort_translation()
        if is_key and self._depth == 1:
            if self._is_python and " " in word and word not in self._missing_keys:
                return self._abort_translation()
            self._missing_keys.discard(word)
        self._after_value = True
        self._buffer_json(encode_basestring(word) if is_key else _WORDS.get(word, word), end)

    def _read_in_string(self, lexeme: Lexeme) -> list[Lexeme]:
        if lexeme.symbol is Symbol.TEXT:
            for chunk in _VERBATIM_OR_NOT.finditer(lexeme.text):
                expanded = self._compiled.detokenizer.expand_placeholders(chunk[0])
                self._buffer_json(encode_basestring(expanded)[1:-1], lexeme.start + chunk.end())
        elif lexeme.symbol is Symbol.ESCAPE and (json := _convert_escape_to_json(lexeme.text)):
            self._buffer_json(json, lexeme.end)
        elif lexeme.symbol is not Symbol.QUOTE:
            self._abort_translation()
        elif not self._in_quotation and _AFTER_A_STRING.match(
            self._lexer.get_text(lexeme.end, lexeme.end + MAX_WHITESPACE_LENGTH)
        ):
            found = self._find_ambiguities(lexeme.start, is_end=True)
            self._quote, self._after_value = "", True
            self._buffer_json('"', lexeme.end)
            return found
        elif self._is_literal_quote(lexeme):
            self.source_map.repairs["unescaped-quote"] = None
            self._buffer_json(encode_basestring(lexeme.text)[1:-1], lexeme.end)
        else:
            self._abort_translation()
        return []

    def _is_literal_quote(self, quote: Lexeme) -> bool:
        """Return whether the unescaped `quote` is part of its string, as in `'it's'` and `'echo 'hi' now'`.

        Some templates escape nothing, so their models do not either. In `a='x, b='y'`, however, a closing
        quote is missing. Inside a list the two cases are indistinguishable, so the result is always false
        there.
        """
        if not (self._context.repairs and self._is_python and self._depth == len(quote.text) == 1):
            return False
        before = self._lexer.get_text(
            max(self._string_start, quote.start - _BUFFERED_CHARACTERS), quote.start
        )
        before = before.replace("\\n", "\n")
        if (
            quote.text == "'"
            and before[-1:].isalpha()
            and self._lexer.get_text(quote.end, quote.end + 1).isalpha()
        ):
            return True
        self._in_quotation, opens = not self._in_quotation, before.endswith(_BEFORE_A_QUOTATION)
        if not self._in_quotation:
            return not opens
        key = _ENDS_LIKE_A_KEY.search(before[-80:])
        is_key = key and any(key[1].endswith(k) for keys in self._context.tools.values() for k in keys)
        return opens and not is_key and any(map(str.isalpha, before))

    def _find_ambiguities(self, end: int, is_end: bool) -> list[Lexeme]:
        """Return a lexeme if the buffered string up to `end` may be two strings joined by missing quotes.

        It is ambiguous if it contains a call boundary, has a special token at either end, or has text near an
        end that looks like a missing argument, as in `'a.py, limit=3'`.
        """
        start = max(self._string_start, self._released)
        text, detokenizer = self._lexer.get_text(start, end), self._compiled.detokenizer
        found = [
            boundary[0]
            for boundary in _get_call_boundary_regex(self._compiled).finditer(text)
            if boundary["name"] in self._context.tools or detokenizer.has_special_token(boundary[0])
        ]
        found += (
            member[0]
            for member in self._member_pattern.finditer(text)
            if member[1] in self._missing_keys
            and (
                start + member.start() < self._string_start + _BUFFERED_CHARACTERS
                or (is_end and member.end() > len(text) - _BUFFERED_CHARACTERS)
            )
        )
        edges = _AT_AN_EDGE.finditer("x" * (start > self._string_start) + text + "x" * (not is_end))
        found += (edge[0] for edge in edges)
        labels = dict.fromkeys(map(str.strip, found), start)
        return self._ambiguity_tracker.release_text(self._lexer, start, start, labels)[-1:] if labels else []
