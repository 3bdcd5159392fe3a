"""The tools and the response format that a request allows in the output."""

from msgspec import Struct

from turnwright.grammar.pattern import build_plain_text_rule
from turnwright.parser.listener import ParserContext
from turnwright.parser.tool_call_header import match_tool_name
from turnwright.schema.checking import CheckedSchema, check_schema, require_finite_instance
from turnwright.types.errors import RequestError
from turnwright.types.request import Request, Tool


class RequestConstraints(Struct, frozen=True):
    """A request with its allowed tools and its checked schemas."""

    request: Request
    tools: dict[str, Tool]
    schemas: dict[str, CheckedSchema]
    response_schema: CheckedSchema | None

    @classmethod
    def from_request(cls, request: Request) -> RequestConstraints:
        """Check the schemas in `request` and return its constraints.

        Raise `RequestError` for a schema that exceeds a limit, or is strict and has no finite instance.
        """
        declared = [(f"tools[{index}]", tool) for index, tool in enumerate(request.tools)]
        for message_index, message in enumerate(request.messages):
            if message.tools:
                prefix = f"messages[{message_index}].tools"
                declared += [(f"{prefix}[{index}]", tool) for index, tool in enumerate(message.tools)]
        allowed = [
            (path, tool) for path, tool in declared if tool.name not in request.tool_choice.disallowed_tools
        ]
        schemas = {
            tool.name: check_schema(tool.parameters, f"{path}.function.parameters")
            for path, tool in allowed
            if tool.parameters is not None
        }
        for path, tool in allowed:
            if tool.strict and tool.name in schemas:
                owner = f"the strict tool {tool.name}"
                require_finite_instance(schemas[tool.name], f"{path}.function.parameters", owner)
        response_format, field = request.response_format, "response_format.json_schema.schema"
        schema = response_format.schema if response_format else None
        if response_format and response_format.kind == "text" and schema:
            field = "structured_outputs"
            if build_plain_text_rule(schema) is None:
                raise RequestError(
                    "The regex is malformed or too large, or has a look-around, a back-reference, a flag "
                    "or an inner anchor. Simplify it.",
                    field,
                )
        response_schema = None if schema is None else check_schema(schema, field)
        if response_schema:
            require_finite_instance(response_schema, field, "the response format")
        return cls(request, {tool.name: tool for _, tool in allowed}, schemas, response_schema)

    @property
    def requires_tool_call(self) -> bool:
        return self.request.tool_choice.mode == "required"

    @property
    def forced_tool_name(self) -> str | None:
        """The name that every tool call must have, or None if several are allowed."""
        single_name = next(iter(self.tools)) if len(self.tools) == 1 and self.requires_tool_call else None
        return self.request.tool_choice.name or single_name

    def is_tool_allowed(self, name: str) -> bool:
        choice = self.request.tool_choice
        if name in choice.disallowed_tools:
            return False
        return name == choice.name if choice.name else choice.mode == "auto" or name in self.tools

    def resolve_name(self, name: str) -> str:
        """Return the declared tool that `name` refers to, or `name` itself if there is not exactly one."""
        return match_tool_name(name, [*self.tools, *self.request.tool_choice.disallowed_tools]) or name

    def is_unambiguous_prefix(self, name: str) -> bool:
        """Return whether `name` is a declared tool, and is not a prefix of another."""
        return [declared for declared in self.tools if declared.startswith(name)] == [name]

    def is_split_name(self, name: str, key: str) -> bool:
        """Return whether `name` and `key` are a declared pair split at the wrong index: `runc`, `md`."""
        joined = name + key
        declared = (tool for tool in self.schemas if joined.startswith(tool) and tool != name)
        return any(joined.removeprefix(tool) in self.schemas[tool].root_node.properties for tool in declared)

    def find_tool_choice_violation(
        self, name: str | None, previous_call_count: int
    ) -> tuple[str, str] | None:
        """Return a fault's kind and detail if the turn must end before a call to `name`, or None."""
        if not self.tools:
            return "marker-leak", "the model generated a tool call, but no tools are declared"
        if self.request.tool_choice.mode == "none":
            return "tool-choice", "the model generated a tool call, but tool_choice is none"
        if previous_call_count and not self.request.parallel_calls:
            return "tool-choice", "the model started a second tool call, but parallel_tool_calls is false"
        if previous_call_count and name is not None and not self.is_tool_allowed(name):
            return "tool-choice", f"the model also called {name}, which tool_choice does not allow"
        return None

    def build_parser_context(self, start_marker_text: str) -> ParserContext:
        """Return the parser's context. Calls are text if the prompt has `start_marker_text` and there is no
        tool.
        """
        schemas, client_messages = (
            self.schemas,
            (m for m in self.request.messages if m.role in ("system", "user")),
        )
        return ParserContext(
            tools={
                name: schemas[name].root_node.properties if name in schemas else () for name in self.tools
            },
            expects_json=self.request.response_format is not None,
            calls_are_text=not self.tools
            and (
                self.request.ignore_eos
                or any(start_marker_text in message.text for message in client_messages)
            ),
        )
