"""Adapter for `/v1/completions` of TensorRT-LLM's `trtllm-serve`, which rejects unknown fields."""

import msgspec

from turnwright.backends.http.json_body import build_shared_token_ids
from turnwright.backends.http.transport import ConnectionPool
from turnwright.backends.token.completions import (
    CompletionChunkReader,
    build_length_fields,
    build_sampling_fields,
)
from turnwright.backends.token.probes import check_vocabulary, get_positive_int
from turnwright.backends.token.remote import EngineOutput, EngineRequest
from turnwright.checkpoint import Checkpoint
from turnwright.grammar.xgrammar import SpecialTokenTextDetector, to_text_only_structural_tag
from turnwright.tokenizer import Vocabulary
from turnwright.types.errors import EngineError
from turnwright.types.generation import EngineCapabilities, GenerationRequest
from turnwright.types.request import JsonObject


async def verify_vocabulary(pool: ConnectionPool, checkpoint: Checkpoint, card: JsonObject) -> bool:
    # Only newer releases have a route of their own. A router in front may have the usual one.
    paths = ("/_internal/tokenize", "/tokenize")
    return await check_vocabulary(pool, checkpoint, "prompt", {"model": card["id"]}, tokenize_paths=paths)


async def create_api(pool: ConnectionPool, checkpoint: Checkpoint, card: JsonObject) -> TensorRtLlmApi:
    return TensorRtLlmApi(checkpoint.vocabulary, card["id"], get_positive_int(card, "max_model_len"))


class TensorRtLlmApi:
    ready_paths: tuple[str, ...] = ("/health",)

    def __init__(self, vocabulary: Vocabulary, model: str, context: int | None) -> None:
        # Guided decoding under load has crashed an entire deployment. Logprobs are keyed by text, not id.
        self.capabilities = EngineCapabilities(
            "trtllm", context, grammar_by_default=False, unsupported=frozenset({"logprobs"})
        )
        self._vocabulary = vocabulary
        self._model = model

    def build_request(self, request: GenerationRequest) -> EngineRequest:
        body = build_sampling_fields(request.sampler) | {
            "model": request.adapter or self._model,
            "prompt": build_shared_token_ids(request.prompt, request.kept),
            "max_tokens": request.max_tokens,
            "stop_token_ids": request.stop_ids,
            "include_stop_str_in_output": True,
            "detokenize": False,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        body |= build_length_fields(request)
        reader = CompletionChunkReader(None)
        if request.rule is not None:
            body["response_format"] = msgspec.Raw(
                to_text_only_structural_tag(request.rule, self._vocabulary, request.stop_ids)
            )
            reader = _GuidedChunkReader(self._vocabulary)
        return EngineRequest("/v1/completions", body, reader, hides_cached_tokens=bool(request.cache_salt))


class _GuidedChunkReader(CompletionChunkReader):
    """Chunk parser that fails the attempt if the grammar matches a special token generated as plain text.

    The grammar and the output parser disagree from that point, so the turn resumes without a grammar.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(None)
        self._detector = SpecialTokenTextDetector(vocabulary)

    def read_event(self, event: bytes, output: EngineOutput) -> None:
        start = len(output.ids)
        super().read_event(event, output)
        index = self._detector.find_match(output.ids[start:])
        if index is not None:
            del output.ids[start + index :]
            raise EngineError(
                "grammar", "The model generated a special token's text as ordinary tokens, under a grammar."
            )
