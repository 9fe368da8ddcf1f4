"""The port of `serve`, and that of the page under `host` and `train`."""

import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from potluck.cli.display import note
from potluck.cli.groups import Group, panel
from potluck.errors import PotluckError, UsageError
from potluck.net.transport.address import Address, free_address

if TYPE_CHECKING:
    from potluck.server.pages import Page

PORT = 8000
_web = panel("The web server")


@dataclass(frozen=True)
class Port:
    listening: socket.socket
    url: str
    names: Sequence[str]  # that a request's Host header may give


@dataclass(frozen=True)
class Web:
    web: Annotated[bool, _web(None, "Show it all on a page, for this machine's browser.", "--web")] = False
    web_listen: Annotated[str | None, _web("HOST:PORT", "The page's address. A public one needs --api-key.")] = None
    api_key: Annotated[str | None, _web("KEY", "What visitors must give.", envvar="POTLUCK_API_KEY")] = None
    allow_host: Annotated[list[str] | None, _web("NAME", "Another name of this machine. Repeatable.")] = None

    def open_port(self, listen: str, option: str) -> Port:
        wanted = Address.parse(f"127.0.0.1:{listen}" if listen.isdigit() else listen, option, PORT)
        address = free_address(wanted, option)
        if address.scope != "machine" and not self.api_key:
            raise UsageError(f"other machines could reach {wanted}, so it needs --api-key.")
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        listening = socket.create_server((address.host, address.port), family=family)
        return Port(listening, f"http://{address.spelled_out()[0]}", [wanted.host, *(self.allow_host or ())])

    def open_page(self, kind: str, model: str) -> "Page | None":
        """The page of `host` or `train`, if it is wanted."""
        if not (self.web or self.web_listen):
            return None
        try:
            port = self.open_port(self.web_listen or str(PORT), "--web-listen")
        except PotluckError:
            if self.web_listen:
                raise
            port = self.open_port("0", "--web-listen")
        from starlette.applications import Starlette

        from potluck.server.pages import Page
        from potluck.server.server import start_server

        page = Page(kind, shown_name(model))
        start_server(port.listening, Starlette(routes=page.routes), self.api_key, port.names)
        note(f"The page is at {port.url}/")
        return page


WebFlags = Annotated[Web, Group(Web, Web)]


def shown_name(model: str) -> str:
    """A model's name for visitors: a folder's name without its path, which is private."""
    path = os.path.expanduser(model)
    return os.path.basename(os.path.abspath(path)) if os.path.exists(path) else model
