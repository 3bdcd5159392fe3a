"""State shared by the workloads: gateway start-up, engine scripting and sample collection."""

import random
from collections import defaultdict
from contextlib import ExitStack, asynccontextmanager
from functools import partial

from benchmarks.cost import processes
from benchmarks.cost.client import encode_request_body
from tests.support.checkpoints import get_checkpoint, get_checkpoint_directory

KIMI = "kimi-k2.6"
OURS = "Turnwright"
# Each Rust gateway runs twice: with its default threads, and as `NAME/1` with one thread a runtime.
# smg's tokenizer caches increase its memory use and cold prompt time, so it also runs without them.
GATEWAYS = (OURS, "smg", "smg/1", "smg/uncached", "vllm-rs", "vllm-rs/1", "LiteLLM")


class CostBenchmark:
    def __init__(self, client, engine, arguments, temporary_directory):
        self.client = client
        self.rounds = range(arguments.rounds)
        self.vocabulary = get_checkpoint(KIMI).vocabulary
        self.samples = defaultdict(lambda: defaultdict(list))  # by figure, then by gateway
        self._selected = arguments.gateways
        directory = get_checkpoint_directory(KIMI)
        self._by_token_ids = {
            OURS: partial(processes.start_turnwright, engine, directory),
            "smg": partial(processes.start_smg, engine, directory, one_thread=False),
            "smg/1": partial(processes.start_smg, engine, directory, one_thread=True),
            "smg/uncached": partial(processes.start_smg, engine, directory, one_thread=True, caches=False),
            "vllm-rs": partial(processes.start_vllm_rs, directory, one_thread=False),
            "vllm-rs/1": partial(processes.start_vllm_rs, directory, one_thread=True),
        }
        self._by_chat = {
            OURS: partial(processes.start_turnwright_chat_mode, engine),
            "LiteLLM": partial(processes.start_litellm, engine, arguments.litellm, temporary_directory),
        }

    def add_sample(self, figure, gateway, value):
        self.samples[figure][gateway.name].append(value)

    async def script_output(self, ids, **timing):
        """Script the engine to generate `ids` and stop. `timing` has the other `OutputScript` fields."""
        token_texts = [self.vocabulary.decode([token_id]) for token_id in ids]
        stop = self.vocabulary.special_token_ids["<|im_end|>"]
        await self.client.update_script(ids=[*ids, stop], texts=[*token_texts, ""], **timing)

    @asynccontextmanager
    async def start_gateways(self, *, by_chat=False, without=()):
        """Start each selected gateway not in `without`, and yield them once each responds correctly."""
        starters = self._by_chat if by_chat else self._by_token_ids
        await self.script_output(self.vocabulary.encode("Hello there"))
        with ExitStack() as stack:
            running = []
            for name in (name for name in starters if name in self._selected and name not in without):
                gateway = stack.enter_context(starters[name]())
                gateway.name = name
                if gateway.core_address:
                    await self.client.start_core(gateway.core_address)
                response = await self.client.wait_until_ready(
                    gateway, partial(self.client.send_request, gateway, encode_request_body())
                )
                response.check_output("Hello there")
                running.append(gateway)
            yield running

    def iter_rounds(self, gateways):
        """Yield `(round_index, gateway)`, shuffling `gateways` in each round to avoid ordering bias."""
        for round_index in self.rounds:
            for gateway in random.sample(gateways, len(gateways)):
                yield round_index, gateway
