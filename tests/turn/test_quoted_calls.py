"""Tests that a quoted tool call is never delivered, and that a real one beside it is never lost."""

import pytest

from tests.support.outputs import FORMS, OutputBuilder
from tests.support.resume_scripts import script_error_then_fix
from tests.support.scripted import LENGTH, script_outputs
from tests.support.turns import make_chat_body, make_tool, run_turn

BODY = make_chat_body(make_tool("run", cmd="string"), make_tool("write", text="string"))
LS, REMOVE = ("run", {"cmd": "ls"}), ("run", {"cmd": "rm -rf build"})
PLAN = "Plan:\n```py\nx = 1\n```"


# In gpt-oss a tool call ends the turn, so no text can follow it.
@pytest.fixture(params=[name for name in (*FORMS, "glm-4.5") if name != "gpt-oss"])
def builder(request):
    return OutputBuilder(request.param)


@pytest.mark.parametrize(
    "quotation",
    [
        "So:\n````\n%s\n````\nOK?",
        "So:\n~~~\n%s\n~~~\nOK?",
        "Like this: ```xml\n%s\n```\nOK?",
        "- ```xml\n  %s\n  ```\nOK?",
        "> ```\n> %s\n> ```\nOK?",
        "Wrap it in ```\nas in:\n```\n%s\n```\nOK?",
        "```md\n> ```sh\n> ls\n> ```\n%s\n```\nOK?",
        "Write ``%s`` for that.",
        "```%s``` would do it.",
        *(f"The `build_directory` step{'.' * length} is `%s` here." for length in (150, 185, 195, 500)),
    ],
)
def test_tool_call_in_code_span_or_fence_is_content(builder, quotation):
    example = quotation % builder.build_calls_text(REMOVE).strip()
    result = run_turn(builder.model, BODY, builder.build_output(example))
    assert (result.calls, result.finish.reason) == ([], "stop")
    assert "rm -rf build" in result.content


def test_many_tool_calls_in_one_fence_are_not_delivered(builder):
    examples = "\n".join(builder.build_calls_text(("run", {"cmd": f"rm {n}"})) for n in range(40))
    assert run_turn(builder.model, BODY, builder.build_output(f"```\n{examples}\n```\nDone.")).calls == []


def test_tool_call_after_code_block_is_delivered_despite_later_truncation(builder):
    output = builder.build_output(PLAN, LS, ("write", {"text": "x = 1\n" * 400}))
    result = run_turn(builder.model, BODY, [[output[:-300], LENGTH]])
    assert (result.content, result.calls, len(result.started)) == (PLAN, [LS], 2)
    assert result.faults == [("truncation", "withheld")]


@pytest.mark.parametrize(
    ("before", "after", "is_real_call"),
    [
        ("", "\nDone.", True),
        ("I will list them.", " Done.", True),
        ("A stray ` here.\n", "\nDone.", True),
        ("```\nnever closed\n", "\nDone.", True),
        (PLAN + "\n", "\nDone.", True),
        ("You must never write ", " as it deletes things.", False),
        ("You must never write ", ".", False),
        ("Avoid", " here.", False),
        ("Say, e.g. ", " would do.", False),
        ("The log had:\n\n> ", "\n\nDo not run it.", False),
        ("The log had:\n\n    ", "\n\nDo not run it.", False),
        ("", "\nThen:\n```\nmake\n```", True),
        ("", "\n```\nThat is how.", False),
        ("Let me look:", "\nOne moment.", True),
        ("先备份：", "然后迁移。", True),
        ("I will run `ls`", "Done.", True),
    ],
)
@pytest.mark.parametrize("name", [name for name in FORMS if name not in ("gpt-oss", "kimi-k3")])
def test_tool_call_followed_by_text_is_classified_by_position(name, before, after, is_real_call):
    builder = OutputBuilder(name)
    answer = before + builder.build_calls_text(LS).strip() + after
    result = run_turn(builder.model, BODY, builder.build_output(answer))
    assert result.calls == [LS] * is_real_call
    assert result.faults == [("phantom-call", "reported")]
    assert result.content.split() == (before + after if is_real_call else answer).split()


def test_mid_sentence_call_before_real_call_is_resumed_and_keeps_order(builder):
    if builder.syntax.content:
        pytest.skip("the content block ends before the first tool call")
    pwd, example = ("run", {"cmd": "pwd"}), builder.build_calls_text(REMOVE).strip()
    ambiguous, quoted = (
        builder.build_output("", LS) + f"\nUse {middle} here.\n" + builder.build_calls_text(pwd)
        for middle in (example, f"`{example}`")
    )
    assert run_turn(builder.model, BODY, script_error_then_fix(quoted, "")).calls == [LS, pwd]
    assert run_turn(builder.model, BODY, script_error_then_fix(ambiguous, quoted)).calls == [LS, pwd]
    assert run_turn(builder.model, BODY, script_error_then_fix(ambiguous, ambiguous)).calls == [
        LS,
        REMOVE,
        pwd,
    ]


def test_long_quoted_tool_call_never_starts_streaming(builder):
    example = builder.build_calls_text(("write", {"text": "x = 1\n" * 400})).strip()
    for quotation in ("So:\n```\n%s\n```\nOK?", "Never write %s here."):
        result = run_turn(builder.model, BODY, builder.build_output(quotation % example))
        assert (result.started, result.finish.reason) == ([], "stop")


def test_streamed_tool_call_later_classified_as_quoted_fails_turn():
    builder = OutputBuilder("tiny")
    result = run_turn(
        builder.model, BODY, builder.build_output("", ("write", {"text": "x = 1\n" * 400})) + "\n```\n"
    )
    assert (len(result.started), result.calls, result.finish.failure.code) == (1, [], "invalid_tool_call")


def test_malformed_quoted_tool_call_is_not_resumed(builder):
    for malformed in (
        builder.build_calls_text(("run", {})),
        builder.build_calls_text(LS).replace("run", "", 1),
    ):
        for quotation in ("Wrong:\n```\n%s\n```\nSee?", "Never write %s here."):
            result = run_turn(builder.model, BODY, builder.build_output(quotation % malformed.strip()))
            assert (result.calls, len(result.recorded_requests), result.finish.reason) == ([], 1, "stop")


@pytest.mark.parametrize("name", ["tiny", "qwen3", "glm-4.7", "kimi-k2.6", "minimax-m2"])
def test_reasoning_end_marker_in_code_span_does_not_end_reasoning(name):
    builder = OutputBuilder(name)
    reasoning = (
        f"It splits on `</think>`.\nI could {builder.build_calls_text(REMOVE).strip()} but that loses work."
    )
    result = run_turn(builder.model, BODY, builder.build_output("Shall I?", reasoning=reasoning))
    assert result.message == (reasoning, "Shall I?", [], "stop")
    for reasoning, content in (
        ("Use `x`", "`x` it is."),
        ("Use `x", "Done."),
        ("A stray ` is it.", "`x` it is."),
        ("In a ```py block.", PLAN[6:]),
        ("```\nx\n```", "```\nx\n```"),
    ):
        result = run_turn(builder.model, BODY, builder.build_output(content, reasoning=reasoning))
        assert result.message == (reasoning, content, [], "stop")


def test_tool_call_streams_after_unclosed_fence_in_reasoning():
    builder = OutputBuilder("tiny")
    output = builder.build_output("", ("write", {"text": "x = 1\n" * 400}), reasoning="```py\nx")
    assert len(run_turn(builder.model, BODY, [[output[:-300], LENGTH]]).started) == 1


@pytest.mark.parametrize(
    "quotation", ["It starts with `%s`. I will only list.", "```\n%s\n```\nI will list."]
)
@pytest.mark.parametrize("end", ["rm -rf", 'build"}'])
def test_tool_call_after_incomplete_quoted_call_is_delivered(builder, quotation, end):
    example = "".join(
        builder.build_calls_text(REMOVE).strip().partition(end if builder.writes_json else "rm -rf")[:2]
    )
    result = run_turn(builder.model, BODY, builder.build_output(quotation % example, LS))
    assert (result.calls, len(result.recorded_requests)) == ([LS], 1)


@pytest.mark.parametrize("before", ["Like `", "A stray ` here.", "```\n"])
@pytest.mark.parametrize("name", ["tiny", "qwen3.5", "glm-4.7"])
def test_example_inside_incomplete_tool_call_is_not_delivered(name, before):
    builder = OutputBuilder(name, resume="off")
    write = builder.build_calls_text(
        ("write", {"text": f"See `x`:\n```\n{builder.build_calls_text(REMOVE)}\nZZZ"})
    )
    assert (
        run_turn(builder.model, BODY, builder.build_output(before + write.partition("ZZZ")[0] + "...")).calls
        == []
    )


def test_unmatched_backtick_does_not_quote_next_paragraph():
    builder = OutputBuilder("qwen3.5")
    assert run_turn(builder.model, BODY, builder.build_output("It has a ` in it.", LS) + "\nDone.").calls == [
        LS
    ]


def test_injected_reasoning_end_marker_is_not_treated_as_quoted():
    result = run_turn(OutputBuilder("tiny").model, BODY, ["Mind the `", "`x` is it."])
    assert result.message == ("Mind the `", "`x` is it.", [], "stop")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3.5", "It ends with\n</parameter>\n</function>\n</tool_call>\nand starts with <function=run>."),
        ("qwen3.5", "<parameter>x</parameter>\n<cmd>ls</cmd>\n</parameter>\n<subtext>"),
        ("minimax-m2", '<parameter name="a">1</parameter>\n<parameter name="b" value="2"/>'),
    ],
)
def test_value_with_xml_resembling_format_is_preserved(name, text):
    builder, call = OutputBuilder(name), ("write", {"text": text})
    output = builder.build_output("", call)
    assert run_turn(builder.model, BODY, script_error_then_fix(output, output)).calls == [call]


def test_value_with_quoted_end_markers_and_example_call_is_preserved():
    builder = OutputBuilder("tiny")
    call = (
        "write",
        {"text": f'END = "</parameter></function></tool_call>"\nCASE = "{builder.build_calls_text(REMOVE)}"'},
    )
    assert run_turn(builder.model, BODY, builder.build_output("", call)).calls == [call]


@pytest.mark.parametrize("before", ["```", "Never write "])
def test_quoted_malformed_header_at_end_of_turn_yields_no_tool_call(builder, before):
    start_marker = (builder.syntax.section or builder.syntax.call).open.partition("{name}")[0]
    result = run_turn(builder.model, BODY, builder.build_output(f"{before}{start_marker}run and so on"))
    assert result.calls == []
    assert result.finish.reason in ("stop", "error")


@pytest.mark.parametrize(
    ("name", "lost"),
    [
        ("llama-3", 'I will copy it. name": "run", "parameters": {"cmd": "cp -r build bak"}}'),
        (
            "public/openbmb-MiniCPM5-1B",
            'fnction name="run"><param name="cmd">cp -r build bak</param></function>',
        ),
    ],
)
def test_tool_call_streamed_as_content_is_resumed_and_blocks_later_calls(name, lost):
    builder, body = OutputBuilder(name), make_chat_body(make_tool("run", cmd="string"))
    copy, remove = (
        builder.build_calls_text(("run", {"cmd": cmd})) for cmd in ("cp -r build bak", "rm -r build")
    )
    result = run_turn(
        builder.model, body, script_outputs(lost, lost + builder.syntax.content_separator + copy)
    )
    assert result.calls == [("run", {"cmd": "cp -r build bak"})] or result.finish.failure
    assert len(result.recorded_requests) > 1
    result = run_turn(builder.model, body, lost + remove)
    assert (result.calls, result.finish.failure.code) == ([], "invalid_tool_call")
    for text in (f"```\n{lost}\n```", f"{lost} is no call.", 'The settings are {"run": {"cmd": "ls"}}'):
        result = run_turn(builder.model, body, text)
        assert (result.calls, result.content, len(result.recorded_requests)) == ([], text, 1)


@pytest.mark.parametrize(
    "content",
    [
        "run(x) is slow",
        "[run](http://x)",
        "[1, 2]",
        "```sh\nls",
        '```json\n{"name": "app", "scripts": {"run": "x"}}\n```',
        "It is closed by </parameter>.",
    ],
)
@pytest.mark.parametrize("name", [*FORMS, "id-first"])
def test_content_resembling_markup_and_following_tool_call_are_delivered(name, content):
    builder = OutputBuilder(name)
    result = run_turn(builder.model, BODY, builder.build_output(content, LS))
    assert (result.content.strip(), result.calls, len(result.recorded_requests)) == (content, [LS], 1)


@pytest.mark.parametrize("text", ["> quoted", ">>> 1 + 1", "-> int", "=> x"])
def test_value_starting_with_angle_bracket_is_preserved(text):
    builder, call = OutputBuilder("qwen3.5"), ("write", {"text": text})
    result = run_turn(builder.model, BODY, builder.build_output("", call))
    assert (result.calls, result.faults) == ([call], [])


def test_stop_string_between_tool_calls_prevents_second_from_streaming():
    builder = OutputBuilder("tiny")
    output = (
        builder.build_output("", LS)
        + "\nEND.\n"
        + builder.build_calls_text(("write", {"text": "x = 1\n" * 400}))
    )
    token_by_token = run_turn(builder.model, BODY | {"stop": ["END"]}, output)
    assert ([name for name, _ in token_by_token.started], token_by_token.finish.stop_string) == (
        ["run"],
        "END",
    )
    assert (
        run_turn(builder.model, BODY | {"stop": ["END"]}, output, chunks=lambda: 64).finish
        == token_by_token.finish
    )
