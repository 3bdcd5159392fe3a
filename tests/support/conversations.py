"""Builders for Chat Completions messages, and seeded random conversations with tools and reasoning."""

import json

WORDS = (
    "the",
    "file",
    "naïve",
    "数据",
    "😀",
    "a<b",
    "x & y",
    '"quoted"',
    "1.50",
    "\n",
    "\t",
    "\\n",
    "{k}",
    "it's",
)
TOOLS = [
    {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}
    for name, description, parameters in (
        ("now", "The time.", {"type": "object", "properties": {}}),
        (
            "read-file",
            "Reads a file.\nGives <text> & more.",
            {
                "type": "object",
                "properties": {
                    "path": {"type": "string", "description": "Où."},
                    "limit": {"type": "integer", "default": 10},
                    "mode": {"type": "string", "enum": ["text", "bytes"]},
                },
                "required": ["path"],
            },
        ),
        (
            "edit",
            "Edits.",
            {
                "type": "object",
                "properties": {
                    "changes": {"type": "array", "items": {"type": "object"}},
                    "force": {"type": "boolean"},
                    "ratio": {"type": ["number", "null"]},
                },
            },
        ),
    )
]


def make_tool_call(call_id, name, arguments):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": text}}


def make_user_message(content="Hello"):
    return {"role": "user", "content": content}


def make_system_message(content):
    return {"role": "system", "content": content}


def make_assistant_message(content="", reasoning=None, calls=None):
    optional = {"reasoning_content": reasoning, "tool_calls": calls}
    return {"role": "assistant", "content": content} | {
        key: value for key, value in optional.items() if value
    }


def make_tool_result(call_id, content="done"):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def generate_text(rng):
    return " ".join(rng.choices(WORDS, k=rng.randint(0, 6))) + rng.choice(("ok", "end.", "done\n"))


def generate_tool_call(rng, call_id):
    name, arguments = rng.choice(
        (
            ("now", {}),
            ("read-file", {"path": generate_text(rng), "limit": rng.randint(0, 99)}),
            ("edit", {"force": True, "changes": [{"at": 1, "to": generate_text(rng)}], "ratio": 0.5}),
            ("edit", {"ratio": None}),
        )
    )
    return make_tool_call(call_id, name, arguments)


def generate_tool_step(rng, step, *, max_calls=3, allow_text_with_reasoning=True):
    """Return an assistant message with up to `max_calls` tool calls, followed by their results."""
    calls = [generate_tool_call(rng, f"call_{step}_{n}") for n in range(rng.randint(1, max_calls))]
    reasoning = generate_text(rng) if rng.random() < 0.7 else None
    text = generate_text(rng) if rng.random() < 0.5 and (allow_text_with_reasoning or not reasoning) else ""
    return [
        make_assistant_message(text, reasoning, calls),
        *(make_tool_result(tool_call["id"], generate_text(rng)) for tool_call in calls),
    ]


def generate_messages(rng, *, tools=True, **step_options):
    """Return a random conversation that ends with a user message or a tool result."""
    messages = [make_system_message(generate_text(rng))] if rng.random() < 0.5 else []
    for turn in range(rng.randint(1, 3)):
        if turn:
            messages.append(
                make_assistant_message(generate_text(rng), generate_text(rng) if rng.random() < 0.7 else None)
            )
        messages.append(make_user_message(generate_text(rng)))
        for _ in range(rng.randint(0, 2) if tools else 0):
            messages += generate_tool_step(rng, len(messages), **step_options)
    return messages
