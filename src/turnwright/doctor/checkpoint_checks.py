"""Offline checks of a checkpoint's template and generation config, based on rendered test conversations."""

import json
import re
from dataclasses import dataclass
from functools import cached_property, partial

import msgspec

from turnwright.doctor.check import Check, CheckFailedError, CheckInconclusiveError, CheckSkippedError
from turnwright.doctor.conversations import (
    QUESTION,
    build_assistant_message,
    build_system_message,
    build_tool_turn,
    build_user_message,
)
from turnwright.doctor.json_access import dump_json
from turnwright.doctor.probes.limits import MIN_DEFAULT_OUTPUT_LIMIT
from turnwright.doctor.stock_template import SENTINEL, StockTemplate
from turnwright.types.prompt import count_common_prefix
from turnwright.types.request import JsonObject

CLIENT_FIELDS = ("reasoning_content", "reasoning")

_REASONING_FIELDS = (*CLIENT_FIELDS, "thinking")
# Known template arguments that toggle thinking, as (name, on, off). Rendering detects which ones apply.
_SWITCHES: tuple[tuple[str, object, object], ...] = (
    ("enable_thinking", True, False),
    ("thinking", True, False),
    ("thinking_mode", "enabled", "disabled"),
    ("thinking_mode", "thinking", "chat"),
)
_TAGGED_REASONING = re.compile(rf"([<\[]([^<>\[\]\s]+)[>\]])(\s*){SENTINEL}\s*([<\[]/\2[>\]])")


@dataclass(frozen=True, slots=True)
class ThinkTags:
    start_marker: str
    padding: str  # whitespace that the template renders after the start marker
    end_marker: str

    def is_open(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.start_marker)

    def is_last_tag_closing(self, prompt: str) -> bool:
        """Return whether the last think tag in `prompt` is an end marker, as a naive parser would test."""
        return prompt.rfind(self.end_marker) > prompt.rfind(self.start_marker)


@dataclass(frozen=True)
class CheckpointUnderTest:
    """The template and generation config under test, with properties detected by rendering."""

    stock: StockTemplate | None
    generation_config: JsonObject
    context: int | None

    @property
    def template(self) -> StockTemplate:
        if self.stock is None:
            raise CheckSkippedError("The checkpoint has no Jinja template.")
        return self.stock

    @cached_property
    def thinking_switches(self) -> list[tuple[JsonObject, JsonObject]]:
        """The (enabled, disabled) pairs of template arguments that toggle thinking."""
        found = []
        for name, on, off in _SWITCHES:
            prompts = {
                self.template.render([build_user_message(QUESTION)], {name: value}) for value in (on, off)
            }
            if len(prompts) == 2 and None not in prompts:
                found.append(({name: on}, {name: off}))
        return found

    @property
    def thinking_on(self) -> JsonObject:
        return self.thinking_switches[0][0] if self.thinking_switches else {}

    def is_reasoning_rendered(self, **fields: object) -> bool:
        return self.template.has_sentinel(self.template.build_tool_loop("Paris", **fields), self.thinking_on)

    @cached_property
    def reasoning_fields(self) -> list[str]:
        fields = [field for field in _REASONING_FIELDS if self.is_reasoning_rendered(**{field: SENTINEL})]
        if not fields:
            raise CheckSkippedError("The chat template renders no reasoning field of an assistant message.")
        return fields

    @cached_property
    def tags(self) -> ThinkTags:
        prompt = self.template.render(
            self.template.build_tool_loop(**{self.reasoning_fields[0]: SENTINEL}), self.thinking_on
        )
        match = _TAGGED_REASONING.search(prompt or "")
        if match is None:
            raise CheckSkippedError("The chat template does not enclose reasoning in start and end tags.")
        return ThinkTags(match[1], match[3], match[4])


def _format_prompt_suffix(prompt: str) -> str:
    return f"The prompt ends: {dump_json(prompt[-220:])}"


def _check_reasoning_state(files: CheckpointUnderTest) -> str:
    tags, reasoning = files.tags, {files.reasoning_fields[0]: "A greeting."}
    scenarios = {
        "after a plain turn": [
            build_user_message("Hi"),
            build_assistant_message("Hello!"),
            build_user_message(QUESTION),
        ],
        "after a turn with reasoning": [
            build_user_message("Hi"),
            build_assistant_message("Hello!", **reasoning),
            build_user_message(QUESTION),
        ],
        "after a tool result": files.template.build_tool_loop(**reasoning),
    }
    for scenario, messages in scenarios.items():
        prompt = files.template.render(messages, files.thinking_on) or ""
        if tags.is_last_tag_closing(prompt):
            summary = (
                f"With thinking enabled, {scenario}, the last think tag is a {tags.end_marker} in history."
            )
            raise CheckFailedError(summary, evidence=_format_prompt_suffix(prompt))
    return "With thinking enabled, no prompt has an end marker as its last think tag."


def _check_thinking_disabled(files: CheckpointUnderTest) -> str:
    if not files.thinking_switches:
        raise CheckSkippedError("The chat template has no argument that toggles thinking.")
    for _, off in files.thinking_switches:
        for messages in ([build_user_message(QUESTION)], files.template.build_tool_loop()):
            prompt = files.template.render(messages, off) or ""
            if files.tags.is_open(prompt):
                raise CheckFailedError(
                    f"With {dump_json(off)}, the prompt still ends in {files.tags.start_marker}.",
                    evidence=_format_prompt_suffix(prompt),
                )
    return f"Thinking goes off with {' or '.join(dump_json(off) for _, off in files.thinking_switches)}."


def _check_reasoning_replay(field: str, files: CheckpointUnderTest) -> str:
    if field not in files.reasoning_fields:
        evidence = f"The template reads only {', '.join(files.reasoning_fields)}."
        raise CheckFailedError(
            f"The chat template does not render `{field}` of assistant messages.", evidence=evidence
        )
    return "Earlier reasoning reaches the prompt."


def _check_default_output_limit(files: CheckpointUnderTest) -> str:
    try:
        cap = msgspec.convert(files.generation_config.get("max_new_tokens"), int | None, strict=False)
    except msgspec.ValidationError as error:
        raise CheckInconclusiveError(
            "`max_new_tokens` in generation_config.json is not an integer."
        ) from error
    if cap is not None and cap < min(MIN_DEFAULT_OUTPUT_LIMIT, files.context or MIN_DEFAULT_OUTPUT_LIMIT):
        summary = f"Output is truncated at {cap} tokens unless the request sets `max_tokens`."
        raise CheckFailedError(summary, evidence=f'generation_config.json has "max_new_tokens": {cap}')
    return "No small default limits the output."


def _require_tool_call_template(files: CheckpointUnderTest) -> StockTemplate:
    if not files.template.renders_tool_calls:
        raise CheckSkippedError("The chat template does not render `tool_calls`.")
    return files.template


def _check_tools_declared(files: CheckpointUnderTest) -> str:
    if not _require_tool_call_template(files).declares_tools:
        evidence = _format_prompt_suffix(files.template.render([build_user_message(QUESTION)]) or "")
        raise CheckFailedError(
            "The chat template renders `tool_calls` but not the `tools` of the request.", evidence=evidence
        )
    return "The request's tools reach the prompt."


def _check_history_tool_calls(files: CheckpointUnderTest) -> str:
    template = files.template
    if template.renders_tool_calls:
        return "Earlier calls reach the prompt."
    if not template.declares_tools:
        raise CheckSkippedError("The chat template renders neither `tools` nor `tool_calls`.")
    prompt = template.render(template.build_tool_loop())
    evidence = _format_prompt_suffix(prompt) if prompt else "The template raises."
    raise CheckFailedError(
        "The chat template renders `tools` but drops `tool_calls` from the history.", evidence=evidence
    )


def _check_parallel_tool_calls(files: CheckpointUnderTest) -> str:
    template = _require_tool_call_template(files)
    question, turn, result = template.build_tool_loop()
    second, second_result = build_tool_turn(template.build_arguments(city=SENTINEL), call_id="call00002")
    turn = turn | {"tool_calls": turn["tool_calls"] + second["tool_calls"]}
    prompt = template.render([question, turn, result, second_result])
    if SENTINEL not in (prompt or ""):
        evidence = _format_prompt_suffix(prompt) if prompt else "The template raises."
        raise CheckFailedError(
            "The chat template does not render the second of two `tool_calls` entries.", evidence=evidence
        )
    return "Every call of a turn reaches the prompt."


def _check_string_fidelity(files: CheckpointUnderTest) -> str:
    text = f'  {SENTINEL} "?a=1&b=<2>"\n'
    prompt = _require_tool_call_template(files).render(files.template.build_tool_loop(text)) or ""
    if text not in prompt and json.dumps(text) not in prompt:
        raise CheckFailedError(
            "The chat template trims or escapes a string argument in `tool_calls`.",
            evidence=_format_prompt_suffix(prompt),
        )
    return "Strings in earlier calls are written exactly."


def _require_stable_prefix(
    files: CheckpointUnderTest, messages: list[JsonObject], appended: list[JsonObject]
) -> str:
    *earlier, last = messages
    reworded = [*earlier, last | {"content": last["content"] + " Thanks."}]
    first, other, second = (
        files.template.render(turns, files.thinking_on) for turns in (messages, reworded, messages + appended)
    )
    if first is None or other is None:
        raise CheckInconclusiveError("The chat template raises an exception on the shorter conversation too.")
    if second is None:
        raise CheckFailedError(
            "The chat template raises an exception on the longer conversation.",
            evidence=f"Appended: {dump_json(appended)}",
        )
    # The generation prompt follows the last message's text and may change.
    prefix_length = count_common_prefix(first, second)
    if prefix_length < count_common_prefix(first, other):
        before, after = (dump_json(prompt[prefix_length:][:80]) for prompt in (first, second))
        evidence = f"At character {prefix_length}, {before} becomes {after}."
        raise CheckFailedError("Appending to `messages` changes the prompt prefix.", evidence=evidence)
    return "The longer prompt extends the shorter one."


def _check_tool_loop_prefix(files: CheckpointUnderTest) -> str:
    loop = _require_tool_call_template(files).build_tool_loop(reasoning_content="I need the weather.")
    return _require_stable_prefix(files, loop, loop[1:])


def _check_late_system_message(files: CheckpointUnderTest) -> str:
    note = [
        build_assistant_message("Let me see."),
        build_system_message(SENTINEL),
        build_user_message("Go on."),
    ]
    messages = [build_system_message("Be brief."), build_user_message(QUESTION)]
    summary = _require_stable_prefix(files, messages, note)
    if not files.template.has_sentinel(messages + note):
        evidence = _format_prompt_suffix(files.template.render(messages + note) or "")
        raise CheckFailedError(
            "The chat template drops a `system` message that is not first in `messages`.", evidence=evidence
        )
    return summary


CHECKS: list[Check[CheckpointUnderTest]] = [
    Check("reasoning-state.template", _check_reasoning_state),
    Check("thinking-switch.template", _check_thinking_disabled),
    *(Check(f"reasoning-replay.{field}", partial(_check_reasoning_replay, field)) for field in CLIENT_FIELDS),
    Check("output-budget.generation-config", _check_default_output_limit),
    Check("tool-choice.tools-declared", _check_tools_declared),
    Check("call-ids.past-calls", _check_history_tool_calls),
    Check("call-ids.parallel-calls", _check_parallel_tool_calls),
    Check("value-fidelity.template", _check_string_fidelity),
    Check("prefix-drift.tool-loop", _check_tool_loop_prefix),
    Check("prefix-drift.system-note", _check_late_system_message),
]
