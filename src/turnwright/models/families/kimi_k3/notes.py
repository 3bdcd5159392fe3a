"""K3's system notes for tools, reasoning effort, tool choice and response format.

The text is part of the format: the model was trained on exactly these strings.
"""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from turnwright.types.request import Request, Tool

_RAW_JSON = (
    "Your response must be raw JSON data without markdown code blocks (```json) or any additional formatting."
)
_CHOICE_RULES = {
    "required": "You MUST call tools in the next message.",
    "none": "You MUST NOT call any tools in the next message.",
}


class SystemNote(NamedTuple):
    kind: str
    text: str


def build_leading_notes(request: Request) -> list[SystemNote]:
    notes = []
    if request.tools:
        heading = "# Tools\nHere are the available tools, described in JSONSchema."
        notes.append(_build_declaration_note(heading, request.tools))
    if request.thinking.enabled:
        text = (
            "`thinking_effort` guides on how much to think in your thinking channel (not including the "
            "response channel), supported values include `low`, `medium`, `high`, and `max`.\n"
            f"Now the system is invoked with `thinking_effort={request.thinking.effort}`."
        )
        notes.append(SystemNote("thinking-effort", text))
    return notes


def build_added_tools_note(tools: Iterable[Tool]) -> SystemNote:
    heading = (
        "## New Tools Available\nThe system dynamically extends the toolset via lazy-loading.\n"
        "You have access to all existing and extended tools.\nHere are the specs for the extended tools."
    )
    return _build_declaration_note(heading, tools)


def build_trailing_notes(request: Request) -> list[SystemNote]:
    notes = []
    choice = request.tool_choice
    # The format has no note for a named tool choice, so only the grammar enforces it.
    if choice.mode != "auto" and choice.name is None:
        text = f"The system is invoked with `tool_choice={choice.mode}`.\n{_CHOICE_RULES[choice.mode]}"
        notes.append(SystemNote("tool-choice", text))
    if response_format := request.response_format:
        text = f"The system is invoked with `response_format={response_format.kind}`.\n{_RAW_JSON}"
        if response_format.kind == "json_schema":
            schema = _format_json_block(response_format.schema)
            text += f"\nThe JSON data must match the following schema:\n{schema}"
        notes.append(SystemNote("response-format", text))
    return notes


def _build_declaration_note(heading: str, tools: Iterable[Tool]) -> SystemNote:
    return SystemNote(
        "tool-declare", f"{heading}\n\n{_format_json_block([tool.declaration for tool in tools])}"
    )


def _format_json_block(value: Any) -> str:
    return f"```json\n{json.dumps(value, ensure_ascii=False, separators=(',', ':'), sort_keys=True)}\n```"
