"""Starting a host: first all that can be refused quickly, then the model, then the port."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from potluck.errors import UsageError
from potluck.net.membership.hosting import check_port, invite_all, listening
from potluck.net.membership.roster import HostFolder
from potluck.net.transport.address import Address
from potluck.net.transport.invite import Invite
from potluck.progress import Progress

if TYPE_CHECKING:
    pass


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
        from potluck.net.membership.catalogue import Catalogue
        from potluck.pool.host.server import Host

        catalogue = Catalogue(model, quant, path, progress)
        with listening(folder, listen, announce) as node:
            host = Host(node, folder, catalogue, note)
            watch(host.overview)
            invite_all(folder, show, note)
            host.run()
