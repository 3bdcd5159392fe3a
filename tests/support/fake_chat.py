"""A loopback Chat Completions endpoint that returns scripted responses in order, repeating the last."""

import asyncio
import json
from dataclasses import dataclass, field

from aiohttp import web

USAGE = {"prompt_tokens": 100, "completion_tokens": 20}


@dataclass
class ScriptedCompletion:
    """A scripted completion. `calls` has `(name, arguments)` pairs, and `deltas` is sent verbatim."""

    content: str = ""
    reasoning: str = ""
    calls: tuple = ()
    deltas: object = ()
    finish: str | None = "auto"  # None sends neither a finish reason nor [DONE]
    usage: dict | None = field(default_factory=lambda: USAGE)
    reasoning_field: str = "reasoning_content"
    step: int = 3  # characters per delta

    @property
    def reason(self):
        return ("tool_calls" if self.calls else "stop") if self.finish == "auto" else self.finish

    def split_into_deltas(self, text):
        return [text[start : start + self.step] for start in range(0, len(text), self.step)]

    def iter_scripted_deltas(self):
        yield {"role": "assistant", "content": None}
        yield from (
            {self.reasoning_field: text_delta} for text_delta in self.split_into_deltas(self.reasoning)
        )
        yield from ({"content": text_delta} for text_delta in self.split_into_deltas(self.content))
        for index, (name, arguments) in enumerate(self.calls):
            yield {"tool_calls": [{"index": index, "id": f"c{index}", "function": {"name": name}}]}
            for text_delta in self.split_into_deltas(arguments):
                yield {"tool_calls": [{"index": index, "function": {"arguments": text_delta}}]}
        yield from self.deltas

    def build_completion_body(self):
        calls = [
            {"id": "c", "function": {"name": name, "arguments": arguments}} for name, arguments in self.calls
        ]
        message = {"content": self.content, self.reasoning_field: self.reasoning, "tool_calls": calls}
        return {"choices": [{"message": message, "finish_reason": self.reason}], "usage": self.usage}


@dataclass
class RawHttpResponse:
    """An HTTP response that is sent verbatim."""

    status: int
    body: object
    headers: dict = field(default_factory=dict)


@dataclass
class RecordedHttpRequest:
    path: str
    headers: object
    data: bytes

    @property
    def body(self):
        return json.loads(self.data)


class FakeChatEndpoint:
    """A fake chat endpoint.

    A response may be a function of the request body, and a numeric delta is a delay in seconds.
    """

    def __init__(self, *replies, models=("small", "large"), api_key=None, prefix="/v1", port=0):
        self.replies, self.models, self.port = (
            list(replies) or [ScriptedCompletion("Hello")],
            list(models),
            port,
        )
        self.recorded_requests = []
        self.disconnect_count = 0
        self._api_key, self._prefix = api_key, prefix

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    async def __aenter__(self):
        app = web.Application(client_max_size=1 << 30)
        app.router.add_route("*", "/{path:.*}", self._handle_request)
        self._runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()
        self.port = self._runner.addresses[0][1]
        return self

    async def __aexit__(self, *_):
        await self.stop()

    async def stop(self):
        await self._runner.cleanup()

    async def _handle_request(self, request):
        if self._api_key and request.headers.get("Authorization") != f"Bearer {self._api_key}":
            return web.json_response({"error": {"message": "Incorrect API key."}}, status=401)
        if request.path == f"{self._prefix}/models":
            return web.json_response({"data": [{"id": name, "owned_by": "library"} for name in self.models]})
        if not request.path.startswith(self._prefix):
            return web.Response(status=404, text="404 page not found")
        if request.method == "GET" and not request.query:
            return web.Response(status=404, text="404 page not found")
        recorded = RecordedHttpRequest(request.path_qs, request.headers, await request.read())
        self.recorded_requests.append(recorded)
        scripted = self.replies.pop(0) if len(self.replies) > 1 else self.replies[0]
        scripted = scripted(recorded.body) if callable(scripted) else scripted
        if isinstance(scripted, RawHttpResponse):
            body = scripted.body if isinstance(scripted.body, bytes) else json.dumps(scripted.body).encode()
            headers = {"Content-Type": "application/json"} | scripted.headers
            return web.Response(status=scripted.status, body=body, headers=headers)
        if not recorded.body.get("stream"):
            return web.json_response(scripted.build_completion_body())
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        try:
            await self._stream_response(response, scripted)
        except ConnectionError, asyncio.CancelledError:
            self.disconnect_count += 1
        return response

    async def _stream_response(self, response, scripted):
        async def send_chunk(chunk):
            await response.write(f"data: {json.dumps(chunk)}\n\n".encode())
            await asyncio.sleep(0)

        for delta in scripted.iter_scripted_deltas():
            if isinstance(delta, dict):
                await send_chunk(
                    delta
                    if delta.keys() & {"error", "choices"}
                    else {"choices": [{"index": 0, "delta": delta}]}
                )
            else:
                await asyncio.sleep(delta)
        if scripted.finish is not None:
            await send_chunk({"choices": [{"index": 0, "delta": {}, "finish_reason": scripted.reason}]})
            await send_chunk({"choices": [], "usage": scripted.usage})
            await response.write(b"data: [DONE]\n\n")
