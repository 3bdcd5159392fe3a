import json
import random

import pytest

from tests.parser import samples
from tests.parser.samples import build_closed_object, build_open_object, check_optional_schema
from turnwright.parser.arguments.results import ValidArguments
from turnwright.parser.arguments.tagged.reader import TaggedReader

LONG = 'A "line" of \\ text.\n' * 1000
FILE = build_open_object(text="string", path="string")


def read_arguments(schema, *arguments, closed=True, repair=True, split=list):
    """Feed `arguments`, each `(key, text)` or `(key, text, json_type)`, to a reader and return its result."""
    reader = TaggedReader(check_optional_schema(schema), repair)
    streamed = ""
    for key, text, *json_type in arguments:
        streamed += reader.open_argument(key, json_type[0] if json_type else None)
        streamed += "".join(map(reader.feed, split(text))) + reader.close_argument()
    result = reader.finish(closed)
    assert result.text is None or result.text.startswith(streamed)
    return result


def build_union_schema(*types):
    return {"anyOf": [{"type": name} for name in types]}


@pytest.mark.parametrize(
    ("member", "text", "expected_json"),
    [
        *(
            ("string", text, json.dumps(text))
            for text in ("007", "null", "True", '"a"', '{"k": 1}', " a\r\n", "")
        ),
        ("string", "é &lt; 🚀", '"é &lt; 🚀"'),
        ("integer", "\n9007199254740993\n", "9007199254740993"),
        ("number", "1.10", "1.10"),
        ("boolean", "True", "true"),
        ("object", '{"k":[1,  "\\u00e9"]}', '{"k":[1,  "\\u00e9"]}'),
        (build_union_schema("integer", "null"), "None", "null"),
        (build_union_schema("string", "null"), "null", "null"),
        (build_union_schema("string", "null"), "12", '"12"'),
        (build_union_schema("string", "integer"), "12", "12"),
        (build_union_schema("string", "integer"), "1.5", '"1.5"'),
        (build_union_schema("string", "integer"), "9" * 100, "9" * 100),
        (build_union_schema("string", "array"), "[1, 2", '"[1, 2"'),
        ({"enum": ["1", 2]}, "1", '"1"'),
        ({"enum": ["1", 2]}, "2", "2"),
        ({"enum": ["None", "all"]}, "None", '"None"'),
        ({"const": False}, "False", "false"),
        ({"allOf": [{"$ref": "#/$defs/n"}]}, "5", "5"),
        ({}, "[1]", "[1]"),
        ({}, "007", '"007"'),
        ({}, "None", '"None"'),
        ({}, "NaN", '"NaN"'),
        ({"anyOf": [{"enum": ["Lax", "None"]}, {"type": "null"}]}, "None", '"None"'),
        ({"enum": ["1", 1]}, "1", '"1"'),
        (build_union_schema("string", "integer"), "1234e56", '"1234e56"'),
        (build_union_schema("string", "integer"), "1.0", '"1.0"'),
        (build_union_schema("string", "number"), "1.5", "1.5"),
        (build_union_schema("string", "object"), '{"k":1}', '{"k":1}'),
        (build_union_schema("string", "object"), '{\n"k": 1}\n', json.dumps('{\n"k": 1}\n')),
        ({}, "3.10", '"3.10"'),
        ({}, "3.1", "3.1"),
    ],
)
def test_tagged_reader_converts_value_to_schema_type(member, text, expected_json):
    schema = {**build_open_object(v=member), "$defs": {"n": {"type": "integer"}}}
    assert read_arguments(schema, ("v", text)) == read_arguments(
        schema, ("v", text), split=lambda text: [text]
    )
    assert read_arguments(schema, ("v", text)) == ValidArguments(f'{{"v": {expected_json}}}')


def test_tagged_reader_reports_ambiguous_python_constant():
    result = read_arguments(build_open_object(v=build_union_schema("string", "null")), ("v", "None"))
    assert (result.text, [note[:2] for note in result.faults]) == (
        '{"v": null}',
        [("brittle-parse", "reported")],
    )


def test_tagged_reader_resolves_types_through_unions_and_patterns():
    schema = {"oneOf": [build_closed_object(n="integer"), build_closed_object(s="string")]}
    assert read_arguments(schema, ("s", "1")).text == '{"s": "1"}'
    schema = {"patternProperties": {"^n": {"type": "integer"}}, "additionalProperties": {"type": "string"}}
    assert read_arguments(schema, ("n1", "1"), ("x", "1")).text == '{"n1": 1, "x": "1"}'


def test_tagged_reader_without_schema_uses_type_from_tag():
    result = read_arguments(None, ('a "b"', "1", "string"), ("c", "1", "number"), ("d", '{"k": 1,}', "other"))
    assert result == ValidArguments('{"a \\"b\\"": "1", "c": 1, "d": {"k": 1}}', ("trailing-comma",))


def test_tagged_reader_without_arguments_returns_empty_object():
    assert read_arguments(None) == ValidArguments("{}")


def test_tagged_reader_keeps_unconvertible_value_as_string():
    result = read_arguments(build_open_object(path="string", n="integer"), ("path", "a"), ("n", " five"))
    assert (result.kind, result.keep_length, result.text) == (
        "bad-arguments",
        1,
        '{"path": "a", "n": " five"}',
    )


def test_tagged_reader_repairs_json_values_and_inner_json():
    schema = build_open_object(a="array", s={"type": "string", "contentMediaType": "application/json"})
    arguments = ("a", '["x", "y"'), ("s", '{"k": 1 "n": 2}')
    text = '{"a": ["x", "y"], "s": "{\\"k\\": 1, \\"n\\": 2}"}'
    assert read_arguments(schema, *arguments) == ValidArguments(text, ("missing-closer", "inner-json"))
    assert read_arguments(schema, *arguments, repair=False).keep_length == 0


@pytest.mark.parametrize("member", ["string", build_union_schema("string", "null"), {}])
def test_tagged_reader_streams_and_keeps_unclosed_string(member):
    reader = TaggedReader(check_optional_schema(build_open_object(text=member)), True)
    streamed = reader.open_argument("text", None) + "".join(map(reader.feed, LONG))
    assert streamed == json.dumps({"text": LONG})[:-2]
    result = reader.finish(True)
    assert (result.keep_length, result.remainder.in_string, result.text) == (0, True, None)


def test_tagged_reader_with_missing_argument_keeps_other_arguments():
    result = read_arguments(FILE, ("text", LONG), ("extra", "1"))
    assert (result.keep_length, result.missing_keys) == (2, ("path",))
    assert [root.keys for root in result.remainder.containers] == [("text", "extra")]


def test_tagged_reader_truncates_before_invalid_short_value():
    result = read_arguments(
        build_open_object(n="integer", file=FILE), ("n", "1"), ("file", json.dumps({"text": "a"}))
    )
    assert (result.keep_length, len(result.remainder.containers), result.missing_keys) == (1, 1, ())


def test_tagged_reader_keeps_long_object_up_to_schema_violation():
    expected_json = " " + json.dumps({"text": LONG})
    result = read_arguments(build_open_object(n="integer", file=FILE), ("n", "1"), ("file", expected_json))
    assert (result.keep_length, result.value_keep_length, result.missing_keys) == (
        1,
        len(expected_json) - 1,
        ("path",),
    )


def test_tagged_reader_rejects_conflicting_duplicate_key():
    assert read_arguments(None, ("a", "1"), ("b", "2"), ("a", "3")).keep_length == 2


def test_tagged_reader_rejects_unclosed_call():
    result = read_arguments(FILE, ("text", "x"), ("path", "a"), closed=False)
    assert (result.kind, result.keep_length, result.text) == ("bad-json", 2, None)


def test_tagged_reader_round_trips_arguments():
    for seed in range(300):
        rng = random.Random(seed)
        value = samples.generate_arguments(rng)
        expected_json = [
            (key, part if isinstance(part, str) else json.dumps(part, ensure_ascii=False))
            for key, part in value.items()
        ]
        result = read_arguments(
            samples.generate_schema(rng, value),
            *expected_json,
            split=lambda text, rng=rng: samples.split_randomly(rng, text),
        )
        assert result == ValidArguments(json.dumps(value, ensure_ascii=False)), seed
