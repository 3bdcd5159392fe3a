"""Complete arguments are kept when the call's end marker is corrupted, and incomplete ones are not."""

import pytest

from tests.support.outputs import OutputBuilder
from tests.support.resume_scripts import script_error_then_fix
from tests.support.turns import make_chat_body, make_tool, run_turn

BODY = make_chat_body(make_tool("remove", ["path"], path="string", dry_run="boolean"), make_tool("now", []))
FIRST, SECOND = (("remove", {"path": path}) for path in ("a.txt", "Lakes of Finland"))
DRY_RUN = ("remove", {"path": "a.txt", "dry_run": True})
each_tagged_format = pytest.mark.parametrize(
    "name", ["tiny", "qwen3.5", "glm-4.7", "kimi-k3", "deepseek-v4.1-flash", "minimax-m2", "minimax-m3"]
)


def run_once(builder, output):
    return run_turn(builder.model, BODY, output, chunks=lambda: 7)


@each_tagged_format
@pytest.mark.parametrize("token", ["", "\n.getElement", "</tool_result>"])
def test_calls_are_delivered_without_resume_if_end_marker_is_replaced(name, token):
    builder = OutputBuilder(name, resume="off")
    output = builder.build_output("", FIRST, SECOND).replace(builder.syntax.call.close.strip(), token)
    result = run_once(builder, output)
    # If the output stops directly after a value, a further argument could have followed.
    is_last_call_complete = token or builder.syntax.section
    assert result.calls == ([FIRST, SECOND] if is_last_call_complete else [FIRST])
    assert ("brittle-parse", "repaired") in result.faults


@each_tagged_format
def test_call_is_not_delivered_if_turn_ends_inside_next_argument(name):
    builder = OutputBuilder(name, resume="off")
    output = builder.build_output("", DRY_RUN)
    for ending in ("dry", "dry_run", "true"):
        assert run_once(builder, output[: output.rindex(ending) + len(ending)]).calls == []


@each_tagged_format
def test_call_is_not_delivered_if_last_argument_lost_its_markers(name):
    builder = OutputBuilder(name, resume="off")
    argument = builder.build_arguments_text({"dry_run": True})
    output = builder.build_output("", DRY_RUN).replace(argument, "dry_run true")
    assert run_once(builder, output).calls == []


def test_call_is_not_delivered_if_turn_ends_after_quoted_end_marker():
    builder = OutputBuilder("tiny", resume="off")
    output = builder.build_output("", ("remove", {"path": 'END = "</parameter>"'}))
    assert run_once(builder, output[: output.rindex('"')]).calls == []


def test_json_call_is_not_delivered_if_absent_key_follows_arguments():
    builder = OutputBuilder("qwen3", resume="off")
    output = builder.build_output("", FIRST).replace("</tool_call>", "dry_run=true")
    assert run_once(builder, output).calls == []


@pytest.mark.parametrize(
    ("name", "value_end"), [("name-twice", '"}}'), ("keywords", "')"), ("glm-4.7", "</arg_value>")]
)
def test_resume_can_complete_value_whose_last_token_follows_its_end(name, value_end):
    builder = OutputBuilder(name)
    expected = builder.build_output("", FIRST)
    output = expected.replace(f".txt{value_end}", f"{value_end}.txt")
    assert run_turn(builder.model, BODY, script_error_then_fix(output, expected)).calls == [FIRST]


def test_call_id_is_not_delivered_as_argument_if_closing_brace_is_missing():
    builder = OutputBuilder("array")
    expected = builder.build_output("", ("now", {}), FIRST)
    script = script_error_then_fix(expected.replace("{},", "{"), expected)
    assert run_turn(builder.model, BODY, script).calls == [("now", {}), FIRST]
