"""DeepSeek V3.2, V4 and V4.1, whose tool calls are DSML tags. The `syntax` module has a sample output."""

import dataclasses
from functools import partial

from msgspec.structs import replace

from turnwright.checkpoint import Checkpoint
from turnwright.models.families.deepseek_dsml import encoder, wording
from turnwright.models.families.deepseek_dsml.encoder import DsmlEncoder, DsmlVersion
from turnwright.models.families.deepseek_dsml.syntax import V4_SYNTAX, V32_SYNTAX, V41_SYNTAX
from turnwright.models.family import Family, ModelFormat
from turnwright.models.templated import (
    apply_thinking_mode,
    build_defaults,
    build_renderer_format,
    build_thinking_kwargs,
    check_message_count,
    create_renderer,
    make_template_matcher,
    should_use_encoder,
)
from turnwright.renderer.conversation import Messages
from turnwright.renderer.images.token_counts import create_image_counter
from turnwright.renderer.thinking import ThinkingModes
from turnwright.types.request import JsonObject, Request, Sampling
from turnwright.types.settings import TurnSettings
from turnwright.types.syntax import Syntax

# V4.1's template, unlike the encoder, takes time quadratic in the number of messages.
_MAX_TEMPLATE_MESSAGES = 20_000
_SAMPLING = Sampling(temperature=1.0, top_p=0.95)
_SPECIAL_TOKENS = (
    encoder.BEGIN,
    encoder.END,
    encoder.USER,
    encoder.ASSISTANT,
    "<think>",
    "</think>",
    "｜DSML｜",
)
# The Jinja ports concatenate their tags, so only these substrings occur literally in their source.
_TAGS = ("｜DSML｜", "invoke name=", "parameter name=", " string=")
_PORT_TEXTS = (*_TAGS, *_SPECIAL_TOKENS[1:], "You have access to a set of tools")


def _apply_vendor_thinking_kwargs(request: Request) -> Request:
    """Apply the vendor's template arguments `thinking_mode` and `drop_thinking` to `request.thinking`."""
    request = apply_thinking_mode(request, {"thinking": True, "chat": False})
    drop_thinking = request.template_arguments.get("drop_thinking")
    if request.thinking.keep is None and isinstance(drop_thinking, bool):
        return replace(request, thinking=replace(request.thinking, keep=not drop_thinking))
    return request


def _build_template_variables(request: Request) -> JsonObject:
    keep = request.thinking.keep
    return build_thinking_kwargs(request) | ({} if keep is None else {"drop_thinking": not keep})


def _merge_leading_tools(messages: Messages, request: Request) -> Messages:
    """Add `request.tools` to the first message if it has tools, since V4.1's template would drop them."""
    if not messages or not messages[0].tools:
        return messages
    return [replace(messages[0], tools=request.tools + messages[0].tools), *messages[1:]]


def _build_template_format(checkpoint: Checkpoint, syntax: Syntax) -> ModelFormat:
    renderer = create_renderer(checkpoint, syntax, _build_template_variables)
    renderer = dataclasses.replace(
        renderer, prepare=_merge_leading_tools, image_tokens=create_image_counter(checkpoint, "deepseek_v41")
    )
    model_format = build_renderer_format(checkpoint, renderer, _SAMPLING)

    def apply_policy(request: Request) -> Request:
        check_message_count(request, _MAX_TEMPLATE_MESSAGES)
        return model_format.policy(_apply_vendor_thinking_kwargs(request))

    return dataclasses.replace(model_format, policy=apply_policy)


def _build_format(version: DsmlVersion, checkpoint: Checkpoint, settings: TurnSettings) -> ModelFormat:
    if not should_use_encoder(checkpoint, version.special_tokens, (*_PORT_TEXTS, version.section)):
        return _build_template_format(checkpoint, version.syntax)
    return ModelFormat(
        syntax=version.syntax,
        policy=lambda request: version.thinking.resolve_request(_apply_vendor_thinking_kwargs(request)),
        render=DsmlEncoder(checkpoint, version).render,
        defaults=build_defaults(checkpoint, _SAMPLING),
    )


_V32 = DsmlVersion(
    V32_SYNTAX,
    "function_calls>",
    encoder.render_v32_history,
    ThinkingModes(on_by_default=False),
    _SPECIAL_TOKENS,
)
_V4 = DsmlVersion(
    V4_SYNTAX,
    "tool_calls>",
    encoder.render_v4_history,
    ThinkingModes(efforts=tuple(wording.V4_EFFORTS), default_effort="high"),
    _SPECIAL_TOKENS,
)
_V41 = DsmlVersion(
    V41_SYNTAX,
    "<｜DSML｜ calls>",
    encoder.render_v41_history,
    ThinkingModes(efforts=tuple(wording.V41_EFFORTS), default_effort="high"),
    (*_SPECIAL_TOKENS, encoder.SYSTEM),
    # The checkpoint uses the first token text. The vendor's library uses the second for the same id.
    image_tokens=("<｜deepseek_image｜>", "<｜image｜>"),
)

V32_FAMILY = Family(
    name="deepseek-v3.2",
    models="DeepSeek V3.2",
    fit=partial(_build_format, _V32),
    model_types=("deepseek_v32",),
    knows_template=make_template_matcher(*_TAGS, _V32.section),
    syntax=V32_SYNTAX,
    thinking="off or on",
)
V4_FAMILY = Family(
    name="deepseek-v4",
    models="DeepSeek V4 Flash and V4 Pro",
    fit=partial(_build_format, _V4),
    model_types=("deepseek_v4",),
    knows_template=make_template_matcher(*_TAGS, _V4.section),
    syntax=V4_SYNTAX,
    thinking="on or off; low, high, max",
)
V41_FAMILY = Family(
    name="deepseek-v4.1",
    models="DeepSeek V4.1",
    fit=partial(_build_format, _V41),
    model_types=("deepseek_v41",),
    knows_template=make_template_matcher(_V41.section),
    syntax=V41_SYNTAX,
    thinking="on or off; low, high, max",
    images="all",
)
