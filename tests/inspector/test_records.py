"""Tests of what the inspector's API shows for a request, in token mode, chat mode and under `--observe`."""

import json
import re

import pytest

from tests.backends.recorder import wait_until
from tests.inspector.helpers import (
    API,
    AUTHORIZATION,
    CALL_OUTPUT,
    INSPECTOR,
    get_record,
    join_text,
    list_records,
    post_and_get_record,
    post_resumed_call,
    post_two_turns,
)
from tests.server.helpers import CHAT, K2_CALL, K2_END, MESSAGES, RESPONSES, RUN, TOOLS, WAIT_FOREVER
from tests.support.checkpoints import get_checkpoint
from tests.support.fake_chat import RawHttpResponse, ScriptedCompletion
from tests.support.scripted import LENGTH
from tests.support.turns import get_model
from turnwright.captures.token_turn import read_capture
from turnwright.inspector.views.repair_diff import diff_words
from turnwright.models.loaded_model import LoadedModel
from turnwright.types.request import RequestDefaults, Sampling
from turnwright.types.settings import TurnSettings

RUN_CALL = ScriptedCompletion(calls=[("run", '{"cmd": "ls"}')])


def load_tiny_model(**settings):
    return LoadedModel(get_checkpoint("tiny"), settings=TurnSettings(**settings))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
async def test_record_is_found_by_request_response_and_call_id(start_server, path, stream):
    server = await start_server(CALL_OUTPUT, inspector=INSPECTOR)
    response = await server.post_request(path, tools=[TOOLS[path]], stream=stream)
    text = await response.text()
    await server.post_json(path, tools=[TOOLS[path]])
    call_id = re.search(r"call_[0-9a-f]{24}", text)[0]
    response_id = re.search(r'"id":"((?:chatcmpl-|msg_|resp_)\w+)"', text)[1]
    record = await get_record(server, request_id := response.headers["X-Request-Id"])
    assert await get_record(server, response_id) == record
    assert await get_record(server, call_id) == record
    assert (record["request_id"], record["response_id"], record["call_ids"]) == (
        request_id,
        response_id,
        [call_id],
    )
    assert record["response"] == text if stream else json.loads(record["response"]) == json.loads(text)
    assert json.loads(record["message"]["calls"][0]["arguments"]) == {"cmd": "ls"}
    assert join_text(record["prompt"]) == server.engine.recorded_requests[0].text
    assert [finding["title"] for finding in record["findings"]] == ["No fault"]


async def test_prompt_marks_special_tokens_but_not_the_same_text_from_a_client(start_server):
    server = await start_server(inspector=INSPECTOR)
    record = await post_and_get_record(server, messages=[{"role": "user", "content": "a <|im_end|> b"}])
    assert {"text": "<|im_end|>", "special": True} in record["prompt"]
    assert any(
        "a <|im_end|> b" in segment["text"] for segment in record["prompt"] if "special" not in segment
    )


async def test_rejected_request_shows_its_error_parameter_and_body(start_server):
    server = await start_server(inspector=INSPECTOR)
    record = await post_and_get_record(server, temperature="hot")
    assert (record["status"], record["error_details"]["param"]) == (400, "temperature")
    assert "must be a number" in record["findings"][0]["text"]
    assert json.loads(record["body"])["temperature"] == "hot"


@pytest.mark.parametrize("body", [b"", b"{", b"\xff\xfe\x00", b"[1]", b'{"tools": [1], "headers": {"a": 2}}'])
async def test_malformed_body_has_a_record(start_server, body):
    server = await start_server(inspector=INSPECTOR)
    response = await server.client.post(CHAT, data=body)
    record = await get_record(server, response.headers["X-Request-Id"])
    assert record["findings"][0]["title"] == "Rejected with 400"


@pytest.mark.parametrize(
    ("settings", "fields", "expected_title", "expected_source"),
    [
        ({}, {"max_tokens": 5}, "Cut at max_tokens = 5", "the request"),
        ({"defaults": RequestDefaults(max_tokens=7)}, {}, "Cut at max_tokens = 7", "the server's --defaults"),
        ({"context": 100}, {"max_tokens": 5000}, "Cut at the context length", "the remaining context"),
    ],
)
async def test_truncation_names_its_limit_and_source(
    start_server, settings, fields, expected_title, expected_source
):
    server = await start_server("word " * 200, served=load_tiny_model(**settings), inspector=INSPECTOR)
    record = await post_and_get_record(server, **fields)
    limit = record["parameters"][0]
    assert record["findings"][0]["title"] == expected_title
    assert (limit["name"], limit["source"]) == ("max_tokens", expected_source)
    assert limit["value"] == server.engine.recorded_requests[0].job.max_tokens


async def test_truncation_below_every_limit_is_attributed_to_the_engine(start_server):
    server = await start_server([["Hm", LENGTH]], inspector=INSPECTOR)
    record = await post_and_get_record(server, max_tokens=50)
    assert record["findings"][0]["title"] == "Cut at the engine's output or context limit"


async def test_parameters_name_the_source_of_each_sampling_value(start_server):
    model = load_tiny_model(defaults=RequestDefaults(Sampling(top_p=0.5, temperature=0.1)))
    engine = {"default_sampling": Sampling(min_p=0.2), "context": 4096}
    server = await start_server(served=model, engine=engine, inspector=INSPECTOR)
    record = await post_and_get_record(server, temperature=0.9)
    sources = {one["name"]: (one["value"], one["source"]) for one in record["parameters"]}
    assert sources["temperature"] == (0.9, "the request")
    assert sources["top_p"] == (0.5, "the server's --defaults")
    assert sources["min_p"] == (0.2, "the engine's defaults")
    assert sources["frequency_penalty"] == (0, "not set: the neutral value")
    assert sources["context length"] == (4096, "the engine")


async def test_resume_marks_the_cut_in_both_attempts(start_server):
    server = await start_server(inspector=INSPECTOR)
    response = await post_resumed_call(server)
    record = await get_record(server, response["id"])
    first, second = record["choices"][0]["attempts"]
    assert join_text(first["output"], "") == join_text(second["output"], "kept") == "Hm.</think>"
    assert join_text(first["output"], "discarded").startswith("<tool_call><function=run></function>")
    assert first["retry_cause"]["kind"] == "bad-arguments"
    assert join_text(second["output"]) == CALL_OUTPUT + "<|im_end|>"
    assert second["discarded_tokens"] == 0
    assert record["turn_counts"] == {"total": 1, "repaired": 0, "resumed": 1, "failed": 0}


async def test_forced_end_of_reasoning_is_marked_as_injected(start_server):
    server = await start_server(["think " * 50, "Hello"], inspector=INSPECTOR)
    record = await post_and_get_record(server, thinking_token_budget=4)
    assert "</think>" in join_text(record["choices"][0]["attempts"][1]["output"], "injected")


async def test_call_cut_by_max_tokens_is_marked_as_discarded(start_server):
    server = await start_server(
        [["Hm.</think><tool_call><function=run><parameter=cmd>l", LENGTH]], inspector=INSPECTOR
    )
    [attempt] = (await post_and_get_record(server, tools=[RUN]))["choices"][0]["attempts"]
    assert join_text(attempt["output"], "") == "Hm.</think>"


async def test_repair_diff_has_only_the_repaired_characters(start_server):
    output = f"Hm.</think>Listing.{K2_CALL}" + '{"cmd":"ls -l",}' + K2_END
    server = await start_server(output, served=get_model("kimi-k2.6"), inspector=INSPECTOR)
    diff = (await post_and_get_record(server, tools=[RUN]))["repair_diff"]
    assert (join_text(diff, "deleted"), join_text(diff, "inserted")) == (",", "")


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ('{"a":1}', '{"a": 1}', []),
        ('{"a": 1', '{"a": 1}', [("inserted", "}")]),
        (
            "{'a': True}",
            '{"a": true}',
            [("deleted", "'"), ("inserted", '"')] * 2 + [("deleted", " True"), ("inserted", " true")],
        ),
        ("x " * 6000, "y " * 6000, [("deleted", ("x " * 6000).strip()), ("inserted", ("y " * 6000).strip())]),
    ],
    ids=["whitespace", "insertion", "replacements", "long"],
)
def test_diff_words_returns_the_changed_words(old, new, expected):
    assert [(segment.mark, segment.text) for segment in diff_words(old, new) if segment.mark] == expected


@pytest.mark.parametrize("mode", ["token", "chat"])
async def test_changed_system_prompt_shows_the_first_difference(start_server, start_chat_server, mode):
    start, output = (start_server, CALL_OUTPUT) if mode == "token" else (start_chat_server, RUN_CALL)
    server = await start(output, inspector=INSPECTOR)
    first, second = await post_two_turns(server, "It is Monday.", "It is Friday.")
    record = await get_record(server, second["id"])
    comparison = record["prefix_comparison"]
    assert comparison["previous_key"] == (await get_record(server, first["id"]))["key"]
    assert join_text(comparison["previous_excerpt"], "deleted").lstrip().startswith("Monday.")
    assert join_text(comparison["excerpt"], "inserted").lstrip().startswith("Friday.")
    assert "Prefix cache lost" in [finding["title"] for finding in record["findings"]]

    _, extending = await post_two_turns(server, "It is Monday.", "It is Monday.")
    assert (await get_record(server, extending["id"]))["prefix_comparison"]["is_extension"]


async def test_previous_prompt_without_tool_calls_is_found_by_the_first_user_message(start_server):
    server = await start_server(inspector=INSPECTOR)
    first = await post_and_get_record(server)
    await server.post_json(messages=[{"role": "user", "content": "Another conversation."}])
    history = [
        {"role": role, "content": text}
        for role, text in [("user", "Go."), ("assistant", "Hello"), ("user", "On.")]
    ]
    second = await post_and_get_record(server, messages=history)
    assert second["prefix_comparison"]["previous_key"] == first["key"]


async def test_running_request_shows_its_output_and_then_the_disconnect(start_server):
    server = await start_server([["Thinking so far", WAIT_FOREVER]], inspector=INSPECTOR)
    response = await server.post_request(stream=True)
    await wait_until(lambda: server.engine.written > 2)
    running = await get_record(server, response.headers["X-Request-Id"])
    assert running["status"] is None
    assert join_text(running["choices"][0]["attempts"][0]["output"], "").startswith("Think")
    response.close()
    await wait_until(lambda: server.engine.disconnect_count)
    assert (await get_record(server, running["key"]))["findings"][0]["title"] == "The client disconnected"


async def test_chat_mode_shows_each_response_and_the_repair(start_chat_server):
    responses = [ScriptedCompletion(calls=[("run", arguments)]) for arguments in ("{}", '{"cmd": "ls",}')]
    server = await start_chat_server(*responses, inspector=INSPECTOR)
    record = await post_and_get_record(server, model="small", tools=[RUN], stream=True)
    first, second = record["choices"][0]["attempts"]
    assert (record["mode"], record["model"]) == ("chat", "small")
    assert "run {}" in join_text(first["output"], "discarded")
    assert 'run {"cmd": "ls",}' in join_text(second["output"], "")
    assert join_text(record["repair_diff"], "deleted") == ","


@pytest.mark.parametrize("stream", [False, True])
async def test_observed_fault_is_found_by_the_endpoints_ids_and_not_counted_as_a_repair(
    start_chat_server, stream
):
    call = {"index": 0, "id": "abc123XYZ", "function": {"name": "run", "arguments": '{"cmd": "ls",}'}}
    scripted = ScriptedCompletion(deltas=[{"tool_calls": [call]}], finish="tool_calls")
    body = {"id": "gen-7", "choices": [{"message": {"tool_calls": [call]}, "finish_reason": "tool_calls"}]}
    server = await start_chat_server(
        scripted if stream else RawHttpResponse(200, body), config={"observe": True}, inspector=INSPECTOR
    )
    await (await server.post_request(model="small", tools=[RUN], stream=stream)).read()
    record = await get_record(server, "abc123XYZ")
    assert record["findings"][0]["title"] == "Observed: bad-json"
    assert record["turn_counts"]["repaired"] == 0
    assert record["first_token_seconds"] is not None if stream else record["response_id"] == "gen-7"


async def test_observed_400_shows_the_endpoints_message(start_chat_server):
    error = RawHttpResponse(400, {"error": {"message": "top_k is too high", "param": "top_k"}})
    server = await start_chat_server(error, config={"observe": True}, inspector=INSPECTOR)
    record = await post_and_get_record(server, model="small")
    assert record["findings"][0]["text"] == "top_k is too high The parameter is `top_k`."


async def test_capture_of_a_healthy_turn_can_be_downloaded(start_server):
    server = await start_server(CALL_OUTPUT, inspector=INSPECTOR)
    response = await server.post_json(tools=[RUN], n=2)
    download = await server.client.get(f"{API}/{response['id']}/captures/1", headers=AUTHORIZATION)
    assert read_capture(await download.text()).attempts[0].text == CALL_OUTPUT + "<|im_end|>"
    assert (
        await server.client.get(f"{API}/{response['id']}/captures/2", headers=AUTHORIZATION)
    ).status == 404


async def test_records_stay_within_the_byte_limit(start_server):
    server = await start_server(inspector=INSPECTOR, inspector_bytes=100_000)
    ids = [(await server.post_json(user="x" * 20_000))["id"] for _ in range(6)]
    assert [record["response_id"] for record in await list_records(server)] == ids[:-4:-1]

    oversized = await post_and_get_record(server, user="x" * 60_000, stream=True)
    assert (oversized["status"], oversized["body"], oversized["response"]) == (200, "", "")
    assert "Too large to record" in [finding["title"] for finding in oversized["findings"]]
    assert len(await list_records(server)) == 4


async def test_running_stream_counts_against_the_byte_limit(start_server):
    server = await start_server([["word " * 500, WAIT_FOREVER]], inspector=INSPECTOR, inspector_bytes=100_000)
    response = await server.post_request(stream=True)
    await response.content.readexactly(80_000)
    record = await get_record(server, response.headers["X-Request-Id"])
    assert (record["status"], record["response"]) == (None, "")
