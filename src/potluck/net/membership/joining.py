"""Joining a host: this machine's folder, identity and copy of the model."""

import contextlib
import itertools
import math
import socket
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import platformdirs

from potluck.cache import POOLED, cache_folder
from potluck.errors import UsageError
from potluck.net.membership.roster import try_lock
from potluck.net.membership.schedule import Schedule
from potluck.net.membership.shift import Shift
from potluck.net.transport.address import MOST_ADDRESSES, Address, free_address
from potluck.net.transport.identity import Identity
from potluck.net.transport.invite import Invite

if TYPE_CHECKING:
    from potluck.net.membership.dialer import Dialer
    from potluck.net.membership.messages import Description
    from potluck.net.membership.mirror import Mirror


@dataclass(frozen=True)
class Joining:
    folder: Path | None
    name: str | None
    model: Path | None
    listen: Address | None
    announce: Address | None
    up_rate: float | None
    quant: str | None
    patience_s: float = math.inf  # with a host that has gone
    share: float | None = None  # of the model, that a volunteer trains
    schedule: Schedule = field(default_factory=Schedule)
    has_rested: bool = False  # whether this start follows a rest, and so nobody is watching it

    @property
    def shown_name(self) -> str:
        return (self.name or socket.gethostname()).encode(errors="replace").decode()[:100]


@dataclass(frozen=True)
class Guest:
    """This machine as a member or a volunteer: its options, its dialer and its locked folder."""

    joining: Joining
    dialer: "Dialer"
    folder: Path
    addresses: tuple[str, ...]  # at which others may reach it
    shift: Shift

    def open_mirror(self, description: "Description") -> "Mirror":
        from potluck.net.membership.mirror import Mirror, weights_in

        copy = self.joining.model
        if copy and not weights_in(copy, description):
            raise UsageError(
                f"{copy} does not hold the host's model, {description.name}: its weights' files differ. "
                "Leave out --model, and what is needed will be fetched."
            )
        parent = self.folder / "model" if self.joining.folder else cache_folder() / POOLED
        return Mirror(description, parent, copy, self.dialer)


@contextlib.contextmanager
def open_guest(invite: Invite, joining: Joining) -> Iterator[Guest]:
    if joining.model and not joining.model.exists():
        raise UsageError(
            f"--model must be a folder or a GGUF file with the host's model, and there is no {joining.model}."
        )
    listen = free_address(joining.listen) if joining.listen else None
    addresses = listen.spelled_out() if listen else []
    if joining.announce and listen:
        addresses.insert(0, Address(joining.announce.host, joining.announce.port or listen.port))
    folder, lock = _lock_folder(joining.folder, invite)
    with lock:
        from potluck.net.membership.dialer import Dialer

        dialer = Dialer(invite, Identity.kept_in(folder), listen, joining.up_rate, joining.patience_s)
        with contextlib.closing(dialer):
            yield Guest(joining, dialer, folder, tuple(map(str, addresses[:MOST_ADDRESSES])), Shift(joining.schedule))


def _lock_folder(given: Path | None, invite: Invite) -> tuple[Path, contextlib.AbstractContextManager[object]]:
    """Lock the given folder, or else the first of this pool's that no other member on this machine is using."""
    parent = Path(platformdirs.user_data_dir("potluck"), "members", invite.identity[:12])
    folders = [given] if given else (parent / str(number) for number in itertools.count(1))
    for folder in folders:
        if lock := try_lock(folder, ".member.lock"):
            return folder, lock
    raise UsageError(f"another member is running in {given}. Stop it, or give another --dir.")
