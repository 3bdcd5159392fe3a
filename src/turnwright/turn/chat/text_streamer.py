"""Streams the text of an endpoint's response up to the first possible marker."""

from turnwright.turn.chat.syntax_registry import MarkerBuffer
from turnwright.turn.chat.text_parser import TextParser, ValidationContext
from turnwright.turn.chat.validation import ValidatedResponse
from turnwright.types.events import ChatDelta


class TextStreamer:
    """Decides which reasoning and content of one response are safe to send before it ends.

    With `may_start_in_reasoning`, the prompt may have opened the reasoning. Content is then buffered until a
    reasoning marker or the endpoint's reasoning field shows which channel it belongs to.
    """

    def __init__(self, context: ValidationContext, *, may_start_in_reasoning: bool) -> None:
        self._context, registry = context, context.registry
        self._reasoning_buffer, self._content_buffer = MarkerBuffer(registry), MarkerBuffer(registry)
        self.parser = None if may_start_in_reasoning else TextParser(registry.primary, context)
        self._unparsed_parts: list[str] = []  # the content before `parser` is created
        self._reasoning_parts: list[str] = []  # from the endpoint's reasoning field
        self._sent_reasoning_length = 0  # of `_reasoning_parts`
        self._has_inline_reasoning = False
        self._streamed_reasoning: list[str] = []
        self._content_parts: list[str] = []

    @property
    def is_complete(self) -> bool:
        return self.parser is not None and self.parser.is_complete

    @property
    def has_call_marker(self) -> bool:
        """Whether the content has a marker, after which it may be a tool call's arguments."""
        return self._content_buffer.has_marker

    def feed(self, delta: ChatDelta) -> tuple[str, str]:
        """Read `delta`, and return the reasoning and the content that can be sent now."""
        reasoning = ""
        # Some endpoints send the reasoning both in its field and in tags, so only the first source streams.
        if delta.reasoning and not self._has_inline_reasoning:
            self._reasoning_parts.append(delta.reasoning)
            reasoning = self._reasoning_buffer.feed(delta.reasoning)
            self._sent_reasoning_length += len(reasoning)
        text = self._content_buffer.feed(delta.content) if delta.content else ""
        if self.parser is None:
            text = self._buffer_until_channel_known(text, bool(self._reasoning_parts))
        content = ""
        if text and self.parser:
            self.parser.feed(text)
            inline_reasoning, content = self.parser.take_text()
            if inline_reasoning and not self._reasoning_parts:
                reasoning, self._has_inline_reasoning = inline_reasoning, True
            # Content in place of a required tool call will be discarded.
            content = "" if self._context.constraints.requires_tool_call else content
            self._content_parts.append(content)
        if self._reasoning_parts and delta.content.strip() and not (self.parser and self.parser.in_reasoning):
            # Content follows, so any markup in the reasoning was only a draft.
            reasoning += self._flush_reasoning()
        if reasoning:
            self._streamed_reasoning.append(reasoning)
        return reasoning, content

    def get_remaining_text(self, validated: ValidatedResponse) -> tuple[str, str]:
        """Return the reasoning and the content of `validated` that `feed` has not returned."""
        sent_content = "".join(self._content_parts)
        # Reasoning that the prompt opened has been sent as content, and must not be sent again.
        is_sent = (
            sent_content.strip() and validated.inline_reasoning.strip() and not self._has_inline_reasoning
        )
        reasoning = (
            None if is_sent else get_unsent_suffix("".join(self._streamed_reasoning), validated.reasoning)
        )
        content = get_unsent_suffix(sent_content, validated.content)
        return reasoning or "", _strip_overlap(
            sent_content, validated.content
        ) if content is None else content

    def _flush_reasoning(self) -> str:
        if len(self._reasoning_parts) > 1:
            self._reasoning_parts = ["".join(self._reasoning_parts)]
        [reasoning] = self._reasoning_parts
        unsent, self._sent_reasoning_length = reasoning[self._sent_reasoning_length :], len(reasoning)
        if unsent:
            self._reasoning_buffer = MarkerBuffer(self._context.registry)
        return unsent

    def _buffer_until_channel_known(self, text: str, has_reasoning: bool) -> str:
        """Buffer `text`. Once its initial channel is known, create `parser` and return all buffered text."""
        self._unparsed_parts.append(text)
        syntax = self._context.registry.primary
        if not (has_reasoning or any(prefix in text for prefix in syntax.reasoning_prefixes)):
            return ""
        text = "".join(self._unparsed_parts)
        in_reasoning = not has_reasoning and syntax.is_reasoning_start_missing(text)
        self.parser = TextParser(syntax, self._context, in_reasoning=in_reasoning)
        return text


def get_unsent_suffix(sent: str, text: str) -> str | None:
    """Return the part of `text` after the prefix `sent`, or None if it has another prefix.

    Whitespace is not compared, since syntaxes differ in their padding: "a b" and "a\\nb c" return " c".
    """
    if text.startswith(sent):
        return text[len(sent) :]
    offset = 0
    for word in sent.split():
        start = text.find(word, offset)
        if start < 0 or text[offset:start].strip():
            return None
        offset = start + len(word)
    return text[offset:]


def _strip_overlap(sent: str, text: str) -> str:
    """Return `text` without the prefix that ends `sent`: "Add them. It is" and "It is 7." return " 7.".

    This applies to reasoning that the prompt opened, which is sent as content until its end marker arrives.
    """
    content = text.lstrip()
    start = sent.find(content[:1]) if content else -1
    while start >= 0 and not content.startswith(sent[start:]):
        start = sent.find(content[0], start + 1)
    return text if start < 0 else content[len(sent) - start :]
