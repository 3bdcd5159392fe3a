"""Parsers for an endpoint's Messages API and Responses API responses, used only in observe mode."""

from typing import Any

from turnwright.backends.chat.response_reader import (
    ChatCompletionReader,
    UpstreamResponseReader,
    raise_if_error,
)
from turnwright.backends.http.errors import UpstreamHttpError
from turnwright.backends.token.probes import get_positive_int
from turnwright.protocol.body import decode_body
from turnwright.protocol.custom_input import wrap_custom_input
from turnwright.protocol.json_reader import JsonObjectReader
from turnwright.protocol.responses.tool_registry import qualify_tool_name
from turnwright.protocol.tools import serialize_arguments
from turnwright.types.events import ChatDelta, ToolCallDelta, Usage

_STOP_REASONS = {"max_tokens": "length", "model_context_window_exceeded": "length", "tool_use": "tool_calls"}


class MessagesReader(UpstreamResponseReader):
    _prompt_tokens = _cached_tokens = 0

    def parse_delta(self, data: bytes) -> ChatDelta:
        event = _decode_event(data)
        index = event.get_int("index", 0, 2**31)
        match event.get("type"):
            case "message":
                return self._build_final_delta(
                    event,
                    event,
                    _merge_deltas(
                        [_parse_content_block(block, None) for block in event.iter_objects("content")]
                    ),
                )
            case "message_start":
                self._update_usage(event.get_object("message").get("usage"))
            case "content_block_start":
                return _parse_content_block(event.get_object("content_block"), index)
            case "content_block_delta" if (
                partial_json := event.get_object("delta").get_string("partial_json")
            ) is not None:
                return ChatDelta(calls=(ToolCallDelta(index, arguments=partial_json),))
            case "content_block_delta":
                return _parse_content_block(event.get_object("delta"), index)
            case "message_delta":
                return self._build_final_delta(event, event.get_object("delta"), ChatDelta())
        return ChatDelta()

    def _build_final_delta(
        self, event: JsonObjectReader, stop: JsonObjectReader, delta: ChatDelta
    ) -> ChatDelta:
        self.done = True
        reason = _STOP_REASONS.get(stop.get_string("stop_reason") or "", "stop")
        return ChatDelta(
            delta.reasoning, delta.content, delta.calls, (), reason, self._update_usage(event.get("usage"))
        )

    def _update_usage(self, usage: Any) -> Usage:
        self._prompt_tokens = get_positive_int(usage, "input_tokens") or self._prompt_tokens
        self._cached_tokens = get_positive_int(usage, "cache_read_input_tokens") or self._cached_tokens
        prompt_tokens = self._prompt_tokens + self._cached_tokens
        return Usage(prompt_tokens, get_positive_int(usage, "output_tokens") or 0, self._cached_tokens)


class ResponsesReader(UpstreamResponseReader):
    """Parser for the Responses API. It reads only a stream's last event, which has the complete response."""

    def parse_delta(self, data: bytes) -> ChatDelta:
        event = _decode_event(data)
        if event.get("type") in ("response.failed", "error"):
            raise UpstreamHttpError(
                502, event.get_object("response").get_object("error").get_string("message") or ""
            )
        if event.get("type") not in (None, "response.completed", "response.incomplete"):
            return ChatDelta()
        self.done = True
        response = event.get_object("response") if event.get("type") else event
        delta, usage = (
            _merge_deltas([_parse_output_item(item) for item in response.iter_objects("output")]),
            response.get("usage"),
        )
        counts = Usage(
            get_positive_int(usage, "input_tokens") or 0, get_positive_int(usage, "output_tokens") or 0
        )
        reason = "length" if response.get("status") == "incomplete" else "stop"
        return ChatDelta(delta.reasoning, delta.content, delta.calls, (), reason, counts)


READERS: dict[str, type[UpstreamResponseReader]] = {
    "chat": ChatCompletionReader,
    "messages": MessagesReader,
    "responses": ResponsesReader,
}


def _decode_event(data: bytes) -> JsonObjectReader:
    fields = decode_body(data)
    raise_if_error(data, fields.get("error"), fields.get("object"))
    return JsonObjectReader(fields)


def _parse_content_block(block: JsonObjectReader, index: int | None) -> ChatDelta:
    if block.get("type") == "tool_use":
        arguments = serialize_arguments(block.get("input") or None)
        return ChatDelta(
            calls=(ToolCallDelta(index, name=block.get_string("name") or "", arguments=arguments),)
        )
    return ChatDelta(block.get_string("thinking") or "", block.get_string("text") or "")


def _parse_output_item(item: JsonObjectReader) -> ChatDelta:
    match item.get("type"):
        case "function_call" | "custom_tool_call":
            custom_input = item.get_string("input")
            arguments = (
                serialize_arguments(item.get("arguments"))
                if custom_input is None
                else wrap_custom_input(custom_input)
            )
            name = qualify_tool_name(item.get_string("name") or "", item.get_string("namespace"))
            return ChatDelta(calls=(ToolCallDelta(name=name, arguments=arguments),))
        case "reasoning" | "message" as kind:
            parts = item.iter_objects("content" if item.get("content") else "summary")
            text = "".join(part.get_string("text") or "" for part in parts)
            return ChatDelta(reasoning=text) if kind == "reasoning" else ChatDelta(content=text)
    return ChatDelta()


def _merge_deltas(parts: list[ChatDelta]) -> ChatDelta:
    calls = [call for part in parts for call in part.calls]
    return ChatDelta(
        "".join(part.reasoning for part in parts),
        "".join(part.content for part in parts),
        tuple(ToolCallDelta(index, "", call.name, call.arguments) for index, call in enumerate(calls)),
    )
