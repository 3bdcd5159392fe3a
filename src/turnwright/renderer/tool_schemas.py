"""Adapts tool declarations to a template or encoder that would omit part of their schemas.

A feature is rendered if a sample schema with it and one without it produce different prompts. A tool whose
features are all rendered stays as it was sent. Any other is inlined, and if that is not enough, its schema
also follows its description.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache

import msgspec

from turnwright.renderer.schema_features import SchemaFeature, build_sample_schema, find_features
from turnwright.renderer.schema_inlining import inline_schema
from turnwright.renderer.simplified_tools import SCHEMA_HEADING, append_schema, replace_function_fields
from turnwright.types.cache import BoundedCache
from turnwright.types.request import JsonObject, Tool

# Distinct features that one request may have tested. Further ones count as omitted.
_MAX_FEATURES = 1024
_PROBE = "zq7probe"


class ToolSchemaAdapter:
    """Thread-safe. `render` returns the prompt text for a list of declarations."""

    def __init__(self, render: Callable[[list[JsonObject]], str]) -> None:
        self._render = render
        self._is_rendered = lru_cache(4 * _MAX_FEATURES)(self._test_feature)
        self._declarations: BoundedCache[tuple[str, bytes], list[JsonObject]] = BoundedCache(32 << 20)

    def build_declarations(self, tools: Sequence[Tool], cache_salt: str) -> list[JsonObject]:
        """Return the declaration to render for each of `tools`. The result is cached per `cache_salt`."""
        declarations = [tool.declaration for tool in tools]
        if not tools or self._copies_schemas:
            return declarations
        key = (cache_salt, msgspec.json.encode(declarations))
        adapted = self._declarations.get(key)
        if adapted is None:
            tested: set[SchemaFeature] = set()
            adapted = [
                self._adapt_declaration(declaration, tested) for declaration in msgspec.json.decode(key[1])
            ]
            size_bytes = len(cache_salt) + len(key[1]) + 4 * len(msgspec.json.encode(adapted))
            self._declarations.put(key, adapted, size_bytes)
        return adapted

    def _adapt_declaration(self, declaration: JsonObject, tested: set[SchemaFeature]) -> JsonObject:
        original = declaration["function"].get("parameters")
        if not original or self._is_fully_rendered(original, tested):
            return declaration
        for union_keyword in ("anyOf", "oneOf"):  # gpt-oss reads only `oneOf`
            inlined = inline_schema(original, union_keyword)
            if inlined is not None and self._is_fully_rendered(inlined, tested):
                return replace_function_fields(declaration, parameters=inlined)
        description = append_schema(declaration["function"].get("description") or "", original)
        return replace_function_fields(declaration, description=description, parameters=inlined or original)

    def _is_fully_rendered(self, schema: JsonObject, tested: set[SchemaFeature]) -> bool:
        """Return whether every feature of `schema` is rendered. Add its features to `tested`."""
        features = find_features(schema)
        if len(tested) + len(features - tested) > _MAX_FEATURES:
            return False
        tested |= features
        return all(map(self._is_rendered, features))

    def _test_feature(self, feature: SchemaFeature) -> bool:
        # The first sample is rendered twice, since some templates print the time.
        before, without, after = (
            self._render_schema(build_sample_schema(feature, has_feature=has_feature))
            for has_feature in (True, False, True)
        )
        return without not in (before, after)

    @cached_property
    def _copies_schemas(self) -> bool:
        """Whether unknown keywords are rendered too, as by most templates, which print the schema's JSON."""
        subschema = {"type": "string", "description": "Text.", "x-keyword": _PROBE}
        properties = {"type": subschema, "member": {"type": "object", "properties": {"inner": subschema}}}
        schema = {"type": "object", "properties": properties, "required": [], "$defs": {"Text": subschema}}
        text, union_text = self._render_schema(schema), self._render_schema({"anyOf": [subschema]})
        # The heading means that the template raised an error, and the schema is in the description.
        return text.count(_PROBE) >= 3 and _PROBE in union_text and SCHEMA_HEADING not in text

    def _render_schema(self, schema: JsonObject) -> str:
        function = {"name": "look", "description": "Looks.", "parameters": schema}
        return self._render([{"type": "function", "function": function}])
