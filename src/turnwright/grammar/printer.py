"""The base class of the dialect printers, with a cache of printed grammars."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable

from turnwright.grammar.rules import ANY_CHARACTER, EMPTY, match_any_of, match_none_of, subtract_characters
from turnwright.tokenizer import Vocabulary
from turnwright.types.cache import BoundedCache
from turnwright.types.grammar_ast import (
    AlternationRule,
    CharacterClass,
    FreeTextRule,
    LiteralRule,
    RepeatRule,
    Rule,
    RuleReference,
    RuleScope,
    SequenceRule,
    TerminalRule,
    TokenRule,
)


def build_exclusion_automaton(strings: Iterable[str]) -> list[list[tuple[CharacterClass, int]]]:
    """Return the transition table of an automaton for text that contains none of `strings`.

    Each state has a list of `(characters, next_state)`. State 0 is initial, and every state accepts. A state
    represents the longest suffix of the text that is a prefix of one of `strings`. For `["ab"]`, state 0 goes
    to 1 on `a` and otherwise to 0. State 1 goes to 1 on `a`, rejects `b`, and otherwise goes to 0.
    """
    excluded = tuple(strings)
    prefixes = dict.fromkeys(["", *(text[:length] for text in excluded for length in range(len(text)))])
    states = {
        prefix: index
        for index, prefix in enumerate(p for p in prefixes if not any(text in p for text in excluded))
    }
    characters = sorted({character for text in excluded for character in text})
    table = []
    for prefix in states:
        next_states: dict[str, int | None] = {}
        for character in characters:
            seen = prefix + character
            if seen.endswith(excluded):
                next_states[character] = None
            elif state := next(
                states[seen[start:]] for start in range(len(seen) + 1) if seen[start:] in states
            ):
                next_states[character] = state
        transitions = [
            (match_any_of(character), state) for character, state in next_states.items() if state is not None
        ]
        table.append([(match_none_of(next_states), 0), *transitions])
    return table


# Keys contain `id(rule)`, so each entry keeps a reference to its rule to prevent reuse of that id.
_source_cache: BoundedCache[Hashable, tuple[Rule, str]] = BoundedCache(32 << 20)
_RULE_BYTES_PER_CHARACTER = 10


class GrammarPrinter(ABC):
    """Formats a rule tree as grammar source, with one production per definition."""

    root_name = "root"
    definition_operator = " ::= "

    def __init__(self, vocabulary: Vocabulary, stop_ids: tuple[int, ...]) -> None:
        self.vocabulary = vocabulary
        self.stop_ids = stop_ids
        self._names: dict[Hashable, str] = {}
        self._pending_productions: list[tuple[str, Callable[[], str]]] = []
        self._definitions: tuple[Rule, ...] = ()
        self._references: dict[int, str] = {}

    @classmethod
    def format_cached(cls, rule: Rule, vocabulary: Vocabulary, stop_ids: tuple[int, ...] = ()) -> str:
        """Return the grammar source for `rule`, from the cache if it was formatted before."""
        key = (id(rule), vocabulary, stop_ids, cls)
        entry = _source_cache.get(key)
        if entry is None:
            entry = (rule, cls(vocabulary, stop_ids).format_grammar(rule))
            _source_cache.put(key, entry, len(entry[1]) * _RULE_BYTES_PER_CHARACTER)
        return entry[1]

    def format_grammar(self, rule: Rule) -> str:
        lines = [self.root_name + self.definition_operator + self.format_body(rule)]
        while self._pending_productions:
            head, body = self._pending_productions.pop()
            lines.append(head + self.definition_operator + body())
        return "\n".join(lines) + "\n"

    def define_production(
        self, key: Hashable, body: Callable[[], str], name_prefix: str = "r", options: str = ""
    ) -> str:
        """Return the name of the production for `key`, and queue `body` to be formatted once."""
        name = self._names.get(key)
        if name is None:
            name = self._names[key] = f"{name_prefix}{len(self._names)}"
            self._pending_productions.append((name + options, body))
        return name

    def format_body(self, rule: Rule) -> str:
        if isinstance(rule, AlternationRule):
            return " | ".join(map(self.format_expression, rule.rules))
        return self.format_expression(rule)

    def format_expression(self, rule: Rule) -> str:
        match rule:
            case RuleReference(index):
                return self._references.get(index) or self._format_reference(index)
            case LiteralRule(text):
                return self.format_literal(text)
            case SequenceRule(rules):
                return self.format_sequence(rules) if rules else '""'
            case AlternationRule(rules):
                non_empty = " | ".join(self.format_expression(option) for option in rules if option != EMPTY)
                return f"({non_empty}){'?' * (EMPTY in rules)}" if non_empty else '""'
            case TokenRule(token_id):
                return self.format_token(token_id)
            case CharacterClass():
                return self.format_character_class(rule)
            case RepeatRule():
                return self.format_repeat(rule)
            case TerminalRule():
                return self.format_terminal(rule)
            case FreeTextRule():
                return self.format_free_text(rule)
            case RuleScope(inner, definitions):
                self._definitions = definitions
                return self.format_expression(inner)

    def _format_reference(self, index: int) -> str:
        """Return the production name for definition `index`. Duplicates and aliases share a production."""
        rule = self._definitions[index]
        if isinstance(rule, RuleReference):
            self._references[index] = self.format_expression(rule)
        else:
            self._references[index] = self.define_production(
                ("definition", rule), lambda: self.format_body(rule)
            )
        return self._references[index]

    def format_literal(self, text: str) -> str:
        if not text.isprintable() or '"' in text or "\\" in text:
            text = "".join(map(self._escape_character, text))
        return f'"{text}"'

    def _escape_character(self, character: str) -> str:
        if character in '"\\':
            return "\\" + character
        # Use a four-digit escape, because xgrammar reads more than two hex digits after \x.
        return f"\\u{ord(character):04x}" if character < " " or character == "\x7f" else character

    def format_sequence(self, rules: tuple[Rule, ...]) -> str:
        return " ".join(map(self.format_expression, rules))

    def format_token(self, token_id: int) -> str:
        return f"<[{token_id}]>"

    def format_character_class(self, rule: CharacterClass) -> str:
        others = subtract_characters(ANY_CHARACTER, rule)
        negated = others.ranges and rule.ranges[-1][1] == ANY_CHARACTER.ranges[0][1]
        return f"[^{format_class_ranges(others)}]" if negated else f"[{format_class_ranges(rule)}]"

    def format_repeat(self, rule: RepeatRule) -> str:
        inner = self.format_expression(rule.rule)
        return (
            inner if isinstance(rule.rule, CharacterClass | RuleReference) else f"({inner})"
        ) + format_quantifier(rule)

    def format_terminal(self, rule: TerminalRule) -> str:
        return self.format_expression(rule.rule)

    @abstractmethod
    def format_free_text(self, rule: FreeTextRule) -> str: ...


def format_quantifier(rule: RepeatRule) -> str:
    if rule.max_count is None:
        return {0: "*", 1: "+"}.get(rule.min_count, f"{{{rule.min_count},}}")
    return f"{{{rule.min_count},{rule.max_count}}}"


def format_class_ranges(rule: CharacterClass) -> str:
    def format_code_point(code: int) -> str:
        if code < 128 and chr(code).isalnum():
            return chr(code)
        return f"\\u{code:04x}" if code < 0x10000 else f"\\U{code:08x}"

    return "".join(
        format_code_point(low) if low == high else f"{format_code_point(low)}-{format_code_point(high)}"
        for low, high in rule.ranges
    )
