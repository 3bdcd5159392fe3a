"""A test client for a running server, and the minimal request body of each API."""

import asyncio
import socket
from dataclasses import dataclass

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from tests.protocol.helpers import parse_sse_data
from tests.support.fake_engines import WaitStep
from tests.support.scripted import ScriptedEngine
from tests.support.turns import make_chat_body, make_tool

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
BODIES = {CHAT: make_chat_body(), MESSAGES: make_chat_body(max_tokens=100_000), RESPONSES: {"input": "Go."}}
K2_CALL = "<|tool_calls_section_begin|><|tool_call_begin|>functions.run:0<|tool_call_argument_begin|>"
K2_END = "<|tool_call_end|><|tool_calls_section_end|>"
WAIT_FOREVER = WaitStep(3600)
RUN = make_tool("run", cmd="string")
TOOLS = {
    CHAT: RUN,
    MESSAGES: {"name": "run", "input_schema": RUN["function"]["parameters"]},
    RESPONSES: {"type": "function", **RUN["function"]},
}


def format_run_call(cmd):
    return f"<tool_call><function=run><parameter=cmd>{cmd}</parameter></function></tool_call>"


WITHOUT_THEN_WITH_CMD = (
    "Hm.</think><tool_call><function=run></function></tool_call>",
    f"Hm.</think>{format_run_call('ls')}",
)


def parse_chunks(stream):
    return [payload for payload in parse_sse_data(stream) if payload != "[DONE]"]


def join_content(stream, choice=0):
    entries = [entry for chunk in parse_chunks(stream) for entry in chunk.get("choices", ())]
    return "".join(entry["delta"].get("content") or "" for entry in entries if entry["index"] == choice)


def parse_samples(exposition, model=None):
    """Return sample values keyed by unprefixed name and labels, for `model` or summed over all models."""
    values = {}
    for family in text_string_to_metric_families(exposition):
        for sample in family.samples:
            labels = dict(sample.labels)
            if labels.get("client") == "":
                del labels["client"]
            if labels.pop("model", None) == model or model is None:
                key = (sample.name.removeprefix("turnwright_"), *labels.values())
                values[key] = values.get(key, 0) + sample.value
    return values


@dataclass
class ServerFixture:
    url: str
    client: aiohttp.ClientSession
    engine: ScriptedEngine

    async def post_request(self, path=CHAT, /, **fields):
        return await self.client.post(path, json=BODIES.get(path, {}) | fields)

    async def post_json(self, path=CHAT, /, **fields):
        return await (await self.post_request(path, **fields)).json()

    async def get_metrics(self, model=None):
        return parse_samples(await (await self.client.get("/metrics")).text(), model)

    async def send_raw_request(self, head, body=b""):
        """Send `head` and `body` as raw HTTP on a small-buffer socket. Return its reader and writer."""
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", int(self.url.rpartition(":")[2])))
        reader, writer = await asyncio.open_connection(sock=connection)
        length = f"Content-Length: {len(body)}\r\n" if body else ""
        writer.write(f"{head}\r\nHost: localhost\r\n{length}\r\n".encode(errors="surrogateescape") + body)
        return reader, writer
