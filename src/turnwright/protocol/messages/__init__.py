"""The Anthropic Messages protocol."""

from functools import partial

from turnwright.protocol.api import ApiProtocol, ApiRequest
from turnwright.protocol.json_reader import JsonObjectReader
from turnwright.protocol.messages.reader import FIELDS, is_cache_warmup, read_request
from turnwright.protocol.messages.writer import MessagesWriter, build_anthropic_error_response
from turnwright.protocol.options import SAMPLING_ALIASES
from turnwright.types.request import JsonObject

__all__ = ["MESSAGES", "read_request"]


def _read_api_request(body: JsonObject) -> ApiRequest:
    request = read_request(body)
    fields = JsonObjectReader(body)
    thinking = fields.get("thinking")
    omitted = type(thinking) is dict and thinking.get("display") == "omitted"
    writer = partial(MessagesWriter, shows_reasoning=not omitted, is_empty=is_cache_warmup(fields))
    return ApiRequest(request, bool(fields.get_bool("stream")), writer)


MESSAGES = ApiProtocol(
    "messages", "msg_", _read_api_request, build_anthropic_error_response, FIELDS, SAMPLING_ALIASES
)
