import json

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
from turnwright.protocol.messages import MESSAGES, read_request
from turnwright.renderer.attachments import remove_attachments
from turnwright.types.errors import PromptTooLongError
from turnwright.types.events import Content, Reasoning
from turnwright.types.request import Image, Message, ResponseFormat, ThinkingConfig, ToolChoice

HELLO = {"role": "user", "content": "Hello"}
BODY = {"max_tokens": 64, "messages": [HELLO]}
RUN = {"name": "run", "input_schema": {"type": "object"}}


def read_with_fields(**fields):
    return read_request(BODY | fields)


def build_text_block(words):
    return {"type": "text", "text": words}


def list_event_types(frames):
    """Return the type of each of `frames`, or of its delta if it has one."""
    return [frame.get("delta", {}).get("type", frame["type"]) for frame in frames]


def test_system_attribution_block_is_dropped():
    attribution = "x-anthropic-billing-header: cc_version=2; cch=1f;"
    plain = read_with_fields(system="Be brief.")
    assert (
        read_with_fields(
            system=[
                build_text_block(attribution),
                build_text_block("Be brief.") | {"cache_control": {"type": "ephemeral"}},
            ]
        )
        == plain
    )
    assert read_with_fields(system=f"{attribution}\nBe brief.") == plain
    assert read_with_fields(system=[build_text_block(attribution)]) == read_with_fields()


def test_late_system_message_keeps_position():
    messages = read_with_fields(
        system="Be brief.", messages=[HELLO, {"role": "system", "content": "900 tokens left"}]
    ).messages
    assert [(message.role, message.text) for message in messages] == [
        ("system", "Be brief."),
        ("user", "Hello"),
        ("system", "900 tokens left"),
    ]


def test_tool_results_precede_user_text():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
    pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AA=="}}
    content = [
        build_text_block("Also this."),
        {
            "type": "tool_result",
            "tool_use_id": "a",
            "content": [build_text_block("seen"), image, pdf],
            "is_error": False,
        },
        {"type": "tool_result", "tool_use_id": "b"},
    ]
    first, second, user = read_with_fields(messages=[{"role": "user", "content": content}]).messages
    assert first.parts[:2] == ("seen", Image("data:image/png;base64,AA=="))
    assert first.parts[2].kind == "document"
    assert (second, user) == (Message("tool", call_id="b"), Message("user", ("Also this.",)))
    assert (
        assert_rejected(
            remove_attachments, read_with_fields(messages=[{"role": "user", "content": [pdf]}])
        ).param
        == "messages[0].content[0].type"
    )


def test_adjacent_trailing_assistant_entries_merge_into_prefill():
    thinking = [
        {"type": "redacted_thinking", "data": "x"},
        {"type": "thinking", "thinking": "Hm", "signature": "?"},
    ]
    entries = [{"role": "assistant", "content": thinking}, {"role": "assistant", "content": "Once"}]
    assert read_with_fields(messages=[HELLO, *entries]).messages[1:] == (
        Message("assistant", ("Once",), None, "Hm", partial=True),
    )


@pytest.mark.parametrize(
    ("choice", "expected", "parallel"),
    [
        ({"type": "auto", "disable_parallel_tool_use": True}, ToolChoice(), False),
        ({"type": "any"}, ToolChoice("required"), True),
        ({"type": "tool", "name": "run"}, ToolChoice("required", "run"), True),
        ({"type": "none"}, ToolChoice("none"), True),
    ],
)
def test_read_request_parses_tool_choice(choice, expected, parallel):
    request = read_with_fields(tools=[RUN], tool_choice=choice)
    assert (request.tool_choice, request.parallel_calls) == (expected, parallel)


def test_read_request_parses_thinking_and_output_format():
    assert read_with_fields(thinking={"type": "enabled", "budget_tokens": 1024}).thinking == ThinkingConfig(
        True, budget=1024
    )
    spec = {"type": "json_schema", "schema": {"type": "object"}}
    request = read_with_fields(
        thinking={"type": "adaptive"}, output_config={"effort": "high", "format": spec}
    )
    assert request.thinking == ThinkingConfig(effort="high")
    assert request.response_format == ResponseFormat("json_schema", {"type": "object"}, "response")
    assert read_with_fields(output_format=spec).response_format == request.response_format


def test_unknown_fields_and_hosted_tools_are_reported():
    tools = [{"type": "web_search_20250305", "name": "web_search"}, RUN | {"defer_loading": True, "new": 1}]
    request = read_with_fields(tools=tools, context_management={"edits": []}, brand_new=1)
    assert request.tools == read_with_fields(tools=[RUN]).tools
    assert [fault.kind for fault in request.omissions] == ["ignored-field", "skipped-tool"]


def test_deferred_tool_is_declared_at_first_reference():
    found = {
        "type": "tool_result",
        "tool_use_id": "a",
        "content": [{"type": "tool_reference", "tool_name": "walk"}],
    }
    tools = [{"name": "walk", "defer_loading": True}, RUN, {"name": "swim", "defer_loading": True}]
    request = read_with_fields(tools=tools, messages=[{"role": "user", "content": [found]}] * 2)
    assert [tool.name for tool in request.tools] == ["run", "swim"]
    declared = [(message.role, *(tool.name for tool in message.tools)) for message in request.messages]
    assert declared == [("tool",), ("tool",), ("system", "walk")]


def test_stream_emits_blocks_in_order_with_matching_delta_types():
    frames = collect_stream_payloads(
        MESSAGES,
        BODY,
        [Reasoning("a"), Content(""), Content("b"), *build_call_events(0, "run", "{}"), build_finish()],
    )
    assert list_event_types(frames) == [
        "message_start",
        *("content_block_start", "thinking_delta", "signature_delta", "content_block_stop"),
        *("content_block_start", "text_delta", "content_block_stop"),
        *("content_block_start", "input_json_delta", "content_block_stop"),
        *("message_delta", "message_stop"),
    ]
    assert [frame["index"] for frame in frames[1:-2]] == [0] * 4 + [1] * 3 + [2] * 3


def test_response_omits_empty_text_block():
    content = build_response_json(
        MESSAGES, BODY, [Content(""), *build_call_events(0, "run", "{}"), build_finish("tool_calls")]
    )["content"]
    assert [block["type"] for block in content] == ["tool_use"]


def test_tool_use_input_preserves_generated_json():
    arguments = '{"z": 1.50, "a": 123456789012345678901234567890}'
    assert (
        arguments.encode()
        in create_writer(MESSAGES, BODY)
        .build_response([[*build_call_events(0, "run", arguments), build_finish()]])
        .body
    )


@pytest.mark.parametrize(
    ("end", "reason", "sequence"),
    [
        (build_finish(), "end_turn", None),
        (build_finish("length"), "max_tokens", None),
        (build_finish("tool_calls"), "tool_use", None),
        (build_finish(stop_string="DONE"), "stop_sequence", "DONE"),
    ],
)
def test_finish_reason_maps_to_stop_reason(end, reason, sequence):
    for stop in (
        build_response_json(MESSAGES, BODY, [end]),
        collect_stream_payloads(MESSAGES, BODY, [end])[-2]["delta"],
    ):
        assert (stop["stop_reason"], stop["stop_sequence"]) == (reason, sequence)


def test_input_tokens_exclude_cached_tokens():
    start, delta, _ = collect_stream_payloads(MESSAGES, BODY, [build_finish()])
    assert start["message"]["usage"]["input_tokens"] == 1000
    for usage in (delta["usage"], build_response_json(MESSAGES, BODY, [build_finish()])["usage"]):
        assert (usage["input_tokens"], usage["cache_read_input_tokens"], usage["output_tokens"]) == (
            200,
            800,
            30,
        )


def test_omitted_thinking_round_trips_through_signature():
    body = BODY | {"thinking": {"type": "adaptive", "display": "omitted"}}
    events = [Reasoning("zebra-41"), Content("Hi"), build_finish()]
    content = build_response_json(MESSAGES, body, events)["content"]
    assert "zebra" not in str([content, collect_stream_payloads(MESSAGES, body, events)])
    assert (
        read_with_fields(messages=[HELLO, {"role": "assistant", "content": content}, HELLO])
        .messages[1]
        .reasoning
        == "zebra-41"
    )


def test_heartbeat_adds_empty_delta_in_open_block():
    writer = create_writer(MESSAGES, BODY)
    assert list_event_types(parse_sse_data(writer.encode_heartbeat())) == ["ping"]
    writer.encode_events(0, TRUNCATED_CALL)
    assert parse_sse_data(writer.encode_heartbeat())[1]["delta"] == {
        "type": "input_json_delta",
        "partial_json": "",
    }


@pytest.mark.parametrize(
    ("end", "tail"),
    [
        (build_finish("length"), ["message_delta", "message_stop"]),
        (build_failed_finish("invalid_tool_call"), ["error"]),
    ],
)
def test_stream_leaves_truncated_tool_call_unclosed(end, tail):
    frames = collect_stream_payloads(MESSAGES, BODY, [*TRUNCATED_CALL, end])
    assert list_event_types(frames) == ["message_start", "content_block_start", "input_json_delta", *tail]


def test_non_streaming_response_omits_truncated_tool_call():
    assert build_response_json(MESSAGES, BODY, [*TRUNCATED_CALL, build_finish("length")])["content"] == []


def test_faults_are_reported_in_stream_and_response():
    events = [Content("a"), build_finish(faults=(FAULT,))]
    *_, delta, stop = collect_stream_payloads(MESSAGES, BODY, events)
    assert (
        delta["turnwright"]
        == stop["turnwright"]
        == build_response_json(MESSAGES, BODY, events)["turnwright"]
        == FAULTS_FIELD
    )


def test_failure_uses_anthropic_error_format():
    response = build_response_json(MESSAGES, BODY, [build_failed_finish("engine_unavailable")], status=503)
    assert response["error"] == {
        "type": "overloaded_error",
        "message": "It went wrong.",
        "code": "engine_unavailable",
    }
    assert (
        collect_stream_payloads(MESSAGES, BODY, [build_failed_finish("engine_unavailable")])[-1] == response
    )


def test_context_overflow_message_matches_client_compaction_pattern():
    response = create_writer(MESSAGES, BODY).build_error_response(
        ApiError.from_cause(PromptTooLongError(140000, 131072))
    )
    error = json.loads(response.body)["error"]
    assert (response.status, error["type"]) == (400, "invalid_request_error")
    assert error["message"] == "prompt is too long: 140000 tokens > 131072 maximum"
    uncounted = build_response_json(
        MESSAGES, BODY, [build_failed_finish("context_length_exceeded")], status=400
    )
    assert "capability_rejected: prompt_too_long" in uncounted["error"]["message"]
