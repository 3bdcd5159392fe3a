"""Detection of a prompt that Ollama would truncate.

Ollama drops the oldest messages until the prompt fits, and responds with status 200. Its OpenAI route can
neither disable that nor count tokens, but it can return the prompt that it would evaluate. A probe inserts a
marker as the oldest message: the prompt fits if the marker is still in it.
"""

import re
import string
from typing import Any

import aiohttp
import msgspec

from turnwright.backends.http.client import EngineHttpClient
from turnwright.backends.token.probes import get_positive_int
from turnwright.types.request import JsonObject

_MARKER = "zq7probe"
_LIST_TIMEOUT_SECONDS = 5.0
_LETTERS_AND_SPACE = (string.ascii_letters + " ").encode()
_CLOUD_MODEL = re.compile(r"[:-]cloud\Z")  # Ollama forwards these to a service that rejects an overflow.
_SYSTEM_ROLES = ("system", "developer")


class OllamaContextGuard:
    """Checks the requests for the endpoint of `client`. It does nothing once that proves not to be Ollama."""

    def __init__(self, client: EngineHttpClient) -> None:
        self._client = client
        self.is_enabled = client.base_url.endswith("/v1")
        self.context_lengths: dict[str, int] = {}  # the last that was seen for each model

    async def find_exceeded_length(self, body: JsonObject, data: bytes) -> int | None:
        """Return the context length if the request `body`, serialized as `data`, exceeds it."""
        model = body.get("model", "")
        if _CLOUD_MODEL.search(model) or not (length := await self._fetch_context_length(model)):
            return None
        # A digit, a symbol or a non-ASCII byte can be a token by itself. Letters rarely are.
        max_tokens = (len(data) + len(data.translate(None, _LETTERS_AND_SPACE))) // 2
        if max_tokens < length:
            return None
        response = await self._fetch_json("POST", "/v1/chat/completions", _build_probe(body))
        match response:
            case {"_debug_info": {"rendered_template": str(prompt)}} if _MARKER not in prompt:
                return length
        return None

    async def _fetch_context_length(self, model: str) -> int | None:
        """Return the context length with which `model` is loaded, loading it if necessary."""
        length = await self._read_loaded_length(model)
        if length is None and self.is_enabled:
            await self._fetch_json("POST", "/api/generate", {"model": model, "stream": False})
            length = await self._read_loaded_length(model)
        if length:
            self.context_lengths[model] = length
        return length

    async def _read_loaded_length(self, model: str) -> int | None:
        names = (model.lower(), f"{model.lower()}:latest")
        match await self._fetch_json("GET", "/api/ps"):
            case {"models": list(cards)}:
                cards = [c for c in cards if isinstance(c, dict) and str(c.get("name")).lower() in names]
                return get_positive_int(cards[0], "context_length") if cards else None
            case None if self.context_lengths:
                return None
        self.is_enabled = False
        return None

    async def _fetch_json(self, method: str, path: str, body: JsonObject | None = None) -> Any:
        """Return the JSON response for `path`, which is relative to the server's root, or None for an error.

        A connection error propagates, since it shows nothing about the kind of server.
        """
        root_url, data = (
            self._client.base_url.removesuffix("/v1"),
            msgspec.json.encode(body) if body else None,
        )
        timeout = None if body else _LIST_TIMEOUT_SECONDS
        try:
            async with self._client.send(method, path, data, {}, timeout, base_url=root_url) as response:
                return msgspec.json.decode(await response.read()) if response.status == 200 else None
        except ValueError, RecursionError, aiohttp.SocketTimeoutError, aiohttp.ServerDisconnectedError:
            return None


def _build_probe(body: JsonObject) -> JsonObject:
    """Return a request for the prompt of `body`, with the marker after its leading system messages."""
    messages = body["messages"]
    index = next((i for i, message in enumerate(messages) if message["role"] not in _SYSTEM_ROLES), 0)
    # The assistant message keeps the roles alternating.
    marker = [{"role": "user", "content": _MARKER}, {"role": "assistant", "content": "OK."}]
    return {key: value for key, value in body.items() if key not in ("stream", "stream_options")} | {
        "messages": [*messages[:index], *marker, *messages[index:]],
        "max_tokens": 1,  # for a release that ignores the next field
        "_debug_render_only": True,
    }
