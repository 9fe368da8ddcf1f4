"""Who may ask. A page on another site can reach loopback through the user's browser, and must not be answered."""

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


class Refusal(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        kind = _KINDS.get(status, "server_error" if status >= 500 else "invalid_request_error")
        message = message.encode(errors="replace").decode()
        self.status, self.body = status, {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status, {"Retry-After": "1"} if self.status in (429, 503) else None)


class Guard:
    """`names` are the server's, beside its addresses and this machine's own."""

    def __init__(self, app: ASGIApp, api_key: str | None, names: Collection[str]) -> None:
        own = socket.gethostname()
        self._app, self._key = app, api_key
        self._names = {name.lower() for name in ("localhost", own, f"{own}.local", *names)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._objection(scope["path"], Headers(scope=scope)) if scope["type"] == "http" else None
        await (refusal.response() if refusal else self._app)(scope, receive, send)

    def _objection(self, path: str, headers: Headers) -> Refusal | None:
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if not self._is_own(host):
            return Refusal(403, f"this server is not named {host[:100]!r}. If it is, start it with --allow-host.")
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
            return Refusal(403, "this server does not answer pages of other sites.")
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if not self._key or path == "/health" or path in OPEN_PATHS:
            return None
        if scheme.lower() == "bearer" and hmac.compare_digest(given.encode("latin-1"), self._key.encode()):
            return None
        return Refusal(401, "the API key is missing or wrong.", "invalid_api_key")

    def _is_own(self, host: str) -> bool:
        """An address cannot be rebound by someone else's DNS."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._names or bool(ipaddress.ip_address(name))
        except ValueError:
            return False
