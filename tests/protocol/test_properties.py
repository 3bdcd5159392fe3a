"""Property tests that apply to all three API protocols."""

import copy
import json
import random

import anthropic
import httpx2
import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.protocol.helpers import (
    build_call_events,
    build_finish,
    build_response_json,
    create_writer,
    parse_sse_data,
)
from turnwright.protocol.chat_completions import CHAT
from turnwright.protocol.messages import MESSAGES
from turnwright.protocol.responses import RESPONSES
from turnwright.types.errors import RequestError
from turnwright.types.events import Content, Reasoning
from turnwright.types.request import Message, ToolCall

SCHEMA = {"type": "object", "properties": {"z": {"type": "string"}, "a": {"type": "integer"}}}
PICTURE = "data:image/png;base64,AA=="
ARGUMENTS = '{"z": "é", "a": 1}'
HELLO = {"role": "user", "content": "Hello"}
MESSAGES_EVENT = TypeAdapter(anthropic.types.RawMessageStreamEvent)
RESPONSES_EVENT = TypeAdapter(ResponseStreamEvent)

ONE_CONVERSATION = {
    CHAT: {
        "messages": [
            {"role": "system", "content": "Be brief."},
            {
                "role": "user",
                "content": [
                    {"type": "text", "text": "See"},
                    {"type": "image_url", "image_url": {"url": PICTURE}},
                ],
            },
            {
                "role": "assistant",
                "reasoning_content": "Hm",
                "content": "Look.",
                "tool_calls": [
                    {"id": "c", "type": "function", "function": {"name": "run", "arguments": ARGUMENTS}}
                ],
            },
            {"role": "tool", "tool_call_id": "c", "content": "ok"},
            {"role": "system", "content": "900 tokens left"},
        ],
        "tools": [
            {
                "type": "function",
                "function": {"name": "run", "description": "Runs.", "parameters": SCHEMA, "strict": True},
            }
        ],
        "tool_choice": {"type": "function", "function": {"name": "run"}},
        "response_format": {"type": "json_schema", "json_schema": {"name": "response", "schema": SCHEMA}},
        "reasoning_effort": "low",
        "max_tokens": 64,
        "stop": ["END"],
    },
    MESSAGES: {
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [
            {
                "role": "user",
                "content": [
                    {"type": "text", "text": "See"},
                    {
                        "type": "image",
                        "source": {"type": "base64", "media_type": "image/png", "data": "AA=="},
                    },
                ],
            },
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm", "signature": "s"},
                    {"type": "text", "text": "Look."},
                    {"type": "tool_use", "id": "c", "name": "run", "input": json.loads(ARGUMENTS)},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "ok"}]},
            {"role": "system", "content": "900 tokens left"},
        ],
        "tools": [{"strict": True, "input_schema": SCHEMA, "name": "run", "description": "Runs."}],
        "tool_choice": {"type": "tool", "name": "run"},
        "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
        "thinking": {"type": "adaptive"},
        "max_tokens": 64,
        "stop_sequences": ["END"],
    },
    RESPONSES: {
        "instructions": "Be brief.",
        "input": [
            {
                "role": "user",
                "content": [
                    {"type": "input_text", "text": "See"},
                    {"type": "input_image", "image_url": PICTURE},
                ],
            },
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Look."}]},
            {"type": "function_call", "call_id": "c", "name": "run", "arguments": ARGUMENTS},
            {"type": "function_call_output", "call_id": "c", "output": "ok"},
            {"role": "developer", "content": "900 tokens left"},
        ],
        "tools": [
            {"type": "function", "strict": True, "parameters": SCHEMA, "name": "run", "description": "Runs."}
        ],
        "tool_choice": {"type": "function", "name": "run"},
        "text": {"format": {"type": "json_schema", "name": "response", "schema": SCHEMA}},
        "reasoning": {"effort": "low"},
        "max_output_tokens": 64,
        "stop": ["END"],
    },
}


@pytest.mark.parametrize("wire", [MESSAGES, RESPONSES], ids=lambda wire: wire.name)
def test_equivalent_bodies_parse_to_equal_requests(wire):
    # By repr, so that the order of keys counts too.
    assert repr(wire.read(ONE_CONVERSATION[wire]).request) == repr(CHAT.read(ONE_CONVERSATION[CHAT]).request)


def iter_json_paths(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from iter_json_paths(value[key], (*path, key))


@pytest.mark.parametrize("wire", ONE_CONVERSATION, ids=lambda wire: wire.name)
def test_mutated_field_is_accepted_or_rejected_by_name(wire):
    extras = [
        "stream",
        "stream_options",
        "include",
        "reasoning",
        "thinking",
        "logit_bias",
        "n",
        "metadata",
        "seed",
    ]
    valid = dict.fromkeys(extras) | ONE_CONVERSATION[wire]
    for *path, key in iter_json_paths(valid):
        for invalid_value in (
            None,
            True,
            -1,
            0.5,
            10**400,
            "",
            "x" * 9000,
            [],
            [None],
            [[]],
            [{}],
            {},
            {"type": []},
        ):
            body = parent = copy.deepcopy(valid)
            for step in path:
                parent = parent[step]
            parent[key] = invalid_value
            try:
                writer = create_writer(wire, body)
                assert writer.start() + writer.encode_heartbeat()
            except RequestError as error:
                assert f"`{error.param}`" in str(error)
                assert len(str(error)) < 400


def generate_random_turn(rng):
    """Return random events and the assistant message that they represent."""

    def generate_fragments():
        return rng.choices(
            ["a", " ", "\n\n", '"', "\\", "%b", "\0", "é", "😀", "\u2028", "\x85", "data: "], k=5
        )

    reasoning, content = (generate_fragments() * rng.randint(0, 1) for _ in range(2))
    events = [*map(Reasoning, reasoning), *map(Content, content)]
    calls = []
    for index in range(rng.randint(0 if content else 1, 2)):
        arguments = json.dumps({"z": "".join(generate_fragments()), "a": index}, ensure_ascii=False)
        events += build_call_events(index, "run", arguments[:9], arguments[9:])
        calls.append(ToolCall(f"call_{index}", "run", arguments))
    message = Message(
        "assistant", ("".join(content),) if content else (), None, "".join(reasoning), tuple(calls)
    )
    return [*events, build_finish("tool_calls" if calls else "stop")], message


def create_mock_client(client_class, stream):
    """Create the official client `client_class`, with a mock transport that returns `stream`."""
    response = httpx2.Response(200, content=stream, headers={"content-type": "text/event-stream"})
    http = httpx2.Client(transport=httpx2.MockTransport(lambda request: response))
    return client_class(base_url="http://127.0.0.1:9", api_key="none", http_client=http)


def parse_chat_responses(stream, response_body):
    for chunk in parse_sse_data(stream)[:-1]:
        ChatCompletionChunk.model_validate(chunk)
    with create_mock_client(openai.OpenAI, stream).chat.completions.stream(model="m", messages=[]) as events:
        joined = events.get_final_completion()
    completions = (joined, ChatCompletion.model_validate(response_body))
    return [[completion.choices[0].message.model_dump()] for completion in completions]


def parse_messages_responses(stream, response_body):
    for frame in parse_sse_data(stream):
        assert frame["type"] == "ping" or MESSAGES_EVENT.validate_python(frame)
    with create_mock_client(anthropic.Anthropic, stream).messages.stream(
        model="m", messages=[], max_tokens=1
    ) as events:
        joined = events.get_final_message()
    assert joined.to_dict(exclude_none=True) == anthropic.types.Message.model_validate(response_body).to_dict(
        exclude_none=True
    )
    return [
        [{"role": "assistant", "content": message["content"]}]
        for message in (joined.to_dict(), response_body)
    ]


def parse_responses_outputs(stream, response_body):
    for frame in parse_sse_data(stream):
        RESPONSES_EVENT.validate_python(frame)
    with create_mock_client(openai.OpenAI, stream).responses.stream(model="m", input="") as events:
        text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
        joined = events.get_final_response()
    assert text == joined.output_text
    return [response.model_dump()["output"] for response in (joined, Response.model_validate(response_body))]


@pytest.mark.parametrize(
    ("wire", "key", "replies"),
    [
        (CHAT, "messages", parse_chat_responses),
        (MESSAGES, "messages", parse_messages_responses),
        (RESPONSES, "input", parse_responses_outputs),
    ],
    ids=["chat", "messages", "responses"],
)
def test_official_client_stream_matches_response_and_round_trips(wire, key, replies):
    rng = random.Random(0)
    body = {key: [HELLO]}
    for _ in range(25):
        events, message = generate_random_turn(rng)
        writer = create_writer(wire, body)
        stream = writer.start() + b"".join(
            writer.encode_heartbeat() + writer.encode_events(0, [event]) for event in events
        )
        for history in replies(stream, build_response_json(wire, body, events)):
            assert wire.read({key: [HELLO, *history, HELLO]}).request.messages[1] == message
