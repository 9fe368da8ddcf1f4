"""What the commands that use a pool share. A pool is met before the slowest imports, so that mistakes show soon."""

import signal
from typing import TYPE_CHECKING

from potluck.cli.display import ProgressBar
from potluck.pool.advice import check_invite

if TYPE_CHECKING:
    from potluck.pool.client.visit import Visit


def meet(pool: str | None, model: str, progress: ProgressBar) -> "Visit | None":
    if pool is None:
        return None
    invite, _ = check_invite(pool)
    from potluck.pool.client.visit import visit

    return visit(invite, model, progress, progress.note)


def stop_on_termination() -> None:
    """A service manager's SIGTERM is then as Ctrl-C."""
    signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGINT))
