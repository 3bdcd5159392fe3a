"""Non-streaming HTTP responses and the server's HTTP error type."""

import msgspec
from aiohttp import web

from turnwright.protocol.api import HttpResponse
from turnwright.protocol.api_error import ApiError


class HttpError(Exception):
    """A request error with an explicit HTTP `status`. A `RequestError` is always a 400."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.api_error = ApiError(status, message, code, param)


def to_web_response(response: HttpResponse) -> web.Response:
    return web.Response(status=response.status, body=response.body, content_type=response.content_type)


def build_json_response(value: object) -> web.Response:
    return to_web_response(HttpResponse(200, msgspec.json.encode(value)))
