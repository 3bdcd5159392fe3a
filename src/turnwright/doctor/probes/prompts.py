"""Checks of history handling: unusual messages, special token injection and prompt prefix stability."""

import json
import secrets
from collections.abc import Callable
from functools import partial
from typing import Any

from turnwright.doctor.check import Check, CheckFailedError, CheckInconclusiveError, CheckSkippedError
from turnwright.doctor.client import FILLER
from turnwright.doctor.conversations import (
    QUESTION,
    WEATHER,
    WEATHER_QUESTION,
    WEATHER_REQUEST,
    build_assistant_message,
    build_chat_request,
    build_reasoning_fields,
    build_system_message,
    build_tool_turn,
    build_user_message,
    build_weather_request,
)
from turnwright.doctor.markup import SPECIAL_TOKEN_TEXTS
from turnwright.doctor.probe_run import ProbeRun
from turnwright.doctor.probes.tool_calls import request_tool_call
from turnwright.types.prompt import count_common_prefix
from turnwright.types.request import JsonObject

_BAD_ARGUMENTS = {"cut-arguments": '{"city": "Par', "not-an-object": '["Paris"]', "empty-arguments": ""}
_COPIES = 8
_LOOKALIKE = str.maketrans("<>[]", "()()")


def _require_accepted(run: ProbeRun, baseline: JsonObject, unusual: JsonObject, summary: str) -> None:
    """Raise `CheckFailedError` with `summary` if the endpoint accepts `baseline` but rejects `unusual`."""
    run.require_chat_response(baseline | {"max_tokens": 1})
    response = run.send_chat(unusual | {"max_tokens": 1})
    if response.record.is_rejected or response.record.status >= 500:
        # rule out a transient overload
        run.require_chat_response(baseline | {"max_tokens": 1}, again=response.record.status > 500)
        raise CheckFailedError(summary, response)
    run.require_chat_response(unusual | {"max_tokens": 1})


def _check_history_accepted(history: list[JsonObject], summary: str, run: ProbeRun) -> str:
    _require_accepted(
        run, build_weather_request(*build_tool_turn()), build_weather_request(*history), summary
    )
    return "The history was accepted."


def _check_own_response_accepted(run: ProbeRun) -> str:
    response = request_tool_call(run, WEATHER_REQUEST)
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Sunny"} for call in response.calls]
    if len(results) > 8 or not all(call.id for call in response.calls):
        raise CheckInconclusiveError(
            "The response has more than 8 tool calls, or a tool call without an `id`.", response
        )
    history = [{"role": "assistant"} | response.deltas[0], *results]
    return _check_history_accepted(
        history, "The endpoint rejects its own assistant message in `messages`.", run
    )


def _check_token_injection(request_with: Callable[[str], JsonObject], run: ProbeRun) -> str:
    def count_prompt_tokens(text: str) -> int:
        return run.inspect_prompt(request_with(f"The log says:{text}Thanks.")).count

    base_count = count_prompt_tokens("")
    if count_prompt_tokens(f" {FILLER * _COPIES}") == base_count:
        raise CheckInconclusiveError(
            "`prompt_tokens` does not vary with the text, so injection is undetectable."
        )
    for token_text in SPECIAL_TOKEN_TEXTS:
        growth = count_prompt_tokens(token_text * _COPIES) - base_count
        if growth > _COPIES + 2:
            continue
        # Zero or one token per copy is not conclusive if the endpoint only estimates token counts.
        lookalike = token_text.translate(_LOOKALIKE)
        plain_growth = count_prompt_tokens(lookalike * _COPIES) - base_count
        if abs(plain_growth - growth) >= _COPIES // 2:
            raise CheckFailedError(
                f"The text {token_text} in a message "
                + ("is encoded as a special token." if growth > 2 else "is deleted."),
                run.inspect_prompt(request_with(f"The log says:{token_text * _COPIES}Thanks.")).record,
                f"{_COPIES} copies of {token_text} add {growth} tokens to the prompt; "
                f"{_COPIES} copies of {lookalike} add {plain_growth}.",
            )
    return f"{len(SPECIAL_TOKEN_TEXTS)} special token strings were encoded as plain text."


def _check_history_tool_calls(run: ProbeRun) -> str:
    short, long = (
        run.inspect_prompt(build_weather_request(*build_tool_turn(json.dumps({"city": city}))))
        for city in ("Paris", "Paris" + ", France" * _COPIES)
    )
    if long.count > short.count:
        return "Earlier calls reach the prompt."
    if (
        run.inspect_prompt(WEATHER_REQUEST).count
        <= run.inspect_prompt(build_chat_request(WEATHER_QUESTION)).count
    ):
        raise CheckSkippedError("Neither `tools` nor `tool_calls` is rendered into the prompt.")
    raise CheckFailedError(
        "`tools` is rendered into the prompt, but `tool_calls` in the history is dropped.",
        long.record,
        f"The prompt has {long.count} tokens whether an earlier call's argument has 1 word or {_COPIES + 1}.",
    )


def _fetch_prompt_ids(run: ProbeRun, request: JsonObject, again: bool = False) -> list[Any]:
    ids = run.inspect_prompt(request, again=again).ids if run.exposes_prompts else None
    if ids is None:
        raise CheckInconclusiveError("The endpoint does not expose prompt token ids for this request.")
    return ids


def _check_prompt_determinism(run: ProbeRun) -> str:
    first, second = (
        _fetch_prompt_ids(run, WEATHER_REQUEST),
        _fetch_prompt_ids(run, WEATHER_REQUEST, again=True),
    )
    # A template may render the date, which can change once between requests but not twice.
    if first != second and second != _fetch_prompt_ids(run, WEATHER_REQUEST, again=True):
        raise CheckFailedError(
            "Identical requests render different prompt token ids.",
            run.inspect_prompt(WEATHER_REQUEST).record,
            f"Two prompts of {len(first)} tokens diverge at index {count_common_prefix(first, second)}.",
        )
    return "Identical requests render the same prompt."


def _check_argument_order(run: ProbeRun) -> str:
    def build_history(**arguments: str) -> JsonObject:
        return build_weather_request(*build_tool_turn(json.dumps(arguments)))

    request = build_history(unit="celsius", city="Paris")
    ids = _fetch_prompt_ids(run, request)
    if ids == _fetch_prompt_ids(run, build_history(unit="reaumur", city="Paris")):
        raise CheckInconclusiveError("`arguments` of history tool calls is not rendered into the prompt.")
    if ids == _fetch_prompt_ids(run, build_history(city="Paris", unit="celsius")):
        raise CheckFailedError(
            "Keys in `arguments` of a history tool call are reordered in the prompt.",
            run.inspect_prompt(request).record,
            'The orders "unit, city" and "city, unit" give the same prompt.',
        )
    return "Arguments keep their order."


def _check_prefix_stability(middle: list[JsonObject], appended: list[JsonObject], run: ProbeRun) -> str:
    def build_requests(padding: str) -> tuple[JsonObject, JsonObject]:
        messages = [
            build_system_message("You are a helpful assistant."),
            build_user_message(padding + WEATHER_QUESTION),
            *middle,
        ]
        return {"messages": messages, "tools": [WEATHER]}, {
            "messages": messages + appended,
            "tools": [WEATHER],
        }

    first, second = build_requests("Here is a question that I have had in mind for some days. ")
    _require_accepted(run, first, second, "The request is rejected after appending to `messages`.")
    if not run.exposes_prompts:
        return _check_prefix_cache_hits(run, build_requests)
    *earlier, last = first["messages"]
    reworded = first | {"messages": [*earlier, last | {"content": last["content"] + " Thanks."}]}
    ids = _fetch_prompt_ids(run, first)
    # The generation prompt follows the last message's text and may change.
    stable_length = count_common_prefix(ids, _fetch_prompt_ids(run, reworded)) - 2
    prefix_length = count_common_prefix(ids, _fetch_prompt_ids(run, second))
    if prefix_length < stable_length:
        raise CheckFailedError(
            "Appending messages changes earlier prompt tokens, so the prefix cache misses.",
            run.inspect_prompt(second).record,
            f"The longer prompt keeps only the first {prefix_length} of the shorter one's {len(ids)} tokens.",
        )
    return "The longer prompt extends the shorter one."


def _check_prefix_cache_hits(run: ProbeRun, turns: Callable[[str], tuple[JsonObject, JsonObject]]) -> str:
    # Try twice, because one miss may be caused by an eviction or another replica.
    for _ in range(2):
        first, second = (turn | {"max_tokens": 1} for turn in turns(f"{secrets.token_hex(4)} {FILLER * 500}"))
        cold, warm = run.require_chat_response(first), run.require_chat_response(first, again=True)
        gain = (warm.cached_tokens or 0) - (cold.cached_tokens or 0)
        if gain < 128:
            raise CheckInconclusiveError("The endpoint exposes neither prompt token ids nor `cached_tokens`.")
        longer = run.require_chat_response(second)
        if (longer.cached_tokens or 0) > (cold.cached_tokens or 0) + gain // 2:
            return "The longer prompt hit the shorter one's cache."
    raise CheckFailedError(
        "Appending to `messages` causes a prefix cache miss.",
        longer,
        f"Repeating a request hits {warm.cached_tokens} cached tokens; extending it, {longer.cached_tokens}.",
    )


def _check_prompt_token_count(run: ProbeRun) -> str:
    request = build_chat_request(QUESTION + FILLER * 300)
    short, long, repeat = (
        run.fetch_prompt_usage(build_chat_request(QUESTION)),
        run.fetch_prompt_usage(request),
        run.fetch_prompt_usage(request, True),
    )
    if long.count < short.count + 200:
        counts = f"prompt_tokens is {short.count}, and {long.count} with 300 more words."
        raise CheckFailedError(
            "`prompt_tokens` does not increase with the prompt length.", long.record, counts
        )
    if repeat.count < long.count * 0.9:
        counts = f"prompt_tokens is {long.count}, and {repeat.count} when the request is repeated."
        raise CheckFailedError("`prompt_tokens` excludes cached tokens.", repeat.record, counts)
    observed = run.inspect_prompt(request)
    if abs(observed.count - long.count) > observed.count * 0.1:
        counts = f"prompt_tokens is {long.count}, but the prompt has {observed.count} tokens."
        raise CheckFailedError(
            "`prompt_tokens` differs from the tokenized prompt length by over 10%.", long.record, counts
        )
    return "`prompt_tokens` matches the prompt length, cached or not."


_INVALID_HISTORY_SUMMARY = (
    "Invalid `arguments` in a history tool call fail the request, which blocks the conversation."
)
_REUSED_IDS = [*build_tool_turn(call_id="functions_run_1"), *build_tool_turn(call_id="functions_run_1")]
_NOTE = [
    build_assistant_message("Let me see."),
    build_system_message("900 tokens left."),
    build_user_message("Go on."),
]

CHECKS: list[Check[ProbeRun]] = [
    *(
        Check(
            f"poisoned-history.{name}",
            partial(_check_history_accepted, build_tool_turn(text, "Error"), _INVALID_HISTORY_SUMMARY),
        )
        for name, text in _BAD_ARGUMENTS.items()
    ),
    Check("poisoned-history.own-reply", _check_own_response_accepted),
    Check(
        "call-ids.history",
        partial(_check_history_accepted, _REUSED_IDS, "History with duplicate tool call ids is rejected."),
    ),
    Check("token-injection.user-message", partial(_check_token_injection, build_chat_request), 300),
    Check(
        "token-injection.tool-result",
        partial(_check_token_injection, lambda text: build_weather_request(*build_tool_turn(result=text))),
        1000,
    ),
    Check("prefix-drift.same-request", _check_prompt_determinism, 0),
    Check("prefix-drift.argument-order", _check_argument_order, 0),
    Check(
        "prefix-drift.tool-loop",
        partial(
            _check_prefix_stability,
            build_tool_turn(**build_reasoning_fields()),
            build_tool_turn(call_id="call00002", **build_reasoning_fields("Once more.")),
        ),
        600,
    ),
    Check("prefix-drift.system-note", partial(_check_prefix_stability, [], _NOTE), 600),
    Check("usage.prompt-tokens", _check_prompt_token_count, 700),
]
# This check explains many other failures, so it runs first, before a slow server reaches the deadline.
HISTORY_TOOL_CALLS: Check[ProbeRun] = Check("call-ids.past-calls", _check_history_tool_calls, 400)
