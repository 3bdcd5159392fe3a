"""OpenAI's gpt-oss, in the harmony format. The line break in this sample output is only for readability.

    <|channel|>analysis<|message|>Read it.<|end|><|start|>assistant
    <|channel|>commentary to=functions.read <|constrain|>json<|message|>{"path": "a.py"}<|call|>

Content is a message on the `final` channel, ended by `<|return|>`. A tool call also ends the turn.
"""

from dataclasses import replace

from turnwright.checkpoint import Checkpoint
from turnwright.models.families.gpt_oss.encoder import IDENTITY, KNOWLEDGE, SPECIAL_TOKENS, HarmonyEncoder
from turnwright.models.family import Family, ModelFormat
from turnwright.models.templated import (
    build_defaults,
    build_renderer_format,
    check_message_count,
    create_renderer,
    make_template_matcher,
    should_use_encoder,
)
from turnwright.renderer.thinking import ThinkingModes
from turnwright.types.request import Request, Sampling
from turnwright.types.settings import TurnSettings
from turnwright.types.syntax import Block, Call, Json, MessageHeader, Syntax

_NEXT_MESSAGE = "<|end|><|start|>assistant"
SYNTAX = Syntax(
    header=MessageHeader(
        start="<|start|>assistant",
        channel="<|channel|>",
        recipient="to=",
        content_type="<|constrain|>",
        end="<|message|>",
        role="assistant",
        namespace="functions.",
        reasoning_channel="analysis",
        call_channel="commentary",
    ),
    reasoning=Block("<|channel|>analysis<|message|>", _NEXT_MESSAGE),
    content=Block(
        "<|channel|>final<|message|>",
        "",
        # Content that precedes a tool call uses the commentary channel.
        tolerated_opens=("<|channel|>commentary<|message|>",),
        tolerated_closes=(_NEXT_MESSAGE,),
    ),
    call=Call(
        open="<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>",
        arguments=(Json(),),
        close="<|call|>",
    ),
    stops=("<|return|>", "<|call|>", "<|endoftext|>"),
)
_THINKING = ThinkingModes(off=False, efforts=("low", "medium", "high"), default_effort="medium")
_SAMPLING = Sampling(temperature=1.0, top_p=1.0, top_k=0, min_p=0.0)
# The template, unlike the encoder, takes time quadratic in the number of messages.
_MAX_TEMPLATE_MESSAGES = 4_000


def _build_template_format(checkpoint: Checkpoint) -> ModelFormat:
    renderer = create_renderer(checkpoint, SYNTAX)

    def apply_policy(request: Request) -> Request:
        check_message_count(request, _MAX_TEMPLATE_MESSAGES)
        return _THINKING.resolve_request(request)

    return replace(build_renderer_format(checkpoint, renderer, _SAMPLING), policy=apply_policy)


def _build_format(checkpoint: Checkpoint, settings: TurnSettings) -> ModelFormat:
    if not should_use_encoder(
        checkpoint, SPECIAL_TOKENS, (*SPECIAL_TOKENS, IDENTITY, KNOWLEDGE, "functions.")
    ):
        return _build_template_format(checkpoint)
    return ModelFormat(
        syntax=SYNTAX,
        policy=_THINKING.resolve_request,
        render=HarmonyEncoder(checkpoint.vocabulary).render,
        defaults=build_defaults(checkpoint, _SAMPLING),
    )


FAMILY = Family(
    name="gpt-oss",
    models="gpt-oss-20b and gpt-oss-120b",
    fit=_build_format,
    model_types=("gpt_oss",),
    knows_template=make_template_matcher("<|channel|>analysis", "<|call|>"),
    syntax=SYNTAX,
    thinking="always; low, medium, high",
)
