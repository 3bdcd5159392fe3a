"""Incremental prompt encoding, which extends a conversation's cached prompt with only its new messages.

A template is a program over all the messages, so nothing is assumed about it. It is run on an *excerpt*,
the conversation without its middle, once with the new messages and once without. The difference between
the two is then applied to the cached prompt:

    cached prompt    head  step1 ... step98  step99  generation prompt
    excerpt, before  head                    step99  generation prompt
    excerpt, after   head                    step99  step100  generation prompt
    next prompt      head  step1 ... step98  step99  step100  generation prompt

That is incorrect if new messages change the middle, as a user message does if the template then drops
earlier reasoning. It is also incorrect if the middle changes how the new messages are rendered, as when it
has the only user message. So each kind of addition is first verified against a full render, on a sample
history with the conversation's own head and every kind of step in its middle. If any check fails, the
request is rendered in full.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, count, groupby, pairwise
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from turnwright.types.cache import BoundedCache
from turnwright.types.errors import RequestError
from turnwright.types.prompt import EncodedPrompt, TokenIds, count_common_prefix
from turnwright.types.request import Image, Message, Request, Role, Sampling, ToolCall
from turnwright.types.syntax import Block

Encode = Callable[[Request], EncodedPrompt]
Messages = tuple[Message, ...]

# For a shorter history, a full render is as fast as two excerpts.
_MIN_MESSAGES = 48
_MAX_NEW_MESSAGES = 32
_MAX_KINDS = 8  # in one addition, and additions of different kinds in one conversation
# Enough to detect a template that keeps only the last few items. Odd, to detect alternating output.
_SAMPLE_REPEATS = 25
_MESSAGE_BYTES = 400


class _MessageKind(NamedTuple):
    role: Role
    has_calls: bool = False
    has_reasoning: bool = False
    # The reasoning markers in its text. Some clients send reasoning there, and templates extract it.
    markers: tuple[str, ...] = ()


_Kinds = tuple[_MessageKind, ...]
_TOOL_STEP = (_MessageKind("assistant", True, True), _MessageKind("tool"))
_USER = _MessageKind("user")
_SAMPLE_HISTORY = (*_TOOL_STEP, _MessageKind("assistant", False, True), _USER, *_TOOL_STEP * 2)


class _CachedPrompt(Struct, frozen=True):
    settings: bytes  # every request field that the prompt can depend on, except `messages`
    messages: Messages
    ids: TokenIds
    call_count: int
    message_bytes: int
    markers: tuple[str, ...]  # the model's reasoning markers
    step_kinds: tuple[_Kinds, ...]  # the distinct kinds of step after the head
    # Whether the sample was rendered correctly, by the head's length and the kinds of the last step and
    # of the added messages. Valid only for these `step_kinds`.
    trials: dict[tuple[int, _Kinds, _Kinds], bool]


# All the models of a process share this one budget. A million tokens take about 10 MB.
_prompt_cache: BoundedCache[tuple[object, str, int, Message], _CachedPrompt] = BoundedCache(128 << 20)


def encode_incrementally(
    request: Request, encode: Encode, model: object, reasoning: Block | None
) -> EncodedPrompt:
    """Return the result of `encode(request)`, by extending the conversation's last prompt where possible.

    `model` is the model's key in the cache, and `reasoning` is its reasoning block.
    """
    messages = request.messages
    if len(messages) < _MIN_MESSAGES:
        return encode(request)
    settings = msgspec.json.encode(
        replace(
            request,
            messages=(),
            sampling=Sampling(),
            max_tokens=None,
            omissions=(),
            has_restored_reasoning=False,
        )
    )
    markers = (reasoning.open.strip(), reasoning.close.strip()) if reasoning else ()
    last = _pop_cached_prompt(request, model, settings) or _CachedPrompt(
        settings, (), TokenIds(0, b""), 0, 0, markers, (), {}
    )
    added = messages[len(last.messages) :]
    if not all(map(_is_cacheable, added)):
        return encode(request)
    can_extend = last.messages and _is_extension_verified(request, last, encode)
    prompt = (_extend_cached_prompt(request, last, encode) if can_extend else None) or encode(request)
    step_kinds = tuple(dict.fromkeys((*last.step_kinds, *_iter_step_kinds(added, markers))))
    last = replace(
        last,
        step_kinds=step_kinds,
        trials=last.trials if step_kinds == last.step_kinds else {},
        messages=messages,
        ids=prompt.ids,
        call_count=last.call_count + _count_tool_calls(added),
        message_bytes=last.message_bytes + sum(map(_estimate_message_bytes, added)),
    )
    size_bytes = len(settings) + len(prompt.ids.joined) + last.message_bytes
    _prompt_cache.put((model, request.cache_salt, len(messages), messages[-1]), last, size_bytes)
    return prompt


def _pop_cached_prompt(request: Request, model: object, settings: bytes) -> _CachedPrompt | None:
    """Remove and return the cached prompt whose messages are a prefix of those in `request`, if any.

    The prefix either ends before an assistant message, or is the entire history of a repeated request.
    """
    messages = request.messages
    for length in range(len(messages), len(messages) - _MAX_NEW_MESSAGES, -1):
        final = messages[length - 1]
        if (length == len(messages) or messages[length].role == "assistant") and _is_cacheable(final):
            last = _prompt_cache.pop((model, request.cache_salt, length, final))
            if last and last.settings == settings and last.messages == messages[:length]:
                return last
    return None


def _is_cacheable(message: Message) -> bool:
    """Return whether `message` has no tools, images or `partial` flag, whose rendering depends on other
    messages.
    """
    return not (message.tools or message.partial or Image in map(type, message.parts))


def _count_tool_calls(messages: Messages) -> int:
    return sum(len(message.calls) for message in messages)


def _estimate_message_bytes(message: Message) -> int:
    calls = (text for call in message.calls for text in (call.id, call.name, call.arguments))
    texts = (message.reasoning, message.name, message.call_id, *message.parts, *calls)
    return _MESSAGE_BYTES + sum(text.__sizeof__() for text in texts)


def _get_head_and_last_step(history: Messages) -> tuple[Messages, Messages]:
    """Return the messages of `history` before the first assistant message, and those from the last one to the
    end.

    A greeting before the first user message is part of the head, since templates search for a user message.
    """
    first, follows_user = 0, False
    for index, message in enumerate(history):
        if message.role == "assistant" and (follows_user or message.calls):
            first = index
            break
        follows_user = follows_user or message.role == "user"
    last = next(
        (index for index in range(len(history) - 1, first, -1) if history[index].role == "assistant"), first
    )
    return history[:first], history[last:]


def _extend_cached_prompt(request: Request, last: _CachedPrompt, encode: Encode) -> EncodedPrompt | None:
    head, step = _get_head_and_last_step(last.messages)
    added = request.messages[len(last.messages) :]
    if not _has_matching_call_ids(step + added):
        return None
    excerpt = replace(request, messages=head + step, omitted_calls=last.call_count - _count_tool_calls(step))
    try:
        before, after = encode(excerpt), encode(replace(excerpt, messages=head + step + added))
    except RequestError:
        return None  # A full render then reports the message's index in the complete request.
    ids = _apply_suffix_change(last.ids, before.ids, after.ids)
    if ids is None:
        return None
    omitted = ids.count - after.ids.count
    return replace(
        after,
        request=request,
        ids=ids,
        length=after.length + omitted,
        billed_tokens=after.billed_tokens + omitted,
    )


def _has_matching_call_ids(messages: Messages) -> bool:
    """Return whether each tool result in `messages` matches a tool call of the preceding assistant message.

    The sample history has no other results. For one, a template may search the middle of the history, or the
    result may become a user message.
    """
    call_ids: set[str] = set()
    for message in messages:
        if message.role == "assistant":
            call_ids = {call.id for call in message.calls}
        elif message.role == "tool" and message.call_id not in call_ids:
            return False
    return True


def _apply_suffix_change(full: TokenIds, before: TokenIds, after: TokenIds) -> TokenIds | None:
    """Apply the change from `before` to `after` to the end of `full`.

    `1,2,3,4,9`, with `1,4,9` changed to `1,4,5,9`, returns `1,2,3,4,5,9`. Return None unless `before` is
    `full` with one span removed, and the entire change is after that span.
    """
    gap_offset = count_common_prefix(before.joined, full.joined)
    change_offset = count_common_prefix(before.joined, after.joined)
    if change_offset < gap_offset or not full.joined.endswith(before.joined[gap_offset:]):
        return None
    kept = memoryview(full.joined)[: len(full.joined) - (len(before.joined) - change_offset)]
    return TokenIds(full.count - before.count + after.count, b"".join((kept, after.joined[change_offset:])))


def _is_extension_verified(request: Request, last: _CachedPrompt, encode: Encode) -> bool:
    head, step = _get_head_and_last_step(last.messages)
    step_kinds = _list_message_kinds(step, last.markers)
    added_kinds = _list_message_kinds(request.messages[len(last.messages) :], last.markers)
    key = len(head), step_kinds, added_kinds
    if key not in last.trials and max(len(last.trials), len(step_kinds), len(added_kinds)) < _MAX_KINDS:
        history, added = _build_sample_conversation(head, last.step_kinds, step_kinds, added_kinds)
        longer = replace(request, messages=history + added)
        try:
            ids = encode(replace(request, messages=history)).ids
            sample = replace(last, messages=history, ids=ids, call_count=_count_tool_calls(history))
            last.trials[key] = _extend_cached_prompt(longer, sample, encode) == encode(longer)
        except RequestError:
            last.trials[key] = False
    return last.trials.get(key, False)


def _build_sample_conversation(
    head: Messages, middle_kinds: Sequence[_Kinds], step_kinds: _Kinds, added_kinds: _Kinds
) -> tuple[Messages, Messages]:
    """Return a sample history that ends in a step of `step_kinds`, and repeated additions of `added_kinds`.

    Each step of `middle_kinds` occurs before the last user message, and each tool step after it too. The
    final messages of both are duplicated in the middle, since Mistral's templates treat any message that
    equals the last user message as the last one.
    """
    numbers = count()
    tool_steps = (kinds for kinds in middle_kinds if kinds[0].has_calls and _USER not in kinds)
    recent, first, step, repeats, final = (
        tuple(_iter_sample_messages(kinds, numbers))
        for kinds in (
            chain(_SAMPLE_HISTORY, *tool_steps),
            chain(_TOOL_STEP, *middle_kinds),
            step_kinds,
            added_kinds * (_SAMPLE_REPEATS - 1),
            added_kinds,
        )
    )
    return head + first + step + final + recent + step, repeats + final


def _get_message_kind(message: Message, markers: tuple[str, ...]) -> _MessageKind:
    if message.role != "assistant":
        return _MessageKind(message.role)
    text = message.text
    found = tuple(marker for marker in markers if marker in text)
    return _MessageKind("assistant", bool(message.calls), bool(message.reasoning), found)


def _iter_step_kinds(messages: Messages, markers: tuple[str, ...]) -> Iterator[_Kinds]:
    """Yield the distinct kinds in each step of `messages`. A step runs from one assistant message to the
    next.
    """
    starts = [index for index, message in enumerate(messages) if message.role == "assistant"]
    for start, end in pairwise((*starts, len(messages))):
        yield tuple(dict.fromkeys(_get_message_kind(message, markers) for message in messages[start:end]))


def _list_message_kinds(messages: Sequence[Message], markers: tuple[str, ...]) -> _Kinds:
    """Return the kind of each of `messages`, collapsing each run of tool results to one."""
    kinds = (_get_message_kind(message, markers) for message in messages)
    return tuple(one for kind, run in groupby(kinds) for one in ([kind] if kind.role == "tool" else run))


def _iter_sample_messages(kinds: Iterable[_MessageKind], numbers: Iterator[int]) -> Iterator[Message]:
    """Yield a sample message for each of `kinds`, numbered from `numbers`.

    Every step reuses one call id for a different tool, as some clients do, to detect a lookup by id.
    """
    for kind, number in zip(kinds, numbers, strict=False):
        call = ToolCall("call00000", f"tool_{number}", f'{{"line": {number}}}')
        # A long result detects a template that truncates old results.
        text = f"Text {number}." * (200 if kind.role == "tool" and number < len(_TOOL_STEP) else 1)
        yield Message(
            kind.role,
            ("".join(f"{marker}Inline {number}." for marker in kind.markers) + text,),
            reasoning=f"Thought {number}." if kind.has_reasoning else "",
            calls=(call,) if kind.has_calls else (),
            call_id=call.id if kind.role == "tool" else None,
        )
