"""Sampling fields and stream chunks in OpenAI's Completions format, which most engines use."""

import msgspec
from msgspec import Struct

from turnwright.backends.http.errors import UpstreamHttpError
from turnwright.backends.token.remote import EngineOutput, TokenId, build_token_logprob
from turnwright.types.errors import EngineError
from turnwright.types.generation import EngineFinish, GenerationRequest, SamplingParams, TokenLogprob
from turnwright.types.request import JsonObject


def build_sampling_fields(sampler: SamplingParams, seed_field: str = "seed") -> JsonObject:
    """Return the request fields for `sampler`, with the seed under the key `seed_field`.

    Neutral values are included, because an engine fills omitted fields from its own or the checkpoint's
    defaults.
    """
    fields: JsonObject = {
        "temperature": sampler.temperature,
        "top_p": sampler.top_p,
        "top_k": sampler.top_k,
        "min_p": sampler.min_p,
        "repetition_penalty": sampler.repetition_penalty,
        "presence_penalty": sampler.presence_penalty,
        "frequency_penalty": sampler.frequency_penalty,
    }
    if sampler.seed is not None:
        fields[seed_field] = sampler.seed % 2**63  # engines reject or ignore a negative seed
    if sampler.logit_bias:
        fields["logit_bias"] = sampler.logit_bias
    return fields


def build_length_fields(request: GenerationRequest, min_tokens_field: str = "min_tokens") -> JsonObject:
    fields = {"ignore_eos": request.ignore_eos, min_tokens_field: request.min_tokens}
    return {name: value for name, value in fields.items() if value}


class _CompletionTokenLogprob(Struct):
    token_id: TokenId
    logprob: float | None = None
    top_logprobs: list[_CompletionTokenLogprob] | None = None


class _CompletionLogprobs(Struct):
    # vLLM's generate route fills the first of these, and the completions route the other two.
    content: list[_CompletionTokenLogprob] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None


class _CompletionChoice(Struct, gc=False):
    token_ids: list[TokenId] | None = None
    text: str | None = None
    finish_reason: str | None = None
    logprobs: _CompletionLogprobs | None = None


class _PromptTokensDetails(Struct):
    cached_tokens: int | None = None


class _CompletionUsage(Struct):
    prompt_tokens: int | None = None
    prompt_tokens_details: _PromptTokensDetails | None = None


class _CompletionChunk(Struct, gc=False):
    choices: list[_CompletionChoice] | None = None
    usage: _CompletionUsage | None = None
    error: object = None
    message: object = None  # TensorRT-LLM's errors are flat


_decode_chunk = msgspec.json.Decoder(_CompletionChunk).decode


class CompletionChunkReader:
    def __init__(self, top_logprobs: int | None) -> None:
        self._top_logprobs = top_logprobs
        self._usage = _CompletionUsage()

    def read_event(self, event: bytes, output: EngineOutput) -> None:
        chunk = _decode_chunk(event)
        if chunk.error or chunk.message:
            raise UpstreamHttpError.from_response_body(event)
        reason = None
        for choice in chunk.choices or ():
            if choice.token_ids:
                if choice.logprobs:
                    output.logprobs += self._parse_logprobs(choice.token_ids, choice.logprobs)
                output.ids += choice.token_ids
            elif choice.text and choice.token_ids is None:
                raise EngineError(
                    "rejected",
                    "The engine streams text without token ids: check KIND in --engine, or upgrade it.",
                )
            reason = choice.finish_reason
        if reason or chunk.usage:
            self._usage = chunk.usage or self._usage
            self._record_finish(reason or (output.ending.reason if output.ending else None), output)

    def _record_finish(self, reason: str | None, output: EngineOutput) -> None:
        if reason is None:
            return
        if reason not in ("stop", "length", "repetition"):
            raise EngineError(
                "unavailable", 'The engine aborted the generation (`finish_reason` is "abort").'
            )
        details = self._usage.prompt_tokens_details or _PromptTokensDetails()
        # Treat vLLM's "repetition" finish reason as truncation, like "length".
        output.ending = EngineFinish(
            "stop" if reason == "stop" else "length", details.cached_tokens or 0, self._usage.prompt_tokens
        )

    def _parse_logprobs(self, ids: list[int], logprobs_json: _CompletionLogprobs) -> list[TokenLogprob]:
        top_count = self._top_logprobs or 0
        if logprobs_json.content is not None:
            return [
                build_token_logprob(
                    entry.token_id,
                    entry.logprob,
                    [(c.token_id, c.logprob) for c in entry.top_logprobs or ()],
                    top_count,
                )
                for entry in logprobs_json.content
            ]
        top_lists = [
            [(int(name.removeprefix("token_id:")), value) for name, value in (top or {}).items()]
            for top in logprobs_json.top_logprobs or [None] * len(ids)
        ]
        return [
            build_token_logprob(id, logprob, top, top_count)
            for id, logprob, top in zip(ids, logprobs_json.token_logprobs or (), top_lists, strict=False)
        ]
