"""Tests of the inspector through the commands: `serve` with workers, `inspect` and `render`."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import aiohttp
import pytest

from tests.backends.recorder import wait_until
from tests.inspector.helpers import (
    API,
    AUTHORIZATION,
    TOKEN,
    get_record,
    join_text,
    list_records,
    post_resumed_call,
)
from tests.server.helpers import RESPONSES, RUN, ServerFixture
from tests.server.test_processes import list_worker_pids
from tests.support.checkpoints import get_checkpoint_directory
from tests.support.fake_chat import ScriptedCompletion
from tests.support.serving import build_clean_environment
from turnwright.cli import main
from turnwright.cli.inspector_token import TOKEN_VARIABLE


@pytest.mark.skipif(not Path("/proc/thread-self/children").exists(), reason="finds the workers through /proc")
async def test_workers_share_records_and_only_the_terminal_gets_the_token(start_process):
    terminal, stderr = pty.openpty()
    served, server = start_process("--workers", 2, stderr=stderr)
    with open(terminal, errors="replace") as lines:
        token = next(found[1] for line in lines if (found := re.search(r"/inspector#token=(\S+)", line)))
        assert token not in served.read_process_output()
        headers, ids, history = {"Authorization": f"Bearer {token}"}, [], [{"role": "user", "content": "Go."}]
        for stopped, day in zip(list_worker_pids(served), ("Monday", "Friday"), strict=True):
            os.kill(stopped, signal.SIGSTOP)
            ids.append(
                (await server.post_json(RESPONSES, input=history, instructions=day, store=False))["id"]
            )
            os.kill(stopped, signal.SIGCONT)
            history += [{"role": "assistant", "content": "Hello"}, {"role": "user", "content": "On."}]
        first, second = [await (await server.client.get(f"{API}/{id}", headers=headers)).json() for id in ids]
        assert first["key"].partition("-")[0] != second["key"].partition("-")[0]
        assert second["prefix_comparison"]["previous_key"] == first["key"]
        for id in ids:
            await server.client.delete(f"{RESPONSES}/{id}")
        assert await (await server.client.get(API, headers=headers)).json() == {"requests": []}
    os.close(stderr)


@pytest.fixture
async def captures(start_server, start_chat_server, tmp_path):
    """Return a token-mode capture of a resume, a chat-mode capture of a repair, and the first prompt."""
    server = await start_server(capture=tmp_path)
    await post_resumed_call(server)
    await wait_until(lambda: list(tmp_path.glob("*.json")))
    chat = await start_chat_server(ScriptedCompletion(calls=[("run", '{"cmd": "ls",}')]), capture=tmp_path)
    await chat.post_json(model="small", tools=[RUN])
    await wait_until(lambda: len(list(tmp_path.glob("*.json"))) == 2)
    return *sorted(tmp_path.glob("*.json")), server.engine.recorded_requests[0].text


async def test_inspect_serves_saved_captures_without_a_model(captures, tmp_path):
    token_capture, chat_capture, prompt = captures
    (tmp_path / "other.json").write_text("{}")
    command = [sys.executable, "-m", "turnwright", "inspect", tmp_path]
    environment = build_clean_environment(**{TOKEN_VARIABLE: TOKEN})
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert "other.json is not a capture" in process.stderr.readline()
            url = re.fullmatch(r"Open (\S+)/inspector\n", process.stderr.readline())[1]
            async with aiohttp.ClientSession(url) as client:
                server = ServerFixture(url, client, None)
                assert len(await list_records(server)) == 2
                resumed, repaired = [
                    await get_record(server, json.loads(file.read_text())["request_id"])
                    for file in (token_capture, chat_capture)
                ]
                assert (await client.get(API)).status == 401
                assert (await client.get(API, headers=AUTHORIZATION | {"Host": "a.example"})).status == 403
        finally:
            process.terminate()
    assert [finding["title"] for finding in resumed["findings"]] == ["Resumed: bad-arguments"]
    assert join_text(resumed["prompt"]) == prompt
    assert join_text(resumed["choices"][0]["attempts"][1]["output"], "kept") == "Hm.</think>"
    assert join_text(repaired["repair_diff"], "deleted") == ","


async def test_render_prints_a_captures_prompt_with_or_without_the_model(captures, capsys):
    token_capture, chat_capture, prompt = captures
    for arguments in ([token_capture], [get_checkpoint_directory("tiny"), token_capture]):
        assert main(["render", *map(str, arguments)]) == 0
        assert re.sub("[⟦⟧]", "", capsys.readouterr().out).startswith(prompt)
    assert main(["render", str(chat_capture)]) == 2
    assert "MODEL is missing" in capsys.readouterr().err
