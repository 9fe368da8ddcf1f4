"""The page's routes: its files, the state that it shows, which never includes an invite, and its replies' Markdown."""

import asyncio
import time
from collections.abc import Callable, Mapping
from importlib import resources
from pathlib import PurePosixPath
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from potluck.server.api_error import ApiError
from potluck.units import KIB, format_size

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
_MARKDOWN_BYTES, _MARKDOWN_WAIT_S = 128 * KIB, 10.0


class Page:
    """`state` gives what is added to the kind and the model's name, and is called on other threads."""

    def __init__(self, kind: str, model: str) -> None:
        self.state: State = lambda: {"loading": True}
        self._about = {"kind": kind, "model": model.encode(errors="replace").decode()}
        self._seen_at = -2 * _POLL_S
        self.routes = [Route("/page/state", self._state), *(Route(path, _file) for path in _FILES)]
        self._rendering = asyncio.Lock()
        if kind == "serve":
            self.routes.append(Route("/page/markdown", self._markdown, methods=["POST"]))

    def show_last(self) -> None:
        """Wait for a page that is open to ask once more."""
        if time.monotonic() - self._seen_at < 2 * _POLL_S:
            time.sleep(1.5 * _POLL_S)

    def _state(self, _: Request) -> Response:
        self._seen_at = time.monotonic()
        return JSONResponse({**self.state(), **self._about}, headers=_HEADERS)

    async def _markdown(self, request: Request) -> Response:
        """One text at a time is read and rendered, which bounds the memory. The page shows a refused one as it is."""
        body = bytearray()
        try:
            async with asyncio.timeout(_MARKDOWN_WAIT_S) as waiting, self._rendering:
                async for piece in request.stream():
                    body += piece
                    if len(body) > _MARKDOWN_BYTES:
                        return ApiError(413, f"the text is larger than {format_size(_MARKDOWN_BYTES)}.").response()
                waiting.reschedule(None)  # rendering has a limit of its own
                return await asyncio.to_thread(_rendered, body.decode(errors="replace"))
        except (TimeoutError, ClientDisconnect):
            return ApiError(408, "the text did not arrive, or waited too long for its turn.").response()


def _rendered(text: str) -> Response:
    from potluck.server import markdown

    try:
        return JSONResponse({"html": markdown.render(text)}, headers=_HEADERS)
    except markdown.TooComplex:
        return ApiError(413, "the text has too much Markdown.").response()


async def _file(request: Request) -> Response:
    file = _FILES[request.scope["path"]]
    return Response(file.read_bytes(), headers=_HEADERS, media_type=_KINDS[PurePosixPath(file.name).suffix])
