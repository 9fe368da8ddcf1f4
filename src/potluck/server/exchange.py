"""One client's running request: its events, as they come from the engine, and the response that they make."""

import asyncio
from collections.abc import AsyncIterator, Sequence

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response, StreamingResponse

from potluck.errors import PotluckError, first_line
from potluck.inference.request import Output, Request
from potluck.server.api_error import ApiError
from potluck.server.dialects.dialect import Writer
from potluck.server.dialects.events import Event, join_events
from potluck.server.engine import Engine, QueueFull
from potluck.server.transcriber import Transcriber

_MOST_SCORES = 30_000  # each takes up to a kilobyte while it is written
_QUIET_S = 15.0  # between signs of life
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class Exchange:
    """Making one submits the requests."""

    def __init__(self, engine: Engine, requests: Sequence[Request], transcribers: Sequence[Transcriber]) -> None:
        self._engine, self._transcribers = engine, transcribers
        self._running = len(requests)
        self._loop = asyncio.get_running_loop()
        self._outputs = asyncio.Queue[tuple[int, Output | Exception]]()
        try:
            self._ticket = engine.submit(requests, self._emit)
        except QueueFull:
            raise ApiError(429, "too many requests are waiting already. Try again later.") from None

    async def watch(self, request: HttpRequest) -> None:
        """Cancel the requests when the client hangs up. uvicorn reports that at the end of a response, too."""
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self._engine.cancel(self._ticket)
        self._outputs.put_nowait((0, ClientDisconnect()))

    def stream(self, writer: Writer) -> Response:
        return StreamingResponse(self._lines(writer), 200, _STREAM_HEADERS, writer.media_type)

    async def whole(self, writer: Writer) -> Response:
        answers: list[list[Event]] = [[] for _ in self._transcribers]
        scores = 0
        while self._running:
            if event := await self._next():
                answers[event.choice].append(event)
                scores += sum(1 + len(score.top) for score in event.scores)
            if scores > _MOST_SCORES:
                message = f"the answer has over {_MOST_SCORES:,} log-probabilities. Stream it, or ask for fewer."
                raise ApiError(400, message)
        return JSONResponse(writer.whole([join_events(events) for events in answers]))

    async def _lines(self, writer: Writer) -> AsyncIterator[str]:
        for line in writer.opening():
            yield line
        spoke_at = self._loop.time()
        while self._running:
            try:
                async with asyncio.timeout_at(spoke_at + _QUIET_S):
                    event = await self._next()
                lines = "".join(writer.write(event)) if event else ""
            except TimeoutError:
                lines = writer.keep_alive()  # a paged prompt, or a call that is held back, can outlast a client
            except ApiError as error:
                yield "".join(writer.failure(error))
                return
            if lines:
                yield lines
                spoke_at = self._loop.time()
        for line in writer.closing():
            yield line

    def _emit(self, choice: int, output: Output | Exception) -> None:
        self._loop.call_soon_threadsafe(self._outputs.put_nowait, (choice, output))

    async def _next(self) -> Event | None:
        choice, output = await self._outputs.get()
        if isinstance(output, PotluckError):
            raise ApiError(503, str(output))
        if isinstance(output, Exception):
            raise ApiError(503, f"{type(output).__name__}: {first_line(output)}.")
        if output.completion:
            self._running -= 1
        return self._transcribers[choice].take(output)
