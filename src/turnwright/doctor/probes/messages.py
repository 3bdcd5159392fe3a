"""Checks of the Anthropic Messages API features that coding agents require, if the endpoint serves it."""

import re
from typing import Any

from turnwright.doctor.check import Check, CheckFailedError, CheckInconclusiveError, CheckSkippedError
from turnwright.doctor.client import FILLER, HttpRecord
from turnwright.doctor.conversations import (
    COUNTING,
    QUESTION,
    REASONING_TEXT,
    WEATHER,
    WEATHER_QUESTION,
    WEATHER_REQUEST,
    build_assistant_message,
    build_chat_request,
    build_system_message,
    build_user_message,
)
from turnwright.doctor.json_access import dump_json, get_int, get_list, get_path, get_string, try_parse_json
from turnwright.doctor.probe_run import ProbeRun
from turnwright.doctor.probes.limits import build_oversized_text
from turnwright.doctor.probes.optional_routes import post_to_optional_route, require_accepted, require_success
from turnwright.types.request import JsonObject

_FUNCTION = WEATHER["function"]
_TOOL = {
    "name": _FUNCTION["name"],
    "description": _FUNCTION["description"],
    "input_schema": _FUNCTION["parameters"],
}
_DELTAS = {
    "text": {"text_delta", "citations_delta"},
    "thinking": {"thinking_delta", "signature_delta"},
    "tool_use": {"input_json_delta"},
}
_OVERFLOW_MESSAGE = re.compile(
    r"prompt is too long|prompt_too_long|input length and `max_tokens` exceed context limit"
)


def _post_request(run: ProbeRun, request: JsonObject) -> HttpRecord:
    probe_request = build_chat_request("Say hello.", max_tokens=16)
    return post_to_optional_route(
        run, "messages", probe_request, {"max_tokens": run.get_output_limit(160)} | request
    )


def _require_response(run: ProbeRun, request: JsonObject) -> HttpRecord:
    return require_success(_post_request(run, request))


def _count_input_tokens(record: HttpRecord) -> int:
    fields = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    total = sum(get_int(record.json, "usage", field) or 0 for field in fields)
    if not total:
        raise CheckInconclusiveError("`usage` of the response has no input token counts.", record)
    return total


def _check_non_streaming_response(run: ProbeRun) -> str:
    record = _require_response(run, build_chat_request(QUESTION))
    message = record.json
    counts = [get_int(message, "usage", field) for field in ("input_tokens", "output_tokens")]
    if get_path(message, "type") != "message" or not get_string(message, "stop_reason") or None in counts:
        raise CheckFailedError("The response is missing `type`, `stop_reason` or `usage`.", record)
    if any(
        get_path(block, "type") == "text" and not get_path(block, "text")
        for block in get_list(message, "content")
    ):
        raise CheckFailedError(
            "`content` has an empty `text` block, which is rejected when sent as history.", record
        )
    return "The response is a valid message object."


def _parse_streamed_blocks(record: HttpRecord) -> list[tuple[Any, list[Any]]]:
    """Return each content block of `record` with its deltas. Raise `CheckFailedError` if events are out of
    order.
    """
    events = [event.data for event in record.events if get_path(event.data, "type") != "ping"]
    kinds = [get_string(event, "type") for event in events]
    if kinds[:1] != ["message_start"] or kinds[-2:] != ["message_delta", "message_stop"]:
        summary = "The stream must start with `message_start` and end with `message_delta`, `message_stop`."
        raise CheckFailedError(summary, record, " ".join(kinds))
    blocks: list[tuple[Any, list[Any]]] = []
    is_open = False
    for kind, event in zip(kinds[1:-2], events[1:-2], strict=True):
        index = get_int(event, "index")
        if kind == "content_block_start" and not is_open and index == len(blocks):
            blocks.append((get_path(event, "content_block"), []))
            is_open = True
        elif kind == "content_block_stop" and is_open and index == len(blocks) - 1:
            is_open = False
        elif kind == "content_block_delta" and is_open and index == len(blocks) - 1:
            if get_string(event, "delta", "type") not in _DELTAS.get(get_string(blocks[-1][0], "type"), ()):
                raise CheckFailedError(
                    "The `type` of a `content_block_delta` does not match its content block.",
                    record,
                    dump_json(event),
                )
            blocks[-1][1].append(event["delta"])
        elif kind != "message_delta":
            raise CheckFailedError(
                f"A `{kind}` event with `index` {index} is out of order.", record, dump_json(event)
            )
    if is_open and get_path(events[-2], "delta", "stop_reason") != "max_tokens":
        raise CheckFailedError(
            "The last content block has no `content_block_stop` event.", record, " ".join(kinds)
        )
    for block, deltas in blocks:
        if get_path(block, "type") == "text" and not any(get_path(part, "text") for part in [block, *deltas]):
            raise CheckFailedError("The stream has an empty `text` block.", record, " ".join(kinds))
    return blocks


def _check_event_order(run: ProbeRun) -> str:
    _parse_streamed_blocks(_require_response(run, build_chat_request(QUESTION, stream=True)))
    return "Events and blocks came in order."


def _check_tool_use(run: ProbeRun) -> str:
    record = _require_response(
        run, build_chat_request(WEATHER_QUESTION, _TOOL, tool_choice={"type": "any"}, stream=True)
    )
    uses = [
        (block, deltas)
        for block, deltas in _parse_streamed_blocks(record)
        if get_path(block, "type") == "tool_use"
    ]
    reason = next(
        filter(None, (get_string(event.data, "delta", "stop_reason") for event in record.events)), ""
    )
    if not uses or reason == "max_tokens":
        raise CheckInconclusiveError("The response has no complete `tool_use` block.")
    for block, deltas in uses:
        arguments = "".join(get_string(delta, "partial_json") for delta in deltas) or "{}"
        has_id = re.fullmatch(r"[A-Za-z0-9_-]+", get_string(block, "id"))
        if not has_id or not isinstance(try_parse_json(arguments), dict) or reason != "tool_use":
            evidence = f"{dump_json(block)}\ninput: {arguments}\nstop_reason: {reason}"
            raise CheckFailedError(
                '`tool_use` requires a valid `id`, an object `input` and `stop_reason="tool_use"`.',
                record,
                evidence,
            )
    return "A call streamed as a tool_use block."


def _check_agent_request(run: ProbeRun) -> str:
    _require_response(run, build_chat_request(QUESTION))
    request = {
        "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        "messages": [
            build_user_message("Hi"),
            build_assistant_message("Hello!"),
            build_user_message(QUESTION),
            build_system_message("900 tokens left."),
        ],
        "context_management": {"edits": []},
        "max_tokens": 1,
    }
    require_accepted(
        _post_request(run, request), "A `system` role in `messages`, or an unknown field, is rejected."
    )
    return "System entries and unknown fields were accepted."


def _check_truncation(run: ProbeRun) -> str:
    record = _require_response(run, build_chat_request(COUNTING, max_tokens=3))
    if get_path(record.json, "stop_reason") == "max_tokens":
        return 'A truncated response has `stop_reason="max_tokens"`.'
    if get_int(record.json, "usage", "output_tokens") != 3:
        raise CheckInconclusiveError("The response was not truncated with `max_tokens=3`.", record)
    raise CheckFailedError(
        '`stop_reason` is not "max_tokens" for a response truncated at `max_tokens=3`.', record
    )


def _check_overflow_error(run: ProbeRun) -> str:
    _require_response(run, build_chat_request(QUESTION))
    record = _post_request(run, build_chat_request(build_oversized_text(run), max_tokens=1))
    if record.status == 400 and _OVERFLOW_MESSAGE.search(get_string(record.json, "error", "message")):
        return "An oversized prompt returns the error message that triggers compaction in agents."
    require_accepted(record, 'The overflow error is not "prompt is too long", so agents never compact.')
    raise CheckInconclusiveError("A prompt above the context length returned no overflow error.", record)


def _check_usage(run: ProbeRun) -> str:
    request = build_chat_request(QUESTION + FILLER * 300, max_tokens=1)
    _require_response(run, request)
    record = _require_response(run, request | {"max_tokens": 2})  # the same prompt again, to hit the cache
    expected = run.fetch_prompt_usage(request).count
    if abs(_count_input_tokens(record) - expected) > expected * 0.25:
        usage = dump_json(get_path(record.json, "usage"))
        evidence = f"usage: {usage}\nChat counts {expected} tokens for this prompt."
        raise CheckFailedError(
            "`input_tokens` plus cached tokens differs from the prompt length by over 25%.", record, evidence
        )
    return "input_tokens and cache reads add up to the prompt's size."


def _check_attribution_block(run: ProbeRun) -> str:
    def send_with_system(*texts: str) -> HttpRecord:
        blocks = [{"type": "text", "text": text} for text in (*texts, "Be brief.")]
        return _require_response(run, build_chat_request(QUESTION, system=blocks, max_tokens=1))

    marked = send_with_system(
        "x-anthropic-billing-header: cc_version=2.1.0.a1b; cc_entrypoint=cli; cch=3f9a2;"
    )
    extra = _count_input_tokens(marked) - _count_input_tokens(send_with_system())
    if extra > 0:
        summary = "The variable `x-anthropic-billing-header` block is rendered at the start of the prompt."
        raise CheckFailedError(summary, marked, f"The block adds {extra} tokens to the prompt.")
    return "The attribution block is dropped."


def _check_reasoning_replay(run: ProbeRun) -> str:
    def send_history(*blocks: JsonObject) -> HttpRecord:
        use = {"type": "tool_use", "id": "call00001", "name": "get_weather", "input": {"city": "Paris"}}
        result = {"type": "tool_result", "tool_use_id": "call00001", "content": "Sunny"}
        history = [{"role": "assistant", "content": [*blocks, use]}, {"role": "user", "content": [result]}]
        messages = WEATHER_REQUEST["messages"] + history
        return _require_response(
            run, {"messages": messages, "tools": [_TOOL], "thinking": {"type": "adaptive"}, "max_tokens": 1}
        )

    if not run.thinks_by_default:
        raise CheckSkippedError("The model generates no reasoning by default.")
    replayed = send_history({"type": "thinking", "thinking": REASONING_TEXT, "signature": ""})
    if _count_input_tokens(replayed) <= _count_input_tokens(send_history()):
        evidence = f"The prompt has {_count_input_tokens(replayed)} tokens with it and without it."
        raise CheckFailedError(
            "A `thinking` block before `tool_use` is not rendered into the prompt.", replayed, evidence
        )
    return "An earlier thinking block reached the prompt."


CHECKS: list[Check[ProbeRun]] = [
    Check("messages-api.whole", _check_non_streaming_response),
    Check("messages-api.stream", _check_event_order),
    Check("messages-api.tool-use", _check_tool_use),
    Check("messages-api.agent-request", _check_agent_request),
    Check("truncation.messages", _check_truncation),
    Check("overflow-error.messages", _check_overflow_error, 0),
    Check("usage.messages", _check_usage),
    Check("prefix-drift.attribution", _check_attribution_block),
    Check("reasoning-replay.thinking-block", _check_reasoning_replay),
]
