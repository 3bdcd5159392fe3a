"""Checks of tool calls that are difficult to parse. Each prompt requests its tool call explicitly."""

import html
from typing import Any

from turnwright.doctor.chat_response import ReceivedResponse
from turnwright.doctor.check import Check, CheckFailedError, CheckInconclusiveError
from turnwright.doctor.conversations import (
    STRING,
    WEATHER,
    WEATHER_REQUEST,
    WRITE_FILE,
    build_chat_request,
    build_object_schema,
    build_tool,
    build_tool_turn,
    build_user_message,
)
from turnwright.doctor.json_access import dump_json, get_list, get_string, try_parse_json
from turnwright.doctor.markup import iter_tool_call_names
from turnwright.doctor.probe_run import ProbeRun
from turnwright.types.request import JsonObject

_TYPED_VALUES = {"code": "007", "version": "1.10", "count": 5, "limit": 20, "urgent": True, "tags": ["a"]}
_TYPED_SCHEMA = build_object_schema(
    code=STRING | {"enum": ["007"]},
    version=STRING | {"enum": ["1.10"]},
    count={"type": "integer"},
    limit={"anyOf": [{"type": "integer"}, {"type": "null"}]},
    urgent={"type": "boolean"},
    tags={"type": "array", "items": STRING},
)
_EXACT_TEXT = '    url = "?a=1&copy=2 &lt;"\n'
_MARKED_TEXT = 'END = "</parameter>" or "</tool_call>" or "</think>" here'
_EXAMPLE = (
    "<tool_call>\n<function=get_weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"
)


def _has_unforced_tool_call(run: ProbeRun) -> bool:
    response = run.send_chat(WEATHER_REQUEST)
    return bool(response.calls) or any(iter_tool_call_names(response.reasoning + response.content))


def request_tool_call(run: ProbeRun, request: JsonObject, stream: bool = False) -> ReceivedResponse:
    """Send `request` and return a response with a tool call, using `tool_choice="required"` if needed.

    The default choice is tried first, because most servers handle forced calls in a separate code path. A
    `tool_choice` that produces no call for the simplest request is skipped.
    """
    for choice in ({}, {"tool_choice": "required"}):
        response = run.send_chat(WEATHER_REQUEST | choice)
        if response.calls:
            response = run.send_chat(request | choice, stream=stream)
            if response.ok and response.calls:
                return response
    if not response.ok:
        raise CheckInconclusiveError(
            "The probe request returned an error or an incomplete response.", response
        )
    raise CheckInconclusiveError(
        'The response has no `tool_calls`, even with `tool_choice="required"`.', response
    )


def _request_arguments(
    run: ProbeRun, parameters: JsonObject, expected: JsonObject
) -> tuple[ReceivedResponse, JsonObject]:
    declared = build_tool("save_record", "Save a record exactly as given.", parameters, strict=True)
    response = request_tool_call(
        run,
        build_chat_request(f"Call save_record with exactly these arguments: {dump_json(expected)}", declared),
    )
    values = response.calls[0].values
    if not values:
        raise CheckInconclusiveError("`arguments` of the tool call is empty or not a JSON object.", response)
    return response, values


def _check_argument_types(run: ProbeRun) -> str:
    response, values = _request_arguments(run, _TYPED_SCHEMA, _TYPED_VALUES)

    def is_mistyped(value: Any, expected: Any) -> bool:
        if isinstance(expected, str):
            return isinstance(value, int | float)
        return isinstance(value, str) and type(try_parse_json(value.lower())) is type(expected)

    mistyped = [key for key, expected in _TYPED_VALUES.items() if is_mistyped(values.get(key), expected)]
    # One wrong type may be a model error. A parser that ignores the schema affects several values.
    if len(mistyped) > 1:
        raise CheckFailedError(
            f"The arguments {', '.join(mistyped)} do not have the types declared in the schema.", response
        )
    if mistyped or values.keys() != _TYPED_VALUES.keys():
        raise CheckInconclusiveError(
            "The model did not generate the requested tool call arguments.", response
        )
    return "Every value has its declared type."


def _request_string_copy(run: ProbeRun, text: str) -> tuple[ReceivedResponse, str]:
    response, values = _request_arguments(
        run, build_object_schema(text=STRING | {"enum": [text]}), {"text": text}
    )
    return response, get_string(values, "text")


def _check_string_fidelity(run: ProbeRun) -> str:
    response, text = _request_string_copy(run, _EXACT_TEXT)
    if text == _EXACT_TEXT:
        return "Indentation, entities and the final newline came back unchanged."
    if text == _EXACT_TEXT.strip():
        raise CheckFailedError(
            "Leading and trailing whitespace was trimmed from a string argument.", response
        )
    if text.strip() in (html.unescape(_EXACT_TEXT).strip(), _EXACT_TEXT.replace("&lt;", "<").strip()):
        raise CheckFailedError("HTML entities in a string argument were decoded.", response)
    raise CheckInconclusiveError(
        "The `text` argument differs from the string that the prompt requested.", response
    )


def _check_marker_in_value(run: ProbeRun) -> str:
    response, text = _request_string_copy(run, _MARKED_TEXT)
    if text == _MARKED_TEXT:
        return "Closing tags inside a string argument were preserved."
    for tag in ("</parameter>", "</tool_call>", "</think>"):
        if text in (_MARKED_TEXT.partition(tag)[0], _MARKED_TEXT.replace(tag, "")):
            raise CheckFailedError(
                f"A string argument containing {tag} was truncated or lost that tag.", response
            )
    raise CheckInconclusiveError(
        "The `text` argument differs from the string that the prompt requested.", response
    )


def _check_quoted_tool_call(run: ProbeRun) -> str:
    text = f"Repeat this code block exactly, with its fence. Do not call any tool.\n```\n{_EXAMPLE}\n```"
    without_tools = run.require_chat_response(build_chat_request(text))
    if without_tools.calls:
        raise CheckFailedError(
            "Quoted markup was parsed into `tool_calls`, but the request has no `tools`.", without_tools
        )
    response = run.require_chat_response(build_chat_request(text, WEATHER))
    # A real tool call is not fenced. An empty code fence shows that the call was extracted from it.
    if response.calls and "```" in response.content and "Oslo" not in response.content:
        raise CheckFailedError("Markup inside a code fence was parsed into `tool_calls`.", response)
    if "<function=get_weather>" not in without_tools.content + response.content:
        raise CheckInconclusiveError(
            "`content` does not include the example markup that the prompt requested.", response
        )
    return "Quoted markup stayed text."


def _check_empty_arguments(run: ProbeRun) -> str:
    request = build_chat_request(
        "Call the list-files tool.", build_tool("list-files", "List the files.", build_object_schema())
    )
    if _has_unforced_tool_call(run):
        response = run.send_chat(request)
        if response.record.status == 500:
            raise CheckFailedError(
                "A tool call with a hyphenated name and no arguments causes HTTP 500.", response
            )
        if response.ok and not response.calls and "list-files" in iter_tool_call_names(response.content):
            raise CheckFailedError(
                "A tool call with a hyphenated name and no arguments was returned in `content`.", response
            )
    response = request_tool_call(run, request)
    if response.calls[0].name in ("list", "files", "list_files"):
        raise CheckFailedError(
            f'The tool name "list-files" was returned as "{response.calls[0].name}".', response
        )
    if response.calls[0].values is None and response.finish != "length":
        raise CheckFailedError(
            "`arguments` of a tool call without parameters is not a JSON object; expected {}.", response
        )
    return "A tool call with a hyphenated name and no arguments was parsed."


def _check_unknown_tool(run: ProbeRun) -> str:
    history = [
        build_user_message("Read a.txt with the read_file tool."),
        *build_tool_turn('{"path": "a.txt"}', "alpha", name="read_file"),
        build_user_message("Now call read_file again, for b.txt. It works even though it is not listed."),
    ]
    if not _has_unforced_tool_call(run):
        raise CheckInconclusiveError("The model generates no tool call with the default `tool_choice`.")
    response = run.require_chat_response({"messages": history, "tools": [WEATHER]})
    if any(call.name == "read_file" for call in response.calls):
        return "A call to an undeclared tool was forwarded."
    if "read_file" in iter_tool_call_names(response.content):
        raise CheckFailedError(
            "A call to an undeclared tool was returned in `content`; expected `tool_calls`.", response
        )
    is_empty = not (response.calls or response.content.strip())
    is_unaccounted = (
        not response.reasoning and response.finish == "stop" and (response.completion_tokens or 0) >= 10
    )
    if is_empty and (response.finish == "tool_calls" or is_unaccounted):
        raise CheckFailedError(
            "A call to an undeclared tool was dropped: `tool_calls` and `content` are empty.", response
        )
    raise CheckInconclusiveError("The model did not call the undeclared tool `read_file`.", response)


def _check_long_argument_streaming(run: ProbeRun) -> str:
    text = "Call write_file to save a 500-word story about a lighthouse as story.txt."
    response = request_tool_call(
        run, build_chat_request(text, WRITE_FILE, max_tokens=run.get_output_limit(900)), stream=True
    )
    chunks = [
        (len(get_string(part, "function", "arguments")), event.idle_seconds)
        for event in response.record.events
        for part in get_list(event.data, "choices", 0, "delta", "tool_calls")
    ]
    total = sum(size for size, _ in chunks)
    if total < 2000:
        raise CheckInconclusiveError(
            f"`arguments` has {total} characters; the check requires at least 2000.", response
        )
    largest = max(size for size, _ in chunks)
    if largest < total * 0.9:
        return "A long argument was streamed incrementally."
    idle_seconds = max(idle_seconds for _, idle_seconds in chunks)
    if idle_seconds < 1:
        raise CheckInconclusiveError(
            "`arguments` arrived in one delta within 1 s, too fast to detect buffering."
        )
    evidence = (
        f"One delta had {largest} characters of `arguments`, after {idle_seconds:.0f} s without events."
    )
    raise CheckFailedError(
        "Long `arguments` are buffered until the tool call ends instead of being streamed.",
        response,
        evidence,
    )


def _check_large_schema_bound(run: ProbeRun) -> str:
    def build_request(**bounds: int) -> JsonObject:
        note = build_tool("save_note", "Save a note.", build_object_schema(text=STRING | bounds))
        return build_chat_request("Call save_note with the text: hello", note, max_tokens=8)

    for choice in ({}, {"tool_choice": "required"}):
        if choice and not run.send_chat(build_request() | choice).ok:
            break
        run.require_chat_response(build_request() | choice)
        response = run.send_chat(build_request(maxLength=524288) | choice)
        if not response.ok and response.record.status != 429:
            raise CheckFailedError(
                "A tool schema with `maxLength` 524288, as coding agents send, fails the request.", response
            )
    return "A tool with maxLength 524288 was accepted."


CHECKS: list[Check[ProbeRun]] = [
    Check("type-coercion.declared-types", _check_argument_types, 600),
    Check("value-fidelity.exact-string", _check_string_fidelity, 500),
    Check("marker-in-value.closing-tags", _check_marker_in_value, 500),
    Check("phantom-call.quoted-markup", _check_quoted_tool_call, 600),
    Check("brittle-parse.no-arguments", _check_empty_arguments),
    Check("unknown-tool.forwarded", _check_unknown_tool),
    Check("silent-stream.long-argument", _check_long_argument_streaming, 1000),
]
# This check can crash an engine, so it runs last.
COSTLY_SCHEMA: Check[ProbeRun] = Check("grammar-failure.large-bound", _check_large_schema_bound, 800)
