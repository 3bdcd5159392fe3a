"""A fake model that follows each of doctor's prompts exactly."""

import json
from dataclasses import dataclass, field

REASONING = "First I work out what is wanted, then I write it down."
STORY = "Waves broke upon the rocks. " * 90


@dataclass
class ExpectedOutput:
    reasoning: str = ""
    content: str = ""
    calls: list = field(default_factory=list)  # of (name, arguments)


def _select_tool_calls(text, tools):
    if "exactly these arguments: " in text:
        return [("save_record", json.loads(text.partition("arguments: ")[2]))]
    if "weather in Paris" in text:
        return [("get_weather", {"city": city}) for city in ("Paris", "Tokyo") if city in text]
    if "write_file" in text:
        return [("write_file", {"path": "a.txt", "content": text.partition("a.txt: ")[2] or STORY})]
    arguments = {
        "list-files": {},
        "read_file": {"path": "b.txt"},
        "save_note": {"text": "hello"},
        "create_document": {"title": "Guide", "content": "Lighthousekeeping" * 600},
        "run_workflow": {"input": '{"steps": [1, 2]}'},
        "save_graph": {"path": "/tmp/graph.dot", "graph": "a -> b", "format": "dot"},
    }
    return [(name, values) for name, values in arguments.items() if name in text and tools]


def _generate_content(text, response_format):
    if response_format:
        return '{"answer":42,"confident":true}'
    if text.startswith("Count from"):
        return "\n".join(map(str, range(1, 3001)))
    if "```" in text:
        return text[text.index("```") :]
    return text.partition("Repeat exactly: ")[2] or "The answer is 42, as sums go."


def generate_expected_output(text, *, thinks, tools=(), choice="auto", named=None, response_format=None):
    """Return the output requested by `text`, the last message's content. `tools` are tool names."""
    calls = _select_tool_calls(text, tools) if tools and choice != "none" else []
    if named or (choice == "required" and not calls):
        calls = [(named or tools[0], {"city": "Paris"})]
    return ExpectedOutput(
        REASONING if thinks else "", "" if calls else _generate_content(text, response_format), calls
    )
