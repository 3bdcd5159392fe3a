"""The per-token path: counts the engine's tokens, checks the stop conditions and feeds the parser."""

from collections.abc import Iterable, Sequence
from enum import Enum, auto
from itertools import chain, repeat
from typing import cast

from turnwright.parser.detokenizer import IncrementalDetokenizer
from turnwright.parser.listener import ParserContext
from turnwright.parser.parser import OutputParser
from turnwright.parser.transitions import State
from turnwright.turn.output_processor import AbortSignal, OutputProcessor
from turnwright.turn.repetition import BLOCK_TOKENS, RepetitionDetector
from turnwright.turn.result import OutputError
from turnwright.turn.token.context import TokenTurnContext, decode_logprob
from turnwright.turn.token.resume import TokenOffsetMap
from turnwright.types.events import Event
from turnwright.types.generation import TokenLogprob


class ReaderPhase(Enum):
    GENERATING = auto()
    STOPPED = auto()  # the model has ended its turn, and the engine has not reported that yet
    RECORDING = auto()  # an invalid tool call cannot be retried, and further tokens only go into `token_ids`
    ABORTED = auto()  # the output has reached an error or a limit, and further tokens are not parsed


class TokenReader:
    """Parses the generation prompt and `kept_ids`, and then the tokens that the engine generates.

    `injected_indices` are the indices in `kept_ids` that a resume inserted. `is_error_final` means that an
    `OutputError` would end the turn.
    """

    __slots__ = (
        "_context", "_decoder", "_detector", "_detokenizer", "_events", "_faults", "_is_error_final",
        "_is_generating", "_next_check", "_stop_conditions", "_token_limit", "_token_texts", "_trace",
        "_unassigned_tokens", "_usage", "final_stop_id", "has_repetition", "ids", "injected_indices",
        "output", "parser", "parser_context", "phase", "received_ids", "unread_tokens", "winding_down",
    )  # fmt: skip

    def __init__(
        self,
        context: TokenTurnContext,
        parser_context: ParserContext,
        kept_ids: Iterable[int] = (),
        injected_indices: Iterable[int] = (),
        *,
        is_error_final: bool,
    ) -> None:
        state, compiled = context.state, context.config.compiled
        self._context, self.parser_context, self._is_error_final = context, parser_context, is_error_final
        self._events, self._faults, self._trace = state.events, state.faults, context.trace
        self._stop_conditions, self._usage = context.stop_conditions, context.usage
        self._detokenizer, self._token_texts = compiled.detokenizer, compiled.detokenizer.token_texts
        self._decoder = IncrementalDetokenizer(self._detokenizer)
        self._unassigned_tokens = 0  # read during reasoning, but not yet classified as reasoning or markup
        self.ids, self.injected_indices = list(kept_ids), list(injected_indices)
        self.received_ids: list[int] = []  # all that the engine returned for the current request
        self.final_stop_id: int | None = None  # the id that ended the output, unless it is in `ids`
        # The turn's generated token count at the request's `max_tokens`, and at the next `_check_limits`.
        self._token_limit = self._next_check = 0
        can_cancel = context.config.engine and not context.prompt.request.ignore_eos
        self._detector = RepetitionDetector() if can_cancel else None
        self.has_repetition = False
        self.unread_tokens = 0
        self._set_phase(ReaderPhase.GENERATING)

        self.output = OutputProcessor(
            context.constraints, state.settings, state.events, state.faults, parser_context.ambiguities
        )
        self.parser = OutputParser(compiled, parser_context, self.output)
        self.parser.feed_generation_prompt(context.generation_prompt)
        self.output.end_generation_prompt()
        if self.ids:
            ignored_ids = self._stop_conditions.ignored_ids
            self.parser.feed("".join(self._decoder.decode(id) for id in self.ids if id not in ignored_ids))
        self.output.end_replay()

    def set_max_tokens(self, max_tokens: int) -> None:
        """Limit the output to `max_tokens` further tokens."""
        self._token_limit = self._usage.generated_tokens + max_tokens
        self._schedule_check()

    def feed(self, ids: Sequence[int], logprobs: Sequence[TokenLogprob] | None = None) -> list[Event]:
        """Read `ids` and return the new events. The output does not depend on how the ids are chunked."""
        self.received_ids += ids
        if logprobs or self._trace:
            for token_id, logprob in zip(ids, chain(logprobs or (), repeat(None)), strict=False):
                self._read_token(token_id, logprob)
        elif ids and not self._read_plain_tokens(ids):
            self._read_by_bisection(ids)
        return self._events.take_events()

    def end_output(self, stop_id: int | None) -> None:
        """Finish parsing because the model ended its turn. `stop_id` may also be a marker, as in harmony."""
        self._set_phase(ReaderPhase.STOPPED)
        parser, output = self.parser, self.output
        reasoning_end = parser.channels.reasoning_end
        if stop_id is not None and stop_id in self._detokenizer.marker_ids:
            self._parse_token(stop_id)
        else:
            self.final_stop_id = stop_id
        # In a tool call or structured content, an incomplete character is left for a resume to regenerate.
        if not (output.partial_call or output.structured_content):
            parser.feed(self._decoder.flush())
        parser.finish(cut=False)
        if parser.channels.reasoning_end > reasoning_end:
            self._usage.reasoning_tokens += self._unassigned_tokens
        if not output.abort_reason:
            output.flush_stop_buffer()

    def build_offset_map(self) -> TokenOffsetMap:
        return TokenOffsetMap(
            self._detokenizer, self._context.generation_prompt, self.ids, self.injected_indices
        )

    def _read_plain_tokens(self, ids: Sequence[int]) -> bool:
        """Read `ids` as one text if none of them can change a state or reach a limit. Return whether so.

        This is the fast path, equivalent to `_read_token` for each id. It stays in one method because it
        runs for most tokens.
        """
        count, usage, in_reasoning = len(ids), self._usage, self.parser.channels.in_reasoning
        if not self._is_generating or usage.generated_tokens + count >= self._next_check:
            return False
        if self._faults.unindexed or self._decoder.pending:
            return False
        if count == 1:
            text = self._token_texts.get(ids[0])
        elif not in_reasoning and self.output.may_abort_in_text:
            return False  # the usage must stop at the exact token that aborts
        else:
            texts = [*map(self._token_texts.get, ids)]
            text = "".join(cast(list[str], texts)) if all(texts) else None
        if not text or not self._stop_conditions.all_stop_ids.isdisjoint(ids):
            return False
        if in_reasoning:
            budget = self._stop_conditions.thinking_budget
            if budget is not None and len(self.ids) + count >= budget:
                return False
        if not self.parser.feed_plain_text(text):
            return False
        self.ids += ids
        usage.generated_tokens += count
        if in_reasoning:
            usage.reasoning_tokens += self._unassigned_tokens + count
            self._unassigned_tokens = 0
        elif self.output.abort_reason:
            self._set_phase(ReaderPhase.ABORTED)
        return True

    def _read_by_bisection(self, ids: Sequence[int]) -> None:
        """Split `ids` recursively, so that only the tokens that are not plain are read individually."""
        if len(ids) == 1:
            return self._read_token(ids[0], None)
        middle = len(ids) // 2
        for half in (ids[:middle], ids[middle:]):
            if not self._read_plain_tokens(half):
                self._read_by_bisection(half)

    def _read_token(self, token_id: int, logprob: TokenLogprob | None) -> None:
        """Count one token, check it against the stop conditions, and parse its text."""
        if not self._is_generating:
            return self._record_or_skip_token(token_id, logprob)
        parser, output, usage, stops = self.parser, self.output, self._usage, self._stop_conditions
        if self._faults.unindexed:
            self._faults.set_token_index(usage.generated_tokens - 1)
        usage.generated_tokens += 1
        if self._trace:
            self._trace.record_logprob(len(self.ids), logprob)
        if token_id in stops.model_stop_ids:
            return self.end_output(token_id)
        if token_id in stops.client_stop_ids and len(self.ids) >= self._context.prompt.request.min_tokens:
            self.final_stop_id = token_id
            return self._set_phase(ReaderPhase.ABORTED)
        if not 0 <= token_id < self._context.config.id_limit:
            output.abort(AbortSignal.INVALID_TOKEN_ID)
        elif logprob and not self._trace and token_id not in self._detokenizer.marker_ids:
            self._events.add_logprob(decode_logprob(logprob, self._detokenizer.vocabulary.token_bytes))
        if parser.channels.in_reasoning:
            self._parse_reasoning_token(token_id)
        else:
            self._parse_token(token_id)
        if logprob and parser.is_idle and not self._decoder.pending:
            self._events.clear_logprobs()
        if usage.generated_tokens == self._next_check and self._check_limits():
            self._set_phase(ReaderPhase.ABORTED)
        elif output.abort_reason:
            is_final = self._is_error_final and isinstance(output.abort_reason, OutputError)
            self._set_phase(ReaderPhase.RECORDING if self._trace and is_final else ReaderPhase.ABORTED)

    def _check_limits(self) -> bool:
        """Return whether the token limit or a repetition ends the output. This runs once per block."""
        if self._usage.generated_tokens == self._token_limit:
            return True
        self._schedule_check()
        if self._detector and not self.output.aborted:
            parser, output = self.parser, self.output
            is_structured = output.structured_content and not parser.channels.in_reasoning
            in_data = bool(output.partial_call or is_structured or parser.state is State.SPECULATIVE)
            self.has_repetition = self._detector.add_ids(self.ids[-BLOCK_TOKENS:], in_data=in_data)
        return self.has_repetition

    def _schedule_check(self) -> None:
        self._next_check = min(self._usage.generated_tokens + BLOCK_TOKENS, self._token_limit)

    def _record_or_skip_token(self, token_id: int, logprob: TokenLogprob | None) -> None:
        """Handle a token that is not parsed. A failed sample is recorded through its stop token."""
        is_recording, stops = self.phase is ReaderPhase.RECORDING, self._stop_conditions
        if not (is_recording and self._trace and 0 <= token_id < self._context.config.id_limit):
            self.unread_tokens += 1
            return self._set_phase(ReaderPhase.ABORTED if is_recording else self.phase)
        self._usage.generated_tokens += 1
        self._trace.record_logprob(len(self.ids), logprob)
        self.ids.append(token_id)
        is_stop = token_id in stops.model_stop_ids or token_id in stops.client_stop_ids
        if is_stop or self._usage.generated_tokens == self._token_limit:
            self._set_phase(ReaderPhase.ABORTED)

    def _set_phase(self, phase: ReaderPhase) -> None:
        """Set `phase` and its two derived flags, which are stored because every token reads them."""
        self.phase, self._is_generating = phase, phase is ReaderPhase.GENERATING
        self.winding_down = phase in (ReaderPhase.STOPPED, ReaderPhase.ABORTED)

    def _parse_token(self, token_id: int) -> None:
        self.ids.append(token_id)
        if token_id not in self._stop_conditions.ignored_ids and (text := self._decoder.decode(token_id)):
            self.parser.feed(text)

    def _parse_reasoning_token(self, token_id: int) -> None:
        """Parse a token that arrived during reasoning, count it, and check the thinking budget."""
        parser, reasoning_end = self.parser, self.parser.channels.reasoning_end
        self._unassigned_tokens += parser.quoted_calls.think_close is None
        self._parse_token(token_id)
        if parser.channels.reasoning_end > reasoning_end:
            self._usage.reasoning_tokens += self._unassigned_tokens
            self._unassigned_tokens = 0
        budget = self._stop_conditions.thinking_budget
        is_over_budget = budget is not None and len(self.ids) >= budget
        if (
            is_over_budget
            and parser.channels.in_reasoning
            and not (parser.in_markup or self._decoder.pending)
        ):
            self.output.abort(AbortSignal.THINKING_OVER_BUDGET)
