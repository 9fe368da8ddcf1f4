"""One client's running request: its events, as they come from the engine, and the response that they make."""

import asyncio
from collections.abc import AsyncIterator, Sequence

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from potluck.errors import PotluckError, first_line
from potluck.inference.request import Output, Request
from potluck.server.api_error import ApiError
from potluck.server.dialects.dialect import Writer
from potluck.server.dialects.events import Event, join_events
from potluck.server.engine import Engine, QueueFull
from potluck.server.transcriber import Transcriber

_QUIET_S = 15.0  # between keep-alives
_STATUS_S = 45.0  # for which a whole reply holds back its status. Proxies commonly wait for 60 s
_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class Exchange:
    """Making one submits the requests."""

    def __init__(
        self, engine: Engine, requests: Sequence[Request], transcribers: Sequence[Transcriber], writer: Writer
    ) -> None:
        self._engine, self._transcribers, self._writer = engine, transcribers, writer
        self._running = len(requests)
        self._loop = asyncio.get_running_loop()
        self._outputs = asyncio.Queue[tuple[int, Output | Exception]]()
        echoed = sum(len(one.tokens) * (1 + (one.top_scores or 0)) for one in requests if one.prompt_scores)
        if echoed > writer.most_scores:
            counts = f"{echoed:,} log-probabilities, and a reply can hold {writer.most_scores:,}"
            raise ApiError(400, f"the prompts have {counts}. Send fewer prompts at once, or ask for fewer.")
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

    def stream(self) -> Response:
        return StreamingResponse(self._lines(), 200, _HEADERS, self._writer.media_type)

    async def whole(self) -> Response:
        reply = asyncio.create_task(self._collect())
        await asyncio.wait([reply], timeout=_STATUS_S)
        return reply.result() if reply.done() else _LateResponse(reply)

    async def _collect(self) -> Response:
        answers: list[list[Event]] = [[] for _ in self._transcribers]
        scores, most = 0, self._writer.most_scores
        while self._running:
            if event := await self._next():
                answers[event.choice].append(event)
                scores += sum(1 + len(score.top) for score in event.scores)
            if scores > most:
                raise ApiError(400, f"the answer has over {most:,} log-probabilities. Stream it, or ask for fewer.")
        whole = self._writer.whole([join_events(events) for events in answers])
        answers.clear()
        return JSONResponse(whole)

    async def _lines(self) -> AsyncIterator[str]:
        writer = self._writer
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


class _LateResponse(Response):
    """A 200, then blanks until the reply is ready, as JSON may start with blanks."""

    def __init__(self, reply: asyncio.Task[Response]) -> None:
        self._reply = reply
        self.media_type = JSONResponse.media_type
        self.status_code = 200
        self.init_headers(_HEADERS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        while not self._reply.done():
            await send({"type": "http.response.body", "body": b" ", "more_body": True})
            await asyncio.wait([self._reply], timeout=_QUIET_S)
        try:
            await send({"type": "http.response.body", "body": self._reply.result().body})
        except ApiError as error:
            # The status is gone, so the response is left unfinished, which no client takes for an answer.
            await send({"type": "http.response.body", "body": error.message.encode(), "more_body": True})
