"""Tests each schema keyword in both compilers, with valid values, invalid values and random walks."""

import itertools
import json
import random

import jsonschema_rs
import pytest

from tests.grammar.builders import build_response_format_grammar, compile_rule
from tests.support.grammars import COMPILERS
from turnwright.schema.checking import check_schema, find_response_format_violation


def build_string_schema(**keywords):
    return {"type": "string", **keywords}


def build_object_schema(properties, *required, **keywords):
    return {"type": "object", "properties": properties, "required": list(required), **keywords}


INTEGER = {"type": "integer"}
TREE = {
    "$defs": {"node": build_object_schema({"kids": {"type": "array", "items": {"$ref": "#/$defs/node"}}})}
}

# name: (schema, valid values, invalid values)
ENFORCED = {
    "any string": (build_string_schema(), ["", 'a"\\\n\t\x01é🦩/'], [1, None]),
    "length with escapes": (
        build_string_schema(minLength=2, maxLength=5),
        ['a\nb"c', "é🦩"],
        ["a", "abcdef", "\n"],
    ),
    "long maxLength": (
        build_string_schema(minLength=1, maxLength=100),
        ["x" * 100, 'a\n"', "é" * 100],
        ["", "x" * 101],
    ),
    "anchored pattern": (
        build_string_schema(pattern=r"^[a-c]+-\d{2}$"),
        ["ab-12"],
        ["ab-1", "xab-12", "ab-123"],
    ),
    "unanchored pattern": (build_string_schema(pattern="},+"), ["a},,d", "},"], ["}a,"]),
    "pattern with quotes": (
        build_string_schema(pattern=r'^"(\\|\n|[^a-z])?"$'),
        ['"\\"', '"\n"', '""', '"A"'],
        ['"a"'],
    ),
    "word characters": (build_string_schema(pattern=r"^[\w-]+\w$"), ["José", "a-名"], ["a b", "a→b", "é-"]),
    "nullable enum": ({"type": ["string", "null"], "enum": ["a"]}, ["a", None], ["b"]),
    "pattern branches": (build_string_schema(pattern="^a$|^(?:bc){1,2}$"), ["a", "bcbc"], ["abc", "bcbcbc"]),
    "pattern and length": (
        build_string_schema(pattern="^x[a-z]+$", minLength=3, maxLength=4),
        ["xab", "xabc"],
        ["xa", "xabcd"],
    ),
    "date": (build_string_schema(format="date"), ["2026-12-31"], ["2026-13-01", "2026-04-31", "today"]),
    "unknown format": (build_string_schema(format="binary"), ["anything"], [1]),
    "large integer": (INTEGER, [2**127, -5, 0], [1.5, "1"]),
    "any number": ({"type": "number"}, [1e-07, -1e21, 0.5, 3], ["1"]),
    "small number": (
        {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
        [1e-07, 1, 1.0, 0.25],
        [0, 0.0, 1.01],
    ),
    "draft 4 bound": ({**INTEGER, "minimum": 1, "exclusiveMinimum": True}, [2], [1]),
    "listed multiples": ({**INTEGER, "multipleOf": 5, "minimum": 1, "maximum": 20}, [5, 20], [0, 7, 25]),
    "endless multiples": ({**INTEGER, "multipleOf": 7}, [0, -14, 7007], [8, 7008]),
    "positive multiples": ({**INTEGER, "multipleOf": 3, "minimum": 1}, [3, 999], [0, -3, 4]),
    "enum beside type": (build_string_schema(enum=["a", 1, "abc"], maxLength=2), ["a"], [1, "abc"]),
    "enum of containers": (
        {"enum": [[1, {"a": None}], 1, 12, True]},
        [[1, {"a": None}], 1, 12, True],
        [2, []],
    ),
    "enum or any string": (
        {"anyOf": [{"const": "a"}, build_string_schema(minLength=3)]},
        ["a", "abc"],
        ["ab"],
    ),
    "nullable": (build_string_schema(nullable=True), [None, "a"], [1]),
    "item counts": (
        {"type": "array", "items": INTEGER, "minItems": 2, "maxItems": 3},
        [[1, 2], [1, 2, 3]],
        [[1], [1] * 4],
    ),
    "tuple": (
        {"type": "array", "prefixItems": [INTEGER, build_string_schema()], "items": False},
        [[], [1], [1, "a"]],
        [["a"], [1, "a", 1]],
    ),
    "closed by default": (build_object_schema({"a": INTEGER}), [{}, {"a": 1}], [{"b": 1}]),
    "free-form object": ({"type": "object"}, [{"a": [1, {"b": None}], "": 2}], [[]]),
    "other keys": (
        build_object_schema({"ab": INTEGER}, additionalProperties=build_string_schema()),
        [{"a": "x", "ab": 1, "abc": "y", "b": ""}],
        [{"ab": "x"}, {"a": 1}],
    ),
    "required but undeclared": ({"type": "object", "required": ["a"]}, [{"a": 1, "b": 2}], [{}, {"b": 1}]),
    "odd keys": (
        build_object_schema({'a"\\\n': INTEGER, "": INTEGER}, 'a"\\\n'),
        [{'a"\\\n': 1, "": 2}],
        [{"": 2}],
    ),
    "property counts": (
        build_object_schema(dict.fromkeys("abc", INTEGER), "c", minProperties=2, maxProperties=2),
        [{"a": 1, "c": 1}],
        [{"c": 1}, {"a": 1, "b": 1}, dict.fromkeys("abc", 1)],
    ),
    "pattern keys": ({"type": "object", "patternProperties": {"^x": INTEGER}}, [{"x1": 1}], [{"x1": "a"}]),
    "key names": (
        {"type": "object", "propertyNames": {"pattern": "^[a-z]{6}$"}},
        [{"abcdef": 1}],
        [{"A": 1}],
    ),
    "allOf": (
        {"allOf": [build_object_schema({"a": INTEGER}, "a"), build_object_schema({"b": INTEGER}, "b")]},
        [{"b": 1, "a": 2}],
        [{"a": 1}],
    ),
    "siblings of anyOf": (
        {
            **build_object_schema({"a": INTEGER, "b": INTEGER}),
            "anyOf": [{"required": ["a"]}, {"required": ["b"]}],
        },
        [{"a": 1}, {"b": 1}],
        [{}, {"a": "x"}],
    ),
    "siblings of $ref": (
        {"$defs": {"s": build_string_schema()}, "$ref": "#/$defs/s", "maxLength": 1},
        ["a"],
        ["ab"],
    ),
    "tagged oneOf": (
        {
            "oneOf": [
                build_object_schema({"t": {"const": "a"}, "v": INTEGER}, "t"),
                build_object_schema({"t": {"const": "b"}, "v": build_string_schema()}, "t"),
            ]
        },
        [{"v": 1, "t": "a"}, {"t": "b", "v": "x"}],
        [{"t": "a", "v": "x"}],
    ),
    "recursion": (
        {**TREE, "$ref": "#/$defs/node", "$id": "not a uri"},
        [{"kids": [{"kids": []}, {}]}],
        [{"kids": [1]}],
    ),
    "impossible member": (
        build_object_schema({"b": False, "c": INTEGER}),
        [{"c": 1}],
        [{"b": ""}],
    ),
    "endless member": (
        {
            "$defs": {"x": build_object_schema({"x": {"$ref": "#/$defs/x"}}, "x")},
            **build_object_schema({"a": {"$ref": "#/$defs/x"}}),
        },
        [{}],
        [{"a": {}}],
    ),
}

# keyword: (schema, a valid value, a value that the other keywords must still reject)
RELAXED = {
    "maxLength": (build_string_schema(maxLength=500_000), "x" * 1100, 1),
    "minLength": (build_string_schema(minLength=999_999_999_999), "x" * 40, "x"),
    "pattern": (build_string_schema(pattern="^(?=a)a", maxLength=2), "ab", "abc"),
    "maxItems": ({"type": "array", "items": INTEGER, "maxItems": 10**6}, [1], ["a"]),
    "uniqueItems": ({"type": "array", "items": INTEGER, "uniqueItems": True}, [1, 2], ["a"]),
    "multipleOf": ({"type": "number", "multipleOf": 0.25, "maximum": 2}, 1.75, 3),
    "maximum": ({"type": "number", "minimum": 0, "maximum": 1.7e308}, 5, -1),
    "not": (build_string_schema(**{"not": {"const": "a"}}), "b", 1),
    "oneOf": ({"oneOf": [INTEGER, {"type": "number", "minimum": 5}]}, 1, "a"),
    "if": (
        build_object_schema({"a": INTEGER}, **{"if": {"required": ["a"]}, "then": {"required": ["b"]}}),
        {"a": 1, "b": 1},
        {"a": ""},
    ),
    "enum": (build_string_schema(enum=[f"value {number}" for number in range(20_000)]), "value 19999", 1),
    "properties": (build_object_schema({f"k{number}": INTEGER for number in range(5000)}), {"k4999": 1}, []),
    "unsatisfiable schema": ({"allOf": [build_string_schema(), INTEGER]}, 1, ...),
}


def is_accepted(matcher, value):
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return matcher.accepts_ids(matcher.vocabulary.encode(text))


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("case", ENFORCED)
def test_grammar_enforces_supported_keyword(case, compiler):
    schema, valid, invalid = ENFORCED[case]
    grammar = build_response_format_grammar(schema)
    matcher = compile_rule(compiler, grammar.rule)
    assert grammar.relaxed_keywords == ()
    assert [value for value in valid if not is_accepted(matcher, value)] == []
    assert [value for value in invalid if is_accepted(matcher, value)] == []
    walks = [matcher.vocabulary.decode(matcher.sample_allowed_ids(seed)) for seed in range(8)]
    assert [
        text for text in walks if find_response_format_violation(text, check_schema(schema, "schema"))
    ] == []


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("keyword", RELAXED)
def test_grammar_relaxes_and_reports_only_unsupported_keyword(keyword, compiler):
    schema, valid, invalid = RELAXED[keyword]
    grammar = build_response_format_grammar(schema)
    matcher = compile_rule(compiler, grammar.rule)
    assert grammar.relaxed_keywords == (f"response_format, {keyword}",)
    assert is_accepted(matcher, valid)
    assert invalid is ... or not is_accepted(matcher, invalid)


@pytest.mark.parametrize("compiler", COMPILERS)
def test_small_object_grammar_accepts_any_key_order_without_duplicates(compiler):
    matcher = compile_rule(
        compiler,
        build_response_format_grammar(build_object_schema(dict.fromkeys("abcd", INTEGER), "b", "d")).rule,
    )
    for length in range(5):
        for keys in itertools.permutations("abcd", length):
            assert is_accepted(matcher, dict.fromkeys(keys, 1)) == ({"b", "d"} <= set(keys)), keys
    assert not matcher.accepts_ids(matcher.vocabulary.encode('{"b":1,"d":1,"a":1,"a":1}'))


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize(("count", "required"), [(12, 2), (12, 9), (500, 40)])
def test_large_object_grammar_accepts_required_keys_once_and_optional_keys_anywhere(
    count, required, compiler
):
    keys = [f"k{number}" for number in random.Random(0).sample(range(count), count)]
    required_keys, rest = keys[-required:], keys[:-required][::2]
    grammar = build_response_format_grammar(build_object_schema(dict.fromkeys(keys, INTEGER), *required_keys))
    matcher = compile_rule(compiler, grammar.rule)
    assert grammar.relaxed_keywords == ("response_format, repeated keys",)
    orders = (
        rest + required_keys,
        required_keys + rest,
        sorted(required_keys + rest),
        sorted(required_keys) + sorted(rest),
    )
    for order in (*orders, required_keys[:1] + rest[::-1] + required_keys[1:]):
        assert is_accepted(matcher, dict.fromkeys(order, 1))
    assert not is_accepted(matcher, dict.fromkeys(rest + required_keys[1:], 1))
    assert not is_accepted(matcher, dict.fromkeys(required_keys, 1) | {rest[0]: "one"})
    twice = ",".join(f'"{key}":1' for key in [*required_keys, required_keys[0]])
    assert not matcher.accepts_ids(matcher.vocabulary.encode(f"{{{twice}}}"))


@pytest.mark.parametrize("seed", range(40))
def test_number_grammar_bounds_match_validator(seed):
    rng = random.Random(seed)

    def generate_number():
        return round(rng.uniform(-1, 1) * 10 ** rng.randint(0, 3), rng.randint(0, 3)) + 0

    low, high = sorted((generate_number(), generate_number()))
    bounds = {
        rng.choice(["minimum", "exclusiveMinimum"]): low,
        rng.choice(["maximum", "exclusiveMaximum"]): high + 1,
    }
    schema = {
        "type": rng.choice(["number", "integer"]),
        **dict(rng.sample(list(bounds.items()), rng.randint(1, 2))),
    }
    matcher = compile_rule(COMPILERS[seed % 2], build_response_format_grammar(schema).rule)
    near = [
        round(edge + step, 3) for edge in (low, high + 1, 0) for step in (-1, -0.1, -0.001, 0, 0.001, 0.1, 1)
    ]
    for value in [*near, *(generate_number() for _ in range(30))]:
        value = round(value) if schema["type"] == "integer" else value or 0.0
        assert is_accepted(matcher, value) == jsonschema_rs.is_valid(schema, value), (schema, value)


@pytest.mark.parametrize("compiler", COMPILERS)
def test_response_format_grammar_rejects_whitespace(compiler):
    matcher = compile_rule(compiler, build_response_format_grammar({"type": "object"}).rule)
    for text in ('{"a": 1}', '{"a":1, "b":2}', '{\n"a":1}', ' {"a":1}', '{"a":"\t"}'):
        assert not matcher.accepts_ids(matcher.vocabulary.encode(text))
