"""The request and response formats of each fake engine, based on the real engine's transcripts or source."""

import codecs
from dataclasses import dataclass, field

MODEL = "served"
CACHED_TOKENS = 3
LOGPROB = -0.5


@dataclass
class RecordedEngineRequest:
    """One generation request, in engine-independent fields."""

    path: str
    body: dict
    ids: list
    max_tokens: int | None
    stop_ids: list
    sampling: dict  # the JSON object that contains the sampling fields
    grammar: object = None
    top_logprobs: int | None = None
    images: list = field(default_factory=list)
    headers: dict = field(default_factory=dict)
    peer: tuple = ()
    unsent: bytes = b""  # llama-server's incomplete UTF-8 character


def make_top_logprobs(id, count):
    """Return `count` pairs of `(token id, logprob)`: the sampled token `id`, then synthetic alternatives."""
    return [(id + rank, LOGPROB - rank) for rank in range(count)]


class FakeVllmApi:
    kind = owner = "vllm"
    path = "/inference/v1/generate"
    disabled_paths = ()

    def __init__(self, vocabulary, context):
        self.vocabulary = vocabulary
        self.context = context

    def build_route_response(self, path, body):
        """Return the JSON body or response for a non-generation `path`, or None for a 404."""
        match path:
            case "/health":
                return {}
            case "/v1/models":
                return {"data": [{"id": MODEL, "owned_by": self.owner, **self.build_model_card()}]}
            case "/tokenize":
                return {"tokens": self.tokenize(body.get("prompt") or body["content"])}
            case "/v1/completions":
                return {"object": "text_completion", "model": body["model"], "choices": [{"text": "relayed"}]}

    def build_model_card(self):
        return {"max_model_len": self.context}

    def tokenize(self, text):
        return self.vocabulary.encode_segments(self.vocabulary.split(text)).tolist()

    def parse_generation_body(self, body):
        sampling = body["sampling_params"]
        images = [part["url"] for part in body.get("content_parts", [])]
        return self._build_recorded_request(body, body["token_ids"], sampling, images)

    def _build_recorded_request(self, body, ids, sampling, images=()):
        grammar = sampling.get("structured_outputs", {}).get("structural_tag") or body.get("response_format")
        limit, stop_ids = sampling.get("max_tokens", 16), sampling.get("stop_token_ids", [])
        return RecordedEngineRequest(
            self.path, body, ids, limit, stop_ids, sampling, grammar, sampling.get("logprobs"), list(images)
        )

    def find_rejection_message(self, request):
        if len(request.ids) >= self.context:
            return f"The decoder prompt is longer than the maximum model length of {self.context}."

    def get_final_token_id(self, request):
        return request.stop_ids[0]

    def compute_finish_reason(self, request, output_ids):
        if output_ids[-1] in request.stop_ids:
            return "stop"
        if len(output_ids) == request.max_tokens or len(request.ids) + len(output_ids) >= self.context:
            return "length"

    def build_error_payload(self, status, message):
        return {"error": {"message": message, "type": "BadRequestError", "param": None, "code": status}}

    def build_abort_events(self, request, output_ids):
        return [{"choices": [{"index": 0, "finish_reason": "abort", "token_ids": []}]}, "[DONE]"]

    def iter_token_events(self, request, output_ids, reason):
        logprobs = (
            None
            if request.top_logprobs is None
            else self.build_logprobs_payload(output_ids[-1], request.top_logprobs)
        )
        choice = {"index": 0, "finish_reason": reason, "token_ids": output_ids[-1:], "logprobs": logprobs}
        yield {"usage": None, "choices": [choice]}
        if reason:
            usage = {
                "prompt_tokens": len(request.ids),
                "prompt_tokens_details": {"cached_tokens": CACHED_TOKENS},
            }
            yield from ({"choices": [], "usage": usage}, "[DONE]")

    def build_logprobs_payload(self, id, count):
        top = [{"token_id": other, "logprob": value} for other, value in make_top_logprobs(id, max(count, 1))]
        return {"content": [{"token_id": id, "logprob": LOGPROB, "top_logprobs": top}]}


class FakeVllmCompletionsApi(FakeVllmApi):
    """The API of a vLLM server started without --enable-scale-out."""

    path = "/v1/completions"
    disabled_paths = (FakeVllmApi.path,)

    def parse_generation_body(self, body):
        return self._build_recorded_request(body, body["prompt"], body)

    def find_rejection_message(self, request):
        if request.body.get("model") not in [
            card["id"] for card in self.build_route_response("/v1/models", None)["data"]
        ]:
            return "The model does not exist."
        return super().find_rejection_message(request)

    def build_logprobs_payload(self, id, count):
        top = {f"token_id:{other}": value for other, value in make_top_logprobs(id, max(count, 1))}
        return {"token_logprobs": [LOGPROB], "tokens": [f"token_id:{id}"], "top_logprobs": [top]}


class FakeTensorRtLlmApi(FakeVllmCompletionsApi):
    kind, owner = "trtllm", "tensorrt_llm"
    FIELDS = """model prompt frequency_penalty logit_bias max_tokens presence_penalty seed stream
        stream_options temperature top_p top_k min_p repetition_penalty stop_token_ids detokenize
        include_stop_str_in_output response_format ignore_eos min_tokens"""

    def build_route_response(self, path, body):
        if path == "/_internal/tokenize":
            return super().build_route_response("/tokenize", body)
        return None if path == "/tokenize" else super().build_route_response(path, body)

    def build_model_card(self):
        return {}

    def find_rejection_message(self, request):
        if request.body.keys() - self.FIELDS.split():
            return "Extra inputs are not permitted"
        if len(request.ids) >= self.context:
            return f"The sum of prompt length ({len(request.ids)}) should not exceed max_num_tokens"
        return super().find_rejection_message(request)

    def build_error_payload(self, status, message):
        return {"object": "error", **super().build_error_payload(status, message)["error"]}


class FakeSglangApi(FakeVllmApi):
    kind = owner = "sglang"
    path = "/generate"
    incremental = False

    def build_route_response(self, path, body):
        return (
            {"has_image_understanding": True}
            if path.endswith("model_info")
            else super().build_route_response(path, body)
        )

    def parse_generation_body(self, body):
        sampling = body["sampling_params"]
        limit, grammar = sampling.get("max_new_tokens", 128), sampling.get("structural_tag")
        top = body.get("top_logprobs_num", 0) if body.get("return_logprob") else None
        ids, images = body["input_ids"], body.get("image_data", [])
        return RecordedEngineRequest(
            self.path, body, ids, limit, sampling["stop_token_ids"], sampling, grammar, top, images
        )

    def find_rejection_message(self, request):
        if request.sampling["top_k"] == 0:
            return "top_k must be -1 (disable) or at least 1, got 0."
        if len(request.ids) >= self.context:
            return f"Input length ({len(request.ids)} tokens) exceeds the maximum allowed length."
        if len(request.ids) + (request.max_tokens or 0) > self.context:
            return "Requested token count exceeds the model's maximum context length."

    def build_error_payload(self, status, message):
        return {"error": {"message": message, "code": status}}

    def build_abort_events(self, request, output_ids):
        return self.iter_token_events(request, output_ids, "abort")

    def iter_token_events(self, request, output_ids, reason):
        ids = output_ids[-1:] if self.incremental else output_ids
        meta = {
            "prompt_tokens": len(request.ids),
            "completion_tokens": len(output_ids),
            "cached_tokens": CACHED_TOKENS,
        }
        meta["finish_reason"] = reason and {"type": reason}
        if request.top_logprobs is not None:
            meta["output_token_logprobs"] = [[LOGPROB, id, None] for id in ids]
        if request.top_logprobs:
            tops = [make_top_logprobs(id, request.top_logprobs) for id in ids]
            meta["output_top_logprobs"] = [[[value, other, None] for other, value in top] for top in tops]
        yield {"text": "", "output_ids": ids, "meta_info": meta}
        if reason:
            yield "[DONE]"


class FakeSglangIncrementalApi(FakeSglangApi):
    incremental = True


class FakeLlamaCppApi(FakeVllmApi):
    kind = owner = "llamacpp"
    path = "/completion"
    END_OF_TEXT = ("<|im_end|>", "<|endoftext|>", "[EOS]")

    def __init__(self, vocabulary, context):
        super().__init__(vocabulary, context)
        self.end_ids = [
            vocabulary.special_token_ids[name]
            for name in self.END_OF_TEXT
            if name in vocabulary.special_token_ids
        ]

    def build_model_card(self):
        return {"meta": {"n_vocab": self.vocabulary.size, "n_ctx": self.context}}

    def parse_generation_body(self, body):
        limit, top = body.get("n_predict"), body.get("n_probs")
        return RecordedEngineRequest(
            self.path, body, body["prompt"], limit, self.end_ids, body, body.get("grammar"), top
        )

    def find_rejection_message(self, request):
        if len(request.ids) >= self.context:
            return (
                f"request ({len(request.ids)} tokens) exceeds the available context size, try increasing it"
            )

    def build_abort_events(self, request, output_ids):
        return []

    def iter_token_events(self, request, output_ids, reason):
        id = output_ids[-1]
        counts = {"tokens_predicted": len(output_ids), "tokens_evaluated": len(request.ids)}
        request.unsent += (
            b"" if id in self.vocabulary.flagged_special_ids else self.vocabulary.token_bytes(id)
        )
        text, used = codecs.utf_8_decode(request.unsent, "replace", False)
        if used == len(request.unsent):
            request.unsent = b""
            event = {
                "content": text,
                "tokens": [id],
                "stop": False,
                "timings": {"cache_n": CACHED_TOKENS},
                **counts,
            }
            if request.top_logprobs:
                top = [
                    {"id": other, "logprob": value}
                    for other, value in make_top_logprobs(id, request.top_logprobs)
                ]
                event["completion_probabilities"] = [{"id": id, "logprob": LOGPROB, "top_logprobs": top}]
            yield event
        if reason:
            stop_type = {"stop": "eos", "length": "limit"}[reason]
            yield {
                "content": "",
                "tokens": [],
                "stop_type": stop_type,
                "timings/cache_n": CACHED_TOKENS,
                **counts,
            }


FORMATS = {
    "vllm": FakeVllmApi,
    "vllm-completions": FakeVllmCompletionsApi,
    "llamacpp": FakeLlamaCppApi,
    "sglang": FakeSglangApi,
    "sglang-incremental": FakeSglangIncrementalApi,
    "trtllm": FakeTensorRtLlmApi,
}
