"""The library API for encoding a request body as prompt token ids."""

import json
from collections.abc import Mapping
from typing import Any

from turnwright.api.parser import Parser
from turnwright.models.loaded_model import LoadedModel
from turnwright.protocol.body import decode_body
from turnwright.protocol.chat_completions import CHAT, read_request
from turnwright.renderer.images.loading import load_inline_images
from turnwright.types.errors import RequestError
from turnwright.types.generation import EngineCapabilities
from turnwright.types.prompt import EncodedPrompt


class Prompt:
    """The tokenized prompt of one request, created by `Model.render`."""

    def __init__(self, model: LoadedModel, prompt: EncodedPrompt) -> None:
        self._model = model
        self._prompt = prompt

    @property
    def ids(self) -> list[int]:
        return self._prompt.ids.tolist()

    @property
    def stop_ids(self) -> list[int]:
        return list(self._model.stop_ids)

    def parser(self) -> Parser:
        """Create a parser for one output that continues this prompt."""
        return Parser(self._model.create_parse_only_turn(self._prompt))


def encode_request(
    model: LoadedModel, body: Mapping[str, Any], engine: EngineCapabilities | None = None
) -> EncodedPrompt:
    """Validate the Chat Completions `body`, and encode its prompt for `model` and optionally `engine`."""
    # Round-trip through JSON, to validate and sanitize the body in the same way as an HTTP request.
    fields = decode_body(json.dumps(dict(body)).encode())
    if model.settings.unknown_fields == "refuse":
        CHAT.reject_unknown_fields(fields)
    request = read_request(fields)
    if request.choices != 1:
        raise RequestError(
            f"`n` must be 1 in the library, not {request.choices}. Send one request per choice.", "n"
        )
    return model.encode_prompt(load_inline_images(request), engine)
