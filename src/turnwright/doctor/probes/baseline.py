"""Checks that the other checks depend on: the output is language, and tools reach the model."""

import re

from turnwright.doctor.chat_response import ReceivedResponse
from turnwright.doctor.check import Check, CheckFailedError, CheckInconclusiveError
from turnwright.doctor.conversations import WEATHER_QUESTION, WEATHER_REQUEST, build_chat_request
from turnwright.doctor.json_access import get_int
from turnwright.doctor.probe_run import ProbeRun

_SAMPLE_LENGTH = 1000
_REPETITION = re.compile(r"(.{1,16}?)\1{3,}", re.DOTALL)
# Any response to the greeting or the sum, in any language, has one of these. Random tokens rarely do.
_EXPECTED_WORD = re.compile(r"(?<![a-z\d])(the|is|to|you|user|hello|hi|17|25|42)(?![a-z\d])", re.IGNORECASE)


def _describe_garbage(response: ReceivedResponse) -> str | None:
    """Return what makes the text of `response` garbage, or None if it may be language."""
    text = (response.reasoning + response.content).strip()[:_SAMPLE_LENGTH]
    if not text:
        has_hidden_reasoning = get_int(response.usage, "completion_tokens_details", "reasoning_tokens")
        return None if has_hidden_reasoning or response.calls else "it is empty"
    if not any(map(str.isalnum, text)):
        return "it has no letters or digits"
    if sum(len(match[0]) for match in _REPETITION.finditer(text)) > 0.8 * len(text):
        return "it repeats a few characters"
    if response.finish == "length" and not _EXPECTED_WORD.search(text):
        return "it is unrelated to the prompt and does not end"
    return None


def _check_garbage_output(run: ProbeRun) -> str:
    # One response is not conclusive: a small model may loop on one prompt, and the greeting is short.
    if _describe_garbage(run.greeting):
        response = run.require_chat_response(run.build_question())
        if description := _describe_garbage(response):
            raise CheckFailedError(f"The output for two trivial prompts is garbage: {description}.", response)
    return "The output is readable text."


def _check_tools_accepted(run: ProbeRun) -> str:
    if rejection := run.tool_rejection:
        raise CheckFailedError(f"Requests with `tools` are rejected: {rejection.error_message}", rejection)
    for stream in (False, True):
        run.require_chat_response(WEATHER_REQUEST, stream=stream)
    return "A request with `tools` was accepted, streaming and non-streaming."


def _check_tools_declared(run: ProbeRun) -> str:
    with_tools = run.fetch_prompt_usage(WEATHER_REQUEST)
    count = run.fetch_prompt_usage(build_chat_request(WEATHER_QUESTION)).count
    # An endpoint may estimate `prompt_tokens` from the messages alone.
    if with_tools.count > count or run.require_chat_response(WEATHER_REQUEST).calls:
        return "`tools` is rendered into the prompt."
    if count == run.greeting.prompt_tokens:
        raise CheckInconclusiveError(
            "`prompt_tokens` does not vary with the text, so a loss is undetectable."
        )
    raise CheckFailedError(
        "`tools` is accepted but not rendered into the prompt, so the model cannot call them.",
        with_tools.record,
        f"The prompt has {with_tools.count} tokens with `tools` and {count} without.",
    )


GARBAGE_OUTPUT: Check[ProbeRun] = Check("garbage-output.text", _check_garbage_output, 0)
TOOLS_ACCEPTED: Check[ProbeRun] = Check("tool-choice.auto", _check_tools_accepted, 600)
TOOLS_DECLARED: Check[ProbeRun] = Check("tool-choice.tools-declared", _check_tools_declared, 200)
