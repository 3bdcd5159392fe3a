"""The OpenAI Responses protocol. The server expands stored items before a body is parsed here."""

from functools import partial

from turnwright.protocol.api import ApiProtocol, ApiRequest
from turnwright.protocol.ignored_inputs import IgnoredInputs
from turnwright.protocol.json_reader import JsonObjectReader
from turnwright.protocol.openai_errors import build_openai_error_response
from turnwright.protocol.options import SAMPLING_ALIASES, SAMPLING_FIELDS
from turnwright.protocol.responses.reader import read_request
from turnwright.protocol.responses.tool_registry import ToolRegistry
from turnwright.protocol.responses.writer import ResponsesWriter, build_echoed_fields
from turnwright.protocol.thinking import THINKING_FIELDS
from turnwright.types.request import JsonObject

__all__ = ["RESPONSES"]

_FIELDS = SAMPLING_FIELDS | THINKING_FIELDS | {
    "background", "cache_salt", "client_metadata", "context_management", "conversation", "include", "input",
    "instructions", "max_output_tokens", "max_tool_calls", "metadata", "model", "parallel_tool_calls",
    "previous_response_id", "prompt", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention",
    "safety_identifier", "service_tier", "stop", "store", "stream", "stream_options", "text", "tool_choice",
    "tools", "top_logprobs", "truncation", "user",
}  # fmt: skip


def _read_api_request(body: JsonObject) -> ApiRequest:
    fields = JsonObjectReader(body)
    omissions = IgnoredInputs(fields, _FIELDS | SAMPLING_ALIASES)
    catalogue = ToolRegistry(omissions)
    request = read_request(fields, catalogue, omissions)
    stream = bool(fields.get_bool("stream"))
    writer = partial(
        ResponsesWriter,
        stream=stream,
        catalogue=catalogue,
        echoed=build_echoed_fields(fields, request),
        # The AI SDK drops reasoning that is neither stored nor in `encrypted_content`.
        seals="reasoning.encrypted_content" in fields.get_array("include") or fields.get("store") is False,
    )
    return ApiRequest(request, stream, writer)


RESPONSES = ApiProtocol(
    "responses", "resp_", _read_api_request, build_openai_error_response, _FIELDS, SAMPLING_ALIASES
)
