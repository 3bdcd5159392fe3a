"""Chat mode in front of strict scripted endpoints."""

import json
import random
import tracemalloc
from itertools import count

import pytest
from aiohttp import web

from tests.server.helpers import BODIES, CHAT, MESSAGES, RESPONSES, RUN, TOOLS
from tests.support.conversations import (
    generate_messages,
    make_assistant_message,
    make_system_message,
    make_tool_call,
    make_tool_result,
    make_user_message,
)
from tests.support.fake_chat import USAGE, FakeChatEndpoint, RawHttpResponse, ScriptedCompletion
from tests.support.strict_chat import RULES, check_rules, list_tool_calls
from tests.support.turns import make_tool

USER, SYSTEM = make_user_message(), make_system_message("Be brief.")
STEP = [
    make_assistant_message(calls=[make_tool_call("call_1", "run", {"cmd": "ls"})]),
    make_tool_result("call_1"),
]
SCHEMA_FORMAT = {"type": "json_schema", "json_schema": {"name": "a", "schema": RUN["function"]["parameters"]}}
NAMED_CHOICE = {"type": "function", "function": {"name": "run"}}
PIXEL = "data:image/gif;base64,R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7"
ARGUMENTS = '{"cmd": "ls"}'


def respond_strictly(*rules):
    """Return a response function that enforces `rules`, and satisfies any other request here."""

    def respond(body):
        is_calling = body.get("tools") and body.get("tool_choice") != "none"
        completion = (
            ScriptedCompletion(calls=[("run", ARGUMENTS)]) if is_calling else ScriptedCompletion(ARGUMENTS)
        )
        completion.step = len(ARGUMENTS)
        return check_rules(rules, body) or completion

    return respond


def generate_body(rng):
    """Return a Chat Completions body with a random mix of the features that `RULES` restrict."""
    messages = generate_messages(rng)
    for message in messages:
        if message["role"] == "system" and rng.random() < 0.3:
            message["role"] = "developer"
        if message.get("tool_calls") and rng.random() < 0.5:
            message.setdefault("reasoning_content", "")
        if message.get("tool_calls") and rng.random() < 0.3:
            message["content"] = message["content"] or None
        if message["role"] in ("user", "tool") and message is not messages[-1] and rng.random() < 0.1:
            message["content"] = [{"type": "image_url", "image_url": {"url": PIXEL}}]
    for _ in range(rng.choice((0, 0, 1, 2))):
        indices = [index for index, message in enumerate(messages) if message["role"] != "tool"]
        messages.insert(rng.choice(indices), rng.choice((USER, SYSTEM, make_assistant_message("Hm."))))
    choice = rng.choice(("auto", "none", "required", NAMED_CHOICE))
    options = [
        {},
        {"tools": [RUN, make_tool("other")], "tool_choice": choice},
        {"response_format": rng.choice((SCHEMA_FORMAT, {"type": "json_object"}))},
    ]
    limit = {rng.choice(("max_tokens", "max_completion_tokens")): rng.choice((100, 32000))}
    return {"model": "small", "messages": messages} | rng.choice(options) | rng.choice(({}, limit))


def summarize_response(body):
    [choice] = body["choices"]
    calls = [call["function"] for call in choice["message"].get("tool_calls") or ()]
    return choice["message"]["content"] or "", calls, choice["finish_reason"], body["usage"]["prompt_tokens"]


@pytest.mark.parametrize("seed", range(24))
async def test_request_that_endpoint_accepts_directly_gets_same_response(start_chat_server, seed):
    """Mix in requests that the endpoint rejects, so that what the server learns applies to the others."""
    rng = random.Random(seed)
    respond = respond_strictly(*rng.sample(sorted(RULES), rng.randint(1, 6)))
    server, bodies = await start_chat_server(respond), (generate_body(rng) for _ in count())
    accepted_bodies = (body for body in bodies if isinstance(respond(body), ScriptedCompletion))
    for _ in range(4):
        for body in (next(accepted_bodies), next(bodies)):
            async with server.client.post(CHAT, json=body) as response:
                proxied = await response.json()
            assert response.status == 200, proxied
            if isinstance(direct := respond(body), ScriptedCompletion):
                assert summarize_response(proxied) == summarize_response(direct.build_completion_body())


@pytest.mark.parametrize(
    ("rules", "fields", "expected_text"),
    [
        (["system-first"], {"messages": [SYSTEM, USER, make_system_message("Hurry.")]}, "Hurry."),
        (["no-developer"], {"messages": [SYSTEM | {"role": "developer"}, USER]}, "Be brief."),
        (["no-system"], {"messages": [SYSTEM, USER]}, r"Be brief.\n\nHello"),
        (["user-required"], {"messages": [SYSTEM, *STEP]}, "done"),
        (["alternating-roles"], {"messages": [USER, *STEP, USER, make_user_message("Stop.")]}, "Stop."),
        (["reasoning-required"], {"messages": [USER, *STEP]}, '"reasoning_content":" "'),
        (["short-call-ids"], {"messages": [USER, *STEP]}, "tool_call_id"),
        (["no-named-choice"], {"tools": [RUN], "tool_choice": NAMED_CHOICE}, '"tool_choice":"required"'),
        (["no-required-choice"], {"tools": [RUN], "tool_choice": "required"}, "Reply with a tool call"),
        (["no-json-schema"], {"response_format": SCHEMA_FORMAT}, "json_object"),
        (["no-json-schema", "no-json-object"], {"response_format": SCHEMA_FORMAT}, "follows this schema"),
        (["max-tokens-range"], {"max_tokens": 32000}, '"max_tokens":8192'),
    ],
)
async def test_adaptation_is_learned_once_for_each_model(start_chat_server, rules, fields, expected_text):
    server = await start_chat_server(respond_strictly(*rules))
    requests, counts = server.engine.recorded_requests, []
    for model in ("small", "small", "large"):
        requests.clear()
        assert (await server.post_request(model=model, **fields)).status == 200
        assert expected_text in requests[-1].data.decode()
        counts.append(len(requests))
    assert counts == [len(rules) + 1, 1, len(rules) + 1]


@pytest.mark.parametrize("path", [MESSAGES, RESPONSES])
async def test_system_entry_after_user_message_reaches_alternating_endpoint(start_chat_server, path):
    server = await start_chat_server(respond_strictly("alternating-roles"))
    await server.post_request(path, **{"input" if path == RESPONSES else "messages": [USER, SYSTEM]})
    assert server.engine.recorded_requests[-1].body["messages"] == [make_user_message("Hello\n\nBe brief.")]


async def test_relaxed_tool_choice_is_still_enforced(start_chat_server):
    server = await start_chat_server(
        lambda body: check_rules(["no-required-choice"], body) or ScriptedCompletion("No.")
    )
    assert (await server.post_json(tools=[RUN], tool_choice="required"))["error"][
        "code"
    ] == "invalid_tool_call"


async def test_call_that_reaches_reduced_max_tokens_is_withheld(start_chat_server):
    truncated = ScriptedCompletion(calls=[("run", ARGUMENTS)], usage=USAGE | {"completion_tokens": 8192})
    server = await start_chat_server(lambda body: check_rules(["max-tokens-range"], body) or truncated)
    [choice] = (await server.post_json(tools=[RUN], max_tokens=32000))["choices"]
    assert (choice["finish_reason"], choice["message"].get("tool_calls")) == ("length", None)


async def test_error_about_one_image_is_not_remembered(start_chat_server):
    error = RawHttpResponse(400, {"error": {"message": "This image format is not supported."}})
    server = await start_chat_server(error, ScriptedCompletion("Hi"))
    messages = [make_user_message([{"type": "image_url", "image_url": {"url": PIXEL}}]), USER]
    for _ in range(2):
        assert (await server.post_request(messages=messages)).status == 200
    assert [b"image_url" in request.data for request in server.engine.recorded_requests] == [
        True,
        False,
        True,
    ]


async def test_empty_reasoning_content_is_forwarded(start_chat_server):
    server, messages = await start_chat_server(), [USER, STEP[0] | {"reasoning_content": ""}, STEP[1]]
    await server.post_request(messages=messages)
    assert server.engine.recorded_requests[0].body["messages"] == messages


async def run_messages_tool_loop(server):
    """Send a Messages request and then its tool result, and return the last upstream assistant message."""
    content = (await server.post_json(MESSAGES, tools=[TOOLS[MESSAGES]]))["content"]
    result = make_user_message([{"type": "tool_result", "tool_use_id": content[-1]["id"], "content": "a"}])
    response = await server.post_request(MESSAGES, messages=[USER, make_assistant_message(content), result])
    assert response.status == 200
    _, assistant, tool = server.engine.recorded_requests[-1].body["messages"]
    assert tool["tool_call_id"] == assistant["tool_calls"][0]["id"]
    return assistant


async def test_endpoint_that_requires_its_call_id_gets_it_back(start_chat_server):
    def respond(body):
        is_foreign = any(call["id"] != "c0" for call in list_tool_calls(body))
        error = RawHttpResponse(400, {"error": {"message": "tool_call_id is not found"}})
        return error if is_foreign else respond_strictly()(body)

    assert (await run_messages_tool_loop(await start_chat_server(respond)))["tool_calls"][0]["id"] == "c0"


async def test_signed_reasoning_is_sent_back_with_its_call(start_chat_server):
    signature, block = {"google": {"thought_signature": "abc"}}, {"type": "reasoning.text", "index": 0}
    call = make_tool_call("own", "run", ARGUMENTS) | {"extra_content": signature}
    fragments = [{"text": "Lo"}, {"text": "ok."}, {"signature": "xyz"}]
    deltas = [*({"reasoning_details": [block | fragment]} for fragment in fragments), {"tool_calls": [call]}]
    server = await start_chat_server(ScriptedCompletion(deltas=deltas), ScriptedCompletion("Hi"))
    assistant = await run_messages_tool_loop(server)
    assert assistant["tool_calls"] == [call]
    assert assistant["reasoning_details"] == [block | {"text": "Look.", "signature": "xyz"}]


async def test_stop_is_not_forwarded_if_model_may_think(start_chat_server):
    server = await start_chat_server(ScriptedCompletion("a\n\nb", "Hm.\n\nYes."))
    assert (await server.post_json(stop=["\n\n"]))["choices"][0]["message"]["content"] == "a"
    assert "stop" not in server.engine.recorded_requests[0].body


async def test_choices_share_one_serialized_body(start_chat_server, monkeypatch):
    async def discard_body(self, request):
        async for _ in request.content.iter_any():
            pass
        return web.json_response(ScriptedCompletion("Hi").build_completion_body())

    monkeypatch.setattr(FakeChatEndpoint, "_handle_request", discard_body)
    server, text = await start_chat_server(), "word " * 800_000
    tracemalloc.start()
    try:
        assert len((await server.post_json(messages=[make_user_message(text)], n=24))["choices"]) == 24
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 16 * len(text)


@pytest.mark.parametrize("path", BODIES)
async def test_prompt_that_ollama_would_truncate_is_an_overflow(start_chat_server, monkeypatch, path):
    handle_request = FakeChatEndpoint._handle_request

    async def handle_ollama_request(self, request):
        if request.path == "/api/ps":
            return web.json_response({"models": [{"name": "small:latest", "context_length": 2048}]})
        return await handle_request(self, request)

    def respond(body):
        prompt = json.dumps(body["messages"])[-2048 * 4 :]
        rendered = RawHttpResponse(200, {"_debug_info": {"rendered_template": prompt}})
        return rendered if body.get("_debug_render_only") else ScriptedCompletion("Hi")

    monkeypatch.setattr(FakeChatEndpoint, "_handle_request", handle_ollama_request)
    server, outcomes = await start_chat_server(respond), []
    for word_count in (10, 1500, 1700):
        server.engine.recorded_requests.clear()
        history = {"input" if path == RESPONSES else "messages": [make_user_message("word " * word_count)]}
        error = (await server.post_json(path, model="small", **history)).get("error")
        probes = ["_debug_render_only" in request.body for request in server.engine.recorded_requests]
        outcomes.append((error and error["code"], probes))
    assert outcomes == [(None, [False]), (None, [True, False]), ("context_length_exceeded", [True])]
