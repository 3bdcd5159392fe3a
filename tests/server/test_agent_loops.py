"""Model-written cases of failures that stop an agent, in both modes and all three APIs, streamed and not."""

import json
from itertools import chain, repeat

import pytest

from tests.protocol.helpers import parse_sse_data
from tests.server.helpers import CHAT, MESSAGES, RESPONSES
from tests.support.data import ROOT
from tests.support.fake_chat import RawHttpResponse, ScriptedCompletion
from tests.support.resume_scripts import script_error_then_fix
from tests.support.scripted import LENGTH, encode_output_text
from tests.support.strict_chat import check_rules
from tests.support.turns import get_model

CASES = [json.loads(line) for line in (ROOT / "tests/data/agent-loops.jsonl").read_text("utf-8").splitlines()]
CHARACTERS_PER_TOKEN = 4
REPEATS_PER_DELTA = 64
MESSAGES_REASONS = {"end_turn": "stop", "tool_use": "tool_calls", "max_tokens": "length"}


def build_summary(reasoning, content, calls, finish_reason):
    """Return a response in the form of a case's `expected`. `calls` has `(name, arguments text)` pairs."""
    tool_calls = [{"name": name, "arguments": json.loads(arguments)} for name, arguments in calls]
    return {
        "reasoning": reasoning,
        "content": content,
        "tool_calls": tool_calls,
        "finish_reason": finish_reason,
    }


def summarize_chat(payloads):
    choices = [choice for payload in payloads for choice in payload["choices"]]
    deltas = [choice.get("message") or choice["delta"] for choice in choices]
    calls = []
    for function in (call["function"] for delta in deltas for call in delta.get("tool_calls") or ()):
        if function.get("name"):
            calls.append([function["name"], ""])
        calls[-1][1] += function.get("arguments", "")
    reasoning, content = ("".join(d.get(key) or "" for d in deltas) for key in ("reasoning", "content"))
    return build_summary(reasoning, content, calls, choices[-1]["finish_reason"])


def summarize_messages(payloads):
    """Summarize a complete message, or the events of a streamed one."""
    parts = [
        part
        for payload in payloads
        for part in payload.get("content")
        or [payload.get("content_block") or payload.get("delta") or payload]
    ]
    calls = []
    for part in parts:
        if part.get("type") == "tool_use":
            calls.append([part["name"], json.dumps(part["input"]) if part["input"] else ""])
        elif "partial_json" in part:
            calls[-1][1] += part["partial_json"]
    reasoning, content = ("".join(part.get(key, "") for part in parts) for key in ("thinking", "text"))
    stop_reason = next(item["stop_reason"] for item in (*payloads, *parts) if item.get("stop_reason"))
    calls = [(name, arguments or "{}") for name, arguments in calls]
    return build_summary(reasoning, content, calls, MESSAGES_REASONS[stop_reason])


def summarize_responses(payloads):
    response = payloads[-1].get("response", payloads[-1])
    items = response["output"]
    reasoning, content = (
        "".join(part["text"] for item in items if item["type"] == kind for part in item["content"])
        for kind in ("reasoning", "message")
    )
    calls = [
        ("/".join(filter(None, (item.get("namespace"), item["name"]))), item["arguments"])
        for item in items
        if item["type"] == "function_call"
    ]
    reasons = {"completed": "tool_calls" if calls else "stop", "incomplete": "length", "failed": "error"}
    return build_summary(reasoning, content, calls, reasons[response["status"]])


APIS = {
    "chat": (CHAT, summarize_chat),
    "messages": (MESSAGES, summarize_messages),
    "responses": (RESPONSES, summarize_responses),
}


class ScriptedAttempts:
    """A fake endpoint's response function for a chat-mode `case`. It counts the characters that it sends."""

    def __init__(self, case):
        self._attempts = chain(case["attempts"], repeat(case["attempts"][-1]))
        self._rules = [case["endpoint_rule"]] if "endpoint_rule" in case else []
        self.character_count = 0

    def __call__(self, body):
        if rejection := check_rules(self._rules, body):
            return rejection
        attempt = next(self._attempts)
        if "status" in attempt:
            return RawHttpResponse(attempt["status"], {"error": attempt["error"]})
        return ScriptedCompletion(deltas=self._iter_deltas(attempt), finish=attempt.get("finish_reason"))

    def _iter_deltas(self, attempt):
        yield from attempt["deltas"]
        if repeated := attempt.get("repeat"):
            for _ in range(repeated["count"] // REPEATS_PER_DELTA):
                self.character_count += len(repeated["text"]) * REPEATS_PER_DELTA
                yield {repeated["field"]: repeated["text"] * REPEATS_PER_DELTA}
        if "error" in attempt:
            yield {"error": attempt["error"]}


async def start_token_mode_server(case, start_server):
    model = get_model(case["checkpoint"].replace("template:", "public/"))
    first = encode_output_text(model.vocabulary, case["output"])
    if repeated := case.get("repeat"):
        first = [*first, *encode_output_text(model.vocabulary, repeated["text"]) * repeated["count"], LENGTH]
    script = script_error_then_fix(first, case.get("meant", "\0"), case.get("on_resume", ""))
    return await start_server(script, served=model, engine={"tokens_per_step": 64 if repeated else 1})


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("case", CASES, ids=[case["id"] for case in CASES])
async def test_agent_loop_case_returns_expected_response(start_server, start_chat_server, case, stream):
    attempts = ScriptedAttempts(case) if case.get("mode") == "chat" else None
    server = await (start_chat_server(attempts) if attempts else start_token_mode_server(case, start_server))
    path, summarize = APIS[case.get("api", "chat")]
    response = await server.client.post(path, json=case["request"] | {"stream": stream})
    data = await response.read()
    assert response.status == 200, data
    payloads = [item for item in parse_sse_data(data) if item != "[DONE]"] if stream else [json.loads(data)]
    summary = summarize(payloads) | {"status": response.status}
    # JSON text distinguishes 1 from 1.0 and true, which equality does not.
    actual = json.dumps({key: summary[key] for key in case["expected"]}, sort_keys=True)
    assert actual == json.dumps(case["expected"], sort_keys=True)

    requests = server.engine.recorded_requests
    prompt = requests[-1].data.decode() if attempts else requests[0].text
    assert [text for text in case.get("prompt_includes", ()) if text not in prompt] == []
    if limit := case.get("max_generated_tokens"):
        assert (
            attempts.character_count / CHARACTERS_PER_TOKEN if attempts else server.engine.written
        ) <= limit
