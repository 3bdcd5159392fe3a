"""Finds recursion that no finite value satisfies, such as an object that requires a copy of itself."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from turnwright.types.request import JsonObject


@dataclass(slots=True)
class _Condition:
    """A boolean node that becomes true after `remaining_count` more of its inputs do."""

    remaining_count: int
    dependents: list[_Condition] = field(default_factory=list)


def has_infinite_recursion(root: JsonObject, targets: Mapping[str, JsonObject]) -> bool:
    """Return whether `root`, or a member that it declares outside a union, has no finite instance.

    `targets` holds the schemas by `$ref`. An optional member counts, since a model may start to write it.
    The least fixed point is found by propagation, in time linear in the size of the schemas.
    """
    if not targets:
        return False
    is_finite = {reference: _Condition(1) for reference in targets}
    by_node_id: dict[int, _Condition] = {}
    satisfied: list[_Condition] = []

    def combine_conditions(inputs: Iterable[_Condition], required_count: int | None = None) -> _Condition:
        inputs = list(inputs)
        condition = _Condition(len(inputs) if required_count is None else required_count)
        for source in inputs:
            source.dependents.append(condition)
        if not condition.remaining_count:
            satisfied.append(condition)
        return condition

    def build_condition(node: JsonObject) -> _Condition:
        if id(node) not in by_node_id:
            by_type = [
                combine_conditions(map(build_condition, parts)) for parts in _list_required_parts(node)
            ]
            inputs = [combine_conditions(by_type, 1), *map(build_condition, node.get("allOf", ()))]
            inputs += [
                combine_conditions(map(build_condition, node[key]), 1)
                for key in ("anyOf", "oneOf")
                if key in node
            ]
            inputs += [is_finite[node["$ref"]]] if "$ref" in node else []
            by_node_id[id(node)] = combine_conditions(inputs)
        return by_node_id[id(node)]

    for reference, target in targets.items():
        build_condition(target).dependents.append(is_finite[reference])
    conditions = [build_condition(node) for node in _list_declared_nodes(root, targets)]
    while satisfied:
        for dependent in satisfied.pop().dependents:
            dependent.remaining_count -= 1
            if not dependent.remaining_count:
                satisfied.append(dependent)
    return any(condition.remaining_count for condition in conditions)


def _list_declared_nodes(root: JsonObject, targets: Mapping[str, JsonObject]) -> list[JsonObject]:
    """Return `root` and the schemas that it reaches through `properties`, `allOf` and `$ref`."""
    nodes: dict[int, JsonObject] = {}
    stack = [root]
    while stack:
        node = stack.pop()
        if id(node) not in nodes:
            nodes[id(node)] = node
            stack += [*node.get("properties", {}).values(), *node.get("allOf", ())]
            stack += [targets[node["$ref"]]] if "$ref" in node else []
    return list(nodes.values())


def _list_required_parts(node: JsonObject) -> list[list[JsonObject]]:
    """Return, for each type that `node` allows, the schemas of the members or items that it requires.

    A node without `type` has the type that its keywords imply, as it does for a grammar compiler.
    """
    properties, leading_items = node.get("properties", {}), node.get("prefixItems", [])
    item_count = node.get("minItems", 0)
    parts = {
        "object": [properties[key] for key in node.get("required", ()) if key in properties],
        "array": [*leading_items, node.get("items", {})][:item_count],
    }
    types = node.get("type") or [name for name in parts if parts[name]] or "null"
    return [parts.get(name, []) for name in ([types] if isinstance(types, str) else types)]
