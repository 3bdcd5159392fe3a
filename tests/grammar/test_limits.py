"""Tests that pathological schemas produce small grammars that compile, and that grammars are cached."""

import re

import pytest

from tests.grammar.builders import (
    build_family_grammar,
    build_response_format_grammar,
    compile_rule,
    get_first_engine_rule,
)
from tests.support.grammars import COMPILERS
from tests.support.outputs import FORMS
from tests.support.turns import get_model, make_chat_body, make_tool
from turnwright.grammar.gbnf import to_gbnf
from turnwright.grammar.lark import to_lark
from turnwright.grammar.spec import GrammarSpec, InReasoning
from turnwright.grammar.xgrammar import to_structural_tag
from turnwright.protocol.chat_completions import read_request

PRINTERS = (to_structural_tag, to_lark, to_gbnf)
MAX_GRAMMAR_BYTES = 1 << 20
INTEGER = {"type": "integer"}


def build_reference_chain(count, link):
    """Return a schema of `count` definitions, each built by `link` from a reference to the next."""
    definitions = {f"d{index}": link({"$ref": f"#/$defs/d{index + 1}"}) for index in range(count)}
    return {"$defs": definitions | {f"d{count}": INTEGER}, "$ref": "#/$defs/d0"}


def build_properties(count, schema):
    return {"type": "object", "properties": {f"key{index}": schema(index) for index in range(count)}}


PATHOLOGICAL = {
    "self reference": {"$ref": "#"},
    "cycle through anyOf": {"anyOf": [{"$ref": "#"}, INTEGER]},
    "doubling anyOf": build_reference_chain(25, lambda onward: {"anyOf": [onward, onward]}),
    "product of anyOf": {"allOf": [{"anyOf": [{"minimum": n}, {"maximum": -n}]} for n in range(40)]},
    "long chain": build_reference_chain(3000, lambda onward: {"type": "array", "items": onward}),
    "many wide objects": build_properties(500, lambda _: build_properties(6, lambda _: INTEGER)),
    "many enums": build_properties(100, lambda key: {"enum": [f"{key} {n}" for n in range(500)]}),
    "many patterns": build_properties(200, lambda key: {"type": "string", "pattern": f"^{key}.{{0,100}}$"}),
    "many minimums": build_properties(
        200, lambda key: {"type": "string", "minLength": key, "maxLength": 128 + key}
    ),
    "many long arrays": build_properties(
        500, lambda key: {"type": "array", "items": INTEGER, "maxItems": 500 + key}
    ),
    "many bounds": build_properties(
        500, lambda key: {"type": "integer", "minimum": 7**44 + key, "maximum": 7**45 + key}
    ),
    "many divisors": build_properties(100, lambda key: {"type": "integer", "multipleOf": key + 1}),
    "long keys": build_properties(3, lambda _: INTEGER)
    | {"required": ["k" * 100_000], "additionalProperties": True},
    "backtracking pattern": {"type": "string", "pattern": "^(a+)+(b*)*$"},
    "multiplying pattern": {"type": "string", "pattern": "^((a{1000}){1000}){1000}$"},
    "nested groups": {"type": "string", "pattern": "(" * 200 + "a" + ")" * 200},
    "huge bounds": {"type": "number", "minimum": -1e308, "exclusiveMaximum": 5e-324},
    "endless required": {"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]},
    "empty enum": {"enum": []},
}


@pytest.mark.parametrize("case", PATHOLOGICAL)
def test_pathological_schema_produces_small_compilable_grammar(case):
    rule = build_response_format_grammar(PATHOLOGICAL[case]).rule
    assert max(len(printer(rule, get_model("tiny").vocabulary)) for printer in PRINTERS) < MAX_GRAMMAR_BYTES
    for compiler in COMPILERS:
        assert compile_rule(compiler, rule).compute_token_mask().any()


def test_budget_relaxes_only_costly_tool():
    tools = [
        make_tool(f"tool{n}", strict=True, text={"type": "string", "maxLength": 500_000 if n == 7 else 9})
        for n in range(40)
    ]
    assert build_family_grammar(
        "tiny", GrammarSpec(read_request(make_chat_body(*tools)).tools), InReasoning()
    ).relaxed_keywords == ("tool7, maxLength",)


def test_budget_relaxes_parameters_of_tools_over_limit():
    tools = [
        make_tool(f"tool{n}", strict=True, **{f"{n}{key}": "integer" for key in "abcdef"}) for n in range(200)
    ]
    grammar = build_family_grammar(
        "tiny", GrammarSpec(read_request(make_chat_body(*tools)).tools), InReasoning()
    )
    assert "tool199, parameters" in grammar.relaxed_keywords
    assert "tool100, parameters" not in grammar.relaxed_keywords


def test_budget_with_large_schema_keeps_small_schemas_exact():
    large = make_tool("large", strict=True, rows=PATHOLOGICAL["many wide objects"])
    tools = [large, *(make_tool(f"small{n}", strict=True, a="integer", b="string") for n in range(20))]
    relaxed_keywords = build_family_grammar(
        "tiny", GrammarSpec(read_request(make_chat_body(*tools)).tools), InReasoning()
    ).relaxed_keywords
    assert "large, properties" in relaxed_keywords
    assert all(entry.startswith("large") for entry in relaxed_keywords)


def test_grammar_shares_rules_between_equal_values():
    def count_definitions(count):
        return len(
            build_response_format_grammar(
                build_properties(count, lambda _: build_properties(3, lambda _: INTEGER))
            ).rule.definitions
        )

    assert count_definitions(40) - count_definitions(20) == 20  # one for each key, and none for its value


def test_grammar_cache_returns_same_rule_for_next_turn():
    def build_body(text, **properties):
        return make_chat_body(make_tool("f", strict=True, **properties)) | {
            "messages": [{"role": "user", "content": text}]
        }

    rule, vocabulary = (
        get_first_engine_rule("tiny", build_body("One", a="string")),
        get_model("tiny").vocabulary,
    )
    assert get_first_engine_rule("tiny", build_body("Two", a="string")) is rule
    assert get_first_engine_rule("tiny", build_body("One", a="integer")) != rule
    assert all(printer(rule, vocabulary) is printer(rule, vocabulary) for printer in PRINTERS)


@pytest.mark.parametrize("name", FORMS)
def test_printed_grammar_references_no_stop_token(name):
    loaded = get_model(name)
    rule = get_first_engine_rule(name, make_chat_body(make_tool("f", strict=True, a="string")))
    for printer in PRINTERS:
        lists = re.findall(r"(?:Token\(|<\[)([\d, ]+)", printer(rule, loaded.vocabulary))
        assert {int(token) for listed in lists for token in listed.split(",")}.isdisjoint(loaded.stop_ids)
