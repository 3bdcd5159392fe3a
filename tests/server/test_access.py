"""Tests of the `Host` and `Origin` checks."""

import asyncio
import json
import os
import re
import shutil
import subprocess

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from tests.server.helpers import BODIES, CHAT
from tests.support.data import skip_missing_dependency
from tests.support.fake_chat import RawHttpResponse

KEYED = {"api_key": "secret"}
ON_NETWORK = {"host": "0.0.0.0"}  # only the policy reads this; the test server listens on loopback
WITH_KEY = {"x-api-key": "secret"}


@pytest.mark.parametrize(
    ("options", "headers"),
    [
        ({}, {"Host": "localhost:8000"}),
        ({}, {"Host": "[::1]:8000"}),
        ({}, {"Host": "10.1.2.3:8000"}),
        ({}, {"Host": "host.docker.internal:8000"}),
        (ON_NETWORK, {"Host": "turnwright:8000"}),
        (ON_NETWORK, {"Host": "turnwright.default.svc.cluster.local"}),
        (ON_NETWORK | KEYED, {"Host": "gpu.example.com"} | WITH_KEY),
        ({"allowed_hosts": ("*.example.com",)}, {"Host": "LLM.example.com.:443"}),
        ({"allowed_hosts": ("*",)}, {"Host": "llm.example.com"}),
        ({}, {"Host": "localhost:3000", "Origin": "http://localhost:3000"}),
        ({}, {"Origin": "https://chat.example.com", "Sec-Fetch-Site": "same-origin"}),
        ({}, {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "cors"}),
        (KEYED, {"Origin": "app://obsidian.md"} | WITH_KEY),
        ({"cors_origins": ("vscode-webview://*",)}, {"Origin": "vscode-webview://1a2b"}),
    ],
)
async def test_request_from_allowed_source_is_served(start_server, options, headers):
    server = await start_server(**options)
    assert (await server.client.post(CHAT, json=BODIES[CHAT], headers=headers)).status == 200


@pytest.mark.parametrize(
    ("options", "headers", "flag"),
    [
        ({}, {"Host": "pages.example:8000", "Origin": "http://pages.example:8000"}, "--allowed-hosts"),
        ({}, {"Host": "localhost.pages.example"}, "--allowed-hosts"),
        ({}, {"Host": "127.0.0.1.pages.example"}, "--allowed-hosts"),
        ({}, {"Host": "printer.local"}, "--allowed-hosts"),
        (ON_NETWORK, {"Host": "pages.example"}, "--allowed-hosts"),
        ({"allowed_hosts": ("*.example.com",)}, {"Host": "notexample.com"}, "--allowed-hosts"),
        (KEYED | {"allowed_hosts": ("a.example",)}, {"Host": "b.example"} | WITH_KEY, "--allowed-hosts"),
        ({}, {"Origin": "https://pages.example"}, "--cors-origins"),
        ({}, {"Origin": "http://127.0.0.1:1"}, "--cors-origins"),
        ({}, {"Origin": "null"}, "--cors-origins"),
        ({}, {"Origin": "chrome-extension://abc"}, "--cors-origins"),
        ({}, {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Mode": "no-cors"}, "--cors-origins"),
        (KEYED, {"Origin": "https://pages.example"} | WITH_KEY, "--cors-origins"),
    ],
)
async def test_request_from_foreign_source_is_rejected_with_flag_name(
    start_chat_server, options, headers, flag
):
    server = await start_chat_server(**options)
    response = await server.client.post(CHAT, data=json.dumps(BODIES[CHAT]), headers=headers)
    assert response.status == 403
    assert flag in (await response.json())["error"]["message"]
    assert server.engine.recorded_requests == []


@pytest.mark.parametrize("options", [ON_NETWORK, ON_NETWORK | KEYED])
async def test_probes_by_pod_address_need_no_key(start_server, options):
    server = await start_server(**options)
    for path in ("/health", "/ready"):
        assert (await server.client.get(path, headers={"Host": "10.244.0.7:8000"})).status == 200


async def test_observe_drops_cors_headers_of_endpoint(start_chat_server):
    cors = {"Access-Control-Allow-Origin": "*", "access-control-allow-credentials": "true", "X-Other": "1"}
    response = await (
        await start_chat_server(RawHttpResponse(200, {}, cors), config={"observe": True})
    ).post_request()
    assert [name for name in cors if name in response.headers] == ["X-Other"]


PAGE = """<body><script type="module">
const body = JSON.stringify({model: "small", messages: [{role: "user", content: "Hi"}]});
const results = {};
for (const [name, url] of Object.entries(SERVERS)) {
  const chat = url + "/v1/chat/completions";
  await fetch(chat, {method: "POST", body, mode: "no-cors"});
  await fetch(url + "/v1/files?limit=1", {mode: "no-cors"});
  results[name] = await fetch(chat, {method: "POST", body, headers: {"Content-Type": "application/json"}})
    .then(response => response.status, () => "blocked");
}
document.body.textContent = "RESULTS" + JSON.stringify(results);
</script>"""


async def test_chromium_page_on_other_loopback_origin_cannot_reach_keyless_server(
    start_chat_server, tmp_path
):
    chromium = shutil.which("chromium") or skip_missing_dependency("needs chromium on PATH")

    async def get_page(_):
        servers = json.dumps({name: server.url for name, server in sites.items()})
        return web.Response(text=PAGE.replace("SERVERS", servers), content_type="text/html")

    app = web.Application()
    app.router.add_get("/", get_page)
    async with TestServer(app, host="127.0.0.1") as pages:
        origin = f"http://127.0.0.1:{pages.port}"
        sites = {
            "default": await start_chat_server(),
            "observe": await start_chat_server(
                RawHttpResponse(200, {}, {"Access-Control-Allow-Origin": "*"}), config={"observe": True}
            ),
            "listed": await start_chat_server(cors_origins=(origin,)),
        }
        flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
        flags += ["--disable-background-networking", "--disable-component-update", "--no-proxy-server"]
        flags += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", f"--user-data-dir={tmp_path}"]
        flags += ["--no-sandbox"] * (os.geteuid() == 0)
        command = [chromium, *flags, "--virtual-time-budget=10000", "--dump-dom", origin]
        browser = await asyncio.to_thread(
            subprocess.run, command, capture_output=True, text=True, timeout=120
        )
    results = json.loads(re.search(r"RESULTS(\{.*?\})", browser.stdout)[1])
    assert results == {"default": "blocked", "observe": "blocked", "listed": 200}
    assert {name: len(server.engine.recorded_requests) for name, server in sites.items()} == {
        "default": 0,
        "observe": 0,
        "listed": 2,
    }
