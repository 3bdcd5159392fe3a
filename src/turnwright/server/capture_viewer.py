"""The loopback server of `turnwright inspect`, which has only the inspector's routes."""

import asyncio
from collections.abc import Callable

from aiohttp import web
from aiohttp.typedefs import Handler

from turnwright.inspector.queries import Inspector
from turnwright.inspector.routes import build_routes
from turnwright.protocol.chat_completions import CHAT
from turnwright.server.access import AccessPolicy
from turnwright.server.options import ServerOptions
from turnwright.server.responses import HttpError, to_web_response
from turnwright.types.errors import SetupError


async def serve_captures(
    inspector: Inspector, token: str, port: int, on_ready: Callable[[str], None]
) -> None:
    """Serve `inspector` on `port` until cancelled. `on_ready` receives the server's root URL."""
    options = ServerOptions()
    access = AccessPolicy(options)

    @web.middleware
    async def check_source(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            access.check_source(request.headers)
        except HttpError as error:
            return to_web_response(CHAT.error(error.api_error))
        return await handler(request)

    app = web.Application(middlewares=[check_source])
    app.add_routes(build_routes(inspector, token))
    await (runner := web.AppRunner(app, access_log=None, shutdown_timeout=1)).setup()
    try:
        try:
            await web.TCPSite(runner, options.host, port).start()
        except OSError as error:
            raise SetupError(
                f"Cannot listen on port {port}: {error.strerror}. Choose another --port."
            ) from None
        on_ready(f"http://{options.host}:{runner.addresses[0][1]}")
        await asyncio.Event().wait()
    finally:
        await runner.cleanup()
