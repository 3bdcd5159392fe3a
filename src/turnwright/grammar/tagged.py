"""Grammar rules for tagged arguments, where strings are raw text and other values are JSON.

`{"path": "a", "lines": [1]}` may be `<parameter=path>a</parameter><parameter=lines>[1]</parameter>`.
"""

from collections.abc import Sequence

from turnwright.grammar.budget import GrammarBudget
from turnwright.grammar.containers import (
    MemberRule,
    MemberRuleBuilder,
    build_undeclared_key_rule,
    simplify_open_object,
)
from turnwright.grammar.json_values import JsonRuleBuilder
from turnwright.grammar.markers import MarkerRuleBuilder, get_literal_prefix
from turnwright.grammar.rules import (
    EMPTY,
    RuleDefinitions,
    make_choice,
    make_repeat,
    make_sequence,
    match_any_of,
    match_none_of,
)
from turnwright.grammar.unquoted_values import (
    KEY_CHARACTERS,
    KEY_SUFFIX,
    ValueTerminator,
    build_unquoted_scalar_rules,
    get_unconstrained_min_length,
)
from turnwright.grammar.value_types import ConstantType, ObjectType, SimplifiedSchema, StringType, ValueType
from turnwright.types.grammar_ast import FreeTextRule, LiteralRule, Rule, TerminalRule
from turnwright.types.partial_json import OpenObject, PartialJsonState
from turnwright.types.syntax import Call, Tagged

# Separators between a closing tag and the next element, in the sequences that a value must exclude.
_SEPARATORS = ("", "\n", " ", "\n\n")
_WHITESPACE = " \t\r\n"


def _build_terminators(
    form: Tagged, call: Call, markers: MarkerRuleBuilder
) -> tuple[ValueTerminator, ValueTerminator]:
    """Return the terminators for a value that may be last, and for one that a required key must follow.

    A plain-text closing tag is data unless another tag follows it, so a value can contain `END =
    "</parameter>"`. While a key is still required, any `<` after that tag must start the next argument.
    Otherwise a model that tried to end the call would leave the call's end marker in the value.
    """
    close, next_start = form.close.strip(), get_literal_prefix(form.open)

    def build_terminator(text: FreeTextRule, after_text: Rule) -> ValueTerminator:
        return ValueTerminator(
            markers.build_rule(form.close), markers.get_identifying_prefix(close), text, after_text
        )

    before_end_marker = (
        markers.build_text_before(close)
        if markers.starts_with_special_token(close)
        else markers.build_free_text([close])
    )
    end_marker = markers.build_rule(form.close.lstrip())
    if markers.starts_with_special_token(close):
        return build_terminator(before_end_marker, end_marker), build_terminator(
            before_end_marker, end_marker
        )
    followers = (next_start, "".join(call.close.strip().partition(">")[:2]))
    before_element = markers.build_free_text(
        close + gap + follower for follower in followers for gap in _SEPARATORS
    )
    no_element = make_sequence(
        make_repeat(match_any_of(_WHITESPACE), 0, 32), match_none_of(_WHITESPACE + next_start[0])
    )
    quoted = make_repeat(make_sequence(markers.build_rule(close), no_element, before_end_marker))
    return build_terminator(before_element, end_marker), build_terminator(
        before_end_marker, make_sequence(quoted, end_marker)
    )


class TaggedRuleBuilder:
    """Builds argument rules for the `Tagged` format."""

    def __init__(
        self,
        form: Tagged,
        call: Call,
        markers: MarkerRuleBuilder,
        json: JsonRuleBuilder,
        budget: GrammarBudget,
        definitions: RuleDefinitions,
    ) -> None:
        self._form, self._markers, self._json = form, markers, json
        self._budget, self._definitions = budget, definitions
        self._end_marker = markers.build_rule(form.close)
        self._on_lines = call.open.endswith("\n")
        self._terminator, self._terminator_not_last = _build_terminators(form, call, markers)

    def build_arguments(self, simplified: SimplifiedSchema) -> Rule:
        value_types = [
            value_type for value_type in simplified.values[0] if isinstance(value_type, ObjectType)
        ]
        options = [self._build_members(simplified, value_type, ()) for value_type in value_types]
        if self._on_lines and any(
            not value_type.required and not value_type.min_count for value_type in value_types
        ):
            options.append(LiteralRule("\n"))  # some templates render an empty line for no arguments
        return make_choice(options)

    def build_continuation(self, partial_state: PartialJsonState, only_required: bool) -> Rule:
        root = partial_state.containers[0]
        assert isinstance(root, OpenObject)
        inner = partial_state.containers[1:]
        simplified, value_types = simplify_open_object(root, self._budget, only_required and not inner)
        members = make_choice(
            self._build_members(simplified, value_type, root.keys) for value_type in value_types
        )
        if inner:
            value = self._json.build_continuation(
                PartialJsonState(inner, partial_state.in_string), only_required
            )
            return make_sequence(value, self._end_marker, members)
        may_end = any(value_type.required <= set(root.keys) for value_type in value_types)
        terminator = self._terminator if may_end else self._terminator_not_last
        return (
            make_sequence(terminator.text, terminator.after_text, members)
            if partial_state.in_string
            else members
        )

    def _build_members(
        self, simplified: SimplifiedSchema, value_type: ObjectType, existing_keys: Sequence[str]
    ) -> Rule:
        def build_declared_member(key: str, value: int) -> MemberRule:
            return self._build_member(key, simplified, value)

        additional_members = [
            self._build_member(
                self._build_undeclared_key(key, (*value_type.properties, *existing_keys)), simplified, value
            )
            for key, value in value_type.additional_members
        ]
        return MemberRuleBuilder(
            value_type, build_declared_member, additional_members, EMPTY, self._definitions, existing_keys
        ).build_rule()

    def _build_undeclared_key(self, key: StringType, excluded_keys: Sequence[str]) -> Rule:
        other = build_undeclared_key_rule(
            list(map(self._markers.escape_name, excluded_keys)),
            KEY_CHARACTERS,
            KEY_SUFFIX,
            EMPTY,
            self._budget,
        )
        return self._definitions.intern_rule(
            TerminalRule(key.characters or other or make_sequence(KEY_CHARACTERS, KEY_SUFFIX))
        )

    def _build_member(self, key: str | Rule, simplified: SimplifiedSchema, value: int) -> MemberRule:
        by_word: dict[str, list[ValueType]] = {}
        for value_type in simplified.values[value]:
            by_word.setdefault(self._form.type_words.get(value_type.json_type, ""), []).append(value_type)

        def build_argument(terminator: ValueTerminator) -> Rule:
            return self._definitions.intern_rule(
                make_choice(
                    make_sequence(
                        self._markers.build_rule(self._form.open, key=key, type=LiteralRule(word)),
                        self._build_value(simplified, value_types, terminator),
                    )
                    for word, value_types in by_word.items()
                )
            )

        is_free = get_unconstrained_min_length(simplified.values[value]) is not None
        return MemberRule(
            build_argument(self._terminator), build_argument(self._terminator_not_last) if is_free else None
        )

    def _build_value(
        self, simplified: SimplifiedSchema, value_types: Sequence[ValueType], terminator: ValueTerminator
    ) -> Rule:
        options = build_unquoted_scalar_rules(value_types, terminator, self._definitions)
        if get_unconstrained_min_length(value_types) in (
            0,
            1,
        ):  # an unconstrained string subsumes all other types
            return make_choice(options)
        if containers := [
            value_type for value_type in value_types if value_type.json_type in ("object", "array")
        ]:
            options.append(make_sequence(self._json.build_union(simplified, containers), self._end_marker))
        # Some templates render True, False and None, and their models generate them too.
        if not self._form.type_words and all(value_type.json_type != "string" for value_type in value_types):
            words = [
                value_type.value
                for value_type in value_types
                if isinstance(value_type, ConstantType) and value_type.json_type in ("boolean", "null")
            ]
            options += (make_sequence(LiteralRule(repr(word)), self._end_marker) for word in words)
        return self._definitions.intern_rule(make_choice(options))
