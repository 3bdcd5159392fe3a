"""Validates one complete response of a chat endpoint, and extracts its text and its tool calls."""

import json
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from turnwright.parser.arguments.json.reader import repair_arguments
from turnwright.parser.arguments.results import ValidArguments
from turnwright.schema.strict_json import decode_well_formed_json
from turnwright.turn.chat.deltas import (
    CALL_REASONS,
    MODEL_STOP_REASONS,
    REPETITION_REASON,
    remove_duplicate_calls,
)
from turnwright.turn.chat.format_detection import FormatDetector
from turnwright.turn.chat.text_parser import TextParser, ValidationContext, strip_name_markup
from turnwright.turn.output_processor import AbortSignal, HeaderError
from turnwright.turn.result import EMPTY_OUTPUT, FinishReason, OutputError
from turnwright.turn.tool_calls import ParsedToolCall
from turnwright.types.events import ChatDelta, Fault, ToolCallDelta

MISSING_CALL = OutputError(kind="tool-choice", detail="the turn ended without the required call")
_LOST_CALL = OutputError(kind="lost-call", detail="the endpoint announced a call and gave none")
_UNORDERED_CALLS = OutputError(
    kind="leaked-call", detail="the endpoint parsed some calls and left others as text, in no known order"
)


class ValidatedResponse(Struct, frozen=True):
    """The deliverable parts of a response, its faults, and the error that prevents delivery, if any."""

    reasoning: str  # from the endpoint's reasoning field and from the content, without any tool call in it
    inline_reasoning: str  # the part that was extracted from the content
    content: str
    calls: list[ParsedToolCall]  # only those before `error`
    reason: FinishReason
    stop_string: str | None
    is_complete: bool  # a tool-call loop or a stop string has ended it
    faults: list[Fault]
    error: OutputError | None


def validate_response(
    context: ValidationContext,
    response: ChatDelta,
    content_before_calls: int,
    streaming_parser: TextParser | None = None,
    *,
    truncated: bool,
) -> ValidatedResponse:
    """Extract the tool calls from the text of `response`, add those that the endpoint parsed, and validate.

    The content `Sure.<tool_call>{"name": "run", "arguments": {"cmd": "ls"}}</tool_call>` returns the content
    `Sure.`, one call and a `leaked-call` fault. Without `cmd`, it returns no call and an error.

    `content_before_calls` is the length of the content before the endpoint's first parsed call.
    `streaming_parser` has read a prefix of the content. `truncated` means that the model did not end it.
    """
    faults = []
    text = context.registry.strip_stop_token(response.content)
    if text != response.content:
        faults.append(Fault("marker-leak", "dropped", "a stop token ended the content"))
    detector = FormatDetector(context, streaming_parser, truncated=truncated)
    parser = _parse_reasoning(detector, response)
    is_call_in_reasoning = parser is not None
    parser = parser or _parse_content(detector, replace(response, content=text), faults)
    output, channel = parser.output, "reasoning" if is_call_in_reasoning else "content"
    for name in dict.fromkeys(call.name for call in output.calls):
        faults.append(
            Fault("leaked-call", "repaired", f"{name}: the tool call was extracted from the {channel}")
        )
    if parser.has_reasoning and not is_call_in_reasoning:
        faults.append(Fault("leaked-reasoning", "repaired", "the reasoning was extracted from the content"))

    extracted_count = len(output.calls)
    distinct_calls = remove_duplicate_calls(response.calls, context.settings.storm_repeats)
    if len(distinct_calls) < len(response.calls):
        faults.append(Fault("duplicate-call", "repaired", "the endpoint sent a tool call more than once"))
    if truncated and parser.in_reasoning and not response.reasoning and distinct_calls:
        faults.append(Fault("truncation", "withheld", "the tool calls are drafts in truncated reasoning"))
        distinct_calls = []
    parsed_calls, are_in_order = _remove_extracted_calls(distinct_calls, output.calls)
    parser.add_parsed_calls(
        parsed_calls, truncated=truncated, model_stopped=response.finish_reason in MODEL_STOP_REASONS
    )
    if response.finish_reason == REPETITION_REASON:
        output.stop_repeated_calls()
    error, marker = parser.error, context.registry.find_marker_prefix(text)
    is_text_after_calls = marker and marker.start() >= content_before_calls
    if 0 < extracted_count < len(output.calls) and (is_text_after_calls or not are_in_order):
        error = _UNORDERED_CALLS
        output.calls.clear()
    for index in range(extracted_count, len(output.calls)):
        if value_error := _check_markup_in_values(context, output.calls[index], faults):
            error = value_error
            del output.calls[index:]
            break
    is_complete = parser.is_complete and not error
    truncated = truncated and not (parser.is_complete or output.abort_reason is AbortSignal.DISALLOWED_CALL)
    if not (error or truncated or output.calls):
        error = _find_error_without_calls(context, response, parser)
    reason = output.close(truncated=truncated)
    for fault in parser.faults.build_faults():
        if fault.kind == "truncation" and output.partial_call:
            faults.append(replace(fault, detail=f"{output.partial_call.name}: {fault.detail}"))
        elif fault.kind != EMPTY_OUTPUT.kind:
            faults.append(fault)
    parsed_reasoning = parser.events.reasoning.text
    return ValidatedResponse(
        reasoning=_join_reasoning("" if is_call_in_reasoning else response.reasoning, parsed_reasoning),
        inline_reasoning="" if is_call_in_reasoning else parsed_reasoning,
        content=parser.events.content.text,
        calls=output.calls,
        reason=reason,
        stop_string=output.stop_string,
        is_complete=is_complete,
        faults=faults,
        error=error,
    )


def _join_reasoning(field: str, inline: str) -> str:
    """Return the reasoning from the endpoint's `field` and the `inline` one, once if it is sent in both."""
    if inline.strip() in field:
        return field or inline
    return inline if field.strip() in inline else field + inline


def _find_error_without_calls(
    context: ValidationContext, response: ChatDelta, parser: TextParser
) -> OutputError | None:
    """Return the error, if any, of a `response` that is not truncated and has no valid tool call."""
    constraints, output = context.constraints, parser.output
    if constraints.requires_tool_call:
        return MISSING_CALL
    if (
        response.finish_reason in CALL_REASONS
        and constraints.tools
        and not (response.calls or output.aborted)
    ):
        return _LOST_CALL
    if output.structured_content and (detail := output.structured_content.find_format_error()):
        return OutputError(kind="response-format", detail=detail)
    if not (output.has_content or parser.is_complete or constraints.request.messages[-1].partial):
        return EMPTY_OUTPUT
    return None


def _remove_extracted_calls(
    parsed: Sequence[ToolCallDelta], extracted: Sequence[ParsedToolCall]
) -> tuple[Sequence[ToolCallDelta], bool]:
    """Return the `parsed` calls that are not among the `extracted` ones, and whether they all follow those.

    An endpoint may parse a tool call and also leave its markup in the content, and it must run only once.
    """
    if not (parsed and extracted):
        return parsed, True
    unmatched = [_build_comparison_key(call.name, call.arguments) for call in extracted]
    remaining: list[ToolCallDelta] = []
    are_in_order = True
    for call in parsed:
        if (key := _build_comparison_key(call.name, call.arguments)) in unmatched:
            unmatched.remove(key)
            are_in_order = are_in_order and not remaining
        else:
            remaining.append(call)
    return remaining, are_in_order


def _build_comparison_key(name: str, arguments: str) -> tuple[str, object]:
    """Return a key that ignores values' types and outer whitespace, on which two parsers may disagree."""
    repaired = repair_arguments(arguments, None)
    if not isinstance(repaired, ValidArguments):
        return strip_name_markup(name), arguments
    values = decode_well_formed_json(repaired.text).items()
    return strip_name_markup(name), {k: v.strip() if isinstance(v, str) else json.dumps(v) for k, v in values}


def _check_markup_in_values(
    context: ValidationContext, call: ParsedToolCall, faults: list[Fault]
) -> OutputError | None:
    """Return an error if the endpoint may have parsed markup into a value of `call`, as in `ls</arg_value>`.

    If an earlier attempt had markup in the same argument, it is intended, and is only added to `faults`.
    """
    schema, arguments = context.constraints.schemas.get(call.name), decode_well_formed_json(call.arguments)
    missing_keys = [key for key in schema.root_node.properties if key not in arguments] if schema else []
    ambiguities = tuple(
        f"{call.name} {key} swallowed"
        for key, value in arguments.items()
        if isinstance(value, str) and context.registry.has_markup_in_value(value, missing_keys)
    )
    if any(ambiguity not in context.ambiguities for ambiguity in ambiguities):
        detail = f"{call.name}: a value may have swallowed markup"
        return OutputError(kind="marker-in-value", detail=detail, ambiguities=ambiguities)
    if ambiguities:
        faults.append(
            Fault("marker-in-value", "reported", f"{call.name}: markup in a value was taken as data")
        )
    return None


def _parse_reasoning(detector: FormatDetector, response: ChatDelta) -> TextParser | None:
    """Return a parser for the reasoning if it ends with a tool call, as when its end marker is missing."""
    registry = detector.context.registry
    if response.content.strip() or response.calls or not registry.find_marker_prefix(response.reasoning):
        return None
    parser = detector.parse_text(registry.strip_stop_token(response.reasoning), in_reasoning=True)
    return parser if parser.has_call or parser.error else None


def _parse_content(detector: FormatDetector, response: ChatDelta, faults: list[Fault]) -> TextParser:
    """Return a parser for the content, without draft calls or the leftover markup of parsed calls."""
    text, constraints = response.content, detector.context.constraints
    expects_only_content = bool(response.reasoning) or constraints.request.thinking.enabled is False
    in_reasoning = False if expects_only_content else None
    if detector.truncated and detector.context.starts_in_reasoning and not expects_only_content:
        in_reasoning = not detector.context.registry.has_reasoning_marker(text) or None
    parser = detector.parse_text(text, in_reasoning=in_reasoning)
    if expects_only_content and parser.has_call and parser.text_syntax.is_reasoning_start_missing(text):
        # The model reasoned anyway, or the endpoint ended the reasoning early, so the call may be a draft.
        in_reasoning = None
        parser = detector.parse_text(text, in_reasoning=None)
    elif detector.truncated and not (expects_only_content or parser.has_reasoning or parser.is_complete):
        parser.withhold_possible_drafts()
    marker = detector.context.registry.find_marker_prefix(text)
    has_leftover_markup = response.calls and isinstance(parser.error, HeaderError) and not parser.has_call
    # Markers that name no tool are what the endpoint's parser left of the calls that it returned.
    if (
        has_leftover_markup
        and marker
        and not any(name in text[marker.start() :] for name in constraints.tools)
    ):
        faults.append(
            Fault("marker-leak", "dropped", "the content had leftover markup of the parsed tool calls")
        )
        return detector.parse_text(text[: marker.start()].rstrip(), in_reasoning=in_reasoning)
    return parser
