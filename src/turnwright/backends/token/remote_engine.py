"""An `Engine` over HTTP, which sends an attempt only while the engine's model identity is verified."""

import asyncio
from collections.abc import Awaitable, Coroutine

from msgspec.structs import replace

from turnwright.backends.http.transport import ConnectionPool
from turnwright.backends.token.identity import ModelIdentityChecker
from turnwright.backends.token.probes import send_probe
from turnwright.backends.token.remote import AttemptStream, EngineRequest
from turnwright.types.errors import EngineError
from turnwright.types.generation import (
    EngineCapabilities,
    GenerationHandle,
    GenerationRequest,
    TokenCallbacks,
)


class RemoteEngine:
    def __init__(self, pool: ConnectionPool, checks: ModelIdentityChecker, model: str) -> None:
        self.pool = pool
        self.checks = checks
        self.model = model
        self._background_tasks: set[asyncio.Task[None]] = set()

    @property
    def capabilities(self) -> EngineCapabilities:
        return self.checks.api.capabilities

    def start(self, request: GenerationRequest, receiver: TokenCallbacks) -> GenerationHandle:
        stream = AttemptStream(self.pool, request, receiver, self.checks.invalidate)
        if self.checks.is_trusted():
            self._send_request(stream, request)
        else:
            self._start_background_task(self._send_after_identity_check(stream, request))
        return stream

    async def check_ready(self) -> bool:
        try:
            await self.checks.wait_until_verified()
        except EngineError:
            return False
        for path in (*self.checks.api.ready_paths, "/v1/models"):
            status = (await send_probe(self.pool, path, timeout_seconds=5)).status
            # A gateway may hide a route with 404, deny it with 403, or redirect it to a login page.
            if not 300 <= status < 500:
                if status != 200:
                    self.checks.invalidate()
                return status == 200
        self.checks.invalidate()
        return False

    async def close(self) -> None:
        await self.checks.close()
        self.pool.close()

    def _start_background_task(self, coroutine: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(coroutine)
        self._background_tasks.add(task)
        task.add_done_callback(self._background_tasks.discard)

    async def _send_deferred_request(
        self, stream: AttemptStream, engine_request: Awaitable[EngineRequest]
    ) -> None:
        try:
            ready = await engine_request
        except EngineError as error:
            return stream.fail(error)
        if not stream.cancelled:
            stream.send(ready)

    async def _send_after_identity_check(self, stream: AttemptStream, request: GenerationRequest) -> None:
        try:
            await self.checks.wait_until_verified()
        except EngineError as error:
            return stream.fail(error)
        if not stream.cancelled:
            self._send_request(stream, request)

    def _send_request(self, stream: AttemptStream, request: GenerationRequest) -> None:
        try:
            self._check_images(request)
            adapters = self.checks.adapters
            if request.adapter is not None and request.adapter not in adapters.named:
                raise EngineError("rejected", f"The engine no longer has the adapter {request.adapter!r}.")
            if adapters.named:
                request = replace(request, adapter=adapters.named.get(request.adapter or "", adapters.base))
            engine_request = self.checks.api.build_request(request)
            if isinstance(engine_request, EngineRequest):
                stream.send(engine_request)
            else:
                self._start_background_task(self._send_deferred_request(stream, engine_request))
        except EngineError as error:
            asyncio.get_running_loop().call_soon(stream.fail, error)

    def _check_images(self, request: GenerationRequest) -> None:
        if request.images and not self.capabilities.images:
            raise EngineError("rejected", f"This {self.capabilities.kind} engine does not support images.")
        # An engine would fetch any other URL, or open it as a file on its own disk.
        if not all(image.url.startswith("data:") for image in request.images):
            raise EngineError(
                "rejected", "Image URLs must be converted to data: URLs before they are sent to the engine."
            )
