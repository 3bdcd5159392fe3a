"""Tests of `[api-keys]`: each tenant has separate records, caches and usage metrics."""

import json

import pytest

from tests.server.helpers import BODIES, CHAT, MESSAGES, RESPONSES
from tests.support.conversations import make_user_message
from tests.support.fake_chat import RawHttpResponse, ScriptedCompletion
from turnwright.protocol.body_cache import decode_body_cached
from turnwright.server.access import scope_cache_salt

KEYS = {"api_key": "key-unnamed", "tenant_keys": {"search": "key-search", "ads": "key-ads"}}
EMBEDDINGS = "/v1/embeddings"


def set_tenant_key(server, tenant):
    server.client.headers["Authorization"] = f"Bearer key-{tenant}"
    return server


def test_salt_of_unnamed_client_is_unchanged_and_salt_of_tenant_is_stable():
    assert [scope_cache_salt("", salt) for salt in ("", "mine")] == ["", "mine"]
    assert scope_cache_salt("search", "") == "turnwright-tenant-dba23f1d830142db88ff254db124541f"


@pytest.mark.parametrize("other", ["ads", "unnamed"])
@pytest.mark.parametrize("salt", ["", "search", scope_cache_salt("search", "")])
async def test_stored_response_is_unreachable_with_other_key(start_server, other, salt):
    server = await start_server(**KEYS)
    response_id = (await set_tenant_key(server, "search").post_json(RESPONSES))["id"]
    path = f"{RESPONSES}/{response_id}"
    set_tenant_key(server, other)
    assert (
        await server.post_request(RESPONSES, previous_response_id=response_id, cache_salt=salt)
    ).status == 404
    assert (await server.client.get(path, params={"cache_salt": salt})).status == 404
    assert (await server.client.delete(path, params={"cache_salt": salt})).status == 404
    set_tenant_key(server, "search")
    assert (await server.post_request(RESPONSES, previous_response_id=response_id)).status == 200
    assert (await server.client.get(path)).status == 200
    assert (await server.client.delete(path)).status == 200


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES, "/v1/completions"])
async def test_endpoint_gets_distinct_salt_for_each_tenant(start_chat_server, path):
    server = await start_chat_server(**KEYS)
    for tenant in ("search", "search", "ads", "unnamed"):
        await set_tenant_key(server, tenant).post_request(
            path, model="small", cache_salt=scope_cache_salt("search", "")
        )
    await set_tenant_key(server, "search").post_request(path, model="small")
    salts = [request.body["cache_salt"] for request in server.engine.recorded_requests]
    assert salts[0] == salts[1]
    assert len(set(salts)) == 4


@pytest.mark.parametrize("path", [CHAT, EMBEDDINGS])
async def test_tenant_is_served_by_endpoint_that_rejects_cache_salt(start_chat_server, path):
    rejection = RawHttpResponse(
        400, {"error": {"message": "Unrecognized request argument supplied: cache_salt"}}
    )
    server = set_tenant_key(
        await start_chat_server(
            lambda body: rejection if "cache_salt" in body else ScriptedCompletion("Hi"), **KEYS
        ),
        "ads",
    )
    assert [(await server.post_request(path, model="small")).status for _ in range(2)] == [200, 200]
    assert ["cache_salt" in request.body for request in server.engine.recorded_requests] == [
        True,
        False,
        False,
    ]


def test_body_cache_shares_no_objects_between_tenants():
    data = json.dumps(
        BODIES[CHAT] | {"messages": [make_user_message(f"{n} " * 4000) for n in range(20)]}
    ).encode()
    first, other, again = (decode_body_cached(data, tenant)["messages"][0] for tenant in "aba")
    assert again is first
    assert other is not first


async def test_log_line_and_token_metrics_have_client_label(start_server, server_log):
    server = await start_server(**KEYS)
    usage = (await set_tenant_key(server, "search").post_json())["usage"]
    metrics = await server.get_metrics()
    assert metrics["completion_tokens_total", "search"] == usage["completion_tokens"]
    assert metrics["completion_tokens_total", "ads"] == 0
    assert " client=search " in server_log.text
    assert "key-search" not in server_log.text
    assert (await set_tenant_key(server, "unknown").post_request()).status == 401
