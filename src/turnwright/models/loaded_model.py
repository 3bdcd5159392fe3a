"""`LoadedModel`, which encodes prompts and creates turns for one checkpoint."""

import math
from functools import cached_property, partial
from pathlib import Path

from msgspec.structs import replace

from turnwright.checkpoint import Checkpoint, load_checkpoint
from turnwright.models.registry import resolve_family_and_format
from turnwright.parser.compiled_syntax import CompiledSyntax
from turnwright.renderer.attachments import remove_attachments, remove_history_images
from turnwright.renderer.images.token_counts import compute_reserved_length, count_added_tokens
from turnwright.renderer.incremental import encode_incrementally
from turnwright.renderer.retokenizing import prevent_retokenization
from turnwright.tokenizer.vocabulary import MAX_PADDING_TOKENS
from turnwright.turn.constraints import RequestConstraints
from turnwright.turn.token.attempt import TokenAttempt
from turnwright.turn.token.context import TokenTurnConfig
from turnwright.turn.token.engine_request import validate_engine_support
from turnwright.turn.token.factory import TokenAttemptFactory
from turnwright.turn.token.offline import collect_stop_ids
from turnwright.turn.turn import Turn
from turnwright.types.errors import ImageRoleError, PromptTooLongError, RequestError
from turnwright.types.generation import EngineCapabilities
from turnwright.types.prompt import EncodedPrompt
from turnwright.types.request import (
    Message,
    Request,
    RequestDefaults,
    Sampling,
    apply_defaults,
    merge_defaults,
)
from turnwright.types.settings import TurnSettings

# Used only if the checkpoint, its family and the engine all report no context length.
_ASSUMED_CONTEXT = 32_768
# About twice the ratio of ordinary text. A prompt that exceeds it is tokenized before it is rendered.
_CHARACTERS_PER_TOKEN = 8
_SLICE_CHARACTERS = 1 << 16


class LoadedModel:
    """A checkpoint with its family and format. It is thread-safe, and caching never changes a result."""

    def __init__(
        self, checkpoint: Checkpoint, family: str | None = None, settings: TurnSettings | None = None
    ) -> None:
        self.checkpoint = checkpoint
        self._cache_owner = object()
        self.name = checkpoint.name
        self.vocabulary = checkpoint.vocabulary
        self.settings = settings or TurnSettings()
        self.family, self.format = resolve_family_and_format(checkpoint, family, self.settings)
        self.warnings = self.format.warnings
        self.defaults = merge_defaults(self.settings.defaults, self.format.defaults)
        self._compiled = CompiledSyntax(self.format.syntax, self.vocabulary)
        self.stop_ids = collect_stop_ids(self._compiled, checkpoint.stop_ids)
        config_vocab_size = (checkpoint.config.get("text_config") or checkpoint.config).get("vocab_size")
        size = self.vocabulary.size
        self._id_limit = (
            max(config_vocab_size, size) if isinstance(config_vocab_size, int) else size + MAX_PADDING_TOKENS
        )

    @classmethod
    def load(
        cls,
        model: str,
        *,
        family: str | None = None,
        chat_template: Path | None = None,
        revision: str | None = None,
        settings: TurnSettings | None = None,
    ) -> LoadedModel:
        """Load `model`, which is a checkpoint directory, a GGUF file or a Hugging Face repository id."""
        return cls(load_checkpoint(model, chat_template=chat_template, revision=revision), family, settings)

    def get_context_length(self, engine: EngineCapabilities | None = None) -> int:
        """Return the context length in tokens. The settings and `engine` override the model's, up or down."""
        limits = [length for length in (self.settings.context, engine and engine.context) if length]
        return min(limits, default=self.checkpoint.context_length or self.format.context or _ASSUMED_CONTEXT)

    def encode_prompt(
        self, request: Request, engine: EngineCapabilities | None = None, *, context: float = math.inf
    ) -> EncodedPrompt:
        """Apply defaults to `request`, and render and tokenize it. Raise RequestError if it is unsupported.

        A prompt that far exceeds `context` tokens is rejected before all of it has been tokenized.
        """
        request = self.format.policy(apply_defaults(remove_attachments(request), self.settings.defaults))
        request = apply_defaults(request, self.format.defaults)
        if engine and engine.default_sampling:
            request = apply_defaults(request, RequestDefaults(engine.default_sampling))
        RequestConstraints.from_request(request)
        for token_id in request.sampling.logit_bias or ():
            if not 0 <= token_id < self.vocabulary.size:
                maximum = self.vocabulary.size - 1
                message = f"logit_bias contains token id {token_id}, outside the range 0 to {maximum}."
                raise RequestError(message, "logit_bias")
        if engine and not engine.images and request.images:
            request = remove_history_images(request, ())
        encode = partial(self.encode_full_prompt, context=context)
        prompt = encode_incrementally(request, encode, self._cache_owner, self.format.syntax.reasoning)
        return prevent_retokenization(prompt, self.vocabulary, engine, encode)

    def encode_full_prompt(self, request: Request, context: float = math.inf) -> EncodedPrompt:
        """Render and tokenize every message of `request`, whose policy and defaults are already applied."""
        self._reject_oversized_text(request, context)
        try:
            rendering = self.format.render(self._apply_schema_in_prompt(request))
        except ImageRoleError as error:
            request = remove_history_images(request, error.roles)
            rendering = self.format.render(self._apply_schema_in_prompt(request))
        ids = self.vocabulary.encode_segments(rendering.pieces, request.cache_salt, context)
        length = ids.count + count_added_tokens(rendering)
        return EncodedPrompt(
            request,
            ids,
            rendering.opening,
            rendering.images,
            length,
            length - rendering.unbilled_tokens,
            rendering.unbilled_tokens,
            images_estimated=len(rendering.images) > len(rendering.image_tokens),
        )

    def create_turns(self, prompt: EncodedPrompt, engine: EngineCapabilities) -> list[Turn[TokenAttempt]]:
        """Return one turn per choice. Raise RequestError if `prompt` is too long or `engine` rejects it."""
        self._validate_tool_support(prompt.request)
        context = self.get_context_length(engine)
        if prompt.images:
            prompt = replace(prompt, length=compute_reserved_length(prompt, engine, context))
        if prompt.length >= context:
            raise PromptTooLongError(prompt.length, context)
        validate_engine_support(prompt.request, engine)
        if engine.penalises_output_only:
            vendor_defaults = RequestDefaults(
                Sampling(presence_penalty=self.format.presence_penalty(prompt.request))
            )
            prompt = replace(prompt, request=apply_defaults(prompt.request, vendor_defaults))
        turn_config = self._build_turn_config(self.settings, engine, context)
        constraints = RequestConstraints.from_request(prompt.request)
        return [
            Turn(TokenAttemptFactory(turn_config, prompt, constraints, choice))
            for choice in range(prompt.request.choices)
        ]

    def create_parse_only_turn(self, prompt: EncodedPrompt) -> Turn[TokenAttempt]:
        """Return a started, single-attempt turn that parses token ids generated elsewhere for `prompt`."""
        self._validate_tool_support(prompt.request)
        thinking = replace(prompt.request.thinking, budget=None)
        prompt = replace(prompt, request=replace(prompt.request, thinking=thinking))
        context = self.get_context_length()
        if prompt.length >= context:
            raise PromptTooLongError(prompt.length, context)
        turn_config = self._build_turn_config(replace(self.settings, max_resumes=0), None, context)
        turn = Turn(TokenAttemptFactory(turn_config, prompt, RequestConstraints.from_request(prompt.request)))
        turn.start_attempt()
        return turn

    @cached_property
    def leading_ids(self) -> tuple[int, ...]:
        """The ids that `add_special_tokens` prepends, from `add_bos_token` or else a sample prompt."""
        bos = self.vocabulary.special_token_ids.get(self.checkpoint.special_tokens.get("bos_token", ""))
        adds_bos = self.checkpoint.tokenizer_config.get("add_bos_token")
        if adds_bos is None:
            adds_bos = self.encode_prompt(Request((Message("user", ("Hello",)),))).ids.tolist()[0] == bos
        return (bos,) if adds_bos and bos is not None else ()

    def _validate_tool_support(self, request: Request) -> None:
        """Raise RequestError if `request` allows a tool call and the call format failed its check."""
        for failure in self.format.round_trip_failures or ():
            if failure.part == "calls" and request.tool_choice.mode != "none" and request.all_tools:
                raise RequestError(
                    f"`tools` is not supported for this model, because its tool calls cannot be parsed as "
                    f"the family {self.family.name}: {failure.reason}. Send the request without `tools`, or "
                    "start the server with another --family or --chat-template.",
                    "tools",
                )

    def _reject_oversized_text(self, request: Request, context: float) -> None:
        """Raise an error before rendering if the message text of `request` exceeds `context` tokens.

        A template joins and splits all the text in single operations, which block every other request.
        """
        texts = [part for message in request.messages for part in message.parts if isinstance(part, str)]
        if sum(map(len, texts)) > context * _CHARACTERS_PER_TOKEN:
            size = _SLICE_CHARACTERS
            slices = [text[start : start + size] for text in texts for start in range(0, len(text), size)]
            self.vocabulary.encode_segments(slices, request.cache_salt, context)

    def _apply_schema_in_prompt(self, request: Request) -> Request:
        configured = self.settings.schema_in_prompt
        if request.response_format and request.response_format.kind == "text":
            # Every vendor's prompt text for a response format asks for JSON.
            return replace(request, response_format=None)
        if request.response_format is None or not (
            self.format.schema_in_prompt if configured is None else configured
        ):
            return request
        return replace(request, response_format=replace(request.response_format, described=True))

    def _build_turn_config(
        self, settings: TurnSettings, engine: EngineCapabilities | None, context: int
    ) -> TokenTurnConfig:
        return TokenTurnConfig(
            compiled=self._compiled,
            stop_ids=self.stop_ids,
            settings=settings,
            engine=engine,
            context=context,
            id_limit=self._id_limit,
        )
