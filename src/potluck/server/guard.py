"""Middleware that checks the API key, Host and Origin, as another site's page can reach loopback through a browser."""

import hmac
import ipaddress
import socket
from collections.abc import Callable, Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from potluck.server.api_error import ApiError
from potluck.server.pages import OPEN_PATHS

Refuse = Callable[[Scope, ApiError], Response]


class Guard:
    """`names` are the allowed host names, beside IP addresses and this machine's own names."""

    def __init__(self, app: ASGIApp, api_key: str | None, names: Collection[str], refuse: Refuse) -> None:
        own = socket.gethostname()
        self._app, self._key, self._refuse = app, api_key, refuse
        self._names = {name.lower() for name in ("localhost", own, f"{own}.local", *names)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._check(scope["path"], Headers(scope=scope)) if scope["type"] == "http" else None
        app = self._refuse(scope, refusal) if refusal else self._app
        await app(scope, receive, send)

    def _check(self, path: str, headers: Headers) -> ApiError | None:
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if not self._is_own(host):
            return ApiError(403, f"this server is not named {host[:100]!r}. If it is, start it with --allow-host.")
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
            return ApiError(403, "this server does not answer pages of other sites.")
        if not self._key or path == "/health" or path in OPEN_PATHS:
            return None
        if any(hmac.compare_digest(given.encode("latin-1"), self._key.encode()) for given in _keys(headers)):
            return None
        return ApiError(401, "the API key is missing or wrong.", "invalid_api_key")

    def _is_own(self, host: str) -> bool:
        """Whether the Host header is allowed. Any IP address is, as DNS rebinding needs a name."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._names or bool(ipaddress.ip_address(name))
        except ValueError:
            return False


def _keys(headers: Headers) -> list[str]:
    """Anthropic's clients send `x-api-key`, and the others a bearer token. Some send both, with one a placeholder."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return [headers.get("x-api-key", ""), token if scheme.lower() == "bearer" else ""]
