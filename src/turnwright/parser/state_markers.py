"""Selects the markers that the lexer recognizes in each parser state, in order of priority.

The markers inside arguments are defined with their format, and those of malformed calls in `recovery`.
"""

from collections.abc import Iterator

from turnwright.parser.arguments.json.scanner import get_body_markers
from turnwright.parser.arguments.literals import get_literal_markers
from turnwright.parser.arguments.tagged.scanner import get_value_markers
from turnwright.parser.compiled_syntax import CompiledSyntax, cache_per_syntax
from turnwright.parser.lexer import Marker, MarkerSet, Symbol
from turnwright.parser.patterns import (
    ANYTHING,
    END,
    OPTIONAL_WHITESPACE,
    MarkerPattern,
    match_any,
    match_lookahead,
    match_lookahead_after_whitespace,
    match_marker,
    match_optional,
    match_padding,
    match_regex,
    match_words,
)
from turnwright.parser.recovery.markers import iter_fragment_markers, iter_speculative_end_markers
from turnwright.parser.syntax_patterns import (
    SyntaxPatterns,
    get_leading_whitespace,
    list_end_markers,
    list_start_markers,
)
from turnwright.parser.transitions import TRANSITIONS, State
from turnwright.types.syntax import Elements, Json, MessageHeader, Notation


@cache_per_syntax
def get_state_markers(compiled: CompiledSyntax, state: State) -> MarkerSet:
    if state is State.VALUE:
        return get_value_markers(compiled)
    if state is State.BODY:
        is_literal = isinstance(compiled.unmarked_form, Notation)
        return get_literal_markers(compiled) if is_literal else get_body_markers(compiled)
    return MarkerSet(_iter_state_markers(compiled, state))


def _iter_state_markers(compiled: CompiledSyntax, state: State) -> Iterator[Marker]:
    def iter_block_markers_except(*symbols: Symbol) -> Iterator[Marker]:
        return (marker for marker in _iter_block_markers(compiled, state) if marker.symbol not in symbols)

    match state:
        case State.ARGUMENTS:
            yield from _iter_argument_start_markers(compiled)
        case State.ENVELOPE:
            end_markers = list_end_markers(compiled.syntax.call.envelope)
            yield from compiled.patterns.iter_variants(Symbol.CALL_CLOSE, end_markers)
        case State.SPECULATIVE:
            yield from iter_speculative_end_markers(compiled)
            yield from iter_block_markers_except(Symbol.FRAGMENT, Symbol.SECTION_CLOSE)
        case State.LOOKAHEAD:
            yield from iter_block_markers_except(Symbol.FRAGMENT)
        case State.ANSWER:
            yield from _iter_think_tags_in_content(compiled)
            yield from iter_block_markers_except(Symbol.THINK_OPEN, Symbol.THINK_CLOSE, Symbol.SECTION_CLOSE)
        case _ if state is not State.DONE:
            symbols = TRANSITIONS[state].keys() | {Symbol.HEADER}
            yield from (marker for marker in _iter_block_markers(compiled, state) if marker.symbol in symbols)


def _iter_argument_start_markers(compiled: CompiledSyntax) -> Iterator[Marker]:
    """Yield the markers of `compiled` that can follow a call's header or a tagged argument."""
    patterns, tagged, json = compiled.patterns, compiled.tagged, compiled.json
    if isinstance(compiled.unmarked_form, Json | Elements | Notation):
        yield Marker(Symbol.BODY_OPEN, match_lookahead(ANYTHING))
    yield from patterns.iter_call_end_markers(OPTIONAL_WHITESPACE)
    if tagged:
        yield from patterns.iter_variants(Symbol.ARGUMENT_OPEN, (tagged.open,), OPTIONAL_WHITESPACE)
    if json and json.open:
        yield from patterns.iter_variants(Symbol.BODY_OPEN, (json.open,), OPTIONAL_WHITESPACE)
    elif json:
        yield Marker(Symbol.BODY_OPEN, match_lookahead_after_whitespace(match_marker("{")))


def _iter_block_markers(compiled: CompiledSyntax, state: State) -> Iterator[Marker]:
    """Yield the markers of `compiled` for a `state` outside a tool call, each with a prefix that consumes the
    whitespace before it.

    Next to text, the prefix is only the marker's own padding. Between blocks, it is any whitespace.
    """
    syntax, call, patterns = compiled.syntax, compiled.syntax.call, compiled.patterns
    in_text = state in (State.OPENING, State.REASONING, State.ANSWER, State.LOOKAHEAD, State.SPECULATIVE)
    prefix = None if in_text else OPTIONAL_WHITESPACE
    think_prefix = OPTIONAL_WHITESPACE if state is State.OPENING else prefix
    first = (syntax.section or call).open
    padding = get_leading_whitespace(syntax.content_separator + first) or get_leading_whitespace(first)
    call_prefix = prefix or match_padding(padding)
    yield from patterns.iter_variants(Symbol.THINK_CLOSE, list_end_markers(syntax.reasoning), think_prefix)
    if syntax.header:
        at_message_start = state not in (State.REASONING, State.ANSWER, State.SPECULATIVE)
        yield Marker(Symbol.HEADER, _match_message_header(patterns, syntax.header, at_message_start))
    else:
        think_starts = list_start_markers(syntax.reasoning)
        yield from patterns.iter_variants(Symbol.THINK_OPEN, think_starts, think_prefix)
        if not (syntax.content and syntax.content.open.strip().isalpha()):
            yield from patterns.iter_variants(Symbol.CONTENT_OPEN, list_start_markers(syntax.content), prefix)
        elif state in (State.OPENING, State.CLOSED, State.AFTER_CALL):
            # A plain word starts the content only at the start of a block, and only with its whitespace.
            word = match_optional(patterns.call_separator) + match_words([syntax.content.open])
            yield Marker(Symbol.CONTENT_OPEN, word)
        yield from _iter_call_start_markers(compiled, state, call_prefix)
    if call.envelope:
        envelope_start = patterns.match_marker(call.envelope.open) + match_lookahead_after_whitespace(
            match_marker('{"')
        )
        yield Marker(Symbol.ENVELOPE_OPEN, call_prefix + envelope_start)
    yield from patterns.iter_variants(Symbol.CONTENT_CLOSE, list_end_markers(syntax.content), prefix)
    yield from patterns.iter_variants(Symbol.MESSAGE_END, (syntax.end,), prefix)
    if compiled.layout.allows_section_end(state):
        section_ends = list_end_markers(syntax.section)
        yield from patterns.iter_variants(Symbol.SECTION_CLOSE, section_ends, OPTIONAL_WHITESPACE)
    if state is State.AFTER_CALL:
        yield from patterns.iter_call_end_markers(OPTIONAL_WHITESPACE)
    yield from iter_fragment_markers(compiled, state, call_prefix)


def _iter_call_start_markers(
    compiled: CompiledSyntax, state: State, prefix: MarkerPattern
) -> Iterator[Marker]:
    """Yield the start markers of the section and of a call in `state`, each with and without a preceding
    separator.
    """
    syntax, patterns = compiled.syntax, compiled.patterns
    content_separator = patterns.match_any_marker((syntax.content_separator,)) + OPTIONAL_WHITESPACE
    separators = [prefix + content_separator] if syntax.content_separator.strip() else []
    section_starts = list_start_markers(syntax.section)
    for section_prefix in (*separators, prefix):
        for marker in patterns.iter_variants(Symbol.SECTION_OPEN, section_starts, section_prefix):
            yield from compiled.layout.iter_lookahead_variants(marker)
            if syntax.section and not patterns.is_punctuation(syntax.section.open):
                yield marker
    if not compiled.layout.allows_call_start(state):
        return
    has_separator = bool(syntax.call.separator.strip())
    if has_separator and state is not State.SECTION:
        separators.append(prefix + patterns.call_separator)
    for call_prefix in (*separators, prefix):
        is_separator_missing = has_separator and state is State.AFTER_CALL and call_prefix is prefix
        for index, pattern in enumerate(patterns.call_starts):
            yield Marker(Symbol.CALL_OPEN, call_prefix + pattern, tolerated=index > 0 or is_separator_missing)


def _match_message_header(
    patterns: SyntaxPatterns, header: MessageHeader, at_message_start: bool
) -> MarkerPattern:
    """Return the pattern of a harmony `header`. Inside a message, it must start with a special token."""
    channel, recipient = patterns.match_marker(header.channel), patterns.match_marker(header.recipient)
    special_tokens = "".join(patterns.find_special_tokens((header.channel, header.content_type)))
    start = match_any(
        patterns.match_marker(header.start),
        match_lookahead_after_whitespace(channel, recipient)
        if at_message_start
        else match_lookahead(channel),
    )
    fields = match_regex(rf"[\w\s.:=/{special_tokens}-]{{0,400}}?")
    return start + fields + patterns.match_marker(header.end)


def _iter_think_tags_in_content(compiled: CompiledSyntax) -> Iterator[Marker]:
    """Yield the think tags of `compiled` in the content, where `<think>` may be quoted and so starts no
    block.
    """
    reasoning, patterns, detokenizer = compiled.syntax.reasoning, compiled.patterns, compiled.detokenizer
    if not reasoning or compiled.syntax.header:
        return
    if detokenizer.has_hidden_special_token(detokenizer.to_placeholders(reasoning.open)):
        yield from patterns.iter_variants(Symbol.THINK_OPEN, list_start_markers(reasoning))
    elif patterns.find_special_tokens((reasoning.open,)):
        at_turn_end = OPTIONAL_WHITESPACE + match_lookahead(END)
        yield Marker(Symbol.UNEXPECTED_THINK_TAG, patterns.match_marker(reasoning.open) + at_turn_end)
    if patterns.find_special_tokens((reasoning.close,)) and not compiled.think_close_ends_content:
        yield Marker(Symbol.UNEXPECTED_THINK_TAG, patterns.match_any_marker(list_end_markers(reasoning)))
