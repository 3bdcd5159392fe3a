"""Removes keywords that no value can satisfy. Enforcing one would reject every call to its tool."""

from collections.abc import Iterator, Mapping, Sequence

import msgspec

from turnwright.schema.strict_json import get_json_type
from turnwright.types.request import JsonObject

_BOUND_PAIRS = (
    ("minimum", "maximum"),
    ("minLength", "maxLength"),
    ("minItems", "maxItems"),
    ("minProperties", "maxProperties"),
)


def remove_contradictions(node: JsonObject) -> Iterator[str]:
    """Remove each keyword of `node` that contradicts another one, and yield its name."""
    if "type" in node:
        types = {node["type"]} if isinstance(node["type"], str) else set(node["type"])
        types |= {"integer"} if "number" in types else set()
        for keyword, values in (("enum", node.get("enum", ())), ("const", [node.get("const")])):
            if keyword in node and types.isdisjoint(map(get_json_type, values)):
                del node[keyword]
                yield keyword
    for lower, upper in _BOUND_PAIRS:
        if lower in node and upper in node and node[lower] > node[upper]:
            del node[lower], node[upper]
            yield lower


def relax_overlapping_unions(nodes: Sequence[JsonObject], targets: Mapping[str, JsonObject]) -> None:
    """Turn the `oneOf` of each of `nodes` into `anyOf` if only annotations may tell its branches apart.

    `format` is not validated, so a date matches both a `date` and a `date-time` branch. `targets` holds
    the schemas by `$ref`.
    """
    encoded_targets = {reference: msgspec.json.encode(target) for reference, target in targets.items()}
    has_format = {reference for reference, encoded in encoded_targets.items() if b'"format":"' in encoded}
    for node in nodes:
        references = [branch.get("$ref") for branch in node["oneOf"]]
        branches = [
            encoded_targets[branch["$ref"]] if branch.keys() == {"$ref"} else msgspec.json.encode(branch)
            for branch in node["oneOf"]
        ]
        if (
            len(set(branches)) < len(branches)
            or not has_format.isdisjoint(references)
            or b'"format":"' in msgspec.json.encode(node["oneOf"])
        ):
            convert_to_any_of(node)


def convert_to_any_of(node: JsonObject) -> None:
    """Replace the `oneOf` of `node` with an `anyOf` that applies beside any that it has."""
    node.setdefault("allOf", []).append({"anyOf": node.pop("oneOf")})
