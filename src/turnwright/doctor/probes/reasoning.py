"""Checks of reasoning: its response field, the switches that disable it, and its replay in history."""

from functools import partial

from turnwright.doctor.chat_response import ReceivedResponse
from turnwright.doctor.check import Check, CheckFailedError, CheckInconclusiveError, CheckSkippedError
from turnwright.doctor.conversations import (
    QUESTION,
    REASONING_TEXT,
    WEATHER_REQUEST,
    build_assistant_message,
    build_chat_request,
    build_reasoning_fields,
    build_tool_turn,
    build_user_message,
    build_weather_request,
)
from turnwright.doctor.markup import THINK_TAG
from turnwright.doctor.probe_run import ProbeRun
from turnwright.doctor.probes.vendor import encode_vendor_prompt
from turnwright.types.request import JsonObject

_SCENARIOS: dict[str, JsonObject] = {
    "single-turn": build_chat_request(QUESTION),
    "after-plain-turn": {
        "messages": [
            build_user_message("Hi"),
            build_assistant_message("Hello!"),
            build_user_message(QUESTION),
        ]
    },
    "after-reasoning-turn": {
        "messages": [
            build_user_message("Hi"),
            build_assistant_message("Hello!", **build_reasoning_fields("A greeting.")),
            build_user_message(QUESTION),
        ]
    },
    "after-tool-result": build_weather_request(*build_tool_turn(**build_reasoning_fields())),
    "tool-call-turn": WEATHER_REQUEST,
}
_OFF_SWITCHES: dict[str, JsonObject] = {
    "chat_template_kwargs": {"chat_template_kwargs": {"enable_thinking": False, "thinking": False}},
    "thinking-type": {"thinking": {"type": "disabled"}},
    "reasoning_effort": {"reasoning_effort": "none"},
}
_NEVER_THINKS = "No response contained reasoning, with or without thinking enabled."


def _reject_think_tags(response: ReceivedResponse) -> None:
    # An unexpected tag in addition to a populated reasoning field is a marker leak, checked separately.
    if THINK_TAG.search(response.content) and not response.reasoning.strip():
        raise CheckFailedError(
            "Reasoning was returned in `content` with its tags; expected `reasoning`.", response
        )


def _has_text_prefix(text: str, other: str) -> bool:
    return bool(other.strip()) and text.strip().startswith(other.strip()[:60])


def _check_reasoning_field(request: JsonObject, run: ProbeRun) -> str:
    # If no reasoning has been observed, the first few output tokens suffice to detect it.
    request = request | ({"max_tokens": 48} if run.thinking is None else run.thinking)
    streamed = run.require_chat_response(request, stream=True)
    _reject_think_tags(streamed)
    if run.thinking is None and not streamed.reasoning.strip():
        raise CheckSkippedError(_NEVER_THINKS)
    non_streamed = run.require_chat_response(request)
    _reject_think_tags(non_streamed)
    for suspect, reference in ((streamed, non_streamed), (non_streamed, streamed)):
        evidence = f"streaming:\n{streamed.display_text}\nnon-streaming:\n{non_streamed.display_text}"
        if not suspect.reasoning.strip() and _has_text_prefix(suspect.content, reference.reasoning):
            raise CheckFailedError(
                "The same text is returned in `reasoning` or `content`, depending on `stream`.",
                suspect,
                evidence,
            )
        if (
            _has_only_reasoning(suspect)
            and reference.content.strip()
            and reference.content.strip() in suspect.reasoning
        ):
            raise CheckFailedError(
                "The content was returned in `reasoning`, and `content` is empty.", suspect, evidence
            )
    if not streamed.reasoning.strip():
        raise CheckInconclusiveError("The response has no `reasoning` in this scenario.", streamed)
    if not (streamed.content.strip() or streamed.calls):
        raise CheckInconclusiveError(
            "The response has `reasoning` but neither `content` nor `tool_calls`.", streamed
        )
    return "Reasoning arrived only in its own field."


def _has_only_reasoning(response: ReceivedResponse) -> bool:
    return (
        bool(response.reasoning.strip())
        and response.finish == "stop"
        and not (response.content.strip() or response.calls)
    )


def _check_thinking_disabled(run: ProbeRun) -> str:
    responses = (
        run.send_chat(build_chat_request(QUESTION, **switch), stream=True)
        for switch in _OFF_SWITCHES.values()
    )
    response = next((response for response in responses if response.ok), None)
    if response is None:
        raise CheckSkippedError("The endpoint rejects every request field that disables thinking.")
    _reject_think_tags(response)
    if _has_only_reasoning(response):
        raise CheckFailedError("With thinking disabled, the content was returned in `reasoning`.", response)
    if response.reasoning.strip():
        raise CheckInconclusiveError(
            "The response has `reasoning` although the request disabled thinking.", response
        )
    return "The response has `content` and no `reasoning`."


def _check_thinking_switch(switch: JsonObject, run: ProbeRun) -> str:
    if not run.thinks_by_default:
        raise CheckSkippedError("The model generates no reasoning by default.")
    request = build_chat_request(QUESTION, **switch)
    if run.send_chat(request, stream=True).record.is_rejected:
        return "The switch was rejected, not ignored."
    response = run.require_chat_response(request, stream=True)
    if response.has_reasoning:
        raise CheckFailedError(
            "The request disabled thinking and was accepted, but the response has reasoning.", response
        )
    return "Thinking was disabled."


def _check_reasoning_efforts(run: ProbeRun) -> str:
    if run.thinking is None:
        raise CheckSkippedError(_NEVER_THINKS)
    for effort in ("low", "medium", "high"):
        request = build_chat_request(QUESTION, reasoning_effort=effort, max_tokens=1)
        response = run.send_chat(request)
        if response.record.is_rejected or response.record.status == 500:
            raise CheckFailedError(
                f'`reasoning_effort="{effort}"` was rejected with HTTP {response.record.status}.', response
            )
        run.require_chat_response(request)
    return "Efforts low, medium and high were accepted."


def _check_reasoning_replay(field: str, run: ProbeRun) -> str:
    def build_history(**fields: str) -> JsonObject:
        return build_weather_request(*build_tool_turn(**fields)) | (run.thinking or {})

    without = run.inspect_prompt(build_history())
    if run.inspect_prompt(build_history(**{field: REASONING_TEXT})).count > without.count:
        return "Earlier reasoning reached the prompt."
    if (
        run.inspect_prompt(
            build_weather_request(*build_tool_turn(content=REASONING_TEXT)) | (run.thinking or {})
        ).count
        == without.count
    ):
        raise CheckInconclusiveError(
            "`prompt_tokens` does not vary with the text, so a loss is undetectable."
        )
    other = "reasoning" if field == "reasoning_content" else "reasoning_content"
    kept_under_other = run.inspect_prompt(build_history(**{other: REASONING_TEXT})).count > without.count
    if not kept_under_other:
        if run.thinking is None:
            raise CheckSkippedError(_NEVER_THINKS)
        in_loop = run.require_chat_response(_SCENARIOS["after-tool-result"] | run.thinking)
        if not in_loop.has_reasoning:
            raise CheckSkippedError(
                "The model generates no reasoning after a tool result, so replay may be unnecessary."
            )
    if run.vendor:
        vendor_ids = [
            encode_vendor_prompt(run.vendor, request).ids
            for request in (build_history(), build_history(**build_reasoning_fields()))
        ]
        if vendor_ids[0] == vendor_ids[1]:
            raise CheckSkippedError("The vendor's encoding also drops reasoning from the history.")
    raise CheckFailedError(
        f"`{field}` of a message with `tool_calls` is not rendered into the prompt.",
        run.inspect_prompt(build_history(**{field: REASONING_TEXT})).record,
        f"The prompt has {without.count} tokens with it and without it. "
        f"Under `{other}` it is {'kept' if kept_under_other else 'lost too'}.",
    )


CHECKS: list[Check[ProbeRun]] = [
    *(
        Check(f"reasoning-state.{name}", partial(_check_reasoning_field, body), 200)
        for name, body in _SCENARIOS.items()
    ),
    Check("reasoning-state.thinking-off", _check_thinking_disabled),
    *(
        Check(f"thinking-switch.{name}", partial(_check_thinking_switch, body))
        for name, body in _OFF_SWITCHES.items()
    ),
    Check("thinking-switch.effort", _check_reasoning_efforts),
    *(
        Check(f"reasoning-replay.{field}", partial(_check_reasoning_replay, field))
        for field in build_reasoning_fields()
    ),
]
