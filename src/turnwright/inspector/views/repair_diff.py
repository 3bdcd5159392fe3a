"""The difference between the tool calls that a model generated and those that the client received."""

import re
from collections.abc import Iterable
from difflib import SequenceMatcher

from turnwright.backends.backend import TurnSnapshot
from turnwright.captures.token_turn import TokenTurnSnapshot
from turnwright.inspector.views.segments import Mark, Segment
from turnwright.renderer.tool_call_text import convert_calls_to_text
from turnwright.types.events import ChatDelta, ToolCallDelta
from turnwright.types.prompt import count_common_prefix
from turnwright.types.request import Message, Request, ToolCall

_WORD = re.compile(r"\s*(?:\w+|\S)")
# `SequenceMatcher` is quadratic, so a longer changed range is shown as one replacement.
_MAX_MATCHED_WORDS = 5000


def build_repair_diff(turn: TurnSnapshot, request: Request, delivered: ChatDelta) -> list[Segment]:
    """Return a diff from the output of `turn` to the calls in `delivered`, or [] if they are the same.

    In token mode the delivered calls are formatted in the model's syntax, so that only repairs differ.
    """
    if not (delivered.calls and turn.attempts):
        return []
    if isinstance(turn, TokenTurnSnapshot):
        model = turn.context.model
        syntax = model.format.syntax
        calls = tuple(ToolCall(call.id, call.name, call.arguments) for call in delivered.calls)
        # Some formats number the calls of the whole conversation.
        messages = (*request.messages, Message("assistant", calls=calls))
        new = convert_calls_to_text(messages, syntax, str, with_reasoning=False)[-1].text
        old = _remove_delivered_text(model.vocabulary.decode(turn.output_ids.tolist()), delivered)
        for block in filter(None, (syntax.reasoning, syntax.content)):
            old = old.lstrip().removeprefix(block.open.strip()).lstrip().removeprefix(block.close.strip())
        old = old.rstrip().removesuffix(syntax.end.strip())
    else:
        response = turn.attempts[-1].response
        new = _format_calls(delivered.calls)
        old = _format_calls(response.calls) or _remove_delivered_text(
            response.content or response.reasoning, delivered
        )
    return diff_words(old.strip(), new.strip())


def diff_words(old: str, new: str) -> list[Segment]:
    """Return the word diff from `old` to `new`, or [] if they differ only in whitespace."""
    old_words, new_words = _WORD.findall(old.rstrip()), _WORD.findall(new.rstrip())
    old_keys, new_keys = [word.lstrip() for word in old_words], [word.lstrip() for word in new_words]
    if old_keys == new_keys:
        return []
    start = count_common_prefix(old_keys, new_keys)
    suffix_length = count_common_prefix(old_keys[start:][::-1], new_keys[start:][::-1])
    old_end, new_end = len(old_keys) - suffix_length, len(new_keys) - suffix_length
    blocks = [(0, 0, start)]
    if max(old_end, new_end) - start <= _MAX_MATCHED_WORDS:
        matcher = SequenceMatcher(None, old_keys[start:old_end], new_keys[start:new_end])
        blocks += [(start + one.a, start + one.b, one.size) for one in matcher.get_matching_blocks()[:-1]]
    runs: list[tuple[Mark, list[str]]] = []
    old_index = new_index = 0
    for old_start, new_start, size in (*blocks, (old_end, new_end, suffix_length)):
        runs += [("deleted", old_words[old_index:old_start]), ("inserted", new_words[new_index:new_start])]
        old_index, new_index = old_start + size, new_start + size
        runs.append(("", old_words[old_start:old_index]))
    return [Segment("".join(words), mark=mark) for mark, words in runs if words]


def _remove_delivered_text(output: str, delivered: ChatDelta) -> str:
    """Return the part of `output` that follows the reasoning and the content of `delivered`."""
    for text in filter(None, (delivered.reasoning.strip(), delivered.content.strip())):
        output = output.partition(text)[2] or output
    return output


def _format_calls(calls: Iterable[ToolCallDelta]) -> str:
    return "\n".join(f"{call.name} {call.arguments}" for call in calls)
