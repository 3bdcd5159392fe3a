"""Mapping between the tool types of Responses and the function tools that the model sees."""

from collections.abc import Iterable, Iterator

from msgspec import Struct

from turnwright.protocol.custom_input import build_custom_tool
from turnwright.protocol.ignored_inputs import IgnoredInputs
from turnwright.protocol.json_reader import JsonObjectReader, format_value
from turnwright.protocol.options import read_key
from turnwright.protocol.responses.client_tools import build_client_tool
from turnwright.protocol.tools import build_function_tool, check_tool_count
from turnwright.types.request import Tool


class DeclaredTool(Struct, frozen=True):
    """A tool's name, namespace and call item type, as the client declared them."""

    name: str
    namespace: str | None = None
    item_type: str = "function_call"  # of a call to it


def qualify_tool_name(name: str, namespace: str | None) -> str:
    """Return the model-facing name of `name` in `namespace`. It is independent of other tools, so history is
    stable.
    """
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class ToolRegistry:
    def __init__(self, omissions: IgnoredInputs) -> None:
        self._omissions = omissions
        self._declared: dict[str, DeclaredTool] = {}

    def get_tool(self, name: str) -> DeclaredTool:
        """Return the declared tool with the model-facing `name`.

        An undeclared name is treated as a function.
        """
        return self._declared.get(name) or DeclaredTool(name)

    def register_tools(self, entries: Iterable[JsonObjectReader]) -> tuple[Tool, ...]:
        return tuple(self._read_tools(entries, None, None))

    def resolve_reference(self, reference: JsonObjectReader) -> list[str]:
        """Return the model-facing names of the tools that `reference` selects. A hosted tool selects none."""
        kind = reference.require_string("type")
        if kind in ("function", "custom"):
            return [qualify_tool_name(reference.require_name(), reference.get_string("namespace"))]
        if kind == "namespace":
            return [
                name for name, tool in self._declared.items() if tool.namespace == reference.require_name()
            ]
        return [kind] if self.get_tool(kind).item_type == f"{kind}_call" else []

    def get_tool_names(self) -> set[str]:
        return set(self._declared)

    def _read_tools(
        self, entries: Iterable[JsonObjectReader], namespace: str | None, preface: str | None
    ) -> Iterator[Tool]:
        """Register and yield the tools in `entries`.

        `preface` is the description of `namespace`. It can be very long, so only the first tool includes it.
        """
        for entry in entries:
            kind = entry.require_string("type")
            if kind == "namespace" and namespace is None:
                name = read_key(entry, "name") or entry.require_name()
                yield from self._read_tools(iter_tool_entries(entry), name, entry.get_string("description"))
            elif kind in ("function", "custom"):
                yield self._read_tool(entry, namespace, preface)
                preface = None
            elif tool := build_client_tool(entry):
                self._register_tool(entry, tool.name, DeclaredTool(tool.name, None, f"{kind}_call"))
                yield tool
            else:
                self._omissions.record_skipped_tool(entry)

    def _read_tool(self, entry: JsonObjectReader, namespace: str | None, preface: str | None) -> Tool:
        name, is_custom = qualify_tool_name(entry.require_name(), namespace), entry.get("type") == "custom"
        item_type = "custom_tool_call" if is_custom else "function_call"
        self._register_tool(entry, name, DeclaredTool(entry.require_name(), namespace, item_type))
        description = entry.get_string("description")
        if preface:
            description = "\n\n".join(filter(None, (preface, description)))
        if is_custom:
            return build_custom_tool(name, description, entry.get_object("format"))
        return build_function_tool(name, description, entry.get_dict("parameters"), entry.get_bool("strict"))

    def _register_tool(self, entry: JsonObjectReader, name: str, declared: DeclaredTool) -> None:
        if self._declared.setdefault(name, declared) != declared:
            raise entry.build_field_error(
                "name", f"declares a second tool called {format_value(name)}. Rename one of them."
            )
        check_tool_count(len(self._declared))


def iter_tool_entries(owner: JsonObjectReader) -> Iterator[JsonObjectReader]:
    check_tool_count(len(owner.get_array("tools")))
    return owner.iter_objects("tools")
