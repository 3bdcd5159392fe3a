"""A record's prompt, and its first difference from the previous prompt of its conversation."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Literal

import msgspec
from msgspec import Struct

from turnwright.captures.token_turn import TokenTurnSnapshot
from turnwright.inspector.record import RequestRecord
from turnwright.inspector.views.exchange import decode_request, has_id
from turnwright.inspector.views.segments import Mark, Segment, decode_segments
from turnwright.inspector.views.summary import get_model_name
from turnwright.types.prompt import TokenIds, count_common_prefix
from turnwright.types.request import Request

_EXCERPT_TOKENS = 20
_EXCERPT_CHARS = 100


class PreviousPromptQuery(Struct, frozen=True, tag=True):
    """A search among the records of `tenant` and `model` that precede `time`."""

    tenant: str
    model: str
    time: float
    last_call_id: str  # of the history; empty if it has no tool call
    conversation_hash: str


class PreviousPrompt(Struct, frozen=True):
    key: str
    request_id: str
    time: float
    issued_call: bool  # its response has the query's `last_call_id`, which is proof of the conversation
    content: TokenIds | str  # the text of `build_prompt` in chat mode
    generation_prompt_tokens: int


class PrefixComparison(Struct, frozen=True, kw_only=True):
    previous_key: str
    previous_request_id: str
    is_extension: bool
    unit: Literal["token", "character"]
    common_length: int
    previous_length: int
    # Both excerpts start with the end of the common prefix.
    previous_excerpt: list[Segment]
    excerpt: list[Segment]


def build_prompt(record: RequestRecord, request: Request | None) -> list[Segment]:
    """Return the decoded prompt of `record`. In chat mode, list the tools and messages of `request`."""
    if record.turns and isinstance(turn := record.turns[0], TokenTurnSnapshot):
        return decode_segments(turn.context.model.vocabulary, [("", turn.context.prompt_ids.tolist())])
    return list(_iter_message_segments(request)) if request else []


def build_previous_prompt_query(record: RequestRecord, request: Request | None) -> PreviousPromptQuery | None:
    """Return the query for the prompt before that of `record`, or None if `request` opens a conversation."""
    turns = [message for message in request.messages if message.role == "assistant"] if request else []
    if not (request and turns):
        return None
    call_id = turns[-1].calls[-1].id if turns[-1].calls else ""
    return PreviousPromptQuery(
        record.tenant, get_model_name(record), record.time, call_id, _hash_conversation(request)
    )


def find_previous_prompt(
    records: Iterable[RequestRecord], query: PreviousPromptQuery
) -> PreviousPrompt | None:
    """Return the prompt that led to the query's tool call, or else the newest with the same opening."""
    earlier = [
        record
        for record in records
        if record.turns and record.time < query.time
        if (record.tenant, get_model_name(record)) == (query.tenant, query.model)
    ]
    issuer = next((one for one in earlier if query.last_call_id and has_id(one, query.last_call_id)), None)
    same_opening = (one for one in earlier if _get_conversation_hash(one) == query.conversation_hash)
    if (found := issuer or next(same_opening, None)) is None or not (record := found.take_snapshot()).turns:
        return None
    content: TokenIds | str
    if isinstance(turn := record.turns[0], TokenTurnSnapshot):
        content, suffix_tokens = turn.context.prompt_ids, turn.context.generation_prompt_tokens
    else:
        content, suffix_tokens = _join_text(build_prompt(record, decode_request(record))), 0
    return PreviousPrompt(record.key, record.request_id, record.time, bool(issuer), content, suffix_tokens)


def compare_prompts(
    record: RequestRecord, prompt: list[Segment], previous: PreviousPrompt
) -> PrefixComparison | None:
    """Compare `prompt`, which is that of `record`, with `previous`. Return None if their modes differ."""
    turn, content = record.turns[0], previous.content
    if isinstance(turn, TokenTurnSnapshot) and isinstance(content, TokenIds):
        joined = turn.context.prompt_ids.joined + b","
        common = joined.count(b",", 0, count_common_prefix(joined, content.joined + b","))
        length = content.count
        # The next prompt need not repeat the generation prompt, and may merge the token before it.
        is_extension = common >= length - previous.generation_prompt_tokens - 1

        def build_excerpt(ids: list[int], mark: Mark) -> list[Segment]:
            before, after = ids[max(common - _EXCERPT_TOKENS, 0) : common], ids[common:][:_EXCERPT_TOKENS]
            return decode_segments(turn.context.model.vocabulary, [("", before), (mark, after)])

        old = build_excerpt(content.tolist(), "deleted")
        new = build_excerpt(turn.context.prompt_ids.tolist(), "inserted")
    elif isinstance(content, str) and not isinstance(turn, TokenTurnSnapshot):
        text = _join_text(prompt)
        common, length = count_common_prefix(text, content), len(content)
        is_extension, before = common == length, Segment(text[max(common - _EXCERPT_CHARS, 0) : common])
        old = [before, Segment(content[common : common + _EXCERPT_CHARS], mark="deleted")]
        new = [before, Segment(text[common : common + _EXCERPT_CHARS], mark="inserted")]
    else:
        return None
    return PrefixComparison(
        previous_key=previous.key,
        previous_request_id=previous.request_id,
        is_extension=is_extension,
        unit="character" if isinstance(content, str) else "token",
        common_length=common,
        previous_length=length,
        previous_excerpt=old,
        excerpt=new,
    )


def _iter_message_segments(request: Request) -> Iterator[Segment]:
    for tool in request.all_tools:
        yield from _build_labeled_segments("tool", msgspec.json.encode(tool.declaration).decode())
    for message in request.messages:
        if message.reasoning:
            yield from _build_labeled_segments("reasoning", message.reasoning)
        if message.parts or not message.calls:
            parts = (part if isinstance(part, str) else "[attachment]" for part in message.parts)
            label = "tool result" if message.role == "tool" else message.role
            yield from _build_labeled_segments(label, "".join(parts))
        for call in message.calls:
            yield from _build_labeled_segments("tool call", f"{call.name} {call.arguments}")


def _build_labeled_segments(label: str, text: str) -> tuple[Segment, Segment]:
    return Segment(f"[{label}]", special=True), Segment(f"\n{text}\n")


def _join_text(segments: list[Segment]) -> str:
    return "".join(segment.text for segment in segments)


def _get_conversation_hash(record: RequestRecord) -> str:
    if record.conversation_hash is None:
        request = decode_request(record)
        record.conversation_hash = _hash_conversation(request) if request else ""
    return record.conversation_hash


def _hash_conversation(request: Request) -> str:
    """Return a hash of the first user message and the cache fields, as `check_prefix_continuity` uses."""
    first_user_text = next((message.text for message in request.messages if message.role == "user"), "")
    identity = (request.cache_salt, request.cache_key, first_user_text)
    return hashlib.sha256(msgspec.json.encode(identity)).hexdigest()
