"""Tests for the errors that a client receives when the engine is overloaded or rejects a request."""

import json

import openai
import pytest

from tests.support.fake_engines import ErrorStep, FakeEngine
from tests.support.outputs import OutputBuilder
from tests.support.scripted import get_remaining_output
from tests.support.serving import serve_on_current_loop
from tests.support.turns import make_chat_body, make_tool
from turnwright.backends.token.connect import connect_engine

OVERLOAD_MESSAGE = "The engine has reached its prefill token backlog limit."
ARGUMENTS = {"path": "a.py", "limit": 7}
BODY = make_chat_body(make_tool("read", strict=True, path="string", limit="integer"), model="any")


async def send_chat_request(fake, **fields):
    model = OutputBuilder("tiny").model
    async with (
        serve_on_current_loop(model, lambda: connect_engine(fake.spec, model.checkpoint)) as url,
        openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client,
    ):
        return await client.chat.completions.create(**BODY, **fields)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("error_response", "status", "header", "value"),
    [
        (ErrorStep(503, OVERLOAD_MESSAGE, {"Retry-After": "30"}), 429, "Retry-After", "30"),
        (ErrorStep(503, OVERLOAD_MESSAGE), 429, "Retry-After", "1"),
        (ErrorStep(413, ""), 502, "x-should-retry", "false"),
        (ErrorStep(308, ""), 502, "x-should-retry", "false"),
    ],
)
async def test_engine_error_sets_client_retry_headers(error_response, status, header, value, stream, tiny):
    with (
        FakeEngine("vllm", tiny.vocabulary, lambda asked: [error_response]) as fake,
        pytest.raises(openai.APIStatusError) as raised,
    ):
        await send_chat_request(fake, tool_choice="required", stream=stream)
    assert (raised.value.status_code, raised.value.response.headers[header]) == (status, value)
    assert len(fake.recorded_requests) == 1


async def test_resume_retried_after_overload_keeps_grammar(tiny):
    speaker = OutputBuilder("tiny")
    incomplete, complete = (
        speaker.build_output("", ("read", {"path": "a.py"})),
        speaker.build_output("", ("read", ARGUMENTS)),
    )

    def generate_output(asked):
        earlier = [incomplete, [ErrorStep(503, OVERLOAD_MESSAGE)]][len(fake.recorded_requests) - 1 :]
        return earlier[0] if earlier else get_remaining_output(complete, tiny.vocabulary.decode(asked.ids))

    with FakeEngine("vllm", tiny.vocabulary, generate_output) as fake:
        [call] = (await send_chat_request(fake)).choices[0].message.tool_calls
    assert json.loads(call.function.arguments) == ARGUMENTS
    _, rejected, retried = fake.recorded_requests
    assert rejected.grammar
    assert retried.body == rejected.body
