"""Detection of a template's capabilities, by rendering sample conversations at load time.

Templates silently drop unsupported input, and change between revisions. The renderer compensates for each
missing capability, and leaves everything else to the template.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import get_args

from turnwright.renderer.response_schema import SchemaLocation, insert_response_schema
from turnwright.renderer.template import ChatTemplate
from turnwright.renderer.thinking import EFFORTS, ThinkingModes
from turnwright.types.errors import RequestError, SetupError
from turnwright.types.request import JsonObject, ResponseFormat
from turnwright.types.syntax import Block

PROBE = "zq7probe"
# Nine letters and digits, which is all that some templates allow.
CALL_ID = "zq7callid"
_LONG_CALL_ID = "call_zq7_of_another_length"
_INVALID_ARGUMENTS = '{"zq7": "cut'
# Mistral's templates read reasoning from a content part, and all others from a message key.
THINKING_PART = "content"
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "tool_plan", THINKING_PART)
# Variables that disable thinking in templates without the standard switch.
_OTHER_OFF_SWITCHES: tuple[JsonObject, ...] = (
    {"reasoning_effort": "no_think"},
    {"reasoning_effort": "none"},
    {"thinking_budget": 0},
)


def build_sample_tool(name: str = "look") -> JsonObject:
    parameters = {"type": "object", "properties": {"at": {"type": "string", "description": "Where."}}}
    return {"type": "function", "function": {"name": name, "description": "Looks.", "parameters": parameters}}


def build_sample_call(arguments: JsonObject | str, name: str = "look") -> JsonObject:
    call = {"id": CALL_ID, "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def add_reasoning(message: JsonObject, key: str, reasoning: str) -> JsonObject:
    if key != THINKING_PART:
        return message | {key: reasoning}
    content = message["content"]
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return message | {"content": [{"type": "thinking", "thinking": reasoning}, *parts]}


SYSTEM: JsonObject = {"role": "system", "content": "Be brief."}
USER: JsonObject = {"role": "user", "content": "Hello there"}
ANSWER: JsonObject = {"role": "assistant", "content": "Good day"}
RESULT: JsonObject = {"role": "tool", "tool_call_id": CALL_ID, "content": "Found"}


@dataclass(frozen=True, slots=True, kw_only=True)
class TemplateCapabilities:
    thinking: ThinkingModes
    off_switch: JsonObject  # variables that turn thinking off, where the usual ones do not
    system: bool
    late_system: bool  # renders a later system message in its position
    two_users: bool  # allows two user messages in a row
    needs_user: bool  # rejects a conversation with no user message
    assistant_first: bool  # accepts an assistant message before the first user message
    tools: bool  # renders tool declarations
    calls: bool  # renders history tool calls
    results: bool
    schema_location: SchemaLocation | None
    several_calls: bool  # renders more than one call in a message
    message_tools: bool
    object_arguments: bool
    raw_arguments: bool  # copies arguments that are not JSON
    orphan_results: bool  # allows a result that follows no call
    unmatched_results: bool  # allows a result whose id is that of no call in the message before it
    any_call_id: bool  # otherwise an id must be nine letters and digits
    user_after_results: bool  # allows a user message straight after a result
    reasoning: bool  # renders history reasoning, from `reasoning_key`
    reasoning_key: str
    text_beside_reasoning: bool  # allows a message with calls to have both
    needs_reasoning: bool  # rejects an assistant message without `reasoning_key`
    user_drops_reasoning: bool  # a user message removes the reasoning of the turns before it
    part_roles: frozenset[str]  # the roles whose content may be a list of text parts
    image_roles: frozenset[str]  # the roles for which it renders an image part
    sees_images: bool  # it renders an image as a placeholder token, not as a text notice
    splits_reasoning: bool = False  # extracts a reasoning block from assistant content

    def apply_reasoning_block(self, template: ChatTemplate, block: Block | None) -> TemplateCapabilities:
        """Return a copy updated for the model's reasoning `block`.

        If that is None, thinking is unsupported.
        """
        if block is None:
            return replace(self, thinking=ThinkingModes(on=False), off_switch={})
        thinking = replace(
            self.thinking, efforts=_filter_parsable_efforts(template, block, self.thinking.efforts)
        )
        return replace(self, thinking=thinking, splits_reasoning=_has_reasoning_extraction(template, block))


def detect_template_capabilities(template: ChatTemplate) -> TemplateCapabilities:
    """Detect the capabilities of `template` by rendering sample conversations.

    Raise SetupError if it fails on a single user message, or if marking changes its output.
    """
    try:
        template.render([USER], (), {})
    except RequestError as error:
        raise SetupError(
            f"The chat template fails on a single user message ({error.__cause__!r}). "
            "Give another with --chat-template FILE."
        ) from error
    samples = _SampleRenderer(template)
    results = any(
        samples.is_rendered(PROBE, [USER, build_sample_call(arguments), RESULT | {"content": PROBE}])
        for arguments in ({"at": "x"}, '{"at": "x"}')
    )
    result = RESULT if results else USER
    object_arguments = samples.is_rendered(PROBE, [USER, build_sample_call({"at": PROBE}), result])
    call, second = (
        build_sample_call({"at": value} if object_arguments else json.dumps({"at": value}))
        for value in ("x", PROBE)
    )
    two_calls = call | {"tool_calls": call["tool_calls"] + second["tool_calls"]}
    rendered_key = samples.find_reasoning_key(call, result)
    key = (
        rendered_key
        or _SampleRenderer(template.to_training_template()).find_reasoning_key(ANSWER)
        or _REASONING_KEYS[0]
    )
    reasoned = add_reasoning(call, key, PROBE)
    thinking, off_switch = _detect_thinking_modes(template, samples)
    sample_contexts = {
        "system": ([], SYSTEM, [USER]),
        "user": ([], USER, []),
        "assistant": ([USER], ANSWER, [USER]),
        "tool": ([USER, call], RESULT, []),
    }

    def render_parts(role: str, *parts: JsonObject) -> str:
        before, message, after = sample_contexts[role]
        text = samples.render([*before, message | {"content": list(parts)}, *after])
        return "" if "'text'" in text or '"text"' in text else text  # the list itself was printed

    def is_accepted(messages: Sequence[JsonObject]) -> bool:
        """Return whether the template accepts `messages`, or rejects even a basic tool step."""
        return bool(samples.render(messages)) or not samples.render([USER, call, RESULT])

    long_id_call = call | {"tool_calls": [call["tool_calls"][0] | {"id": _LONG_CALL_ID}]}
    text_part, image = {"type": "text", "text": PROBE}, {"type": "image"}
    part_roles = {
        role for role in sample_contexts if render_parts(role, text_part, text_part).count(PROBE) == 2
    }
    late = samples.render([SYSTEM, USER, ANSWER, SYSTEM | {"content": PROBE}, USER])
    return TemplateCapabilities(
        thinking=thinking,
        off_switch=off_switch,
        system=samples.is_rendered(PROBE, [SYSTEM | {"content": PROBE}, USER]),
        late_system=PROBE in late.partition(ANSWER["content"])[2] and SYSTEM["content"] in late,
        two_users=samples.is_rendered(PROBE, [USER, USER | {"content": PROBE}]),
        needs_user=not samples.render([SYSTEM]),
        assistant_first=bool(samples.render([ANSWER, USER])),
        several_calls=samples.is_rendered(
            PROBE, [USER, two_calls, RESULT, RESULT] if results else [USER, two_calls, USER]
        ),
        tools=PROBE in samples.render([USER], [build_sample_tool(PROBE)]),
        calls=samples.is_rendered(PROBE, [USER, second, result]),
        results=results,
        schema_location=_detect_schema_location(template),
        message_tools=samples.is_rendered(
            PROBE, [USER, ANSWER, SYSTEM | {"tools": [build_sample_tool(PROBE)]}, USER]
        ),
        object_arguments=object_arguments,
        raw_arguments=samples.is_rendered(
            _INVALID_ARGUMENTS, [USER, build_sample_call(_INVALID_ARGUMENTS), result]
        ),
        orphan_results=samples.is_rendered(PROBE, [USER, RESULT | {"content": PROBE}]),
        unmatched_results=is_accepted([USER, call, RESULT | {"tool_call_id": "zq7nocall"}]),
        any_call_id=is_accepted([USER, long_id_call, RESULT | {"tool_call_id": _LONG_CALL_ID}]),
        user_after_results=is_accepted([USER, call, RESULT, USER]),
        reasoning=rendered_key is not None,
        reasoning_key=key,
        text_beside_reasoning=bool(samples.render([USER, add_reasoning(call | ANSWER, key, PROBE), result]))
        or not samples.render([USER, call, result]),
        needs_reasoning=samples.needs_reasoning,
        user_drops_reasoning=samples.is_rendered(PROBE, [USER, reasoned, RESULT])
        and not samples.is_rendered(PROBE, [USER, reasoned, RESULT, USER]),
        part_roles=frozenset(part_roles),
        image_roles=frozenset(
            r for r in part_roles if render_parts(r, text_part, image) not in ("", render_parts(r, text_part))
        ),
        sees_images=_count_special_tokens(template, render_parts("user", text_part, image))
        > _count_special_tokens(template, render_parts("user", text_part)),
    )


class _SampleRenderer:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self.needs_reasoning = False
        if not self.render([USER, ANSWER, USER]):
            self.needs_reasoning = bool(self.render([USER, ANSWER | {_REASONING_KEYS[0]: ""}, USER]))

    def find_reasoning_key(self, message: JsonObject, *following: JsonObject) -> str | None:
        for key in _REASONING_KEYS:
            text = self.render([USER, add_reasoning(message, key, PROBE), *following])
            if PROBE in text and not re.search(f"['\"]thinking['\"]: ?['\"]{PROBE}", text):
                return key
        return None

    def is_rendered(self, text: str, messages: Sequence[JsonObject]) -> bool:
        return text in self.render(messages)

    def render(
        self,
        messages: Sequence[JsonObject],
        tools: Sequence[JsonObject] = (build_sample_tool(),),
        variables: JsonObject | None = None,
    ) -> str:
        """Return the prompt for `messages` and `tools`, with its special tokens marked, or `""` if the
        template raises an error.

        Raise SetupError if its segments differ from those of the unmarked prompt.
        """
        template = self._template
        variables = variables or {}
        if self.needs_reasoning:
            messages = [{_REASONING_KEYS[0]: ""} | message for message in messages]
        try:
            plain = template.render_plain(messages, tools, variables)
            marked = template.render(messages, tools, variables)
        except RequestError:
            return self.render(messages, (), variables) if tools else ""
        segments = template.split_segments(marked)
        # Rendered a second time, in case the template prints the time and it has just changed.
        if segments != template.vocabulary.split(plain) and segments != template.vocabulary.split(
            template.render_plain(messages, tools, variables)
        ):
            raise SetupError(
                "The chat template builds a special token out of fragments, so it cannot be distinguished "
                "from client text. Pass --chat-template FILE with a copy that has each one as one literal."
            )
        return marked


def _detect_thinking_modes(
    template: ChatTemplate, samples: _SampleRenderer
) -> tuple[ThinkingModes, JsonObject]:
    def is_quoted(value: object) -> bool:
        return not isinstance(value, str) or bool(re.search(f"['\"]{value}['\"]", template.source))

    def render_prompt(variables: JsonObject) -> str:
        return samples.render([USER], (), variables)

    efforts = tuple(filter(is_quoted, EFFORTS)) if "reasoning_effort" in template.names else ()
    on, off = (render_prompt({"enable_thinking": switch, "thinking": switch}) for switch in (True, False))
    unset = render_prompt({})
    if on != off:
        return ThinkingModes(on_by_default=unset != off, adaptive=unset not in (on, off), efforts=efforts), {}
    for switch in _OTHER_OFF_SWITCHES:
        if switch.keys() <= template.names and all(map(is_quoted, switch.values())):
            off = render_prompt(switch)
            if off and off != unset:
                return ThinkingModes(efforts=efforts), switch
            if off and efforts:  # only an effort turns thinking on
                return ThinkingModes(on_by_default=False, efforts=efforts, default_effort=efforts[-1]), switch
    return ThinkingModes(off=False, efforts=efforts), {}


def _filter_parsable_efforts(
    template: ChatTemplate, block: Block, efforts: tuple[str, ...]
) -> tuple[str, ...]:
    """Return `efforts` without those whose generation prompt does not end in a marker of `block`."""

    def has_trailing_marker(**variables: str) -> bool:
        with suppress(RequestError):
            prompt = template.render_plain([USER], (), variables)
            return prompt.rstrip().endswith((block.open.strip(), block.close.strip()))
        return False

    return (
        tuple(e for e in efforts if has_trailing_marker(reasoning_effort=e))
        if efforts and has_trailing_marker()
        else efforts
    )


def _detect_schema_location(template: ChatTemplate) -> SchemaLocation | None:
    response_format = ResponseFormat(
        "json_schema", {"type": "object", "properties": {PROBE: {"type": "string"}}}
    )
    locations: tuple[SchemaLocation, ...] = (
        get_args(SchemaLocation) if "response_format" in template.source else ()
    )
    for location in locations:
        messages, variables = insert_response_schema(location, response_format, [USER], {})
        with suppress(RequestError):
            if PROBE in template.render(messages, (), variables):
                return location
    return None


def _has_reasoning_extraction(template: ChatTemplate, reasoning: Block) -> bool:
    echoed = f"{reasoning.open.strip()}{PROBE}{reasoning.close.strip()}{ANSWER['content']}"
    try:
        echoing, plain_prompt = (
            template.render_plain([USER, ANSWER | {"content": content}, USER], (), {})
            for content in (echoed, ANSWER["content"])
        )
    except RequestError:
        return False
    return echoing != plain_prompt.replace(ANSWER["content"], echoed)


def _count_special_tokens(template: ChatTemplate, marked: str) -> int:
    return sum(isinstance(segment, int) for segment in template.split_segments(marked))
