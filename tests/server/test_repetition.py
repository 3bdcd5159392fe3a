"""Loops and continuations over HTTP: what is stored, and what the endpoint is sent."""

import itertools

import pytest

from tests.server.helpers import CHAT, RESPONSES, RUN
from tests.support.fake_chat import RawHttpResponse, ScriptedCompletion

MESSAGES = [{"role": "user", "content": "Go."}]
LS = [("run", '{"cmd": "ls"}')]


async def post_and_read(server, path, **fields):
    response = await server.client.post(path, json={"model": "small", **fields})
    return await response.text()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("field", ["reasoning", "content"])
async def test_stored_response_omits_the_loop(start_chat_server, field, stream):
    loop = ScriptedCompletion(deltas=itertools.repeat({field: "zebra " * 100}, 100))
    server = await start_chat_server(loop, ScriptedCompletion("Done.", reasoning="So."))
    text = await post_and_read(server, RESPONSES, input="Go.", stream=stream)
    response_id = text[text.index("resp_") :].partition('"')[0]
    await post_and_read(server, RESPONSES, input="More.", previous_response_id=response_id)
    data = server.engine.recorded_requests[-1].data
    assert (data.count(b"zebra"), b"So." in data) == ((1, False) if field == "content" else (0, True))


async def test_rejected_continuation_is_sent_again_with_a_user_message(start_chat_server):
    server = await start_chat_server(
        ScriptedCompletion("Let me look.", calls=[("run", '{"cmd": "l')]),
        RawHttpResponse(400, {"error": {"message": "Assistant prefill is not supported."}}),
        ScriptedCompletion(calls=LS),
    )
    text = await post_and_read(server, CHAT, messages=MESSAGES, tools=[RUN], stream=True)
    assert '"finish_reason":"tool_calls"' in text
    roles = [message["role"] for message in server.engine.recorded_requests[-1].body["messages"]]
    assert roles == ["user", "assistant", "user"]


async def test_response_without_reasoning_keeps_learned_reasoning_start(start_chat_server):
    reasoned = ScriptedCompletion("Add.\n</think>\n\n7", step=100)
    server = await start_chat_server(
        reasoned, ScriptedCompletion("A title"), ScriptedCompletion(reasoned.content)
    )
    for _ in range(3):
        text = await post_and_read(server, CHAT, messages=MESSAGES, stream=True)
    assert '"reasoning":"Add."' in text
