"""The prompt encoder for DeepSeek V3.2, V4 and V4.1.

V4 and V4.1 follow the vendor's `deepseek-recipe` 0.2.0, and V3.2 the `encoding_dsv32.py` of its checkpoint.
Each `render_*_history` function yields the prompt up to the next output's reasoning marker.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import groupby
from typing import NamedTuple

from msgspec.structs import replace

from turnwright.checkpoint import Checkpoint
from turnwright.models.families.deepseek_dsml import wording
from turnwright.renderer import conversation
from turnwright.renderer.conversation import Messages
from turnwright.renderer.images.token_counts import count_image_tokens, create_image_counter
from turnwright.renderer.thinking import ThinkingModes
from turnwright.renderer.tool_call_text import try_decode_arguments
from turnwright.types.prompt import PromptSegment, RenderedPrompt
from turnwright.types.request import ContentPart, Image, JsonObject, Message, Request, Tool, ToolCall
from turnwright.types.syntax import Syntax, Tagged, fill_marker_slots

BEGIN, END = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
SYSTEM, USER, ASSISTANT = "<｜System｜>", "<｜User｜>", "<｜Assistant｜>"

# A string is always ordinary text. Only `DsmlEncoder.split_markup` produces special tokens.
PromptItem = PromptSegment | ContentPart


class DsmlVersion(NamedTuple):
    """The parts of the prompt format that differ between V3.2, V4 and V4.1."""

    syntax: Syntax
    section: str  # the part of the section's tag that occurs literally in a template
    history: Callable[[DsmlEncoder, Messages, Request], Iterable[PromptItem]]
    thinking: ThinkingModes
    special_tokens: tuple[str, ...]
    image_tokens: tuple[str, ...] = ()


class DsmlEncoder:
    def __init__(self, checkpoint: Checkpoint, version: DsmlVersion) -> None:
        vocabulary = checkpoint.vocabulary
        self._image_counter = create_image_counter(checkpoint, "deepseek_v41")
        # This recognizes special tokens, so it must never receive a client's text.
        self.split_markup = cache(vocabulary.split)
        self._syntax, self._history = version.syntax, version.history
        self._image_ids = [
            vocabulary.special_token_ids[s] for s in version.image_tokens if s in vocabulary.special_token_ids
        ]

    def render(self, request: Request) -> RenderedPrompt:
        """Return the prompt for `request`, whose thinking settings are already resolved."""
        conversation.require_generation_prompt(request)
        conversation.validate_image_roles(
            request.messages, ("system", "user", "tool") if self._image_ids else ()
        )
        messages, prefill = conversation.split_prefill(request.messages)
        choice = request.tool_choice
        if choice.mode == "none" or choice.name:
            # The vendor declares only the tools that `tool_choice` allows.
            request = replace(request, tools=tuple(t for t in request.all_tools if t.name == choice.name))
            messages = conversation.remove_message_tools(messages)
        messages = [_separate_parts(m) for m in messages if m.role != "system" or m.tools or any(m.parts)]
        messages = conversation.sort_tool_results(messages)
        items = [
            *self.split_markup(BEGIN),
            *self._history(self, messages, replace(request, messages=tuple(messages))),
        ]
        images = tuple(item for item in items if isinstance(item, Image))
        history = (item if isinstance(item, str | int) else self._image_ids[0] for item in items)
        opening = self._render_generation_prompt(prefill, bool(request.thinking.enabled))
        return RenderedPrompt(
            pieces=conversation.merge_adjacent_text(
                segment for segment in (*history, *opening) if segment != ""
            ),
            opening=opening,
            images=images,
            image_tokens=count_image_tokens(self._image_counter, images),
        )

    def _render_generation_prompt(self, prefill: Message, thinking: bool) -> tuple[PromptSegment, ...]:
        reasoning = [*self.split_markup("<think>"), prefill.reasoning] if thinking else []
        content = [*self.split_markup("</think>"), prefill.text] if prefill.text or not thinking else []
        return tuple(segment for segment in reasoning + content if segment != "")

    def render_assistant_message(
        self, message: Message, with_reasoning: bool, no_arguments: str
    ) -> Iterator[PromptSegment]:
        """Yield `message` from its reasoning marker on. `no_arguments` is the body of an empty call."""
        if with_reasoning:
            yield from (*self.split_markup("<think>"), message.reasoning)
        yield from (*self.split_markup("</think>"), message.text)
        section, form = self._syntax.section, self._syntax.call
        if section and message.calls:
            for index, call in enumerate(message.calls):
                yield from self.split_markup(form.separator if index else section.open)
                yield from self._render_marker(form.open, name=call.name)
                yield from list(self._render_arguments(call)) or [no_arguments]
                yield from self.split_markup(form.close)
            yield from self.split_markup(section.close)
        yield from self.split_markup(END)

    def _render_arguments(self, call: ToolCall) -> Iterator[PromptSegment]:
        [form] = (form for form in self._syntax.call.arguments if isinstance(form, Tagged))
        arguments = try_decode_arguments(call)
        for key, value in ({"arguments": call.arguments} if arguments is None else arguments).items():
            is_string = isinstance(value, str)
            yield from self._render_marker(form.open, key=key, type=_dump_json(is_string))
            yield from (value if is_string else _dump_json(value), *self.split_markup(form.close))

    def _render_marker(self, marker: str, **slots: str) -> Iterator[PromptSegment]:
        for text, is_value in fill_marker_slots(marker, **slots):
            yield from [text] if is_value else self.split_markup(text)


def render_v32_history(encoder: DsmlEncoder, messages: Messages, request: Request) -> Iterator[PromptItem]:
    messages = conversation.convert_orphan_results(conversation.remove_message_tools(messages))
    system, messages = _split_system_message(
        conversation.merge_system_messages(messages, notes_join_results=True)
    )
    yield from system.parts
    if tools := request.all_tools:
        yield from ("\n\n", *encoder.split_markup(wording.V32_BEFORE_TOOLS))
        yield "\n".join(_dump_json(tool.declaration["function"]) for tool in tools) + wording.V32_AFTER_TOOLS
    yield _render_response_format(request)
    # A user message or a run of tool results ends with the assistant header, even if no output follows.
    remaining_user_count, has_header = sum(message.role == "user" for message in messages), False
    for are_results, group in groupby(messages, lambda message: message.role == "tool"):
        run = list(group)
        if are_results:
            yield from encoder.split_markup("</think>" if has_header else "")
            results = "".join(f"\n<result>{result.text}</result>" for result in run)
            yield f"\n\n<function_results>{results}\n</function_results>\n\n"
            has_header = True
            continue
        for message in run:
            if message.role == "user":
                yield from encoder.split_markup("</think>" if has_header else "")
                yield from (*encoder.split_markup(USER), message.text, *encoder.split_markup(ASSISTANT))
                remaining_user_count -= 1
            else:
                yield from encoder.split_markup("" if has_header else ASSISTANT)
                yield from encoder.render_assistant_message(
                    message, bool(request.thinking.enabled) and not remaining_user_count, "\n"
                )
            has_header = message.role == "user"
    yield from encoder.split_markup("" if has_header else ASSISTANT)


def render_v4_history(encoder: DsmlEncoder, messages: Messages, request: Request) -> Iterator[PromptItem]:
    # The vendor moves a late system message to the top, which would invalidate the engine's prefix cache.
    messages = conversation.remove_message_tools(messages)
    system, messages = _split_system_message(
        conversation.merge_system_messages(messages, notes_join_results=False)
    )
    if request.thinking.enabled:
        yield wording.V4_EFFORTS[request.thinking.effort or "high"]
    yield from system.parts
    yield from _render_tool_declaration(encoder, wording.V4_BEFORE_TOOLS, request.all_tools)
    response_format = request.response_format
    yield (
        f"\n\n{wording.V4_ANY_JSON}"
        if response_format and response_format.schema is None
        else _render_response_format(request)
    )
    yield from _render_turns(encoder, messages, request, no_arguments="")


def render_v41_history(encoder: DsmlEncoder, messages: Messages, request: Request) -> Iterator[PromptItem]:
    system, messages = _split_system_message(messages)
    tools = request.tools + system.tools
    if request.thinking.enabled or system.parts or tools or request.response_format:
        yield from encoder.split_markup(SYSTEM)
    if request.thinking.enabled:
        yield wording.V41_EFFORTS[request.thinking.effort or "high"]
    yield from system.parts
    yield from _render_tool_declaration(encoder, wording.V41_BEFORE_TOOLS, tools)
    yield _render_response_format(request)
    yield from _render_turns(encoder, messages, request, no_arguments="\n", has_declared=bool(tools))


def _render_turns(
    encoder: DsmlEncoder, messages: Messages, request: Request, no_arguments: str, has_declared: bool = False
) -> Iterator[PromptItem]:
    """Yield the V4 and V4.1 messages. Tool results are part of the user's turn.

    Reasoning is included only if there are tools or `thinking.keep` is set. `has_declared` is true if the
    tool instructions are already in the prompt.
    """
    with_reasoning = bool(request.thinking.enabled and (request.all_tools or request.thinking.keep))
    in_users_turn = False
    for message in messages:
        if message.role == "assistant":
            yield from (
                *encoder.split_markup(ASSISTANT),
                *encoder.render_assistant_message(message, with_reasoning, no_arguments),
            )
        elif message.role == "system":
            yield from (*encoder.split_markup(SYSTEM), *message.parts)
            if message.tools and has_declared:
                yield f"\n\n{wording.V41_BEFORE_LATER_TOOLS}{_render_tool_schemas(message.tools)}"
            elif message.tools:
                yield from _render_tool_declaration(encoder, wording.V41_BEFORE_TOOLS, message.tools)
                has_declared = True
        else:
            yield from encoder.split_markup("\n\n" if in_users_turn else USER)
            is_result = message.role == "tool"
            yield from ("<tool_result>", *message.parts, "</tool_result>") if is_result else message.parts
        in_users_turn = message.role in ("user", "tool")
    yield from encoder.split_markup(ASSISTANT)


def _split_system_message(messages: Messages) -> tuple[Message, Messages]:
    if messages and messages[0].role == "system":
        return messages[0], messages[1:]
    return Message("system"), messages


def _separate_parts(message: Message) -> Message:
    if len(message.parts) < 2:
        return message
    return replace(message, parts=tuple(item for part in message.parts for item in ("\n\n", part))[1:])


def _render_tool_declaration(encoder: DsmlEncoder, before: str, tools: Sequence[Tool]) -> list[PromptSegment]:
    return (
        ["\n\n", *encoder.split_markup(before), _render_tool_schemas(tools), wording.V4_AFTER_TOOLS]
        if tools
        else []
    )


def _render_tool_schemas(tools: Sequence[Tool]) -> str:
    def build_entry(tool: Tool) -> JsonObject:
        description = tool.declaration["function"].get("description") or ""
        return {"name": tool.name, "description": description, "parameters": tool.parameters or {}}

    return "\n".join(_dump_json(build_entry(tool)) for tool in tools)


def _render_response_format(request: Request) -> str:
    response_format = request.response_format
    if response_format is None:
        return ""
    schema = {"type": response_format.kind} if response_format.schema is None else response_format.schema
    return f"\n\n{wording.BEFORE_SCHEMA}{_dump_json(schema)}"


def _dump_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
