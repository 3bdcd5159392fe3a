"""Regression tests for MiMo's three serving faults, with the OpenAI SDK and the unmodified checkpoint."""

import json

import openai
import pytest

from tests.server.helpers import RUN, format_run_call
from tests.support.conversations import (
    make_assistant_message,
    make_tool_call,
    make_tool_result,
    make_user_message,
)
from tests.support.turns import get_model, make_chat_body

CALLED = make_assistant_message(reasoning="List it.", calls=[make_tool_call("a", "run", {"cmd": "ls"})])
SCENARIOS = {
    "single turn": ([make_user_message()], {}, "Add them.", "Seven"),
    "after a plain turn": (
        [make_user_message(), make_assistant_message("Hello!"), make_user_message()],
        {},
        "Add them.",
        "Seven",
    ),
    "after reasoning": (
        [make_user_message(), make_assistant_message("Hello!", "Greet."), make_user_message()],
        {},
        "Add them.",
        "Seven",
    ),
    "after a result": (
        [make_user_message(), CALLED, make_tool_result("a")],
        {"tools": [RUN]},
        "Add them.",
        "Seven",
    ),
    "calling": (
        [make_user_message(), make_assistant_message("Hello!"), make_user_message()],
        {"tools": [RUN]},
        "Look.",
        format_run_call("ls"),
    ),
    "thinking off": (
        [make_user_message(), make_assistant_message("Hello!"), make_user_message()],
        {"reasoning_effort": "none"},
        "",
        "Seven",
    ),
}


@pytest.mark.parametrize("scenario", SCENARIOS)
async def test_streamed_reasoning_appears_only_in_reasoning_fields(start_server, scenario):
    messages, fields, reasoning, answer = SCENARIOS[scenario]
    server = await start_server(
        f"{reasoning}</think>{answer}" if reasoning else answer, served=get_model("mimo-v2.6")
    )
    async with (
        openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as client,
        client.chat.completions.stream(model="any", messages=messages, extra_body=fields) as stream,
    ):
        message = (await stream.get_final_completion()).choices[0].message
    assert server.engine.recorded_requests[0].text.endswith("<think>" if reasoning else "<think></think>")
    assert [message.model_extra.get(name, "") for name in ("reasoning", "reasoning_content")] == [
        reasoning
    ] * 2
    calls = [(one.function.name, json.loads(one.function.arguments)) for one in message.tool_calls or ()]
    assert (message.content, calls) == (
        (None, [("run", {"cmd": "ls"})]) if scenario == "calling" else (answer, [])
    )


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
async def test_history_reasoning_is_rendered_from_either_field_name(start_server, field):
    server = await start_server(served=get_model("mimo-v2.6"))
    earlier = make_assistant_message(calls=[make_tool_call("a", "run", {"cmd": "ls"})]) | {field: "zebra-41"}
    tokens = (
        await server.post_json(
            "/tokenize", messages=[make_user_message(), earlier, make_tool_result("a")], tools=[RUN]
        )
    )["tokens"]
    assert (await server.post_json("/detokenize", tokens=tokens))["prompt"].count(
        "<think>zebra-41</think>"
    ) == 1


@pytest.mark.parametrize("context", [1_048_576, 32_768])
async def test_default_max_tokens_is_minimum_of_vendor_limit_and_remaining_context(start_server, context):
    server = await start_server(
        " so" * 5000 + "</think>Done", served=get_model("mimo-v2.6"), engine={"context": context}
    )
    response = await server.post_json(**make_chat_body())
    job = server.engine.recorded_requests[0].job
    assert job.max_tokens == min(131_072, context - job.ids.count)
    assert (response["choices"][0]["finish_reason"], response["choices"][0]["message"]["content"]) == (
        "stop",
        "Done",
    )
    assert (job.sampler.temperature, job.sampler.top_p, job.sampler.repetition_penalty) == (1.0, 0.95, 1.05)
