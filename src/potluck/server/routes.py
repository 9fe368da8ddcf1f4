"""The HTTP routes: they read a request, hand it to the engine, and return or stream the answer."""

import asyncio
import json
from collections.abc import AsyncIterator, Mapping
from functools import partial
from typing import Any

from fastapi import FastAPI, Request
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response, StreamingResponse

from potluck.errors import ContextLengthError, PotluckError, UsageError, first_line
from potluck.inference.request import Output
from potluck.memory.process import resident_bytes
from potluck.server.dialects.openai.convert import Converter
from potluck.server.dialects.openai.requests import Body, ChatBody, CompletionBody
from potluck.server.dialects.openai.responses import Json, Reply
from potluck.server.engine import Engine, QueueFull, Ticket
from potluck.server.guard import ApiError
from potluck.server.pages import Page
from potluck.units import MIB, format_size

BODY_BYTES, MOST_READING = 2 * MIB, 8
_MOST_VALUES = _MOST_SCORES = 30_000  # each takes up to a kilobyte while it is checked or written
_READ_S, _QUIET_S = 30.0, 15.0  # for a body to arrive; and between signs of life in a stream
_ROUTES = "POST /v1/chat/completions, POST /v1/completions, GET /v1/models and GET /health"
_Events = asyncio.Queue[tuple[int, Output | Exception]]


class Routes:
    """It answers 503 until it is given a converter and an engine."""

    def __init__(self, name: str) -> None:
        self.ready: tuple[Converter, Engine] | None = None
        self.app = app = FastAPI(openapi_url=None)
        self._model = {"id": name, "object": "model", "created": 0, "owned_by": "potluck"}
        self._reading = asyncio.Semaphore(MOST_READING)
        self._watchers: set[asyncio.Task[None]] = set()
        self.page = Page("serve", name)
        app.router.routes += self.page.routes
        app.get("/health")(self._health)
        app.get("/v1/models")(self._models)
        app.get("/v1/models/{name:path}")(self._one_model)
        app.add_route("/v1/completions", partial(self._answer, kind=CompletionBody), ["POST"])
        app.add_route("/v1/chat/completions", partial(self._answer, kind=ChatBody), ["POST"])
        for kind in (ApiError, HTTPException, UsageError, ClientDisconnect):
            app.add_exception_handler(kind, lambda _, error: _api_error(error).response())

    def open(self, converter: Converter, engine: Engine, about: Mapping[str, Any]) -> None:
        def state() -> Mapping[str, Any]:
            active, waiting = engine.load
            return {**about, **engine.monitor.view, "active": active, "waiting": waiting, "ram_bytes": resident_bytes()}

        self.ready, self.page.state = (converter, engine), state

    async def _health(self) -> Response:
        if not self.ready:
            return JSONResponse({"status": "loading"}, 503)
        active, waiting = self.ready[1].load
        return JSONResponse({"status": "ok", "active": active, "waiting": waiting})

    async def _models(self) -> Response:
        return JSONResponse({"object": "list", "data": [self._model]})

    async def _one_model(self, name: str) -> Response:
        if name != self._model["id"]:
            raise ApiError(404, f"this server has only {self._model['id']}.", "model_not_found")
        return JSONResponse(self._model)

    async def _answer(self, request: Request, kind: type[Body]) -> Response:
        if not self.ready:
            raise ApiError(503, "the model is still loading. /health says when it is ready.")
        converter, engine = self.ready
        loop, events = asyncio.get_running_loop(), _Events()
        async with self._reading:
            requests, reply = await asyncio.to_thread(converter.prepare, _parse(await _read_body(request), kind))

        def emit(place: int, event: Output | Exception) -> None:
            loop.call_soon_threadsafe(events.put_nowait, (place, event))

        try:
            ticket = engine.submit(requests, emit)
        except QueueFull:
            raise ApiError(429, "too many requests are waiting already. Try again later.") from None
        watcher = asyncio.create_task(_watch(request, engine, ticket, events))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        if reply.streams:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(_stream(reply, events), 200, headers, "text/event-stream")
        while not reply.finished:
            _take(reply, *await events.get())
            if reply.kept_scores > _MOST_SCORES:
                message = f"the answer has over {_MOST_SCORES:,} log-probabilities. Stream it, or ask for fewer."
                raise ApiError(400, message)
        return JSONResponse(reply.whole())


async def _read_body(request: Request) -> bytearray:
    body = bytearray()
    try:
        async with asyncio.timeout(_READ_S):
            async for piece in request.stream():
                body += piece
                if len(body) > BODY_BYTES:
                    raise ApiError(413, f"the request is larger than {format_size(BODY_BYTES)}.")
    except TimeoutError:
        raise ApiError(408, "the request's body did not arrive.") from None
    return body


def _parse(body: bytearray, kind: type[Body]) -> Body:
    if sum(map(body.count, (b",", b"[", b"{"))) > _MOST_VALUES:
        raise ApiError(413, f"the request has more than {_MOST_VALUES:,} commas and brackets.")
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        path = ".".join(map(str, first["loc"]))[:200]
        reason = "potluck does not support this option" if first["type"] == "extra_forbidden" else first["msg"]
        reason = reason.removeprefix("Value error, ")
        raise ApiError(400, f"{path}: {reason}." if path else f"{reason}.", param=path or None) from None


async def _watch(request: Request, engine: Engine, ticket: Ticket, events: _Events) -> None:
    """Cancel the ticket when the client hangs up. uvicorn reports that at the end of a response, too."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
    engine.cancel(ticket)
    events.put_nowait((0, ClientDisconnect()))


def _take(reply: Reply, place: int, event: Output | Exception) -> Json | None:
    if isinstance(event, Exception):
        cause = str(event) if isinstance(event, PotluckError) else f"{type(event).__name__}: {first_line(event)}."
        raise ApiError(503, cause)
    return reply.take(place, event)


async def _stream(reply: Reply, events: _Events) -> AsyncIterator[str]:
    for chunk in reply.opening():
        yield _line(chunk)
    now = asyncio.get_running_loop().time
    spoke_at = now()
    while not reply.finished:
        try:
            async with asyncio.timeout_at(spoke_at + _QUIET_S):
                entry = await events.get()
            if taken := _take(reply, *entry):
                yield _line(taken)
                spoke_at = now()
        except TimeoutError:
            yield ": working\n\n"  # a paged prompt, or a call that is held back, can outlast a client's patience
            spoke_at = now()
        except ApiError as refusal:
            yield _line(refusal.body)
            return
    if reply.with_usage:
        yield _line(reply.usage_chunk())
    yield "data: [DONE]\n\n"


def _line(value: Any) -> str:
    return f"data: {json.dumps(value)}\n\n"


def _api_error(error: Exception) -> ApiError:
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, f"{error.detail}. The routes are {_ROUTES}.")
    code = "context_length_exceeded" if isinstance(error, ContextLengthError) else None
    return error if isinstance(error, ApiError) else ApiError(400, str(error), code)
