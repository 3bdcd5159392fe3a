"""Detection of a checkpoint's `Syntax` from its template. Each result still needs a round-trip check."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from turnwright.checkpoint import Checkpoint
from turnwright.models.detection.arguments import ARGUMENTS
from turnwright.models.detection.known_syntaxes import find_syntax_in_vocabulary, find_syntaxes_in_text
from turnwright.models.detection.probes import TurnProber, build_tool_call_turn
from turnwright.models.detection.reasoning import detect_content_start_marker, detect_reasoning_block
from turnwright.models.detection.response_template import ResponseTemplate
from turnwright.models.detection.stop_tokens import add_stop_tokens
from turnwright.models.detection.tool_calls import ToolCallFormat, detect_history_call_markup
from turnwright.models.detection.tool_declaration import detect_declared_call_format
from turnwright.renderer.renderer import Renderer
from turnwright.types.prompt import RenderedPrompt
from turnwright.types.request import Request
from turnwright.types.syntax import Block, Call, Syntax

_PAST_CALLS = "the template's past calls"
_DECLARATION = "the template's declaration of tools"


@dataclass(frozen=True, slots=True)
class SyntaxCandidate:
    """A detected syntax, with the source of its tool-call format."""

    syntax: Syntax
    # Where the tool-call format was found, for display. None if the syntax has the fallback format.
    evidence: str | None
    matches_past_calls: bool = False  # if false, history tool calls must be rendered from the syntax


def derive_syntaxes(
    checkpoint: Checkpoint, renderer: Renderer, fallback: Call, known: Sequence[Syntax] = ()
) -> Iterator[SyntaxCandidate]:
    """Yield the candidate syntaxes of `checkpoint`, best evidence first. The last has the `fallback` call.

    `renderer` runs the checkpoint's template, and its own syntax is ignored. One of the `known` syntaxes
    is a candidate only if the template or the vocabulary contains its markers.
    """
    traits = renderer.traits
    probe_renderer = replace(renderer, syntax=Syntax(call=fallback, stops=()))
    if not traits.tools:
        probe_renderer = replace(probe_renderer, declare=lambda tools: "")

    training_renderer = replace(probe_renderer, template=probe_renderer.template.to_training_template())

    def render_request(request: Request) -> RenderedPrompt:
        is_finished = request.messages[-1].role == "assistant"
        return (training_renderer if is_finished else probe_renderer).render(
            traits.thinking.resolve_request(request)
        )

    thinking_prober, plain_prober = (
        TurnProber(render_request, checkpoint.vocabulary, ARGUMENTS, is_thinking)
        for is_thinking in (True, False)
    )
    response_template = ResponseTemplate(checkpoint.tokenizer_config.get("response_template"))
    content_open = detect_content_start_marker(thinking_prober, plain_prober)
    syntax = Syntax(
        call=fallback,
        stops=(),
        reasoning=detect_reasoning_block(
            thinking_prober, plain_prober, content_open, renderer.template, response_template.reasoning
        ),
        content=Block(content_open, "") if content_open else None,
        content_separator="\n",
    )
    configured_stops = [checkpoint.vocabulary.decode([stop]) for stop in checkpoint.stop_ids]
    configured_stops += [
        stop for stop in response_template.stops if stop in checkpoint.vocabulary.special_token_ids
    ]
    configured_stops = list(filter(None, configured_stops))
    if traits.calls and (markup := detect_history_call_markup(thinking_prober, syntax)):
        yield SyntaxCandidate(
            add_stop_tokens(syntax, markup, thinking_prober, configured_stops), _PAST_CALLS, True
        )
    syntax = add_stop_tokens(syntax, None, thinking_prober, configured_stops)

    def build_candidate(form: ToolCallFormat | Syntax, evidence: str) -> SyntaxCandidate:
        syntax_stops = form.stops if isinstance(form, Syntax) else ()
        stops = (
            *syntax.stops,
            *(stop for stop in syntax_stops if stop in checkpoint.vocabulary.special_token_ids),
        )
        candidate = replace(syntax, call=form.call, section=form.section, stops=tuple(dict.fromkeys(stops)))
        return SyntaxCandidate(candidate, evidence, matches_past_calls=evidence == _PAST_CALLS)

    if traits.calls:
        for form in find_syntaxes_in_text(
            known, thinking_prober.render_turn(*build_tool_call_turn(ARGUMENTS))
        ):
            yield build_candidate(form, _PAST_CALLS)
    if response_template.calls:
        yield build_candidate(response_template.calls, "response_template")
    if traits.tools and (
        example := detect_declared_call_format(thinking_prober.render_prompt(), syntax.stops)
    ):
        yield build_candidate(example, _DECLARATION)
    # Tags alone are weak evidence, so they are ignored if the template renders tool calls itself.
    if traits.tools and not traits.calls:
        for form in find_syntaxes_in_text(known, thinking_prober.render_prompt()):
            yield build_candidate(form, _DECLARATION)
        if identified := find_syntax_in_vocabulary(known, checkpoint.vocabulary.special_token_ids):
            yield build_candidate(identified, "the vocabulary's special tokens")
    yield SyntaxCandidate(syntax, None)
