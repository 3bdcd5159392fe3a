"""Parses an endpoint's text in one syntax, with the same parser and output processor as token mode."""

import re
from collections.abc import Sequence

from msgspec import Struct

from turnwright.parser.arguments.json.lenient_parsing import read_string
from turnwright.parser.lexer import Lexeme, Symbol
from turnwright.parser.parser import OutputParser
from turnwright.parser.tool_call_header import read_tool_name
from turnwright.turn.chat.mistyped_values import convert_mistyped_values
from turnwright.turn.chat.syntax_registry import SyntaxRegistry, TextSyntax
from turnwright.turn.constraints import RequestConstraints
from turnwright.turn.event_buffer import EventBuffer, FaultLog
from turnwright.turn.output_processor import AbortSignal, OutputProcessor
from turnwright.turn.result import OutputError
from turnwright.types.events import Content, Reasoning, ToolCallDelta
from turnwright.types.settings import TurnSettings

# The markup that endpoints' parsers leave around a tool name: a namespace, or the rest of a header.
_NAME_MARKUP = re.compile(r"\A\s*(?:functions\.)?|(?::\d+|<\|channel\|>\w*)?\s*\Z")


class RepeatedAmbiguities(frozenset[str]):
    """The ambiguities of earlier attempts. If an attempt repeats one, the markup in its value is data.

    Each label starts with its tool call's offset, which is ignored because it differs between attempts.
    """

    def __contains__(self, label: object) -> bool:
        return str(label).lstrip("0123456789") in {known.lstrip("0123456789") for known in self}


class ValidationContext(Struct, frozen=True):
    """The inputs, other than the response itself, that parsing and validation need."""

    registry: SyntaxRegistry
    constraints: RequestConstraints
    settings: TurnSettings
    ambiguities: frozenset[str]
    starts_in_reasoning: bool = False  # the endpoint's prompt is known to end inside the reasoning


class TextParser:
    """A parse of one text in `text_syntax`. The results are in `output`, `events` and `faults`."""

    def __init__(
        self, text_syntax: TextSyntax, context: ValidationContext, *, in_reasoning: bool = False
    ) -> None:
        constraints, syntax = context.constraints, text_syntax.syntax
        self.text_syntax, self._constraints, self._starts_in_reasoning = (
            text_syntax,
            constraints,
            in_reasoning,
        )
        self._repairs = context.settings.repair
        self._input_parts: list[str] = []
        self.events, self.faults = EventBuffer(hides_reasoning=False), FaultLog()
        # An endpoint cannot resume inside a tool call, so even long arguments are not streamed.
        self.output = OutputProcessor(
            constraints,
            context.settings,
            self.events,
            self.faults,
            context.ambiguities,
            streams_arguments=False,
        )
        # Without declared tools, a client that requests markup in its own prompt parses it itself.
        parser_context = constraints.build_parser_context("")._replace(
            calls_are_text=not constraints.tools, ambiguities=context.ambiguities
        )
        self._parser = OutputParser(text_syntax.compiled, parser_context, self.output)
        last = constraints.request.messages[-1]
        generation_prompt = last.text if last.partial and constraints.request.response_format else ""
        if in_reasoning and syntax.reasoning:
            generation_prompt = text_syntax.compiled.detokenizer.to_placeholders(syntax.reasoning.open)
        self._parser.feed_generation_prompt(generation_prompt)
        self.output.end_generation_prompt()

    @property
    def has_call(self) -> bool:
        """Whether a tool call header in this syntax has named a tool."""
        return bool(self.output.calls or self.output.partial_call)

    @property
    def has_reasoning(self) -> bool:
        return self._parser.channels.reasoning_start is not None

    @property
    def in_reasoning(self) -> bool:
        return self._parser.channels.in_reasoning

    @property
    def is_complete(self) -> bool:
        """Whether a stop string or a tool-call loop has ended the output, so that the rest is ignored."""
        return self.output.abort_reason is AbortSignal.COMPLETE

    @property
    def error(self) -> OutputError | None:
        return reason if isinstance(reason := self.output.abort_reason, OutputError) else None

    def feed(self, text: str) -> None:
        self._input_parts.append(text)
        if not text or self.output.aborted:
            return
        if self.text_syntax.special_token_pattern.search(text) or not self._parser.feed_plain_text(text):
            self._parser.feed(self.text_syntax.compiled.detokenizer.to_placeholders(text))

    def can_continue(self, text_syntax: TextSyntax, text: str, in_reasoning: bool) -> bool:
        """Return whether this parser has read a prefix of `text`, in the same syntax and initial state."""
        is_same_parse = text_syntax is self.text_syntax and in_reasoning == self._starts_in_reasoning
        return is_same_parse and text.startswith("".join(self._input_parts))

    def finish(self, text: str, *, truncated: bool) -> None:
        """Parse the part of the complete `text` that has not been fed, and end the output."""
        self.feed(text[sum(map(len, self._input_parts)) :])
        self._parser.finish(cut=truncated)
        if not self.output.aborted:
            self.output.flush_stop_buffer()

    def add_parsed_calls(
        self, calls: Sequence[ToolCallDelta], *, truncated: bool, model_stopped: bool
    ) -> None:
        """Validate and repair the `calls` that the endpoint parsed.

        If `truncated`, the last one is not accepted, because some endpoints close a truncated call's JSON.
        Its brackets are repaired only if `model_stopped`.
        """
        output = self.output
        for number, call in enumerate(calls, 1):
            if output.aborted:
                return
            arguments, is_last = _unwrap_arguments(call.arguments), number == len(calls)
            output.start_parsed_tool_call(self._resolve_name(call))
            if output.aborted:
                return
            if arguments != call.arguments:
                output.report_fault("bad-json", "repaired", f"{call.name}: its arguments were not an object")
            output.on_arguments_delta(self._convert_types(arguments))
            if not (is_last and truncated):
                output.on_tool_call_end(by_marker=model_stopped or not is_last)

    def withhold_possible_drafts(self) -> None:
        """Drop the tool calls, since truncated text without a reasoning marker may all be reasoning."""
        if self.output.calls:
            detail = "the response was truncated, and its tool calls may be drafts"
            self.faults.add("truncation", "withheld", detail)
            self.output.calls.clear()

    def take_text(self) -> tuple[str, str]:
        """Return the reasoning and the content that have become final since the last call."""
        reasoning = content = ""
        for event in self.events.take_events():
            if type(event) is Content:
                content += event.text
            elif type(event) is Reasoning:
                reasoning += event.text
        return reasoning, content

    def _convert_types(self, arguments: str) -> str:
        """Return the open tool call's `arguments`, with the values converted that the endpoint mistyped."""
        call = self.output.partial_call
        if not (call and self._repairs and (schema := self._constraints.schemas.get(call.name))):
            return arguments
        if (converted := convert_mistyped_values(arguments, schema.root_node)) != arguments:
            call.add_fault("bad-arguments", "repaired", f"{call.name}: a value was converted to its type")
        return converted

    def _resolve_name(self, call: ToolCallDelta) -> str | None:
        """Return the tool name in `call` without surrounding markup, or None if it is malformed."""
        tools = self._constraints.tools
        if call.name not in tools and (name := strip_name_markup(call.name)) in tools:
            self.faults.add("brittle-parse", "repaired", f"{name}: markup was removed from its name")
            return name
        header = Lexeme(Symbol.CALL_OPEN, 0, slots={"name": call.name})
        return read_tool_name(header, tools, self.text_syntax.compiled)


def strip_name_markup(name: str) -> str:
    """Return `name` without a namespace or the rest of a header. `functions.run:0` returns `run`."""
    return _NAME_MARKUP.sub("", name)


def _unwrap_arguments(arguments: str) -> str:
    """Return `arguments` as a JSON object, if the endpoint sent `null` or encoded the JSON twice."""
    text = arguments.strip()
    if text == "null":
        return "{}"
    string = read_string(text, 0) if text.startswith('"{') else None
    return string[0] if string and string[1] == len(text) else arguments
