"""One chat-mode request to the endpoint, and the evaluation of its response."""

from dataclasses import dataclass
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from turnwright.turn.attempt import Attempt, TurnState
from turnwright.turn.chat.deltas import (
    FILTER_REASONS,
    REPETITION_REASON,
    TRUNCATION_REASONS,
    ResponseAccumulator,
    estimate_prompt_tokens,
    estimate_tokens,
    is_lost_call_reason,
)
from turnwright.turn.chat.text_emitter import TextEmitter
from turnwright.turn.chat.text_parser import ValidationContext
from turnwright.turn.chat.text_streamer import TextStreamer
from turnwright.turn.chat.validation import MISSING_CALL, ValidatedResponse, validate_response
from turnwright.turn.repetition import BLOCK_TOKENS, REPETITION, RepetitionDetector
from turnwright.turn.result import EMPTY_OUTPUT, AttemptResult, FinishReason, OutputError, SingleRetry
from turnwright.turn.stalls import LEAD_IN, is_lead_in
from turnwright.types.errors import EngineError
from turnwright.types.events import CallStart, ChatDelta, Event, Fault, Finish, TurnFailure, Usage
from turnwright.types.request import Request

# "broke off" is an interrupted stream, and "unparsed" an error from the endpoint's own tool call parser.
# Captures store these values.
StreamEndReason = Literal["ended", "broke off", "unparsed"]

NOTE_PREFIX = "[Your last reply to this was discarded"
STREAM_INTERRUPTED = OutputError(
    kind="engine-failure", detail="the endpoint's stream ended without a finish reason"
)
_ENDPOINT_PARSE_ERROR = OutputError(kind="lost-call", detail="the endpoint could not parse the model's call")
# After this, the check for a tool-call loop runs whenever the response has grown by half: linear total work.
_FIRST_LOOP_CHECK_CHARS = 256
# A model that reasons may omit the reasoning from a shorter response, such as a title.
_MIN_UNREASONED_CHARS = 1000
_SINGLE_RETRIES: dict[str, SingleRetry] = {
    EMPTY_OUTPUT.kind: "stall",
    LEAD_IN.kind: "stall",
    REPETITION.kind: "repetition",
}


class EndpointRequest(Struct, frozen=True):
    """A request for the endpoint. `note` is appended to its last message."""

    request: Request
    note: str = ""


class Candidate(Struct, frozen=True):
    """One attempt's response. Its tool calls are delivered only together with its own text."""

    emitter: TextEmitter
    response: ValidatedResponse


@dataclass(slots=True)
class RetryHistory:
    """What the failed attempts of a chat-mode turn leave for the later ones."""

    call_error: OutputError | None = None  # if set, an attempt must make a tool call, or decline with content
    partial: Candidate | None = None  # the last response that had valid tool calls before an invalid one
    fallback: Candidate | None = None  # a well-formed response, delivered unless a retry replaces it

    @property
    def has_text_fallback(self) -> bool:
        """Whether the fallback resembled or announced a tool call. Only a tool call may replace it."""
        return self.fallback is not None and not self.fallback.response.calls


class ChatAttempt(Attempt[StreamEndReason]):
    """An attempt whose output is a chat endpoint's response.

    Unless the client `streams`, nothing is emitted before the turn has chosen the response to deliver.
    """

    upstream_name = "endpoint"
    # An endpoint sends its usage after the finish reason, and some then leave the stream open.
    wind_down_timeout = 5.0

    def __init__(
        self,
        state: TurnState,
        context: ValidationContext,
        history: RetryHistory,
        request: EndpointRequest,
        *,
        streams: bool,
    ) -> None:
        super().__init__()
        self.context, self.request = context, request
        self._events, self._faults, self._history = state.events, state.faults, history
        self._retry_policy, options = state.retry_policy, request.request
        may_think = options.thinking.enabled is not False and not options.stop
        self._streamer = TextStreamer(
            context, may_start_in_reasoning=may_think and (context.starts_in_reasoning or not streams)
        )
        # After an invalid tool call, only the response's end shows whether it replaces the earlier one.
        is_buffered = not streams or history.call_error is not None
        self.emitter = TextEmitter(state.events, self._streamer, is_buffered=is_buffered)
        self._candidate: Candidate | None = None
        self._detector = None if options.ignore_eos else RepetitionDetector()
        self._block: list[str] = []  # the texts of the deltas since the last check for repetition
        self._checked_chars = 0
        self._next_loop_check = _FIRST_LOOP_CHECK_CHARS
        self._wants_tokens = True
        self._stop_string: str | None = None
        self.received = ResponseAccumulator()
        self.has_response_ended = False  # set by the caller, once the endpoint has reported the end
        self.ending: StreamEndReason | None = None  # None if the request was cancelled or rejected
        self.error: OutputError | None = None
        self.is_fallback_candidate = False  # the response is well-formed apart from `error`
        self.started_in_reasoning: bool | None = None  # None if the response does not show it

    @property
    def wants_tokens(self) -> bool:
        return self._wants_tokens

    @property
    def winding_down(self) -> bool:
        return self.has_response_ended

    @property
    def sent_calls(self) -> list[CallStart]:
        """The tool calls that the client has received, with their ids."""
        return self._events.started_calls

    @property
    def is_usage_estimated(self) -> bool:
        return bool(self.received.character_count) and not self.received.usage

    @property
    def remaining_tokens(self) -> int | None:
        """The `max_tokens` of a retry, or None if the request has no limit."""
        max_tokens = self.request.request.max_tokens
        return max_tokens and max_tokens - self.get_usage().completion_tokens

    def feed(self, delta: ChatDelta) -> list[Event]:
        """Read `delta` and return the new events."""
        received = self.received
        delta = received.add(delta)
        self.emitter.feed(delta)
        if self._streamer.is_complete:
            self._wants_tokens = False
        elif self._detector and self._wants_tokens and self._has_repetition(delta, self._detector):
            received.add(ChatDelta(finish_reason=REPETITION_REASON))
            self._wants_tokens = False
        elif (
            self._wants_tokens
            and received.character_count >= self._next_loop_check
            and self.context.constraints.tools
        ):
            self._next_loop_check = received.character_count * 3 // 2
            self._wants_tokens = not self._has_tool_call_loop()
        return self._events.take_events()

    def report_fault(self, fault: Fault) -> None:
        self._faults.add_once(fault.kind, fault.action, fault.detail)

    def end(self, finish: StreamEndReason | None) -> AttemptResult:
        self.ending = ending = "ended" if finish is None and self.has_response_ended else finish
        response = self.received.build_response()
        if response.finish_reason == REPETITION_REASON:
            self.ending = ending = "ended"
        elif ending == "ended" and is_lost_call_reason(response.finish_reason):
            ending = "unparsed"
        # Some endpoints report "tool_calls" for a response that reached `max_tokens`.
        is_at_limit = response.usage and response.usage.completion_tokens == self.request.request.max_tokens
        truncated = bool(ending != "ended" or is_at_limit or response.finish_reason in TRUNCATION_REASONS)
        validated = validate_response(
            self.context,
            response,
            self.received.content_before_calls,
            self._streamer.parser,
            truncated=truncated,
        )
        self._candidate = candidate = Candidate(self.emitter, validated)
        self.started_in_reasoning = self._infer_reasoning_start(response, validated, truncated)
        if response.finish_reason in FILTER_REASONS:
            self._faults.add("truncation", "reported", "the endpoint's content filter truncated the response")
        elif ending == "ended" and not (response.finish_reason or truncated):
            self._faults.add(
                "truncation", "reported", "the response has no finish reason, and may be partial"
            )
        if response.finish_reason == REPETITION_REASON and not validated.is_complete:
            return self._build_error_result(REPETITION, candidate)
        error = self._find_error(validated, ending)
        if error and truncated and ending == "ended" and validated.reason == "length":
            # The limit would truncate a retry too, and may itself have caused the error.
            self._faults.add(error.kind, "withheld", error.detail)
            error = None
        if not (error or truncated) and response.finish_reason and self._is_unanswered_lead_in(validated):
            error = LEAD_IN
        if error:
            return self._build_error_result(error, candidate)
        if (
            self._history.fallback
            and validated.reason == "length"
            and not (validated.calls or self._history.partial)
        ):
            return AttemptResult(self.deliver_candidate(self._history.fallback))
        self.deliver_candidate(candidate if validated.calls else self._history.partial or candidate)
        return AttemptResult(validated.reason)

    def fail(self, error: EngineError) -> AttemptResult:
        return self.abort(TurnFailure.from_engine_error(error))

    def abort(self, failure: TurnFailure) -> AttemptResult:
        """Return `failure`, unless this is a retry that an earlier response or another retry can replace."""
        history, status = self._history, failure.endpoint.status if failure.endpoint else None
        is_continuation_rejected = bool(self.emitter.continued_content) and status in (400, 422, 500)
        if not (history.call_error and (history.fallback or is_continuation_rejected)):
            return AttemptResult(failure)
        self.error = history.call_error
        return replace(self._describe_error(self.error), is_retryable=is_continuation_rejected)

    def deliver_valid_output(self, *, truncated: bool) -> FinishReason:
        candidate = self._history.partial or self._candidate
        calls = candidate.response.calls if candidate else []
        if candidate:
            self._send_candidate(candidate)
        if self.error is REPETITION:
            self._events.discard_repetition()
        return "length" if truncated else "tool_calls" if calls else "stop"

    def deliver_candidate(self, candidate: Candidate) -> FinishReason:
        """Emit the part of `candidate` that the client has not received, and report its faults."""
        response = candidate.response
        self._faults.extend(response.faults)
        self._send_candidate(candidate)
        self._stop_string = response.stop_string
        return response.reason

    def get_usage(self) -> Usage:
        if not self.is_usage_estimated:
            return self.received.usage or Usage(0, 0)
        prompt_tokens = estimate_prompt_tokens(self.context.constraints.request)
        return Usage(prompt_tokens, estimate_tokens(self.received.character_count))

    def list_faults(self) -> tuple[Fault, ...]:
        return self._faults.build_faults()

    def complete_finish(self, finish: Finish) -> Finish:
        return replace(finish, stop_string=self._stop_string)

    def _send_candidate(self, candidate: Candidate) -> None:
        candidate.emitter.finish(candidate.response)
        for call in candidate.response.calls:
            self._events.send_tool_call(call.name, call.arguments)

    def _has_repetition(self, delta: ChatDelta, detector: RepetitionDetector) -> bool:
        """Add `delta` to the current block, and return whether that completes a periodic window.

        A delta counts as at least one token, and a long one as `estimate_tokens` of its length.
        """
        block, character_count = self._block, self.received.character_count
        if delta.calls:
            block.append("".join(call.name + call.arguments for call in delta.calls))
        elif text := delta.reasoning + delta.content:
            block.append(text)
        token_count = max(len(block), estimate_tokens(character_count - self._checked_chars))
        if token_count < BLOCK_TOKENS or delta.finish_reason:
            return False
        self._block, self._checked_chars = [], character_count
        is_structured = delta.content and self.request.request.response_format
        in_data = bool(delta.calls or is_structured) or self._streamer.has_call_marker
        return detector.add_text("".join(block), token_count, in_data=in_data)

    def _infer_reasoning_start(
        self, response: ChatDelta, validated: ValidatedResponse, truncated: bool
    ) -> bool | None:
        """Return whether `response` shows that its content started inside the reasoning, or None."""
        if response.reasoning:
            return False
        if truncated or self.request.request.thinking.enabled is False:
            return None
        if self.context.registry.primary.is_reasoning_start_missing(response.content):
            return True if validated.inline_reasoning or not validated.calls else None
        return False if validated.inline_reasoning or len(response.content) >= _MIN_UNREASONED_CHARS else None

    def _is_unanswered_lead_in(self, validated: ValidatedResponse) -> bool:
        return (
            not (validated.calls or validated.is_complete or self._history.call_error)
            and is_lead_in(validated.content, self.context.constraints)
            and self._retry_policy.can_retry_once("stall")
            and (self.remaining_tokens is None or self.remaining_tokens > 0)
        )

    def _has_tool_call_loop(self) -> bool:
        """Return whether the model is repeating tool calls.

        Parsing stops at an invalid call, so later calls are counted by their start markers.
        """
        response = self.received.build_response()
        marker = self.context.registry.find_marker_prefix(text := response.content or response.reasoning)
        if not (marker or response.calls):
            return False
        validated = validate_response(
            self.context, response, self.received.content_before_calls, truncated=True
        )
        call_count = len(response.calls) + (text.count(marker[0]) if marker else 0)
        has_stopped_parsing = bool(validated.error) or any(
            fault.action == "dropped" for fault in validated.faults
        )
        return validated.is_complete or (call_count > self.context.settings.max_calls and has_stopped_parsing)

    def _find_error(self, validated: ValidatedResponse, ending: StreamEndReason | None) -> OutputError | None:
        """Return why `validated` cannot be delivered, given its `ending` and the earlier attempts."""
        history, is_continuation = self._history, bool(self.emitter.continued_content)
        # The tool calls of a response with other content do not belong to the content that was streamed.
        is_rejected = self.emitter.has_diverged(validated)
        # A small model may copy the retry note into an argument.
        is_rejected |= bool(self.request.note) and any(
            NOTE_PREFIX in call.arguments for call in validated.calls
        )
        if is_rejected:
            validated.calls.clear()
        if validated.is_complete and (validated.calls or not history.call_error):
            return None
        if ending in ("broke off", "unparsed"):
            return STREAM_INTERRUPTED if ending == "broke off" else _ENDPOINT_PARSE_ERROR
        if is_rejected:
            return history.call_error or MISSING_CALL
        may_decline = not (is_continuation or history.partial or history.has_text_fallback)
        has_declined = may_decline and validated.content.strip() and not validated.error
        if history.call_error and not (validated.calls or has_declined or validated.reason == "length"):
            return history.call_error if validated.error in (None, EMPTY_OUTPUT) else validated.error
        return validated.error

    def _build_error_result(self, error: OutputError, candidate: Candidate) -> AttemptResult:
        """Record `error` for the later attempts, and return the result that describes it."""
        history, events, validated = self._history, self._events, candidate.response
        is_own_error = error is validated.error or (error is LEAD_IN and not history.call_error)
        self.error, self.is_fallback_candidate = error, error.is_well_formed and is_own_error
        if error in (STREAM_INTERRUPTED, REPETITION):
            if error is STREAM_INTERRUPTED or self.emitter.has_diverged(validated):
                validated.calls.clear()
        elif error is not EMPTY_OUTPUT and error.kind != "response-format":
            history.call_error, history.partial = error, candidate if validated.calls else history.partial
        self._faults.extend(fault for fault in validated.faults if fault.action == "dropped")
        # A retry can add a tool call to the content that was sent, but cannot replace that content.
        has_response_format = self.context.constraints.request.response_format is not None
        is_retryable = not events.content.is_started or bool(history.call_error and not has_response_format)
        if error is REPETITION:
            is_retryable &= not (validated.content.strip() or self.received.has_calls or validated.calls)
        elif error is STREAM_INTERRUPTED:
            # An endpoint cannot continue the reasoning that was streamed.
            is_retryable &= bool(history.call_error) or not events.reasoning.is_started
        elif error is EMPTY_OUTPUT:
            # Without tools or reasoning, the endpoint cannot have lost any output.
            is_retryable &= bool(self.context.constraints.tools or validated.reasoning or validated.faults)
        has_repeated_text = history.has_text_fallback and not validated.error
        return replace(self._describe_error(error), is_retryable=is_retryable and not has_repeated_text)

    def _describe_error(self, error: OutputError) -> AttemptResult:
        """Return a result for `error` that is not retryable."""
        history = self._history
        has_valid_calls = history.partial is not None and error is not STREAM_INTERRUPTED
        generated_tokens, remaining_tokens = self.get_usage().completion_tokens, self.remaining_tokens
        return AttemptResult(
            error,
            is_out_of_tokens=remaining_tokens is not None and remaining_tokens < 1,
            single_retry=_SINGLE_RETRIES.get(error.kind),
            discarded_tokens=generated_tokens,
            has_fallback=history.fallback is not None,
            has_valid_calls=has_valid_calls,
            failure=_build_failure(error),
            omitted_tokens=0 if has_valid_calls else generated_tokens,
        )


def _build_failure(error: OutputError) -> TurnFailure | None:
    """Return the turn's failure if no retry corrects `error`, or None if the output is usable."""
    if error is EMPTY_OUTPUT:
        return None
    if error is STREAM_INTERRUPTED:
        return TurnFailure("engine_unavailable", "The endpoint's stream ended without a finish reason.")
    is_format_error = error.kind == "response-format"
    return TurnFailure.from_invalid_output(
        "invalid_response_format" if is_format_error else "invalid_tool_call", error.detail
    )
