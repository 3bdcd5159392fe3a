"""The embedded engine's scheduler. Sequences share one worker thread, one token or prompt block per step."""

import asyncio
import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import numpy as np

from turnwright.backends.token.embedded.grammar_mask import GrammarMask, build_llguidance_tokenizer
from turnwright.backends.token.embedded.model import TransformerModel
from turnwright.backends.token.embedded.prefix_cache import BLOCK_TOKENS, PrefixCache
from turnwright.backends.token.embedded.sampling import TokenSampler, compute_logprobs
from turnwright.checkpoint import Checkpoint
from turnwright.types.errors import EngineError
from turnwright.types.generation import (
    EngineCapabilities,
    EngineFinish,
    GenerationHandle,
    GenerationRequest,
    TokenCallbacks,
    TokenLogprob,
)

log = logging.getLogger(__name__)

# Each running sequence has its own KV cache, so further requests are queued.
_MAX_RUNNING_SEQUENCES = 8

# The result of one step: None for each prompt block, then each token, and last the finish status.
_Step = tuple[int, TokenLogprob | None] | EngineFinish | None


class EmbeddedEngine:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._network = TransformerModel(checkpoint)
        self._vocabulary = checkpoint.vocabulary
        self._size = min(self._vocabulary.size, self._network.vocabulary_size)  # either may be padded
        self._tokenizer = cache(partial(build_llguidance_tokenizer, self._vocabulary))
        self._prefix_cache = PrefixCache()
        self._thread = ThreadPoolExecutor(1, "embedded-engine")
        self._slots = asyncio.Semaphore(_MAX_RUNNING_SEQUENCES)
        self._sequences: set[_SequenceRunner] = set()
        self._closed = False
        self.capabilities = EngineCapabilities(
            "embedded", self._network.context, longest_string=1024, penalises_output_only=True
        )

    def start(self, request: GenerationRequest, receiver: TokenCallbacks) -> GenerationHandle:
        sequence = _SequenceRunner(self._iter_steps(request), receiver, self._thread, self._slots)
        self._sequences.add(sequence)
        sequence.task.add_done_callback(lambda _: self._sequences.discard(sequence))
        return sequence

    async def check_ready(self) -> bool:
        return not self._closed

    async def close(self) -> None:
        self._closed = True
        for sequence in self._sequences:
            sequence.unpause()
        await asyncio.gather(*(sequence.task for sequence in self._sequences), return_exceptions=True)
        self._thread.shutdown(wait=False)

    def _iter_steps(self, request: GenerationRequest) -> Iterator[_Step]:
        network, ids = self._network, request.ids.tolist()
        self._validate_request(request, ids)
        mask = (
            None
            if request.rule is None
            else GrammarMask(request.rule, self._vocabulary, self._tokenizer(request.stop_ids))
        )
        kv_cache = self._prefix_cache.acquire_kv_cache(ids, request.cache_salt, network.create_kv_cache())
        cached_tokens = len(kv_cache.ids)
        for start in range(cached_tokens, len(ids), BLOCK_TOKENS):
            logits = network.compute_logits(kv_cache, ids[start : start + BLOCK_TOKENS])[: self._size]
            yield None
            self._check_open()

        token_sampler = TokenSampler(request.sampler, ids, self._size)
        all_but_stop_ids = (
            np.isin(np.arange(self._size), request.stop_ids, invert=True) if request.min_tokens else None
        )
        for count, remaining in enumerate(
            reversed(range(min(request.max_tokens, network.context - len(ids))))
        ):
            allowed = all_but_stop_ids if count < request.min_tokens else None
            id = token_sampler.sample_token(
                logits, mask.compute_allowed_tokens(self._size) if mask else allowed
            )
            yield (
                id,
                None if request.top_logprobs is None else compute_logprobs(id, logits, request.top_logprobs),
            )
            if id in request.stop_ids or not remaining:
                break
            self._check_open()
            if mask:
                mask.consume_token(id)
            logits = network.compute_logits(kv_cache, [id])[: self._size]
        yield EngineFinish("stop" if id in request.stop_ids else "length", cached_tokens, len(ids))

    def _validate_request(self, request: GenerationRequest, ids: list[int]) -> None:
        self._check_open()
        if request.images:
            raise EngineError(
                "rejected", "The embedded engine does not support images. Use a vision model with --engine."
            )
        if len(ids) >= self._network.context:
            raise EngineError("overflow", f"The prompt fills the context of {self._network.context} tokens.")
        if not ids or not all(0 <= id < self._size for id in (*ids, *request.sampler.logit_bias)):
            raise EngineError(
                "rejected", f"Token ids in the prompt and logit_bias must be from 0 to {self._size - 1}."
            )

    def _check_open(self) -> None:
        if self._closed:
            raise EngineError("unavailable", "The embedded engine has been closed.")


class _SequenceRunner:
    def __init__(
        self,
        steps: Iterator[_Step],
        receiver: TokenCallbacks,
        thread: ThreadPoolExecutor,
        slots: asyncio.Semaphore,
    ) -> None:
        self._steps = steps
        self._receiver = receiver
        self._unpaused = asyncio.Event()
        self._unpaused.set()
        self._cancelled = False
        self.task = asyncio.create_task(self._run_steps(thread, slots))

    def cancel(self) -> None:
        self._cancelled = True
        self.task.cancel()

    def pause(self) -> None:
        self._unpaused.clear()

    def unpause(self) -> None:
        self._unpaused.set()

    async def _run_steps(self, thread: ThreadPoolExecutor, slots: asyncio.Semaphore) -> None:
        loop, receiver = asyncio.get_running_loop(), self._receiver
        async with slots:
            while not self._cancelled:
                await self._unpaused.wait()
                try:
                    step = await loop.run_in_executor(thread, next, self._steps)
                except EngineError as error:
                    return receiver.on_error(error)
                except Exception:
                    # Nothing else awaits this task, and the caller must not be left waiting for a token.
                    log.exception("The embedded engine failed.")
                    return receiver.on_error(
                        EngineError("rejected", "The embedded engine failed; see the log.")
                    )
                if isinstance(step, EngineFinish):
                    return receiver.on_finish(step)
                if step:
                    id, logprob = step
                    receiver.on_tokens([id], [logprob] if logprob else None)
