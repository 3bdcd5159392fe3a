"""The streaming output parser, which runs the transition table over one turn's placeholder text."""

import re

from msgspec.structs import replace

from turnwright.parser.arguments.ambiguities import AmbiguityTracker
from turnwright.parser.arguments.json.scanner import BodyScanner
from turnwright.parser.arguments.literals import LiteralScanner
from turnwright.parser.arguments.tagged.scanner import ValueScanner
from turnwright.parser.channels import CERTAIN, LIKELY, ChannelTracker
from turnwright.parser.compiled_syntax import CompiledSyntax
from turnwright.parser.lexer import CALL_START_SYMBOLS, Lexeme, Lexer, Symbol
from turnwright.parser.listener import (
    PLAIN_TEXT_CALL,
    ParserContext,
    ParserListener,
    ToolCallOffset,
    ValueOffset,
)
from turnwright.parser.patterns import MAX_WHITESPACE_LENGTH
from turnwright.parser.recovery.malformed_calls import MalformedCallDetector
from turnwright.parser.recovery.quoted_calls import QuotedCallDetector
from turnwright.parser.state_markers import get_state_markers
from turnwright.parser.tool_call_header import (
    has_malformed_type,
    match_tool_name,
    read_envelope,
    read_message_header,
    read_tool_name,
)
from turnwright.parser.transitions import MARKER_VARIANT, TRANSITIONS, State, ToleratedError
from turnwright.types.syntax import Elements, Json, Notation

_IN_CALL = (State.ARGUMENTS, State.VALUE, State.BODY)
_IN_TEXT = (State.OPENING, State.REASONING, State.ANSWER)
_REASONING, _ANSWER = State.REASONING, State.ANSWER  # a global lookup is faster than an enum attribute
_WORD_AFTER_SENTENCE = re.compile(r"(?<=[\n.!?:])\w[\w-]*\Z")


class OutputParser:
    """Classifies each lexeme by its context, applies its transition and notifies the listener. Never raises.

    Inside a value or a body, a scanner reads from the lexer and classifies the lexemes instead.
    """

    def __init__(self, compiled: CompiledSyntax, context: ParserContext, listener: ParserListener) -> None:
        self._compiled, self._detokenizer = compiled, compiled.detokenizer
        self._context, self._listener = context, listener
        self._lexer = Lexer()
        self.channels = ChannelTracker(compiled, self._lexer, context, listener)
        self.quoted_calls = QuotedCallDetector(compiled, self._lexer, self.channels, context, listener)
        self._lookahead: MalformedCallDetector | None = None
        self._call_offset = ToolCallOffset(0, False)  # the offset of the open call
        self._missing_keys: set[str] = set()  # declared keys that the open call does not have yet
        self._enter_state(State.OPENING)

    @property
    def in_markup(self) -> bool:
        """Whether the parser is inside a tool call or an incomplete marker."""
        return bool(self.quoted_calls.group or self._detokenizer.has_special_token(self._lexer.unread))

    @property
    def is_idle(self) -> bool:
        """Whether none of the text read so far can still become content."""
        return not (self.quoted_calls.group or self._lexer.unread or self.state is State.ANSWER)

    def feed_generation_prompt(self, generation_prompt: str) -> None:
        """Parse `generation_prompt`, such as `<think>`. Prefill text is never treated as a partial marker."""
        self._lexer.append_text(generation_prompt)
        self._process_lexemes()
        start = self.quoted_calls.group.start if self.quoted_calls.group else self._lexer.offset
        if generation_prompt[start:] and not self._detokenizer.has_special_token(generation_prompt[start:]):
            self._lexer.seek(len(generation_prompt))
            self.quoted_calls.close_group()
            self._run_transition(self._build_text_lexeme(start))

    def feed(self, text: str) -> None:
        if self._detokenizer.has_special_token(text) or not self.feed_plain_text(text):
            self._lexer.append_text(text)
            self._process_lexemes()

    def feed_plain_text(self, text: str) -> bool:
        """Consume `text` and return True if it only extends the reasoning, the content or an argument.

        `text` must have no special token. This fast path handles most tokens without a table lookup. If it
        returns False, nothing was consumed.
        """
        lexer, channels = self._lexer, self.channels
        if self._scanner:
            if self._scanner.buffer_start is not None or not (
                text := lexer.consume_plain_text(text, self._markers)
            ):
                return False
            self._listener.on_arguments_delta(text)
        elif channels.in_reasoning:
            if self.state is not _REASONING or not (text := lexer.consume_plain_text(text, self._markers)):
                return False
            channels.reasoning_end = lexer.offset
            self._listener.on_reasoning(text)
        else:
            if (
                self.state is not _ANSWER
                or self.quoted_calls.undecided
                or channels.content_start_after_call is None
            ):
                return False
            may_be_name = self._compiled.name_follows_special_token and not (
                text[:1] == " " and text[1:].isalnum()
            )
            if may_be_name or not (text := lexer.consume_plain_text(text, self._markers)):
                return False
            channels.content_end = lexer.offset
            self._listener.on_content(text)
        return True

    def finish(self, *, cut: bool) -> None:
        """Parse the remaining text. Pass `cut=True` if the output was truncated instead of ended by the
        model.
        """
        self._lexer.close(Symbol.TRUNCATED if cut else Symbol.STOP)
        self._process_lexemes()

    def _process_lexemes(self) -> None:
        lexemes: list[Lexeme] = []
        while self.state is not State.DONE and not self._listener.aborted:
            if not lexemes and self._scanner:
                lexemes = self._scanner.read_lexemes()
            elif (
                not lexemes
                and (raw := self._lexer.read_lexeme(self._markers))
                and (lexeme := self._classify_lexeme(raw))
            ):
                lexemes = [lexeme]
            if not lexemes:
                return
            self._run_transition(lexemes.pop(0))

    def _run_transition(self, lexeme: Lexeme) -> None:
        previous = self.state
        transition = TRANSITIONS[previous].get(lexeme.symbol)
        if transition is None:
            self._enter_state(State.DONE)
            return self._reject_lexeme(lexeme, previous)
        if transition.next_state is not previous:
            self._enter_state(transition.next_state)
        if lexeme.symbol is Symbol.CALL_OPEN:
            was_resumed = any(label.endswith(PLAIN_TEXT_CALL) for label in self._context.ambiguities)
            was_requested = was_resumed or self.quoted_calls.was_requested(lexeme)
            if not was_requested and self.channels.score_leaked_call() >= LIKELY:
                return self._listener.on_leaked_tool_call()
            name = read_tool_name(lexeme, self._context.tools, self._compiled)
            self._open_call(name, self._register_call_offset(), lexeme.end)
        if transition.tolerated_error:
            self._report_tolerated_error(transition.tolerated_error)
        if lexeme.tolerated:
            self._report_tolerated_error(MARKER_VARIANT)
        self._dispatch_lexeme(lexeme, previous)

    def _enter_state(self, state: State) -> None:
        self.state, self._markers = state, get_state_markers(self._compiled, state)
        self._scanner: ValueScanner | BodyScanner | LiteralScanner | None = None

    def _report_tolerated_error(self, tolerated_error: ToleratedError) -> None:
        group = self.quoted_calls.group
        is_speculative = group and not group.trusted
        if tolerated_error.omitted_part not in self._compiled.absent_parts and not is_speculative:
            self._listener.report_fault(tolerated_error.kind, tolerated_error.action, tolerated_error.detail)

    def _classify_lexeme(self, lexeme: Lexeme) -> Lexeme | None:
        """Return `lexeme` reclassified by its context, or None if more text is needed.

        CALL_OPEN is unchanged after `Sure.`, becomes SPECULATIVE_START after `Never write `, and becomes
        FRAGMENT if its name is corrupted. THINK_CLOSE between backticks becomes TEXT.
        """
        compiled, lexer = self._compiled, self._lexer
        if lexeme.symbol is Symbol.HEADER and compiled.syntax.header:
            lexeme = read_message_header(lexeme, compiled.syntax.header, self._detokenizer)
        if (
            lexeme.symbol is Symbol.CALL_OPEN
            and read_tool_name(lexeme, self._context.tools, compiled) is None
        ):
            lexeme = Lexeme(Symbol.FRAGMENT, lexeme.start, lexeme.text)
        if lexeme.is_truncated and lexeme.text.isspace() and self.state is State.OPENING:
            lexeme = Lexeme(lexer.end_symbol or Symbol.TRUNCATED, lexeme.end)
        if lexeme.is_truncated and not self._detokenizer.has_special_token(lexeme.text):
            lexeme = replace(lexeme, symbol=Symbol.TEXT)
        match self.state, lexeme.symbol:
            case State.LOOKAHEAD, _:
                return self._classify_lookahead(lexeme)
            case State.SPECULATIVE, _:
                return self.quoted_calls.parse_speculatively(lexeme)
            case State.ARGUMENTS, Symbol.ARGUMENT_OPEN if has_malformed_type(lexeme, compiled):
                return Lexeme(Symbol.FRAGMENT, lexeme.start, lexeme.text)
            case State.ARGUMENTS | State.ENVELOPE, _:
                is_truncated = lexeme.is_truncated and lexer.end_symbol is Symbol.TRUNCATED
                return Lexeme(Symbol.TRUNCATED, lexeme.start) if is_truncated else lexeme
            case _, Symbol.TEXT:
                return self._classify_text(lexeme)
            case (State.REASONING, Symbol.THINK_OPEN | Symbol.THINK_CLOSE) | (_, Symbol.UNEXPECTED_THINK_TAG):
                quoted = self.channels.is_quoted_think_tag(lexeme)
                if quoted is not False:
                    lexer.seek(lexeme.end if quoted else lexeme.start)
                    return Lexeme(Symbol.TEXT, lexeme.start, lexeme.text) if quoted else None
            case _, Symbol.FRAGMENT | Symbol.SECTION_OPEN | Symbol.CALL_OPEN | Symbol.ENVELOPE_OPEN:
                return self._classify_start_marker(lexeme)
            case _, Symbol.THINK_OPEN:
                return self.quoted_calls.close_group() or lexeme
            case _, Symbol.STOP | Symbol.TRUNCATED:
                return self._classify_end_of_turn(lexeme)
        return lexeme

    def _classify_end_of_turn(self, end_lexeme: Lexeme) -> Lexeme:
        concluded = self.quoted_calls.resolve_undecided_calls(end_lexeme)
        has_leaked = concluded.symbol is Symbol.STOP and self.channels.score_leaked_call() >= CERTAIN
        if has_leaked and self.quoted_calls.flag_plain_text_call(end_lexeme.start):
            self.quoted_calls.open_group(end_lexeme)
            return Lexeme(Symbol.MALFORMED_CALL, end_lexeme.start)
        return concluded

    def _classify_text(self, text: Lexeme) -> Lexeme:
        is_padding = text.text.isspace() and text.end - self.channels.markup_end <= MAX_WHITESPACE_LENGTH
        if is_padding and Symbol.SPACE in TRANSITIONS[self.state]:
            return replace(text, symbol=Symbol.SPACE)
        if self.state is State.ANSWER and self._compiled.name_follows_special_token:
            # A call without its only start token begins with the tool name, as in `Sure.run`.
            word = _WORD_AFTER_SENTENCE.search(self._lexer.get_text(text.start - 1, text.end))
            if word and any(name.startswith(word[0]) for name in self._context.tools):
                if word[0] == text.text:
                    return replace(text, symbol=Symbol.FRAGMENT)
                self._lexer.seek(text.end - len(word[0]))
                return replace(text, text=text.text.removesuffix(word[0]))
        return text

    def _classify_start_marker(self, start_marker: Lexeme) -> Lexeme:
        """Return `start_marker`, which may be a fragment, as text where no call is possible, or as
        SPECULATIVE_START if it looks quoted.
        """
        quoted_calls, group, context = self.quoted_calls, self.quoted_calls.group, self._context
        if group and group.in_reasoning and group.calls and not (group.trusted or self.channels.in_reasoning):
            # The calls in the reasoning were drafts, because the content has its own call.
            return quoted_calls.convert_to_text(group, group.calls[-1][1])
        in_json = (
            context.expects_json and self.state is State.ANSWER and start_marker.symbol is Symbol.FRAGMENT
        )
        cannot_call = not (context.tools or self._detokenizer.has_special_token(start_marker.text))
        in_text = self.state is not State.OPENING or self.channels.in_content_block
        # If a call starts with only its name, only a separator distinguishes it from a word before a brace.
        is_name_only = (
            start_marker.symbol is Symbol.CALL_OPEN
            and start_marker.text.strip() == start_marker.slots.get("name")
        )
        if not group and (context.calls_are_text or cannot_call or in_json or (in_text and is_name_only)):
            self._lexer.seek(start_marker.end)
            return self._build_text_lexeme(start_marker.start)
        names_tool = start_marker.follower and start_marker.slots.get("name") in context.tools
        is_unmarked_list = names_tool and quoted_calls.may_be_missing_start_marker(start_marker.start)
        if quoted_calls.open_group(start_marker).trusted or (
            start_marker.symbol is Symbol.FRAGMENT and not is_unmarked_list
        ):
            return start_marker
        if start_marker.symbol is Symbol.SECTION_OPEN and not start_marker.follower:
            return Lexeme(Symbol.FRAGMENT, start_marker.start, start_marker.text)
        quoted_calls.start_speculative_parse(start_marker.start, names_tool=True)
        return Lexeme(Symbol.SPECULATIVE_START, start_marker.start, start_marker.text)

    def _classify_lookahead(self, lexeme: Lexeme) -> Lexeme:
        """Return TEXT until the detector classifies `lexeme`. A marker or the end of the turn forces a
        decision, and is reread.
        """
        lookahead, lexer, quoted_calls = self._lookahead, self._lexer, self.quoted_calls
        group = quoted_calls.group
        assert group
        assert lookahead
        start, complete = lookahead.start, lexeme.symbol not in (Symbol.TEXT, Symbol.FRAGMENT)
        text = lexer.get_text(start, lexeme.start if complete else lexeme.end)
        symbol = lookahead.classify_prefix(text, complete)
        if symbol is None and not complete:
            return Lexeme(Symbol.TEXT, lexeme.start, lexeme.text)
        lexer.seek(start + (lookahead.length if symbol is Symbol.AS_CONTENT else len(text)))
        symbol = symbol or lookahead.classify_complete_text(text, lexeme.symbol)
        if symbol is Symbol.AS_CONTENT:
            return quoted_calls.close_group() or self._build_text_lexeme(
                start if group.calls else group.start
            )
        if symbol is Symbol.SPECULATIVE_START or (symbol is Symbol.MALFORMED_CALL and not group.trusted):
            has_start_marker = (
                symbol is Symbol.SPECULATIVE_START or self._compiled.call_start_tokens.intersection(text)
            )
            names_tool = lexeme.symbol in CALL_START_SYMBOLS or "name" in lookahead.evidence
            quoted_calls.start_speculative_parse(start if has_start_marker else None, names_tool)
            lexer.seek(lexeme.end if symbol is Symbol.SPECULATIVE_START else start)
            return Lexeme(Symbol.SPECULATIVE_START, start)
        if symbol is Symbol.LEFTOVER_MARKUP and not group.calls and lexeme.symbol not in CALL_START_SYMBOLS:
            quoted_calls.close_group()
        return Lexeme(symbol, start, text)

    def _build_text_lexeme(self, start: int) -> Lexeme:
        symbol = Symbol.AS_REASONING if self.channels.in_reasoning else Symbol.AS_CONTENT
        return Lexeme(symbol, start, self._lexer.get_text(start, self._lexer.offset))

    def _dispatch_lexeme(self, lexeme: Lexeme, previous: State) -> None:
        """Notify the listener of `lexeme`. The parser has already moved from `previous` to the next state."""
        listener, channels, quoted_calls, state = self._listener, self.channels, self.quoted_calls, self.state
        match lexeme.symbol:
            case Symbol.TEXT | Symbol.MARKUP_AS_DATA if previous in _IN_CALL:
                listener.on_arguments_delta(self._detokenizer.expand_placeholders(lexeme.text))
            case Symbol.TEXT | Symbol.FRAGMENT if state is State.LOOKAHEAD and previous is not state:
                group, before = quoted_calls.open_group(lexeme), channels.get_text_before(lexeme.start)
                self._lookahead = MalformedCallDetector(
                    self._compiled, self._context, group, lexeme, before, previous
                )
                self._run_transition(self._classify_lookahead(Lexeme(Symbol.TEXT, lexeme.start, lexeme.text)))
            case Symbol.TEXT | Symbol.SPACE | Symbol.AS_CONTENT | Symbol.AS_REASONING:
                if state in _IN_TEXT and not quoted_calls.group:
                    if quoted_calls.undecided and state is State.ANSWER:
                        lexeme = quoted_calls.classify_trailing_text(lexeme)
                    channels.emit_text(lexeme.text, lexeme.start, state is State.REASONING)
            case Symbol.BRACKETS:
                listener.on_closing_brackets(lexeme.text)
            case Symbol.ENVELOPE_OPEN:
                self._call_offset = self._register_call_offset()
                channels.record_marker(lexeme)
            case Symbol.BODY_OPEN:
                self._open_body()
            case Symbol.ARGUMENT_OPEN:
                self._open_value(lexeme)
            case Symbol.ARGUMENT_CLOSE | Symbol.MISSING_END_MARKER if previous is State.VALUE:
                listener.on_argument_end(lexeme.start)
            case Symbol.CALL_CLOSE | Symbol.MISSING_END_MARKER if previous is not State.AFTER_CALL:
                self._close_call(lexeme, previous)
            case Symbol.STOP if previous is State.ANSWERED_IN_REASONING:
                start = channels.reasoning_start or 0
                channels.emit_text(
                    self._lexer.get_text(start, channels.reasoning_end), start, in_reasoning=False
                )
            case _ if lexeme.symbol not in (Symbol.UNEXPECTED_THINK_TAG, Symbol.REPARSE):
                channels.record_marker(lexeme)

    def _register_call_offset(self) -> ToolCallOffset:
        if self.channels.in_reasoning:
            detail = "a tool call ended the turn inside the reasoning"
            self._listener.report_fault("call-in-reasoning", "repaired", detail)
        self.channels.record_tool_call(self._lexer.offset)
        return self.quoted_calls.register_call_offset()

    def _open_call(self, name: str | None, call_offset: ToolCallOffset, arguments_start: int) -> None:
        tools = self._context.tools
        self._call_offset, self._missing_keys = (
            call_offset,
            set(tools.get(match_tool_name(name or "", tools) or "", ())),
        )
        if ambiguity := self.quoted_calls.ambiguities.get(call_offset.start):
            self._listener.on_suspected_tool_call(call_offset, ambiguity)
        else:
            self._listener.on_tool_call_start(name, call_offset, arguments_start)

    def _open_body(self) -> None:
        compiled, lexer, context = self._compiled, self._lexer, self._context
        form, start = compiled.unmarked_form or compiled.json, ValueOffset(lexer.offset, lexer.padding)
        ambiguity_tracker = AmbiguityTracker(str(self._call_offset.start), context.ambiguities)
        if isinstance(form, Notation):
            self._scanner = LiteralScanner(
                compiled, lexer, form, context, self._missing_keys, ambiguity_tracker
            )
            self._listener.on_body_start(form, start, self._scanner.source_map)
        else:
            assert isinstance(form, Json | Elements)
            self._scanner = BodyScanner(compiled, lexer, form, ambiguity_tracker)
            self._listener.on_body_start(form, start)

    def _open_value(self, start_marker: Lexeme) -> None:
        compiled, lexer, form = self._compiled, self._lexer, self._compiled.tagged
        assert form
        key = compiled.unescape_name(start_marker.slots["key"])
        types = [
            json_type for json_type, word in form.type_words.items() if word == start_marker.slots.get("type")
        ]
        if form.type_words and not types:
            self._report_tolerated_error(MARKER_VARIANT)
        json_type = None if not types else types[0] if len(types) == 1 else "other"
        self._listener.on_argument_start(key, json_type, ValueOffset(lexer.offset, lexer.padding), form.cdata)
        self._missing_keys.discard(key.strip(" \"'"))
        ambiguity_tracker = AmbiguityTracker(f"{self._call_offset.start} {key}", self._context.ambiguities)
        self._scanner = ValueScanner(
            compiled, lexer, start_marker, self._missing_keys, self._context.tools, ambiguity_tracker
        )

    def _close_call(self, end_marker: Lexeme, previous: State) -> None:
        self.quoted_calls.add_call(self._call_offset.start, end_marker.end)
        if previous is State.ENVELOPE:
            envelope = self._detokenizer.expand_placeholders(
                self._lexer.get_text(self.channels.markup_end, end_marker.start)
            )
            name, arguments = read_envelope(envelope)
            self._open_call(name, self._call_offset, self._call_offset.start)
            self._listener.on_body_start(Json(), ValueOffset(self._call_offset.start))
            self._listener.on_arguments_delta(arguments)
        self.channels.record_marker(end_marker)
        if previous is not State.SPECULATIVE:
            self.channels.record_tool_call(end_marker.end)
            has_end_marker = any(map(str.isalpha, self._compiled.syntax.call.close))
            self._listener.on_tool_call_end(
                by_marker=end_marker.symbol is Symbol.CALL_CLOSE and not end_marker.is_punctuation,
                is_marker_missing=end_marker.symbol is Symbol.MISSING_END_MARKER and has_end_marker,
            )

    def _reject_lexeme(self, lexeme: Lexeme, state: State) -> None:
        """Report the tool call that must be regenerated, because `state` has no transition for `lexeme`."""
        group, undecided = self.quoted_calls.group, self.quoted_calls.undecided
        if state in _IN_CALL:
            return self._listener.on_malformed_tool_call(lexeme.ambiguities)
        names_tool = self._lookahead and "name" in self._lookahead.evidence
        has_header = names_tool or self._compiled.call_start_tokens.intersection(lexeme.text)
        is_suspected = group and group.start in self.quoted_calls.ambiguities
        if (
            state is State.LOOKAHEAD
            and group
            and (undecided or group.calls)
            and not (has_header or is_suspected)
        ):
            return self._listener.on_premature_tool_call_end(
                undecided[0].start if undecided else group.calls[-1][0]
            )
        call_offset = self._call_offset if state is State.ENVELOPE else self._register_call_offset()
        self._open_call(None, call_offset, call_offset.start)
