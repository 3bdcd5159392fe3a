r"""The printer logic shared by xgrammar's EBNF and GBNF, which have no lexer.

A string is printed as an automaton with one production per state. Up to two letters and a quote are `r0 ::=
"\"" | [a-z] r1` and `r1 ::= "\"" | [a-z] "\""`. In both dialects a special token also matches its text, so a
string excludes it by that text.
"""

from turnwright.grammar.printer import GrammarPrinter, build_exclusion_automaton
from turnwright.grammar.rules import make_sequence, match_any_of, subtract_characters
from turnwright.types.grammar_ast import (
    AlternationRule,
    CharacterClass,
    FreeTextRule,
    RepeatRule,
    Rule,
    SequenceRule,
    TerminalRule,
    TokenRule,
)

# Below a string's minimum length, only this prefix of the end marker is excluded, to limit the states.
_EXCLUDED_PREFIX_LENGTH = 3


class ScannerlessPrinter(GrammarPrinter):
    """The base class of printers for dialects without a lexer."""

    def needs_states(self, repeat_rule: RepeatRule) -> bool:
        """Return whether the character repetition `repeat_rule` is printed as states instead of with a
        quantifier.
        """
        return bool(repeat_rule.end_marker)

    def format_shared_transition(self, character_class: CharacterClass, state: str) -> str:
        """Format a transition on a character class to `state`, which many other transitions also target."""
        return f"{self.format_character_class(character_class)} {state}"

    def format_sequence(self, rules: tuple[Rule, ...]) -> str:
        flat = make_sequence(*(rule.rule if isinstance(rule, TerminalRule) else rule for rule in rules))
        rules = flat.rules if isinstance(flat, SequenceRule) else (flat,)
        for index, rule in enumerate(rules):
            if isinstance(rule, RepeatRule) and self.needs_states(rule):
                # No token spans a special token, so the states can end there and be shared more widely.
                end = next(
                    (at + 1 for at in range(index, len(rules)) if isinstance(rules[at], TokenRule)),
                    len(rules),
                )
                before, repeat_rule = (
                    list(rules[:index]),
                    self._format_repeat_states(rule, make_sequence(*rules[index + 1 : end])),
                )
                if before and isinstance(last := before[-1], CharacterClass) and rule.max_count is None:
                    before, repeat_rule = before[:-1], self.format_shared_transition(last, repeat_rule)
                parts = [*map(self.format_expression, before), repeat_rule]
                return " ".join([*parts, self.format_sequence(rules[end:])] if rules[end:] else parts)
        return super().format_sequence(rules)

    def _format_repeat_states(self, repeat_rule: RepeatRule, after: Rule, excluded: str = "") -> str:
        """Format the remainder of a character repetition, followed by `after`, excluding a given prefix."""
        tail = (
            self.define_production(after, lambda: self.format_body(after))
            if isinstance(after, SequenceRule)
            else self.format_expression(after)
        )

        def format_state_body() -> str:
            max_count = None if repeat_rule.max_count is None else repeat_rule.max_count - 1
            rest = RepeatRule(
                repeat_rule.rule, max(repeat_rule.min_count - 1, 0), max_count, True, repeat_rule.end_marker
            )
            transitions = (
                f"{self.format_expression(step)} {self._format_repeat_states(rest, after, then)}"
                for step, then in _list_transitions(repeat_rule, excluded)
            )
            return " | ".join([*[tail] * (repeat_rule.min_count == 0), *transitions])

        return (
            tail
            if repeat_rule.max_count == 0
            else self.define_production((repeat_rule, after, excluded), format_state_body)
        )

    def list_excluded_strings(self, rule: FreeTextRule) -> tuple[str, ...]:
        return (*rule.without_text, *(self.vocabulary.decode([token_id]) for token_id in rule.without_ids))

    def format_free_text(self, rule: FreeTextRule) -> str:
        excluded = self.list_excluded_strings(rule)
        table = build_exclusion_automaton(excluded)

        def define_state(index: int, min_count: int) -> str:
            def format_state_body() -> str:
                transitions = []
                for character_class, after in table[index]:
                    next_state = define_state(after, 0 if after > 1 else max(min_count - 1, 0))
                    falls_back = index > 0 and after == 0
                    transitions.append(
                        self.format_shared_transition(character_class, next_state)
                        if falls_back
                        else f"{self.format_character_class(character_class)} {next_state}"
                    )
                return " | ".join([*['""'] * (min_count == 0), *transitions])

            return self.define_production((excluded, index, min_count), format_state_body)

        return define_state(0, rule.min_length)


def _list_transitions(repeat_rule: RepeatRule, excluded: str) -> list[tuple[Rule, str]]:
    """Return each rule for the next character of `repeat_rule`, paired with the text that must not follow it.

    If `</a>` ends the string, `/a>` must not follow `<`. An end marker that matched as text would count
    towards the minimum length, or leave the rest of the output unconstrained. A repetition with a maximum
    terminates anyway, so it needs no such states.
    """
    end_marker = (
        repeat_rule.end_marker[:_EXCLUDED_PREFIX_LENGTH]
        if repeat_rule.min_count
        else repeat_rule.end_marker
        if repeat_rule.max_count is None
        else ""
    )
    if not isinstance(repeat_rule.rule, CharacterClass):
        return [
            (option, "")
            for option in (
                repeat_rule.rule.rules
                if isinstance(repeat_rule.rule, AlternationRule)
                else (repeat_rule.rule,)
            )
        ]
    excluded_suffixes = {text[0]: text[1:] for text in (end_marker, excluded) if text}
    others = subtract_characters(repeat_rule.rule, match_any_of(excluded_suffixes))
    steps: list[tuple[Rule, str]] = [(others, "")] if others.ranges else []
    for character, rest in excluded_suffixes.items():
        if rest and subtract_characters(repeat_rule.rule, match_any_of(character)) != repeat_rule.rule:
            steps.append((match_any_of(character), rest))
    return steps
