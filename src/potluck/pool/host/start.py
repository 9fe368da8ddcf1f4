"""Starting a host: first all that can be refused quickly, then the model, then the port."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from potluck.errors import PotluckError, UsageError
from potluck.net.address import Address, free_address
from potluck.net.identity import Identity
from potluck.net.invite import Invite
from potluck.pool.advice import reach_of
from potluck.pool.host.folder import HostFolder
from potluck.progress import Progress

if TYPE_CHECKING:
    from potluck.net.node import Node


def run_host(
    model: str, path: Path, listen: Address, announce: Address | None, quant: str | None, progress: Progress,
    note: Callable[[str], None], show: Callable[[Invite], None],
    watch: Callable[[Callable[[], Mapping[str, Any]]], None],
) -> NoReturn:  # fmt: skip
    folder = HostFolder(path)
    with folder.claimed():
        if folder.read().volunteers:
            raise UsageError(f"{path} holds a run with volunteers. Give another --dir.")
        check_port(listen, announce, folder.read().port)
        from potluck.pool.host.catalogue import Catalogue
        from potluck.pool.host.server import Host

        catalogue = Catalogue(model, quant, path, progress)
        with listening(folder, listen, announce) as node:
            host = Host(node, folder, catalogue, note)
            watch(host.overview)
            invite_all(folder, show, note)
            host.run()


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
    from potluck.net.node import Node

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
