"""Runs the built-in families' property tests on each distinct format derived from a real template."""

import pytest

from tests.grammar import test_properties as grammar_properties
from tests.properties import test_parsing as parsing_properties
from tests.support.checkpoints import DERIVED_ON_REAL
from tests.support.grammars import COMPILERS, SWEEP, LLGuidanceMatcher
from tests.support.public_templates import DERIVED, MODELS
from tests.support.turns import get_model

each_derived_format = pytest.mark.parametrize("name", [*DERIVED, *DERIVED_ON_REAL])


def describe_call_format(name):
    syntax = get_model(name).format.syntax
    return repr((syntax.call.open, syntax.call.arguments, syntax.section, syntax.content)).replace("\\n", "")


def test_derived_fixtures_cover_every_derived_format():
    names = (f"public/{name}" for name in MODELS)
    assert {describe_call_format(name) for name in names if get_model(name).family.name == "generic"} <= set(
        map(describe_call_format, DERIVED)
    )


@each_derived_format
@pytest.mark.parametrize(
    "property_test",
    [
        parsing_properties.test_parsed_message_is_independent_of_chunking_and_tokenization,
        parsing_properties.test_stop_at_any_token_emits_no_altered_call,
        parsing_properties.test_shuffled_output_emits_only_valid_calls_without_raising,
        parsing_properties.test_parser_cost_is_linear_in_output_length,
    ],
    ids=lambda function: function.__name__[5:25],
)
def test_derived_format_satisfies_parsing_property(name, property_test):
    property_test(name)


@pytest.mark.parametrize("name", DERIVED)
@pytest.mark.parametrize("compiler", COMPILERS)
def test_derived_format_grammar_samples_parse(name, compiler, request):
    # Only a sweep has enough walks to reach this case with xgrammar.
    if name == "public/Apriel-1.6-15b-Thinker-fixed" and (SWEEP or compiler is LLGuidanceMatcher):
        reason = "after `<tool_calls>` in reasoning, the `[` of `[BEGIN FINAL RESPONSE]` starts a call"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))
    grammar_properties.test_grammar_samples_parse_without_syntax_faults(name, compiler)
