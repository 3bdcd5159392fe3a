"""One token-mode request to the engine, and the evaluation of its output."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from turnwright.grammar.spec import InReasoning
from turnwright.turn.attempt import Attempt
from turnwright.turn.output_processor import AbortSignal, ArgumentsError, HeaderError, RequiredToolCall
from turnwright.turn.repetition import REPETITION, find_periodic_suffix
from turnwright.turn.result import EMPTY_OUTPUT, AttemptResult, FinishReason, ForcedRetry, OutputError
from turnwright.turn.stalls import LEAD_IN, is_lead_in
from turnwright.turn.token.context import TokenTurnContext
from turnwright.turn.token.reader import ReaderPhase, TokenReader
from turnwright.turn.token.resume import ResumePlan, ResumePlanner, TokenOffsetMap, TruncatedOutput
from turnwright.types.errors import EngineError, EngineErrorKind
from turnwright.types.events import Event, Fault, Finish, TurnFailure, Usage
from turnwright.types.generation import EngineFinish, GenerationRequest, TokenLogprob

# Engines report cache hits last, so the request stays open for this many tokens after the output ends.
_MAX_UNREAD_TOKENS = 8
# No resume can correct these, because the client has already received the invalid part.
_FATAL_ERRORS = {
    AbortSignal.QUOTED_AFTER_SENDING: OutputError(
        kind="phantom-call", detail="a partly streamed tool call was only a quotation"
    ),
    AbortSignal.CALL_SENT_AS_TEXT: OutputError(
        kind="brittle-parse", detail="a malformed tool call was sent as content before another call"
    ),
}


class Resume(Struct, frozen=True):
    """A resume's plan, and the prefix of the output that it keeps."""

    plan: ResumePlan
    kept: TruncatedOutput


class FallbackOutput(Struct, frozen=True):
    """Well-formed output that a resume discarded. It is restored if no tool call replaces it."""

    reader: TokenReader
    call_count: int
    sent_content: str


class TokenAttempt(Attempt[EngineFinish]):
    """An attempt whose output is read by `reader`. `resume` is the resume that started it, if any."""

    __slots__ = (
        "_context",
        "ending",
        "fallback",
        "next_resume",
        "reader",
        "received_ids",
        "request",
        "resume",
    )

    upstream_name = "engine"
    wind_down_timeout = 1.0

    request: GenerationRequest  # set unless there is an `early_result`
    next_resume: Resume  # set if the result is retryable

    def __init__(
        self,
        context: TokenTurnContext,
        reader: TokenReader,
        resume: Resume | None = None,
        fallback: FallbackOutput | None = None,
    ) -> None:
        super().__init__()
        self._context, self.reader, self.resume, self.fallback = context, reader, resume, fallback
        # After an engine failure, the next attempt continues with the same reader.
        self.received_ids: list[int] = []
        reader.received_ids = self.received_ids
        self.ending: Literal["stop", "length"] | EngineErrorKind | None = None  # None if it was cancelled

    @property
    def wants_tokens(self) -> bool:
        return self.reader.unread_tokens <= _MAX_UNREAD_TOKENS

    @property
    def winding_down(self) -> bool:
        return self.reader.winding_down

    @property
    def needs_engine(self) -> bool:
        return self.reader.phase is ReaderPhase.GENERATING

    def set_request(self, request: GenerationRequest) -> None:
        self.request, self.has_grammar = request, request.rule is not None
        self.reader.set_max_tokens(request.max_tokens)

    def feed(self, ids: Sequence[int], logprobs: Sequence[TokenLogprob] | None = None) -> list[Event]:
        """Read `ids` and return the new events."""
        return self.reader.feed(ids, logprobs)

    def end(self, finish: EngineFinish | None) -> AttemptResult:
        reader, output = self.reader, self.reader.output
        is_stopped_by_client = reader.final_stop_id in self._context.stop_conditions.client_stop_ids
        if finish and self.wants_tokens:
            self.ending = finish.reason
            self._record_engine_usage(finish)
            has_ended = reader.phase is ReaderPhase.STOPPED or reader.unread_tokens or is_stopped_by_client
            if finish.reason == "stop" and not (has_ended or output.abort_reason):
                reader.end_output(None)
        reason = output.abort_reason
        if reason is AbortSignal.INVALID_TOKEN_ID:
            message = "The engine returned a token id outside this model's vocabulary."
            return AttemptResult(TurnFailure("engine_error", message))
        if isinstance(reason, AbortSignal) and (error := _FATAL_ERRORS.get(reason)):
            return AttemptResult(
                error, failure=TurnFailure.from_invalid_output("invalid_tool_call", error.detail)
            )
        if is_stopped_by_client:
            return AttemptResult(self._end_at_client_stop_id())
        if reader.phase is not ReaderPhase.STOPPED and not reason:
            reader.parser.finish(cut=True)
            if reader.has_repetition:
                return self._evaluate_repetition()
            return AttemptResult(output.close(truncated=output.stop_string is None))
        if output.required_call and reason in (None, AbortSignal.CONTENT_INSTEAD_OF_CALL):
            # The model did not generate the call, so the output that preceded the resume was intended.
            if self.resume and self._can_restore_fallback():
                return self._build_error_result(self.resume.plan, reader.build_offset_map())
            self.fallback = None
        elif self.resume and self._is_still_invalid(self.resume.plan) and self._can_restore_fallback():
            return self._build_error_result(self.resume.plan, reader.build_offset_map())
        return self.evaluate_output()

    def fail(self, error: EngineError) -> AttemptResult:
        self.record_engine_error(error)
        output = self.reader.output
        is_incomplete = output.required_call or output.structured_content
        has_timed_out = self.is_resume and error.error_kind == "timeout" and is_incomplete
        if self.resume and (has_timed_out or self._can_restore_fallback()):
            self.reader.parser.finish(cut=True)
            return self._build_error_result(self.resume.plan, self.reader.build_offset_map())
        return AttemptResult(TurnFailure.from_engine_error(error))

    def record_engine_error(self, error: EngineError) -> None:
        self.ending, self.engine_failed = error.error_kind, True

    def evaluate_output(self) -> AttemptResult:
        """Return the result for output that the model ended, or that was aborted."""
        output, last_plan = self.reader.output, self.resume.plan if self.resume else None
        if self._may_need_resume():
            offset_map = self.reader.build_offset_map()
            sent_content = self._context.state.events.content.text
            if plan := self.create_planner(offset_map).plan_resume(last_plan, sent_content):
                return self._build_retryable_result(plan, offset_map)
        if plan := self._plan_for_stall():
            return self._build_retryable_result(plan, self.reader.build_offset_map())
        if last_plan and last_plan.required_call and not output.has_call_from(last_plan.required_call.start):
            detail = "the model did not generate the call again"
            self._context.state.faults.add(last_plan.kind, "withheld", detail)
        return AttemptResult(output.close(truncated=False))

    def create_planner(self, offset_map: TokenOffsetMap) -> ResumePlanner:
        context, reader = self._context, self.reader
        return ResumePlanner(
            context.config.compiled,
            context.constraints,
            reader.parser.channels,
            reader.output,
            offset_map.text,
        )

    def find_unenforced_call(self) -> RequiredToolCall | None:
        """Return the missing tool call that `tool_choice` requires, if no grammar enforces it."""
        context = self._context
        is_missing = context.constraints.requires_tool_call and not self.reader.output.calls
        return (
            RequiredToolCall()
            if is_missing and context.config.engine and not context.decoding.enabled
            else None
        )

    def deliver_valid_output(self, *, truncated: bool) -> FinishReason:
        reason = self.reader.output.close(truncated=truncated)
        if self.reader.has_repetition:
            self._context.state.events.discard_repetition()
        return reason

    def get_usage(self) -> Usage:
        return Usage(self._context.prompt.billed_tokens if self.is_first else 0, len(self.received_ids))

    def list_faults(self) -> tuple[Fault, ...]:
        return self._context.state.faults.build_faults(
            self._context.usage.generated_tokens - 1,
            lambda offset: self.reader.build_offset_map().count_tokens_from(offset),
        )

    def complete_finish(self, finish: Finish) -> Finish:
        """Return `finish` with the exact usage, which omits unread tokens, and the token-mode fields."""
        context, reader, counter = self._context, self.reader, self._context.usage
        remaining_context = context.stop_conditions.remaining_context
        finish = replace(
            finish,
            usage=Usage(
                counter.prompt_tokens,
                counter.generated_tokens,
                counter.cached_tokens,
                counter.reasoning_tokens,
            ),
            stop_string=None if finish.failure else reader.output.stop_string,
            filled_context=finish.reason == "length"
            and counter.generated_tokens >= remaining_context != context.prompt.request.max_tokens,
        )
        if not context.trace:
            return finish
        ids = reader.ids if reader.final_stop_id is None else [*reader.ids, reader.final_stop_id]
        token_bytes = context.config.compiled.detokenizer.vocabulary.token_bytes
        return context.trace.add_to_finish(finish, ids, reader.injected_indices, token_bytes)

    def _record_engine_usage(self, finish: EngineFinish) -> None:
        """Record the engine's cache hits, and its count of a prompt with images, which we only estimate."""
        prompt, usage = self._context.prompt, self._context.usage
        if prompt.images and finish.prompt_tokens:
            usage.prompt_tokens = finish.prompt_tokens - self.request.kept.count - prompt.unbilled_tokens
        # A resume's cache hits come from an earlier attempt, so they are no saving for the client.
        if self.is_first or usage.generated_tokens == len(self.received_ids):
            usage.cached_tokens = min(finish.cached_tokens, usage.prompt_tokens)

    def _end_at_client_stop_id(self) -> FinishReason:
        """Close the output as truncated, without repairs, because the model has not ended its turn."""
        output = self.reader.output
        self.reader.parser.finish(cut=True)
        output.close(truncated=True)
        content = output.structured_content
        is_incomplete = self._context.constraints.requires_tool_call or (
            content and content.find_format_error()
        )
        if (
            output.partial_call
            or isinstance(output.abort_reason, HeaderError)
            or (is_incomplete and not output.calls)
        ):
            return "length"
        return "tool_calls" if output.calls else "stop"

    def _evaluate_repetition(self) -> AttemptResult:
        """Return the result for output that ends in a loop. It is retryable only inside the reasoning."""
        reader, output, channels = self.reader, self.reader.output, self.reader.parser.channels
        output.stop_repeated_calls()
        if output.abort_reason is AbortSignal.COMPLETE:
            return AttemptResult(output.close(truncated=False))
        offset_map, suffix = reader.build_offset_map(), find_periodic_suffix(reader.ids)
        assert suffix
        offset = offset_map.get_offset(suffix.start)
        plan = ResumePlan(
            kind=REPETITION.kind,
            detail=REPETITION.detail,
            offset=offset,
            position=InReasoning() if offset >= (channels.reasoning_start or 0) else None,
            single_retry="repetition",
        )
        result = self._build_retryable_result(plan, offset_map)
        return replace(
            result,
            is_retryable=channels.in_reasoning and not (output.has_content or output.calls),
            # The fault that withholds a partial tool call counts its tokens.
            discarded_tokens=0 if output.partial_call else result.discarded_tokens,
        )

    def _plan_for_stall(self) -> ResumePlan | None:
        """Plan a resume with no injected text, if the turn ended after its reasoning or after a lead-in."""
        context, output, channels = self._context, self.reader.output, self.reader.parser.channels
        if output.calls or output.aborted or output.stop_string is not None or output.prefill.strip():
            return None
        error: OutputError
        offset, required_call = max(channels.content_start, channels.content_end), None
        if is_lead_in(context.state.events.content.text, context.constraints):
            # Only a tool call may be added, since the content may also be a complete response.
            error, required_call = LEAD_IN, RequiredToolCall(offset)
        elif (
            channels.reasoning_start is not None
            and channels.content_start > len(context.generation_prompt)
            and not (output.has_content or self.reader.injected_indices)
        ):
            error = EMPTY_OUTPUT
        else:
            return None
        has_tokens = context.usage.generated_tokens < context.stop_conditions.max_tokens
        if not (has_tokens and context.state.retry_policy.can_retry_once("stall")):
            return None
        return ResumePlan(
            kind=error.kind,
            detail=error.detail,
            offset=offset,
            position=None,
            required_call=required_call,
            single_retry="stall",
        )

    def _may_need_resume(self) -> bool:
        """Return False for clearly valid output, which avoids decoding all of it again for the planner."""
        output = self.reader.output
        if output.abort_reason or output.required_call:
            return output.abort_reason is not AbortSignal.COMPLETE
        is_constrained = output.structured_content or self._context.constraints.requires_tool_call
        return not (output.calls or (output.has_content and not is_constrained))

    def _is_still_invalid(self, plan: ResumePlan) -> bool:
        """Return whether the call that the resume `plan` produced is invalid, and has not been streamed."""
        output, error = self.reader.output, self.reader.output.abort_reason
        if not isinstance(error, ArgumentsError) or output.has_streamed_partial_call:
            return False
        return error.is_schema_mismatch or (plan.is_unconstrained and not error.ambiguities)

    def _can_restore_fallback(self) -> bool:
        """Return whether there is a fallback, and no tool call or content has been added since."""
        fallback = self.fallback
        return (
            fallback is not None
            and fallback.call_count == len(self.reader.output.calls)
            and fallback.sent_content == self._context.state.events.content.text
        )

    def _build_error_result(self, plan: ResumePlan, offset_map: TokenOffsetMap) -> AttemptResult:
        """Return a result that is not retryable, for the error that `plan` would correct."""
        output = self.reader.output
        failure, omitted_tokens = None, 0
        if plan.required_call:
            failure = TurnFailure.from_invalid_output("invalid_tool_call", plan.detail)
            omitted_tokens = offset_map.count_tokens_from(plan.required_call.start)
        elif output.structured_content:
            failure = TurnFailure.from_invalid_output("invalid_response_format", plan.detail)
            omitted_tokens = offset_map.count_tokens_from(plan.offset)
        return AttemptResult(
            OutputError(kind=plan.kind, detail=plan.detail, ambiguities=plan.ambiguities),
            has_fallback=self._can_restore_fallback(),
            has_valid_calls=bool(plan.required_call and output.calls)
            and not output.has_streamed_partial_call,
            failure=failure,
            omitted_tokens=omitted_tokens,
        )

    def _build_retryable_result(self, plan: ResumePlan, offset_map: TokenOffsetMap) -> AttemptResult:
        """Set `next_resume` from `plan`, and return the result that asks for it."""
        context, last = self._context, self.resume
        kept = last.kept if last and last.plan.offset == plan.offset else offset_map.truncate(plan.offset)
        self.next_resume = Resume(plan, kept)
        forced_retry: ForcedRetry | None = None
        if self.reader.output.abort_reason is AbortSignal.THINKING_OVER_BUDGET:
            forced_retry = "budget"
        elif plan.kind == "tool-choice" and self.find_unenforced_call():
            forced_retry = "required_call"
        return replace(
            self._build_error_result(plan, offset_map),
            is_retryable=True,
            is_out_of_tokens=context.usage.generated_tokens >= context.stop_conditions.max_tokens,
            forced_retry=forced_retry,
            single_retry=plan.single_retry,
            has_new_ambiguity=not self.reader.parser_context.ambiguities.issuperset(plan.ambiguities),
            discarded_tokens=offset_map.count_tokens_from(kept.offset),
        )
