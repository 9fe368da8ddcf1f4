"""Who merges for whom, and until when. Plain data, with no sockets, clock or tensors.

Groups form as updates are offered. One is *sealed* when it is full or nobody else is coming, and is *due* for its audit
once its members have uploaded. Nothing here is stored: after a restart, members offer their updates again.
"""

import math
from collections import Counter
from dataclasses import dataclass, field

from potluck.volunteer.pacing import Exchange
from potluck.volunteer.rounds import Rounds
from potluck.volunteer.tasks import Task

_MOST_TRIES = 2  # groups for one update, which then goes to the host
_FEWEST_MEMBERS = 3  # that are worth a merger, unless the groups are to be smaller
_LEAST_GATHERING_S, _LEAST_WAIT_S, _LEAST_LIFE_S = 2.0, 5.0, 60.0
_LIFE = 4  # times what is planned


def _are_alike(one: Task, other: Task) -> bool:
    return (one.round, one.slice, one.fragment) == (other.round, other.slice, other.fragment)


@dataclass(eq=False)
class Group:
    merger: str
    size: int
    exchange: Exchange
    opened: float
    joined: float  # when its last member did
    members: list[Task] = field(default_factory=list)
    reports: dict[str, bool] = field(default_factory=dict)  # by task: whether the merger has the update
    sealed: bool = False
    deadline: float = math.inf  # for its members' uploads

    def suits(self, task: Task) -> bool:
        return _are_alike(task, self.members[0]) and task.id not in self.reports


@dataclass
class Grouping:
    rounds: Rounds
    offers: dict[str, int] = field(default_factory=dict)  # the updates that each reachable volunteer has room for
    able: set[str] = field(default_factory=set)  # the volunteers that can be members

    def __post_init__(self) -> None:
        self.groups: dict[str, Group] = {}  # by merger
        self._tries: Counter[str] = Counter()  # by task
        self._failures: Counter[str] = Counter()  # by merger, in a row
        self._rested_at: dict[str, int] = {}  # the first round that each may merge again
        self._merged_at: dict[str, float] = {}

    def place(self, task: Task, exchange: Exchange, now: float) -> Group | None:
        """Give an update a group, or none if it should go to the host."""
        self._tries = Counter({id: count for id, count in self._tries.items() if id in self.rounds.tasks})
        group = None
        if exchange.group_size > 1 and self._tries[task.id] < _MOST_TRIES and task.id not in self._placed():
            unsealed = (one for one in self.groups.values() if not one.sealed and one.suits(task))
            group = next(unsealed, None) or self._open(task, exchange, now)
        if not group:
            self._tries[task.id] = _MOST_TRIES
            return None
        self._tries[task.id] += 1
        group.members.append(task)
        group.joined, group.sealed = now, len(group.members) >= group.size
        return group

    def due(self, group: Group, now: float) -> list[Task] | None:
        """The members whose updates the merger has, once it is time to sum them."""
        gathering_s = max(_LEAST_GATHERING_S, group.exchange.gather_s / 2)
        if not group.sealed and self._coming(group.members[0]) and now < group.joined + gathering_s:
            return None
        group.sealed = True
        uploaded = [task for task in group.members if group.reports.get(task.id)]
        if 2 * len(uploaded) >= len(group.members):
            group.deadline = min(group.deadline, now + max(_LEAST_WAIT_S, now - group.joined))
        if len(group.reports) < len(group.members) and now < group.deadline:
            return None
        return uploaded

    def is_overdue(self, group: Group, now: float) -> bool:
        """Whether to give up on its merger, at the latest when its members have their next updates to send."""
        taken_s, planned_s = now - group.joined, group.exchange.up_s
        if self.rounds.called > group.members[0].round + 1:
            return taken_s > max(_LEAST_WAIT_S, planned_s)
        return taken_s > max(_LEAST_LIFE_S, _LIFE * planned_s)

    def end(self, group: Group, succeeded: bool) -> None:
        """A merger that fails rests for twice as many rounds each time. So does one that few members could reach."""
        del self.groups[group.merger]
        if succeeded and 2 * [*group.reports.values()].count(True) > len(group.members):
            del self._failures[group.merger]
        else:
            self._rested_at[group.merger] = group.members[0].round + 2 ** self._failures[group.merger]
            self._failures[group.merger] += 1

    def _open(self, task: Task, exchange: Exchange, now: float) -> Group | None:
        mergers = [peer for peer in self.offers if self._may_merge(peer, task.round)]
        if not mergers or self._coming(task) < min(_FEWEST_MEMBERS, exchange.group_size):
            return None

        def preference(peer: str) -> tuple[bool, bool, bool, float]:
            is_cramped = self.offers[peer] < exchange.group_size
            return not self.rounds.ledger[peer].proven, is_cramped, peer != task.peer, self._merged_at.get(peer, -1.0)

        merger = min(mergers, key=preference)
        self._merged_at[merger] = now
        self.groups[merger] = Group(merger, min(exchange.group_size, self.offers[merger]), exchange, now, now)
        return self.groups[merger]

    def _may_merge(self, peer: str, round: int) -> bool:
        account = self.rounds.ledger[peer]
        is_trusted = not account.strikes and peer not in self.rounds.false_mergers
        is_free = peer not in self.groups and round >= self._rested_at.get(peer, 0)
        return is_trusted and is_free and self.offers[peer] > 1

    def _placed(self) -> set[str]:
        """The tasks that are in a group, and have not failed to reach its merger."""
        groups = self.groups.values()
        return {task.id for group in groups for task in group.members if group.reports.get(task.id, True)}

    def _coming(self, like: Task) -> int:
        """The number of updates of this round and slice that have yet to be given a group."""
        placed, rounds = self._placed(), self.rounds
        alike = (task for task in rounds.tasks.values() if _are_alike(task, like))
        awaited = (task for task in alike if task.delivered is None and task.peer in rounds.present)
        unplaced = (task for task in awaited if task.id not in placed and self._tries[task.id] < _MOST_TRIES)
        return sum(task.peer in self.able for task in unplaced)
