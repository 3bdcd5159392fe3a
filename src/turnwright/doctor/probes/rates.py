"""Checks that measure intermittent faults with the endpoint's default sampling. They use the most tokens."""

from collections.abc import Callable
from functools import partial

from turnwright.doctor.chat_response import ReceivedResponse
from turnwright.doctor.check import Check, CheckFailedError, CheckInconclusiveError
from turnwright.doctor.conversations import STRING, build_chat_request, build_object_schema, build_tool
from turnwright.doctor.findings import FaultRate
from turnwright.doctor.json_access import get_string, try_parse_json
from turnwright.doctor.probe_run import ProbeRun
from turnwright.doctor.probes.invariants import has_tool_call_loop
from turnwright.types.request import JsonObject

_TOPICS = ("bridges", "compilers", "beekeeping", "tides", "railways")
_DOCUMENT = build_tool(
    "create_document", "Create a document.", build_object_schema(title=STRING, content=STRING)
)
_JSON_TEXT = STRING | {"description": "A JSON object, as a string.", "contentMediaType": "application/json"}
_WORKFLOW = build_tool("run_workflow", "Run a workflow.", build_object_schema(input=_JSON_TEXT))
_GRAPH = build_tool(
    "save_graph", "Save a graph to a file.", build_object_schema(path=STRING, graph=STRING, format=STRING)
)
_READ_FILE = build_tool("read_file", "Read one file.", build_object_schema(path=STRING))

# Returns whether a response has the fault, or None if the output is insufficient to decide.
FaultClassifier = Callable[[ReceivedResponse], bool | None]


def _has_invalid_long_arguments(response: ReceivedResponse) -> bool | None:
    if any(call.values is None for call in response.calls):
        return True
    return False if any(len(call.arguments) >= 10_000 for call in response.calls) else None


def _has_invalid_nested_json(response: ReceivedResponse) -> bool | None:
    inner = get_string(response.calls[0].values, "input").strip()
    if response.calls[0].values is None:
        return True
    return try_parse_json(inner) is None if inner.startswith(("{", "[")) else None


def _has_missing_field(response: ReceivedResponse) -> bool | None:
    values = response.calls[0].values
    if values is None or response.calls[0].name != "save_graph":
        return None
    return not values.keys() >= set(_GRAPH["function"]["parameters"]["required"])


def _measure_fault_rate(
    text: str, declared: JsonObject, tokens: int, trials: int, classify: FaultClassifier, run: ProbeRun
) -> FaultRate:
    faulty: list[ReceivedResponse] = []
    classified_count = 0
    for trial in range(trials):
        if trial == 3 and not classified_count:
            break
        request = build_chat_request(
            text.format(_TOPICS[trial % len(_TOPICS)]), declared, max_tokens=run.get_output_limit(tokens)
        )
        response = run.send_chat(request | {"temperature": None, "seed": None}, stream=True, again=True)
        # A truncated response can show a tool call loop, but no other fault.
        is_complete = response.ok and response.finish != "length"
        is_faulty = (
            classify(response) if response.calls and (is_complete or classify is has_tool_call_loop) else None
        )
        classified_count += is_faulty is not None
        if is_faulty:
            faulty.append(response)
    if not classified_count:
        raise CheckInconclusiveError("No trial produced a tool call that this check can classify.", response)
    rate = FaultRate.from_counts(len(faulty), classified_count)
    if faulty:
        raise CheckFailedError(f"The fault reached the client in {rate}.", faulty[0], rate=rate)
    return rate


def _build_rate_check(
    name: str, text: str, declared: JsonObject, tokens: int, trials: int, classify: FaultClassifier
) -> Check[ProbeRun]:
    measure = partial(_measure_fault_rate, text, declared, tokens, trials, classify)
    return Check(name, measure, trials * (tokens * 2 // 3 + 200))


CHECKS = [
    _build_rate_check(
        "bad-json.long-arguments",
        "Call create_document with a 25 KB Markdown guide to {}: about 4,000 words, with lists and code.",
        _DOCUMENT,
        10_000,
        10,
        _has_invalid_long_arguments,
    ),
    _build_rate_check(
        "bad-json.json-in-string",
        "Call run_workflow with a JSON input of about 1,000 characters: eight nested steps to research {}.",
        _WORKFLOW,
        900,
        20,
        _has_invalid_nested_json,
    ),
    _build_rate_check(
        "bad-json.omitted-fields",
        "Call save_graph to save a small graph about {} at /tmp/graph.dot.",
        _GRAPH,
        450,
        20,
        _has_missing_field,
    ),
    _build_rate_check(
        "storm.rate",
        "Read every file that you need to review the project on {}, with read_file. Start with README.md.",
        _READ_FILE,
        1200,
        20,
        has_tool_call_loop,
    ),
]
