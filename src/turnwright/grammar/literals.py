"""Grammar rules for literal formats, which have JSON's structure but other strings, keys and constants."""

from collections.abc import Sequence

from turnwright.grammar.budget import GrammarBudget
from turnwright.grammar.containers import (
    MemberRule,
    MemberRuleBuilder,
    build_undeclared_key_rule,
    simplify_open_object,
)
from turnwright.grammar.json_values import JsonRuleBuilder, QuoteStyle, dump_json
from turnwright.grammar.markers import MarkerRuleBuilder
from turnwright.grammar.rules import (
    EMPTY,
    RuleDefinitions,
    make_character_class,
    make_choice,
    make_repeat,
    make_sequence,
)
from turnwright.grammar.unquoted_values import ValueTerminator, build_unquoted_scalar_rules
from turnwright.grammar.value_types import ObjectType, SimplifiedSchema, StringType
from turnwright.types.grammar_ast import LiteralRule, Rule, TerminalRule
from turnwright.types.partial_json import OpenObject, PartialJsonState
from turnwright.types.syntax import UNQUOTED_KEY, Braced

# The characters of an unquoted, undeclared key.
_KEY_CHARACTERS = make_character_class(
    (ord(low), ord(high))
    for low, high in ("az", "AZ", "09", "__", "-.", "$$", "\u00c0\u167f", "\u3041\ud7ff")
)
_KEY_SUFFIX = make_repeat(_KEY_CHARACTERS, in_string=True)


def _build_python_quote_style(quote: str) -> QuoteStyle:
    """Return the style of a Python string delimited by `quote`.

    Raw line feeds and tabs are allowed, because some templates render them unescaped and their models do too.
    """
    control_characters = "".join(chr(code) for code in range(32) if chr(code) not in "\n\t")
    return QuoteStyle(quote[0] + "\\" + control_characters, "'\"\\\b\f\n\r\t", quote)


def _build_unquoted_key(
    excluded_keys: Sequence[str], budget: GrammarBudget, definitions: RuleDefinitions
) -> Rule:
    other = build_undeclared_key_rule(excluded_keys, _KEY_CHARACTERS, _KEY_SUFFIX, EMPTY, budget)
    return definitions.intern_rule(TerminalRule(other or make_sequence(_KEY_CHARACTERS, _KEY_SUFFIX)))


class BracedRuleBuilder(JsonRuleBuilder):
    """Builds rules for Gemma's `{city:<|"|>Oslo<|"|>,days:2}`: special-token quotes and no escapes."""

    def __init__(
        self, form: Braced, markers: MarkerRuleBuilder, budget: GrammarBudget, definitions: RuleDefinitions
    ) -> None:
        super().__init__(definitions, budget, compact=True)
        self._quote = quote = markers.build_rule(form.quote)
        self._terminator = ValueTerminator(
            quote, markers.get_identifying_prefix(form.quote), markers.build_text_before(form.quote), quote
        )

    def _build_string_suffix(self, quote: str) -> Rule:
        return make_sequence(self._terminator.text, self._quote)

    def _build_string(self, value_type: StringType) -> Rule:
        suffixes = build_unquoted_scalar_rules([value_type], self._terminator, self._definitions)
        return self._definitions.intern_rule(make_sequence(self._quote, make_choice(suffixes)))

    def _build_constants(self, values: Sequence[object]) -> Rule:
        return make_choice(map(self._build_constant, values))

    def _build_constant(self, value: object) -> Rule:
        if isinstance(value, str):
            return make_sequence(self._quote, LiteralRule(value), self._quote)
        if isinstance(value, dict):
            entries = [
                make_sequence(self._build_key(key), LiteralRule(":"), self._build_constant(v))
                for key, v in value.items()
            ]
        elif isinstance(value, list):
            entries = list(map(self._build_constant, value))
        else:
            return LiteralRule(dump_json(value))
        opening_bracket, closing_bracket = "{}" if isinstance(value, dict) else "[]"
        separated = [part for entry in entries for part in (self._comma, entry)]
        return make_sequence(LiteralRule(opening_bracket), *separated[1:], LiteralRule(closing_bracket))

    def _build_key(self, key: str) -> Rule:
        return LiteralRule(key) if UNQUOTED_KEY.fullmatch(key) else self._build_constant(key)

    def _build_undeclared_key(self, key: StringType, excluded_keys: Sequence[str]) -> Rule:
        return (
            self._build_string(key)
            if key.characters
            else _build_unquoted_key(excluded_keys, self._budget, self._definitions)
        )


class KeywordsRuleBuilder(JsonRuleBuilder):
    """Builds rules for Python keyword arguments, `city='Oslo', days=2`, with Python or JSON values."""

    _quote_styles = (_build_python_quote_style("'"), _build_python_quote_style('"'))

    def __init__(self, budget: GrammarBudget, definitions: RuleDefinitions) -> None:
        super().__init__(definitions, budget, compact=False)

    def build_arguments(self, simplified: SimplifiedSchema) -> Rule:
        return make_choice(
            self._build_keywords(simplified, value_type, ())
            for value_type in simplified.values[0]
            if isinstance(value_type, ObjectType)
        )

    def build_continuation(self, partial_state: PartialJsonState, only_required: bool) -> Rule:
        root, *inner = partial_state.containers
        assert isinstance(root, OpenObject)
        within = super().build_continuation(
            PartialJsonState(tuple(inner), partial_state.in_string, partial_state.quote), only_required
        )
        simplified, value_types = simplify_open_object(root, self._budget, only_required and not inner)
        return make_sequence(
            within,
            make_choice(
                self._build_keywords(simplified, value_type, root.keys) for value_type in value_types
            ),
        )

    def _build_keywords(
        self, simplified: SimplifiedSchema, value_type: ObjectType, existing_keys: Sequence[str]
    ) -> Rule:
        def build_member(key: Rule, value: int) -> MemberRule:
            return MemberRule(
                self._definitions.intern_rule(
                    make_sequence(key, LiteralRule("="), self.build_value(simplified, value))
                )
            )

        def build_declared_member(key: str, value: int) -> MemberRule:
            return build_member(
                LiteralRule(key) if UNQUOTED_KEY.fullmatch(key) else self._build_key(key), value
            )

        def build_undeclared_key(key: StringType) -> Rule:
            excluded_keys = (*value_type.properties, *existing_keys)
            return (
                self._build_string(key)
                if key.characters
                else _build_unquoted_key(excluded_keys, self._budget, self._definitions)
            )

        additional_members = [
            build_member(build_undeclared_key(key), value) for key, value in value_type.additional_members
        ]
        return MemberRuleBuilder(
            value_type,
            build_declared_member,
            additional_members,
            self._comma,
            self._definitions,
            existing_keys,
        ).build_rule()

    def _build_string_suffix(self, quote: str) -> Rule:
        return TerminalRule(_build_python_quote_style(quote).build_string_suffix())

    def _list_serializations(self, value: object) -> list[str]:
        return [*super()._list_serializations(value), repr(value)]
