"""Runs two replicas, Valkey, a router and two engines under load, kills an engine and reloads a replica.

    python -m benchmarks.topology [--clients 24] [--seconds 60] [--token-seconds 0.05]

Two replicas share Valkey and send token ids through vllm-router, which must be on the PATH, to two engines.
Each engine is vLLM's real Rust frontend on a scripted core. As in the soak, a response is a function of its
prompt. A conversation's second turn goes to the other replica, and is right only if that restores the
first turn's reasoning. The run fails on a wrong response, and only counts those that end in an error.
"""

import argparse
import asyncio
import itertools
import json
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import aiohttp

from benchmarks.soak import (
    build_expected_texts,
    build_first_turn,
    build_second_turn,
    read_prompt,
    read_stream,
)
from tests.backends.rust_frontends import run_rust_frontend
from tests.server.helpers import RESPONSES, TOOLS, format_run_call
from tests.support.checkpoints import get_checkpoint
from tests.support.fake_engines import WaitStep
from tests.support.routers import run_router
from tests.support.scripted import encode_output_text
from tests.support.serving import run_serve_command
from tests.support.valkey import ValkeyServer

MODEL = "mimo-v2.6"
KEYS = {"search": "sk-search", "support": "sk-support"}
KEYS_AFTER_RELOAD = KEYS | {"added": "sk-added"}
WORKER_COUNT = 2
RETRY_SECONDS = 1  # the Retry-After of a 503


def build_script(token_seconds):
    """Return a script that continues from whatever part of its output the prompt already holds."""
    vocabulary = get_checkpoint(MODEL).vocabulary

    def generate_tokens(request):
        prompt = vocabulary.decode(request.ids)
        mark, recalled = read_prompt(prompt)
        reasoning, content, _ = build_expected_texts(mark, recalled)
        output = encode_output_text(
            vocabulary, f"<think>{reasoning}</think>{content}{format_run_call(f'ls {mark}')}"
        )
        generated_count = next(
            n for n in range(len(output), -1, -1) if request.ids[len(request.ids) - n :] == output[:n]
        )
        for token_id in output[generated_count:]:
            yield from (token_id, WaitStep(token_seconds))

    return generate_tokens


def write_config(path, keys, checkpoint_directory, router_url, store_url):
    lines = [f'store = "{store_url}"', f"workers = {WORKER_COUNT}", "[api-keys]"]
    lines += [f'{name} = "{key}"' for name, key in keys.items()]
    lines += ["[models.main]", f'checkpoint = "{checkpoint_directory}"', f'engine = "vllm={router_url}"']
    path.write_text("\n".join(lines))


class LoadGenerator:
    def __init__(self, session, replica_urls):
        self.outcomes = Counter()
        self.streams_in_progress = Counter()  # by replica URL
        self.is_running = True
        self._session = session
        self._replica_urls = replica_urls

    async def run_conversations(self, client_index):
        key, other_key = list(KEYS.values())[:: 1 if client_index % 2 else -1]
        for index in itertools.takewhile(lambda _: self.is_running, itertools.count(client_index // 2)):
            path, mark = list(TOOLS)[index % len(TOOLS)], f"{client_index}-{index}"
            first_url, second_url = self._replica_urls[:: 1 if index % 2 else -1]
            first = await self.send_turn(first_url + path, key, build_first_turn(path, mark), mark)
            if first is None:
                await asyncio.sleep(RETRY_SECONDS)
                continue
            fields = build_second_turn(path, mark, first, f"{mark}b")
            await self.send_turn(second_url + path, key, fields, f"{mark}b", [mark])
            if path == RESPONSES:
                await self._check_isolation(f"{second_url}{path}/{first.ids[0]}", other_key)

    async def send_turn(self, url, key, fields, mark, recalled=()):
        """Send one streaming request, count its outcome, and return the response if it is correct."""
        replica_url, separator, route = url.partition("/v1/")
        path = separator + route
        body = fields | {"model": "main", "stream": True, "tools": [TOOLS[path]]}
        self.streams_in_progress[replica_url] += 1
        try:
            async with self._session.post(url, json=body, headers={"x-api-key": key}) as response:
                data = await response.read()
        except aiohttp.ClientError as error:
            return self._record_outcome("failed: connection lost", mark, error)
        finally:
            self.streams_in_progress[replica_url] -= 1
        if response.status != 200:
            return self._record_outcome(
                f"{'failed' if response.status >= 429 else 'wrong'}: {response.status}", mark, data
            )
        result, expected_texts = read_stream(path, data), build_expected_texts(mark, recalled)
        if result.error is not None and all(map(str.startswith, expected_texts, result.texts, strict=True)):
            return self._record_outcome("failed: error event", mark, result.error)
        if result.texts != expected_texts:
            return self._record_outcome("wrong: text", mark, result.texts)
        self.outcomes["right"] += 1
        return result

    async def _check_isolation(self, url, other_key):
        async with self._session.get(url, headers={"x-api-key": other_key}) as response:
            if response.status == 404:
                self.outcomes["hidden from the other tenant"] += 1
            else:
                self._record_outcome("wrong: status for the other tenant", url, response.status)

    def _record_outcome(self, outcome, mark, detail):
        self.outcomes[outcome] += 1
        print(time.strftime("%X"), outcome, mark, detail, file=sys.stderr)


async def run_load(arguments, engines, replicas, add_key):
    """Return outcome counts of a load run. Kill an engine at 1/3 of it and reload a replica at 2/3."""
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        clients = LoadGenerator(session, [replica.url for replica in replicas])
        async with asyncio.TaskGroup() as tasks:
            for index in range(arguments.clients):
                tasks.create_task(clients.run_conversations(index))
            await asyncio.sleep(arguments.seconds / 3)
            report = {"streams on the killed engine": engines[0].cores[0].running}
            engines[0].process.kill()
            await asyncio.sleep(arguments.seconds / 3)
            add_key()
            report["streams on the reloaded replica"] = clients.streams_in_progress[replicas[0].url]
            replicas[0].process.send_signal(signal.SIGHUP)
            await asyncio.sleep(arguments.seconds / 3)
            clients.is_running = False
        await asyncio.to_thread(replicas[0].wait_for_output, "config_reloaded")
        await clients.send_turn(
            replicas[0].url + RESPONSES,
            KEYS_AFTER_RELOAD["added"],
            build_first_turn(RESPONSES, "added"),
            "added",
        )
    requests = [request for engine in engines for request in engine.cores[0].recorded_requests]
    report["distinct salts at the engines"] = len({request.fields["cache_salt"] for request in requests})
    return report | clients.outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--clients", type=int, default=24)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--token-seconds", type=float, default=0.05)
    arguments = parser.parse_args()
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        directories = [root / host / MODEL for host in ("a", "b")]
        for directory in directories:
            directory.mkdir(parents=True)
        engines = [stack.enter_context(run_rust_frontend(MODEL, directory)) for directory in directories]
        for engine in engines:
            engine.set_script(build_script(arguments.token_seconds))
        router_url = stack.enter_context(run_router("vllm-router", [engine.url for engine in engines]))
        settings = (directories[0], router_url, stack.enter_context(ValkeyServer()).url)
        config = root / "team.toml"
        write_config(config, KEYS, *settings)
        replicas = [stack.enter_context(run_serve_command("--config", config)) for _ in range(2)]
        report = asyncio.run(
            run_load(arguments, engines, replicas, lambda: write_config(config, KEYS_AFTER_RELOAD, *settings))
        )
    print(json.dumps(report, indent=2))
    return any(outcome.startswith("wrong") for outcome in report)


if __name__ == "__main__":
    sys.exit(main())
