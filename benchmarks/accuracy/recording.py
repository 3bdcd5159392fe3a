"""A disk cache of engine generations, keyed by the exact request.

Arms that send the same request read the same tokens at any temperature. An interrupted or repeated run sends
only uncached requests to the engine.
"""

import asyncio
import hashlib
import json
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

from turnwright.types.errors import EngineError
from turnwright.types.generation import Engine, EngineFinish, GenerationRequest, TokenCallbacks, TokenLogprob


class ResponseCache:
    def __init__(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self._directory = directory

    async def get(self, request: object, fetch: Callable[[], Awaitable[Any]]) -> Any:
        """Return the cached response for `repr(request)`, calling `fetch` on a cache miss."""
        path = self._directory / f"{hashlib.sha256(repr(request).encode()).hexdigest()[:32]}.json"
        if not path.exists():
            response, partial_path = await fetch(), path.with_suffix(".part")
            partial_path.write_text(json.dumps(response))
            partial_path.replace(path)
        return json.loads(path.read_text())


class RecordedEngine:
    """An engine wrapper that completes each generation even if cancelled, so that any arm can reuse it."""

    def __init__(self, engine: Engine, name: str, recordings: ResponseCache) -> None:
        self.capabilities = engine.capabilities
        self.check_ready = engine.check_ready
        self.close = engine.close
        self.history: list[tuple[GenerationRequest, list[int]]] = []
        self._engine = engine
        self._name = name
        self._recordings = recordings

    async def generate(self, job: GenerationRequest) -> tuple[list[int], EngineFinish]:
        request = (self._name, job.ids, job.max_tokens, job.stop_ids, job.sampler, job.rule)
        response = await self._recordings.get(request, lambda: self._generate_uncached(job))
        self.history.append((job, response["ids"]))
        return response["ids"], EngineFinish(response["reason"])

    def start(self, job: GenerationRequest, receiver: TokenCallbacks) -> _ReplayedGeneration:
        return _ReplayedGeneration(self.generate(job), receiver)

    async def _generate_uncached(self, job: GenerationRequest) -> dict[str, Any]:
        collector = _TokenCollector()
        generation = self._engine.start(job, collector)
        try:
            ending = await collector.ending
        finally:
            generation.cancel()
        return {"ids": collector.ids, "reason": ending.reason}


class _TokenCollector:
    def __init__(self) -> None:
        self.ids: list[int] = []
        self.ending: asyncio.Future[EngineFinish] = asyncio.get_running_loop().create_future()

    def on_tokens(self, ids: Sequence[int], logprobs: Sequence[TokenLogprob] | None) -> None:
        self.ids += ids

    def on_finish(self, ending: EngineFinish) -> None:
        self.ending.set_result(ending)

    def on_error(self, error: EngineError) -> None:
        self.ending.set_exception(error)


class _ReplayedGeneration:
    def __init__(
        self, generation: Awaitable[tuple[list[int], EngineFinish]], receiver: TokenCallbacks
    ) -> None:
        self._task = asyncio.create_task(self._replay_tokens(generation, receiver))

    async def _replay_tokens(
        self, generation: Awaitable[tuple[list[int], EngineFinish]], receiver: TokenCallbacks
    ) -> None:
        try:
            ids, ending = await generation
        except EngineError as error:
            return receiver.on_error(error)
        for token_id in ids:
            receiver.on_tokens([token_id], None)
            await asyncio.sleep(0)  # where a cancellation takes effect
        receiver.on_finish(ending)

    def cancel(self) -> None:
        self._task.cancel()

    def pause(self) -> None:
        """Do nothing: only a server with a slow client applies backpressure."""

    def unpause(self) -> None:
        """Do nothing, like `pause`."""
