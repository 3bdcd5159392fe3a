"""Checks of an endpoint against a checkpoint: the vendor's exact prompts and request validation rules."""

import json
from functools import partial
from typing import TYPE_CHECKING

from turnwright.doctor.check import Check, CheckFailedError, CheckInconclusiveError, CheckSkippedError
from turnwright.doctor.conversations import (
    QUESTION,
    STRING,
    TIME,
    WEATHER,
    build_assistant_message,
    build_chat_request,
    build_object_schema,
    build_reasoning_fields,
    build_system_message,
    build_tool,
    build_tool_turn,
    build_user_message,
    build_weather_request,
)
from turnwright.doctor.json_access import dump_json
from turnwright.doctor.probe_run import ProbeRun
from turnwright.doctor.stock_template import StockTemplate
from turnwright.protocol.chat_completions import read_request
from turnwright.types.errors import RequestError
from turnwright.types.prompt import EncodedPrompt, count_common_prefix
from turnwright.types.request import JsonObject

if TYPE_CHECKING:
    from turnwright.models.loaded_model import LoadedModel

_FORMAT = {
    "type": "json_schema",
    "json_schema": {"name": "answer", "schema": build_object_schema(sum=STRING)},
}
_PARTS = [{"type": "text", "text": "Two parts: "}, {"type": "text", "text": QUESTION}]
_PARITY: dict[str, JsonObject] = {
    "plain": {
        "messages": [build_system_message("Be brief."), build_user_message("Translate “naïve” into 中文.")]
    },
    "history": {
        "messages": [
            build_user_message("Hi"),
            build_assistant_message("Hello!", **build_reasoning_fields("A greeting.")),
            build_user_message(QUESTION),
        ]
    },
    "parts": {"messages": [{"role": "user", "content": _PARTS}]},
    "thinking-off": build_chat_request(
        QUESTION, chat_template_kwargs={"enable_thinking": False, "thinking": False}
    ),
    "response-format": build_chat_request(QUESTION, response_format=_FORMAT),
    "tools": build_chat_request(QUESTION, WEATHER, TIME, tool_choice="required"),
    "tool-loop": build_weather_request(
        *build_tool_turn(
            json.dumps({"city": "Paris", "days": 2}),
            call_id="functions.get_weather:0",
            **build_reasoning_fields(),
        )
    ),
}


def _build_message_tools_request(*tools: JsonObject, role: str = "system", content: str = "") -> JsonObject:
    return {
        "messages": [{"role": role, "content": content, "tools": list(tools)}, build_user_message(QUESTION)]
    }


# Otherwise valid requests that a vendor may reject. The family's policy determines which ones.
_CONTRACT: dict[str, dict[str, JsonObject]] = {
    "thinking-switch.vendor-sampling": {
        f"{name} {value}": build_chat_request(QUESTION, **{name: value})
        for name, value in {
            "temperature": 1.5,
            "top_p": 0.5,
            "presence_penalty": 0.5,
            "frequency_penalty": 0.5,
            "n": 2,
        }.items()
    },
    "tool-choice.vendor-contract": {
        "a tool name that starts with a digit": _build_message_tools_request(
            build_tool("1st", "First.", build_object_schema())
        ),
        "a tool declared twice": _build_message_tools_request(WEATHER) | {"tools": [WEATHER]},
        "content beside a message's tools": _build_message_tools_request(WEATHER, content="Be brief."),
        "tools on a user message": _build_message_tools_request(WEATHER, role="user", content="Hi"),
        "tool_choice required with no tools": build_chat_request(QUESTION, tool_choice="required"),
    },
    "response-format.vendor-contract": {
        f"json_schema {description}": build_chat_request(
            QUESTION, response_format={"type": "json_schema", "json_schema": json_schema}
        )
        for description, json_schema in {
            "with no name": {"schema": build_object_schema()},
            "with no schema": {"name": "answer"},
            "whose strict is not a boolean": {
                "name": "answer",
                "schema": build_object_schema(),
                "strict": "yes",
            },
        }.items()
    },
    "call-ids.vendor-contract": {
        "a result with no tool_call_id": build_weather_request(
            build_tool_turn()[0], {"role": "tool", "content": "Sunny"}
        )
    },
}


def encode_vendor_prompt(vendor: LoadedModel, request: JsonObject) -> EncodedPrompt:
    try:
        return vendor.encode_prompt(read_request(request))
    except RequestError as error:
        raise CheckSkippedError(
            "The checkpoint rejects this request, so there is no reference prompt.", evidence=str(error)
        ) from error


def _check_prompt_parity(request: JsonObject, run: ProbeRun) -> str:
    vendor = run.vendor
    assert vendor is not None
    prompt = encode_vendor_prompt(vendor, request)
    if prompt.request.thinking.hidden:
        raise CheckSkippedError(
            "The model does not support disabling thinking, so there is no reference prompt."
        )
    ids, counts = prompt.ids.tolist(), {prompt.billed_tokens}
    valid_encodings = [ids]
    if source := vendor.checkpoint.template:
        stock = StockTemplate(source, vendor.checkpoint.special_tokens)
        if "tools" in request and not stock.declares_tools:
            raise CheckSkippedError("The vendor's chat template does not render `tools`.")
        generation_prompt = vendor.vocabulary.encode_segments(prompt.opening).tolist()
        vendor_text = stock.render([build_user_message(QUESTION)], request.get("chat_template_kwargs")) or ""
        # Turnwright appends the reasoning start marker where the vendor omits it. Both prompts are valid.
        if generation_prompt and not vendor_text.endswith(vendor.vocabulary.decode(generation_prompt)):
            valid_encodings.append(ids[: -len(generation_prompt)])
            counts.add(len(valid_encodings[-1]))
    observed = run.inspect_prompt(request)
    if (
        observed.ids
        and all(type(token) is int for token in observed.ids)
        and observed.ids not in valid_encodings
    ):
        start = max(0, count_common_prefix(ids, observed.ids) - 3)
        known = [token for token in observed.ids[start : start + 16] if 0 <= token < vendor.vocabulary.size]
        raise CheckFailedError(
            f"The prompt diverges from the vendor's at token {count_common_prefix(ids, observed.ids)}.",
            observed.record,
            f"vendor:   {dump_json(vendor.vocabulary.decode(ids[start : start + 16]))}\n"
            f"endpoint: {dump_json(vendor.vocabulary.decode(known))}",
        )
    billed = run.fetch_prompt_usage(request)
    if billed.count not in counts:
        evidence = f"prompt_tokens is {billed.count}; the vendor counts {prompt.billed_tokens}."
        raise CheckFailedError(
            "`prompt_tokens` differs from the vendor's token count.", billed.record, evidence
        )
    return f"The prompt has the vendor's {billed.count} tokens" + (
        ", id for id." if observed.ids else ", by count."
    )


def _classify_rejection(vendor: LoadedModel, request: JsonObject) -> str | None:
    """Return "api" if `request` violates the API, "vendor" if it violates the `vendor` policy, else None."""
    try:
        parsed_request = read_request(request)
    except RequestError:
        return "api"
    try:
        vendor.format.policy(parsed_request)
    except RequestError:
        return "vendor"
    return None


def _check_vendor_contract(cases: dict[str, JsonObject], run: ProbeRun) -> str:
    assert run.vendor is not None
    rules = {name: _classify_rejection(run.vendor, request) for name, request in cases.items()}
    if "vendor" not in rules.values():
        raise CheckSkippedError("The vendor's policy rejects none of these requests for this model.")
    responses = {name: run.send_chat(cases[name] | {"max_tokens": 1}) for name, rule in rules.items() if rule}
    accepted = [name for name, response in responses.items() if response.record.status in (200, 500)]
    if accepted:
        raise CheckFailedError(
            f"Requests that the vendor's API rejects were not rejected: {'; '.join(accepted)}.",
            responses[accepted[0]],
        )
    for response in responses.values():
        if not response.record.is_rejected:
            raise CheckInconclusiveError(
                "The endpoint neither accepted the request nor rejected it with HTTP 400 or 422.", response
            )
    return "All requests that the vendor's API rejects were rejected."


CHECKS: list[Check[ProbeRun]] = [
    *(
        Check(f"usage.vendor-prompt.{name}", partial(_check_prompt_parity, request), 150)
        for name, request in _PARITY.items()
    ),
    *(Check(name, partial(_check_vendor_contract, cases), 50) for name, cases in _CONTRACT.items()),
]
