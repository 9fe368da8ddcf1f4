"""`potluck join`: lend this machine to a pool, or to a training run."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from potluck.cli import options
from potluck.cli.pooling import stop_on_termination
from potluck.cli.running import running
from potluck.errors import UsageError
from potluck.net.membership.preflight import check_invite
from potluck.net.transport.address import Address
from potluck.options import Resources
from potluck.units import parse_rate

_NICENESS = 15


def join(
    invite: options.Invite,
    folder: Annotated[
        Path | None, Option("--dir", metavar="DIR", help="For its identity and files. Default: potluck's own folders.")
    ] = None,
    name: Annotated[str | None, Option(metavar="TEXT", help="As others see it. Default: the machine's name.")] = None,
    model: Annotated[
        Path | None, Option(metavar="PATH", help="A copy of the host's model, so that nothing is downloaded.")
    ] = None,
    listen: Annotated[
        str | None,
        Option(metavar="HOST:PORT|none", help="For direct links. Default: a free port in a pool, and none in a run."),
    ] = None,
    announce: options.Announce = None,
    max_up: Annotated[str | None, Option(metavar="RATE", help="The most to upload, such as 10Mbit/s.")] = None,
    yes: Annotated[bool, Option("--yes", help="Ask no questions.")] = False,
    quant: options.Quant = None,
    ram: options.Ram = None,
    vram: options.Vram = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
    debug: options.Debug = False,
) -> None:
    """Lend this machine to a pool or to a training run, until Ctrl-C."""
    with running(debug) as (progress, _):
        stop_on_termination()
        resources = Resources.parse(ram, vram, device, threads, own_process=True)
        up_rate = None if max_up is None else parse_rate(max_up)
        address = None if listen in (None, "none") else Address.parse(listen or "", "--listen", 0)
        public = None if announce is None else Address.parse(announce, "--announce", 0)
        if public and not address:
            raise UsageError("--announce needs --listen, with the port that your router forwards to this machine.")
        progress("Starting", 0, 0)
        checked, own = check_invite(invite)
        from potluck.net.membership.joining import Joining, equipped
        from potluck.pool.member.start import run_member

        folder, model = (path.expanduser() if path else None for path in (folder, model))
        address = Address(own, 0) if listen is None and not checked.volunteers else address
        joining = Joining(folder, name, model, address, public, up_rate, quant)
        if checked.volunteers:
            os.nice(_NICENESS)  # before any thread starts, as each has its own
        with equipped(checked, joining) as (dialer, own_folder, addresses):
            if not checked.volunteers:
                run_member(dialer, own_folder, addresses, joining, resources, progress, progress.note)
            from potluck.volunteer.worker.start import volunteer

            def agrees() -> bool:
                return yes or not sys.stdin.isatty() or typer.confirm("Go on?", default=True, err=True)

            volunteer(dialer, own_folder, addresses, joining, resources, progress, progress.note, agrees)
