"""An in-process engine that generates scripted output, so that no test needs a GPU or a socket.

    ScriptedEngine(vocabulary, "Think.</think>Hello")            the output for every request
    ScriptedEngine(vocabulary, ["first attempt", "second"])      one per request, the last repeated
    ScriptedEngine(vocabulary, lambda request: ...)              text, or a list of steps

A step is text, a token id, `WaitStep(seconds)`, an `EngineError` or `LENGTH`. After the last step, the
engine sends a stop id, or continues to `max_tokens` under `ignore_eos`.
"""

import asyncio
import itertools
from dataclasses import dataclass
from functools import cached_property

from tests.support.fake_engines import WaitStep
from turnwright.tokenizer import Vocabulary
from turnwright.types.errors import EngineError
from turnwright.types.generation import EngineCapabilities, EngineFinish, GenerationRequest, TokenLogprob

LENGTH = EngineFinish("length")


def encode_output_text(vocabulary, text):
    """Return the token ids of `text` as a model would generate them, with special tokens recognized."""
    return vocabulary.encode_output(vocabulary.split(text))


@dataclass
class RecordedRequest:
    """A generation request that the engine received. `number` is its zero-based index."""

    job: GenerationRequest
    number: int
    vocabulary: Vocabulary

    @cached_property
    def ids(self):
        return self.job.ids.tolist()

    @cached_property
    def text(self):
        return self.vocabulary.decode(self.ids)


def get_remaining_output(output, prompt_text):
    """Return `output` without its longest prefix that is a suffix of `prompt_text`."""
    start = prompt_text.find(output[:1], max(0, len(prompt_text) - len(output)))
    while start >= 0 and not output.startswith(prompt_text[start:]):
        start = prompt_text.find(output[:1], start + 1)
    return output[len(prompt_text) - start :] if start >= 0 else output


def script_outputs(*outputs):
    """Return a script that generates `outputs[n]` in attempt `n`, minus any prefix in the prompt."""
    return lambda request: get_remaining_output(outputs[min(request.number, len(outputs) - 1)], request.text)


def iter_script_steps(script, request):
    """Yield the steps of `script` for `request`, with text as token ids, then a stop id or filler."""
    if callable(script):
        output = script(request)
    else:
        output = script if isinstance(script, str) else script[min(request.number, len(script) - 1)]
    last = None
    for step in [output] if isinstance(output, str) else output:
        for last in encode_output_text(request.vocabulary, step) if isinstance(step, str) else [step]:
            yield last
    if request.job.ignore_eos:
        yield from itertools.cycle(encode_output_text(request.vocabulary, " more"))
    elif last not in request.job.stop_ids:
        yield request.job.stop_ids[0]


class ScriptedEngine:
    def __init__(self, vocabulary, script, *, tokens_per_step=1, cached_tokens=0, **capabilities):
        self.script = script
        self.capabilities = EngineCapabilities(**{"kind": "scripted", "images": True, **capabilities})
        self.recorded_requests: list[RecordedRequest] = []
        self.running = 0
        self.disconnect_count = 0  # attempts that were cancelled before their end
        self.written = 0
        self.is_ready = True
        self.tokens_per_step = tokens_per_step
        self.cached_tokens = cached_tokens
        self._vocabulary = vocabulary

    def start(self, job, receiver):
        self.recorded_requests.append(RecordedRequest(job, len(self.recorded_requests), self._vocabulary))
        return _ScriptedGeneration(self, self.recorded_requests[-1], receiver)

    async def check_ready(self):
        return self.is_ready

    async def close(self):
        self.is_ready = False


class _ScriptedGeneration:
    def __init__(self, engine, request, receiver):
        self._engine = engine
        self._job = request.job
        self._receiver = receiver
        self._unpaused = asyncio.Event()
        self._unpaused.set()
        self._is_finished = False
        engine.running += 1
        self._task = asyncio.ensure_future(self._run_steps(iter_script_steps(engine.script, request)))

    def cancel(self):
        if self._mark_finished():
            self._engine.disconnect_count += 1
            self._task.cancel()

    def pause(self):
        self._unpaused.clear()

    def unpause(self):
        self._unpaused.set()

    def _mark_finished(self):
        was_running, self._is_finished = not self._is_finished, True
        self._engine.running -= was_running
        return was_running

    async def _run_steps(self, steps):
        batch, remaining_tokens, outcome = (
            [],
            self._job.max_tokens,
            EngineFinish("stop", self._engine.cached_tokens),
        )
        for step in steps:
            if isinstance(step, int):
                batch.append(step)
                remaining_tokens -= 1
                if step in self._job.stop_ids:
                    break
                step = None if remaining_tokens else LENGTH
            if step or len(batch) >= self._engine.tokens_per_step:
                await self._send_batch(batch)
            if isinstance(step, WaitStep):
                await asyncio.sleep(step.seconds)
            elif step:
                outcome = EngineFinish("length", self._engine.cached_tokens) if step is LENGTH else step
                break
        await self._send_batch(batch)
        if self._mark_finished():
            (self._receiver.on_error if isinstance(outcome, EngineError) else self._receiver.on_finish)(
                outcome
            )

    async def _send_batch(self, batch):
        await self._unpaused.wait()
        if batch and not self._is_finished:
            top = self._job.top_logprobs
            logprobs = [
                TokenLogprob(id, -0.5, tuple((id + n, -0.5 - n) for n in range(top or 0))) for id in batch
            ]
            self._engine.written += len(batch)
            self._receiver.on_tokens(list(batch), None if top is None else logprobs)
        batch.clear()
        await asyncio.sleep(0)
