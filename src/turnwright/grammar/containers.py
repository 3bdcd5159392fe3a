"""Grammar rules for object members and array items, independent of the argument format."""

from collections.abc import Callable, Collection, Iterable, Sequence

from msgspec import Struct

from turnwright.grammar.budget import GrammarBudget
from turnwright.grammar.key_order import build_key_chains
from turnwright.grammar.rules import (
    EMPTY,
    RuleDefinitions,
    make_choice,
    make_optional,
    make_repeat,
    make_sequence,
    match_any_of,
    subtract_characters,
)
from turnwright.grammar.simplify import simplify_schema
from turnwright.grammar.value_types import ArrayType, ObjectType, SimplifiedSchema, ValueType
from turnwright.types.grammar_ast import CharacterClass, LiteralRule, Rule
from turnwright.types.partial_json import OpenArray, OpenObject


class MemberRule(Struct, frozen=True):
    """The rule for one key and its value."""

    rule: Rule
    not_last: Rule | None = None  # replaces `rule` where another member must follow


class _ObjectState(Struct, frozen=True):
    """The progress through an object's members, as one state of its automaton."""

    option: int  # index into the result of `build_key_chains`
    key_counts: tuple[int, ...]  # the number of generated keys in each chain
    missing_count: int  # required keys that are not yet generated
    member_count: int  # all members, counted only as far as a bound requires


class MemberRuleBuilder:
    """Builds the rule for the remaining members of an object that may already have some keys.

    Each state is a rule. With `a` required and `b` optional, the initial state is `a [, b] | b , a`.
    """

    def __init__(
        self,
        value_type: ObjectType,
        member: Callable[[str, int], MemberRule],
        additional_members: Sequence[MemberRule],
        separator: Rule,
        definitions: RuleDefinitions,
        existing_keys: Collection[str] = (),
    ) -> None:
        self._object_type, self._additional_members, self._definitions = (
            value_type,
            additional_members,
            definitions,
        )
        self._separator = separator if separator == EMPTY else definitions.intern_rule(separator)
        self._existing_count = len(existing_keys)
        self._members = {
            key: member(key, value)
            for key, value in value_type.properties.items()
            if key not in existing_keys
        }
        self._options = build_key_chains(list(self._members), value_type.required, value_type.order)
        tracked = {key for chain in self._options[0] for key in chain}
        untracked = [member for key, member in self._members.items() if key not in tracked]
        self._untracked = [_merge_members(untracked, definitions)] if untracked else []

    def build_rule(self) -> Rule:
        missing_count = len(self._object_type.required & self._members.keys())
        starts = [
            _ObjectState(index, (0,) * len(chains), missing_count, self._existing_count)
            for index, chains in enumerate(self._options)
        ]
        return self._build_remaining_members(starts, self._separator if self._existing_count else EMPTY)

    def _can_end(self, state: _ObjectState) -> bool:
        return not state.missing_count and state.member_count >= self._object_type.min_count

    def _build_remaining_members(self, states: Sequence[_ObjectState], separator: Rule) -> Rule:
        # Undeclared keys come after the required ones, or a weak model could generate keys indefinitely.
        repeatable = (
            self._untracked if states[0].missing_count else [*self._untracked, *self._additional_members]
        )
        options: list[Rule] = []
        for state in states:
            for chain in range(len(state.key_counts)):
                options += self._build_next_chain_member(state, chain)
            for member in repeatable:
                options += self._build_next_member(member, state)
        if not options:
            return EMPTY
        more = make_choice(make_sequence(separator, option) for option in options)
        return make_optional(more) if self._can_end(states[0]) else more

    def _build_next_chain_member(self, state: _ObjectState, chain: int) -> list[Rule]:
        keys, position = self._options[state.option][chain], state.key_counts[chain]
        if position == len(keys):
            return []
        existing_keys = (*state.key_counts[:chain], position + 1, *state.key_counts[chain + 1 :])
        missing_count = state.missing_count - (keys[position] in self._object_type.required)
        after = _ObjectState(state.option, existing_keys, missing_count, state.member_count)
        return self._build_next_member(self._members[keys[position]], after)

    def _build_next_member(self, member: MemberRule, state: _ObjectState) -> list[Rule]:
        """Return the rule for `member` and its successors, or `[]` if it would exceed `maxProperties`."""
        min_count, max_count = self._object_type.min_count, self._object_type.max_count
        if max_count is not None and state.member_count + 1 + state.missing_count > max_count:
            return []
        count = min(state.member_count + 1, min_count) if max_count is None else state.member_count + 1
        after = _ObjectState(state.option, state.key_counts, state.missing_count, count)
        rule = member.rule if self._can_end(after) else member.not_last or member.rule
        return [
            make_sequence(
                rule,
                self._definitions.define_rule(
                    (self, after), lambda: self._build_remaining_members([after], self._separator)
                ),
            )
        ]


def _merge_members(members: Sequence[MemberRule], definitions: RuleDefinitions) -> MemberRule:
    rule = make_choice(member.rule for member in members)
    not_last = make_choice(member.not_last or member.rule for member in members)
    return MemberRule(definitions.intern_rule(rule), definitions.intern_rule(not_last))


def build_items_rule(
    value_type: ArrayType, item: Callable[[int], Rule], separator: Rule, existing_keys: int = 0
) -> Rule:
    """Return the rule for the remaining items of an array that may already have some.

    For an empty array with `minItems` 1 and `maxItems` 3, the rule is `item (, item){0,2}`.
    """
    values = (*value_type.prefix, value_type.items)
    explicit_count = max(len(value_type.prefix), existing_keys, 1)
    rest = EMPTY
    if value_type.max_count is None or value_type.max_count > explicit_count:
        max_count = None if value_type.max_count is None else value_type.max_count - explicit_count
        rest = make_repeat(
            make_sequence(separator, item(value_type.items)),
            max(value_type.min_count - explicit_count, 0),
            max_count,
        )
    for index in reversed(
        range(
            existing_keys,
            explicit_count if value_type.max_count is None else min(explicit_count, value_type.max_count),
        )
    ):
        rest = make_sequence(separator if index else EMPTY, item(values[index]), rest)
        if index >= value_type.min_count:
            rest = make_optional(rest)
    return rest


def simplify_open_object(
    container: OpenObject, budget: GrammarBudget, only_required: bool
) -> tuple[SimplifiedSchema, list[ObjectType]]:
    """Return the simplified schema of the truncated `container`, and the object types that match its keys.

    With `only_required`, an object with a missing required key accepts no further optional keys.
    """
    simplified, value_types = _simplify_open_container(container, budget, ObjectType, "object")
    value_types = [
        value_type for value_type in value_types if value_type.properties.keys() >= set(container.keys)
    ] or value_types
    if only_required:
        value_types = [
            ObjectType(
                {key: value for key, value in value_type.properties.items() if key in value_type.required},
                value_type.required,
                order=value_type.order,
            )
            if value_type.required - set(container.keys)
            else value_type
            for value_type in value_types
        ]
    return simplified, value_types


def simplify_open_array(
    container: OpenArray, budget: GrammarBudget
) -> tuple[SimplifiedSchema, list[ArrayType]]:
    """Return the simplified schema of the truncated `container`, and its array types."""
    return _simplify_open_container(container, budget, ArrayType, "array")


def _simplify_open_container[ContainerKind: ValueType, Container: ValueType](
    container: OpenObject | OpenArray, budget: GrammarBudget, container_type: type[ContainerKind], name: str
) -> tuple[SimplifiedSchema, list[ContainerKind]]:
    simplified = simplify_schema(container.schema, budget)
    if not any(isinstance(value_type, container_type) for value_type in simplified.values[0]):
        simplified = simplify_schema({"type": name}, budget)
    return simplified, [
        value_type for value_type in simplified.values[0] if isinstance(value_type, container_type)
    ]


def build_undeclared_key_rule(
    declared: Iterable[str], character_class: CharacterClass, rest: Rule, end: Rule, budget: GrammarBudget
) -> Rule | None:
    """Return the rule for any key that is not in `declared`, followed by `end`.

    The key diverges from every declared key at one character, and continues with `rest`, which includes
    `end`. For `ab`, the rule is `[^a] rest | "a" [^b] rest | "a" end | "ab" character rest`. Without it, a
    declared key's value could bypass its schema. Return None if `declared` is empty or `budget` is exhausted.
    """
    keys = tuple(dict.fromkeys(declared))
    if not keys:
        return None
    if not budget.reserve_positions(keys, sum(map(len, keys))):
        budget.relaxed_key_count += 1
        return None
    options = []
    for prefix in {key[:length]: None for key in keys for length in range(len(key) + 1)}:
        next_characters = [key[len(prefix)] for key in keys if key != prefix and key.startswith(prefix)]
        options.append(
            make_sequence(
                LiteralRule(prefix), subtract_characters(character_class, match_any_of(next_characters)), rest
            )
        )
        if prefix and prefix not in keys:
            options.append(make_sequence(LiteralRule(prefix), end))
    return make_choice(options)
