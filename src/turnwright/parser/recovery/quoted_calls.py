"""Decides from their context whether tool calls are intended or only quoted.

    Let me look. CALL                       intended: it ends the turn
    Let me look:CALL Done.                  intended: nothing shows that it is quoted
    Never write CALL as it deletes things.  quoted: it is inside a sentence
    CALL, and later an unmatched fence      quoted: that fence closes a code block around it
    Back up with CALL and clean up. CALL    ambiguous: the second call must not run without the first

Calls that may be quoted are parsed *speculatively*: start and end markers are paired and nothing is
reported, so that an error in an example causes no resume. Confirmed calls are then parsed again in full.
"""

import re
from dataclasses import dataclass

from turnwright.parser.arguments.json.scanner import BracketCounter
from turnwright.parser.channels import FENCE, ChannelTracker, find_open_fence
from turnwright.parser.compiled_syntax import CompiledSyntax
from turnwright.parser.detokenizer import PLACEHOLDERS
from turnwright.parser.lexer import CALL_START_SYMBOLS, Lexeme, Lexer, Symbol
from turnwright.parser.listener import (
    MID_SENTENCE_CALL,
    PLAIN_TEXT_CALL,
    ParserContext,
    ParserListener,
    ToolCallOffset,
)
from turnwright.parser.recovery.markers import (
    get_call_evidence_regex,
)
from turnwright.parser.recovery.plain_text_calls import is_plain_call

# Matches after the start of a line, a colon, or the end of a sentence, but not after `e.g.` or `1.`.
_SENTENCE_BOUNDARY = re.compile(
    r"(?:\A {0,3}|\n|\n```+|(?<!e\.g|i\.e)(?<!\n\d)(?<!\A\d)[.!?:。！？：][\"”)*]{0,2} *)\Z"
)
_JOINS_CALLS = re.compile(r",? ?(?:and )?\w+,? ?")  # such as ` and then `
_LIKE_END_MARKER = re.compile(rf"(?:[>}}\]){PLACEHOLDERS}]|<[/\w>]{{1,24}})\s*\Z")
_ENDS_IN_A_WORD = re.compile(r"\w\Z")
_CONTINUES_SENTENCE = re.compile(r" [a-z]")
_AFTER_WORD_AND_SPACE = re.compile(r"[^\s>] \Z")
_FENCE_WITH_LANGUAGE = re.compile(r"(?:`{3,}|~{3,})\w+\n")
_ENDINGS = (Symbol.STOP, Symbol.TRUNCATED, Symbol.CONTENT_CLOSE, Symbol.MESSAGE_END)
# After this many consecutive speculative calls, all are confirmed, so that a tool-call loop can be stopped.
_MAX_SPECULATIVE_CALLS = 32


@dataclass(frozen=True, slots=True)
class ToolCallGroup:
    """Consecutive tool calls with no text between them."""

    start: int
    in_reasoning: bool
    open_fence: str  # the code fence that is open before it
    looks_quoted: bool
    allows_trailing_text: bool  # it stays a call if text follows, unless that closes a fence around it
    trusted: bool  # it is parsed immediately, not speculatively
    calls: list[tuple[int, int]]  # the start and end offset of each closed call


class QuotedCallDetector:
    """Classifies groups of tool calls as intended or quoted.

    A method that returns AS_CONTENT, AS_REASONING or REPARSE has moved the lexer to where parsing continues.
    """

    def __init__(
        self,
        compiled: CompiledSyntax,
        lexer: Lexer,
        channels: ChannelTracker,
        context: ParserContext,
        listener: ParserListener,
    ) -> None:
        self._compiled, self._lexer, self._channels = compiled, lexer, channels
        self._context, self._listener = context, listener
        self.confirmed_calls = list(context.confirmed_calls)
        self.group: ToolCallGroup | None = None  # the open group
        self.undecided: list[ToolCallGroup] = []  # groups followed by text, which may still be quoted
        self.ambiguities: dict[int, str] = {}  # by offset, the label of each group that needs a resume
        self._has_seen_end = False  # no later call in the turn could be delivered before a quoted one
        self.think_close: int | None = None  # the offset of the first one in the speculative call
        self._unclosed: list[int | None] = []  # for each unmatched start marker, the next one's offset
        self._names_tool = False  # the speculative markup has a tool name
        self._bracket_counter: BracketCounter | None = None  # counts from the last speculative start marker
        self._unclosed_example_end = 0  # calls before this offset may be in an unclosed example

    def open_group(self, first: Lexeme) -> ToolCallGroup:
        """Return the open group, or create one at the lexeme `first` and classify its context."""
        if self.group is None:
            channels, context = self._channels, self._context
            before = channels.get_text_before(first.end - len(first.text.lstrip()))
            in_new_message = self._compiled.starts_new_message(first.text)
            follows_real_call = self.undecided and self.undecided[-1].allows_trailing_text
            joins_calls = follows_real_call and _JOINS_CALLS.fullmatch(before)
            is_separate = in_new_message or joins_calls or _SENTENCE_BOUNDARY.search(before)
            in_sentence = not is_separate and channels.follows_quote_or_space(first.start)
            open_fence = "" if in_new_message else channels.get_open_fence(first.start)
            looks_quoted = bool(open_fence) or in_sentence
            must_end_turn = (
                channels.in_reasoning
                or not context.tools
                or first.start < self._unclosed_example_end
                or (context.expects_json and channels.content_end > 0)
            )
            is_intended = any(start < first.end and first.start <= end for start, end in self.confirmed_calls)
            trusted = is_intended or (
                first.symbol is not Symbol.TEXT
                and self._compiled.has_structural_marker(first.text)
                and not (looks_quoted or must_end_turn)
                and all(group.trusted for group in self.undecided)
            )
            allows_trailing_text = is_intended or not (in_sentence or must_end_turn)
            self.group = ToolCallGroup(
                first.start,
                channels.in_reasoning,
                open_fence,
                looks_quoted,
                allows_trailing_text,
                trusted,
                [],
            )
        return self.group

    def was_requested(self, start_marker: Lexeme) -> bool:
        """Return whether a resume requested the call that starts at `start_marker`."""
        group_start = self.group.start if self.group else start_marker.start
        return any(
            start < start_marker.end and group_start <= end for start, end in self._context.confirmed_calls
        )

    def register_call_offset(self) -> ToolCallOffset:
        """Return the offset of the call that is starting, and confirm its group for any later resume."""
        assert self.group
        if self.group.calls:
            return ToolCallOffset(self.group.calls[-1][1], follows_call=True)
        self.confirmed_calls.append((self.group.start, self.group.start))
        return ToolCallOffset(self.group.start, follows_call=False)

    def add_call(self, start: int, end: int) -> None:
        assert self.group
        self.group.calls.append((start, end))

    def close_group(self) -> Lexeme | None:
        """Close the open group because text follows. Return its calls as text if they are quoted, else
        None.
        """
        group, self.group = self.group, None
        if not (group and group.calls):
            return None
        end = self._get_group_end(group)
        has_structure = group.trusted or self._compiled.has_structural_marker(
            self._lexer.get_text(group.start, end)
        )
        is_intended = group.allows_trailing_text and not self._interrupts_sentence(group, end)
        if has_structure and (is_intended or self._may_be_reordered(group)):
            self.undecided.append(group)
            return None
        return self.convert_to_text(group, end)

    def classify_trailing_text(self, text_lexeme: Lexeme) -> Lexeme:
        """Return the lexeme to emit for `text_lexeme`, which follows undecided calls.

        A fence that closes a code block around those calls converts them to text. After speculative calls
        nothing is emitted, because the text is read again.
        """
        since = min(max(self._channels.markup_end, text_lexeme.start - 3), text_lexeme.start)
        fenced = next((group for group in self.undecided if group.open_fence and not group.trusted), None)
        if fenced and FENCE.search(self._lexer.get_text(since, self._lexer.offset)):
            text_lexeme = self._convert_undecided_to_text(fenced, self._lexer.offset)
        is_speculative = self.undecided and not self.undecided[-1].trusted
        return Lexeme(text_lexeme.symbol, text_lexeme.start) if is_speculative else text_lexeme

    def resolve_undecided_calls(self, end_lexeme: Lexeme) -> Lexeme:
        """Resolve all undecided calls at `end_lexeme`, the end of the turn. After truncation, speculative
        calls are text.
        """
        group, is_truncated = self.group, end_lexeme.symbol is Symbol.TRUNCATED
        if group and group.calls and not group.trusted:
            end = self._get_group_end(group)
            is_intended = not is_truncated and self._is_intended_call(
                group, self._lexer.get_text(group.start, end)
            )
            return self._reparse_groups(group) if is_intended else self.convert_to_text(group, end)
        if speculative := [group for group in self.undecided if not group.trusted]:
            if not is_truncated and (
                intended := [group for group in speculative if group.allows_trailing_text]
            ):
                return self._reparse_groups(intended[-1])
            self._has_seen_end = True
            return self._convert_undecided_to_text(
                speculative[0], end_lexeme.start if is_truncated else speculative[0].calls[-1][1]
            )
        ends = [*(later.start for later in self.undecided[1:]), group.start if group else end_lexeme.start]
        for earlier, end in zip(self.undecided, ends, strict=False):
            if self._has_unmatched_fence(earlier.calls[-1][1], end):
                return self._convert_undecided_to_text(earlier, end)
        if self.undecided:
            self._listener.report_fault("phantom-call", "reported", "text followed a tool call")
        return end_lexeme

    def _interrupts_sentence(self, group: ToolCallGroup, end: int) -> bool:
        """Return whether `group`, which ends at `end`, is between a word and the rest of its sentence."""
        return bool(
            _ENDS_IN_A_WORD.match(self._lexer.get_text(group.start - 1, group.start))
            and not self._lexer.get_text(group.start, group.start + 1).isspace()
            and _CONTINUES_SENTENCE.match(self._lexer.get_text(end, end + 2))
            and not any(start <= group.start <= stop for start, stop in self._context.confirmed_calls)
        )

    def _may_be_reordered(self, group: ToolCallGroup) -> bool:
        """Return whether `group` may be intended, because only its position in a sentence suggests a
        quote.
        """
        context = self._context
        return bool(
            context.tools
            and not (self._has_seen_end or context.expects_json or group.in_reasoning or group.open_fence)
            and group.start >= self._unclosed_example_end
            and _AFTER_WORD_AND_SPACE.match(self._lexer.get_text(group.start - 2, group.start))
        )

    def _has_unmatched_fence(self, start: int, end: int) -> bool:
        """Return whether the text from `start` to `end` has a closing code fence that it did not open."""
        text = self._lexer.get_text(start, end)
        first = FENCE.search(text)
        return bool(first and find_open_fence(text) and not _FENCE_WITH_LANGUAGE.match(text, first.start()))

    def flag_plain_text_call(self, offset: int) -> bool:
        """Mark the text at `offset` for a resume and return True, unless it was already retried."""
        label = f"{offset} {PLAIN_TEXT_CALL}"
        if is_new := label not in self._context.ambiguities:
            self.ambiguities[offset] = label
        return is_new

    def may_be_missing_start_marker(self, start: int) -> bool:
        """Return whether a list at `start` may be calls without their start marker. Examples follow
        whitespace.
        """
        follows_space = self._channels.content_end and self._lexer.get_text(start - 1, start).isspace()
        return self._compiled.layout.may_omit_start_marker and not follows_space

    def start_speculative_parse(self, opened_at: int | None, names_tool: bool) -> None:
        self._unclosed, self._names_tool = [None], names_tool
        self._bracket_counter = None if opened_at is None else BracketCounter(self._lexer, opened_at)

    def parse_speculatively(self, lexeme: Lexeme) -> Lexeme:
        """Consume `lexeme` in a speculative call. Return TEXT until the call closes or is classified."""
        group, unclosed, symbol = self.group, self._unclosed, lexeme.symbol
        assert group
        ends_content = self._compiled.think_close_ends_content and not group.in_reasoning
        # At the group's start it would end nothing, and the same text would be parsed in an infinite loop.
        if symbol is Symbol.THINK_CLOSE and ends_content and lexeme.start > group.start:
            symbol = Symbol.CONTENT_CLOSE
        # A malformed group is reread from its start, so its own start marker must not count as a nested one.
        if symbol in CALL_START_SYMBOLS and lexeme.start > group.start:
            if self.think_close is not None:
                return self.convert_to_text(group, lexeme.start)
            has_start_marker = self._bracket_counter is not None
            unclosed[-1], self._bracket_counter = (
                unclosed[-1] or lexeme.start,
                BracketCounter(self._lexer, lexeme.start),
            )
            if not has_start_marker and self._is_plain_text_before_call(group, lexeme):
                is_call = self._is_intended_unclosed_call(group, lexeme.start)
                return self._reparse_groups(group) if is_call else self.convert_to_text(group, lexeme.start)
            if symbol is not Symbol.SECTION_OPEN or lexeme.follower:
                unclosed.append(None)
        elif symbol is Symbol.CALL_CLOSE and self._is_call_end(lexeme):
            unclosed.pop()
            if not unclosed:
                may_be_loop = group.in_reasoning or not group.looks_quoted
                is_loop = may_be_loop and len(group.calls) >= _MAX_SPECULATIVE_CALLS
                return self._reparse_groups(group) if is_loop else lexeme
        elif symbol is Symbol.THINK_CLOSE and group.in_reasoning:
            self.think_close = self.think_close or lexeme.start
            if lexeme.end in self._context.injected_ends or not self._names_tool:
                return self.convert_to_text(group, lexeme.start)
        elif symbol in _ENDINGS:
            end = unclosed[-1] or lexeme.start
            if (
                symbol is not Symbol.TRUNCATED
                and self.think_close is None
                and self._is_intended_unclosed_call(group, end)
            ):
                return self._reparse_groups(group)
            self._unclosed_example_end = lexeme.start if self.think_close is None else 0
            return self.convert_to_text(group, end)
        return Lexeme(Symbol.TEXT, lexeme.start, lexeme.text)

    def _is_plain_text_before_call(self, group: ToolCallGroup, start_marker: Lexeme) -> bool:
        """Return whether `group` has none of the format's markers, so `start_marker` is not nested in it."""
        compiled, text = self._compiled, self._lexer.get_text(group.start, start_marker.start)
        has_markers = compiled.has_structural_marker(text) or get_call_evidence_regex(compiled).search(text)
        return compiled.detokenizer.has_special_token(start_marker.text) and not (
            has_markers or group.in_reasoning
        )

    def _is_call_end(self, end_marker: Lexeme) -> bool:
        """Return whether `end_marker` closes the speculative call.

        One that can occur in ordinary text counts only after a start marker, and mid-text only if brackets
        balance.
        """
        if not end_marker.follower or (
            end_marker.follower == "answer" and not self._channels.in_content_block
        ):
            return True
        if self._bracket_counter is None:
            return False
        return end_marker.follower != "text" or self._bracket_counter.is_complete(end_marker.end)

    def convert_to_text(self, group: ToolCallGroup, end: int) -> Lexeme:
        """Return `group` as quoted text, up to `end` or to a reasoning end marker inside it."""
        is_complete = bool(group.calls) and self.think_close is None
        text = self._lexer.get_text(group.start, self.think_close or end)
        self._lexer.seek(group.start + len(text))
        self.group = self.think_close = None
        if group.trusted:
            self._listener.on_quoted_tool_calls(group.start)
        if self._context.tools and not group.in_reasoning and (is_complete or self._names_tool):
            detail = "a tool call was classified as quoted, and returned as text"
            self._listener.report_fault("phantom-call", "reported", detail)
        symbol = Symbol.AS_REASONING if group.in_reasoning else Symbol.AS_CONTENT
        return Lexeme(
            symbol, group.start, self._compiled.detokenizer.expand_placeholders(text) if is_complete else text
        )

    def _convert_undecided_to_text(self, first: ToolCallGroup, end: int) -> Lexeme:
        self.undecided = self.undecided[: self.undecided.index(first)]
        self._channels.reset_fence_scan(first.start, first.open_fence or "```" * first.trusted)
        return self.convert_to_text(first, end)

    def _reparse_groups(self, last: ToolCallGroup) -> Lexeme:
        """Confirm every speculative group up to `last`, and move the lexer back to the first."""
        earlier = [group for group in self.undecided if not group.trusted and group.start < last.start]
        groups = [*earlier, last]
        if MID_SENTENCE_CALL not in self._context.ambiguities:
            self.ambiguities |= {
                one.start: MID_SENTENCE_CALL for one in earlier if not one.allows_trailing_text
            }
        self.confirmed_calls += [(group.start, group.start) for group in groups]
        self.undecided = [group for group in self.undecided if group.trusted]
        self.group = self.think_close = None
        self._lexer.seek(groups[0].start)
        self._channels.reset_fence_scan(groups[0].start, groups[0].open_fence)
        self._channels.in_reasoning = groups[0].in_reasoning
        return Lexeme(Symbol.REPARSE, groups[0].start)

    def _get_group_end(self, group: ToolCallGroup) -> int:
        """Return the end offset of `group`, including trailing markers unless they ended the reasoning."""
        in_same_channel = self._channels.in_reasoning == group.in_reasoning
        return max(group.calls[-1][1], self._channels.markup_end if in_same_channel else 0)

    def _is_intended_call(self, group: ToolCallGroup, text: str) -> bool:
        """Return whether the markup `text`, which ends the turn, is an intended call.

        Without a special token, it must neither look quoted nor start with a special token's text.
        """
        has_special_token_text = text.lstrip().startswith(self._compiled.start_marker_text)
        is_call = self._compiled.has_structural_marker(text) or not (
            group.looks_quoted or has_special_token_text
        )
        return is_call and (self._names_tool or not group.in_reasoning)

    def _is_intended_unclosed_call(self, group: ToolCallGroup, end: int) -> bool:
        """Return whether `group`, which has no end marker and extends to `end`, is an intended call.

        `{"name": "run", "arguments": {}}` is a call if it is the entire content, and quoted after `Like this:
        `.
        """
        text, channels, precedes_call = (
            self._lexer.get_text(group.start, end),
            self._channels,
            self._unclosed[-1],
        )
        self._names_tool |= any(f'"{name}"' in text for name in self._context.tools)
        ends_like_call = bool((self._names_tool or precedes_call) and _LIKE_END_MARKER.search(text[-80:]))
        if not self._compiled.has_structural_marker(text):
            is_entire_content = not self._lexer.get_text(channels.content_start, channels.content_end).strip()
            is_list = text.startswith("[") and self.may_be_missing_start_marker(group.start)
            tools, has_special_end_marker = self._context.tools, self._compiled.has_special_end_marker
            # If both markers are ordinary text and corrupted, only the name and parts of tags remain.
            has_corrupted_markers = (
                ends_like_call
                and ('"arguments"' in text if is_list else ">" in text and not has_special_end_marker)
                and any(f'"{name}"' in text or f"={name}" in text for name in tools)
            )
            if has_corrupted_markers and precedes_call and "{" in text:
                # as text, it would be skipped before the next call
                return self._is_intended_call(group, text)
            may_be_call = is_entire_content or precedes_call or is_list or text.lstrip().startswith("<")
            is_call = has_corrupted_markers or (may_be_call and is_plain_call(text, tools))
            return (
                bool(is_call)
                and self._is_intended_call(group, text)
                and self.flag_plain_text_call(group.start)
            )
        if ends_like_call:
            return self._is_intended_call(group, text)
        return (
            group.allows_trailing_text
            and self._compiled.has_structural_marker(text)
            and not FENCE.search(text)
        )
