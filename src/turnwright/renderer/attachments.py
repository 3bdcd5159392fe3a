"""Replacement of images and files that the model cannot read with text notes.

A client cannot remove an attachment from a tool result or an earlier message, so rejecting one would block
its conversation permanently. Only an attachment that the user has just sent is an error.
"""

import json
from collections.abc import Callable, Collection, Sequence

from msgspec.structs import replace

from turnwright.types.errors import RequestError
from turnwright.types.events import Fault
from turnwright.types.request import Attachment, Image, Message, Request

type MediaPredicate = Callable[[Message, Image | Attachment], bool]

_IMAGE_NOTE = "[An image was left out: it cannot be shown to you.]"
_IMAGE_FAULT = Fault("skipped-input", "reported", "an image was left out, since the model cannot be shown it")
_MAX_FAULTS = 16


def find_new_message_index(messages: Sequence[Message]) -> int | None:
    """Return the index of the message that the user has just sent, or None if there is none.

    A user message directly after a tool result does not count: clients put the files that a tool read there.
    """
    indices = (
        index
        for index in reversed(range(len(messages)))
        if messages[index].role != "system" and not messages[index].partial
    )
    last, previous = next(indices, None), next(indices, None)
    if last is None or messages[last].role != "user":
        return None
    return None if previous is not None and messages[previous].role == "tool" else last


def replace_history_media(
    messages: Sequence[Message], is_unreadable: MediaPredicate
) -> tuple[list[Message], tuple[Fault, ...]]:
    """Return `messages` with a note for each part that `is_unreadable`, and the faults that report them.

    The new user message and a partial message are unchanged.
    """
    new_index, replaced = find_new_message_index(messages), list(messages)
    faults: dict[Fault, None] = {}
    for index, message in enumerate(messages):
        if index == new_index or message.partial or all(isinstance(part, str) for part in message.parts):
            continue
        parts = list(message.parts)
        for part_index, part in enumerate(parts):
            if not isinstance(part, str) and is_unreadable(message, part):
                parts[part_index], fault = _describe_omission(part)
                faults[fault] = None
        replaced[index] = replace(message, parts=tuple(parts))
    return replaced, tuple(faults)[:_MAX_FAULTS]


def remove_history_media(request: Request, is_unreadable: MediaPredicate) -> Request:
    """Return `request` with `replace_history_media` applied, and its faults added to `omissions`."""
    messages, faults = replace_history_media(request.messages, is_unreadable)
    if not faults:
        return request
    return replace(request, messages=tuple(messages), omissions=(*request.omissions, *faults))


def remove_history_images(request: Request, image_roles: Collection[str]) -> Request:
    """Replace with a note each history image in a message whose role is not in `image_roles`."""
    return remove_history_media(
        request, lambda message, part: isinstance(part, Image) and message.role not in image_roles
    )


def remove_attachments(request: Request, *, keep_forwardable: bool = False) -> Request:
    """Replace each `Attachment` with a note. Raise RequestError for one in the new user message.

    With `keep_forwardable`, those that a chat endpoint can be sent are kept.
    """
    if Attachment not in {type(part) for message in request.messages for part in message.parts}:
        return request

    def is_unreadable(message: Message, part: Image | Attachment) -> bool:
        is_forwardable = isinstance(part, Image) or (part.chat_part and message.role in ("user", "tool"))
        return isinstance(part, Attachment) and not (keep_forwardable and is_forwardable)

    request = remove_history_media(request, is_unreadable)
    for message in request.messages:
        for part in message.parts:
            if isinstance(part, Attachment) and is_unreadable(message, part):
                advice = "its data inline, not a URL" if keep_forwardable else "text, a text file or an image"
                raise RequestError(
                    f"`{part.path}` is {json.dumps(part.kind)}, which the model cannot read. Send {advice}.",
                    part.path,
                )
    return request


def _describe_omission(part: Image | Attachment) -> tuple[str, Fault]:
    """Return the note that replaces `part` in the prompt, and the fault that reports it."""
    if isinstance(part, Image):
        return _IMAGE_NOTE, _IMAGE_FAULT
    detail = f"input of type {json.dumps(part.kind)} was not shown to the model"
    note = f"[A {part.kind} block was left out: it cannot be shown to you.]"
    return note, Fault("skipped-input", "reported", detail)
