"""Serialization of events as a Responses stream or as one response object."""

import time
from collections.abc import Sequence
from typing import Any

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
from turnwright.protocol.custom_input import CustomInputDecoder, extract_custom_input
from turnwright.protocol.json_reader import JsonObjectReader, get_first_non_null
from turnwright.protocol.logprobs import format_logprobs
from turnwright.protocol.opaque_reasoning import encode_reasoning
from turnwright.protocol.openai_errors import build_error_body, build_openai_error_response
from turnwright.protocol.responses.client_tools import (
    ARGUMENTS_KEYS,
    build_call_item_fields,
    build_client_tool,
)
from turnwright.protocol.responses.tool_registry import ToolRegistry
from turnwright.protocol.sse import EVENT_STREAM, SLOT, build_event_template, encode_json, encode_named_event
from turnwright.types.events import DecodedLogprob, Event, Finish, Usage
from turnwright.types.request import Request, Sampling

_FUNCTION_FIELDS = {"description": None, "parameters": None, "strict": False}


def build_echoed_fields(body: JsonObjectReader, request: Request) -> dict[str, Any]:
    reasoning = body.get_object("reasoning")
    return {
        "instructions": body.get("instructions"),
        "tools": [
            _FUNCTION_FIELDS | tool if tool["type"] == "function" else tool
            for tool in body.get_array("tools")
            if tool["type"] in ("function", "custom", "namespace")
            or build_client_tool(JsonObjectReader(tool))
        ],
        "tool_choice": body.get("tool_choice") or "auto",
        "parallel_tool_calls": request.parallel_calls,
        "text": {"format": body.get_object("text").get("format") or {"type": "text"}},
        "reasoning": {"effort": reasoning.get("effort"), "summary": reasoning.get_string("summary")},
        "max_output_tokens": request.max_tokens,
        "top_logprobs": request.top_logprobs or 0,
        "metadata": body.get_dict("metadata") or {},
        "prompt_cache_key": request.cache_key,
        "safety_identifier": body.get_string("safety_identifier"),
        "max_tool_calls": None,
        "truncation": "disabled",
        "service_tier": "default",
        "background": False,
    }


def build_echoed_sampling(sampling: Sampling) -> dict[str, float]:
    return {
        "temperature": get_first_non_null(sampling.temperature, 1.0),
        "top_p": get_first_non_null(sampling.top_p, 1.0),
        "presence_penalty": sampling.presence_penalty or 0.0,
        "frequency_penalty": sampling.frequency_penalty or 0.0,
    }


# By item type: its id's prefix, and the name that its delta and done events share.
_ITEMS = {
    "reasoning": ("rs", "response.reasoning_text"),
    "message": ("msg", "response.output_text"),
    "function_call": ("fc", "response.function_call_arguments"),
    "custom_tool_call": ("ctc", "response.custom_tool_call_input"),
    "shell_call": ("sh", ""),
    "local_shell_call": ("lsh", ""),
    "apply_patch_call": ("apc", ""),
    "tool_search_call": ("tsc", ""),
}
_SUMMARY = "response.reasoning_summary"


class ResponsesWriter(ContentBlockBuilder):
    def __init__(
        self,
        metadata: ResponseMetadata,
        *,
        stream: bool,
        catalogue: ToolRegistry,
        echoed: dict[str, Any],
        seals: bool,
    ) -> None:
        super().__init__()
        self.ended = False
        self.response: dict[str, Any] | None = None  # set once it has finished without failing
        self._metadata = metadata
        self._stream = stream
        self._registry = catalogue
        self._echoed = echoed | build_echoed_sampling(metadata.sampling)
        self._encodes_reasoning = seals
        self._sequence = -1
        self._final_bytes = b""  # `response` as it was encoded: the whole body, or the stream's last frame
        self._output: list[dict[str, Any]] = []  # the finished items
        self._truncated = False
        self._delta = b""  # the open item's frame
        self._summary_delta = b""  # and its second one, if it is reasoning
        self._input: CustomInputDecoder | None = None  # while a custom tool's call is open

    def start(self) -> bytes:
        return self._encode_progress_event("response.created") + self._encode_progress_event(
            "response.in_progress"
        )

    def encode_events(self, choice: int, events: Sequence[Event]) -> bytes:
        return b"" if self.ended else self.feed(events)

    def encode_heartbeat(self) -> bytes:
        """Encode a `response.in_progress` event, since Codex's idle timer ignores SSE comments."""
        return b"" if self.ended else self._encode_progress_event("response.in_progress")

    def abort(self, error: ApiError) -> bytes:
        return b"" if self.ended else self._encode_failure(error, None)

    def build_response(self, choices: Sequence[Sequence[Event]]) -> HttpResponse:
        finishes = collect_finishes(choices)
        if error := find_api_error(finishes):
            if error.code == OVERFLOW:
                return self.build_error_response(error)
            return HttpResponse(
                error.status, encode_json(build_error_body(error) | build_faults_field(finishes))
            )
        blocks = build_content_blocks(choices[0])
        truncated_block = blocks.open if finishes[0].reason == "length" else None
        self._output = [
            self._build_item(block, "incomplete" if block is truncated_block else "completed")
            for block in blocks.complete_blocks
        ]
        self._final_bytes = encode_json(self._finalize_response(finishes[0]))
        return HttpResponse(200, self._final_bytes)

    def build_error_response(self, error: ApiError) -> HttpResponse:
        """Build the response for `error`. A streamed context overflow is sent as `response.failed`, as Codex
        requires.
        """
        if self._stream and error.code == OVERFLOW:
            return HttpResponse(200, self.start() + self.abort(error), EVENT_STREAM)
        return build_openai_error_response(error)

    def on_open(self, block: ContentBlock) -> bytes:
        if self._get_item_type(block) in ARGUMENTS_KEYS:
            return b""  # This item type has no partial form, so it is sent when complete.
        item = self._build_item(block, "in_progress")
        kind = item["type"]
        self._input = CustomInputDecoder() if kind == "custom_tool_call" else None
        delta = {"sequence_number": SLOT, **self._build_index_fields(block), "delta": SLOT}
        self._delta = build_event_template(
            encode_named_event(
                f"{_ITEMS[kind][1]}.delta", delta | ({"logprobs": []} if kind == "message" else {})
            )
        )
        frames = self._encode_event("response.output_item.added", {"output_index": block.index, "item": item})
        if block.kind != "call":
            frames += self._encode_event(
                "response.content_part.added",
                self._build_index_fields(block) | {"part": _build_content_part(block)},
            )
        if block.kind == "reasoning":
            index_fields = self._build_summary_index_fields(block)
            delta = {"sequence_number": SLOT, **index_fields, "delta": SLOT}
            self._summary_delta = build_event_template(encode_named_event(f"{_SUMMARY}_text.delta", delta))
            frames += self._encode_event(
                f"{_SUMMARY}_part.added", index_fields | {"part": _build_summary_part(block)}
            )
        return frames

    def on_text(self, block: ContentBlock, text: str) -> bytes:
        if block.kind == "reasoning":
            return self._encode_delta(self._delta, text) + self._encode_delta(self._summary_delta, text)
        if block.kind == "call" and self._get_item_type(block) in ARGUMENTS_KEYS:
            return b""
        if self._input:
            text = self._input.feed(text)
        return self._encode_delta(self._delta, text)

    def on_logprobs(self, block: ContentBlock, tokens: Sequence[DecodedLogprob]) -> bytes:
        return self._encode_event(
            "response.output_text.delta",
            self._build_index_fields(block) | {"delta": "", "logprobs": format_logprobs(tokens)},
        )

    def on_close(self, block: ContentBlock) -> bytes:
        item = self._build_item(block, "incomplete" if self._truncated else "completed")
        self._output.append(item)
        index_fields = self._build_index_fields(block)
        done = f"{_ITEMS[item['type']][1]}.done"
        if item["type"] in ARGUMENTS_KEYS:
            added = {"output_index": block.index, "item": item | {"status": "in_progress"}}
            frames = self._encode_event("response.output_item.added", added)
        elif self._input:
            frames = self._encode_delta(self._delta, item["input"][self._input.sent_characters :])
            frames += self._encode_event(done, index_fields | {"input": item["input"]})
        elif block.kind == "call":
            frames = self._encode_event(
                done, index_fields | {"name": item["name"], "arguments": item["arguments"]}
            )
        else:
            part = item["content"][0]
            frames = self._encode_event(
                done, index_fields | {key: part[key] for key in ("text", "logprobs") if key in part}
            )
            frames += self._encode_event("response.content_part.done", index_fields | {"part": part})
        if block.kind == "reasoning":
            index_fields = self._build_summary_index_fields(block)
            frames += self._encode_event(f"{_SUMMARY}_text.done", index_fields | {"text": block.text})
            frames += self._encode_event(
                f"{_SUMMARY}_part.done", index_fields | {"part": _build_summary_part(block)}
            )
        return frames + self._encode_event(
            "response.output_item.done", {"output_index": block.index, "item": item}
        )

    def on_finish(self, finish: Finish) -> bytes:
        if finish.failure:
            return self._encode_failure(ApiError.from_cause(finish.failure), finish)
        self.ended = True
        self._truncated = finish.reason == "length"
        frames = self.close()
        self._sequence += 1
        if finish.kept_reasoning is not None or finish.kept_content is not None:
            self._remove_discarded_text(finish)
        self._final_bytes = self._encode_final_event(self._finalize_response(finish))
        return frames + self._final_bytes

    def report_store_error(self, encoded: bytes, cause: str) -> bytes:
        """Return `encoded`, which ends with the finished response, with `store` false and its `cause`."""
        assert self.response
        report = self.response.get("turnwright", {"faults": [], "discarded_tokens": 0})
        response = self.response | {"store": False, "turnwright": report | {"store_error": cause}}
        final_bytes = self._encode_final_event(response) if self.ended else encode_json(response)
        return encoded.removesuffix(self._final_bytes) + final_bytes

    def _remove_discarded_text(self, finish: Finish) -> None:
        """Rebuild the streamed items with the text that `finish` keeps, for the final event and the store."""
        kept = {"reasoning": finish.kept_reasoning, "content": finish.kept_content}
        for index, block in enumerate(self.complete_blocks):
            if (text := kept.get(block.kind)) is not None:
                length = len(block.text)
                kept[block.kind], block.fragments, block.logprobs = text[length:], [text[:length]], []
                self._output[index] = self._build_item(block, self._output[index]["status"])

    def _encode_final_event(self, response: dict[str, Any]) -> bytes:
        report = {"turnwright": response["turnwright"]} if "turnwright" in response else {}
        fields = {"sequence_number": self._sequence, "response": response, **report}
        return encode_named_event(f"response.{response['status']}", fields)

    def _encode_failure(self, error: ApiError, finish: Finish | None) -> bytes:
        self.ended = True
        faults = build_faults_field({0: finish}) if finish else {}
        response = self._build_response_object("failed") | {
            "error": {"code": error.code or "server_error", "message": error.message},
            "usage": _build_usage(finish.usage) if finish else None,
        }
        return self._encode_event("response.failed", {"response": response | faults, **faults})

    def _encode_event(self, kind: str, fields: dict[str, Any]) -> bytes:
        self._sequence += 1
        return encode_named_event(kind, {"sequence_number": self._sequence, **fields})

    def _encode_delta(self, frame: bytes, text: str) -> bytes:
        if not text:
            return b""
        self._sequence += 1
        return frame % (b"%d" % self._sequence, encode_json(text))

    def _encode_progress_event(self, kind: str) -> bytes:
        return self._encode_event(
            kind, {"response": self._build_response_object("in_progress") | {"output": []}}
        )

    def _finalize_response(self, finish: Finish) -> dict[str, Any]:
        if finish.reason == "length":
            response = self._build_response_object("incomplete") | {
                "incomplete_details": {"reason": "max_output_tokens"}
            }
        else:
            response = self._build_response_object("completed") | {"completed_at": int(time.time())}
        self.response = response | {"usage": _build_usage(finish.usage)} | build_faults_field({0: finish})
        return self.response

    def _build_response_object(self, status: str) -> dict[str, Any]:
        return {
            "id": f"resp_{self._metadata.id}",
            "object": "response",
            "created_at": self._metadata.created,
            "completed_at": None,
            "status": status,
            "model": self._metadata.model,
            "output": self._output,
            "usage": None,
            "error": None,
            "incomplete_details": None,
            **self._echoed,
            "store": self._metadata.is_stored,
            "previous_response_id": self._metadata.previous_id,
        }

    def _get_item_type(self, block: ContentBlock) -> str:
        if block.kind == "call":
            return self._registry.get_tool(block.name).item_type
        return "message" if block.kind == "content" else "reasoning"

    def _build_item_id(self, block: ContentBlock) -> str:
        return f"{_ITEMS[self._get_item_type(block)][0]}_{self._metadata.id}{block.index:04x}"

    def _build_index_fields(self, block: ContentBlock) -> dict[str, Any]:
        index_fields = {"item_id": self._build_item_id(block), "output_index": block.index}
        return index_fields if block.kind == "call" else index_fields | {"content_index": 0}

    def _build_summary_index_fields(self, block: ContentBlock) -> dict[str, Any]:
        return {"item_id": self._build_item_id(block), "output_index": block.index, "summary_index": 0}

    def _build_item(self, block: ContentBlock, status: str) -> dict[str, Any]:
        item: dict[str, Any] = {
            "id": self._build_item_id(block),
            "type": self._get_item_type(block),
            "status": status,
        }
        finished = status != "in_progress"
        if block.kind == "call":
            tool = self._registry.get_tool(block.name)
            if tool.item_type in ARGUMENTS_KEYS:
                return item | {"call_id": block.call_id} | build_call_item_fields(tool.item_type, block.text)
            item |= {"call_id": block.call_id, "name": tool.name}
            if tool.namespace:
                item["namespace"] = tool.namespace
            if tool.item_type == "custom_tool_call":
                return item | {"input": extract_custom_input(block.text) if finished else ""}
            return item | {"arguments": block.text}
        item["content"] = [_build_content_part(block)] if finished else []
        if block.kind == "content":
            return item | {"role": "assistant"}
        if self._encodes_reasoning and finished:
            item["encrypted_content"] = encode_reasoning(block.text)
        return item | {"summary": [_build_summary_part(block)] if finished else []}


def _build_summary_part(block: ContentBlock) -> dict[str, Any]:
    """Build a summary part with the full reasoning of `block`, since the AI SDK and others read only
    summaries.
    """
    return {"type": "summary_text", "text": block.text}


def _build_content_part(block: ContentBlock) -> dict[str, Any]:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {
        "type": "output_text",
        "text": block.text,
        "annotations": [],
        "logprobs": format_logprobs(block.logprobs),
    }


def _build_usage(usage: Usage) -> dict[str, Any]:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
