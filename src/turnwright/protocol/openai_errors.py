"""The error format that Chat Completions and Responses share."""

from typing import Any

from turnwright.protocol.api import HttpResponse
from turnwright.protocol.api_error import ApiError
from turnwright.protocol.sse import encode_json

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


def build_error_body(error: ApiError) -> dict[str, Any]:
    kind = _TYPES.get(error.status, "server_error" if error.status >= 500 else "invalid_request_error")
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


def build_openai_error_response(error: ApiError) -> HttpResponse:
    return HttpResponse(error.status, encode_json(build_error_body(error)))
