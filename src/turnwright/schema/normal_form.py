"""Rewrites a client's schema to the normal form that the other modules read.

The normal form is JSON Schema 2020-12 with no annotations except `format`, `contentMediaType` and
`contentSchema`. Every subschema is an object (`{"not": {}}` allows nothing), every keyword is well formed,
every `$ref` is `#/$defs/NAME`, and no `$ref` cycle applies to a single value. A malformed keyword is dropped,
so that one invalid tool schema does not fail the request.
"""

import math
import re
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

from turnwright.schema.contradictions import (
    convert_to_any_of,
    relax_overlapping_unions,
    remove_contradictions,
)
from turnwright.schema.termination import has_infinite_recursion
from turnwright.schema.validators import get_pattern, widen_word_class
from turnwright.types.errors import RequestError
from turnwright.types.request import JsonObject

MAX_DEPTH = 64
MAX_SUBSCHEMAS = 20_000
MAX_PATTERNS = 256

TYPES = frozenset({"string", "integer", "number", "boolean", "null", "object", "array"})
JSON_MEDIA_TYPE = "application/json"
INFERRED_MEDIA_TYPE = "application/json; source=description"
REF_PREFIX = "#/$defs/"
NOTHING: JsonObject = {"not": {}}

_IN_PLACE = ("not", "if", "then", "else")
_SINGLE_SCHEMA_KEYWORDS = (
    *_IN_PLACE,
    *("items", "contains", "additionalProperties", "propertyNames", "contentSchema"),
    *("unevaluatedItems", "unevaluatedProperties"),
)
_IN_PLACE_LISTS = ("allOf", "anyOf", "oneOf")
_SCHEMA_LIST_KEYWORDS = (*_IN_PLACE_LISTS, "prefixItems")
_SCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "dependentSchemas")
_DEFINITIONS = ("$defs", "definitions")
_REFS = ("$ref", "$dynamicRef", "$recursiveRef")
_COUNTS = frozenset(
    end + what for end in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")
)
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")

# A description must state explicitly that the string is JSON. Otherwise file content, or a query that starts
# with a bracket, would trigger a resume.
_JSON_DECLARATION = re.compile(
    r"^\W*(?:(?:an?|the|raw)\s+)*json\b"
    r"|\bjson[- ](?:string|encoded|formatted|seriali[sz]ed|stringified|object|array|payload|document|text)"
    r"|\b(?:stringified|seriali[sz]ed|encoded|valid|as(?: an?)?|in|is|be|holds|holding|containing)[- ]json\b"
    r"|json\.(?:stringify|dumps)|\(json\)|json\s*(?:字符串|格式)",
    re.IGNORECASE,
)
_JSON_QUALIFIERS = re.compile(
    r"\b(?:not|never|may|can|if|either|such as|like|e\.g|for example)\b[^.]{0,80}json"
    r"|\bor (?:an? |as )?json|json(?: string)?,? or\b"
    r"|json[- ]?(?:5|l\b|lines|path|pointer|file|with comments)"
    r"|\b(?:plain|yaml|xml|csv|toml|markdown|html|jq|jmespath)\b",
    re.IGNORECASE,
)


def normalize_schema(schema: JsonObject, param: str) -> tuple[JsonObject, list[str], bool]:
    """Return the normal form of `schema`, its unenforced keywords, and whether it recurses infinitely."""
    rewriter = _SchemaRewriter(schema, param, exact=True)
    normal_form = rewriter.rewrite_document()
    if rewriter.dropped_keywords:
        # A dropped keyword admits more values, which under `not` or `oneOf` would reject valid ones.
        normal_form = _SchemaRewriter(schema, param, exact=False).rewrite_document()
    return normal_form, sorted(rewriter.dropped_keywords), rewriter.is_infinite


def build_schema_error(param: str, cause: str) -> RequestError:
    """Return the `RequestError` for an invalid schema in `param`. `cause` completes the sentence."""
    return RequestError(f"The schema in {param} {cause}.", param, "invalid_schema")


def iter_subschemas(node: JsonObject) -> Iterator[JsonObject]:
    """Yield the direct subschemas of the normalized `node`, excluding `$defs`."""
    for keyword, value in node.items():
        if keyword in _SINGLE_SCHEMA_KEYWORDS:
            yield value
        elif keyword in _SCHEMA_LIST_KEYWORDS:
            yield from value
        elif keyword in _SCHEMA_MAP_KEYWORDS:
            yield from value.values()


class _SchemaRewriter:
    """One normalization pass. Without `exact`, it also drops negations and conditionals."""

    def __init__(self, root: JsonObject, param: str, exact: bool) -> None:
        self._root = root
        self._param = param
        self._exact = exact
        self._ref_hides_siblings = bool(re.search(r"draft-0[3-7]", str(root.get("$schema"))))
        self._count = 0
        self._patterns: set[str] = set()
        self._named: dict[str, JsonObject] = {}
        self._references: list[tuple[JsonObject, str, JsonObject]] = []
        self._rewritten: dict[int, JsonObject] = {}
        self._unions: list[JsonObject] = []  # the nodes that have a `oneOf`
        self.dropped_keywords: set[str] = set()
        self.is_infinite = False

    def rewrite_document(self) -> JsonObject:
        root = self._rewrite_node(self._root, 1, self._root)
        names: dict[int, str] = {}
        definitions: JsonObject = {}
        # Rewriting a target may append to the list during iteration.
        for node, reference, resource in self._references:
            target = self._resolve_reference(reference, resource)
            if not isinstance(target, dict | bool):
                self.dropped_keywords.add("$ref")
                continue
            name = names.setdefault(id(target), f"d{len(names)}")
            if name not in definitions:
                known = self._rewritten.get(id(target))
                definitions[name] = self._rewrite_node(target, 1, resource) if known is None else known
            node["$ref"] = REF_PREFIX + name
        targets = {REF_PREFIX + name: node for name, node in definitions.items()}
        self.is_infinite = has_infinite_recursion(root, targets)
        if self._unions:
            relax_overlapping_unions(self._unions, targets)
        heights: dict[int, int | None] = {}
        for node in definitions.values():
            self._remove_reference_cycles(node, definitions, heights, 1)
        return {**root, "$defs": definitions} if definitions else root

    def _build_error(self, cause: str) -> RequestError:
        return build_schema_error(self._param, cause)

    def _rewrite_node(self, raw: Any, depth: int, resource: JsonObject) -> JsonObject:
        self._count += 1
        if self._count > MAX_SUBSCHEMAS:
            raise self._build_error(f"has more than {MAX_SUBSCHEMAS} subschemas. Split it or simplify it")
        if not isinstance(raw, dict):
            return NOTHING if raw is False else {}
        if depth > MAX_DEPTH:
            raise self._build_error(f"is nested more than {MAX_DEPTH} levels deep. Flatten it")
        resource = self._register_anchors(raw, resource)

        def rewrite_child(child: Any) -> JsonObject:
            return self._rewrite_node(child, depth + 1, resource)

        current = _upgrade_draft_keywords(raw)
        node = {**_extract_assertions(current), **_rewrite_applicators(current, rewrite_child)}
        self._check_patterns(current, node)
        self.dropped_keywords.update(remove_contradictions(node))
        _allow_listed_null(node)
        if not self._exact:
            _drop_negations(node)
        for keyword in _DEFINITIONS:
            for definition in _to_mapping(raw.get(keyword)).values():
                rewrite_child(definition)
        reference = next((raw[keyword] for keyword in _REFS if isinstance(raw.get(keyword), str)), None)
        if reference is not None:
            node = {} if self._ref_hides_siblings else node
            self._references.append((node, reference, resource))
        if "oneOf" in node:
            self._unions.append(node)
        if "string" in node.get("type", "string") and (media_type := _get_json_media_type(raw)):
            node["contentMediaType"] = media_type
        if raw.get("nullable") is True:
            node = {"anyOf": [node, {"type": "null"}]}
        self._rewritten[id(raw)] = node
        return node

    def _register_anchors(self, raw: JsonObject, resource: JsonObject) -> JsonObject:
        """Record the anchors and `$id` of `raw`, and return the resource that `#` refers to inside it."""
        for keyword in ("$anchor", "$dynamicAnchor"):
            if isinstance(raw.get(keyword), str):
                self._named.setdefault("#" + raw[keyword], raw)
        name = raw.get("$id", raw.get("id"))
        if not isinstance(name, str) or not name.rstrip("#"):
            return resource
        self._named.setdefault(name.rstrip("#"), raw)
        return raw if any(keyword in raw for keyword in _DEFINITIONS) else resource

    def _resolve_reference(self, reference: str, resource: JsonObject) -> Any:
        if reference in self._named:
            return self._named[reference]
        address, _, fragment = reference.partition("#")
        if address and address not in self._named:
            raise self._build_error(
                "has a $ref to another document, which is never fetched. Put it under $defs"
            )
        if address:
            return resolve_pointer(self._named[address], fragment)
        found = resolve_pointer(resource, fragment)
        return resolve_pointer(self._root, fragment) if found is None else found

    def _check_patterns(self, raw: JsonObject, node: JsonObject) -> None:
        source = raw.get("pattern")
        by_key = node.get("patternProperties", {})
        self._patterns.update(by_key, [source] if isinstance(source, str) else [])
        if len(self._patterns) > MAX_PATTERNS:
            raise self._build_error(f"has more than {MAX_PATTERNS} patterns. Split it or simplify it")
        if isinstance(source, str):
            if get_pattern(widened := widen_word_class(source)).is_usable:
                node["pattern"] = widened
            else:
                self.dropped_keywords.add("pattern")
        for source in [source for source in by_key if not get_pattern(source).is_linear]:
            # Keys that the dropped pattern would match must not be rejected as undeclared.
            del by_key[source]
            node.pop("additionalProperties", None)
            self.dropped_keywords.add("patternProperties")

    def _remove_reference_cycles(
        self, node: JsonObject, definitions: JsonObject, heights: dict[int, int | None], depth: int
    ) -> int | None:
        """Remove each `$ref` under `node` that recurses without consuming a value, as in `{"$ref": "#"}`.

        Return the length of the longest schema chain from `node`, or None if `node` is on the current path.
        """
        if id(node) not in heights and depth <= MAX_DEPTH:
            heights[id(node)] = None
            below = [
                self._remove_reference_cycles(child, definitions, heights, depth + 1)
                for child in _iter_in_place_subschemas(node)
            ]
            if "$ref" in node:
                target = definitions[node["$ref"].removeprefix(REF_PREFIX)]
                below.append(self._remove_reference_cycles(target, definitions, heights, depth + 1))
                if below[-1] is None:
                    del node["$ref"]
                    self.dropped_keywords.add("$ref")
            heights[id(node)] = 1 + max((height or 0 for height in below), default=0)
        height = heights.get(id(node), 1)
        if depth + (height or 0) - 1 > MAX_DEPTH:
            raise self._build_error(f"is nested more than {MAX_DEPTH} levels deep through $ref. Flatten it")
        return height


def _iter_in_place_subschemas(node: JsonObject) -> Iterator[JsonObject]:
    yield from (node[keyword] for keyword in _IN_PLACE if keyword in node)
    yield from (child for keyword in _IN_PLACE_LISTS for child in node.get(keyword, ()))
    yield from node.get("dependentSchemas", {}).values()


def resolve_pointer(node: Any, pointer: str) -> Any:
    """Return the value at the JSON Pointer `pointer` in `node`, or None if there is none."""
    if pointer and not pointer.startswith("/"):
        return None
    for step in unquote(pointer).split("/")[1:]:
        if isinstance(node, list):
            node = node[int(step)] if re.fullmatch(r"[0-9]{1,9}", step) and int(step) < len(node) else None
        else:
            node = _to_mapping(node).get(step.replace("~1", "/").replace("~0", "~"))
    return node


def _to_mapping(value: Any) -> JsonObject:
    return value if isinstance(value, dict) else {}


def _list_unique_strings(value: Any) -> list[str]:
    return (
        list(dict.fromkeys(name for name in value if isinstance(name, str)))
        if isinstance(value, list)
        else []
    )


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _upgrade_draft_keywords(raw: JsonObject) -> JsonObject:
    """Return a copy of `raw` with the keywords of drafts 4 to 7 converted to draft 2020-12."""
    current = dict(raw)
    if isinstance(raw.get("items"), list):
        current.update(prefixItems=raw["items"], items=raw.get("additionalItems"))
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if raw.get(flag) is True:
            current[flag] = current.pop(bound, None)
    for key, dependencies in _to_mapping(raw.get("dependencies")).items():
        keyword = "dependentRequired" if isinstance(dependencies, list) else "dependentSchemas"
        if current.get(keyword) is raw.get(keyword):
            current[keyword] = dict(_to_mapping(raw.get(keyword)))
        current[keyword][key] = dependencies
    return current


def _extract_assertions(raw: JsonObject) -> JsonObject:
    node: JsonObject = {}
    for keyword, value in raw.items():
        if keyword == "type":
            listed = value if isinstance(value, list) else [value]
            types = _list_unique_strings(["null" if name is None else str(name).lower() for name in listed])
            if value and TYPES.issuperset(types):
                node[keyword] = types[0] if len(types) == 1 else types
        elif keyword in _COUNTS and _is_number(value) and 0 <= value < 1 << 63:
            node[keyword] = int(value)
        elif keyword == "required" and _list_unique_strings(value):
            node[keyword] = _list_unique_strings(value)
        elif keyword == "dependentRequired" and _to_mapping(value):
            node[keyword] = {key: _list_unique_strings(dependencies) for key, dependencies in value.items()}
        elif (
            keyword == "const"
            or (keyword == "enum" and isinstance(value, list) and value)
            or (keyword == "uniqueItems" and value is True)
            or (keyword == "format" and isinstance(value, str))
            or (keyword in _BOUNDS and _is_number(value) and (keyword != "multipleOf" or value > 0))
        ):
            node[keyword] = value
    return node


def _allow_listed_null(node: JsonObject) -> None:
    """Add null to the `enum` of `node` if its type is `["string", "null"]`.

    An optional choice of strings is often written so. Other enums stay exact, as some clients validate them.
    """
    if node.get("type") in (["string", "null"], ["null", "string"]) and None not in node.get("enum", [None]):
        node["enum"] = [*node["enum"], None]


def _rewrite_applicators(raw: JsonObject, rewrite: Callable[[Any], JsonObject]) -> JsonObject:
    node: JsonObject = {}
    for keyword, value in raw.items():
        if keyword in _SINGLE_SCHEMA_KEYWORDS and isinstance(value, dict | bool):
            node[keyword] = rewrite(value)
        elif keyword in _SCHEMA_LIST_KEYWORDS and isinstance(value, list) and value:
            node[keyword] = [rewrite(child) for child in value]
        elif keyword in _SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
            node[keyword] = {key: rewrite(child) for key, child in value.items()}
    return node


def _drop_negations(node: JsonObject) -> None:
    for keyword in (*_IN_PLACE, "maxContains", "unevaluatedItems", "unevaluatedProperties"):
        node.pop(keyword, None)
    if "oneOf" in node:
        convert_to_any_of(node)


def _get_json_media_type(raw: JsonObject) -> str | None:
    """Return the normal form's media type if the schema `raw` says that its string holds JSON."""
    media_type = raw.get("contentMediaType")
    if isinstance(media_type, str):
        return JSON_MEDIA_TYPE if re.match(r"[^;]*[/+]json\s*(;|$)", media_type, re.IGNORECASE) else None
    if isinstance(raw.get("contentSchema"), dict) or raw.get("format") in ("json", "json-string"):
        return JSON_MEDIA_TYPE
    description = raw.get("description")
    if not isinstance(description, str) or "json" not in description.lower():
        return None
    return (
        INFERRED_MEDIA_TYPE
        if _JSON_DECLARATION.search(description) and not _JSON_QUALIFIERS.search(description)
        else None
    )
