"""Prompt rendering: message adaptation, template execution and the generation prompt."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import replace

from turnwright.renderer import conversation
from turnwright.renderer.capabilities import USER, TemplateCapabilities, add_reasoning
from turnwright.renderer.conversation import Messages
from turnwright.renderer.images.token_counts import ImageCounter, count_image_tokens
from turnwright.renderer.response_schema import build_schema_instruction, insert_response_schema
from turnwright.renderer.template import ChatTemplate
from turnwright.renderer.tool_call_text import (
    convert_calls_to_text,
    convert_results_to_user,
    to_argument_object,
    try_decode_arguments,
)
from turnwright.renderer.tool_schemas import ToolSchemaAdapter
from turnwright.types.errors import RequestError
from turnwright.types.prompt import RenderedPrompt
from turnwright.types.request import Image, JsonObject, Message, Request, Tool, ToolCall
from turnwright.types.syntax import Syntax

# Longer than any sequence of reasoning markers at the end of a generation prompt.
_MAX_TRAILING_MARKER_CHARACTERS = 256


@dataclass(frozen=True, kw_only=True)
class Renderer:
    template: ChatTemplate
    traits: TemplateCapabilities
    syntax: Syntax
    # Returns the template's variables for a resolved request. They override the client's template arguments.
    variables: Callable[[Request], JsonObject]
    image_tokens: ImageCounter | None
    # A family-specific transformation, applied after sorting results and before adapting to the template.
    prepare: Callable[[Messages, Request], Messages] = lambda messages, request: messages
    # Returns marked text for the system message, which replaces the template's own tool declarations.
    declare: Callable[[Sequence[Tool]], str] | None = None
    sorts_results: bool = True  # not needed if the prompt has call ids
    opens_reasoning: bool = False  # append the reasoning start marker even if the template omits it

    def render(self, request: Request) -> RenderedPrompt:
        conversation.validate_image_roles(request.messages, self.traits.image_roles)
        messages, prefill = conversation.split_prefill(request.messages)
        messages, tools = self._declare_tools(messages, request)
        if self.sorts_results:
            messages = conversation.sort_tool_results(messages)
        response_format, schema_location = request.response_format, self.traits.schema_location
        if response_format and response_format.schema and response_format.described and not schema_location:
            messages = conversation.append_system_text(
                messages, build_schema_instruction(response_format.schema)
            )
        messages = self._adapt_messages(self.prepare(messages, request), bool(request.thinking.enabled))
        entries = [self._build_message(message) for message in messages]
        variables = request.template_arguments | self.variables(request)
        if not request.thinking.enabled:
            variables |= self.traits.off_switch
        if response_format and schema_location:
            entries, variables = insert_response_schema(schema_location, response_format, entries, variables)
        template = self.template if request.add_generation_prompt else self.template.to_training_template()
        declarations = self._schema_adapter.build_declarations(tools, request.cache_salt)
        prompt = template.render(entries, declarations, variables)
        trailing_markers = suffix = ""
        if request.add_generation_prompt:
            trailing_markers = self._find_trailing_markers(prompt)
            suffix = self._build_prompt_suffix(trailing_markers, prefill, bool(request.thinking.enabled))
        parts = (part for message in messages for part in message.parts)
        images = tuple(part for part in parts if isinstance(part, Image)) if self.traits.sees_images else ()
        return RenderedPrompt(
            pieces=self.template.split_segments(prompt + suffix),
            opening=tuple(self.template.split_segments(trailing_markers + suffix)),
            images=images,
            image_tokens=count_image_tokens(self.image_tokens, images),
        )

    @cached_property
    def _schema_adapter(self) -> ToolSchemaAdapter:
        return ToolSchemaAdapter(lambda declarations: self.template.render([USER], declarations, {}))

    def _declare_tools(self, messages: Messages, request: Request) -> tuple[Messages, Sequence[Tool]]:
        """Return `messages` with any family-specific declarations, and the tools that the template must
        declare.
        """
        if self.traits.message_tools and not self.declare:
            return messages, request.tools
        messages, tools = conversation.remove_message_tools(messages), request.all_tools
        if tools and self.declare:
            return conversation.append_system_text(messages, self.declare(tools)), ()
        if tools and not self.traits.tools:
            raise RequestError(
                "This model's chat template ignores tools. Remove them, or serve with --family generic.",
                "tools",
            )
        return messages, tools

    def _adapt_messages(self, messages: Messages, thinking: bool) -> Messages:
        traits, mark = self.traits, self.template.mark_special_tokens
        if traits.splits_reasoning and self.syntax.reasoning:
            messages = conversation.extract_inline_reasoning(messages, self.syntax.reasoning)
        if not traits.calls:
            is_reasoning_omitted = thinking and not traits.reasoning
            messages = convert_calls_to_text(messages, self.syntax, mark, with_reasoning=is_reasoning_omitted)
        if not traits.text_beside_reasoning:
            messages = conversation.move_text_to_reasoning(messages)
        if not traits.several_calls:
            messages = conversation.split_parallel_calls(messages)
        if not traits.results:
            messages = convert_results_to_user(messages, mark)
        if not (traits.orphan_results and traits.unmatched_results):
            messages = conversation.convert_orphan_results(messages, by_id=not traits.unmatched_results)
        if not traits.any_call_id:
            messages = conversation.shorten_call_ids(messages)
        if not traits.late_system:
            messages = conversation.merge_system_messages(messages, traits.user_drops_reasoning)
        if not traits.system:
            messages = [replace(m, role="user") if m.role == "system" else m for m in messages]
        if not traits.assistant_first:
            messages = conversation.ensure_user_first(messages)
        if traits.needs_user:
            messages = conversation.ensure_user_message(messages)
        if not traits.user_after_results:
            messages = conversation.insert_acknowledgements(messages)
        if not traits.two_users:
            messages = conversation.merge_consecutive_messages(
                messages, lambda message: message.role == "user"
            )
        return messages

    def _build_message(self, message: Message) -> JsonObject:
        """Convert `message` to the dict that templates expect. Unset fields are omitted, since templates
        print nulls.
        """
        entry: JsonObject = {"role": message.role, "content": self._build_content(message)}
        if message.name:
            entry["name"] = message.name
        if message.reasoning or (self.traits.needs_reasoning and message.role == "assistant"):
            entry = add_reasoning(entry, self.traits.reasoning_key, message.reasoning)
        if message.calls:
            entry["tool_calls"] = [self._build_tool_call(call) for call in message.calls]
        if message.role == "tool":
            entry["tool_call_id"] = message.call_id or ""
        if message.tools:
            entry["tools"] = [tool.declaration for tool in message.tools]
        return entry

    def _build_content(self, message: Message) -> str | list[JsonObject]:
        parts = message.parts
        if len(parts) == 1 and isinstance(parts[0], str):
            return parts[0]
        if not parts or message.role not in self.traits.part_roles:
            return message.text
        return [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts
        ]

    def _build_tool_call(self, call: ToolCall) -> JsonObject:
        arguments: JsonObject | str = call.arguments
        if self.traits.object_arguments and not self.traits.raw_arguments:
            arguments = to_argument_object(call)
        elif self.traits.object_arguments and (parsed := try_decode_arguments(call)) is not None:
            arguments = parsed
        return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}

    def _find_trailing_markers(self, prompt: str) -> str:
        """Return the reasoning markers at the end of `prompt`, or `""` if there are none."""
        found = self._think_markers and self._think_markers.search(prompt[-_MAX_TRAILING_MARKER_CHARACTERS:])
        return found[0] if found else ""

    @cached_property
    def _think_markers(self) -> re.Pattern[str] | None:
        block = self.syntax.reasoning
        if block is None:
            return None
        markers = (block.open, self.syntax.build_reasoning_end())
        start_marker, end_marker = (
            re.escape(self.template.mark_special_tokens(marker.strip())) for marker in markers
        )
        return re.compile(rf"(?:{start_marker}\s*(?:{end_marker}\s*)?|{end_marker}\s*)\Z")

    def _build_prompt_suffix(self, trailing_markers: str, prefill: Message, thinking: bool) -> str:
        """Return the text to append to the template's output: any required reasoning marker, and `prefill`.

        `trailing_markers` are the reasoning markers that the template has already rendered.
        """
        reasoning, text = prefill.reasoning, prefill.text
        block, mark = self.syntax.reasoning, self.template.mark_special_tokens
        if block and mark(block.close.strip()) in trailing_markers:
            padding = block.close[len(block.close.rstrip()) :]
            return text if not text or trailing_markers.endswith(padding) else padding + text
        if not block or not (trailing_markers or (thinking and (reasoning or self.opens_reasoning))):
            return mark(self.syntax.content.open) + text if text and self.syntax.content else text
        content = mark(self.syntax.build_reasoning_end()) + text if text else ""
        return ("" if trailing_markers else mark(block.open)) + reasoning + content
