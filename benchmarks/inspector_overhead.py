"""Measures the server's CPU time per request with the inspector on and off. It needs Linux.

    python -m benchmarks.inspector_overhead

Two servers run side by side on one scripted engine and take turns, so that both see the same machine load.
"""

import asyncio
import statistics
from pathlib import Path

import aiohttp

from tests.support.checkpoints import get_checkpoint, get_checkpoint_directory
from tests.support.fake_engines import FakeEngine
from tests.support.serving import run_serve_command

ROUNDS = 9
# By name: prompt words, output words, streaming, and requests per round.
WORKLOADS = {
    "short": (10, 5, False, 100),
    "stream": (1000, 300, True, 15),
    # Until the buffer is full, each record takes new pages of memory. The first workload fills it.
    "long prompt, buffer filling": (100_000, 5, False, 20),
    "long prompt, buffer full": (100_000, 5, False, 20),
}


def read_cpu_seconds(pid: int) -> float:
    return (
        sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9
    )


async def measure_round(session, servers, body, request_count) -> list[float]:
    """Return the CPU seconds per request of each of `servers`, which get `body` in turn."""
    before = [read_cpu_seconds(server.process.pid) for server in servers]
    for index in range(request_count):
        for server in servers[:: 1 if index % 2 else -1]:
            async with session.post(f"{server.url}/v1/chat/completions", json=body) as response:
                response.raise_for_status()
                await response.read()
    after = [read_cpu_seconds(server.process.pid) for server in servers]
    return [(end - start) / request_count for start, end in zip(before, after, strict=True)]


async def print_overheads(engine, servers) -> None:
    async with aiohttp.ClientSession() as session:
        for name, (prompt_words, output_words, stream, request_count) in WORKLOADS.items():
            engine.script = lambda _, count=output_words: "</think>" + " the" * count
            body = {"messages": [{"role": "user", "content": " the" * prompt_words}], "stream": stream}
            _, *rounds = [
                await measure_round(session, servers, body, request_count) for _ in range(ROUNDS + 1)
            ]
            low, median, high = statistics.quantiles([on / off - 1 for off, on in rounds])
            milliseconds = 1000 * statistics.median(off for off, _ in rounds)
            print(
                f"{name}: {milliseconds:.2f} ms when off, {median:+.1%} (quartiles {low:+.1%}, {high:+.1%})"
            )


def main() -> None:
    with FakeEngine("vllm", get_checkpoint("tiny").vocabulary, None, context=2**20) as engine:
        arguments = (get_checkpoint_directory("tiny"), "--engine", engine.url)
        with (
            run_serve_command(*arguments) as off,
            run_serve_command(*arguments, env={"TURNWRIGHT_INSPECTOR_TOKEN": "benchmark"}) as on,
        ):
            asyncio.run(print_overheads(engine, [off, on]))


if __name__ == "__main__":
    main()
