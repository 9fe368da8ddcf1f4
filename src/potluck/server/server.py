"""uvicorn, on a thread of its own, so that the main one computes and takes Ctrl-C."""

import socket
import threading
from collections.abc import Collection

import uvicorn
from starlette.types import ASGIApp

from potluck.server.guard import Guard, Refuse
from potluck.units import MIB

SERVING_BYTES = 48 * MIB  # for requests as they are read, and as they wait


def start_server(
    listening: socket.socket,
    app: ASGIApp,
    api_key: str | None,
    names: Collection[str],
    refuse: Refuse = lambda _, error: error.response(),
) -> None:
    guarded = Guard(app, api_key, names, refuse)
    config = uvicorn.Config(
        guarded, lifespan="off", ws="none", log_level="error", proxy_headers=False, server_header=False
    )
    threading.Thread(target=uvicorn.Server(config).run, args=[[listening]], name="potluck-web", daemon=True).start()
