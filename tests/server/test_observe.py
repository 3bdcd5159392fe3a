"""Tests of `--observe`, and of `doctor` on its captures."""

import json

import aiohttp
import pytest

from tests.backends.recorder import wait_until
from tests.protocol.helpers import build_call_events, build_finish, build_response_json, encode_stream
from tests.server.helpers import BODIES, CHAT, MESSAGES, RESPONSES, RUN, TOOLS
from tests.support.fake_chat import RawHttpResponse, ScriptedCompletion
from tests.support.turns import make_tool
from tests.turn.chat.helpers import format_tool_call
from turnwright.backends.chat.observer import ResponseObserver
from turnwright.cli import main
from turnwright.protocol import messages, responses
from turnwright.types.events import Content

OBSERVE = {"observe": True}
LEAKED_CALL = ScriptedCompletion(format_tool_call(cmd="ls"))
MISSING_ARGUMENT = ScriptedCompletion(calls=[("run", "{}")])
STREAM = {"Content-Type": "text/event-stream"}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "reply", [LEAKED_CALL, MISSING_ARGUMENT, RawHttpResponse(418, b"No.", {"Retry-After": "9", "X-Own": "1"})]
)
async def test_observe_forwards_request_and_response_bytes_unchanged(start_chat_server, reply, stream):
    server = await start_chat_server(reply, config=OBSERVE | {"model": "small"})
    sent = json.dumps(
        BODIES[CHAT] | {"model": "any", "tools": [RUN], "stream": stream, "z": 1.50}, indent=3
    ).encode()
    headers = {
        "Content-Type": "application/json",
        "X-Title": "app",
        "Authorization": "Bearer sk-1",
        "api-key": "sk-1",
    }
    proxied = await server.client.post(CHAT, data=sent, headers=headers)
    body = await proxied.read()
    [upstream_request] = server.engine.recorded_requests
    assert (
        upstream_request.data,
        upstream_request.headers["X-Title"],
        "sk-1" in str(upstream_request.headers),
    ) == (sent, "app", False)
    async with aiohttp.ClientSession() as client, client.post(server.engine.url + CHAT, data=sent) as direct:
        assert (proxied.status, body) == (direct.status, await direct.read())
        for name in ("Content-Type", "Retry-After", "X-Own"):
            assert proxied.headers.get(name) == direct.headers.get(name)


@pytest.mark.parametrize("data", [b"{not json", b'{"messages": 7}', b'{"messages": [], "grammar": "a"}'])
@pytest.mark.parametrize("path", [CHAT, "/v1/completions", "/v1/audio/speech?x=1"])
async def test_observe_forwards_invalid_request_to_endpoint(start_chat_server, path, data):
    server = await start_chat_server(RawHttpResponse(200, b"Fine."), config=OBSERVE)
    assert await (await server.client.post(path, data=data)).read() == b"Fine."
    assert (server.engine.recorded_requests[0].path, server.engine.recorded_requests[0].data) == (path, data)


async def test_observe_proxies_model_list_and_rejects_path_traversal(start_chat_server):
    server = await start_chat_server(config=OBSERVE)
    assert (await (await server.client.get("/v1/models")).json())["data"][0]["owned_by"] == "library"
    reader, writer = await server.send_raw_request(
        "POST /v1/%2e%2e/api/delete HTTP/1.1\r\nConnection: close", b"{}"
    )
    assert b"Only paths under /v1/" in await reader.read()
    writer.close()


@pytest.mark.parametrize(("reason", "facts"), [("stop", "status=200"), (None, "status=499")])
async def test_observe_logs_499_only_for_disconnect_before_finish_reason(
    start_chat_server, server_log, reason, facts
):
    last = {"choices": [{"delta": {"content": "Bye"}, "finish_reason": reason}]}
    response = await (
        await start_chat_server(ScriptedCompletion(deltas=[last, 3600]), config=OBSERVE)
    ).post_request(stream=True)
    await response.content.readuntil(b"Bye")
    response.close()
    await wait_until(lambda: "observed=" in server_log.text)
    assert facts in server_log.text
    assert ("observed=true" in server_log.text) == bool(reason)


async def test_observer_exception_does_not_affect_response(start_chat_server, monkeypatch, server_log):
    monkeypatch.setattr(ResponseObserver, "feed", lambda *_: 1 / 0)
    server = await start_chat_server(ScriptedCompletion("Hello"), config=OBSERVE)
    assert (await (await server.post_request(stream=True)).read()).endswith(b"[DONE]\n\n")
    assert "ZeroDivisionError" in server_log.text


async def test_observed_faults_are_counted_as_reported(start_chat_server, server_log):
    server = await start_chat_server(LEAKED_CALL, MISSING_ARGUMENT, config=OBSERVE)
    for stream in (False, True):
        await (await server.post_request(tools=[RUN], stream=stream, model="small")).read()
    await wait_until(lambda: server_log.text.count("observed=true") == 2)
    metrics = await server.get_metrics("small")
    counted = {
        key[1:]: count
        for key, count in metrics.items()
        if key[0].startswith(("faults", "repairs", "resumes"))
    }
    assert counted == {("reported", "leaked-call"): 1, ("reported", "bad-arguments"): 1}
    assert '"leaked-call:reported"' in server_log.text
    assert len(server.engine.recorded_requests) == 2


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("path", "wire"), [(MESSAGES, messages.MESSAGES), (RESPONSES, responses.RESPONSES)])
async def test_observe_detects_faults_in_messages_and_responses_apis(
    start_chat_server, server_log, path, wire, stream
):
    body = BODIES[path] | {"tools": [TOOLS[path]]}
    turns = (
        [
            *build_call_events(0, "run", '{"cmd"', ': "ls"}'),
            *build_call_events(1, "run", '{"cmd": "pwd"}'),
            build_finish("tool_calls"),
        ],
        [*build_call_events(0, "run", '{"cmd": 7}'), build_finish("tool_calls")],
        [Content(format_tool_call(cmd="ls")), build_finish()],
    )
    replies = [
        RawHttpResponse(200, encode_stream(wire, body, events), STREAM)
        if stream
        else RawHttpResponse(200, build_response_json(wire, body, events))
        for events in turns
    ]
    server = await start_chat_server(*replies, config=OBSERVE)
    for _ in turns:
        await (await server.post_request(path, **body, stream=stream)).read()
    await wait_until(lambda: server_log.text.count("observed=true") == 3)
    valid, mistyped, leaked = (line for line in server_log.text.splitlines() if "observed" in line)
    assert "faults" not in valid
    assert "prompt_tokens=1000" in valid
    assert "bad-arguments" in mistyped
    assert "leaked-call" in leaked


async def test_doctor_summarizes_observed_captures(start_chat_server, tmp_path, capsys):
    unsafe_name = "<b>[red]\x1b"
    replies = [ScriptedCompletion("Hi")] * 5 + [
        LEAKED_CALL,
        LEAKED_CALL,
        MISSING_ARGUMENT,
        ScriptedCompletion(calls=[("run", '{"c')], finish="length"),
    ]
    server = await start_chat_server(
        *replies,
        ScriptedCompletion(calls=[(unsafe_name, "{}")]),
        config=OBSERVE,
        capture=(directory := tmp_path / "c"),
    )
    for _ in range(10):
        await server.post_request(tools=[RUN, make_tool(unsafe_name, a="string")], model="small")
    await wait_until(lambda: len(list(directory.glob("*.json"))) == 5)
    (directory / "turnwright-capture-0.json").write_text("{cut")

    assert main(["doctor", str(directory), "--html", str(tmp_path / "r.html")]) == 1
    text, page = " ".join(capsys.readouterr().out.split()), (tmp_path / "r.html").read_text()
    headline = "5 of 10 observed turns were faulty (50.0%). Turnwright would have repaired 2 and retried 2."
    assert headline in text
    assert headline in page
    assert "unreadable files: 1" in text
    assert "leaked-call 2 2 0 0" in text
    assert "run 4 2 1 1" in text
    assert "<b>[red]\\x1b 1 0 1 0" in text
    assert "<td>&lt;b&gt;[red]\\x1b</td>" in page

    main(["doctor", str(directory), "--json"])
    (tmp_path / "r.json").write_text(capsys.readouterr().out)
    main(["doctor", str(tmp_path / "r.json")])
    assert " ".join(capsys.readouterr().out.split()) == text


async def test_doctor_passes_fault_free_traffic_and_separates_observed_from_served(
    start_chat_server, tmp_path, capsys
):
    await (await start_chat_server(config=OBSERVE, capture=tmp_path)).post_request()
    await wait_until(lambda: [path for path in tmp_path.iterdir() if not path.suffix])
    assert main(["doctor", str(tmp_path)]) == 0
    assert "0 of 1 observed" in capsys.readouterr().out

    await (await start_chat_server(LEAKED_CALL, capture=tmp_path)).post_request(tools=[RUN])
    await wait_until(lambda: list(tmp_path.glob("*.json")))
    main(["doctor", str(tmp_path), "--json"])
    targets = json.loads(capsys.readouterr().out)["targets"]
    assert [(one["traffic"]["observed"], one["traffic"]["faulty"]) for one in targets] == [
        (True, 0),
        (False, 1),
    ]
