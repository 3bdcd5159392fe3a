"""Model-written replacements for the cases that the verifier keeps in Git LFS.

They follow the descriptions in its README and `SOURCE.md`, and are not Moonshot's own cases.
"""

NODE = {"$ref": "#/$defs/node"}
STRING = {"type": "string"}


def build_object(required=True, **properties):
    return {"type": "object", "properties": properties, "required": list(properties) if required else []}


def build_recursive_schema(node, **definitions):
    return {**build_object(start=NODE), "$defs": {"node": node, **definitions}}


FINITE_SCHEMAS = {
    "optional_self_reference": build_recursive_schema(build_object(required=False, parent=NODE)),
    "nullable_self_reference": build_recursive_schema(
        build_object(parent={"anyOf": [NODE, {"type": "null"}]})
    ),
    "array_of_self": build_recursive_schema(
        build_object(children={"type": "array", "items": NODE, "maxItems": 1})
    ),
    "typeless_enum": build_object(level={"enum": ["low", 2, True]}),
    "typeless_pattern": build_object(code={"pattern": "^[a-f]{4}$"}),
    "typeless_branches": build_object(
        width={**STRING, "anyOf": [{"enum": ["full"]}, {"pattern": "^[1-9]px$"}]}
    ),
    "unique_items": build_object(tags={"type": "array", "items": STRING, "maxItems": 2, "uniqueItems": True}),
}
INFINITE_SCHEMAS = {
    "required_root_reference": build_object(parent={"$ref": "#"}),
    "required_self_reference": build_recursive_schema(build_object(name=STRING, parent=NODE)),
    "mutual_references": build_recursive_schema(
        build_object(edge={"$ref": "#/$defs/edge"}), edge=build_object(to=NODE)
    ),
    "nonempty_array_of_self": build_recursive_schema({"type": "array", "items": NODE, "minItems": 1}),
    "typeless_self_reference": build_recursive_schema(
        {"properties": {"parent": NODE}, "required": ["parent"]}
    ),
    "no_finite_branch": build_recursive_schema(
        {"anyOf": [build_object(left=NODE), build_object(right=NODE)]}
    ),
}
SCHEMA_CASES = [
    {"id": name, "schema": schema, "canonical": schema, "accepted": name in FINITE_SCHEMAS}
    for name, schema in (FINITE_SCHEMAS | INFINITE_SCHEMAS).items()
]

QUESTION = {"role": "user", "content": "What time is it?"}
TOOLS = [{"type": "function", "function": {"name": "get_time", "parameters": build_object()}}]


def build_history(function):
    tool_call = {"id": "call_1", "type": "function", "function": function}
    result = {"role": "tool", "tool_call_id": "call_1", "content": "12:00"}
    return [QUESTION, {"role": "assistant", "content": "", "tool_calls": [tool_call]}, result]


REJECTED_REQUESTS = [
    {"id": "tool_without_name", "messages": [QUESTION], "tools": [{"type": "function", "function": {}}]},
    {"id": "tool_call_without_name", "messages": build_history({"arguments": "{}"}), "tools": TOOLS},
]
