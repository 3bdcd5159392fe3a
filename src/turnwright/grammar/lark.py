"""The Lark printer, for llguidance.

llguidance's lexer is greedy and does not backtrack, so it fails where one token spans two markers. Text
outside a terminal is therefore printed one character at a time, which defers the choice to the parser.
"""

from turnwright.grammar.printer import GrammarPrinter, build_exclusion_automaton
from turnwright.tokenizer import Vocabulary
from turnwright.types.grammar_ast import (
    AlternationRule,
    CharacterClass,
    FreeTextRule,
    RepeatRule,
    Rule,
    TerminalRule,
)

_MAX_DEPTH = 16  # llguidance rejects a production at about twice this nesting depth


def to_lark(rule: Rule, vocabulary: Vocabulary) -> str:
    """Return `rule` as Lark source."""
    return _LarkPrinter.format_cached(rule, vocabulary)


class _LarkPrinter(GrammarPrinter):
    root_name = "start"
    definition_operator = ": "
    _in_terminal = False
    _depth = 0

    def format_expression(self, rule: Rule) -> str:
        if self._depth > _MAX_DEPTH and isinstance(rule, AlternationRule | RepeatRule):
            return (
                self.format_terminal(TerminalRule(rule))
                if self._in_terminal
                else self.define_production(rule, lambda: self.format_body(rule))
            )
        self._depth += 1
        text = super().format_expression(rule)
        self._depth -= 1
        return text

    def format_literal(self, text: str) -> str:
        return (
            super().format_literal(text)
            if self._in_terminal or not text
            else " ".join(map(super().format_literal, text))
        )

    def format_character_class(self, rule: CharacterClass) -> str:
        return f"/{super().format_character_class(rule)}/"

    def format_terminal(self, rule: TerminalRule) -> str:
        def format_terminal_body() -> str:
            self._in_terminal = True
            text = self.format_body(rule.rule)
            self._in_terminal = False
            return text

        return (
            self.define_production(rule, format_terminal_body, options="[lazy]")
            if rule.shortest
            else self.define_production(rule, format_terminal_body, "T")
        )

    def format_free_text(self, rule: FreeTextRule) -> str:
        # Text never matches a special token in llguidance, so those allowed as data must be listed.
        special_tokens = [f"<[{','.join(map(str, rule.with_ids))}]>"] if rule.with_ids else []
        table = build_exclusion_automaton(rule.without_text)
        plain, _ = table[0][0]

        def format_repeat(min_count: int, max_count: int | None = None) -> str:
            return self.format_terminal(TerminalRule(RepeatRule(plain, min_count, max_count)))

        def format_incoming_transitions(index: int) -> str:
            """Return the alternatives that end in state `index`. Left recursion is cheap in Earley
            parsing.
            """
            options = [] if index else [format_repeat(rule.min_length) if rule.min_length else '""']
            for before, transitions in enumerate(table):
                steps = [
                    self.format_character_class(character_class)
                    for character_class, after in transitions
                    if after == index
                ]
                starts = [define_state(before)]
                if before == 0 and index == 0:
                    steps = [format_repeat(1)]
                elif before == 0 and rule.min_length:
                    starts.append(format_repeat(1, rule.min_length) + "?")
                options += (
                    f"{start} {step}" for start in starts for step in steps + special_tokens * (index == 0)
                )
            return " | ".join(options)

        def define_state(index: int) -> str:
            return self.define_production((rule, index), lambda: format_incoming_transitions(index))

        return self.define_production(rule, lambda: " | ".join(map(define_state, range(len(table)))))
