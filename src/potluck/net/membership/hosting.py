"""Opening a host's port, and publishing its invite."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from potluck.errors import PotluckError, UsageError
from potluck.net.membership.preflight import DEFAULT_PORT, reach_warning
from potluck.net.membership.roster import HostFolder
from potluck.net.transport.address import Address, free_address
from potluck.net.transport.identity import Identity
from potluck.net.transport.invite import FILE, Invite
from potluck.progress import Reporter

if TYPE_CHECKING:
    from potluck.net.transport.node import Node


@dataclass(frozen=True)
class Hosting:
    listen: Address
    announce: Address | None
    show: Callable[[Invite], None]
    up_rate: float | None = None

    @classmethod
    def parse(
        cls, listen: str | None, announce: str | None, show: Callable[[Invite], None], up_rate: float | None = None
    ) -> "Hosting":
        public = None if announce is None else Address.parse(str(announce), "--announce", 0)
        if public and public.scope == "all":
            raise UsageError("--announce needs the name or address that others dial, such as pool.example.org:7685.")
        address = Address.parse(f":{DEFAULT_PORT}" if listen is None else str(listen), "--listen", DEFAULT_PORT)
        return cls(address, public, show, up_rate)

    def free_address(self, earlier_port: int) -> Address:
        """The address to listen on. For port 0 it tries the earlier port first, as the invite names that."""
        if not self.listen.port:
            with contextlib.suppress(PotluckError):
                return free_address(Address(self.listen.host, earlier_port))
        return free_address(self.listen)

    @contextlib.contextmanager
    def listening(self, folder: HostFolder, volunteers: bool = False) -> Iterator["Node"]:
        from potluck.net.transport.node import Node

        identity = Identity.kept_in(folder.path)
        address = self.free_address(folder.read().port)
        with folder.changing() as roster:
            roster.identity, roster.port, roster.volunteers = identity.public, address.port, volunteers
            roster.addresses = [*map(str, self._for_the_invite(address))]
        with contextlib.closing(Node(identity, address, self.up_rate)) as node:
            yield node

    def invite_all(self, folder: HostFolder, reporter: Reporter) -> None:
        invite = folder.publish()
        reporter.note(f"On each machine, run `potluck join INVITE`. The invite is in {folder.path / FILE}, and is:")
        self.show(invite)
        if warning := reach_warning(invite.addresses, folder.read().port):
            reporter.note(warning)

    def _for_the_invite(self, listening: Address) -> list[Address]:
        """The addresses to publish. Local ones stay beside a public one, as many routers have no NAT loopback."""
        own = listening.spelled_out()
        own = [address for address in own if address.scope != "machine"] or own
        if not self.announce:
            return own[:4]
        return [Address(self.announce.host, self.announce.port or listening.port), *own[:3]]


@dataclass(frozen=True)
class Volunteers:
    """How a run with volunteers is hosted."""

    hosting: Hosting
    wait_for: int  # volunteers, before the first round
    sync_every: int | None  # steps in a round, if the user has set them
    group_size: int | None = None  # likewise, the volunteers whose updates one of them merges
    fragments: int | None = None  # and the rounds that it takes to send the whole model
