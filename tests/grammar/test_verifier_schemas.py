"""Tests that each tool schema of the vendor's verifier compiles, and that random walks satisfy it."""

import json
from contextlib import suppress

import jsonschema_rs
import pytest

from tests.grammar.builders import compile_rule, get_first_engine_rule, list_end_marker_texts
from tests.grammar.test_properties import script_repeated_output
from tests.support.data import load_jsonl_params
from tests.support.grammars import COMPILERS, SWEEP
from tests.support.turns import get_model, make_chat_body, run_turn
from turnwright.types.errors import RequestError

CHECKPOINTS = ("kimi-k3", "kimi-k2.6", "mimo-v2.6") if SWEEP else ("deepseek-v3.1/small",)
WALKS = 3 if SWEEP else 1
UNWRITABLE = {"TestRangeConstraints_3"}  # needs a string of a trillion characters; the verifier skips it too
INFINITE = {"TestReferences_7"}  # has a required self-reference, for which the verifier expects a 400


def wrap_verifier_schema(schema):
    """Return `schema` as the verifier sends it: under one key, with its definitions moved to the root."""
    definitions = {keyword: schema[keyword] for keyword in ("$defs", "$id") if keyword in schema}
    value = {keyword: part for keyword, part in schema.items() if keyword not in definitions}
    return {
        "type": "object",
        "properties": {"value": value},
        "required": ["value"],
        "additionalProperties": False,
    } | definitions


def has_duplicate_key(output):
    """Return whether the first JSON object in `output`, or one nested in it, has a duplicate key."""
    objects = []
    with suppress(ValueError):
        json.JSONDecoder(object_pairs_hook=objects.append).raw_decode(output, output.index("{"))
    return any(len(dict(pairs)) < len(pairs) for pairs in objects)


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("name", CHECKPOINTS)
@pytest.mark.parametrize("row", load_jsonl_params("golden/kimi-k2.6.tool_declare.jsonl"))
def test_verifier_schema_grammar_samples_are_valid(row, name, compiler):
    schema = wrap_verifier_schema(row["request"]["tools"][0]["function"]["parameters"])
    entry = {"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}
    body = make_chat_body(
        entry, tool_choice="required", parallel_tool_calls=False, thinking={"type": "disabled"}
    )
    if row["id"] in INFINITE:
        with pytest.raises(RequestError, match="no finite instance"):
            get_first_engine_rule(name, body)
        return
    matcher = compile_rule(compiler, get_first_engine_rule(name, body), name)
    validator = jsonschema_rs.validator_for({key: part for key, part in schema.items() if key != "$id"})
    for seed in range(0 if row["id"] in UNWRITABLE else WALKS):
        ids = matcher.sample_allowed_ids(seed, phrases=list_end_marker_texts(name))
        result = run_turn(get_model(name), body, script_repeated_output(ids))
        # A grammar cannot prevent a duplicate undeclared key.
        if not has_duplicate_key(matcher.vocabulary.decode(ids)):
            valid = [validator.is_valid(arguments) for _, arguments in result.calls]
            assert valid == [True], (result.finish.faults, matcher.vocabulary.decode(ids))
            # xgrammar allows a special token in a string, and one at the string's edge causes a resume.
            assert {kind for kind, action in result.faults if action == "resumed"} <= {"marker-in-value"}
