"""The grammar AST, which describes the allowed output and is serialized to each engine's dialect.

A rule never contains a stop token: engines mask those until the rule is complete, and some crash on one. A
rule never contains a JSON Schema either: dialects interpret schemas differently, so they are compiled to
these nodes.
"""

from msgspec import Struct


class LiteralRule(Struct, frozen=True):
    text: str


class TokenRule(Struct, frozen=True):
    id: int


class CharacterClass(Struct, frozen=True):
    """One character from `ranges`, which are sorted, disjoint and inclusive ranges of code points."""

    ranges: tuple[tuple[int, int], ...]


class FreeTextRule(Struct, frozen=True):
    """Any text, possibly empty, with no string of `without_text` and no special token of `without_ids`.

    It is followed by one of those strings or special tokens, or by the end of the rule.
    """

    without_text: tuple[str, ...] = ()
    without_ids: tuple[int, ...] = ()
    with_ids: tuple[int, ...] = ()  # special tokens allowed here, for dialects that allow none by default
    min_length: int = 0  # in characters; a printer may stop counting where a disallowed string begins


class SequenceRule(Struct, frozen=True):
    rules: tuple[Rule, ...]


class AlternationRule(Struct, frozen=True):
    rules: tuple[Rule, ...]


class RepeatRule(Struct, frozen=True):
    rule: Rule
    min_count: int = 0
    max_count: int | None = None
    in_string: bool = False  # `rule` is one character of a string, so one token spans many repetitions
    end_marker: str = ""  # the text that ends an unquoted string, which the repetitions should not consume


class TerminalRule(Struct, frozen=True):
    """A rule that a dialect with a lexer matches as one lexeme. It contains no token, free-text or reference
    node.
    """

    rule: Rule
    shortest: bool = False  # it ends at the first match, not the longest


class RuleReference(Struct, frozen=True):
    index: int  # into the definitions of the Scope


class RuleScope(Struct, frozen=True):
    """A rule with shared or recursive `definitions`. A tree has at most one."""

    rule: Rule
    definitions: tuple[Rule, ...]


Rule = (
    LiteralRule
    | TokenRule
    | CharacterClass
    | FreeTextRule
    | SequenceRule
    | AlternationRule
    | RepeatRule
    | TerminalRule
    | RuleReference
    | RuleScope
)
