"""Grammar rules for one tool call: start marker, arguments in each supported format, and end marker."""

from collections.abc import Mapping
from string import ascii_letters, digits

from turnwright.grammar.budget import GrammarBudget
from turnwright.grammar.elements import ElementsRuleBuilder
from turnwright.grammar.json_values import JsonRuleBuilder
from turnwright.grammar.literals import BracedRuleBuilder, KeywordsRuleBuilder
from turnwright.grammar.markers import MarkerRuleBuilder
from turnwright.grammar.rules import (
    DIGIT,
    RuleDefinitions,
    make_choice,
    make_repeat,
    make_sequence,
    match_any_of,
)
from turnwright.grammar.spec import InToolCall
from turnwright.grammar.tagged import TaggedRuleBuilder
from turnwright.grammar.value_types import SimplifiedSchema
from turnwright.types.grammar_ast import LiteralRule, Rule, TerminalRule
from turnwright.types.syntax import (
    ArgumentForm,
    Braced,
    Elements,
    Json,
    Keywords,
    MessageHeader,
    Syntax,
    Tagged,
)

# These slots accept any value. The parser numbers tool calls itself, so the engine can reuse one compiled
# grammar for a whole conversation.
_FREE_SLOTS = {
    "index": TerminalRule(make_repeat(DIGIT, 1, 6)),
    "id": TerminalRule(make_repeat(match_any_of(ascii_letters + digits + "_-"), 1, 48)),
}


def _list_header_variants(header: MessageHeader) -> list[str]:
    """Return each valid form of `header`: recipient before or after the channel, optional content type."""
    channel, recipient = (
        header.channel + header.call_channel,
        f" {header.recipient}{header.namespace}{{name}}",
    )
    types = (f" {header.content_type}json", " json", "")
    return [
        route + type + header.end for route in (channel + recipient, recipient + channel) for type in types
    ]


class ToolCallRuleBuilder:
    """Builds the rules for tool calls in one syntax."""

    def __init__(
        self, syntax: Syntax, markers: MarkerRuleBuilder, budget: GrammarBudget, definitions: RuleDefinitions
    ) -> None:
        call = syntax.call
        self._markers, self._definitions = markers, definitions
        self._json = JsonRuleBuilder(definitions, budget, compact=False)
        self._builders: dict[ArgumentForm, TaggedRuleBuilder | ElementsRuleBuilder | JsonRuleBuilder] = {}
        for form in call.arguments:
            if isinstance(form, Tagged):
                self._builders[form] = TaggedRuleBuilder(form, call, markers, self._json, budget, definitions)
            elif isinstance(form, Elements):
                self._builders[form] = ElementsRuleBuilder(form, markers, budget, definitions)
            elif isinstance(form, Braced):
                self._builders[form] = BracedRuleBuilder(form, markers, budget, definitions)
            elif isinstance(form, Keywords):
                self._builders[form] = KeywordsRuleBuilder(budget, definitions)
        self._end_marker = self._build_marker(call.close)
        # An alternative argument format is allowed only if it has its own start marker.
        self._forms = [call.arguments[0], *(form for form in call.arguments[1:] if form != Json())]
        self._start_markers = _list_header_variants(syntax.header) if syntax.header else [call.open]

    def build_tool_call(self, tools: Mapping[str, SimplifiedSchema], marker_prefix: str = "") -> Rule:
        """Return the rule for a call to one of `tools`, without the prefix of its start marker that is
        already generated.

        Tools with equal schemas share every rule except their names, so thousands of tools stay cheap.
        """
        names: dict[SimplifiedSchema, list[Rule]] = {}
        for name, arguments in tools.items():
            names.setdefault(arguments, []).append(LiteralRule(self._markers.escape_name(name)))
        suffixes = [
            marker.removeprefix(marker_prefix)
            for marker in self._start_markers
            if marker.startswith(marker_prefix)
        ]
        options = []
        for arguments, group in names.items():
            any_name = group[0] if len(group) == 1 else self._definitions.intern_rule(make_choice(group))
            start_marker = make_choice(self._build_marker(suffix, name=any_name) for suffix in suffixes)
            options.append(make_sequence(start_marker, self.build_after_start_marker(arguments)))
        return make_choice(options)

    def build_after_start_marker(self, simplified: SimplifiedSchema) -> Rule:
        """Return the rule for arguments that match `simplified`, followed by the end marker."""

        def build_rule() -> Rule:
            return make_sequence(
                make_choice(self._build_arguments(form, simplified) for form in self._forms), self._end_marker
            )

        return self._definitions.define_rule((self, simplified), build_rule)

    def build_continuation(self, position: InToolCall, simplified: SimplifiedSchema) -> Rule:
        """Return the rule from `position`, where an invalid call was truncated, through the end marker."""
        form, partial_state = position.form, position.remainder
        if isinstance(form, Json):
            value = (
                self._json.build_continuation(partial_state, position.only_required)
                if partial_state.containers
                else self._json.build_value(simplified)
            )
            return make_sequence(value, self._markers.build_rule(form.close), self._end_marker)
        if partial_state.containers:
            return make_sequence(
                self._builders[form].build_continuation(partial_state, position.only_required),
                self._end_marker,
            )
        return make_sequence(self._build_arguments(form, simplified), self._end_marker)

    def _build_marker(self, marker: str, **slots: Rule) -> Rule:
        free = {
            slot: self._definitions.intern_rule(rule)
            for slot, rule in _FREE_SLOTS.items()
            if f"{{{slot}}}" in marker
        }
        return self._markers.build_rule(marker, **slots, **free)

    def _build_arguments(self, form: ArgumentForm, simplified: SimplifiedSchema) -> Rule:
        if isinstance(form, Json):
            return make_sequence(
                self._markers.build_rule(form.open),
                self._json.build_value(simplified),
                self._markers.build_rule(form.close),
            )
        return self._builders[form].build_arguments(simplified)
