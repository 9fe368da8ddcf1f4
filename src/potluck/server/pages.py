"""The page's files, and the state that it shows, which never includes an invite."""

import time
from collections.abc import Callable, Mapping
from importlib import resources
from pathlib import PurePosixPath
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

State = Callable[[], Mapping[str, Any]]
_KINDS = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_FILES = {
    "/" if file.name == "index.html" else f"/page/{file.name}": file
    for file in (resources.files("potluck.server") / "page").iterdir()
    if PurePosixPath(file.name).suffix in _KINDS
}
OPEN_PATHS = frozenset(_FILES)  # the same for everyone, so they need no key
_POLL_S = 1.0


class Page:
    """`state` gives what is added to the kind and the model's name, and is called on other threads."""

    def __init__(self, kind: str, model: str) -> None:
        self.state: State = lambda: {"loading": True}
        self._about = {"kind": kind, "model": model.encode(errors="replace").decode()}
        self._seen_at = -2 * _POLL_S
        self.routes = [Route("/page/state", self._state), *(Route(path, _file) for path in _FILES)]

    def show_last(self) -> None:
        """Wait for a page that is open to ask once more."""
        if time.monotonic() - self._seen_at < 2 * _POLL_S:
            time.sleep(1.5 * _POLL_S)

    def _state(self, _: Request) -> Response:
        self._seen_at = time.monotonic()
        return JSONResponse({**self.state(), **self._about}, headers=_HEADERS)


async def _file(request: Request) -> Response:
    file = _FILES[request.scope["path"]]
    return Response(file.read_bytes(), headers=_HEADERS, media_type=_KINDS[PurePosixPath(file.name).suffix])
