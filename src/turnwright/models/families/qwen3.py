"""Qwen3, whose tool calls are JSON. Qwen2.5 and other ChatML models with this template use the same syntax.

<think>
Read it.
</think>

<tool_call>
{"name": "read", "arguments": {"path": "a.py"}}
</tool_call><|im_end|>
"""

from dataclasses import replace

import msgspec

from turnwright.checkpoint import Checkpoint
from turnwright.models.family import Family, ModelFormat
from turnwright.models.templated import make_template_matcher, merge_sampling, template_format
from turnwright.types.request import Request, Sampling
from turnwright.types.settings import TurnSettings
from turnwright.types.syntax import Block, Call, Json, Syntax

SYNTAX = Syntax(
    reasoning=Block("<think>\n", "\n</think>\n\n"),
    call=Call(
        open='<tool_call>\n{"name": "{name}", "arguments": ',
        arguments=(Json(),),
        close="}\n</tool_call>",
        separator="\n",
        tolerated_opens=('<tool_call>\n{"name": "{name}", "parameters": ',),
        tolerated_closes=("</tool_call>",),
        envelope=Block("<tool_call>\n", "\n</tool_call>"),
    ),
    content_separator="\n",
    stops=("<|im_end|>", "<|endoftext|>"),
)
_THINKING = Sampling(temperature=0.6, top_p=0.95, top_k=20, min_p=0.0)
_NOT_THINKING = Sampling(temperature=0.7, top_p=0.8, top_k=20, min_p=0.0)


def add_non_thinking_sampling(model_format: ModelFormat) -> ModelFormat:
    """Return `model_format` with Qwen's recommended sampling defaults for requests with thinking off.

    A hybrid checkpoint's generation config has only the values for thinking mode.
    """

    def apply_policy(request: Request) -> Request:
        request = model_format.policy(request)
        if request.thinking.enabled:
            return request
        return msgspec.structs.replace(request, sampling=merge_sampling(request.sampling, _NOT_THINKING))

    return replace(model_format, policy=apply_policy)


def _build_format(checkpoint: Checkpoint, settings: TurnSettings) -> ModelFormat:
    if "<think>" in (checkpoint.template or ""):
        return add_non_thinking_sampling(template_format(checkpoint, SYNTAX, sampling=_THINKING))
    return template_format(checkpoint, SYNTAX, sampling=_NOT_THINKING)


FAMILY = Family(
    name="qwen3",
    models="Qwen3, and its Instruct-2507 and Thinking-2507",
    fit=_build_format,
    model_types=("qwen3", "qwen3_moe", "qwen3_next"),
    knows_template=make_template_matcher("<|im_start|>", "<args-json-object>", "tool_call.arguments"),
    syntax=SYNTAX,
    thinking="on or off; Instruct never, Thinking always",
)
