"""Opening a host's port, and publishing its invite."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from potluck.errors import PotluckError, UsageError
from potluck.net.membership.preflight import reach_of
from potluck.net.membership.roster import HostFolder
from potluck.net.transport.address import Address, free_address
from potluck.net.transport.identity import Identity
from potluck.net.transport.invite import Invite

if TYPE_CHECKING:
    from potluck.net.transport.node import Node


def check_port(listen: Address, announce: Address | None, earlier_port: int) -> None:
    if announce and announce.scope == "all":
        raise UsageError("--announce needs the name or address that others dial, such as pool.example.org:7685.")
    _choose(listen, earlier_port)


@contextlib.contextmanager
def listening(
    folder: HostFolder,
    listen: Address,
    announce: Address | None,
    up_rate: float | None = None,
    volunteers: bool = False,
) -> Iterator["Node"]:
    from potluck.memory import process
    from potluck.net.transport.node import Node

    identity, address = Identity.kept_in(folder.path), _choose(listen, folder.read().port)
    with folder.changing() as roster:
        roster.identity, roster.port, roster.volunteers = identity.public, address.port, volunteers
        roster.addresses = [*map(str, _for_the_invite(address, announce))]
    with contextlib.closing(Node(identity, address, up_rate)) as node, contextlib.ExitStack() as counted:
        for pid in node.daemon.pids:
            process.count_helper(pid)
            counted.callback(process.forget_helper, pid)
        yield node


def invite_all(folder: HostFolder, show: Callable[[Invite], None], note: Callable[[str], None]) -> None:
    show(invite := folder.publish())
    if warning := reach_of(invite.addresses, folder.read().port):
        note(warning)


def _choose(listen: Address, earlier_port: int) -> Address:
    """A free port is the earlier one if possible, as the invite names it."""
    if not listen.port:
        with contextlib.suppress(PotluckError):
            return free_address(Address(listen.host, earlier_port))
    return free_address(listen)


def _for_the_invite(listening: Address, announce: Address | None) -> Sequence[Address]:
    """The host's own addresses stay beside a public one, which many routers do not answer from inside."""
    own = listening.spelled_out()
    own = [address for address in own if address.scope != "machine"] or own
    return [Address(announce.host, announce.port or listening.port), *own[:3]] if announce else own[:4]
