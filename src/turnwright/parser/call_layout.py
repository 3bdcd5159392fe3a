"""The two ways in which a syntax separates tool calls: by their own markers, or as the items of a list."""

from collections.abc import Iterator
from dataclasses import replace

from turnwright.parser.lexer import Marker, Symbol
from turnwright.parser.patterns import (
    NOTHING,
    OPTIONAL_WHITESPACE,
    MarkerPattern,
    match_lookahead,
    match_lookahead_after_whitespace,
    match_marker,
)
from turnwright.parser.syntax_patterns import SyntaxPatterns, list_end_markers, list_start_markers
from turnwright.parser.transitions import State
from turnwright.types.syntax import Block


class DelimitedCalls:
    """Calls with their own markers, such as `<tool_call>...</tool_call>`, inside an optional section."""

    # Whether calls that have no start marker at all can still be recognized by their punctuation.
    may_omit_start_marker = False

    def __init__(self, patterns: SyntaxPatterns) -> None:
        self._patterns = patterns
        call, section = patterns.syntax.call, patterns.syntax.section
        self.start_marker = (section.open if section else "") + call.open  # of the first call
        self.tag_markers = (call.open, call.close)  # a partial tag of one of these may be a malformed call
        self.argument_endings: tuple[str, ...] = (">", "}")  # the possible last characters of arguments
        self.structural_end_tags: tuple[str, ...] = ()  # plain text that identifies calls by itself

    def allows_call_start(self, state: State) -> bool:
        return True

    def allows_section_end(self, state: State) -> bool:
        return True

    def requires_call(self, state: State) -> bool:
        """Return whether any text in `state` must be a call."""
        return False

    def get_end_tag(self, end_marker: str) -> str:
        """Return the part of `end_marker` that is still unread when it appears in the content."""
        return end_marker.strip()

    def iter_lookahead_variants(self, section_start: Marker) -> Iterator[Marker]:
        """Yield the variants of `section_start` that also require a call to follow."""
        yield from ()

    def iter_unopened_section_markers(self, state: State, prefix: MarkerPattern) -> Iterator[Marker]:
        """Yield the fragments in `state`, each preceded by `prefix`, that may begin calls whose section has
        no start marker.
        """
        yield from ()

    def iter_speculative_end_markers(self) -> Iterator[Marker]:
        """Yield the markers that end one speculatively parsed call, with or without its section."""
        patterns, syntax = self._patterns, self._patterns.syntax
        section_end = patterns.match_any_marker(list_end_markers(syntax.section))
        content_end = syntax.content.close if syntax.content else ""
        ends_content = content_end and syntax.call.close.endswith(content_end)
        for suffix in (OPTIONAL_WHITESPACE + section_end, NOTHING):
            for marker in patterns.iter_call_end_markers():
                yield replace(
                    marker, pattern=marker.pattern + suffix, follower="answer" if ends_content else ""
                )


class ListedCalls:
    """Calls that are list items, such as `[f(a=1), g()]`. Only `section` has distinctive markers.

    The members are documented in `DelimitedCalls`.
    """

    may_omit_start_marker = True

    def __init__(self, patterns: SyntaxPatterns, section: Block) -> None:
        self._patterns = patterns
        call = patterns.syntax.call
        start_markers, end_markers = list_start_markers(section), list_end_markers(section)
        self.start_marker = section.open
        self.tag_markers = (call.open, call.close, *start_markers, *end_markers)
        self.argument_endings = (">", "}", call.close.strip()[-1:] or "}", "]")
        has_special_start = patterns.find_special_tokens((*start_markers, *list_start_markers(call)))
        self.structural_end_tags = tuple(
            marker.strip()
            for marker in end_markers
            if not (has_special_start or patterns.is_punctuation(marker))
        )

    def allows_call_start(self, state: State) -> bool:
        return state in (State.SECTION, State.AFTER_CALL)

    def allows_section_end(self, state: State) -> bool:
        # In other states, the list's end marker is the only evidence of calls without a start marker.
        return state in (State.AFTER_CALL, State.LOOKAHEAD)

    def requires_call(self, state: State) -> bool:
        return state is State.AFTER_CALL

    def get_end_tag(self, end_marker: str) -> str:
        # The list's closing bracket has already been emitted as content.
        return end_marker.strip().lstrip("]")

    def iter_lookahead_variants(self, section_start: Marker) -> Iterator[Marker]:
        pattern = section_start.pattern + match_lookahead_after_whitespace(*self._patterns.call_starts)
        yield replace(section_start, pattern=pattern, follower="call")

    def iter_unopened_section_markers(self, state: State, prefix: MarkerPattern) -> Iterator[Marker]:
        # The parser accepts such a list only if it starts with a declared tool's name.
        if state in (State.OPENING, State.ANSWER, State.CLOSED):
            list_start = (
                match_marker("[") + OPTIONAL_WHITESPACE + match_lookahead(self._patterns.call_starts[0])
            )
            yield Marker(Symbol.FRAGMENT, prefix + list_start, follower="call")

    def iter_speculative_end_markers(self) -> Iterator[Marker]:
        # A list is parsed speculatively as one unit, which only the section's end marker ends.
        yield from ()


def create_call_layout(patterns: SyntaxPatterns) -> DelimitedCalls | ListedCalls:
    """Return `ListedCalls` if the calls of `patterns` are in a section and start with only punctuation or
    their name.
    """
    section = patterns.syntax.section
    if section and patterns.is_punctuation(patterns.syntax.call.open):
        return ListedCalls(patterns, section)
    return DelimitedCalls(patterns)
