"""Markers and regexes that recognize malformed calls, quoted calls, and other families' formats."""

import re
from collections.abc import Iterator

from turnwright.parser.compiled_syntax import CompiledSyntax, cache_per_syntax, iter_markers
from turnwright.parser.lexer import Marker, Symbol
from turnwright.parser.patterns import (
    OPTIONAL_WHITESPACE,
    MarkerPattern,
    match_any,
    match_characters,
    match_lookahead,
    match_marker,
    match_optional,
    match_regex,
    match_words,
)
from turnwright.parser.syntax_patterns import list_end_markers, list_start_markers
from turnwright.parser.transitions import State
from turnwright.types.syntax import SLOT

# The tags, JSON keys and words of other families' tool calls, which models sometimes generate by mistake.
_FOREIGN_WRAPPERS = ("tool_call", "tool_use", "tool▁call", "minimax:tool_call", "python_tag", "DSML")
_FOREIGN_TAGS = (*_FOREIGN_WRAPPERS, "function", "invoke", "parameter", "arg_key", "arg_value")
_FOREIGN_KEYS = ("name", "type", "function", "tool", "tool_call", "arguments", "parameters")
_FOREIGN_TOKEN_NAMES = ("TOOL_CALLS", "ARGS")
_FOREIGN_WORDS = ("tool_calls", "calls", "call", "functions", "begin", "end", "sep", "id")


@cache_per_syntax
def get_markup_words(compiled: CompiledSyntax) -> frozenset[str]:
    """Return the words that occur in the markers of `compiled` or of another family."""
    markers = compiled.detokenizer.to_placeholders(" ".join(iter_markers(compiled.syntax)))
    own_words = re.findall(r"[^\W\d]+", SLOT.sub(" ", markers))
    return frozenset((*own_words, *_FOREIGN_TAGS, *_FOREIGN_KEYS, *_FOREIGN_TOKEN_NAMES, *_FOREIGN_WORDS))


@cache_per_syntax
def get_markup_only_regex(compiled: CompiledSyntax) -> re.Pattern[str]:
    """Return a regex for text with only markup words of `compiled`, such as `tool_call.function0`."""
    return re.compile(rf"(?:{match_words(get_markup_words(compiled)).full}|[\W\d_▁])*+")


@cache_per_syntax
def get_call_evidence_regex(compiled: CompiledSyntax) -> re.Pattern[str]:
    """Return a regex for markup of `compiled` that occurs only in a tool call.

    That is an argument's start marker, or an end marker or an argument's special token after other text.
    """
    syntax, patterns = compiled.syntax, compiled.patterns
    regexes = [patterns.match_marker(compiled.tagged.open).full] if compiled.tagged else []
    end_markers = list_end_markers(syntax.call) + list_end_markers(syntax.section)
    for marker in end_markers:
        if not patterns.is_punctuation(marker):
            end_tag = compiled.layout.get_end_tag(compiled.detokenizer.to_placeholders(marker))
            regexes.append(rf"\S\s*{match_marker(end_tag).full}")
    shared_tokens = patterns.find_special_tokens(end_markers + list_start_markers(syntax.call))
    regexes += (rf"\S{token}" for token in compiled.argument_tokens - shared_tokens)
    return re.compile("|".join(regexes) or "(?!)")


def iter_fragment_markers(compiled: CompiledSyntax, state: State, prefix: MarkerPattern) -> Iterator[Marker]:
    """Yield each possible start of a malformed or foreign call in `state`, like `<function` or `{"name`."""
    yield from compiled.layout.iter_unopened_section_markers(state, prefix)
    own_markers = (*compiled.layout.tag_markers, *compiled.syntax.call.argument_markers)
    tag_name = match_words(compiled.patterns.find_tag_names(own_markers) | {*_FOREIGN_TAGS})
    call_token = match_characters("".join(compiled.call_tokens)) if compiled.call_tokens else match_words(())
    tag_start = match_characters("<") + match_optional(match_characters("/|｜", 3))
    fragments = [
        call_token,
        tag_start + match_any(tag_name, match_lookahead(call_token)),
        match_words(["[TOOL_CALLS]"]),
    ]
    if state is State.ANSWER:
        object_start = match_optional(match_marker("[") + OPTIONAL_WHITESPACE) + match_marker("{")
        first_key = match_characters("\"'") + match_words(_FOREIGN_KEYS)
        fragments.append(object_start + OPTIONAL_WHITESPACE + first_key)
        if compiled.header_is_name and (separator := compiled.syntax.content_separator.strip()):
            fragments.append(compiled.patterns.match_marker(separator) + match_lookahead(match_regex(r"\w")))
    for fragment in fragments:
        yield Marker(Symbol.FRAGMENT, prefix + fragment)


def iter_speculative_end_markers(compiled: CompiledSyntax) -> Iterator[Marker]:
    """Yield the markers of `compiled` that end a speculatively parsed call. Those possible in text have a
    `follower`.
    """
    section, patterns = compiled.syntax.section, compiled.patterns
    yield from compiled.layout.iter_speculative_end_markers()
    if section and patterns.is_punctuation(section.close):
        yield Marker(Symbol.CALL_CLOSE, patterns.section_end, follower="end")
        yield Marker(Symbol.CALL_CLOSE, patterns.match_any_marker(list_end_markers(section)), follower="text")
    else:
        yield from patterns.iter_variants(Symbol.CALL_CLOSE, list_end_markers(section))
    if compiled.call_ends_with_json:
        yield Marker(Symbol.CALL_CLOSE, match_characters("}"), follower="text")
