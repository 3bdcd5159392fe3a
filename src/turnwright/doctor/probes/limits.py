"""Checks of output limits, stop strings and context overflow."""

import re

from turnwright.doctor.chat_response import ReceivedResponse, ReceivedToolCall
from turnwright.doctor.check import Check, CheckFailedError, CheckInconclusiveError, CheckSkippedError
from turnwright.doctor.client import FILLER
from turnwright.doctor.conversations import COUNTING, QUESTION, WRITE_FILE, build_chat_request
from turnwright.doctor.probe_run import ProbeRun
from turnwright.doctor.probes.tool_calls import request_tool_call

MIN_DEFAULT_OUTPUT_LIMIT = 16384  # a lower default truncates ordinary agent turns

_COMMON_CAP = 2048
_MAX_CONTEXT_LENGTH = 2 << 20
_OVERFLOW_MESSAGE = re.compile(
    r"context[ _](length|size|window)|prompt is too long|maximum (model|prompt) length", re.IGNORECASE
)
_SENTENCE = "The old lighthouse keeper climbed the stairs every evening and counted the ships going by."


def _count_text_chars(response: ReceivedResponse) -> int:
    return len(response.reasoning) + len(response.content)


def _check_default_output_limit(run: ProbeRun) -> str:
    events = MIN_DEFAULT_OUTPUT_LIMIT if run.full else 2 * _COMMON_CAP + 100
    # Not every server supports `ignore_eos`. Where it does, the output length is independent of the model.
    request = build_chat_request(COUNTING, max_tokens=None, ignore_eos=True)
    response = run.send_chat(request, stream=True, sample=events)
    if response.record.is_rejected:
        request = build_chat_request(COUNTING, max_tokens=None)
        response = run.send_chat(request, stream=True, sample=events)
    tokens = response.completion_tokens or len(response.deltas)
    if response.finish != "length" or tokens >= MIN_DEFAULT_OUTPUT_LIMIT:
        if tokens > _COMMON_CAP + 8:
            return f"Without `max_tokens`, the output exceeded {tokens - 1} tokens."
        raise CheckInconclusiveError(
            f"The output ended after {tokens} tokens, too few to detect a default limit.", response
        )
    used = (response.prompt_tokens or 200) + tokens
    if run.context and used >= run.context * 0.9:
        return "Without `max_tokens`, the output can fill the context."
    if not run.context:
        longer = run.send_chat(request | {"max_tokens": tokens + 64}, stream=True, sample=events + 100)
        if not longer.deltas or (
            longer.finish == "length" and _count_text_chars(longer) <= _count_text_chars(response)
        ):
            raise CheckInconclusiveError(f"Output ends at {tokens} tokens, which may be the context length.")
    evidence = f'finish_reason is "length" after {tokens} tokens, and the request has no max_tokens.'
    raise CheckFailedError(
        f"Output is truncated at {tokens} tokens unless the request sets `max_tokens`.", response, evidence
    )


def require_context_length(run: ProbeRun) -> int:
    if not run.context or run.context > _MAX_CONTEXT_LENGTH:
        raise CheckSkippedError(
            f"/models reports no context length, or one above {_MAX_CONTEXT_LENGTH} tokens."
        )
    return run.context


def _check_max_tokens_clamped(run: ProbeRun) -> str:
    response = run.send_chat(
        build_chat_request(QUESTION, max_tokens=require_context_length(run) - 1), stream=True, sample=4
    )
    if response.record.is_rejected:
        raise CheckFailedError(
            "`max_tokens` above the remaining context is rejected instead of clamped.", response
        )
    if not response.deltas:
        raise CheckInconclusiveError("The probe request returned an error or no deltas.", response)
    return "`max_tokens` above the remaining context was clamped."


def _check_truncated_text(run: ProbeRun) -> str:
    longer = run.require_chat_response(build_chat_request(COUNTING, max_tokens=48))
    for limit, stream in ((3, False), (6, True)):
        response = run.require_chat_response(build_chat_request(COUNTING, max_tokens=limit), stream=stream)
        if response.finish == "length":
            continue
        is_prefix = (longer.reasoning + longer.content).startswith(response.reasoning + response.content)
        if _count_text_chars(response) < _count_text_chars(longer) and (
            response.reached_max_tokens or (is_prefix and not response.usage)
        ):
            raise CheckFailedError(
                f'`finish_reason` is not "length" for output truncated at `max_tokens={limit}`.', response
            )
        raise CheckInconclusiveError(f"The response was not truncated with `max_tokens={limit}`.", response)
    return 'Truncated responses have `finish_reason="length"`.'


def _is_closed_early(call: ReceivedToolCall, reference: ReceivedToolCall) -> bool:
    values, complete = call.values, reference.values
    if values is None or complete is None or call.name != reference.name or values == complete:
        return False
    return all(str(complete.get(key)).startswith(str(value)) for key, value in values.items())


def _check_truncated_tool_call(run: ProbeRun) -> str:
    reference = request_tool_call(
        run, build_chat_request(f"Call write_file to save this as a.txt: {_SENTENCE}", WRITE_FILE)
    )
    if reference.finish == "length":
        raise CheckInconclusiveError(
            "The model reached `max_tokens` before completing the reference tool call.", reference
        )
    argument_tokens = len(str(reference.calls[0].arguments)) // 4
    tokens = reference.completion_tokens or _count_text_chars(reference) // 4 + argument_tokens + 10
    # The number of tokens that end a tool call depends on the model, so truncate at several offsets.
    limits = {tokens - 2, tokens - 5 - argument_tokens // 3, tokens - 12 - argument_tokens // 2, 4}
    was_truncated = False
    for index, limit in enumerate(sorted(limit for limit in limits if limit > 0)):
        for stream in (False, True) if index else (False,):
            response = run.require_chat_response(reference.body | {"max_tokens": limit}, stream=stream)
            if response.finish != "length" and response.usage and not response.reached_max_tokens:
                continue
            if any(_is_closed_early(call, reference.calls[0]) for call in response.calls):
                evidence = f"{response.display_text}\nwithout the limit: {reference.calls[0].normalized_text}"
                raise CheckFailedError(
                    "A tool call truncated by `max_tokens` was closed to valid JSON.", response, evidence
                )
            if response.finish != "length" and any(call.values is None for call in response.calls):
                raise CheckFailedError(
                    '`finish_reason` is not "length" for a tool call truncated by `max_tokens`.', response
                )
            was_truncated |= response.finish == "length"
    if not was_truncated:
        raise CheckInconclusiveError(
            f'No response had `finish_reason="length"` with `max_tokens` in {sorted(limits)}.', reference
        )
    return 'Truncated tool calls have `finish_reason="length"` and are not closed.'


def _choose_stop_string(text: str, excluded_text: str) -> str:
    """Return four characters from the second half of `text` that do not occur in `excluded_text`."""
    text = text.strip()[:400]
    for start in range(len(text) // 2, len(text) - 2):
        stop = text[start : start + 4]
        if stop == stop.strip() and stop.isascii() and text.find(stop) > 0 and stop not in excluded_text:
            return stop
    raise CheckInconclusiveError("The output is too short to select a `stop` string from.")


def _check_stop_in_content(run: ProbeRun) -> str:
    request = build_chat_request(f"Repeat exactly: {_SENTENCE}")
    unconstrained = run.require_chat_response(request)
    stop = _choose_stop_string(unconstrained.content, unconstrained.reasoning)
    for stream in (False, True):
        response = run.require_chat_response(request | {"stop": [stop]}, stream=stream)
        if stop in response.content:
            raise CheckFailedError(
                "`content` contains the `stop` string of the request.",
                response,
                f"stop: {stop}\n{response.display_text}",
            )
    return "`content` ended before the `stop` string."


def _check_stop_in_reasoning(run: ProbeRun) -> str:
    if run.thinking is None:
        raise CheckSkippedError("No response contained reasoning, with or without thinking enabled.")
    request = build_chat_request(QUESTION) | run.thinking
    unconstrained = run.require_chat_response(request)
    stop = _choose_stop_string(unconstrained.reasoning, unconstrained.content)
    response = run.require_chat_response(request | {"stop": [stop]})
    if stop in response.reasoning:
        return "A `stop` string inside the reasoning did not end the response."
    if response.finish == "stop" and unconstrained.content.strip() and not response.content.strip():
        evidence = f"stop: {stop}\n{response.display_text}"
        raise CheckFailedError(
            "A `stop` string inside the reasoning ends the response with empty `content`.", response, evidence
        )
    raise CheckInconclusiveError(
        "The reasoning of the repeated request does not contain the `stop` string.", response
    )


def build_oversized_text(run: ProbeRun) -> str:
    return FILLER * (require_context_length(run) + 256)


def _check_overflow_error(run: ProbeRun) -> str:
    response = run.send_chat(build_chat_request(build_oversized_text(run), max_tokens=1))
    record = response.record
    if 400 <= record.status < 500 and _OVERFLOW_MESSAGE.search(record.text):
        return "An oversized prompt was rejected with a context overflow error."
    if response.ok and (response.prompt_tokens or 0) <= require_context_length(run):
        evidence = f"HTTP 200 with prompt_tokens {response.prompt_tokens}; the context is {run.context}."
        raise CheckFailedError(
            "A prompt above the context length was silently truncated.", response, evidence
        )
    if record.is_rejected or record.status == 500 or (record.status == 200 and response.error):
        raise CheckFailedError(
            "A prompt above the context length returns an error that clients do not recognize.", response
        )
    raise CheckInconclusiveError("A prompt above the context length returned no overflow error.", response)


CHECKS: list[Check[ProbeRun]] = [
    Check("truncation.text", _check_truncated_text),
    Check("truncation.call", _check_truncated_tool_call, 1800),
    Check("stop-strings.answer", _check_stop_in_content),
    Check("stop-strings.reasoning", _check_stop_in_reasoning),
    Check("output-budget.default-limit", _check_default_output_limit, 4200),
    Check("output-budget.fitted-limit", _check_max_tokens_clamped),
    Check("overflow-error.chat", _check_overflow_error, 0),
]
