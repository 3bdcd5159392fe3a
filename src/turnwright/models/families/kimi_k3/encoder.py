"""The prompt encoder for K3, which has no template. Each prompt segment is tokenized separately.

Concatenating two adjacent strings here changes the token ids, even though the text stays the same.
"""

from turnwright.checkpoint import Checkpoint
from turnwright.models.families.kimi_k3.history import add_tool_names_to_results, split_arguments
from turnwright.models.families.kimi_k3.notes import (
    SystemNote,
    build_added_tools_note,
    build_leading_notes,
    build_trailing_notes,
)
from turnwright.models.families.kimi_k3.syntax import ATTRIBUTE_ESCAPES
from turnwright.renderer.images.token_counts import count_image_tokens, create_image_counter
from turnwright.types.errors import RequestError, SetupError
from turnwright.types.prompt import PromptSegment, RenderedPrompt
from turnwright.types.request import ContentPart, Image, Message, Request, ToolCall

# The vendor's API does not bill the start tag of the first output channel: two special tokens and a word.
_UNBILLED_TOKEN_COUNT = 3


class KimiK3Encoder:
    def __init__(self, checkpoint: Checkpoint) -> None:
        vocabulary = checkpoint.vocabulary

        def get_special_token_id(name: str) -> int:
            if f"<|{name}|>" not in vocabulary.special_token_ids:
                raise SetupError(
                    f"The vocabulary has no <|{name}|>, so this is not a Kimi K3 checkpoint. "
                    "Check its tokenizer_config.json, or choose another --family."
                )
            return vocabulary.special_token_ids[f"<|{name}|>"]

        self._open_id, self._close_id, self._separator = map(get_special_token_id, ("open", "close", "sep"))
        self._end = get_special_token_id("end_of_msg")
        self._before_image = get_special_token_id("media_begin")
        self._after_image = [get_special_token_id(f"media_{name}") for name in ("content", "pad", "end")]
        self._image_counter = create_image_counter(checkpoint, "kimi_k3")

    def render(self, request: Request) -> RenderedPrompt:
        """Return the prompt for `request`, whose thinking settings are already resolved."""
        thinking = bool(request.thinking.enabled)
        messages = add_tool_names_to_results(request.messages)
        prefill = messages.pop() if messages and messages[-1].partial else None
        pieces: list[PromptSegment] = []
        for note in build_leading_notes(request):
            pieces += self._render_note(note)
        result_count = 0
        for message in messages:
            # Tool results are numbered by position, so a missing one shifts the rest.
            result_count = 0 if message.role == "assistant" else result_count + (message.role == "tool")
            pieces += self._render_message(message, thinking, result_count)
        for note in build_trailing_notes(request):
            pieces += self._render_note(note)
        opening = self._render_generation_prompt(prefill, thinking) if request.add_generation_prompt else []
        header = self._render_start_tag("message", role="assistant") if request.add_generation_prompt else []
        images = tuple(part for message in messages for part in message.parts if isinstance(part, Image))
        return RenderedPrompt(
            pieces=pieces + header + opening,
            opening=tuple(opening),
            unbilled_tokens=0 if prefill else _UNBILLED_TOKEN_COUNT,
            images=images,
            image_tokens=count_image_tokens(self._image_counter, images),
        )

    def _render_generation_prompt(self, prefill: Message | None, thinking: bool) -> list[PromptSegment]:
        if prefill and (prefill.calls or not all(isinstance(part, str) for part in prefill.parts)):
            raise RequestError(
                "A message with `partial` may contain only reasoning and text. "
                "Remove its tool calls and images, or remove `partial`.",
                "messages",
            )
        reasoning, text = (prefill.reasoning, prefill.text) if prefill else ("", "")
        if thinking and not text:
            return self._render_start_tag("think") + self._render_content((reasoning,))
        reasoning_element = self._render_element("think", [reasoning]) if thinking and reasoning else []
        return reasoning_element + self._render_start_tag("response") + self._render_content((text,))

    def _render_message(self, message: Message, thinking: bool, result_count: int) -> list[PromptSegment]:
        if message.tools:
            return self._render_note(build_added_tools_note(message.tools))
        content = self._render_content(message.parts)
        if message.role == "tool":
            return self._wrap_message(content, role="tool", tool=message.name or "", index=str(result_count))
        if message.role == "assistant":
            reasoning_element = (
                self._render_element("think", self._render_content((message.reasoning,))) if thinking else []
            )
            content = (
                reasoning_element
                + self._render_element("response", content)
                + self._render_tool_calls(message.calls)
            )
        if message.name:
            return self._wrap_message(content, role=message.role, name=message.name)
        return self._wrap_message(content, role=message.role)

    def _render_tool_calls(self, calls: tuple[ToolCall, ...]) -> list[PromptSegment]:
        body: list[PromptSegment] = []
        for index, call in enumerate(calls, 1):
            body += self._render_element(
                "call", self._render_arguments(call.arguments), tool=call.name, index=str(index)
            )
        return self._render_element("tools", body) if calls else []

    def _render_arguments(self, source: str) -> list[PromptSegment]:
        arguments = split_arguments(source)
        if arguments is None:
            return self._render_element("json", [source], type="object")
        body: list[PromptSegment] = []
        for key, json_type, text in arguments:
            body += self._render_element("argument", self._render_content((text,)), key=key, type=json_type)
        return body

    def _render_content(self, parts: tuple[ContentPart, ...]) -> list[PromptSegment]:
        pieces: list[PromptSegment] = []
        for part in parts:
            if isinstance(part, Image):
                pieces += (self._before_image, f"image {part.width}x{part.height}", *self._after_image)
            elif isinstance(part, str) and part:
                pieces.append(part)
        return pieces

    def _render_note(self, note: SystemNote) -> list[PromptSegment]:
        return self._wrap_message([note.text], role="system", type=note.kind)

    def _wrap_message(self, body: list[PromptSegment], **attributes: str) -> list[PromptSegment]:
        return [*self._render_element("message", body, **attributes), self._end]

    def _render_element(self, tag: str, body: list[PromptSegment], **attributes: str) -> list[PromptSegment]:
        return [*self._render_start_tag(tag, **attributes), *body, self._close_id, tag, self._separator]

    def _render_start_tag(self, tag: str, **attributes: str) -> list[PromptSegment]:
        pieces: list[PromptSegment] = [self._open_id, tag]
        for key, value in attributes.items():
            for character, escaped in ATTRIBUTE_ESCAPES:
                value = value.replace(character, escaped)
            pieces += (f" {key}", '="', value, '"')
        pieces.append(self._separator)
        return pieces
