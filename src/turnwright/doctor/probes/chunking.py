"""Checks that streaming and non-streaming responses are equivalent."""

from functools import partial

from turnwright.doctor.chat_response import ReceivedResponse
from turnwright.doctor.check import Check, CheckFailedError, CheckInconclusiveError
from turnwright.doctor.conversations import TWO_CITIES_REQUEST, build_chat_request
from turnwright.doctor.probe_run import ProbeRun
from turnwright.doctor.probes.tool_calls import request_tool_call
from turnwright.types.request import JsonObject


def _normalize_response(response: ReceivedResponse) -> tuple[object, ...]:
    # `max_tokens` may truncate a character or a tool call, and servers may return or omit the partial part.
    is_truncated = response.finish == "length"
    texts = [
        text.rstrip("\ufffd" if is_truncated else "").strip()
        for text in (response.reasoning, response.content)
    ]
    return (
        *texts,
        *(call.normalized_text for call in response.calls if not is_truncated or call.values is not None),
    )


def _check_streaming_parity(request: JsonObject, run: ProbeRun) -> str:
    if "tools" in request:
        request = request_tool_call(run, request).body
    non_streamed, streamed = (
        run.require_chat_response(request),
        run.require_chat_response(request, stream=True),
    )
    if _normalize_response(non_streamed) == _normalize_response(streamed):
        return "The streaming and non-streaming responses are equal."
    # Sampling may vary even at temperature 0. A difference counts only if each mode is reproducible.
    for stream in (True, False, False, True, True, False):
        if _normalize_response(
            run.require_chat_response(request, stream=stream, again=True)
        ) != _normalize_response(streamed if stream else non_streamed):
            raise CheckInconclusiveError(
                "Identical requests return different responses, so `stream` cannot be compared."
            )
    evidence = f"streaming:\n{streamed.display_text}\nnon-streaming:\n{non_streamed.display_text}"
    raise CheckFailedError(
        "The responses for `stream=true` and `stream=false` differ in 4 of 4 trials.", streamed, evidence
    )


CHECKS: list[Check[ProbeRun]] = [
    Check(
        "chunking.text",
        partial(_check_streaming_parity, build_chat_request("Repeat exactly: naïve 🦩 龘 1 <")),
    ),
    Check("chunking.calls", partial(_check_streaming_parity, TWO_CITIES_REQUEST), 600),
]
