"""Builds string, number and constant types from the keywords of all schemas that apply to one value."""

import math
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from turnwright.grammar.budget import GrammarBudget
from turnwright.grammar.numbers import MAX_DIGITS, get_integer_bounds
from turnwright.grammar.pattern import (
    apply_length_bounds,
    build_pattern_rule,
    count_costly_positions,
    get_length_bounds,
)
from turnwright.grammar.rules import ANY_CHARACTER, make_repeat
from turnwright.grammar.value_types import ConstantType, NumberType, NumericBound, StringType, ValueType
from turnwright.schema.nodes import Branch, get_json_type
from turnwright.types.grammar_ast import Rule

RelaxCallback = Callable[[str], None]  # receives each keyword that is not fully enforced

MAX_MIN_LENGTH = 32
_MAX_LISTED_MULTIPLES = 256
_MAX_DIVISOR = 100
_MAX_BOUND_DECIMALS = 18

_DATE = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2\d)|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
# Any other `format` is an annotation, as JSON Schema specifies.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
}


def list_keyword_values(branch: Branch, keyword: str) -> list[Any]:
    """Return the value of `keyword` in each schema of `branch` that has it."""
    return [node[keyword] for node in branch if keyword in node]


def get_count_bounds(branch: Branch, suffix: str) -> tuple[int, int | None]:
    """Return the tightest minimum and maximum in `branch` for a keyword pair such as `minItems` and
    `maxItems`.
    """
    return max(list_keyword_values(branch, "min" + suffix), default=0), min(
        list_keyword_values(branch, "max" + suffix), default=None
    )


def relax_count_bounds(
    bounds: tuple[int, int | None], suffix: str, limits: tuple[int, int], on_relax: RelaxCallback
) -> tuple[int, int | None]:
    """Return the minimum and maximum count, relaxed where they exceed `limits`.

    Each relaxed keyword, such as `minItems`, is passed to the callback.
    """
    min_count, max_count = bounds
    if min_count > limits[0]:
        on_relax("min" + suffix)
        min_count = limits[0]
    if max_count is not None and max_count > limits[1]:
        on_relax("max" + suffix)
        max_count = None
    return min_count, max_count


def build_string_types(branch: Branch, budget: GrammarBudget, on_relax: RelaxCallback) -> list[StringType]:
    """Return a list with the string type of `branch`, or `[]` if `minLength` exceeds `maxLength`."""
    min_count, max_count = get_count_bounds(branch, "Length")
    if max_count is not None and min_count > max_count:
        return []
    limits = (MAX_MIN_LENGTH, budget.longest_string)
    patterns = list(dict.fromkeys(list_keyword_values(branch, "pattern")))
    formats = [f"^{_FORMATS[name]}$" for name in list_keyword_values(branch, "format") if name in _FORMATS]
    rule = build_pattern_rule((patterns or formats)[0]) if patterns or formats else None
    if rule is not None:
        bounded_rule, relaxed_keywords = _constrain_pattern_length(rule, min_count, max_count, limits)
        if budget.reserve_positions(bounded_rule, count_costly_positions(bounded_rule)):
            for keyword in relaxed_keywords + ["pattern"] * (len(patterns) > 1):
                on_relax(keyword)
            return [StringType(bounded_rule)]
    if patterns:
        on_relax("pattern")
    min_count, max_count = relax_count_bounds((min_count, max_count), "Length", limits, on_relax)
    # Positions that count down to a maximum are shared by all strings, so only the minimum is charged.
    if not budget.reserve_positions((min_count, max_count), max(min_count - 1, 0)):
        on_relax("minLength")
        min_count = 1
    return [
        StringType(
            make_repeat(ANY_CHARACTER, min_count, max_count, in_string=True)
            if min_count or max_count is not None
            else None
        )
    ]


def _constrain_pattern_length(
    rule: Rule, min_count: int, max_count: int | None, limits: tuple[int, int]
) -> tuple[Rule, list[str]]:
    """Return `rule` restricted to the length bounds where possible, and the keywords that remain relaxed."""
    bounded_rule = (
        apply_length_bounds(
            rule, *relax_count_bounds((min_count, max_count), "Length", limits, lambda keyword: None)
        )
        or rule
    )
    shortest, longest = get_length_bounds(bounded_rule)
    too_long = max_count is not None and (longest is None or longest > max_count)
    return bounded_rule, ["minLength"] * (shortest < min_count) + ["maxLength"] * too_long


def build_number_types(branch: Branch, integer: bool, on_relax: RelaxCallback) -> list[ValueType]:
    """Return the numeric types that satisfy the bounds and `multipleOf` of `branch`."""
    low, high = _get_numeric_bounds(branch)
    low, high = (
        _relax_oversized_bound(low, "minimum", on_relax),
        _relax_oversized_bound(high, "maximum", on_relax),
    )
    steps = list_keyword_values(branch, "multipleOf")
    integer_steps = [int(step) for step in steps if step == int(step)]
    if len(integer_steps) < len(steps):
        on_relax("multipleOf")
    if not integer and not integer_steps:
        if low and high and (low.value, low.exclusive or high.exclusive) > (high.value, False):
            return []
        return [NumberType(False, low, high)]
    first, last = get_integer_bounds(low, high)
    step = math.lcm(*integer_steps)
    if first is not None and last is not None:
        start = -(-first // step) * step
        if start > last or (step > 1 and (last - start) // step < _MAX_LISTED_MULTIPLES):
            return [ConstantType("number", multiple) for multiple in range(start, last + 1, step)]
    if step > 1 and not (step <= _MAX_DIVISOR and last is None and (first is None or -step < first <= step)):
        on_relax("multipleOf")
        step = 1
    low, high = (None if end is None else NumericBound(Decimal(end)) for end in (first, last))
    return [NumberType(True, low, high, step)]


def build_constant_type(value: object) -> ConstantType:
    return ConstantType(get_json_type(value).replace("integer", "number"), value)


def _get_numeric_bounds(branch: Branch) -> tuple[NumericBound | None, NumericBound | None]:
    def list_bounds(inclusive: str, exclusive: str) -> list[NumericBound]:
        return [
            NumericBound(Decimal(repr(value)), keyword == exclusive)
            for keyword in (inclusive, exclusive)
            for value in list_keyword_values(branch, keyword)
        ]

    return (
        max(
            list_bounds("minimum", "exclusiveMinimum"),
            key=lambda bound: (bound.value, bound.exclusive),
            default=None,
        ),
        min(
            list_bounds("maximum", "exclusiveMaximum"),
            key=lambda bound: (bound.value, not bound.exclusive),
            default=None,
        ),
    )


def _relax_oversized_bound(
    bound: NumericBound | None, keyword: str, on_relax: RelaxCallback
) -> NumericBound | None:
    """Return `bound`, or relax `keyword` and return None if it has more digits than a rule allows."""
    if bound is None:
        return None
    integer_part, _, decimals = format(bound.value.copy_abs(), "f").partition(".")
    if len(integer_part) < MAX_DIGITS and len(decimals) <= _MAX_BOUND_DECIMALS:
        return bound
    on_relax("exclusive" + keyword.title() if bound.exclusive else keyword)
    return None
