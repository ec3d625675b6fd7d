"""Who may ask: the Host header, other sites' pages, and the API key."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Collection

from fastapi import Request, Response
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from llamacore.server.errors import ApiError


class SiteGuard:
    """Stops what a page of another site can send through a visitor's browser without asking first."""

    def __init__(self, app: ASGIApp, hosts: Collection[str], origins: Collection[str]) -> None:
        self._app, self._hosts, self._origins = app, {host.lower() for host in hosts}, origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._refusal(scope) if scope["type"] == "http" else None
        await (error.response(scope) if error else self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> ApiError | None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        local = is_loopback((scope.get("server") or [""])[0])
        if (local or self._hosts) and not self._answers_to(re.sub(r":\d*$", "", host)):
            message = f"this server does not answer to the name {host!r}. Allow it with --allowed-host"
            return ApiError(message, status=403, code="host_not_allowed")
        # A browser sends JSON to another site only if its preflight request was granted.
        is_json = headers.get("content-type", "").partition(";")[0].strip().lower() == "application/json"
        if scope["method"] == "POST" and origin and not is_json and not self._trusts(origin.lower(), host):
            return _foreign(origin)
        return None

    def _answers_to(self, name: str) -> bool:
        """DNS rebinding needs a name that someone else controls, so an address is always safe."""
        own = name in ("", "localhost") or name.endswith(".localhost") or _address(name) is not None
        return own or not self._hosts.isdisjoint((name, "*"))

    def _trusts(self, origin: str, host: str) -> bool:
        return origin.partition("://")[2] == host or origin in self._origins or "*" in self._origins


class Cors(CORSMiddleware):
    def preflight_response(self, request_headers: Headers) -> Response:
        response = super().preflight_response(request_headers)
        return response if response.status_code < 400 else _foreign(request_headers["origin"]).response()


class KeyGuard:
    """A FastAPI dependency. It compares digests, so that its time tells not even the key's length."""

    def __init__(self, key: str) -> None:
        self._digest = hashlib.sha256(key.encode()).digest()

    async def __call__(self, request: Request) -> None:
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        keys = bearer if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")
        digests = (hashlib.sha256(key.strip().encode()).digest() for key in keys)
        if not any(hmac.compare_digest(digest, self._digest) for digest in digests):
            raise ApiError(
                "the API key is missing or wrong. Send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'",
                status=401,
                code="invalid_api_key",
                headers={"WWW-Authenticate": "Bearer"},
            )


def check_settings(key: str | None, origins: Collection[str], hosts: Collection[str]) -> None:
    if key is not None and not re.fullmatch(r"[!-~]+", key):
        raise ValueError("the API key must be printable ASCII without spaces, and not empty")
    if isinstance(origins, str) or isinstance(hosts, str):
        raise TypeError("cors_origins and allowed_hosts must be lists of str, not one str")
    for origin in origins:
        if not re.fullmatch(r"\*|[\w.+-]+://[^/\s*]+/?", origin):
            raise ValueError(f"a CORS origin is '*' or like 'https://example.com:8443', not {origin!r}")


def is_loopback(host: str) -> bool:
    address = _address(host)
    return address is not None and (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host.removeprefix("[").removesuffix("]"))
    except ValueError:
        return None


def _foreign(origin: str) -> ApiError:
    message = f"pages from {origin!r} may not make this request. Allow them with --cors-origin"
    return ApiError(message, status=403, code="origin_not_allowed")
