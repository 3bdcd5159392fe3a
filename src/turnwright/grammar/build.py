"""Builds the grammar from a position in a turn to the stop token."""

import hashlib
from functools import cached_property

import msgspec
from msgspec import Struct

from turnwright.grammar.budget import GrammarBudget
from turnwright.grammar.json_values import JsonRuleBuilder
from turnwright.grammar.markers import MarkerRuleBuilder
from turnwright.grammar.pattern import build_plain_text_rule
from turnwright.grammar.rules import EMPTY, RuleDefinitions, make_choice, make_repeat, make_sequence
from turnwright.grammar.simplify import ANY_OBJECT, simplify_schema
from turnwright.grammar.spec import (
    AtTurnStart,
    BeforeToolCall,
    GrammarSpec,
    InContent,
    InReasoning,
    InStructuredContent,
    InToolCall,
    Position,
)
from turnwright.grammar.tool_calls import ToolCallRuleBuilder
from turnwright.grammar.value_types import SimplifiedSchema
from turnwright.schema.checking import check_schema
from turnwright.tokenizer import Vocabulary
from turnwright.types.cache import BoundedCache
from turnwright.types.grammar_ast import Rule
from turnwright.types.request import Tool
from turnwright.types.syntax import Block, Syntax

_BYTES_PER_DEFINITION = 800
_NO_BLOCK = Block("", "")
_NO_ARGUMENTS = {"type": "object", "properties": {}}


class Grammar(Struct, frozen=True):
    """A rule tree and the schema keywords that it does not enforce."""

    rule: Rule
    relaxed_keywords: tuple[str, ...] = ()  # each is "tool, keyword"


_grammars: BoundedCache[tuple[Syntax, Vocabulary, bytes], Grammar] = BoundedCache(32 << 20)


def build_grammar(syntax: Syntax, vocabulary: Vocabulary, spec: GrammarSpec, position: Position) -> Grammar:
    """Return the grammar that enforces the request's constraints from `position` to the end of the turn.

    The result is cached, so every turn of a conversation gets the same rule and the engine compiles it once.
    """
    tools = [(tool.name, tool.strict, tool.parameters) for tool in spec.tools]
    encoded_inputs = msgspec.json.encode((tools, msgspec.structs.replace(spec, tools=()), repr(position)))
    key = (syntax, vocabulary, hashlib.blake2b(encoded_inputs).digest())
    grammar = _grammars.get(key)
    if grammar is None:
        definitions = RuleDefinitions()
        builder = _TurnGrammarBuilder(syntax, MarkerRuleBuilder(syntax, vocabulary), spec, definitions)
        grammar = Grammar(
            definitions.build_scope(builder.build_continuation(position)), builder.list_relaxed_keywords()
        )
        _grammars.put(key, grammar, len(encoded_inputs) + len(definitions) * _BYTES_PER_DEFINITION)
    return grammar


class _TurnGrammarBuilder:
    """Builds one turn's rules. Each rule extends to the end of the turn, unless its method names a part."""

    def __init__(
        self, syntax: Syntax, markers: MarkerRuleBuilder, spec: GrammarSpec, definitions: RuleDefinitions
    ) -> None:
        self._syntax, self._markers, self._spec, self._definitions = syntax, markers, spec, definitions
        self._content = syntax.content or _NO_BLOCK
        self._section = syntax.section or _NO_BLOCK
        self._budget = GrammarBudget(spec.longest_string)
        self._calls = ToolCallRuleBuilder(syntax, markers, self._budget, definitions)
        self._content_json = JsonRuleBuilder(definitions, self._budget, compact=True)
        self._relaxed_keywords: dict[str, None] = {}
        self._schemas: dict[str, SimplifiedSchema] = {}
        self._declared_tools = {tool.name: tool for tool in spec.tools}
        self._callable_tools = [
            tool
            for tool in self._declared_tools.values()
            if spec.choice.mode != "none" and spec.choice.name in (None, tool.name)
        ]
        self._forced = spec.choice.mode == "required" and bool(self._callable_tools)
        self._calls_replace_content = syntax.content is not None and not syntax.content_precedes_calls
        self._calls_may_follow = syntax.content is None or bool(syntax.content.close)

    def list_relaxed_keywords(self) -> tuple[str, ...]:
        return tuple(self._relaxed_keywords)

    def build_continuation(self, position: Position) -> Rule:
        """Return the rule for the output that follows `position`."""
        match position:
            case AtTurnStart():
                if self._syntax.reasoning is None:
                    return self._build_after_reasoning()
                start_marker = self._markers.build_rule(self._syntax.reasoning.open)
                return make_choice(
                    (
                        make_sequence(start_marker, self._build_reasoning()),
                        self._build_after_reasoning(self._syntax.reasoning.open),
                    )
                )
            case InReasoning():
                return self._build_reasoning()
            case InContent(empty):
                return self._build_content(empty, self._calls_may_follow)
            case InStructuredContent(partial_state, only_required):
                rest = (
                    self._content_json.build_continuation(partial_state, only_required)
                    if partial_state.containers
                    else self._build_structured_content()
                )
                return make_sequence(rest, self._markers.build_rule(self._content.close + self._syntax.end))
            case BeforeToolCall(_, name, marker_prefix):
                names = (
                    [name]
                    if name is not None
                    else [tool.name for tool in self._callable_tools] or self._declared_tools
                )
                self._simplify_tools(
                    [self._declared_tools[name] for name in names if name in self._declared_tools]
                )
                call = self._calls.build_tool_call(
                    {name: self._get_tool_schema(name, is_constrained=True) for name in names}, marker_prefix
                )
                return make_sequence(call, self._build_after_tool_call())
            case InToolCall():
                return make_sequence(
                    self._calls.build_continuation(
                        position, self._get_tool_schema(position.name, is_constrained=True)
                    ),
                    self._build_after_tool_call(),
                )

    def _build_reasoning(self) -> Rule:
        reasoning = self._syntax.reasoning or _NO_BLOCK
        text = self._markers.build_text_before(reasoning.close, self._content.open)
        return make_sequence(
            text, self._markers.build_rule(reasoning.close.lstrip()), self._build_after_reasoning()
        )

    def _build_after_reasoning(self, *stops_at: str) -> Rule:
        """Return the rule for the output after the reasoning.

        `stops_at` lists additional markers that end free text, such as the reasoning start marker.
        """

        def build_content_block(calls_may_follow: bool) -> Rule:
            return make_sequence(
                self._markers.build_rule(self._content.open),
                self._build_content(True, calls_may_follow, *stops_at),
            )

        if not (self._calls_replace_content and self._callable_tools):
            return build_content_block(True)
        calls = self._build_tool_calls(self._section.open)
        return calls if self._forced else make_choice((build_content_block(self._calls_may_follow), calls))

    def _build_content(self, empty: bool, calls_may_follow: bool, *stops_at: str) -> Rule:
        """Return the rule for the content and any tool calls after it.

        `empty` is true if no content has been generated yet. A response format applies only in that case.
        """
        syntax, markers = self._syntax, self._markers
        end_marker, end = self._content.close, markers.build_rule(syntax.end)
        may_call = calls_may_follow and bool(self._callable_tools)
        # Free text consumes a separator that is only whitespace.
        separator = syntax.content_separator if syntax.content_separator.strip() else ""
        if self._forced and may_call:
            prefix = separator if empty and end_marker else "" if empty else syntax.content_separator
            return self._build_tool_calls(end_marker + prefix + self._section.open)
        if self._spec.response_format is not None and empty:
            content = make_sequence(self._build_structured_content(), markers.build_rule(end_marker), end)
            start_marker = (end_marker and end_marker + separator) + self._section.open
            return make_choice((content, self._build_tool_calls(start_marker))) if may_call else content
        start_marker = self._section.open or syntax.call.open
        text = markers.build_text_before(
            end_marker or start_marker, *stops_at, without_ids=markers.special_token_ids
        )
        if not may_call:
            return make_sequence(text, markers.build_rule(end_marker.lstrip()), end)
        start_marker = separator + self._section.open
        calls = self._build_tool_calls(start_marker if end_marker else start_marker.lstrip())
        return make_sequence(text, markers.build_rule(end_marker.lstrip()), make_choice((end, calls)))

    def _build_structured_content(self) -> Rule:
        content = self._spec.response_format
        if content is None or content.schema is None:
            return self._content_json.build_value(ANY_OBJECT)
        if content.kind == "text":
            return build_plain_text_rule(content.schema) or EMPTY
        simplified = simplify_schema(
            check_schema(content.schema, "response_format").normal_form, self._budget
        )
        rule = self._content_json.build_value(simplified)
        self._record_relaxed_keywords("response_format", simplified)
        return rule

    def _build_tool_calls(self, start_marker: str) -> Rule:
        return make_sequence(
            self._markers.build_rule(start_marker), self._tool_call_rule, self._build_after_tool_call()
        )

    def _build_after_tool_call(self) -> Rule:
        call = self._syntax.call
        if self._markers.has_stop_token(call.close):
            return EMPTY
        end_rule = self._markers.build_rule(self._section.close + self._syntax.end)
        if not self._spec.parallel or self._spec.choice.name is not None or not self._callable_tools:
            return end_rule
        return make_sequence(
            make_repeat(make_sequence(self._markers.build_rule(call.separator), self._tool_call_rule)),
            end_rule,
        )

    @cached_property
    def _tool_call_rule(self) -> Rule:
        is_constrained = self._forced or self._spec.constrain_all
        self._simplify_tools([tool for tool in self._callable_tools if is_constrained or tool.strict])
        tools = {
            tool.name: self._get_tool_schema(tool.name, is_constrained or tool.strict)
            for tool in self._callable_tools
        }
        return self._definitions.intern_rule(self._calls.build_tool_call(tools))

    def _get_tool_schema(self, name: str, is_constrained: bool) -> SimplifiedSchema:
        """Return the simplified schema of the tool `name`, or `ANY_OBJECT` if it is not constrained."""
        if not is_constrained or name not in self._declared_tools:
            return ANY_OBJECT
        if name not in self._schemas:
            self._simplify_tools([self._declared_tools[name]])
        return self._schemas[name]

    def _simplify_tools(self, tools: list[Tool]) -> None:
        """Simplify the schemas of `tools`, smallest first, so that only large schemas are relaxed."""
        pending_tools = [tool for tool in tools if tool.name not in self._schemas]
        pending_tools.sort(key=lambda tool: len(msgspec.json.encode(tool.parameters)))
        for index, tool in enumerate(pending_tools):
            self._schemas[tool.name] = self._simplify_tool(tool, schema_count=len(pending_tools) - index)

    def _simplify_tool(self, tool: Tool, schema_count: int) -> SimplifiedSchema:
        if self._budget.remaining_size <= 0:
            self._relaxed_keywords[f"{tool.name}, parameters"] = None
            return ANY_OBJECT
        schema = check_schema(_NO_ARGUMENTS if tool.parameters is None else tool.parameters, "tools")
        simplified = simplify_schema(
            schema.normal_form, self._budget, arguments=True, schema_count=schema_count
        )
        self._calls.build_after_start_marker(simplified)
        self._record_relaxed_keywords(tool.name, simplified)
        return simplified

    def _record_relaxed_keywords(self, name: str, simplified: SimplifiedSchema) -> None:
        """Record the relaxed keywords of `simplified` under `name`.

        The schema's queued rules are built first, since they may also exhaust the budget.
        """
        relaxed_key_count = self._budget.relaxed_key_count
        self._definitions.build_queued_rules()
        for keyword in simplified.relaxed_keywords:
            self._relaxed_keywords[f"{name}, {keyword}"] = None
        if self._budget.relaxed_key_count > relaxed_key_count:
            self._relaxed_keywords[f"{name}, additionalProperties"] = None
