"""Constructors that flatten rule trees, and the table of shared rule definitions."""

from collections.abc import Callable, Hashable, Iterable

from turnwright.types.grammar_ast import (
    AlternationRule,
    CharacterClass,
    LiteralRule,
    RepeatRule,
    Rule,
    RuleReference,
    RuleScope,
    SequenceRule,
)

EMPTY: Rule = SequenceRule(())
# The maximum repetition count. llama-server silently drops a grammar with a count of 2,000 or more.
MAX_COUNT = 1024


def make_sequence(*rules: Rule) -> Rule:
    """Return the concatenation of `rules`, with nested sequences flattened and adjacent literals merged."""
    parts: list[Rule] = []
    for rule in rules:
        for part in rule.rules if isinstance(rule, SequenceRule) else (rule,):
            if not isinstance(part, LiteralRule):
                parts.append(part)
            elif parts and isinstance(parts[-1], LiteralRule):
                parts[-1] = LiteralRule(parts[-1].text + part.text)
            elif part.text:
                parts.append(part)
    return parts[0] if len(parts) == 1 else SequenceRule(tuple(parts))


def make_choice(rules: Iterable[Rule]) -> Rule:
    """Return the alternation of `rules`, with nested alternations flattened."""
    options = tuple(
        part for rule in rules for part in (rule.rules if isinstance(rule, AlternationRule) else (rule,))
    )
    return options[0] if len(options) == 1 else AlternationRule(options)


def make_optional(rule: Rule) -> Rule:
    return make_choice((EMPTY, rule))


def make_repeat(
    rule: Rule, min_count: int = 0, max_count: int | None = None, *, in_string: bool = False
) -> Rule:
    if max_count == 0 or rule == EMPTY:
        return EMPTY
    return rule if min_count == max_count == 1 else RepeatRule(rule, min_count, max_count, in_string)


def make_character_class(ranges: Iterable[tuple[int, int]]) -> CharacterClass:
    """Return a character class for the inclusive code point `ranges`, sorted and merged."""
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(merged[-1][1], high))
        else:
            merged.append((low, high))
    return CharacterClass(tuple(merged))


def match_any_of(text: Iterable[str]) -> CharacterClass:
    return make_character_class((ord(character), ord(character)) for character in text)


def subtract_characters(kept: CharacterClass, removed: CharacterClass) -> CharacterClass:
    ranges = []
    for low, high in kept.ranges:
        for gap_low, gap_high in removed.ranges:
            if gap_low <= high and gap_high >= low:
                if gap_low > low:
                    ranges.append((low, gap_low - 1))
                low = gap_high + 1
        if low <= high:
            ranges.append((low, high))
    return CharacterClass(tuple(ranges))


ANY_CHARACTER = CharacterClass(((0, 0x10FFFF),))
DIGIT = CharacterClass(((ord("0"), ord("9")),))


def match_none_of(text: Iterable[str]) -> CharacterClass:
    return subtract_characters(ANY_CHARACTER, match_any_of(text))


class RuleDefinitions:
    """The shared rules of one grammar. They are built from a queue, so nesting uses no call stack."""

    def __init__(self) -> None:
        self._references: dict[Hashable, RuleReference] = {}
        self._rules: list[Rule] = []
        self._pending_rules: list[tuple[int, Callable[[], Rule]]] = []

    def __len__(self) -> int:
        return len(self._rules)

    def define_rule(self, key: Hashable, build: Callable[[], Rule]) -> RuleReference:
        """Return a reference to the rule for `key`, and queue `build` to create it once."""
        reference = self._references.get(key)
        if reference is None:
            reference = self._references[key] = RuleReference(len(self._rules))
            self._rules.append(EMPTY)
            self._pending_rules.append((reference.index, build))
        return reference

    def intern_rule(self, rule: Rule) -> RuleReference:
        """Return a reference to a single copy of `rule`. Engines precompute a token mask for each copy."""
        return rule if isinstance(rule, RuleReference) else self.define_rule(rule, lambda: rule)

    def build_queued_rules(self) -> None:
        while self._pending_rules:
            index, build = self._pending_rules.pop()
            self._rules[index] = build()

    def build_scope(self, rule: Rule) -> RuleScope:
        self.build_queued_rules()
        return RuleScope(rule, tuple(self._rules))
