import json
import random

import pytest

from tests.parser import samples
from tests.parser.samples import build_open_object, check_optional_schema
from turnwright.parser.arguments.elements import ElementsReader
from turnwright.parser.arguments.results import InvalidArguments, ValidArguments
from turnwright.types.syntax import Elements

PREFIX = "]<]minimax[>["
LONG = "A <b>line</b> of ] text.\n" * 800
FILE = build_open_object(text="string", path="string")


def add_tag_prefixes(text):
    return text.replace("@", PREFIX)


def render_elements(value):
    if isinstance(value, dict | list):
        entries = value.items() if isinstance(value, dict) else [("item", item) for item in value]
        return "".join(f"{PREFIX}<{name}>{render_elements(part)}{PREFIX}</{name}>" for name, part in entries)
    return value if isinstance(value, str) else json.dumps(value)


def read_elements(chunks, schema, *, closed=True, repair=True):
    reader = ElementsReader(check_optional_schema(schema), repair, Elements(PREFIX))
    streamed = "".join(map(reader.feed, chunks))
    result = reader.finish(closed)
    assert result.text is None or result.text.startswith(streamed)
    return streamed, result


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (None, "", {}),
        (None, "\n@<a>\n@<item>1@</item>\n@<item> x @</item>\n@</a>\n", {"a": [1, " x "]}),
        (
            build_open_object(a="array", o="object", s="string"),
            "@<a>@</a>@<o>\n@</o>@<s> @</s>",
            {"a": [], "o": {}, "s": " "},
        ),
        (
            build_open_object(a={"items": {"type": ["integer", "null"]}}),
            "@<a>@<item>@</item>@</a>",
            {"a": [None]},
        ),
        (
            build_open_object(o=build_open_object(item="string")),
            "@<o>@<item>1@</item>@</o>",
            {"o": {"item": "1"}},
        ),
        (build_open_object(a="array"), "@<a>[1, 2]@</a>", {"a": [1, 2]}),
        (
            build_open_object(s="string"),
            "@<s><b>x</s> and `@`@</s>",
            {"s": add_tag_prefixes("<b>x</s> and `@`")},
        ),
    ],
)
def test_elements_reader_converts_elements_to_json(schema, text, value):
    assert (
        read_elements(add_tag_prefixes(text), schema)[1]
        == read_elements([add_tag_prefixes(text)], schema)[1]
        == ValidArguments(json.dumps(value))
    )


@pytest.mark.parametrize("value", ["@<b>x@</b>", "a@", ">a", "a</"])
def test_elements_reader_accepts_markup_as_data_only_on_retry(value):
    text, schema = add_tag_prefixes(f"@<s>{value}@</s>"), build_open_object(s="string")
    invalid = read_elements(text, schema)[1]
    assert isinstance(invalid, InvalidArguments)
    assert invalid.ambiguities
    reader = ElementsReader(check_optional_schema(schema), True, Elements(PREFIX), invalid.ambiguities)
    reader.feed(text)
    result = reader.finish(True)
    assert (json.loads(result.text), result.faults[0][:2]) == (
        {"s": add_tag_prefixes(value)},
        ("marker-in-value", "reported"),
    )


def test_elements_reader_round_trips_arguments_in_any_chunking():
    for seed in range(300):
        rng = random.Random(seed)
        value = samples.generate_arguments(rng)
        result = read_elements(
            samples.split_randomly(rng, render_elements(value)), samples.generate_schema(rng, value)
        )[1]
        assert result == ValidArguments(json.dumps(value, ensure_ascii=False)), seed


def test_elements_reader_streams_and_keeps_unclosed_nested_string():
    kept = add_tag_prefixes(f"@<file>@<text>{LONG}")
    streamed, result = read_elements(kept + add_tag_prefixes("@</te"), build_open_object(file=FILE))
    assert streamed == json.dumps({"file": {"text": LONG}})[:-3]
    assert (result.keep_length, result.remainder.in_string, result.text) == (len(kept), True, None)


def test_elements_reader_with_missing_nested_key_keeps_prefix():
    schema = build_open_object(file=FILE)
    kept = add_tag_prefixes(f"@<file>@<text>{LONG}@</text>")
    streamed, result = read_elements([kept, add_tag_prefixes("@</file>")], schema)
    assert (result.keep_length, result.missing_keys) == (len(kept), ("path",))
    assert read_elements([kept, add_tag_prefixes("@<path>a@</path>@</file>")], schema)[1].text.startswith(
        streamed
    )


def test_elements_reader_repairs_open_container_only_in_closed_call():
    text = add_tag_prefixes("@<a>@<item>1@</item>")
    assert read_elements(text, None)[1] == ValidArguments('{"a": [1]}', ("missing-closer",))
    assert isinstance(read_elements(text, None, repair=False)[1], InvalidArguments)
    assert isinstance(read_elements(text, None, closed=False)[1], InvalidArguments)


def test_elements_reader_rejects_open_container_with_parent_key():
    schema = build_open_object(["o"], o="object", force="boolean")
    assert isinstance(
        read_elements(add_tag_prefixes("@<o>@<x>1@</x>@<force>true@</force>"), schema)[1], InvalidArguments
    )


@pytest.mark.parametrize(
    "rest",
    [
        "junk@<b>2@</b>",
        "@<b>@<c>1@</c>junk@</b>",
        "@</b>",
        "@<b>2@</c>",
        "@<b>" * 500,
        "@<b>@<item>1@</item>@<c>2@</c>@</b>",
    ],
)
def test_elements_reader_rejects_misplaced_text_and_tags(rest):
    kept = add_tag_prefixes("@<a>1@</a>")
    result = read_elements([kept + add_tag_prefixes(rest)], None)[1]
    assert (result.kind, result.text) == ("marker-in-value" if result.ambiguities else "bad-json", None)
    assert result.keep_length >= len(kept)
    assert read_elements(kept + add_tag_prefixes(rest), None)[1] == result


def test_elements_reader_resume_offset_excludes_repaired_closing_tag():
    kept = add_tag_prefixes("@<o>@<x>1@</x>")
    result = read_elements(kept, build_open_object(o="object", path="string"))[1]
    assert (result.keep_length, len(result.remainder.containers)) == (len(kept), 2)


def test_elements_reader_kept_prefix_reproduces_streamed_text():
    text = "@[<a>" + "word " * 60 + " "
    first, again = (ElementsReader(None, True, Elements("@[")) for _ in range(2))
    streamed = first.feed(text)
    assert (again.feed(text[: first.finish(closed=False).keep_length]) + again.flush()).startswith(streamed)
    assert streamed.endswith("word ")
