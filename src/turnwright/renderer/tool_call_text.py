"""Formatting of history tool calls and results as text, for a template that would omit them."""

import json
from collections.abc import Callable, Iterator
from itertools import count, groupby

from msgspec.structs import replace

from turnwright.renderer.conversation import Messages, merge_adjacent_text
from turnwright.schema.nodes import get_json_type
from turnwright.types.request import ContentPart, JsonObject, Message, ToolCall
from turnwright.types.syntax import (
    UNQUOTED_KEY,
    Elements,
    Json,
    Keywords,
    Notation,
    Syntax,
    Tagged,
    build_call_slots,
    fill_marker_slots,
)

Mark = Callable[[str], str]


def convert_calls_to_text(
    messages: Messages, syntax: Syntax, mark: Mark, *, with_reasoning: bool
) -> Messages:
    """Convert the tool calls in `messages` to text in `syntax`, so that the prompt matches the model's
    output.

    `mark` marks special tokens. With `with_reasoning`, the text includes the message's reasoning block.
    """
    numbers = count(syntax.call.first_index)
    converted: list[Message] = []
    for message in messages:
        if message.calls:
            numbers = numbers if syntax.call.index_counts_history else count(syntax.call.first_index)
            text = message.text + (mark(syntax.content_separator) if message.text else "")
            text += _format_tool_calls(message, numbers, syntax, mark)
            if with_reasoning and message.reasoning and (block := syntax.reasoning):
                text = mark(block.open) + message.reasoning + mark(block.close) + text
            message = replace(message, parts=(text,), calls=())
        converted.append(message)
    return converted


def convert_results_to_user(messages: Messages, mark: Mark) -> Messages:
    """Convert each run of tool results in `messages` to one user message, with the `<tool_response>` tags of
    Qwen and Hermes.
    """
    start_tag, end_tag = mark("\n<tool_response>\n"), mark("\n</tool_response>")
    converted: list[Message] = []
    for is_result, run in groupby(messages, lambda message: message.role == "tool"):
        if is_result:
            parts: list[ContentPart] = [
                part for result in run for part in (start_tag, *result.parts, end_tag)
            ]
            converted.append(Message("user", merge_adjacent_text([start_tag.lstrip(), *parts[1:]])))
        else:
            converted += run
    return converted


def try_decode_arguments(call: ToolCall) -> JsonObject | None:
    """Return the arguments of `call`, or None unless they are a JSON object. Invalid history never fails a
    request.
    """
    try:
        parsed = json.loads(call.arguments or "{}")
    except ValueError, RecursionError:
        return None
    return parsed if isinstance(parsed, dict) else None


def to_argument_object(call: ToolCall) -> JsonObject:
    """Return the arguments of `call` as an object, with any other text under the key `invalid_arguments`.

    The tool's result then reports an error in that text, which the model must see to correct it.
    """
    parsed = try_decode_arguments(call)
    if parsed is not None:
        return parsed
    return {} if call.arguments.strip() in ("", "null") else {"invalid_arguments": call.arguments}


def format_in_notation(form: Notation, arguments: JsonObject, mark: Mark) -> str:
    """Format `arguments` in the notation `form`.

    `{"a": ["x", None]}` is `a=['x', None]` for `Keywords`, and `{a:[«x«,null]}` for `Braced`.
    """
    if isinstance(form, Keywords):
        return form.separator.join(
            f"{key if UNQUOTED_KEY.fullmatch(key) else repr(key)}={value!r}"
            for key, value in arguments.items()
        )

    def format_braced(value: object) -> str:
        if isinstance(value, dict):
            members = (
                (key if UNQUOTED_KEY.fullmatch(key) else format_braced(key), item)
                for key, item in value.items()
            )
            return "{" + ",".join(f"{key}:{format_braced(item)}" for key, item in members) + "}"
        if isinstance(value, list):
            return "[" + ",".join(map(format_braced, value)) + "]"
        return mark(form.quote) + value + mark(form.quote) if isinstance(value, str) else json.dumps(value)

    return format_braced(arguments)


def _format_tool_calls(message: Message, numbers: Iterator[int], syntax: Syntax, mark: Mark) -> str:
    def format_marker(marker_text: str, **slots: str) -> str:
        runs = fill_marker_slots(marker_text, syntax.call.escapes, **slots)
        return "".join(text if is_value else mark(text) for text, is_value in runs)

    def format_elements(form: Elements, value: object) -> str:
        if not isinstance(value, dict | list):
            return format_argument(value)
        members = value.items() if isinstance(value, dict) else ((form.item, item) for item in value)
        prefix = mark(form.tag_prefix)
        return "".join(
            f"{prefix}<{key}>{format_elements(form, item)}{prefix}</{key}>" for key, item in members
        )

    def format_arguments(call: ToolCall) -> str:
        match syntax.call.arguments[0]:
            case Json() as form:
                # Clients send back compact JSON, but the model generated it with spaces.
                decoded = try_decode_arguments(call)
                spaced = call.arguments if decoded is None else format_argument(decoded)
                return mark(form.open) + spaced + mark(form.close)
            case Tagged() as form:
                return "".join(
                    format_marker(form.open, key=key, type=form.type_words.get(_get_json_type(value), ""))
                    + format_argument(value)
                    + mark(form.close)
                    for key, value in to_argument_object(call).items()
                )
            case Elements() as form:
                return format_elements(form, to_argument_object(call))
            case form:
                return format_in_notation(form, to_argument_object(call), mark)

    def format_call(call: ToolCall) -> str:
        slots = {"name": call.name, **build_call_slots(next(numbers))}
        return (
            format_marker(syntax.call.open, **slots)
            + format_arguments(call)
            + format_marker(syntax.call.close, **slots)
        )

    text = mark(syntax.call.separator).join(map(format_call, message.calls))
    return mark(syntax.section.open) + text + mark(syntax.section.close) if syntax.section else text


def _get_json_type(value: object) -> str:
    return get_json_type(value).replace("integer", "number")


def format_argument(value: object) -> str:
    """Return `value` unchanged if it is a string, and otherwise as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
