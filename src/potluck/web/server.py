"""uvicorn, on a thread of its own, so that the main one computes and takes Ctrl-C."""

import socket
import threading
from collections.abc import Collection

import uvicorn

from potluck.units import MIB
from potluck.web.guard import Guard
from potluck.web.routes import Routes

SERVING_BYTES = 48 * MIB  # for requests as they are read, and as they wait


def start_server(listening: socket.socket, routes: Routes, api_key: str | None, names: Collection[str]) -> None:
    app = Guard(routes.app, api_key, names)
    config = uvicorn.Config(app, lifespan="off", ws="none", log_level="error", proxy_headers=False, server_header=False)
    threading.Thread(target=uvicorn.Server(config).run, args=[[listening]], name="potluck-web", daemon=True).start()
