"""The patterns of a syntax's markers, which the marker sets of all parser states are built from."""

import re
from collections.abc import Iterable, Iterator
from functools import cached_property

from turnwright.parser.detokenizer import PLACEHOLDERS, Detokenizer
from turnwright.parser.lexer import Marker, Symbol
from turnwright.parser.patterns import (
    END,
    NOTHING,
    OPTIONAL_WHITESPACE,
    MarkerPattern,
    match_any,
    match_lookahead_after_whitespace,
    match_marker,
    match_optional,
    match_padding,
    match_words,
    remove_group_names,
)
from turnwright.types.syntax import SLOT, Block, Call, Elements, Syntax

_TAG_NAME = re.compile(rf"[<{PLACEHOLDERS}][/\s{PLACEHOLDERS}]*(\w+)")
_PLACEHOLDER = re.compile(f"[{PLACEHOLDERS}]")
_QUOTED_TEXT = re.compile(r'"[^"]*"')


def list_start_markers(block: Block | Call | None) -> tuple[str, ...]:
    """Return the start marker of `block` followed by its tolerated variants."""
    return (block.open, *block.tolerated_opens) if block else ()


def list_end_markers(block: Block | Call | None) -> tuple[str, ...]:
    """Return the end marker of `block` followed by its tolerated variants."""
    return (block.close, *block.tolerated_closes) if block else ()


def get_leading_whitespace(marker: str) -> str:
    return marker[: len(marker) - len(marker.lstrip())]


class SyntaxPatterns:
    """Converts the markers of `syntax` to patterns over placeholder text."""

    def __init__(self, syntax: Syntax, detokenizer: Detokenizer) -> None:
        self.syntax = syntax
        self._detokenizer = detokenizer

    def match_marker(self, marker: str) -> MarkerPattern:
        return match_marker(self._detokenizer.to_placeholders(marker))

    def match_any_marker(self, markers: Iterable[str]) -> MarkerPattern:
        """Return a pattern for any non-blank one of `markers`. It never matches if there is none."""
        patterns = [self.match_marker(marker) for marker in markers if marker.strip()]
        return match_any(*patterns) if patterns else match_words(())

    def find_special_tokens(self, markers: Iterable[str]) -> set[str]:
        """Return the placeholders of the special tokens in `markers`."""
        return set(_PLACEHOLDER.findall(self._detokenizer.to_placeholders(" ".join(markers))))

    def find_tag_names(self, markers: Iterable[str]) -> set[str]:
        """Return the tag names in `markers`, such as `function` for `<function={name}>`."""
        texts = map(self._detokenizer.to_placeholders, markers)
        return {name for text in texts for name in _TAG_NAME.findall(text)}

    def is_punctuation(self, marker: str) -> bool:
        """Return whether `marker` can occur in arguments: it has no special token and no unquoted word."""
        has_word = any(map(str.isalpha, _QUOTED_TEXT.sub("", SLOT.sub("", marker))))
        return not (has_word or self.find_special_tokens((marker,)))

    def iter_variants(
        self, symbol: Symbol, variants: Iterable[str], prefix: MarkerPattern | None = None
    ) -> Iterator[Marker]:
        """Yield a `Marker` for `symbol` from each of `variants`. All but the first are only tolerated.

        `prefix` matches the text that is consumed before the marker, by default its own leading whitespace.
        """
        for index, variant in enumerate(filter(str.strip, variants)):
            pattern = (prefix or match_padding(get_leading_whitespace(variant))) + self.match_marker(variant)
            yield Marker(symbol, pattern, variant[len(variant.rstrip()) :], tolerated=index > 0)

    def iter_call_end_markers(
        self, prefix: MarkerPattern = NOTHING, lookahead: MarkerPattern | None = None
    ) -> Iterator[Marker]:
        """Yield each variant of a tool call's end marker, preceded by `prefix`.

        Punctuation also occurs in arguments, so it matches only before `lookahead`, which defaults to the
        next call or the end of the section or turn.
        """
        lookahead = lookahead or match_lookahead_after_whitespace(
            self.turn_end, self.section_end, self.next_call
        )
        for index, variant in enumerate(list_end_markers(self.syntax.call)):
            if variant.strip():
                is_punctuation = self.is_punctuation(variant)
                pattern = prefix + self.match_marker(variant) + (lookahead if is_punctuation else NOTHING)
                yield Marker(Symbol.CALL_CLOSE, pattern, tolerated=index > 0, is_punctuation=is_punctuation)

    @cached_property
    def call_starts(self) -> list[MarkerPattern]:
        """The pattern of each variant of a tool call's start marker."""
        call = self.syntax.call
        starts = [form.tag_prefix if isinstance(form, Elements) else form.open for form in call.arguments]
        # If a header ends with the tool name, only the next element delimits that name.
        next_element = match_lookahead_after_whitespace(
            *(self.match_marker(SLOT.split(start)[0] or "{") for start in starts),
            self.match_any_marker(list_end_markers(call)),
        )
        return [
            self.match_marker(variant) + (next_element if variant.rstrip().endswith("{name}") else NOTHING)
            for variant in list_start_markers(call)
        ]

    @cached_property
    def any_call_start(self) -> MarkerPattern:
        return remove_group_names(match_any(*self.call_starts))

    @cached_property
    def call_separator(self) -> MarkerPattern:
        separator = self.syntax.call.separator
        return self.match_marker(separator) + OPTIONAL_WHITESPACE if separator.strip() else NOTHING

    @cached_property
    def next_call(self) -> MarkerPattern:
        return match_optional(self.call_separator) + self.any_call_start

    @cached_property
    def section_end(self) -> MarkerPattern:
        """The section's end marker. One that is punctuation matches only at the end of the turn."""
        at_end = match_lookahead_after_whitespace(self._optional_message_end + END)
        patterns = (
            self.match_marker(variant) + (at_end if self.is_punctuation(variant) else NOTHING)
            for variant in filter(str.strip, list_end_markers(self.syntax.section))
        )
        return match_any(match_words(()), *patterns)

    @cached_property
    def turn_end(self) -> MarkerPattern:
        """The end of the turn, after any end markers of the section and the message."""
        section_end = self.match_any_marker(list_end_markers(self.syntax.section))
        return match_optional(section_end + OPTIONAL_WHITESPACE) + self._optional_message_end + END

    @property
    def _optional_message_end(self) -> MarkerPattern:
        return match_optional(self.match_any_marker((self.syntax.end,)) + OPTIONAL_WHITESPACE)
