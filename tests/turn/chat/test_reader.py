"""Tests of `ChatCompletionReader` with different SSE framings and chunk boundaries."""

import json

import pytest

from turnwright.backends.chat.response_reader import ChatCompletionReader
from turnwright.backends.http.errors import UpstreamHttpError
from turnwright.turn.chat.deltas import ResponseAccumulator

CALL = {"id": "a", "function": {"name": "run", "arguments": "{}"}}


def encode_event(delta=None, **choice):
    return f"data: {json.dumps({'choices': [{'delta': delta or {}, **choice}]})}\n\n".encode()


def parse_stream(data, step=10**6):
    """Parse `data` in chunks of `step` bytes. Return the response and whether the endpoint ended it."""
    reader, response = ChatCompletionReader(streamed=True), ResponseAccumulator()
    deltas = [
        delta for start in range(0, len(data), step) for delta in reader.feed(data[start : start + step])
    ]
    for delta in deltas + reader.close():
        response.add(delta)
    return response.build_response(), reader.ended


@pytest.mark.parametrize("step", [1, 7, 10**6])
@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
def test_reader_ignores_comments_and_line_ending_style(line_end, step):
    data = b": alive\n\nevent: message\nid: 1\n" + encode_event({"content": "Hi"}) + b"data:[DONE]\n\n"
    response, ended = parse_stream(data.replace(b"\n", line_end), step)
    assert (response.content, ended) == ("Hi", True)


def test_last_event_is_parsed_without_line_feed_unless_truncated():
    data = encode_event({"content": "Hi"}) + encode_event({"content": "!"}, finish_reason="stop").rstrip()
    assert [(response.content, ended) for response, ended in map(parse_stream, (data, data[:-1]))] == [
        ("Hi!", True),
        ("Hi", False),
    ]


def test_surrogate_pair_split_across_chunks_is_joined():
    fragments = ('{"text": "a\ud83d', "\ude80b\ud83d", "\ude00", '"}')
    data = b"".join(
        encode_event({"tool_calls": [{"index": 0, "function": {"arguments": fragment}}]})
        for fragment in fragments
    )
    assert parse_stream(data)[0].calls[0].arguments == '{"text": "a🚀b😀"}'


@pytest.mark.parametrize(
    "error",
    [
        b'event: error\ndata: {"message": "Overloaded"}',
        b'error: {"message": "Overloaded"}',
        b'data: {"error": {"message": "Overloaded"}}',
        b'data: {"error": "Overloaded", "choices": "none"}',
        b'data: {"object": "error", "message": "Overloaded"}',
    ],
)
def test_error_event_before_done_raises_upstream_error(error):
    with pytest.raises(UpstreamHttpError) as raised:
        parse_stream(encode_event({"content": "Hi"}) + error + b"\n\ndata: [DONE]\n\n")
    assert raised.value.message == "Overloaded"


def test_finish_reason_followed_by_delta_does_not_end_response():
    first = encode_event({"tool_calls": [CALL]}, finish_reason="tool_calls")
    assert parse_stream(first)[1]
    assert not parse_stream(first + encode_event({"tool_calls": [CALL | {"id": "b"}]}))[1]


def test_truncating_finish_reason_is_not_overridden_by_later_stop():
    assert parse_stream(encode_event(finish_reason="content_filter") + encode_event(finish_reason="stop"))[
        0
    ].finish_reason == ("content_filter")


@pytest.mark.parametrize("first", [{"role": "assistant"}, {"content": "Hi", "tool_calls": [CALL]}])
def test_message_in_last_chunk_is_used_only_without_deltas(first):
    response, _ = parse_stream(
        encode_event(first) + encode_event(message={"content": "Hi", "tool_calls": [CALL]})
    )
    assert (response.content, len(response.calls)) == ("Hi", 1)


@pytest.mark.parametrize("data", [b"[]", b"ping", b'{"choices": 1}', b'{"error": ' + b"[" * 10**5, b"\xff"])
def test_invalid_chunk_raises_upstream_error(data):
    with pytest.raises(UpstreamHttpError):
        parse_stream(b"data: " + data + b"\n\n")
