"""Run many concurrent streams on a real `turnwright serve` while clients disconnect and engines fail.

    python -m benchmarks.soak [--streams 1000] [--seconds 300] [--pace 3]

One server, with its store enabled, serves one model on a token engine and another on a chat endpoint. Both
are scripted and on loopback. Each response is a function of its prompt, so mixed-up streams produce an
incorrect response, as does a second turn whose earlier reasoning the store did not restore.

The engines record each outage that they cause. The run fails on an incorrect response, on an error that no
outage explains, and on a leak. Memory and descriptors are read from /proc, so this requires Linux.
"""

import argparse
import asyncio
import gzip
import itertools
import json
import multiprocessing
import random
import re
import resource
import statistics
import sys
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import uvloop

from tests.server.helpers import (
    CHAT,
    MESSAGES,
    RESPONSES,
    TOOLS,
    format_run_call,
    parse_chunks,
    parse_samples,
)
from tests.support.checkpoints import get_checkpoint, get_checkpoint_directory
from tests.support.conversations import (
    make_assistant_message,
    make_tool_call,
    make_tool_result,
    make_user_message,
)
from tests.support.fake_chat import FakeChatEndpoint, ScriptedCompletion
from tests.support.fake_engines import DisconnectStep, FakeEngine, WaitStep
from tests.support.scripted import encode_output_text
from tests.support.serving import run_serve_with_config
from turnwright.server.descriptors import raise_descriptor_limit

ENGINE_WAIT_SECONDS = 5
# Each engine goes down for less than the server waits for it, and then for more.
OUTAGES = [("tokens", 1), ("chat", 1), ("tokens", 7), ("chat", 7)]
# How long after its cause a client may see an error.
SLACK_SECONDS = 2
DISCONNECT_RATE = 0.2
DROP_RATE = 0.1
BAD_BODY_RATE = 0.15
# From the second quarter to the last. The prompt caches and SQLite's own are still filling then.
MAX_MEMORY_GROWTH = 1.1
# Beyond two for each stream: the process's own, and idle connections to the engines.
SPARE_DESCRIPTORS = 300
# A chat stream interrupted during reasoning is retried, and the client keeps the partial reasoning.
TRUNCATED_REASONING = "reasoning cut short"
BAD_BODIES = [
    (b'{"messages": [', {}),
    (b"[" * 20_000, {}),
    (b"\xff" * 100, {}),
    (b'{"model": "tokens", "messages": 7, "input": 7}', {}),
    (b"not gzip", {"Content-Encoding": "gzip"}),
    (gzip.compress(b" " * 2**21), {"Content-Encoding": "gzip"}),
]


@dataclass
class Outage:
    """An injected engine failure. Times are from the monotonic clock, which all processes share."""

    model: str
    start: float
    end: float
    mark: str | None = None  # the one request whose connection was dropped; None if the engine was down

    def is_cause_of(self, error):
        if self.model != error.model or (self.mark and (self.mark != error.mark or self.end < error.sent_at)):
            return False
        if error.form == TRUNCATED_REASONING:
            return error.sent_at <= self.end and self.start <= error.seen
        # On a token engine, a started response must survive any outage shorter than `--engine-wait`.
        must_resume = error.model == "tokens" and error.had_text
        earliest = self.start + (ENGINE_WAIT_SECONDS - SLACK_SECONDS if must_resume else 0)
        return earliest <= self.end and earliest <= error.seen <= self.end + SLACK_SECONDS


@dataclass
class ObservedError:
    form: str  # "503", "error frame" or CUT_REASONING
    model: str
    mark: str
    sent_at: float
    seen: float
    had_text: bool
    said: object


def build_expected_texts(mark, recalled=()):
    """Return the expected reasoning, content and arguments. `recalled` has the marks of earlier reasoning."""
    return f"On <{mark}>.", f"Now 🦩 {' '.join([*recalled, mark])}.", json.dumps({"cmd": f"ls {mark}"})


def read_prompt(text):
    """Return the mark of the last message in `text` and the marks of the preceding reasoning."""
    before, mark, _ = text.rsplit("#", 2)
    return mark, re.findall(r"On <(\S+?)>", before)


class ScriptedEngines:
    """The fake engines. They run in a separate process, so that client load does not extend an outage."""

    def __init__(self, token_seconds):
        self._token_seconds = token_seconds
        context = multiprocessing.get_context("spawn")
        self.urls, self.outages, self.running = context.Queue(), context.Queue(), context.Value("i")

    def run(self, seconds):
        asyncio.run(self._run(seconds))

    async def _run(self, seconds):
        with FakeEngine("vllm", get_checkpoint("tiny").vocabulary, self._generate_token_output) as engine:
            async with FakeChatEndpoint(self._generate_chat_response, models=["chat"]) as endpoint:
                self.urls.put((engine.spec, f"chat={endpoint.url}"))
                watching = asyncio.create_task(self._monitor_engines(engine, endpoint))
                planned = OUTAGES * max(1, int(seconds // 150))
                for model, down_seconds in planned:
                    await asyncio.sleep(max(seconds / (len(planned) + 1) - down_seconds, 1))
                    start = time.monotonic()
                    await (endpoint.stop() if model == "chat" else asyncio.to_thread(engine.kill))
                    await asyncio.sleep(down_seconds)
                    await (endpoint.__aenter__() if model == "chat" else asyncio.to_thread(engine.start))
                    self.outages.put(Outage(model, start, time.monotonic()))
                await watching

    async def _monitor_engines(self, engine, endpoint):
        while True:
            self.running.value = engine.running
            engine.recorded_requests.clear()
            endpoint.recorded_requests.clear()
            await asyncio.sleep(0.5)

    def _iter_paced_chunks(self, model, mark, pieces, pause):
        """Yield each of `pieces` followed by `pause`. Return True if a random disconnect ended them early."""
        drop_at = random.randrange(len(pieces)) if pieces and random.random() < DROP_RATE else None
        for piece in pieces[:drop_at]:
            yield from (piece, pause)
        if drop_at is not None:
            self.outages.put(Outage(model, now := time.monotonic(), now, mark))
        return drop_at is not None

    def _generate_token_output(self, asked):
        """Yield the output tokens that the prompt does not already contain."""
        vocabulary = get_checkpoint("tiny").vocabulary
        mark, recalled = read_prompt(vocabulary.decode(asked.ids))
        reasoning, content, _ = build_expected_texts(mark, recalled)
        output = encode_output_text(
            vocabulary, f"{reasoning}</think>{content}{format_run_call(f'ls {mark}')}"
        )
        rest = output[asked.ids[::-1].index(vocabulary.special_token_ids["<think>"]) :]
        if (yield from self._iter_paced_chunks("tokens", mark, rest, WaitStep(self._token_seconds))):
            yield DisconnectStep()

    def _generate_chat_response(self, body):
        mark, recalled = read_prompt(json.dumps(body["messages"]))
        reasoning, content, arguments = build_expected_texts(mark, recalled)
        chunks = list(
            ScriptedCompletion(content, reasoning, [("run", arguments)], step=1).iter_scripted_deltas()
        )

        def iter_deltas():
            if (yield from self._iter_paced_chunks("chat", mark, chunks[1:], self._token_seconds)):
                parsed.finish = None

        parsed = ScriptedCompletion(deltas=iter_deltas(), finish="tool_calls")
        return parsed


@dataclass
class ParsedResponse:
    texts: tuple  # in the order that `expected` returns them
    error: object  # None if the stream ended as a success
    ids: list  # of its calls; for Responses, of the response and then its calls


def read_stream(path, stream):
    events = parse_chunks(stream)
    last = events[-1]
    if path == CHAT:
        entries = [entry for event in events for entry in event.get("choices", ())]
        deltas = [entry["delta"] for entry in entries]
        calls = [entry for delta in deltas for entry in delta.get("tool_calls", ())]
        texts = [[delta.get(key) or "" for delta in deltas] for key in ("reasoning", "content")]
        texts.append([entry["function"]["arguments"] for entry in calls])
        succeeded = "error" not in last and entries[-1]["finish_reason"] == "tool_calls"
        ids = [entry["id"] for entry in calls if entry.get("id")]
    elif path == MESSAGES:
        keys = ("thinking", "text", "partial_json")
        texts = [[event.get("delta", {}).get(key, "") for event in events] for key in keys]
        succeeded = last["type"] == "message_stop" and events[-2]["delta"]["stop_reason"] == "tool_use"
        ids = [block["id"] for event in events if "id" in (block := event.get("content_block", {}))]
    else:
        kinds = [
            f"response.{kind}.delta" for kind in ("reasoning_text", "output_text", "function_call_arguments")
        ]
        texts = [[event["delta"] for event in events if event["type"] == kind] for kind in kinds]
        succeeded = last["type"] == "response.completed"
        last = last.get("response", last)
        ids = [last.get("id"), *(item["call_id"] for item in last.get("output", ()) if "call_id" in item)]
    return ParsedResponse(tuple(map("".join, texts)), None if succeeded else last.get("error") or {}, ids)


def build_first_turn(path, mark):
    return {"input" if path == RESPONSES else "messages": [make_user_message(f"#{mark}#")]}


def build_second_turn(path, first_mark, first, mark):
    """Return the follow-up request to `first`, omitting its reasoning as many agents do."""
    call_id, output, arguments = first.ids[-1], f"#{mark}#", json.loads(first.texts[2])
    if path == RESPONSES:
        item = {"type": "function_call_output", "call_id": call_id, "output": output}
        return {"previous_response_id": first.ids[0], "input": [item]}
    if path == CHAT:
        later = [
            make_assistant_message(first.texts[1], calls=[make_tool_call(call_id, "run", arguments)]),
            make_tool_result(call_id, output),
        ]
    else:
        use = {"type": "tool_use", "id": call_id, "name": "run", "input": arguments}
        later = [
            {"role": "assistant", "content": [{"type": "text", "text": first.texts[1]}, use]},
            make_user_message([{"type": "tool_result", "tool_use_id": call_id, "content": output}]),
        ]
    return {"messages": [make_user_message(f"#{first_mark}#"), *later]}


class LoadGenerator:
    def __init__(self, session, end, token_seconds):
        self._token_seconds = token_seconds
        self.outcomes = Counter()
        self.errors = []
        self._session = session
        self._end = end

    async def run_client(self, number):
        while time.monotonic() < self._end:
            path, model = random.choice(list(TOOLS)), random.choice(["tokens", "tokens", "chat"])
            if random.random() < BAD_BODY_RATE:
                await self._send_bad_body(path)
                continue
            # Few marks per client, or the prompt cache would still be growing towards its bound.
            mark = f"{number}-{random.randrange(2)}"
            first = await self._send_request(path, model, build_first_turn(path, mark), mark)
            if first and time.monotonic() < self._end:
                await self._send_request(
                    path, model, build_second_turn(path, mark, first, f"{mark}b"), f"{mark}b", [mark]
                )

    async def _send_bad_body(self, path):
        data, headers = random.choice(BAD_BODIES)
        async with self._session.post(path, data=data, headers=headers) as response:
            said = await response.text()
        if response.status in (400, 413):
            self.outcomes["bad body refused"] += 1
        else:
            self._record_failure("status for a bad body", said)

    async def _send_request(self, path, model, fields, mark, recalled=()):
        """Send one streaming request and record its outcome. Return the response if it was correct."""
        body = fields | {"model": model, "stream": True, "tools": [TOOLS[path]]}
        body |= {"max_tokens": 999} if path == MESSAGES else {}
        timeout = random.uniform(0, 60 * self._token_seconds) if random.random() < DISCONNECT_RATE else None
        asked, expected_texts = time.monotonic(), build_expected_texts(mark, recalled)
        try:
            async with asyncio.timeout(timeout), self._session.post(path, json=body) as response:
                data, status = await response.read(), response.status
        except TimeoutError:
            self.outcomes["hung up"] += 1
            return None
        except aiohttp.ClientError as error:
            return self._record_failure("connection", error)
        parsed = (
            read_stream(path, data)
            if status == 200
            else ParsedResponse(("",) * 3, json.loads(data)["error"], [])
        )
        if parsed.error is None and parsed.texts == expected_texts:
            self.outcomes[f"{model}: right, {'second' if recalled else 'first'} turn"] += 1
            return parsed
        is_retried = model == "chat" and parsed.error is None and parsed.texts[1:] == expected_texts[1:]
        if (parsed.error is None and not is_retried) or not all(
            map(str.startswith, expected_texts, parsed.texts, strict=False)
        ):
            return self._record_failure("reply", f"{path} {model}: {parsed.texts} for {expected_texts}")
        if status not in (200, 503) or parsed.error == {}:
            return self._record_failure("status or ending", f"{path} {model}: {status} {data[-300:]}")
        form = TRUNCATED_REASONING if is_retried else "503" if status == 503 else "error frame"
        self.errors.append(
            ObservedError(form, model, mark, asked, time.monotonic(), any(parsed.texts), parsed.error)
        )
        await asyncio.sleep(1)  # as `Retry-After` asks
        return None

    def match_errors(self, outages):
        by_mark = {}
        for outage in outages:
            by_mark.setdefault(outage.mark, []).append(outage)
        for error in self.errors:
            candidates = itertools.chain(by_mark.get(error.mark, ()), by_mark.get(None, ()))
            if cause := next((outage for outage in candidates if outage.is_cause_of(error)), None):
                cause_label = "dropped connection" if cause.mark else "engine down"
                self.outcomes[f"{error.model}: {error.form}, {cause_label}"] += 1
            else:
                self._record_failure("error that no outage explains", error)

    def _record_failure(self, what, evidence):
        self.outcomes[f"WRONG {what}"] += 1
        if self.outcomes[f"WRONG {what}"] <= 5:
            print(f"WRONG {what}: {evidence}", flush=True)


def measure_footprint(pid):
    """Return the resident megabytes and open descriptor count of process `pid`."""
    process = Path(f"/proc/{pid}")
    resident_pages = int((process / "statm").read_text().split()[1])
    return resident_pages * resource.getpagesize() / 2**20, len(list((process / "fd").iterdir()))


async def run_soak(served, running, arguments):
    """Run the load. Return the clients, one footprint sample per second, and the final metrics."""
    streams, seconds = arguments.streams, arguments.seconds
    end, readings = time.monotonic() + seconds, []

    async def start_client(number):
        await asyncio.sleep(random.uniform(0, min(20, seconds / 4)))
        await clients.run_client(number)

    async def sample_footprint():
        while time.monotonic() < end:
            readings.append((*measure_footprint(served.process.pid), running.value))
            await asyncio.sleep(1)

    connector, no_limit = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(served.url, connector=connector, timeout=no_limit) as session:
        clients = LoadGenerator(session, end, 1 / arguments.pace)
        await asyncio.gather(sample_footprint(), *map(start_client, range(streams)))
        await asyncio.sleep(5)  # Idle connections to the engines close after four.
        return clients, readings, parse_samples(await (await session.get("/metrics")).text())


def report_footprint(before, readings, after, streams):
    """Print the median footprint per quarter and return whether memory or descriptors leaked."""
    size = len(readings) // 4
    quarters = [[*map(statistics.median, zip(*readings[n * size :][:size], strict=True))] for n in range(4)]
    print(f"\n{'median':<12} {'MB':>6} {'descriptors':>12} {'token streams':>14}")
    rows = [
        ("before", *before, 0),
        *((f"quarter {n}", *row) for n, row in enumerate(quarters, 1)),
        ("after", *after, 0),
    ]
    for name, megabytes, descriptors, running in rows:
        print(f"{name:<12} {megabytes:>6.1f} {descriptors:>12.0f} {running:>14.0f}")
    grew = quarters[3][0] > MAX_MEMORY_GROWTH * quarters[1][0]
    return grew or quarters[3][1] > 2 * streams + SPARE_DESCRIPTORS or after[1] > SPARE_DESCRIPTORS


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--seconds", type=float, default=300, help="the last replies then run to their end")
    parser.add_argument("--pace", type=float, default=3, help="tokens a second in each stream (3)")
    arguments = parser.parse_args()
    raise_descriptor_limit()

    engines = ScriptedEngines(1 / arguments.pace)
    context = multiprocessing.get_context("spawn")
    context.Process(target=engines.run, args=(arguments.seconds,), daemon=True).start()
    token_url, chat_url = engines.urls.get()
    models = {
        "tokens": {"checkpoint": get_checkpoint_directory("tiny"), "engine": token_url},
        "chat": {"engine": chat_url},
    }
    # A store timeout skips the lookup, which would appear here as an incorrect response.
    flags = ["--store", "temporary", "--store-timeout", 30, "--max-body-size", "1M"]
    with run_serve_with_config(models, *flags, "--engine-wait", ENGINE_WAIT_SECONDS) as served:
        before = measure_footprint(served.process.pid)
        clients, readings, metrics = uvloop.run(run_soak(served, engines.running, arguments))
        after = measure_footprint(served.process.pid)
        crashes = re.findall(r".* error (?:crash|notice) .*", served.read_process_output())

    outages = [engines.outages.get() for _ in range(engines.outages.qsize())]
    clients.match_errors(outages)
    outcomes = clients.outcomes
    outcomes["WRONG, a crash in the log"] = len(crashes)
    outcomes["WRONG, left running"] = int(metrics["requests_in_progress",]) + engines.running.value
    outcomes["resumed after an engine failure"] = int(metrics.get(("resumes_total", "engine-failure"), 0))
    outcomes["connections dropped by an engine"] = sum(outage.mark is not None for outage in outages)
    for outcome, count in sorted(outcomes.items()):
        print(f"{outcome:<48} {count}")
    for outage in outages:
        if outage.mark is None:
            print(f"{outage.model} was down for {outage.end - outage.start:.1f} s")
    print(*crashes[:3], sep="\n", end="")
    leaked = report_footprint(before, readings, after, arguments.streams)
    wrong = any(count for outcome, count in outcomes.items() if outcome.startswith("WRONG"))
    unproven = not all(outcomes[f"{model}: right, second turn"] for model in models)
    failures = [name for name, has in [("wrong", wrong), ("leak", leaked), ("too short", unproven)] if has]
    print(f"\nFAILED: {', '.join(failures)}" if failures else "\nPassed.")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
