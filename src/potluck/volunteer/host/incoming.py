"""Updates that are arriving or waiting, in a room of fixed size. When it is full, senders wait for a merge."""

import contextlib
import secrets
import shutil
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from potluck.cache import sync_folder
from potluck.net.transport.link import Link
from potluck.net.transport.message import ProtocolError
from potluck.volunteer.host.coordinator import Coordinator
from potluck.volunteer.host.disk import room_bytes
from potluck.volunteer.host.host_state import GroupSum
from potluck.volunteer.pacing import LONGEST_S, RECEIVING
from potluck.volunteer.tasks import Task
from potluck.volunteer.update_filter import Verdict

_SLOW, _LEAST_PATIENCE_S = 8, 60.0  # transfers that take this many times the usual may keep half of the room


@dataclass(eq=False)
class _Place:
    size_bytes: int
    round: int
    since: float = 0.0
    cut: Callable[[], None] = lambda: None


class Incoming:
    """Its records change only under the coordinator's lock."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator, self._lock, self._state = coordinator, coordinator.lock, coordinator.state
        self._folder, self._room_bytes = coordinator.terms.incoming, room_bytes(coordinator.terms.moving)
        self._queue: list[_Place] = []
        self._arriving: dict[Path, _Place] = {}
        self._paces = deque[float](maxlen=RECEIVING)  # seconds a byte
        self._folder.mkdir(exist_ok=True)
        for path in filter(Path.is_dir, self._folder.iterdir()):
            shutil.rmtree(path)
        self._kept = {
            path: _Place(path.stat().st_size, task.round)
            for task in self._state.rounds.tasks.values()
            if (path := self.path_of(task)).exists()
        }
        self.tidy()

    @contextlib.contextmanager
    def receiving(self, size_bytes: int, round: int, link: Link) -> Iterator[Path]:
        """Wait for room, and give a path to write an update to. It is deleted at the end, unless it was kept."""
        if 2 * size_bytes > self._room_bytes:
            raise ProtocolError("it offers an update that is too large")
        place = _Place(size_bytes, round, self._coordinator.now, link.close)
        with contextlib.ExitStack() as leaving:
            leaving.callback(self._leave, place)
            path = Path(leaving.enter_context(tempfile.TemporaryDirectory(dir=self._folder)), "update")
            with self._lock:
                self._queue.append(place)
            while not self._enter(place, path):
                if link.inbox.poll(min(0.5, 0.01 + (self._coordinator.now - place.since) / 10)):
                    raise ProtocolError("it sent its update before it was asked to")
            yield path

    def keep(self, path: Path, task: Task) -> None:
        """Keep a task's update. The caller holds the lock, delivers the task under it, and then calls `commit`."""
        self._keep(path, task.id)

    def keep_sum(self, path: Path, verdicts: Mapping[str, Verdict], gain: float, round: int) -> None:
        """The same for a group's weighted mean, with the verdict on each of its tasks, by id."""
        name = f"sum-{secrets.token_hex(8)}"
        self._keep(path, name)
        self._state.sums |= {id: GroupSum(name, verdict, gain, round) for id, verdict in verdicts.items()}

    def commit(self) -> None:
        """Call it before a volunteer hears that it need not send its update again."""
        sync_folder(self._folder)
        self._coordinator.save()

    def path_of(self, task: Task) -> Path:
        group = self._state.sums.get(task.id)
        return self._folder / (group.file if group else task.id)

    def expected(self) -> int:
        """The number of updates that the present round may get."""
        with self._lock:
            return sum(task.round <= self._state.rounds.version for task in self._state.rounds.tasks.values())

    def needs_room(self, patience_s: float) -> bool:
        """Whether to merge what is here. A few make that worth its time, or else someone has waited too long."""
        with self._lock:
            mergeable = sum(one.size_bytes for one in self._kept.values() if not self._is_early(one))
            blocked = next((one for one in self._queue if self._may_come(one) and not self._fits(one)), None)
            if not (mergeable and blocked):
                return False
            return 3 * mergeable >= self._room_bytes or self._coordinator.now > blocked.since + patience_s

    def tidy(self) -> None:
        """Delete the updates that are merged, or that no task names. The host's state must be saved as it is."""
        with self._lock:
            state, tasks = self._state, self._state.rounds.tasks
            state.sums = {id: group for id, group in state.sums.items() if id in tasks}
            waiting = (task for task in tasks.values() if task.delivered is not None)
            needed = {self.path_of(task) for task in waiting if task.id not in state.outer.verdicts}
            for path in filter(Path.is_file, self._folder.iterdir()):
                if path not in needed:
                    path.unlink()
            self._kept = {path: place for path, place in self._kept.items() if path in needed}

    def _keep(self, path: Path, name: str) -> None:
        path.rename(self._folder / name)
        self._kept[self._folder / name] = place = self._arriving.pop(path)
        self._paces.append((self._coordinator.now - place.since) / place.size_bytes)

    def _enter(self, place: _Place, path: Path) -> bool:
        with self._lock:
            if not self._may_come(place):
                return False
            if len(self._arriving) >= RECEIVING or not self._fits(place):
                slow = list(filter(self._is_slow, self._arriving.values()))
            else:
                self._queue.remove(place)
                self._arriving[path], place.since = place, self._coordinator.now
                return True
        if 2 * len(slow) > RECEIVING or 2 * sum(one.size_bytes for one in slow) > self._room_bytes:
            slow[-1].cut()  # the latest to begin, which loses the least
        return False

    def _leave(self, place: _Place) -> None:
        with self._lock:
            self._queue = [one for one in self._queue if one is not place]
            self._arriving = {path: one for path, one in self._arriving.items() if one is not place}

    def _is_early(self, place: _Place) -> bool:
        return place.round > self._state.rounds.version

    def _may_come(self, place: _Place) -> bool:
        """Updates for a later round cannot be merged yet, so they leave half of the room to the others."""
        if not self._is_early(place):
            return True
        early = filter(self._is_early, (place, *self._arriving.values(), *self._kept.values()))
        return 2 * sum(one.size_bytes for one in early) <= self._room_bytes

    def _fits(self, place: _Place) -> bool:
        """Whether there is room for it, and for those of the present round that came before it."""
        ahead = [one for one in self._queue[: self._queue.index(place)] if not self._is_early(one)]
        places = place, *ahead, *self._arriving.values(), *self._kept.values()
        return sum(one.size_bytes for one in places) <= self._room_bytes

    def _is_slow(self, place: _Place) -> bool:
        patience_s = _SLOW * median(self._paces) * place.size_bytes if self._paces else LONGEST_S
        return self._coordinator.now > place.since + max(_LEAST_PATIENCE_S, patience_s)
