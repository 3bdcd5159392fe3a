"""Reduces a schema in normal form to what a grammar can enforce, at a bounded cost.

A keyword that no rule can express is relaxed, which only admits more values, and is listed in the result.
Each value is described by all the schemas that apply to it, which enforces `allOf` and the siblings of `$ref`
and `anyOf`.
"""

from collections.abc import Sequence
from itertools import combinations

import msgspec

from turnwright.grammar.budget import GrammarBudget
from turnwright.grammar.key_order import KeyOrder
from turnwright.grammar.rules import MAX_COUNT
from turnwright.grammar.scalars import (
    build_constant_type,
    build_number_types,
    build_string_types,
    get_count_bounds,
    list_keyword_values,
    relax_count_bounds,
)
from turnwright.grammar.value_types import (
    ArrayType,
    ObjectType,
    SimplifiedSchema,
    StringType,
    ValueType,
    estimate_rule_size,
    merge_equal_values,
    remove_unsatisfiable_types,
)
from turnwright.schema.nodes import Branch, SchemaNode, get_json_type
from turnwright.schema.normal_form import NOTHING
from turnwright.types.request import JsonObject

MAX_VALUES = 1000
MAX_PROPERTIES = 512
MAX_ENUM_BYTES = 32_768
_MAX_PREFIX_ITEMS = 32
_MAX_COUNTED_PROPERTIES = 16
_MAX_COMPARED_BRANCHES = 32

# These keywords can declare keys, so an object that has one accepts additional properties.
_CONDITIONS = ("if", "dependentSchemas")
_UNENFORCED = (*_CONDITIONS, "not", "contains", "uniqueItems", "dependentRequired", "unevaluatedItems")
_ENUM_KEYWORDS = {"type", "enum", "const", "$ref", "allOf", "anyOf"}
_OBJECT_SCHEMA = {"type": "object"}


def simplify_schema(
    schema: JsonObject, budget: GrammarBudget, *, arguments: bool = False, schema_count: int = 1
) -> SimplifiedSchema:
    """Return the `SimplifiedSchema` for `schema`, and charge its size to `budget`.

    With `arguments`, the root must be an object. The remaining size is divided among the schemas that are
    still to be simplified, including this one.
    """
    simplified = _SchemaSimplifier(
        schema, budget, arguments, budget.get_size_share(schema_count)
    ).build_simplified_schema()
    if simplified.values[0]:
        return simplified
    return SimplifiedSchema(
        simplify_schema({}, budget, arguments=arguments).values, ("unsatisfiable schema",)
    )


class _SchemaSimplifier:
    """Simplifies a schema breadth-first, so that the deepest values are relaxed when the budget ends."""

    def __init__(self, root: JsonObject, budget: GrammarBudget, arguments: bool, max_size: int) -> None:
        self._max_size = max_size
        self._budget = budget
        self._root = root
        self._arguments = arguments
        self._relaxed_keywords: dict[str, None] = {}
        self._size = 0
        self._indexes: dict[tuple[int, ...], int] = {}
        self._queue: list[list[JsonObject]] = []

    def build_simplified_schema(self) -> SimplifiedSchema:
        self._register_value([self._root, _OBJECT_SCHEMA] if self._arguments else [self._root])
        values: list[tuple[ValueType, ...]] = []
        for nodes in self._queue:  # the loop body appends to the queue
            values.append(self._build_value_types(nodes, at_root=self._arguments and not values))
        self._budget.remaining_size -= self._size
        return SimplifiedSchema(
            merge_equal_values(remove_unsatisfiable_types(values)), tuple(self._relaxed_keywords)
        )

    def _relax_keyword(self, keyword: str) -> None:
        self._relaxed_keywords[keyword] = None

    def _register_value(self, nodes: Sequence[JsonObject], keyword: str = "properties") -> int:
        """Return the index of the value to which all of `nodes` apply, and queue it if it is new."""
        distinct = {id(node): node for node in nodes if node}
        key = tuple(distinct)
        if key not in self._indexes:
            if key and len(self._queue) >= MAX_VALUES:
                self._relax_keyword(keyword)
                return self._register_value([])
            self._indexes[key] = len(self._queue)
            self._queue.append(list(distinct.values()))
        return self._indexes[key]

    def _build_value_types(self, nodes: list[JsonObject], at_root: bool) -> tuple[ValueType, ...]:
        if nodes and not at_root and self._size > self._max_size:
            self._relax_keyword("properties")
            nodes = []
        schema_node = SchemaNode.from_schema(
            {"allOf": nodes, "$defs": self._root.get("$defs", {})} if nodes else {}
        )
        branches: dict[int, tuple[Branch, set[str]]] = {}
        for json_type in sorted(schema_node.types):
            for branch in schema_node.get_branches(json_type):
                branches.setdefault(id(branch), (branch, set()))[1].add(json_type)
            if schema_node.list_keyword_values(json_type, "oneOf") and not _are_branches_disjoint(
                schema_node.get_branches(json_type)
            ):
                self._relax_keyword("oneOf")
        value_types: list[ValueType] = []
        for branch, types in branches.values():
            if nodes and value_types and self._size > self._max_size:
                self._relax_keyword("anyOf")
                return self._build_value_types([_OBJECT_SCHEMA] * at_root, at_root)
            self._relax_unsupported_keywords(branch)
            listed = self._build_constant_types(branch, types, schema_node)
            found = self._build_branch_types(branch, types, at_root) if listed is None else listed
            self._size += sum(map(estimate_rule_size, found))
            value_types += found
        return tuple(value_types)

    def _relax_unsupported_keywords(self, branch: Branch) -> None:
        self._size += len(branch)
        for keyword in _UNENFORCED:
            for value in list_keyword_values(branch, keyword):
                # `SchemaNode` substitutes an empty `if` when there are too many branches to expand.
                too_many = keyword == "if" and not value
                self._size += too_many * self._max_size // 8
                self._relax_keyword("anyOf" if too_many else keyword)

    def _build_branch_types(self, branch: Branch, types: set[str], at_root: bool) -> list[ValueType]:
        value_types: list[ValueType] = []
        if "string" in types:
            self._size += sum(map(len, list_keyword_values(branch, "pattern"))) // 4
            value_types += build_string_types(branch, self._budget, self._relax_keyword)
        if "integer" in types or "number" in types:
            value_types += build_number_types(branch, "number" not in types, self._relax_keyword)
        if "boolean" in types:
            value_types += (build_constant_type(True), build_constant_type(False))
        if "null" in types:
            value_types.append(build_constant_type(None))
        if "object" in types:
            value_types.append(self._build_object_type(branch, at_root))
        if "array" in types:
            value_types.append(self._build_array_type(branch))
        return value_types

    def _build_constant_types(
        self, branch: Branch, types: set[str], schema_node: SchemaNode
    ) -> list[ValueType] | None:
        lists = _list_enums(branch)
        if not lists:
            return None
        size_bytes = (
            len(msgspec.json.encode(lists[0])) if self._size <= self._max_size else MAX_ENUM_BYTES + 1
        )
        if size_bytes > MAX_ENUM_BYTES:
            self._relax_keyword("enum")
            return None
        self._size += size_bytes // 16
        plain = len(lists) == 1 and all(node.keys() <= _ENUM_KEYWORDS for node in branch)
        return [
            build_constant_type(value)
            for value in lists[0]
            if get_json_type(value) in types and (plain or schema_node.is_valid(value))
        ]

    def _build_array_type(self, branch: Branch) -> ArrayType:
        def list_item_nodes(index: int) -> list[JsonObject]:
            layouts = ((node.get("prefixItems", []), node.get("items", {})) for node in branch)
            return [prefix[index] if index < len(prefix) else items for prefix, items in layouts]

        length = max(map(len, list_keyword_values(branch, "prefixItems")), default=0)
        if length > _MAX_PREFIX_ITEMS:
            self._relax_keyword("prefixItems")
        prefix = tuple(
            self._register_value(list_item_nodes(index), "items")
            for index in range(min(length, _MAX_PREFIX_ITEMS))
        )
        items = self._register_value(list_item_nodes(length) if length == len(prefix) else [], "items")
        return ArrayType(
            prefix,
            items,
            *relax_count_bounds(
                get_count_bounds(branch, "Items"), "Items", (MAX_COUNT, MAX_COUNT), self._relax_keyword
            ),
        )

    def _build_object_type(self, branch: Branch, at_root: bool) -> ObjectType:
        tables, required = list_keyword_values(branch, "properties"), _list_required_keys(branch)
        if max(sum(map(len, tables)), len(required)) > MAX_PROPERTIES or (
            tables and self._size > self._max_size
        ):
            self._relax_keyword("properties")
            return ObjectType({}, additional_members=((StringType(), self._register_value([])),))
        keys = list(dict.fromkeys([*(key for table in tables for key in table), *required]))
        self._size += len(keys) * len(branch)
        properties = {key: self._register_value(_list_member_nodes(branch, key)) for key in keys}
        limits = (_MAX_COUNTED_PROPERTIES, _MAX_COUNTED_PROPERTIES)
        min_count, max_count = relax_count_bounds(
            get_count_bounds(branch, "Properties"), "Properties", limits, self._relax_keyword
        )
        # Empty `properties` means no arguments at the root, but a free-form object when nested.
        lists_keys = bool(tables) if at_root else any(tables)
        additional_members = self._build_additional_members(
            branch, closed_by_default=lists_keys and min_count <= len(keys)
        )
        order = self._budget.reserve_key_order(keys, frozenset(required))
        if order is not KeyOrder.ANY and len(keys) > len(set(required)):
            self._relax_keyword("repeated keys")
        return ObjectType(properties, frozenset(required), additional_members, min_count, max_count, order)

    def _build_additional_members(
        self, branch: Branch, closed_by_default: bool
    ) -> tuple[tuple[StringType, int], ...]:
        """Return the key type and value index of each group of undeclared keys in `branch`.

        With `closed_by_default`, a schema without `additionalProperties` accepts no undeclared keys.
        """
        names = list_keyword_values(branch, "propertyNames")
        if any(name.keys() - {"type", "pattern", "minLength", "maxLength", "format"} for name in names):
            self._relax_keyword("propertyNames")
        patterns = [
            entry for table in list_keyword_values(branch, "patternProperties") for entry in table.items()
        ]
        conditional = any(list_keyword_values(branch, keyword) for keyword in _CONDITIONS)
        rest = list_keyword_values(branch, "additionalProperties") or (
            [{}] if conditional else list_keyword_values(branch, "unevaluatedProperties")
        )
        is_open = NOTHING not in rest if rest else not (closed_by_default or patterns)
        if len(patterns) + is_open + any(list_keyword_values(branch, "properties")) > 1 and patterns:
            self._relax_keyword("patternProperties")  # a key may match several patterns, but one is enforced
        if len(patterns) > _MAX_COUNTED_PROPERTIES:
            return ((StringType(), self._register_value([])),)
        groups = [((*names, {"pattern": pattern}), [value]) for pattern, value in patterns]
        groups += [(tuple(names), rest)] * is_open
        return tuple(
            (key, self._register_value(values, "additionalProperties"))
            for key_nodes, values in groups
            for key in build_string_types(key_nodes, self._budget, self._relax_keyword)
        )


def _list_required_keys(branch: Branch) -> list[str]:
    return [key for keys in list_keyword_values(branch, "required") for key in keys]


def _list_enums(branch: Branch) -> list[list[object]]:
    return [[value] for value in list_keyword_values(branch, "const")] + list_keyword_values(branch, "enum")


def _list_member_nodes(branch: Branch, key: str) -> Branch:
    def get_additional_schema(node: JsonObject) -> JsonObject:
        return {} if "patternProperties" in node else node.get("additionalProperties", {})

    return tuple(node.get("properties", {}).get(key, get_additional_schema(node)) for node in branch)


def _are_branches_disjoint(branches: list[Branch]) -> bool:
    """Return whether no value matches two `branches`, based on their constants or a required
    discriminator.
    """

    def get_discriminators(branch: Branch) -> dict[str | None, set[bytes]]:
        nodes_by_key: dict[str | None, Branch] = {None: branch}
        nodes_by_key.update(
            (key, _list_member_nodes(branch, key))
            for key in _list_required_keys(branch)[:_MAX_COUNTED_PROPERTIES]
        )
        return {
            key: set(map(msgspec.json.encode, lists[0]))
            for key, nodes in nodes_by_key.items()
            if (lists := _list_enums(nodes))
        }

    return len(branches) <= _MAX_COMPARED_BRANCHES and all(
        any(left[key].isdisjoint(right[key]) for key in left.keys() & right.keys())
        for left, right in combinations(map(get_discriminators, branches), 2)
    )


ANY_OBJECT = simplify_schema({}, GrammarBudget(), arguments=True)
