"""Access control: the `Host` and `Origin` checks, API keys, tenants' cache salts and CORS headers."""

import hashlib
import ipaddress
import socket
from collections.abc import Mapping

import msgspec
from aiohttp import web

from turnwright.protocol.json_reader import format_value
from turnwright.server.options import ServerOptions
from turnwright.server.responses import HttpError

# Part of the keys of stored records, as is the digest below. Changing either makes those unreachable.
_SALT_PREFIX = "turnwright-tenant-"


def scope_cache_salt(tenant: str, client_salt: str) -> str:
    """Return the salt for a request of `tenant` whose own `cache_salt` is `client_salt`.

    `tenant` is a name in `[api-keys]`, or "" for `--api-key` and for a keyless server. Such a client keeps
    `client_salt`, unless that has the form of a tenant's salt. The result does not depend on the tenant's
    API key, so records survive a key rotation.
    """
    if not tenant and not client_salt.startswith(_SALT_PREFIX):
        return client_salt
    return _SALT_PREFIX + hashlib.sha256(msgspec.json.encode([tenant, client_salt])).hexdigest()[:32]


_EXPOSED_HEADERS = "X-Request-Id, Request-Id, Retry-After"
_LOCAL_HOSTS = ("localhost", "*.localhost", "host.docker.internal", "host.containers.internal")
# Public DNS cannot serve these, nor a name without a dot. Only the local network can.
_PRIVATE_DOMAINS = (".internal", ".local", ".svc")
_WEB_ORIGINS = ("http://", "https://", "null")


class AccessPolicy:
    def __init__(self, options: ServerOptions) -> None:
        keys = {"": options.api_key, **options.tenant_keys}
        # Keys are looked up by digest, so that timing reveals nothing about a key.
        self._tenants = {_hash_key(key): tenant for tenant, key in keys.items() if key is not None}
        self._origins = options.cors_origins
        # DNS rebinding does not reveal the API key, so a server with a key accepts any Host.
        self._checks_host = bool(options.allowed_hosts) or not self._tenants
        hosts = (*_LOCAL_HOSTS, options.host, socket.gethostname(), *options.allowed_hosts)
        self._hosts = {host.lower() for host in hosts}
        self._domains = tuple(host[1:] for host in self._hosts if host.startswith("*"))
        self._is_loopback = options.host.strip("[]").startswith(("127.", "::1", "localhost"))

    def check_source(self, headers: Mapping[str, str]) -> None:
        """Raise a 403 if `Host` in `headers` is not a name of this server, or if the sender is an unlisted
        web page.
        """
        if self._checks_host and not self._is_allowed_host(name := _parse_host(headers.get("Host", ""))):
            message = (
                f"The Host header {format_value(name)} is not allowed, as a guard against DNS rebinding. "
                "Add it to --allowed-hosts."
            )
            raise HttpError(403, "host_not_allowed", message)
        if "*" not in self._origins and not self._is_allowed_origin(headers):
            origin = headers.get("Origin")
            source = (
                f"the origin {format_value(origin)}"
                if origin
                else "another site's page with no Origin header"
            )
            message = f"Requests from {source} are not allowed. List the origin in --cors-origins."
            raise HttpError(403, "origin_not_allowed", message)

    def authenticate_client(self, headers: Mapping[str, str]) -> str:
        """Return the tenant whose key is in `headers`, or "" for `--api-key` or a keyless server.

        Raise a 401 if the server has keys and neither header holds one.
        """
        tenant = self._find_tenant(headers) if self._tenants else ""
        if tenant is None:
            message = (
                "The API key is missing or invalid. Send it as `Authorization: Bearer KEY` or `x-api-key`."
            )
            raise HttpError(401, "invalid_api_key", message)
        return tenant

    def is_preflight(self, request: web.Request) -> bool:
        """Return whether `request` is the preflight of a listed origin. Browsers send it without the key."""
        is_preflight = request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers
        return is_preflight and self._is_listed_origin(request.headers.get("Origin"))

    def add_cors_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        if self._origins:
            response.headers.add("Vary", "Origin")
        if not self._is_listed_origin(request.headers.get("Origin")):
            return
        headers = response.headers
        headers["Access-Control-Allow-Origin"] = "*" if "*" in self._origins else request.headers["Origin"]
        headers["Access-Control-Expose-Headers"] = _EXPOSED_HEADERS
        if self.is_preflight(request):
            # The vendors' SDKs add custom headers, and a wildcard would not cover Authorization.
            requested = request.headers.get("Access-Control-Request-Headers", "")
            headers["Access-Control-Allow-Headers"] = requested if requested.isascii() else ""
            headers["Access-Control-Allow-Methods"] = "GET, POST, DELETE"
            headers["Access-Control-Max-Age"] = "600"

    def _find_tenant(self, headers: Mapping[str, str]) -> str | None:
        """Return the tenant of the first valid key in `headers`. Agents send both headers, and one may be
        stale.
        """
        scheme, _, token = headers.get("Authorization", "").partition(" ")
        for key in (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            if (tenant := self._tenants.get(_hash_key(key))) is not None:
                return tenant
        return None

    def _is_allowed_host(self, name: str) -> bool:
        if not name or name in self._hosts or name.endswith(self._domains):
            return True
        # Anyone who can spoof a private name can already connect to a non-loopback server.
        if not self._is_loopback and ("." not in name or name.endswith(_PRIVATE_DOMAINS)):
            return True
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return False
        return True

    def _is_allowed_origin(self, headers: Mapping[str, str]) -> bool:
        origin, site = headers.get("Origin"), headers.get("Sec-Fetch-Site")
        if origin is None:
            # A page's GET through an <img> or an <iframe> has no Origin. In CORS mode, only desktop
            # applications omit it.
            return site not in ("cross-site", "same-site") or headers.get("Sec-Fetch-Mode") == "cors"
        # A reverse proxy may serve a web interface and this API from one origin.
        is_same_origin = site == "same-origin" if site else origin.partition("://")[2] == headers.get("Host")
        if is_same_origin or self._is_listed_origin(origin):
            return True
        return not origin.startswith(_WEB_ORIGINS) and self._find_tenant(headers) is not None

    def _is_listed_origin(self, origin: str | None) -> bool:
        if origin is None or not origin.isascii():
            return False
        return any(entry in ("*", origin, origin.partition("://")[0] + "://*") for entry in self._origins)


def _hash_key(key: str) -> bytes:
    return hashlib.sha256(key.strip().encode(errors="surrogateescape")).digest()


def _parse_host(header: str) -> str:
    """Return the name or address in a `Host` header, in lower case and without its port."""
    name = header[1:].partition("]")[0] if header.startswith("[") else header.partition(":")[0]
    return name.lower().removesuffix(".")
