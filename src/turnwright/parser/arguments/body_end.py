"""The markers that end a *body*: arguments that form one block, as JSON, elements or literals."""

from dataclasses import replace
from typing import NamedTuple

from turnwright.parser.compiled_syntax import CompiledSyntax
from turnwright.parser.lexer import Marker, Symbol
from turnwright.parser.patterns import (
    ANYTHING,
    END,
    OPTIONAL_WHITESPACE,
    SPECIAL_TOKEN,
    MarkerPattern,
    match_any,
    match_lookahead,
    match_lookahead_after_whitespace,
    match_marker,
    match_optional,
    match_words,
)
from turnwright.types.syntax import Keywords

# Any special token that no marker with a higher priority matches.
UNEXPECTED_SPECIAL_TOKEN = Marker(Symbol.FRAGMENT, SPECIAL_TOKEN + match_lookahead(ANYTHING))


class BodyEnd(NamedTuple):
    """The ways in which a body can end, with or without the call's end marker."""

    markers: list[Marker]
    following_patterns: list[MarkerPattern]  # the text that can follow the body's last character


def build_body_end(compiled: CompiledSyntax) -> BodyEnd:
    syntax, patterns, json = compiled.syntax, compiled.patterns, compiled.json
    json_end = patterns.match_any_marker((json.close,)) + OPTIONAL_WHITESPACE if json else match_words(())
    call_ends = list(patterns.iter_call_end_markers(match_optional(json_end)))
    markers = list(call_ends)

    section_end = syntax.section.close if syntax.section else ""
    if section_end.strip() and patterns.is_punctuation(section_end):
        lookahead = match_lookahead_after_whitespace(patterns.match_marker(section_end))
        markers += (
            replace(marker, follower="text")
            for marker in patterns.iter_call_end_markers(match_optional(json_end), lookahead)
            if marker.is_punctuation
        )

    # An envelope's final brace is part of the end marker.
    envelope_end = match_any(match_marker("}") + OPTIONAL_WHITESPACE, json_end)
    prefix = match_optional(envelope_end if syntax.call.envelope else json_end)
    # What can follow a call whose end marker is missing, as a pattern and as marker text.
    followers = [(END, ""), (patterns.section_end, section_end)]
    if not isinstance(compiled.unmarked_form, Keywords):
        followers.append((patterns.call_separator + patterns.any_call_start, syntax.call.open))
    for follower, text in (*followers, (patterns.match_any_marker((syntax.end,)), "")):
        is_punctuation = bool(text.strip()) and patterns.is_punctuation(text)
        markers.append(
            Marker(
                Symbol.MISSING_END_MARKER, prefix + match_lookahead(follower), is_punctuation=is_punctuation
            )
        )

    following_patterns = [marker.pattern for marker in call_ends]
    following_patterns += (prefix + follower for follower, _ in followers)
    return BodyEnd(markers, following_patterns)
