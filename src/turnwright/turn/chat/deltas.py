"""Accumulates a chat endpoint's deltas into one response, and classifies its finish reason.

OpenAI's stream has an index, an id and a name once per tool call, and then its arguments in fragments. Other
endpoints omit the index, use one index or id for all calls, change it for each fragment, repeat or split the
name, send `{}` before the real arguments, or send the arguments again.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import msgspec
from msgspec import structs

from turnwright.schema.strict_json import is_json
from turnwright.turn.tool_calls import compute_call_digest
from turnwright.types.events import ChatDelta, ToolCallDelta, Usage
from turnwright.types.request import Request

_CHARACTERS_PER_TOKEN = 4


def estimate_tokens(character_count: int) -> int:
    """Return an estimate for `character_count` characters, since chat mode has no tokenizer."""
    return -(-character_count // _CHARACTERS_PER_TOKEN)


def estimate_prompt_tokens(request: Request) -> int:
    """Return an estimate for the messages and tool declarations of `request`."""
    texts = [message.text + message.reasoning for message in request.messages]
    texts += [call.name + call.arguments for message in request.messages for call in message.calls]
    declarations = msgspec.json.encode([tool.declaration for tool in request.all_tools])
    return estimate_tokens(sum(len(text.encode()) for text in texts) + len(declarations))


_DECODER = json.JSONDecoder()
_EMPTY_OBJECT = re.compile(r"{\s*}")
_BEFORE_OBJECT = re.compile(r"\s*[,;]?\s*(?={)")  # Llama separates its calls with a semicolon


@dataclass(slots=True)
class _ToolCallFragments:
    id: str
    name: str = ""
    name_count: int = 0
    arguments: list[str] = field(default_factory=list)


class ToolCallAccumulator:
    """Assembles tool calls from their deltas."""

    def __init__(self) -> None:
        self._calls: list[_ToolCallFragments] = []
        self._by_index: dict[int | None, _ToolCallFragments] = {}
        self._by_id: dict[tuple[int | None, str], _ToolCallFragments] = {}

    def __bool__(self) -> bool:
        return bool(self._calls)

    def add(self, delta: ToolCallDelta) -> None:
        if not (delta.name or delta.arguments or delta.id):
            return
        # Only a delta without a name can refer to an earlier id, since an id may be just the tool's name.
        call = None if delta.name else self._by_id.get((delta.index, delta.id))
        call = call or self._by_index.get(delta.index)
        if call is None and delta.index is None and self._calls and not delta.name:
            call = self._calls[-1]
        if call is None or _is_new_call(delta, call):
            call = self._by_index[delta.index] = _ToolCallFragments(delta.id)
            self._calls.append(call)
            if delta.id:
                self._by_id[delta.index, delta.id] = call
        if delta.name:
            call.name = delta.name if delta.name.startswith(call.name) else call.name + delta.name
            call.name_count += 1
        if delta.arguments:
            call.arguments.append(delta.arguments)

    def build_calls(self) -> tuple[ToolCallDelta, ...]:
        calls: list[_ToolCallFragments] = []
        for call in self._calls:
            is_anonymous = not (call.name or call.id)
            if calls and is_anonymous and not is_json("".join(calls[-1].arguments)):
                calls[-1].arguments += call.arguments  # the index changed in the middle of a call
            else:
                calls.append(replace(call, arguments=list(call.arguments)))
        pairs = [(call, arguments) for call in calls for arguments in _merge_arguments(call)]
        return tuple(
            ToolCallDelta(index, call.id, call.name, arguments)
            for index, (call, arguments) in enumerate(pairs)
        )


def remove_duplicate_calls(calls: Sequence[ToolCallDelta], max_copies: int) -> list[ToolCallDelta]:
    """Return `calls` with those merged that share an id and do not conflict, if fewer than `max_copies` do.

    Some endpoints use the tool's name, or one constant, as the id of different calls. Those are all kept.
    """
    by_id: dict[str, list[ToolCallDelta]] = {}
    for call in calls:
        by_id.setdefault(call.id, []).append(call)
    distinct: list[ToolCallDelta] = []
    for call in calls:
        copies = by_id[call.id]
        if call.id in ("", call.name) or not 1 < len(copies) < max_copies or _are_conflicting(copies):
            distinct.append(call)
        elif call is copies[0]:
            name, arguments = (
                max(copy.name for copy in copies),
                max(copy.arguments.strip() for copy in copies),
            )
            distinct.append(ToolCallDelta(call.index, call.id, name, arguments))
    return distinct


def _are_conflicting(calls: Sequence[ToolCallDelta]) -> bool:
    digests = {compute_call_digest("", call.arguments) for call in calls if call.arguments.strip()}
    return len(digests) > 1 or len({call.name for call in calls if call.name}) > 1


def _is_new_call(delta: ToolCallDelta, call: _ToolCallFragments) -> bool:
    """Return whether `delta`, which has the index of `call`, starts another. `_merge_arguments` may split
    more.
    """
    if not (delta.name and call.name):
        return False
    has_new_id = bool(delta.id and call.id and delta.id != call.id)
    if delta.name != call.name:
        return has_new_id or bool(call.arguments)  # otherwise it is the rest of the name
    if not has_new_id:
        return False
    if call.arguments:
        return not delta.arguments or delta.arguments.lstrip().startswith("{")
    return not delta.arguments or delta.index is None


def _merge_arguments(call: _ToolCallFragments) -> list[str]:
    """Return the arguments of each tool call in the fragments of `call`. There is usually one.

    '{"a":', '1}'            returns  {"a":1}
    '{"a":', '{"a":1}'       returns  {"a":1}, since each fragment repeats the earlier ones
    '{}', '{"a":1}'          returns  {"a":1}
    '{"a":1}', '{"a":2}'     returns  two calls if the name was sent twice, and otherwise one invalid call
    """
    fragments, text = call.arguments, "".join(call.arguments)
    if len(fragments) < 2 or is_json(text):
        return [text]
    objects = split_json_objects(text)
    if len(objects) < 2:
        return [
            fragments[-1]
            if all(later.startswith(fragment) for fragment, later in pairwise(fragments))
            else text
        ]
    objects = [item for item in objects if not _EMPTY_OBJECT.fullmatch(item)] or objects
    if len({compute_call_digest("", item) for item in objects}) == 1:
        return objects[:1]  # later chunks repeated them
    return objects if len(objects) <= max(call.name_count, 1) else [text]


def split_json_objects(text: str) -> list[str]:
    """Split `text` between consecutive JSON objects: '{"a":1} {"b' returns '{"a":1}' and '{"b'."""
    objects, start = [], len(text) - len(text.lstrip())
    while text.startswith("{", start):
        try:
            end = _DECODER.raw_decode(text, start)[1]
        except ValueError, RecursionError:
            break
        if not (following := _BEFORE_OBJECT.match(text, end)):
            break
        objects.append(text[start:end])
        start = following.end()
    return [*objects, text[start:].rstrip()]


CALL_REASONS = ("tool_calls", "function_call", "tool_use")
# After any other finish reason, or none, a missing bracket may mean truncation, and is not repaired.
MODEL_STOP_REASONS = (*CALL_REASONS, "stop", "end_turn", "eos", "eos_token")
FILTER_REASONS = ("content_filter", "sensitive", "safety", "recitation", "prohibited_content", "refusal")
LIMIT_REASONS = ("length", "max_tokens", "max_output_tokens", "model_length", "model_context_window_exceeded")
REPETITION_REASON = "repetition"  # vLLM's, which is also recorded for a loop that Turnwright cancels
TRUNCATION_REASONS = (*LIMIT_REASONS, *FILTER_REASONS, REPETITION_REASON)


def is_lost_call_reason(finish_reason: str | None) -> bool:
    """Return whether `finish_reason` reports an unparsed call, as Gemini's "malformed_function_call" does."""
    return finish_reason is not None and finish_reason.endswith(
        ("malformed_function_call", "unexpected_tool_call")
    )


class ResponseAccumulator:
    """Accumulates the deltas of one response."""

    def __init__(self) -> None:
        self._reasoning: list[str] = []
        self._cumulative_reasoning: str | None = ""  # None once a delta has not extended the one before it
        self._content: list[str] = []
        self._calls = ToolCallAccumulator()
        self._finish_reason: str | None = None
        self.usage: Usage | None = None
        self.character_count = 0
        self.content_before_calls = 0  # in characters

    @property
    def has_calls(self) -> bool:
        return bool(self._calls)

    def add(self, delta: ChatDelta) -> ChatDelta:
        """Add `delta`, and return it without any reasoning that repeats the earlier deltas."""
        if delta.reasoning:
            if self._cumulative_reasoning is not None:
                delta = self._remove_repeated_reasoning(delta, self._cumulative_reasoning)
            self._reasoning.append(delta.reasoning)
            self.character_count += len(delta.reasoning)
        if delta.content:
            self._content.append(delta.content)
            self.character_count += len(delta.content)
            self.content_before_calls += 0 if self._calls else len(delta.content)
        for call in delta.calls:
            self._calls.add(call)
            self.character_count += len(call.name) + len(call.arguments)
        # A later chunk may report "stop" or "tool_calls" for a truncated response.
        if delta.finish_reason and self._finish_reason not in TRUNCATION_REASONS:
            self._finish_reason = delta.finish_reason
        self.usage = delta.usage or self.usage
        return delta

    def _remove_repeated_reasoning(self, delta: ChatDelta, earlier: str) -> ChatDelta:
        """Return `delta` without the prefix `earlier`. Some endpoints send all reasoning in each delta."""
        text = delta.reasoning
        # Two ordinary tokens, such as `*` and `**`, may also extend each other.
        is_extension = text.startswith(earlier) and text != earlier and any(map(str.isalpha, earlier))
        is_repeat = text == earlier and len(self._reasoning) > 1
        self._cumulative_reasoning = text if is_extension or is_repeat or not earlier else None
        return structs.replace(delta, reasoning=text[len(earlier) :]) if is_extension or is_repeat else delta

    def build_response(self) -> ChatDelta:
        """Return the deltas received so far as a single non-streaming response."""
        return ChatDelta(
            reasoning="".join(self._reasoning),
            content="".join(self._content),
            calls=self._calls.build_calls(),
            finish_reason=self._finish_reason,
            usage=self.usage,
        )
