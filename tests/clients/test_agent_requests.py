"""Tests with synthetic requests in the formats of the real agents, so that CI covers those formats."""

from itertools import pairwise

import pytest

from tests.clients.sessions import FAMILIES
from tests.support.turns import get_model
from turnwright.protocol.chat_completions import CHAT
from turnwright.protocol.messages import MESSAGES
from turnwright.protocol.opaque_reasoning import encode_reasoning
from turnwright.protocol.responses import RESPONSES

SCHEMA = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "properties": {"path": {"type": "string", "maxLength": 524288}},
    "required": ["path"],
    "additionalProperties": False,
}
CACHED = {"cache_control": {"type": "ephemeral"}}


def build_claude_code_request(turn):
    """Return Claude Code's request for `turn`, with reasoning in signatures and a moving `cache_control`."""

    def build_step(n):
        blocks = [
            {"type": "thinking", "thinking": "", "signature": encode_reasoning(f"Thought {n}.")},
            {"type": "text", "text": "Working.", "citations": None},
            {
                "type": "tool_use",
                "id": f"call_{n}",
                "name": "Look",
                "input": {"path": "a"},
                "caller": {"type": "direct"},
            },
        ]
        result = {"tool_use_id": f"call_{n}", "type": "tool_result", "content": "seen"} | (
            CACHED if n == turn - 1 else {}
        )
        return [{"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]

    return {
        "model": "anything",
        "messages": [
            {
                "role": "user",
                "content": [{"type": "text", "text": "A reminder."}, {"type": "text", "text": "Look."}],
            },
            {"role": "system", "content": "The folder is /a."},
            *(entry for n in range(turn) for entry in build_step(n)),
        ],
        "system": [
            {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2.{turn};"},
            {"type": "text", "text": "You are an agent."} | CACHED,
        ],
        "tools": [
            {"name": "Look", "description": "Looks.", "input_schema": SCHEMA},
            {"name": "Spare", "input_schema": {"type": "object", "properties": {}}, "defer_loading": True},
        ],
        "metadata": {"user_id": "{}"},
        "max_tokens": 32000,
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
        "stream": True,
    }


def build_codex_request(turn):
    """Return Codex's request for `turn`, with two developer messages and every tool type."""

    def build_message(role, text):
        kind = "output_text" if role == "assistant" else "input_text"
        return {"type": "message", "id": "msg", "role": role, "content": [{"type": kind, "text": text}]}

    def build_step(n):
        reasoning = [{"type": "reasoning_text", "text": f"Thought {n}."}]
        return [
            {"type": "reasoning", "id": "rs", "summary": [], "content": reasoning, "encrypted_content": None},
            build_message("assistant", "Working."),
            {
                "type": "custom_tool_call",
                "status": "completed",
                "call_id": f"call_{n}",
                "name": "patch",
                "input": "+a\n",
            },
            {"type": "custom_tool_call_output", "id": "out", "call_id": f"call_{n}", "output": "seen"},
        ]

    look = {
        "type": "function",
        "name": "look",
        "description": "Looks.",
        "strict": False,
        "parameters": SCHEMA,
    }
    return {
        "model": "anything",
        "stream": True,
        "input": [
            build_message("developer", "You are an agent."),
            build_message("developer", "You may write in /a."),
            build_message("user", "The folder is /a."),
            build_message("user", "Look."),
            *(item for n in range(turn) for item in build_step(n)),
        ],
        "tools": [
            look,
            {
                "type": "custom",
                "name": "patch",
                "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
            },
            {"type": "namespace", "name": "goals", "description": "Goals.", "tools": [look]},
            {"type": "web_search", "external_web_access": False},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread",
        "client_metadata": {"turn_id": str(turn)},
    }


def build_hermes_request(turn):
    """Return Hermes's request for `turn`, with named tool results and compactly re-serialized arguments."""

    def build_step(n):
        call = {
            "id": f"call_{n}",
            "type": "function",
            "function": {"name": "look", "arguments": '{"path":"a"}'},
        }
        return [
            {
                "role": "assistant",
                "content": "Working.",
                "reasoning_content": f"Thought {n}.",
                "tool_calls": [call],
            },
            {"role": "tool", "name": "look", "content": '{"content": "seen"}', "tool_call_id": f"call_{n}"},
        ]

    return {
        "messages": [
            {"role": "system", "content": "You are an agent."},
            {"role": "user", "content": "Look."},
            *(message for n in range(turn) for message in build_step(n)),
        ],
        "model": "anything",
        "max_tokens": 65536,
        "stream": True,
        "stream_options": {"include_usage": True},
        "tools": [
            {"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": SCHEMA}}
        ],
    }


@pytest.mark.parametrize("family", [*FAMILIES, "tiny"])
@pytest.mark.parametrize(
    ("wire", "agent"),
    [(MESSAGES, build_claude_code_request), (RESPONSES, build_codex_request), (CHAT, build_hermes_request)],
)
def test_agent_prompts_extend_prefix_and_keep_reasoning(wire, agent, family):
    prompts = [
        get_model(family).encode_prompt(wire.read(agent(turn)).request).ids.tolist() for turn in range(3)
    ]
    assert all(later[: len(earlier)] == earlier for earlier, later in pairwise(prompts))
    text = get_model(family).vocabulary.decode(prompts[-1])
    assert [text.count(f"Thought {turn}.") for turn in range(2)] == [1, 1]


@pytest.mark.parametrize(
    ("wire", "agent"), [(MESSAGES, build_claude_code_request), (RESPONSES, build_codex_request)]
)
def test_reasoning_effort_is_ignored_for_non_reasoning_model(wire, agent):
    request = wire.read(agent(1) | {"reasoning": {"effort": "high"}}).request
    assert get_model("qwen3-coder").encode_prompt(request).request.thinking.enabled is False
