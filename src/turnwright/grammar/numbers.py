"""Grammar rules for bounded JSON numbers."""

import math
from decimal import Decimal

from turnwright.grammar.rules import (
    DIGIT,
    EMPTY,
    RuleDefinitions,
    make_choice,
    make_optional,
    make_repeat,
    make_sequence,
    match_any_of,
)
from turnwright.grammar.value_types import NumberType, NumericBound
from turnwright.types.grammar_ast import CharacterClass, LiteralRule, Rule, TerminalRule

# The digit limit stops a weak model from looping. It is enough for a 128-bit integer.
MAX_DIGITS = 40
_MAX_DECIMALS = 20
_MINUS = LiteralRule("-")
_ZERO = NumericBound(Decimal(0))
_FRACTION = make_optional(make_sequence(LiteralRule("."), make_repeat(DIGIT, 1, _MAX_DECIMALS)))
_NEGATIVE_EXPONENT = make_sequence(
    match_any_of("eE"),
    _MINUS,
    make_optional(LiteralRule("0")),
    match_any_of("123456789"),
    make_optional(DIGIT),
)
_EXPONENT = make_sequence(match_any_of("eE"), make_optional(match_any_of("+-")), make_repeat(DIGIT, 1, 2))


def build_number_rule(number: NumberType, definitions: RuleDefinitions) -> Rule:
    """Return the rule for the values of `number`, whose range must not be empty."""
    if number.step > 1:
        return _build_multiples(number, definitions)
    low, high = number.low, number.high
    if low is None and high is None:
        return definitions.intern_rule(
            TerminalRule(
                make_sequence(make_optional(_MINUS), _build_unsigned_range(_ZERO, None, number.integer))
            )
        )
    alternatives = []
    if high is None or high.value > 0 or high == _ZERO:
        alternatives.append(
            _build_unsigned_range(low if low and low.value >= 0 else _ZERO, high, number.integer)
        )
    if low is None or low.value < 0:
        nearest = _negate_bound(high) if high and high.value <= 0 else _ZERO
        alternatives.append(
            make_sequence(_MINUS, _build_unsigned_range(nearest, low and _negate_bound(low), number.integer))
        )
    return definitions.intern_rule(TerminalRule(make_choice(alternatives)))


def get_integer_bounds(low: NumericBound | None, high: NumericBound | None) -> tuple[int | None, int | None]:
    """Return the smallest and largest integers between `low` and `high`. None means unbounded."""
    first = None if low is None else math.floor(low.value) + 1 if low.exclusive else math.ceil(low.value)
    last = None if high is None else math.ceil(high.value) - 1 if high.exclusive else math.floor(high.value)
    return first, last


def _negate_bound(bound: NumericBound) -> NumericBound:
    return NumericBound(bound.value.copy_negate(), bound.exclusive)


def _build_unsigned_range(low: NumericBound, high: NumericBound | None, integer: bool) -> Rule:
    """Return the rule for numbers between the non-negative bounds `low` and `high`."""
    if integer:
        first, last = get_integer_bounds(low, high)
        return _build_integer_range(first or 0, last)
    if low == _ZERO and high is None:
        return make_sequence(_build_integer_range(0, None), _FRACTION, make_optional(_EXPONENT))
    low_integer = int(low.value)
    high_integer = None if high is None else int(high.value)
    options = []
    if high_integer is None or high_integer - low_integer > 1:
        options.append(
            make_sequence(
                _build_integer_range(low_integer + 1, None if high_integer is None else high_integer - 1),
                _FRACTION,
            )
        )
    for integer_part in sorted({low_integer, low_integer if high_integer is None else high_integer}):
        above = (_get_fraction_digits(low), low.exclusive) if integer_part == low_integer else None
        below = (
            (_get_fraction_digits(high), high.exclusive) if high and integer_part == high_integer else None
        )
        if (fraction := _build_fraction_range(above, below, LiteralRule("."))) is not None:
            options.append(make_sequence(LiteralRule(str(integer_part)), fraction))
    # Allow exponents such as 1e-07, because truncating one at the `e` would change the value.
    if low.value == 0 and (high is None or high.value >= 1):
        options.append(make_sequence(match_any_of("123456789"), _FRACTION, _NEGATIVE_EXPONENT))
    return make_choice(options)


def _get_fraction_digits(bound: NumericBound) -> str:
    return format(bound.value, "f").partition(".")[2].rstrip("0")


_Limit = tuple[str, bool] | None  # the fraction digits left to compare, and whether the bound is exclusive


def _build_fraction_range(
    above: _Limit, below: _Limit, prefix: Rule = EMPTY, max_digits: int = _MAX_DECIMALS
) -> Rule | None:
    """Return the rule for fraction digits between the limits `above` and `below`, or None if there are none.

    A limit applies only while the digits so far equal its prefix. Above `.25`, any digits may follow `.3`,
    but after `.2` the limit is `5`.
    """
    if above == ("", False):
        above = None
    if below == ("", True):
        return None
    if above is None and below is None:
        return (
            make_optional(make_sequence(prefix, make_repeat(DIGIT, 1, max_digits))) if max_digits else EMPTY
        )
    options: list[Rule] = []
    first = int(above[0][:1] or 0) if above else -1
    last = int(below[0][:1] or 0) if below else 10
    if max_digits and last - first > 1:
        options.append(
            make_sequence(_build_digit_range(first + 1, last - 1), make_repeat(DIGIT, 0, max_digits - 1))
        )
    for digit in sorted({first, last} - {-1, 10}) if max_digits else ():
        rest = _build_fraction_range(
            (above[0][1:], above[1]) if above and digit == first else None,
            (below[0][1:], below[1]) if below and digit == last else None,
            max_digits=max_digits - 1,
        )
        if rest is not None:
            options.append(make_sequence(LiteralRule(str(digit)), rest))
    if not options:
        return None if above else EMPTY
    more = make_sequence(prefix, make_choice(options))
    return more if above else make_optional(more)


def _build_digit_range(first: int, last: int) -> CharacterClass:
    return CharacterClass(((ord("0") + first, ord("0") + last),))


def _build_integer_range(first: int, last: int | None) -> Rule:
    """Return the rule for integers from the non-negative `first` to `last`, without leading zeros."""
    low, high = str(first), "9" * MAX_DIGITS if last is None else str(last)
    if len(low) == len(high):
        return _build_fixed_width_range(low, high)
    options = [_build_fixed_width_range(low, "9" * len(low))]
    max_width = len(high) if last is None else len(high) - 1
    if max_width > len(low):
        options.append(make_sequence(_build_digit_range(1, 9), make_repeat(DIGIT, len(low), max_width - 1)))
    if last is not None:
        options.append(_build_fixed_width_range("1".ljust(len(high), "0"), high))
    return make_choice(options)


def _build_fixed_width_range(low: str, high: str) -> Rule:
    """Return the rule for `low` to `high`, of equal length: 15 to 42 is `1[5-9] | 4[0-2] | [2-3][0-9]`."""
    if low == high:
        return LiteralRule(low)
    if low[0] == high[0]:
        return make_sequence(LiteralRule(low[0]), _build_fixed_width_range(low[1:], high[1:]))
    width = len(low) - 1
    first, last = int(low[0]), int(high[0])
    options = []
    if low[1:].strip("0"):
        options.append(make_sequence(LiteralRule(low[0]), _build_fixed_width_range(low[1:], "9" * width)))
        first += 1
    if high[1:].strip("9"):
        options.append(make_sequence(LiteralRule(high[0]), _build_fixed_width_range("0" * width, high[1:])))
        last -= 1
    if first <= last:
        options.append(make_sequence(_build_digit_range(first, last), make_repeat(DIGIT, width, width)))
    return make_choice(options)


def _build_multiples(number: NumberType, definitions: RuleDefinitions) -> Rule:
    """Return the rule for multiples of `number.step`, with one state per remainder of the digits so far."""

    def build_transitions(remainder: int, digits: range) -> list[Rule]:
        return [
            make_sequence(LiteralRule(str(digit)), define_state((remainder * 10 + digit) % number.step))
            for digit in digits
        ]

    def define_state(remainder: int) -> Rule:
        end_rules: list[Rule] = [] if remainder else [EMPTY]
        return definitions.define_rule(
            ("multiple", number.step, remainder),
            lambda: make_choice(end_rules + build_transitions(remainder, range(10))),
        )

    positive = make_choice(build_transitions(0, range(1, 10)))
    if number.low is None:
        return make_choice((LiteralRule("0"), make_sequence(make_optional(_MINUS), positive)))
    return positive if number.low.value > 0 else make_choice((LiteralRule("0"), positive))
