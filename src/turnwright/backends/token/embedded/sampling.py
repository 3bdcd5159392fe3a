"""Token sampling from logits, with the sampling parameters applied in vLLM's order."""

import numpy as np
from numpy.typing import NDArray

from turnwright.backends.token.embedded.weights import FloatArray
from turnwright.types.generation import SamplingParams, TokenLogprob

_MIN_TEMPERATURE = 1e-5
_MIN_RELATIVE_WEIGHT = 1e-10  # relative to the top token; tokens below it are not sorted


class TokenSampler:
    def __init__(self, sampler: SamplingParams, prompt: list[int], size: int) -> None:
        self._sampler = sampler
        self._random = np.random.default_rng(None if sampler.seed is None else sampler.seed % 2**63)
        # The repetition penalty includes the prompt. Presence and frequency penalties count only output.
        self._seen = np.zeros(size, bool)
        self._seen[prompt] = True
        self._generated_ids: set[int] = set()
        self._penalties = np.zeros(size, np.float32)
        self._bias = np.zeros(size, np.float32)
        self._bias[list(sampler.logit_bias)] = list(sampler.logit_bias.values())

    def sample_token(self, logits: FloatArray, allowed: NDArray[np.bool_] | None) -> int:
        sampler = self._sampler
        scores = logits + self._bias
        seen, penalty = scores[self._seen], sampler.repetition_penalty
        scores[self._seen] = np.where(seen > 0, seen / penalty, seen * penalty)
        scores -= self._penalties
        if allowed is not None:
            scores[~allowed] = -np.inf
        id = (
            int(scores.argmax())
            if sampler.temperature < _MIN_TEMPERATURE
            else self._sample_distribution(scores)
        )
        self._penalties[id] += sampler.frequency_penalty + sampler.presence_penalty * (
            id not in self._generated_ids
        )
        self._seen[id] = True
        self._generated_ids.add(id)
        return id

    def _sample_distribution(self, scores: FloatArray) -> int:
        sampler = self._sampler
        weights = np.exp((scores - scores.max()) / sampler.temperature)
        min_weight = max(sampler.min_p, _MIN_RELATIVE_WEIGHT)
        if sampler.top_k or sampler.top_p < 1:
            ranked = np.sort(weights[weights >= min_weight])[::-1][: sampler.top_k or None]
            mass = ranked.cumsum(dtype=np.float64)
            min_weight = ranked[np.searchsorted(mass, sampler.top_p * mass[-1])]
        ids = np.flatnonzero(weights >= min_weight)
        mass = weights[ids].cumsum(dtype=np.float64)
        return int(ids[np.searchsorted(mass, self._random.random() * mass[-1])])


def compute_logprobs(id: int, logits: FloatArray, count: int) -> TokenLogprob:
    """Return the logprobs of `id` and of the top `count` tokens, before any mask, penalty or temperature."""
    shifted = logits - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())
    top_ids = sorted(np.argpartition(-logprobs, count)[:count].tolist(), key=lambda other: -logprobs[other])
    return TokenLogprob(id, float(logprobs[id]), tuple((other, float(logprobs[other])) for other in top_ids))
