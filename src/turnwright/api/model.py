"""The library's entry point: a checkpoint loaded with the same settings that the server accepts."""

import json
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from os import PathLike, fspath
from os.path import abspath, exists
from pathlib import Path
from typing import Any, Literal

import msgspec

from turnwright.api.connection import Connection
from turnwright.api.prompt import Prompt, encode_request
from turnwright.backends.token.connect import connect_engine, fetch_embedded_weights
from turnwright.models.loaded_model import LoadedModel
from turnwright.protocol.options import read_defaults
from turnwright.types.errors import SetupError
from turnwright.types.settings import TurnSettings


class Model:
    """A model loaded from a checkpoint directory, GGUF file or hub id. Only the embedded engine downloads
    weights.
    """

    def __init__(
        self,
        checkpoint: str | PathLike[str],
        *,
        family: str | None = None,
        revision: str | None = None,
        chat_template: str | PathLike[str] | None = None,
        defaults: Mapping[str, Any] | None = None,
        repair: bool = True,
        resume: Literal["all", "strict", "off"] = "all",
        max_resumes: int = 2,
        grammar: Literal["strict", "all", "off"] | None = None,
        sampling_policy: bool = True,
        unknown_fields: Literal["ignore", "refuse"] = "ignore",
    ) -> None:
        """Load `checkpoint`. Each keyword is equivalent to the `turnwright serve` flag of the same name."""
        options = {
            "repair": repair,
            "resume": resume,
            "max_resumes": max_resumes,
            "grammar": grammar,
            "sampling_policy": sampling_policy,
            "unknown_fields": unknown_fields,
        }
        try:
            settings = msgspec.convert(options, TurnSettings)
        except msgspec.ValidationError as error:
            raise SetupError(f"Invalid keyword argument for `Model`: {error}.") from None
        if defaults:
            settings = msgspec.structs.replace(settings, defaults=read_defaults(json.dumps(dict(defaults))))
        # Paths are made absolute, since a copy may be loaded in another working directory.
        self._load = partial(
            LoadedModel.load,
            abspath(checkpoint) if exists(checkpoint) else fspath(checkpoint),
            family=family,
            revision=revision,
            chat_template=Path(chat_template).absolute() if chat_template else None,
            settings=settings,
        )
        self._model = self._load()

    def __getstate__(self) -> Callable[[], LoadedModel]:
        """Return the checkpoint loader as the state, since compiled templates and tokenizers cannot be
        pickled.
        """
        return self._load

    def __setstate__(self, load: partial[LoadedModel]) -> None:
        self._load, self._model = load, load()

    @property
    def family(self) -> str:
        return self._model.family.name

    def render(self, request: Mapping[str, Any]) -> Prompt:
        """Render and tokenize `request`, which is a Chat Completions request body."""
        return Prompt(self._model, encode_request(self._model, request))

    def decode(self, ids: Iterable[int]) -> str:
        """Decode `ids` to text, including the text of special tokens."""
        return self._model.vocabulary.decode(ids)

    def encode_output(self, text: str) -> list[int]:
        """Tokenize the model output `text`, parsing special tokens. Never pass user text."""
        vocabulary = self._model.vocabulary
        return vocabulary.encode_output(vocabulary.split(text))

    @asynccontextmanager
    async def connect(
        self, engine: str | None = None, *, api_key: str | None = None
    ) -> AsyncIterator[Connection]:
        """Open a connection to `engine`: "KIND=URL" or a URL as for `turnwright serve`, or None for the
        embedded engine.
        """
        if engine is None:
            fetch_embedded_weights(self._model.checkpoint)
        connected_engine = await connect_engine(engine, self._model.checkpoint, api_key=api_key)
        try:
            yield Connection(self._model, connected_engine)
        finally:
            await connected_engine.close()
