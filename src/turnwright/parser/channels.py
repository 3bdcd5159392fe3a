"""Tracks the two text channels, reasoning and content: which is open, and the offsets of each."""

import re

from turnwright.parser.compiled_syntax import CompiledSyntax
from turnwright.parser.lexer import Lexeme, Lexer, Symbol
from turnwright.parser.listener import ParserContext, ParserListener
from turnwright.types.syntax import SLOT

FENCE = re.compile(r"`{3,}|(?<=\n)~{3,}")
# Thresholds for `score_leaked_call`. Forcing a tool call requires all the evidence. Preventing a later call
# from being delivered before the leaked one requires less.
CERTAIN, LIKELY = 3, 2
_OPENS_CODE_SPAN = re.compile(r"(?:\A|[\s(])`(?:<[^`\n]*)?\Z")
_BEFORE_A_QUOTATION = tuple(" \t`\"'([*>“‘「")
_BLOCK_QUOTE = re.compile(r"[\s>]*")
_LOOK_BACK = 80
# A string or code span, whose opening quote does not follow a word. Group 2 is empty if it is not closed.
_QUOTED_SPAN = re.compile(r"""(?<!\w)[rbf]?(["'`])(?:(?!\1).)*(\1?)""")


def find_open_fence(text: str, open_fence: str = "") -> str:
    """Return the code fence that is open after `text`, or "" if none is. `open_fence` was open before it."""
    for fence in FENCE.findall(text):
        open_fence = fence if not open_fence else "" if fence.startswith(open_fence) else open_fence
    return open_fence


def find_open_quote(text: str) -> str:
    """Return the quote that is open at the end of the last line of `text`, or "". `sed 's/a` returns `'`."""
    spans = _QUOTED_SPAN.findall(text.rpartition("\n")[2])
    return spans[-1][0] if spans and not spans[-1][1] else ""


class ChannelTracker:
    """Emits reasoning and content to the listener, and supports queries about the preceding text."""

    def __init__(
        self, compiled: CompiledSyntax, lexer: Lexer, context: ParserContext, listener: ParserListener
    ) -> None:
        self._compiled, self._detokenizer, self._lexer = compiled, compiled.detokenizer, lexer
        self._context, self._listener = context, listener
        self.in_reasoning = False
        self.in_content_block = False  # the last marker was the content's start marker
        self.reasoning_start: int | None = None
        self.reasoning_end = self.content_start = self.content_end = 0
        self.markup_end = 0  # the end offset of the last marker
        self.content_start_after_call: int | None = None  # None if no content follows the last tool call
        self._open_fence, self._fences_counted_until = "", 0
        self._content_quotes_tags = context.expects_json  # if true, a think tag in the content is text

    def record_marker(self, marker: Lexeme) -> None:
        self.markup_end, self.in_content_block = marker.end, marker.symbol is Symbol.CONTENT_OPEN
        if marker.symbol in (Symbol.THINK_OPEN, Symbol.THINK_CLOSE, Symbol.CONTENT_OPEN):
            self.in_reasoning = marker.symbol is Symbol.THINK_OPEN
            self.reset_fence_scan(marker.end, "")
            if self.in_reasoning:
                self.reasoning_start = self.reasoning_end = marker.end
            elif not self.content_end:
                self.content_start = marker.end

    def record_tool_call(self, end: int) -> None:
        """Record a tool call that ends at `end`. It ends the reasoning, and its code fences are ignored."""
        self.in_reasoning, self._fences_counted_until, self.content_start_after_call = False, end, None

    def emit_text(self, placeholder_text: str, start: int, in_reasoning: bool) -> None:
        """Emit the text from `start` to the lexer's offset, without hidden special tokens."""
        self.in_reasoning, detokenizer = in_reasoning, self._detokenizer
        if detokenizer.has_special_token(placeholder_text):
            if self._context.calls_are_text:
                placeholder_text = detokenizer.expand_placeholders(placeholder_text)
            elif detokenizer.has_hidden_special_token(placeholder_text):
                self._listener.report_fault(
                    "marker-leak", "dropped", "a special token appeared outside any marker"
                )
            else:
                self._content_quotes_tags |= not in_reasoning
            placeholder_text = detokenizer.expand_quotable_placeholders(placeholder_text)
        if placeholder_text and in_reasoning:
            self.reasoning_end = self._lexer.offset
            self._listener.on_reasoning(placeholder_text)
        elif placeholder_text:
            if not self.content_end:
                self.content_start = start
            if self.content_start_after_call is None:
                self.content_start_after_call = start
            self.content_end = self._lexer.offset
            self._listener.on_content(placeholder_text, self.content_end)

    def get_text_before(self, offset: int) -> str:
        """Return up to 80 characters before `offset`, starting after the last marker."""
        since = self.markup_end if self.markup_end <= offset else 0
        return self._lexer.get_text(max(since, offset - _LOOK_BACK), offset)

    def get_open_fence(self, offset: int) -> str:
        """Return the code fence open at `offset`. Offsets must not decrease, except after
        `reset_fence_scan`.
        """
        text = self._lexer.get_text(self._fences_counted_until, offset)
        self.reset_fence_scan(
            max(self._fences_counted_until, offset), find_open_fence(text, self._open_fence)
        )
        return self._open_fence

    def reset_fence_scan(self, offset: int, open_fence: str) -> None:
        """Match code fences again from `offset`, where `open_fence` is open."""
        self._open_fence, self._fences_counted_until = open_fence, offset

    def follows_quote_or_space(self, offset: int) -> bool:
        """Return whether a space, an opening quote, an opening bracket or a block quote precedes `offset`."""
        line = self.get_text_before(offset).rpartition("\n")[2]
        if line.endswith(">"):
            return bool(_BLOCK_QUOTE.fullmatch(line))
        is_closing_quote = line.endswith(("`", '"')) and line[-2:-1] not in ("", " ", "(", line[-1])
        return line.endswith(_BEFORE_A_QUOTATION) and not (is_closing_quote and line.count(line[-1]) % 2 == 0)

    def is_quoted_think_tag(self, tag: Lexeme) -> bool | None:
        """Return whether the text only mentions `tag`, as in "It splits on `</think>`."

        Return None if that depends on the next character, which has not arrived.
        """
        before = self.get_text_before(tag.start)
        if self._detokenizer.has_hidden_special_token(tag.text) or tag.end in self._context.injected_ends:
            return False
        if tag.symbol is Symbol.UNEXPECTED_THINK_TAG:
            in_code_span = before.count("`") % 2 == 1 or bool(find_open_quote(before))
            looks_quoted = bool(self.get_open_fence(tag.start)) or self.follows_quote_or_space(tag.start)
            return self._content_quotes_tags or in_code_span or looks_quoted
        if tag.symbol is Symbol.THINK_OPEN:
            return bool(before.strip())
        if not _OPENS_CODE_SPAN.search(before):
            return False
        following = self._lexer.get_text(tag.end, tag.end + 1)
        return following == "`" if following or self._lexer.end_symbol else None

    def score_leaked_call(self) -> int:
        """Return a score from 0 to 3 for a tool call leaked into the content, which must end in an end
        marker.

        If no end marker is a special token, a call with a corrupted start marker looks like text until it
        ends. One point each is given for a markup word, a tool name and one of that tool's keys. For Llama 3
        and a tool `run` with the key `cmd`, `name": "run", "parameters": {"cmd": "ls"}}` scores 3.
        """
        compiled, context, start = self._compiled, self._context, self.content_start_after_call
        if start is None or context.expects_json or compiled.has_fences or compiled.has_special_end_marker:
            return 0
        call, section = compiled.syntax.call, compiled.syntax.section
        text = (
            self._lexer.get_text(start, self.content_end)
            .rstrip()
            .removesuffix(call.separator.strip())
            .rstrip()
        )
        end_markers = (call.close.strip(), section.close.strip() if section else "")
        end_marker = next(
            (end_marker for end_marker in end_markers if end_marker and text.endswith(end_marker)), None
        )
        if end_marker is None or len(FENCE.findall(text)) % 2:
            return 0
        words = set(re.findall(r"[\w.-]+", text))
        format_word = (re.findall(r"\w+", end_marker) or re.findall(r"\w+", SLOT.split(call.open)[-1]))[-1:]
        tool_scores = (
            (name in words) + (not words.isdisjoint(keys) if keys else name in words)
            for name, keys in context.tools.items()
        )
        score = (not words.isdisjoint(format_word)) + max(tool_scores, default=0)
        # If calls start with a special token, JSON without one is more likely an example.
        is_unmarked_json = not any(map(str.isalpha, end_marker)) and compiled.call_start_tokens
        return min(score, LIKELY) if is_unmarked_json else score
