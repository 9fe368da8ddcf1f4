"""The port of `serve`, and that of the page under `host` and `train`."""

import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from potluck.cli.display import note
from potluck.errors import PotluckError, UsageError
from potluck.net.transport.address import Address, free_address

if TYPE_CHECKING:
    from potluck.server.pages import Page

PORT = 8000


@dataclass(frozen=True)
class Port:
    listening: socket.socket
    url: str
    api_key: str | None
    names: Sequence[str]

    @classmethod
    def open(cls, listen: str, option: str, api_key: str | None, names: Sequence[str] | None) -> "Port":
        wanted = Address.parse(f"127.0.0.1:{listen}" if listen.isdigit() else listen, option, PORT)
        if (address := free_address(wanted, option)).scope != "machine" and not api_key:
            raise UsageError(f"other machines could reach {wanted}, so it needs --api-key.")
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        listening = socket.create_server((address.host, address.port), family=family)
        return cls(listening, f"http://{address.spelled_out()[0]}", api_key, [wanted.host, *(names or ())])


def shown_name(model: str) -> str:
    """A folder's place on this machine is nobody else's business."""
    return os.path.basename(os.path.abspath(path)) if os.path.exists(path := os.path.expanduser(model)) else model


def open_page(kind: str, model: str, listen: str | None, api_key: str | None, names: Sequence[str] | None) -> "Page":
    try:
        port = Port.open(listen or str(PORT), "--web-listen", api_key, names)
    except PotluckError:
        if listen:
            raise
        port = Port.open("0", "--web-listen", api_key, names)
    from starlette.applications import Starlette

    from potluck.server.pages import Page
    from potluck.server.server import start_server

    start_server(port.listening, Starlette(routes=(page := Page(kind, shown_name(model))).routes), api_key, port.names)
    note(f"The page is at {port.url}/")
    return page
