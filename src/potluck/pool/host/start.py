"""Starting a host: first all that can be refused quickly, then the model, then the port."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from potluck.errors import PotluckError, UsageError
from potluck.net.address import Address, free_address
from potluck.net.identity import Identity
from potluck.net.invite import Invite
from potluck.pool.advice import reach_of
from potluck.pool.host.folder import HostFolder
from potluck.progress import Progress


def run_host(
    model: str, path: Path, listen: Address, announce: Address | None, quant: str | None, progress: Progress,
    note: Callable[[str], None], show: Callable[[Invite], None],
) -> NoReturn:  # fmt: skip
    folder = HostFolder(path)
    if announce and announce.scope == "all":
        raise UsageError("--announce needs the name or address that others dial, such as pool.example.org:7685.")
    with folder.claimed():
        identity, port = Identity.kept_in(path), folder.read().port
        _choose(listen, port)
        from potluck.net.node import Node
        from potluck.pool.host.catalogue import Catalogue
        from potluck.pool.host.server import Host

        catalogue, address = Catalogue(model, quant, path, progress), _choose(listen, port)
        addresses = _for_the_invite(address, announce)
        with folder.changing() as roster:
            roster.identity, roster.port, roster.addresses = identity.public, address.port, [*map(str, addresses)]
        with contextlib.closing(Node(identity, address)) as node:
            host = Host(node, folder, catalogue, note)
            show(folder.publish())
            if warning := reach_of(addresses, address.port):
                note(warning)
            host.run()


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
