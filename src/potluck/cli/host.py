"""`potluck host`: start a pool."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from potluck.cli import options
from potluck.cli.listening import open_page
from potluck.cli.pooling import host_addresses, show_invite, stop_on_termination
from potluck.cli.running import running
from potluck.net.membership.preflight import DEFAULT_PORT


def host(
    model: options.ModelName,
    folder: Annotated[
        Path, Option("--dir", metavar="DIR", help="Holds the pool's identity, secret and invite.", show_default=False)
    ],
    listen: Annotated[str, Option(metavar="HOST:PORT", help="Port 0 picks a free one.")] = f"0.0.0.0:{DEFAULT_PORT}",
    announce: options.Announce = None,
    quant: options.Quant = None,
    web: options.Web = False,
    web_listen: options.WebListen = None,
    api_key: options.ApiKey = None,
    allow_host: options.AllowHost = None,
    debug: options.Debug = False,
) -> None:
    """Start a pool, and print its invite. The host only coordinates: to lend this machine too, join from it."""
    with running(debug) as (progress, _):
        stop_on_termination()
        address, public = host_addresses(listen, announce)
        page = open_page("pool", model, web_listen, api_key, allow_host) if web or web_listen else None
        progress("Starting", 0, 0)
        from potluck.pool.host.start import run_host

        def watch(overview: Callable[[], Mapping[str, Any]]) -> None:
            if page:
                page.state = overview

        show = partial(show_invite, progress, folder)
        run_host(model, folder.expanduser(), address, public, quant, progress, progress.note, show, watch)
