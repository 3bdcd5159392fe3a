"""The inputs of a grammar: the request's constraints, and the current position in the turn."""

from msgspec import Struct

from turnwright.grammar.budget import DEFAULT_LONGEST_STRING
from turnwright.types.partial_json import PartialJsonState
from turnwright.types.request import ResponseFormat, Tool, ToolChoice
from turnwright.types.syntax import ArgumentForm


class GrammarSpec(Struct, frozen=True):
    """The request's tools, tool choice and response format, with the engine's limits."""

    tools: tuple[Tool, ...] = ()
    choice: ToolChoice = ToolChoice()
    parallel: bool = True
    response_format: ResponseFormat | None = None
    constrain_all: bool = False  # also enforce the schemas of non-strict tools
    longest_string: int = DEFAULT_LONGEST_STRING  # the largest `maxLength` that the engine supports


class AtTurnStart(Struct, frozen=True):
    """Position at the start of the turn, where reasoning or content may begin."""


class InReasoning(Struct, frozen=True):
    """Position in the reasoning, after its start marker."""


class InContent(Struct, frozen=True):
    """Position in the content, after its start marker if the syntax has one."""

    empty: bool = True


class InStructuredContent(Struct, frozen=True):
    """Position in JSON content that must match a response format."""

    remainder: PartialJsonState
    only_required: bool = False  # see `InToolCall`


class BeforeToolCall(Struct, frozen=True):
    """Position before a tool call, after any section marker or separator. `name` restricts the tool."""

    calls_before: int = 0
    name: str | None = None
    marker_prefix: str = ""  # the part of the start marker that is already generated


class InToolCall(Struct, frozen=True):
    """Position in a tool call's arguments, after its start marker and that of any JSON body."""

    calls_before: int
    name: str
    form: ArgumentForm
    remainder: PartialJsonState
    # True if the model closed the innermost object itself, and so omitted optional members on purpose.
    only_required: bool = False


Position = AtTurnStart | InReasoning | InContent | InStructuredContent | BeforeToolCall | InToolCall
