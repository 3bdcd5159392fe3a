"""Helpers that build a family's renderer, defaults and format from a checkpoint and its Jinja template."""

import dataclasses
import math
import re
from collections.abc import Callable, Iterable

import msgspec
from msgspec.structs import asdict, replace

from turnwright.checkpoint import Checkpoint
from turnwright.models.detection.round_trip import find_missing_stops
from turnwright.models.family import ModelFormat
from turnwright.renderer.capabilities import detect_template_capabilities
from turnwright.renderer.images.token_counts import create_image_counter
from turnwright.renderer.renderer import Renderer
from turnwright.renderer.template import ChatTemplate
from turnwright.renderer.thinking import ThinkingModes
from turnwright.types.errors import RequestError, SetupError
from turnwright.types.request import JsonObject, Request, RequestDefaults, Sampling
from turnwright.types.syntax import Block, Syntax


def should_use_encoder(
    checkpoint: Checkpoint, special_tokens: Iterable[str], port_texts: Iterable[str]
) -> bool:
    """Return whether to render with the built-in port of the vendor's encoder, instead of the template.

    `special_tokens` are those that the encoder emits. A template that contains all of `port_texts` is the
    vendor's Jinja port, which deviates from the encoder that the model was trained on. Any other template was
    chosen deliberately, so it is used.
    """
    missing = [token for token in special_tokens if token not in checkpoint.vocabulary.special_token_ids]
    if checkpoint.has_template_override:
        return False
    if checkpoint.template:
        return not missing and all(text in checkpoint.template for text in port_texts)
    if missing:
        raise SetupError(
            f"The checkpoint has no chat template, and its vocabulary is missing {missing[0]}, a special "
            "token that this family requires. Choose another --family, or pass --chat-template FILE."
        )
    return True


# Excludes `do_sample` and `max_new_tokens`, whose values in checkpoints are unsuitable for a server.
_CHECKPOINT_SAMPLING_KEYS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
)


def build_thinking_kwargs(request: Request) -> JsonObject:
    """Return the resolved `request.thinking` as common template variables, omitting unset ones."""
    thinking = request.thinking
    enabled = None if thinking.left_to_model else thinking.enabled
    variables_by_name = {
        "enable_thinking": enabled,
        "thinking": enabled,
        "reasoning_effort": thinking.effort,
        "preserve_thinking": thinking.keep,
        "clear_thinking": None if thinking.keep is None else not thinking.keep,
    }
    return {name: value for name, value in variables_by_name.items() if value is not None}


def create_renderer(
    checkpoint: Checkpoint, syntax: Syntax, variables: Callable[[Request], JsonObject] = build_thinking_kwargs
) -> Renderer:
    """Load and check the checkpoint's template, and return its renderer.

    `variables` returns the template variables for a request. A family customizes the result with
    `dataclasses.replace`.
    """
    renderer = create_provisional_renderer(checkpoint, syntax, variables)
    if syntax.reasoning and not _has_block_markers(syntax.reasoning, renderer.template, checkpoint):
        syntax = dataclasses.replace(syntax, reasoning=None)  # a non-thinking model of the family
    return apply_syntax(renderer, syntax)


def create_provisional_renderer(
    checkpoint: Checkpoint, syntax: Syntax, variables: Callable[[Request], JsonObject] = build_thinking_kwargs
) -> Renderer:
    """Return a renderer for probing `checkpoint` while the syntax is unknown. `apply_syntax` completes it."""
    template = ChatTemplate(checkpoint.template, checkpoint.vocabulary, checkpoint.special_tokens)
    return Renderer(
        template=template,
        traits=detect_template_capabilities(template),
        syntax=syntax,
        variables=variables,
        image_tokens=create_image_counter(checkpoint),
    )


def apply_syntax(renderer: Renderer, syntax: Syntax) -> Renderer:
    """Return `renderer` with `syntax`, and with template capabilities updated for its reasoning block."""
    traits = renderer.traits.apply_reasoning_block(renderer.template, syntax.reasoning)
    return dataclasses.replace(renderer, syntax=syntax, traits=traits)


def _has_block_markers(block: Block, template: ChatTemplate, checkpoint: Checkpoint) -> bool:
    """Return whether the template or `response_template` contains the start or end marker of `block`.

    A template may concatenate a marker from its tags, so each tag is searched for separately.
    """
    response_template = checkpoint.tokenizer_config.get("response_template")
    searched_text = " ".join((template.source, *template.literals, str(response_template)))
    markers = (re.findall(r"<[^<>]+>", marker) or [marker.strip()] for marker in (block.open, block.close))
    return any(all(tag in searched_text for tag in tags) for tags in markers)


def template_format(
    checkpoint: Checkpoint, syntax: Syntax, *, sampling: Sampling | None = None
) -> ModelFormat:
    """Return a format that renders with the chat template of `checkpoint` and parses with `syntax`.

    `sampling` has the vendor's recommended defaults. The checkpoint's generation config overrides them.
    """
    return build_renderer_format(checkpoint, create_renderer(checkpoint, syntax), sampling)


def build_renderer_format(
    checkpoint: Checkpoint,
    renderer: Renderer,
    sampling: Sampling | None = None,
    thinking: ThinkingModes | None = None,
) -> ModelFormat:
    """Return a format that uses `renderer`. `thinking` defaults to the modes that its template supports."""
    return ModelFormat(
        syntax=renderer.syntax,
        policy=(thinking or renderer.traits.thinking).resolve_request,
        render=renderer.render,
        defaults=build_defaults(checkpoint, sampling or Sampling()),
        warnings=_build_tokenizer_warnings(checkpoint, renderer.syntax),
        template_writes_calls=renderer.traits.calls,
    )


def build_defaults(checkpoint: Checkpoint, vendor_sampling: Sampling) -> RequestDefaults:
    """Return the sampling defaults of `checkpoint`, with unset values taken from `vendor_sampling`."""
    return RequestDefaults(sampling=merge_sampling(_read_checkpoint_sampling(checkpoint), vendor_sampling))


def _build_tokenizer_warnings(checkpoint: Checkpoint, syntax: Syntax) -> tuple[str, ...]:
    """Return a warning if `syntax` has stop tokens that are missing from the tokenizer of `checkpoint`.

    A template renders without an error on another model's tokenizer, but its markers become ordinary text.
    """
    missing = find_missing_stops(checkpoint, syntax)
    if not missing:
        return ()
    return (
        f"The template ends turns with {' and '.join(missing)}, missing from the tokenizer, so generation "
        "may not stop and a client's text can forge a turn. Use this model's own chat template.",
    )


def _read_checkpoint_sampling(checkpoint: Checkpoint) -> Sampling:
    configured = {name: checkpoint.generation_config.get(name) for name in _CHECKPOINT_SAMPLING_KEYS}
    try:
        sampling = msgspec.convert(configured, Sampling, strict=False)
        if not all(math.isfinite(value or 0) for value in asdict(sampling).values()):
            raise msgspec.ValidationError("Expected a finite number")
    except msgspec.ValidationError as error:
        raise SetupError(
            f"generation_config.json has an invalid sampling value ({error}). Correct or remove it."
        ) from error
    return replace(sampling, top_k=0) if sampling.top_k == -1 else sampling


def merge_sampling(sampling: Sampling, fallback: Sampling) -> Sampling:
    """Return `sampling` with each unset value taken from `fallback`."""
    return replace(fallback, **{name: value for name, value in asdict(sampling).items() if value is not None})


def make_template_matcher(*markers: str) -> Callable[[str], bool]:
    """Return a predicate that tests whether a template's source contains all of `markers`."""
    return lambda template: all(marker in template for marker in markers)


def apply_thinking_mode(request: Request, modes: dict[str, bool | None]) -> Request:
    """Set `request.thinking.enabled` from the template argument `thinking_mode`, which `modes` maps to it.

    Some templates use this name for the thinking switch, and one value must drive both prompt and parser.
    """
    mode = request.template_arguments.get("thinking_mode")
    if mode is None:
        return request
    if not isinstance(mode, str) or mode not in modes:
        field = "chat_template_kwargs.thinking_mode"
        raise RequestError(f"{field} must be one of: {', '.join(modes)}.", field)
    return replace(request, thinking=replace(request.thinking, enabled=modes[mode]))


def check_message_count(request: Request, limit: int) -> None:
    """Raise RequestError if `request` has more than `limit` messages and tool calls.

    This protects templates whose rendering time is quadratic in the number of messages.
    """
    if sum(1 + len(message.calls) for message in request.messages) > limit:
        raise RequestError(
            f"This model's chat template accepts at most {limit} messages and tool calls. "
            "Shorten `messages`.",
            "messages",
            "context_length_exceeded",
        )
