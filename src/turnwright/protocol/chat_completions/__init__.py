"""The OpenAI Chat Completions protocol."""

from functools import partial

from turnwright.protocol.api import ApiProtocol, ApiRequest
from turnwright.protocol.chat_completions.known_fields import (
    KNOWN_FIELDS,
    SUPPORTED_FIELDS,
    UNFORWARDED_FIELDS,
)
from turnwright.protocol.chat_completions.reader import read_custom_tool_names, read_request
from turnwright.protocol.chat_completions.writer import ChatWriter
from turnwright.protocol.json_reader import JsonObjectReader
from turnwright.protocol.openai_errors import build_openai_error_response
from turnwright.types.request import JsonObject

__all__ = ["CHAT", "read_request"]


def _read_api_request(body: JsonObject) -> ApiRequest:
    request = read_request(body)
    fields = JsonObjectReader(body)
    hides_reasoning = fields.get_bool("include_reasoning") is False or fields.get_object(
        "reasoning"
    ).get_bool("exclude")
    writer = partial(
        ChatWriter,
        choices=request.choices,
        scored=request.top_logprobs is not None,
        include_usage=fields.get_object("stream_options").get_bool("include_usage"),
        shows_reasoning=not hides_reasoning,
        custom_tools=read_custom_tool_names(fields),
    )
    return ApiRequest(request, bool(fields.get_bool("stream")), writer)


CHAT = ApiProtocol(
    "chat",
    "chatcmpl-",
    _read_api_request,
    build_openai_error_response,
    SUPPORTED_FIELDS | UNFORWARDED_FIELDS,
    KNOWN_FIELDS - SUPPORTED_FIELDS - UNFORWARDED_FIELDS,
)
