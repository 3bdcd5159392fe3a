"""Message building for the APIs that send one assistant turn as several items."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from turnwright.types.request import ContentPart, Message, Tool, ToolCall

_MAX_CALL_DISTANCE = 256  # bounds the search for the tool call that a result belongs to


@dataclass(slots=True)
class AssistantTurn:
    reasoning: list[str] = field(default_factory=list)
    parts: list[ContentPart] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)


class HistoryBuilder:
    def __init__(self) -> None:
        self._entries: list[Message | AssistantTurn] = []

    def add_messages(self, messages: Iterable[Message]) -> None:
        self._entries += messages

    def declare_tools(self, tools: Sequence[Tool]) -> None:
        if tools:
            self._entries.append(Message("system", tools=tuple(tools)))

    def get_assistant_turn(self) -> AssistantTurn:
        """Return the trailing assistant turn, appending one if needed, so that adjacent assistant items
        merge.
        """
        if self._entries and isinstance(turn := self._entries[-1], AssistantTurn):
            return turn
        self._entries.append(turn := AssistantTurn())
        return turn

    def add_tool_result(
        self, parts: tuple[ContentPart, ...], call_id: str | None, name: str | None = None
    ) -> None:
        """Add a tool result. Without `call_id`, it matches the first unanswered tool call, filtered by `name`
        if set.

        It is inserted before any tools that an earlier result loaded, since templates expect consecutive
        results.
        """
        insert_index = len(self._entries)
        while insert_index and isinstance(last := self._entries[insert_index - 1], Message) and last.tools:
            insert_index -= 1
        call_id = call_id or self._find_unanswered_call(insert_index, name)
        self._entries.insert(insert_index, Message("tool" if call_id else "user", parts, call_id=call_id))

    def _find_unanswered_call(self, insert_index: int, name: str | None) -> str | None:
        answered = set()
        for index in range(insert_index - 1, max(insert_index - _MAX_CALL_DISTANCE, -1), -1):
            entry = self._entries[index]
            if isinstance(entry, AssistantTurn):
                calls = (call for call in entry.calls[:_MAX_CALL_DISTANCE] if name in (None, call.name))
                return next((call.id for call in calls if call.id not in answered), None)
            if entry.role != "tool":
                break
            answered.add(entry.call_id)
        return None

    def build_messages(self) -> list[Message]:
        """Return the messages, keeping only the last declaration of each redeclared tool."""
        messages = self._convert_entries()
        last = {tool.name: index for index, message in enumerate(messages) for tool in message.tools}
        for index, message in enumerate(messages):
            if message.tools:
                tools = {tool.name: tool for tool in message.tools if last[tool.name] == index}
                messages[index] = replace(message, tools=tuple(tools.values()))
        return [
            message
            for message, entry in zip(messages, self._entries, strict=True)
            if message.tools or not (isinstance(entry, Message) and entry.tools)
        ]

    def _convert_entries(self) -> list[Message]:
        return [
            entry
            if isinstance(entry, Message)
            else Message("assistant", tuple(entry.parts), None, "".join(entry.reasoning), tuple(entry.calls))
            for entry in self._entries
        ]
