"""Tests the TensorRT-LLM dialect in the xgrammar version that it pins, on real vocabularies."""

import json
from functools import cache

import pytest

from tests.grammar.builders import get_first_engine_rule, list_end_marker_texts
from tests.grammar.test_properties import (
    FORMAT,
    HARMLESS,
    NOW,
    POINT,
    list_malformed_calls,
    remove_stop_token,
    script_repeated_output,
)
from tests.support.checkpoints import get_checkpoint
from tests.support.grammars import OldXGrammarMatcher
from tests.support.outputs import OutputBuilder
from tests.support.scripted import encode_output_text
from tests.support.turns import TurnResult, get_model, make_chat_body, make_tool, run_turn
from turnwright.backends.token.remote import EngineOutput
from turnwright.backends.token.trtllm import TensorRtLlmApi
from turnwright.grammar.xgrammar import SpecialTokenTextDetector, to_structural_tag
from turnwright.protocol.chat_completions import read_request
from turnwright.types.errors import EngineError
from turnwright.types.generation import EngineCapabilities, EngineFinish

CHECKPOINTS = ("kimi-k2.6", "kimi-k3", "mimo-v2.6", "deepseek-v4.1-flash", "gpt-oss")
EDIT = make_tool(
    "edit-file",
    ["path", "mode"],
    strict=True,
    path="string",
    mode={"enum": ["add", "add_all"]},
    points={"type": "array", "items": POINT, "maxItems": 3},
)
BODIES = {
    "auto": make_chat_body(EDIT, NOW),
    "required": make_chat_body(EDIT, NOW, tool_choice="required"),
    "answer": make_chat_body(response_format=FORMAT),
}
ARGUMENTS = {"path": "é🦩 <b>\n", "mode": "add_all", "points": [{"x": 1.5, "name": "a b"}]}


def compile_rule(name, rule):
    loaded = get_model(name)
    eos_id = loaded.vocabulary.special_token_ids[get_checkpoint(name).special_tokens["eos_token"]]
    return OldXGrammarMatcher(rule, loaded.vocabulary, loaded.stop_ids, eos_id)


@cache
def create_first_matcher(name, kind):
    return compile_rule(name, get_first_engine_rule(name, BODIES[kind]))


def sample_output(name, matcher, seed, start=()):
    """Return the ids of a random walk, with special token text converted to the token, as a model would
    emit.
    """
    vocabulary = matcher.vocabulary
    text = vocabulary.decode(matcher.sample_allowed_ids(seed, 20_000, list_end_marker_texts(name), start))
    return encode_output_text(vocabulary, text)


def test_old_xgrammar_rejects_token_id_syntax():
    with pytest.raises(RuntimeError, match='Token" is not defined'):
        compile_rule(
            "tiny",
            to_structural_tag(get_first_engine_rule("tiny", BODIES["auto"]), get_model("tiny").vocabulary),
        )


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_old_xgrammar_accepts_special_token_ids_and_any_stop_token(name):
    builder, loaded = OutputBuilder(name), get_model(name)
    turns = [
        ("auto", builder.build_output("Hello.")),
        ("auto", builder.build_output("", ("edit-file", ARGUMENTS))),
        ("required", builder.build_output("", ("edit-file", ARGUMENTS))),
        ("answer", builder.build_output('{"x":1}')),
    ]
    for kind, output in turns:
        matcher, ids = (
            create_first_matcher(name, kind),
            remove_stop_token(name, encode_output_text(loaded.vocabulary, output)),
        )
        assert matcher.accepts_ids(ids), (
            loaded.vocabulary.decode(matcher.consume_allowed_prefix(ids)),
            output,
        )
        assert matcher.compute_token_mask()[list(loaded.stop_ids)].all()


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_old_xgrammar_rejects_call_that_violates_schema(name):
    for arguments in ({"mode": "add"}, {"mode": "drop", "path": "a"}):
        ids = encode_output_text(
            get_model(name).vocabulary, OutputBuilder(name).build_output("", ("edit-file", arguments))
        )
        assert not create_first_matcher(name, "required").accepts_ids(remove_stop_token(name, ids))


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_old_xgrammar_samples_parse_without_syntax_faults(name):
    vocabulary, builder = get_model(name).vocabulary, OutputBuilder(name)
    # Skip the reasoning: among hundreds of special tokens, a random walk is slow to reach its end marker.
    reasoning_text = (
        builder.build_unclosed_reasoning("Hm.") + builder.syntax.reasoning.close if builder.thinks else ""
    )
    for kind, body in BODIES.items():
        for seed in range(3):
            ids = sample_output(
                name,
                create_first_matcher(name, kind),
                seed,
                encode_output_text(vocabulary, reasoning_text) * (kind != "auto"),
            )
            result = run_turn(get_model(name), body, script_repeated_output(ids))
            if ("call-in-reasoning", "repaired") not in result.faults:
                faults = [fault for fault in result.finish.faults if fault.kind not in HARMLESS]
                assert faults == [], vocabulary.decode(ids)
                assert kind != "required" or result.calls


@pytest.mark.parametrize("name", ["kimi-k2.6", "kimi-k3"])
def test_old_xgrammar_resume_completes_valid_tool_call(name):
    for output in list_malformed_calls(OutputBuilder(name)):

        def generate_output(request, output=output):
            return sample_output(name, compile_rule(name, request.job.rule), 0) if request.number else output

        result = run_turn(
            get_model(name), BODIES["required"] | {"parallel_tool_calls": False}, generate_output
        )
        assert len(result.calls) == 1 or result.faults[-1] == ("marker-in-value", "failed")


@pytest.mark.parametrize("name", ["kimi-k3", "glm-4.7"])
def test_value_with_end_marker_text_is_delivered_after_grammar_is_dropped(name):
    builder, loaded = OutputBuilder(name), get_model(name)
    vocabulary, value = loaded.vocabulary, f"It ends at {builder.syntax.call.arguments[0].close} as a rule."
    before, after = builder.build_output("", ("edit-file", {"mode": "add", "path": "VALUE"})).split("VALUE")
    expected_ids = [
        *encode_output_text(vocabulary, before),
        *vocabulary.encode(value),
        *encode_output_text(vocabulary, after),
    ]
    [turn] = loaded.create_turns(
        loaded.encode_prompt(read_request(BODIES["required"])), EngineCapabilities(kind="scripted")
    )
    reader, output = (
        TensorRtLlmApi(vocabulary, name, None).build_request(turn.start_attempt().request).reader,
        EngineOutput(),
    )
    with pytest.raises(EngineError) as failure:
        for start in range(0, len(expected_ids), 3):
            reader.read_event(
                json.dumps({"choices": [{"token_ids": expected_ids[start : start + 3]}]}).encode(), output
            )
    truncated = len(output.ids)
    # The grammar would have forced different text, but only after the truncation point.
    assert (
        truncated
        <= len(create_first_matcher(name, "required").consume_allowed_prefix(expected_ids))
        < len(expected_ids) - 1
    )
    assert failure.value.error_kind == "grammar"
    events = turn.attempt.feed(output.ids) + turn.recover(failure.value)
    assert turn.start_attempt().request.rule is None
    events += turn.attempt.feed(expected_ids[truncated:]) + turn.end(EngineFinish("stop"))
    assert TurnResult(events).calls == [("edit-file", {"mode": "add", "path": value})]


def test_detector_finds_special_token_text_in_any_chunking_and_ignores_real_token():
    vocabulary = get_model("tiny").vocabulary
    ordinary_ids = encode_output_text(vocabulary, "é</th</think>ink> </thin")
    ids = [*ordinary_ids, *vocabulary.encode("k> after")]
    end = SpecialTokenTextDetector(vocabulary).find_match(ids)
    assert vocabulary.decode(ids[end:]) == "> after"
    detector = SpecialTokenTextDetector(vocabulary)
    assert [detector.find_match([token]) for token in ids[: end + 1]] == [None] * end + [0]
