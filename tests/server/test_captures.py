import errno
import json
import shutil
import stat
from pathlib import Path

import aiohttp
import pytest
from msgspec.structs import replace

from tests.server.helpers import (
    K2_CALL,
    K2_END,
    MESSAGES,
    RUN,
    TOOLS,
    WITHOUT_THEN_WITH_CMD,
    ServerFixture,
    format_run_call,
)
from tests.support.conversations import (
    make_assistant_message,
    make_tool_call,
    make_tool_result,
    make_user_message,
)
from tests.support.scripted import ScriptedEngine, script_outputs
from tests.support.serving import serve_on_current_loop
from tests.support.turns import get_model
from tests.test_images import encode_blank_image, to_data_url
from turnwright.captures.token_turn import CaptureContext, TokenTurnSnapshot, replay_token_turn
from turnwright.cli import main
from turnwright.protocol.chat_completions import read_request
from turnwright.server.capture_writer import CaptureWriter
from turnwright.types.errors import EngineError
from turnwright.types.generation import EngineCapabilities, EngineFinish
from turnwright.types.request import Image

TOOL_CALL_LOOP = f"Hm.</think>{format_run_call('ls') * 20}"
IMAGE = make_user_message([{"type": "image_url", "image_url": {"url": to_data_url(encode_blank_image())}}])


async def run_with_capture(
    directory, script, *, name="tiny", times=1, path="/v1/chat/completions", options=(), **fields
):
    """Send `times` requests, stop the server, and return the last response and the capture paths."""
    engine = ScriptedEngine(get_model(name).vocabulary, script, context=fields.pop("context", None))
    async with (
        serve_on_current_loop(get_model(name), engine, capture=directory, **dict(options)) as url,
        aiohttp.ClientSession(url) as client,
    ):
        for number in range(times):
            client.headers["X-Request-Id"] = str(number)
            response = await ServerFixture(url, client, engine).post_json(path, **{"tools": [RUN]} | fields)
    return response, sorted(directory.glob("turnwright-*"))


@pytest.mark.parametrize(
    ("name", "script", "fields"),
    [
        ("tiny", TOOL_CALL_LOOP, {"messages": [IMAGE]}),
        ("tiny", script_outputs(*WITHOUT_THEN_WITH_CMD), {}),
        ("tiny", script_outputs(WITHOUT_THEN_WITH_CMD[0]), {}),
        ("tiny", [["Hm.</think>Café 🦩", EngineError("unavailable", "Gone.")], " again"], {}),
        ("tiny", f"Hm.</think>{format_run_call('ls ' * 99)}", {"max_tokens": 40}),
        ("tiny", f"Hm.</think>{format_run_call('ls ' * 99)}", {"context": 250}),
        ("tiny", ["Hm " * 50, "Yes"], {"thinking_budget": 9}),
        ("kimi-k2.6", f'Hm.</think>{K2_CALL}{{"cmd": "ls"{K2_END}', {}),
        (
            "kimi-k2.6",
            script_outputs(*(f"Hm.</think>{K2_CALL}{text}{K2_END}" for text in ("{}", '{"cmd": "ls"}'))),
            {},
        ),
        ("kimi-k3", ["Hm.", "Yes"], {}),
        ("smollm2", '<tool_call>\n{"name": "run", "arguments": {"cmd": "ls",}}\n</tool_call>', {}),
    ],
)
async def test_capture_replays_to_same_response_without_checkpoint(tmp_path, capsys, name, script, fields):
    response, [path] = await run_with_capture(tmp_path, script, name=name, **fields)
    assert main(["parse", str(path)]) == 0
    replayed = json.loads(capsys.readouterr().out)

    def extract_compared_fields(choice):
        message = choice["message"]
        calls = [entry["function"] for entry in message.get("tool_calls", ())]
        return message["reasoning_content"], message["content"], calls, choice["finish_reason"]

    if "error" in response:
        assert replayed["error"]["code"] == response["error"]["code"]
    else:
        assert extract_compared_fields(replayed) == extract_compared_fields(response["choices"][0])
    assert [fault | {"choice": 0} for fault in replayed["faults"]] == response["turnwright"]["faults"]


async def test_capture_file_has_version_request_and_owner_only_mode(tmp_path, capsys):
    tools = [TOOLS[MESSAGES]]
    _, [path] = await run_with_capture(tmp_path / "new", TOOL_CALL_LOOP, path=MESSAGES, tools=tools)
    record = json.loads(path.read_text())
    assert (record["version"], record["api"], record["request"]["tools"]) == (1, "messages", tools)
    assert TOOL_CALL_LOOP.startswith(record["attempts"][0]["text"])
    assert [stat.S_IMODE(entry.stat().st_mode) for entry in (path, path.parent)] == [0o600, 0o700]

    for text, status, expected_text in [
        (
            "\ufeff" + json.dumps(record, indent=2, sort_keys=True).replace("\n", "\r\n"),
            0,
            '"kind": "storm",\n      "action"',
        ),
        (json.dumps(record | {"version": 2}), 2, "version 2"),
        (json.dumps(record)[:500], 2, "malformed"),
        (json.dumps(record | {"attempts": 7}), 2, "malformed"),
        (json.dumps(record | {"attempts": []}), 0, "no further entry"),
    ]:
        path.write_text(text, encoding="utf-8")
        assert main(["parse", "--family", "mimo", str(path)]) == status
        assert expected_text in "".join(capsys.readouterr())


async def test_fault_free_turn_is_not_captured(tmp_path):
    history = [
        make_user_message(),
        make_assistant_message(calls=[make_tool_call("a", "run", {"cmd": "ls"})]),
        make_tool_result("a"),
    ]
    assert (await run_with_capture(tmp_path, "Hm.</think>Hello", messages=history))[1] == []


async def test_capture_size_limit_evicts_oldest_captures_only(tmp_path, server_log):
    (tmp_path / "notes.json").write_text("mine" * 9999)
    _, [first] = await run_with_capture(tmp_path, TOOL_CALL_LOOP)
    size = first.stat().st_size
    _, paths = await run_with_capture(
        tmp_path, TOOL_CALL_LOOP, times=5, options={"capture_bytes": 3 * size + 100}
    )
    assert [json.loads(path.read_text())["request_id"] for path in paths] == ["2", "3", "4"]
    response, after = await run_with_capture(tmp_path, TOOL_CALL_LOOP, options={"capture_bytes": size - 100})
    assert after == paths
    assert response["choices"]
    assert "capture_skipped" in server_log.text
    assert (tmp_path / "notes.json").exists()


async def test_deleted_capture_directory_is_recreated(tmp_path):
    writer = CaptureWriter(path := tmp_path / "captures", 9999)
    shutil.rmtree(path)
    writer.queue_capture("1", lambda: {"id": 1})
    await writer.close()
    assert [json.loads(file.read_text()) for file in path.iterdir()] == [{"id": 1}]
    assert stat.S_IMODE(path.stat().st_mode) == 0o700


async def test_failed_capture_write_leaves_no_file(tmp_path, monkeypatch, server_log):
    def raise_disk_full(path, data):
        path.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", raise_disk_full)
    response, paths = await run_with_capture(tmp_path, TOOL_CALL_LOOP)
    assert response["choices"]
    assert paths == []
    assert "No space left" in server_log.text


def test_capture_stores_remaining_tokens_when_engine_sizes_images():
    served, engine = get_model("tiny"), EngineCapabilities("any", 500, images=True, sizes_images=True)
    body = {"messages": [make_user_message()]}
    prompt = served.encode_prompt(read_request(body))
    prompt = replace(prompt, images=(Image("data:,"),), length=prompt.length + 10_000)
    [turn] = served.create_turns(prompt, engine)
    turn.start_attempt()
    finish = (turn.attempt.feed(served.vocabulary.encode_output(["Hm."])) + turn.end(EngineFinish("length")))[
        -1
    ]
    context = CaptureContext.from_prompt("id", "chat", served, engine, prompt)
    capture = TokenTurnSnapshot.from_turn(context, turn).build_capture(body, finish)
    assert capture.room_tokens == 500 - prompt.ids.count
    assert replay_token_turn(capture, read_request(body))[1][-1].reason == "length"
