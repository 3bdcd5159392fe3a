"""Seeded inputs: a coding agent's tools and conversation, text to stream, and a document argument."""

import json
import random
import sysconfig
from functools import cache
from pathlib import Path

from benchmarks.repair_cases import generate_markdown

_RESULT_CHARACTERS = 4400
_STEPS_IN_A_TASK = 25
_STRING = {"type": "string"}


def build_function_tool(name, properties, required, **extra_fields):
    parameters = {"type": "object", "properties": properties, "required": required}
    return {
        "type": "function",
        "function": {"name": name, "description": f"Does {name}.", "parameters": parameters, **extra_fields},
    }


WRITE = build_function_tool("write", {"path": _STRING, "text": _STRING}, ["path", "text"])
READ = build_function_tool("read", {"path": _STRING}, ["path"])
AGENT_TOOLS = [READ, WRITE] + [
    build_function_tool(
        name,
        {"target": _STRING, "limit": {"type": "integer"}, "mode": {"enum": ["quick", "full"], **_STRING}},
        ["target"],
        description=generate_markdown(random.Random(name), 500),
    )
    for name in ("edit", "shell", "grep", "glob", "list", "fetch", "search", "plan", "delegate", "ask")
]


@cache
def _read_stdlib_source():
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return "".join(file.read_text("utf-8") for file in files)


def build_tool_result(rng, call_id):
    """Return a tool message for `call_id` whose content is a random slice of Python source."""
    source = _read_stdlib_source()
    start = rng.randrange(len(source) - _RESULT_CHARACTERS)
    return {"role": "tool", "tool_call_id": call_id, "content": source[start : start + _RESULT_CHARACTERS]}


def build_tool_step(rng, number):
    """Return an assistant message with tool call number `number`, followed by its result."""
    function = {"name": "read", "arguments": json.dumps({"path": f"src/module_{number}.py"})}
    call = {"id": f"functions.read:{number}", "type": "function", "function": function}
    return [_build_assistant_message(rng) | {"tool_calls": [call]}, build_tool_result(rng, call["id"])]


def _build_assistant_message(rng):
    return {
        "role": "assistant",
        "content": generate_markdown(rng, 100),
        "reasoning_content": generate_markdown(rng, 100),
    }


def build_conversation(seed, tokens, vocabulary):
    """Return an agent conversation of about `tokens` tokens that ends in the middle of a tool loop."""
    rng = random.Random(seed)
    system = {"role": "system", "content": generate_markdown(rng, 4000)}
    messages, calls = [system, {"role": "user", "content": f"Review project {seed}."}], 0
    while tokens > 0:
        if calls and calls % _STEPS_IN_A_TASK == 0:
            messages += [
                _build_assistant_message(rng),
                {"role": "user", "content": generate_markdown(rng, 100)},
            ]
        step = build_tool_step(rng, calls)
        tokens -= 45 + sum(len(vocabulary.encode(message["content"])) for message in step)
        messages += step
        calls += 1
    return messages


def generate_text_ids(vocabulary, tokens):
    """Return about `tokens` ids of ASCII text, so that a chat endpoint can stream each token's text
    separately.
    """
    text = generate_markdown(random.Random(0), tokens * 12).encode("ascii", "ignore").decode()
    ids = vocabulary.encode(text)[:tokens]
    return [*ids[:-1], *vocabulary.encode("end")]


def build_document_arguments(size):
    return {"path": "notes.md", "text": generate_markdown(random.Random(size), size)}
