"""Joining: first all that can be refused quickly, and the host's welcome. Then the slow imports."""

import contextlib
import itertools
import os
import socket
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import filelock
import platformdirs

from potluck.cache import POOLED, cache_folder
from potluck.errors import UsageError
from potluck.net.address import MOST_ADDRESSES, Address, free_address
from potluck.net.identity import Identity
from potluck.net.invite import Invite
from potluck.progress import Progress
from potluck.resources import Resources

if TYPE_CHECKING:
    from potluck.pool.contact import Contact
    from potluck.pool.messages import Description
    from potluck.pool.mirror import Mirror


@dataclass(frozen=True)
class Joining:
    folder: Path | None
    name: str | None
    model: Path | None
    listen: Address | None
    announce: Address | None
    up_rate: float | None
    quant: str | None

    @property
    def shown_name(self) -> str:
        return (self.name or socket.gethostname()).encode(errors="replace").decode()[:100]


@contextlib.contextmanager
def equipped(invite: Invite, joining: Joining) -> Iterator[tuple["Contact", Path, list[str]]]:
    """This machine on the network, its folder, and the addresses at which others may reach it."""
    if joining.model and not joining.model.exists():
        raise UsageError(
            f"--model must be a folder or a GGUF file with the host's model, and there is no {joining.model}."
        )
    listen = free_address(joining.listen) if joining.listen else None
    addresses = listen.spelled_out() if listen else []
    if joining.announce and listen:
        addresses.insert(0, Address(joining.announce.host, joining.announce.port or listen.port))
    with _claimed(joining.folder, invite) as folder:
        from potluck.pool.contact import Contact

        with contextlib.closing(Contact(invite, Identity.kept_in(folder), listen, joining.up_rate)) as contact:
            yield contact, folder, [*map(str, addresses[:MOST_ADDRESSES])]


def open_mirror(contact: "Contact", joining: Joining, folder: Path, description: "Description") -> "Mirror":
    from potluck.pool.mirror import Mirror, weights_in

    if joining.model and not weights_in(joining.model, description):
        raise UsageError(
            f"{joining.model} does not hold the host's model, {description.name}: its weights' files differ. "
            "Leave out --model, and what is needed will be fetched."
        )
    parent = folder / "model" if joining.folder else cache_folder() / POOLED
    return Mirror(description, parent, joining.model, partial(contact.open, "files"))


def run_member(
    contact: "Contact", folder: Path, addresses: list[str], joining: Joining, resources: Resources, progress: Progress,
    note: Callable[[str], None],
) -> NoReturn:  # fmt: skip
    from potluck.net.link import Link
    from potluck.pool.contact import HOST_SILENCE_S

    def checked_mirror(description: "Description") -> "Mirror":
        description.check_quant(joining.quant)
        return open_mirror(contact, joining, folder, description)

    stream, welcome = contact.dial_first("join", name=joining.shown_name)
    link = Link(stream, silence_s=HOST_SILENCE_S)
    checked_mirror(welcome.description)
    note(f"Joined the pool for {welcome.description.name} as {welcome.name}. Ctrl-C leaves it.")
    from potluck.pool.member.life import Member

    Member(contact, joining.shown_name, addresses, checked_mirror, resources, folder, progress, note).run(link, welcome)


@contextlib.contextmanager
def _claimed(given: Path | None, invite: Invite) -> Iterator[Path]:
    """Without a folder, take the first of this pool's that no other member on this machine is using."""
    parent = Path(platformdirs.user_data_dir("potluck"), "members", invite.identity[:12])
    for folder in [given] if given else (parent / str(number) for number in itertools.count(1)):
        try:
            os.makedirs(folder, exist_ok=True)
            lock = filelock.FileLock(folder / ".member.lock", blocking=False).acquire()
        except filelock.Timeout:
            continue
        except OSError as error:
            raise UsageError(f"cannot write to {folder}: {error.strerror}. Give another --dir.") from error
        with lock:
            yield folder
        return
    raise UsageError(f"another member is running in {given}. Stop it, or give another --dir.")
