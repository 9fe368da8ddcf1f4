"""The host's thread for one group: it weighs the members, dictates their shares to the merger, and audits the sum."""

import contextlib
import copy
import random
import tempfile
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from potluck.errors import PotluckError
from potluck.net.membership.messages import Done, expect
from potluck.net.transport.link import Link
from potluck.net.transport.message import LinkError, ProtocolError
from potluck.net.transport.node import OPEN_S
from potluck.net.transport.stream import on_error
from potluck.updates.flat_params import Span
from potluck.updates.update_file import coded_bytes, header_bytes
from potluck.volunteer.groups.audit import Audit, FalseMergerError, Measured
from potluck.volunteer.groups.grouping import Group
from potluck.volunteer.groups.leaves import Leaves
from potluck.volunteer.groups.messages import AskLeaves, AskListings, AskSum, Cut, Duty, Listings, Seat, Sum
from potluck.volunteer.host.coordinator import Coordinator
from potluck.volunteer.host.incoming import Incoming
from potluck.volunteer.messages import Delivery
from potluck.volunteer.outer_step import OuterStep
from potluck.volunteer.slices import sizes_in
from potluck.volunteer.tasks import Task
from potluck.volunteer.transfer import open_link, receive_file
from potluck.volunteer.update_filter import UpdateStats, Verdict

TICK_S = 0.05
_AGAIN = "Its members send their updates again."


@dataclass(frozen=True)
class Tools:
    """What all groups share."""

    coordinator: Coordinator
    incoming: Incoming
    outer_step: OuterStep
    tokens_in: Callable[[Sequence[int]], int]
    auditing: threading.Lock = field(default_factory=threading.Lock)  # one at a time, to bound memory


@dataclass(frozen=True)
class Member:
    task: Task
    delivery: Delivery
    seat: Seat


class Supervisor:
    def __init__(self, tools: Tools, group: Group) -> None:
        self._tools, self._group, self._coordinator = tools, group, tools.coordinator
        self._lock, self._rounds = tools.coordinator.lock, tools.coordinator.state.rounds
        terms = tools.coordinator.terms
        self._ranges = terms.sent_by(group.members[0])
        self._sizes = terms.moving if self._ranges is None else sizes_in(self._ranges)
        self.merger = tools.coordinator.seeders[group.merger]
        self.members: dict[str, Member] = {}  # by task
        self.merged: set[str] = set()  # the tasks that the host has safely
        self.is_over = False
        self._summed: set[str] | None = None
        self._link: Link | None = None
        self._received_bytes = 0
        self._weighed_in = 0  # the round that the members' lateness was reckoned for

    def is_done_with(self, task: str) -> bool:
        """Members ask this as they wait, which is also when a merger that stalls is given up."""
        if self._link and self._coordinator.grouping.is_overdue(self._group, self._coordinator.now):
            self._link.close()
        return self.is_over or (self._summed is not None and task not in self._summed)

    def run(self) -> None:
        coordinator, merger, succeeded = self._coordinator, self._group.merger, False
        try:
            with self._connect() as link, tempfile.TemporaryDirectory(dir=coordinator.terms.incoming) as folder:
                self._link = link
                self._merge(link, Path(folder))
                succeeded = True
        except FalseMergerError as error:
            with self._lock:
                self._rounds.false_mergers.append(merger)
                coordinator.save()
            coordinator.note(f"{coordinator.name_of(merger)} will merge for no more groups, as {error}. {_AGAIN}")
        except (PotluckError, OSError) as error:
            if not self._rounds.ended:
                coordinator.note(f"{coordinator.name_of(merger)} did not merge for its group ({error}). {_AGAIN}")
        finally:
            with self._lock:
                coordinator.grouping.end(self._group, succeeded)
                self.is_over = True

    def _connect(self) -> contextlib.closing[Link]:
        stream = self._coordinator.open_to(self._group.merger)
        with on_error(stream.close):
            stream.send(Duty())
            expect(stream.receive_first(OPEN_S), Done)
        return contextlib.closing(open_link(stream))

    def _merge(self, link: Link, folder: Path) -> None:
        leaves, bits = Leaves(self._sizes), self._group.exchange.sum_bits
        link.send(Cut(sizes=tuple(self._sizes.get(name, 0) for name in self._coordinator.terms.moving)))
        members, audit = self._listings(link, folder, leaves, self._gather(link))
        verdicts = self._weigh(members, audit, *self._open(link, folder, leaves, members))
        total = sum(verdict.weight for verdict in verdicts)
        if not total:  # there is nothing to sum, so the host judges them itself
            return
        shares = [verdict.weight * verdict.clip / total for verdict in verdicts]
        summed = {member.task.id: share for member, share in zip(members, shares, strict=True) if share}
        link.send(AskSum(shares=summed, bits=bits))
        size_bytes = expect(link.inbox.get().message, Sum).size_bytes
        if size_bytes > coded_bytes(self._sizes, bits) + header_bytes(self._sizes):
            raise FalseMergerError("it offered a sum that is too large")
        with self._tools.incoming.receiving(size_bytes, members[0].task.round, link) as path:
            link.send(Done())
            self._receive(link, path, size_bytes)
            opened = self._open(link, folder, leaves, [member for member in members if member.task.id in summed])
            with self._tools.auditing:
                gain = audit.check(path, bits, shares, *opened)
            self._keep(path, members, verdicts, gain)

    def _gather(self, link: Link) -> list[Task]:
        """Tell the merger of each member, until it is time to sum those that have uploaded."""
        told: set[str] = set()
        while True:
            with self._lock:
                seats = [member.seat for id, member in self.members.items() if id not in told]
                uploaded = self._coordinator.grouping.due(self._group, self._coordinator.now)
            for seat in seats:
                link.send(seat)
                told.add(seat.task)
            if uploaded is not None:
                return uploaded
            if link.inbox.poll(TICK_S):
                raise ProtocolError("it sent a message out of turn")

    def _listings(self, link: Link, folder: Path, leaves: Leaves, tasks: Sequence[Task]) -> tuple[list[Member], Audit]:
        """A member that the merger does not have sends its update again. Either may be at fault: none is blamed."""
        asked = tuple(task.id for task in tasks)
        link.send(AskListings(tasks=asked))
        held = expect(link.inbox.get().message, Listings).tasks
        if held != tuple(id for id in asked if id in held):
            raise FalseMergerError("it claimed updates that were not its group's")
        if not held:
            raise LinkError("no member's update reached it")
        self._summed = set(held)
        for id in held:
            self._receive(link, folder / id, leaves.listing_bytes)
        members = [self.members[id] for id in held]
        return members, Audit(leaves, [folder / id for id in held], [member.seat.root for member in members])

    def _open(self, link: Link, folder: Path, leaves: Leaves, members: Sequence[Member]) -> tuple[Path, Sequence[int]]:
        """Have the merger open leaves that nobody could foresee."""
        drawn = leaves.draw(random.SystemRandom())
        link.send(AskLeaves(tasks=tuple(member.task.id for member in members), drawn=drawn))
        self._receive(link, folder / "openings", len(members) * leaves.opened_bytes(drawn))
        return folder / "openings", drawn

    def _receive(self, link: Link, path: Path, size_bytes: int) -> None:
        self._received_bytes += receive_file(link, path, size_bytes)

    def _weigh(self, members: Sequence[Member], audit: Audit, openings: Path, drawn: Sequence[int]) -> list[Verdict]:
        tools = self._tools
        with tools.auditing:
            measured = audit.measure(openings, drawn, self._gradient)
        with self._lock:
            ledger = {member.task.peer: copy.copy(self._rounds.ledger[member.task.peer]) for member in members}
            self._weighed_in = max(self._rounds.version, members[0].task.round)
        stats = [self._stats(member, own) for member, own in zip(members, measured, strict=True) if not own.is_copy]
        judged = tools.outer_step.weigh(stats, ledger, tools.incoming.expected())
        verdicts = {update.id: verdict for update, verdict in zip(stats, judged, strict=True)}
        return [verdicts.get(member.task.id, Verdict(refusal="copied")) for member in members]

    def _stats(self, member: Member, own: Measured) -> UpdateStats:
        task, steps = member.task, member.delivery.steps
        tokens = self._tools.tokens_in(task.batches[:steps])
        late = self._rounds.cycles_since(member.delivery.version, self._weighed_in)
        stats = UpdateStats(task.peer, tokens, steps, late, own.norm, own.score, id=task.id, ranges=self._ranges)
        return replace(stats, earlier_steps=self._rounds.earlier_steps(task))

    def _gradient(self, span: Span) -> torch.Tensor:
        start = span.start + (self._ranges[span.name].start if self._ranges else 0)
        return self._tools.outer_step.scorer.gradient_at([span._replace(start=start)])[0]

    def _keep(self, path: Path, members: Sequence[Member], verdicts: Sequence[Verdict], gain: float) -> None:
        rounds, incoming, totals = self._rounds, self._tools.incoming, self._coordinator.state.totals
        with self._lock:
            awaited = {}
            for member, verdict in zip(members, verdicts, strict=True):
                task, delivery = member.task, member.delivery
                if rounds.awaited(task.peer, task.id):
                    rounds.deliver(task, delivery.steps, delivery.version, delivery.loss, self._coordinator.now)
                    awaited[task.id] = verdict
                    totals.deliveries += 1
                    totals.up_bytes += delivery.size_bytes
            if awaited:
                incoming.keep_sum(path, awaited, gain, self._weighed_in)
            totals.received_bytes += self._received_bytes
        incoming.commit()
        self.merged = {member.task.id for member in members}
