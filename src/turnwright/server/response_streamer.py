"""Runs a request's turns and sends their events as a streaming or non-streaming response.

SSE events are written inside the engine's callback. The handler's task wakes only to open the stream, to send
a heartbeat, to wait for a slow client, and at the end.

The end of a response is buffered until it is stored, since the client's next request may reach another
worker.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import partial

from aiohttp import web
from msgspec.structs import replace

from turnwright.backends.backend import PreparedChoice
from turnwright.backends.runner import TurnRunner
from turnwright.protocol.api import HttpResponse, ResponseWriter
from turnwright.protocol.content_blocks import collect_finishes, find_api_error, remove_discarded_text
from turnwright.server.options import ServerOptions
from turnwright.server.responses import to_web_response
from turnwright.server.sse_writer import SseWriter
from turnwright.server.store_writer import StoreWriter
from turnwright.types.events import Event, Finish

# A stream's headers wait this long for the first event, so that an unavailable or overloaded engine produces
# a retryable status instead of an error inside a 200.
_FIRST_EVENT_TIMEOUT = 2.0


class ResponseStreamer:
    __slots__ = (
        "_buffered_events",
        "_final_bytes",
        "_is_paused",
        "_on_finish",
        "_options",
        "_runner_error",
        "_runners",
        "_sse_writer",
        "_store_writer",
        "_unfinished_count",
        "_wakes_on_events",
        "_wakeup_event",
        "_writer",
    )  # fmt: skip

    def __init__(
        self,
        writer: ResponseWriter,
        options: ServerOptions,
        on_finish: Callable[[int, Finish, float | None], None],
        store_writer: StoreWriter | None,
    ) -> None:
        """Set `on_finish`, which receives each choice's index, `Finish` and time to first token."""
        self._writer = writer
        self._options = options
        self._on_finish = on_finish
        self._store_writer = store_writer
        self._final_bytes = b""  # buffered until the store write completes
        self._runners: list[TurnRunner] = []
        self._buffered_events: list[list[Event]] = []  # each choice's events, until the stream opens
        self._unfinished_count = 0
        self._sse_writer: SseWriter | None = None
        self._wakes_on_events = False
        self._is_paused = False
        self._runner_error: BaseException | None = None
        self._wakeup_event = asyncio.Event()

    def start_choices(self, choices: Sequence[PreparedChoice]) -> None:
        self._buffered_events = [[] for _ in choices]
        self._unfinished_count = len(choices)
        for index, choice in enumerate(choices):
            runner = choice.start(partial(self._on_events, index))
            runner.finished.add_done_callback(self._on_runner_done)
            self._runners.append(runner)

    def cancel_choices(self) -> None:
        for runner in self._runners:
            runner.cancel()
        # Break the reference cycle with the runners, which would keep their prompts until a full collection.
        self._runners = []

    async def send_response(self) -> web.StreamResponse:
        """Wait for all choices to finish, and return the non-streaming response."""
        while self._unfinished_count:
            await self._wait_for_wakeup(None)
        http_response = self._writer.build_response([*map(remove_discarded_text, self._buffered_events)])
        return self._build_response(replace(http_response, body=await self._save_records(http_response.body)))

    async def stream_response(self, request: web.Request) -> web.StreamResponse:
        """Stream the choices' events to `request`. If all fail before any output, return an error status."""
        self._wakes_on_events = True
        deadline = time.monotonic() + min(_FIRST_EVENT_TIMEOUT, self._options.heartbeat_interval)
        while (
            self._unfinished_count and not self._has_output() and (timeout := deadline - time.monotonic()) > 0
        ):
            await self._wait_for_wakeup(timeout)
        if not (self._unfinished_count or self._has_output()) and find_api_error(
            collect_finishes(self._buffered_events)
        ):
            return self._build_response(self._writer.build_response(self._buffered_events))

        sse_writer = SseWriter(request, self._writer.abort)
        frames = self._writer.start() + b"".join(
            self._writer.encode_events(*buffered) for buffered in enumerate(self._buffered_events)
        )
        if self._store_writer and self._writer.ended:
            frames, self._final_bytes = b"", frames
        await sse_writer.open(frames)
        self._sse_writer, self._buffered_events = sse_writer, []
        await self._stream_until_finished(sse_writer)
        try:
            self._final_bytes = await self._save_records(self._final_bytes)
        finally:
            # Also if a shutdown cancels the write: the writer has ended, and will emit no error event.
            sse_writer.write(self._final_bytes)
        return sse_writer.response

    def _has_output(self) -> bool:
        """Return whether any choice has a buffered event other than its failure."""
        return any(
            not (type(event) is Finish and event.failure)
            for buffered in self._buffered_events
            for event in buffered
        )

    async def _save_records(self, final_bytes: bytes) -> bytes:
        return await self._store_writer.save_records(final_bytes) if self._store_writer else final_bytes

    def _build_response(self, http_response: HttpResponse) -> web.StreamResponse:
        response = to_web_response(http_response)
        for finish in collect_finishes(self._buffered_events).values():
            if response.status == 200 or not (failure := finish.failure):
                continue
            if failure.retry_after:
                response.headers["Retry-After"] = failure.retry_after
            if failure.code == "engine_error" and response.status == 502:
                # Both vendors' SDKs retry any 502, and the engine would reject the request again.
                response.headers["x-should-retry"] = "false"
        return response

    async def _stream_until_finished(self, sse_writer: SseWriter) -> None:
        """Send heartbeats and apply backpressure for a slow client, until all choices have finished."""
        heartbeat_interval = self._options.heartbeat_interval
        while self._unfinished_count:
            if self._is_paused:
                await sse_writer.drain()
                self._is_paused = False
                for runner in self._runners:
                    runner.unpause()
                continue
            if sse_writer.idle_seconds >= heartbeat_interval:
                sse_writer.write(self._writer.encode_heartbeat())
            # Wait at least one tick of the loop's clock, or an early timer would cause a busy loop.
            await self._wait_for_wakeup(max(heartbeat_interval - sse_writer.idle_seconds, 0.002))

    async def _wait_for_wakeup(self, timeout: float | None) -> None:
        """Wait up to `timeout` seconds for `_wakeup_event`. Raise the exception of a crashed runner."""
        timer = (
            None
            if timeout is None
            else asyncio.get_running_loop().call_later(timeout, self._wakeup_event.set)
        )
        try:
            await self._wakeup_event.wait()
        finally:
            if timer:
                timer.cancel()
        self._wakeup_event.clear()
        if self._runner_error:
            raise self._runner_error

    def _on_events(self, choice: int, events: list[Event]) -> None:
        """Write or buffer the `events` of `choice`. This runs for every token of every stream."""
        if not events:
            return
        if store_writer := self._store_writer:
            store_writer.record_events(choice, events)
        if sse_writer := self._sse_writer:
            frames = self._writer.encode_events(choice, events)
            if store_writer and self._writer.ended:
                self._final_bytes += frames
            elif not (sse_writer.write(frames) or self._is_paused):
                self._pause_runners()
        else:
            self._buffered_events[choice] += events
            if self._wakes_on_events:
                self._wakeup_event.set()
        if type(last := events[-1]) is Finish:
            self._unfinished_count -= 1
            self._on_finish(choice, last, self._runners[choice].first_token_seconds)
            self._wakeup_event.set()

    def _pause_runners(self) -> None:
        self._is_paused = True
        for runner in self._runners:
            runner.pause()
        self._wakeup_event.set()

    def _on_runner_done(self, finished: asyncio.Future[None]) -> None:
        if not finished.cancelled() and finished.exception():
            self._runner_error = finished.exception()
            self._wakeup_event.set()
