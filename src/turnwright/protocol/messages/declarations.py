"""The tools of a Messages request, and the position of each declaration in the prompt.

Claude Code adds a deferred tool to `tools` after the model searches for it. Declaring it at the start of the
prompt would invalidate the engine's prefix cache, so it is declared at the tool result that references it.
"""

from turnwright.protocol.ignored_inputs import IgnoredInputs
from turnwright.protocol.json_reader import JsonObjectReader
from turnwright.protocol.messages.client_tools import build_client_tool
from turnwright.protocol.tools import build_function_tool, check_tool_count, serialize_arguments
from turnwright.types.request import Tool


class ToolDeclarations:
    def __init__(self, body: JsonObjectReader, omissions: IgnoredInputs) -> None:
        check_tool_count(len(body.get_array("tools")))
        self._omissions = omissions
        self._tools: list[Tool] = []
        self._deferred: dict[str, Tool] = {}
        self._loaded: set[str] = set()
        self.removed: set[str] = set()
        for entry in body.iter_objects("tools"):
            if tool := self._read_tool(entry):
                self._tools.append(tool)
                if entry.get_bool("defer_loading"):
                    self._deferred[tool.name] = tool

    def _read_tool(self, entry: JsonObjectReader) -> Tool | None:
        kind = entry.get_string("type") or "custom"
        if kind in ("custom", "function"):
            schema = entry.get_dict("input_schema")
            return build_function_tool(
                entry.require_name(), _read_description(entry), schema, entry.get_bool("strict")
            )
        tool = build_client_tool(kind, entry.require_name()) if entry.get("name") else None
        if tool is None:
            self._omissions.record_skipped_tool(entry)
        return tool

    def apply_tool_change(self, block: JsonObjectReader) -> tuple[Tool, ...]:
        """Apply the `tool_addition` or `tool_removal` in `block`, and return any tool that it declares."""
        named = block.get_object("tool")
        if named.get("type") == "tool_definition":
            return self._define_tool(self._read_tool(named.get_object("definition")))
        if named.get("type") != "tool_reference":
            self._omissions.record_skipped_tool(named)
        elif block.get("type") == "tool_removal":
            self.removed.add(named.require_name())
        else:
            self.removed.discard(named.require_name())
            return self._load_deferred_tools([named.require_name()])
        return ()

    def _define_tool(self, tool: Tool | None) -> tuple[Tool, ...]:
        if tool is None:
            return ()
        self.removed.discard(tool.name)
        self._deferred.pop(tool.name, None)
        self._loaded.add(tool.name)
        return (tool,)

    def load_referenced_tools(self, result: JsonObjectReader) -> tuple[Tool, ...]:
        """Mark as loaded and return the deferred tools that `result` is the first to reference."""
        if type(result.get("content")) is not list:
            return ()
        blocks = result.iter_objects("content")
        names = [
            block.require_string("tool_name") for block in blocks if block.get("type") == "tool_reference"
        ]
        return self._load_deferred_tools(names)

    def _load_deferred_tools(self, names: list[str]) -> tuple[Tool, ...]:
        tools = tuple(self._deferred.pop(name) for name in names if name in self._deferred)
        self._loaded.update(tool.name for tool in tools)
        return tools

    def get_initial_tools(self) -> tuple[Tool, ...]:
        """Return the tools to declare at the start of the prompt, including unreferenced deferred tools."""
        return tuple(tool for tool in self._tools if tool.name not in self._loaded)


def _read_description(entry: JsonObjectReader) -> str | None:
    """Return the `description` of the tool `entry`, followed by its `input_examples`, for which templates
    have no field.
    """
    description = entry.get_string("description")
    if not (examples := entry.get_array("input_examples")):
        return description
    listing = "\n".join(("Example arguments:", *map(serialize_arguments, examples)))
    return f"{description}\n\n{listing}" if description else listing
