"""Loopback HTTP fakes of each engine, including its quirks, which generate scripted output.

    with FakeEngine("vllm", vocabulary, lambda request: ["Hello", WaitStep(0.1), " there"]) as fake:
        engine = await connect_engine(fake.spec, checkpoint)

A script returns steps: text, a token id, or one of the classes below. After the last step, the fake
sends the stop id. It runs on its own thread, so it can serve any event loop or a subprocess.
"""

import asyncio
import json
import threading
from dataclasses import dataclass

from aiohttp import web

from tests.support.fake_formats import FORMATS, RecordedEngineRequest

KINDS = tuple(FORMATS)


@dataclass
class WaitStep:
    """A script step that delays the stream by `seconds`."""

    seconds: float


@dataclass
class ErrorStep:
    """A script step that sends an HTTP error if it is the first step, and otherwise an error event."""

    status: int
    message: str
    headers: dict | None = None


@dataclass
class RawBytesStep:
    """A script step that writes `data` to the stream verbatim."""

    data: bytes


@dataclass
class DisconnectStep:
    """A script step that closes the connection."""


@dataclass
class AbortStep:
    """A script step that ends the stream as the engine does for an aborted request."""


def tokenize_steps(steps, vocabulary):
    for step in [steps] if isinstance(steps, str) else steps:
        yield from vocabulary.encode_output(vocabulary.split(step)) if isinstance(step, str) else [step]


class FakeEngine:
    def __init__(
        self, kind, vocabulary, script, *, context=32768, api_key=None, prefix="", bare=False, tls=None
    ):
        """Create a fake of the engine `kind`. `bare` disables optional routes. `script` is mutable."""
        self.format = FORMATS[kind](vocabulary, context)
        self.script = script
        self.recorded_requests: list[RecordedEngineRequest] = []
        self.running = 0
        self.disconnect_count = 0  # responses whose client disconnected before the end
        self.port = 0
        self._vocabulary = vocabulary
        self._api_key = api_key
        self._prefix = prefix
        self._bare = bare
        self._tls = tls
        self._runner = None

    @property
    def url(self):
        return f"http{'s' if self._tls else ''}://127.0.0.1:{self.port}{self._prefix}"

    @property
    def spec(self):
        return f"{self.format.kind}={self.url}"

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.start()
        return self

    def __exit__(self, *exception):
        self.kill()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def start(self):
        """Start listening. After `kill`, the same port is reused."""
        asyncio.run_coroutine_threadsafe(self._start_server(), self._loop).result()

    def kill(self):
        """Abort every connection and stop listening."""
        asyncio.run_coroutine_threadsafe(self._kill_server(), self._loop).result()

    async def _start_server(self):
        app = web.Application(client_max_size=1 << 30)
        app.router.add_route("*", self._prefix + "/{path:.*}", self._handle_request)
        self._runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
        await self._runner.setup()
        site = web.TCPSite(self._runner, "127.0.0.1", self.port, ssl_context=self._tls, backlog=2048)
        await site.start()
        self.port = self._runner.addresses[0][1]

    async def _kill_server(self):
        if runner := self._runner:
            self._runner = None
            for site in runner.sites:
                await site.stop()
            for connection in runner.server.connections:
                if connection.transport:
                    connection.transport.abort()
            await runner.cleanup()

    async def _handle_request(self, request):
        path = "/" + request.match_info["path"]
        is_public = path == "/health"
        if (
            self._api_key
            and not is_public
            and request.headers.get("Authorization") != f"Bearer {self._api_key}"
        ):
            return web.json_response({"error": "Unauthorized"}, status=401)
        body = await request.json() if request.method == "POST" else None
        if path == self.format.path:
            return await self._handle_generation(request, body) if body else web.Response(status=400)
        if path in self.format.disabled_paths:
            return web.json_response(
                self.format.build_error_payload(403, "Scale-out endpoints are disabled."), status=403
            )
        route_response = (
            self.format.build_route_response(path, body) if not self._bare or path == "/health" else None
        )
        if route_response is None:
            return web.json_response({"detail": "Not Found"}, status=404)
        return (
            route_response if isinstance(route_response, web.Response) else web.json_response(route_response)
        )

    async def _handle_generation(self, request, body):
        recorded = self.format.parse_generation_body(body)
        recorded.headers, recorded.peer = request.headers, request.transport.get_extra_info("peername")
        self.recorded_requests.append(recorded)
        rejection = self.format.find_rejection_message(recorded)
        steps = self._iter_steps(
            recorded, [ErrorStep(400, rejection)] if rejection else self.script(recorded)
        )
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        self.running += 1
        try:
            return await self._stream_response(request, response, recorded, steps)
        except ConnectionError:
            self.disconnect_count += 1
            return response
        except asyncio.CancelledError:
            self.disconnect_count += 1
            raise
        finally:
            self.running -= 1

    def _iter_steps(self, recorded, steps):
        yield from tokenize_steps(steps, self._vocabulary)
        yield self.format.get_final_token_id(recorded)

    async def _stream_response(self, request, response, recorded, steps):
        async def write_events(events):
            await response.prepare(request)
            lines = [event if isinstance(event, str) else json.dumps(event) for event in events]
            await response.write("".join(f"data: {line}\n\n" for line in lines).encode())

        output_ids = []
        for step in steps:
            match step:
                case int():
                    output_ids.append(step)
                    reason = self.format.compute_finish_reason(recorded, output_ids)
                    await write_events(self.format.iter_token_events(recorded, output_ids, reason))
                    if reason:
                        break
                case WaitStep():
                    await asyncio.sleep(step.seconds)
                case RawBytesStep():
                    await response.prepare(request)
                    await response.write(step.data)
                case ErrorStep() if not response.prepared:
                    return web.json_response(
                        self.format.build_error_payload(step.status, step.message),
                        status=step.status,
                        headers=step.headers,
                    )
                case ErrorStep():
                    await write_events([self.format.build_error_payload(step.status, step.message), "[DONE]"])
                    break
                case AbortStep():
                    await write_events(self.format.build_abort_events(recorded, output_ids))
                    break
                case DisconnectStep():
                    request.transport.close()
                    break
        return response
