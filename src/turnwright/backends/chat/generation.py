"""Sends one attempt's request to a chat endpoint, and passes the response to the turn's runner."""

import asyncio
from collections.abc import AsyncIterator

import aiohttp

from turnwright.backends.chat.call_records import CallRecords
from turnwright.backends.chat.chat_endpoint import (
    ChatEndpoint,
    describe_client_error,
    is_tool_call_parse_error,
)
from turnwright.backends.chat.request_builder import ChatRequestBuilder, UpstreamBody
from turnwright.backends.chat.response_reader import ChatCompletionReader
from turnwright.backends.http.errors import UpstreamHttpError
from turnwright.backends.runner import TurnRunner
from turnwright.turn.chat.attempt import ChatAttempt, StreamEndReason
from turnwright.types.events import ChatDelta, TurnFailure

_MAX_ERROR_BYTES = 1 << 20
_UPLOAD_SLICE_BYTES = 1 << 17


class ChatGeneration:
    """The `GenerationHandle` of a chat-mode attempt. It starts a task that calls `runner`."""

    def __init__(
        self,
        endpoint: ChatEndpoint,
        request_builder: ChatRequestBuilder,
        call_records: CallRecords,
        headers: dict[str, str],
        attempt: ChatAttempt,
        runner: TurnRunner[ChatAttempt],
    ) -> None:
        self._endpoint, self._request_builder, self._headers = endpoint, request_builder, headers
        self._call_records, self._attempt, self._runner = call_records, attempt, runner
        self._reader: ChatCompletionReader | None = None
        self._retry_after: str | None = None
        self._unpaused = asyncio.Event()
        self._unpaused.set()
        self._task = asyncio.create_task(self._run_request())

    def cancel(self) -> None:
        """Close the request, and record what its response showed about the endpoint's capabilities.

        The runner calls this after every attempt, before the next request is built.
        """
        self._task.cancel()
        capabilities = self._request_builder.capabilities
        if self._reader:
            capabilities.record_reasoning_fields(self._reader.reasoning_fields)
            self._call_records.save_response(
                self._attempt.sent_calls, self._reader.call_records, self._reader.reasoning_details
            )
        if self._attempt.started_in_reasoning is not None:
            capabilities.begins_in_thinking = self._attempt.started_in_reasoning

    def pause(self) -> None:
        self._unpaused.clear()

    def unpause(self) -> None:
        self._unpaused.set()

    async def _run_request(self) -> None:
        try:
            outcome = await self._send_until_accepted()
        except Exception as error:
            return self._runner.on_exception(error)
        if isinstance(outcome, TurnFailure):
            self._runner.on_failure(outcome)
        else:
            self._runner.on_finish(outcome)

    async def _send_until_accepted(self) -> StreamEndReason | TurnFailure | None:
        """Send the request, and repeat it while an adaptation applies to the endpoint's error."""
        while True:
            body = self._request_builder.build_body(self._attempt.request)
            try:
                return await self._check_context_length(body) or await self._send_request(body)
            except UpstreamHttpError as error:
                if is_tool_call_parse_error(error):
                    return "unparsed"
                if self._runner.has_tokens or not self._request_builder.adapt_to_error(body, error):
                    return self._endpoint.build_failure(error, self._retry_after)
            except (aiohttp.ClientError, TimeoutError) as error:
                message = f"The request to the endpoint failed: {describe_client_error(error)}."
                return TurnFailure("engine_unavailable", message)
            self._retry_after = None
            self._runner.restart_timeout()

    async def _check_context_length(self, body: UpstreamBody) -> TurnFailure | None:
        """Return an overflow failure if the endpoint would silently truncate the prompt of `body`."""
        guard, shared = self._endpoint.context_guard, body.shared
        if not guard.is_enabled:
            return None
        async with shared.overflow_lock:
            if shared.exceeded_length is None:
                shared.exceeded_length = await guard.find_exceeded_length(shared.fields, shared.data) or 0
        if not shared.exceeded_length:
            return None
        message = (
            f"This model's maximum context length is {shared.exceeded_length} tokens, and the prompt exceeds "
            "it. Shorten the messages, or start Ollama with a larger OLLAMA_CONTEXT_LENGTH."
        )
        return TurnFailure("context_length_exceeded", message)

    async def _send_request(self, body: UpstreamBody) -> StreamEndReason | None:
        """Send the request once, and return how its response ended, or None if the attempt stopped reading.

        An unread response closes its connection, which makes the endpoint stop generating.
        """
        size_bytes = sum(map(len, body.chunks))
        data = b"".join(body.chunks) if size_bytes <= _UPLOAD_SLICE_BYTES else _iter_slices(body)
        headers = self._headers | {"Content-Length": str(size_bytes)}
        async with self._endpoint.client.send("POST", "/chat/completions", data, headers, None) as response:
            if response.status != 200:
                self._retry_after = response.headers.get("Retry-After")
                raise UpstreamHttpError.from_response_body(await _read_error_body(response), response.status)
            for fault in body.shared.faults:
                self._attempt.report_fault(fault)
            self._reader = reader = ChatCompletionReader(streamed=response.content_type != "application/json")
            await self._read_response(response.content, reader, body.max_tokens)
        self._request_builder.record_success(body)
        return "ended" if reader.ended else "broke off" if self._attempt.wants_tokens else None

    async def _read_response(
        self, body: aiohttp.StreamReader, reader: ChatCompletionReader, max_tokens: int | None
    ) -> None:
        """Pass the deltas that `reader` parses from `body` to the runner until the attempt is complete, or
        the response or its connection ends.
        """
        attempt, runner = self._attempt, self._runner
        is_limit_reduced = max_tokens != attempt.request.request.max_tokens
        while attempt.wants_tokens and not reader.done:
            if not self._unpaused.is_set():
                await self._unpaused.wait()
            try:
                data = await body.readany()
            except aiohttp.ClientError:
                return
            for delta in reader.feed(data) if data else reader.close():
                runner.on_delta(delta)
                # The attempt does not know a limit that was reduced for the endpoint.
                if is_limit_reduced and delta.usage and delta.usage.completion_tokens == max_tokens:
                    runner.on_delta(ChatDelta(finish_reason="length"))
            if not data:
                return
            # Some endpoints send a finish reason after each tool call, so this can change in both directions.
            if reader.ended != attempt.has_response_ended:
                attempt.has_response_ended = reader.ended
                runner.restart_timeout()


async def _iter_slices(body: UpstreamBody) -> AsyncIterator[bytes]:
    """Yield `body` in slices, so that the socket's buffer never holds a copy of all of it."""
    for chunk in body.chunks:
        for start in range(0, len(chunk), _UPLOAD_SLICE_BYTES):
            yield bytes(chunk[start : start + _UPLOAD_SLICE_BYTES])


async def _read_error_body(response: aiohttp.ClientResponse) -> bytes:
    try:
        return await response.content.readexactly(_MAX_ERROR_BYTES)
    except asyncio.IncompleteReadError as error:
        return error.partial
