"""Parsers for a chat endpoint's streaming and non-streaming responses, including vendors' field aliases."""

import re
from abc import ABC, abstractmethod
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from turnwright.backends.chat.call_records import CallRecord
from turnwright.backends.http.errors import UpstreamHttpError
from turnwright.backends.http.sse import EventTooLargeError, SseDecoder
from turnwright.backends.token.remote import MIN_LOGPROB
from turnwright.protocol.body import decode_body
from turnwright.protocol.tools import serialize_arguments
from turnwright.schema.strict_json import is_json
from turnwright.types.errors import RequestError
from turnwright.types.events import ChatDelta, DecodedLogprob, ToolCallDelta, Usage
from turnwright.types.request import JsonObject

# The first is DeepSeek's, llama.cpp's and SGLang's, and the second Ollama's, vLLM's and OpenRouter's.
REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_text", "thinking")
REASONING_IN_CONTENT = "content"  # Mistral returns reasoning as a content part
_ABORT_REASONS = ("error", "abort", "network_error", "insufficient_system_resource")
# An escaped high surrogate at the end of a JSON string, and a low surrogate at the start of one.
_HIGH_SURROGATE = re.compile(rb'(?<!\\)\\ud[89ab]\w\w(?=")', re.IGNORECASE)
_LOW_SURROGATE = re.compile(rb'(?<=")(?=\\ud[c-f])', re.IGNORECASE)


class _ChatFunctionJson(Struct):
    name: str | None = None
    arguments: Any = None


class _ChatCallJson(Struct):
    index: int | None = None
    id: str | int | None = None
    function: _ChatFunctionJson | None = None
    extra_content: Any = None


class _ContentPartJson(Struct):
    """An element of a `content` array."""

    text: str | None = None
    thinking: str | list[_ContentPartJson] | None = None


class _ChatMessageJson(Struct):
    content: str | list[_ContentPartJson] | None = None
    refusal: str | None = None
    tool_calls: list[_ChatCallJson] | None = None
    function_call: _ChatFunctionJson | None = None
    reasoning_content: Any = None
    reasoning: Any = None
    reasoning_text: Any = None
    thinking: Any = None
    reasoning_details: list[JsonObject] | None = None


class _TokenLogprobJson(Struct):
    token: str = ""
    logprob: float | None = None
    data: list[int] | None = msgspec.field(name="bytes", default=None)
    top_logprobs: list[_TokenLogprobJson] | None = None


class _ChatLogprobsJson(Struct):
    content: list[_TokenLogprobJson] | None = None


class _ChatChoiceJson(Struct):
    index: int | None = None
    delta: _ChatMessageJson | None = None
    message: _ChatMessageJson | None = None
    logprobs: _ChatLogprobsJson | None = None
    finish_reason: str | None = None
    usage: _ChatUsageJson | None = None  # Moonshot reports usage per choice


class _UsageDetailsJson(Struct):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class _ChatUsageJson(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _UsageDetailsJson | None = None
    completion_tokens_details: _UsageDetailsJson | None = None


class _ChatChunkJson(Struct):
    choices: list[_ChatChoiceJson] | None = None
    usage: _ChatUsageJson | None = None
    error: Any = None
    object: Any = None


_decode_chunk = msgspec.json.Decoder(_ChatChunkJson, strict=False).decode
_NO_CHOICE, _NO_MESSAGE = _ChatChoiceJson(), _ChatMessageJson()


class UpstreamResponseReader(ABC):
    """Incremental parser from response bytes to deltas.

    An error event or a response in another format raises `UpstreamHttpError`.
    """

    def __init__(self, *, streamed: bool) -> None:
        self._streamed = streamed
        self._decoder = SseDecoder()
        self._has_finish_reason = False
        self.done = False  # no more events are expected

    @property
    def ended(self) -> bool:
        """Whether the endpoint sent a terminator or a finish reason, as opposed to just disconnecting."""
        return self.done or self._has_finish_reason

    @abstractmethod
    def parse_delta(self, data: bytes) -> ChatDelta:
        """Parse `data`, the JSON of one SSE event or of a non-streaming response."""

    def feed(self, data: bytes) -> list[ChatDelta]:
        decoder = self._decoder
        try:
            if not self._streamed:
                decoder.append(data)
                return []
            deltas = [self._parse_event(payload) for payload in decoder.feed(data) if not self.done]
        except EventTooLargeError as error:
            raise UpstreamHttpError(502, f"A response event {error}") from None
        if decoder.error_body and not self.done:
            raise UpstreamHttpError.from_response_body(decoder.error_body)
        self.done |= decoder.done
        return deltas

    def close(self) -> list[ChatDelta]:
        """Parse the buffered bytes at the end of the response, and return their deltas."""
        if not self._streamed:
            self.done = True
            return [self._parse_event(bytes(self._decoder.buffer))]
        # Accept a last event that is missing only its newline. Otherwise the stream was interrupted.
        last = self._decoder.buffer.partition(b":")[2].decode(errors="replace").strip()
        return self.feed(b"\n") if last == "[DONE]" or is_json(last) else []

    def _parse_event(self, data: bytes) -> ChatDelta:
        try:
            return self.parse_delta(data)
        except RequestError, ValueError, RecursionError:
            raise UpstreamHttpError(502, "The response body is not a chat completion") from None


class ChatCompletionReader(UpstreamResponseReader):
    """Parser for the first choice of a Chat Completions response."""

    def __init__(self, *, streamed: bool) -> None:
        super().__init__(streamed=streamed)
        self._has_output = False
        self._high_surrogate = b""
        self.reasoning_fields: set[str] = set()  # the fields that contained reasoning
        self.reasoning_details: list[JsonObject] = []
        self.call_records: list[CallRecord] = []

    def parse_delta(self, data: bytes) -> ChatDelta:
        try:
            chunk = _decode_chunk(data)
        except ValueError:
            fields = decode_body(self._join_surrogate_pairs(data))
            raise_if_error(data, fields.get("error"), fields.get("object"))
            chunk = msgspec.convert(fields, _ChatChunkJson, strict=False)
        raise_if_error(data, chunk.error, chunk.object)
        if not (self._streamed or chunk.choices):
            raise ValueError
        for choice in chunk.choices or ():
            if not choice.index:
                break
        else:
            choice = _NO_CHOICE
        finish_reason = choice.finish_reason.lower() if choice.finish_reason else None
        if finish_reason in _ABORT_REASONS:
            raise UpstreamHttpError(503, f"The generation was aborted with finish_reason {finish_reason!r}")
        reasoning, content, calls = self._parse_message(choice.delta or _NO_MESSAGE)
        # A stream's last chunk may repeat the complete message. Use it only if no delta had output.
        if choice.message and not (self._has_output or reasoning or content or calls):
            reasoning, content, calls = self._parse_message(choice.message)
            calls = tuple(replace(call, index=index) for index, call in enumerate(calls))
        if reasoning or content or calls:
            # Some endpoints send a finish reason after each tool call, so later output resets it.
            self._has_output, self._has_finish_reason = True, False
        if finish_reason:
            self._has_finish_reason = True
        logprobs = tuple(map(_decode_logprob, choice.logprobs.content or ())) if choice.logprobs else ()
        usage = chunk.usage or choice.usage
        return ChatDelta(
            reasoning, content, calls, logprobs, finish_reason, _to_usage(usage) if usage else None
        )

    def _join_surrogate_pairs(self, data: bytes) -> bytes:
        """Return `data` with a trailing high surrogate deferred until the event that has its low surrogate.

        Endpoints that index strings in UTF-16 may split a surrogate pair between two events.
        """
        data = _LOW_SURROGATE.sub(lambda _: self._high_surrogate, data)
        high_match = _HIGH_SURROGATE.search(data)
        self._high_surrogate = high_match[0] if high_match else b""
        return _HIGH_SURROGATE.sub(b"", data)

    def _parse_message(self, message: _ChatMessageJson) -> tuple[str, str, tuple[ToolCallDelta, ...]]:
        """Return the reasoning, content and tool calls of `message`."""
        content = message.content or message.refusal or ""
        calls: tuple[ToolCallDelta, ...] = ()
        if message.tool_calls:
            calls = tuple(map(_to_call_delta, message.tool_calls))
            self._record_calls(message.tool_calls)
        elif message.function_call:
            calls = (_to_call_delta(_ChatCallJson(function=message.function_call)),)
        return (
            self._extract_reasoning(message),
            content if isinstance(content, str) else _join_text_parts(content),
            calls,
        )

    def _record_calls(self, calls: list[_ChatCallJson]) -> None:
        """Add a record for each of `calls` that has a name, and update the last one for any other."""
        records = self.call_records
        for call in calls:
            name, call_id = call.function and call.function.name, str(call.id or "")
            if name and not (call_id and records and records[-1].id == call_id):
                records.append(CallRecord(name, call_id))
            if records and isinstance(call.extra_content, dict):
                records[-1].extra_content = call.extra_content

    def _extract_reasoning(self, message: _ChatMessageJson) -> str:
        """Return the reasoning of `message`, and add each field that contains it to `reasoning_fields`.

        Some endpoints send the same text in two fields.
        """
        parts = message.content if isinstance(message.content, list) else None
        details_text = ""
        if details := message.reasoning_details:
            self.reasoning_details += details
            details_text = "".join(str(item.get("text") or item.get("summary") or "") for item in details)
        texts = (
            message.reasoning_content,
            message.reasoning or details_text,
            message.reasoning_text,
            message.thinking,
            parts and "".join(_join_text_parts(part.thinking or "") for part in parts),
        )
        reasoning = ""
        if any(texts):
            for name, text in zip((*REASONING_FIELDS, REASONING_IN_CONTENT), texts, strict=True):
                if text and type(text) is str:
                    self.reasoning_fields.add(name)
                    reasoning = reasoning or text
        return reasoning


def raise_if_error(data: bytes, error: object, object_type: object) -> None:
    """Raise `UpstreamHttpError` if the event `data` is an error.

    `error` and `object_type` are the values of its "error" and "object" fields.
    """
    if error or object_type == "error":
        raise UpstreamHttpError.from_response_body(data, 0 if isinstance(error, dict | None) else 502)


def _join_text_parts(parts: str | list[_ContentPartJson]) -> str:
    return parts if isinstance(parts, str) else "".join(part.text or "" for part in parts)


def _to_call_delta(call: _ChatCallJson) -> ToolCallDelta:
    function = call.function or _ChatFunctionJson()
    return ToolCallDelta(
        call.index, str(call.id or ""), function.name or "", serialize_arguments(function.arguments)
    )


def _decode_logprob(entry: _TokenLogprobJson) -> DecodedLogprob:
    data = entry.token.encode() if entry.data is None else bytes(entry.data)
    logprob = MIN_LOGPROB if entry.logprob is None else entry.logprob
    return DecodedLogprob(data, logprob, tuple(map(_decode_logprob, entry.top_logprobs or ())))


def _to_usage(usage: _ChatUsageJson) -> Usage | None:
    if not (usage.prompt_tokens or usage.completion_tokens):
        return None
    counts = (
        usage.prompt_tokens,
        usage.completion_tokens,
        (usage.prompt_tokens_details or _UsageDetailsJson()).cached_tokens,
        (usage.completion_tokens_details or _UsageDetailsJson()).reasoning_tokens,
    )
    return Usage(*(max(count or 0, 0) for count in counts))
