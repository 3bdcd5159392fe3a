"""Tests that a resume keeps valid arguments, lets the model decline, and can reuse the first output."""

import pytest

from tests.support.outputs import FORMS, OutputBuilder
from tests.support.resume_scripts import script_error_then_fix
from tests.support.turns import make_chat_body, make_tool, run_turn
from tests.turn.chat.helpers import format_tool_call, run_chat_turn

BODY = make_chat_body(
    make_tool("read_file", ["path"], path="string", dry_run="boolean"), make_tool("fs__stat", path="string")
)
FIRST, SECOND = (("read_file", {"path": path}) for path in ("a.txt", "Boreal Forests of Canada"))
MISMATCH = ("read_file", {"dry_run": True})
each_format = pytest.mark.parametrize("name", ["tiny", "qwen3", "kimi-k2.6", "gpt-oss", "braced"])


def run_attempts(builder, first_output, second_output, body=BODY):
    return run_turn(
        builder.model, body, script_error_then_fix(first_output, second_output), chunks=lambda: 999
    )


@each_format
def test_schema_mismatch_is_resumed_unconstrained_and_forwarded_if_repeated(name):
    builder = OutputBuilder(name)
    output = builder.build_output("", MISMATCH)
    result = run_attempts(builder, output, output)
    assert result.calls == [MISMATCH]
    assert result.faults == [("bad-arguments", "resumed"), ("bad-arguments", "forwarded")]
    assert result.recorded_requests[1].job.rule is None
    assert "read_file" not in result.recorded_requests[1].text.removeprefix(result.recorded_requests[0].text)


@each_format
def test_model_may_answer_instead_of_repeating_invalid_call(name):
    builder = OutputBuilder(name)
    result = run_attempts(builder, builder.build_output("", MISMATCH), builder.build_output("Which file?"))
    assert result.message == (builder.get_expected_reasoning(), "Which file?", [], "stop")


@each_format
def test_schema_mismatch_is_forwarded_if_resume_generates_nothing(name):
    builder = OutputBuilder(name)
    assert run_turn(builder.model, BODY, [builder.build_output("Reading.", MISMATCH), ""]).calls == [MISMATCH]


def test_start_marker_without_call_does_not_force_one():
    builder = OutputBuilder("qwen3")
    result = run_attempts(builder, builder.build_output("Done.\n<tool_call>"), builder.build_output("Done."))
    assert result.message == (builder.get_expected_reasoning(), "Done.", [], "stop")


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize(
    ("generated_name", "expected_name"),
    [("ReadFile", "read_file"), ("read-file", "read_file"), ("stat", "fs__stat"), ("open", "open")],
)
def test_tool_name_is_repaired_if_exactly_one_declared_name_matches(name, generated_name, expected_name):
    builder = OutputBuilder(name)
    result = run_turn(
        builder.model, BODY, builder.build_output("", (generated_name, FIRST[1])), chunks=lambda: 999
    )
    assert result.calls == [(expected_name, FIRST[1])]


def test_tool_name_is_forwarded_if_two_declared_names_match():
    builder, body = OutputBuilder("qwen3"), make_chat_body(make_tool("read_file"), make_tool("readFile"))
    assert run_turn(builder.model, body, builder.build_output("", ("ReadFile", {}))).calls == [
        ("ReadFile", {})
    ]


@each_format
@pytest.mark.parametrize("key", ["dry", "colour"])
def test_undeclared_argument_is_forwarded_when_resume_is_off(name, key):
    builder, call = OutputBuilder(name, resume="off"), ("read_file", {"path": "a", key: "x"})
    result = run_turn(builder.model, BODY, builder.build_output("", call))
    assert result.calls == [call]
    assert result.faults == [("unknown-key", "forwarded")]


@pytest.mark.parametrize(
    ("markers", "damaged"),
    [
        ("</tool_call>\n<tool_call>\n", "scroll| "),
        ("</tool_call>\n<tool_call>\n", "<tool_call>\n<|fim_pad|>\n"),
        ("}\n</tool_call>\n<tool_call>\n{", ", "),
        ("<tool_call>\n", "<|fim_pad|>\n"),
    ],
)
def test_valid_calls_with_damaged_markers_are_not_sampled_again(markers, damaged):
    builder = OutputBuilder("qwen3")
    output = builder.build_output("", FIRST, SECOND).replace(markers, damaged, 1)
    assert run_turn(builder.model, BODY, [output, ""]).calls == [FIRST, SECOND]


def test_three_calls_in_one_envelope_are_all_delivered():
    builder = OutputBuilder("qwen3")
    output = builder.build_output("", FIRST, SECOND, FIRST).replace("}\n</tool_call>\n<tool_call>\n{", ", ")
    assert run_turn(builder.model, BODY, [output, ""]).calls == [FIRST, SECOND, FIRST]


def test_word_between_arguments_and_end_marker_is_not_dropped():
    builder = OutputBuilder("name-twice", resume="off")
    output = builder.build_output("", FIRST).replace('.txt"}}', '"}}.txt')
    assert run_turn(builder.model, BODY, output).calls == []


def test_repeated_loss_of_end_marker_never_merges_two_arguments():
    builder = OutputBuilder("tiny")
    output = builder.build_output("", ("read_file", {"path": "a", "dry_run": True})).replace(
        "</parameter>", "", 1
    )
    result = run_attempts(builder, output, output)
    assert result.calls == []
    assert result.finish.failure.code == "invalid_tool_call"


def test_indented_xml_in_value_is_not_split_into_arguments():
    builder = OutputBuilder("minimax-m2")
    call = ("read_file", {"path": '1</parameter>\n  <parameter name="b">2</parameter>\n</suite>'})
    output = builder.build_output("", call)
    assert run_attempts(builder, output, output).calls == [call]


def test_harmony_calls_separated_by_end_token_are_both_delivered():
    builder = OutputBuilder("gpt-oss")
    first_call = builder.build_output("", FIRST).replace("<|call|>", "<|end|><|start|>assistant")
    result = run_turn(builder.model, BODY, first_call + builder.build_calls_text(SECOND))
    assert result.calls == [FIRST, SECOND]


def test_repeated_start_marker_without_call_returns_content():
    builder = OutputBuilder("qwen3")
    output = builder.build_output("Done.\n<tool_call>")
    result = run_attempts(builder, output, output)
    assert result.message == (builder.get_expected_reasoning(), "Done.", [], "stop")
    assert result.faults == [("brittle-parse", "resumed"), ("brittle-parse", "withheld")]


def test_model_may_decline_long_invalid_call_that_has_not_started_to_stream():
    builder, long_call = OutputBuilder("qwen3"), ("fs__stat", {"text": "A line.\n" * 200})
    first_output = builder.build_output("", FIRST, FIRST, long_call)
    result = run_attempts(builder, first_output, builder.build_output("", FIRST, FIRST) + "\nWhich file?")
    assert result.recorded_requests[1].job.rule is None
    assert "fs__stat" not in result.recorded_requests[1].text.removeprefix(result.recorded_requests[0].text)


def test_schema_mismatch_is_not_forwarded_if_key_starts_with_delimiter():
    builder = OutputBuilder("kimi-k2.6")
    output = builder.build_output("", ("read_file", {"dry_run": True, ",path": "a"}))
    assert run_turn(builder.model, BODY, [output, ""]).calls == []


@pytest.mark.parametrize("content", ["", "First a copy"])
@pytest.mark.parametrize("header", ['read_file\n"path', 'read_file\npath{"', 'read\n_file{"path'])
def test_call_with_malformed_name_line_is_not_overtaken(header, content):
    builder = OutputBuilder("bare-name")
    expected = builder.build_output(content, FIRST, SECOND)
    script = script_error_then_fix(expected.replace('read_file\n{"path', header, 1), expected)
    result = run_turn(builder.model, BODY, script)
    assert result.content == content
    assert result.calls == [FIRST, SECOND]


def test_python_prompt_in_content_is_not_a_name_line():
    builder, content = OutputBuilder("bare-name"), "Try:\n>>> read_file\n>>>read\n```\n>>>read_file\nx\n```"
    result = run_turn(builder.model, BODY, builder.build_output(content))
    assert result.content == content
    assert len(result.recorded_requests) == 1


@pytest.mark.parametrize(
    ("arguments", "expected_path"),
    [('{path:"a, b: c"}', "a, b: c"), ('{"path": "a"}', "a"), ("{path:src/my file.py}", "src/my file.py")],
)
def test_braced_string_with_json_quotes_or_none_is_repaired(arguments, expected_path):
    builder = OutputBuilder("braced")
    result = run_turn(builder.model, BODY, builder.build_output("", ("read_file", arguments)))
    assert result.calls == [("read_file", {"path": expected_path})]
    assert result.faults == [("bad-json", "repaired")]


@pytest.mark.parametrize(
    "arguments", [r'{path:"a\nb"}', '{path:"a<|"|>}', "{path:a, b}", "{path:http://a}", '{path:"a "b" c"}']
)
def test_braced_string_with_several_readings_is_not_delivered(arguments):
    builder = OutputBuilder("braced", resume="off")
    assert run_turn(builder.model, BODY, builder.build_output("", ("read_file", arguments))).calls == []


def test_foreign_call_with_own_special_token_is_resumed_as_malformed_call():
    builder = OutputBuilder("array")
    output = builder.build_output('[TOOL_CALLS]read_file[ARGS]{"path": "a.txt"}')
    assert run_attempts(builder, output, builder.build_output("", FIRST)).calls == [FIRST]
    assert run_attempts(builder, output, builder.build_output("Which file?")).content == "Which file?"


@each_format
@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_original_call_is_forwarded_if_retry_is_still_invalid(name, tool_choice):
    builder = OutputBuilder(name)
    other_mismatch = ("read_file", {"dry_run": True, "key": "value"})
    outputs = [builder.build_output("", call) for call in (MISMATCH, other_mismatch)]
    result = run_attempts(builder, *outputs, body=BODY | {"tool_choice": tool_choice})
    assert result.calls == [MISMATCH]
    assert ("bad-arguments", "forwarded") in result.faults


def test_original_call_is_forwarded_if_retry_is_malformed():
    builder = OutputBuilder("qwen3")
    outputs = [builder.build_output("", call) for call in (MISMATCH, ("read_file", '{"path": a}'))]
    assert run_attempts(builder, *outputs).calls == [MISMATCH]


@pytest.mark.parametrize("call_count", [1, 2])
def test_original_calls_are_forwarded_if_chat_retry_is_still_invalid(call_count):
    calls = [("read_file", {"dry_run": value}) for value in (True, False)][:call_count]
    first_response = "\n".join(format_tool_call(name, **arguments) for name, arguments in calls)
    assert run_chat_turn(BODY, first_response, format_tool_call("read_file", key="value")).calls == calls


def test_string_described_as_json_is_forwarded_when_resume_is_off():
    builder, call = OutputBuilder("qwen3", resume="off"), ("check", {"text": '{"a": 1,}'})
    body = make_chat_body(make_tool("check", text={"type": "string", "description": "JSON string to check"}))
    assert run_turn(builder.model, body, builder.build_output("", call)).calls == [call]
