"""Serialization of events as Chat Completions chunks or as one completion."""

from collections.abc import Collection, Iterable, Sequence
from operator import attrgetter
from typing import Any

from turnwright.protocol.api import HttpResponse, ResponseMetadata
from turnwright.protocol.api_error import ApiError
from turnwright.protocol.content_blocks import (
    ContentBlock,
    build_content_blocks,
    build_faults_field,
    collect_finishes,
    find_api_error,
)
from turnwright.protocol.custom_input import extract_custom_input
from turnwright.protocol.logprobs import format_logprobs
from turnwright.protocol.openai_errors import build_error_body, build_openai_error_response
from turnwright.protocol.sse import SLOT, build_event_template, encode_data_event, encode_json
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

_DONE = b"data: [DONE]\n\n"
_COMMENT = b": waiting\n\n"
_REASONING_KEYS = ("reasoning_content", "reasoning")


def build_assistant_message(
    events: Sequence[Event],
    reasoning_keys: Sequence[str] = _REASONING_KEYS,
    custom_tools: Collection[str] = (),
) -> dict[str, Any]:
    """Build the Chat Completions assistant message for `events`. It is also valid in a later request's
    history.
    """
    blocks = build_content_blocks(events).complete_blocks
    content = "".join(block.text for block in blocks if block.kind == "content")
    reasoning = "".join(block.text for block in blocks if block.kind == "reasoning")
    message: dict[str, Any] = {"role": "assistant", "content": content or None, "refusal": None}
    message |= dict.fromkeys(reasoning_keys, reasoning or None)
    if calls := [_build_complete_tool_call(block, custom_tools) for block in blocks if block.kind == "call"]:
        message["tool_calls"] = calls
    return message


class ChatWriter:
    __slots__ = (
        "_arguments",
        "_buffered_calls",
        "_buffers_every_call",
        "_choices",
        "_content",
        "_custom_tools",
        "_finishes",
        "_has_logprobs",
        "_head",
        "_include_usage",
        "_is_started",
        "_metadata",
        "_reasoning",
        "_reasoning_keys",
        "ended",
    )  # fmt: skip

    def __init__(
        self,
        metadata: ResponseMetadata,
        *,
        choices: int,
        scored: bool,
        include_usage: bool | None,
        shows_reasoning: bool,
        custom_tools: Collection[str],
    ) -> None:
        self.ended = self._is_started = False
        self._metadata = metadata
        self._choices = choices
        self._has_logprobs = scored
        self._include_usage = include_usage
        keys = _REASONING_KEYS if metadata.reasoning_field == "both" else (metadata.reasoning_field,)
        self._reasoning_keys = keys if shows_reasoning else ()
        self._custom_tools = custom_tools
        self._buffered_calls: dict[int, ContentBlock] = {}  # the unfinished tool call of each choice
        # A choice can fail inside a stream that succeeds, and a client could run a partly sent call.
        self._buffers_every_call = choices > 1 or metadata.prompt_ids is not None
        self._finishes: dict[int, Finish] = {}
        self._head = self._build_envelope("chat.completion.chunk")
        self._content = self._build_chunk_templates({"content": SLOT})
        self._reasoning = self._build_chunk_templates(dict.fromkeys(self._reasoning_keys, SLOT))
        self._arguments = self._build_chunk_templates(
            {"tool_calls": [{"index": SLOT, "function": {"arguments": SLOT}}]}
        )

    def start(self) -> bytes:
        """Return no bytes. Role chunks are sent with the first text, since load testers count any choice as a
        token.
        """
        return b""

    def encode_events(self, choice: int, events: Sequence[Event]) -> bytes:
        if self.ended:
            return b""
        if self._has_logprobs:
            frames = self._encode_events_with_logprobs(choice, events)
        elif len(events) == 1:
            frames = self._encode_event(choice, events[0])
        else:
            frames = b"".join([self._encode_event(choice, event) for event in events])
        return frames if self._is_started or not frames else self._encode_role_chunks() + frames

    def encode_heartbeat(self) -> bytes:
        """Return an empty chunk if safe, and otherwise an SSE comment, which some clients' idle timers
        ignore.
        """
        if self.ended:
            return b""
        if not self._is_started:
            # Only a client that has asked for usage is known to take a chunk without choices.
            return encode_data_event(self._head | {"choices": []}) if self._include_usage else _COMMENT
        return self._encode_chunk(
            next(choice for choice in range(self._choices) if choice not in self._finishes), {}
        )

    def abort(self, api_error: ApiError) -> bytes:
        if self.ended:
            return b""
        self.ended = True
        return encode_data_event(build_error_body(api_error) | build_faults_field(self._finishes)) + _DONE

    def build_response(self, choices: Sequence[Sequence[Event]]) -> HttpResponse:
        finishes = collect_finishes(choices)
        if api_error := find_api_error(finishes):
            return HttpResponse(
                api_error.status, encode_json(build_error_body(api_error) | build_faults_field(finishes))
            )
        entries = [
            {
                "index": choice,
                "message": build_assistant_message(events, self._reasoning_keys, self._custom_tools),
                "logprobs": _build_logprobs_field(_iter_content_logprobs(events))
                if self._has_logprobs
                else None,
                "finish_reason": finishes[choice].reason,
                **_build_finish_fields(finishes[choice]),
            }
            for choice, events in enumerate(choices)
        ]
        body = self._build_envelope("chat.completion") | {"choices": entries, "usage": _build_usage(finishes)}
        return HttpResponse(
            200, encode_json(body | self._build_prompt_ids_field() | build_faults_field(finishes))
        )

    def build_error_response(self, api_error: ApiError) -> HttpResponse:
        return build_openai_error_response(api_error)

    def _encode_role_chunks(self) -> bytes:
        self._is_started = True
        role = {"role": "assistant"}
        first = (
            self._head
            | {"choices": [_build_choice_delta(0, role, None, None)]}
            | self._build_prompt_ids_field()
        )
        return encode_data_event(first) + b"".join(
            self._encode_chunk(choice, role) for choice in range(1, self._choices)
        )

    def _build_prompt_ids_field(self) -> dict[str, Any]:
        ids = self._metadata.prompt_ids
        return {} if ids is None else {"prompt_token_ids": ids.to_json()}

    def _encode_event(self, choice: int, event: Event) -> bytes:
        if type(event) is Content:
            return self._content[choice] % encode_json(event.text)
        if type(event) is Reasoning:
            keys = len(self._reasoning_keys)
            return self._reasoning[choice] % ((encode_json(event.text),) * keys) if keys else b""
        if choice in self._buffered_calls and type(event) is not Finish:
            return self._buffer_call_event(choice, event)
        if type(event) is CallArguments:
            return self._arguments[choice] % (b"%d" % event.index, encode_json(event.text))
        if type(event) is CallStart and (self._buffers_every_call or event.name in self._custom_tools):
            self._buffered_calls[choice] = ContentBlock("call", event.index, event.id, event.name)
        elif type(event) is CallStart:
            return self._encode_chunk(
                choice,
                {"tool_calls": [{"index": event.index} | _build_function_call(event.id, event.name, "")]},
            )
        if type(event) is Finish:
            return self._encode_finish(choice, event)
        return b""

    def _buffer_call_event(self, choice: int, event: Event) -> bytes:
        """Buffer `event`, and return the call's chunk at its `CallEnd`.

        A custom call is always buffered, since its truncated raw text would look complete.
        """
        if type(event) is CallArguments:
            self._buffered_calls[choice].fragments.append(event.text)
        if type(event) is not CallEnd:
            return b""
        call = _build_complete_tool_call(self._buffered_calls.pop(choice), self._custom_tools)
        return self._encode_chunk(choice, {"tool_calls": [{"index": event.index} | call]})

    def _encode_events_with_logprobs(self, choice: int, events: Sequence[Event]) -> bytes:
        """Encode `events`, merging each `Logprobs` event into the chunk of the preceding content."""
        frames: list[bytes] = []
        previous: Event | None = None
        for event in events:
            if isinstance(event, Logprobs):
                delta = {}
                if isinstance(previous, Content):
                    delta["content"] = previous.text
                    frames.pop()
                frames.append(self._encode_chunk(choice, delta, _build_logprobs_field(event.tokens)))
            else:
                frames.append(self._encode_event(choice, event))
            previous = event
        return b"".join(frames)

    def _encode_finish(self, choice: int, finish: Finish) -> bytes:
        self._finishes[choice] = finish
        entry = _build_choice_delta(choice, {}, None, finish.reason) | _build_finish_fields(finish)
        chunks = [self._head | {"choices": [entry]}]
        if len(self._finishes) < self._choices:
            return encode_data_event(chunks[0])
        if api_error := find_api_error(self._finishes):
            return self.abort(api_error)
        self.ended = True
        if self._include_usage or self._metadata.always_streams_usage:
            chunks.append(self._head | {"choices": [], "usage": _build_usage(self._finishes)})
        chunks[-1] |= build_faults_field(self._finishes)
        return b"".join(map(encode_data_event, chunks)) + _DONE

    def _build_envelope(self, kind: str) -> dict[str, Any]:
        metadata = self._metadata
        return {
            "id": f"chatcmpl-{metadata.id}",
            "object": kind,
            "created": metadata.created,
            "model": metadata.model,
        }

    def _encode_chunk(
        self, choice: int, delta: dict[str, Any], logprobs: dict[str, Any] | None = None
    ) -> bytes:
        return encode_data_event(
            self._head | {"choices": [_build_choice_delta(choice, delta, logprobs, None)]}
        )

    def _build_chunk_templates(self, delta: dict[str, Any]) -> list[bytes]:
        return [build_event_template(self._encode_chunk(choice, delta)) for choice in range(self._choices)]


def _build_choice_delta(
    choice: int, delta: dict[str, Any], logprobs: Any, finish_reason: str | None
) -> dict[str, Any]:
    return {"index": choice, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}


def _build_finish_fields(finish: Finish) -> dict[str, Any]:
    """Return the `error` and token fields of the choice that ended in `finish`.

    A resume can discard ids, so a stream sends them all with the finish reason.
    """
    error = build_error_body(ApiError.from_cause(finish.failure)) if finish.failure else {}
    if finish.token_ids is None:
        return error
    return error | {
        "token_ids": finish.token_ids,
        "written_token_indices": finish.written_token_indices,
        "logprobs": None if finish.logprobs is None else _build_logprobs_field(finish.logprobs),
    }


def _build_complete_tool_call(block: ContentBlock, custom_tools: Collection[str]) -> dict[str, Any]:
    if block.name not in custom_tools:
        return _build_function_call(block.call_id, block.name, block.text)
    return {
        "id": block.call_id,
        "type": "custom",
        "custom": {"name": block.name, "input": extract_custom_input(block.text)},
    }


def _build_function_call(call_id: str, name: str, arguments: str) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _iter_content_logprobs(events: Sequence[Event]) -> Iterable[DecodedLogprob]:
    return (token for event in events if isinstance(event, Logprobs) for token in event.tokens)


def _build_logprobs_field(tokens: Iterable[DecodedLogprob]) -> dict[str, Any]:
    return {"content": format_logprobs(tokens), "refusal": None}


def _build_usage(finishes: dict[int, Finish]) -> dict[str, Any]:
    """Build the `usage` field from `finishes`. The choices share one prompt, which is counted once."""
    usages = [finish.usage for finish in finishes.values()]
    # A failed choice may have no count.
    prompt = max((finishes[choice].usage for choice in sorted(finishes)), key=attrgetter("prompt_tokens"))
    completion_tokens = sum(usage.completion_tokens for usage in usages)
    return {
        "prompt_tokens": prompt.prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt.prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": prompt.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": sum(usage.reasoning_tokens for usage in usages)},
    }
