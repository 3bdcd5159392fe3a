"""Request bodies: size limits, decompression, memory accounting and processing in thread pools."""

import asyncio
import io
import sys
import time
import zlib
from collections.abc import Callable
from compression import zstd
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import msgspec
from aiohttp import StreamReader, web
from aiohttp.http import HttpProcessingError

from turnwright.protocol.body import decode_body
from turnwright.server.context import REQUEST_CONTEXT
from turnwright.server.options import ServerOptions
from turnwright.server.responses import HttpError
from turnwright.types.errors import RequestError
from turnwright.types.request import JsonObject

_ENCODINGS = ("identity", "gzip", "x-gzip", "deflate", "zstd")
# Below this size, processing takes about 1 ms, and a thread switch would add 20%.
_INLINE_BYTES = 16 * 2**10
_SMALL_BYTES = 256 * 2**10
_MEDIUM_BYTES = 8 * 2**20  # a million tokens of text fit
_LARGE_BODY_DELAY = 0.02
# Each size class has its own thread pool, so that a body never queues behind far larger ones. The thread
# count also limits the memory that concurrent decoding allocates.
_POOLS = {
    _SMALL_BYTES: ThreadPoolExecutor(2, thread_name_prefix="turnwright-small"),
    _MEDIUM_BYTES: ThreadPoolExecutor(2, thread_name_prefix="turnwright-medium"),
    sys.maxsize: ThreadPoolExecutor(1, thread_name_prefix="turnwright-large"),
}


async def run_in_thread[Result](function: Callable[[], Result], size_bytes: int = _MEDIUM_BYTES) -> Result:
    """Run `function` in the thread pool for `size_bytes`, the size of its input, and return its result."""
    pool = next(pool for pool_max_bytes, pool in _POOLS.items() if size_bytes <= pool_max_bytes)
    if size_bytes > _MEDIUM_BYTES:
        function = partial(_run_after_delay, function)
    return await asyncio.get_running_loop().run_in_executor(pool, function)


def _run_after_delay[Result](function: Callable[[], Result]) -> Result:
    """Sleep for `_LARGE_BODY_DELAY`, and then return the result of `function`.

    Decoding a body holds the GIL throughout, so the delay lets other requests finish between two large
    bodies.
    """
    time.sleep(_LARGE_BODY_DELAY)
    return function()


async def _run_inline_or_in_thread[Result](function: Callable[[], Result], size_bytes: int) -> Result:
    return function() if size_bytes <= _INLINE_BYTES else await run_in_thread(function, size_bytes)


class BodyMemoryBudget:
    """Limit on the total size of the request bodies in one worker's memory.

    A body may reserve half of the free bytes, so that large bodies never exclude smaller ones. With 400 of
    512 MiB reserved, a body of 50 MiB is accepted and one of 60 MiB is rejected. Bytes are reserved as they
    arrive, so a slow upload reserves only what it has sent. Reserving never blocks, so it cannot deadlock.
    """

    def __init__(self, options: ServerOptions) -> None:
        # The largest body must fit beside a few others.
        self._free_bytes = max(options.max_body_memory_bytes, 4 * options.max_body_bytes)
        self._reserved_bytes: dict[RequestBody, int] = {}

    def reserve_bytes(self, body: RequestBody, size_bytes: int) -> None:
        """Set the reservation of `body` to `size_bytes`, or raise a 429 if too few bytes are free.

        Bodies of up to `_INLINE_BYTES` are limited only by the request count.
        """
        if size_bytes <= _INLINE_BYTES:
            return
        self.release(body)
        if 2 * size_bytes > self._free_bytes and self._reserved_bytes:
            message = "Too many large requests are in progress (--max-body-memory). Please try again in 1s."
            raise HttpError(429, "rate_limit_exceeded", message)
        self._reserved_bytes[body] = size_bytes
        self._free_bytes -= size_bytes

    def release(self, body: RequestBody) -> None:
        self._free_bytes += self._reserved_bytes.pop(body, 0)


BODY_BUDGET = web.AppKey("body_budget", BodyMemoryBudget)


class RequestBody:
    """A decompressed request body, which counts against the budget until `discard_bytes` or `release`."""

    def __init__(self, budget: BodyMemoryBudget) -> None:
        self._budget = budget
        self._data = b""
        self._size_bytes = 0

    def get_bytes(self) -> bytes:
        return self._data

    def decode_json(self) -> JsonObject:
        return decode_body(self._data)

    async def run_by_size[Result](self, function: Callable[[], Result]) -> Result:
        """Return the result of `function`, run inline if this body is small and otherwise in a thread."""
        return await _run_inline_or_in_thread(function, self._size_bytes)

    async def run_in_thread[Result](self, function: Callable[[], Result]) -> Result:
        """Return the result of `function`, run in a thread even if this body is small."""
        return await run_in_thread(function, self._size_bytes)

    def reserve_extra_bytes(self, size_bytes: int) -> None:
        """Add `size_bytes` of text from the store to this body's size, for its pool and reservation."""
        self._resize_reservation(self._size_bytes + size_bytes)

    async def replace_fields(self, fields: JsonObject) -> None:
        """Replace this body's bytes with `fields`, encoded as JSON."""
        self._set_bytes(await run_in_thread(partial(msgspec.json.encode, fields)))

    def discard_bytes(self) -> None:
        """Free the body's bytes and its reservation, since generation can continue for an hour."""
        self._data = b""
        self.release()

    def release(self) -> None:
        self._budget.release(self)

    async def read(self, stream: StreamReader, max_bytes: int) -> None:
        # Each chunk is copied once, while it is in the CPU cache. `getvalue` does not copy.
        with io.BytesIO() as buffer:
            while not stream.at_eof():
                chunk, _ = await stream.readchunk()
                size_bytes = self._size_bytes + len(chunk)
                if size_bytes > max_bytes:
                    raise _build_too_large_error(max_bytes)
                self._resize_reservation(size_bytes)
                buffer.write(chunk)
            self._data = buffer.getvalue()

    async def decompress(self, encoding: str, max_bytes: int) -> None:
        """Decompress the body as `encoding`, or raise a 413 if the result exceeds `max_bytes`.

        The result's size is unknown, so each size class is tried in order, in its own thread pool.
        """
        for pool_max_bytes in (_INLINE_BYTES, *_POOLS):
            limit = min(pool_max_bytes, max_bytes)
            if len(self._data) <= limit:
                data = await _run_inline_or_in_thread(
                    partial(_decompress_bytes, self._data, encoding, limit), limit
                )
                if data is not None:
                    return self._set_bytes(data)
            if limit == max_bytes:
                raise _build_too_large_error(max_bytes)

    def _set_bytes(self, data: bytes) -> None:
        self._resize_reservation(len(data))
        self._data = data

    def _resize_reservation(self, size_bytes: int) -> None:
        self._budget.reserve_bytes(self, size_bytes)
        self._size_bytes = size_bytes


async def receive_body(request: web.Request, options: ServerOptions) -> RequestBody:
    encoding = request.headers.get("Content-Encoding", "").strip().lower() or "identity"
    if encoding not in _ENCODINGS:
        raise HttpError(
            415, "unsupported_encoding", "Content-Encoding must be gzip, deflate or zstd, or absent."
        )
    if (request.content_length or 0) > options.max_body_bytes:
        raise _build_too_large_error(options.max_body_bytes)
    body = RequestBody(request.app[BODY_BUDGET])
    request[REQUEST_CONTEXT].release_body = body.release
    try:
        async with asyncio.timeout(None if request.content.is_eof() else options.client_timeout):
            await body.read(request.content, options.max_body_bytes)
    except TimeoutError:
        message = (
            f"Reading the request body timed out after {options.client_timeout:g} s. Check Content-Length."
        )
        raise HttpError(408, "request_timeout", message) from None
    except web.RequestPayloadError, HttpProcessingError:
        raise RequestError(
            "The request body's chunked encoding is malformed. Check Transfer-Encoding."
        ) from None
    if encoding != "identity":
        await body.decompress(encoding, options.max_body_bytes)
    return body


def _decompress_bytes(compressed: bytes, encoding: str, max_bytes: int) -> bytes | None:
    """Return `compressed` decoded as `encoding`, or None as soon as the result exceeds `max_bytes`."""
    # Adding 32 to the window size makes zlib accept both gzip and zlib headers.
    decompressor = zstd.ZstdDecompressor() if encoding == "zstd" else zlib.decompressobj(32 + zlib.MAX_WBITS)
    malformed_message = f"The request body is not one complete {encoding} stream. Check Content-Encoding."
    try:
        data = decompressor.decompress(compressed, max_bytes + 1)
    except zlib.error, zstd.ZstdError:
        raise RequestError(malformed_message) from None
    if len(data) > max_bytes:
        return None
    if not decompressor.eof or decompressor.unused_data:
        raise RequestError(malformed_message)
    return data


def _build_too_large_error(max_bytes: int) -> HttpError:
    message = f"The request body exceeds {max_bytes} bytes. Send a smaller body, or raise --max-body-size."
    return HttpError(413, "request_too_large", message)
