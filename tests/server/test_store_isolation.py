"""Tests of stored reasoning's isolation by model, its deletion, and linear storage growth."""

import json
import os
import sqlite3
import time
from contextlib import closing

import aiohttp
import pytest
import time_machine

from tests.server.helpers import (
    CHAT,
    MESSAGES,
    RESPONSES,
    TOOLS,
    ServerFixture,
    format_run_call,
    parse_chunks,
)
from tests.server.test_reasoning_restore import (
    LS,
    ONE_CALL,
    REASONING,
    build_history,
    get_engine_request,
    request_tool_calls,
)
from tests.support.conversations import make_user_message
from tests.support.fake_chat import FakeChatEndpoint, ScriptedCompletion
from tests.support.serving import serve_model_configs
from turnwright.backends.model_config import ModelConfig
from turnwright.server.store.config import StoreConfig

TOOL_TURN = ScriptedCompletion(reasoning="A zebra.", calls=[("run", json.dumps(LS))])
WITH_TOOLS = {"tools": [TOOLS[RESPONSES]]}


def build_tool_output(response):
    return {"type": "function_call_output", "call_id": response["output"][-1]["call_id"], "output": "ok"}


def build_continuations(response):
    """Return the path and fields of each kind of request that continues `response` without its reasoning."""
    call_id, output = response["output"][-1]["call_id"], build_tool_output(response)
    references = [{"type": "item_reference", "id": item["id"]} for item in response["output"]]
    return [
        (CHAT, build_history(CHAT, call_id)),
        (RESPONSES, build_history(RESPONSES, call_id)),
        (RESPONSES, {"input": [output], "previous_response_id": response["id"]}),
        (RESPONSES, {"input": [make_user_message("Go."), *references, output]}),
    ]


@pytest.mark.parametrize("shares_endpoint", [False, True])
async def test_reasoning_is_restored_only_for_originating_model(shares_endpoint):
    async with FakeChatEndpoint(TOOL_TURN) as local, FakeChatEndpoint(TOOL_TURN) as hosted:
        plans = [ModelConfig(engine=f"chat={local.url}")]
        if not shares_endpoint:
            # Only the endpoint differs: it knows the model by the same name.
            engine = f"chat={hosted.url}"
            plans.append(
                ModelConfig(model="small", served_model_name="other", engine=engine, is_default=False)
            )
        async with serve_model_configs(*plans) as url, aiohttp.ClientSession(url) as client:
            server = ServerFixture(url, client, local)
            response = await server.post_json(RESPONSES, model="small", **WITH_TOOLS)
            [call_id] = await request_tool_calls(server, model="small")
            sent_back = await server.post_json(
                RESPONSES, model="small", **build_history(RESPONSES, "call_1", "A zebra."), **WITH_TOOLS
            )
            for path, fields in [
                *build_continuations(response),
                (CHAT, build_history(CHAT, call_id)),
                (
                    RESPONSES,
                    {"input": [build_tool_output(sent_back)], "previous_response_id": sent_back["id"]},
                ),
            ]:
                await request_tool_calls(server, path, model="other", **fields)
                assert b"zebra" not in (local if shares_endpoint else hosted).recorded_requests[-1].data
                await request_tool_calls(server, path, model="small", **fields)
                assert b"zebra" in local.recorded_requests[-1].data


async def test_chain_across_models_keeps_reasoning_per_model(start_chat_server):
    server = await start_chat_server(
        lambda body: ScriptedCompletion("Done.", reasoning=f"By {body['model']}.")
    )
    previous_id = None
    for name in ("small", "other", "small"):
        previous_id = (await server.post_json(RESPONSES, model=name, previous_response_id=previous_id))["id"]
    messages = server.engine.recorded_requests[-1].body["messages"]
    assert [message.get("reasoning_content") for message in messages[1::2]] == ["By small.", None]


@pytest.mark.parametrize("stream", [False, True])
async def test_store_false_skips_reasoning_on_responses_but_not_on_chat(start_server, stream):
    server = await start_server(ONE_CALL)
    for path in (RESPONSES, CHAT):
        [call_id] = await request_tool_calls(server, path, store=False, stream=stream)
        assert (
            REASONING in (await get_engine_request(server, path, **build_history(path, call_id))).text
        ) == (path == CHAT)


@pytest.mark.parametrize("cause", ["deleted", "expired"])
async def test_removed_response_keeps_messages_but_not_reasoning_in_later_response(start_server, cause):
    server = await start_server(
        lambda asked: f"Reasoning {asked.number}.</think>Text {asked.number}.{format_run_call('ls')}",
        store=StoreConfig(ttl_seconds=1000),
    )
    first = await server.post_json(RESPONSES, **WITH_TOOLS)
    with time_machine.travel(time.time() + 600) as clock:
        second = await server.post_json(
            RESPONSES, input=[build_tool_output(first)], previous_response_id=first["id"], **WITH_TOOLS
        )
        if cause == "deleted":
            await server.client.delete(f"{RESPONSES}/{first['id']}", raise_for_status=True)
        else:
            clock.shift(600)
        chained = await get_engine_request(
            server, RESPONSES, input=[build_tool_output(second)], previous_response_id=second["id"]
        )
        by_call_id = await get_engine_request(server, **build_history(CHAT, first["output"][-1]["call_id"]))
    assert "Text 0." in chained.text
    assert "Reasoning 1." in chained.text
    assert "Reasoning 0." not in chained.text + by_call_id.text


@pytest.mark.parametrize("is_chained", [True, False], ids=["previous_response_id", "whole history"])
async def test_long_conversation_is_stored_once_and_erased_with_last_response(
    start_chat_server, tmp_path, is_chained
):
    # Each turn adds 20 kB once compressed, so 20 full copies would take 4.2 MB.
    plan = StoreConfig(location=tmp_path / "store", max_bytes=500_000, timeout_seconds=60)
    server = await start_chat_server(ScriptedCompletion("Done."), store=plan)
    response_ids, conversation = [(await server.post_json(RESPONSES, model="small"))["id"]], []
    previous_id = None
    for _ in range(20):
        conversation.append(make_user_message(os.urandom(20_000).hex()))
        fields = {"input": conversation[-1:], "previous_response_id": previous_id}
        response = await server.post_json(
            RESPONSES, model="small", **fields if is_chained else {"input": conversation}
        )
        conversation += response["output"]
        response_ids.append(previous_id := response["id"])
    for response_id in response_ids[:-1]:
        assert (await server.client.delete(f"{RESPONSES}/{response_id}")).status == 200

    await server.post_json(RESPONSES, model="small", previous_response_id=previous_id, store=False)
    contents = [message["content"] for message in server.engine.recorded_requests[-1].body["messages"]]
    assert contents[:-1:2] == [item["content"] for item in conversation[::2]]
    await server.client.delete(f"{RESPONSES}/{previous_id}", raise_for_status=True)
    with closing(sqlite3.connect(plan.location)) as database:
        assert database.execute("SELECT key FROM contents").fetchall() == []


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("plan", "cause"),
    [({"max_bytes": 100}, "too_large"), ({"timeout_seconds": 0.1}, "unavailable")],
)
async def test_failed_store_write_sets_store_false_and_store_error(
    start_server, tmp_path, plan, cause, stream
):
    server = await start_server(store=StoreConfig(location=tmp_path / "store", **plan))
    with closing(sqlite3.connect(tmp_path / "store")) as other:
        if cause == "unavailable":
            other.execute("BEGIN IMMEDIATE")
        body = await (await server.post_request(RESPONSES, stream=stream)).read()
    if stream:
        events = parse_chunks(body)
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
    response = events[-1]["response"] if stream else json.loads(body)
    assert (response["status"], response["store"]) == ("completed", False)
    assert response["turnwright"] == {"faults": [], "discarded_tokens": 0, "store_error": cause}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [CHAT, MESSAGES])
async def test_failed_reasoning_write_sets_store_error(start_server, path, stream):
    server = await start_server(ONE_CALL, store=StoreConfig(max_bytes=100))
    body = await (await server.post_request(path, tools=[TOOLS[path]], stream=stream)).read()
    last_object = parse_chunks(body)[-1] if stream else json.loads(body)
    assert b'"call_' in body
    assert last_object["turnwright"] == {"faults": [], "discarded_tokens": 0, "store_error": "too_large"}
