"""Parsing of a Messages body into a `Request`."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from turnwright.protocol import limits
from turnwright.protocol.attachments import build_attachment, read_file
from turnwright.protocol.history import HistoryBuilder
from turnwright.protocol.ignored_inputs import IgnoredInputs
from turnwright.protocol.json_reader import JsonObjectReader
from turnwright.protocol.messages.declarations import ToolDeclarations
from turnwright.protocol.opaque_reasoning import decode_reasoning
from turnwright.protocol.options import (
    SAMPLING_ALIASES,
    SAMPLING_FIELDS,
    read_key,
    read_output_limit,
    read_sampling,
    read_schema_format,
    read_stop,
)
from turnwright.protocol.thinking import THINKING_FIELDS, read_template_arguments, read_thinking
from turnwright.protocol.tools import serialize_arguments, validate_tools
from turnwright.types.request import (
    ContentPart,
    Image,
    JsonObject,
    Message,
    Request,
    ResponseFormat,
    Tool,
    ToolCall,
    ToolChoice,
)

# Claude Code's first system block. It varies between requests, so it would invalidate the prefix cache.
_ATTRIBUTION = "x-anthropic-billing-header:"
_TOOL_CHANGES = ("tool_addition", "tool_removal")
# Templates and Chat Completions have no equivalent of `is_error`, so the result's text states it.
_TOOL_ERROR = "[The tool call failed.]"

FIELDS = SAMPLING_FIELDS | THINKING_FIELDS | {
    "anthropic_beta", "anthropic_version", "betas", "cache_control", "cache_salt", "compaction", "container",
    "context_management", "inference_geo", "max_tokens", "mcp_servers", "messages", "metadata", "model",
    "output_config", "output_format", "service_tier", "speed", "stop_sequences", "stream", "system",
    "thread", "tool_choice", "tools",
}  # fmt: skip
_REJECTED_FIELDS = {
    "thread": "is not supported. Send the full conversation in `messages`.",
    "compaction": "is not supported. Ask for a summary in a message.",
}


def is_cache_warmup(body: JsonObjectReader) -> bool:
    """Return whether `max_tokens` in `body` is 0.

    Engines require at least 1, so one token is generated and discarded.
    """
    return body.get_int("max_tokens", 0, limits.MAX_TOKENS) == 0


def read_request(body: JsonObject) -> Request:
    """Parse `body`, as returned by `decode_body`, and raise RequestError if it is invalid."""
    fields = JsonObjectReader(body)
    for key, reason in _REJECTED_FIELDS.items():
        if fields.get(key) is not None:
            raise fields.build_field_error(key, reason)
    choice = fields.get_object("tool_choice")
    output = fields.get_object("output_config")
    omissions = IgnoredInputs(fields, FIELDS | SAMPLING_ALIASES)
    for server in fields.iter_objects("mcp_servers"):
        omissions.record_skipped_tool(server)
    declarations = ToolDeclarations(fields, omissions)
    reader = _ConversationReader(declarations, omissions)
    messages = reader.read_messages(fields)
    return validate_tools(
        Request(
            messages=messages,
            tools=declarations.get_initial_tools(),
            tool_choice=replace(_read_tool_choice(choice), disallowed_tools=frozenset(declarations.removed)),
            parallel_calls=not choice.get_bool("disable_parallel_tool_use"),
            response_format=_read_format(output, "format") or _read_format(fields, "output_format"),
            thinking=read_thinking(
                fields, reader.effort or output.get_string("effort"), _read_keep_reasoning(fields)
            ),
            sampling=read_sampling(fields),
            max_tokens=1 if is_cache_warmup(fields) else read_output_limit(fields, "max_tokens"),
            stop=read_stop(fields, "stop_sequences"),
            template_arguments=read_template_arguments(fields),
            cache_salt=read_key(fields, "cache_salt") or "",
            omissions=omissions.faults,
        )
    )


class _ConversationReader:
    def __init__(self, declarations: ToolDeclarations, omissions: IgnoredInputs) -> None:
        self._declarations, self._omissions = declarations, omissions
        self._history = HistoryBuilder()
        self.effort: str | None = None  # the last that a system entry set

    def read_messages(self, body: JsonObjectReader) -> tuple[Message, ...]:
        if body.get("system") is not None:
            self._read_system_message(body, "system", is_shown=True)
        entries = list(body.iter_objects("messages"))
        roles = [entry.get_enum("role", ("user", "assistant", "system")) for entry in entries]
        last_user = max((index for index, role in enumerate(roles) if role == "user"), default=-1)
        for index, (entry, role) in enumerate(zip(entries, roles, strict=True)):
            if role == "assistant":
                self._read_assistant_message(entry)
            elif role == "user":
                self._read_user_message(entry)
            else:
                self.effort = entry.get_object("output_config").get_string("effort") or self.effort
                is_persistent = entry.get_enum("clear_at", ("never", "next_user_message"), "never") == "never"
                if entry.get("content") is not None:
                    self._read_system_message(entry, "content", is_shown=is_persistent or index > last_user)
        messages = self._history.build_messages()
        if not messages or not entries:
            raise body.build_type_error("messages", "an array of one message or more")
        if messages[-1].role == "assistant" and not messages[-1].calls:
            messages[-1] = replace(messages[-1], partial=True)
        return tuple(messages)

    def _read_system_message(self, owner: JsonObjectReader, key: str, *, is_shown: bool) -> None:
        parts, tools = [], list[Tool]()
        for block in _iter_blocks(owner, key):
            if block.get_enum("type", ("text", *_TOOL_CHANGES)) != "text":
                tools += self._declarations.apply_tool_change(block)
                continue
            text = block.require_string("text")
            if text.startswith(_ATTRIBUTION):
                text = text.partition("\n")[2].lstrip("\r\n")
            if text and is_shown:
                parts.append(text)
        self._history.add_messages([Message("system", tuple(parts))] if parts else [])
        self._history.declare_tools(tools)

    def _read_user_message(self, entry: JsonObjectReader) -> None:
        """Add the user message `entry`, with its tool results first, since templates expect them after the
        tool calls.
        """
        parts, tools, has_results = list[ContentPart](), list[Tool](), False
        for block in _iter_blocks(entry, "content"):
            kind = block.require_string("type")
            if kind == "tool_result":
                self._history.add_tool_result(self._read_result(block), block.require_name("tool_use_id"))
                tools += self._declarations.load_referenced_tools(block)
                has_results = True
            elif kind in _TOOL_CHANGES:
                tools += self._declarations.apply_tool_change(block)
            elif kind == "compaction":
                self._read_compaction(block)
            else:
                parts += self._read_parts(block)
        self._history.declare_tools(tools)
        if parts or not has_results:
            self._history.add_messages([Message("user", tuple(parts))])

    def _read_assistant_message(self, entry: JsonObjectReader) -> None:
        blocks = list(_iter_blocks(entry, "content"))
        if not blocks:
            self._history.get_assistant_turn()
        for block in blocks:
            if block.require_string("type") == "compaction":
                self._read_compaction(block)
                continue
            turn = self._history.get_assistant_turn()
            match block.get("type"):
                case "text":
                    turn.parts += filter(None, [block.require_string("text")])
                case "thinking":
                    turn.reasoning.append(
                        block.get_string("thinking") or decode_reasoning(block.get_string("signature"))
                    )
                case "tool_use":
                    arguments = serialize_arguments(block.get("input"))
                    turn.calls.append(
                        ToolCall(block.require_name("id"), block.require_string("name"), arguments)
                    )
                case _:
                    # A server-side block from a hosted service, in a conversation that began there.
                    self._omissions.record_skipped_input(block)

    def _read_compaction(self, block: JsonObjectReader) -> None:
        if summary := block.get_string("content"):
            self._history.add_messages(
                [Message("user", (f"A summary of the conversation so far:\n\n{summary}",))]
            )
        for change in block.iter_objects("tool_changes"):
            self._history.declare_tools(self._declarations.apply_tool_change(change))

    def _read_result(self, block: JsonObjectReader) -> tuple[ContentPart, ...]:
        parts = self._read_content(block)
        return _prepend_lines(parts, _TOOL_ERROR) if block.get_bool("is_error") else parts

    def _read_document(self, block: JsonObjectReader) -> tuple[ContentPart, ...]:
        source = block.get_object("source")
        parts: tuple[ContentPart, ...]
        match source.get("type"):
            case "text":
                parts = (source.require_string("data"),)
            case "content":
                parts = self._read_content(source)
            case "base64":
                parts = (read_file(block, _read_data_url(source), None),)
            case _:
                parts = (build_attachment(block),)
        return _prepend_lines(parts, block.get_string("title"), block.get_string("context"))

    def _read_content(self, owner: JsonObjectReader) -> tuple[ContentPart, ...]:
        blocks = () if owner.get("content") is None else _iter_blocks(owner, "content")
        return tuple(part for block in blocks for part in self._read_parts(block))

    def _read_parts(self, block: JsonObjectReader) -> Sequence[ContentPart]:
        match block.require_string("type"):
            case "text":
                return [text] if (text := block.require_string("text")) else []
            case "image" if block.get_object("source").get("type") != "file":
                return [_read_image(block.get_object("source"))]
            case "document":
                return self._read_document(block)
            case "search_result":
                texts = (passage.require_string("text") for passage in block.iter_objects("content"))
                return [
                    "\n".join((block.require_string("title"), block.require_string("source"), *texts, ""))
                ]
            case "tool_reference":
                return [f"The tool {block.require_string('tool_name')} is available.\n"]
        return [build_attachment(block)]


def _iter_blocks(owner: JsonObjectReader, key: str) -> Iterator[JsonObjectReader]:
    content = owner.get(key)
    if type(content) is str:
        return iter([JsonObjectReader({"type": "text", "text": content})])
    if type(content) is list:
        return owner.iter_objects(key)
    raise owner.build_type_error(key, "a string or an array of blocks")


def _prepend_lines(parts: tuple[ContentPart, ...], *lines: str | None) -> tuple[ContentPart, ...]:
    """Return `parts` with the non-empty `lines` at the start of the first part, or before an image."""
    if parts and isinstance(parts[0], str):
        lines, parts = (*lines, parts[0]), parts[1:]
    text = "\n".join(filter(None, lines))
    return (text, *parts) if text else parts


def _read_keep_reasoning(body: JsonObjectReader) -> bool | None:
    """Return True if a `context_management` edit in `body` keeps all earlier reasoning, or else None."""
    for edit in body.get_object("context_management").iter_objects("edits"):
        if edit.require_string("type").startswith("clear_thinking_") and edit.get("keep") in (
            "all",
            {"type": "all"},
        ):
            return True
    return None


def _read_image(source: JsonObjectReader) -> Image:
    if source.get_enum("type", ("base64", "url")) == "url":
        return Image(source.require_name("url"))
    return Image(_read_data_url(source))


def _read_data_url(source: JsonObjectReader) -> str:
    return f"data:{source.require_name('media_type')};base64,{source.require_string('data')}"


def _read_tool_choice(choice: JsonObjectReader) -> ToolChoice:
    match choice.get_enum("type", ("auto", "any", "tool", "none"), "auto"):
        case "any":
            return ToolChoice("required")
        case "tool":
            return ToolChoice("required", choice.require_name())
        case "none":
            return ToolChoice("none")
    return ToolChoice()


def _read_format(owner: JsonObjectReader, key: str) -> ResponseFormat | None:
    if owner.get(key) is None:
        return None
    spec = owner.get_object(key)
    spec.get_enum("type", ("json_schema",))
    return read_schema_format(spec, "response")
