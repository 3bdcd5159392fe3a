"""Queries on the schema at one path in a value: its types, members and items.

Queries resolve `$ref`, `allOf`, `anyOf` and `oneOf`. A node allows whatever any branch allows, so it never
rejects part of a value that the complete schema accepts.
"""

import re
from collections.abc import Callable, Collection, Iterable
from functools import cached_property
from typing import Any

from turnwright.schema.normal_form import INFERRED_MEDIA_TYPE, NOTHING, REF_PREFIX, TYPES, iter_subschemas
from turnwright.schema.strict_json import get_json_type as get_json_type
from turnwright.schema.validators import get_pattern, get_validator, hash_schema
from turnwright.types.request import JsonObject

# Schemas that must all match, from one expansion of `anyOf`, `oneOf`, `allOf` and `$ref`.
Branch = tuple[JsonObject, ...]

_MAX_BRANCHES = 256
_MAX_LISTED_NODES = 20_000
_MAX_CACHED_NODES = 1024

# With one of these keywords, a value can be validated only once it is complete.
_NON_INCREMENTAL_KEYWORDS = {
    "object": {"maxProperties", "dependentSchemas", "unevaluatedProperties"},
    "array": {"uniqueItems", "contains", "unevaluatedItems"},
    "string": {"pattern", "contentMediaType"},
}
_NON_INCREMENTAL_FOR_ANY_TYPE = {"enum", "const", "not", "if"}
_KEY_SEPARATORS = re.compile(r"[-_. ]")


class SchemaNode:
    """The schema at one path in a value. Nodes are shared between threads, and cache their results."""

    def __init__(self, node: JsonObject, document: _SchemaDocument) -> None:
        self._node = node
        self._document = document

    @staticmethod
    def from_schema(schema: JsonObject) -> SchemaNode:
        """Return the root node of `schema`, which must be in normal form."""
        node = {keyword: value for keyword, value in schema.items() if keyword != "$defs"}
        return SchemaNode(node, _SchemaDocument(schema.get("$defs", {})))

    @property
    def schema(self) -> JsonObject:
        """This node's schema in normal form, with the `$defs` that it references. Must not be mutated."""
        definitions: JsonObject = {}
        stack = [self._node]
        while stack:
            node = stack.pop()
            stack.extend(iter_subschemas(node))
            name = node.get("$ref", "").removeprefix(REF_PREFIX)
            if name and name not in definitions:
                definitions[name] = self._document.definitions[name]
                stack.append(definitions[name])
        return {**self._node, "$defs": definitions} if definitions else self._node

    @property
    def is_unconstrained(self) -> bool:
        return not self._node

    def is_valid(self, value: Any) -> bool:
        return not self._node or get_validator(self._fingerprint, lambda: self.schema)(value)

    @cached_property
    def types(self) -> frozenset[str]:
        """The allowed JSON types, which may be empty. "number" implies "integer"."""
        return frozenset(self._branches)

    def get_branches(self, json_type: str) -> list[Branch]:
        """Return the branches that allow `json_type`, each a tuple of schemas that must all match.

        `{"minimum": 0, "anyOf": [A, B]}` has two: the outer schema with `A`, and the outer schema with `B`.
        """
        return self._branches.get(json_type, [])

    def is_incrementally_validatable(self, json_type: str) -> bool:
        """Return whether each part of a value of `json_type` can be validated without the other parts."""
        return json_type in self._incrementally_validatable_types

    @cached_property
    def accepts_any_string(self) -> bool:
        return self.is_incrementally_validatable("string") and not (
            self.list_keyword_values("string", "minLength") or self.list_keyword_values("string", "maxLength")
        )

    @cached_property
    def is_integer(self) -> bool:
        """Whether the type `integer` is declared, and no other number is allowed."""
        return "number" not in self.types and any(
            "integer" in names for names in self.list_keyword_values("integer", "type")
        )

    def list_keyword_values(self, json_type: str, keyword: str) -> list[Any]:
        """Return every value of `keyword` in the branches that allow `json_type`."""
        return [
            node[keyword] for branch in self.get_branches(json_type) for node in branch if keyword in node
        ]

    @cached_property
    def properties(self) -> dict[str, None]:
        """The declared keys, in order."""
        return dict.fromkeys(
            key for declared in self.list_keyword_values("object", "properties") for key in declared
        )

    @cached_property
    def required(self) -> tuple[str, ...]:
        """The keys that every branch requires."""
        lists = [
            dict.fromkeys(key for node in branch for key in node.get("required", ()))
            for branch in self.get_branches("object")
        ]
        return tuple(key for first in lists[:1] for key in first if all(key in keys for keys in lists))

    def get_member(self, key: str) -> SchemaNode:
        return self._get_child(self.get_branches("object"), lambda node: self._list_member_schemas(node, key))

    def get_declared_member(self, key: str) -> SchemaNode:
        """Return the node for `key`, ignoring union branches that do not declare it. Used to infer types."""
        branches = self.get_branches("object")
        if len(branches) == 1:
            return self.get_member(key)
        declaring_branches = [
            nodes for nodes in branches if any(any(self._list_member_schemas(node, key)) for node in nodes)
        ]
        return self._get_child(
            declaring_branches or branches, lambda node: self._list_member_schemas(node, key)
        )

    def is_undeclared(self, key: str) -> bool:
        """Return whether no property, pattern or typed `additionalProperties` declares `key`."""
        return key not in self.properties and (
            (member := self.get_member(key)).is_unconstrained or not member.types
        )

    def resolve_key(self, key: str, present_keys: Collection[str]) -> str:
        """Return the declared key that `key` matches but for case and separators, or else `key` itself.

        `key` must be undeclared, and exactly one of its matches must be absent from `present_keys`.
        """
        if key in self.properties or not self.properties:
            return key
        matches = [name for name in self._keys_by_folded.get(_fold_key(key), ()) if name not in present_keys]
        return matches[0] if len(matches) == 1 and self.is_undeclared(key) else key

    @cached_property
    def _keys_by_folded(self) -> dict[str, list[str]]:
        keys: dict[str, list[str]] = {}
        for key in self.properties:
            keys.setdefault(_fold_key(key), []).append(key)
        return keys

    def list_member_by_branch(self, key: str) -> list[SchemaNode]:
        return [
            self._get_child([nodes], lambda node: self._list_member_schemas(node, key))
            for nodes in self.get_branches("object")
        ]

    def get_item(self, index: int) -> SchemaNode:
        return self._get_child(self.get_branches("array"), lambda node: _list_item_schemas(node, index))

    @cached_property
    def content(self) -> SchemaNode | None:
        """The node for the JSON inside a string, or None unless the schema declares JSON content."""
        branches = self.get_branches("string")
        if not branches or not all(any("contentMediaType" in node for node in nodes) for nodes in branches):
            return None
        return self._get_child(branches, lambda node: [node.get("contentSchema", {})])

    @cached_property
    def is_content_inferred(self) -> bool:
        """Whether JSON content was inferred from `description` instead of declared by a keyword."""
        return INFERRED_MEDIA_TYPE in self.list_keyword_values("string", "contentMediaType")

    @cached_property
    def has_content(self) -> bool:
        """Whether this node or a descendant is a string with JSON content."""
        schema = self.schema
        stack = [schema, *schema.get("$defs", {}).values()]
        while stack and "contentMediaType" not in stack[-1]:
            stack.extend(iter_subschemas(stack.pop()))
        return bool(stack)

    @cached_property
    def _fingerprint(self) -> bytes:
        return hash_schema(self.schema)

    @cached_property
    def _branches(self) -> dict[str, list[Branch]]:
        by_type: dict[str, list[Branch]] = {}
        for branch in _BranchExpander(self._document.definitions).expand_node(self._node):
            for json_type in TYPES.intersection(*map(_get_own_types, branch)):
                by_type.setdefault(json_type, []).append(branch)
        return by_type

    @cached_property
    def _incrementally_validatable_types(self) -> frozenset[str]:
        return frozenset(
            json_type
            for json_type, keywords in _NON_INCREMENTAL_KEYWORDS.items()
            if len(self.get_branches(json_type)) == 1
            and all(
                map((keywords | _NON_INCREMENTAL_FOR_ANY_TYPE).isdisjoint, self.get_branches(json_type)[0])
            )
        )

    def _get_child(
        self, branches: list[Branch], nodes_of: Callable[[JsonObject], Iterable[JsonObject]]
    ) -> SchemaNode:
        if not self._node:
            return self
        return self._document.get_node(
            [[part for node in branch for part in nodes_of(node) if part] for branch in branches]
        )

    def _list_member_schemas(self, node: JsonObject, key: str) -> list[JsonObject]:
        if "propertyNames" in node and not self._document.get_node([[node["propertyNames"]]]).is_valid(key):
            return [NOTHING]
        found = [node["properties"][key]] if key in node.get("properties", ()) else []
        if "patternProperties" in node:
            found += [
                part
                for source, part in node["patternProperties"].items()
                if get_pattern(source).is_match(key)
            ]
        return found or [node.get("additionalProperties", {})]


def _fold_key(key: str) -> str:
    return _KEY_SEPARATORS.sub("", key).casefold() or key


def _list_item_schemas(node: JsonObject, index: int) -> list[JsonObject]:
    if index >= node.get("maxItems", index + 1):
        return [NOTHING]
    leading = node.get("prefixItems", ())
    return [leading[index] if index < len(leading) else node.get("items", {})]


def _get_own_types(node: JsonObject) -> frozenset[str]:
    if node.get("not") == {}:
        return frozenset()
    declared_types = node.get("type", TYPES)
    types = frozenset([declared_types] if isinstance(declared_types, str) else declared_types)
    if "number" in types:
        types |= {"integer"}
    if "enum" in node:
        types &= frozenset(map(get_json_type, node["enum"]))
    return types & {get_json_type(node["const"])} if "const" in node else types


class _SchemaDocument:
    """A schema's `$defs`, with a cache of the nodes created from it."""

    def __init__(self, definitions: JsonObject) -> None:
        self.definitions = definitions
        # A cached node references its schemas, so their ids cannot be reused.
        self._schema_nodes: dict[tuple[tuple[int, ...], ...], SchemaNode] = {}

    def get_node(self, options: list[list[JsonObject]]) -> SchemaNode:
        """Return the node that matches all the schemas of any one of `options`."""
        key = tuple([tuple(map(id, nodes)) for nodes in options])
        found = self._schema_nodes.get(key)
        if found is None:
            distinct = dict(zip(key, options, strict=True)).values()
            alternatives = [_combine_schemas("allOf", nodes) if nodes else {} for nodes in distinct]
            found = SchemaNode(_combine_schemas("anyOf", alternatives) if alternatives else NOTHING, self)
            if len(self._schema_nodes) < _MAX_CACHED_NODES:
                self._schema_nodes[key] = found
        return found


class _TooManyBranchesError(Exception):
    pass


class _BranchExpander:
    """Expands one schema's unions and intersections to disjunctive normal form, within a budget."""

    def __init__(self, definitions: JsonObject) -> None:
        self._definitions = definitions
        self._branches: dict[int, list[Branch]] = {}
        self._types: dict[int, frozenset[str]] = {}
        self._remaining_nodes = _MAX_LISTED_NODES

    def expand_node(self, node: JsonObject) -> list[Branch]:
        try:
            return self._list_branches(node)
        except _TooManyBranchesError:
            # Keep only the types. The empty `if` forces validation of the complete value.
            return [(node, {"if": {}, "type": sorted(self._get_types(node))})]

    def _list_unions(self, node: JsonObject) -> list[list[JsonObject]]:
        """Return the lists of subschemas of `node`. A value must match one schema in each list."""
        unions = [[part] for part in node.get("allOf", ())]
        if "$ref" in node:
            unions.append([self._definitions[node["$ref"].removeprefix(REF_PREFIX)]])
        return unions + [node[keyword] for keyword in ("anyOf", "oneOf") if keyword in node]

    def _list_branches(self, node: JsonObject) -> list[Branch]:
        if id(node) not in self._branches:
            found: list[Branch] = [(node,)]
            for union in self._list_unions(node):
                if len(found) * sum(len(self._list_branches(part)) for part in union) > _MAX_BRANCHES:
                    raise _TooManyBranchesError
                options = [branch for part in union for branch in self._list_branches(part)]
                found = [self._merge_branches(left, right) for left in found for right in options]
            self._branches[id(node)] = found
        return self._branches[id(node)]

    def _merge_branches(self, left: Branch, right: Branch) -> Branch:
        self._remaining_nodes -= len(left) + len(right)
        if self._remaining_nodes < 0:
            raise _TooManyBranchesError
        return tuple({id(node): node for node in left + right}.values())

    def _get_types(self, node: JsonObject) -> frozenset[str]:
        if id(node) not in self._types:
            unions = [frozenset().union(*map(self._get_types, union)) for union in self._list_unions(node)]
            self._types[id(node)] = _get_own_types(node).intersection(*unions)
        return self._types[id(node)]


def _combine_schemas(keyword: str, nodes: list[JsonObject]) -> JsonObject:
    return nodes[0] if len(nodes) == 1 else {keyword: nodes}


UNCONSTRAINED = SchemaNode.from_schema({})
