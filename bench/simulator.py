"""A crowd in simulated time. The host's decisions are those of the real `Rounds`. Machines, links and churn are models.

A link is shared evenly by its transfers, and the host takes as many at once as the real one. Nothing is lost or resent.
`Arithmetic` is where real training can be put in.
"""

import itertools
import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from potluck.volunteer import pacing
from potluck.volunteer.pacing import HOME_DOWN_RATE, HOME_UP_RATE, RECEIVING, SENDING, Traffic
from potluck.volunteer.rounds import Round, Rounds, Task, may_step
from potluck.volunteer.update_filter import MOST_LATE

SNAPSHOT_UPDATES = 32 / 4.125  # a newcomer's download, in merged updates


@dataclass(eq=False)
class Machine:
    name: str
    step_s: float
    seeds: bool = False
    up_rate: float = HOME_UP_RATE
    down_rate: float = HOME_DOWN_RATE
    exchange_s: float = 0.0  # that writing an update, or taking one in, keeps it from training
    version: int = -1  # of its base; none at first
    fetched: int = -1
    started: bool = False
    task: Task | None = None
    round: Round | None = None
    done: int = 0
    busy_s: float = 0.0
    sending: "Transfer | None" = None
    fetching: "Transfer | None" = None


@dataclass(eq=False)
class Transfer:
    machine: Machine
    left_bytes: float
    version: int
    task: Task | None = None
    steps: int = 0
    seeder: Machine | None = None
    begun: bool = False


class Arithmetic:
    """None at all: every update that is in time is accepted."""

    def rebase(self, machine: Machine) -> None: ...
    def step(self, machine: Machine, batch: int, place: int) -> None: ...
    def send(self, machine: Machine, task: Task) -> None: ...

    def merge(self, rounds: Rounds, tasks: Sequence[Task]) -> list[bool]:
        return [rounds.version - task.version <= MOST_LATE for task in tasks]


@dataclass
class Simulation:
    rounds: Rounds
    traffic: Traffic
    machines: list[Machine]
    tick_s: float
    arithmetic: Arithmetic = field(default_factory=Arithmetic)
    churn: Callable[["Simulation"], None] = lambda _: None  # is called after each round
    host_down_rate: float = 0.0  # if it is not that of its uplink
    now: float = 0.0
    totals: Counter = field(default_factory=Counter)
    closed_at: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._ids, self._chance = map(str, itertools.count()), random.Random(0)
        self._merging: tuple[float, list[Task]] | None = None
        self._uploads: list[Transfer] = []
        self._downloads: list[Transfer] = []
        self._everyone = {machine.name: machine for machine in self.machines}
        for machine in self.machines:
            machine.fetched = 0

    def replace(self, machine: Machine, name: str) -> None:
        """It leaves without a word, and one like it joins."""
        self.rounds.lose(machine.name)
        fresh = Machine(name, machine.step_s, machine.seeds, machine.up_rate, machine.down_rate, machine.exchange_s)
        self.machines[self.machines.index(machine)] = self._everyone[name] = fresh
        for transfers in (self._uploads, self._downloads):
            for one in [one for one in transfers if machine in (one.machine, one.seeder)]:
                transfers.remove(one)
                one.machine.fetching = None

    def run(self, until_s: float = float("inf")) -> None:
        while not self.rounds.ended and self.now < until_s:
            self.now += self.tick_s
            self._seeders = [machine for machine in self.machines if machine.seeds and machine.started]
            called = self.rounds.called
            for machine in self.machines:
                self._fetch(machine)
                machine.busy_s -= self.tick_s
                while machine.busy_s <= 0 and self._work(machine, called):
                    pass
                machine.busy_s = max(0.0, machine.busy_s)
            self.totals["present_s"] += self.tick_s * len(self.machines)
            self._carry()
            self._host()

    def _work(self, machine: Machine, called: int) -> bool:
        """One thing that a volunteer does between steps. Return whether there was any."""
        rounds, task, round = self.rounds, machine.task, machine.round
        if machine.fetched > machine.version:
            machine.version, machine.busy_s = machine.fetched, machine.busy_s + machine.exchange_s
            machine.started |= machine.version >= rounds.version - 1
            self.arithmetic.rebase(machine)
        elif not machine.started:
            return False
        elif not task or not round:
            rounds.arrive(machine.name, machine.step_s)
            rounds.hold(machine.name, [machine.sending.task.id] if machine.sending else [], self.now)
            machine.task = rounds.deal(machine.name, next(self._ids), self.traffic, len(self._seeders), self.now)
            machine.round, machine.done = machine.task and replace(rounds.planned[machine.task.round]), 0
            return bool(machine.task)
        elif machine.done == len(task.batches) or called > task.round:
            if machine.done and machine.sending:
                return False
            if machine.done:
                self.arithmetic.send(machine, task)
                machine.sending = Transfer(machine, self.traffic.up_bytes, machine.version, task, machine.done)
                self._uploads.append(machine.sending)
                machine.busy_s += machine.exchange_s
            machine.task = None
        elif may_step(task.round, round.steps, round.ahead, machine.done, machine.version):
            self.arithmetic.step(machine, task.batches[machine.done], round.first + machine.done * round.stride)
            machine.done, machine.busy_s = machine.done + 1, machine.busy_s + machine.step_s
            self.totals["steps"] += 1
        else:
            return False
        return True

    def _fetch(self, machine: Machine) -> None:
        version = self.rounds.version
        if machine.fetching or machine.fetched == version:
            return
        if machine.fetched < 0:
            size_bytes = self.traffic.down_bytes * SNAPSHOT_UPDATES
            machine.fetching = Transfer(machine, size_bytes, version - version % pacing.SNAPSHOT_EVERY)
        else:
            machine.fetching = Transfer(machine, self.traffic.down_bytes, machine.fetched + 1)
            order = sorted(self.machines, key=lambda one: not one.seeds)
            direct = order[: self.traffic.direct(len(order), len(self._seeders))]
            load = Counter(one.seeder for one in self._downloads)
            able = [one for one in self._seeders if one in direct or not machine.seeds]
            able = [one for one in able if load[one] < self.traffic.carried(one.up_rate)]
            machine.fetching.seeder = self._chance.choice(able) if able and machine not in direct else None
        self._downloads.append(machine.fetching)

    def _carry(self) -> None:
        host_rate = self.host_down_rate or self.traffic.host_rate
        for one in (moving := self._uploads[:RECEIVING]):
            if self._move(one, min(one.machine.up_rate, host_rate / len(moving)), "host_received"):
                self._uploads.remove(one)
                one.machine.sending = None
                if task := self.rounds.awaited(one.machine.name, one.task.id):
                    self.rounds.deliver(task, one.steps, one.version, 0.0, self.now)
        moving = [one for one in self._downloads if not one.seeder]
        moving = sorted(moving, key=lambda one: (not one.begun, one.version))[:SENDING]
        moving += [one for one in self._downloads if one.seeder and one.seeder.fetched >= one.version]
        load = Counter(one.seeder for one in moving)
        for one in moving:
            rate = (one.seeder.up_rate if one.seeder else self.traffic.host_rate) / load[one.seeder]
            if self._move(one, min(rate, one.machine.down_rate), "seeded" if one.seeder else "host_sent"):
                self._downloads.remove(one)
                one.machine.fetched, one.machine.fetching = one.version, None

    def _move(self, transfer: Transfer, rate: float, total: str) -> bool:
        self.totals[total] += (size_bytes := min(transfer.left_bytes, rate * self.tick_s))
        transfer.left_bytes, transfer.begun = transfer.left_bytes - size_bytes, True
        return transfer.left_bytes <= 0

    def _host(self) -> None:
        tasks = self.rounds.due(self.now)
        if not self._merging and tasks is not None:
            self._merging = self.now + self.traffic.merge_s, tasks
        if self._merging and self.now >= self._merging[0]:
            tasks, self._merging = self._merging[1], None
            used = self.arithmetic.merge(self.rounds, tasks)
            for task in itertools.compress(tasks, used):
                self.totals["accepted_steps"] += len(task.batches)
                self.totals["accepted_s"] += len(task.batches) * self._everyone[task.peer].step_s
                self.totals["late_steps"] += len(task.batches) * (self.rounds.version - task.version)
            self.rounds.close(tasks, used)
            self.closed_at.append(self.now)
            self.churn(self)
