"""Keeping a volunteer's base level with the host's, on a thread of its own."""

import contextlib
import random
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from potluck.errors import PotluckError, UsageError
from potluck.net.membership.messages import expect
from potluck.net.transport.address import MOST_ADDRESSES, Address
from potluck.net.transport.message import LinkError
from potluck.progress import Progress
from potluck.updates.flat_params import Sizes
from potluck.volunteer import pacing
from potluck.volunteer.messages import Blob, Generation, Have, Way
from potluck.volunteer.replica import advance
from potluck.volunteer.store import Store
from potluck.volunteer.transfer import PART_S, open_link
from potluck.volunteer.worker.host_connection import HostConnection

_SEEDERS_TRIED, _SHUN_PATIENCES, _LISTING_S = 3, 30, 5.0
_MOST_MISMATCHES = 3


def patience_s(size_bytes: int) -> float:
    """With a seeder, which may have to get the file first, and has others to serve."""
    return 10 + (1 + pacing.Traffic(0, size_bytes).carried()) * size_bytes / pacing.HOME_UP_RATE


class Fetcher:
    """`write_first` makes the run's first base from the model's own files. A seeder keeps more, to pass on."""

    def __init__(
        self,
        connection: HostConnection,
        store: Store,
        sizes: Sizes,
        write_first: Callable[[Path], None],
        seeds: bool,
        progress: Progress,
    ) -> None:
        self._connection, self._store, self._sizes, self._seeds, self._progress = (
            connection,
            store,
            sizes,
            seeds,
            progress,
        )
        self._write_first: Callable[[Path], None] | None = write_first
        self._scratch, self._using = store.folder.parent / "next.bin", threading.Lock()
        self._recent: list[Generation] = []
        self._shunned: dict[str, float] = {}
        self._listing: tuple[float, dict[str, Any]] = (-_LISTING_S, {})
        self._mismatches, self.caught_up = 0, False

    @property
    def version(self) -> int:
        return self._recent[-1].version if self._recent else -1

    @contextlib.contextmanager
    def latest(self) -> Iterator[tuple[Generation, Path] | None]:
        """The file stays inside. There is none while a damaged one is replaced."""
        with self._using:
            yield next(((one, self._store.folder / one.base.name) for one in self._recent[-1:]), None)

    def catch_up(self) -> None:
        self._connection.persist(self._follow)
        self.caught_up = True

    def run(self) -> None:
        while True:
            self._connection.wait(lambda: self._connection.news.version > self.version)
            self._connection.persist(self._follow)

    def _follow(self) -> None:
        store = self._store
        with self._connection.asking("blob") as link:
            link.send(Have(names=tuple(store.names()[:64])))
            first, *rest = expect(link.inbox.get(PART_S).message, Way).generations
        if not store.has(first.base) and not first.version and self._write_first:
            self._write_first(self._scratch)
            self._write_first = None  # if it came out differently, it would again
            store.add(self._scratch)
        self._get(first.base, first.version)
        upcoming = {one.merged.name for one in rest if one.merged}
        self._reach(first, upcoming)
        for generation in rest:
            if generation.merged and not store.has(generation.base):
                self._get(generation.merged, generation.version)
                self._advance(generation.merged, generation.base)
            self._reach(generation, upcoming := upcoming - {generation.merged.name if generation.merged else ""})

    def _advance(self, merged: Blob, expected: Blob) -> None:
        store = self._store
        with contextlib.suppress(PotluckError):
            advance(store.folder / self._recent[-1].base.name, store.folder / merged.name, self._scratch, self._sizes)
            if store.add(self._scratch) == expected:
                self._mismatches = 0
                return
        if (count := self._mismatches + 1) >= _MOST_MISMATCHES:
            raise PotluckError(
                "this machine's copy of the model keeps differing from the host's. Check its disk and RAM."
            )
        with self._using:
            self._recent, self._mismatches = [], count
            store.keep_only(())
        raise LinkError("the base was damaged")

    def _reach(self, generation: Generation, upcoming: set[str]) -> None:
        self._scratch.unlink(missing_ok=True)
        with self._using:
            if generation not in self._recent[-1:]:
                self._recent = [*self._recent, generation][-pacing.SNAPSHOT_EVERY if self._seeds else -1 :]
            kept = [one.merged for one in self._recent if self._seeds]
            kept += [one.base for one in self._recent if one == generation or not one.version % pacing.SNAPSHOT_EVERY]
            self._store.keep_only({blob.name for blob in kept if blob} | upcoming)
        self._connection.wake()

    def _get(self, blob: Blob, version: int) -> None:
        def progress(done: int) -> None:
            self._connection.check()
            if not self.caught_up:
                self._progress("Downloading the model as it is now", done, blob.size_bytes)

        if self._store.has(blob):
            return None
        for peer, addresses in self._seeders(blob):
            try:
                stream = self._connection.dialer.open_at(peer, addresses, "blob")
                with contextlib.closing(open_link(stream)) as link:
                    return self._store.take(link, blob, version, patience_s(blob.size_bytes), progress)
            except PotluckError as error:
                if "busy" not in str(error) and "does not have" not in str(error):
                    self._shunned[peer] = time.monotonic() + _SHUN_PATIENCES * patience_s(blob.size_bytes)
        with self._connection.asking("blob") as link:
            return self._store.take(link, blob, version, None, progress)

    def _seeders(self, blob: Blob) -> list[tuple[str, list[Address]]]:
        """A seeder asks only those that the host serves, so that no two wait for each other."""
        now = time.monotonic()
        if self._connection.news.direct or not pacing.Traffic(0, blob.size_bytes).carried():
            return []
        if now > self._listing[0] + _LISTING_S or not self._listing[1]:
            self._listing = now, self._connection.records.read()
        found = []
        for peer, record in self._listing[1].items():
            with contextlib.suppress(UsageError, TypeError, ValueError, AttributeError):
                is_first, *places = record
                if (
                    peer != self._connection.dialer.node.identity
                    and now > self._shunned.get(peer, 0)
                    and (is_first or not self._seeds)
                ):
                    found.append((peer, [Address.parse(place) for place in places[:MOST_ADDRESSES]]))
        return random.sample(found, min(_SEEDERS_TRIED, len(found)))
