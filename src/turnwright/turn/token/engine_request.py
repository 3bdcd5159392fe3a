"""Builds the generation request and the grammar of each token-mode attempt."""

import hashlib
from collections.abc import Iterable

from msgspec import structs

from turnwright.grammar.build import Grammar, build_grammar
from turnwright.grammar.spec import BeforeToolCall, GrammarSpec, InToolCall, Position
from turnwright.parser.compiled_syntax import CompiledSyntax
from turnwright.turn.constraints import RequestConstraints
from turnwright.turn.result import SingleRetry
from turnwright.turn.sampling import build_sampling_params, raise_temperature, reseed_for_retry
from turnwright.types.errors import RequestError
from turnwright.types.generation import EngineCapabilities, GenerationRequest, SamplingParams
from turnwright.types.grammar_ast import Rule
from turnwright.types.prompt import EncodedPrompt, TokenIds
from turnwright.types.request import Request
from turnwright.types.settings import TurnSettings

_NEUTRAL_PARAMS = SamplingParams()


class GenerationRequestBuilder:
    """Builds the generation requests of the choice at `choice_index`."""

    def __init__(self, prompt: EncodedPrompt, stop_ids: tuple[int, ...], choice_index: int) -> None:
        self._prompt, self._stop_ids = prompt, () if prompt.request.ignore_eos else stop_ids
        self._params = build_sampling_params(prompt.request, choice_index)
        self._routing_key = _compute_routing_key(prompt.request)

    def build_request(
        self,
        ids: list[int],
        max_tokens: int,
        rule: Rule | None,
        retry_count: int,
        suppressed_ids: Iterable[int],
        single_retry: SingleRetry | None = None,
    ) -> GenerationRequest:
        """Return the request that continues the prompt and `ids`, without sampling `suppressed_ids`.

        A non-zero `retry_count` changes the seed, for an attempt that nothing else steers away from the
        error. `single_retry` raises the temperature after a repetition, or suppresses an immediate stop.
        """
        prompt, sampler = (
            self._prompt,
            reseed_for_retry(self._params, retry_count) if retry_count else self._params,
        )
        if single_retry == "repetition":
            sampler = raise_temperature(sampler)
        min_tokens = max(prompt.request.min_tokens - len(ids), int(single_retry == "stall"))
        if bias := dict.fromkeys(suppressed_ids, -100.0):
            sampler = structs.replace(sampler, logit_bias=sampler.logit_bias | bias)
        return GenerationRequest(
            prompt=prompt.ids,
            kept=TokenIds.from_ids(ids),
            max_tokens=max_tokens,
            stop_ids=self._stop_ids,
            sampler=sampler,
            rule=rule,
            top_logprobs=prompt.request.top_logprobs,
            images=prompt.images,
            cache_salt=prompt.request.cache_salt,
            routing_key=self._routing_key,
            ignore_eos=prompt.request.ignore_eos,
            # A finished rule allows only a stop id, so suppressing those would leave no valid token.
            min_tokens=0 if rule else min(min_tokens, max_tokens),
            priority=prompt.request.priority,
        )


class ConstrainedDecoding:
    """Decides whether an attempt uses a grammar, and builds it."""

    def __init__(
        self,
        compiled: CompiledSyntax,
        constraints: RequestConstraints,
        settings: TurnSettings,
        engine: EngineCapabilities | None,
    ) -> None:
        mode, request = settings.get_grammar_mode(engine) if engine else "off", constraints.request
        self._compiled = compiled
        self._spec = GrammarSpec(
            tools=tuple(constraints.tools.values()),
            choice=request.tool_choice,
            parallel=request.parallel_calls,
            response_format=request.response_format,
            constrain_all=mode == "all",
            longest_string=engine.longest_string if engine else 0,
        )
        constrains_calls = request.tool_choice.mode != "none" and any(
            tool.strict or mode == "all" for tool in self._spec.tools
        )
        self._constrains_turn = (
            constrains_calls or constraints.requires_tool_call or request.response_format is not None
        )
        self.enabled = mode != "off"
        if request.min_tokens and self.enabled and self._constrains_turn:
            raise RequestError(
                "`min_tokens` cannot be used with a grammar, which a response format, a required call or a "
                "strict tool needs. Remove it.",
                "min_tokens",
            )

    def disable(self) -> None:
        self.enabled = False

    def build_grammar(self, position: Position | None, suppresses_calls: bool = False) -> Grammar | None:
        """Return the grammar that starts at `position`, or None if none is needed.

        A resumed tool call always has one. Other output has one only if the request requires it.
        """
        if (
            position
            and self.enabled
            and (
                self._constrains_turn or suppresses_calls or isinstance(position, BeforeToolCall | InToolCall)
            )
        ):
            return build_grammar(
                self._compiled.syntax, self._compiled.detokenizer.vocabulary, self._spec, position
            )
        return None


def _compute_routing_key(request: Request) -> str:
    """Return a hash of the conversation's first messages, which later turns do not change."""
    digest = hashlib.sha256(request.cache_salt.encode())
    if request.cache_key:
        digest.update(request.cache_key.encode())
    else:
        for message in request.messages:
            digest.update(message.text[:65536].encode())
            if message.role != "system":
                break
    return digest.hexdigest()[:32]


def validate_engine_support(request: Request, engine: EngineCapabilities) -> None:
    """Raise `RequestError` if `request` uses an input or a parameter that `engine` does not support."""
    if not engine.images and request.images:
        raise RequestError(
            f"The {engine.kind} engine does not support images with token ids. Remove the image parts.",
            "messages",
        )
    max_penalty = engine.max_repetition_penalty
    if max_penalty and (request.sampling.repetition_penalty or 1) > max_penalty:
        message = (
            f"The {engine.kind} engine allows a repetition_penalty of at most {max_penalty:g}. Lower it."
        )
        raise RequestError(message, "repetition_penalty")
    if not engine.unsupported:
        return
    sampler = build_sampling_params(request, 0)
    used_fields = {
        name
        for name in SamplingParams.__struct_fields__
        if getattr(sampler, name) != getattr(_NEUTRAL_PARAMS, name)
    }
    if request.top_logprobs is not None:
        used_fields.add("logprobs")
    if request.min_tokens:
        used_fields.add("min_tokens")
    if unsupported_fields := used_fields & engine.unsupported:
        field = min(unsupported_fields)
        raise RequestError(f"The {engine.kind} engine does not support `{field}`. Remove that field.", field)
