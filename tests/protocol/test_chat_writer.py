import pytest

from tests.protocol.helpers import (
    FAULT,
    FAULTS_FIELD,
    TRUNCATED_CALL,
    build_call_events,
    build_failed_finish,
    build_finish,
    build_response_json,
    collect_stream_payloads,
    create_writer,
    parse_sse_data,
)
from turnwright.protocol.api_error import ApiError
from turnwright.protocol.chat_completions import CHAT
from turnwright.types.events import Content, DecodedLogprob, Logprobs, Reasoning

BODY = {"messages": [{"role": "user", "content": "Hello"}]}
WITH_USAGE = BODY | {"stream_options": {"include_usage": True}}


def extract_deltas(chunks):
    return [choice["delta"] for chunk in chunks if "choices" in chunk for choice in chunk["choices"]]


def test_stream_encodes_each_event_as_delta():
    events = [
        Reasoning("done."),
        Content("Yes"),
        *build_call_events(0, "run", '{"a"', ": 1}"),
        build_finish("tool_calls"),
    ]
    chunks = collect_stream_payloads(CHAT, BODY, events)
    assert extract_deltas(chunks) == [
        {"role": "assistant"},
        {"reasoning_content": "done.", "reasoning": "done."},
        {"content": "Yes"},
        {
            "tool_calls": [
                {"index": 0, "id": "call_0", "type": "function", "function": {"name": "run", "arguments": ""}}
            ]
        },
        {"tool_calls": [{"index": 0, "function": {"arguments": '{"a"'}}]},
        {"tool_calls": [{"index": 0, "function": {"arguments": ": 1}"}}]},
        {},
    ]
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks[:-1]] == [None] * 6 + ["tool_calls"]
    assert {chunk["model"] for chunk in chunks[:-1]} == {"served%s"}
    assert chunks[-1] == "[DONE]"


def test_stream_includes_usage_if_requested_or_vendor_default():
    usage = build_response_json(CHAT, BODY, [build_finish()])["usage"]
    assert usage == {
        "prompt_tokens": 1000,
        "completion_tokens": 30,
        "total_tokens": 1030,
        "prompt_tokens_details": {"cached_tokens": 800},
        "completion_tokens_details": {"reasoning_tokens": 12},
    }
    assert collect_stream_payloads(CHAT, WITH_USAGE, [build_finish()])[-2]["usage"] == usage
    assert (
        collect_stream_payloads(CHAT, BODY, [build_finish()], always_streams_usage=True)[-2]["usage"] == usage
    )
    assert not any("usage" in chunk for chunk in collect_stream_payloads(CHAT, BODY, [build_finish()]))


@pytest.mark.parametrize("body", [BODY, WITH_USAGE])
def test_stream_reports_faults_only_in_last_chunk(body):
    *earlier, last, _ = collect_stream_payloads(CHAT, body, [Content("a"), build_finish(faults=(FAULT,))])
    assert (
        last["turnwright"]
        == build_response_json(CHAT, body, [build_finish(faults=(FAULT,))])["turnwright"]
        == FAULTS_FIELD
    )
    clean = [
        *collect_stream_payloads(CHAT, body, [build_finish()]),
        build_response_json(CHAT, body, [build_finish()]),
    ]
    assert not any("turnwright" in chunk for chunk in earlier + clean)


def test_multiple_choices_finish_independently_and_share_prompt_usage():
    body = WITH_USAGE | {"n": 2}
    first, second = [Content("a"), build_finish(faults=(FAULT,))], [Content("b"), build_finish("length")]
    writer = create_writer(CHAT, body)
    stream = writer.start() + writer.encode_events(0, first) + writer.encode_heartbeat()
    assert not writer.ended
    *chunks, last, _ = parse_sse_data(stream + writer.encode_events(1, second))
    assert [(chunk["choices"][0]["index"], chunk["choices"][0]["finish_reason"]) for chunk in chunks[2:]] == [
        (0, None),
        (0, "stop"),
        (1, None),
        (1, None),
        (1, "length"),
    ]
    response = build_response_json(CHAT, body, first, second)
    assert [choice["message"]["content"] for choice in response["choices"]] == ["a", "b"]
    assert (last["usage"], last["turnwright"]) == (response["usage"], FAULTS_FIELD)
    assert (response["usage"]["prompt_tokens"], response["usage"]["completion_tokens"]) == (1000, 60)


def test_logprobs_are_sent_in_content_chunk():
    masked = DecodedLogprob(b"\xe2", float("-inf"))
    events = [Content("a"), Logprobs((DecodedLogprob(b"a", -0.5, (masked,)),)), build_finish()]
    body = BODY | {"logprobs": True, "top_logprobs": 1}
    top = [{"token": "\ufffd", "logprob": -9999.0, "bytes": [0xE2]}]
    expected = {
        "content": [{"token": "a", "logprob": -0.5, "bytes": [97], "top_logprobs": top}],
        "refusal": None,
    }
    choice = collect_stream_payloads(CHAT, body, events)[1]["choices"][0]
    assert (choice["delta"], choice["logprobs"]) == ({"content": "a"}, expected)
    assert build_response_json(CHAT, body, events)["choices"][0]["logprobs"] == expected


@pytest.mark.parametrize("hide", [{"include_reasoning": False}, {"reasoning": {"exclude": True}}])
def test_excluded_reasoning_changes_response_but_not_request(hide):
    events = [Reasoning("private"), Content("a"), build_finish()]
    assert "private" not in str(
        [collect_stream_payloads(CHAT, BODY | hide, events), build_response_json(CHAT, BODY | hide, events)]
    )
    assert CHAT.read(BODY | hide).request == CHAT.read(BODY).request


def test_heartbeat_has_choice_only_after_first_text():
    plain, counted = (
        create_writer(CHAT, BODY),
        create_writer(CHAT, BODY | {"stream_options": {"include_usage": True}}),
    )
    assert plain.start() + plain.encode_events(0, []) + plain.encode_heartbeat() == b": waiting\n\n"
    assert [chunk["choices"] for chunk in parse_sse_data(counted.start() + counted.encode_heartbeat())] == [
        []
    ]
    stream = plain.encode_events(0, [Content("a")]) + plain.encode_heartbeat()
    assert extract_deltas(parse_sse_data(stream)) == [{"role": "assistant"}, {"content": "a"}, {}]


def test_truncated_tool_call_is_omitted_or_unclosed():
    events = [*TRUNCATED_CALL, build_finish("length")]
    (choice,) = build_response_json(CHAT, BODY, events)["choices"]
    assert "tool_calls" not in choice["message"]
    assert choice["finish_reason"] == "length"
    assert extract_deltas(collect_stream_payloads(CHAT, BODY, events))[-2]["tool_calls"][0]["function"][
        "arguments"
    ].endswith("build/ca")


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("invalid_tool_call", 502),
        ("invalid_response_format", 502),
        ("engine_error", 502),
        ("engine_unavailable", 503),
        ("engine_overloaded", 429),
        ("engine_timeout", 504),
        ("context_length_exceeded", 400),
    ],
)
def test_failure_has_same_error_in_streaming_and_non_streaming_response(code, status):
    events = [*TRUNCATED_CALL, build_failed_finish(code)]
    response = build_response_json(CHAT, BODY, events, status=status)
    assert (response["error"]["code"], response["error"]["message"]) == (code, "It went wrong.")
    assert response["turnwright"] == FAULTS_FIELD
    *chunks, error, _ = collect_stream_payloads(CHAT, BODY, events)
    assert error == response
    assert not any(chunk["choices"][0]["finish_reason"] for chunk in chunks)


def test_writer_ends_with_error_frame_when_last_choice_fails_too():
    writer = create_writer(CHAT, BODY | {"n": 2})
    assert (
        parse_sse_data(writer.encode_events(1, [build_failed_finish("engine_error")]))[-1]["choices"][0][
            "finish_reason"
        ]
        == "error"
    )
    assert not writer.ended
    assert (
        parse_sse_data(writer.encode_events(0, [build_failed_finish("engine_error")]))[0]["error"]["code"]
        == "engine_error"
    )
    assert (
        writer.encode_events(0, [Content("a")])
        + writer.encode_heartbeat()
        + writer.abort(ApiError(503, "Stopping."))
        == b""
    )
