"""A crowd in simulated time. The decisions are those of the real `Rounds`, `Grouping`, `Traffic` and `swarm`.

Machines, links and churn are models, in which no packet is lost. `Arithmetic` is where real training can be put in.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from bench.simulator.downloads import Downloads
from bench.simulator.links import Process, carry, send
from bench.simulator.uploads import Uploads
from bench.simulator.world import Costs, Host, Machine, World
from potluck.volunteer.pacing import MOST_MEMBERS, Traffic
from potluck.volunteer.rounds import Rounds
from potluck.volunteer.tasks import Task, may_step
from potluck.volunteer.update_filter import MOST_LATE

__all__ = ["Arithmetic", "Costs", "Machine", "Simulation"]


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
    costs: Costs = field(default_factory=Costs)
    closed_at: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        host = Host(self.traffic.host_rate, self.host_down_rate or self.traffic.host_rate)
        self._world = World(self.rounds, self.traffic, self.machines, host, self.costs)
        self._uploads, self._downloads = Uploads(self._world), Downloads(self._world)
        self._ids, self.totals = map(str, itertools.count()), self._world.totals
        self._step_s: dict[str, float] = {}  # of everyone who has taken part
        self._accepted: dict[str, list[int]] = defaultdict(list)  # the steps of each one's updates
        self._host = self._merge_rounds()
        for machine in self.machines:
            machine.fetched = 0
            self._join(machine)

    @property
    def now(self) -> float:
        return self._world.now

    def replace(self, machine: Machine, name: str) -> None:
        """It leaves without a word, and one like it joins."""
        world, machine.gone = self._world, True
        self.rounds.lose(machine.name)
        self._take_back_unsent(machine.name)
        world.seeders[:] = [one for one in world.seeders if one is not machine]
        self._uploads.grouping.offers.pop(machine.name, None)
        for owner, process in world.processes:
            if owner is machine:
                process.close()
        fresh = Machine(name, machine.step_s, machine.seeds, machine.up_rate, machine.down_rate, machine.exchange_s)
        self.machines[self.machines.index(machine)] = fresh
        self._join(fresh)

    def run(self, until_s: float = float("inf")) -> None:
        world = self._world
        while not self.rounds.ended and world.now < until_s:
            world.now += self.tick_s
            self._uploads.grouping.offers = {one.name: MOST_MEMBERS for one in world.seeders}
            called = self.rounds.called
            for machine in self.machines:
                machine.busy_s -= self.tick_s
                while machine.busy_s <= 0 and self._work(machine, called):
                    pass
                machine.busy_s = max(0.0, machine.busy_s)
            self.totals["present_s"] += self.tick_s * len(self.machines)
            running, world.processes, flows = world.processes, [], []
            for owner, process in running:
                if (own := next(process, None)) is not None:
                    world.processes.append((owner, process))
                    flows += own
            carry(flows, self.tick_s, self.totals)
            self.rounds.due(world.now)
            next(self._host)

    def _join(self, machine: Machine) -> None:
        self._step_s[machine.name] = machine.step_s
        self.rounds.enrol(machine.name)
        self._uploads.grouping.able.add(machine.name)
        self._world.processes.append((machine, self._downloads.follow(machine)))

    def _take_back_unsent(self, name: str) -> None:
        """The steps of its last few rounds have reached only some of the fragments."""
        fragments = self.traffic.fragments
        for sent, steps in zip(range(1, fragments), reversed(self._accepted.pop(name, [])), strict=False):
            self._accept(name, -steps * (1 - sent / fragments))

    def _accept(self, name: str, steps: float) -> None:
        self.totals["accepted_steps"] += steps
        self.totals["accepted_s"] += steps * self._step_s[name]

    def _rebase(self, machine: Machine) -> None:
        machine.version = machine.fetched
        self.arithmetic.rebase(machine)
        for round in [one for one in machine.sent_at if one < machine.version]:
            self.totals["results"] += 1
            self.totals["result_wait_s"] += self.now - machine.sent_at.pop(round)

    def _work(self, machine: Machine, called: int) -> bool:
        """One thing that a volunteer does between steps. Return whether there was any."""
        task, round = machine.task, machine.round
        if not machine.started or not machine.has_data:
            return False
        if machine.fetched > machine.version:
            self._rebase(machine)
        elif not task or not round:
            return self._ask(machine)
        elif machine.done == len(task.batches) or called > task.round:
            if machine.done and machine.sending:
                return False
            if machine.done:
                self.arithmetic.send(machine, task)
                machine.sending, machine.busy_s = task, machine.busy_s + machine.exchange_s
                machine.sent_at[task.round] = self.now
                delivery = self._uploads.deliver(machine, task, machine.done, machine.version)
                self._world.processes.append((machine, delivery))
            machine.task = None
        elif may_step(task.round, round.steps, round.ahead, machine.done, machine.version):
            self.arithmetic.step(machine, task.batches[machine.done], round.first + machine.done * round.stride)
            machine.done, machine.busy_s = machine.done + 1, machine.busy_s + machine.step_s
            self.totals["steps"] += 1
        else:
            return False
        return True

    def _ask(self, machine: Machine) -> bool:
        rounds, world = self.rounds, self._world
        rounds.arrive(machine.name, machine.step_s)
        rounds.hold(machine.name, [machine.sending.id] if machine.sending else [], world.now)
        machine.task = rounds.deal(machine.name, next(self._ids), self.traffic, len(world.seeders), world.now)
        if machine.task:
            machine.round, machine.done = rounds.round_of(machine.task), 0
            if size_bytes := len(machine.task.batches) * self.costs.batch_bytes:
                machine.has_data = False
                world.processes.append((machine, self._get_data(machine, size_bytes)))
        return bool(machine.task)

    def _get_data(self, machine: Machine, size_bytes: int) -> Process:
        yield from send(size_bytes, self._world.host, machine, "data_sent")
        machine.has_data = True

    def _merge_rounds(self) -> Process:
        world, rounds, uploads = self._world, self.rounds, self._uploads
        while True:
            tasks = rounds.due(world.now)
            if tasks is None and not uploads.needs_room():
                yield ()
                continue
            merged = uploads.mergeable()
            fold_s = self.costs.fold_s + 2 * len(merged) * self.traffic.up_bytes / self.costs.read_rate
            yield from world.pause(fold_s if tasks is None else self.traffic.merge_s)
            uploads.kept = [place for place in uploads.kept if place not in merged]
            if tasks is not None:
                self._close(tasks)
            yield ()

    def _close(self, tasks: Sequence[Task]) -> None:
        rounds, world = self.rounds, self._world
        used = self.arithmetic.merge(rounds, tasks)
        for task in itertools.compress(tasks, used):
            self._accept(task.peer, len(task.batches))
            self._accepted[task.peer].append(len(task.batches))
            self.totals["updates"] += 1
            rounds.ledger[task.peer].proven = True
        rounds.close(tasks, used)
        self._downloads.merged_bytes[rounds.version] = self.traffic.bytes_at(world.exchange().down_bits)
        self.closed_at.append(world.now)
        self.churn(self)
