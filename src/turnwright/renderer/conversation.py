"""Message transformations that adapt a conversation to a template without losing content."""

import hashlib
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import groupby

from msgspec.structs import replace

from turnwright.types.errors import ImageRoleError, RequestError
from turnwright.types.request import Image, Message, Request
from turnwright.types.syntax import Block

Messages = Sequence[Message]

_ACKNOWLEDGEMENT = Message("assistant", ("OK.",))


def validate_image_roles(messages: Messages, image_roles: Collection[str]) -> None:
    """Raise an error if an image is in a partial message, or in one whose role is not in `image_roles`."""
    for index, message in enumerate(messages):
        if (message.role not in image_roles or message.partial) and Image in map(type, message.parts):
            where = f" in this {message.role} message" if image_roles else ""
            field = f"messages[{index}].content"
            raise ImageRoleError(
                f"This model takes no images{where}. Remove the image from {field}.", field, image_roles
            )


def require_generation_prompt(request: Request) -> None:
    """Raise RequestError if `request` disables `add_generation_prompt`, which some vendors'
    encoders require.
    """
    if not request.add_generation_prompt:
        raise RequestError("add_generation_prompt must be true for this model.", "add_generation_prompt")


def split_prefill(messages: Messages) -> tuple[Messages, Message]:
    """Split `messages` into the history and the trailing partial message, which is empty if there is none."""
    if not messages or not messages[-1].partial:
        return messages, Message("assistant")
    if messages[-1].calls:
        raise RequestError(
            "A partial message cannot have `tool_calls`. Remove them, or remove `partial`.", "messages"
        )
    return messages[:-1], messages[-1]


def sort_tool_results(messages: Messages) -> Messages:
    """Sort each run of tool results in `messages` into the order of the preceding tool calls.

    Most prompts have no call ids, so only the order matches a result to its tool call. A run is unchanged if
    any of its results matches no tool call of the latest assistant message.
    """
    ordered: list[Message] = []
    positions: dict[str | None, int] = {}
    for role, group in groupby(messages, lambda message: message.role):
        run = list(group)
        if role == "assistant":
            positions = {call.id: index for index, call in reversed(list(enumerate(run[-1].calls)))}
        elif role == "tool" and len(run) > 1 and all(result.call_id in positions for result in run):
            run = [run[index] for _, index in sorted((positions[r.call_id], i) for i, r in enumerate(run))]
        ordered += run
    return ordered


def remove_message_tools(messages: Messages) -> Messages:
    """Remove per-message tools from `messages`, and drop any message that had no other content."""
    return [
        replace(message, tools=()) if message.tools else message
        for message in messages
        if not message.tools or any(message.parts)
    ]


def extract_inline_reasoning(messages: Messages, reasoning: Block) -> Messages:
    """Move a leading `reasoning` block from assistant content, where some clients send it, to
    `Message.reasoning`.
    """
    start_marker, end_marker = reasoning.open.strip(), reasoning.close.strip()

    def extract_reasoning(message: Message) -> Message:
        first = message.parts[0]
        if (
            not isinstance(first, str)
            or not first.lstrip().startswith(start_marker)
            or end_marker not in first
        ):
            return message
        reasoning_text, _, content = first.lstrip().removeprefix(start_marker).partition(end_marker)
        return replace(
            message, reasoning=reasoning_text.strip("\n"), parts=(content.lstrip("\n"), *message.parts[1:])
        )

    return [
        extract_reasoning(m) if m.role == "assistant" and m.parts and not m.reasoning else m for m in messages
    ]


def move_text_to_reasoning(messages: Messages) -> Messages:
    """Append the text of each of `messages` that has tool calls and reasoning to its reasoning.

    With a tool call, gpt-oss's template renders either one as reasoning, and raises an error if both are set.
    """
    return [
        replace(m, parts=(), reasoning=f"{m.reasoning}\n\n{m.text}")
        if m.calls and m.reasoning and m.text
        else m
        for m in messages
    ]


def merge_system_messages(messages: Messages, notes_join_results: bool) -> Messages:
    """Merge the leading system messages, and convert later ones to user messages in the same position.

    Moving a late system message to the start would change the prompt's prefix. So would a user message in a
    tool loop, if it makes the template drop the loop's reasoning. For such templates, `notes_join_results`
    appends the message to the preceding tool result instead.
    """
    head = _count_leading_system_messages(messages)
    runs = [list(messages[:head])] if head else []
    for message in messages[head:]:
        if message.role != "system":
            runs.append([message])
        elif notes_join_results and runs[-1][0].role == "tool":
            runs[-1].append(message)
        else:
            runs.append([replace(message, role="user")])
    return [_merge_messages(run) for run in runs]


def append_system_text(messages: Messages, text: str) -> Messages:
    """Append `text` to the leading system message, or insert it as one if there is none."""
    note = Message("system", (text,))
    if messages and messages[0].role == "system":
        return [_merge_messages([messages[0], note]), *messages[1:]]
    return [note, *messages]


def convert_orphan_results(messages: Messages, *, by_id: bool = False) -> Messages:
    """Convert orphan tool results, which a client's history trimming can produce, to user messages.

    A result is an orphan if the last assistant message has no tool call or, with `by_id`, none with its id.
    """
    converted: list[Message] = []
    call_ids: set[str] = set()
    for message in messages:
        if message.role == "assistant":
            call_ids = {call.id for call in message.calls}
        has_call = (message.call_id or "") in call_ids if by_id else call_ids
        converted.append(
            replace(message, role="user") if message.role == "tool" and not has_call else message
        )
    return converted


def shorten_call_ids(messages: Messages) -> Messages:
    """Replace each call id in `messages` that is not nine alphanumeric characters with a hash, as Mistral's
    templates require.
    """

    def shorten_id(call_id: str) -> str:
        is_valid = len(call_id) == 9 and call_id.isascii() and call_id.isalnum()
        return call_id if is_valid else hashlib.sha256(call_id.encode()).hexdigest()[:9]

    return [
        replace(message, call_id=shorten_id(message.call_id or ""))
        if message.role == "tool"
        else replace(message, calls=tuple(replace(call, id=shorten_id(call.id)) for call in message.calls))
        for message in messages
    ]


def insert_acknowledgements(messages: Messages) -> Messages:
    """Insert a short assistant message between a tool result and a user message in `messages`, as Mistral's
    templates require.
    """
    converted: list[Message] = []
    for message in messages:
        if message.role == "user" and converted and converted[-1].role == "tool":
            converted.append(_ACKNOWLEDGEMENT)
        converted.append(message)
    return converted


def split_parallel_calls(messages: Messages) -> Messages:
    """Split `messages` so that each tool call has its own message, followed by its result.

    The results must already be in call order.
    """
    split: list[Message] = []
    pending = deque(messages)
    while pending:
        message = pending.popleft()
        if len(message.calls) < 2:
            split.append(message)
            continue
        ids = {call.id for call in message.calls}
        for index, call in enumerate(message.calls):
            split.append(Message("assistant", calls=(call,)) if index else replace(message, calls=(call,)))
            if (
                pending
                and pending[0].role == "tool"
                and (pending[0].call_id == call.id or pending[0].call_id not in ids)
            ):
                split.append(pending.popleft())
    return split


def ensure_user_message(messages: Messages) -> Messages:
    """Insert an empty user message after the system messages if `messages` has none, as in a
    trimmed history.
    """
    if any(message.role == "user" for message in messages):
        return messages
    head = _count_leading_system_messages(messages)
    return [*messages[:head], Message("user"), *messages[head:]]


def ensure_user_first(messages: Messages) -> Messages:
    """Insert an empty user message if the first of `messages` after the system messages has another role."""
    head = _count_leading_system_messages(messages)
    if head == len(messages) or messages[head].role == "user":
        return messages
    return [*messages[:head], Message("user"), *messages[head:]]


def merge_consecutive_messages(messages: Messages, predicate: Callable[[Message], bool]) -> Messages:
    """Merge each run of consecutive `messages` for which `predicate` is true into one message."""
    return [
        message
        for joined, run in groupby(messages, predicate)
        for message in ([_merge_messages(list(run))] if joined else run)
    ]


def _count_leading_system_messages(messages: Messages) -> int:
    return next((index for index, message in enumerate(messages) if message.role != "system"), len(messages))


def _merge_messages(run: Messages) -> Message:
    if len(run) == 1:
        return run[0]
    parts = [part for message in run if any(message.parts) for part in ("\n\n", *message.parts)]
    return replace(run[0], parts=merge_adjacent_text(parts[1:]))


def merge_adjacent_text[NotText](parts: Iterable[str | NotText]) -> tuple[str | NotText, ...]:
    """Return `parts` with adjacent strings concatenated, so that a template inserts no separator between
    them.
    """
    return tuple(
        part
        for is_text, run in groupby(parts, lambda part: isinstance(part, str))
        for part in (["".join(map(str, run))] if is_text else run)
    )
