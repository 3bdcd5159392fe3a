"""Input generation from fuzzer bytes, mostly from fragments so that few inputs are rejected early."""

LONG = "word " * 60
JSON_FRAGMENTS = [
    *'{}[],:" \n\\',
    *('"a": ', '"b": ', '"c": ', '"d": ', '"x"', ", ", '\\"', "\\n", "\\ud83d", "\\ude80", "\\u00"),
    *("1", "-", ".5", "e999", "true", "None", "NaN", "x", "é", f'"{LONG}', '"{\\"k\\": [1]}"'),
]

_FILE = {"properties": {"a": {"type": "string"}, "b": {"type": "integer"}}, "required": ["a"]}
SCHEMAS = [
    None,
    _FILE,
    {**_FILE, "additionalProperties": False, "required": ["a", "b"]},
    {
        "properties": {"a": {"type": "string", "contentMediaType": "application/json"}, "c": _FILE},
        "required": ["c"],
    },
    {"properties": {"a": {"type": ["string", "null"]}, "c": {"type": "array", "items": {"$ref": "#"}}}},
    {"oneOf": [_FILE, {"required": ["c"]}]},
]


def splice_fragments(data, fragments, max_parts=60):
    """Return text of up to `max_parts` parts, each one of `fragments` or a few arbitrary characters."""
    parts = []
    for _ in range(data.ConsumeIntInRange(0, max_parts)):
        if not data.remaining_bytes():
            break
        choice = data.ConsumeIntInRange(0, len(fragments))
        parts.append(fragments[choice] if choice < len(fragments) else data.ConsumeUnicodeNoSurrogates(4))
    return "".join(parts)


def generate_json_value(data, keys, words, depth):
    kind = data.ConsumeIntInRange(0, 5 if depth else 1)
    if kind == 0:
        return data.PickValueInList([None, True, False, 0, 1, -1, 0.5, 10**30])
    if kind == 1:
        return data.PickValueInList(words)
    parts = [generate_json_value(data, keys, words, depth - 1) for _ in range(data.ConsumeIntInRange(0, 4))]
    return parts if kind == 2 else {data.PickValueInList(keys): part for part in parts}
