"""Family plugin for Acme, a fictional model with this output format:

[THINK]Read it.[/THINK][CALL]read[ARGS]{"path": "a.py"}[/CALL][END]
"""

from turnwright import Block, Call, Family, Json, Sampling, Syntax, template_format

SYNTAX = Syntax(
    reasoning=Block("[THINK]", "[/THINK]"),
    call=Call(open="[CALL]{name}[ARGS]", arguments=(Json(),), close="[/CALL]"),
    stops=("[END]",),
)

FAMILY = Family(
    name="acme",
    models="Acme 1",
    fit=lambda checkpoint, settings: template_format(checkpoint, SYNTAX, sampling=Sampling(temperature=0.8)),
    model_types=("acme",),
    knows_template=lambda template: "[CALL]" in template,
    syntax=SYNTAX,
    thinking="on or off",
)
