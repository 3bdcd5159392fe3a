"""The changes that make a rejected request acceptable to a chat endpoint, and the errors that select them.

No rule names a provider. The first rule whose pattern matches an error, and that changes the request, is
enabled. Enabled rules are applied in the order of `ADAPTATIONS`.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import groupby

from msgspec import Struct
from msgspec.structs import replace

from turnwright.backends.chat.call_records import restore_endpoint_ids
from turnwright.protocol.chat_completions.upstream_request import add_sent_fields, get_sent_fields
from turnwright.renderer import conversation
from turnwright.renderer.attachments import replace_history_media
from turnwright.renderer.conversation import Messages
from turnwright.renderer.response_schema import build_schema_instruction
from turnwright.types.events import Fault
from turnwright.types.request import Attachment, Image, JsonObject, Message

# Google documents this value for a tool call whose signature is unavailable.
_PLACEHOLDER_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}


class RequestDraft(Struct, frozen=True):
    """An upstream request before serialization."""

    messages: Messages
    fields: JsonObject  # the top-level fields, except `messages` and `optional_fields`
    optional_fields: JsonObject  # those that Turnwright added, and may omit
    reasoning_fields: Sequence[str]  # the message fields for reasoning; if empty, the client's own are kept
    note: str = ""  # appended to the last message
    faults: tuple[Fault, ...] = ()


class Adaptation(Struct, frozen=True, eq=False):
    error_pattern: re.Pattern[str]
    apply: Callable[[RequestDraft], RequestDraft]
    is_remembered: bool  # the error describes the model, not just this request


def build_rejected_field_fault(description: str) -> Fault:
    return Fault("refused-field", "reported", f"the endpoint does not take {description}")


def _replace_field(draft: RequestDraft, key: str, value: object, description: str) -> RequestDraft:
    """Return `draft` with `key` set to `value`, or removed if it is None, and a fault with `description`."""
    fields = {name: item for name, item in (draft.fields | {key: value}).items() if item is not None}
    return replace(draft, fields=fields, faults=(*draft.faults, build_rejected_field_fault(description)))


def _relax_named_tool_choice(draft: RequestDraft) -> RequestDraft:
    if not isinstance(choice := draft.fields.get("tool_choice"), dict):
        return draft
    tools = [tool for tool in draft.fields["tools"] if tool["function"]["name"] == choice["function"]["name"]]
    draft = replace(draft, fields=draft.fields | {"tools": tools})
    return _replace_field(draft, "tool_choice", "required", "a named tool_choice")


def _relax_required_tool_choice(draft: RequestDraft) -> RequestDraft:
    if draft.fields.get("tool_choice") != "required":
        return draft
    draft = replace(draft, note="[Reply with a tool call.]")
    return _replace_field(draft, "tool_choice", None, 'tool_choice "required"')


def _remove_disabled_tools(draft: RequestDraft) -> RequestDraft:
    if draft.fields.get("tool_choice") != "none":
        return draft
    omitted = ("tools", "parallel_tool_calls")
    draft = replace(draft, fields={key: value for key, value in draft.fields.items() if key not in omitted})
    return _replace_field(draft, "tool_choice", None, 'tool_choice "none"')


def _remove_field(key: str, draft: RequestDraft) -> RequestDraft:
    return _replace_field(draft, key, None, key) if key in draft.fields else draft


def _relax_response_format(kind: str, draft: RequestDraft) -> RequestDraft:
    """Replace a `response_format` of type `kind` with an instruction and, if possible, a weaker format."""
    response_format = draft.fields.get("response_format", {})
    if response_format.get("type") != kind:
        return draft
    schema = (response_format.get("json_schema") or response_format).get("schema")
    instruction = build_schema_instruction(schema) if schema else "Answer with nothing but a JSON object."
    allows_object = kind == "json_schema" and (schema or {}).get("type") == "object"
    draft = replace(draft, messages=conversation.append_system_text(draft.messages, instruction))
    weaker_format = {"type": "json_object"} if allows_object else None
    return _replace_field(draft, "response_format", weaker_format, f"response_format {kind}")


def _disable_streaming(draft: RequestDraft) -> RequestDraft:
    optional_fields = {key: value for key, value in draft.optional_fields.items() if key != "stream_options"}
    return _remove_field("stream", replace(draft, optional_fields=optional_fields))


def _remove_added_fields(draft: RequestDraft) -> RequestDraft:
    faults = (build_rejected_field_fault(key[:64]) for key in draft.optional_fields)
    return replace(draft, optional_fields={}, reasoning_fields=(), faults=(*draft.faults, *faults))


def _require_reasoning_content(draft: RequestDraft) -> RequestDraft:
    """Send `reasoning_content` in every assistant message. Some endpoints treat "" as missing."""
    messages = [
        add_sent_fields(message, reasoning_content=" ")
        if message.role == "assistant" and not (message.reasoning or message.partial)
        else message
        for message in draft.messages
    ]
    fields = tuple(dict.fromkeys(("reasoning_content", *draft.reasoning_fields)))
    return replace(draft, messages=messages, reasoning_fields=fields)


def _remove_media(kind: str, draft: RequestDraft) -> RequestDraft:
    """Replace with a note each history part whose Chat Completions type contains `kind`."""

    def has_kind(message: Message, part: Image | Attachment) -> bool:
        return kind in ("image" if isinstance(part, Image) else (part.chat_part or {})["type"])

    messages, faults = replace_history_media(draft.messages, has_kind)
    return replace(draft, messages=messages, faults=(*draft.faults, *faults))


def _move_media_out_of_results(messages: Messages) -> Messages:
    """Move the media in each run of tool results to a user message that follows the run."""
    moved: list[Message] = []
    media: list[Image | Attachment] = []
    for message, following in zip(messages, [*messages[1:], None], strict=True):
        if message.role == "tool" and (found := [p for p in message.parts if not isinstance(p, str)]):
            media += found
            message = replace(message, parts=(f"{message.text}[The attachment follows.]",))
        moved.append(message)
        if media and not (following and following.role == "tool"):
            moved.append(Message("user", ("[The attachment of the tool result:]", *media)))
            media = []
    return moved


def _add_placeholder_signatures(messages: Messages) -> Messages:
    """Sign the first tool call of each message that has no signature, such as one from another model."""
    signed = list(messages)
    for index, message in enumerate(messages):
        if message.calls and "extra_content" not in get_sent_fields(first := message.calls[0]):
            first = add_sent_fields(first, extra_content=_PLACEHOLDER_SIGNATURE)
            signed[index] = replace(message, calls=(first, *message.calls[1:]))
    return signed


def _rename_developer_role(messages: Messages) -> Messages:
    return [add_sent_fields(m, role="system") if m.role == "system" else m for m in messages]


def _convert_system_to_user(messages: Messages) -> Messages:
    return [replace(m, role="user") if m.role == "system" else m for m in messages]


def _merge_system_messages(messages: Messages) -> Messages:
    return conversation.merge_system_messages(messages, notes_join_results=True)


def _alternate_roles(messages: Messages) -> Messages:
    """Return `messages` starting with a user message, and alternating between the user and the assistant."""
    messages = conversation.convert_orphan_results(_merge_system_messages(messages))
    messages = conversation.insert_acknowledgements(conversation.ensure_user_first(messages))
    messages = conversation.merge_consecutive_messages(messages, lambda message: message.role == "user")
    merged: list[Message] = []
    for role, run in groupby(messages, lambda message: message.role):
        pending: list[Message] = []
        for message in run:
            pending.append(message)
            if role != "assistant" or message.calls:
                merged.append(_merge_into_last(pending))
                pending = []
        merged += [_merge_into_last(pending)] if pending else []
    return merged


def _merge_into_last(messages: Messages) -> Message:
    """Return the last of `messages`, with its tool calls, and with the text of all of them."""
    [first] = conversation.merge_consecutive_messages(messages, lambda _: True)
    return replace(messages[-1], parts=first.parts, reasoning=messages[-1].reasoning or first.reasoning)


def _fill_null_content(messages: Messages) -> Messages:
    return [add_sent_fields(m, content="") if m.calls and not m.parts else m for m in messages]


def _transform_messages(
    *transforms: Callable[[Messages], Messages],
) -> Callable[[RequestDraft], RequestDraft]:
    return lambda draft: replace(
        draft, messages=reduce(lambda messages, transform: transform(messages), transforms, draft.messages)
    )


def _define_rule(
    pattern: str, apply: Callable[[RequestDraft], RequestDraft], *, is_remembered: bool = True
) -> Adaptation:
    return Adaptation(re.compile(pattern, re.IGNORECASE | re.DOTALL), apply, is_remembered)


_MEDIA_WORDS = {
    "file": r"\bfile|pdf|document",
    "audio": r"audio|multi.?modal",
    "video": r"video|multi.?modal",
    "image": r"image|vision|multi.?modal",
}
# The model takes no such input, as opposed to one file having the wrong format or size.
_UNSUPPORTED = (
    r"\A(?!.*(format|size|large|decod|corrupt))"
    r"(?=.*((not|n't|only|that) support|unknown variant|not a multi|not a vision|at most 0|missing data))"
)
_FORMAT_WORDS = r"response.format|json.schema|json.object|json mode|structured output"
_CALL_ID = r"(tool.?call|tool.use|call)s?.{0,12}\bid\b|call_id"
MISSING_REASONING = (
    r"reasoning_content.{0,80}(missing|passed back|required)|(missing|require).{0,40}reasoning_content"
)

ADAPTATIONS = (
    # The turn validates the output against the client's request, so a relaxed field is still enforced.
    _define_rule(r"tool.choice", _relax_named_tool_choice),
    _define_rule(r"tool.choice", _relax_required_tool_choice),
    _define_rule(r"tool.choice", _remove_disabled_tools),
    _define_rule(r"parallel.tool.calls", partial(_remove_field, "parallel_tool_calls")),
    _define_rule(r"\bstream(ing)?\b", _disable_streaming, is_remembered=False),
    _define_rule(
        r"invalid.{0,12}schema", partial(_relax_response_format, "json_schema"), is_remembered=False
    ),
    _define_rule(_FORMAT_WORDS, partial(_relax_response_format, "json_schema")),
    _define_rule(_FORMAT_WORDS, partial(_relax_response_format, "json_object")),
    _define_rule(
        r"image.{0,80}\b(role|tool)\b|\btool\b.{0,80}(image|content|string)",
        _transform_messages(_move_media_out_of_results),
    ),
    *(
        _define_rule(f"{_UNSUPPORTED}.*({words})", partial(_remove_media, kind))
        for kind, words in _MEDIA_WORDS.items()
    ),
    *(
        _define_rule(words, partial(_remove_media, kind), is_remembered=False)
        for kind, words in _MEDIA_WORDS.items()
    ),
    _define_rule(_CALL_ID, _transform_messages(restore_endpoint_ids)),
    _define_rule(
        rf"({_CALL_ID}).{{0,120}}(length|long|pattern|alphanumeric)",
        _transform_messages(conversation.shorten_call_ids),
    ),
    _define_rule(r"thought.signature", _transform_messages(_add_placeholder_signatures)),
    _define_rule(
        r"developer|(unexpected|unknown|unsupported|invalid)( message)? role|role.{0,12}(should|must) be",
        _transform_messages(_rename_developer_role),
    ),
    _define_rule(r"\bsystem\b", _transform_messages(_merge_system_messages)),
    _define_rule(
        r"system (role|message)s? (is |are )?not supported|only user and assistant roles",
        _transform_messages(_convert_system_to_user, _alternate_roles),
    ),
    _define_rule(r"no user (query|message)", _transform_messages(conversation.ensure_user_message)),
    _define_rule(
        r"alternat|consecutive|successive|\brole\b|template|jinja",
        _transform_messages(_alternate_roles, _rename_developer_role),
    ),
    _define_rule(MISSING_REASONING, _require_reasoning_content),
)

# These are tried last, for an error that does not state its cause.
FALLBACK_ADAPTATIONS = (
    _define_rule(r"content", _transform_messages(_fill_null_content)),
    *(
        _define_rule(r"content|message format", partial(_remove_media, kind), is_remembered=False)
        for kind in _MEDIA_WORDS
    ),
    _define_rule(
        r"messages\b", _transform_messages(_alternate_roles, _rename_developer_role), is_remembered=False
    ),
    _define_rule(r"param|field|propert|extra|unrecognized|\A\Z", _remove_added_fields, is_remembered=False),
)
