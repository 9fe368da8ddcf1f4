"""The application: it finds a request's dialect, and does for that dialect's routes what is the same in all."""

import asyncio
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from potluck.errors import ContextLengthError, PotluckError, UsageError, first_line
from potluck.memory.process import resident_bytes
from potluck.server.api_error import ApiError
from potluck.server.bodies import parse_body, read_body
from potluck.server.converter import Converter
from potluck.server.dialects.anthropic.routes import ANTHROPIC
from potluck.server.dialects.dialect import Body, Dialect, ModelFacts, Parsed, Start
from potluck.server.dialects.ollama.routes import OLLAMA
from potluck.server.dialects.openai.routes import OPENAI
from potluck.server.engine import Engine
from potluck.server.exchange import Exchange
from potluck.server.pages import Page

# The first that claims a request takes it. OpenAI's claims all.
_DIALECTS = [
    ANTHROPIC,
    OLLAMA,
    OPENAI,
]
_MOST_READING = 8
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class _Ready:
    converter: Converter
    engine: Engine
    facts: ModelFacts


class Routes:
    """An ASGI application, and the dialects' `Service`. It answers 503 until it is opened."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.page = Page("serve", name)
        self._opened: _Ready | None = None
        self._reading = asyncio.Semaphore(_MOST_READING)
        self._converting = ThreadPoolExecutor(1, "potluck-convert")
        self._watchers: set[asyncio.Task[None]] = set()
        self._apps = {dialect: self._app(dialect) for dialect in _DIALECTS}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._apps[_dialect_of(scope)](scope, receive, send)

    def open(self, converter: Converter, engine: Engine, about: Mapping[str, Any]) -> None:
        def state() -> Mapping[str, Any]:
            active, waiting = engine.load
            return {**about, **engine.monitor.view, "active": active, "waiting": waiting, "ram_bytes": resident_bytes()}

        self._opened = _Ready(converter, engine, converter.facts(self.name, about["model_bytes"]))
        self.page.state = state

    @property
    def facts(self) -> ModelFacts:
        return self._ready.facts

    async def read(self, request: Request, kind: type[Parsed]) -> Parsed:
        async with self._reading:
            return parse_body(await read_body(request), kind)

    async def count(self, request: Request, kind: type[Body]) -> int:
        converter = self._ready.converter
        return await self._convert(request, kind, lambda body: converter.count(body.query()))

    async def answer(self, request: Request, kind: type[Body]) -> Response:
        ready = self._ready

        def prepare(body: Body) -> tuple[Callable[[], Exchange], bool]:
            query = body.query()
            requests, transcribers = ready.converter.prepare(query)
            writer = body.writer(Start(self.name, [len(one.tokens) for one in requests]))
            return partial(Exchange, ready.engine, requests, transcribers, writer), query.stream

        submit, streams = await self._convert(request, kind, prepare)
        exchange = submit()
        watcher = asyncio.create_task(exchange.watch(request))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        return exchange.stream() if streams else await exchange.whole()

    async def _convert(self, request: Request, kind: type[Body], convert: Callable[[Body], _Result]) -> _Result:
        """One body at a time is parsed and tokenised, as that takes far more memory than its bytes."""
        async with self._reading:
            data = await read_body(request)
            return await asyncio.wrap_future(self._converting.submit(lambda: convert(parse_body(data, kind))))

    @property
    def _ready(self) -> _Ready:
        if not self._opened:
            raise ApiError(503, "the model is still loading. /health says when it is ready.")
        return self._opened

    def _app(self, dialect: Dialect) -> Starlette:
        routes = [*dialect.routes(self), Route("/health", self._health)]
        kinds = (ApiError, HTTPException, PotluckError, ClientDisconnect, Exception)  # the last is also logged
        handlers: dict[Any, Any] = dict.fromkeys(kinds, partial(_handle, routes))
        return Starlette(routes=[*routes, *self.page.routes], exception_handlers=handlers)

    async def _health(self, _: Request) -> Response:
        if not self._opened:
            return JSONResponse({"status": "loading"}, 503)
        active, waiting = self._opened.engine.load
        return JSONResponse({"status": "ok", "active": active, "waiting": waiting})


def refuse(scope: Scope, error: ApiError) -> Response:
    """The error in the dialect of the request."""
    return error.response(_dialect_of(scope).error_body(error))


def _dialect_of(scope: Scope) -> Dialect:
    headers = Headers(scope=scope)
    return next(dialect for dialect in _DIALECTS if dialect.claims(scope["path"], headers))


async def _handle(routes: list[Route], request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        names = (f"{'POST' if 'POST' in (one.methods or ()) else 'GET'} {one.path_format}" for one in routes)
        error = ApiError(error.status_code, f"{error.detail}. The routes are {', '.join(names)}.")
    return refuse(request.scope, _as_api_error(error))


def _as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case ContextLengthError():
            return ApiError(400, str(error), "context_length_exceeded")
        case UsageError() | ClientDisconnect():
            return ApiError(400, str(error))
        case PotluckError():
            return ApiError(503, str(error))
    return ApiError(500, f"{type(error).__name__}: {first_line(error)}.")
