"""Finds the end of a tagged value. Values have no escaping, so markup in one may be data or an error.

An end marker ends the value if the format's next element follows it, unless it pairs with a start marker in
the value or is inside a string literal. After any other markup, text is buffered until it can be classified:

    a </parameter> b                  data: it has ordinary text on both sides
    END = "</parameter>"              data: it is inside a string literal
    ls</parameter>                    ambiguous: an end marker may be duplicated
    ls<parameter=note>hi              ambiguous: an end marker may be missing

An ambiguity causes a resume. If the model generates the same markup again, it is data.
"""

import re
from collections.abc import Collection, Iterator

from msgspec.structs import replace

from turnwright.parser.arguments.ambiguities import EMBEDDED_ARGUMENT, ONLY_REPORTED, AmbiguityTracker
from turnwright.parser.compiled_syntax import CompiledSyntax, cache_per_syntax
from turnwright.parser.detokenizer import PLACEHOLDERS, THROUGH_FIRST_PLACEHOLDER
from turnwright.parser.lexer import Follower, Lexeme, Lexer, Marker, MarkerSet, Symbol
from turnwright.parser.patterns import (
    END,
    NOTHING,
    OPTIONAL_WHITESPACE,
    SPECIAL_TOKEN,
    MarkerPattern,
    match_any,
    match_characters,
    match_lookahead,
    match_lookahead_after_whitespace,
    match_optional,
    match_padding,
    match_regex,
    match_words,
)
from turnwright.parser.recovery.end_markers import is_corrupted_end_marker, remove_end_marker_parts
from turnwright.parser.syntax_patterns import get_leading_whitespace, list_end_markers, list_start_markers
from turnwright.types.syntax import Tagged

# The number of characters on each side of markup that are used to classify it.
_CONTEXT_LENGTH = 160
# After this many consecutive candidate end markers the first is used, so that a tool-call loop can be
# stopped.
_MAX_END_CANDIDATES = 64
# A value without an end marker must end like this. Any tag character may be a corrupted end marker.
_CLEAN_END = re.compile(r"[^<>]*[^<>/\n]")
_OPEN_QUOTE = re.compile(
    r"""(?:"(?:\\.|[^"\\])*+"|`[^`]*+`|(?<=[^\Wrfb])'|'(?:\\.|[^'\\])*+'|[^"`'])*+(["`'])"""
)
_KEY_END = rf'(?:"?>|" \w+=|[{PLACEHOLDERS}])'
_START_SYMBOLS = {
    Symbol[f"{kind}_CLOSE"]: Symbol[f"{kind}_OPEN"] for kind in ("ARGUMENT", "CALL", "SECTION", "THINK")
}
_INDENTATION = re.compile(r"\n[ \t]+")


@cache_per_syntax
def get_value_markers(compiled: CompiledSyntax) -> MarkerSet:
    """Return all markup of `compiled` in a value: its end marker with each follower, other markers, then
    fragments.
    """
    assert compiled.tagged
    return MarkerSet(_iter_value_markers(compiled, compiled.tagged))


def _iter_value_markers(compiled: CompiledSyntax, form: Tagged) -> Iterator[Marker]:
    syntax, patterns = compiled.syntax, compiled.patterns
    padding = match_padding(get_leading_whitespace(form.close))
    value_start, value_end = patterns.match_marker(form.open), padding + patterns.match_marker(form.close)
    call_end = patterns.match_any_marker(list_end_markers(syntax.call))
    section_start = patterns.match_any_marker(list_start_markers(syntax.section))
    section_end = patterns.match_any_marker(list_end_markers(syntax.section))
    new_section = match_optional(section_end + OPTIONAL_WHITESPACE + section_start)
    after_call: dict[Follower, MarkerPattern] = {
        "end": OPTIONAL_WHITESPACE + patterns.turn_end,
        "call": OPTIONAL_WHITESPACE + new_section + match_lookahead_after_whitespace(patterns.next_call),
    }
    after_value: list[tuple[Follower, MarkerPattern]] = [
        ("argument", value_start),
        *((follower, call_end + pattern) for follower, pattern in after_call.items()),
        ("text", call_end),
        ("end", END),
    ]
    for follower, pattern in after_value:
        yield Marker(
            Symbol.ARGUMENT_CLOSE, value_end + match_lookahead_after_whitespace(pattern), follower=follower
        )
    yield Marker(Symbol.ARGUMENT_CLOSE, value_end)
    for follower, pattern in after_call.items() if syntax.call.close else ():
        end_marker = padding + patterns.match_marker(syntax.call.close) + match_lookahead(pattern)
        yield Marker(Symbol.CALL_CLOSE, end_marker, follower=follower)
    yield Marker(Symbol.CALL_CLOSE, padding + call_end)
    yield Marker(Symbol.ARGUMENT_OPEN, padding + value_start)
    for index, call_start in enumerate(patterns.call_starts):
        yield Marker(Symbol.CALL_OPEN, padding + call_start, tolerated=index > 0)
    yield Marker(Symbol.SECTION_OPEN, padding + section_start)
    yield Marker(Symbol.SECTION_CLOSE, padding + section_end)
    yield Marker(Symbol.THINK_OPEN, patterns.match_any_marker(list_start_markers(syntax.reasoning)[:1]))
    yield Marker(Symbol.THINK_CLOSE, patterns.match_any_marker(list_end_markers(syntax.reasoning)[:1]))
    yield from _iter_value_fragments(compiled, form, padding)


def _iter_value_fragments(compiled: CompiledSyntax, form: Tagged, padding: MarkerPattern) -> Iterator[Marker]:
    """Yield the partial tags that a corrupted marker of `form` leaves in a value, and similar text that is
    data.
    """
    call, patterns = compiled.syntax.call, compiled.patterns
    value_start, value_end = patterns.match_marker(form.open), padding + patterns.match_marker(form.close)
    call_end = patterns.match_any_marker(list_end_markers(call))
    end_tag = compiled.detokenizer.to_placeholders(form.close).strip()
    if form.close.endswith("\n") and THROUGH_FIRST_PLACEHOLDER.fullmatch(end_tag):
        # This line feed is a separate token, so it can precede the end marker or remain without it.
        next_marker = match_lookahead(value_end + match_regex("[^\n]"), value_start)
        yield Marker(Symbol.FRAGMENT, match_characters("\n") + next_marker)

    name = match_words(patterns.find_tag_names(call.argument_markers))
    bracket, slash, tag_start = match_characters("<"), match_characters("/"), match_characters("</", 2)
    # A value may end in the word `parameter`.
    yield Marker(Symbol.TEXT, name + match_lookahead(value_end))
    if compiled.argument_tokens:
        # The real markers have special tokens, so a plain XML tag of the same name is data.
        yield Marker(Symbol.TEXT, tag_start + name + match_lookahead(match_characters("=> ")))
    if end_tag.startswith("<"):
        token_prefix, before_end = match_optional(tag_start), match_lookahead(value_end)
    else:
        # The end marker is a special token, so `<` and `/` are no part of it.
        token_prefix, before_end = NOTHING, match_words(())
    json_end = match_characters('"') + match_characters("]}")
    tag_text = match_regex(rf"[^<\n{PLACEHOLDERS}]{{0,32}}?")
    for fragment in (
        token_prefix + SPECIAL_TOKEN + match_optional(match_characters(" ")) + name,
        token_prefix + SPECIAL_TOKEN,
        # `</parameter`, but not `<parameters`.
        tag_start + name + match_lookahead(match_regex("[^sA-Z]")),
        # `parameter>`.
        name
        + match_lookahead(
            match_characters("<=>"), SPECIAL_TOKEN, match_lookahead_after_whitespace(call_end, END)
        ),
        # A tag without its name: `<` before the end marker, `</>`, or `</` at the end of a JSON value.
        bracket + match_any(before_end, slash + match_lookahead(match_regex(rf"[\s<=>{PLACEHOLDERS}]"))),
        bracket + slash + match_lookahead(json_end + match_lookahead_after_whitespace(value_end)),
        # Any tag at the end of a value that has no end marker may be a corrupted one.
        bracket + tag_text + match_lookahead_after_whitespace(call_end, value_start, END),
    ):
        yield Marker(Symbol.FRAGMENT, padding + fragment)


class ValueScanner:
    """Finds the end of one value. `missing_keys` are declared keys that the call does not have yet."""

    def __init__(
        self,
        compiled: CompiledSyntax,
        lexer: Lexer,
        start_marker: Lexeme,
        missing_keys: Collection[str],
        tool_names: Collection[str],
        ambiguity_tracker: AmbiguityTracker,
    ) -> None:
        self._is_indented = bool(
            _INDENTATION.search(lexer.get_text(start_marker.start - 16, start_marker.end))
        )
        self._compiled, self._markers, self._tool_names = compiled, get_value_markers(compiled), tool_names
        self._lexer, self._ambiguity_tracker = lexer, ambiguity_tracker
        self._value = _ValueMarkupClassifier(compiled, lexer, missing_keys)
        self.buffer_start: int | None = lexer.offset
        self._markup: list[Lexeme] = []  # the markers in the buffered text
        self._open_arguments = self._open_calls = 0  # unmatched start markers in the value
        self._possible_ends: list[Lexeme] = []  # end markers treated as data, though valid markup follows
        self._end_before_text: Lexeme | None = None  # followed by the call's end marker and then text
        self._last_end: Lexeme | None = None  # the last end marker, unless it is paired or quoted

    def read_lexemes(self) -> list[Lexeme]:
        """Return the next lexemes for the parser, or `[]` if more text is needed."""
        while lexeme := self._lexer.read_lexeme(self._markers):
            if self._value.start < 0:  # the start marker's padding is skipped only by the first read
                self._value.start = self.buffer_start = lexeme.start
            if lexeme.symbol is not Symbol.TEXT:
                self.buffer_start = lexeme.start if self.buffer_start is None else self.buffer_start
                if lexemes := self._read_markup(lexeme):
                    return lexemes
                self._markup.append(lexeme)
                continue
            if self.buffer_start is None:
                return [lexeme]
            is_open = self._open_arguments or self._open_calls or self._possible_ends or self._end_before_text
            markup_end = self._markup[-1].end if self._markup else self.buffer_start
            if not is_open and lexeme.end >= markup_end + _CONTEXT_LENGTH:
                return self._release_text(lexeme.end, None)
        return []

    def _read_markup(self, markup: Lexeme) -> list[Lexeme]:
        """Return the value's remaining lexemes if `markup` determines its end, and otherwise `[]`."""
        quoted = bool(self._value.find_open_quote(markup))
        if self._last_end and self._ends_call(self._last_end, markup):
            return self._close_value_and_call(self._last_end, markup)
        match markup.symbol:
            case Symbol.STOP | Symbol.TRUNCATED:
                return self._backtrack_to_end_marker(markup)
            case Symbol.CALL_OPEN if self._end_before_text and not (markup.tolerated or quoted):
                return self._close_value(self._end_before_text)
            case Symbol.CALL_OPEN:
                self._open_calls += not quoted
            case Symbol.CALL_CLOSE if markup.follower and not (self._open_calls or (quoted and self._markup)):
                return self._backtrack_to_end_marker(markup)
            case Symbol.CALL_CLOSE:
                self._open_calls -= self._open_calls > 0
            case Symbol.ARGUMENT_OPEN:
                self._open_arguments += not quoted
            case Symbol.ARGUMENT_CLOSE if not self._is_indented_xml(markup):
                return self._read_end_marker(markup, quoted)
        return []

    def _ends_call(self, end_marker: Lexeme, last: Lexeme) -> bool:
        """Return whether `last` shows that the text after `end_marker` is the call's corrupted end marker."""
        is_call_end = last.symbol is Symbol.CALL_CLOSE and last.follower
        is_next_call = last.symbol is Symbol.CALL_OPEN and last.slots.get("name") in self._tool_names
        if self._possible_ends or not (last.symbol is Symbol.STOP or is_call_end or is_next_call):
            return False
        # A value that already contains markup may be source text that also contains this call.
        if is_next_call and any(marker.start < end_marker.start for marker in self._markup):
            return False
        # An end marker that is a single token may have been swapped with the value's last token.
        has_call_end = any(marker.symbol is Symbol.CALL_CLOSE for marker in (*self._markup, last))
        if has_call_end and len(end_marker.text.strip()) == 1:
            return False
        source = self._lexer.get_text(end_marker.end, last.start)
        # With nothing in the end marker's position, the model may have stopped before a further argument.
        if last.symbol is Symbol.STOP and not source.strip():
            return False
        text = remove_end_marker_parts(source, self._compiled)
        names = (*self._value.missing_keys, *self._tool_names)
        return text is not None and is_corrupted_end_marker(text, names)

    def _close_value_and_call(self, end_marker: Lexeme, last: Lexeme) -> list[Lexeme]:
        """End the value at `end_marker`, and the call at `last`, which is consumed if it is an end marker."""
        lexemes = self._close_value(end_marker)
        end = last.end if last.symbol is Symbol.CALL_CLOSE else last.start
        self._lexer.seek(end)
        return [
            *lexemes,
            Lexeme(Symbol.MISSING_END_MARKER, end_marker.end, self._lexer.get_text(end_marker.end, end)),
        ]

    def _is_indented_xml(self, end_marker: Lexeme) -> bool:
        """Return whether an undeclared key follows `end_marker`, indented although the call is not."""
        return (
            end_marker.follower == "argument"
            and not (self._is_indented or self._open_arguments)
            and end_marker.slots.get("key") not in self._value.missing_keys
            and bool(_INDENTATION.match(self._lexer.get_text(end_marker.end, end_marker.end + 2)))
        )

    def _read_end_marker(self, end_marker: Lexeme, quoted: bool) -> list[Lexeme]:
        follower, paired, before = (
            end_marker.follower,
            self._open_arguments > 0,
            self._value.get_text_before(end_marker.start),
        )
        self._open_arguments -= paired
        self._last_end = None if paired or quoted or self._open_calls or before.endswith(" ") else end_marker
        # The following markup is exactly what would follow the real end marker.
        has_valid_follower = (
            follower in ("call", "end") or end_marker.slots.get("key") in self._value.missing_keys
        )
        if (
            has_valid_follower
            and follower == "argument"
            and self._lexer.get_text(end_marker.end, end_marker.end + 1) == "\n"
        ):
            quoted = False  # a string literal does not continue past the end of its line
        # A short value may end inside a quotation, so an open quote alone does not override the format.
        like_source = self._markup or (
            not has_valid_follower and ("\n" in before or before.endswith(tuple("\"'`")))
        )
        if follower and not (paired or (quoted and like_source and follower != "end")):
            if follower != "text":
                return self._close_value(
                    next(filter(self._is_in_unclosed_quote, self._possible_ends), end_marker)
                )
            self._end_before_text = self._end_before_text or end_marker
        in_later_call = any(end.follower == "call" for end in self._possible_ends)
        separates_arguments = follower == "argument" and (in_later_call or not self._open_calls)
        if has_valid_follower or (follower and not paired) or separates_arguments:
            self._possible_ends.append(end_marker)
        else:
            self._possible_ends.clear()
        call_ends = follower == "end" or (follower == "call" and not (quoted or self._open_calls))
        return (
            self._backtrack_to_end_marker(end_marker)
            if call_ends or len(self._possible_ends) > _MAX_END_CANDIDATES
            else []
        )

    def _is_in_unclosed_quote(self, end_marker: Lexeme) -> bool:
        """Return whether `end_marker` follows a quote that never closed, in which case it ended the value."""
        value = self._value
        in_quote = end_marker.slots.get("key") in value.missing_keys and value.find_open_quote(end_marker)
        return bool(in_quote) and not value.is_in_literal(end_marker, self._lexer.offset)

    def _backtrack_to_end_marker(self, last: Lexeme) -> list[Lexeme]:
        """End the value at an earlier candidate end marker, because `last` ends the call or the turn.

        Without a candidate, `ls</function></tool_call>` returns `ls` and MISSING_END_MARKER. Any less certain
        case returns the text before the first markup and then `last`, which has no transition unless it is
        TRUNCATED.
        """
        ends, value = [] if last.symbol is Symbol.TRUNCATED else self._possible_ends, self._value
        limits = [*(end.start for end in ends[1:]), last.start]
        unquoted = (
            end for end, limit in zip(ends, limits, strict=False) if not value.is_in_literal(end, limit)
        )
        if end := self._end_before_text or next(unquoted, None):
            return self._close_value(end)
        truncation_offset, start = (
            self._markup[0].start if self._markup else last.start,
            self.buffer_start or 0,
        )
        if (
            last.symbol is Symbol.CALL_CLOSE
            and not self._markup
            and _CLEAN_END.fullmatch(value.get_text_before(truncation_offset)[-16:])
        ):
            self._lexer.seek(truncation_offset)
            return [
                *self._release_text(truncation_offset, last),
                Lexeme(Symbol.MISSING_END_MARKER, truncation_offset),
            ]
        return [Lexeme(Symbol.TEXT, start, self._lexer.get_text(start, truncation_offset)), last]

    def _close_value(self, end_marker: Lexeme) -> list[Lexeme]:
        self._markup = [markup for markup in self._markup if markup.start < end_marker.start]
        self._lexer.seek(end_marker.end)
        return [*self._release_text(end_marker.start, end_marker), end_marker]

    def _release_text(self, end: int, end_marker: Lexeme | None) -> list[Lexeme]:
        start, markup, self.buffer_start, self._markup = self.buffer_start or 0, self._markup, None, []
        self._last_end = None
        found = self._value.find_ambiguities(start, end, markup, end_marker)
        return self._ambiguity_tracker.release_text(self._lexer, start, end, found)


class _ValueMarkupClassifier:
    """Classifies the markup in a value as data or ambiguous, from the surrounding text."""

    def __init__(self, compiled: CompiledSyntax, lexer: Lexer, missing_keys: Collection[str]) -> None:
        self._compiled, self._text, self.missing_keys = compiled, lexer.get_text, missing_keys
        self.start = -1  # -1 until the first lexeme is read

    def get_text_before(self, offset: int) -> str:
        return self._text(max(self.start, offset - 2 * _CONTEXT_LENGTH), offset)

    def find_open_quote(self, markup: Lexeme) -> str:
        """Return the quote character that is open on the line where `markup` starts, or ""."""
        found = markup.text[:1] != "\n" and _OPEN_QUOTE.match(
            self.get_text_before(markup.start).rpartition("\n")[2]
        )
        return found[1] if found else ""

    def is_in_literal(self, markup: Lexeme, end: int) -> bool:
        """Return whether `markup` is between two quotes on its line, as in `END = "</parameter>"`."""
        if not (quote := self.find_open_quote(markup)):
            return False
        if markup.follower == "argument":
            # Another argument may follow, with its own quote pairs in its start marker and its value.
            return self._text(markup.end, end).partition("\n")[0].count(quote) % 2 == 1
        line = self._text(markup.end, min(end, markup.end + _CONTEXT_LENGTH)).partition("\n")[0]
        return quote in line or len(line) == _CONTEXT_LENGTH

    def find_ambiguities(
        self, start: int, end: int, markup: list[Lexeme], end_marker: Lexeme | None
    ) -> dict[str, int]:
        """Return the offset of each ambiguity from `start` to `end`, by a label that is stable across
        attempts.

        `ls</parameter>` returns `{"edge </parameter>": 2}`. The end marker is None unless this span ends the
        value.
        """
        found = {}
        has_start_marker = any(marker.symbol is Symbol.ARGUMENT_OPEN for marker in markup)
        if leftover := self._find_leftover_markup(
            self._text(start, end), start == self.start, end_marker, has_start_marker
        ):
            found["debris"] = start + leftover.start()
        unpaired = [
            marker
            for marker in self._list_unpaired_markers(markup)
            if marker.text == "</" or not self.is_in_literal(marker, end)
        ]
        for marker, following in zip(unpaired, [*unpaired[1:], None], strict=False):
            before, after = (
                self.get_text_before(marker.start),
                self._text(marker.end, min(end, marker.end + _CONTEXT_LENGTH)),
            )
            if end_marker and self._starts_missing_argument(marker, markup, end_marker):
                found.setdefault(EMBEDDED_ARGUMENT, marker.start)
            elif not re.search(r"\w", before) or (end_marker and not re.search(r"\w", after)):
                found.setdefault(f"edge {marker.text.strip()}", marker.start)
            elif self._may_separate_arguments(
                marker, before, after, following.start if following else end + _CONTEXT_LENGTH
            ):
                found.setdefault(f"inside {marker.text.strip()}", marker.start)
            elif marker.follower == "text":
                found[ONLY_REPORTED] = marker.start
        return found

    def _starts_missing_argument(self, marker: Lexeme, markup: list[Lexeme], end_marker: Lexeme) -> bool:
        """Return whether `marker` starts a missing argument that the value's own `end_marker` would end."""
        key = marker.slots.get("key")
        return (
            marker.symbol is Symbol.ARGUMENT_OPEN
            and key in self.missing_keys
            and key != end_marker.slots.get("key")
            and not any(one.symbol is Symbol.ARGUMENT_CLOSE and one.start > marker.start for one in markup)
        )

    def _may_separate_arguments(self, markup: Lexeme, before: str, after: str, next_markup: int) -> bool:
        """Return whether `markup` may be the remainder of one argument's end marker and the next start
        marker.
        """
        compiled = self._compiled
        if markup.symbol is Symbol.ARGUMENT_OPEN and markup.slots:
            return True
        is_a_word = before.endswith(" ") and after.startswith(" ")  # as in a list of a model's tokens
        special_tokens = compiled.argument_tokens if is_a_word else compiled.call_tokens
        if compiled.detokenizer.has_special_token(markup.text) and special_tokens.isdisjoint(markup.text):
            return False
        names_key = any(re.search(re.escape(key) + _KEY_END, after[:64]) for key in self.missing_keys)
        distance = next_markup - markup.end
        is_near_markup = distance < 24 and not re.search(r" \w+ ", after[:distance])
        belongs_to_arguments = (
            markup.symbol is Symbol.ARGUMENT_CLOSE
            or (markup.symbol is Symbol.FRAGMENT and re.match(r"\s*(?:</\w|\w+>)", markup.text + after[:1]))
            or not compiled.argument_tokens.isdisjoint(markup.text)
        )
        is_adjacent = markup.follower != "text" and not (before.endswith(" ") or after.startswith(" "))
        return bool(names_key or is_near_markup or (belongs_to_arguments and is_adjacent))

    def _find_leftover_markup(
        self, text: str, is_start: bool, end_marker: Lexeme | None, has_start_marker: bool
    ) -> re.Match[str] | None:
        """Return a match for leftover markup in `text` that is not a lexeme, such as the extra `>` of
        `<parameter=cmd>>ls`.
        """
        form = self._compiled.tagged
        assert form
        last_character, patterns = (
            re.escape(self._compiled.detokenizer.to_placeholders(form.open).rstrip()[-1]),
            [],
        )
        is_padded = is_start and form.open[-1] == "\n" == self._text(self.start - 1, self.start)
        if is_padded:  # the marker's last character and line feed are duplicated; `> quoted` is valid
            patterns.append(rf"\A(?:[^\w<]{{0,3}}{last_character}(?![^\n])|(\w{{1,12}}){last_character}\1)")
        elif is_start:  # or it is duplicated with the word that shares its token
            patterns.append(
                rf"\A(?:[^\w<]{{0,3}}{last_character}(?!{last_character}* )|(\w{{1,12}}){last_character}\1)"
            )
        starts_line = is_start and self._text(self.start - 1, self.start) == "\n"
        if starts_line and form.close[0] == "\n" and end_marker and end_marker.text[0] != "\n":
            patterns.append(r"\n ?\S{1,12}\Z")  # the end marker's line feed is one word early
        last_tag = self._compiled.detokenizer.to_placeholders(form.open).rpartition("\n")[2]
        is_line_feed_missing = is_start and "\n" not in self._text(self.start - len(last_tag) - 2, self.start)
        if is_line_feed_missing and "\n" in form.open.strip():
            patterns.append(r"\A\S{0,12}\n")  # a line feed of the start marker is late
        if self.missing_keys and not has_start_marker:  # a partial end marker, then a partial start marker
            patterns.append(rf"</.{{0,48}}[^</](?:{'|'.join(map(re.escape, self.missing_keys))}){_KEY_END}")
        return re.search("|".join(patterns), text, re.DOTALL) if patterns else None

    def _list_unpaired_markers(self, markup: list[Lexeme]) -> list[Lexeme]:
        """Return `markup` without matched pairs. A missing key's start marker is kept, unless it is in a
        nested call.
        """
        stack: list[Lexeme] = []
        others: list[Lexeme] = []
        for marker in markup:
            if marker.symbol is Symbol.FRAGMENT and re.fullmatch(r"\s*<\w+", marker.text):
                stack.append(replace(marker, symbol=Symbol.ARGUMENT_OPEN))
            elif marker.symbol is Symbol.FRAGMENT:
                others.append(marker)
            elif stack and stack[-1].symbol is _START_SYMBOLS.get(marker.symbol):
                start_marker = stack.pop()
                while (
                    start_marker.symbol is Symbol.CALL_OPEN
                    and others
                    and others[-1].start > start_marker.start
                ):
                    others.pop()
                if start_marker.slots.get("key") in self.missing_keys:
                    others.append(start_marker)
            elif marker.symbol is Symbol.CALL_CLOSE and stack and stack[-1].follower == "text":
                # Merge this with the value's end marker before it, as one marker.
                stack[-1] = replace(stack[-1], text=self._text(stack[-1].start, marker.end))
            else:
                stack.append(marker)
        return sorted(stack + others, key=lambda marker: marker.start)
