"""The library API for running complete turns on an engine, without the HTTP server."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from typing import Any

from turnwright.api.prompt import encode_request
from turnwright.backends.runner import TurnRunner
from turnwright.models.loaded_model import LoadedModel
from turnwright.types.events import Event
from turnwright.types.generation import Engine


class Connection:
    """A connection between a model and an engine, created by `Model.connect`."""

    def __init__(self, model: LoadedModel, engine: Engine) -> None:
        self._model = model
        self._engine = engine

    async def run(self, request: Mapping[str, Any]) -> AsyncIterator[Event]:
        """Run one turn for `request`, with repairs and resumes, and yield its events.

        Closing the iterator cancels the generation.
        """
        prompt = encode_request(self._model, request, self._engine.capabilities)
        [turn] = self._model.create_turns(prompt, self._engine.capabilities)
        event_queue: asyncio.Queue[list[Event] | None] = asyncio.Queue()
        run = TurnRunner.from_engine(turn, self._engine, event_queue.put_nowait)
        run.finished.add_done_callback(lambda _: event_queue.put_nowait(None))
        try:
            while (events := await event_queue.get()) is not None:
                for event in events:
                    yield event
            await run.finished
        finally:
            run.cancel()
