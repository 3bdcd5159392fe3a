"""Client for an OpenAI-compatible chat endpoint: base URL, model list and error mapping."""

import re

import aiohttp
import msgspec

from turnwright.backends.chat.ollama import OllamaContextGuard
from turnwright.backends.http.client import EngineHttpClient
from turnwright.backends.http.errors import UpstreamHttpError, sanitize_retry_after
from turnwright.backends.http.transport import ConnectionPool, describe_connection_error
from turnwright.backends.token.llamacpp.router import get_context_length, is_router_card
from turnwright.backends.token.probes import get_positive_int
from turnwright.types.errors import EngineUnavailableError, SetupError
from turnwright.types.events import EndpointErrorDetails, FailureCode, TurnFailure
from turnwright.types.request import JsonObject

_LIST_TIMEOUT_SECONDS = 15.0
_VERSION = re.compile(r"/v\d\w*(/|\Z)")
# Error messages of Ollama, llama-server and Groq when their own tool-call parser fails.
_TOOL_CALL_PARSE_ERROR = re.compile(
    r"error parsing tool call|output that does not match the expected|Failed to parse input at pos"
    r"|tool_use_failed|tool call validation failed"
    r"|XML syntax error|failed to parse XML|expected element type <|tool call parsing failed",
    re.IGNORECASE,
)
_MAX_MESSAGE_CHARS = 2000


class ChatEndpoint:
    def __init__(self, url: str, api_key: str | None) -> None:
        address = ConnectionPool(url.strip().rstrip("/").removesuffix("/chat/completions"), api_key)
        # Hosted APIs have base URLs such as /api/paas/v4 and /v1beta/openai.
        has_version = _VERSION.search(address.url.partition("://")[2])
        self.client = EngineHttpClient(
            address.url + ("" if has_version else "/v1"), address.api_key, proxied=True
        )
        self.models: dict[str, int | None] = {}  # model id -> context length, if reported
        self.lists_models = False
        self.context_guard = OllamaContextGuard(self.client)

    async def list_models(self) -> None:
        """Fetch `/models` into `self.models`. Raise `SetupError` if the endpoint is unusable.

        An endpoint without a model list is still usable.
        """
        url = self.client.base_url
        try:
            async with self.client.send("GET", "/models", None, {}, _LIST_TIMEOUT_SECONDS) as response:
                status, body = response.status, await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise EngineUnavailableError(
                f"Cannot reach the endpoint at {url} ({describe_client_error(error)}): start it, or correct "
                "--engine. If it is still loading, increase --startup-wait."
            ) from None
        if status == 401:
            cause = "rejected the API key" if self.client.api_key else "requires an API key"
            raise SetupError(f"The endpoint at {url} {cause} (HTTP 401): set --engine-api-key.")
        if status >= 500 and status != 501:
            raise EngineUnavailableError(
                f"The endpoint at {url} is not ready (HTTP {status}): wait until it has loaded its model, "
                "or increase --startup-wait."
            )
        try:
            payload = msgspec.json.decode(body) if status == 200 else None
        except ValueError, RecursionError:
            payload = None
        if not isinstance(payload, dict | list) or (isinstance(payload, dict) and "data" not in payload):
            return
        self.lists_models = True
        cards = payload.get("data") if isinstance(payload, dict) else payload
        self.models = {
            card["id"]: _get_context_length(card)
            for card in (cards if isinstance(cards, list) else ())
            if isinstance(card, dict) and isinstance(card.get("id"), str)
        }

    def build_failure(self, upstream_error: UpstreamHttpError, retry_after: str | None) -> TurnFailure:
        """Convert `upstream_error` to a `TurnFailure` with the endpoint's status and redacted message."""
        key, status = self.client.api_key, upstream_error.status
        detail = (upstream_error.message.replace(key, "***") if key else upstream_error.message)[
            :_MAX_MESSAGE_CHARS
        ]
        message = f"The endpoint returned HTTP {status}" + (f": {detail}" if detail else ".")
        if status == 401:
            message = "The endpoint rejected Turnwright's API key, not yours: correct --engine-api-key."
        if not 400 <= status < 600:
            status, message = 502, f"{message} Check the URL in --engine."
        code: FailureCode = "engine_unavailable" if status in (503, 529) else "engine_error"
        if status == 429:
            code = "engine_overloaded"
        elif upstream_error.is_kv_cache_full:
            return TurnFailure("engine_overloaded", message)
        elif upstream_error.is_context_overflow:
            return TurnFailure("context_length_exceeded", message)
        error = EndpointErrorDetails(status, upstream_error.code, upstream_error.param)
        return TurnFailure(code, message, error, sanitize_retry_after(retry_after))


def _get_context_length(card: JsonObject) -> int | None:
    if is_router_card(card):
        return get_context_length(card)
    return (
        get_positive_int(card, "max_model_len")
        or get_positive_int(card, "meta", "n_ctx")
        or get_positive_int(card, "context_length")
    )


def is_tool_call_parse_error(upstream_error: UpstreamHttpError) -> bool:
    return _TOOL_CALL_PARSE_ERROR.search(f"{upstream_error.code} {upstream_error.message}") is not None


def describe_client_error(error: Exception) -> str:
    """Describe `error` without using aiohttp's message, which may contain a proxy password."""
    match error:
        case aiohttp.ClientProxyConnectionError() | aiohttp.ClientHttpProxyError():
            return "the proxy could not be used"
        case aiohttp.ClientConnectorCertificateError():
            return describe_connection_error(error.certificate_error)
        case aiohttp.ClientConnectorError():
            return describe_connection_error(error.os_error)
    return describe_connection_error(error)
