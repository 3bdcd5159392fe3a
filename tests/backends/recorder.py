"""Test helpers that run one generation request and record its callbacks, asserting their contract."""

import asyncio

from turnwright.types.generation import GenerationRequest, SamplingParams
from turnwright.types.prompt import TokenIds

STORY = "<|im_start|>user\nWrite a long story about a cat.<|im_end|>\n<|im_start|>assistant\n"


def build_generation_request(checkpoint, prompt=STORY, **fields):
    vocabulary = checkpoint.vocabulary
    ids = (
        vocabulary.encode_segments(vocabulary.split(prompt))
        if isinstance(prompt, str)
        else TokenIds.from_ids(prompt)
    )
    defaults = {
        "max_tokens": 64,
        "stop_ids": (vocabulary.special_token_ids["<|im_end|>"],),
        "sampler": SamplingParams(temperature=0),
    }
    return GenerationRequest(ids, **defaults | fields)


async def wait_until(condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.005)


class GenerationRecorder:
    def __init__(self, engine, request, on_tokens=None):
        self.batches = []
        self.logprobs = []
        self.endings = []
        self.errors = []
        self._on_tokens = on_tokens
        self.generation = engine.start(request, self)
        assert not self.batches, "called from within start"
        assert not self.endings, "called from within start"
        assert not self.errors, "called from within start"

    def __await__(self):
        yield from wait_until(lambda: self.endings or self.errors).__await__()
        assert len(self.endings + self.errors) == 1
        return self

    @property
    def ids(self):
        return [id for batch in self.batches for id in batch]

    @property
    def ending(self):
        assert not self.errors
        return self.endings[0]

    @property
    def error(self):
        assert not self.endings
        return self.errors[0]

    def on_tokens(self, ids, logprobs):
        self.batches.append(list(ids))
        self.logprobs += logprobs or []
        if self._on_tokens:
            self._on_tokens(self)

    def on_finish(self, ending):
        self.endings.append(ending)

    def on_error(self, error):
        self.errors.append(error)
