"""Grammar rules for unquoted values that end at a closing tag, as in `<parameter=n>5</parameter>`."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from turnwright.grammar.json_values import dump_json
from turnwright.grammar.numbers import build_number_rule
from turnwright.grammar.rules import (
    ANY_CHARACTER,
    RuleDefinitions,
    make_choice,
    make_repeat,
    make_sequence,
    match_none_of,
)
from turnwright.grammar.value_types import ConstantType, NumberType, StringType, ValueType
from turnwright.types.grammar_ast import (
    AlternationRule,
    FreeTextRule,
    LiteralRule,
    RepeatRule,
    Rule,
    SequenceRule,
    TerminalRule,
)

# The characters of an undeclared key: none that could end its tag or start another.
KEY_CHARACTERS = match_none_of('<>"&' + "".join(map(chr, range(33))))
KEY_SUFFIX = make_repeat(KEY_CHARACTERS, in_string=True)


class ValueTerminator(Struct, frozen=True):
    """The rules that match the end of an unquoted value."""

    end_rule: Rule
    end_text: str  # the end marker through its first special token
    text: FreeTextRule  # any string that can precede the end marker
    after_text: Rule  # the end marker without the leading whitespace that `text` consumes


def get_unconstrained_min_length(value_types: Sequence[ValueType]) -> int | None:
    """Return the smallest minimum length among the string types in `value_types` with no other constraint, or
    None.
    """
    repeats = [
        value_type.characters or RepeatRule(ANY_CHARACTER)
        for value_type in value_types
        if isinstance(value_type, StringType)
    ]
    unconstrained = (
        repeat_rule
        for repeat_rule in repeats
        if isinstance(repeat_rule, RepeatRule)
        and repeat_rule.rule == ANY_CHARACTER
        and repeat_rule.max_count is None
    )
    return min((repeat_rule.min_count for repeat_rule in unconstrained), default=None)


def build_unquoted_scalar_rules(
    value_types: Sequence[ValueType], terminator: ValueTerminator, definitions: RuleDefinitions
) -> list[Rule]:
    """Return the rules for the scalar value types, each followed by the end marker of `terminator`.

    An unconstrained string subsumes every other type, so it is then the only rule.
    """
    end_marker = terminator.end_rule
    min_length = get_unconstrained_min_length(value_types)
    if min_length is not None and (min_length <= 1 or len(value_types) == 1):
        # The end marker's leading whitespace must not count towards the minimum length.
        whitespace_length = (
            len(end_marker.text) - len(end_marker.text.lstrip())
            if min_length and isinstance(end_marker, LiteralRule)
            else 0
        )
        options: list[Rule] = [
            definitions.intern_rule(
                make_sequence(
                    replace(terminator.text, min_length=min_length + whitespace_length), terminator.after_text
                )
            )
        ]
        return options + [end_marker] * (min_length > 0 and ConstantType("string", "") in value_types)
    texts: list[Rule] = [
        LiteralRule(value_type.value if isinstance(value_type.value, str) else dump_json(value_type.value))
        for value_type in value_types
        if isinstance(value_type, ConstantType) and value_type.json_type not in ("object", "array")
    ]
    strings = [
        _add_end_marker_to_repeats(value_type.characters, terminator.end_text)
        for value_type in value_types
        if isinstance(value_type, StringType) and value_type.characters
    ]
    options = [
        make_sequence(build_number_rule(value_type, definitions), end_marker)
        for value_type in value_types
        if isinstance(value_type, NumberType)
    ]
    if not strings:
        return [*options, make_sequence(make_choice(texts), end_marker)] if texts else options
    # A greedy lexer would consume the end marker, so its leading text is part of the terminal.
    first, *after = end_marker.rules if isinstance(end_marker, SequenceRule) else (end_marker,)
    if isinstance(first, LiteralRule):
        value = TerminalRule(
            make_choice(make_sequence(text, first) for text in strings + texts), shortest=not after
        )
        return [*options, make_sequence(value, *after)]
    return [*options, *(make_sequence(TerminalRule(text), end_marker) for text in strings + texts)]


def _add_end_marker_to_repeats(rule: Rule, end_marker: str) -> Rule:
    """Return the string `rule` with the end marker set on each character repetition, which must exclude
    it.
    """
    match rule:
        case RepeatRule(in_string=True):
            return replace(rule, end_marker=end_marker)
        case SequenceRule(rules):
            return make_sequence(*(_add_end_marker_to_repeats(part, end_marker) for part in rules))
        case AlternationRule(rules):
            return make_choice(_add_end_marker_to_repeats(option, end_marker) for option in rules)
        case _:
            return rule
