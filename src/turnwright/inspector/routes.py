"""The inspector's HTTP routes: the static page, which holds no data, and the API, which needs the token."""

import hmac
from importlib.resources import files

from aiohttp import web
from aiohttp.typedefs import Handler

from turnwright.inspector.queries import Inspector
from turnwright.protocol.api_error import ApiError
from turnwright.protocol.chat_completions import CHAT

ROUTE_PREFIX = "/inspector"

_CONTENT_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    # Trusted Types with no policy make the browser reject every assignment of a string as HTML.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_NOT_FOUND = ApiError(
    404,
    "No record has this id. It may have been evicted or deleted, or another replica served the request.",
    "record_not_found",
)


def build_routes(inspector: Inspector, token: str) -> list[web.RouteDef]:
    """Return the routes that serve `inspector`. The API accepts only `token`, as a bearer token."""

    def require_token(handler: Handler) -> Handler:
        async def handle_request(request: web.Request) -> web.StreamResponse:
            scheme, _, value = request.headers.get("Authorization", "").partition(" ")
            given = value.strip().encode(errors="surrogateescape")
            if scheme.lower() == "bearer" and hmac.compare_digest(given, token.encode()):
                return await handler(request)
            message = "Send the inspector's token as `Authorization: Bearer TOKEN`. An API key is not valid."
            response = _build_error_response(ApiError(401, message, "invalid_inspector_token"))
            response.headers["WWW-Authenticate"] = "Bearer"
            return response

        return handle_request

    async def handle_list(request: web.Request) -> web.Response:
        summaries = await inspector.list_summaries(request.query.get("id", ""))
        return _build_response(b'{"requests":[%b]}' % b",".join(summaries))

    async def handle_detail(request: web.Request) -> web.Response:
        detail = await inspector.get_detail(request.match_info["id"])
        return _build_response(detail) if detail else _build_error_response(_NOT_FOUND)

    async def handle_capture(request: web.Request) -> web.Response:
        capture = await inspector.get_capture(request.match_info["id"], int(request.match_info["choice"]))
        return _build_response(capture) if capture else _build_error_response(_NOT_FOUND)

    static_files = {file.name: file.read_bytes() for file in (files(__package__) / "static").iterdir()}

    async def handle_file(request: web.Request) -> web.Response:
        name = request.match_info.get("name", "index.html")
        if name not in static_files:
            raise web.HTTPNotFound
        return _build_response(static_files[name], _CONTENT_TYPES[name.rpartition(".")[2]])

    async def handle_trailing_slash(_: web.Request) -> web.Response:
        # All of the page's URLs are relative, so that it works under a reverse proxy's path prefix.
        return web.Response(status=308, headers={"Location": f"..{ROUTE_PREFIX}"})

    requests = f"{ROUTE_PREFIX}/api/requests"
    return [
        web.get(ROUTE_PREFIX, handle_file),
        web.get(ROUTE_PREFIX + "/", handle_trailing_slash),
        web.get(ROUTE_PREFIX + "/static/{name}", handle_file),
        web.get(requests, require_token(handle_list)),
        web.get(requests + "/{id}", require_token(handle_detail)),
        web.get(requests + "/{id}/captures/{choice:[0-9]{1,4}}", require_token(handle_capture)),
    ]


def build_disabled_routes() -> list[web.RouteDef]:
    """Return the route that tells a visitor how to turn the inspector on."""

    async def handle_page(_: web.Request) -> web.Response:
        message = "The inspector is off. Set TURNWRIGHT_INSPECTOR_TOKEN and restart the server."
        return _build_error_response(ApiError(404, message, "inspector_off"))

    return [web.get(ROUTE_PREFIX, handle_page)]


def _build_response(body: bytes, content_type: str = "application/json", status: int = 200) -> web.Response:
    return web.Response(
        status=status, body=body, content_type=content_type, charset="utf-8", headers=_HEADERS
    )


def _build_error_response(error: ApiError) -> web.Response:
    return _build_response(CHAT.error(error).body, status=error.status)
