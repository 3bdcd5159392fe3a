"""Tests of restoring the reasoning that a client omits from its history."""

import json
import re
import sqlite3
from contextlib import closing

import pytest

from tests.backends.recorder import wait_until
from tests.server.helpers import CHAT, MESSAGES, RESPONSES, RUN, TOOLS, format_run_call
from tests.support.conversations import (
    make_assistant_message,
    make_tool_call,
    make_tool_result,
    make_user_message,
)
from tests.support.fake_chat import ScriptedCompletion
from tests.support.outputs import OutputBuilder
from tests.support.turns import get_model
from tests.support.valkey import ValkeyServer
from turnwright.server.store.config import StoreConfig

REASONING = "A zebra,\n  or 斑马."
ONE_CALL = f"{REASONING}</think>{format_run_call('ls')}"
LS = {"cmd": "ls"}


async def request_tool_calls(server, path=CHAT, **fields):
    """Send a request with tools to `path`, and return the tool call ids in its response."""
    response = await server.post_request(path, tools=[TOOLS[path]], **fields)
    assert response.status == 200
    return list(dict.fromkeys(re.findall(r"call_[0-9a-f]{24}", await response.text())))


def build_history(path, call_id, reasoning=""):
    if path == CHAT:
        turn = make_assistant_message(calls=[make_tool_call(call_id, "run", LS)]) | {
            "reasoning_content": reasoning
        }
        return {"messages": [make_user_message("Go."), turn, make_tool_result(call_id)]}
    if path == MESSAGES:
        thinking = [{"type": "thinking", "thinking": reasoning, "signature": ""}] if reasoning else []
        turn = [*thinking, {"type": "tool_use", "id": call_id, "name": "run", "input": LS}]
        results = [{"type": "tool_result", "tool_use_id": call_id, "content": "ok"}]
        return {
            "messages": [
                make_user_message("Go."),
                {"role": "assistant", "content": turn},
                make_user_message(results),
            ]
        }
    thinking = [{"type": "reasoning", "content": [{"text": reasoning}]}] if reasoning else []
    called = {"type": "function_call", "call_id": call_id, "name": "run", "arguments": json.dumps(LS)}
    output = {"type": "function_call_output", "call_id": call_id, "output": "ok"}
    return {"input": [make_user_message("Go."), *thinking, called, output]}


async def get_engine_request(server, path=CHAT, **fields):
    response = await server.post_request(path, tools=[TOOLS[path]], **fields)
    assert response.status == 200, await response.text()
    return server.engine.recorded_requests[-1]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
@pytest.mark.parametrize("family", ["mimo-v2.6", "kimi-k2.6", "kimi-k3"])
async def test_restored_reasoning_renders_same_prompt_as_client_sent_reasoning(
    start_server, family, path, stream
):
    server = await start_server(
        OutputBuilder(family).build_output("", ("run", LS), reasoning=REASONING), served=get_model(family)
    )
    [call_id] = await request_tool_calls(server, path, stream=stream)
    restored = await get_engine_request(server, path, **build_history(path, call_id))
    explicit = await get_engine_request(server, path, **build_history(path, call_id, REASONING))
    assert REASONING in restored.text
    assert restored.ids == explicit.ids
    assert (await server.get_metrics())["store_reads_total", "reasoning", "hit"] == 1


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
async def test_restored_reasoning_is_sent_to_chat_endpoint(start_chat_server, path):
    server = await start_chat_server(ScriptedCompletion(reasoning=REASONING, calls=[("run", json.dumps(LS))]))
    [call_id] = await request_tool_calls(server, path, model="small", stream=True)
    for reasoning in ("", REASONING):
        await request_tool_calls(server, path, model="small", **build_history(path, call_id, reasoning))
    restored, explicit = (heard.body for heard in server.engine.recorded_requests[1:])
    assert restored == explicit
    assert restored["messages"][1]["reasoning_content"] == REASONING


async def test_client_reasoning_overrides_stored_reasoning_unless_blank(start_server):
    server = await start_server(ONE_CALL)
    [call_id] = await request_tool_calls(server)
    own = (await get_engine_request(server, **build_history(CHAT, call_id, "My own."))).text
    assert "My own." in own
    assert REASONING not in own
    assert REASONING in (await get_engine_request(server, **build_history(CHAT, call_id, " "))).text
    calls = [make_tool_call(call_id, "run", LS)]
    for turn in (
        [make_assistant_message(f"<think>\n{REASONING}\n</think>", calls=calls)],
        [make_assistant_message(reasoning=REASONING), make_assistant_message(calls=calls)],
    ):
        assert (
            await get_engine_request(server, messages=[make_user_message(), *turn, make_tool_result(call_id)])
        ).text.count(REASONING) == 1


async def test_reasoning_is_restored_once_for_turn_with_several_tool_calls(start_server):
    server = await start_server(ONE_CALL + format_run_call("pwd"))
    a, b = await request_tool_calls(server)

    def build_step(*ids, **fields):
        return [
            make_assistant_message(calls=[make_tool_call(id, "run", LS) for id in ids], **fields),
            *map(make_tool_result, ids),
        ]

    for steps in (
        build_step(a, b),
        build_step(b, a),
        build_step(b),
        build_step(a) + build_step(b),
        build_step(a, reasoning=REASONING) + build_step(b),
    ):
        assert (await get_engine_request(server, messages=[make_user_message(), *steps])).text.count(
            REASONING
        ) == 1


async def test_reasoning_is_stored_per_choice(start_server):
    server = await start_server(lambda asked: f"Thought {asked.number}.</think>{format_run_call('ls')}")
    for choice in (await server.post_json(tools=[RUN], n=2))["choices"]:
        text = (
            await get_engine_request(server, **build_history(CHAT, choice["message"]["tool_calls"][0]["id"]))
        ).text
        assert re.findall(r"Thought \d\.", text) == [choice["message"]["reasoning_content"]]


async def test_lookup_misses_for_other_salt_but_not_for_foreign_id_or_empty_reasoning(
    start_server, server_log
):
    server = await start_server([ONE_CALL, f"</think>{format_run_call('ls')}"])
    [call_id] = await request_tool_calls(server, cache_salt="a")
    [no_reasoning_id] = await request_tool_calls(server)
    for salt in ("b", None, "a"):
        text = (await get_engine_request(server, cache_salt=salt, **build_history(CHAT, call_id))).text
        assert (REASONING in text) == (salt == "a")
    for other in ("call_1", no_reasoning_id):
        await get_engine_request(server, **build_history(CHAT, other))
    assert (await server.get_metrics())["store_reads_total", "reasoning", "miss"] == 2
    assert 'recall={"miss":1}' in server_log.text
    assert "zebra" not in server_log.text


async def test_token_counts_include_restored_reasoning(start_server):
    server = await start_server(ONE_CALL)
    [call_id] = await request_tool_calls(server)
    for path, route, key in (
        (CHAT, "/tokenize", "count"),
        (MESSAGES, f"{MESSAGES}/count_tokens", "input_tokens"),
    ):
        counted = await server.post_json(route, tools=[TOOLS[path]], **build_history(path, call_id))
        assert counted[key] == len(
            (await get_engine_request(server, path, **build_history(path, call_id, REASONING))).ids
        )


@pytest.mark.parametrize(
    "plan", [StoreConfig(location="off"), StoreConfig(max_bytes=100)], ids=["off", "full"]
)
async def test_request_is_served_unchanged_when_store_is_off_or_full(start_server, plan):
    server = await start_server(ONE_CALL, store=plan)
    [call_id] = await request_tool_calls(server)
    response = await server.post_json(tools=[RUN], **build_history(CHAT, call_id))
    assert [fault["kind"] for fault in response["turnwright"]["faults"]] == ["reasoning-replay"]
    counted = {key[2] for key in await server.get_metrics() if key[0].startswith("store_")}
    assert counted == (set() if plan.location == "off" else {"too_large", "miss"})


async def test_stream_end_waits_for_store_write(start_server, tmp_path):
    server = await start_server(ONE_CALL, store=StoreConfig(location=tmp_path / "store", timeout_seconds=60))
    await request_tool_calls(server)
    with closing(sqlite3.connect(tmp_path / "store")) as other:
        other.execute("BEGIN IMMEDIATE")
        response = await server.post_request(tools=[RUN], stream=True)
        await wait_until(lambda: not server.engine.running)
        assert (await server.get_metrics())["turns_total", "tool_calls"] == 2
        assert b"[DONE]" not in response.content.read_nowait()
    assert b"[DONE]" in await response.content.read()


@pytest.mark.parametrize("method_name", ["kill", "suspend_process"])
async def test_store_crash_or_hang_does_not_fail_chat_requests(start_server, server_log, method_name):
    with ValkeyServer() as valkey:
        plan = StoreConfig(location=valkey.url, timeout_seconds=60 if method_name == "kill" else 0.2)
        server = await start_server(ONE_CALL, store=plan)
        [call_id] = await request_tool_calls(server)
        getattr(valkey, method_name)()
        for path in (CHAT, MESSAGES, RESPONSES):
            for stream in (False, True):
                assert await request_tool_calls(server, path, stream=stream, **build_history(path, call_id))
        rejected = await server.post_request(RESPONSES, previous_response_id="resp_1")
        assert (rejected.status, (await rejected.json())["error"]["code"]) == (503, "store_unavailable")
        metrics = await server.get_metrics()
        assert metrics["store_reads_total", "reasoning", "unavailable"] == 6
        assert metrics["store_writes_total", "response", "unavailable"] == 2
        assert server_log.text.count("store_down") == 1
        assert valkey.password not in server_log.text


async def test_store_down_at_startup_is_used_after_recovery(start_server, server_log):
    with ValkeyServer() as valkey:
        valkey.kill()
        server = await start_server(ONE_CALL, store=StoreConfig(location=valkey.url, timeout_seconds=60))
        await wait_until(lambda: "store_down" in server_log.text)
        # In the second iteration, the server's connections are stale.
        for _ in range(2):
            valkey.start()
            [call_id] = await request_tool_calls(server)
            assert REASONING in (await get_engine_request(server, **build_history(CHAT, call_id))).text
            valkey.kill()
        assert "store_up" in server_log.text
