"""The DeepSeek V3.1 family. The line break in this sample output is only for readability.

<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>read<｜tool▁sep｜>{"path": "a.py"}<｜tool▁call▁end｜>
<｜tool▁calls▁end｜><｜end▁of▁sentence｜>
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from turnwright.checkpoint import Checkpoint
from turnwright.models.family import Family, ModelFormat
from turnwright.models.templated import build_renderer_format, create_renderer
from turnwright.types.request import Sampling, Tool
from turnwright.types.settings import TurnSettings
from turnwright.types.syntax import Block, Call, Json, Syntax

SYNTAX = Syntax(
    reasoning=Block("<think>", "</think>"),
    section=Block("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
    call=Call(
        open="<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>", arguments=(Json(),), close="<｜tool▁call▁end｜>"
    ),
    stops=("<｜end▁of▁sentence｜>",),
)
# The stock template ignores tools. The model card tells clients to add this text, which it was trained on.
_INSTRUCTION = (
    "IMPORTANT: ALWAYS adhere to this exact format for tool use:\n"
    "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>tool_call_name<｜tool▁sep｜>tool_call_arguments"
    "<｜tool▁call▁end｜>{additional_tool_calls}<｜tool▁calls▁end｜>\n\n"
    "Where:\n"
    "- `tool_call_name` must be an exact match to one of the available tools\n"
    "- `tool_call_arguments` must be valid JSON that strictly follows the tool's Parameters Schema\n"
    "- For multiple tool calls, chain them directly without separators or spaces"
)


def _declare_tools(instruction: str, tools: Sequence[Tool]) -> str:
    entries = "".join(
        f"### {tool.name}\nDescription: {tool.declaration['function'].get('description', '')}\n\n"
        f"Parameters: {json.dumps(tool.parameters or {}, ensure_ascii=False)}\n\n"
        for tool in tools
    )
    return f"## Tools\nYou have access to the following tools:\n\n{entries}{instruction}"


def _build_format(checkpoint: Checkpoint, settings: TurnSettings) -> ModelFormat:
    renderer = create_renderer(checkpoint, SYNTAX)
    if not renderer.traits.tools:
        renderer = replace(
            renderer, declare=partial(_declare_tools, renderer.template.mark_special_tokens(_INSTRUCTION))
        )
    return build_renderer_format(checkpoint, renderer, Sampling(temperature=0.6, top_p=0.95))


FAMILY = Family(
    name="deepseek-v3.1",
    models="DeepSeek V3.1 and V3.1-Terminus",
    fit=_build_format,
    # V3 and R1 share the model type and special tokens, but put arguments in a Markdown code block.
    knows_template=lambda template: "<｜tool▁sep｜>" in template and "```json" not in template,
    syntax=SYNTAX,
    thinking="off or on",
)
