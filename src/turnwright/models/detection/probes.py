"""Probe conversations, and the text that a template renders for their assistant turns."""

import json
import re
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import takewhile

from turnwright.schema.nodes import get_json_type
from turnwright.tokenizer import Vocabulary
from turnwright.types.errors import RequestError
from turnwright.types.prompt import PromptSegment, RenderedPrompt
from turnwright.types.request import JsonObject, Message, Request, ThinkingConfig, Tool, ToolCall

# No template contains these sentinels, so each one shows where a part of a message was rendered.
QUESTION, REASONING, ANSWER, RESULT, NEXT_QUESTION = (
    "zq7ask",
    "zq7thought",
    "zq7answer",
    "zq7result",
    "zq7next",
)
NAME = "zq7tool"
# Nine letters and digits, which is the only id format that some templates allow.
CALL_IDS = ("zq7calida", "zq7calidb")
CALL_ID = re.compile("|".join(CALL_IDS))
_TAG = r"<[^<>\n]*>|\[/?[A-Z_]+\]"


def infer_schema(value: object) -> JsonObject:
    """Return a JSON Schema that describes `value`."""
    schema: JsonObject = {"type": get_json_type(value), "description": "A value."}
    if isinstance(value, dict):
        return schema | {"properties": {key: infer_schema(member) for key, member in value.items()}}
    return schema | {"items": infer_schema(value[0] if value else "")} if isinstance(value, list) else schema


def build_tool_call_turn(
    *arguments: JsonObject, reasoning: str = "", answer: str = ""
) -> tuple[Message, ...]:
    """Return an assistant message with one tool call per item of `arguments`, then the tool results."""
    calls = tuple(
        ToolCall(call_id, NAME, json.dumps(members, ensure_ascii=False))
        for call_id, members in zip(CALL_IDS, arguments, strict=False)
    )
    results = (Message("tool", (RESULT,), name=NAME, call_id=call.id) for call in calls)
    return (Message("assistant", (answer,), reasoning=reasoning, calls=calls), *results)


# Many templates render reasoning only in the last turn, and a turn's end only if another follows.
CONTENT_TURN = (Message("assistant", (ANSWER,)), Message("user", (NEXT_QUESTION,)))
REASONING_TURN = (Message("assistant", (ANSWER,), reasoning=REASONING),)


class TurnProber:
    """A renderer of probe conversations: a user question, with one tool declared for `arguments`."""

    def __init__(
        self,
        render: Callable[[Request], RenderedPrompt],
        vocabulary: Vocabulary,
        arguments: JsonObject,
        enable_thinking: bool | None,
    ) -> None:
        self._render, self._vocabulary = render, vocabulary
        schema = {"type": "object", "properties": infer_schema(arguments)["properties"], "required": []}
        function = {"name": NAME, "description": "Looks.", "parameters": schema}
        tool = Tool(NAME, schema, {"type": "function", "function": function})
        self.request = Request(
            (Message("user", (QUESTION,)),), (tool,), thinking=ThinkingConfig(enable_thinking)
        )
        if not self.render_prompt():  # the template rejects tools
            self.request = Request(self.request.messages, thinking=self.request.thinking)

    def render_prompt(self, *messages: Message) -> str:
        """Return the decoded prompt for the question and `messages`, or "" if the template rejects them."""
        rendering = self._try_render(messages)
        return self._decode_segments(rendering.pieces) if rendering else ""

    def render_after_question(self, *messages: Message) -> str:
        """Return the assistant header and turn for `messages`, up to the text of the next message."""
        text = self.render_prompt(*messages).rpartition(QUESTION)[2]
        return re.split(f"{RESULT}|{NEXT_QUESTION}", text)[0]

    def render_turn(self, *messages: Message) -> str:
        """Return the assistant turn for `messages` without its header, or "" if the header is not found."""
        text = self.render_after_question(*messages)
        found = self._header_pattern.match(text)
        return text[found.end() :] if found else ""

    @cached_property
    def generation_prompt(self) -> str:
        """The reasoning markers at the end of the prompt, as far as the renderer's syntax identifies them."""
        rendering = self._try_render(())
        return self._decode_segments(rendering.opening) if rendering else ""

    @cached_property
    def header(self) -> str:
        r"""The text between the question and the assistant's output, common to the prompt and history turns.

        For ChatML that is `<|im_end|>\n<|im_start|>assistant\n`. Some templates leak their own indentation,
        so only the trailing whitespace must match.
        """
        prompt = self.render_after_question().removesuffix(self.generation_prompt)
        history_turns = [
            *filter(
                None,
                (
                    self.render_after_question(*turn)
                    for turn in (CONTENT_TURN, REASONING_TURN, build_tool_call_turn({}))
                ),
            )
        ]
        shared = self.find_common_prefix(*history_turns).removesuffix(self.generation_prompt)
        # Command R+ inserts a system turn before the final assistant header, but not before earlier ones.
        if shared.strip() and prompt.endswith(shared) and self.find_special_tokens(shared)[1:]:
            return shared
        visible = _find_common_units(
            [unit for unit in self.split_units(text) if unit.strip()] for text in (prompt, *history_turns)
        )
        pattern = re.compile(_build_flexible_pattern(visible))
        found = [match for text in (prompt, *history_turns) if (match := pattern.match(text))]
        return found[0][0] + self.find_common_prefix(*(match.string[match.end() :] for match in found))

    @cached_property
    def _header_pattern(self) -> re.Pattern[str]:
        visible = self.header.rstrip()
        return re.compile(
            _build_flexible_pattern(filter(str.strip, self.split_units(visible)))
            + re.escape(self.header[len(visible) :])
        )

    @cached_property
    def prefill(self) -> str:
        """The start of the output that the prompt contains after the header, such as `<think>`."""
        return self.render_turn()

    def find_special_tokens(self, text: str) -> list[str]:
        return [
            self._decode_segments([segment])
            for segment in self._vocabulary.split(text)
            if isinstance(segment, int)
        ]

    def is_tag(self, unit: str) -> bool:
        return bool(self.find_special_tokens(unit) or re.fullmatch(_TAG, unit))

    def split_units(self, text: str) -> list[str]:
        """Split `text` into tags, words and single characters, so that comparisons never split a tag.

        `</arg>\\n<arg key=` returns `</arg>`, `\\n`, `<`, `arg`, ` `, `key` and `=`.
        """
        tokens = sorted(set(self.find_special_tokens(text)), key=len, reverse=True)
        return re.findall("|".join([*map(re.escape, tokens), _TAG, r"\{\w+\}|\w+|."]), text, re.DOTALL)

    def find_common_prefix(self, *texts: str) -> str:
        return "".join(_find_common_units(map(self.split_units, texts)))

    def find_common_suffix(self, *texts: str) -> str:
        return "".join(reversed(_find_common_units(self.split_units(text)[::-1] for text in texts)))

    def find_item_markers(self, before: str, between: str, after: str) -> tuple[str, str]:
        """Return an item's start and end markers, from the text `before`, `between` and `after` two items.

        `<list><i>`, `</i>, <i>` and `</i></list>` return `<i>` and `</i>`.
        """
        start_marker, end_marker = (
            self.find_common_suffix(before, between),
            self.find_common_prefix(between, after),
        )
        overlap = between[len(between) - len(start_marker) : len(end_marker)]
        if overlap.strip() and end_marker.startswith(overlap.strip()):  # the overlap begins every tag
            end_marker = between.removesuffix(start_marker)
        elif overlap:
            start_marker = between.removeprefix(end_marker)
        return start_marker.lstrip(), end_marker.rstrip()

    def _try_render(self, messages: tuple[Message, ...]) -> RenderedPrompt | None:
        request = self.request
        try:
            return self._render(
                Request(request.messages + messages, request.tools, thinking=request.thinking)
            )
        except RequestError:
            return None

    def _decode_segments(self, segments: Iterable[PromptSegment]) -> str:
        return "".join(p if isinstance(p, str) else self._vocabulary.decode([p]) for p in segments)


def _find_common_units(unit_lists: Iterable[list[str]]) -> list[str]:
    columns = zip(*unit_lists, strict=False)
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]


def _build_flexible_pattern(units: Iterable[str]) -> str:
    return "".join(rf"\s*{re.escape(unit)}" for unit in units)
