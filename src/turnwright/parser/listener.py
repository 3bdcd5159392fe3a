"""The parser's input context and its listener protocol. All offsets are lexer offsets."""

from bisect import bisect_left
from collections.abc import Collection, Mapping
from typing import NamedTuple, Protocol

from turnwright.parser.arguments.results import Repair
from turnwright.types.events import FaultAction
from turnwright.types.syntax import BodyForm

# Labels of ambiguities in well-formed output. The output is delivered as written if they recur.
PLAIN_TEXT_CALL = "plain text call"  # the label starts with the text's offset
MID_SENTENCE_CALL = "mid-sentence call"


class ParserContext(NamedTuple):
    """The parser's inputs from the request and from earlier attempts."""

    tools: Mapping[str, Collection[str]]  # argument names by tool name
    expects_json: bool = False
    calls_are_text: bool = False  # the client defines and parses its own tool call format
    confirmed_calls: tuple[tuple[int, int], ...] = ()  # a call that overlaps one of these spans is not quoted
    injected_ends: tuple[int, ...] = ()  # the end offset of each span that a resume injected
    ambiguities: frozenset[str] = frozenset()  # labels of the ambiguities that were already retried
    repairs: bool = True


class ValueOffset(NamedTuple):
    """The start of a body or value: `offset`, plus any prefix of `padding` that the model generates."""

    offset: int
    padding: str = ""


class ToolCallOffset(NamedTuple):
    """The offset at which to truncate the output, to regenerate a tool call from its header."""

    start: int
    follows_call: bool


class SourceMap:
    """Maps offsets in JSON that was translated from a literal format to output offsets, for a resume."""

    def __init__(self, start: int) -> None:
        self._lengths, self._sources = [0], [(start, "")]
        self.unread_until = start  # the body's end offset, if misplaced quotes stopped the translation
        self.repairs: dict[Repair, None] = {}  # made during the translation

    def add_segment(self, length: int, end: int, quote: str) -> None:
        """Record `length` JSON characters whose source ends at `end`. They must be atomic or copied
        verbatim.
        """
        self._lengths.append(self._lengths[-1] + length)
        self._sources.append((end, quote))

    def get_source_offset(self, length: int) -> tuple[int, str]:
        """Return the output offset for the JSON prefix of `length`, and the quote of any string open
        there.
        """
        chunk = bisect_left(self._lengths, length)
        end, quote = self._sources[chunk]
        return end - (self._lengths[chunk] - length), quote


class ParserListener(Protocol):
    """Receives the parser's events."""

    @property
    def aborted(self) -> bool:
        """Whether the parser must stop reading."""

    def on_reasoning(self, text: str) -> None: ...
    def on_content(self, text: str, end: int | None = None) -> None:
        """Handle content text. `end` is its end offset, and is omitted for text that was not buffered."""

    def report_fault(self, kind: str, action: FaultAction, detail: str) -> None: ...

    def on_tool_call_start(self, name: str | None, call_offset: ToolCallOffset, arguments_start: int) -> None:
        """Handle the start of a tool call. If `name` is None, the header is malformed and no events
        follow.
        """

    def on_body_start(self, form: BodyForm, start: ValueOffset, source_map: SourceMap | None = None) -> None:
        """Handle the start of a body. With `source_map`, it is in a literal format and is reported as
        JSON.
        """

    def on_argument_start(self, key: str, json_type: str | None, start: ValueOffset, cdata: bool) -> None: ...
    def on_argument_end(self, end: int) -> None: ...

    def on_arguments_delta(self, text: str) -> None:
        """Handle the next `text` of the open body or value."""

    def on_closing_brackets(self, text: str) -> None:
        """Handle `text`, the body's final brackets, which must not be appended to an unterminated string."""

    def on_tool_call_end(self, by_marker: bool, is_marker_missing: bool = False) -> None:
        """Handle the end of a tool call. `by_marker` and `is_marker_missing` are both false if the end marker
        is only punctuation.
        """

    def on_malformed_tool_call(self, ambiguities: tuple[str, ...]) -> None:
        """Handle malformed or ambiguous markup in the open tool call, with the labels `ambiguities`. No
        events follow.
        """

    def on_suspected_tool_call(self, call_offset: ToolCallOffset, ambiguity: str) -> None:
        """Handle text that may be a tool call, labelled `ambiguity`. No events follow."""

    def on_leaked_tool_call(self) -> None:
        """Handle a new tool call that follows a malformed one which was already emitted as content."""

    def on_quoted_tool_calls(self, start: int) -> None:
        """Discard the tool calls from offset `start`, which were quoted. That span is emitted again as
        text.
        """

    def on_premature_tool_call_end(self, start: int) -> None:
        """Handle unmatched end markers, which show that the call at offset `start` may have ended too
        early.
        """
