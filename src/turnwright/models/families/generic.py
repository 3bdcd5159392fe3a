"""The fallback family: it runs the checkpoint's template, and parses with a syntax detected from it.

A template that supports tools always declares them itself, and requests with tools are rejected if no
tool-call format passes the round-trip check. For a template without tool support, the system message declares
them and shows Qwen3's tool-call format, which most open models have seen.
"""

import json
from collections.abc import Container, Sequence
from dataclasses import replace
from functools import partial

from turnwright.checkpoint import Checkpoint
from turnwright.models.detection import SyntaxCandidate, derive_syntaxes
from turnwright.models.detection.round_trip import check_round_trip
from turnwright.models.detection.unlisted_syntaxes import UNLISTED
from turnwright.models.families import deepseek_v31, glm, minimax_m2, qwen3, qwen_xml
from turnwright.models.family import Family, ModelFormat, OutputPart, RoundTripFailure
from turnwright.models.templated import apply_syntax, build_renderer_format, create_provisional_renderer
from turnwright.renderer.renderer import Renderer
from turnwright.renderer.tool_call_text import convert_calls_to_text
from turnwright.types.prompt import RenderedPrompt
from turnwright.types.request import Message, Request, Tool, ToolCall
from turnwright.types.settings import TurnSettings
from turnwright.types.syntax import Syntax

# The best of the candidates in benchmarks/accuracy/wordings.py. Measure any change.
_WORDING = (
    "You answer requests by calling functions. These are the functions that you can call:\n"
    "<tools>\n{tools}\n</tools>\n\n"
    "If none of them fits the request, say so in words. Otherwise do not answer it yourself: reply with "
    "nothing but the calls, each in exactly this format:\n{call}"
)
_EXAMPLE = Message("assistant", calls=(ToolCall("", "tool_name", '{"key": "value"}'),))
_KNOWN_SYNTAXES = (*(module.SYNTAX for module in (qwen_xml, glm, qwen3, minimax_m2, deepseek_v31)), *UNLISTED)
_NO_CALL_FORMAT = RoundTripFailure("calls", "its chat template shows no parsable tool-call format")


def _build_format(checkpoint: Checkpoint, settings: TurnSettings) -> ModelFormat:
    plain_renderer = tool_renderer = create_provisional_renderer(checkpoint, qwen3.SYNTAX)
    if checkpoint.tool_template:
        tool_renderer = create_provisional_renderer(
            replace(checkpoint, template=checkpoint.tool_template), qwen3.SYNTAX
        )
    candidates = derive_syntaxes(checkpoint, tool_renderer, qwen3.SYNTAX.call, _KNOWN_SYNTAXES)
    candidate = next(candidates)
    failed_parts: dict[OutputPart, RoundTripFailure] = {}
    if candidate.syntax.reasoning is None and tool_renderer.traits.thinking.off:
        failed_parts["reasoning"] = RoundTripFailure(
            "reasoning", "its chat template can enable thinking, but contains no reasoning markers"
        )
    call_failures: list[RoundTripFailure] = []
    # Keep only the parts that pass. One wrong part can make another fail, so remove them one at a time.
    while True:
        candidate = replace(candidate, syntax=_remove_parts(candidate.syntax, failed_parts))
        model_format = check_round_trip(
            checkpoint, _build_candidate_format(checkpoint, plain_renderer, tool_renderer, candidate)
        )
        known_failures = {*failed_parts, *(() if candidate.evidence else ("calls",))}
        failure = next(
            (
                result
                for result in model_format.round_trip_failures or ()
                if result.part not in known_failures
            ),
            None,
        )
        if failure is None:
            break
        if failure.part == "calls":
            call_failures.append(failure)
            candidate = next(candidates)
        else:
            failed_parts[failure.part] = failure
    if candidate.evidence is None and tool_renderer.traits.tools:
        failed_parts["calls"] = next(iter(call_failures), _NO_CALL_FORMAT)
    advice = "If it is a variant of a known family, pass --family."
    warnings = (
        f"No family matches this checkpoint, and {failure.explanation} {advice}"
        for failure in failed_parts.values()
    )
    return replace(
        model_format,
        warnings=(*model_format.warnings, *warnings),
        round_trip_failures=tuple(failed_parts.values()),
    )


def _remove_parts(syntax: Syntax, parts: Container[OutputPart]) -> Syntax:
    """Return `syntax` without the reasoning or content markers, if they are among `parts`."""
    if "reasoning" in parts:
        syntax = replace(syntax, reasoning=None)
    return replace(syntax, content=None, end="") if "answer" in parts else syntax


def _build_candidate_format(
    checkpoint: Checkpoint, plain_renderer: Renderer, tool_renderer: Renderer, candidate: SyntaxCandidate
) -> ModelFormat:
    plain_renderer, tool_renderer = (
        apply_syntax(plain_renderer, candidate.syntax),
        apply_syntax(tool_renderer, candidate.syntax),
    )
    startup_info = {"calls": f"derived from {candidate.evidence}"} if candidate.evidence else {}
    if not tool_renderer.traits.tools:
        startup_info["tools"] = "declared in Turnwright's words, as the template has none"
        tool_renderer = _add_fallback_declaration(
            tool_renderer, keeps_past_calls=candidate.matches_past_calls
        )
    elif candidate.evidence and not candidate.matches_past_calls:
        # The model would imitate history tool calls in a format that cannot be parsed.
        tool_renderer = replace(tool_renderer, traits=replace(tool_renderer.traits, calls=False))

    def render_request(request: Request) -> RenderedPrompt:
        return (
            tool_renderer if request.all_tools or not checkpoint.tool_template else plain_renderer
        ).render(request)

    model_format = build_renderer_format(checkpoint, plain_renderer)
    return replace(
        model_format,
        render=render_request,
        startup_info=startup_info,
        template_writes_calls=tool_renderer.traits.calls,
    )


def _add_fallback_declaration(renderer: Renderer, keeps_past_calls: bool) -> Renderer:
    """Return `renderer` with Turnwright's tool declaration, for a template without tool support.

    Unless `keeps_past_calls`, history tool calls and results are rendered as text, in the declared format.
    """
    to_placeholders = renderer.template.mark_special_tokens
    [example] = convert_calls_to_text([_EXAMPLE], renderer.syntax, to_placeholders, with_reasoning=False)
    declare = partial(_declare_tools, to_placeholders(_WORDING).replace("{call}", example.text))
    traits = renderer.traits if keeps_past_calls else replace(renderer.traits, calls=False, results=False)
    return replace(renderer, traits=traits, declare=declare)


def _declare_tools(declaration_template: str, tools: Sequence[Tool]) -> str:
    entries = "\n".join(json.dumps(tool.declaration["function"], ensure_ascii=False) for tool in tools)
    return declaration_template.replace("{tools}", entries)


FAMILY = Family(
    name="generic",
    models="any other checkpoint with a chat template, such as Gemma 4, Llama 3, Mistral and SmolLM3",
    fit=_build_format,
    syntax=qwen3.SYNTAX,
    thinking="as the template has it",
    images="where the template has a placeholder",
)
