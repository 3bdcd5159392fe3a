"""Tests of stored responses: `previous_response_id`, item references, retrieval and deletion."""

import json

import openai
import pytest

from tests.backends.recorder import wait_until
from tests.server.helpers import RESPONSES, TOOLS, WITHOUT_THEN_WITH_CMD, format_run_call, parse_chunks
from tests.support.conversations import make_user_message
from tests.support.fake_chat import ScriptedCompletion
from turnwright.cli import main
from turnwright.server.store.config import StoreConfig
from turnwright.types.errors import EngineError

REQUEST_FIELDS = {"model": "tiny", "tools": [TOOLS[RESPONSES]]}
STEP = f"A zebra.</think>On it.{format_run_call('ls')}"


def create_openai_client(server):
    return openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def build_reference(item):
    return {"type": "item_reference", "id": item["id"]}


async def read_error(http_response):
    error = (await http_response.json())["error"]
    return http_response.status, error["code"], error["param"]


@pytest.mark.parametrize("stream", [False, True])
async def test_previous_response_id_and_references_render_same_prompt_as_full_input(start_server, stream):
    server = await start_server(STEP)

    async def create_response(**fields):
        http_response = await server.post_request(RESPONSES, stream=stream, **REQUEST_FIELDS, **fields)
        return (
            parse_chunks(await http_response.read())[-1]["response"] if stream else await http_response.json()
        )

    response = await create_response(instructions="Only the first time.")
    full_input, referring = [make_user_message("Go.")], [make_user_message("Go.")]
    for _ in range(2):
        assert await (await server.client.get(f"{RESPONSES}/{response['id']}")).json() == response
        output = {"type": "function_call_output", "call_id": response["output"][-1]["call_id"], "output": "a"}
        full_input += [*response["output"], output]
        referring += [
            *map(build_reference, response["output"][:-1]),
            {"id": response["output"][-1]["id"]},
            output,
        ]
        previous_id = response["id"]
        response = await create_response(input=[output], previous_response_id=previous_id)
        assert (response["store"], response["previous_response_id"]) == (True, previous_id)
        await create_response(input=full_input)
        await create_response(input=referring)
        chained, sent, referred = server.engine.recorded_requests[-3:]
        assert chained.ids == sent.ids == referred.ids
        counted = await server.post_json(f"{RESPONSES}/input_tokens", input=referring, **REQUEST_FIELDS)
        assert counted["input_tokens"] == len(sent.ids)
    assert chained.text.count("A zebra.") == 2
    assert "Only the first" not in chained.text


async def test_previous_response_id_expands_history_in_chat_mode(start_chat_server):
    server = await start_chat_server(ScriptedCompletion("Hello"))
    first = await server.post_json(RESPONSES, model="small")
    await server.post_json(RESPONSES, model="small", input="More.", previous_response_id=first["id"])
    body = server.engine.recorded_requests[-1].body
    assert [message["content"] for message in body["messages"]] == ["Go.", "Hello", "More."]
    assert "previous_response_id" not in body


async def test_sdk_retrieves_and_deletes_response_without_affecting_later_one(start_server):
    server = await start_server()
    async with create_openai_client(server) as client:
        first = await client.responses.create(model="tiny", input="A zebra.")
        second = await client.responses.create(model="tiny", input="More.", previous_response_id=first.id)
        assert await client.responses.retrieve(first.id) == first
        await client.responses.delete(first.id)
        for method in (client.responses.retrieve, client.responses.delete):
            with pytest.raises(openai.NotFoundError, match=r"Response .* was not found"):
                await method(first.id)
        with pytest.raises(openai.NotFoundError, match=r"Previous response .* was not found"):
            await client.responses.create(model="tiny", input="More.", previous_response_id=first.id)
        await client.responses.create(model="tiny", input="More.", previous_response_id=second.id)
    assert "A zebra." in server.engine.recorded_requests[-1].text


@pytest.mark.parametrize("fields", [{"store": False}, {"cache_salt": "theirs"}])
async def test_unstored_or_other_salt_response_returns_404(start_server, fields):
    server = await start_server()
    created = await server.post_json(RESPONSES, **fields)
    address = f"{RESPONSES}/{created['id']}"
    assert [
        await read_error(await server.post_request(RESPONSES, previous_response_id=created["id"])),
        await read_error(
            await server.post_request(
                RESPONSES, input=[make_user_message(), build_reference(created["output"][0])]
            )
        ),
        await read_error(await server.client.get(address)),
        await read_error(await server.client.delete(address)),
    ] == [
        (404, "previous_response_not_found", "previous_response_id"),
        (404, "item_not_found", "input[1].id"),
        *[(404, "response_not_found", None)] * 2,
    ]
    assert (await server.get_metrics())["store_reads_total", "response", "miss"] == 4
    assert created["store"] == ("cache_salt" in fields)
    for method in (server.client.get, server.client.delete):
        assert (await method(address, params={"cache_salt": "theirs"})).status == (
            200 if created["store"] else 404
        )


async def test_failed_response_is_not_stored(start_server):
    server = await start_server([["Hm.</think>One, ", EngineError("rejected", "It broke.")]])
    failed = parse_chunks(await (await server.post_request(RESPONSES, stream=True)).read())[-1]["response"]
    assert failed["status"] == "failed"
    assert (await server.client.get(f"{RESPONSES}/{failed['id']}")).status == 404


async def test_store_off_stores_nothing_and_rejects_references(start_server):
    server = await start_server(store=StoreConfig(location="off"))
    created = await server.post_json(RESPONSES, store=True)
    assert created["store"] is False
    assert (await server.client.get(f"{RESPONSES}/{created['id']}")).status == 404
    assert (await server.post_request(RESPONSES, previous_response_id=created["id"])).status == 400
    assert (await server.post_request(RESPONSES, input=[build_reference(created["output"][0])])).status == 400


async def test_invalid_input_error_uses_client_item_index(start_server):
    server = await start_server("Hm.</think>" + "word " * 200, max_body_bytes=10_000)
    created = await server.post_json(RESPONSES)
    for fields, expected in (
        ({"previous_response_id": 7}, (400, None, "previous_response_id")),
        ({"store": "no"}, (400, None, "store")),
        ({"input": [{"type": "item_reference"}]}, (400, None, "input[0].id")),
        ({"previous_response_id": created["id"], "input": 7}, (400, None, "input")),
        ({"previous_response_id": created["id"], "input": [{"role": "x"}]}, (400, None, "input[0].role")),
        ({"input": [build_reference(created["output"][1])] * 20}, (413, "request_too_large", None)),
    ):
        assert await read_error(await server.post_request(RESPONSES, **fields)) == expected


async def test_chained_request_capture_replays_without_store(start_server, tmp_path, capsys):
    server = await start_server(["Hm.</think>Hello", *WITHOUT_THEN_WITH_CMD], capture=tmp_path)
    first = await server.post_json(RESPONSES)
    await server.post_json(RESPONSES, previous_response_id=first["id"], **REQUEST_FIELDS)
    await wait_until(lambda: list(tmp_path.glob("*.json")))
    [path] = tmp_path.glob("*.json")
    assert main(["parse", str(path)]) == 0
    assert json.loads(capsys.readouterr().out)["faults"] == json.loads(path.read_text())["faults"]
