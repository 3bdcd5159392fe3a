"""MiniMax M3. Arguments are nested elements, and a special token, shown as `§`, precedes every tag.

<mm:think>Read it.</mm:think>§<tool_call>
§<invoke name="read">§<paths>§<item>a.py§</item>§</paths>§</invoke>
§</tool_call>[e~[
"""

from dataclasses import replace

import msgspec

from turnwright.checkpoint import Checkpoint
from turnwright.models.families.minimax_m2 import SAMPLING
from turnwright.models.family import Family, ModelFormat
from turnwright.models.templated import apply_thinking_mode, make_template_matcher, template_format
from turnwright.renderer.thinking import ThinkingModes
from turnwright.types.request import Request
from turnwright.types.settings import TurnSettings
from turnwright.types.syntax import Block, Call, Elements, Syntax

_PREFIX = "]<]minimax[>["
SYNTAX = Syntax(
    reasoning=Block("<mm:think>", "</mm:think>"),
    section=Block(f"{_PREFIX}<tool_call>\n", f"{_PREFIX}</tool_call>"),
    call=Call(
        open=_PREFIX + '<invoke name="{name}">', arguments=(Elements(_PREFIX),), close=f"{_PREFIX}</invoke>\n"
    ),
    stops=("[e~[",),
)
_MODES = {"enabled": True, "disabled": False, "adaptive": None}


def _apply_policy(request: Request) -> Request:
    """Resolve the thinking settings of `request`. If they are unset, the model decides whether to think."""
    request = apply_thinking_mode(request, _MODES)
    mode = next(word for word, enabled in _MODES.items() if enabled is request.thinking.enabled)
    arguments = request.template_arguments | {"thinking_mode": mode}
    return ThinkingModes().resolve_request(msgspec.structs.replace(request, template_arguments=arguments))


def _build_format(checkpoint: Checkpoint, settings: TurnSettings) -> ModelFormat:
    return replace(template_format(checkpoint, SYNTAX, sampling=SAMPLING), policy=_apply_policy)


FAMILY = Family(
    name="minimax-m3",
    models="MiniMax M3",
    fit=_build_format,
    model_types=("minimax_m3", "minimax_m3_vl"),
    knows_template=make_template_matcher(_PREFIX),
    syntax=SYNTAX,
    thinking="adaptive, on or off",
    images="all",
)
