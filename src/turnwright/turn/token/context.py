"""The configuration, limits and token counts that all attempts of a token-mode turn share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec import Struct
from msgspec.structs import replace

from turnwright.parser.compiled_syntax import CompiledSyntax
from turnwright.turn.attempt import TurnState
from turnwright.turn.constraints import RequestConstraints
from turnwright.turn.token.engine_request import ConstrainedDecoding, GenerationRequestBuilder
from turnwright.types.events import DecodedLogprob, Finish
from turnwright.types.generation import EngineCapabilities, TokenLogprob
from turnwright.types.prompt import EncodedPrompt
from turnwright.types.settings import TurnSettings


class TokenTurnConfig(Struct, frozen=True, kw_only=True):
    """The properties of the model, the engine and the server that a token-mode turn uses."""

    compiled: CompiledSyntax
    stop_ids: tuple[int, ...]
    settings: TurnSettings
    engine: EngineCapabilities | None  # None if the output already exists, and is only parsed
    context: int
    id_limit: int  # the maximum row count of the model's embedding table


class StopConditions:
    """The token ids and the token limits that end an attempt."""

    __slots__ = (
        "all_stop_ids", "client_stop_ids", "ignored_ids", "max_tokens", "model_stop_ids", "remaining_context",
        "thinking_budget",
    )  # fmt: skip

    def __init__(self, config: TokenTurnConfig, prompt: EncodedPrompt) -> None:
        request = prompt.request
        self.remaining_context = config.context - prompt.length
        self.max_tokens = min(request.max_tokens or config.context, self.remaining_context)
        self.thinking_budget = request.thinking.budget  # None once it has been enforced
        self.ignored_ids = config.stop_ids if request.ignore_eos else ()
        self.model_stop_ids = () if request.ignore_eos else config.stop_ids
        # These are not sent to the engine, so that its "stop" always means that the model ended its turn.
        self.client_stop_ids = request.stop_token_ids.difference(self.model_stop_ids)
        self.all_stop_ids = request.stop_token_ids.union(config.stop_ids)


@dataclass(slots=True)
class UsageCounter:
    """The token counts for `Finish.usage`. They include the tokens that resumes discarded."""

    prompt_tokens: int
    generated_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0


def decode_logprob(logprob: TokenLogprob, token_bytes: Callable[[int], bytes]) -> DecodedLogprob:
    """Return `logprob` with each token id replaced by its bytes."""
    top = tuple(DecodedLogprob(token_bytes(token_id), value) for token_id, value in logprob.top)
    return DecodedLogprob(token_bytes(logprob.id), logprob.logprob, top)


class TokenTrace:
    """The logprobs for `return_token_ids`, by token index, so that a resume overwrites discarded ones."""

    def __init__(self, includes_logprobs: bool) -> None:
        self._includes_logprobs = includes_logprobs
        self._logprobs: dict[int, TokenLogprob | None] = {}

    def record_logprob(self, token_index: int, logprob: TokenLogprob | None) -> None:
        self._logprobs[token_index] = logprob

    def add_to_finish(
        self,
        finish: Finish,
        ids: Sequence[int],
        injected_indices: Sequence[int],
        token_bytes: Callable[[int], bytes],
    ) -> Finish:
        """Return `finish` with `ids` and their logprobs.

        An injected id has logprob 0. If any sampled id has no logprob, all logprobs are omitted.
        """
        finish = replace(finish, token_ids=tuple(ids), written_token_indices=tuple(injected_indices))
        by_index = self._logprobs | {index: TokenLogprob(ids[index], 0.0) for index in injected_indices}
        logprobs = [logprob for index in range(len(ids)) if (logprob := by_index.get(index))]
        if not self._includes_logprobs or len(logprobs) < len(ids):
            return finish
        return replace(finish, logprobs=tuple(decode_logprob(logprob, token_bytes) for logprob in logprobs))


class TokenTurnContext(Struct, frozen=True, kw_only=True):
    """The objects that outlive an attempt in token mode."""

    state: TurnState
    config: TokenTurnConfig
    prompt: EncodedPrompt
    constraints: RequestConstraints
    generation_prompt: str  # as placeholder text
    request_builder: GenerationRequestBuilder
    decoding: ConstrainedDecoding
    stop_conditions: StopConditions
    usage: UsageCounter
    trace: TokenTrace | None
