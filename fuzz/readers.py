"""Fuzz the three argument readers and schema validation against their invariants."""

import json
import sys

import atheris

with atheris.instrument_imports(include=["turnwright"]):
    from turnwright.parser.arguments.elements import ElementsReader
    from turnwright.parser.arguments.json.reader import JsonReader
    from turnwright.parser.arguments.results import InvalidArguments, ValidArguments
    from turnwright.parser.arguments.tagged.reader import TaggedReader
    from turnwright.schema.checking import check_schema
    from turnwright.schema.strict_json import WHITESPACE, InvalidJsonError, decode_json
    from turnwright.types.errors import RequestError
    from turnwright.types.syntax import Elements

from fuzz.inputs import JSON_FRAGMENTS, LONG, SCHEMAS, generate_json_value, splice_fragments

ELEMENTS = Elements("@[")
ELEMENT_FRAGMENTS = [
    *(f"@[<{slash}{name}>" for name in ("a", "b", "c", "item") for slash in ("", "/")),
    *("@[", "@[<", "@", ">", " ", "\n", "1", "null", '{"a": 1', '"', LONG),
]
KEYWORDS = [
    *("type", "properties", "items", "required", "additionalProperties", "enum", "const", "a", "b"),
    *(
        "anyOf",
        "oneOf",
        "allOf",
        "not",
        "if",
        "then",
        "$ref",
        "$defs",
        "$id",
        "$schema",
        "$anchor",
        "nullable",
    ),
    *("pattern", "patternProperties", "propertyNames", "dependencies", "dependentRequired", "prefixItems"),
    *("minLength", "maxItems", "minimum", "exclusiveMinimum", "multipleOf", "contains", "uniqueItems"),
    *("contentSchema", "unevaluatedProperties", "format", "description"),
]
SCHEMA_WORDS = ["string", "object", "array", "integer", "a", "#", "#/$defs/a", "#/properties/a", "(", "JSON"]


def run_reader(reader, chunks, closed):
    sent = "".join(map(reader.feed, chunks))
    return sent, reader.finish(closed)


def check_outcome(sent, outcome, schema):
    assert outcome.text is None or outcome.text.startswith(sent)
    if isinstance(outcome, ValidArguments):
        assert isinstance(value := decode_json(outcome.text), dict)
        assert schema is None or schema.find_violation(value) is None


def check_text_reader(new_reader, text, schema, closed, step):
    sent, outcome = run_reader(new_reader(), [text], closed)
    check_outcome(sent, outcome, schema)
    split = run_reader(
        new_reader(), [text[offset : offset + step] for offset in range(0, len(text), step)], closed
    )
    assert split == (sent, outcome), (text, split, outcome)
    if isinstance(outcome, InvalidArguments):
        again = new_reader()
        assert (again.feed(text[: outcome.keep_length]) + again.flush()).startswith(sent), (
            text,
            sent,
            outcome,
        )
    return outcome


def check_json(data, schema, closed, repair):
    step = data.ConsumeIntInRange(1, 9)
    text = "{" + splice_fragments(data, JSON_FRAGMENTS)
    outcome = check_text_reader(lambda: JsonReader(schema, repair), text, schema, closed, step)
    if isinstance(outcome, ValidArguments):
        assert bool(outcome.repairs) == (outcome.text != text.strip(WHITESPACE))
        assert repair or not outcome.repairs
    try:
        decode_json(text)
    except InvalidJsonError:
        return
    assert isinstance(outcome, ValidArguments) or schema


def check_elements(data, schema, closed, repair):
    step = data.ConsumeIntInRange(1, 9)
    text = splice_fragments(data, ELEMENT_FRAGMENTS)
    check_text_reader(lambda: ElementsReader(schema, repair, ELEMENTS), text, schema, closed, step)


def read_tagged(schema, repair, arguments, split):
    reader = TaggedReader(schema, repair)
    sent = ""
    for key, json_type, text in arguments:
        sent += (
            reader.open_argument(key, json_type)
            + "".join(map(reader.feed, split(text)))
            + reader.close_argument()
        )
    return sent, reader


def check_tagged(data, schema, closed, repair):
    arguments = [
        (
            data.PickValueInList([*"abcd"]),
            data.PickValueInList([None, "string", "other"]),
            splice_fragments(data, JSON_FRAGMENTS, 8),
        )
        for _ in range(data.ConsumeIntInRange(0, 4))
    ]
    sent, reader = read_tagged(schema, repair, arguments, lambda text: [text])
    outcome = reader.finish(closed)
    check_outcome(sent, outcome, schema)
    split_sent, reader = read_tagged(schema, repair, arguments, list)
    assert (split_sent, reader.finish(closed)) == (sent, outcome)
    if isinstance(outcome, InvalidArguments):
        kept = arguments[: outcome.keep_length + outcome.remainder.in_string]
        assert read_tagged(schema, repair, kept, list)[0].startswith(sent), (arguments, sent, outcome)


def check_any_schema(data):
    source = generate_json_value(data, KEYWORDS, SCHEMA_WORDS, 5)
    try:
        schema = check_schema(source if isinstance(source, dict) else {"items": source}, "schema")
    except RequestError:
        return
    value = {"a": generate_json_value(data, ["a", "b"], ["a", "{", LONG], 3)}
    sent, outcome = run_reader(JsonReader(schema, True), [json.dumps(value)], True)
    check_outcome(sent, outcome, schema)
    if schema.find_violation(value) is None:
        assert "object" in schema.root_node.types
        assert schema.root_node.get_member("a").is_valid(value["a"])


def test_one_input(raw):
    data = atheris.FuzzedDataProvider(raw)
    check = data.PickValueInList([check_json, check_json, check_tagged, check_elements, None])
    if check is None:
        check_any_schema(data)
    else:
        source = data.PickValueInList(SCHEMAS)
        check(data, source and check_schema(source, "schema"), data.ConsumeBool(), data.ConsumeBool())


if __name__ == "__main__":
    atheris.Setup(sys.argv, test_one_input)
    atheris.Fuzz()
