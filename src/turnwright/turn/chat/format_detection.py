"""Detects the syntax of an endpoint's text, in order to extract its reasoning and its tool calls."""

import re

from turnwright.parser.tool_call_header import read_envelope
from turnwright.turn.chat.deltas import split_json_objects
from turnwright.turn.chat.syntax_registry import TextSyntax
from turnwright.turn.chat.text_parser import TextParser, ValidationContext
from turnwright.turn.output_processor import HeaderError
from turnwright.types.syntax import Keywords

_PYTHON_LIST = re.compile(r"\s*\[\s*(([\w.-]+)\(.*\))\s*\]\s*", re.DOTALL)
_AMBIGUOUS_PADDING = "families that write these tags frame a value differently, and --family is not given"


class FormatDetector:
    """Parses the text of one response, which is `truncated` if the model did not end it.

    `streaming_parser` has already read the start of the content. It is continued, so that the response is
    parsed once unless it has the markers of another syntax.
    """

    def __init__(
        self, context: ValidationContext, streaming_parser: TextParser | None, *, truncated: bool
    ) -> None:
        self.context, self.truncated = context, truncated
        self._streaming_parser = streaming_parser

    def parse_text(self, text: str, *, in_reasoning: bool | None) -> TextParser:
        """Parse `text` in each syntax whose markers it has, and return the parser with the best result.

        `Sure.<tool_call>run<arg_key>cmd</arg_key><arg_value>ls</arg_value></tool_call>` is parsed as Qwen and
        as GLM, since both use `<tool_call>`. Only the GLM parser finds a complete call, so it is returned.

        `in_reasoning` is whether `text` starts inside the reasoning, or None to infer that from `text`.
        """
        registry = self.context.registry
        primary = self._parse_in_syntax(registry.primary, text, in_reasoning)
        if registry.configured and primary.has_call:
            return primary
        may_have_unmarked_calls = not (primary.has_call or self.truncated or in_reasoning)
        if may_have_unmarked_calls and (marked := _add_missing_markers(self.context, text)):
            return self._parse_in_syntax(*marked, in_reasoning)
        # The reasoning markers decide the syntax, since another syntax's call inside them is only a draft.
        reasoning_syntaxes = registry.find_reasoning_syntaxes(text)
        parsers = [
            primary if syntax is registry.primary else self._parse_in_syntax(syntax, text, in_reasoning)
            for syntax in reasoning_syntaxes or registry.find_call_syntaxes(text)
        ]
        if with_calls := [parser for parser in parsers if parser.has_call]:
            return _select_best_parser(with_calls, text)
        aborted = (parser for parser in parsers if parser.output.aborted)
        return next(aborted, parsers[0] if reasoning_syntaxes else primary)

    def _parse_in_syntax(self, syntax: TextSyntax, text: str, in_reasoning: bool | None) -> TextParser:
        parser = self._run_parser(syntax, text, bool(in_reasoning))
        is_start_missing = in_reasoning is None and syntax.is_reasoning_start_missing(text)
        if is_start_missing and not _is_reasoning_end_only_in_arguments(parser, text):
            return self._run_parser(syntax, text, True)
        return parser

    def _run_parser(self, syntax: TextSyntax, text: str, in_reasoning: bool) -> TextParser:
        """Return a finished parser for `text`. It is the streaming parser if that has read a prefix of it."""
        parser = self._streaming_parser
        if parser and parser.can_continue(syntax, text, in_reasoning):
            self._streaming_parser = None
        else:
            parser = TextParser(syntax, self.context, in_reasoning=in_reasoning)
        parser.finish(text, truncated=self.truncated)
        return parser


def _is_reasoning_end_only_in_arguments(parser: TextParser, text: str) -> bool:
    """Return whether each `</think>` in `text` is part of a tool call's arguments, and so is no marker."""
    if parser.error and parser.error.ambiguities:
        return True  # it may be, and a retry will decide
    reasoning = parser.text_syntax.syntax.reasoning
    assert reasoning
    end_marker = reasoning.close.strip()
    return sum(call.arguments.count(end_marker) for call in parser.output.calls) >= text.count(end_marker)


def _select_best_parser(parsers: list[TextParser], text: str) -> TextParser:
    """Return the best of `parsers`, whose syntaxes have the same tool call start marker.

    Qwen pads each value with line feeds, and MiMo does not. If only some values in `text` are padded, the two
    syntaxes give different arguments, and the returned parser has an error.
    """
    candidates = [parser for parser in parsers if parser.text_syntax.compute_padded_fraction(text)] or parsers

    def compute_rank(parser: TextParser) -> tuple[int, bool, bool, int]:
        syntax = parser.text_syntax
        return (
            len(parser.output.calls),
            not parser.error,
            syntax.has_exact_call_start(text),
            syntax.padding_length,
        )

    best = max(candidates, key=compute_rank)
    digests = [call.digest for call in best.output.calls]
    alternatives = [
        [call.digest for call in parser.output.calls] for parser in candidates if not parser.error
    ]
    has_conflict = any(alternative and alternative != digests for alternative in alternatives)
    if digests and has_conflict and best.text_syntax.compute_padded_fraction(text) < 1:
        position = best.output.calls[0].position
        best.output.reject_all_calls(HeaderError(position, kind="value-fidelity", detail=_AMBIGUOUS_PADDING))
    return best


def _add_missing_markers(context: ValidationContext, text: str) -> tuple[TextSyntax, str] | None:
    """Return a syntax and `text` with its markers added, if the content is only JSON or Python tool calls.

    `{"name": "run", "arguments": {}}` becomes `<tool_call>{"name": "run", "arguments": {}}</tool_call>`.
    Llama generates its calls this way, and so do other models once an endpoint strips their special tokens.
    """
    default, tools = context.registry.default, context.constraints.tools
    reasoning, envelope = default.syntax.reasoning, default.syntax.call.envelope
    if not (reasoning and envelope and tools) or context.constraints.request.response_format:
        return None
    reasoning_text, end_marker, content = text.partition(reasoning.close.strip())
    prefix = reasoning_text + end_marker
    if not end_marker or text.lstrip().startswith(("{", "[")):
        prefix, content = "", text
    if (call_list := _PYTHON_LIST.fullmatch(content)) and call_list[2] in tools:
        for syntax, text_syntax in context.registry.by_syntax.items():
            if syntax.section and isinstance(syntax.call.arguments[0], Keywords):
                return text_syntax, prefix + syntax.section.open + call_list[1] + syntax.section.close
    content = content.strip()
    is_array = content.startswith("[") and content.endswith("]")
    calls = split_json_objects(content[1:-1] if is_array else content)
    if not calls or not all(name in tools and arguments for name, arguments in map(read_envelope, calls)):
        return None
    return default, prefix + "\n".join(envelope.open + call + envelope.close for call in calls)
