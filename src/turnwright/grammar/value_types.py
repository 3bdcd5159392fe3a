"""A schema reduced to what a grammar can enforce, as a table with one entry per value.

An entry lists the value's possible types, and containers refer to their children by index. For an array of
strings or nulls, entry 0 is `ArrayType(items=1)`, and entry 1 has a `StringType` and a null `ConstantType`.
"""

from decimal import Decimal
from typing import ClassVar

from msgspec import Struct
from msgspec.structs import replace

from turnwright.grammar.key_order import KeyOrder, count_transitions
from turnwright.types.grammar_ast import Rule


class ConstantType(Struct, frozen=True):
    json_type: str  # string, number, boolean, null, object or array
    value: object


class StringType(Struct, frozen=True):
    json_type: ClassVar[str] = "string"
    characters: Rule | None = None  # None matches any string


class NumericBound(Struct, frozen=True):
    value: Decimal
    exclusive: bool = False


class NumberType(Struct, frozen=True):
    json_type: ClassVar[str] = "number"
    integer: bool
    low: NumericBound | None = None
    high: NumericBound | None = None
    step: int = 1  # `multipleOf`; above 1 only for integers that are bounded by sign at most


class ArrayType(Struct, frozen=True):
    json_type: ClassVar[str] = "array"
    prefix: tuple[int, ...]
    items: int
    min_count: int = 0
    max_count: int | None = None


class ObjectType(Struct, frozen=True):
    json_type: ClassVar[str] = "object"
    properties: dict[str, int]
    required: frozenset[str] = frozenset()
    additional_members: tuple[tuple[StringType, int], ...] = ()  # undeclared keys, with their value indexes
    min_count: int = 0
    max_count: int | None = None
    order: KeyOrder = KeyOrder.REQUIRED_ORDERED


ValueType = ConstantType | StringType | NumberType | ArrayType | ObjectType


class SimplifiedSchema(Struct, frozen=True, eq=False):
    """A table of value types whose entry 0 is the root. Every listed type has a finite instance."""

    values: tuple[tuple[ValueType, ...], ...]
    relaxed_keywords: tuple[str, ...] = ()  # schema keywords that are not fully enforced


def estimate_rule_size(value_type: ValueType) -> int:
    """Estimate the number of alternatives in the rule for `value_type` after the engine expands it."""
    match value_type:
        case ObjectType(properties, required):
            # Less restrictive key orders are charged to the transition budget.
            orders = count_transitions(list(properties), required, KeyOrder.REQUIRED_ORDERED)
            return orders + sum(2 + len(key) // 16 for key in properties)
        case ArrayType(prefix, _, min_count, max_length):
            return len(prefix) + min(max(min_count, max_length or 0), 256)
        case NumberType(_, low, high, step):
            return (
                10 * (step - 1)
                + sum(len(format(bound.value, "f")) for bound in (low, high) if bound) ** 2 // 8
            )
        case _:
            return 1


def remove_unsatisfiable_types(values: list[tuple[ValueType, ...]]) -> tuple[tuple[ValueType, ...], ...]:
    """Return `values` without the types that have no finite instance, which a model could never complete.

    An example is an object that requires a member of its own type.
    """
    possible: set[int] = set()
    known = -1
    while len(possible) > known:
        known = len(possible)
        for index in reversed(range(len(values))):
            if index not in possible and any(
                _prune_value_type(value_type, possible) is not None for value_type in values[index]
            ):
                possible.add(index)
    return tuple(
        tuple(
            kept
            for value_type in value_types
            if (kept := _prune_value_type(value_type, possible)) is not None
        )
        for value_types in values
    )


def merge_equal_values(values: tuple[tuple[ValueType, ...], ...]) -> tuple[tuple[ValueType, ...], ...]:
    """Return `values` with equal entries mapped to one index, so that duplicates need no rules.

    Children mostly follow their containers, so one reverse pass finds nearly all duplicates.
    """
    canonical_indexes = list(range(len(values)))
    seen: dict[str, int] = {}
    for index in reversed(range(1, len(values))):
        canonical_indexes[index] = seen.setdefault(
            repr([_remap_indexes(value_type, canonical_indexes) for value_type in values[index]]), index
        )
    return tuple(
        tuple(_remap_indexes(value_type, canonical_indexes) for value_type in value_types)
        for value_types in values
    )


def _remap_indexes(value_type: ValueType, canonical_indexes: list[int]) -> ValueType:
    if isinstance(value_type, ArrayType):
        return replace(
            value_type,
            prefix=tuple(canonical_indexes[value] for value in value_type.prefix),
            items=canonical_indexes[value_type.items],
        )
    if isinstance(value_type, ObjectType):
        properties = {key: canonical_indexes[value] for key, value in value_type.properties.items()}
        return replace(
            value_type,
            properties=properties,
            additional_members=tuple(
                (key, canonical_indexes[value]) for key, value in value_type.additional_members
            ),
        )
    return value_type


def _prune_value_type(value_type: ValueType, possible: set[int]) -> ValueType | None:
    """Return a type without the children that are not in `possible`, or None if it requires one."""
    if isinstance(value_type, ArrayType):
        unsatisfiable_indexes = [
            index
            for index, value in enumerate((*value_type.prefix, value_type.items))
            if value not in possible
        ]
        max_length = min(
            unsatisfiable_indexes
            if value_type.max_count is None
            else [*unsatisfiable_indexes, value_type.max_count],
            default=None,
        )
        if max_length is not None and value_type.min_count > max_length:
            return None
        return ArrayType(value_type.prefix[:max_length], value_type.items, value_type.min_count, max_length)
    if isinstance(value_type, ObjectType):
        properties = {key: value for key, value in value_type.properties.items() if value in possible}
        additional_members = tuple(
            member for member in value_type.additional_members if member[1] in possible
        )
        min_members = max(value_type.min_count, len(value_type.required))
        is_satisfiable = (additional_members or min_members <= len(properties)) and (
            value_type.max_count is None or min_members <= value_type.max_count
        )
        if not is_satisfiable or not value_type.required <= properties.keys():
            return None
        return replace(value_type, properties=properties, additional_members=additional_members)
    return value_type
