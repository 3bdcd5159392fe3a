"""A client that sends streaming requests to a gateway and validates every response."""

import asyncio
import json
import time
from dataclasses import dataclass, field

import aiohttp

from benchmarks.cost.engine import MODEL


@dataclass
class StreamedResponse:
    """The raw chunks of a streaming response. They are parsed only after timing has stopped."""

    asked: float
    arrivals: list[float] = field(default_factory=list)
    chunks: list[bytes] = field(default_factory=list)

    def parse_choices(self):
        lines = b"".join(self.chunks).splitlines()
        events = [json.loads(line[5:]) for line in lines if line.startswith(b"data: {")]
        return [choice for event in events for choice in event["choices"]]

    def to_message(self):
        """Return the assistant message as a client would send it in history, with at most one tool call."""
        deltas = [choice.get("delta") or {} for choice in self.parse_choices()]
        calls = [call for delta in deltas for call in delta.get("tool_calls") or ()]
        reasoning = (delta.get("reasoning_content") or delta.get("reasoning") or "" for delta in deltas)
        message = {"role": "assistant", "content": _join_values(deltas, "content")}
        message["reasoning_content"] = "".join(reasoning)
        if calls:
            parts = [call.get("function") or {} for call in calls]
            function = {"name": _join_values(parts, "name"), "arguments": _join_values(parts, "arguments")}
            message["tool_calls"] = [
                {"id": _join_values(calls, "id"), "type": "function", "function": function}
            ]
        return message

    def check_output(self, content="", reasoning="", call=None):
        """Assert that the response has `content`, `reasoning` and `call`, a tool name and its arguments."""
        message = self.to_message()
        functions = [call["function"] for call in message.get("tool_calls", ())]
        calls = [(function["name"], json.loads(function["arguments"])) for function in functions]
        finishes = [choice["finish_reason"] for choice in self.parse_choices() if choice.get("finish_reason")]
        for actual, expected in (
            (message["content"], content),
            (message["reasoning_content"], reasoning),
            (calls, [call] if call else []),
            (finishes, ["tool_calls" if call else "stop"]),
        ):
            if actual != expected:
                raise AssertionError(f"Unexpected response: got {actual!r:.300}, expected {expected!r:.300}")

    def measure_latency(self, text):
        first = next(
            arrival
            for arrival, chunk in zip(self.arrivals, self.chunks, strict=True)
            if text.encode() in chunk
        )
        return first - self.asked


def _join_values(objects, key):
    return "".join(item.get(key) or "" for item in objects)


def encode_request_body(messages=({"role": "user", "content": "Go on."},), *, thinking=False, **fields):
    """Return the body of a streaming request, serialized as OpenAI's Python library does."""
    body = {"messages": messages, "model": MODEL, "stream": True, "stream_options": {"include_usage": True}}
    if not thinking:
        body["chat_template_kwargs"] = {"thinking": False}
    return json.dumps(body | fields, ensure_ascii=False, separators=(",", ":")).encode()


class BenchmarkClient:
    def __init__(self, session, engine):
        self._session = session
        self._engine = engine

    async def update_script(self, **fields):
        """Set the engine's `OutputScript` from `fields`, if any. Return statistics of its latest request."""
        async with self._session.put(f"{self._engine.url}/script", json=fields) as response:
            return await response.json()

    async def fetch_prompt_checksum(self):
        """Return a checksum of the last token ids of the latest prompt."""
        async with self._session.get(f"{self._engine.url}/prompt") as response:
            return await response.json()

    async def start_core(self, address):
        """Connect the engine to the vllm-rs frontend that is waiting for its core at `address`."""
        async with self._session.put(f"{self._engine.url}/core", json=address) as response:
            response.raise_for_status()

    async def send_request(self, gateway, body):
        streamed = StreamedResponse(time.perf_counter())
        url = f"{gateway.url}/v1/chat/completions"
        async with self._session.post(
            url, data=aiohttp.BytesPayload(body), headers=gateway.headers
        ) as response:
            response.raise_for_status()
            async for chunk in response.content.iter_any():
                streamed.arrivals.append(time.perf_counter())
                streamed.chunks.append(chunk)
        return streamed

    async def measure_cpu(self, gateway, body, streams=1):
        """Send `body` on `streams` concurrent streams. Return the responses and the gateway's CPU seconds."""
        before = gateway.get_cpu_seconds()
        responses = await asyncio.gather(*(self.send_request(gateway, body) for _ in range(streams)))
        await asyncio.sleep(0.05)  # include work done after the response is sent
        return responses, gateway.get_cpu_seconds() - before

    async def wait_until_ready(self, server, attempt):
        """Retry `attempt` until the starting `server` responds, for up to 300 seconds."""
        while True:
            try:
                return await attempt()
            except aiohttp.ClientError:
                server.check_alive()
                if time.perf_counter() - server.started > 300:
                    raise
                await asyncio.sleep(0.05)
