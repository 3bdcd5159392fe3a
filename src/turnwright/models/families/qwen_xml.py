"""Qwen3-Coder and Qwen3.5 to 3.8, whose tool calls are tags. A value is padded with a line feed on each side.

<tool_call>
<function=read>
<parameter=path>
a.py
</parameter>
</function>
</tool_call><|im_end|>
"""

from dataclasses import replace

from turnwright.checkpoint import Checkpoint
from turnwright.models.families import qwen3
from turnwright.models.family import Family, ModelFormat
from turnwright.models.templated import make_template_matcher, template_format
from turnwright.types.request import Request, Sampling
from turnwright.types.settings import TurnSettings
from turnwright.types.syntax import Call, Tagged

SYNTAX = replace(
    qwen3.SYNTAX,
    call=Call(
        open="<tool_call>\n<function={name}>\n",
        arguments=(Tagged("<parameter={key}>\n", "\n</parameter>\n"),),
        close="</function>\n</tool_call>",
        separator="\n",
        tolerated_opens=("<function={name}>\n",),
        tolerated_closes=("</function>", "</tool_call>"),
    ),
    content_separator="\n\n",
)
_THINKING = Sampling(temperature=1.0, top_p=0.95, top_k=20, min_p=0.0)
_CODER = Sampling(temperature=0.7, top_p=0.8, top_k=20, repetition_penalty=1.05)
_CODER_NEXT = Sampling(temperature=1.0, top_p=0.95, top_k=40)


def _get_presence_penalty(request: Request) -> float | None:
    """Return the model cards' penalty for `request`: 1.5 with thinking off, and none for coding with thinking
    on.
    """
    return None if request.thinking.enabled else 1.5


def _build_format(checkpoint: Checkpoint, settings: TurnSettings) -> ModelFormat:
    if "<think>" in (checkpoint.template or ""):
        model_format = qwen3.add_non_thinking_sampling(
            template_format(checkpoint, SYNTAX, sampling=_THINKING)
        )
        # Other vendors' models use this format too, and Qwen's recommendation does not apply to them.
        is_qwen = checkpoint.model_type in FAMILY.model_types
        return replace(model_format, presence_penalty=_get_presence_penalty) if is_qwen else model_format
    sampling = _CODER_NEXT if checkpoint.model_type == "qwen3_next" else _CODER
    return template_format(checkpoint, SYNTAX, sampling=sampling)


FAMILY = Family(
    name="qwen-xml",
    models="Qwen3-Coder, Coder-Next, Qwen3.5, 3.6 and 3.8",
    fit=_build_format,
    model_types=("qwen3_5", "qwen3_5_moe", "qwen3_5_text", "qwen3_5_moe_text"),
    knows_template=make_template_matcher("<|im_start|>", "<parameter=example_parameter_1>\\nvalue_1"),
    syntax=SYNTAX,
    thinking="on or off; Coder never; 3.8: low, medium, xhigh",
    images="3.5 and later",
)
