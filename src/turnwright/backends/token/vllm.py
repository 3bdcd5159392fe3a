"""Adapter for vLLM, as of 0.36. It uses `/inference/v1/generate`, with `/v1/completions` as a fallback."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from turnwright.backends.http.errors import UpstreamHttpError
from turnwright.backends.http.json_body import build_shared_text
from turnwright.backends.http.transport import ConnectionPool
from turnwright.backends.token.completions import (
    CompletionChunkReader,
    build_length_fields,
    build_sampling_fields,
)
from turnwright.backends.token.image_placeholders import ImagePlaceholderRewriter
from turnwright.backends.token.probes import check_vocabulary, fetch_first_json, get_positive_int, send_probe
from turnwright.backends.token.remote import EngineRequest, sanitize_label, select_rank
from turnwright.checkpoint import Checkpoint
from turnwright.grammar.xgrammar import to_structural_tag
from turnwright.types.errors import EngineError
from turnwright.types.generation import EngineCapabilities, GenerationRequest
from turnwright.types.request import JsonObject

RUST_OWNER = "vllm-frontend-rs"  # on the model cards of the Rust frontend
_GENERATE_PATH = "/inference/v1/generate"
_ROUTE_DISABLED_STATUSES = (403, 404, 405, 501)  # 403 if started without --enable-scale-out
_RANK_GAUGE = re.compile(rb'^vllm:num_requests_running\{[^}]*?\bengine="(\d{1,5})"', re.MULTILINE)
_RANK_ERROR = re.compile(r"data.parallel.rank")
_SUPPRESS_BIAS = -100  # the bias that means "never" in OpenAI's API


async def verify_vocabulary(pool: ConnectionPool, checkpoint: Checkpoint, card: JsonObject) -> bool:
    return await check_vocabulary(
        pool, checkpoint, "prompt", {"model": card["id"], "add_special_tokens": False}
    )


async def create_api(pool: ConnectionPool, checkpoint: Checkpoint, card: JsonObject) -> VllmApi:
    # If the route is enabled, an empty request is rejected as invalid, so nothing is generated.
    has_generate = (await send_probe(pool, _GENERATE_PATH, {})).status not in _ROUTE_DISABLED_STATUSES
    # A router writes model cards of its own, but may pass /version on.
    version = await fetch_first_json(pool, "/version")
    is_rust_frontend = card.get("owned_by") == RUST_OWNER or "rust_frontend_version" in version
    # No route reports the number of data-parallel ranks, but each rank has its own series of this gauge.
    ranks = sorted({int(rank) for rank in _RANK_GAUGE.findall((await send_probe(pool, "/metrics")).body)})
    # Where a node serves only some of the ranks, the Python frontend numbers those from zero.
    return VllmApi(
        checkpoint, card, has_generate, is_rust_frontend, ranks if is_rust_frontend else range(len(ranks))
    )


class VllmApi:
    ready_paths: tuple[str, ...] = ("/health",)

    def __init__(
        self,
        checkpoint: Checkpoint,
        card: JsonObject,
        has_generate: bool,
        is_rust_frontend: bool,
        ranks: Sequence[int],
    ) -> None:
        """Initialize the adapter. `is_rust_frontend` distinguishes vLLM's Rust and Python frontends."""
        self._vocabulary = checkpoint.vocabulary
        self._image_rewriter = ImagePlaceholderRewriter(checkpoint, use_placeholder=not is_rust_frontend)
        self._model = card["id"]
        self._context = get_positive_int(card, "max_model_len")
        self._has_generate = has_generate
        self._is_rust_frontend = is_rust_frontend
        self._ranks = ranks

    @property
    def capabilities(self) -> EngineCapabilities:
        return EngineCapabilities(
            "vllm", self._context, images=self._has_generate, penalises_output_only=True, takes_priority=True
        )

    def build_request(self, request: GenerationRequest) -> EngineRequest:
        path = self._select_route(request)
        body = (
            self._build_generate_body(request)
            if path == _GENERATE_PATH
            else self._build_completions_body(request)
        )
        rank = select_rank(request, self._ranks)

        def build_fallback(upstream_error: UpstreamHttpError) -> EngineRequest | None:
            if rank is not None and _RANK_ERROR.search(upstream_error.message):
                return self.build_request(replace(request, routing_key=""))
            # A router exposes the route even if its engines do not, so only a real request detects that.
            if path == _GENERATE_PATH and upstream_error.status in _ROUTE_DISABLED_STATUSES:
                self._has_generate = False
                return self.build_request(request)
            return None

        headers = {} if rank is None else {"X-data-parallel-rank": str(rank)}
        return EngineRequest(
            path,
            body | _build_stream_fields(request),
            CompletionChunkReader(request.top_logprobs),
            build_fallback,
            headers,
        )

    def _select_route(self, request: GenerationRequest) -> str:
        if not self._has_generate:
            message = "vLLM accepts images only on /inference/v1/generate: start it with --enable-scale-out."
        elif self._is_rust_frontend and any(
            bias > _SUPPRESS_BIAS for bias in request.sampler.logit_bias.values()
        ):
            message = "vLLM's Rust frontend supports only logit_bias=-100 with images. Remove other values."
        else:
            return _GENERATE_PATH
        if request.images:
            raise EngineError("rejected", message)
        return "/v1/completions"

    def _build_generate_body(self, request: GenerationRequest) -> JsonObject:
        sampling = self._build_sampling_params(request)
        if self._is_rust_frontend and "logit_bias" in sampling:
            # On this route the Rust frontend rejects any logit_bias, but it can suppress tokens.
            sampling["bad_words_token_ids"] = [[id] for id in sampling.pop("logit_bias")]
        body = {"token_ids": self._image_rewriter.build_prompt_ids(request), "sampling_params": sampling}
        if request.adapter:
            body["model"] = request.adapter
        if request.rule is not None:
            # The grammar also covers the reasoning. A reasoning parser would apply it only afterwards.
            body["reasoning_ended"] = True
        if request.images:
            body["content_parts"] = [
                {"type": "image_url", "url": build_shared_text(image.url)} for image in request.images
            ]
        return body

    def _build_completions_body(self, request: GenerationRequest) -> JsonObject:
        body = {
            "model": request.adapter or self._model,
            "prompt": self._image_rewriter.build_prompt_ids(request),
            "return_token_ids": True,
        }
        if request.top_logprobs is not None:
            body["return_tokens_as_token_ids"] = True
        return body | self._build_sampling_params(request)

    def _build_sampling_params(self, request: GenerationRequest) -> JsonObject:
        fields = build_sampling_fields(request.sampler) | {
            "max_tokens": request.max_tokens,
            "stop_token_ids": request.stop_ids,
        }
        fields |= build_length_fields(request)
        if request.top_logprobs is not None:
            fields["logprobs"] = request.top_logprobs
        if request.rule is not None:
            # Always this one form, because the first constrained request fixes the server's grammar backend.
            fields["structured_outputs"] = {
                "structural_tag": to_structural_tag(request.rule, self._vocabulary)
            }
        return fields


def _build_stream_fields(request: GenerationRequest) -> JsonObject:
    fields: JsonObject = {"stream": True, "stream_options": {"include_usage": True}}
    if request.cache_salt:
        fields["cache_salt"] = sanitize_label(request.cache_salt)
    if request.priority:
        fields["priority"] = request.priority
    return fields
