"""Parsing of the `input` items of a Responses request into messages."""

import re

from turnwright.protocol.attachments import read_attachment
from turnwright.protocol.custom_input import wrap_custom_input
from turnwright.protocol.history import HistoryBuilder
from turnwright.protocol.ignored_inputs import IgnoredInputs
from turnwright.protocol.json_reader import JsonObjectReader
from turnwright.protocol.opaque_reasoning import decode_reasoning
from turnwright.protocol.responses.client_tools import ARGUMENTS_KEYS, format_tool_output, read_call_arguments
from turnwright.protocol.responses.tool_registry import ToolRegistry, iter_tool_entries, qualify_tool_name
from turnwright.protocol.tools import serialize_arguments
from turnwright.renderer.conversation import merge_adjacent_text
from turnwright.types.request import ContentPart, Image, Message, Tool, ToolCall

_TEXT_PARTS = ("input_text", "output_text", "text", "refusal")
# A Fernet token, which only OpenAI can decrypt. For other models, Codex puts plain text in the same field.
_CIPHERTEXT = re.compile(r"gAAAAA[\w-]{90,}=*")
_ENCRYPTED = "[An encrypted_content block was left out: it cannot be shown to you.]"
_COMPACTED = "[The conversation before this point was compacted by another service, and cannot be shown.]"


class InputItemReader:
    def __init__(self, registry: ToolRegistry, omissions: IgnoredInputs) -> None:
        self._registry, self._omissions = registry, omissions
        self._history = HistoryBuilder()
        # The latest value that a `configuration_update` item set for each.
        self.effort: str | None = None
        self.format: JsonObjectReader | None = None
        self.removed: set[str] = set()

    def read_messages(self, body: JsonObjectReader) -> tuple[Message, ...]:
        if instructions := body.get_string("instructions"):
            self._history.add_messages([Message("system", (instructions,))])
        input_value = body.get("input")
        if type(input_value) is str:
            self._history.add_messages([Message("user", (input_value,) if input_value else ())])
        elif isinstance(input_value, list):
            for item in body.iter_objects("input"):
                self._read_item(item, is_new=item.data is input_value[-1])
        messages = self._history.build_messages()
        if not messages or not isinstance(input_value, str | list):
            raise body.build_type_error("input", "a string, or an array of one message or more")
        return tuple(messages)

    def _read_item(self, item: JsonObjectReader, *, is_new: bool) -> None:
        history = self._history
        match item.get_string("type") or "message":
            case "message":
                self._read_message(item)
            case "agent_message":
                parts = self._read_parts(item, "content", takes_images=True)
                history.add_messages([Message("user", merge_adjacent_text(parts))])
            case "reasoning":
                if reasoning := _read_reasoning(item):
                    history.get_assistant_turn().reasoning.append(reasoning)
            case "function_call":
                self._add_tool_call(item, _read_tool_name(item), serialize_arguments(item.get("arguments")))
            case "custom_tool_call":
                self._add_tool_call(
                    item, _read_tool_name(item), wrap_custom_input(item.get_string("input") or "")
                )
            case "tool_search_call" if item.get("execution") != "client":
                self._omissions.record_skipped_input(item)
            case kind if kind in ARGUMENTS_KEYS:
                self._add_tool_call(item, kind.removesuffix("_call"), read_call_arguments(item))
            case "function_call_output" | "custom_tool_call_output" | "local_shell_call_output":
                self._read_tool_output(item)
            case "shell_call_output" | "apply_patch_call_output":
                history.add_tool_result((format_tool_output(item),), item.get_string("call_id"))
            case "tool_search_output":
                self._read_tool_search_output(item)
            case "additional_tools":
                self._declare_tools(self._registry.register_tools(iter_tool_entries(item)))
            case "configuration_update":
                self._apply_configuration_update(item)
            case "current_time_reminder":
                history.add_messages(
                    [Message("system", (f"The time is now {item.require_string('current_time')}.",))]
                )
            case "compaction":
                self._omissions.record_skipped_input(item)
                history.add_messages([Message("user", (_COMPACTED,))])
            case "compaction_trigger" if is_new:
                raise item.build_field_error(
                    "type", '"compaction_trigger" is not supported. Ask for a summary instead.'
                )
            case "item_reference":
                raise item.build_field_error(
                    "type",
                    '"item_reference" needs the server\'s store, which is off. '
                    "Send the item itself, with `store` false.",
                )
            case _:
                # A server-side item from a hosted service, in a conversation that began there.
                self._omissions.record_skipped_input(item)

    def _read_message(self, item: JsonObjectReader) -> None:
        role = item.get_enum("role", ("user", "assistant", "system", "developer"))
        parts = self._read_parts(item, "content", takes_images=role == "user")
        if role == "assistant":
            self._history.get_assistant_turn().parts.extend(parts)
        else:
            self._history.add_messages([Message("user" if role == "user" else "system", parts)])

    def _add_tool_call(self, item: JsonObjectReader, name: str, arguments: str) -> None:
        self._history.get_assistant_turn().calls.append(
            ToolCall(item.require_name("call_id"), name, arguments)
        )

    def _read_tool_output(self, item: JsonObjectReader) -> None:
        has_output = item.get("output") is not None
        parts = self._read_parts(item, "output", takes_images=True) if has_output else ()
        # A local shell's output has the call's id as its own.
        own_id = item.get_string("id") if item.get("type") == "local_shell_call_output" else None
        self._history.add_tool_result(
            parts, item.get_string("call_id") or own_id, _read_tool_name(item) if item.get("name") else None
        )

    def _read_tool_search_output(self, item: JsonObjectReader) -> None:
        known = self._registry.get_tool_names()
        tools = self._registry.register_tools(iter_tool_entries(item))
        if item.get("execution") == "client":
            found = "".join(f"The tool {tool.name} is available.\n" for tool in tools)
            self._history.add_tool_result(
                (found or "No tool was found.",), item.get_string("call_id"), "tool_search"
            )
        self._declare_tools(tuple(tool for tool in tools if tool.name not in known))

    def _declare_tools(self, tools: tuple[Tool, ...]) -> None:
        self.removed -= {tool.name for tool in tools}
        self._history.declare_tools(tools)

    def _apply_configuration_update(self, item: JsonObjectReader) -> None:
        self.effort = item.get_object("reasoning").get_string("effort") or self.effort
        if item.get_object("text").get("format") is not None:
            self.format = item.get_object("text").get_object("format")
        change = item.get_object("tools")
        if change.get("replace") is not None:
            self.removed = self._registry.get_tool_names()
        for reference in change.iter_objects("remove"):
            self.removed.update(self._registry.resolve_reference(reference))
        for entry in (*change.iter_objects("replace"), *change.iter_objects("add")):
            if entry.get("reference") is not None:
                self.removed.difference_update(
                    self._registry.resolve_reference(entry.get_object("reference"))
                )
            else:
                self._declare_tools(self._registry.register_tools([entry.get_object("definition")]))

    def _read_parts(
        self, owner: JsonObjectReader, key: str, *, takes_images: bool
    ) -> tuple[ContentPart, ...]:
        content = owner.get(key)
        if type(content) is str:
            return (content,) if content else ()
        if type(content) is not list:
            raise owner.build_type_error(key, "a string or an array of parts")
        return tuple(filter(None, (self._read_part(part, takes_images) for part in owner.iter_objects(key))))

    def _read_part(self, part: JsonObjectReader, takes_images: bool) -> ContentPart:
        kind = part.require_string("type")
        if kind in _TEXT_PARTS:
            return part.require_string("refusal" if kind == "refusal" else "text")
        if kind == "encrypted_content":
            if not _CIPHERTEXT.fullmatch(text := part.require_string(kind)):
                return text
            self._omissions.record_skipped_input(part)
            return _ENCRYPTED
        if kind == "input_image" and takes_images and part.get("image_url"):
            return Image(part.require_name("image_url"))
        return read_attachment(part)


def _read_tool_name(item: JsonObjectReader) -> str:
    return qualify_tool_name(item.require_string("name"), item.get_string("namespace"))


def _read_reasoning(item: JsonObjectReader) -> str:
    """Return the reasoning in `item` from `content`, `encrypted_content` or `summary`. Clients differ in
    which they send.
    """
    return (
        "".join(part.require_string("text") for part in item.iter_objects("content"))
        or decode_reasoning(item.get_string("encrypted_content"))
        or "\n\n".join(part.require_string("text") for part in item.iter_objects("summary"))
    )
