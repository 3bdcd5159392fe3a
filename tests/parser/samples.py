"""Generators for seeded arguments, schemas and corruptions, and a driver for `JsonReader`."""

import json
import re

from turnwright.parser.arguments.json.reader import JsonReader
from turnwright.schema.checking import check_schema

KEYS = ["path", "text", "mode", "items", "options", "name", "id", "old", "new", "title", "body", "count"]
FRAGMENTS = [
    *(
        "plain words ",
        "é 部署 🚀",
        "\n",
        "\t",
        "\\",
        "C:\\new\\t",
        "}",
        "]",
        "{",
        ", ",
        ": ",
        "\x01",
        "\u2028",
    ),
    *('say "hi" now', 'x = ", ".join(y)', 'd = {"k": "v", "n": 3}', 'a["k"]', '"""Doc."""', ' s = ""'),
    *('f("a", "b")', '{"name": "x", "id": "y"}', '["p", "q"]', 'echo "}"', '<a href="/x">', 'a 5" nail'),
]
STRING = re.compile(r'"(?:[^"\\]|\\.)*"')


def generate_text(rng):
    padding = "filler " * rng.choice([0, 0, 0, 50])
    return padding + "".join(rng.choices(FRAGMENTS, k=rng.randint(0, 3)))


def generate_value(rng, depth):
    kind = rng.choice("sssnbao" if depth else "sssnb")
    if kind == "s":
        return generate_text(rng)
    if kind == "n":
        return rng.choice([0, -12, 2.5, 10**25])
    if kind == "b":
        return rng.choice([True, False])
    if kind == "a":
        first = generate_value(rng, depth - 1)
        return [_generate_similar_value(rng, first) for _ in range(rng.randint(0, 3))]
    return generate_arguments(rng, depth - 1)


def _generate_similar_value(rng, model):
    if isinstance(model, dict):
        return {key: _generate_similar_value(rng, part) for key, part in model.items()}
    if isinstance(model, list):
        return [_generate_similar_value(rng, part) for part in model]
    return generate_text(rng) if isinstance(model, str) else model


def generate_arguments(rng, depth=3):
    return {key: generate_value(rng, depth) for key in rng.sample(KEYS, rng.randint(1, 4))}


def generate_schema(rng, value):
    """Return a schema that the value satisfies, with random optional keys and `additionalProperties`."""
    if isinstance(value, dict):
        return {
            "type": "object",
            "properties": {key: generate_schema(rng, part) for key, part in value.items()},
            "required": [key for key in value if rng.random() < 0.7],
            "additionalProperties": rng.random() < 0.6,
        }
    if isinstance(value, list):
        return {"type": "array", "items": generate_schema(rng, value[0]) if value else {}}
    return {
        "type": {str: "string", bool: "boolean", int: "integer", float: "number"}.get(type(value), "null")
    }


def serialize_randomly(rng, value):
    style = rng.choice([{}, {}, {"indent": 2}, {"separators": (",", ":")}])
    return json.dumps(value, ensure_ascii=rng.random() < 0.2, **style)


def corrupt_json(rng, text):
    """Return the JSON text with one typical model error, which may or may not be repairable."""
    strings = list(STRING.finditer(text))
    structure = STRING.sub(lambda string: "_" * len(string[0]), text)
    bracket_offset = rng.choice([at for at, mark in enumerate(structure) if mark in "}]"])
    separator = rng.choice([at for at, mark in enumerate(structure) if mark in ",:"])
    string = rng.choice([string for string in strings if '\\"' in string[0]] or strings)
    escapes = [found.start() for found in re.finditer(r"\\.", text) if found[0] == '\\"'] or [separator]
    escape = rng.choice(escapes)

    def unescape_character(raw):
        inside = re.sub(r"\\.", lambda found: raw.get(found[0], found[0]), string[0])
        return text[: string.start()] + inside + text[string.end() :]

    return rng.choice(
        [
            text[:bracket_offset] + text[bracket_offset + 1 :],
            text[: bracket_offset + 1] + text[bracket_offset:],
            text[:bracket_offset] + "," + text[bracket_offset:],
            text[:separator] + text[separator + 1 :],
            text[: string.end() - 1] + text[string.end() :],
            text[:escape] + text[escape + 1 :],
            unescape_character({'\\"': '"'}),
            unescape_character({"\\n": "\n", "\\t": "\t"}),
        ]
    )


def split_randomly(rng, text, max_length=7):
    position = 0
    while position < len(text):
        step = rng.randint(1, max_length)
        yield text[position : position + step]
        position += step


def check_optional_schema(schema):
    return None if schema is None else check_schema(schema, "parameters")


def read_json_chunks(chunks, schema=None, *, closed=True, repair=True):
    """Feed `chunks` to a `JsonReader`, and return the streamed text and the result."""
    reader = JsonReader(check_optional_schema(schema), repair)
    streamed = "".join(map(reader.feed, [chunks] if isinstance(chunks, str) else chunks))
    result = reader.finish(closed)
    assert result.text is None or result.text.startswith(streamed)
    return streamed, result


def build_closed_object(required=None, **properties):
    return {**build_open_object(required, **properties), "additionalProperties": False}


def build_open_object(required=None, **properties):
    return {
        "type": "object",
        "properties": {
            key: {"type": kind} if isinstance(kind, str) else kind for key, kind in properties.items()
        },
        "required": list(properties if required is None else required),
    }
