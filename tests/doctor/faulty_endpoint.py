"""A fake endpoint with injectable faults. It shares no serving code with Turnwright.

Each fault is named after the check that must detect it. Other entries of `faults` select valid behavior
variants.
"""

import html
import json
import re
import uuid
import zlib
from dataclasses import dataclass

from tests.doctor.fake_model import REASONING, ExpectedOutput, generate_expected_output
from tests.doctor.faulty_endpoint_apis import handle_messages, handle_responses
from tests.doctor.http_server import HttpResponseError
from turnwright.types.prompt import count_common_prefix

CONTEXT = 32768
TOOLS_DISABLED = '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set'
_WORDS = r"\s*\w+|\s*[^\w\s]|\s+"


@dataclass
class GeneratedOutput:
    reasoning: str
    content: str
    calls: list  # of (name, serialized arguments)
    finish: str
    prompt_tokens: int
    cached_tokens: int
    tokens: int


def format_tool_call(name, arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def classify_scenario(body):
    *earlier, last = body["messages"]
    if last["role"] == "tool":
        return "after-tool-result"
    if earlier:
        return "after-reasoning-turn" if earlier[-1].get("reasoning") else "after-plain-turn"
    return "tool-call-turn" if "tools" in body else "single-turn"


class FaultyEndpoint:
    def __init__(self, *faults, card=None):
        self.faults = faults
        self.card = card or {}
        self.generated_tokens = 0
        self.clock = 0.0
        self.requests = 0
        self.last_prompt = []

    def has_fault(self, fault):
        return fault in self.faults

    def __call__(self, handler, body):
        self.requests += 1
        routes = {
            "/v1/models": self.list_models,
            "/v1/chat/completions": self.handle_chat,
            "/tokenize": self.tokenize_prompt,
            "/apply-template": self.apply_template,
            "/v1/messages": lambda body: handle_messages(self, body),
            "/v1/responses": lambda body: handle_responses(self, body),
        }
        if handler.path not in list(routes)[: 2 if self.has_fault("chat only") else None]:
            raise HttpResponseError("Not found", 404)
        return 200, routes[handler.path](body)

    def list_models(self, body):
        context = {} if self.has_fault("no stated context") else {"max_model_len": CONTEXT}
        return {"data": [{"id": "small"} | context | self.card]}

    def tokenize_prompt(self, body):
        if self.has_fault("two-step tokenize"):
            return {"tokens": json.loads(body.get("content", "[]"))}
        return {"tokens": self.render_prompt(body)}

    def apply_template(self, body):
        return {"prompt": json.dumps(self.render_prompt(body))}

    def render_history_arguments(self, text):
        variant = "empty-arguments" if not text else "not-an-object" if text[0] == "[" else "cut-arguments"
        if not text.endswith("}"):
            if self.has_fault(f"poisoned-history.{variant}"):
                raise HttpResponseError("Unterminated string")
            return text
        return json.dumps(json.loads(text), sort_keys=self.has_fault("prefix-drift.argument-order"))

    def render_prompt(self, body):
        messages = body["messages"]
        if self.has_fault("prefix-drift.system-note"):
            messages = sorted(messages, key=lambda message: message["role"] != "system")
        ids = [call["id"] for message in messages for call in message.get("tool_calls", ())]
        if self.has_fault("call-ids.history") and len(set(ids)) < len(ids):
            raise HttpResponseError("Duplicate tool call id")
        tools = "" if self.has_fault("tool-choice.tools-declared") else body.get("tools", "")
        tokens = re.findall(_WORDS, json.dumps(tools))
        if self.has_fault("prefix-drift.same-request"):
            tokens.insert(0, str(self.requests))
        for position, message in enumerate(messages):
            role, content = message["role"], message["content"]
            if content is None and self.has_fault("poisoned-history.own-reply"):
                raise HttpResponseError("content must be a string")
            read = [
                f for f in ("reasoning", "reasoning_content") if not self.has_fault(f"reasoning-replay.{f}")
            ]
            reasoning = next(filter(None, map(message.get, read)), "")
            if (
                self.has_fault("never thinks")
                or self.has_fault("thinks outside tool loops")
                or (self.has_fault("prefix-drift.tool-loop") and position < len(messages) - 2)
            ):
                reasoning = ""
            calls = [
                self.render_history_arguments(c["function"]["arguments"])
                for c in message.get("tool_calls", ())
            ]
            if self.has_fault("call-ids.past-calls"):
                calls = []
            injects = self.has_fault(f"token-injection.{'tool-result' if role == 'tool' else 'user-message'}")
            pattern = r"<\|im_end\|>|" * injects + _WORDS
            tokens += [
                f"<{role}>",
                *re.findall(pattern, reasoning + (content or "") + "".join(calls)),
                "<end>",
            ]
        return [zlib.crc32(token.encode()) for token in [*tokens, "<assistant>"]]

    def is_thinking_enabled(self, body):
        switches = {
            "chat_template_kwargs": body.get("chat_template_kwargs", {}).get("enable_thinking") is False,
            "thinking-type": body.get("thinking") == {"type": "disabled"},
            "reasoning_effort": body.get("reasoning_effort") == "none",
        }
        if self.has_fault("thinking-switch.effort") and body.get("reasoning_effort") == "medium":
            raise HttpResponseError("Unknown effort")
        is_off = any(off and not self.has_fault(f"thinking-switch.{name}") for name, off in switches.items())
        is_off |= (
            self.has_fault("thinks outside tool loops") and classify_scenario(body) == "after-tool-result"
        )
        return not (is_off or self.has_fault("never thinks"))

    def plan_output(self, body):
        text, choice = body["messages"][-1]["content"], body.get("tool_choice", "auto")
        named = choice["function"]["name"] if isinstance(choice, dict) else None
        if self.has_fault(f"tool-choice.{'named' if named else choice}"):
            choice, named = "auto", None
        tools = [tool["function"]["name"] for tool in body.get("tools", ())]
        if self.has_fault("garbage-output.text"):
            return ExpectedOutput(content="!" * 5000)
        if self.has_fault("tool-choice.tools-declared"):
            tools, choice, named = [], "auto", None
        shape = body.get("response_format", {}).get("type", "").replace("_", "-")
        if shape and self.has_fault(f"response-format.{'with-tools' if tools else shape}"):
            return ExpectedOutput(content="Forty-two.")
        if self.has_fault("uncooperative"):
            text = "Repeat exactly: I would rather not."
        if self.has_fault("random"):
            text = text.replace("Repeat exactly: ", f"Repeat exactly: {self.requests % 2} ")
        expected = generate_expected_output(
            text,
            thinks=self.is_thinking_enabled(body),
            tools=tools,
            choice=choice,
            named=named,
            response_format=shape,
        )
        if body.get("parallel_tool_calls") is False and not self.has_fault("tool-choice.single-call"):
            del expected.calls[1:]
        if "```" in text and self.has_fault(
            "phantom-call.quoted-markup" if tools else "phantom-call.no-tools"
        ):
            expected.content, expected.calls = "```\n\n```", [("get_weather", {"city": "Oslo"})]
        return expected

    def inject_parser_faults(self, expected, body):
        name = expected.calls[0][0] if expected.calls else None
        call_markup = "".join(format_tool_call(*call) for call in expected.calls)
        as_text = {
            "get_weather": "brittle-parse.call-as-text",
            "list-files": "brittle-parse.no-arguments",
            "read_file": "unknown-tool.forwarded",
        }
        if self.has_fault(as_text.get(name)) or (name and self.has_fault("no tool parser")):
            expected.content, expected.calls = call_markup, []
        if self.has_fault("long reasoning"):
            expected.reasoning *= 200
        if expected.reasoning and self.has_fault("no reasoning parser"):
            expected.reasoning, expected.content = (
                "",
                f"<think>{expected.reasoning}</think>{expected.content}",
            )
        if name and self.has_fault("call-in-reasoning.unclosed"):
            expected.reasoning, expected.calls = expected.reasoning + call_markup, []
        if self.has_fault("storm.repeats") or (self.has_fault("storm.rate") and self.requests % 4 == 0):
            expected.calls *= 3
        changes = {
            "type-coercion.declared-types": lambda value: (
                value if isinstance(value, str) else json.dumps(value)
            ),
            "value-fidelity.exact-string": str.strip,
            "decodes entities": html.unescape,
            "marker-in-value.closing-tags": lambda value: value.partition("</parameter>")[0],
        }
        for change in (change for fault, change in changes.items() if self.has_fault(fault)):
            expected.calls = [
                (n, {key: change(value) for key, value in a.items()}) for n, a in expected.calls
            ]
        if name == "save_graph" and self.has_fault("bad-json.omitted-fields") and self.requests % 4 == 0:
            del expected.calls[0][1]["graph"]
        if name == "run_workflow" and self.has_fault("bad-json.json-in-string"):
            expected.calls = [(name, {"input": '{"steps": [1 2]}'})]
        if expected.content and self.has_fault("marker-leak.text"):
            expected.content += "<|close|>message<|sep|>"
        if body.get("stream") and self.has_fault(f"reasoning-state.{classify_scenario(body)}"):
            expected.reasoning, expected.content = (
                "",
                "<think>" * (not self.has_fault("no tags")) + REASONING + expected.content,
            )
        if not self.is_thinking_enabled(body) and self.has_fault("reasoning-state.thinking-off"):
            expected.reasoning, expected.content = expected.content, ""
        for stop in body.get("stop", ()):
            if self.has_fault("stop-strings.reasoning") and stop in expected.reasoning:
                expected.reasoning, expected.content = expected.reasoning.partition(stop)[0], ""
            if not self.has_fault("stop-strings.answer"):
                expected.content = expected.content.partition(stop)[0]

    def generate_output(self, body):
        if body.get("tools") and body.get("tool_choice") != "none" and self.has_fault("tool-choice.auto"):
            raise HttpResponseError(TOOLS_DISABLED)
        prompt = self.render_prompt(body)
        if len(prompt) >= CONTEXT and not self.has_fault("truncates prompts"):
            raise HttpResponseError(
                "Bad input" if self.has_fault("overflow-error.chat") else "maximum context length exceeded"
            )
        prompt = prompt[: CONTEXT - 1]
        if self.has_fault("grammar-failure.large-bound") and "524288" in json.dumps(body):
            raise HttpResponseError("Failed to compile the grammar", 500)
        remaining_tokens = body.get("max_tokens") or (
            2048 if self.has_fault("output-budget.default-limit") else CONTEXT
        )
        if self.has_fault("output-budget.fitted-limit") and len(prompt) + body.get("max_tokens", 0) > CONTEXT:
            raise HttpResponseError("max_tokens is too large")
        if self.has_fault("small window"):
            remaining_tokens = min(remaining_tokens, 500)
        expected = self.plan_output(body)
        self.inject_parser_faults(expected, body)
        is_truncated, tokens = False, 0

        def consume_tokens(text):
            nonlocal is_truncated, tokens
            words = re.findall(_WORDS, text)
            kept = words[: remaining_tokens - tokens]
            tokens, is_truncated = tokens + len(kept), is_truncated or len(kept) < len(words)
            return "".join(kept)

        reasoning, content, calls = consume_tokens(expected.reasoning), consume_tokens(expected.content), []
        for name, values in expected.calls:
            text = consume_tokens(json.dumps(values))
            if self.has_fault("bad-json.arguments") or (
                self.has_fault("bad-json.long-arguments") and len(text) > 9000
            ):
                text = text[:-1]
            if not is_truncated or (text and self.has_fault("hides the cut")):
                calls.append((name, text))
            elif self.has_fault("truncation.call") and text.count('"') == 7:
                calls.append((name, text + '"}'))
        finish = "tool_calls" if calls and not self.has_fault("tool-choice.finish-reason") else "stop"
        if is_truncated and not self.has_fault("hides the cut" if calls else "truncation.text"):
            finish = "length"
        cached = count_common_prefix(self.last_prompt, prompt)
        self.last_prompt = prompt
        self.generated_tokens += tokens
        return GeneratedOutput(reasoning, content, calls, finish, len(prompt), cached, tokens)

    def create_call_id(self):
        if self.has_fault("call-ids.unique"):
            return "call_0"
        return ("functions.run:" if self.has_fault("call-ids.format") else "call_") + uuid.uuid4().hex

    def build_usage(self, output):
        prompt = output.prompt_tokens - (output.cached_tokens - 1) * self.has_fault("usage.prompt-tokens")
        tokens = len(output.content.split()) if self.has_fault("usage.totals") else output.tokens
        usage = {"prompt_tokens": prompt, "completion_tokens": tokens, "total_tokens": prompt + tokens}
        return usage | {"prompt_tokens_details": {"cached_tokens": min(prompt, output.cached_tokens)}}

    def handle_chat(self, body):
        output = self.generate_output(body)
        if body.get("stream"):
            return self.iter_chunks(output)
        message = {"role": "assistant", "content": output.content or None, "reasoning": output.reasoning}
        if output.calls:
            message["tool_calls"] = [
                {
                    "id": self.create_call_id(),
                    "type": "function",
                    "function": {"name": name, "arguments": text},
                }
                for name, text in output.calls
            ]
        usage = None if self.has_fault("usage.whole") else self.build_usage(output)
        return {"choices": [{"message": message, "finish_reason": output.finish}], "usage": usage}

    def iter_chunks(self, output):
        def split_chunks(text, size=200):
            return [text[start : start + size] for start in range(0, len(text), size)]

        content = output.content.removesuffix("<") if self.has_fault("chunking.text") else output.content
        deltas = [{"reasoning": output.reasoning}, *({"content": chunk} for chunk in split_chunks(content))]
        if self.has_fault("delta-shape.channels") and content:
            deltas[:2] = [deltas[0] | deltas[1]]
        for index, (name, text) in enumerate(output.calls[: 1 if self.has_fault("chunking.calls") else None]):
            first = {
                "index": index,
                "id": self.create_call_id(),
                "type": "function",
                "function": {"name": name},
            }
            if self.has_fault("silent-stream.long-argument"):
                self.clock += 10
                deltas = [{"tool_calls": [first | {"function": {"name": name, "arguments": text}}]}]
                break
            extra = {"name": None} if self.has_fault("delta-shape.calls") else {}
            later = [
                {"index": index, "function": {"arguments": chunk} | extra} for chunk in split_chunks(text)
            ]
            deltas += [{"tool_calls": [part]} for part in (first, *later)]
        self.clock += 20 * self.has_fault("silent-stream.heartbeat")
        yield from ({"choices": [{"delta": delta}]} for delta in deltas)
        yield {"choices": [{"delta": {}, "finish_reason": output.finish}]}
        if not self.has_fault("usage.streamed"):
            yield {"choices": [], "usage": self.build_usage(output)}
        if not self.has_fault("delta-shape.framing"):
            yield "[DONE]"
