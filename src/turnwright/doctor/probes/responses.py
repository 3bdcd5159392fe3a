"""Checks of the OpenAI Responses API features that coding agents require, if the endpoint serves it."""

from typing import Any

from turnwright.doctor.check import Check, CheckFailedError, CheckInconclusiveError, CheckSkippedError
from turnwright.doctor.client import HttpRecord
from turnwright.doctor.conversations import (
    COUNTING,
    QUESTION,
    REASONING_TEXT,
    WEATHER,
    WEATHER_QUESTION,
    build_user_message,
)
from turnwright.doctor.json_access import dump_json, get_int, get_list, get_path, get_string, try_parse_json
from turnwright.doctor.probe_run import ProbeRun
from turnwright.doctor.probes.limits import build_oversized_text
from turnwright.doctor.probes.optional_routes import post_to_optional_route, require_accepted, require_success
from turnwright.types.request import JsonObject

_MIN_OUTPUT_TOKENS = 16  # OpenAI rejects lower values
_TOOL = {"type": "function", **WEATHER["function"]}
_AGENT_TOOLS: list[JsonObject] = [
    {"type": "custom", "name": "apply_patch", "description": "Apply a patch."},
    {"type": "namespace", "name": "maps", "description": "Map tools.", "tools": [_TOOL]},
    {"type": "web_search"},
]


def _post_request(run: ProbeRun, request: JsonObject) -> HttpRecord:
    probe_request = {"input": "Say hello.", "max_output_tokens": _MIN_OUTPUT_TOKENS, "store": False}
    return post_to_optional_route(
        run,
        "responses",
        probe_request,
        probe_request | {"max_output_tokens": run.get_output_limit(160)} | request,
    )


def _require_response(run: ProbeRun, request: JsonObject) -> HttpRecord:
    return require_success(_post_request(run, request))


def _require_usage(response: Any, record: HttpRecord) -> None:
    counts = [get_int(response, "usage", f"{name}_tokens") for name in ("input", "output", "total")]
    if not get_string(response, "id") or None in counts:
        raise CheckFailedError(
            "The response is missing `id`, `input_tokens`, `output_tokens` or `total_tokens`.",
            record,
            dump_json(response),
        )


def _check_non_streaming_response(run: ProbeRun) -> str:
    record = _require_response(run, {"input": QUESTION})
    if get_path(record.json, "object") != "response" or not isinstance(get_path(record.json, "output"), list):
        raise CheckFailedError("The body is not a `response` object with an `output` list.", record)
    _require_usage(record.json, record)
    return "The body is a valid response object."


def _parse_streamed_items(record: HttpRecord) -> list[Any]:
    """Return the completed output items of `record`. Raise `CheckFailedError` if events are out of order.

    Agents keep only the completed items, not the deltas.
    """
    events = [event.data for event in record.events if event.text != "[DONE]"]
    kinds = [get_string(event, "type") for event in events]
    if kinds[-1:] == ["response.failed"]:
        raise CheckInconclusiveError(
            "The stream ended with `response.failed`.", record, dump_json(events[-1])
        )
    if kinds[:1] != ["response.created"] or kinds[-1] not in ("response.completed", "response.incomplete"):
        raise CheckFailedError(
            "The stream must start with `response.created` and end with `response.completed`.",
            record,
            " ".join(kinds),
        )
    _require_usage(get_path(events[-1], "response"), record)
    items, open_items = [], 0
    for kind, event in zip(kinds, events, strict=True):
        if kind == "response.output_item.added":
            open_items += 1
        elif kind == "response.output_item.done":
            open_items = max(0, open_items - 1)
            items.append(get_path(event, "item"))
        elif kind.endswith(".delta") and not open_items:
            raise CheckFailedError(
                "A delta event precedes the `response.output_item.added` of its item.",
                record,
                dump_json(event),
            )
    if kinds[-1] == "response.incomplete" or get_path(events[-1], "response", "status") == "incomplete":
        raise CheckInconclusiveError("The response reached `max_output_tokens` and is incomplete.")
    streamed = "".join(
        get_string(e, "delta") for e in events if e and get_path(e, "type") == "response.output_text.delta"
    )
    messages = [item for item in items if get_path(item, "type") == "message"]
    finished = "".join(get_string(part, "text") for item in messages for part in get_list(item, "content"))
    if open_items or (streamed and streamed.strip() != finished.strip()):
        evidence = f"deltas: {dump_json(streamed)}\nfinished items: {dump_json(items)}"
        raise CheckFailedError(
            "`response.output_item.done` is missing or differs from the streamed deltas.", record, evidence
        )
    return items


def _check_event_order(run: ProbeRun) -> str:
    _parse_streamed_items(_require_response(run, {"input": QUESTION, "stream": True}))
    return "Events were in order, and each output item was complete."


def _check_function_call(run: ProbeRun) -> str:
    record = _require_response(
        run, {"input": WEATHER_QUESTION, "tools": [_TOOL], "tool_choice": "required", "stream": True}
    )
    calls = [item for item in _parse_streamed_items(record) if get_path(item, "type") == "function_call"]
    if not calls:
        raise CheckInconclusiveError("The response has no completed `function_call` item.")
    for call in calls:
        if not (
            get_path(call, "call_id")
            and get_path(call, "name")
            and isinstance(try_parse_json(get_string(call, "arguments")), dict)
        ):
            raise CheckFailedError(
                "A `function_call` item is missing `call_id`, `name` or JSON `arguments`.",
                record,
                dump_json(call),
            )
    return "The `function_call` item was complete."


def _check_agent_tools(run: ProbeRun) -> str:
    request = {"input": QUESTION, "max_output_tokens": _MIN_OUTPUT_TOKENS}
    _require_response(run, request | {"tools": [_TOOL]})
    for declared in _AGENT_TOOLS:
        summary = f"A {declared['type']} tool, as coding agents declare, fails the request."
        require_accepted(_post_request(run, request | {"tools": [declared]}), summary)
    return "Custom, namespace and hosted tools were accepted."


def _check_truncation(run: ProbeRun) -> str:
    record = _require_response(
        run, {"input": COUNTING, "max_output_tokens": _MIN_OUTPUT_TOKENS, "stream": True}
    )
    last = next((event.data for event in reversed(record.events) if event.data), None)
    if get_path(last, "type") == "response.incomplete":
        return "A truncated response ends with `response.incomplete`."
    if get_int(last, "response", "usage", "output_tokens") != _MIN_OUTPUT_TOKENS:
        raise CheckInconclusiveError(
            f"The response was not truncated with `max_output_tokens={_MIN_OUTPUT_TOKENS}`."
        )
    raise CheckFailedError(
        "A response truncated by `max_output_tokens` does not end with `response.incomplete`.",
        record,
        dump_json(last),
    )


def _check_overflow_error(run: ProbeRun) -> str:
    _require_response(run, {"input": QUESTION})
    record = _post_request(
        run, {"input": build_oversized_text(run), "max_output_tokens": _MIN_OUTPUT_TOKENS, "stream": True}
    )
    codes = [get_path(event.data, "response", "error", "code") for event in record.events]
    if "context_length_exceeded" in codes:
        return "An oversized prompt returns `context_length_exceeded`."
    summary = "An oversized prompt does not return `response.failed` with `context_length_exceeded`."
    if any(codes):
        raise CheckFailedError(summary, record)
    require_accepted(record, summary)
    raise CheckInconclusiveError("A prompt above the context length returned no overflow error.", record)


def _check_reasoning_replay(run: ProbeRun) -> str:
    def send_history(*items: JsonObject) -> tuple[HttpRecord, int]:
        call = {"type": "function_call", "call_id": "call00001", "name": "get_weather", "arguments": "{}"}
        output = {"type": "function_call_output", "call_id": "call00001", "output": "Sunny"}
        history = [build_user_message(WEATHER_QUESTION), *items, call, output]
        record = _require_response(
            run, {"input": history, "tools": [_TOOL], "max_output_tokens": _MIN_OUTPUT_TOKENS}
        )
        if not (tokens := get_int(record.json, "usage", "input_tokens")):
            raise CheckInconclusiveError("The response has no `usage.input_tokens`.", record)
        return record, tokens

    if not run.thinks_by_default:
        raise CheckSkippedError("The model generates no reasoning by default.")
    content = [{"type": "reasoning_text", "text": REASONING_TEXT}]
    record, tokens = send_history({"type": "reasoning", "id": "rs_1", "summary": [], "content": content})
    if tokens <= send_history()[1]:
        evidence = f"The prompt has {tokens} tokens with it and without it."
        raise CheckFailedError(
            "A `reasoning` item before a `function_call` is not rendered into the prompt.", record, evidence
        )
    return "An earlier reasoning item reached the prompt."


CHECKS: list[Check[ProbeRun]] = [
    Check("responses-api.whole", _check_non_streaming_response),
    Check("responses-api.stream", _check_event_order),
    Check("responses-api.function-call", _check_function_call),
    Check("responses-api.agent-tools", _check_agent_tools, 800),
    Check("truncation.responses", _check_truncation),
    Check("overflow-error.responses", _check_overflow_error, 0),
    Check("reasoning-replay.reasoning-item", _check_reasoning_replay),
]
