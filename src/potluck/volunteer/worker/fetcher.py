"""A volunteer's download thread: it keeps its base up to date with the host's, from seeders where it can."""

import contextlib
import random
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from potluck.errors import PotluckError, UsageError
from potluck.net.membership.messages import expect
from potluck.net.transport.address import MOST_ADDRESSES, Address
from potluck.net.transport.message import LinkError, PeerBusyError
from potluck.progress import Progress, silent
from potluck.updates.flat_params import Sizes
from potluck.volunteer import pacing
from potluck.volunteer.messages import Blob, Generation, Have, Way
from potluck.volunteer.replica import advance
from potluck.volunteer.store import Store
from potluck.volunteer.transfer import PART_S, open_link
from potluck.volunteer.worker.host_connection import HostConnection

_SEEDERS_TRIED, _SHUN_PATIENCES, _LISTING_S = 3, 30, 5.0
_MOST_MISMATCHES = 3
_KEEPS_DIFFERING = "this machine's copy of the model keeps differing from the host's. Check its disk and RAM."


def patience_s(size_bytes: int) -> float:
    """How long to wait for a seeder, which may have to get the file first, and has others to serve."""
    return 10 + (1 + pacing.Traffic(0, size_bytes).carried()) * size_bytes / pacing.HOME_UP_RATE


@dataclass
class Fetcher:
    connection: HostConnection
    store: Store
    sizes: Sizes
    write_first: Callable[[Path], None] | None  # makes the run's first base from the model's own files
    seeds: bool  # a seeder keeps more generations, to pass on
    progress: Progress

    def __post_init__(self) -> None:
        self._scratch = self.store.folder.parent / "next.bin"
        self._using = threading.Lock()
        self._recent: list[Generation] = []
        self._shunned: dict[str, float] = {}
        self._listing: dict[str, Any] = {}
        self._listed_at = -_LISTING_S
        self._mismatches = 0

    @property
    def version(self) -> int:
        return self._recent[-1].version if self._recent else -1

    @contextlib.contextmanager
    def latest(self) -> Iterator[Generation | None]:
        """The latest base, whose file is not deleted inside the `with`. None while a damaged one is replaced."""
        with self._using:
            yield self._recent[-1] if self._recent else None

    def catch_up(self) -> None:
        self.connection.persist(self._follow)
        self.progress = silent  # later downloads run beside training

    def run(self) -> None:
        while True:
            self.connection.wait(lambda: self.connection.news.version > self.version)
            self.connection.persist(self._follow)

    def _follow(self) -> None:
        store = self.store
        with self.connection.asking("blob") as link:
            link.send(Have(names=tuple(store.names()[:64])))
            first, *rest = expect(link.inbox.get(PART_S).message, Way).generations
        if not store.has(first.base) and not first.version and self.write_first:
            self.write_first(self._scratch)
            self.write_first = None  # if it came out differently, it would again
            store.add(self._scratch)
        self._get(first.base, first.version)
        upcoming = {one.merged.name for one in rest if one.merged}
        self._reach(first, upcoming)
        for generation in rest:
            if generation.merged and not store.has(generation.base):
                self._get(generation.merged, generation.version)
                self._advance(generation.merged, generation.base)
            if generation.merged:
                upcoming.discard(generation.merged.name)
            self._reach(generation, upcoming)

    def _advance(self, merged: Blob, expected: Blob) -> None:
        store = self.store
        with contextlib.suppress(PotluckError):
            advance(store.folder / self._recent[-1].base.name, store.folder / merged.name, self._scratch, self.sizes)
            if store.add(self._scratch) == expected:
                self._mismatches = 0
                return
        self._mismatches += 1
        if self._mismatches >= _MOST_MISMATCHES:
            raise PotluckError(_KEEPS_DIFFERING)
        with self._using:
            self._recent = []
            store.keep_only(())
        raise LinkError("the base was damaged")

    def _reach(self, generation: Generation, upcoming: set[str]) -> None:
        self._scratch.unlink(missing_ok=True)
        with self._using:
            if generation not in self._recent[-1:]:
                self._recent = [*self._recent, generation][-pacing.SNAPSHOT_EVERY if self.seeds else -1 :]
            kept = [one.merged for one in self._recent if self.seeds]
            kept += [one.base for one in self._recent if one == generation or not one.version % pacing.SNAPSHOT_EVERY]
            self.store.keep_only({blob.name for blob in kept if blob} | upcoming)
        self.connection.wake()

    def _get(self, blob: Blob, version: int) -> None:
        def progress(done: int) -> None:
            self.connection.check()
            self.progress("Downloading the model as it is now", done, blob.size_bytes)

        if self.store.has(blob):
            return None
        patience = patience_s(blob.size_bytes)
        for peer, addresses in self._seeders(blob):
            try:
                with contextlib.closing(open_link(self.connection.dialer.open_at(peer, addresses, "blob"))) as link:
                    return self.store.take(link, blob, version, patience, progress)
            except PeerBusyError:
                continue
            except PotluckError:
                self._shunned[peer] = time.monotonic() + _SHUN_PATIENCES * patience
        with self.connection.asking("blob") as link:
            return self.store.take(link, blob, version, None, progress)

    def _seeders(self, blob: Blob) -> list[tuple[str, list[Address]]]:
        """A few seeders to try. A seeder asks only those that the host serves, so that no two wait for each other."""
        now = time.monotonic()
        if self.connection.news.direct or not pacing.Traffic(0, blob.size_bytes).carried():
            return []
        if now > self._listed_at + _LISTING_S or not self._listing:
            self._listed_at, self._listing = now, self.connection.records.read()
        found = []
        for peer, record in self._listing.items():
            with contextlib.suppress(UsageError, TypeError, ValueError, AttributeError):
                is_direct, *places = record
                is_usable = peer != self.connection.dialer.node.identity and now > self._shunned.get(peer, 0)
                if is_usable and (is_direct or not self.seeds):
                    found.append((peer, [Address.parse(place) for place in places[:MOST_ADDRESSES]]))
        return random.sample(found, min(_SEEDERS_TRIED, len(found)))
