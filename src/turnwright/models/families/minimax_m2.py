"""MiniMax M2 to M2.7, which always think.

Read it.
</think>


<minimax:tool_call>
<invoke name="read">
<parameter name="path">a.py</parameter>
</invoke>
</minimax:tool_call>[e~[
"""

from turnwright.models.family import Family
from turnwright.models.templated import make_template_matcher, template_format
from turnwright.types.request import Sampling
from turnwright.types.syntax import Block, Call, Syntax, Tagged

SYNTAX = Syntax(
    reasoning=Block("<think>\n", "\n</think>\n\n"),
    section=Block("\n<minimax:tool_call>\n", "</minimax:tool_call>"),
    call=Call(
        open='<invoke name="{name}">\n',
        arguments=(Tagged('<parameter name="{key}">', "</parameter>\n"),),
        close="</invoke>\n",
    ),
    stops=("[e~[",),
)
SAMPLING = Sampling(temperature=1.0, top_p=0.95, top_k=40)

FAMILY = Family(
    name="minimax-m2",
    models="MiniMax M2 to M2.7",
    fit=lambda checkpoint, settings: template_format(checkpoint, SYNTAX, sampling=SAMPLING),
    model_types=("minimax_m2",),
    knows_template=make_template_matcher("<minimax:tool_call>"),
    syntax=SYNTAX,
    thinking="always",
)
