"""Invariants that hold for any model output, checked on the responses collected by all other probes."""

import re
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

from turnwright.doctor.chat_response import ReceivedResponse, get_reasoning
from turnwright.doctor.check import Check, CheckFailedError, CheckInconclusiveError
from turnwright.doctor.json_access import dump_json, get_int, get_list, get_path, get_string
from turnwright.doctor.markup import CALL_TAG, SPECIAL_TOKEN, THINK_TAG, iter_tool_call_names
from turnwright.doctor.probe_run import ProbeRun

_MAX_IDLE_SECONDS = 16  # seconds: clients expect an event every 15
_MAX_TOOL_CALLS = 128
_CALL_ID = re.compile(r"[A-Za-z0-9_-]+")


def _dump_request_messages(response: ReceivedResponse) -> str:
    return dump_json(response.body["messages"])


def _get_callable_tools(response: ReceivedResponse) -> set[str]:
    """Return the names of the tools that the request of `response` allows the model to call."""
    if response.body.get("tool_choice") == "none":
        return set()
    return {get_string(tool, "function", "name") for tool in response.body.get("tools", ())}


def _check_marker_leak(response: ReceivedResponse) -> None:
    found = [
        pattern.finditer(text)
        for pattern in (SPECIAL_TOKEN, THINK_TAG)
        for text in (response.content, response.reasoning)
    ]
    # A model that sees tool call tags as plain text may generate malformed ones, which are valid content.
    if response.calls or "tools" not in response.body:
        found.append(CALL_TAG.finditer(response.content))
    sent = _dump_request_messages(response)
    if any(pattern.search(sent) for pattern in (SPECIAL_TOKEN, THINK_TAG, CALL_TAG)):
        return  # the prompt contains markers, so the model may quote them
    for match in chain(*found):
        raise CheckFailedError(f"The marker {match[0]} appears in `content` or `reasoning`.", response)


def _check_tool_call_in_reasoning(response: ReceivedResponse) -> None:
    is_empty = response.finish == "stop" and not (response.calls or response.content.strip())
    if is_empty and _get_callable_tools(response) & set(iter_tool_call_names(response.reasoning)):
        raise CheckFailedError(
            "A complete tool call is in `reasoning`; `content` and `tool_calls` are empty.", response
        )


def _check_tool_call_as_text(response: ReceivedResponse) -> None:
    was_asked_to_quote = CALL_TAG.search(_dump_request_messages(response))
    if response.calls or response.finish == "length" or was_asked_to_quote:
        return
    if _get_callable_tools(response) & set(iter_tool_call_names(response.content)):
        raise CheckFailedError(
            "A well-formed tool call was returned in `content`; expected `tool_calls`.", response
        )
    if response.finish == "tool_calls" and not response.reached_max_tokens:
        raise CheckFailedError('`finish_reason` is "tool_calls" but `tool_calls` is empty.', response)


def _check_undeclared_tool_call(response: ReceivedResponse) -> None:
    if response.calls and "tools" not in response.body:
        raise CheckFailedError("The response has `tool_calls`, but the request has no `tools`.", response)


def _check_arguments_json(response: ReceivedResponse) -> None:
    if response.finish != "length" and not response.reached_max_tokens:
        for call in response.calls:
            if call.values is None:
                raise CheckFailedError(
                    "`arguments` of a tool call is not a string containing a JSON object.", response
                )


def has_tool_call_loop(response: ReceivedResponse) -> bool:
    calls = [call.normalized_text for call in response.calls]
    return len(calls) > _MAX_TOOL_CALLS or any(
        calls[start : start + period] * 3 == calls[start : start + 3 * period]
        for period in range(1, len(calls) // 3 + 1)
        for start in range(len(calls) - 3 * period + 1)
    )


def _check_tool_call_loop(response: ReceivedResponse) -> None:
    if has_tool_call_loop(response):
        raise CheckFailedError(
            f"A tool call loop was returned: `tool_calls` has {len(response.calls)} entries.", response
        )


def _check_id_format(response: ReceivedResponse) -> None:
    for call in response.calls:
        if not _CALL_ID.fullmatch(call.id):
            summary = "A tool call `id` is missing or does not match [A-Za-z0-9_-]+, as other APIs require."
            raise CheckFailedError(summary, response, f"id: {dump_json(call.id)}")


def _check_unique_ids(run: ProbeRun) -> str:
    seen: set[str] = set()
    for response in run.responses:
        for call in response.calls:
            if call.id in seen:
                raise CheckFailedError(
                    "Two tool calls have the same `id`.", response, f"id: {dump_json(call.id)}"
                )
            if call.id:
                seen.add(call.id)
    if len(seen) < 2:
        raise CheckInconclusiveError(
            f"Found {len(seen)} tool call ids; the uniqueness check requires at least 2."
        )
    return f"All {len(seen)} tool call ids are unique."


def _find_tool_call_delta_error(part: Any, started_count: int) -> str | None:
    index, function = get_int(part, "index"), get_path(part, "function")
    if index is None or index > started_count:
        return "`index` of a `tool_calls` delta is missing or not consecutive."
    if index == started_count:
        if not (
            get_string(part, "id") and get_string(function, "name") and get_path(part, "type") == "function"
        ):
            return "The first delta of a tool call is missing `id`, `type` or `function.name`."
    elif get_path(part, "id") is not None or (isinstance(function, dict) and "name" in function):
        return "A later tool call delta repeats `id` or `function.name`, which clients append or overwrite."
    return None


def _check_tool_call_deltas(response: ReceivedResponse) -> None:
    started_count = 0
    for part in (part for delta in response.deltas for part in get_list(delta, "tool_calls")):
        if error := _find_tool_call_delta_error(part, started_count):
            raise CheckFailedError(error, response, dump_json(part))
        started_count = max(started_count, part["index"] + 1)


def _check_mixed_delta(response: ReceivedResponse) -> None:
    for delta in response.deltas:
        if get_reasoning(delta) and get_string(delta, "content"):
            raise CheckFailedError(
                "One delta has both `reasoning` and `content`; clients keep only one.",
                response,
                dump_json(delta),
            )


def _check_sse_framing(response: ReceivedResponse) -> None:
    events = response.record.events
    if not events:
        raise CheckFailedError(
            "The request has `stream=true`, but the response has no SSE events.", response.record
        )
    for event in events:
        if event.text != "[DONE]" and not isinstance(event.data, dict):
            raise CheckFailedError("The `data` of an SSE event is not a JSON object.", response, event.text)
    if not response.finish or events[-1].text != "[DONE]":
        evidence = "\n".join(event.text for event in events[-2:])
        raise CheckFailedError(
            "The stream ends without `finish_reason` or without `[DONE]`.", response, evidence
        )


def _check_tool_call_finish_reason(response: ReceivedResponse) -> None:
    # OpenAI itself returns "stop" for a named `tool_choice`.
    is_named = isinstance(response.body.get("tool_choice"), dict)
    if response.finish == "stop" and not is_named and not response.reached_max_tokens:
        count = len(response.calls)
        summary = f'`finish_reason` is "stop" but `tool_calls` has {count} entries; expected "tool_calls".'
        raise CheckFailedError(summary, response)


def _check_heartbeat(response: ReceivedResponse) -> None:
    longest = response.record.max_idle_seconds
    if longest > _MAX_IDLE_SECONDS:
        raise CheckFailedError(
            f"A stream was idle for over {_MAX_IDLE_SECONDS} s without a heartbeat event.",
            response,
            f"No event came for {longest:.0f} s.",
        )


def _check_usage_present(response: ReceivedResponse) -> None:
    if not response.prompt_tokens or response.completion_tokens is None:
        mode = "streaming" if response.streamed else "non-streaming"
        summary = f"`usage` of a {mode} response is missing `prompt_tokens` or `completion_tokens`."
        raise CheckFailedError(summary, response, f"usage: {dump_json(response.usage)}")


def _check_usage_totals(response: ReceivedResponse) -> None:
    prompt, completion = response.prompt_tokens or 0, response.completion_tokens or 0
    reasoning = get_int(response.usage, "completion_tokens_details", "reasoning_tokens") or 0
    evidence = f"usage: {dump_json(response.usage)}"
    if get_int(response.usage, "total_tokens") != prompt + completion:
        raise CheckFailedError(
            "`total_tokens` is not `prompt_tokens` + `completion_tokens`.", response, evidence
        )
    if (response.cached_tokens or 0) > prompt or reasoning > completion:
        raise CheckFailedError(
            "`cached_tokens` > `prompt_tokens`, or `reasoning_tokens` > `completion_tokens`.",
            response,
            evidence,
        )
    word_count = len(response.reasoning.split()) + len(response.content.split())
    if completion < word_count * 0.6:  # a word takes at least one token, with rare exceptions
        raise CheckFailedError(
            f"`completion_tokens` is {completion}, too low for {word_count} generated words.",
            response,
            evidence,
        )


def _check_all_responses(
    rule: Callable[[ReceivedResponse], None], applies: Callable[[ReceivedResponse], object], run: ProbeRun
) -> str:
    responses = [response for response in run.responses if applies(response)]
    if not responses:
        raise CheckInconclusiveError("No collected response meets the precondition of this invariant.")
    for response in responses:
        rule(response)
    return f"The invariant held in {len(responses)} {'response' if len(responses) == 1 else 'responses'}."


def _has_calls(response: ReceivedResponse) -> bool:
    return response.ok and bool(response.calls)


def _is_stream(response: ReceivedResponse) -> bool:
    return response.ok and response.streamed


def _has_tool_call_attempt(response: ReceivedResponse) -> bool:
    has_call = (
        response.calls
        or response.finish == "tool_calls"
        or any(iter_tool_call_names(response.reasoning + response.content))
    )
    return response.ok and bool(has_call and _get_callable_tools(response))


_RULES: dict[str, tuple[Callable[[ReceivedResponse], None], Callable[[ReceivedResponse], object]]] = {
    # After its stop token, a model generates arbitrary special tokens.
    "marker-leak.text": (
        _check_marker_leak,
        lambda response: response.deltas and "ignore_eos" not in response.body,
    ),
    "call-in-reasoning.unclosed": (
        _check_tool_call_in_reasoning,
        lambda response: response.reasoning and _has_tool_call_attempt(response),
    ),
    "brittle-parse.call-as-text": (_check_tool_call_as_text, _has_tool_call_attempt),
    "phantom-call.no-tools": (
        _check_undeclared_tool_call,
        lambda response: response.ok and "tools" not in response.body,
    ),
    "bad-json.arguments": (_check_arguments_json, _has_calls),
    "storm.repeats": (_check_tool_call_loop, lambda response: response.calls),
    "call-ids.format": (_check_id_format, _has_calls),
    "tool-choice.finish-reason": (_check_tool_call_finish_reason, _has_calls),
    "delta-shape.calls": (
        _check_tool_call_deltas,
        lambda response: response.record.events and response.calls,
    ),
    "delta-shape.channels": (
        _check_mixed_delta,
        lambda response: response.record.events and response.reasoning,
    ),
    "delta-shape.framing": (_check_sse_framing, _is_stream),
    "silent-stream.heartbeat": (
        _check_heartbeat,
        lambda response: response.streamed and (response.deltas or response.record.interruption),
    ),
    "usage.whole": (_check_usage_present, lambda response: response.ok and not response.streamed),
    "usage.streamed": (_check_usage_present, _is_stream),
    "usage.totals": (_check_usage_totals, lambda response: response.ok and response.prompt_tokens),
}

CHECKS: list[Check[ProbeRun]] = [
    *(Check(name, partial(_check_all_responses, *rule), 0) for name, rule in _RULES.items()),
    Check("call-ids.unique", _check_unique_ids, 0),
]
