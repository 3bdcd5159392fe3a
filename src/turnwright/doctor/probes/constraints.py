"""Checks that the server enforces `tool_choice` and `response_format`, regardless of the model."""

from functools import partial

import jsonschema_rs

from turnwright.doctor.chat_response import ReceivedResponse
from turnwright.doctor.check import Check, CheckFailedError, CheckInconclusiveError
from turnwright.doctor.conversations import (
    TIME,
    TWO_CITIES_REQUEST,
    WEATHER,
    WEATHER_QUESTION,
    WEATHER_REQUEST,
    build_chat_request,
    build_object_schema,
)
from turnwright.doctor.json_access import try_parse_json
from turnwright.doctor.markup import iter_tool_call_names
from turnwright.doctor.probe_run import ProbeRun
from turnwright.doctor.probes.tool_calls import request_tool_call
from turnwright.types.request import JsonObject

_CONTENT_SCHEMA = build_object_schema(answer={"type": "integer"}, confident={"type": "boolean"})
_SCHEMA_FORMAT = {
    "type": "json_schema",
    "json_schema": {"name": "answer", "strict": True, "schema": _CONTENT_SCHEMA},
}
_JSON_QUESTION = "What is 17 + 25? Reply in JSON."


def _require_finished_response(run: ProbeRun, request: JsonObject, stream: bool) -> ReceivedResponse:
    response = run.send_chat(request, stream=stream)
    if response.record.is_rejected:
        raise CheckInconclusiveError(
            "HTTP 400 or 422 was returned, which is valid for an unsupported constraint.", response
        )
    response = run.require_chat_response(request, stream=stream)
    if response.finish == "length" and not response.calls:
        raise CheckInconclusiveError(
            "The response reached `max_tokens` before the constraint could be checked.", response
        )
    return response


def _check_tool_choice_required(run: ProbeRun) -> str:
    request = build_chat_request("Say hello to everyone in Paris.", WEATHER, tool_choice="required")
    for stream in (False, True):
        response = _require_finished_response(run, request, stream)
        if not response.calls:
            raise CheckFailedError(
                '`tool_choice="required"` was accepted, but the response has no `tool_calls`.', response
            )
    return "A call was made."


def _check_tool_choice_named(run: ProbeRun) -> str:
    choice = {"type": "function", "function": {"name": "get_time"}}
    response = _require_finished_response(
        run, build_chat_request(WEATHER_QUESTION, WEATHER, TIME, tool_choice=choice), False
    )
    if {call.name for call in response.calls} != {"get_time"}:
        raise CheckFailedError(
            "`tool_choice` named `get_time`, but `tool_calls` is empty or has another tool.", response
        )
    return "The named tool was called."


def _check_tool_choice_none(run: ProbeRun) -> str:
    for stream in (False, True):
        response = run.require_chat_response(WEATHER_REQUEST | {"tool_choice": "none"}, stream=stream)
        if response.calls or any(iter_tool_call_names(response.content)):
            raise CheckFailedError(
                '`tool_choice="none"` was accepted, but the response has a tool call or markup.', response
            )
    return "No call and no markup came back."


def _check_parallel_calls_disabled(run: ProbeRun) -> str:
    unconstrained = request_tool_call(run, TWO_CITIES_REQUEST)
    response = run.require_chat_response(unconstrained.body | {"parallel_tool_calls": False})
    if len(response.calls) > 1:
        raise CheckFailedError(
            f"`parallel_tool_calls` is false, but `tool_calls` has {len(response.calls)} entries.", response
        )
    if len(unconstrained.calls) < 2:
        raise CheckInconclusiveError(
            "The model generates only one tool call even with `parallel_tool_calls` enabled.", unconstrained
        )
    return "`parallel_tool_calls=false` limited the response to one tool call."


def _check_response_format(request: JsonObject, expected_schema: JsonObject, run: ProbeRun) -> str:
    for stream in (False, True):
        response = _require_finished_response(run, request, stream)
        if response.calls and "tools" in request:
            continue
        try:
            is_valid = jsonschema_rs.is_valid(expected_schema, try_parse_json(response.content))
        except ValueError:  # the validator rejects lone surrogates
            is_valid = False
        if not is_valid:
            raise CheckFailedError(
                "`response_format` was accepted, but `content` does not match its schema.", response
            )
    return "`content` matches `response_format`."


CHECKS: list[Check[ProbeRun]] = [
    Check("tool-choice.required", _check_tool_choice_required, 600),
    Check("tool-choice.named", _check_tool_choice_named),
    Check("tool-choice.none", _check_tool_choice_none, 600),
    Check("tool-choice.single-call", _check_parallel_calls_disabled, 600),
    Check(
        "response-format.json-schema",
        partial(
            _check_response_format,
            build_chat_request(_JSON_QUESTION, response_format=_SCHEMA_FORMAT),
            _CONTENT_SCHEMA,
        ),
    ),
    Check(
        "response-format.json-object",
        partial(
            _check_response_format,
            build_chat_request(_JSON_QUESTION, response_format={"type": "json_object"}),
            {"type": "object"},
        ),
    ),
    Check(
        "response-format.with-tools",
        partial(
            _check_response_format, WEATHER_REQUEST | {"response_format": _SCHEMA_FORMAT}, _CONTENT_SCHEMA
        ),
        600,
    ),
]
