"""An aiohttp client for an engine's OpenAI-style routes. Token streams use `ConnectionPool` instead."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
from multidict import CIMultiDict

from turnwright.backends.http.transport import CONNECT_TIMEOUT_SECONDS, IDLE_TIMEOUT_SECONDS


class EngineHttpClient:
    """HTTP client for an OpenAI-style `base_url`. It sends only `api_key`, never a client's key."""

    def __init__(self, base_url: str, api_key: str, *, proxied: bool) -> None:
        self.base_url, self.api_key = base_url, api_key
        self._authorization = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        # aiohttp's `trust_env` would also read ~/.netrc, and send credentials that were not configured.
        self._proxy = _get_proxy_url(base_url) if proxied else None
        self._session: aiohttp.ClientSession | None = None

    def send(
        self,
        method: str,
        path: str,
        data: bytes | AsyncIterator[bytes] | None,
        headers: Mapping[str, str],
        read_timeout: float | None,
        *,
        base_url: str | None = None,
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        """Send a request to `path`, with a socket read timeout of `read_timeout` seconds.

        `base_url` replaces the client's own. Redirects are not followed, because they could leak the API key.
        """
        if self._session is None:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=IDLE_TIMEOUT_SECONDS),
                cookie_jar=aiohttp.DummyCookieJar(),
                headers={"User-Agent": "turnwright"},
            )
        request_headers = CIMultiDict(headers)
        request_headers.update(self._authorization)
        if data:
            request_headers.setdefault("Content-Type", "application/json")
        return self._session.request(
            method,
            (base_url or self.base_url) + path,
            data=data,
            headers=request_headers,
            proxy=self._proxy,
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_SECONDS, sock_read=read_timeout),
        )

    async def close(self) -> None:
        if self._session:
            await self._session.close()


def _get_proxy_url(url: str) -> str | None:
    parts, proxies = urlsplit(url), getproxies()
    proxy = None if proxy_bypass(parts.netloc) else proxies.get(parts.scheme) or proxies.get("all")
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy
