"""Tests what `JsonReader` streams and what a resume keeps, with examples and seeded arguments."""

import json
import random

import pytest

from tests.parser import samples
from tests.parser.samples import (
    build_closed_object,
    build_open_object,
    check_optional_schema,
    read_json_chunks,
)
from turnwright.parser.arguments.json.reader import JsonReader, repair_arguments
from turnwright.parser.arguments.results import InvalidArguments, ValidArguments
from turnwright.schema.strict_json import is_json
from turnwright.types.partial_json import OpenObject

LONG = "A line of text.\\n" * 1200
FILE = build_open_object(text="string", path="string")
SEEDS = range(400)


@pytest.mark.parametrize(
    "member",
    [
        {},
        {"type": "string", "minLength": 1, "maxLength": 524288},
        {"anyOf": [{"type": "string"}, {"type": "null"}]},
        {"type": "string", "nullable": True, "format": "markdown"},
    ],
)
def test_json_reader_streams_long_string_except_partial_escape(member):
    assert (
        read_json_chunks(f'{{"text": "{LONG}\\u00', build_open_object(text=member))[0] == f'{{"text": "{LONG}'
    )


def test_json_reader_streams_nested_string():
    edits = {"anyOf": [{"type": "array", "items": {"$ref": "#/$defs/file"}}, {"type": "null"}]}
    text = f'{{"edits": [{{"path": "a", "text": "{LONG}'
    assert read_json_chunks(text, {**build_open_object(edits=edits), "$defs": {"file": FILE}})[0] == text


@pytest.mark.parametrize(
    "schema",
    [
        build_open_object(text={"type": "string", "pattern": "^A"}),
        build_open_object(text={"type": "string", "maxLength": 30000}),
        build_open_object(text={"type": "string", "contentMediaType": "application/json"}),
        build_open_object(text="integer"),
        build_closed_object(other="string"),
        {"oneOf": [FILE, build_open_object(text="string", url="string")]},
    ],
)
def test_json_reader_buffers_string_that_may_be_invalid(schema):
    assert read_json_chunks(f'{{"text": "{LONG}', schema)[0] == ""


def test_json_reader_buffers_quote_until_next_key_and_brace_until_finish():
    reader = JsonReader(check_optional_schema(FILE), True)
    assert reader.feed(f'{{"text": "{LONG}", "pa') == f'{{"text": "{LONG}'
    assert reader.feed('th": "a"}') == '"'
    assert reader.finish(True).text.endswith('", "path": "a"}')


def test_json_reader_streams_long_array_of_short_items():
    text = json.dumps({"ids": list(range(2000))})
    assert len(read_json_chunks(text)[0]) > len(text) - 1000


@pytest.mark.parametrize("body", [LONG, LONG.replace("\\n", "\n")], ids=["escaped", "raw"])
@pytest.mark.parametrize("ending", ["}", ",}", ""])
def test_json_reader_with_missing_key_keeps_other_members(body, ending):
    kept = f'{{"text": "{body}"'
    result = read_json_chunks(kept + ending, FILE)[1]
    assert (result.kind, result.keep_length, result.missing_keys) == (
        "bad-arguments",
        len(kept),
        ("path",),
    )
    assert not result.remainder.in_string
    assert list(json.loads(read_json_chunks([kept, ', "path": "a"}'], FILE)[1].text)) == ["text", "path"]


def test_json_reader_with_missing_nested_key_resumes_before_closing_brace():
    kept = f'{{"files": [{{"path": "a", "text": "x"}}, {{"text": "{LONG}"'
    schema = {**build_open_object(files={"items": {"$ref": "#/$defs/file"}}), "$defs": {"file": FILE}}
    result = read_json_chunks(kept + '}], "n": 1}', schema)[1]
    root, files, file = result.remainder.containers
    assert (result.keep_length, result.missing_keys) == (len(kept), ("path",))
    assert (root.keys, files.length, file.keys) == (("files",), 2, ("text",))
    assert "lacks the required" in check_optional_schema(files.schema).find_violation([{}])


def test_json_reader_truncates_before_invalid_member():
    schema = build_open_object(text="string", n="integer", path="string")
    result = read_json_chunks('{"text": "x", "n": "1", "path": "a"}', schema)[1]
    assert (result.keep_length, result.missing_keys) == (len('{"text": "x"'), ())
    assert json.loads(result.text)["n"] == "1"


@pytest.mark.parametrize(
    ("rest", "has_unescaped_quote"),
    [
        ('"x" y", "path": "a"}', True),
        ('", ".join(y)", "path": "a"}', False),
        ('" "path": "a"}', False),
        ("\\d", False),
    ],
)
def test_json_reader_truncates_string_before_ambiguous_quote_or_escape(rest, has_unescaped_quote):
    kept = f'{{"text": "{LONG}say '
    result = read_json_chunks(kept + rest, build_open_object(["text"], text="string", path="string"))[1]
    # A space before the quote is dropped too, since it may have been intended to precede a key.
    assert (result.keep_length, result.remainder.in_string) == (len(kept) - rest.startswith('"'), True)
    assert result.escaped_quote == ' \\"' * has_unescaped_quote


def test_json_reader_discards_malformed_short_string():
    assert read_json_chunks('{"n": 1, "path": "a.txt, "text": "x"}')[1].keep_length == len('{"n": 1')


def test_json_reader_never_reinterprets_flushed_text():
    reader = JsonReader(check_optional_schema(build_open_object(text="string")), True)
    streamed = reader.feed('{"text": "say "') + reader.flush() + reader.feed('hi" now"}')
    result = reader.finish(True)
    assert isinstance(result, InvalidArguments)
    assert result.keep_length == len(streamed) == len('{"text": "say "')


def generate_sample(seed):
    rng = random.Random(seed)
    value = samples.generate_arguments(rng)
    return (
        rng,
        value,
        samples.generate_schema(rng, value) if seed % 4 else None,
        samples.serialize_randomly(rng, value),
    )


def test_json_reader_returns_valid_input_unchanged():
    for seed in SEEDS:
        rng, _, schema, text = generate_sample(seed)
        result = read_json_chunks(
            samples.split_randomly(rng, text), schema, closed=seed % 2 == 0, repair=seed % 3 > 0
        )[1]
        assert result == ValidArguments(text), seed


def test_json_reader_with_truncated_input_returns_no_incomplete_value():
    for seed in SEEDS[:40]:
        _, _, schema, text = generate_sample(seed)
        for length in range(0, len(text), 1 + len(text) // 200):
            assert isinstance(read_json_chunks(text[:length], schema, closed=False)[1], InvalidArguments), (
                seed,
                length,
            )
            result = read_json_chunks(text[:length], schema, closed=True)[1]
            if isinstance(result, ValidArguments) and length:
                kept = text[:length].rstrip()
                assert text[len(kept) :].lstrip()[0] in ",}]", (seed, length)
                assert set(result.text.removeprefix(kept)) <= set("}]"), (seed, length)


def test_json_reader_repairs_exactly_or_rejects_in_any_chunking():
    repaired = 0
    for seed in range(2000):
        rng, value, schema, text = generate_sample(seed)
        corrupted = samples.corrupt_json(rng, text)
        streamed, result = read_json_chunks(corrupted, schema)
        assert (streamed, result) == read_json_chunks(samples.split_randomly(rng, corrupted), schema), seed
        assert repair_arguments(corrupted, schema) == result, seed
        if isinstance(result, ValidArguments) and not is_json(corrupted):
            assert json.loads(result.text) == value, seed
            repaired += 1
    assert repaired > 350


def test_json_reader_resume_extends_streamed_text_and_matches_partial_state():
    for seed in range(1000):
        rng, _, schema, text = generate_sample(seed)
        corrupted = samples.corrupt_json(rng, text)
        streamed, result = read_json_chunks(corrupted, schema, closed=seed % 5 > 0)
        if isinstance(result, InvalidArguments):
            kept = corrupted[: result.keep_length]
            reader = JsonReader(check_optional_schema(schema), True)
            assert (reader.feed(kept) + reader.flush()).startswith(streamed), seed
            closing_brackets = [
                "}" if isinstance(open, OpenObject) else "]" for open in result.remainder.containers
            ]
            ending = '"' * result.remainder.in_string + "".join(reversed(closing_brackets))
            assert read_json_chunks(kept + ending, schema)[1].text is not None, seed
