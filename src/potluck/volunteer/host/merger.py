"""The host's main thread: it merges updates as they fill their room, and closes each round that is due."""

import copy
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import median
from typing import Any

from potluck.memory.process import peak_resident_bytes, trim_heap
from potluck.training.metrics import Metrics
from potluck.volunteer.host import latest
from potluck.volunteer.host.coordinator import Coordinator
from potluck.volunteer.host.generations import Generations
from potluck.volunteer.host.incoming import Incoming
from potluck.volunteer.jury import Entry
from potluck.volunteer.outer_rules import DampedNesterov, Nesterov, OuterRule
from potluck.volunteer.outer_step import OuterState, OuterStep
from potluck.volunteer.tasks import Task
from potluck.volunteer.update_filter import LATE_WEIGHT, Account, Verdict

_TICK_S = 0.01
_LEAST_PATIENCE_S = 1.0  # of a sender, before fewer updates than usual are merged to make room for it
TokenCounter = Callable[[Sequence[int]], int]


class Merger:
    """`tokens_in` counts the tokens of some batches, so that no volunteer's word is taken for them."""

    def __init__(
        self,
        coordinator: Coordinator,
        outer_step: OuterStep,
        generations: Generations,
        incoming: Incoming,
        metrics: Metrics,
        tokens_in: TokenCounter,
    ) -> None:
        self._coordinator, self._outer_step = coordinator, outer_step
        self._generations, self._incoming = generations, incoming
        self._metrics, self._tokens_in = metrics, tokens_in
        self._host_state, self._terms = coordinator.state, coordinator.terms
        self._closed_s, self._fold_s = coordinator.now, 0.0
        outer_step.on_commit = self._commit

    def next_round(self) -> dict[str, Any]:
        """Wait for a round and close it. Return its line of metrics."""
        host_state, coordinator, rounds = self._host_state, self._coordinator, self._host_state.rounds
        generations, outer_step = self._generations, self._outer_step
        tasks = self._wait_for_round()
        with coordinator.lock:
            ledger = self._accounts(tasks)
            strikes = {peer: account.strikes for peer, account in ledger.items()}
            rule = self._rule()
            fragment = self._terms.fragments.sizes(rounds.planned[rounds.version].fragment)
            step_s = median(list(rounds.present.values()) or [0.0])
            bits = coordinator.exchange().down_bits
        began, base = coordinator.now, host_state.generations[-1].base.name
        self._make_room()
        entries = [self._entry(task) for task in tasks]
        old, new = generations.present, generations.following
        verdicts = outer_step.close_round(entries, ledger, old, new, base, rule, bits, generations.chain(), fragment)
        generation = generations.add_following(any(verdict.weight for verdict in verdicts))
        line = self._line(tasks, entries, verdicts) | {"step_s": step_s, "merge_s": coordinator.now - began}
        self._metrics.add(line)
        metrics_bytes = self._metrics.sync()
        with coordinator.lock:
            for peer, account in ledger.items():
                if rounds.ledger[peer].strikes == strikes[peer]:  # or else it was removed meanwhile
                    rounds.ledger[peer] = account
            undone = any(verdict.refusal == "undone" for verdict in verdicts)
            rounds.close(tasks, [verdict.refusal in ("", "undone") for verdict in verdicts], undone)
            host_state.add(generation, generations.kept)
            host_state.metrics_bytes, host_state.merge_s = metrics_bytes, line["merge_s"]
            host_state.outer = outer_step.state
            coordinator.save()  # before any volunteer hears of it
        self._tidy()
        return line

    def _rule(self) -> OuterRule:
        rounds = self._host_state.rounds
        if self._host_state.is_released:
            return Nesterov.for_round(rounds.version, rounds.expected)
        done, cycles = (count / rounds.length.fragments for count in (rounds.version, rounds.expected))
        return DampedNesterov.for_cycle(done, cycles, self._terms.momentum_shares)

    def _wait_for_round(self) -> list[Task]:
        """The round's updates. Meanwhile, whenever their room is full, those that have come are merged."""
        coordinator, rounds = self._coordinator, self._host_state.rounds
        if self._outer_step.state.stepped:  # before a stop
            with coordinator.lock:
                return [rounds.tasks[id] for id in self._outer_step.state.verdicts]
        while True:
            if coordinator.failures:
                raise coordinator.failures[0]
            with coordinator.lock:
                if (tasks := rounds.due(coordinator.now)) is not None:
                    return tasks
            if self._incoming.needs_room(max(_LEAST_PATIENCE_S, self._fold_s)):
                self._fold()
            time.sleep(_TICK_S)

    def _fold(self) -> None:
        began = self._coordinator.now
        with self._coordinator.lock:
            tasks = self._host_state.rounds.arrived()
            ledger = self._accounts(tasks)
        self._drop_old_model()
        self._outer_step.fold([self._entry(task) for task in tasks], ledger, self._incoming.expected())
        self._fold_s = self._coordinator.now - began

    def _accounts(self, tasks: Sequence[Task]) -> dict[str, Account]:
        return {task.peer: copy.copy(self._host_state.rounds.ledger[task.peer]) for task in tasks}

    def _make_room(self) -> None:
        """Drop the oldest generation before the next is written, where both would be too much."""
        if self._generations.is_large:
            with self._coordinator.lock:
                self._host_state.keep_latest(self._generations.kept - 1)
                self._coordinator.save()
            self._generations.tidy()
            self._drop_old_model()

    def _drop_old_model(self) -> None:
        if self._generations.is_large:
            latest.discard(self._terms.state.parent)

    def _commit(self, state: OuterState) -> None:
        with self._coordinator.lock:
            self._host_state.outer = state
            self._coordinator.save()
        self._tidy()

    def _tidy(self) -> None:
        self._generations.tidy()
        self._incoming.tidy()
        trim_heap()

    def _entry(self, task: Task) -> Entry:
        host_state, tokens = self._host_state, self._tokens_in(task.batches)
        base = next((one.base.name for one in host_state.generations if one.version == task.version), None)
        path, late = self._incoming.path_of(task), host_state.rounds.cycles_since(task.version)
        ranges = self._terms.units.ranges(task.slice)
        entry = Entry(path, task.id, task.peer, base, tokens, len(task.batches), late, ranges)
        entry = replace(entry, earlier_steps=task.earlier_steps)
        if task.fragment is not None:
            entry = replace(entry, fragment=self._terms.sent_by(task))
        if group := host_state.sums.get(task.id):
            later = host_state.rounds.cycles_since(group.round)
            verdict = replace(group.verdict, weight=group.verdict.weight * LATE_WEIGHT**later)
            return replace(entry, verdict=verdict, gain=group.gain)
        return entry

    def _line(self, tasks: Sequence[Task], entries: Sequence[Entry], verdicts: Sequence[Verdict]) -> dict[str, Any]:
        used = [index for index, verdict in enumerate(verdicts) if verdict.weight]
        tokens = sum(entries[index].tokens for index in used)
        since = max(self._closed_s, self._host_state.began_s or 0)
        self._closed_s = self._coordinator.now
        seconds = max(1e-3, self._closed_s - since)
        return {
            "step": self._host_state.rounds.version + 1,
            "loss": median([tasks[index].loss for index in used] or [self._outer_step.held_out_loss]),
            "held_out_loss": self._outer_step.held_out_loss,
            "updates": len(used),
            "groups": len({entries[index].path for index in used if entries[index].verdict}),
            "refused": dict(Counter(verdict.refusal for verdict in verdicts if verdict.refusal)),
            "tokens": tokens,
            "seconds": seconds,
            "tokens_per_s": tokens / seconds,
            "peak_ram_bytes": peak_resident_bytes(),
        }
