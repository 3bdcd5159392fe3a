"""Serialization of events as a Messages stream or as one message."""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from turnwright.protocol.api import HttpResponse, ResponseMetadata
from turnwright.protocol.api_error import OVERFLOW, ApiError
from turnwright.protocol.content_blocks import (
    ContentBlock,
    ContentBlockBuilder,
    build_content_blocks,
    build_faults_field,
    collect_finishes,
    find_api_error,
)
from turnwright.protocol.opaque_reasoning import encode_reasoning
from turnwright.protocol.sse import SLOT, build_event_template, encode_json, encode_named_event
from turnwright.types.events import Event, Finish, Usage

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
    529: "overloaded_error",
}
_PING = encode_named_event("ping", {})


def build_anthropic_error_response(api_error: ApiError) -> HttpResponse:
    return HttpResponse(api_error.status, encode_json(_build_error_body(api_error)))


class MessagesWriter(ContentBlockBuilder):
    def __init__(self, metadata: ResponseMetadata, *, shows_reasoning: bool, is_empty: bool) -> None:
        super().__init__()
        self.ended = False
        self._metadata = metadata
        self._shows_reasoning = shows_reasoning
        self._is_empty = is_empty  # `max_tokens` was 0
        self._delta = b""  # the open block's frame

    def start(self) -> bytes:
        """Encode `message_start`.

        Cache hits are not known yet, so all prompt tokens count as `input_tokens`.
        """
        message = self._build_message([], _build_stop_fields(None), Usage(self._metadata.prompt_tokens, 0))
        return encode_named_event("message_start", {"message": message})

    def encode_events(self, choice: int, events: Sequence[Event]) -> bytes:
        return b"" if self.ended else self.feed(self._filter_events(events))

    def encode_heartbeat(self) -> bytes:
        """Encode a ping and, in an open block, an empty delta. Only the delta resets Claude Code's second
        idle timer.
        """
        if self.ended:
            return b""
        return _PING + self._delta % b'""' if self.open else _PING

    def abort(self, api_error: ApiError) -> bytes:
        return b"" if self.ended else self._encode_failure(api_error, {})

    def build_response(self, choices: Sequence[Sequence[Event]]) -> HttpResponse:
        events = self._filter_events(choices[0])
        finishes = collect_finishes([events])
        if api_error := find_api_error(finishes):
            return HttpResponse(
                api_error.status, encode_json(_build_error_body(api_error) | build_faults_field(finishes))
            )
        content = [
            self._build_content_block(block, finished=True)
            for block in build_content_blocks(events).complete_blocks
        ]
        message = self._build_message(content, _build_stop_fields(finishes[0]), finishes[0].usage)
        return HttpResponse(200, encode_json(message | build_faults_field(finishes)))

    def build_error_response(self, api_error: ApiError) -> HttpResponse:
        return build_anthropic_error_response(api_error)

    def on_open(self, block: ContentBlock) -> bytes:
        kind, key = _DELTAS[block.kind]
        self._delta = build_event_template(_encode_delta_event(block, {"type": kind, key: SLOT}))
        content = self._build_content_block(block, finished=False)
        return encode_named_event("content_block_start", {"index": block.index, "content_block": content})

    def on_text(self, block: ContentBlock, text: str) -> bytes:
        return self._delta % encode_json(text) if self._shows_reasoning or block.kind != "reasoning" else b""

    def on_close(self, block: ContentBlock) -> bytes:
        stop = encode_named_event("content_block_stop", {"index": block.index})
        if block.kind != "reasoning":
            return stop
        return (
            _encode_delta_event(block, {"type": "signature_delta", "signature": self._build_signature(block)})
            + stop
        )

    def on_finish(self, finish: Finish) -> bytes:
        faults = build_faults_field({0: finish})
        if finish.failure:
            return self._encode_failure(ApiError.from_cause(finish.failure), faults)
        self.ended = True
        return (
            self.close()
            + encode_named_event(
                "message_delta",
                {"delta": _build_stop_fields(finish), "usage": _build_usage(finish.usage), **faults},
            )
            + encode_named_event("message_stop", faults)
        )

    def _filter_events(self, events: Sequence[Event]) -> Sequence[Event]:
        if not self._is_empty:
            return events
        finishes = (event for event in events if isinstance(event, Finish))
        return [finish if finish.failure else replace(finish, reason="length") for finish in finishes]

    def _encode_failure(self, api_error: ApiError, faults: dict[str, Any]) -> bytes:
        self.ended = True
        return encode_named_event("error", _build_error_body(api_error) | faults)

    def _build_content_block(self, block: ContentBlock, *, finished: bool) -> dict[str, Any]:
        if block.kind == "content":
            return {"type": "text", "text": block.text}
        if block.kind == "reasoning":
            thinking = block.text if self._shows_reasoning else ""
            return {
                "type": "thinking",
                "thinking": thinking,
                "signature": self._build_signature(block) if finished else "",
            }
        # Raw JSON, to preserve the generated key order and number formatting.
        arguments = msgspec.Raw(block.text or "{}")
        return {
            "type": "tool_use",
            "id": block.call_id,
            "name": block.name,
            "input": arguments,
            "caller": {"type": "direct"},
        }

    def _build_signature(self, block: ContentBlock) -> str:
        """Return the signature of `block`, which encodes any hidden reasoning.

        It is never empty, since clients drop unsigned thinking blocks.
        """
        return encode_reasoning("" if self._shows_reasoning else block.text)

    def _build_message(
        self, content: list[dict[str, Any]], stop: dict[str, Any], usage: Usage
    ) -> dict[str, Any]:
        return {
            "id": f"msg_{self._metadata.id}",
            "type": "message",
            "role": "assistant",
            "model": self._metadata.model,
            "content": content,
            **stop,
            "usage": _build_usage(usage)
            | {"cache_creation": None, "inference_geo": None, "service_tier": None},
        }


def _encode_delta_event(block: ContentBlock, delta: dict[str, Any]) -> bytes:
    return encode_named_event("content_block_delta", {"index": block.index, "delta": delta})


def _build_stop_fields(finish: Finish | None) -> dict[str, Any]:
    reason = sequence = None
    if finish:
        sequence = finish.stop_string if finish.reason == "stop" else None
        reason = "stop_sequence" if sequence else _STOP_REASONS[finish.reason]
        reason = "model_context_window_exceeded" if finish.filled_context else reason
    return {"stop_reason": reason, "stop_sequence": sequence, "stop_details": None, "container": None}


def _build_usage(usage: Usage) -> dict[str, Any]:
    """Build the `usage` field. Unlike in OpenAI's APIs, `input_tokens` excludes cached tokens."""
    cached = min(usage.cached_tokens, usage.prompt_tokens)
    return {
        "input_tokens": usage.prompt_tokens - cached,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": cached,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        "server_tool_use": None,
    }


def _build_error_body(api_error: ApiError) -> dict[str, Any]:
    message = api_error.message
    # Claude Code compacts its conversation only for these two messages.
    if api_error.overflow:
        message = "prompt is too long: {} tokens > {} maximum".format(*api_error.overflow)
    elif api_error.code == OVERFLOW:
        message = f"prompt is too long (capability_rejected: prompt_too_long): {message}"
    kind = _ERROR_TYPES.get(
        api_error.status, "api_error" if api_error.status >= 500 else "invalid_request_error"
    )
    error = {"type": kind, "message": message}
    return {"type": "error", "error": error | {"code": api_error.code} if api_error.code else error}
