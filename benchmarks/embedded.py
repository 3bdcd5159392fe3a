"""The embedded engine's speed and memory on the default model: python benchmarks/embedded.py"""

import asyncio
import resource
import time

from turnwright.backends.token.connect import connect_engine, fetch_embedded_weights
from turnwright.checkpoint import load_checkpoint
from turnwright.types.generation import GenerationRequest, SamplingParams
from turnwright.types.prompt import TokenIds

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class TokenTimer:
    """A token receiver that records wall and CPU time at the start and at each token."""

    def __init__(self):
        self.times = [(time.perf_counter(), time.process_time())]
        self.done = asyncio.get_running_loop().create_future()

    def on_tokens(self, ids, logprobs):
        self.times.append((time.perf_counter(), time.process_time()))

    def on_finish(self, ending):
        self.done.set_result(None)

    def on_error(self, error):
        self.done.set_exception(error)


def print_throughput(label, tokens, start, end):
    wall, cpu = (tokens / (after - before) for before, after in zip(start, end, strict=True))
    print(f"{label}: {wall:.0f} tokens/s, {cpu:.0f} per CPU second")


async def main():
    checkpoint = load_checkpoint(MODEL)
    fetch_embedded_weights(checkpoint)
    started = time.process_time()
    engine = await connect_engine(None, checkpoint)
    print(f"Loading: {time.process_time() - started:.1f} CPU seconds")
    for prompt_tokens in (40, 2048):
        timer = TokenTimer()
        ids = TokenIds.from_ids(list(range(prompt_tokens, 2 * prompt_tokens)))
        engine.start(GenerationRequest(ids, 129, (), SamplingParams(top_p=0.95, seed=0)), timer)
        await timer.done
        print_throughput(f"Reading {prompt_tokens} tokens", prompt_tokens, *timer.times[:2])
        print_throughput(f"Writing 128 tokens after {prompt_tokens}", 128, timer.times[1], timer.times[-1])
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MiB")
    await engine.close()


asyncio.run(main())
