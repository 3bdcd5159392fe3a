"""Keys, integers and strings that are described as JSON, in each argument format."""

import json

import pytest

from tests.parser.samples import (
    build_closed_object,
    build_open_object,
    check_optional_schema,
    read_json_chunks,
)
from turnwright import repair_arguments
from turnwright.parser.arguments.elements import ElementsReader
from turnwright.parser.arguments.results import ValidArguments
from turnwright.parser.arguments.tagged.reader import TaggedReader
from turnwright.types.syntax import Elements

LONG = "A line of text. " * 100
OPTIONS = build_open_object([], maxCount="integer")
SCHEMA = build_open_object(
    [], dryRun="boolean", userId="string", n="integer", x="number", text="string", o=OPTIONS
)


def format_value(value):
    return value if isinstance(value, str) else json.dumps(value)


def read_json(arguments, schema):
    return read_json_chunks(list(json.dumps(arguments)), schema)


def read_tagged(arguments, schema):
    reader = TaggedReader(check_optional_schema(schema), True)
    streamed = "".join(
        reader.open_argument(key, None) + reader.feed(format_value(value)) + reader.close_argument()
        for key, value in arguments.items()
    )
    return streamed, reader.finish(True)


def read_elements(arguments, schema):
    def render_value(value):
        if not isinstance(value, dict):
            return format_value(value)
        return "".join(f"@[<{key}>{render_value(member)}@[</{key}>" for key, member in value.items())

    reader = ElementsReader(check_optional_schema(schema), True, Elements("@["))
    return "".join(map(reader.feed, render_value(arguments))), reader.finish(True)


READERS = pytest.mark.parametrize("read_arguments", [read_json, read_tagged, read_elements])


@READERS
@pytest.mark.parametrize(
    ("arguments", "expected", "repair"),
    [
        ({"dry_run": True, "text": LONG}, {"dryRun": True, "text": LONG}, "key-spelling"),
        ({"text": LONG, "USER-ID": "12"}, {"text": LONG, "userId": "12"}, "key-spelling"),
        ({"o": {"max_count": 1}, "text": LONG}, {"o": {"maxCount": 1}, "text": LONG}, "key-spelling"),
        ({"n": 5120.0, "x": 2.0, "text": LONG}, {"n": 5120, "x": 2.0, "text": LONG}, "integer-as-float"),
        ({"text": LONG, "o": {"maxCount": 3.0}}, {"text": LONG, "o": {"maxCount": 3}}, "integer-as-float"),
    ],
)
def test_reader_normalizes_keys_and_integers(read_arguments, arguments, expected, repair):
    streamed, result = read_arguments(arguments, SCHEMA)
    assert result == ValidArguments(json.dumps(expected), (repair,))
    assert result.text.startswith(streamed)


@READERS
@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        pytest.param(SCHEMA, {"dryRun": False, "dry_run": True}, id="declared key is present"),
        pytest.param(build_open_object([], dryRun={}, dry_run={}), {"DRYRUN": True}, id="two matches"),
        pytest.param({**SCHEMA, "additionalProperties": {"type": "boolean"}}, {"dry_run": True}, id="map"),
    ],
)
def test_reader_keeps_key_without_unique_absent_match(read_arguments, schema, arguments):
    assert read_arguments(arguments, schema)[1] == ValidArguments(json.dumps(arguments))


def test_required_key_of_closed_schema_is_repaired():
    assert repair_arguments('{"file_path":"a"}', build_closed_object(filePath="string")) == '{"filePath":"a"}'


def test_normalization_of_large_integer_removes_only_fraction():
    assert repair_arguments('{"n": 12345678901234567891.0}', SCHEMA) == '{"n": 12345678901234567891}'


def test_reader_without_repair_changes_nothing():
    text = '{"dry_run": true, "n": 5.0}'
    assert read_json_chunks(text, SCHEMA, repair=False)[1] == ValidArguments(text)


@READERS
def test_malformed_string_described_as_json_is_suspected_but_not_rewritten(read_arguments):
    schema = build_open_object(s={"type": "string", "description": "JSON string to validate"})
    arguments = {"s": '{"a": 1,}'}
    streamed, result = read_arguments(arguments, schema)
    assert (streamed, result.text, result.ambiguities) == ("", json.dumps(arguments), ("described json",))
    assert repair_arguments(result.text, schema) == result.text
