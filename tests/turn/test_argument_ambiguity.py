"""Tests of argument keys, types, nulls and markup in values: which are unambiguous and which are resumed."""

import pytest

from tests.support.outputs import FORMS, OutputBuilder
from tests.support.resume_scripts import script_error_then_fix
from tests.support.scripted import LENGTH, encode_output_text
from tests.support.turns import get_model, make_chat_body, make_tool, run_turn

RUN = make_tool("run", ["cmd"], cmd="string", dry_run="boolean")
LS = ("run", {"cmd": "ls"})
LONG = "A line of the file.\n" * 80
UNTYPED = ("tiny", "qwen3.5", "glm-4.7", "minimax-m2", "minimax-m3")
TAGGED = ("tiny", "qwen3.5", "glm-4.7", "minimax-m2", "kimi-k3", "deepseek-v4.1-flash")


@pytest.fixture(params=FORMS)
def builder(request):
    return OutputBuilder(request.param)


def make_body_with_schema(schema):
    return make_chat_body({"type": "function", "function": {"name": "act", "parameters": schema}})


@pytest.mark.parametrize("key", ["'dry_run'", " 'dry_run' "])
def test_quoted_or_padded_declared_key_is_repaired(builder, key):
    result = run_turn(
        builder.model, make_chat_body(RUN), builder.build_output("", ("run", {"cmd": "ls", key: True}))
    )
    assert result.calls == [("run", {"cmd": "ls", "dry_run": True})]
    assert result.faults == [("brittle-parse", "repaired")]


@pytest.mark.parametrize("wrapper", ["arguments", "input"])
@pytest.mark.parametrize("command", ["ls", LONG], ids=["short", "long"])
def test_lone_wrapper_key_is_removed(builder, wrapper, command):
    for tools in (RUN, make_tool("run", [], cmd="string")):
        result = run_turn(
            builder.model,
            make_chat_body(tools),
            builder.build_output("", ("run", {wrapper: {"cmd": command}})),
        )
        assert (result.calls, result.faults) == ([("run", {"cmd": command})], [("bad-arguments", "repaired")])


def test_declared_input_key_is_not_unwrapped(builder):
    call = ("run", {"input": {"cmd": "ls"}})
    result = run_turn(
        builder.model,
        make_chat_body(make_tool("run", [], cmd="string", input="object")),
        builder.build_output("", call),
    )
    assert (result.calls, result.faults) == ([call], [])


def test_undeclared_key_is_forwarded_and_reported(builder):
    call = ("run", {"cmd": "ls", "colour": "red"})
    result = run_turn(builder.model, make_chat_body(RUN), builder.build_output("", call))
    assert (result.calls, result.faults) == ([call], [("unknown-key", "forwarded")])


def test_key_similar_to_missing_key_is_resumed_then_forwarded(builder):
    ambiguous, valid = (
        builder.build_output("", ("run", {"cmd": "ls", key: True})) for key in ("dry", "dry_run")
    )
    assert run_turn(builder.model, make_chat_body(RUN), script_error_then_fix(ambiguous, valid)).calls == [
        ("run", {"cmd": "ls", "dry_run": True})
    ]
    result = run_turn(builder.model, make_chat_body(RUN), script_error_then_fix(ambiguous, ambiguous))
    assert (result.calls, result.faults[-1]) == (
        [("run", {"cmd": "ls", "dry": True})],
        ("unknown-key", "forwarded"),
    )


@pytest.mark.parametrize("name", UNTYPED)
def test_value_type_is_inferred_from_sibling_keys(name):
    keys = [f"v{n}" for n in range(14)]
    kinds = {"codes": ["string"] * 7 + ["integer"] * 7, "rows": ["integer"] * 7 + ["string"] * 7}
    branches = [
        make_tool("", by={"const": by}, **dict(zip(keys, types, strict=True)))["function"]["parameters"]
        for by, types in kinds.items()
    ]
    builder = OutputBuilder(name)
    for by, types in kinds.items():
        values = {key: "7" if kind == "string" else 7 for key, kind in zip(keys, types, strict=True)}
        result = run_turn(
            builder.model,
            make_body_with_schema({"oneOf": branches}),
            builder.build_output("", ("act", values | {"by": by})),
        )
        assert (result.calls, result.faults) == ([("act", values | {"by": by})], [])


@pytest.mark.parametrize("name", UNTYPED)
def test_value_type_is_inferred_from_if_then_schema(name):
    schema = make_tool("", by="string", value={"type": ["string", "integer"]})["function"]["parameters"]
    schema |= {
        "if": {"properties": {"by": {"const": "code"}}},
        "then": {"properties": {"value": {"type": "string"}}},
    }
    builder = OutputBuilder(name)
    for call in (("act", {"value": "90210", "by": "code"}), ("act", {"value": 90210, "by": "row"})):
        assert run_turn(
            builder.model, make_body_with_schema(schema), builder.build_output("", call)
        ).calls == [call]


@pytest.mark.parametrize("text", ["short", LONG], ids=["short", "long"])
@pytest.mark.parametrize("name", ["qwen3", "kimi-k2.6", "kimi-k3", "tiny"])
def test_null_optional_member_is_removed_without_resume(name, text):
    leg_schema = make_tool("", ["to"], to="string", day="integer", seat={"type": ["integer", "null"]})[
        "function"
    ]["parameters"]
    body = make_chat_body(
        make_tool(
            "book", ["text"], a="integer", b="integer", text="string", legs={"items": leg_schema}, c="integer"
        )
    )
    legs = [{"day": None, "to": "Oslo", "seat": None}, {"to": "Rome", "day": None}]
    builder, generated = OutputBuilder(name), {"a": None, "b": None, "text": text, "legs": legs, "c": None}
    result = run_turn(builder.model, body, builder.build_output("", ("book", generated)))
    assert result.calls == [("book", {"text": text, "legs": [{"to": "Oslo", "seat": None}, {"to": "Rome"}]})]
    assert result.faults == [("bad-arguments", "repaired")]


def test_null_required_member_is_resumed():
    builder = OutputBuilder("qwen3")
    result = run_turn(
        builder.model,
        make_chat_body(RUN),
        script_error_then_fix(builder.build_output("", ("run", {"cmd": None})), builder.build_output("", LS)),
    )
    assert (result.calls, result.faults) == ([LS], [("bad-arguments", "resumed")])


@pytest.mark.parametrize("before", ["ls ", LONG], ids=["short", "long"])
@pytest.mark.parametrize("name", TAGGED)
def test_marker_at_value_end_is_resumed_and_accepted_if_repeated(name, before):
    builder = OutputBuilder(name)
    end_marker = builder.syntax.call.arguments[0].close.rstrip()
    ambiguous, valid = (
        builder.build_output("", ("run", {"cmd": text})) for text in (before + end_marker, before)
    )
    result = run_turn(builder.model, make_chat_body(RUN), script_error_then_fix(ambiguous, valid))
    assert (result.calls, result.faults) == ([("run", {"cmd": before})], [("marker-in-value", "resumed")])
    result = run_turn(builder.model, make_chat_body(RUN), script_error_then_fix(ambiguous, ambiguous))
    assert (result.calls, result.faults[-1]) == (
        [("run", {"cmd": before + end_marker})],
        ("marker-in-value", "reported"),
    )


def test_ambiguity_resumes_do_not_count_toward_max_resumes():
    builder = OutputBuilder("tiny")
    calls = [("run", {"cmd": f"{n} </parameter>"}) for n in range(4)]
    output = builder.build_output("", *calls)
    assert run_turn(builder.model, make_chat_body(RUN), script_error_then_fix(output, output)).calls == calls


def test_premature_call_end_marker_does_not_truncate_arguments():
    builder, call = OutputBuilder("kimi-k2.6"), ("run", {"cmd": "rm -r build", "dry_run": True})
    valid = builder.build_output("", call)
    result = run_turn(
        builder.model,
        make_chat_body(RUN),
        script_error_then_fix(valid.replace(', "dry', '<|tool_call_end|>, "dry'), valid),
    )
    assert result.calls == [call]


@pytest.mark.parametrize(
    "generated",
    [
        '{"name": "run", "arguments": {"cmd": "ls"}}',
        '[{"name": "run", "parameters": {"cmd": "ls"}}]',
        '[run(cmd="ls")]',
        '<tool_use>\n<name>run</name>\n<arg name="cmd">ls</arg>\n</tool_use>',
        '[TOOL_CALLS]run[ARGS]{"cmd": "ls"}',
    ],
)
def test_call_in_other_format_is_resumed_unconstrained_and_otherwise_returned_as_text(builder, generated):
    if "[TOOL_CALLS]" in generated and "[TOOL_CALLS]" in builder.model.vocabulary.special_token_ids:
        pytest.skip("with this format's own special token, the text is a malformed tool call")
    output = builder.build_output(generated)
    result = run_turn(
        builder.model, make_chat_body(RUN), script_error_then_fix(output, builder.build_output("", LS))
    )
    assert output.startswith(result.recorded_requests[1].text[len(result.recorded_requests[0].text) :])
    assert result.recorded_requests[1].job.rule is None
    if not builder.syntax.header:  # A resume keeps the content header, so this script cannot continue.
        assert (result.content, result.calls) == ("", [LS])
    for second_output in (output, builder.build_output("Another answer."), builder.build_output("")):
        result = run_turn(builder.model, make_chat_body(RUN), script_error_then_fix(output, second_output))
        assert result.message == (builder.get_expected_reasoning(), generated, [], "stop")


@pytest.mark.parametrize(
    ("answer", "is_reported"),
    [
        ('```json\n{"name": "run", "arguments": {"cmd": "ls"}}\n```', True),
        ('Send this:\n{"name": "run", "arguments": {"cmd": "ls"}}\nThat is all.', True),
        ('{"name": "run", "distance": 5}', True),
        ('{"name": "Ada", "arguments": []}', False),
        ("run it when you like", False),
        ("Use <function> and <parameter> tags, then run it.", False),
    ],
)
def test_content_resembling_tool_call_is_returned_as_text(builder, answer, is_reported):
    result = run_turn(builder.model, make_chat_body(RUN), builder.build_output(answer))
    assert (result.content, result.calls, len(result.recorded_requests)) == (answer, [], 1)
    assert result.faults == [("phantom-call", "reported")] * is_reported


@pytest.mark.parametrize("grammar", [True, False])
@pytest.mark.parametrize("fields", [{"tools": [RUN], "tool_choice": "none"}, {}], ids=["none", "no-tools"])
@pytest.mark.parametrize("name", [name for name in FORMS if name != "smollm2"])
def test_disallowed_tool_call_without_content_is_resumed_with_calls_suppressed(name, fields, grammar):
    builder = OutputBuilder(name)
    script = script_error_then_fix(builder.build_output("", LS), builder.build_output("No need."))
    result = run_turn(builder.model, make_chat_body(**fields), script, grammar=grammar)
    assert result.message == (builder.get_expected_reasoning(), "No need.", [], "stop")
    job, start_marker = (
        result.recorded_requests[1].job,
        encode_output_text(builder.model.vocabulary, builder.build_calls_text(LS)),
    )
    assert (job.rule is not None) == grammar
    assert grammar or job.sampler.logit_bias.keys() <= set(start_marker) | {
        *builder.model.vocabulary.special_token_ids.values()
    }
    assert grammar or name in ("kimi-k3", "deepseek-v4.1-flash") or job.sampler.logit_bias


@pytest.mark.parametrize("name", ["tiny", "qwen3", "kimi-k2.6", "glm-4.7"])
def test_call_markup_is_content_when_prompt_contains_marker_without_tools(name):
    builder = OutputBuilder(name)
    body = {
        "messages": [{"role": "user", "content": f"Write calls so: {builder.build_calls_text(('now', {}))}"}]
    }
    result = run_turn(builder.model, body, builder.build_output(builder.build_calls_text(LS)))
    assert (result.content, result.calls, result.faults) == (builder.build_calls_text(LS), [], [])


@pytest.mark.parametrize("foreign_id", [10_000_000, 2**70, -1])
def test_out_of_vocabulary_token_id_fails_with_engine_error(foreign_id):
    steps = [
        "Hm.</think><tool_call><function=run><parameter=cmd>rm -r build",
        foreign_id,
        "</parameter></function>",
    ]
    result = run_turn(get_model("tiny"), make_chat_body(RUN), [steps])
    assert (result.started, result.finish.failure.code) == ([], "engine_error")


def test_second_long_tool_call_streams_after_first_is_delivered(builder):
    if builder.one_call_only:
        pytest.skip("a call ends this format's turn")
    output = builder.build_output("", ("run", {"cmd": LONG}), ("run", {"cmd": LONG * 2}))
    result = run_turn(builder.model, make_chat_body(RUN), [[output[:-400], LENGTH]])
    assert (result.calls, len(result.started)) == ([("run", {"cmd": LONG})], 2)


@pytest.mark.parametrize("name", [*TAGGED, "qwen3", "minimax-m3"])
def test_long_string_keeps_streaming_after_unambiguous_marker(name):
    builder = OutputBuilder(name)
    text = f"{LONG}The tags are <b>, </b>, <think> and </> here.\n{LONG}"
    result = run_turn(
        builder.model,
        make_chat_body(RUN),
        [[builder.build_output("", ("run", {"cmd": text}))[:-400], LENGTH]],
    )
    assert len(result.started[0][1]) > len(text) - 400


@pytest.mark.parametrize(
    "rest", [{"dry_run": True}, {"note": 'say "hi"', "dry_run": True}, {"note": LONG[:9] * 40}]
)
@pytest.mark.parametrize("name", TAGGED)
def test_unclosed_quote_in_value_does_not_absorb_next_argument(name, rest):
    builder = OutputBuilder(name)
    end_marker = builder.syntax.call.arguments[0].close.strip()
    expected_call = ("run", {"cmd": f'echo the tag {end_marker} is one that ends a value, he said:"'} | rest)
    run = make_tool("run", ["cmd"], cmd="string", note="string", dry_run="boolean")
    result = run_turn(
        get_model(name),
        make_chat_body(run),
        script_error_then_fix(
            builder.build_output("", expected_call), builder.build_output("", expected_call)
        ),
    )
    assert result.calls == [expected_call]


@pytest.mark.parametrize("value", ["build/", "a <", "http://", "a </", "b >", "x=", "a <b"])
@pytest.mark.parametrize("name", TAGGED)
def test_value_ending_in_markup_character_is_preserved(name, value):
    builder, expected_call = (
        OutputBuilder(name),
        [("run", {"cmd": value, "dry_run": True}), ("run", {"cmd": value})],
    )
    output = builder.build_output("", *expected_call)
    result = run_turn(builder.model, make_chat_body(RUN), script_error_then_fix(output, output))
    assert result.calls == expected_call
    assert "<" in value or len(result.recorded_requests) == 1
