"""`potluck members`: remove a member, or change a pool's secret. It works whether or not the host is running."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument

from potluck.cli.display import command, note
from potluck.cli.running import Terminal
from potluck.errors import UsageError
from potluck.net.membership.preflight import require_network


def main(
    terminal: Terminal,
    folder: Annotated[Path, Argument(metavar="DIR", help="The host's folder.")],
    action: Annotated[Literal["remove", "new-invite"] | None, Argument(help="Default: list the members.")] = None,
    name: Annotated[str | None, Argument(metavar="NAME", help="The member to remove.")] = None,
) -> None:
    """On the host: remove a member, or make a new invite."""
    require_network()
    from potluck.net.membership.roster import HostFolder

    host = HostFolder(folder.expanduser())
    if (action == "remove") != (name is not None):
        raise UsageError("give either `remove NAME` or `new-invite`.")
    if name is not None:
        host.remove(name)
        print(f"Removed {name}.", flush=True)
        renew = command("potluck", "members", str(folder), "new-invite")
        note(f"Whoever has the invite can still join under a new identity. To stop that: {renew}")
    elif action:
        print(host.new_invite(), flush=True)
        note("The old invite no longer works. Members stay in; clients need this one.")
    else:
        for known in sorted(host.read().members.values()):
            print(known, flush=True)
