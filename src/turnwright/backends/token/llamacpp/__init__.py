"""Adapter for the native `/completion` route of llama.cpp's `llama-server`, as of b9222."""

import json
from collections import Counter
from collections.abc import Awaitable
from functools import lru_cache
from pathlib import PureWindowsPath

import msgspec
from msgspec import Struct, field

from turnwright.backends.http.errors import UpstreamHttpError
from turnwright.backends.http.json_body import build_shared_token_ids
from turnwright.backends.http.transport import ConnectionPool
from turnwright.backends.token.completions import build_sampling_fields
from turnwright.backends.token.llamacpp.images import ImagePromptBuilder
from turnwright.backends.token.llamacpp.missing_ids import MissingIdRestorer
from turnwright.backends.token.llamacpp.router import fetch_props, is_router_card, is_unloaded
from turnwright.backends.token.probes import check_vocabulary, get_positive_int, send_probe
from turnwright.backends.token.remote import (
    EngineOutput,
    EngineRequest,
    LoraAdapters,
    TokenId,
    build_token_logprob,
)
from turnwright.checkpoint import Checkpoint
from turnwright.grammar.gbnf import to_gbnf
from turnwright.tokenizer import Vocabulary
from turnwright.types.errors import EngineUnavailableError
from turnwright.types.generation import (
    EngineCapabilities,
    EngineFinish,
    GenerationRequest,
    SamplingParams,
    TokenLogprob,
)
from turnwright.types.prompt import TokenIds
from turnwright.types.request import JsonObject, Sampling

# Vendors' settings assume that temperature precedes truncation. `dry`, `top_n_sigma`, `typ_p` and `xtc`
# have no effect unless the server's flags enable them.
_SAMPLERS = ("penalties", "dry", "top_n_sigma", "temperature", "top_k", "typ_p", "top_p", "min_p", "xtc")
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
# Otherwise the last event repeats the prompt and every setting.
_LAST_EVENT_FIELDS = (
    "content",
    "tokens",
    "stop",
    "stop_type",
    "tokens_predicted",
    "tokens_evaluated",
    "timings/cache_n",
)
_RANDOM_SEED = 2**32 - 1
# Construction scans the vocabulary, and `create_api` runs again after each lost connection.
_get_id_restorer = lru_cache(maxsize=16)(MissingIdRestorer)


async def verify_vocabulary(pool: ConnectionPool, checkpoint: Checkpoint, card: JsonObject) -> bool:
    if is_unloaded(card):
        await fetch_props(pool, card)  # waits for the load, which can exceed the timeout of other probes
    options = {"model": card["id"], "add_special": False, "parse_special": True}
    return await check_vocabulary(
        pool, checkpoint, "content", options, get_positive_int(card, "meta", "n_vocab")
    )


async def create_api(pool: ConnectionPool, checkpoint: Checkpoint, card: JsonObject) -> LlamaCppApi:
    props = await fetch_props(pool, card)
    # Both values are the context length of one slot.
    context = get_positive_int(card, "meta", "n_ctx") or get_positive_int(
        props, "default_generation_settings", "n_ctx"
    )
    marker, images = props.get("media_marker"), None
    if get_positive_int(props, "modalities", "vision") and marker and isinstance(marker, str):
        images = ImagePromptBuilder(pool, checkpoint.vocabulary, card["id"], marker)
    return LlamaCppApi(checkpoint.vocabulary, card["id"], context, images, _read_default_sampling(props))


class _SamplingParamsJson(Struct):
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    repetition_penalty: float = field(name="repeat_penalty")
    presence_penalty: float
    frequency_penalty: float


class _GenerationSettings(Struct):
    params: _SamplingParamsJson


def _read_default_sampling(props: JsonObject) -> Sampling | None:
    """Return the sampling values in `props`, which come from the server's flags and its own defaults."""
    try:
        params = msgspec.convert(props.get("default_generation_settings"), _GenerationSettings).params
    except msgspec.ValidationError:
        return None
    # The server stores 32-bit floats, so it reports 0.2 as 0.20000000298.
    values = {name: round(value, 6) for name, value in msgspec.structs.asdict(params).items()}
    return msgspec.convert(values | {"top_k": max(params.top_k, 0)}, Sampling)


class _LoraAdapterJson(Struct):
    id: int
    path: str
    scale: float = 0.0


async def fetch_adapters(pool: ConnectionPool, card: JsonObject, cards: list[JsonObject]) -> LoraAdapters:
    """Return the server's LoRA adapters, each named after its file, since the server has only numeric ids."""
    if is_router_card(card):
        return LoraAdapters()  # A router lists each preset, with any adapters that it has, as one model.
    response = await send_probe(pool, "/lora-adapters")
    if response.status == 0:
        raise EngineUnavailableError(
            f"GET /lora-adapters failed for the engine at {pool.url} ({response.cause})."
        )
    try:
        entries = msgspec.convert(response.fields.get("data"), list[_LoraAdapterJson])
    except msgspec.ValidationError:
        return LoraAdapters()
    by_name = {
        PureWindowsPath(entry.path).stem: json.dumps([{"id": entry.id, "scale": entry.scale or 1.0}])
        for entry in entries
    }
    # Without explicit scales, the server applies every `--lora` adapter to a request for the base model.
    return LoraAdapters(by_name, json.dumps([{"id": entry.id, "scale": 0.0} for entry in entries]))


class LlamaCppApi:
    ready_paths: tuple[str, ...] = ("/health",)

    def __init__(
        self,
        vocabulary: Vocabulary,
        model: str,
        context: int | None,
        images: ImagePromptBuilder | None = None,
        default_sampling: Sampling | None = None,
    ) -> None:
        self.capabilities = EngineCapabilities(
            "llamacpp",
            context,
            longest_string=1024,
            images=images is not None,
            sizes_images=True,
            retokenizes_with_images="always",
            unsupported=frozenset({"min_tokens"}),
            default_sampling=default_sampling,
        )
        self._vocabulary = vocabulary
        self._model = model
        self._images = images
        self._id_restorer = _get_id_restorer(vocabulary)

    def build_request(self, request: GenerationRequest) -> EngineRequest | Awaitable[EngineRequest]:
        if request.images and self._images:
            return self._build_image_request(request, self._images)
        return self._build_completion_request(
            request, build_shared_token_ids(request.prompt, request.kept), request.prompt
        )

    async def _build_image_request(
        self, request: GenerationRequest, images: ImagePromptBuilder
    ) -> EngineRequest:
        prompt = await images.get_verified_prompt(request)
        return self._build_completion_request(request, prompt.field, prompt.text_ids, prompt.surplus_tokens)

    def _build_completion_request(
        self, request: GenerationRequest, prompt: object, text_ids: TokenIds, surplus_tokens: int = 0
    ) -> EngineRequest:
        # No stop ids are sent. The server supports only stop strings, which would also match the same text in
        # ordinary tokens, so the reader checks for the ids.
        body: JsonObject = build_sampling_fields(request.sampler) | {
            "model": self._model,
            "prompt": prompt,
            "n_predict": request.max_tokens,
            "samplers": _SAMPLERS,
            "cache_prompt": True,
            "stream": True,
            "return_tokens": True,
            "timings_per_token": True,  # reports cache hits even if we cancel
            "response_fields": _LAST_EVENT_FIELDS,
        }
        body["repeat_penalty"] = body.pop("repetition_penalty")
        if "seed" in body:
            body["seed"] %= _RANDOM_SEED
        bias = list(request.sampler.logit_bias.items())
        # The server's own penalties are tuned for its `--repeat-last-n` window, not for the whole context.
        if not self._has_server_penalties(request.sampler):
            window = text_ids.count + request.kept.count + request.max_tokens
            # The server adds text around each image, which the window must also cover.
            body["repeat_last_n"] = window + ((self.capabilities.context or 0) if request.images else 0)
            bias = _build_logit_bias(request.sampler, text_ids)
        if bias:
            body["logit_bias"] = bias
        if request.top_logprobs is not None:
            body["n_probs"] = max(request.top_logprobs, 1)
        if request.ignore_eos:
            body["ignore_eos"] = True
        if request.adapter:
            body["lora"] = msgspec.Raw(request.adapter)
        if request.rule is not None:
            body["grammar"] = to_gbnf(request.rule, self._vocabulary)
        reader = _LlamaCppReader(request, self._vocabulary, self._id_restorer, surplus_tokens)
        return EngineRequest("/completion", body, reader, hides_cached_tokens=bool(request.cache_salt))

    def _has_server_penalties(self, sampler: SamplingParams) -> bool:
        defaults = self.capabilities.default_sampling
        return defaults is not None and all(
            getattr(sampler, name) == getattr(defaults, name) for name in _PENALTIES
        )


def _build_logit_bias(sampler: SamplingParams, prompt: TokenIds) -> list[tuple[int, float]]:
    """Return the request's `logit_bias`, plus a bias that cancels the penalties on tokens of `prompt`.

    The server always counts the prompt toward the presence and frequency penalties. With a frequency penalty
    of 0.5, a token that occurs 40 times in the prompt gets a bias of 20, so only its occurrences in the
    output count. The presence penalty is cancelled too, so it never applies to a token of the prompt.
    """
    bias = dict(sampler.logit_bias)
    if sampler.presence_penalty or sampler.frequency_penalty:
        repetition = sampler.repetition_penalty
        for id, count in _count_tokens(prompt).items():
            penalty = sampler.presence_penalty + sampler.frequency_penalty * count
            # The bias comes before the repetition penalty, which divides or multiplies a logit by its sign.
            bias[id] = bias.get(id, 0) + penalty * (repetition if penalty > 0 else 1 / repetition)
    return list(bias.items())


@lru_cache(maxsize=1)  # for a request's other choices
def _count_tokens(ids: TokenIds) -> Counter[int]:
    return Counter(ids.tolist())


class _LlamaCppTokenLogprob(Struct):
    id: TokenId
    logprob: float | None = None
    top_logprobs: list[_LlamaCppTokenLogprob] = field(default_factory=list)


class _LlamaCppTimings(Struct, gc=False):
    cache_n: int | None = None


class _LlamaCppEvent(Struct, gc=False):
    content: str = ""
    tokens: list[TokenId] = field(default_factory=list)
    tokens_predicted: int = 0
    tokens_evaluated: int | None = None
    completion_probabilities: list[_LlamaCppTokenLogprob] = field(default_factory=list)
    stop: bool = False
    stop_type: str | None = None
    timings: _LlamaCppTimings | None = None
    cache_n: int | None = field(name="timings/cache_n", default=None)
    error: object = None


_decode_event = msgspec.json.Decoder(_LlamaCppEvent).decode


class _LlamaCppReader:
    def __init__(
        self,
        request: GenerationRequest,
        vocabulary: Vocabulary,
        id_restorer: MissingIdRestorer,
        surplus_tokens: int,
    ) -> None:
        self._surplus_tokens = surplus_tokens
        self._stop_ids = request.stop_ids
        self._top_logprobs = request.top_logprobs
        self._flagged_special_ids = vocabulary.flagged_special_ids
        self._id_restorer = id_restorer
        self._token_count = 0
        self._cached_tokens = 0
        self._stopped = False
        # The server stops at any end-of-text token that it knows, such as <|endoftext|> after a grammar, but
        # the turn expects a stop id. A special token is therefore buffered until the next event, and replaced
        # with a stop id if it ended the output.
        self._pending_token: TokenLogprob | None = None

    def read_event(self, event: bytes, output: EngineOutput) -> None:
        fields = _decode_event(event)
        if fields.error:
            raise UpstreamHttpError.from_response_body(event)
        self._cached_tokens = (
            fields.cache_n or (fields.timings and fields.timings.cache_n) or self._cached_tokens
        )
        is_last = fields.stop or fields.stop_type not in (None, "none")
        if self._stopped:
            output.still_generating = not is_last
        else:
            self._read_tokens(fields, is_last, output)
        if self._stopped or is_last:
            stopped = self._stopped or fields.stop_type in ("eos", "word")
            prompt_tokens = fields.tokens_evaluated and fields.tokens_evaluated - self._surplus_tokens
            output.ending = EngineFinish("stop" if stopped else "length", self._cached_tokens, prompt_tokens)
        output.stream_done = is_last or output.still_generating

    def _read_tokens(self, fields: _LlamaCppEvent, is_last: bool, output: EngineOutput) -> None:
        # A token that ends inside a character gets no event. Only the running total shows it.
        missing_count = fields.tokens_predicted - self._token_count - len(fields.tokens)
        self._token_count += len(fields.tokens) + max(missing_count, 0)
        ids = (
            self._id_restorer.restore_ids(fields.content, fields.tokens, missing_count)
            if missing_count > 0
            else fields.tokens
        )
        logprobs_by_id = {entry.id: entry for entry in fields.completion_probabilities}
        for id in ids:
            entry = logprobs_by_id.get(id) or _LlamaCppTokenLogprob(id, 0.0)
            top = [(other.id, other.logprob) for other in entry.top_logprobs]
            token = build_token_logprob(id, entry.logprob, top, self._top_logprobs or 0)
            self._flush_pending_token(output)
            self._pending_token = token
            self._stopped = id in self._stop_ids
            if self._stopped or id not in self._flagged_special_ids:
                self._flush_pending_token(output)
            if self._stopped:
                return
        if is_last:
            if self._pending_token and fields.stop_type == "eos" and self._stop_ids:
                self._pending_token = msgspec.structs.replace(self._pending_token, id=self._stop_ids[0])
            self._flush_pending_token(output)

    def _flush_pending_token(self, output: EngineOutput) -> None:
        if self._pending_token:
            output.ids.append(self._pending_token.id)
            if self._top_logprobs is not None:
                output.logprobs.append(self._pending_token)
            self._pending_token = None
