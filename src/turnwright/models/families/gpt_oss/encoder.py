"""The prompt encoder for gpt-oss, which follows OpenAI's `openai-harmony` 0.0.8.

Harmony has no Chat Completions messages, so they are converted as its guide specifies. A history tool call
has the header that the checkpoint's template and vLLM both use.
"""

from collections.abc import Iterator
from datetime import date
from functools import partial

import msgspec

from turnwright.models.families.gpt_oss.typescript import render_namespace
from turnwright.renderer import conversation
from turnwright.renderer.conversation import Messages
from turnwright.renderer.tool_schemas import ToolSchemaAdapter
from turnwright.tokenizer import Vocabulary
from turnwright.types.errors import RequestError
from turnwright.types.prompt import PromptSegment, RenderedPrompt
from turnwright.types.request import Message, Request

SPECIAL_TOKENS = ("<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>")
IDENTITY = "You are ChatGPT, a large language model trained by OpenAI."
KNOWLEDGE = "Knowledge cutoff: 2024-06"
_CHANNELS = "# Valid channels: analysis, commentary, final. Channel must be included for every message."
_CALL_CHANNEL = "\nCalls to these tools must go to the commentary channel: 'functions'."
_render_functions = partial(render_namespace, "functions")
_schema_adapter = ToolSchemaAdapter(_render_functions)


class HarmonyEncoder:
    def __init__(self, vocabulary: Vocabulary) -> None:
        token_ids = (vocabulary.special_token_ids[token] for token in SPECIAL_TOKENS)
        self._start, self._channel, self._body, self._end, self._call = token_ids

    def render(self, request: Request) -> RenderedPrompt:
        """Return the prompt for `request`, whose thinking settings are already resolved."""
        conversation.require_generation_prompt(request)
        conversation.validate_image_roles(request.messages, ())
        messages, prefill = conversation.split_prefill(request.messages)
        messages = conversation.sort_tool_results(conversation.remove_message_tools(messages))
        messages = conversation.merge_consecutive_messages(messages, lambda message: message.role == "system")
        instructions = ""
        if messages and messages[0].role == "system":
            instructions, messages = messages[0].text, messages[1:]
        pieces = self._render_message("system", None, _render_system_text(request))
        if developer := "\n\n".join(_iter_developer_sections(instructions, request)):
            pieces += self._render_message("developer", None, developer)
        # A tool call ends the model's turn, so the model was never trained on two consecutive ones.
        pieces += self._render_history(
            conversation.convert_orphan_results(conversation.split_parallel_calls(messages))
        )
        opening = self._render_prefill(prefill)
        return RenderedPrompt(pieces=[*pieces, self._start, "assistant", *opening], opening=tuple(opening))

    def _render_history(self, messages: Messages) -> Iterator[PromptSegment]:
        final_indices = (
            n for n, message in enumerate(messages) if message.role == "assistant" and not message.calls
        )
        last_final_index, last_tool_name = max(final_indices, default=-1), ""
        names: dict[str | None, str] = {}
        for index, message in enumerate(messages):
            if message.role == "user":
                yield from self._render_message("user", None, message.text)
            elif message.role == "system" and message.text:
                yield from self._render_message("developer", None, _render_instructions(message.text))
            elif message.role == "tool":
                name = names.get(message.call_id, last_tool_name)
                yield from self._render_message(f"functions.{name} to=assistant", "commentary", message.text)
            elif message.calls:
                [call] = message.calls
                last_tool_name = names[call.id] = call.name
                # Reasoning is dropped once a final message follows it.
                if message.reasoning and index > last_final_index:
                    yield from self._render_message("assistant", "analysis", message.reasoning)
                if message.text:
                    yield from self._render_message("assistant", "commentary", message.text)
                call_segments = self._render_message(
                    f"assistant to=functions.{last_tool_name}", "commentary json", call.arguments or "{}"
                )
                yield from (*call_segments[:-1], self._call)
            elif message.role == "assistant":
                yield from self._render_message("assistant", "final", message.text)

    def _render_prefill(self, prefill: Message) -> list[PromptSegment]:
        pieces: list[PromptSegment] = []
        if prefill.reasoning:
            pieces += (self._channel, "analysis", self._body, prefill.reasoning)
        if prefill.reasoning and prefill.text:
            pieces += (self._end, self._start, "assistant")
        if prefill.text:
            pieces += (self._channel, "final", self._body, prefill.text)
        return pieces

    def _render_message(self, header: str, channel: str | None, text: str) -> list[PromptSegment]:
        channel_segments: tuple[PromptSegment, ...] = (self._channel, channel) if channel else ()
        return [self._start, header, *channel_segments, self._body, *([text] if text else []), self._end]


def _render_system_text(request: Request) -> str:
    if request.template_arguments.get("builtin_tools"):
        field = "chat_template_kwargs.builtin_tools"
        raise RequestError(
            f"{field} is not supported, because its tool calls cannot be parsed. Declare them in `tools`.",
            field,
        )
    identity = request.template_arguments.get("model_identity", IDENTITY)
    channels = _CHANNELS + (_CALL_CHANNEL if request.all_tools else "")
    preamble = f"{identity}\n{KNOWLEDGE}\nCurrent date: {date.today().isoformat()}"
    return f"{preamble}\n\nReasoning: {request.thinking.effort}\n\n{channels}"


def _iter_developer_sections(instructions: str, request: Request) -> Iterator[str]:
    if instructions:
        yield _render_instructions(instructions)
    if tools := request.all_tools:
        declarations = _schema_adapter.build_declarations(tools, request.cache_salt)
        yield f"# Tools\n\n## functions\n\n{_render_functions(declarations)}"
    if (response_format := request.response_format) and response_format.schema:
        schema = msgspec.json.encode(response_format.schema).decode()
        yield f"# Response Formats\n\n## {response_format.name or 'answer'}\n\n{schema}"


def _render_instructions(text: str) -> str:
    return f"# Instructions\n\n{text}"
