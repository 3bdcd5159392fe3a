"""Creates token-mode attempts: the kept and injected ids, the grammar and the engine request of each."""

from collections.abc import Iterable

from msgspec.structs import replace

from turnwright.grammar.spec import AtTurnStart, BeforeToolCall, InContent, InReasoning, Position
from turnwright.parser.listener import ParserContext
from turnwright.turn.attempt import TurnState
from turnwright.turn.constraints import RequestConstraints
from turnwright.turn.event_buffer import EventBuffer, FaultLog
from turnwright.turn.output_processor import AbortSignal, AmbiguitiesWithoutRetry
from turnwright.turn.result import AttemptResult, OutputError, SingleRetry
from turnwright.turn.retry import TOKEN_MODE_RULES, RetryPolicy
from turnwright.turn.stalls import LEAD_IN
from turnwright.turn.token.attempt import FallbackOutput, Resume, TokenAttempt
from turnwright.turn.token.context import (
    StopConditions,
    TokenTrace,
    TokenTurnConfig,
    TokenTurnContext,
    UsageCounter,
)
from turnwright.turn.token.engine_request import ConstrainedDecoding, GenerationRequestBuilder
from turnwright.turn.token.reader import ReaderPhase, TokenReader
from turnwright.types.errors import EngineError
from turnwright.types.grammar_ast import LiteralRule, Rule, SequenceRule, TokenRule
from turnwright.types.prompt import EncodedPrompt


class TokenAttemptFactory:
    """The `AttemptFactory` of the choice at `choice_index` in token mode."""

    __slots__ = ("_choice_index", "_context", "state")

    def __init__(
        self,
        config: TokenTurnConfig,
        prompt: EncodedPrompt,
        constraints: RequestConstraints,
        choice_index: int = 0,
    ) -> None:
        request, settings = prompt.request, config.settings
        self._choice_index = choice_index
        self.state = TurnState(
            settings,
            EventBuffer(request.thinking.hidden),
            FaultLog(),
            RetryPolicy(settings, TOKEN_MODE_RULES),
        )
        self._context = TokenTurnContext(
            state=self.state,
            config=config,
            prompt=prompt,
            constraints=constraints,
            generation_prompt=config.compiled.detokenizer.join_segments(prompt.opening),
            request_builder=GenerationRequestBuilder(prompt, config.stop_ids, choice_index),
            decoding=ConstrainedDecoding(config.compiled, constraints, settings, config.engine),
            stop_conditions=StopConditions(config, prompt),
            usage=UsageCounter(prompt.billed_tokens),
            trace=TokenTrace(request.top_logprobs is not None) if request.return_token_ids else None,
        )

    def create_first(self) -> TokenAttempt:
        """Return the first attempt. If required, it injects the reasoning's end or a tool call's start."""
        context, state = self._context, self.state
        parser_context = context.constraints.build_parser_context(context.config.compiled.start_marker_text)
        parser_context = parser_context._replace(repairs=state.settings.repair)
        if not state.retry_policy.can_retry:
            parser_context = parser_context._replace(ambiguities=AmbiguitiesWithoutRetry())
        attempt = TokenAttempt(context, self._create_reader(parser_context))
        self._report_request_faults()
        position, required_call = self._get_initial_position(attempt.reader), attempt.find_unenforced_call()
        if isinstance(position, InReasoning) and context.stop_conditions.thinking_budget == 0:
            context.stop_conditions.thinking_budget = None
            offset_map = attempt.reader.build_offset_map()
            plan = attempt.create_planner(offset_map).plan_reasoning_end("output-budget", "", at_end=True)
        elif required_call and isinstance(position, InContent):
            state.retry_policy.record_retry("required_call")
            offset_map = attempt.reader.build_offset_map()
            plan = attempt.create_planner(offset_map).plan_required_call("", after_content=not position.empty)
        else:
            attempt.reader.output.require_tool_call(required_call)
            return self._add_request(attempt, self._build_rule(position))
        return self._create_resume(attempt, Resume(plan, offset_map.truncate(plan.offset)), None)

    def create_retry(self, previous: TokenAttempt) -> TokenAttempt:
        output, fallback = previous.reader.output, previous.fallback
        if output.abort_reason is AbortSignal.THINKING_OVER_BUDGET:
            self._context.stop_conditions.thinking_budget = None
        elif previous.next_resume.plan.kind == LEAD_IN.kind or (
            isinstance(output.abort_reason, OutputError) and output.abort_reason.is_well_formed
        ):
            fallback = FallbackOutput(previous.reader, len(output.calls), self.state.events.content.text)
        attempt = self._create_resume(previous, previous.next_resume, fallback)
        if previous.reader.has_repetition:
            self.state.events.reasoning.discard_unreplayed()
        return attempt

    def create_fallback(self, previous: TokenAttempt) -> TokenAttempt:
        assert previous.fallback
        original = previous.fallback.reader
        # The ambiguity that caused the resume is now known, so this parse accepts it.
        parser_context = original.parser_context._replace(
            ambiguities=previous.reader.parser_context.ambiguities
        )
        reader = self._create_reader(parser_context, original.ids, original.injected_indices)
        attempt = TokenAttempt(self._context, reader)
        if original.phase is not ReaderPhase.STOPPED:
            return self._add_request(attempt, None)
        reader.end_output(None)
        reader.final_stop_id, attempt.has_grammar = original.final_stop_id, previous.has_grammar
        attempt.early_result = attempt.evaluate_output()
        return attempt

    def create_recovery(self, previous: TokenAttempt, error: EngineError) -> TokenAttempt:
        """Return an attempt that continues from the received tokens, without a grammar.

        The grammar may have caused `error`, so it stays disabled for the rest of the turn.
        """
        previous.record_engine_error(error)
        faults, output = self.state.faults, previous.reader.output
        attempt = TokenAttempt(self._context, previous.reader, previous.resume, previous.fallback)
        if error.error_kind == "overloaded" and not previous.received_ids:
            attempt.set_request(previous.request)  # the engine never started it, so it is sent unchanged
            return attempt
        if error.error_kind == "grammar":
            faults.add(
                "grammar-failure", "loosened", "the engine rejected the grammar; continuing without it"
            )
        elif previous.received_ids or previous.is_first:
            faults.add("engine-failure", "resumed", "the engine failed; continuing from the received tokens")
        self._context.decoding.disable()
        if previous.resume and previous.has_grammar and not previous.received_ids:
            # The resume is repeated, with its fallback prefix in place of the grammar.
            return self._create_resume(previous, previous.resume, previous.fallback)
        output.require_tool_call(output.required_call or attempt.find_unenforced_call())
        return self._add_request(attempt, None)

    def _report_request_faults(self) -> None:
        """Report the parts of the request that are ignored or missing."""
        request, engine, faults = self._context.prompt.request, self._context.config.engine, self.state.faults
        if not self._choice_index:
            faults.extend(request.omissions)
            if request.priority and engine and not engine.takes_priority:
                faults.add("ignored-field", "reported", "this engine does not support `priority`")
        last = next((message for message in reversed(request.messages) if message.role != "tool"), None)
        is_reasoning_visible = request.thinking.enabled and not request.thinking.hidden
        if (
            is_reasoning_visible
            and last
            and last.calls
            and not (last.reasoning or request.has_restored_reasoning)
        ):
            faults.add(
                "reasoning-replay", "reported", "the last assistant message with tool calls has no reasoning"
            )

    def _get_initial_position(self, reader: TokenReader) -> Position | None:
        """Return the grammar position after the prompt, or None in prefilled structured content."""
        channels, syntax = reader.parser.channels, self._context.config.compiled.syntax
        request = self._context.prompt.request
        if channels.in_reasoning:
            return InReasoning()
        if reader.output.prefill.strip():
            return None if request.response_format else InContent(empty=False)
        may_open = syntax.content is not None or (syntax.reasoning is not None and request.thinking.enabled)
        return AtTurnStart() if may_open and not channels.content_start else InContent(empty=True)

    def _create_reader(
        self,
        parser_context: ParserContext,
        kept_ids: Iterable[int] = (),
        injected_indices: Iterable[int] = (),
        *,
        has_fallback: bool = False,
    ) -> TokenReader:
        is_error_final = not (has_fallback or self.state.retry_policy.can_retry)
        return TokenReader(
            self._context, parser_context, kept_ids, injected_indices, is_error_final=is_error_final
        )

    def _create_resume(
        self, previous: TokenAttempt, resume: Resume, fallback: FallbackOutput | None
    ) -> TokenAttempt:
        """Return an attempt that parses the ids which `resume` keeps and injects, and continues from them."""
        plan, kept, detokenizer = resume.plan, resume.kept, self._context.config.compiled.detokenizer
        # If a grammar has just failed to produce a tool call, injecting its start marker is more reliable.
        skips_grammar = (
            previous.has_grammar and plan.fallback_prefix and isinstance(plan.position, BeforeToolCall)
        )
        rule = None if skips_grammar else self._build_rule(plan.position, plan.suppresses_calls)
        injected = kept.partial_token_text + plan.forced_prefix + ("" if rule else plan.fallback_prefix)
        if rule and injected and not plan.forced_prefix:
            # The grammar makes the engine generate the partial token again, with its usual tokenization.
            prefix_rules = (
                LiteralRule(segment) if isinstance(segment, str) else TokenRule(segment)
                for segment in detokenizer.split_segments(injected)
            )
            rule, injected = SequenceRule((*prefix_rules, rule)), ""
        ids = kept.ids + detokenizer.encode(injected)
        kept_indices = (index for index in previous.reader.injected_indices if index < len(kept.ids))
        reader = self._create_reader(
            _build_parser_context(previous.reader, resume, injected),
            ids,
            (*kept_indices, *range(len(kept.ids), len(ids))),
            has_fallback=fallback is not None,
        )
        attempt = TokenAttempt(self._context, reader, resume, fallback)
        required_call = plan.required_call
        if required_call and not rule:
            required_call = replace(required_call, min_length=0)
        reader.output.require_tool_call(required_call or attempt.find_unenforced_call())
        # Under a grammar, ambiguous output would be generated again unchanged unless the sampling varies.
        is_steered = bool(rule or plan.forced_prefix or plan.fallback_prefix) and not plan.ambiguities
        return self._add_request(
            attempt,
            rule,
            reseeds=bool(plan.single_retry) or not is_steered,
            suppresses_calls=plan.suppresses_calls and not rule,
            single_retry=plan.single_retry,
        )

    def _build_rule(self, position: Position | None, suppresses_calls: bool = False) -> Rule | None:
        """Return the grammar rule that starts at `position`, if any, and report its relaxed keywords."""
        grammar = self._context.decoding.build_grammar(position, suppresses_calls)
        for detail in grammar.relaxed_keywords if grammar else ():
            self.state.faults.add_once("grammar-failure", "loosened", detail)
        return grammar.rule if grammar else None

    def _add_request(
        self,
        attempt: TokenAttempt,
        rule: Rule | None,
        *,
        reseeds: bool = False,
        suppresses_calls: bool = False,
        single_retry: SingleRetry | None = None,
    ) -> TokenAttempt:
        """Set the engine request of `attempt`, or end it as truncated if no tokens remain. Return it."""
        context, config, reader = self._context, self._context.config, attempt.reader
        limits = context.stop_conditions
        max_tokens = min(
            limits.max_tokens - context.usage.generated_tokens, limits.remaining_context - len(reader.ids)
        )
        if max_tokens < 1:
            reader.parser.finish(cut=True)
            attempt.early_result = AttemptResult(reader.output.close(truncated=True))
            return attempt
        suppressed_ids: list[int] = []
        if suppresses_calls and config.engine and "logit_bias" not in config.engine.unsupported:
            suppressed_ids = config.compiled.detokenizer.encode(
                "".join(sorted(config.compiled.call_start_tokens))
            )
        if single_retry == "stall" and config.engine and "min_tokens" in config.engine.unsupported:
            single_retry = None
        retry_count = self.state.attempt_count if reseeds else 0
        attempt.set_request(
            context.request_builder.build_request(
                reader.ids, max_tokens, rule, retry_count, suppressed_ids, single_retry
            )
        )
        return attempt


def _build_parser_context(previous: TokenReader, resume: Resume, injected: str) -> ParserContext:
    """Return the parser context of `previous`, extended by what `resume` and its `injected` text confirm."""
    plan, kept, parser_context = resume.plan, resume.kept, previous.parser_context
    end = max(kept.offset, kept.offset - len(kept.partial_token_text) + len(injected))
    # After an unconstrained resume, only the new text shows whether a tool call at the offset is real.
    is_in_call = not plan.is_unconstrained
    confirmed_calls = [
        span
        for span in previous.parser.quoted_calls.confirmed_calls
        if span[0] < kept.offset + is_in_call and not plan.suppresses_calls
    ]
    if plan.required_call and is_in_call:
        confirmed_calls.append((plan.required_call.start, end))
    return parser_context._replace(
        confirmed_calls=tuple(confirmed_calls),
        injected_ends=(*parser_context.injected_ends, end - len(injected) + len(injected.rstrip())),
        ambiguities=parser_context.ambiguities.union(plan.ambiguities),
    )
