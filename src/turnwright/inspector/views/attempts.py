"""A turn's attempts: each one's raw output, with its kept, injected and discarded tokens marked."""

from collections.abc import Iterator
from itertools import groupby

from msgspec import Struct

from turnwright.backends.backend import TurnSnapshot
from turnwright.captures.chat_turn import ChatTurnSnapshot
from turnwright.captures.token_turn import TokenTurnSnapshot
from turnwright.inspector.views.segments import Mark, Segment, decode_segments
from turnwright.types.events import Fault, Finish
from turnwright.types.prompt import count_common_prefix

_RETRY_ACTIONS = ("resumed", "forced")


class AttemptView(Struct, frozen=True, kw_only=True):
    output: list[Segment]
    end_reason: str | None  # as the engine reported it; None if the request was cancelled or is running
    max_tokens: int | None
    temperature: float | None
    seed: int | None
    generated_tokens: int | None
    kept_tokens: int = 0
    injected_tokens: int = 0
    discarded_tokens: int = 0
    has_grammar: bool = False
    retry_note: str = ""  # appended to the last message, in chat mode
    retry_cause: Fault | None = None  # why another attempt follows


def build_attempts(turn: TurnSnapshot, finish: Finish | None) -> list[AttemptView]:
    """Return a view of each attempt of `turn`. `finish` is None if it is running or was cancelled."""
    faults = finish.faults if finish else ()
    causes = [fault for fault in faults if fault.action in _RETRY_ACTIONS]
    # An attempt that continues without its grammar has no such fault, and the order is then unknown.
    retry_causes = dict(enumerate(causes)) if len(causes) == len(turn.attempts) - 1 else {}
    if isinstance(turn, ChatTurnSnapshot):
        return list(_iter_chat_attempts(turn, retry_causes))
    omitted = [fault.discarded_tokens for fault in faults if fault.action not in _RETRY_ACTIONS]
    return list(_iter_token_attempts(turn, retry_causes, max(omitted, default=0)))


def _iter_token_attempts(
    turn: TokenTurnSnapshot, retry_causes: dict[int, Fault], omitted_tokens: int
) -> Iterator[AttemptView]:
    """Yield the attempts' views. `omitted_tokens` at the end of the turn's output were not delivered."""
    model = turn.context.model
    for index, attempt in enumerate(turn.attempts):
        prefix = attempt.prefix_ids.tolist()
        ids = prefix + attempt.ids.tolist()
        if index + 1 < len(turn.attempts):
            following = turn.attempts[index + 1]
            cut = count_common_prefix(ids, following.prefix_ids.tolist())
            cut = min(cut, *set(following.injected_indices).difference(attempt.injected_indices), len(ids))
        else:
            cut = count_common_prefix(ids, turn.output_ids.tolist())
            if cut == turn.output_ids.count:
                cut = max(cut - omitted_tokens, 0)
            cut += cut == len(ids) - 1 and ids[cut] in model.stop_ids
        marks: list[Mark] = ["kept" if position < len(prefix) else "" for position in range(cut)]
        marks += ["discarded" for _ in range(cut, len(ids))]
        for position in attempt.injected_indices:
            if position < cut:
                marks[position] = "injected"
        runs = (
            (mark, [token_id for _, token_id in pairs])
            for mark, pairs in groupby(zip(marks, ids, strict=True), lambda pair: pair[0])
        )
        yield AttemptView(
            output=decode_segments(model.vocabulary, runs),
            end_reason=attempt.end_reason,
            max_tokens=attempt.max_tokens,
            temperature=attempt.sampling.temperature,
            seed=attempt.sampling.seed,
            generated_tokens=attempt.ids.count,
            kept_tokens=len(prefix) - len(attempt.injected_indices),
            injected_tokens=len(attempt.injected_indices),
            # As in a fault's count, a final stop token is not included.
            discarded_tokens=len(ids) - cut - (cut < len(ids) and ids[-1] in model.stop_ids),
            has_grammar=attempt.has_grammar,
            retry_cause=retry_causes.get(index),
        )


def _iter_chat_attempts(turn: ChatTurnSnapshot, retry_causes: dict[int, Fault]) -> Iterator[AttemptView]:
    for index, attempt in enumerate(turn.attempts):
        response, is_retried = attempt.response, index + 1 < len(turn.attempts)
        mark: Mark = "discarded" if is_retried else ""
        parts = [("reasoning", response.reasoning), ("content", response.content)]
        parts += [("tool call", f"{call.name} {call.arguments}") for call in response.calls]
        generated_tokens = response.usage.completion_tokens if response.usage else None
        yield AttemptView(
            output=[
                segment
                for label, text in parts
                if text
                for segment in (Segment(f"[{label}]", True, mark), Segment(f"\n{text}\n", mark=mark))
            ],
            end_reason=response.finish_reason or attempt.end_reason,
            max_tokens=attempt.options.max_tokens,
            temperature=attempt.options.sampling.temperature,
            seed=attempt.options.sampling.seed,
            generated_tokens=generated_tokens,
            discarded_tokens=(generated_tokens or 0) if is_retried else 0,
            retry_note=attempt.retry_note,
            retry_cause=retry_causes.get(index),
        )
