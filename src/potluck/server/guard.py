"""Middleware that checks the API key, Host and Origin, as another site's page can reach loopback through a browser."""

import hmac
import ipaddress
import socket
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from potluck.server.pages import OPEN_PATHS

_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        kind = _KINDS.get(status, "server_error" if status >= 500 else "invalid_request_error")
        message = message.encode(errors="replace").decode()
        self.status, self.body = status, {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status, {"Retry-After": "1"} if self.status in (429, 503) else None)


class Guard:
    """`names` are the allowed host names, beside IP addresses and this machine's own names."""

    def __init__(self, app: ASGIApp, api_key: str | None, names: Collection[str]) -> None:
        own = socket.gethostname()
        self._app, self._key = app, api_key
        self._names = {name.lower() for name in ("localhost", own, f"{own}.local", *names)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._check(scope["path"], Headers(scope=scope)) if scope["type"] == "http" else None
        app = refusal.response() if refusal else self._app
        await app(scope, receive, send)

    def _check(self, path: str, headers: Headers) -> ApiError | None:
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if not self._is_own(host):
            return ApiError(403, f"this server is not named {host[:100]!r}. If it is, start it with --allow-host.")
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
            return ApiError(403, "this server does not answer pages of other sites.")
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if not self._key or path == "/health" or path in OPEN_PATHS:
            return None
        if scheme.lower() == "bearer" and hmac.compare_digest(given.encode("latin-1"), self._key.encode()):
            return None
        return ApiError(401, "the API key is missing or wrong.", "invalid_api_key")

    def _is_own(self, host: str) -> bool:
        """Whether the Host header is allowed. Any IP address is, as DNS rebinding needs a name."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._names or bool(ipaddress.ip_address(name))
        except ValueError:
            return False
