"""Tests GBNF in a real llama-server, which logs an unparsable grammar and then generates unconstrained.

The server samples almost at random, and xgrammar must accept each sample under the same rule.
"""

import dataclasses
import json
import urllib.request

import pytest

from tests.grammar.builders import compile_rule
from tests.grammar.test_keywords import ENFORCED, RELAXED
from tests.grammar.test_properties import EDIT, NOW
from tests.support.grammars import SWEEP, XGrammarMatcher
from tests.support.real_engines import LlamaServer
from tests.support.turns import get_model, make_chat_body
from turnwright.grammar.build import build_grammar
from turnwright.grammar.gbnf import to_gbnf
from turnwright.grammar.spec import GrammarSpec, InContent, InReasoning
from turnwright.protocol.chat_completions import read_request
from turnwright.schema.checking import check_schema, find_response_format_violation
from turnwright.types.request import ResponseFormat, ToolChoice

SEEDS = range(4 if SWEEP else 1)
SCHEMAS = {name: case[0] for name, case in (ENFORCED | RELAXED).items()}
SCHEMAS["longest string"] = {
    "type": "array",
    "items": {"type": "string", "maxLength": 1024},
    "maxItems": 1024,
}
SCHEMAS["nested counts"] = {"type": "string", "pattern": r"^(\d{1,50}-){1,50}$"}


@pytest.fixture(scope="module")
def server():
    with LlamaServer() as running:
        yield running


def sample_tokens(server, rule, seed, limit):
    """Return the token ids that `server` samples and whether it stopped. Closing tokens get a logit bias."""
    loaded = get_model("smollm2")
    vocabulary = loaded.vocabulary
    end_tokens = [
        *vocabulary.encode('"'),
        *vocabulary.encode("]"),
        *vocabulary.encode("}"),
        *vocabulary.special_token_ids.values(),
    ]
    body = {
        "prompt": vocabulary.encode("Go:"),
        "grammar": to_gbnf(rule, vocabulary),
        "n_predict": limit,
        "seed": seed,
        "temperature": 3,
        "top_k": 0,
        "logit_bias": [[token, 22] for token in end_tokens],
        "return_tokens": True,
    }
    with urllib.request.urlopen(f"{server.url}/completion", json.dumps(body).encode()) as response:
        completion = json.load(response)
    ended = completion["stop_type"] == "eos"
    return completion["tokens"][: -1 if ended else None], ended


def check_samples(server, rule, limit, reference=None, seeds=SEEDS):
    """Assert that xgrammar accepts a sample of `rule` for each of `seeds`. Return the complete samples."""
    matcher = compile_rule(XGrammarMatcher, reference or rule, "smollm2")
    complete_samples = []
    for seed in seeds:
        ids, ended = sample_tokens(server, rule, seed, limit)
        text = matcher.vocabulary.decode(ids)
        assert matcher.consume_allowed_prefix(ids) == ids, text
        if ended:
            assert matcher.is_stop_allowed(matcher.compute_token_mask()), text
            complete_samples.append(text)
    return complete_samples


@pytest.mark.parametrize("case", SCHEMAS)
def test_gbnf_samples_satisfy_schema(server, case):
    loaded, answer = get_model("smollm2"), ResponseFormat("json_schema", SCHEMAS[case])
    rule, reference = (
        build_grammar(
            loaded.format.syntax,
            loaded.vocabulary,
            GrammarSpec(response_format=answer, longest_string=longest),
            InContent(),
        ).rule
        for longest in (1024, 32)
    )
    seeds = range(8 if SWEEP else 2)
    for text in check_samples(server, rule, 40 if SWEEP else 24, reference, seeds):
        json.loads(text)
        assert case in RELAXED or not find_response_format_violation(
            text, check_schema(SCHEMAS[case], "schema")
        ), text


def replace_special_tokens(part, replacements):
    """Return a copy of the syntax `part` with its special tokens replaced."""
    if dataclasses.is_dataclass(part):
        names = [field.name for field in dataclasses.fields(part)]
        return type(part)(
            **{name: replace_special_tokens(getattr(part, name), replacements) for name in names}
        )
    if isinstance(part, tuple):
        return tuple(replace_special_tokens(item, replacements) for item in part)
    for old, new in replacements.items() if isinstance(part, str) else ():
        part = part.replace(old, new)
    return part


@pytest.mark.parametrize(
    "name",
    [
        "smollm2",
        "tiny",
        "kimi-k3",
        "glm-4.7",
        "deepseek-v4.1-flash/small",
        "minimax-m3",
        "braced",
        "keywords",
        "array",
    ],
)
def test_gbnf_samples_match_each_tool_call_format(server, name):
    vocabulary, syntax = get_model("smollm2").vocabulary, get_model(name).format.syntax
    used = [
        special_token
        for special_token in get_model(name).vocabulary.special_token_ids
        if special_token in repr(syntax) and special_token not in syntax.stops
    ]
    spare = [
        special_token
        for special_token in vocabulary.special_token_ids
        if special_token.startswith(("<jupyter", "<issue", "<file"))
    ]
    syntax = replace_special_tokens(syntax, dict(zip(used, spare[: len(used)], strict=True)))
    spec = GrammarSpec(
        read_request(make_chat_body(EDIT, NOW)).tools[:1], ToolChoice("required"), parallel=False
    )
    position = InReasoning() if syntax.reasoning else InContent()
    check_samples(server, build_grammar(syntax, vocabulary, spec, position).rule, 300 if SWEEP else 60)
