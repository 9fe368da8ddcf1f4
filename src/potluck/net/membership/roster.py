"""A host's folder: its secret, its addresses, who its members are and what they last held.

`potluck members` changes it while the host runs, so each change reads and writes the record under a lock.
"""

import contextlib
import json
import secrets
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

import filelock

from potluck.cache import read_versioned, write_whole
from potluck.errors import UsageError
from potluck.net.transport import identity, invite
from potluck.net.transport.address import Address
from potluck.net.transport.invite import Invite

VERSION = 1
_FILE = "host.json"
_NAME_LETTERS = 40


def _new_secret() -> str:
    return secrets.token_hex(invite.SECRET_BYTES)


@dataclass
class Roster:
    identity: str = ""
    secret: str = field(default_factory=_new_secret)
    port: int = 0  # that it last listened on
    addresses: list[str] = field(default_factory=list)  # in the invite
    members: dict[str, str] = field(default_factory=dict)  # names, by identity
    removed: list[str] = field(default_factory=list)
    edition: str = ""  # of the model that `layers` are of
    layers: dict[str, list[int]] = field(default_factory=dict)  # [start, stop], by identity
    trainer: str = ""  # the client that has claimed the pool for training
    volunteers: bool = False

    @property
    def invite(self) -> Invite:
        return Invite(self.identity, self.secret, tuple(map(Address.parse, self.addresses)), self.volunteers)

    def enrol(self, peer: str, wanted: str) -> str:
        """Give a member the name that it wants, with a number if another has that."""
        taken = {name for other, name in self.members.items() if other != peer}
        wanted = " ".join(wanted.split())[:_NAME_LETTERS] or "member"
        names = (f"{wanted}-{number}" if number > 1 else wanted for number in range(1, len(taken) + 2))
        self.members[peer] = next(name for name in names if name not in taken)
        return self.members[peer]


def try_lock(folder: Path, name: str) -> filelock.AcquireReturnProxy | None:
    """Create a folder and lock it, or return None if another process has it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return filelock.FileLock(folder / name, blocking=False).acquire()
    except filelock.Timeout:
        return None
    except OSError as error:
        raise UsageError(f"cannot write to {folder}: {error.strerror}. Give another --dir.") from error


class HostFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock the folder for as long as a host runs in it."""
        if not (lock := try_lock(self.path, ".host.lock")):
            raise UsageError(f"another host is running in {self.path}. Stop it, or give another --dir.")
        with lock:
            if not self.exists():
                self._write(Roster())
            yield

    def exists(self) -> bool:
        return (self.path / _FILE).exists()

    def remove_keys(self) -> None:
        """Delete the identity and the roster, which ends the invite for good."""
        for name in (identity.FILE, ".host.lock", ".roster.lock", _FILE):
            (self.path / name).unlink(missing_ok=True)

    def read(self) -> Roster:
        if not (path := self.path / _FILE).exists():
            raise UsageError(f"{self.path} is not a host's folder. Give the --dir of `potluck host`.")
        advice = "Restore it, or start a new pool with another --dir"
        fields = read_versioned(path, VERSION, advice)
        blank = asdict(Roster())
        if any(type(fields.get(name)) is not type(value) for name, value in blank.items()):
            raise UsageError(f"{path} is damaged. {advice}.")
        return Roster(**{name: fields[name] for name in blank})

    @contextlib.contextmanager
    def changing(self) -> Iterator[Roster]:
        self.read()
        with filelock.FileLock(self.path / ".roster.lock"):
            before, roster = self.read(), self.read()
            yield roster
            if roster != before:
                self._write(roster)

    def publish(self) -> Invite:
        """Write the invite's file."""
        current = self.read().invite
        write_whole(self.path / invite.FILE, f"{current}\n", private=True)
        return current

    def remove(self, name: str) -> None:
        with self.changing() as roster:
            peer = next((peer for peer, own in roster.members.items() if own == name), None)
            if not peer:
                known = ", ".join(sorted(roster.members.values())) or "none"
                raise UsageError(f"this pool has no member named {name!r}. Its members: {known}.")
            del roster.members[peer]
            roster.removed.append(peer)

    def new_invite(self) -> Invite:
        with self.changing() as roster:
            if not roster.addresses:
                raise UsageError(f"no host has listened in {self.path} yet. Run `potluck host` first.")
            roster.secret = _new_secret()
        return self.publish()

    def _write(self, roster: Roster) -> None:
        text = json.dumps({"version": VERSION} | asdict(roster), indent=2)
        write_whole(self.path / _FILE, text, durable=True, private=True)
