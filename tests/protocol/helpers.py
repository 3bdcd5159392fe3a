"""Helpers that drive an API protocol as the server does, with scripted events instead of a model."""

import json

import pytest

from turnwright.protocol.api import ResponseMetadata
from turnwright.types.errors import RequestError
from turnwright.types.events import CallArguments, CallEnd, CallStart, Fault, Finish, TurnFailure, Usage

USAGE = Usage(prompt_tokens=1000, completion_tokens=30, cached_tokens=800, reasoning_tokens=12)
FAULT = Fault("bad-json", "resumed", "`run` lacks `cmd`", token_index=7, discarded_tokens=3)
FAULTS_FIELD = {
    "faults": [
        {
            "kind": "bad-json",
            "action": "resumed",
            "detail": "`run` lacks `cmd`",
            "choice": 0,
            "token_index": 7,
            "discarded_tokens": 3,
        }
    ],
    "discarded_tokens": 3,
}
TRUNCATED_CALL = [CallStart(0, "call_0", "run"), CallArguments(0, '{"cmd": "rm -r build/ca')]


def build_call_events(index, name, *fragments):
    arguments = [CallArguments(index, fragment) for fragment in fragments]
    return [CallStart(index, f"call_{index}", name), *arguments, CallEnd(index)]


def build_finish(reason="stop", **fields):
    return Finish(reason, USAGE, **fields)


def build_failed_finish(code):
    return Finish("error", USAGE, (FAULT,), failure=TurnFailure(code, "It went wrong."))


def create_writer(protocol, body, **metadata):
    return protocol.read(body).writer(
        ResponseMetadata("served%s", USAGE.prompt_tokens, id="1d", created=1, **metadata)
    )


def parse_sse_data(stream):
    """Parse the `data` of each SSE event in `stream`, splitting with `str.splitlines` as some clients do."""
    lines = [
        line.removeprefix("data: ") for line in stream.decode().splitlines() if line.startswith("data: ")
    ]
    return [line if line == "[DONE]" else json.loads(line) for line in lines]


def encode_stream(protocol, body, events, **metadata):
    writer = create_writer(protocol, body | {"stream": True}, **metadata)
    stream = writer.start() + writer.encode_events(0, events)
    assert writer.ended
    return stream


def collect_stream_payloads(protocol, body, events, **metadata):
    return parse_sse_data(encode_stream(protocol, body, events, **metadata))


def build_response_json(protocol, body, *choices, status=200):
    response = create_writer(protocol, body).build_response(choices)
    assert response.status == status
    return json.loads(response.body)


def assert_rejected(read, body):
    with pytest.raises(RequestError) as raised:
        read(body)
    assert f"`{raised.value.param}`" in str(raised.value)
    return raised.value
