"""Measure how one expensive request delays other requests on a real `turnwright serve`.

    python -m benchmarks.isolation [CASE ...]

Each case gets a new server, with Kimi K2.6's vocabulary and a cap on its memory. The engines are scripted.
The bystanders use a second model of the same server, whose engine is another process than the costly
request's, so that any delay is the server's. This needs Linux and an otherwise idle machine.
"""

import argparse
import asyncio
import io
import itertools
import json
import multiprocessing
import os
import random
import re
import sys
import time
from collections import Counter
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import uvloop
from aiohttp import web

from benchmarks.cost.texts import READ, build_function_tool
from benchmarks.repair_cases import generate_markdown
from tests.server.helpers import CHAT, ServerFixture, join_content
from tests.support.checkpoints import get_checkpoint, get_checkpoint_directory
from tests.support.conversations import make_user_message
from tests.support.fake_engines import FakeEngine, WaitStep
from tests.support.grammars import XGrammarMatcher
from tests.support.serving import build_ulimit_command, run_serve_with_config
from tests.support.turns import make_chat_body
from tests.test_images import encode_blank_image, to_data_url
from turnwright.server.descriptors import raise_descriptor_limit

KIMI = "kimi-k2.6"
MEMORY_CAP_KIB = 2 * 2**20
TICK_SECONDS = 0.005
MODEL_OUTPUT = "</think>Hello"


@dataclass
class Measurement:
    name: str
    value: object
    goal: str
    is_met: bool


def check_upper_bound(name, value, limit, unit):
    return Measurement(name, f"{value:,.0f} {unit}", f"under {limit:,} {unit}", value < limit)


def check_longest_span(name, spans, limit):
    """Return the longest of `spans`, each a pair of `read_clocks` results, with a limit of `limit` ms.

    On a busy machine only the CPU time is meaningful.
    """
    wall, cpu = (max(end[clock] - start[clock] for start, end in spans) for clock in (0, 1))
    return Measurement(name, f"{wall:,.0f} ms ({cpu:,.0f} of CPU)", f"under {limit} ms", wall < limit)


def check_equal(name, value, expected):
    return Measurement(name, value, str(expected), value == expected)


class KimiEngine(FakeEngine):
    """A fake engine that discards large image bodies while reading, since 128 arrive concurrently."""

    async def _handle_request(self, request):
        if (request.content_length or 0) < 16 * 2**20:
            return await super()._handle_request(request)
        async for _ in request.content.iter_any():
            pass
        choice = {"index": 0, "finish_reason": "length", "token_ids": self._vocabulary.encode("Hm")}
        events = f"data: {json.dumps({'choices': [choice]})}\n\ndata: [DONE]\n\n"
        return web.Response(text=events, content_type="text/event-stream")


def run_kimi_engine(pipe):
    """Send the engine's address on `pipe`, then the latest request's grammar on each query."""
    with KimiEngine(
        "vllm", get_checkpoint(KIMI).vocabulary, lambda _: MODEL_OUTPUT, context=262_144
    ) as engine:
        pipe.send(engine.spec)
        while pipe.recv():
            pipe.send((engine.recorded_requests[-1].grammar, engine.recorded_requests[-1].stop_ids))


class IsolationBenchmark(ServerFixture):
    """The server under test. `engine` serves the bystander requests."""

    def __init__(self, served, client, engine, kimi_pipe):
        super().__init__(served.url, client, engine)
        self.served = served
        self._kimi_pipe = kimi_pipe

    async def post_body(self, body):
        """POST `body` to the chat route and return the status and parsed JSON."""
        async with self.client.post(CHAT, data=io.BytesIO(body)) as response:
            return response.status, await response.json()

    def fetch_last_grammar(self):
        self._kimi_pipe.send(True)
        return self._kimi_pipe.recv()

    def get_peak_megabytes(self):
        status = Path(f"/proc/{self.served.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6

    def read_clocks(self):
        """Return the wall time and the server's CPU time, in milliseconds."""
        return 1000 * time.perf_counter(), 1000 * time.clock_gettime(~self.served.process.pid << 3 | 2)

    async def run_with_stream(self, work):
        """Await `work` during a concurrent stream. Return its result and the stream's idle intervals."""
        self.engine.script = lambda _: itertools.cycle(["a", WaitStep(TICK_SECONDS)])
        async with await self.post_request(model="bystander", stream=True) as stream:
            task, arrivals = asyncio.ensure_future(work), [self.read_clocks()]
            while not task.done():
                assert await stream.content.readany(), "the bystander's stream ended"
                arrivals.append(self.read_clocks())
        return task.result(), list(itertools.pairwise(arrivals))

    async def run_with_small_requests(self, work):
        """Await `work` while sending small requests. Return its result and their latency intervals."""
        task, waits = asyncio.ensure_future(work), []
        while not task.done():
            asked = self.read_clocks()
            completion = await self.post_json(model="bystander", tools=[READ])
            waits.append((asked, self.read_clocks()))
            assert completion["choices"][0]["message"]["content"] == "Hello"
            await asyncio.sleep(TICK_SECONDS)
        return task.result(), waits


def encode_kimi_body(**fields):
    return json.dumps(make_chat_body(model="kimi") | fields).encode()


def build_strict_tools(count, *, is_open):
    """Return `count` strict tools with four unique keys each. `is_open` sets `additionalProperties`."""
    tools = []
    for number in range(count):
        keys = {f"{key}_{number}": {"type": "string"} for key in ("path", "old", "new", "note")}
        tools.append(build_function_tool(f"tool_{number}", keys, list(keys), strict=True))
        tools[-1]["function"]["parameters"]["additionalProperties"] = is_open
    return tools


async def measure_many_choices(start):
    """Request `n=128` with one 15 MB image."""
    image = {"type": "image_url", "image_url": {"url": to_data_url(encode_blank_image() + bytes(15_000_000))}}
    body = encode_kimi_body(messages=[make_user_message([image])], n=128)
    async with start() as bench:
        (_, completion), idle_spans = await bench.run_with_stream(bench.post_body(body))
        return [
            check_equal("choices", len(completion.get("choices", ())), 128),
            check_upper_bound("peak memory", bench.get_peak_megabytes(), 500, "MB"),
            check_longest_span("longest stall", idle_spans, 100),
        ]


async def measure_long_prompts(start):
    """Send four oversized 30 MB prompts concurrently, in ASCII and then with emoji."""
    texts = [generate_markdown(random.Random(seed), 1_000_000) * 30 for seed in range(4)]
    # One emoji makes Python store the entire string at four bytes per character, and slows decoding.
    kinds = {"ASCII": [text.encode("ascii", "replace").decode() for text in texts], "emoji": texts}
    measurements, codes = [], Counter()
    async with start() as bench:
        for kind, prompts in kinds.items():
            bodies = [encode_kimi_body(messages=[make_user_message(prompt)]) for prompt in prompts]
            results, waits = await bench.run_with_small_requests(
                asyncio.gather(*map(bench.post_body, bodies))
            )
            codes.update(completion.get("error", {}).get("code") for _, completion in results)
            measurements.append(check_longest_span(f"others' wait, {kind}", waits, 200))
        return [
            check_equal("refused as too long", codes["context_length_exceeded"], 8),
            *measurements,
            check_upper_bound("peak memory", bench.get_peak_megabytes(), 2000, "MB"),
        ]


async def measure_open_schemas(start):
    """Send ten strict tools with open schemas."""
    async with start() as bench:
        status, _ = await bench.post_body(encode_kimi_body(tools=build_strict_tools(10, is_open=True)))
        grammar, stop_ids = bench.fetch_last_grammar()
    vocabulary = get_checkpoint(KIMI).vocabulary
    # An engine reads the vocabulary once, so that is not timed.
    XGrammarMatcher(
        '{"type": "structural_tag", "format": {"type": "const_string", "value": "a"}}', vocabulary, stop_ids
    )
    began = time.process_time()
    XGrammarMatcher(grammar, vocabulary, stop_ids)
    milliseconds = 1000 * (time.process_time() - began)
    return [
        check_equal("status", status, 200),
        check_upper_bound("xgrammar, one thread", milliseconds, 500, "ms"),
    ]


async def measure_many_tools(start):
    """Send 2,048 strict tools."""
    body = encode_kimi_body(tools=build_strict_tools(2048, is_open=False))
    async with start() as bench:
        (status, _), idle_spans = await bench.run_with_stream(bench.post_body(body))
        return [check_equal("status", status, 200), check_longest_span("longest stall", idle_spans, 100)]


async def measure_few_descriptors(start):
    """Open 1,200 streams with a limit of 1,024 file descriptors."""

    async def classify_response():
        try:
            response = await bench.post_request(model="bystander", stream=True)
            body = await response.read()
        except aiohttp.ClientError as error:
            return type(error).__name__
        return "right" if response.status == 200 and join_content(body) == "Hello there" else response.status

    async with start(descriptors=1024) as bench:
        bench.engine.script = lambda _: [MODEL_OUTPUT, WaitStep(5), " there"]
        outcomes = Counter(await asyncio.gather(*(classify_response() for _ in range(1200))))
        warned = re.search(r"room for (\d+) requests", bench.served.read_process_output())
    correct_count, rejected_count = outcomes.pop("right", 0), outcomes.pop(429, 0)
    capacity = int(warned[1]) if warned else 1200
    return [
        check_equal("start-up warns", bool(warned), True),
        Measurement("right replies", correct_count, f"the {capacity} that fit", correct_count >= capacity),
        Measurement("429", rejected_count, "all the rest", not outcomes),
    ]


async def measure_unread_log(start):
    """Log to a pipe that is never read."""
    unread, log = os.pipe()

    async def count_successes():
        return sum([(await bench.post_request(model="bystander")).status == 200 for _ in range(750)])

    async with start(stderr=log) as bench:
        answered = sum(await asyncio.gather(*(count_successes() for _ in range(8))))
        dropped = int((await bench.get_metrics())["log_lines_dropped_total",])
    os.close(unread)
    os.close(log)
    return [
        check_equal("requests answered", answered, 6000),
        Measurement("lines counted as dropped", dropped, "more than 0", dropped > 0),
        check_equal("exit status on SIGTERM", bench.served.process.returncode, 0),
    ]


CASES = {
    "many_choices": measure_many_choices,
    "long_prompts": measure_long_prompts,
    "open_schemas": measure_open_schemas,
    "many_tools": measure_many_tools,
    "few_descriptors": measure_few_descriptors,
    "unread_log": measure_unread_log,
}


async def run_cases(names, kimi_pipe):
    """Run the cases in `names`, print their measurements, and return whether all goals were met."""
    kimi = {"checkpoint": get_checkpoint_directory(KIMI), "engine": kimi_pipe.recv()}

    @asynccontextmanager
    async def start(descriptors=8192, stderr=None):
        command = build_ulimit_command(d=MEMORY_CAP_KIB, n=descriptors)
        with FakeEngine("vllm", get_checkpoint("tiny").vocabulary, lambda _: MODEL_OUTPUT) as engine:
            bystander = {"checkpoint": get_checkpoint_directory("tiny"), "engine": engine.spec}
            with run_serve_with_config(
                {"kimi": kimi, "bystander": bystander}, command=command, stderr=stderr
            ) as served:
                connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=60)
                async with aiohttp.ClientSession(served.url, connector=connector, timeout=timeout) as client:
                    bench = IsolationBenchmark(served, client, engine, kimi_pipe)
                    for model in ("kimi", "bystander"):
                        await bench.post_json(model=model, tools=[READ])
                    yield bench

    all_met = True
    for name in names:
        print(f"{CASES[name].__doc__} ({name})", flush=True)
        try:
            measurements = await CASES[name](start)
        except (aiohttp.ClientError, TimeoutError) as error:
            measurements = [Measurement("the server", type(error).__name__, "answers", False)]
        for measurement in measurements:
            status = "met" if measurement.is_met else "MISSED"
            print(
                f"    {measurement.name:<26} {measurement.value!s:>24}"
                f"   goal: {measurement.goal:<18} {status}",
                flush=True,
            )
            all_met &= measurement.is_met
    return all_met


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)} (default: all)")
    names = parser.parse_args().cases or list(CASES)
    if unknown := set(names) - set(CASES):
        parser.error(f"Unknown case {min(unknown)}. Expected one of {', '.join(CASES)}.")
    raise_descriptor_limit()
    context = multiprocessing.get_context("spawn")
    parent_pipe, child_pipe = context.Pipe()
    context.Process(target=run_kimi_engine, args=(child_pipe,), daemon=True).start()
    all_met = uvloop.run(run_cases(names, parent_pipe))
    parent_pipe.send(False)
    return int(not all_met)


if __name__ == "__main__":
    sys.exit(main())
