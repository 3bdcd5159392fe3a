"""Tests of who can open the inspector, and of what it never shows."""

import os

import pytest

from tests.inspector.helpers import (
    API,
    AUTHORIZATION,
    INSPECTOR,
    TOKEN,
    get_record,
    list_records,
    post_and_get_record,
)
from tests.server.helpers import BODIES, CHAT, RESPONSES
from tests.support.fake_chat import RawHttpResponse
from turnwright.cli import build_parser
from turnwright.cli.inspector_token import TOKEN_VARIABLE, read_inspector_options
from turnwright.cli.serve import read_worker_config
from turnwright.server.store.config import StoreConfig
from turnwright.types.errors import SetupError

KEYS = {"red": "red-team-key", "blue": "blue-team-key"}


def build_bearer(key):
    return {"Authorization": f"Bearer {key}"}


async def test_inspector_is_off_by_default(start_server):
    server = await start_server()
    assert TOKEN_VARIABLE in await (await server.client.get("/inspector")).text()
    assert (await server.client.get(API, headers=AUTHORIZATION)).status == 404


async def test_api_accepts_only_the_token_and_the_token_is_no_api_key(start_server):
    server = await start_server(inspector=INSPECTOR, api_key="client-key", tenant_keys=KEYS)
    id = (await server.client.post(CHAT, json=BODIES[CHAT], headers=build_bearer("client-key"))).headers[
        "Request-Id"
    ]
    for path in (API, f"{API}/{id}", f"{API}/{id}/captures/0"):
        for headers in ({}, build_bearer("client-key"), build_bearer(KEYS["red"]), {"x-api-key": TOKEN}):
            assert (await server.client.get(path, headers=headers, params={"token": TOKEN})).status == 401
        assert (await server.client.get(path, headers=AUTHORIZATION)).status == 200
    assert (await server.client.post(CHAT, json=BODIES[CHAT], headers=AUTHORIZATION)).status == 401


@pytest.mark.parametrize("path", ["/inspector", API])
@pytest.mark.parametrize("headers", [{"Host": "rebound.example"}, {"Origin": "http://127.0.0.1:1"}])
async def test_foreign_host_or_origin_is_rejected_even_with_the_token(start_server, path, headers):
    server = await start_server(inspector=INSPECTOR)
    assert (await server.client.get(path, headers=AUTHORIZATION | headers)).status == 403


async def test_inspector_requests_are_not_logged_counted_or_recorded(start_server, server_log):
    server = await start_server(inspector=INSPECTOR)
    await server.client.get("/inspector")
    assert await list_records(server) == []
    assert server_log.text == ""
    assert not [key for key in await server.get_metrics() if key[0] == "requests_total"]


async def test_record_and_capture_have_no_credential(start_server):
    server = await start_server(inspector=INSPECTOR, api_key="SECRET-1")
    tool = {"type": "mcp", "server_label": "a", "authorization": "SECRET-2", "headers": {"X-Key": "SECRET-3"}}
    headers = build_bearer("SECRET-1") | {"Cookie": "a=SECRET-4", "x-api-key": "SECRET-5"}
    body = {"input": "Go.", "tools": [tool], "api_key": "SECRET-6"}
    served = await server.client.post(RESPONSES, json=body, headers=headers, params={"key": "SECRET-7"})
    await server.client.post(RESPONSES, data=b'{"api_key": "SECRET-8", ', headers=headers)
    await server.client.post(RESPONSES, json=body, headers=build_bearer("SECRET-9"))
    records = await list_records(server)
    assert [record["status"] for record in records] == [401, 400, 200]
    paths = [
        API,
        f"{API}/{served.headers['Request-Id']}/captures/0",
        *(f"{API}/{one['key']}" for one in records),
    ]
    for path in paths:
        response = await server.client.get(path, headers=AUTHORIZATION)
        assert response.status == 200
        assert "SECRET" not in await response.text()


@pytest.mark.parametrize("observe", [False, True])
async def test_record_has_no_engine_key(start_chat_server, observe):
    error = RawHttpResponse(400, {"error": {"message": "The key SECRET-engine-key may not use this model."}})
    config = {"observe": observe, "engine_api_key": "SECRET-engine-key"}
    server = await start_chat_server(error, config=config, inspector=INSPECTOR)
    assert "SECRET" not in str(await post_and_get_record(server, model="small"))


@pytest.mark.parametrize("store", ["temporary", "off"])
async def test_delete_removes_only_the_owners_record(start_server, store):
    server = await start_server(inspector=INSPECTOR, tenant_keys=KEYS, store=StoreConfig(location=store))
    red, blue = map(build_bearer, KEYS.values())
    kept, deleted = [
        (await (await server.client.post(RESPONSES, json={"input": "Go."}, headers=red)).json())["id"]
        for _ in range(2)
    ]
    await server.client.delete(f"{RESPONSES}/{deleted}", headers=blue)
    await server.client.delete(f"{RESPONSES}/{deleted}")
    assert (await get_record(server, deleted))["client"] == "red"
    await server.client.delete(f"{RESPONSES}/{deleted}", headers=red)
    assert [record["response_id"] for record in await list_records(server)] == [kept]


@pytest.mark.parametrize(
    ("variable", "is_terminal", "expected_url"),
    [
        ("", False, None),
        ("off", True, None),
        (TOKEN, False, "/inspector"),
        (TOKEN, True, "/inspector"),
        ("", True, "/inspector#token"),
    ],
)
def test_url_has_a_token_only_if_it_is_generated_for_a_terminal(
    monkeypatch, variable, is_terminal, expected_url
):
    monkeypatch.setenv(TOKEN_VARIABLE, variable)
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    options = read_inspector_options()
    assert (options and options.format_url("").partition("=")[0]) == expected_url
    assert TOKEN_VARIABLE not in os.environ


@pytest.mark.parametrize("token", ["$TOKEN", "true", "two words"])
def test_invalid_token_is_rejected(monkeypatch, token):
    monkeypatch.setenv(TOKEN_VARIABLE, token)
    with pytest.raises(SetupError, match=TOKEN_VARIABLE):
        read_inspector_options()


def test_token_that_equals_an_api_key_is_rejected():
    with pytest.raises(SetupError, match="equals an API key"):
        read_worker_config(build_parser().parse_args(["serve", "--api-key", TOKEN]), INSPECTOR)
