"""Grammar rules for arguments in the nested-element format, where each tag name is a key.

`{"ids": [1]}` is `<ids><item>1</item></ids>`, with the format's prefix before every tag.
"""

from collections.abc import Sequence

from turnwright.grammar.budget import GrammarBudget
from turnwright.grammar.containers import (
    MemberRule,
    MemberRuleBuilder,
    build_items_rule,
    build_undeclared_key_rule,
    simplify_open_array,
    simplify_open_object,
)
from turnwright.grammar.json_values import dump_json
from turnwright.grammar.markers import MarkerRuleBuilder
from turnwright.grammar.rules import (
    EMPTY,
    RuleDefinitions,
    make_choice,
    make_sequence,
    match_any_of,
    subtract_characters,
)
from turnwright.grammar.unquoted_values import (
    KEY_CHARACTERS,
    KEY_SUFFIX,
    ValueTerminator,
    build_unquoted_scalar_rules,
)
from turnwright.grammar.value_types import ArrayType, ConstantType, ObjectType, SimplifiedSchema
from turnwright.types.grammar_ast import LiteralRule, Rule, TerminalRule
from turnwright.types.partial_json import OpenArray, OpenObject, PartialJsonState
from turnwright.types.syntax import Elements

_KEY_CHARACTERS = subtract_characters(KEY_CHARACTERS, match_any_of("/"))


class ElementsRuleBuilder:
    """Builds argument rules for the `Elements` format."""

    def __init__(
        self, form: Elements, markers: MarkerRuleBuilder, budget: GrammarBudget, definitions: RuleDefinitions
    ) -> None:
        self._item, self._budget, self._definitions = form.item, budget, definitions
        self._prefix = markers.build_rule(form.tag_prefix)
        self._prefix_text = markers.get_identifying_prefix(form.tag_prefix)
        self._text = markers.build_text_before(form.tag_prefix)

    def build_arguments(self, simplified: SimplifiedSchema) -> Rule:
        return make_choice(
            self._build_members(simplified, value_type, ())
            for value_type in simplified.values[0]
            if isinstance(value_type, ObjectType)
        )

    def build_continuation(self, partial_state: PartialJsonState, only_required: bool) -> Rule:
        parts: list[Rule] = [self._text] if partial_state.in_string else []
        for container in reversed(partial_state.containers):
            innermost = container is partial_state.containers[-1]
            if partial_state.in_string or not innermost:
                open_key = self._item if isinstance(container, OpenArray) else container.keys[-1]
                parts.append(self._build_tag("</", LiteralRule(open_key)))
            if isinstance(container, OpenObject):
                simplified, objects = simplify_open_object(
                    container, self._budget, only_required and innermost
                )
                parts.append(
                    make_choice(
                        self._build_members(simplified, value_type, container.keys) for value_type in objects
                    )
                )
            else:
                simplified, arrays = simplify_open_array(container, self._budget)
                parts.append(
                    make_choice(
                        self._build_items(simplified, value_type, container.length) for value_type in arrays
                    )
                )
        return make_sequence(*parts)

    def _build_tag(self, bracket: str, key: Rule) -> Rule:
        return make_sequence(self._prefix, LiteralRule(bracket), key, LiteralRule(">"))

    def _build_element(self, key: Rule, simplified: SimplifiedSchema, value: int) -> Rule:
        def build_rule() -> Rule:
            value_types, end_marker = simplified.values[value], self._build_tag("</", key)
            options = build_unquoted_scalar_rules(
                value_types,
                ValueTerminator(end_marker, self._prefix_text, self._text, end_marker),
                self._definitions,
            )
            for value_type in value_types:
                if isinstance(value_type, ObjectType):
                    options.append(make_sequence(self._build_members(simplified, value_type, ()), end_marker))
                elif isinstance(value_type, ArrayType):
                    options.append(make_sequence(self._build_items(simplified, value_type, 0), end_marker))
                elif isinstance(value_type, ConstantType) and isinstance(value_type.value, dict | list):
                    options.append(make_sequence(self._build_constant(value_type.value), end_marker))
            return make_sequence(self._build_tag("<", key), make_choice(options))

        return self._definitions.define_rule((self, key, simplified, value), build_rule)

    def _build_constant(self, value: object) -> Rule:
        if not isinstance(value, dict | list):
            return LiteralRule(value if isinstance(value, str) else dump_json(value))
        members = value.items() if isinstance(value, dict) else [(self._item, item) for item in value]
        return make_sequence(
            *(
                make_sequence(
                    self._build_tag("<", LiteralRule(key)),
                    self._build_constant(member),
                    self._build_tag("</", LiteralRule(key)),
                )
                for key, member in members
            )
        )

    def _build_items(self, simplified: SimplifiedSchema, value_type: ArrayType, existing_keys: int) -> Rule:
        return build_items_rule(
            value_type,
            lambda value: self._build_element(LiteralRule(self._item), simplified, value),
            EMPTY,
            existing_keys,
        )

    def _build_members(
        self, simplified: SimplifiedSchema, value_type: ObjectType, existing_keys: Sequence[str]
    ) -> Rule:
        def build_declared_member(key: str, value: int) -> MemberRule:
            return MemberRule(self._build_element(LiteralRule(key), simplified, value))

        # A grammar cannot require an undeclared key's two tags to match. The reader detects a mismatch.
        additional_members = []
        for key, value in value_type.additional_members:
            other = build_undeclared_key_rule(
                (*value_type.properties, *existing_keys), _KEY_CHARACTERS, KEY_SUFFIX, EMPTY, self._budget
            )
            name = self._definitions.intern_rule(
                TerminalRule(key.characters or other or make_sequence(_KEY_CHARACTERS, KEY_SUFFIX))
            )
            additional_members.append(MemberRule(self._build_element(name, simplified, value)))
        return MemberRuleBuilder(
            value_type, build_declared_member, additional_members, EMPTY, self._definitions, existing_keys
        ).build_rule()
