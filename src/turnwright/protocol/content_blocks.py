"""Grouping of a turn's events into content blocks, for streaming and non-streaming responses."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from turnwright.protocol.api_error import ApiError
from turnwright.types.events import (
    CallArguments,
    CallEnd,
    CallStart,
    Content,
    DecodedLogprob,
    Event,
    Finish,
    Logprobs,
    Reasoning,
)

BlockKind = Literal["reasoning", "content", "call"]
_INVALID_OUTPUT_CODES = ("invalid_tool_call", "invalid_response_format")


@dataclass(slots=True)
class ContentBlock:
    kind: BlockKind
    index: int  # its index among the turn's blocks
    call_id: str = ""
    name: str = ""
    fragments: list[str] = field(default_factory=list)
    logprobs: list[DecodedLogprob] = field(default_factory=list)
    is_truncated: bool = False  # a tool call without its `CallEnd`: must never be sent as complete

    @property
    def text(self) -> str:
        return "".join(self.fragments)


class ContentBlockBuilder:
    """An incremental builder of content blocks. Stream writers override the `on_*` hooks to return SSE
    events.
    """

    def __init__(self) -> None:
        self.blocks: list[ContentBlock] = []
        self.open: ContentBlock | None = None

    def feed(self, events: Iterable[Event]) -> bytes:
        frames = []
        for event in events:
            if type(event) is Content:
                frames.append(self._append_text("content", event.text))
            elif type(event) is Reasoning:
                frames.append(self._append_text("reasoning", event.text))
            elif type(event) is CallArguments:
                frames.append(self._append_text("call", event.text))
            elif type(event) is CallStart:
                frames.append(
                    self._open_block(
                        ContentBlock("call", len(self.blocks), event.id, event.name, is_truncated=True)
                    )
                )
            elif type(event) is CallEnd:
                self.blocks[-1].is_truncated = False
                frames.append(self.close())
            elif type(event) is Logprobs and self.open and self.open.kind == "content":
                self.open.logprobs += event.tokens
                frames.append(self.on_logprobs(self.open, event.tokens))
            elif type(event) is Finish:
                frames.append(self.on_finish(event))
        return b"".join(frames)

    @property
    def complete_blocks(self) -> list[ContentBlock]:
        return [block for block in self.blocks if not block.is_truncated]

    def close(self) -> bytes:
        """Close the open block and return its closing SSE events.

        A truncated tool call has none, because clients execute any tool call that appears complete.
        """
        block, self.open = self.open, None
        return b"" if block is None or block.is_truncated else self.on_close(block)

    def _open_block(self, block: ContentBlock) -> bytes:
        closing = self.close()
        self.blocks.append(block)
        self.open = block
        return closing + self.on_open(block)

    def _append_text(self, kind: BlockKind, text: str) -> bytes:
        if not text:
            return b""
        opening = (
            b""
            if self.open and self.open.kind == kind
            else self._open_block(ContentBlock(kind, len(self.blocks)))
        )
        block = self.blocks[-1]
        block.fragments.append(text)
        return opening + self.on_text(block, text)

    def on_open(self, block: ContentBlock) -> bytes:
        return b""

    def on_text(self, block: ContentBlock, text: str) -> bytes:
        return b""

    def on_logprobs(self, block: ContentBlock, tokens: Sequence[DecodedLogprob]) -> bytes:
        return b""

    def on_close(self, block: ContentBlock) -> bytes:
        return b""

    def on_finish(self, finish: Finish) -> bytes:
        return b""


def build_content_blocks(events: Iterable[Event]) -> ContentBlockBuilder:
    blocks = ContentBlockBuilder()
    blocks.feed(events)
    return blocks


def remove_discarded_text(events: Sequence[Event]) -> Sequence[Event]:
    """Return a finished turn's `events` with only the text that its `Finish` keeps."""
    finish = events[-1] if events else None
    if not isinstance(finish, Finish) or (finish.kept_reasoning is None and finish.kept_content is None):
        return events
    kept: list[Event] = [Reasoning(finish.kept_reasoning)] if finish.kept_reasoning else []
    remaining_length, keeps_logprobs = len(finish.kept_content or ""), True
    for event in events:
        if type(event) is Content and finish.kept_content is not None:
            text = event.text[:remaining_length]
            remaining_length, keeps_logprobs = remaining_length - len(text), text == event.text
            kept += [Content(text)] if text else []
        elif type(event) is Reasoning:
            kept += [event] if finish.kept_reasoning is None else []
        elif type(event) is not Logprobs or keeps_logprobs:
            kept.append(event)
    return kept


def collect_finishes(choices: Sequence[Sequence[Event]]) -> dict[int, Finish]:
    """Return the `Finish` event of each finished entry of `choices`, keyed by choice index."""
    return {
        choice: last
        for choice, events in enumerate(choices)
        if events and isinstance(last := events[-1], Finish)
    }


def find_api_error(finishes: dict[int, Finish]) -> ApiError | None:
    """Return the first error in `finishes`, which has every choice, or None if any choice has a result.

    Invalid model output is a result under `return_token_ids`, so that a client's retry does not resample it.
    """
    failures = [
        finish.failure
        for finish in finishes.values()
        if finish.failure and (finish.token_ids is None or finish.failure.code not in _INVALID_OUTPUT_CODES)
    ]
    return ApiError.from_cause(failures[0]) if len(failures) == len(finishes) else None


def build_faults_field(finishes: dict[int, Finish]) -> dict[str, Any]:
    """Return the `turnwright` response field for the faults in `finishes`, or an empty dict if there are
    none.
    """
    faults = [
        {
            "kind": fault.kind,
            "action": fault.action,
            "detail": fault.detail,
            "choice": choice,
            "token_index": fault.token_index,
            "discarded_tokens": fault.discarded_tokens,
        }
        for choice in sorted(finishes)
        for fault in finishes[choice].faults
    ]
    discarded = sum(fault.discarded_tokens for finish in finishes.values() for fault in finish.faults)
    report = {"faults": faults, "discarded_tokens": discarded}
    if any(finish.retry_prompt_tokens for finish in finishes.values()):
        report["total_prompt_tokens"] = sum(
            finish.usage.prompt_tokens + finish.retry_prompt_tokens for finish in finishes.values()
        )
    return {"turnwright": report} if faults else {}
