"""What the commands that use a pool share. A pool is met before the slowest imports, so that mistakes show soon."""

import signal
from pathlib import Path
from typing import TYPE_CHECKING

from potluck.cli.display import ProgressBar
from potluck.net.membership.preflight import DEFAULT_PORT, check_invite, require_network
from potluck.net.transport.address import Address
from potluck.net.transport.invite import Invite

if TYPE_CHECKING:
    from potluck.pool.client.connect import PoolConnection


def meet(pool: str | None, model: str, progress: ProgressBar) -> "PoolConnection | None":
    if pool is None:
        return None
    invite, _ = check_invite(pool, for_a_pool=True)
    from potluck.pool.client.connect import connect

    return connect(invite, model, progress, progress.note)


def host_addresses(listen: str | None, announce: str | None) -> tuple[Address, Address | None]:
    require_network()
    public = None if announce is None else Address.parse(announce, "--announce", 0)
    return Address.parse(f":{DEFAULT_PORT}" if listen is None else listen, "--listen", DEFAULT_PORT), public


def show_invite(progress: ProgressBar, folder: Path, invite: Invite) -> None:
    progress.note(f"On each machine, run `potluck join INVITE`. The invite is in {folder / 'invite'}, and is:")
    print(invite, flush=True)


def stop_on_termination() -> None:
    """A service manager's SIGTERM is then as Ctrl-C."""
    signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGINT))
