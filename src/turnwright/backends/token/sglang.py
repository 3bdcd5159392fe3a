"""Adapter for SGLang's native `/generate` route, as of 1.0."""

import re
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from turnwright.backends.http.errors import UpstreamHttpError
from turnwright.backends.http.json_body import build_shared_text
from turnwright.backends.http.transport import ConnectionPool
from turnwright.backends.token.completions import build_length_fields, build_sampling_fields
from turnwright.backends.token.image_placeholders import ImagePlaceholderRewriter
from turnwright.backends.token.probes import check_vocabulary, fetch_first_json, get_positive_int
from turnwright.backends.token.remote import (
    EngineOutput,
    EngineRequest,
    TokenId,
    build_token_logprob,
    sanitize_label,
    select_rank,
)
from turnwright.checkpoint import Checkpoint
from turnwright.grammar.xgrammar import to_structural_tag
from turnwright.types.errors import EngineError
from turnwright.types.generation import EngineCapabilities, EngineFinish, GenerationRequest
from turnwright.types.request import JsonObject

_SGLANG_ROUTER_OWNER = "local"
# On the model cards of sglang-router and of its successor, smg.
_GATEWAY_OWNERS = (_SGLANG_ROUTER_OWNER, "self_hosted")
_DROPPED_BY_VLLM_ROUTER = frozenset({"logit_bias", "logprobs", "min_tokens", "seed"})
# By `model_type`, the image processors that never tokenize our ids again, and those that do so only when
# the decoded prompt has more image pads than there are images. MiMo's always does.
_KEEPS_IDS = re.compile(r"kimi_k(25|3)|deepseek_v4")
_MOSTLY_KEEPS_IDS = re.compile(r"qwen|glm|gemma|minimax_m3")
_RANK_ERROR = re.compile(r"routed_dp_rank|DP rank \d+ is not active")


async def verify_vocabulary(pool: ConnectionPool, checkpoint: Checkpoint, card: JsonObject) -> bool:
    return await check_vocabulary(
        pool, checkpoint, "prompt", {"model": card["id"], "add_special_tokens": False}
    )


async def create_api(pool: ConnectionPool, checkpoint: Checkpoint, card: JsonObject) -> SglangApi:
    # Older servers and the gateway have only the longer names.
    server = await fetch_first_json(pool, "/server_info", "/get_server_info")
    model = await fetch_first_json(pool, "/model_info", "/get_model_info")
    # The longest prompt is also bound by the size of the cache, which the model card leaves out.
    max_prompt_tokens = get_positive_int(server, "max_req_input_len")
    limits = (
        get_positive_int(card, "max_model_len"),
        get_positive_int(server, "context_length"),
        max_prompt_tokens and max_prompt_tokens + 1,
    )
    # The gateway rewrites each request, and silently drops the grammar and logit_bias.
    gateway = card.get("owned_by") in _GATEWAY_OWNERS
    # vllm-router passes the engine's cards on, and silently drops more fields than the gateway does.
    is_vllm_router = not gateway and "urls" in await fetch_first_json(pool, "/list_workers")
    is_routed = gateway or is_vllm_router
    capabilities = EngineCapabilities(
        "sglang",
        min(filter(None, limits), default=None),
        # No other backend reads structural tags that name tokens.
        grammar=not is_routed and server.get("grammar_backend") in (None, "xgrammar"),
        unsupported=_DROPPED_BY_VLLM_ROUTER
        if is_vllm_router
        else frozenset({"logit_bias"} if gateway else ()),
        images=not is_vllm_router and model.get("has_image_understanding") is not False,
        penalises_output_only=True,
        max_repetition_penalty=2.0,
        retokenizes_with_images=_get_retokenization_mode(
            model.get("model_type") or checkpoint.config.get("model_type")
        ),
        takes_priority=not is_vllm_router and server.get("enable_priority_scheduling") is True,
    )
    low_first = server.get("schedule_low_priority_values_first") is True
    drops_cache_salt = is_vllm_router or card.get("owned_by") == _SGLANG_ROUTER_OWNER
    rank_count = 1 if is_routed else _count_routable_ranks(server)
    return SglangApi(checkpoint, capabilities, low_first, rank_count, drops_cache_salt)


def _get_retokenization_mode(model_type: object) -> Literal["never", "on_media_control", "always"]:
    if _KEEPS_IDS.match(str(model_type)):
        return "never"
    return "on_media_control" if _MOSTLY_KEEPS_IDS.match(str(model_type)) else "always"


def _count_routable_ranks(server: JsonObject) -> int:
    """Return the number of data-parallel ranks, or 1 if `server` has a non-default load balancing method."""
    states = server.get("internal_states")  # one for each rank, whether a replica or an attention group
    by_default = server.get("load_balance_method") in (None, "auto", "round_robin")
    return len(states) if by_default and isinstance(states, list) else 1


class SglangApi:
    ready_paths: tuple[str, ...] = ("/ready", "/readiness", "/health")  # its /health generates a token

    def __init__(
        self,
        checkpoint: Checkpoint,
        capabilities: EngineCapabilities,
        low_first: bool = False,
        ranks: int = 1,
        drops_cache_salt: bool = False,
    ) -> None:
        """Initialize the adapter. Unless `low_first`, priorities are negated to match the server's order."""
        self._priority_sign = 1 if low_first else -1
        self._ranks = range(ranks)
        self._drops_cache_salt = drops_cache_salt
        self.capabilities = capabilities
        self._vocabulary = checkpoint.vocabulary
        self._image_rewriter = ImagePlaceholderRewriter(checkpoint, use_placeholder=False)

    def build_request(self, request: GenerationRequest) -> EngineRequest:
        return self._build_generate_request(request, request.max_tokens)

    def _build_generate_request(self, request: GenerationRequest, max_tokens: int | None) -> EngineRequest:
        def build_fallback(upstream_error: UpstreamHttpError) -> EngineRequest | None:
            if request.routing_key and _RANK_ERROR.search(upstream_error.message):
                return self._build_generate_request(replace(request, routing_key=""), max_tokens)
            # Other engines clamp a limit that exceeds the context. Without one, SGLang stops at the context.
            if max_tokens and "requested token count exceeds" in upstream_error.message.lower():
                return self._build_generate_request(request, None)
            return None

        return EngineRequest(
            "/generate",
            self._build_body(request, max_tokens),
            _SglangReader(request.top_logprobs),
            build_fallback,
            hides_cached_tokens=self._drops_cache_salt and bool(request.cache_salt),
        )

    def _build_body(self, request: GenerationRequest, max_tokens: int | None) -> JsonObject:
        sampling = build_sampling_fields(request.sampler, seed_field="sampling_seed") | {
            "top_k": request.sampler.top_k or -1,
            "max_new_tokens": max_tokens,
            "stop_token_ids": request.stop_ids,
            "no_stop_trim": True,
        }
        sampling |= build_length_fields(request, "min_new_tokens")
        if request.rule is not None:
            sampling["structural_tag"] = to_structural_tag(request.rule, self._vocabulary)
        body: JsonObject = {
            "input_ids": self._image_rewriter.build_prompt_ids(request),
            "sampling_params": sampling,
            "stream": True,
        }
        if (rank := select_rank(request, self._ranks)) is not None:
            body["routed_dp_rank"] = rank
        if request.top_logprobs is not None:
            body |= {"return_logprob": True, "top_logprobs_num": request.top_logprobs}
        if self.capabilities.takes_priority:
            # Zero is sent too, since the server puts a request without one behind all others.
            body["priority"] = request.priority * self._priority_sign
        if request.adapter:
            body["lora_path"] = request.adapter
        if request.images:
            body["image_data"] = [build_shared_text(image.url) for image in request.images]
        if request.cache_salt:
            body["cache_salt"] = sanitize_label(request.cache_salt)
        return body


class _SglangTokenLogprob(Struct, array_like=True):
    logprob: float | None
    id: TokenId


class _FinishReason(Struct):
    type: str
    message: str | None = None
    status_code: int | None = None


class _MetaInfo(Struct, gc=False):
    completion_tokens: int = 0
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    finish_reason: _FinishReason | None = None
    output_token_logprobs: list[_SglangTokenLogprob] | None = None
    output_top_logprobs: list[list[_SglangTokenLogprob] | None] | None = None


class _SglangEvent(Struct, gc=False):
    # Left undecoded: by default each event repeats all output ids, and only the suffix is new.
    output_ids: msgspec.Raw = msgspec.Raw(b"[]")
    meta_info: _MetaInfo | None = None
    error: object = None
    detail: object = None


_decode_event = msgspec.json.Decoder(_SglangEvent).decode
_decode_ids = msgspec.json.Decoder(list[TokenId]).decode


class _SglangReader:
    """Parser for cumulative and incremental streams, distinguished by the `completion_tokens` total."""

    def __init__(self, top_logprobs: int | None) -> None:
        self._top_logprobs = top_logprobs
        self._token_count = 0

    def read_event(self, event: bytes, output: EngineOutput) -> None:
        fields = _decode_event(event)
        meta = fields.meta_info
        if fields.error or fields.detail:
            raise UpstreamHttpError.from_response_body(event)
        if meta is None:
            return
        finish = meta.finish_reason
        if finish and finish.type not in ("stop", "length"):
            raise UpstreamHttpError(finish.status_code or 503, finish.message or "the generation was aborted")

        seen_count = self._token_count
        ids = self._decode_new_ids(bytes(fields.output_ids), meta.completion_tokens - seen_count)
        self._token_count += len(ids)
        stop_id_withheld = finish is not None and self._token_count == meta.completion_tokens - 1
        if self._token_count != meta.completion_tokens and not stop_id_withheld:
            raise EngineError(
                "unavailable",
                f"The engine sent {self._token_count} output_ids, "
                f"but completion_tokens is {meta.completion_tokens}.",
            )
        output.ids += ids
        if ids and meta.output_token_logprobs:
            is_cumulative = len(meta.output_token_logprobs) >= self._token_count
            new_range = slice(seen_count, self._token_count) if is_cumulative else slice(len(ids))
            chosen = meta.output_token_logprobs[new_range]
            top_lists = (meta.output_top_logprobs or [None] * len(meta.output_token_logprobs))[new_range]
            output.logprobs += [
                build_token_logprob(
                    entry.id, entry.logprob, [(c.id, c.logprob) for c in top or ()], self._top_logprobs or 0
                )
                for entry, top in zip(chosen, top_lists, strict=False)
            ]
        if finish:
            reason = finish.type
            output.ending = EngineFinish(
                "stop" if reason == "stop" else "length", meta.cached_tokens or 0, meta.prompt_tokens
            )

    def _decode_new_ids(self, ids_json: bytes, expected_count: int) -> list[int]:
        """Decode the unseen ids of the JSON array `ids_json`, of which there should be `expected_count`.

        After two ids, with `expected_count=1`, b"[8]", b"[7,7,8]" and b"[7,7,8,9]" all return [8]. A
        cumulative event can hold ids beyond its `completion_tokens`, because SGLang serializes a list that
        is still growing. The next event repeats those.
        """
        count = ids_json.count(b",") + 1
        if count <= expected_count or not self._token_count:
            return _decode_ids(ids_json)[:expected_count]
        new_count = count - self._token_count
        if new_count <= 0:
            return []
        return _decode_ids(b"[" + b",".join(ids_json.rsplit(b",", new_count)[1:]))[:expected_count]
