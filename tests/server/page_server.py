"""The page's own routes, in this process, beside a chat route whose every chunk a test gives."""

import asyncio
import contextlib
import json
import queue
import socket
import threading

import uvicorn
from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

from potluck.server.guard import Guard
from potluck.server.pages import Page

SERVING = {"chats": True, "model_bytes": 2**28, "ram_bytes": 2**29, "active": 0, "waiting": 0, "pace": None}
SERVING |= {"layers": [[{"kind": "ram", "name": "", "bytes": 2**27}]] * 2, "head": []}
LONGEST_MESSAGE = 1000
END, CRASH = "end", "crash"


class PageServer:
    """`asked` has the messages of each request. A reply waits for its deltas, until END or CRASH."""

    def __init__(self, kind, state):
        self.state, self.asked, self._deltas = dict(state), [], queue.SimpleQueue()
        self.key = None
        page = Page(kind, "owner/model")
        page.state = lambda: self.state
        self._app = Starlette(routes=[*page.routes, Route("/v1/chat/completions", self._chat, methods=["POST"])])
        listening = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{listening.getsockname()[1]}/"
        self._server = uvicorn.Server(
            uvicorn.Config(self._guarded, interface="asgi3", lifespan="off", ws="none", log_config=None)
        )
        self._thread = threading.Thread(target=self._server.run, args=[[listening]], daemon=True)
        self._thread.start()

    def reply(self, *deltas):
        for delta in deltas:
            self._deltas.put(delta)

    def kill(self):
        self._server.should_exit = True
        self._thread.join()

    async def _guarded(self, scope, receive, send):
        await Guard(self._app, self.key, (), lambda _, error: error.response())(scope, receive, send)

    async def _chat(self, request):
        self.asked.append([message["content"] for message in (await request.json())["messages"]])
        if len(self.asked[-1][-1]) > LONGEST_MESSAGE:
            error = {"message": "the prompt is longer than the context.", "code": "context_length_exceeded"}
            return JSONResponse({"error": error}, 400)
        return StreamingResponse(self._stream(len(self.asked)), media_type="text/event-stream")

    async def _stream(self, number):
        while number == len(self.asked) and not self._server.should_exit:
            with contextlib.suppress(queue.Empty):
                delta = self._deltas.get_nowait()
                if delta == CRASH:
                    raise ConnectionAbortedError
                if delta == END:
                    yield "data: [DONE]\n\n"
                    return
                yield f"data: {json.dumps({'choices': [{'delta': delta}]})}\n\n"
            await asyncio.sleep(0.01)
