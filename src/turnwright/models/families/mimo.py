"""Xiaomi's MiMo, based on MiMo-V2.6-Flash-RL at revision 3b38d063.

Read it.</think><tool_call><function=read><parameter=path>a.py</parameter></function></tool_call><|im_end|>

V2 and V2.5 put a line feed between tags, and none around a value.
"""

from dataclasses import replace

import msgspec

from turnwright.checkpoint import Checkpoint
from turnwright.models.family import Family, ModelFormat
from turnwright.models.templated import build_renderer_format, create_renderer
from turnwright.renderer.conversation import Messages, append_system_text
from turnwright.types.request import Request, Sampling
from turnwright.types.settings import TurnSettings
from turnwright.types.syntax import Block, Call, Json, Syntax, Tagged

SYNTAX = Syntax(
    reasoning=Block("<think>", "</think>"),
    call=Call(
        open="<tool_call><function={name}>",
        # The template renders string arguments verbatim, so the model has also seen JSON here.
        arguments=(Tagged("<parameter={key}>", "</parameter>"), Json()),
        close="</function></tool_call>",
        tolerated_opens=("<function={name}>",),
        tolerated_closes=("</function>", "</tool_call>"),
    ),
    stops=("<|im_end|>", "<|endoftext|>", "<|mimo_audio_eod|>"),
)
_BEFORE_V26 = replace(
    SYNTAX,
    call=replace(
        SYNTAX.call,
        open="<tool_call>\n<function={name}>\n",
        arguments=(Tagged("<parameter={key}>", "</parameter>\n"),),
        close="</function>\n</tool_call>",
    ),
)
# Without the repetition penalty, the model can repeat one tool call hundreds of times.
_SAMPLING = Sampling(temperature=1.0, top_p=0.95, repetition_penalty=1.05)
_EFFORT_HINT = "Think thoroughly before you answer: weigh other approaches and check each step."


def _add_effort_hint(messages: Messages, request: Request) -> Messages:
    is_max_effort = request.thinking.enabled and request.thinking.effort == "max"
    return append_system_text(messages, _EFFORT_HINT) if is_max_effort else messages


def _build_format(checkpoint: Checkpoint, settings: TurnSettings) -> ModelFormat:
    is_before_v26 = "<tool_call>\\n<function=" in (checkpoint.template or "")
    syntax = _BEFORE_V26 if is_before_v26 else SYNTAX
    renderer = replace(create_renderer(checkpoint, syntax), opens_reasoning=True)
    if settings.effort_hint:
        renderer = replace(renderer, prepare=_add_effort_hint)
    model_format = replace(build_renderer_format(checkpoint, renderer, _SAMPLING), schema_in_prompt=False)
    if is_before_v26:
        return model_format
    defaults = msgspec.structs.replace(model_format.defaults, max_tokens=131_072)
    return replace(model_format, defaults=defaults, context=1_048_576)


def _is_mimo_template(template: str) -> bool:
    return "<tool_call><function=" in template or ("<function=" in template and "MiMo" in template)


FAMILY = Family(
    name="mimo",
    models="MiMo V2, V2.5 and V2.6",
    fit=_build_format,
    model_types=("mimo_v2", "mimo_v2_flash"),
    knows_template=_is_mimo_template,
    syntax=SYNTAX,
    thinking="on or off",
    images="V2.6",
)
