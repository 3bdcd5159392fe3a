"""Fuzz request parsing and rendering for the three APIs: only `RequestError` may be raised."""

import json
import sys

import atheris

with atheris.instrument_imports(include=["turnwright"]):
    from tests.support.turns import get_model
    from turnwright.protocol.body import decode_body
    from turnwright.protocol.chat_completions import CHAT
    from turnwright.protocol.messages import MESSAGES
    from turnwright.protocol.responses import RESPONSES
    from turnwright.types.errors import RequestError

from fuzz.inputs import generate_json_value

SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
CALL = {"name": "run", "arguments": '{"a": "x"}'}
SAMPLING = {"model": "m", "temperature": 1, "top_p": 0.95, "stream": True}
CHAT_BODY = {
    **SAMPLING,
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "name": "u", "content": [{"type": "text", "text": "Go."}]},
        {
            "role": "assistant",
            "reasoning": "Hm.",
            "tool_calls": [{"id": "c", "type": "function", "function": CALL}],
        },
        {"role": "tool", "tool_call_id": "c", "content": "done"},
    ],
    "tools": [{"type": "function", "function": {"name": "run", "parameters": SCHEMA, "strict": True}}],
    "tool_choice": {"type": "function", "function": {"name": "run"}},
    "response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}},
    "chat_template_kwargs": {"enable_thinking": True},
    "reasoning_effort": "high",
    "logit_bias": {"1": 1},
    "stop": ["x"],
    "max_tokens": 9,
}
MESSAGES_BODY = {
    **SAMPLING,
    "system": [{"type": "text", "text": "Be brief."}],
    "messages": [
        {"role": "user", "content": "Go."},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm.", "signature": ""},
                {"type": "tool_use", "id": "c", "name": "run", "input": {"a": "x"}},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "done"}]},
    ],
    "tools": [{"name": "run", "input_schema": SCHEMA}],
    "tool_choice": {"type": "tool", "name": "run"},
    "thinking": {"type": "enabled", "budget_tokens": 5},
    "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
    "max_tokens": 9,
}
RESPONSES_BODY = {
    **SAMPLING,
    "instructions": "Be brief.",
    "input": [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Go."}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"type": "function_call", "call_id": "c", **CALL},
        {"type": "function_call_output", "call_id": "c", "output": "done"},
    ],
    "tools": [
        {"type": "function", "name": "run", "parameters": SCHEMA},
        {"type": "custom", "name": "patch"},
        {"type": "namespace", "name": "ns", "tools": [{"type": "function", "name": "f"}]},
    ],
    "text": {"format": {"type": "json_schema", "name": "n", "schema": SCHEMA}},
    "reasoning": {"effort": "low"},
}
APIS = [(CHAT, CHAT_BODY), (MESSAGES, MESSAGES_BODY), (RESPONSES, RESPONSES_BODY)]
CHECKPOINTS = [
    "tiny",
    "kimi-k3",
    "kimi-k2.6",
    "glm-5.3",
    "gpt-oss",
    "minimax-m3",
    "deepseek-v4.1-flash",
    "qwen3.8",
]
MODELS = [get_model(name) for name in CHECKPOINTS]


def iter_locations(node):
    """Yield `(container, key)` for every nested key and index in `node`."""
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from iter_locations(node[key])


LOCATIONS = list(iter_locations([body for _, body in APIS]))
KEYS = sorted(
    {key for _, key in LOCATIONS if isinstance(key, str)} | {"items", "anyOf", "enum", "$ref", "partial"}
)
WORDS = sorted({node[key] for node, key in LOCATIONS if isinstance(node[key], str)} | {"", "\ud83d", "#"})


def mutate_body(data, body):
    node, key = data.PickValueInList(list(iter_locations(body)))
    change = data.ConsumeIntInRange(0, 2)
    if change == 0:
        del node[key]
    else:
        key = data.PickValueInList(KEYS) if change == 1 and isinstance(node, dict) else key
        node[key] = generate_json_value(data, KEYS, WORDS, 2)


def test_one_input(raw):
    data = atheris.FuzzedDataProvider(raw)
    wire, valid_body = data.PickValueInList(APIS)
    loaded = data.PickValueInList(MODELS)
    body = json.loads(json.dumps(valid_body))
    for _ in range(data.ConsumeIntInRange(1, 4)):
        mutate_body(data, body)
    try:
        loaded.encode_prompt(wire.read(decode_body(json.dumps(body).encode())).request)
    except RequestError:
        pass
    except Exception:
        print(loaded.name, json.dumps(body))
        raise


if __name__ == "__main__":
    atheris.Setup(sys.argv, test_one_input)
    atheris.Fuzz()
