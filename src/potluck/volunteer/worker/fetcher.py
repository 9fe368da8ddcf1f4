"""A volunteer's download thread: it keeps its base up to date with the host's, from seeders where it can."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from potluck.errors import PotluckError
from potluck.net.membership.messages import expect
from potluck.progress import Progress, silent
from potluck.updates.flat_params import Sizes
from potluck.volunteer import pacing
from potluck.volunteer.messages import LISTED_NAMES, Blob, Generation, Have, Way
from potluck.volunteer.replica import advance
from potluck.volunteer.store import Store
from potluck.volunteer.transfer import PART_S
from potluck.volunteer.worker.download import Download
from potluck.volunteer.worker.host_connection import HostConnection
from potluck.volunteer.worker.lean_base import DamagedError, LeanBase

_SPREADING = 2  # the newest generations, which seeders may not have yet
_MOST_MISMATCHES = 3
_KEEPS_DIFFERING = "this machine's copy of the model keeps differing from the host's. Check its disk and RAM."


@dataclass
class Fetcher:
    connection: HostConnection
    store: Store
    sizes: Sizes
    write_first: Callable[[Path], None] | None  # makes the run's first base from the model's own files
    seeds: bool  # a seeder keeps more generations, to pass on
    progress: Progress
    lean: LeanBase | None = None  # a slice volunteer's base, which is then the only one
    fragments: int = 1

    def __post_init__(self) -> None:
        self._scratch = self.store.folder.parent / "next.bin"
        self._using, self._next, self._following = threading.Lock(), threading.Lock(), threading.Lock()
        self._recent: list[Generation] = []
        self._shunned: dict[str, float] = {}
        self._mismatches = 0
        self._snapshot_every = pacing.SNAPSHOT_EVERY * self.fragments

    @property
    def version(self) -> int:
        return self._recent[-1].version if self._recent else -1

    @contextlib.contextmanager
    def latest(self) -> Iterator[Generation | None]:
        """The latest base, whose file stays as it is inside the `with`. None while a damaged one is replaced."""
        with self._turn():
            yield self._recent[-1] if self._recent else None

    def catch_up(self) -> None:
        self.connection.persist(self._follow)
        self.progress = silent  # later downloads run beside training

    def run(self) -> None:
        while True:
            self.connection.wait(lambda: self.connection.news.version > self.version)
            self.connection.persist(self._follow)

    def go_lean(self, lean: LeanBase) -> None:
        """From now on keep only this base."""
        with self._following:
            self.lean = lean
        self.catch_up()

    def stop(self) -> None:
        """Let a change to the base finish, and allow no other. A lean one that is half changed would be lost."""
        with self._next:
            self._using.acquire()

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Hold the base. Whoever waits for it is next, however soon its holder wants it again."""
        with self._next:
            self._using.acquire()
        try:
            yield
        finally:
            self._using.release()

    def _follow(self) -> None:
        with self._following:
            try:
                self._follow_way()
            except DamagedError:
                self._mismatches += 1
                if self._mismatches >= _MOST_MISMATCHES:
                    raise PotluckError(_KEEPS_DIFFERING) from None
                self._drop_base()
                self.store.keep_only(())
                raise

    def _follow_way(self) -> None:
        store, lean = self.store, self.lean
        names = [lean.name, *store.names()] if lean and lean.name else store.names()
        with self.connection.asking("blob") as link:
            link.send(Have(names=tuple(names[: LISTED_NAMES * self.fragments])))
            way = expect(link.inbox.get(PART_S).message, Way)
        first, *rest = way.generations
        if lean and not self._has(first.base):
            self._drop_base()  # to make room for the next
        if not self._has(first.base) and not first.version and self.write_first:
            self.write_first(self._scratch)
            self.write_first = None  # if it came out differently, it would again
            store.add(self._scratch)
        if not self._has(first.base):
            self._get(first.base, first.version, way)
        upcoming = {one.merged.name for one in rest if one.merged}
        self._reach(first, upcoming)
        for generation in rest:
            if generation.merged and not self._has(generation.base):
                self._get(generation.merged, generation.version, way)
                if not lean:
                    self._advance(generation.merged, generation.base)
            if generation.merged:
                upcoming.discard(generation.merged.name)
            self._reach(generation, upcoming)
            if generation.merged:
                self._mismatches = 0

    def _has(self, base: Blob) -> bool:
        return self.store.has(base) or bool(self.lean and self.lean.name == base.name)

    def _drop_base(self) -> None:
        with self._turn():
            self._recent = []
            if self.lean:
                self.lean.discard()

    def _advance(self, merged: Blob, expected: Blob) -> None:
        store = self.store
        with contextlib.suppress(PotluckError):
            advance(store.folder / self._recent[-1].base.name, store.folder / merged.name, self._scratch, self.sizes)
            if store.add(self._scratch) == expected:
                return
        raise DamagedError

    def _reach(self, generation: Generation, upcoming: set[str]) -> None:
        self._scratch.unlink(missing_ok=True)
        with self._turn():
            if self.lean:
                try:
                    self.lean.reach(generation, self.store)
                except BaseException:
                    self._recent = []  # before anyone reads what is left of it
                    raise
            if generation not in self._recent[-1:]:
                self._recent = [*self._recent, generation][-self._snapshot_every if self.seeds else -1 :]
            kept = [one.merged for one in self._recent if self.seeds]
            kept += [one.base for one in self._recent if one == generation or not one.version % self._snapshot_every]
            self.store.keep_only({blob.name for blob in kept if blob} | upcoming)
        self.connection.wake()

    def _get(self, blob: Blob, version: int, way: Way) -> None:
        """The newest merged updates come down the tree as they spread. Anything older, any seeder may have."""

        def progress(done: int) -> None:
            self.progress("Downloading the model as it is now", done, blob.size_bytes)

        if not self.store.has(blob):
            is_new = blob in [one.merged for one in way.generations[-_SPREADING:]]
            sources = way.parents if is_new else way.seeders
            Download(self.connection, self.store, blob, version, sources, is_new, self._shunned).run(progress)
