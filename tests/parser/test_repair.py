import json

import pytest

from benchmarks.repair_cases import classify_repair, generate_cases
from tests.parser.samples import build_open_object, read_json_chunks
from turnwright.parser.arguments.json.reader import repair_arguments
from turnwright.parser.arguments.results import InvalidArguments, ValidArguments

COMMAND = build_open_object(cmd="string")
OPTIONAL_COMMAND = build_open_object([], cmd="string")
TWO_STRINGS = build_open_object(["a"], a="string", b="string")
LIST = build_open_object(a={"type": "array"})
LONG_CODE = "run(() => { step(); });" * 20
HOLDS_JSON = build_open_object(input={"type": "string", "contentMediaType": "application/json"})


@pytest.mark.parametrize(
    ("schema", "text", "repaired", "repairs"),
    [
        (COMMAND, '{"cmd": "ls\\n"', '{"cmd": "ls\\n"}', "missing-closer"),
        (None, '{"a": {"b": [true', '{"a": {"b": [true]}}', "missing-closer"),
        (
            build_open_object(doc="object"),
            '{"doc": {"a": 1, "b": 2}',
            '{"doc": {"a": 1, "b": 2}}',
            "missing-closer",
        ),
        (LIST, '{"a": [{"x": 1, "y": 2}]', '{"a": [{"x": 1, "y": 2}]}', "missing-closer"),
        (COMMAND, f'{{"cmd": "{LONG_CODE}"', f'{{"cmd": "{LONG_CODE}"}}', "missing-closer"),
        (COMMAND, '{"cmd": "a\nb"', '{"cmd": "a\\nb"}', "missing-closer raw-control"),
        (COMMAND, '{"cmd": "echo ${x}"}}', '{"cmd": "echo ${x}"}', "surplus-closer"),
        (COMMAND, '{"cmd": "ls"}}\n', '{"cmd": "ls"}', "surplus-closer"),
        (COMMAND, '{"cmd": "echo a,}",}', '{"cmd": "echo a,}"}', "trailing-comma"),
        (None, '{"a": {"x": 1, }, "b": 2}', '{"a": {"x": 1 }, "b": 2}', "trailing-comma"),
        (COMMAND, '{\n"cmd": "a\r\n\n\tb\x00"\n}', '{\n"cmd": "a\\r\\n\\n\\tb\\u0000"\n}', "raw-control"),
        *(
            (HOLDS_JSON, json.dumps({"input": text}), json.dumps({"input": expected}), "inner-json")
            for text, expected in [
                ('{"k" 1, "n": 2}\n', '{"k": 1, "n": 2}\n'),
                ('{"k": 1 "n": 2}', '{"k": 1, "n": 2}'),
                ('[{"k": 1, {"k": 2}]', '[{"k": 1}, {"k": 2}]'),
                ('{"k": [1, "n": 2}', '{"k": [1], "n": 2}'),
                ('{"k": [1, 2}', '{"k": [1, 2]}'),
            ]
        ),
    ],
)
def test_repair_applies_unambiguous_edit(schema, text, repaired, repairs):
    assert repair_arguments(text, schema) == ValidArguments(repaired, tuple(repairs.split()))
    assert read_json_chunks(list(text), schema)[1] == ValidArguments(repaired, tuple(repairs.split()))
    assert read_json_chunks(text, schema, repair=False)[1].kind == "bad-json"


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        pytest.param(COMMAND, '{"cmd": "rm -r build/ca', id="open string"),
        pytest.param(COMMAND, '{"cmd": "echo "hi"}', id="open string that ends in a quotation"),
        pytest.param(COMMAND, '{"cmd": "say "a" and "', id="ends at an opening quote"),
        pytest.param(None, '{"limit": 10', id="number that may be cut"),
        pytest.param(None, '{"a": tru', id="cut literal"),
        pytest.param(None, '{"a": 1,', id="more was meant"),
        pytest.param(None, '{"a": [', id="empty open array"),
        pytest.param(None, '{"a": {"x": 1, "y": 2}', id="either object may lack its closer"),
        pytest.param(None, '{"a": {"x": 1}, "y": 2}}', id="either closer may be surplus"),
        pytest.param(
            build_open_object(["o"], o="object", force="boolean"),
            '{"o": {"x": 1, "force": true}',
            id="parent's key",
        ),
        pytest.param(COMMAND, '{"cmd": "ls"}, "id": "c1"}', id="undeclared key after the end"),
        pytest.param(TWO_STRINGS, '{"a": "x" "b": "y"}', id="missing comma"),
        pytest.param(COMMAND, '{"cmd": "x。"，"b": "y"}', id="full-width comma"),
        pytest.param(TWO_STRINGS, '{"a": "x, "b": "y"}', id="missing closing quote"),
        pytest.param(LIST, '{"a": ["5\\" x, "y"]}', id="missing closing quote in an array"),
        pytest.param(COMMAND, '{"cmd": "x" + "y"}', id="concatenation"),
        pytest.param(TWO_STRINGS, '{"a": "say "x" now", "b": "y"}', id="optional key may be text"),
        pytest.param(COMMAND, '{"cmd": "d = {"k": "v", "n": "w"}"}', id="text may be extra keys"),
        pytest.param(LIST, '{"a": ["s = ", ".join("x")"]}', id="text may be items"),
        pytest.param(COMMAND, '{"cmd": "a"}{"cmd": "b"}', id="two objects"),
        pytest.param(COMMAND, '{"cmd": "grep \\d"}', id="unknown escape"),
        pytest.param(COMMAND, '{"cmd": "a", "cmd": "b"}', id="key with two values"),
        pytest.param(None, '{"a": 1, "a": true}', id="values equal only in Python"),
        pytest.param(None, '{"a": NaN}', id="NaN"),
        pytest.param(None, '{"a": 1e999}', id="infinite"),
        pytest.param(None, '{"a": ' + "9" * 5000 + "}", id="endless integer"),
        pytest.param(COMMAND, '{"cmd": "\\ud83d"}', id="half a pair"),
        pytest.param(COMMAND, '{"cmd": "' + "x" * 300 + '\ud83d"}', id="raw surrogate"),
        pytest.param(None, '{"a": ' + "[" * 200 + "]" * 200 + "}", id="deep"),
        pytest.param(None, '{"a": ' + "[" * 100_000, id="very deep"),
        pytest.param(None, '{"a": "' + 'x "y", "z": "' * 5000 + '"}', id="too many readings"),
        pytest.param(COMMAND, '{"cmd":": "a \\"b"}', id="colon and quote written twice"),
        pytest.param(COMMAND, '{"cmd": "\\" "\\"a\\" b"}', id="quotes written twice"),
        pytest.param(COMMAND, '{"cmd": "*.{ts,tsx}}"', id="closer at the string's end"),
        pytest.param(COMMAND, '{"cmd": "a \\"b}\\""', id="closer near the string's end"),
        pytest.param(COMMAND, '{"cmd": "if (a)} {"', id="closer before an opener"),
        pytest.param(COMMAND, '{"cmd": "echo ${x"}}', id="string's closer after the end"),
        pytest.param(LIST, '{"a": ["b[0"]], "b": 1}', id="string's closer after its array"),
        pytest.param(None, '{"a": "ls"]}', id="array's opener may be missing"),
        pytest.param(LIST, '{"a": [ ["ls"]}', id="array's opener may be doubled"),
        pytest.param(HOLDS_JSON, json.dumps({"input": '{"o": {"k": "v}}"'}), id="closers in an inner string"),
        pytest.param(LIST, '{"a": [133, ]}', id="item may be missing"),
        pytest.param(LIST, '{"a": [[12]', id="arrays may be joined"),
        pytest.param(LIST, '{"a": [1, 2}', id="missing bracket is not final"),
        pytest.param(TWO_STRINGS, '{"a": "x"}, "b": "y"}', id="surplus bracket is not final"),
        pytest.param(build_open_object(f="object"), '{"f":{"id$in":[1]}}}', id="keys may be joined"),
        pytest.param(None, '{"id":{"":{"$in":[1]}}', id="opening bracket may be doubled"),
        pytest.param(COMMAND, '{"cmd": "(echo \\"done")"}', id="token with a backslash may be missing"),
        pytest.param(COMMAND, '{"cmd": "echo "hi""}', id="unescaped quotes"),
        pytest.param(COMMAND, '{\n  "cmd": "ls\n"}', id="line feed may be indentation"),
        pytest.param(HOLDS_JSON, '{"input": "[true true]"}', id="inner item may be doubled"),
        pytest.param(None, "[1]", id="not an object"),
        pytest.param(HOLDS_JSON, '{"input": "[01]"}', id="inner number"),
        pytest.param(HOLDS_JSON, '{"input": "{\\"a\\": \\"cu"}', id="inner open string"),
        pytest.param(HOLDS_JSON, '{"input": "[\\"s = \\"\\" x\\"]"}', id="inner quotes or missing comma"),
        pytest.param(HOLDS_JSON, '{"input": "{"p": "C:\\\\new"}"}', id="unescaped inner backslash"),
    ],
)
def test_repair_rejects_ambiguous_text(schema, text):
    result = repair_arguments(text, schema)
    assert isinstance(result, InvalidArguments)
    assert (result.kind, result.text) == ("bad-json", None)


@pytest.mark.parametrize("text", ['{"cmd": "ls"', '{"cmd": "ls"}}', ""])
def test_bracket_repair_requires_closed_call(text):
    assert isinstance(read_json_chunks(text, OPTIONAL_COMMAND, closed=True)[1], ValidArguments)
    assert isinstance(read_json_chunks(text, OPTIONAL_COMMAND, closed=False)[1], InvalidArguments)


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        (COMMAND, '{"cmd": "{\\"a\\": 1 \\"b\\": ["}'),
        (HOLDS_JSON, '{"input": "no JSON at all"}'),
        (HOLDS_JSON, '{"input": " {\\"a\\":1,\\"a\\":2} "}'),
        (None, '{"a":1.10,"a":1.10,"b":"\\u00e9\\/\\ud83d\\ude80","c":123456789012345678901234567890}'),
    ],
)
def test_repair_returns_valid_text_unchanged(schema, text):
    assert repair_arguments(f"\n{text} ", schema) == ValidArguments(text)


def test_repair_validates_inner_json_against_content_schema():
    schema = build_open_object(input={"type": "string", "contentSchema": build_open_object(n="integer")})
    assert repair_arguments('{"input": "{\\"n\\": 1,}"}', schema).text == '{"input": "{\\"n\\": 1}"}'
    assert repair_arguments('{"input": "{}"}', schema).kind == "bad-arguments"


EXPECTED_VERDICTS = {
    **{family: ["exact"] for family in ("valid", "a_missing_brace", "raw_newlines")},
    "b_inner_delimiter": ["exact", "refused"],
}


@pytest.mark.parametrize("seed", range(3))
def test_repair_returns_expected_verdict_for_benchmark_cases(seed):
    for number, case in enumerate(generate_cases(seed)):
        result = repair_arguments(case.text, case.schema)
        verdict = classify_repair(
            case, json.loads(result.text) if isinstance(result, ValidArguments) else None
        )
        assert verdict in EXPECTED_VERDICTS.get(case.family, ["refused"]), case.id
        if number % 3 == seed:
            tokens = [case.text[at : at + 4] for at in range(0, len(case.text), 4)]
            streamed = read_json_chunks(tokens, case.schema)[1]
            assert (type(streamed), streamed.text) == (type(result), result.text)
