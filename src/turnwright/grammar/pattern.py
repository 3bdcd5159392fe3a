"""Converts a schema's `pattern` to a grammar rule over the string's characters.

Only the regular subset of ECMA-262 is supported. The pattern is parsed and never executed, so the cost is
bounded by its length.
"""

import re

from turnwright.grammar.rules import (
    ANY_CHARACTER,
    DIGIT,
    EMPTY,
    MAX_COUNT,
    make_character_class,
    make_choice,
    make_repeat,
    make_sequence,
    match_any_of,
    match_none_of,
    subtract_characters,
)
from turnwright.types.grammar_ast import (
    AlternationRule,
    CharacterClass,
    LiteralRule,
    RepeatRule,
    Rule,
    SequenceRule,
)
from turnwright.types.request import JsonObject

MAX_PATTERN_LENGTH = 1000
_MAX_GROUP_DEPTH = 16

_WORD = make_character_class(((48, 57), (65, 90), (95, 95), (97, 122)))
_SPACE = make_character_class(
    (*match_any_of("\t\n\v\f\r \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff").ranges, (0x2000, 0x200A))
)
_CLASSES = {"d": DIGIT, "w": _WORD, "s": _SPACE}
_CONTROL_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "0": "\0"}
_CODE_POINT = re.compile(r"x([0-9a-fA-F]{2})|u(?![dD][89a-fA-F])([0-9a-fA-F]{4})")
_QUANTIFIER = re.compile(r"(?:([*+?])|\{([0-9]+)(,([0-9]*))?\})\??")
_GROUP_START = re.compile(r"\((?!\?)|\(\?:|\(\?P?<\w+>")
_ANYTHING = make_repeat(ANY_CHARACTER, in_string=True)


class _UnsupportedPatternError(Exception):
    """The pattern is malformed, is not regular, or is too large."""


def build_pattern_rule(pattern: str) -> Rule | None:
    """Return the rule for strings that contain a match of `pattern`, or None if it is unsupported."""
    if len(pattern) > MAX_PATTERN_LENGTH:
        return None
    try:
        return _PatternParser(pattern).parse_pattern()
    except _UnsupportedPatternError:
        return None


def get_length_bounds(rule: Rule) -> tuple[int, int | None]:
    """Return the minimum and maximum length of a match of `rule`. A maximum of None is unbounded."""
    match rule:
        case LiteralRule(text):
            return len(text), len(text)
        case RepeatRule(inner, min_count, max_count):
            low, high = get_length_bounds(inner)
            return low * min_count, None if high is None or max_count is None else high * max_count
        case SequenceRule(rules) | AlternationRule(rules):
            spans = [get_length_bounds(part) for part in rules]
            lows = [low for low, _ in spans]
            highs = [high for _, high in spans if high is not None]
            shortest, longest = (
                (sum(lows), sum(highs)) if isinstance(rule, SequenceRule) else (min(lows), max([0, *highs]))
            )
            return shortest, longest if len(highs) == len(spans) else None
        case _:
            return 1, 1


def apply_length_bounds(rule: Rule, min_count: int, max_count: int | None) -> Rule | None:
    """Return `rule` restricted to the length bounds, or None if more than one repetition would have to
    change.

    `^a[0-9]+$` with a maximum length of 4 becomes `^a[0-9]{1,3}$`.
    """
    low, high = get_length_bounds(rule)
    if low >= min_count and (max_count is None or (high is not None and high <= max_count)):
        return rule
    parts: list[Rule] = list(rule.rules) if isinstance(rule, SequenceRule) else [rule]
    varying = [index for index, part in enumerate(parts) if len(set(get_length_bounds(part))) > 1]
    repeat_rule = parts[varying[0]] if len(varying) == 1 else None
    if not isinstance(repeat_rule, RepeatRule) or not repeat_rule.in_string:
        return None
    fixed = low - repeat_rule.min_count
    min_repeats = max(repeat_rule.min_count, min_count - fixed)
    limits = [
        limit
        for limit in (repeat_rule.max_count, None if max_count is None else max_count - fixed)
        if limit is not None
    ]
    if limits and min(limits) < min_repeats:
        return None
    parts[varying[0]] = make_repeat(repeat_rule.rule, min_repeats, min(limits, default=None), in_string=True)
    return make_sequence(*parts)


def count_costly_positions(rule: Rule) -> float:
    """Return the number of positions in `rule` that accept most tokens, which are slow to compile.

    `[a-z]{3}` has three. A position that accepts no lowercase letters, such as `[0-9]`, counts as 1/16.
    """
    match rule:
        case RepeatRule(inner, min_count, max_count):
            return count_costly_positions(inner) * (min_count + 1 if max_count is None else max_count)
        case SequenceRule(rules) | AlternationRule(rules):
            return sum(map(count_costly_positions, rules))
        case CharacterClass(ranges) if any(low <= ord("s") < high for low, high in ranges):
            return 1
        case _:
            return 1 / 16


class _PatternParser:
    """A recursive-descent parser for one regular expression."""

    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        self._position = 0

    def parse_pattern(self) -> Rule:
        branches = []
        while True:
            before = EMPTY if self._consume_literal("^") else _ANYTHING
            body = self._parse_sequence(0)
            branches.append(make_sequence(before, body, EMPTY if self._consume_literal("$") else _ANYTHING))
            if self._position == len(self._pattern):
                return make_choice(branches)
            if not self._consume_literal("|"):
                raise _UnsupportedPatternError

    def _consume_literal(self, text: str) -> bool:
        found = self._pattern.startswith(text, self._position)
        self._position += len(text) * found
        return found

    def _consume_match(self, syntax: re.Pattern[str]) -> re.Match[str] | None:
        found = syntax.match(self._pattern, self._position)
        if found:
            self._position = found.end()
        return found

    def _read_character(self) -> str:
        if self._position == len(self._pattern):
            raise _UnsupportedPatternError
        self._position += 1
        return self._pattern[self._position - 1]

    def _parse_sequence(self, depth: int) -> Rule:
        parts = []
        while self._position < len(self._pattern) and self._pattern[self._position] not in "|)$":
            parts.append(self._parse_quantifier(self._parse_atom(depth)))
        return make_sequence(*parts)

    def _parse_quantifier(self, atom: Rule) -> Rule:
        found = self._consume_match(_QUANTIFIER)
        if not found:
            return atom
        min_count: int
        max_count: int | None
        if found[1]:
            min_count, max_count = int(found[1] == "+"), 1 if found[1] == "?" else None
        else:
            min_count = int(found[2])
            max_count = min_count if not found[3] else int(found[4]) if found[4] else None
        if min_count > MAX_COUNT or (max_count is not None and not min_count <= max_count <= MAX_COUNT):
            raise _UnsupportedPatternError
        # llama-server treats unbounded repetition of a nullable rule as left recursion, and drops the
        # grammar.
        if max_count is None and get_length_bounds(atom)[0] == 0:
            raise _UnsupportedPatternError
        return make_repeat(atom, min_count, max_count, in_string=isinstance(atom, CharacterClass))

    def _parse_atom(self, depth: int) -> Rule:
        if depth < _MAX_GROUP_DEPTH and self._consume_match(_GROUP_START):
            branches = [self._parse_sequence(depth + 1)]
            while self._consume_literal("|"):
                branches.append(self._parse_sequence(depth + 1))
            if not self._consume_literal(")"):
                raise _UnsupportedPatternError
            return make_choice(branches)
        character = self._read_character()
        if character in "(^*+?{":
            raise _UnsupportedPatternError
        if character == "[":
            return self._parse_class()
        if character == ".":
            return match_none_of("\n\r\u2028\u2029")
        return self._parse_escape() if character == "\\" else match_any_of(character)

    def _parse_escape(self) -> CharacterClass:
        if found := self._consume_match(_CODE_POINT):
            return match_any_of(chr(int(found[1] or found[2], 16)))
        character = self._read_character()
        if named := _CLASSES.get(character.lower()):
            return named if character.islower() else subtract_characters(ANY_CHARACTER, named)
        if character.isalnum() and character not in _CONTROL_ESCAPES:
            raise _UnsupportedPatternError
        return match_any_of(_CONTROL_ESCAPES.get(character, character))

    def _parse_class(self) -> CharacterClass:
        negated = self._consume_literal("^")
        ranges: list[tuple[int, int]] = []
        while not self._consume_literal("]"):
            first = self._parse_class_member()
            single = len(first) == 1 and first[0][0] == first[0][1]
            if single and not self._pattern.startswith("-]", self._position) and self._consume_literal("-"):
                last = self._parse_class_member()
                if len(last) > 1 or last[0][0] != last[0][1] or last[0][0] < first[0][0]:
                    raise _UnsupportedPatternError
                first = ((first[0][0], last[0][0]),)
            ranges += first
        members = (
            subtract_characters(ANY_CHARACTER, make_character_class(ranges))
            if negated
            else make_character_class(ranges)
        )
        if not members.ranges:
            raise _UnsupportedPatternError
        return members

    def _parse_class_member(self) -> tuple[tuple[int, int], ...]:
        character = self._read_character()
        return (self._parse_escape() if character == "\\" else match_any_of(character)).ranges


def build_plain_text_rule(schema: JsonObject) -> Rule | None:
    """Return the rule for non-JSON content that matches the `enum` or `pattern` of `schema`.

    Return None if the pattern is unsupported.
    """
    if "enum" in schema:
        return make_choice(LiteralRule(text) if text else EMPTY for text in schema["enum"])
    return build_pattern_rule(schema["pattern"])
