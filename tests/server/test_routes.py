import pytest

from tests.server.helpers import BODIES, CHAT, MESSAGES
from tests.support.turns import get_model, make_chat_body

KEY = "sk-the-right-key"
GUARDED = [
    *(
        ("POST", path)
        for path in (*BODIES, "/v1/messages/count_tokens", "/v1/completions", "/tokenize", "/detokenize")
    ),
    *(("GET", path) for path in ("/v1/models", "/v1/models/tiny", "/metrics", "/nowhere", "/health/x", CHAT)),
]


async def test_models_route_lists_and_finds_id_with_slashes(start_server):
    server = await start_server(served_model_name="org/team/model", engine={"context": 4096})
    [card] = (await (await server.client.get("/v1/models?limit=1000")).json())["data"]
    assert (card["id"], card["object"], card["max_model_len"]) == ("org/team/model", "model", 4096)
    for encoded_id in ("org/team/model", "org%2Fteam%2Fmodel"):
        assert await (await server.client.get(f"/v1/models/{encoded_id}")).json() == card
    assert (await server.client.get("/v1/models/other")).status == 404


async def test_ready_depends_on_engine_and_health_does_not(start_server):
    server = await start_server()
    for is_ready, statuses in [(True, [200, 200]), (False, [200, 503])]:
        server.engine.is_ready = is_ready
        assert [(await server.client.get(path)).status for path in ("/health", "/ready")] == statuses


async def test_tokenize_and_count_tokens_match_engine_prompt(start_server):
    server = await start_server(engine={"context": 4096})
    usage = (await server.post_json())["usage"]
    [asked] = server.engine.recorded_requests
    assert await server.post_json("/tokenize", **make_chat_body()) == {
        "count": len(asked.ids),
        "max_model_len": 4096,
        "tokens": asked.ids,
    }
    assert await server.post_json("/detokenize", tokens=asked.ids) == {"prompt": asked.text}
    assert await server.post_json("/v1/messages/count_tokens?beta=true", **make_chat_body()) == {
        "input_tokens": usage["prompt_tokens"]
    }


async def test_tokenize_counts_prompt_longer_than_context(start_server):
    server = await start_server(engine={"context": 4})
    assert (await server.post_json("/tokenize", **make_chat_body()))["count"] > 4


@pytest.mark.parametrize("prompt", ["", "Hello 🦩", "<|im_end|>"])
async def test_tokenize_round_trips_raw_prompt_as_plain_text(start_server, prompt):
    server = await start_server()
    tokens = (await server.post_json("/tokenize", prompt=prompt))["tokens"]
    assert len(tokens) != 1
    assert await server.post_json("/detokenize", tokens=tokens) == {"prompt": prompt}


async def test_unknown_route_or_method_returns_api_specific_error(start_server):
    server = await start_server()
    not_found = await server.client.post("/chat/completions")
    assert not_found.status == 404
    assert CHAT in (await not_found.json())["error"]["message"]
    not_found = await server.client.get("/v1/files", headers={"anthropic-version": "2023-06-01"})
    assert (await not_found.json())["error"]["type"] == "not_found_error"
    for path, kind in [(CHAT, None), (MESSAGES, "error")]:
        not_allowed = await server.client.get(path)
        assert (not_allowed.status, not_allowed.headers["Allow"], (await not_allowed.json()).get("type")) == (
            405,
            "POST",
            kind,
        )


async def test_api_key_is_required_on_all_routes_except_probes(start_server):
    server = await start_server(api_key=KEY)
    for method, path in GUARDED:
        response = await server.client.request(method, path, json=make_chat_body())
        assert (response.status, (await response.json())["error"]["type"]) == (401, "authentication_error"), (
            path
        )
    assert [(await server.client.get(path)).status for path in ("/health", "/ready")] == [200, 200]
    assert server.engine.recorded_requests == []


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        (f"Authorization: Bearer {KEY}", b"200"),
        (f"authorization: bearer  {KEY}", b"200"),
        (f"X-Api-Key: {KEY}", b"200"),
        (f"Authorization: Bearer stale\r\nx-api-key: {KEY}", b"200"),
        (f"Authorization: Bearer {KEY}\r\nx-api-key: stale", b"200"),
        (f"Authorization: Bearer {KEY[:-1]}", b"401"),
        (f"Authorization: Bearer {KEY}x", b"401"),
        (f"Authorization: Basic {KEY}", b"401"),
        ("Authorization: Bearer", b"401"),
        ("x-api-key: clé \udcff", b"401"),
    ],
    ids=ascii,
)
async def test_api_key_is_accepted_in_either_header(start_server, headers, status):
    server = await start_server(api_key=KEY)
    reader, writer = await server.send_raw_request(f"GET /v1/models HTTP/1.1\r\n{headers}")
    assert (await reader.readline()).split()[1] == status
    writer.close()


@pytest.mark.parametrize("stream", [False, True])
async def test_response_has_request_id_and_keeps_valid_client_id(start_server, stream):
    server = await start_server()

    async def get_request_id(headers, path=CHAT):
        response = await server.client.post(path, json=make_chat_body(stream=stream), headers=headers)
        assert response.headers["Request-Id"] == response.headers["X-Request-Id"]
        return response.headers["X-Request-Id"]

    assert await get_request_id({"X-Request-Id": "trace-7"}) == "trace-7"
    fresh = {
        await get_request_id({}),
        await get_request_id({}, "/nowhere"),
        await get_request_id({"X-Request-Id": "a status=200"}),
    }
    assert len(fresh) == 3
    assert all(id.startswith("req_") for id in fresh)


async def test_detokenize_rejects_output_over_max_body_size(start_server):
    server = await start_server(max_body_bytes=1000)
    special_token_id = get_model("tiny").vocabulary.special_token_ids["<|im_start|>"]
    assert await server.post_json("/detokenize", tokens=[special_token_id] * 80) == {
        "prompt": "<|im_start|>" * 80
    }
    response = await server.client.post("/detokenize", json={"tokens": [special_token_id] * 90})
    assert (response.status, (await response.json())["error"]["param"]) == (400, "tokens")
