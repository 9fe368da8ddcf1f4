"""The scheduler of DiLoCo's rounds: who trains on what, and until when. Plain data, with no sockets, clock or tensors.

A round is *called* a little after a third of its volunteers have taken all its steps: the others then send what they
have. It *closes* once their updates are in, or half of them and a deadline has passed. Meanwhile the next has begun.
"""

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

from potluck.volunteer import pacing
from potluck.volunteer.coverage import Coverage
from potluck.volunteer.pacing import Traffic
from potluck.volunteer.slices import Slice
from potluck.volunteer.tasks import Length, Round, Task
from potluck.volunteer.update_filter import MOST_LATE, Account

_LEAST_STEP_S, _LEAST_DEADLINE_S, _STALLED_S = 1e-4, 2.0, 60.0
_MOST_FASTER = 1.5  # times a round's steps. A volunteer's speed is its own word, and its weight follows its steps


@dataclass
class Rounds:
    length: Length
    version: int = 0  # the number of rounds that have closed
    planned: dict[int, Round] = field(default_factory=dict)  # the rounds that have not closed
    tasks: dict[str, Task] = field(default_factory=dict)
    ledger: dict[str, Account] = field(default_factory=dict)
    dealt: int = 0  # batches handed out, counted across epochs
    returned: list[int] = field(default_factory=list)  # batches to be dealt again
    position: int = 0  # the end of the last round that changed the model
    last_s: float = 0.0  # what the last round's steps took
    gathering_s: float = 0.0  # what rounds have lately taken from their call until they were due
    ended: bool = False
    coverage: Coverage = field(default_factory=Coverage)
    false_mergers: list[str] = field(default_factory=list)  # that have failed an audit, and never merge again
    recent: dict[str, list[tuple[int, int]]] = field(default_factory=dict)  # each one's last fragments, with steps

    def __post_init__(self) -> None:
        self.present: dict[str, float] = {}  # each ready volunteer's seconds for a step, or 0 if unknown
        self.units: Sequence[int] = ()  # the values in each of the model's units, if slices may be dealt
        self.shares: dict[str, float] = {}  # of the model, that each volunteer can train

    @property
    def called(self) -> int:
        """The number of rounds that have been called."""
        return self.version + sum(one.called is not None for one in self.planned.values())

    @property
    def expected(self) -> int:
        """The number of rounds that the run will have, at the length of the latest."""
        if not (last := self.planned.get(self.version + len(self.planned) - 1)):
            return self.version if self.ended else self.version + 1
        return self.version + len(self.planned) + max(0, -(-(self.length.steps - last.end) // (last.end - last.first)))

    def enrol(self, peer: str) -> None:
        self.ledger.setdefault(peer, Account())

    def arrive(self, peer: str, step_s: float = 0.0, share: float | None = None) -> None:
        """Mark a volunteer as ready to train."""
        self.enrol(peer)
        if share:
            self.shares[peer] = share
        self.present[peer] = max(step_s, _LEAST_STEP_S) if step_s else self.present.get(peer, 0.0)

    def lose(self, peer: str) -> None:
        """Mark a volunteer as away. Its tasks wait for it until they would be too late."""
        self.present.pop(peer, None)

    def hold(self, peer: str, holding: Collection[str], now: float) -> None:
        """A volunteer is between tasks. It has updates on their way for `holding`, and has given up any other."""
        self._give_back(lambda task: task.peer == peer and task.delivered is None and task.id not in holding)
        for task in self.tasks.values():
            if task.peer == peer and task.finished is None:
                task.finished = now

    def deal(self, peer: str, id: str, traffic: Traffic, seeders: int, now: float) -> Task | None:
        """The volunteer's next task, or None if it must wait."""
        if self._is_all_dealt:  # with no other batches left, absent volunteers' tasks cannot wait for them
            self._give_back(lambda task: task.delivered is None and task.peer not in self.present)
        own = {task.round for task in self.tasks.values() if task.peer == peer}
        number = next((one for one in (self.called, self.called + 1) if one not in own), None)
        if number is None or number > self.version + MOST_LATE or self.ledger[peer].dropped:
            return None
        if not (round := self.planned.get(number) or self._plan(number, traffic, seeders, now)):
            return None
        steps = self._steps_for(peer, round)
        batches, self.returned = self.returned[:steps], self.returned[steps:]
        end = min(self.dealt + steps - len(batches), self.length.steps if self.length.shared else 1 << 62)
        batches += range(self.dealt, end)
        self.dealt = end
        if self._may_be_last(round):
            round.fragment = None
        if batches:
            slice, fragment = self._deal_slice(peer, number, round.fragment)
            self.tasks[id] = Task(id, peer, number, batches, slice=slice, fragment=fragment)
        return self.tasks.get(id)

    def round_of(self, task: Task) -> Round:
        """A task's round as its volunteer is told it, with more steps if it was dealt more."""
        round = self.planned[task.round]
        steps = max(round.steps, len(task.batches))
        return replace(round, steps=steps, ahead=round.ahead * steps // round.steps)

    def cycles_since(self, version: int, now: int | None = None) -> int:
        """An update's staleness: the results for its own fragment that a base of this version lacks."""
        return ((self.version if now is None else now) - version) // self.length.fragments

    def earlier_steps(self, task: Task) -> int:
        """Its volunteer's steps from when it last sent this fragment to this task; or their mean over all fragments."""
        numbers = range(self.length.fragments) if task.fragment is None else [task.fragment]
        unsent = dict.fromkeys(numbers, 0)
        for sent, steps in self.recent.get(task.peer, ()):
            unsent = {number: 0 if number == sent else own + steps for number, own in unsent.items()}
        return sum(unsent.values()) // len(unsent)

    def awaited(self, peer: str, id: str) -> Task | None:
        task = self.tasks.get(id)
        return task if task and task.peer == peer and task.delivered is None else None

    def deliver(self, task: Task, steps: int, version: int, loss: float, now: float) -> None:
        """Record a task's update. The batches that it did not get to are dealt again."""
        self.returned = sorted([*self.returned, *task.batches[steps:]])
        task.earlier_steps, recent = self.earlier_steps(task), self.recent.pop(task.peer, [])
        if task.fragment is not None:  # two cycles bound what skipping a fragment can gain
            self.recent[task.peer] = [*recent, (task.fragment, steps)][-2 * self.length.fragments :]
        task.cut_short = steps < len(task.batches)
        task.batches = task.batches[:steps]
        task.version, task.loss, task.delivered = version, loss, now
        task.finished = now if task.finished is None else task.finished

    def due(self, now: float) -> list[Task] | None:
        """Call a round if it is time. Return the updates to merge, if one closes."""
        if (round := self.planned.get(self.called)) and self._is_over(self.called, round, now):
            if following := self.planned.get(self.called + 1):
                following.started = now
            round.called, round.deadline = now, None
            self.last_s = now - round.started
        if not (round := self.planned.get(self.version)) or round.called is None:
            return None
        live = self._live(self.version)
        delivered = sum(task.delivered is not None for task in live)
        taken_s = round.called - round.started
        if round.deadline is None and 2 * delivered >= len(live):
            share = max(0.25, min(1.0, 2 / round.steps))  # a step that has begun is finished
            round.deadline = now + max(_LEAST_DEADLINE_S, now - round.called, share * taken_s)
        patience_s = max(_STALLED_S, 2 * taken_s, round.patience_s if round.fragment is None else 0.0)
        stalled = (delivered or self._others(live)) and now > round.called + patience_s
        if delivered < len(live) and now < (round.deadline or math.inf) and not stalled:
            return None
        if not round.is_due:
            round.is_due, self.gathering_s = True, pacing.lately_s(self.gathering_s, now - round.called)
        return self.arrived()

    def arrived(self) -> list[Task]:
        """The tasks whose updates can go into the present round, in the order of their arrival."""
        tasks = [task for task in self.tasks.values() if task.round <= self.version and task.delivered is not None]
        return sorted(tasks, key=lambda task: task.delivered or 0.0)

    def close(self, tasks: Sequence[Task], used: Sequence[bool], undone: bool = False) -> None:
        """A round that used no update, or that was `undone`, does not count towards the run's length."""
        round = self.planned.pop(self.version)
        if any(used) and not undone:
            self.position = round.end
        elif not self.length.shared:
            for later in self.planned.values():
                later.first -= round.end - round.first
        merged = [(task.peer, task.slice) for task in itertools.compress(tasks, used)]
        self.coverage.record(len(self.units), self.version, merged, undone)
        self.version += 1
        for task, is_used in zip(tasks, used, strict=True):
            del self.tasks[task.id]
            # An undone round's data may be the cause, so it is dealt again only if the run is over so much data.
            if not is_used or (undone and self.length.shared):
                self.returned = sorted([*self.returned, *task.batches])
        self._give_back(lambda task: task.round < self.version - MOST_LATE or self.ledger[task.peer].dropped)
        if self._is_all_dealt and all(task.round < self.version for task in self.tasks.values()):
            self.planned.clear()
            self._give_back(lambda _: True)  # no round is left for them to be late for
        self.ended = not self.planned and self._next_place(None) >= self.length.steps

    @property
    def _is_all_dealt(self) -> bool:
        return self.length.shared and self._next_place(None) >= self.length.steps

    def _steps_for(self, peer: str, round: Round) -> int:
        """A round that ends by the clock would leave the fastest volunteers idle, so they get more batches."""
        step_s = self.present.get(peer)
        if not round.is_timed or not step_s or self.ledger[peer].strikes:
            return round.steps
        return max(round.steps, int(min(round.longest_s / step_s, _MOST_FASTER * round.steps)))

    def _deal_slice(self, peer: str, number: int, fragment: int | None) -> tuple[Slice | None, int | None]:
        coverage = self.coverage
        sound = (one for one in self.present if not self.ledger[one].strikes)
        relied_on = {one for one in sound if not coverage.has_missed(one, self.version)}
        coming = ((task.peer, task.round, task.slice) for task in self.tasks.values())
        return coverage.deal(self.units, self.shares, peer, number, relied_on, coming, fragment)

    def _others(self, tasks: Sequence[Task]) -> int:
        """The number of present volunteers that have none of these tasks."""
        return len(self.present.keys() - {task.peer for task in tasks})

    def _next_place(self, before: Round | None) -> int:
        if self.length.shared:
            return self.dealt - len(self.returned)
        return before.end if before else self.position

    def _give_back(self, is_lost: Callable[[Task], bool]) -> None:
        for task in list(filter(is_lost, self.tasks.values())):
            self.returned = sorted([*self.returned, *self.tasks.pop(task.id).batches])

    def _plan(self, number: int, traffic: Traffic, seeders: int, now: float) -> Round | None:
        length, before = self.length, self.planned.get(number - 1)
        first = self._next_place(before)
        if self.ended or first >= length.steps or (number > self.version and not before):
            return None
        volunteers = max(1, len(self.present))
        stride = volunteers if length.shared else 1
        speeds = sorted(filter(None, self.present.values())) or [0.0]
        step_s = speeds[(len(speeds) - 1) // 3]
        exchange_s = traffic.paced_s(traffic.exchange_s(volunteers, seeders), self.gathering_s)
        fragments = length.fragments
        steps = length.sync_every or pacing.round_steps(exchange_s, step_s, length.steps // stride, fragments)
        steps = min(steps, -(-(length.steps - first) // stride))
        ahead = pacing.steps_ahead(exchange_s, step_s, steps, fragments)
        longest_s = pacing.longest_s(exchange_s, fragments)
        is_timed = not length.sync_every and (steps + 1) * step_s > longest_s
        round = self.planned[number] = Round(first, steps, stride, ahead, now, longest_s=longest_s, is_timed=is_timed)
        if fragments > 1:
            round.fragment, round.patience_s = number % fragments, 2 * fragments * exchange_s
        return round

    def _may_be_last(self, round: Round) -> bool:
        """Newcomers may use up a shared length sooner than was planned, even within a round."""
        if not self.length.shared:
            return round.end >= self.length.steps
        return self._is_all_dealt or round.first + 2 * round.steps * len(self.present) >= self.length.steps

    def _live(self, number: int) -> list[Task]:
        tasks = (task for task in self.tasks.values() if task.round == number)
        return [task for task in tasks if task.peer in self.present or task.delivered is not None]

    def _is_over(self, number: int, round: Round, now: float) -> bool:
        """Whether to call the round. Volunteers that have strikes, or that leave early, cannot cut it short."""
        if not (live := self._live(number)):
            round.started = now  # time with nobody in it is not the round's
            return bool(self._live(number + 1))
        taken_s, others = now - round.started, self._others(live)
        if taken_s >= round.longest_s and (others or not self.length.sync_every):
            return True
        if not (finished := [task for task in live if task.finished is not None]):
            return False
        volunteers = len(live) if self._is_all_dealt else len(live) + others
        whole = [task for task in finished if not task.cut_short]
        times = [task.finished or 0.0 for task in whole if not self.ledger[task.peer].strikes]
        if round.deadline is None and 3 * len(times) >= volunteers - (len(finished) - len(whole)):
            round.deadline = now + pacing.GRACE * max(taken_s, self.last_s / 2)
        first_s = min(times) - round.started if times else self.last_s or round.longest_s
        stalled = taken_s >= max(_STALLED_S, 4 * first_s, 2 * self.last_s)
        return len(finished) == volunteers or now >= (round.deadline or math.inf) or stalled
