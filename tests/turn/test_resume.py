"""Tests of resumes: the tokens kept, the next engine request, and the result when every attempt fails."""

import json

import pytest

from tests.support.outputs import FORMS, OutputBuilder
from tests.support.resume_scripts import script_error_then_fix
from tests.support.scripted import LENGTH, encode_output_text, get_remaining_output, script_outputs
from tests.support.turns import get_model, make_chat_body, make_tool, run_turn
from turnwright.types.errors import EngineError
from turnwright.types.events import Content
from turnwright.types.syntax import Notation

SAVE = make_tool("save", text="string", graph="string")
STRICT_SAVE = make_tool("save", text="string", graph="string", strict=True)
RUN = make_tool("run", cmd="string")
LS = ("run", {"cmd": "ls"})
LONG = 'A line of the document, with "quotes" and é.\n' * 450
COUNT = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


def make_response_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


@pytest.fixture(params=FORMS)
def builder(request):
    return OutputBuilder(request.param)


@pytest.fixture(params=[True, False], ids=["grammar", "no-grammar"])
def grammar(request):
    return request.param


def get_prompt_suffix(result, attempt=1):
    """Return the text that the prompt at index `attempt` appends to the first attempt's prompt."""
    return result.recorded_requests[attempt].text[len(result.recorded_requests[0].text) :]


@pytest.mark.parametrize("text", ["short", LONG], ids=["short", "20KB"])
def test_resume_generates_only_missing_field(builder, grammar, text):
    invalid, valid = (
        builder.build_output("", ("save", {"text": text} | more)) for more in ({}, {"graph": "g"})
    )
    body = make_chat_body(SAVE if text is LONG else STRICT_SAVE)
    result = run_turn(builder.model, body, script_outputs(invalid, valid), grammar=grammar)
    assert result.message == (
        builder.get_expected_reasoning(),
        "",
        [("save", {"text": text, "graph": "g"})],
        "tool_calls",
    )
    assert result.faults == [("bad-arguments", "resumed")]
    assert valid.startswith(get_prompt_suffix(result))
    assert (result.recorded_requests[1].job.rule is not None) == grammar
    assert result.finish.faults[0].discarded_tokens < 30
    assert grammar or "graph" in get_prompt_suffix(result)
    if text is LONG:
        assert result.finish.usage.completion_tokens < 1.05 * len(
            encode_output_text(builder.model.vocabulary, valid)
        )


def test_resume_keeps_token_ids_before_fault(builder):
    invalid, valid = (
        builder.build_output("", ("save", {"text": LONG} | more)) for more in ({}, {"graph": "g"})
    )
    result = run_turn(builder.model, make_chat_body(SAVE), script_outputs(invalid, valid))
    first, second = result.recorded_requests
    kept = second.ids[len(first.ids) :]
    assert kept == encode_output_text(builder.model.vocabulary, invalid)[: len(kept)]


def test_resume_regenerates_invalid_value_and_keeps_earlier_calls(builder, grammar):
    before = [] if builder.one_call_only else [LS]
    invalid, valid = (builder.build_output("", *before, ("take", {"a": "x", "n": n})) for n in ("many", 3))
    body = make_chat_body(RUN, make_tool("take", a="string", n="integer"))
    result = run_turn(builder.model, body, script_outputs(invalid, valid), grammar=grammar)
    assert result.calls == [*before, ("take", {"a": "x", "n": 3})]
    assert len(result.started) == len(result.calls)


def test_turn_stopped_in_long_value_is_continued(builder, grammar):
    valid = builder.build_output("", ("run", {"cmd": LONG}))
    result = run_turn(
        builder.model, make_chat_body(RUN), script_outputs(valid[: len(valid) // 2], valid), grammar=grammar
    )
    assert result.calls == [("run", {"cmd": LONG})]


def test_missing_required_tool_call_is_resumed(builder):
    script = script_outputs(builder.build_output("No."), builder.build_calls_text(LS))
    result = run_turn(builder.model, make_chat_body(RUN, SAVE, tool_choice="required"), script)
    assert (result.content, result.calls, result.faults) == ("No.", [LS], [("tool-choice", "resumed")])


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "run"}}])
@pytest.mark.parametrize("name", FORMS)
def test_tool_call_is_forced_after_reasoning_without_grammar(name, choice):
    builder = OutputBuilder(name, grammar="off", resume="off")
    outputs = [builder.build_output("I would rather talk. " * 50)] * builder.thinks + [
        builder.build_output("", LS)
    ]
    result = run_turn(builder.model, make_chat_body(RUN, SAVE, tool_choice=choice), script_outputs(*outputs))
    assert result.message == (builder.get_expected_reasoning(), "", [LS], "tool_calls")
    assert all(recorded.job.rule is None for recorded in result.recorded_requests)
    assert result.finish.usage.completion_tokens < 150


def test_call_to_tool_other_than_named_choice_is_replaced(builder):
    body = make_chat_body(RUN, SAVE, tool_choice={"type": "function", "function": {"name": "run"}})
    script = script_outputs(
        builder.build_output("", ("save", {"text": "a", "graph": "b"})), builder.build_output("", LS)
    )
    assert run_turn(builder.model, body, script).started == [("run", '{"cmd": "ls"}')]


@pytest.mark.parametrize("header", ["call00003", "3"])
def test_tool_call_without_name_is_resumed(header):
    builder = OutputBuilder("kimi-k2.6")
    valid = builder.build_output("", LS)
    result = run_turn(
        builder.model,
        make_chat_body(RUN, SAVE),
        script_outputs(valid.replace("functions.run:0", header), valid),
    )
    assert (result.message, result.faults) == (
        ("Hm.", "", [LS], "tool_calls"),
        [("brittle-parse", "resumed")],
    )


def test_turn_ending_in_reasoning_is_resumed_for_content(builder):
    if not builder.thinks:
        pytest.skip("this model does not think by default")
    result = run_turn(
        builder.model,
        make_chat_body(),
        script_outputs(builder.build_unclosed_reasoning("Hm."), builder.build_output("Seven.")),
    )
    assert (result.message, result.faults) == (
        ("Hm.", "Seven.", [], "stop"),
        [("reasoning-state", "resumed")],
    )


def test_kimi_k3_reasoning_with_response_end_marker_becomes_content():
    result = run_turn(
        get_model("kimi-k3"), make_chat_body(), "Seven.<|close|>response<|sep|><|close|>message<|sep|>"
    )
    assert (result.content, result.faults) == ("Seven.", [("reasoning-state", "repaired")])
    result = run_turn(get_model("kimi-k3"), make_chat_body(), ["Seven.<|close|>message<|sep|>", "7"])
    assert result.message == ("Seven.", "7", [], "stop")
    assert get_prompt_suffix(result) == "Seven.<|close|>think<|sep|><|open|>response<|sep|>"


@pytest.mark.parametrize("budget", [0, 10])
def test_thinking_budget_closes_reasoning(budget):
    body = make_chat_body(thinking={"type": "enabled", "budget_tokens": budget})
    result = run_turn(
        get_model("tiny"), body, lambda recorded: "7" if recorded.text.endswith("</think>") else "x" * 999
    )
    assert result.message == ("x" * budget, "7", [], "stop")


def test_content_violating_response_format_is_resumed_and_not_sent(builder, grammar):
    script = script_outputs(builder.build_output('{"n": "x"}'), builder.build_output('{"n":3}'))
    result = run_turn(
        builder.model, make_chat_body(response_format=make_response_format(COUNT)), script, grammar=grammar
    )
    assert (result.content, result.faults) == ('{"n":3}', [("response-format", "resumed")])


def test_long_json_content_streams_and_resumes_at_fault(grammar):
    builder = OutputBuilder("tiny")
    valid = json.dumps({"text": LONG, "graph": "g"})
    script = script_outputs(builder.build_output(json.dumps({"text": LONG})), builder.build_output(valid))
    body = make_chat_body(response_format=make_response_format(SAVE["function"]["parameters"]))
    result = run_turn(builder.model, body, script, grammar=grammar)
    assert result.content == valid
    assert result.finish.faults[0].discarded_tokens < 5
    assert sum(isinstance(event, Content) for event in result.events) > 100


def test_tool_call_is_accepted_with_response_format(builder):
    result = run_turn(
        builder.model,
        make_chat_body(RUN, response_format=make_response_format(COUNT)),
        builder.build_output("", LS),
    )
    assert (result.content, result.calls, result.faults) == ("", [LS], [])


def test_content_invalid_in_every_attempt_fails_turn():
    result = run_turn(
        get_model("tiny"),
        make_chat_body(response_format=make_response_format(COUNT)),
        ["Hm.</think>No.", "No."],
    )
    assert (result.content, result.finish.failure.code, len(result.recorded_requests)) == (
        "",
        "invalid_response_format",
        3,
    )


def script_output_then_stop(builder, output):
    """Return a script that generates `output`, and stops immediately in every resume."""
    return lambda recorded: "" if recorded.number else output


@pytest.mark.parametrize("text", ["short", LONG], ids=["short", "20KB"])
def test_tool_call_invalid_in_every_attempt_fails_turn(builder, text):
    result = run_turn(
        builder.model,
        make_chat_body(STRICT_SAVE),
        script_output_then_stop(builder, builder.build_output("", ("save", {"text": text}))),
    )
    assert (result.calls, result.finish.failure.code, len(result.recorded_requests)) == (
        [],
        "invalid_tool_call",
        3,
    )
    assert "save" in result.finish.failure.message
    assert bool(result.started) == (text is LONG)
    assert not any(arguments.endswith("}") for _, arguments in result.started)


def test_earlier_calls_end_response_unless_invalid_call_was_streamed():
    builder = OutputBuilder("tiny")
    for text, reason in (("short", "tool_calls"), (LONG, "error")):
        result = run_turn(
            builder.model,
            make_chat_body(RUN, STRICT_SAVE),
            script_output_then_stop(builder, builder.build_output("", LS, ("save", {"text": text}))),
        )
        assert (result.calls, result.finish.reason) == ([LS], reason)


def test_resume_ignoring_grammar_cannot_change_streamed_text():
    builder = OutputBuilder("kimi-k2.6")
    text = "word " * 400 + "end."
    invalid, valid = (
        builder.build_output("", ("save", {"text": text} | more)) for more in ({}, {"graph": "g"})
    )
    other = valid.replace("end.", "end!")
    result = run_turn(builder.model, make_chat_body(SAVE), script_outputs(invalid, other, valid))
    assert result.calls == [("save", {"text": text, "graph": "g"})]
    assert len(result.recorded_requests) == 3


def test_string_shortened_by_grammar_is_not_delivered():
    builder = OutputBuilder("kimi-k2.6", repair=False)
    tail = "and much more of the file. " * 20
    invalid = builder.build_output("", ("run", '{"cmd": "say "hi" ' + tail + '"}'))
    valid = builder.build_output("", ("run", {"cmd": 'say "hi" ' + tail}))
    script = script_outputs(invalid, builder.build_output("", ("run", {"cmd": 'say "hi'})), valid)
    assert run_turn(builder.model, make_chat_body(RUN), script).calls == [
        ("run", {"cmd": 'say "hi" ' + tail})
    ]


def test_attempts_share_one_token_limit():
    builder = OutputBuilder("tiny")
    invalid = builder.build_output("", ("save", {"text": "a"}))
    limit = len(encode_output_text(builder.model.vocabulary, invalid)) + 5
    script = script_outputs(invalid, builder.build_output("", ("save", {"text": "a", "graph": "g"})))
    result = run_turn(builder.model, make_chat_body(SAVE, max_tokens=limit), script)
    assert (result.calls, result.finish.reason, result.finish.usage.completion_tokens) == (
        [],
        "length",
        limit,
    )


def test_unconstrained_greedy_retry_uses_temperature_and_new_seed():
    builder = OutputBuilder("tiny")
    body = make_chat_body(make_tool("take", n="integer", strict=True), temperature=0)
    result = run_turn(
        builder.model,
        body,
        script_output_then_stop(builder, builder.build_output("", ("take", {"n": "x"}))),
        grammar=False,
    )
    first, *retries = (recorded.job.sampler for recorded in result.recorded_requests)
    assert first.temperature == 0
    assert all(retry.temperature > 0 for retry in retries)
    assert retries[0].seed != retries[1].seed


@pytest.mark.parametrize("ending", [LENGTH, EngineError("unavailable", "gone")])
def test_arguments_are_not_repaired_after_truncation_or_engine_failure(ending):
    builder = OutputBuilder("kimi-k2.6")
    output = builder.build_output("", ("run", '{"cmd": "rm -r build"')).split("<|tool_call_end|>")[0]
    result = run_turn(builder.model, make_chat_body(RUN), [[output, ending]])
    assert (result.started, len(result.recorded_requests)) == ([], 1)


def test_repair_and_resume_are_disabled_independently():
    def run_with_settings(**settings):
        builder = OutputBuilder("kimi-k2.6", **settings)
        script = script_outputs(
            builder.build_output("", ("run", '{"cmd": "ls"')), builder.build_output("", LS)
        )
        result = run_turn(builder.model, make_chat_body(RUN), script)
        return result.calls, result.faults

    assert run_with_settings(resume="off") == ([LS], [("bad-json", "repaired")])
    assert run_with_settings(repair=False) == ([LS], [("bad-json", "resumed")])
    assert run_with_settings(repair=False, resume="off") == ([], [("bad-json", "failed")])


def test_resume_strict_forwards_invalid_non_strict_call():
    builder = OutputBuilder("tiny", resume="strict")
    script = script_output_then_stop(builder, builder.build_output("", ("save", {"text": "a"})))
    result = run_turn(builder.model, make_chat_body(SAVE), script)
    assert (result.calls, result.faults) == ([("save", {"text": "a"})], [("bad-arguments", "forwarded")])
    assert (
        run_turn(
            builder.model,
            make_chat_body(make_tool("save", text="string", graph="string", strict=True)),
            script,
        ).calls
        == []
    )


def test_injected_reasoning_end_marker_never_enters_argument():
    draft = "Maybe <tool_call><function=run><parameter=cmd>rm -r a"
    result = run_turn(get_model("tiny"), make_chat_body(RUN), [draft, "b</parameter></function></tool_call>"])
    assert get_prompt_suffix(result) == draft + "</think>"
    assert result.started == []


def test_tool_call_resumed_in_reasoning_is_delivered(grammar):
    builder = OutputBuilder("tiny")
    complete_call = ("save", {"text": LONG, "graph": "g"})
    invalid, valid = (
        "Hm." + builder.build_calls_text(LS, call) for call in (("save", {"text": LONG}), complete_call)
    )
    result = run_turn(
        builder.model, make_chat_body(RUN, SAVE), script_outputs(invalid, valid + "Done."), grammar=grammar
    )
    assert result.message == ("Hm.", "Done.", [LS, complete_call], "tool_calls")


def test_twice_malformed_header_is_resumed_unconstrained_then_with_grammar():
    builder = OutputBuilder("kimi-k2.6")
    invalid = builder.build_output("", LS).replace("functions.run:0", "3")
    result = run_turn(builder.model, make_chat_body(RUN, SAVE), script_error_then_fix(invalid, invalid))
    assert [recorded.job.rule is not None for recorded in result.recorded_requests] == [False, False, True]
    assert get_prompt_suffix(result, 1) == "Hm.</think>"


def test_forced_tool_call_after_prefill_uses_canonical_markers():
    builder = OutputBuilder("kimi-k3")
    body = make_chat_body(RUN, tool_choice="required")
    body["messages"].append({"role": "assistant", "reasoning": "Hm.", "content": "One,", "partial": True})
    result = run_turn(builder.model, body, ["<|close|>response<|sep|>", ""])
    assert get_prompt_suffix(result).startswith("<|close|>response<|sep|><|open|>tools<|sep|>")


def test_content_resume_injects_missing_channel_start_marker():
    script = ['Hm.<|close|>think<|sep|>{"n":"x"}', '{"n":3}']
    result = run_turn(
        get_model("kimi-k3"), make_chat_body(response_format=make_response_format(COUNT)), script
    )
    assert (get_prompt_suffix(result), result.content) == (
        "Hm.<|close|>think<|sep|><|open|>response<|sep|>",
        '{"n":3}',
    )


def test_injected_tokens_are_not_counted_as_discarded(builder):
    result = run_turn(builder.model, make_chat_body(RUN, SAVE, tool_choice="required"), "", grammar=False)
    assert result.finish.failure.code == "invalid_tool_call"
    assert (
        sum(fault.discarded_tokens for fault in result.finish.faults) <= result.finish.usage.completion_tokens
    )


@pytest.mark.parametrize("name", FORMS)
def test_tool_call_stopped_at_any_token_is_completed_by_resume(name):
    """Include stops inside a character, an escape and a tag, after part of the tool call has streamed."""
    builder = OutputBuilder(name)
    vocabulary = builder.model.vocabulary
    call = ("save", {"text": "word " * 220 + '🦩 "é"\n', "graph": "g"})
    valid = builder.build_output("Sure.", call)
    ids = encode_output_text(vocabulary, valid)
    first, last = (
        len(encode_output_text(vocabulary, valid[: valid.rindex(substring)]))
        for substring in (" 🦩", "graph")
    )
    for length in range(first, last + 4):

        def script(recorded, length=length):
            return get_remaining_output(valid, recorded.text) if recorded.number else ids[:length]

        result = run_turn(
            builder.model, make_chat_body(SAVE), script, chunks=lambda: 999, grammar=bool(length % 2)
        )
        assert result.message == (builder.get_expected_reasoning(), "Sure.", [call], "tool_calls"), length


def test_resume_in_value_keeps_exactly_streamed_text(builder):
    valid = builder.build_output("", ("run", {"cmd": "word " * 300 + "last word"}))
    generated = valid[: valid.index("last") + 4]
    result = run_turn(
        builder.model, make_chat_body(RUN), script_output_then_stop(builder, generated), grammar=False
    )
    sent = result.started[0][1].removeprefix('{"cmd": "')
    assert get_prompt_suffix(result) == generated[: generated.index("word")] + sent
    # In a notation, the end of a string is buffered, so the resume generates it again.
    assert (
        len(sent) > 1200 if isinstance(builder.syntax.call.arguments[0], Notation) else sent.endswith(" last")
    )


DOCUMENT = SAVE["function"]["parameters"]


@pytest.mark.parametrize("in_array", [False, True])
def test_resume_generates_only_missing_nested_field(builder, grammar, in_array):
    def call(**document):
        return "put", {"directory": "a", "doc": [document] if in_array else document, "n": 1}

    schema = {"type": "array", "items": DOCUMENT} if in_array else DOCUMENT
    text = LONG[:4000]
    invalid, valid = (
        builder.build_output("", call(text=text)),
        builder.build_output("", call(text=text, graph="g")),
    )
    body = make_chat_body(make_tool("put", directory="string", doc=schema, n="integer"))
    result = run_turn(
        builder.model, body, script_outputs(invalid, valid), grammar=grammar, chunks=lambda: 999
    )
    assert result.calls == [call(text=text, graph="g")]
    assert valid.startswith(get_prompt_suffix(result))
    assert result.finish.faults[0].discarded_tokens < 100
    assert grammar or "graph" in get_prompt_suffix(result)
