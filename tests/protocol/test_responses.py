import json
import random

import pytest

from tests.protocol.helpers import (
    FAULT,
    FAULTS_FIELD,
    TRUNCATED_CALL,
    assert_rejected,
    build_call_events,
    build_failed_finish,
    build_finish,
    build_response_json,
    collect_stream_payloads,
    create_writer,
    parse_sse_data,
)
from turnwright.protocol.api_error import ApiError
from turnwright.protocol.responses import RESPONSES
from turnwright.types.errors import PromptTooLongError
from turnwright.types.events import Content, DecodedLogprob, Logprobs, Reasoning
from turnwright.types.request import Message, ResponseFormat, ToolCall, ToolChoice

BODY = {"input": "Hello"}
HELLO = {"role": "user", "content": "Hello"}
RUN = {"type": "function", "name": "run", "parameters": {"type": "object"}}
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
}
FILES = {"type": "namespace", "name": "mcp__files__", "description": "Files.", "tools": [RUN, PATCH]}


def read_with_fields(**fields):
    return RESPONSES.read(BODY | fields).request


def list_event_types(frames):
    return [frame["type"].removeprefix("response.") for frame in frames]


def test_all_tool_types_convert_to_functions():
    run, patch, *spaced = read_with_fields(
        tools=[RUN, {"type": "web_search"}, PATCH, FILES, {"type": "image_generation"}]
    ).tools
    assert run.parameters == {"type": "object"}
    assert patch.parameters["properties"] == {"input": {"type": "string"}}
    assert "start: /.+/" in patch.declaration["function"]["description"]
    assert [tool.name for tool in spaced] == ["mcp__files__run", "mcp__files__patch"]
    assert spaced[0].declaration["function"]["description"] == "Files."


def test_tool_calls_keep_declared_item_types_and_round_trip():
    body = BODY | {"tools": [RUN, PATCH, FILES]}
    made = [("patch", '{"input": "a\\n\\"b\\""}'), ("mcp__files__run", '{"z":1}'), ("undeclared", "{}")]
    events = [
        event
        for index, (name, arguments) in enumerate(made)
        for event in build_call_events(index, name, arguments)
    ]
    output = build_response_json(RESPONSES, body, [*events, build_finish("tool_calls")])["output"]
    assert [(item["type"], item.get("namespace"), item["name"]) for item in output] == [
        ("custom_tool_call", None, "patch"),
        ("function_call", "mcp__files__", "run"),
        ("function_call", None, "undeclared"),
    ]
    assert output[0]["input"] == 'a\n"b"'
    calls = tuple(ToolCall(f"call_{index}", *entry) for index, entry in enumerate(made))
    assert read_with_fields(input=[HELLO, *output]).messages[1].calls == calls


@pytest.mark.parametrize("seed", range(40))
def test_custom_tool_input_streams_raw_text_for_any_chunking(seed):
    rng = random.Random(seed)
    text = "".join(rng.choices(["a", "\n", '"', "\\", "\\u", "é", "😀", "\ud83d "], k=30))
    arguments = json.dumps({"input": text}, ensure_ascii="\ud83d" in text or seed % 2 == 0)
    cuts = [0, *sorted(rng.sample(range(1, len(arguments)), len(arguments) // 2)), len(arguments)]
    *opening, end = build_call_events(
        0, "patch", *(arguments[cut : cuts[n + 1]] for n, cut in enumerate(cuts[:-1]))
    )
    writer = create_writer(RESPONSES, BODY | {"tools": [PATCH]})
    sent = "".join(frame.get("delta", "") for frame in parse_sse_data(writer.encode_events(0, opening)))
    done, item = parse_sse_data(writer.encode_events(0, [end]))
    assert sent == done["input"] == item["item"]["input"] == text.replace("\ud83d", "\ufffd")


def test_custom_tool_call_without_input_key_sends_raw_arguments():
    frames = collect_stream_payloads(
        RESPONSES,
        BODY | {"tools": [PATCH]},
        [*build_call_events(0, "patch", '{"diff"', ': "a"}'), build_finish()],
    )
    assert [frame["delta"] for frame in frames if "delta" in frame] == ['{"diff": "a"}']


def test_adjacent_items_merge_into_one_assistant_message():
    items = [
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
        {"type": "web_search_call", "id": "ws"},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Look."}], "phase": "commentary"},
        {"type": "function_call", "call_id": "c", "name": "run", "arguments": '{"cmd": "l'},
        {"type": "function_call_output", "call_id": "c", "output": [{"type": "input_text", "text": "bad"}]},
        {"role": "developer", "content": "900 tokens left"},
    ]
    assert read_with_fields(instructions="Be brief.", input=[HELLO, *items]).messages == (
        Message("system", ("Be brief.",)),
        Message("user", ("Hello",)),
        Message("assistant", ("Look.",), None, "Hm", (ToolCall("c", "run", '{"cmd": "l'),)),
        Message("tool", ("bad",), call_id="c"),
        Message("system", ("900 tokens left",)),
    )


def test_reasoning_round_trips_through_any_item_field():
    body = BODY | {"include": ["reasoning.encrypted_content"]}
    (item,) = build_response_json(RESPONSES, body, [Reasoning("zebra-é"), build_finish()])["output"]
    summary = {"summary": [{"type": "summary_text", "text": "zebra-é"}], "encrypted_content": "gAAAA"}
    for returned in (
        item,
        item | {"content": None},
        item | {"encrypted_content": None},
        {"type": "reasoning"} | summary,
    ):
        assert read_with_fields(input=[HELLO, returned]).messages[1].reasoning == "zebra-é"


def test_additional_tools_item_declares_tools():
    body = {"input": [HELLO, {"type": "additional_tools", "role": "developer", "tools": [PATCH]}]}
    assert read_with_fields(**body).messages[1].tools[0].name == "patch"
    assert (
        build_response_json(
            RESPONSES, body, [*build_call_events(0, "patch", '{"input": "a"}'), build_finish()]
        )["output"][0]["input"]
        == "a"
    )


def test_read_request_parses_tool_choice_format_and_limits():
    request = read_with_fields(
        tools=[PATCH],
        tool_choice={"type": "custom", "name": "patch"},
        text={
            "verbosity": "low",
            "format": {"type": "json_schema", "name": "n", "schema": {}, "strict": True},
        },
        max_output_tokens=9,
        reasoning={"effort": "none", "summary": "auto"},
        client_metadata={"new": 1},
    )
    assert request.tool_choice == ToolChoice("required", "patch")
    assert request.response_format == ResponseFormat("json_schema", {}, "n")
    assert (request.max_tokens, request.thinking.enabled) == (9, False)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": {"id": "c"}}, "conversation"),
        ({"background": True}, "background"),
        ({"input": None, "instructions": "Be brief."}, "input"),
        ({"input": []}, "input"),
        ({"input": [{"type": "item_reference", "id": "m"}]}, "input[0].type"),
        ({"input": [{"type": "compaction_trigger"}]}, "input[0].type"),
        ({"tools": [FILES, RUN | {"name": "mcp__files__run"}]}, "tools[1].name"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        ({"tools": [FILES | {"name": "n" * 2000}]}, "tools[0].name"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice.type"),
    ],
)
def test_invalid_field_error_has_field_path(fields, param):
    assert assert_rejected(RESPONSES.read, BODY | fields).param == param


def test_stream_emits_added_delta_and_done_events_per_item():
    events = [Reasoning("a"), Content("b"), *build_call_events(0, "run", "{}"), build_finish("tool_calls")]
    frames = collect_stream_payloads(RESPONSES, BODY, events)

    def list_item_events(name, part=()):
        return [
            "output_item.added",
            *part[:1],
            f"{name}.delta",
            f"{name}.done",
            *part[1:],
            "output_item.done",
        ]

    part = ("content_part.added", "content_part.done")
    summary = [f"reasoning_summary_{name}" for name in ("part.added", "text.delta", "text.done", "part.done")]
    assert [name for name in list_event_types(frames) if name in summary] == summary
    items = [
        *list_item_events("reasoning_text", part),
        *list_item_events("output_text", part),
        *list_item_events("function_call_arguments"),
    ]
    others = [name for name in list_event_types(frames) if name not in summary]
    assert others == ["created", "in_progress", *items, "completed"]
    assert [frame["sequence_number"] for frame in frames] == list(range(len(frames)))
    done = [frame["item"] for frame in frames if frame["type"] == "response.output_item.done"]
    assert done == frames[-1]["response"]["output"] == build_response_json(RESPONSES, BODY, events)["output"]


def test_response_reports_usage_and_faults():
    events = [build_finish(faults=(FAULT,))]
    last = collect_stream_payloads(RESPONSES, BODY, events)[-1]
    for response in (last["response"], build_response_json(RESPONSES, BODY, events)):
        usage = response["usage"]
        assert (usage["input_tokens"], usage["output_tokens"], usage["total_tokens"]) == (1000, 30, 1030)
        assert usage["input_tokens_details"]["cached_tokens"] == 800
        assert usage["output_tokens_details"]["reasoning_tokens"] == 12
        assert response["turnwright"] == last["turnwright"] == FAULTS_FIELD


def test_output_text_includes_requested_logprobs():
    body = BODY | {"include": ["message.output_text.logprobs"]}
    assert read_with_fields(**body).top_logprobs == 0
    (item,) = build_response_json(
        RESPONSES, body, [Content("a"), Logprobs((DecodedLogprob(b"a", -0.5),)), build_finish()]
    )["output"]
    assert item["content"][0]["logprobs"] == [
        {"token": "a", "logprob": -0.5, "bytes": [97], "top_logprobs": []}
    ]


def test_heartbeat_emits_in_progress_event():
    assert list_event_types(parse_sse_data(create_writer(RESPONSES, BODY).encode_heartbeat())) == [
        "in_progress"
    ]


@pytest.mark.parametrize(("tail", "status"), [([], "incomplete"), (TRUNCATED_CALL, "completed")])
def test_truncated_response_is_incomplete_without_tool_call(tail, status):
    events = [Content("a"), *tail, build_finish("length")]
    frames = collect_stream_payloads(RESPONSES, BODY, events)
    assert list_event_types(frames).count("output_item.done") == 1
    assert list_event_types(frames)[-1] == "incomplete"
    response = build_response_json(RESPONSES, BODY, events)
    assert response == frames[-1]["response"]
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert [(item["type"], item["status"]) for item in response["output"]] == [("message", status)]


def test_failure_emits_failed_event_or_error_response():
    events = [*TRUNCATED_CALL, build_failed_finish("invalid_tool_call")]
    frames = collect_stream_payloads(RESPONSES, BODY, events)
    assert list_event_types(frames)[2:] == ["output_item.added", "function_call_arguments.delta", "failed"]
    assert frames[-1]["response"]["error"] == {"code": "invalid_tool_call", "message": "It went wrong."}
    assert build_response_json(RESPONSES, BODY, events, status=502)["error"]["code"] == "invalid_tool_call"


def test_streamed_context_overflow_emits_failed_event():
    overflow = ApiError.from_cause(PromptTooLongError(140000, 131072))
    body = BODY | {"stream": True}
    counted = create_writer(RESPONSES, body).build_error_response(overflow)
    uncounted = create_writer(RESPONSES, body).build_response(
        [[build_failed_finish("context_length_exceeded")]]
    )
    for response in (counted, uncounted):
        last = parse_sse_data(response.body)[-1]
        assert (response.status, response.content_type, last["type"]) == (
            200,
            "text/event-stream",
            "response.failed",
        )
        assert last["response"]["error"]["code"] == "context_length_exceeded"
    assert create_writer(RESPONSES, BODY).build_error_response(overflow).status == 400
