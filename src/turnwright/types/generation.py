"""The generation request for one attempt, and the protocol that every engine implements.

Engines use callbacks instead of async iteration, to avoid a task wake-up per token.
"""

from collections.abc import Sequence
from typing import Literal, Protocol

from msgspec import Struct, field

from turnwright.types.errors import EngineError
from turnwright.types.grammar_ast import Rule
from turnwright.types.prompt import TokenIds
from turnwright.types.request import Image, Sampling

_NO_IDS = TokenIds.from_ids(())


class SamplingParams(Struct, frozen=True):
    """Sampling parameters with every value explicit, because engines' own defaults are not neutral."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    logit_bias: dict[int, float] = field(default_factory=dict)


class GenerationRequest(Struct, frozen=True):
    """A request to continue `prompt` followed by `kept`. All attempts of a request share one `prompt`."""

    prompt: TokenIds
    max_tokens: int  # at least 1, and already clamped to the remaining context
    stop_ids: tuple[int, ...]
    sampler: SamplingParams = field(default_factory=SamplingParams)
    rule: Rule | None = None  # applies from the first generated token
    top_logprobs: int | None = None
    images: tuple[Image, ...] = ()
    cache_salt: str = ""
    routing_key: str = ""  # the same for a conversation's turns and resumes
    adapter: str | None = None  # a LoRA adapter, by the name under which the engine lists it
    headers: dict[str, str] = field(default_factory=dict)  # the request's id and its trace context
    ignore_eos: bool = (
        False  # `collect_stop_ids` is then empty, and the engine must ignore its own stop ids too
    )
    min_tokens: int = 0  # at most `max_tokens`, and 0 if `rule` is set
    priority: int = 0  # lower values are scheduled first
    kept: TokenIds = _NO_IDS  # the output that a resume continues

    @property
    def ids(self) -> TokenIds:
        """The ids of `prompt` followed by `kept`. Copies the prompt if `kept` is not empty."""
        return TokenIds.from_parts((self.prompt, self.kept))


class TokenLogprob(Struct, frozen=True):
    id: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()


class EngineFinish(Struct, frozen=True):
    reason: Literal["stop", "length"]
    cached_tokens: int = 0
    prompt_tokens: int | None = None  # the engine's count, if it reports one


class TokenCallbacks(Protocol):
    """The callbacks of one generation: any number of `on_tokens` calls, then one `on_finish` or `on_error`.

    They run on the event loop, never inside `Engine.start`, and never after `cancel`. The token ids include
    the stop id if the engine returns it. An abort or an interrupted stream calls `on_error`.
    """

    def on_tokens(self, ids: Sequence[int], logprobs: Sequence[TokenLogprob] | None) -> None: ...
    def on_finish(self, ending: EngineFinish) -> None: ...
    def on_error(self, error: EngineError) -> None: ...


class GenerationHandle(Protocol):
    """A handle to a running attempt. Each method is idempotent, and may be called from a callback."""

    def cancel(self) -> None: ...
    def pause(self) -> None: ...
    def unpause(self) -> None: ...


class EngineCapabilities(Struct, frozen=True):
    kind: str
    context: int | None = None
    grammar: bool = True
    grammar_by_default: bool = True
    longest_string: int = 128  # the largest maxLength that its grammar compiler enforces cheaply
    images: bool = False
    # It resizes images by its own limits, and stops at the context length regardless of `max_tokens`.
    sizes_images: bool = False
    # Its presence penalty excludes the prompt's tokens. `name` is the key in stored captures.
    penalises_output_only: bool = field(name="penalises_reply_only", default=False)
    takes_priority: bool = False
    # Request fields that this engine does not support, such as "logprobs" or "logit_bias".
    unsupported: frozenset[str] = frozenset()
    max_repetition_penalty: float | None = None
    # When the engine decodes a prompt with images and tokenizes it again, parsing special tokens: never, only
    # if the text contains a media special token, or always.
    retokenizes_with_images: Literal["never", "on_media_control", "always"] = "never"
    default_sampling: Sampling | None = None  # for values that neither the request nor the vendor sets


class Engine(Protocol):
    @property
    def capabilities(self) -> EngineCapabilities: ...
    def start(self, request: GenerationRequest, receiver: TokenCallbacks, /) -> GenerationHandle: ...
    async def check_ready(self) -> bool: ...
    async def close(self) -> None: ...
