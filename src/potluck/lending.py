"""Lending this machine to a pool or to a training run: all that `potluck join` and `potluck.join` do."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from potluck.errors import PotluckError, UsageError
from potluck.memory.libraries import import_libraries
from potluck.net.membership.preflight import check_invite, require_network
from potluck.net.membership.resting import wait_for_shift
from potluck.net.membership.schedule import Schedule
from potluck.net.transport.address import Address
from potluck.net.transport.invite import Invite
from potluck.options import Resources, check_quant
from potluck.progress import Reporter
from potluck.units import parse_duration, parse_option, parse_rate, parse_share

if TYPE_CHECKING:
    from potluck.net.membership.joining import Guest, Joining

_NICENESS = 15


@dataclass(frozen=True)
class JoinOptions:
    """The options of `join`, as the user gives them. They are checked without importing torch."""

    folder: str | os.PathLike[str] | None = None
    name: str | None = None
    model: str | os.PathLike[str] | None = None
    listen: str | None = None  # or "none"
    announce: str | None = None
    max_up: str | None = None
    quant: str | None = None
    wait_for_host: str = "24h"  # or "forever"
    share: str | float | None = None  # such as "1/4" or "all"
    pool: str | os.PathLike[str] | None = None  # the invite of one that holds the layers
    hours: str | None = None
    when_charging: bool = False

    def __post_init__(self) -> None:
        check_quant(self.quant)
        self.parse()

    def parse(self) -> "Joining":
        up_rate = None if self.max_up is None else parse_rate(str(self.max_up))
        listen = None if self.listen in (None, "none") else Address.parse(str(self.listen), "--listen", 0)
        announce = None if self.announce is None else Address.parse(str(self.announce), "--announce", 0)
        if announce and not listen:
            raise UsageError("--announce needs --listen, with the port that your router forwards to this machine.")
        patience_s = parse_option(parse_duration, "--wait-for-host", str(self.wait_for_host))
        share = None if self.share is None else parse_option(parse_share, "--share", str(self.share))
        if self.pool is not None and share not in (None, 1):
            raise UsageError("--share cannot go with --pool, as a pool trains the whole model. Leave one of them out.")
        schedule = Schedule.parse(None if self.hours is None else str(self.hours), self.when_charging)
        require_network()
        from potluck.net.membership.joining import Joining

        return Joining(
            folder=_path(self.folder),
            name=self.name,
            model=_path(self.model),
            listen=listen,
            announce=announce,
            up_rate=up_rate,
            quant=self.quant,
            patience_s=patience_s,
            share=share,
            schedule=schedule,
        )


def lend(
    invite: str,
    options: JoinOptions,
    resources: Resources,
    reporter: Reporter,
    agrees: Callable[[], bool],
    after_shift: bool = False,
) -> None:
    """Serve a pool until Ctrl-C, or train until the run ends. `agrees` is asked once a run's costs have been shown.

    If it raises `Resting`, call it in a new process with `after_shift`, which first waits for the next shift.
    """
    joining, pool = replace(options.parse(), has_rested=after_shift), None
    if after_shift:
        checked, own = wait_for_shift(invite, joining.schedule, joining.patience_s, reporter.note)
        if options.pool is not None:
            with _about_the_pool():
                pool = wait_for_shift(os.fspath(options.pool), joining.schedule, joining.patience_s, reporter.note)[0]
    else:
        reporter.progress("Starting", 0, 0)
        checked, own, pool = check_joining(invite, options)
    from potluck.net.membership.joining import open_guest

    if checked.volunteers and not after_shift:
        os.nice(_NICENESS)  # before any thread starts, as each has its own
    if not checked.volunteers and options.listen is None:
        joining = replace(joining, listen=Address(own, 0))
    with open_guest(checked, joining) as guest:
        if after_shift:  # nobody is there to try again if the first contact fails
            guest.dialer.redial("status", reporter.note)[0].close()
        if not checked.volunteers:
            from potluck.pool.member.start import run_member

            run_member(guest, resources, reporter)
        _volunteer(guest, pool, resources, reporter, agrees)


def check_joining(invite: str, options: JoinOptions) -> tuple[Invite, str, Invite | None]:
    """Refuse what needs no greeting to tell. Return what `check_invite` does, and the pool's invite."""
    options.parse().schedule.check_battery()
    checked, own = check_invite(invite)
    if options.share is not None and not checked.volunteers:
        raise UsageError("--share is for a run with volunteers. In a pool, --ram sets how much a member holds.")
    if options.pool is None:
        return checked, own, None
    if not checked.volunteers:
        raise UsageError(
            "the first invite is to a pool, and with --pool it must be to a run. Swap them, or leave out --pool."
        )
    with _about_the_pool():
        return checked, own, check_invite(os.fspath(options.pool), for_a_pool=True)[0]


@contextlib.contextmanager
def _about_the_pool() -> Iterator[None]:
    """There are two hosts, so an error must say which it means."""
    try:
        yield
    except PotluckError as error:
        raise type(error)(f"--pool: {error}") from error


def _volunteer(
    guest: "Guest", pool: Invite | None, resources: Resources, reporter: Reporter, agrees: Callable[[], bool]
) -> None:
    import_libraries(resources)
    from potluck.volunteer.worker.start import volunteer

    if not pool:
        return volunteer(guest, resources, reporter, agrees)
    from potluck.pool.client.replica import ReplicaPool

    is_patient = guest.joining.has_rested or bool(guest.joining.schedule.rest())  # its members may be resting too
    with _about_the_pool():
        layers = ReplicaPool(pool, reporter, is_patient)
    with contextlib.closing(layers):
        return volunteer(guest, resources, reporter, agrees, layers)


def _path(given: str | os.PathLike[str] | None) -> Path | None:
    return None if given is None else Path(given).expanduser()
