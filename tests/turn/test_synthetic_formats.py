"""Tests of formats that only a `Syntax` describes: argument notations, tool call lists and call ids."""

import pytest

from tests.support import conversations
from tests.support.outputs import OutputBuilder
from tests.support.resume_scripts import script_error_then_fix
from tests.support.scripted import LENGTH
from tests.support.synthetic_syntaxes import SYNTHETIC_SYNTAXES
from tests.support.turns import get_model, make_chat_body, make_tool, run_turn
from turnwright.protocol.chat_completions import read_request
from turnwright.types.events import CallStart

BODY = make_chat_body(
    make_tool("run", ["cmd"], cmd="string", dry_run="boolean"),
    make_tool("put", [], value={}),
    make_tool("now"),
)
LS = ("run", {"cmd": "ls"})
LONG = "A line of the file. " * 80
each_format = pytest.mark.parametrize("name", SYNTHETIC_SYNTAXES)


@each_format
def test_history_tool_calls_round_trip_through_renderer_and_parser(name):
    builder = OutputBuilder(name)
    value = {"a b": [1, -2.5e-07, True, None, {}, []], "x:y": 'it\'s "é🦩" \\n\n\t\0', "": ""}
    calls = [("put", {"value": value}), ("now", {}), LS]
    history_calls = [conversations.make_tool_call(str(number), *call) for number, call in enumerate(calls)]
    history = [
        *BODY["messages"],
        conversations.make_assistant_message("", "", history_calls),
        *(conversations.make_tool_result(call["id"]) for call in history_calls),
    ]
    prompt = builder.model.encode_prompt(read_request(BODY | {"messages": history}))
    assert builder.build_calls_text(*calls) in builder.model.vocabulary.decode(prompt.ids.tolist())
    result = run_turn(builder.model, BODY, builder.build_output("On it.", *calls))
    assert (result.message, result.faults) == (("Hm.", "On it.", calls, "tool_calls"), [])


@each_format
def test_argument_resembling_tool_call_list_is_preserved(name):
    steps = [{"name": "run", "arguments": {"cmd": "a"}, "id": "1"}, {"name": "now", "arguments": {}}]
    value = [*steps, {"run": {"cmd": "a"}}, {"now": {}}, "f(a), g(b)]", [{"id": "2"}, {"name": "Ada"}]]
    builder, calls = OutputBuilder(name), [("put", {"value": value}), LS]
    for content in ("", "I will call "):
        result = run_turn(builder.model, BODY, builder.build_output(content, *calls))
        assert (result.calls, result.faults) == (calls, [])


def build_call_output(name, arguments, tool_name="put"):
    return OutputBuilder(name).build_output("", (tool_name, arguments))


@pytest.mark.parametrize(
    ("spelled", "value"),
    [
        ('"it\'s"', "it's"),
        (r"'a\'b\"c\\d\n\t'", "a'b\"c\\d\n\t"),
        (r"'\x41\u00e9\U0001F9A9\ud83e\udda9'", "Aé🦩🦩"),
        (r"'\d+\.py'", r"\d+\.py"),
        ("'two\nlines'", "two\nlines"),
        ("'''a 'b' \"c\"\n'''", "a 'b' \"c\"\n"),
        ('"""x"""', "x"),
        ("''", ""),
        ("' __import__(\"os\") '", ' __import__("os") '),
        ("[True, false, None, null, -1.5e3]", [True, False, None, None, -1500]),
        ("{'a': {\"b\": []},\n 'c' : 12345678901234567890}", {"a": {"b": []}, "c": 12345678901234567890}),
    ],
)
def test_keyword_arguments_accept_python_and_json_literals(spelled, value):
    result = run_turn(get_model("keywords"), BODY, build_call_output("keywords", f"value = {spelled}"))
    assert (result.calls, result.faults) == ([("put", {"value": value})], [])


@pytest.mark.parametrize(
    ("name", "arguments", "value"),
    [
        ("keywords", "value='it's here'", "it's here"),
        ("keywords", "value='echo 'hi' now'", "echo 'hi' now"),
        ("keywords", 'value="print("a", end="")"', 'print("a", end="")'),
        ("keywords", 'value="print("a")"', 'print("a")'),
        ("keywords", "value=['a'],", ["a"]),
        ("braced", '{value:<|"|>a<|"|>', "a"),
        ("braced", "{value:[true],}", [True]),
    ],
)
def test_unambiguous_notation_error_is_repaired_unless_repair_is_off(name, arguments, value):
    result = run_turn(get_model(name, resume="off"), BODY, build_call_output(name, arguments))
    assert (result.calls, result.faults) == ([("put", {"value": value})], [("bad-json", "repaired")])
    assert (
        run_turn(get_model(name, resume="off", repair=False), BODY, build_call_output(name, arguments)).calls
        == []
    )


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *(("keywords", f"cmd='ls', {rest}") for rest in ("'x'", "**{'a': 1}", "dry_run: True", "cmd='rm'")),
        *(
            ("keywords", f"cmd={value}")
            for value in ("ls", "'l' 's'", "'l' + 's'", "('ls')", "f'ls'", "str(1)")
        ),
        *(("keywords", f"cmd='{text}'") for text in (r"s/a/\1/", r"C:\apps", r"\xZZ", r"\ud83d", "a'b' c")),
        ("keywords", "cmd='rm, dry_run='x''"),
        ("keywords", "cmd='rm -r' build"),
        ("braced", '{cmd:<|"|>rm}<|"|>'),
        ("braced", '{cmd:<|"|>rm -r<|"|> build}'),
        ("braced", '{cmd:<|"|>a<|"|><|"|>b<|"|>}'),
        ("braced", '{cmd:<|"|>rm}'),
    ],
)
def test_ambiguous_notation_error_is_resumed(name, arguments):
    result = run_turn(
        get_model(name),
        BODY,
        script_error_then_fix(
            build_call_output(name, arguments, "run"), build_call_output(name, LS[1], "run")
        ),
    )
    assert result.calls == [LS]
    assert {action for _, action in result.faults} == {"resumed"}


@pytest.mark.parametrize("before", ["rm", LONG], ids=["short", "long"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("keywords", ", dry_run=True"),
        ("keywords", "), run(cmd=ls"),
        ("braced", ",dry_run:true"),
        ("braced", "}<tool_call|><|tool_call>call:run{cmd:ls"),
        ("braced", "<tool_call|>"),
    ],
)
def test_string_containing_notation_syntax_is_accepted_only_if_repeated(name, text, before):
    ambiguous, valid = (build_call_output(name, {"cmd": cmd}, "run") for cmd in (before + text, before))
    assert run_turn(get_model(name), BODY, script_error_then_fix(ambiguous, valid)).calls == [
        ("run", {"cmd": before})
    ]
    result = run_turn(get_model(name), BODY, script_error_then_fix(ambiguous, ambiguous))
    assert result.calls == [("run", {"cmd": before + text})]
    assert result.faults == [("marker-in-value", "resumed"), ("marker-in-value", "reported")]


def test_quote_marker_in_ordinary_tokens_is_data():
    vocabulary, text = get_model("braced").vocabulary, 'Quote it as <|"|>so<|"|>, please.'
    before, _, after = build_call_output("braced", {"value": "TEXT"}).partition("TEXT")
    result = run_turn(get_model("braced"), BODY, [[before, *vocabulary.encode(text), after]])
    assert (result.calls, result.faults) == ([("put", {"value": text})], [])


@each_format
def test_long_string_with_punctuation_streams(name):
    text = "x = [{'a': f(b)}, {\"c\": g(d)}], h(e)\n}]\n" * 80
    output = build_call_output(name, {"cmd": text}, "run")
    result = run_turn(get_model(name), BODY, [[output[: output.rindex("x = ")], LENGTH]])
    assert result.calls == []
    assert len(result.started[0][1]) > len(text) - 400


@each_format
@pytest.mark.parametrize("grammar", [True, False])
def test_tool_call_stopped_in_long_string_resumes_at_that_offset(name, grammar):
    call = ("run", {"cmd": 'It\'s "é"\t\\ and more.\n' * 100 + "THE END"})
    valid = OutputBuilder(name).build_output("", call)
    result = run_turn(
        get_model(name), BODY, script_error_then_fix(valid.partition("THE END")[0], valid), grammar=grammar
    )
    assert (result.calls, result.faults) == ([call], [("bad-json", "resumed")])
    assert result.finish.faults[0].discarded_tokens < 300


@pytest.mark.parametrize("name", ["array", "id-after-name", "id-first"])
@pytest.mark.parametrize("call_id", ["a1B2c3D4e", "chatcmpl-tool-9f.2:x", "7"])
def test_generated_call_id_is_accepted_and_replaced(name, call_id):
    result = run_turn(
        get_model(name), BODY, OutputBuilder(name).build_output("", LS).replace("call00000", call_id)
    )
    assert (result.calls, result.faults) == ([LS], [])
    assert all(event.id != call_id for event in result.events if isinstance(event, CallStart))


def test_mismatched_repeated_tool_name_is_resumed():
    valid = OutputBuilder("name-twice").build_output("", ("now", {}))
    result = run_turn(
        get_model("name-twice"), BODY, script_error_then_fix(valid.replace('"now"', '"put"'), valid)
    )
    assert (result.calls, result.faults) == ([("now", {})], [("brittle-parse", "resumed")])


@pytest.mark.parametrize("name", ["array", "keyed-array"])
def test_list_bracket_before_special_token_is_resumed(name):
    special_token = SYNTHETIC_SYNTAXES[name].section.open.removesuffix("[")
    output = OutputBuilder(name).build_output("Now.", LS).replace(special_token + "[", "[" + special_token)
    assert run_turn(get_model(name), BODY, output).faults[0] == ("brittle-parse", "resumed")


@pytest.mark.parametrize("name", ["keywords", "array", "keyed-array"])
def test_tool_call_list_with_missing_comma_is_repaired(name):
    calls = [LS, ("now", {})]
    first = OutputBuilder(name).build_output("", LS).removesuffix(SYNTHETIC_SYNTAXES[name].section.close)
    result = run_turn(
        get_model(name), BODY, OutputBuilder(name).build_output("", *calls).replace(first + ",", first)
    )
    assert (result.calls, result.faults) == (calls, [("brittle-parse", "repaired")])


@each_format
@pytest.mark.parametrize(
    "answer",
    [
        "print(x)",
        'body {"color": "red"}',
        "Use this:\nint main\n{\n}",
        "Call run(cmd='ls') or [run(cmd='ls')] to list them.",
        "[len(word) for word in words]",
        '[{"name": "run", "distance": 5}]',
        '[{"Ada": {"age": 36}}, {"Bo": {}}]',
        'You could send:\n[{"name": "run", "arguments": {"cmd": "ls"}}]',
    ],
)
def test_code_or_json_in_content_is_not_parsed_as_tool_call(name, answer):
    result = run_turn(get_model(name), BODY, OutputBuilder(name).build_output(answer))
    assert (result.content, result.calls, len(result.recorded_requests)) == (answer, [], 1)
