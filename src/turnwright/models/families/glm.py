"""Z.ai's GLM 4.5 to 5.3. A turn has no end marker: it ends when the model generates the next role token.

Read it.</think><tool_call>read<arg_key>path</arg_key><arg_value>a.py</arg_value></tool_call><|observation|>

GLM 4.5 and 4.6 put line feeds between the elements, so the markers are derived from the template.
"""

from dataclasses import replace

from turnwright.checkpoint import Checkpoint
from turnwright.models.detection import derive_syntaxes
from turnwright.models.family import Family, ModelFormat
from turnwright.models.templated import (
    apply_syntax,
    build_renderer_format,
    create_provisional_renderer,
    make_template_matcher,
)
from turnwright.types.request import Sampling
from turnwright.types.settings import TurnSettings
from turnwright.types.syntax import Block, Call, Syntax, Tagged

SYNTAX = Syntax(
    reasoning=Block("<think>", "</think>"),
    call=Call(
        open="<tool_call>{name}",
        arguments=(Tagged("<arg_key>{key}</arg_key><arg_value>", "</arg_value>"),),
        close="</tool_call>",
    ),
    stops=("<|user|>", "<|observation|>", "<|endoftext|>"),
)


def _build_format(checkpoint: Checkpoint, settings: TurnSettings) -> ModelFormat:
    renderer = create_provisional_renderer(checkpoint, SYNTAX)
    syntax = replace(next(derive_syntaxes(checkpoint, renderer, SYNTAX.call)).syntax, stops=SYNTAX.stops)
    return build_renderer_format(
        checkpoint, apply_syntax(renderer, syntax), Sampling(temperature=1.0, top_p=0.95)
    )


FAMILY = Family(
    name="glm",
    models="GLM 4.5 to 5.3",
    fit=_build_format,
    model_types=("glm4_moe", "glm4_moe_lite", "glm_moe_dsa", "glm5_next"),
    knows_template=make_template_matcher("[gMASK]", "<arg_key>"),
    syntax=SYNTAX,
    thinking="on or off; 5.2: high, max; 5.3 always: low, high, max",
    images="5.3-Flash",
)
