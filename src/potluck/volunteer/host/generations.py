"""The host's bases and merged updates: the folders in `state/rounds`, and the store that volunteers download from."""

import shutil
from pathlib import Path

from potluck.cache import sync_folder
from potluck.errors import PotluckError
from potluck.volunteer.chain import Chain
from potluck.volunteer.host.host_state import HostState
from potluck.volunteer.messages import KEPT_GENERATIONS, Generation
from potluck.volunteer.outer_step import BASE, MERGED
from potluck.volunteer.store import Store

_RELEASED_BASE = "base.bin"  # as version 0.1.0 named it, which must not find a base beside files that it cannot read
_ADVICE = "Start a new run from `latest`."


def generation_folder(state: Path, version: int) -> Path:
    return state / "rounds" / str(version)


class Generations:
    """Only the host's main thread changes them. A large model's base gives way while the next is on trial."""

    def __init__(self, state: Path, store: Store, host_state: HostState, is_large: bool) -> None:
        self._state, self._store, self._host_state = state, store, host_state
        self.is_large = is_large
        self.kept = host_state.snapshot_every + 1 if is_large else KEPT_GENERATIONS * host_state.rounds.length.fragments

    def open(self) -> None:
        """Take up the folder as a stop, or version 0.1.0, left it."""
        if [one.version for one in self._host_state.generations[-1:]] != [self._host_state.rounds.version]:
            raise PotluckError(f"{self._state} is damaged: its rounds and its weights do not agree. {_ADVICE}")
        if (released := self.present / _RELEASED_BASE).exists():
            released.replace(self.present / BASE)
        (self._state / "slope.bin").unlink(missing_ok=True)
        base, size_bytes = self.present / BASE, self._host_state.generations[-1].base.size_bytes
        has_given_way = self._host_state.outer.stepped and self.chain()
        if not has_given_way and (not base.exists() or base.stat().st_size != size_bytes):
            raise PotluckError(f"the weights in {self._state} are damaged. {_ADVICE}")
        self.tidy()

    @property
    def present(self) -> Path:
        return generation_folder(self._state, self._host_state.rounds.version)

    @property
    def following(self) -> Path:
        return generation_folder(self._state, self._host_state.rounds.version + 1)

    def chain(self) -> Chain | None:
        """A large model's present base, from its last snapshot, if the store has all that this takes."""
        if not self.is_large:
            return None
        first, *rest = self._host_state.since_snapshot()
        merged = [one.merged for one in rest if one.merged]
        if not all(map(self._store.has, [first.base, *merged])):
            return None
        return Chain(self._store.folder / first.base.name, tuple(self._store.folder / one.name for one in merged))

    def add_following(self, has_changed: bool) -> Generation:
        """Put what the outer step wrote into the store, and on the disk."""
        last, folder = self._host_state.generations[-1], self.following
        version = last.version + 1
        is_snapshot = not version % self._host_state.snapshot_every
        base = self._store.add(folder / BASE) if has_changed or is_snapshot else last.base
        merged = self._store.add(folder / MERGED) if has_changed else None
        for one in (folder, folder.parent, self._store.folder, self._state):
            sync_folder(one)
        return Generation(version=version, base=base, merged=merged)

    def tidy(self) -> None:
        """Delete the files that the host's state no longer names."""
        is_on_trial = self._host_state.outer.stepped
        for path in self.present.parent.iterdir():
            if path != self.present and not (is_on_trial and path == self.following):
                shutil.rmtree(path)
        self._store.keep_only(self._host_state.blobs(), at_once=self.is_large)
        if is_on_trial and self.chain():
            (self.present / BASE).unlink(missing_ok=True)
