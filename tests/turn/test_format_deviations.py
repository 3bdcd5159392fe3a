"""Tests of parsing model output that deviates from its format."""

import pytest

from tests.support.outputs import FORMS, OutputBuilder
from tests.support.resume_scripts import script_error_then_fix
from tests.support.scripted import LENGTH, encode_output_text
from tests.support.turns import get_model, make_chat_body, make_tool, run_turn
from turnwright.types.events import CallArguments, CallEnd, CallStart, Content, Logprobs, Reasoning

RUN = make_tool("run", cmd="string")
WRITE = make_tool("write", ["text"], text="string", mode="string")
BODY = make_chat_body(RUN, WRITE)
LS = ("run", {"cmd": "ls"})
XML_LS = "<tool_call><function=run><parameter=cmd>ls</parameter></function></tool_call>"


@pytest.fixture(params=FORMS)
def builder(request):
    return OutputBuilder(request.param)


@pytest.fixture(params=[name for name in FORMS if name not in ("smollm2", "deepseek-v3.1", "gpt-oss")])
def thinking_builder(request):
    """Return a builder for each family that thinks by default and can generate a tool call in reasoning."""
    return OutputBuilder(request.param)


def run_xml_turn(output, body=BODY):
    return run_turn(get_model("tiny"), body, output)


def test_reasoning_marker_in_history_does_not_affect_parsing(builder):
    history = [{"role": "user", "content": "</think>"}, {"role": "assistant", "content": "Hi"}]
    result = run_turn(builder.model, {"messages": [*history, *BODY["messages"]]}, builder.build_output("7"))
    assert result.message == (builder.get_expected_reasoning(), "7", [], "stop")


def test_final_tool_call_in_unclosed_reasoning_is_delivered(thinking_builder):
    for ending in ("", thinking_builder.syntax.reasoning.close):
        result = run_turn(
            thinking_builder.model,
            BODY,
            thinking_builder.build_unclosed_reasoning("Look.")
            + thinking_builder.build_calls_text(LS)
            + ending,
        )
        assert result.message == ("Look.", "", [LS], "tool_calls")
        assert result.faults == [("call-in-reasoning", "repaired")]


@pytest.mark.parametrize("afterthought", [" but that loses work.", ""])
def test_tool_call_drafted_in_reasoning_stays_reasoning(thinking_builder, afterthought):
    draft = "I could " + thinking_builder.build_calls_text(("run", {"cmd": "make clean"})) + afterthought
    for content, calls in (("Shall I?", []), ("", [LS])):
        result = run_turn(
            thinking_builder.model, BODY, thinking_builder.build_output(content, *calls, reasoning=draft)
        )
        assert (result.content, result.calls) == (content, calls)
        assert "make clean" in result.reasoning
        assert result.reasoning.endswith(afterthought)


def test_tool_call_after_incomplete_draft_is_delivered():
    draft = "Maybe <tool_call><function=run><parameter=cmd>rm -r, no."
    assert run_xml_turn(f"{draft}</think>{XML_LS}").message == (draft, "", [LS], "tool_calls")


def test_tool_call_in_truncated_reasoning_is_not_delivered(thinking_builder):
    result = run_turn(
        thinking_builder.model,
        BODY,
        [
            [
                thinking_builder.build_unclosed_reasoning("Look.") + thinking_builder.build_calls_text(LS),
                LENGTH,
            ]
        ],
    )
    assert (result.calls, result.finish.reason) == ([], "length")


@pytest.mark.parametrize(
    "content",
    [
        f"So:\n```xml\n{XML_LS}\n```\nDone.",
        f"So:\n````\n```\n{XML_LS}\n```\n````",
        f"So:\n~~~\n{XML_LS}\nand\n{XML_LS}\n~~~",
        f"Write `{XML_LS}` for that.",
        "Wrap it in <tool_call></tool_call> tags.",
        "It starts with <tool_call>",
        "For example <function=run><parameter=cmd>ls</parameter></function>",
        "<function=run><parameter=cmd>ls</parameter></function> would list them.",
    ],
)
def test_quoted_markup_is_content(content):
    assert run_xml_turn(f"Hm.</think>{content}").message == ("Hm.", content, [], "stop")


def test_tool_call_in_json_response_string_is_content():
    answer = f'{{"example": "{XML_LS}"}}'
    result = run_xml_turn(f"Hm.</think>{answer}", BODY | {"response_format": {"type": "json_object"}})
    assert result.message == ("Hm.", answer, [], "stop")


def test_tool_call_after_fence_or_in_unclosed_fence_is_delivered():
    for content in ("```\nls\n```\n", "```xml\n"):
        assert run_xml_turn(f"Hm.</think>{content}{XML_LS}").message == ("Hm.", content, [LS], "tool_calls")


def test_fence_state_is_tracked_across_long_lines_and_markers():
    content = f"{'word ' * 100}\n```\n{'x' * 500}\n{XML_LS}\n```\n{'`a` ' * 100}\n"
    assert run_xml_turn(f"Hm.</think>{content}{XML_LS}").message == ("Hm.", content, [LS], "tool_calls")


def test_marker_in_ordinary_tokens_is_content():
    vocabulary = get_model("tiny").vocabulary
    for marker_text in (XML_LS, XML_LS.replace("><f", ">\n<f"), "</think>"):
        assert run_xml_turn([["Hm.</think>", *vocabulary.encode(marker_text)]]).message == (
            "Hm.",
            marker_text,
            [],
            "stop",
        )


@pytest.mark.parametrize(
    "output",
    [
        "<think>Hm.</think></think>" + XML_LS,
        "Hm.</think><function=run><parameter=cmd>ls</parameter></function>",
        "Hm.</think><function=run><parameter=cmd>ls</parameter></function></tool_call>",
        "Hm.</think><tool_call><function=run><parameter=cmd>ls</function></tool_call>",
        'Hm.</think><tool_call><function=run>{"cmd": "ls"}</function></tool_call>',
        f"Hm.</think>{XML_LS}\n</tool_call>\n",
    ],
)
def test_tool_call_with_missing_or_extra_marker_is_delivered(output):
    result = run_xml_turn(output)
    assert result.message == ("Hm.", "", [LS], "tool_calls")
    assert len(result.recorded_requests) == 1


def test_tool_calls_with_interleaved_text_are_both_delivered():
    result = run_xml_turn(f"Hm.</think>{XML_LS} then {XML_LS.replace('>ls<', '>pwd<')} done")
    assert result.message == ("Hm.", " then  done", [LS, ("run", {"cmd": "pwd"})], "tool_calls")


def test_value_without_end_marker_does_not_absorb_next_call():
    result = run_xml_turn(
        "Hm.</think>" + XML_LS.replace("</parameter>", "") + XML_LS.replace(">ls<", ">pwd<")
    )
    assert result.calls == [LS, ("run", {"cmd": "pwd"})]


@pytest.mark.parametrize(
    "arguments",
    [
        "<parameter=text>a<parameter=mode>w</parameter>",
        "<parameter=text>a<tool_call><function=run><parameter=cmd>ls</parameter>",
    ],
)
def test_value_running_into_other_markup_is_resumed(arguments):
    result = run_xml_turn(
        f"Hm.</think><tool_call><function=write>{arguments}</function></tool_call>", BODY | {"seed": 1}
    )
    assert all("<parameter=" not in value for _, call in result.calls for value in call.values())
    assert len(result.recorded_requests) > 1


def test_value_containing_complete_tool_call_is_preserved(builder):
    if builder.one_call_only or builder.model.name in ("minimax-m3", "braced"):
        pytest.skip("a value in this format cannot contain its own end marker")
    text = (
        f"Call it so:\n{builder.build_calls_text(LS)}\nor so:\n{builder.build_calls_text(LS)}\nThat is all."
    )
    calls = [("write", {"text": text, "mode": "w"}), LS]
    assert run_turn(builder.model, BODY, builder.build_output("", *calls)).calls == calls


@pytest.mark.parametrize(
    "text",
    ["ends </parameter></function></tool_call> here", "<tool_call><function=x> opens", "<parameter=x>"],
)
def test_value_containing_partial_markup_is_preserved(text):
    calls = [("write", {"text": text, "mode": "w"}), LS]
    output = OutputBuilder("tiny").build_output("", *calls)
    assert run_xml_turn(script_error_then_fix(output, output)).calls == calls


@pytest.mark.parametrize(
    "envelope",
    [
        '{"arguments": {"cmd": "ls"}, "name": "run"}',
        '{"name":"run","arguments":{"cmd":"ls"}}',
        '{\n  "name": "run",\n  "parameters": {"cmd": "ls"}\n}',
        '{"name": "run", "arguments": {"cmd": "ls"}',
    ],
)
def test_json_envelope_is_parsed_in_any_key_order_and_spacing(envelope):
    result = run_turn(
        get_model("qwen3"), BODY, f"<think>\nHm.\n</think>\n\n<tool_call>\n{envelope}\n</tool_call>"
    )
    assert result.message == ("Hm.", "", [LS], "tool_calls")


def test_glm_tool_call_tags_in_sentence_are_content():
    content = "Use <tool_call> and </tool_call> tags."
    assert run_turn(get_model("glm-4.7"), BODY, f"Hm.</think>{content}").message == (
        "Hm.",
        content,
        [],
        "stop",
    )


@pytest.mark.parametrize(
    "output",
    [
        "Fine.<|open|>response<|sep|>Hi<|close|>response<|sep|>",
        "Fine.<|close|>think<|open|>response<|sep|>Hi<|close|>message<|sep|>",
        "<|open|>think<|sep|>Fine.<|close|>think<|sep|>Hi",
    ],
)
def test_kimi_k3_channels_with_missing_or_repeated_markers_are_parsed(output):
    assert run_turn(get_model("kimi-k3"), make_chat_body(), output).message == ("Fine.", "Hi", [], "stop")


def test_unexpected_special_token_is_dropped_and_reported():
    result = run_xml_turn("Hm.</think>a<|im_start|>b")
    assert (result.content, result.faults) == ("ab", [("marker-leak", "dropped")])


def test_undeclared_tool_call_is_forwarded_and_reported(builder):
    result = run_turn(builder.model, BODY, builder.build_output("", ("read", {"path": "a.py"})))
    assert (result.calls, result.faults) == ([("read", {"path": "a.py"})], [("unknown-tool", "forwarded")])


def test_tool_choice_none_drops_tool_calls_and_markup(builder):
    result = run_turn(builder.model, BODY | {"tool_choice": "none"}, builder.build_output("I would.", LS))
    assert result.message == (builder.get_expected_reasoning(), "I would.", [], "stop")


def test_parallel_tool_calls_false_delivers_only_first_call(builder):
    result = run_turn(
        builder.model,
        BODY | {"parallel_tool_calls": False},
        builder.build_output("", LS, ("run", {"cmd": "b"})),
    )
    assert (result.calls, result.finish.reason) == ([LS], "tool_calls")


def test_stop_strings_apply_only_to_content(builder):
    body = BODY | {"stop": ["DONE", "DOX"]}
    result = run_turn(builder.model, body, builder.build_output("a,DO,DONE,b", reasoning="Say DONE last."))
    assert result.message == (builder.get_expected_reasoning("Say DONE last."), "a,DO,", [], "stop")
    assert result.finish.stop_string == "DONE"
    result = run_turn(builder.model, body, builder.build_output("DO", ("run", {"cmd": "DONE"})))
    assert (result.content, result.calls) == ("DO", [("run", {"cmd": "DONE"})])


def test_prefill_is_continued_and_not_repeated(builder):
    body = {"messages": [*BODY["messages"], {"role": "assistant", "content": "One,", "partial": True}]}
    assert run_turn(builder.model, body, " two").message == ("", " two", [], "stop")


def test_events_from_one_chunk_keep_order_and_indexes():
    events = run_turn(
        get_model("tiny"), BODY, f"x</think>Go.{XML_LS}{XML_LS.replace('>ls<', '>b<')}", chunks=lambda: 999
    ).events
    kinds = [Reasoning, Content, *[CallStart, CallArguments, CallEnd] * 2]
    assert [type(event) for event in events[:-1]] == kinds
    starts = [event for event in events if isinstance(event, CallStart)]
    assert [start.index for start in starts] == [0, 1]
    assert starts[0].id != starts[1].id
    assert not any(isinstance(event, Logprobs) for event in events)


def test_truncated_long_string_streams_without_call_end(builder):
    text = "line of the file\n" * 300
    ids = encode_output_text(builder.model.vocabulary, builder.build_output("", ("write", {"text": text})))
    result = run_turn(builder.model, BODY, [[*ids[: len(ids) * 3 // 4], LENGTH]])
    [(name, sent)] = result.started
    assert name == "write"
    assert len(sent) > len(text) // 2
    assert (result.calls, result.finish.reason) == ([], "length")
    assert result.faults == [("truncation", "withheld")]


def test_usage_counts_prompt_reasoning_and_completion_tokens():
    result = run_xml_turn("abc</think>de")
    usage = result.finish.usage
    assert (usage.prompt_tokens, usage.reasoning_tokens, usage.completion_tokens) == (
        len(result.recorded_requests[0].ids),
        3,
        7,
    )


def test_reasoning_end_marker_in_argument_is_data_in_unclosed_reasoning(thinking_builder):
    call = ("run", {"cmd": f"grep '{thinking_builder.syntax.reasoning.close}' log"})
    result = run_turn(
        thinking_builder.model,
        BODY,
        thinking_builder.build_unclosed_reasoning("Look.") + thinking_builder.build_calls_text(call),
    )
    assert result.message == ("Look.", "", [call], "tool_calls")


def test_incomplete_draft_in_reasoning_does_not_absorb_content_or_tool_call(thinking_builder):
    draft = (
        "Maybe "
        + thinking_builder.build_calls_text(("run", {"cmd": "rm -r\0"})).split("\\u0000")[0].split("\0")[0]
    )
    for content, calls in (("Shall I?", []), ("", [LS])):
        result = run_turn(
            thinking_builder.model, BODY, thinking_builder.build_output(content, *calls, reasoning=draft)
        )
        assert (result.content, result.calls, len(result.recorded_requests)) == (content, calls, 1)


def test_tool_call_without_start_marker_after_sentence_is_delivered():
    result = run_xml_turn("Hm.</think>Listing." + XML_LS.removeprefix("<tool_call>"))
    assert result.message == ("Hm.", "Listing.", [LS], "tool_calls")


def test_missing_end_marker_is_detected_with_ref_schema():
    schema = {"$ref": "#/$defs/w", "$defs": {"w": WRITE["function"]["parameters"]}}
    body = make_chat_body({"type": "function", "function": {"name": "write", "parameters": schema}})
    output = (
        OutputBuilder("tiny")
        .build_output("", ("write", {"text": "a", "mode": "w"}))
        .replace("</parameter>", "", 1)
    )
    assert run_turn(get_model("tiny", resume="off"), body, output).calls == []


@pytest.mark.parametrize(
    "text",
    [
        'END = "</parameter>"; START = "<parameter=x>"',
        '<parameter name="mode">a</parameter>\n<parameter name="text">b</parameter>\n',
        "</parameter> ends the parameter text, and <mode> is a tag",
    ],
)
def test_value_with_tags_resembling_next_argument_is_preserved(text):
    calls = [("write", {"text": text, "mode": "w"}), LS]
    output = OutputBuilder("tiny").build_output("", *calls)
    assert run_xml_turn(script_error_then_fix(output, output)).calls == calls


def test_omitted_output_counts_as_discarded_tokens():
    size = len(encode_output_text(get_model("tiny").vocabulary, XML_LS))
    header = len(encode_output_text(get_model("tiny").vocabulary, "<tool_call><function=run>"))
    truncated = "<tool_call><function=run><parameter=cmd>ls"
    for body, steps, discarded in (
        (BODY, [XML_LS * 40], 15 * size + header),
        (BODY | {"tool_choice": "none"}, ["So." + XML_LS], header),
        (BODY, [truncated, LENGTH], len(encode_output_text(get_model("tiny").vocabulary, truncated))),
    ):
        [fault] = run_xml_turn([["Hm.</think>", *steps]], body).finish.faults
        assert fault.discarded_tokens == discarded


def test_each_repair_is_reported_as_separate_fault():
    builder = OutputBuilder("kimi-k2.6")
    result = run_turn(
        builder.model, BODY, builder.build_output("", ("run", '{"cmd": "a"'), ("run", '{"cmd": "b"'))
    )
    assert result.faults == [("bad-json", "repaired")] * 2


def test_long_whitespace_run_is_preserved_and_later_markers_are_parsed():
    blank = " " * 2000
    assert run_xml_turn(f"{blank}</think>{blank}{XML_LS}").message == (blank, blank, [LS], "tool_calls")


@pytest.mark.parametrize("name", ["tiny", "kimi-k2.6"])
def test_second_reasoning_end_marker_is_dropped_unless_quoted(name):
    result = run_turn(get_model(name), BODY, "Hm.</think>Hi.</think> Bye.\n</think>")
    assert (result.content, result.faults) == ("Hi. Bye.\n", [("marker-leak", "dropped")])
    for content in ("It ends at </think>.", "So `x</think>`", "As <think>x</think>.", "```\n</think>\n```"):
        assert run_turn(get_model(name), BODY, f"Hm.</think>{content}").content == content


def test_content_buffered_after_draft_is_not_counted_as_reasoning_tokens():
    draft = "Maybe <tool_call><function=run><parameter=cmd>rm"
    usage = run_xml_turn(f"{draft}</think>{'No. ' * 50}").finish.usage
    assert usage.reasoning_tokens <= len(encode_output_text(get_model("tiny").vocabulary, f"{draft}</think>"))


@pytest.mark.parametrize("calls", [XML_LS * 16, XML_LS + XML_LS.replace("cmd", "x")])
def test_length_finish_reason_overrides_fault_in_last_token(calls):
    result = run_xml_turn([[f"Hm.</think>{calls}", LENGTH]])
    assert (result.calls, result.finish.reason, len(result.recorded_requests)) == ([LS], "length", 1)


def test_empty_content_is_reported_and_resumed_once_after_reasoning(builder):
    result = run_turn(builder.model, BODY, lambda request: "" if request.number else builder.build_output(""))
    assert (result.content, result.calls, result.finish.reason) == ("", [], "stop")
    resumes = [("empty-reply", "resumed")] if result.reasoning else []
    assert result.faults == [*resumes, ("empty-reply", "reported")]


@pytest.mark.parametrize(
    ("rule", "keyword"), [({"pattern": "(unclosed"}, "pattern"), ({"$ref": "#/$defs/gone"}, "$ref")]
)
def test_unenforceable_keyword_is_reported_only_when_schema_is_used(rule, keyword):
    unchecked_tool = make_tool("odd", cmd={"type": "string", **rule})
    assert run_xml_turn(f"Hm.</think>{XML_LS}", make_chat_body(RUN, unchecked_tool)).faults == []
    result = run_xml_turn(f"Hm.</think>{XML_LS.replace('run', 'odd')}", make_chat_body(RUN, unchecked_tool))
    assert result.calls == [("odd", {"cmd": "ls"})]
    assert [(fault.kind, fault.detail) for fault in result.finish.faults] == [
        ("unchecked-schema", f"odd: a {keyword} cannot be checked")
    ]
    response_format = {
        "type": "json_schema",
        "json_schema": {"name": "a", "schema": unchecked_tool["function"]["parameters"]},
    }
    format_result = run_xml_turn('Hm.</think>{"cmd": "ls"}', make_chat_body(response_format=response_format))
    assert (format_result.content, format_result.faults) == (
        '{"cmd": "ls"}',
        [("unchecked-schema", "reported")],
    )
