"""Updates on their way to the host, alone or through a group, and the room that they wait in there."""

import contextlib
from dataclasses import dataclass, field

from bench.simulator.links import Process, send
from bench.simulator.world import Machine, World, until
from potluck.volunteer.groups.grouping import Group, Grouping
from potluck.volunteer.groups.sample_size import audit_bytes
from potluck.volunteer.pacing import RECEIVING
from potluck.volunteer.tasks import Task


@dataclass(eq=False)
class _Place:
    updates: float  # its size
    round: int


@dataclass
class _Merging:
    merger: Machine
    deliveries: dict[str, tuple[int, int]] = field(default_factory=dict)  # each task's steps and version
    checking_until: float = 0.0
    is_over: bool = False


class Uploads:
    def __init__(self, world: World) -> None:
        self._world, self._rounds, self._costs = world, world.rounds, world.costs
        self.grouping = Grouping(world.rounds)
        self._merging: dict[Group, _Merging] = {}
        self._queue: list[_Place] = []
        self._arriving: list[_Place] = []
        self.kept: list[_Place] = []
        self._audit_until = 0.0

    def deliver(self, machine: Machine, task: Task, steps: int, version: int) -> Process:
        world, size_bytes = self._world, self._bytes(task, 2)
        yield from world.pause(machine.exchange_s)
        if world.exchange().group_size > 1:
            yield from world.pause(size_bytes / self._costs.list_rate)
        while self._rounds.awaited(task.peer, task.id):
            if group := self.grouping.place(task, world.exchange(), world.now):
                yield from self._through(group, machine, task, steps, version)
            else:
                yield from self._to_host(machine, size_bytes, task.round, "volunteers_sent", iter(()))
                if self._rounds.awaited(task.peer, task.id):
                    self._rounds.deliver(task, steps, version, 0.0, world.now)
        machine.sending = None

    def mergeable(self) -> list[_Place]:
        return [place for place in self.kept if place.round <= self._rounds.version]

    def needs_room(self) -> bool:
        is_blocked = any(place.round <= self._rounds.version and not self._fits(place) for place in self._queue[:1])
        return is_blocked and 3 * sum(place.updates for place in self.mergeable()) >= self._costs.room

    def _bytes(self, task: Task, bits: int) -> float:
        units = self._rounds.units
        share = sum(units[task.slice.first : task.slice.stop]) / sum(units) if task.slice else 1
        return share * self._world.traffic.bytes_at(bits)

    def _through(self, group: Group, machine: Machine, task: Task, steps: int, version: int) -> Process:
        world, size_bytes = self._world, self._bytes(task, 2)
        if group not in self._merging:
            self._merging[group] = _Merging(next(one for one in world.seeders if one.name == group.merger))
            world.processes.append((None, self._supervise(group)))
        merging = self._merging[group]
        merging.deliveries[task.id] = steps, version
        try:
            if merging.merger is not machine:
                for flows in send(size_bytes, machine, merging.merger, "gathered"):
                    if merging.is_over:
                        return
                    yield flows
            merging.checking_until = max(world.now, merging.checking_until) + size_bytes / self._costs.list_rate
            yield from world.pause(merging.checking_until - world.now)
            group.reports[task.id] = True
            yield from until(lambda: merging.is_over)
        finally:
            group.reports.setdefault(task.id, False)

    def _supervise(self, group: Group) -> Process:
        merging, succeeded = self._merging[group], False
        with contextlib.closing(self._merge(group, merging)) as process:
            while not (succeeded or merging.merger.gone or self.grouping.is_overdue(group, self._world.now)):
                if (flows := next(process, None)) is None:
                    succeeded = True
                else:
                    yield flows
        self._world.totals["groups" if succeeded else "failed_groups"] += 1
        self.grouping.end(group, succeeded)
        self._merging.pop(group).is_over = True

    def _merge(self, group: Group, merging: _Merging) -> Process:
        world, costs, merger, first = self._world, self._costs, merging.merger, group.members[0]
        while (tasks := self.grouping.due(group, world.now)) is None:
            yield ()
        size_bytes = self._bytes(first, 2)
        half_audit_bytes = len(tasks) * audit_bytes(int(size_bytes)) / 2

        def check() -> Process:
            yield from send(half_audit_bytes, merger, world.host, "mergers_sent")
            self._audit_until = max(world.now, self._audit_until) + size_bytes / costs.read_rate
            yield from world.pause(self._audit_until - world.now)

        yield from send(half_audit_bytes, merger, world.host, "mergers_sent")
        yield from world.pause(size_bytes * (len(tasks) / costs.read_rate + 1 / costs.encode_rate))
        sum_bytes = self._bytes(first, group.exchange.sum_bits)
        yield from self._to_host(merger, sum_bytes, first.round, "mergers_sent", check())
        for task in tasks:
            if self._rounds.awaited(task.peer, task.id):
                self._rounds.deliver(task, *merging.deliveries[task.id], 0.0, world.now)

    def _to_host(self, sender: Machine, size_bytes: float, round: int, account: str, check: Process) -> Process:
        place = _Place(size_bytes / self._world.traffic.up_bytes, round)
        self._queue.append(place)
        self._queue.sort(key=lambda one: one.round)
        try:
            yield from until(lambda: place is self._queue[0] and self._fits(place))
            self._arriving.append(self._queue.pop(0))
            yield from send(size_bytes, sender, self._world.host, account)
            yield from check
            self.kept.append(place)
        finally:
            for places in (self._queue, self._arriving):
                if place in places:
                    places.remove(place)

    def _fits(self, place: _Place) -> bool:
        """Updates for a later round leave half of the room to the others."""
        places, room = [place, *self._arriving, *self.kept], self._costs.room
        early = sum(one.updates for one in places if one.round > self._rounds.version)
        if len(self._arriving) >= RECEIVING or (place.round > self._rounds.version and 2 * early > room):
            return False
        return sum(one.updates for one in places) <= room
