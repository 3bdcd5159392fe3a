"""Lenient parsing of Chat Completions responses, streaming or non-streaming."""

from dataclasses import dataclass
from typing import Any

from turnwright.doctor.client import HttpRecord
from turnwright.doctor.json_access import dump_json, get_int, get_list, get_path, get_string, try_parse_json
from turnwright.doctor.markup import THINK_TAG
from turnwright.types.request import JsonObject


@dataclass(frozen=True, slots=True)
class ReceivedToolCall:
    id: str
    name: str
    arguments: Any  # a string, unless the endpoint is faulty

    @property
    def values(self) -> JsonObject | None:
        """The parsed `arguments`, or None if they are not a serialized JSON object."""
        values = try_parse_json(self.arguments) if isinstance(self.arguments, str) else None
        return values if isinstance(values, dict) else None

    @property
    def normalized_text(self) -> str:
        """The tool name and arguments, without the id and with normalized whitespace."""
        values = self.values
        return f"{self.name}({dump_json(self.arguments if values is None else values)})"


@dataclass(frozen=True, slots=True)
class ReceivedResponse:
    record: HttpRecord
    body: JsonObject
    deltas: tuple[Any, ...]  # a non-streaming response has one delta: its message
    reasoning: str
    content: str
    calls: tuple[ReceivedToolCall, ...]
    finish: str
    usage: Any
    error: Any

    @property
    def ok(self) -> bool:
        """Whether the response has HTTP status 200, at least one delta, no error and no interruption."""
        return (
            self.record.status == 200 and bool(self.deltas) and not (self.error or self.record.interruption)
        )

    @property
    def streamed(self) -> bool:
        return bool(self.body.get("stream"))

    @property
    def prompt_tokens(self) -> int | None:
        return get_int(self.usage, "prompt_tokens")

    @property
    def completion_tokens(self) -> int | None:
        return get_int(self.usage, "completion_tokens")

    @property
    def cached_tokens(self) -> int | None:
        return get_int(self.usage, "prompt_tokens_details", "cached_tokens")

    @property
    def reached_max_tokens(self) -> bool:
        return "max_tokens" in self.body and (self.completion_tokens or 0) >= self.body["max_tokens"]

    @property
    def has_reasoning(self) -> bool:
        """Whether the response has reasoning, in its own field or unparsed in `content`."""
        return bool(self.reasoning.strip() or THINK_TAG.search(self.content))

    @property
    def error_message(self) -> str:
        """The endpoint's own error message, or else the HTTP status and body."""
        message = self.error if isinstance(self.error, str) else get_string(self.error, "message")
        return message or get_string(self.record.json, "message") or self.record.outcome

    @property
    def display_text(self) -> str:
        if self.error and self.record.status == 200:
            return f"an error in the response: {dump_json(self.error)}"
        if not self.deltas:
            return self.record.outcome
        fields = {"reasoning": self.reasoning, "content": self.content, "finish_reason": self.finish}
        lines = [
            f"{name}: {dump_json(value)}" for name, value in fields.items() if value or name == "content"
        ]
        return "\n".join(lines + [f"call: {call.normalized_text}" for call in self.calls])


def get_reasoning(delta: Any) -> str:
    return get_string(delta, "reasoning_content") or get_string(delta, "reasoning")


def parse_chat_response(record: HttpRecord) -> ReceivedResponse:
    assert record.body is not None
    streamed = bool(record.events)
    frames = [event.data for event in record.events] if streamed else [record.json]
    choices = [get_path(frame, "choices", 0) for frame in frames]
    deltas = [get_path(choice, "delta" if streamed else "message") for choice in choices]
    deltas = [delta for delta in deltas if isinstance(delta, dict)]

    def find_last_truthy(values: list[Any]) -> Any:
        return next(filter(None, reversed(values)), None)

    return ReceivedResponse(
        record=record,
        body=record.body,
        deltas=tuple(deltas),
        reasoning="".join(map(get_reasoning, deltas)),
        content="".join(get_string(delta, "content") for delta in deltas),
        calls=_merge_tool_call_deltas(deltas, streamed),
        finish=find_last_truthy([get_string(choice, "finish_reason") for choice in choices]) or "",
        usage=find_last_truthy([get_path(container, "usage") for container in choices + frames]),
        error=find_last_truthy([get_path(frame, "error") for frame in frames]),
    )


def _merge_tool_call_deltas(deltas: list[Any], streamed: bool) -> tuple[ReceivedToolCall, ...]:
    """Merge `deltas` into tool calls. Malformed deltas are tolerated, as a separate check reports them."""
    groups: list[list[Any]] = []
    by_index: dict[int | None, list[Any]] = {}
    for part in (part for delta in deltas for part in get_list(delta, "tool_calls")):
        index = get_int(part, "index")
        group = by_index.get(index) if streamed else None
        is_another_call = group and get_string(part, "id") not in ("", get_string(group[0], "id"))
        if group is None or (is_another_call and get_string(part, "function", "name")):
            group = by_index[index] = []
            groups.append(group)
        group.append(part)

    def merge_parts(parts: list[Any]) -> ReceivedToolCall:
        chunks = [chunk for part in parts if (chunk := get_path(part, "function", "arguments")) is not None]
        not_text = [chunk for chunk in chunks if not isinstance(chunk, str)]
        return ReceivedToolCall(
            id=next(filter(None, (get_string(part, "id") for part in parts)), ""),
            name=next(filter(None, (get_string(part, "function", "name") for part in parts)), ""),
            arguments=not_text[0] if not_text else "".join(chunks),
        )

    return tuple(map(merge_parts, groups))
