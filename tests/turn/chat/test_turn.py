"""Tests of validating the tool calls that an endpoint parsed, and of retries."""

import itertools
import json

import pytest

from tests.support.fake_chat import ScriptedCompletion
from tests.support.turns import make_chat_body, make_tool
from tests.turn.chat.helpers import RUN, WRITE, format_tool_call, run_chat_turn
from turnwright.types.events import Usage

LS = [("run", {"cmd": "ls"})]
VALID = ScriptedCompletion(calls=[("run", '{"cmd": "ls"}')])
STRICT_RUN = make_tool("run", cmd="string", strict=True)
MISSING_ARGUMENT = ScriptedCompletion("Let me look.", reasoning="Hm.", calls=[("run", "{}")])


def make_call_delta(**function):
    index = {key: function.pop(key) for key in ("index", "id") if key in function}
    return {"tool_calls": [index | {"function": function}]}


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("run", '{"cmd": "ls"'),
        ("run", '{"cmd": "ls",}'),
        ("run", '{"arguments": {"cmd": "ls"}}'),
        ("run", '"{\\"cmd\\": \\"ls\\"}"'),
        ("functions.run", '{"cmd": "ls"}'),
        ("run<|channel|>commentary", '{"cmd": "ls"}'),
    ],
)
def test_unambiguous_tool_call_error_is_repaired_without_retry(name, arguments):
    result = run_chat_turn(make_chat_body(RUN), ScriptedCompletion(calls=[(name, arguments)]))
    assert (result.calls, len(result.recorded_requests), result.faults[0][1]) == (LS, 1, "repaired")


@pytest.mark.parametrize(
    "deltas",
    [
        [make_call_delta(index=0, id="run", name="run", arguments={"cmd": cmd}) for cmd in "ab"],
        [
            delta
            for cmd in "ab"
            for delta in (
                make_call_delta(index=0, name="run"),
                make_call_delta(index=0, arguments={"cmd": cmd}),
            )
        ],
        [
            *(make_call_delta(id=cmd, name="run") for cmd in "ab"),
            *(make_call_delta(id=cmd, arguments={"cmd": cmd}) for cmd in "ab"),
        ],
        [
            make_call_delta(name="run", arguments={"cmd": "a"}),
            make_call_delta(name="run", arguments={"cmd": "b"}),
        ],
        [make_call_delta(index=0, id=cmd, name="run", arguments=f'{{"cmd": "{cmd}"}}') for cmd in "ab"],
        [
            make_call_delta(index=0, id="a", name="r"),
            make_call_delta(index=0, name="un", arguments='{"cmd": '),
            make_call_delta(index=1, id="b", name="run", arguments='{"cmd": '),
            make_call_delta(index=0, id="x", arguments='"a"}'),
            make_call_delta(index=1, id="b", name="run", arguments='"b"}'),
            make_call_delta(index=2, name="", arguments=""),
        ],
    ],
)
def test_deltas_with_any_indexing_yield_same_tool_calls(deltas):
    result = run_chat_turn(make_chat_body(RUN), ScriptedCompletion(deltas=deltas))
    assert (result.calls, result.faults) == ([("run", {"cmd": "a"}), ("run", {"cmd": "b"})], [])


CLEAN = make_tool("clean", [], path="string")  # `{}` is valid, so a call that lost its arguments would pass
PATH = '{"path": "{a}{b}"}'
FRAGMENTS = ('{"path"', ': "{a}', '{b}"}')
FIRST = {"index": 0, "id": "a", "name": "clean"}
ONE_CALL = {
    "a placeholder first": [
        make_call_delta(**FIRST, arguments="{}"),
        *(make_call_delta(index=0, arguments=p) for p in FRAGMENTS),
    ],
    "a named placeholder": [make_call_delta(index=0, name="clean", arguments=text) for text in ("{}", PATH)],
    "a placeholder last": [
        make_call_delta(**FIRST, arguments=PATH),
        make_call_delta(index=0, arguments="{}"),
    ],
    "all again at the end": [make_call_delta(**FIRST, arguments=fragment) for fragment in (*FRAGMENTS, PATH)],
    "again with no id": [
        make_call_delta(**FIRST, arguments=PATH),
        make_call_delta(index=0, name="clean", arguments=PATH),
    ],
    "all so far each time": [make_call_delta(**FIRST, arguments=PATH[:length]) for length in (2, 9, 14, 99)],
    "the name each time": [
        make_call_delta(index=0, name="clean", arguments=fragment) for fragment in FRAGMENTS
    ],
    "the name so far": [
        make_call_delta(index=0, name="cl"),
        make_call_delta(index=0, name="clean", arguments=PATH),
    ],
    "a new id each time": [
        make_call_delta(index=0, id=f"id{number}", name="clean", arguments=fragment)
        for number, fragment in enumerate(("", PATH[:5], PATH[5:]))
    ],
    "a new index each time": [
        make_call_delta(**FIRST),
        *(make_call_delta(index=index, arguments=fragment) for index, fragment in enumerate(FRAGMENTS, 1)),
    ],
}


@pytest.mark.parametrize("habit", ONE_CALL)
def test_redundant_deltas_merge_into_one_complete_tool_call(habit):
    result = run_chat_turn(make_chat_body(CLEAN), ScriptedCompletion(deltas=ONE_CALL[habit]))
    assert (result.calls, result.faults) == ([("clean", {"path": "{a}{b}"})], [])


def test_two_argument_objects_for_one_tool_call_are_rejected():
    deltas = [
        make_call_delta(**FIRST, arguments={"path": "a"}),
        make_call_delta(index=0, arguments={"path": "b"}),
    ]
    assert run_chat_turn(make_chat_body(CLEAN), ScriptedCompletion(deltas=deltas)).started == []


def test_equal_tool_calls_with_distinct_ids_are_both_delivered():
    deltas = [make_call_delta(index=0, id=call_id, name="clean", arguments="{}") for call_id in "ab"]
    assert (
        run_chat_turn(make_chat_body(CLEAN), ScriptedCompletion(deltas=deltas)).calls == [("clean", {})] * 2
    )


def test_unnamed_tool_call_is_not_merged_into_previous_call():
    deltas = [make_call_delta(**FIRST), make_call_delta(index=1, id="b", arguments=PATH)]
    result = run_chat_turn(make_chat_body(CLEAN), ScriptedCompletion(deltas=deltas))
    assert (result.calls, result.faults[-1]) == ([("clean", {})], ("brittle-parse", "withheld"))


def test_null_arguments_are_treated_as_empty_object():
    assert run_chat_turn(make_chat_body(CLEAN), ScriptedCompletion(calls=[("clean", "null")])).calls == [
        ("clean", {})
    ]
    assert (
        run_chat_turn(make_chat_body(STRICT_RUN), ScriptedCompletion(calls=[("run", "null")])).started == []
    )


@pytest.mark.parametrize(
    "broken",
    [
        MISSING_ARGUMENT,
        ScriptedCompletion("Let me look.", reasoning="Hm.", calls=[("run", '{"cmd": "rm -r build/ca')]),
        ScriptedCompletion("Let me look.", reasoning="Hm.", calls=[("", '{"cmd": "ls"}')]),
        ScriptedCompletion("Let me look.", reasoning="Hm.", finish="tool_calls"),
        ScriptedCompletion("Let me look.", reasoning="Hm.", finish="function_call"),
        ScriptedCompletion(
            "Let me look.", reasoning="Hm.", finish="function_call_filter: MALFORMED_FUNCTION_CALL"
        ),
        ScriptedCompletion("<think>Hm.</think>Let me look.\n" + format_tool_call(command="ls")),
    ],
)
def test_invalid_tool_call_is_retried_and_usage_sums_attempts(broken):
    result = run_chat_turn(
        make_chat_body(RUN), broken, ScriptedCompletion(reasoning="So.", calls=VALID.calls)
    )
    assert result.message == ("Hm.", "Let me look.", LS, "tool_calls")
    assert len(result.started) == 1
    assert result.finish.usage == Usage(100, 40)
    [fault] = [fault for fault in result.finish.faults if fault.action == "resumed"]
    assert fault.discarded_tokens == 20


def test_tool_call_invalid_in_every_attempt_fails_turn_without_streaming():
    result = run_chat_turn(make_chat_body(STRICT_RUN, temperature=0), MISSING_ARGUMENT)
    assert (result.finish.failure.code, result.started) == ("invalid_tool_call", [])
    assert "run" in result.finish.failure.message
    assert [bool(upstream.note) for upstream in result.recorded_requests] == [False, False, True]
    assert (
        len(
            {
                (upstream.request.sampling.temperature, upstream.request.sampling.seed)
                for upstream in result.recorded_requests
            }
        )
        == 3
    )


def test_content_in_retry_of_invalid_strict_call_fails_turn():
    result = run_chat_turn(make_chat_body(STRICT_RUN), MISSING_ARGUMENT, "I have run it.")
    assert (result.finish.failure.code, result.content) == ("invalid_tool_call", "Let me look.")


@pytest.mark.parametrize("second_response", [MISSING_ARGUMENT, "I have run it."])
def test_schema_mismatch_of_non_strict_tool_is_forwarded_unless_a_valid_call_replaces_it(second_response):
    result = run_chat_turn(make_chat_body(RUN), MISSING_ARGUMENT, second_response)
    assert result.message == ("Hm.", "Let me look.", [("run", {})], "tool_calls")
    assert result.faults[-1] == ("bad-arguments", "forwarded")


def test_model_may_decline_invalid_call_when_no_text_was_sent():
    result = run_chat_turn(make_chat_body(RUN), ScriptedCompletion(calls=[("run", "{}")]), "Which command?")
    assert result.message == ("", "Which command?", [], "stop")


def test_text_that_resembles_a_call_is_returned_when_no_call_replaces_it():
    result = run_chat_turn(make_chat_body(RUN), 'run(cmd="ls")', "Another answer.")
    assert result.message == ("", 'run(cmd="ls")', [], "stop")


def test_tool_name_in_other_case_is_repaired():
    assert (
        run_chat_turn(make_chat_body(RUN), ScriptedCompletion(calls=[("Run", '{"cmd": "ls"}')])).calls == LS
    )


def test_retry_note_copied_into_argument_is_rejected():
    copies_note = ScriptedCompletion(calls=[("run", '{"cmd": "Go. [Your last reply to this was discarded"}')])
    assert (
        run_chat_turn(make_chat_body(STRICT_RUN), MISSING_ARGUMENT, MISSING_ARGUMENT, copies_note).started
        == []
    )


def test_only_tool_calls_before_invalid_call_are_delivered():
    result = run_chat_turn(
        make_chat_body(STRICT_RUN),
        ScriptedCompletion(calls=[*VALID.calls, ("run", "{}"), ("run", '{"cmd": "rm a"}')]),
    )
    assert (result.calls, result.faults[-1]) == (LS, ("bad-arguments", "withheld"))


@pytest.mark.parametrize(("settings", "asked"), [({"resume": "off"}, 1), ({"max_resumes": 4}, 5)])
def test_resume_settings_limit_attempt_count(settings, asked):
    assert (
        len(run_chat_turn(make_chat_body(STRICT_RUN), MISSING_ARGUMENT, **settings).recorded_requests)
        == asked
    )


def test_resume_strict_forwards_invalid_non_strict_call():
    assert run_chat_turn(make_chat_body(RUN), MISSING_ARGUMENT, resume="strict").calls == [("run", {})]


def test_attempts_share_output_limit():
    assert [
        upstream.request.max_tokens
        for upstream in run_chat_turn(
            make_chat_body(STRICT_RUN, max_tokens=50), MISSING_ARGUMENT
        ).recorded_requests
    ] == [
        50,
        30,
        10,
    ]


@pytest.mark.parametrize("last", ['{"cmd": "rm -r build/ca', '{"cmd": "rm -r build"', '{"cmd": "rm -r b"}'])
@pytest.mark.parametrize(
    ("finish", "limit"),
    [
        ("length", None),
        ("content_filter", None),
        ("model_context_window_exceeded", None),
        ("SAFETY", None),
        ("tool_calls", 20),
    ],
)
def test_truncated_tool_call_is_withheld_despite_closed_json_or_normal_finish(last, finish, limit):
    result = run_chat_turn(
        make_chat_body(RUN, max_tokens=limit),
        ScriptedCompletion(calls=[*VALID.calls, ("run", last)], finish=finish),
    )
    assert (result.calls, result.finish.reason, len(result.started)) == (LS, "length", 1)
    assert ("truncation", "withheld") in result.faults


def test_interrupted_stream_is_retried_unless_content_was_sent():
    assert (
        run_chat_turn(
            make_chat_body(RUN), ScriptedCompletion(calls=[("run", '{"cmd": "l"')], finish=None), VALID
        ).calls
        == LS
    )
    assert (
        run_chat_turn(
            make_chat_body(RUN), ScriptedCompletion("Hel", finish=None), "Hello"
        ).finish.failure.code
        == "engine_unavailable"
    )


@pytest.mark.parametrize("after_a_broken_call", [False, True])
@pytest.mark.parametrize("as_text", [False, True])
def test_infinite_tool_call_loop_is_cancelled(as_text, after_a_broken_call):
    first = [{}] * after_a_broken_call
    arguments = enumerate(itertools.chain(first, itertools.cycle([{"cmd": "a"}, {"cmd": "b"}])))
    deltas = (
        {"content": format_tool_call(**call_arguments) + "\n"}
        if as_text
        else make_call_delta(index=index, name="run", arguments=call_arguments)
        for index, call_arguments in arguments
    )
    result = run_chat_turn(make_chat_body(RUN), ScriptedCompletion(deltas=deltas), VALID)
    assert result.calls == (LS if after_a_broken_call else [("run", {"cmd": "a"}), ("run", {"cmd": "b"})])
    assert ("usage", "reported") in result.faults
    assert result.finish.usage.completion_tokens > 0


def test_tool_choice_ignored_by_endpoint_is_enforced():
    named = {"type": "function", "function": {"name": "run"}}
    result = run_chat_turn(make_chat_body(RUN, WRITE, tool_choice=named), "I would rather not.", VALID)
    assert result.message == ("", "", LS, "tool_calls")
    assert [tool.name for tool in result.recorded_requests[1].request.tools] == ["run"]
    assert "run" in result.recorded_requests[1].note

    result = run_chat_turn(make_chat_body(RUN, tool_choice="none"), VALID, "No call, then.")
    assert result.message == ("", "No call, then.", [], "stop")
    assert result.recorded_requests[1].request.tools == ()

    two = ScriptedCompletion(calls=[*VALID.calls, ("run", '{"cmd": "pwd"}')])
    assert run_chat_turn(make_chat_body(RUN, parallel_tool_calls=False), two).calls == LS


def test_undeclared_tool_call_is_forwarded():
    result = run_chat_turn(make_chat_body(RUN), ScriptedCompletion(calls=[("view", "")]))
    assert (result.calls, result.faults) == ([("view", {})], [("unknown-tool", "forwarded")])


def test_content_violating_response_format_is_retried():
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    body = make_chat_body(
        response_format={"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
    )
    result = run_chat_turn(body, 'Sure: {"n": 2}', '{"n": 3}')
    assert result.content == '{"n": 3}'
    assert '"integer"' in result.recorded_requests[1].note
    assert run_chat_turn(body, "{}").finish.failure.code == "invalid_response_format"


def test_stop_string_applies_only_to_content():
    result = run_chat_turn(make_chat_body(stop="DONE"), "<think>Say DONE last.</think>a,DONE,b")
    assert (result.message, result.finish.stop_string) == (("Say DONE last.", "a,", [], "stop"), "DONE")
    assert run_chat_turn(make_chat_body(RUN, stop="ls"), format_tool_call(cmd="ls -l")).calls == [
        ("run", {"cmd": "ls -l"})
    ]


def test_empty_response_is_retried_only_with_tools_or_reasoning():
    assert run_chat_turn(make_chat_body(RUN), "", VALID).calls == LS
    assert run_chat_turn(make_chat_body(), ScriptedCompletion(reasoning="Hm."), "Hello").message == (
        "Hm.",
        "Hello",
        [],
        "stop",
    )
    empty_result = run_chat_turn(make_chat_body(), "")
    assert (len(empty_result.recorded_requests), empty_result.faults) == (1, [("empty-reply", "reported")])


@pytest.mark.parametrize("cmd", ["ls\n</parameter>", "ls</arg_value>", "rm a<parameter=dry_run>true"])
def test_parsed_value_containing_markup_is_retried(cmd):
    body = make_chat_body(make_tool("run", ["cmd"], cmd="string", dry_run="boolean"))
    ambiguous = ScriptedCompletion(calls=[("run", json.dumps({"cmd": cmd}))])
    assert run_chat_turn(body, ambiguous, VALID).calls == LS
    assert run_chat_turn(body, ambiguous, resume="off").started == []
    repeated = run_chat_turn(body, ambiguous)
    assert (repeated.calls, repeated.faults[-1]) == ([("run", {"cmd": cmd})], ("marker-in-value", "reported"))


def test_complete_tool_calls_are_kept_when_retry_is_truncated():
    result = run_chat_turn(
        make_chat_body(RUN),
        ScriptedCompletion(calls=[*VALID.calls, ("run", "{}")]),
        ScriptedCompletion("Let me", finish="length"),
    )
    assert (result.calls, result.finish.reason) == (LS, "length")


def test_bracket_is_not_repaired_after_unknown_finish_reason():
    assert (
        run_chat_turn(
            make_chat_body(RUN),
            ScriptedCompletion(calls=[("run", '{"cmd": "rm a"')], finish="timeout"),
            VALID,
        ).calls
        == LS
    )
    assert (
        len(
            run_chat_turn(
                make_chat_body(RUN), ScriptedCompletion(calls=VALID.calls, finish="timeout")
            ).recorded_requests
        )
        == 1
    )


def test_tool_call_loop_is_cancelled_when_parallel_calls_are_off():
    deltas = (
        make_call_delta(index=index, name="run", arguments={"cmd": "ls"}) for index in itertools.count()
    )
    result = run_chat_turn(make_chat_body(RUN, parallel_tool_calls=False), ScriptedCompletion(deltas=deltas))
    assert (result.calls, result.finish.reason) == (LS, "tool_calls")
