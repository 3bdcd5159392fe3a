"""Qwen4. Its tool calls are Qwen3-Coder's tags, with no whitespace between the parts of an output.

<think>Read it.</think><tool_call>
<function=read>
<parameter=path>
a.py
</parameter>
</function>
</tool_call><|im_end|>

The vendor's encoder tokenizes markup and message text separately, which its Jinja port cannot express.
"""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from functools import cache

from msgspec.structs import replace

from turnwright.checkpoint import Checkpoint
from turnwright.models.families import qwen_xml
from turnwright.models.family import Family, ModelFormat
from turnwright.models.templated import (
    build_defaults,
    make_template_matcher,
    should_use_encoder,
    template_format,
)
from turnwright.renderer import conversation
from turnwright.renderer.images.token_counts import count_image_tokens, create_image_counter
from turnwright.renderer.response_schema import build_schema_instruction
from turnwright.renderer.thinking import ThinkingModes
from turnwright.renderer.tool_call_text import format_argument, try_decode_arguments
from turnwright.types.prompt import PromptSegment, RenderedPrompt
from turnwright.types.request import ContentPart, Message, Request, Sampling, ToolCall
from turnwright.types.settings import TurnSettings
from turnwright.types.syntax import Block

SYNTAX = dataclasses.replace(
    qwen_xml.SYNTAX,
    reasoning=Block("<think>", "</think>"),
    call=dataclasses.replace(qwen_xml.SYNTAX.call, separator=""),
    content_separator="",
)
_THINKING = ThinkingModes(efforts=("low", "high", "xhigh"), default_effort="high")
_SPECIAL_TOKENS = ("<|im_start|>", "<|im_end|>", "<think>", "</think>", "<tool_call>", "</tool_call>")
_IMAGE_TOKENS = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>")
_EFFORT_PREFIX = "Reasoning effort is set to "
_BEFORE_TOOLS = (
    "# Tools\n\nYou may call one or more functions to assist with the user query.\n\n"
    "You are provided with function signatures within <tools></tools> XML tags:\n<tools>\n"
)
_AFTER_TOOLS = "</tools>\n\nIf you choose to call a function, use exactly this format:\n"
_EXAMPLE_CALL = ToolCall("", "{function-name}", '{"{parameter-name}": "{parameter-value}"}')
# Qwen3.8's template also states an effort, but has another example call.
_TEMPLATE_TEXTS = (_EFFORT_PREFIX, "{function-name}", "{parameter-name}")


class Qwen4Encoder:
    def __init__(self, checkpoint: Checkpoint) -> None:
        vocabulary = checkpoint.vocabulary
        # This recognizes special tokens, so it must never receive a client's text.
        self._split_markup = cache(vocabulary.split)
        self._image_counter = create_image_counter(checkpoint, "qwen4")
        has_images = vocabulary.special_token_ids.keys() >= set(_IMAGE_TOKENS)
        self._image_roles = ("system", "user", "assistant", "tool") if has_images else ()

    def render(self, request: Request) -> RenderedPrompt:
        """Return the prompt for `request`, whose thinking settings are already resolved."""
        conversation.validate_image_roles(request.messages, self._image_roles)
        messages, prefill = conversation.split_prefill(request.messages)
        messages = conversation.sort_tool_results(conversation.remove_message_tools(messages))
        if (
            (response_format := request.response_format)
            and response_format.schema
            and response_format.described
        ):
            messages = conversation.append_system_text(
                messages, build_schema_instruction(response_format.schema)
            )
        user_indices = (index for index, message in enumerate(messages) if message.role == "user")
        first_reasoning_index = max(user_indices, default=0) if request.thinking.keep is False else 0
        pieces = list(self._render_header(request))
        for index, message in enumerate(messages):
            pieces += self._render_message(message, keep_reasoning=index >= first_reasoning_index)
        generation_prompt: tuple[PromptSegment, ...] = ()
        if request.add_generation_prompt:
            pieces += self._split_markup("<|im_start|>assistant\n")
            generation_prompt = tuple(self._render_prefill(prefill, bool(request.thinking.enabled)))
        images = replace(request, messages=tuple(messages)).images
        return RenderedPrompt(
            pieces=[piece for piece in (*pieces, *generation_prompt) if piece != ""],
            opening=generation_prompt,
            images=images,
            image_tokens=count_image_tokens(self._image_counter, images),
        )

    def _render_header(self, request: Request) -> Iterator[PromptSegment]:
        """Yield the leading system message for `request`, which states the effort and declares the tools."""
        yield from self._split_markup("<|im_start|>system\n")
        yield f"{_EFFORT_PREFIX}{request.thinking.effort if request.thinking.enabled else 'off'}."
        if tools := request.all_tools:
            yield from ("\n\n", _BEFORE_TOOLS)
            for tool in tools:
                yield from (json.dumps(tool.declaration, ensure_ascii=False), "\n")
            yield _AFTER_TOOLS
            yield from self._render_tool_call(_EXAMPLE_CALL)
        yield from self._split_markup("<|im_end|>\n")

    def _render_message(self, message: Message, keep_reasoning: bool) -> Iterator[PromptSegment]:
        yield from self._split_markup(f"<|im_start|>{message.role}\n")
        parts: Sequence[ContentPart] = message.parts
        if message.role == "assistant":
            yield from self._split_markup("<think>")
            yield message.reasoning.strip() if keep_reasoning else ""
            yield from self._split_markup("</think>")
            parts = _strip_parts(parts)
        for part in parts:
            yield from (part,) if isinstance(part, str) else self._split_markup("".join(_IMAGE_TOKENS))
        for tool_call in message.calls:
            yield from self._render_tool_call(tool_call)
        yield from self._split_markup("\n<|im_end|>\n" if message.role == "tool" else "<|im_end|>\n")

    def _render_tool_call(self, tool_call: ToolCall) -> Iterator[PromptSegment]:
        parameters = "".join(
            f"<parameter={key}>\n{format_argument(value)}\n</parameter>\n"
            for key, value in (try_decode_arguments(tool_call) or {}).items()
        )
        yield from self._split_markup("<tool_call>\n")
        yield f"<function={tool_call.name}>\n{parameters}</function>\n"
        yield from self._split_markup("</tool_call>")

    def _render_prefill(self, prefill: Message, is_thinking: bool) -> Iterator[PromptSegment]:
        yield from self._split_markup("<think>")
        if is_thinking and prefill.reasoning:
            yield prefill.reasoning
        if prefill.text or not is_thinking:
            yield from self._split_markup("</think>")
        if prefill.text:
            yield prefill.text


def _strip_parts(parts: Sequence[ContentPart]) -> list[ContentPart]:
    """Return `parts` without the whitespace that precedes or follows all of their content."""
    stripped = list(parts)
    for strip, indices in ((str.lstrip, range(len(parts))), (str.rstrip, range(len(parts))[::-1])):
        for index in indices:
            if isinstance(part := stripped[index], str):
                stripped[index] = strip(part)
            if stripped[index]:
                break
    return stripped


def _resolve_thinking(request: Request) -> Request:
    """Resolve the thinking settings of `request`. The vendor's effort `off` disables thinking."""
    if request.thinking.effort == "off":
        request = replace(request, thinking=replace(request.thinking, enabled=False, effort=None))
    return _THINKING.resolve_request(request)


def _build_format(checkpoint: Checkpoint, settings: TurnSettings) -> ModelFormat:
    if not should_use_encoder(checkpoint, _SPECIAL_TOKENS, _TEMPLATE_TEXTS):
        return template_format(checkpoint, SYNTAX)
    return ModelFormat(
        syntax=SYNTAX,
        policy=_resolve_thinking,
        render=Qwen4Encoder(checkpoint).render,
        defaults=build_defaults(checkpoint, Sampling()),
    )


FAMILY = Family(
    name="qwen4",
    models="Qwen4",
    fit=_build_format,
    model_types=("qwen4", "qwen4_moe", "qwen4_text", "qwen4_moe_text"),
    knows_template=make_template_matcher(*_TEMPLATE_TEXTS),
    syntax=SYNTAX,
    thinking="on or off; low, high, xhigh",
    images="all",
)
