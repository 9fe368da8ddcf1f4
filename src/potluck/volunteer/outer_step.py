"""DiLoCo's outer step, from a round's updates (pseudo-gradients) to the next base, a span at a time to bound memory.

A generation is a folder with the base, the merged update that led to it, and the outer optimiser's state. A round is
done in stages: any number of folds, the step, and its trial. Each stage writes new files, commits an `OuterState` that
names them, and only then deletes the old. So after a kill it is either done or can be done again.
"""

import contextlib
import math
import shutil
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from potluck.cache import sync_folder
from potluck.updates.codec import BLOCK
from potluck.updates.flat_params import FlatParams, Read, Span, spans
from potluck.updates.narrow_params import NarrowParams
from potluck.updates.update_file import Header, write_update
from potluck.volunteer.chain import Chain, link_or_copy
from potluck.volunteer.jury import Entry, Jury
from potluck.volunteer.outer_rules import OuterRule, is_much_worse
from potluck.volunteer.replica import DOWN_BITS, shapes_of
from potluck.volunteer.scoring import Probe, Scorer
from potluck.volunteer.turn import Turn, arrived_in
from potluck.volunteer.update_filter import Account, Verdict

BASE, MERGED = "base.f32", "merged.safetensors"
MOMENTUM, UNSENT, SUM = "momentum.i8", "unsent.i8", "sum.i16"
_RELEASED = {MOMENTUM: "momentum.bin", UNSENT: "unsent.bin"}  # in float32, as version 0.1.0 left them
_OPTIMISER_FILES = (*_RELEASED, *_RELEASED.values())


@dataclass(frozen=True)
class OuterState:
    """How far the present round has got."""

    held_out_loss: float | None = None  # of the base
    verdicts: dict[str, Verdict] = field(default_factory=dict)  # by id, of the updates whose files are no longer needed
    folds: int = 0
    stepped: bool = False  # whether the merged update is written, so that the round takes no more


class OuterStep:
    def __init__(
        self,
        probe: Probe,
        scratch: Path,
        generation: Path,
        seed: int,
        state: OuterState | None = None,
        fragments: int = 1,
    ) -> None:
        """`state` is the last that was committed. `seed` must be secret."""
        self.state = state or OuterState()
        self.on_commit: Callable[[OuterState], None] = lambda _: None  # which makes it last
        self._scratch = scratch
        self._sizes, self._moving = probe.sizes, probe.moving
        self.scorer = Scorer(probe, scratch, seed, self.state.held_out_loss is not None and not self.state.stepped)
        self._jury = Jury(self.scorer, probe.moving, fragments)
        self.weigh = self._jury.weigh
        self._drop_sums()
        if not self.scorer.is_measured and not self.state.stepped:
            self.state = replace(self.state, held_out_loss=self.scorer.measure(Chain(generation / BASE)))

    @property
    def held_out_loss(self) -> float:
        return math.inf if self.state.held_out_loss is None else self.state.held_out_loss

    def fold(self, entries: Sequence[Entry], ledger: Mapping[str, Account], expected: int) -> None:
        """Add to the running sum those of the round's updates so far that are not in it. `expected` is for all."""
        state = self.state
        self._drop_sums()
        with contextlib.ExitStack() as files:
            verdicts, more = self._jury.take(entries, state.verdicts, ledger, expected, files)
            total = self._total(more, verdicts, files)
            with NarrowParams(self._sum(state.folds + 1), self._moving, new=True) as new:
                for span in spans(arrived_in(self._moving, entries, verdicts)):
                    new.write(span, total(span))
        self._reach(replace(state, verdicts=verdicts, folds=state.folds + 1))

    def close_round(
        self,
        entries: Sequence[Entry],
        ledger: Mapping[str, Account],
        old: Path,
        new: Path,
        base: str,
        rule: OuterRule,
        down_bits: int = DOWN_BITS,
        chain: Chain | None = None,
        fragment: Collection[str] | None = None,
    ) -> list[Verdict]:
        """Write the generation `new`. Without a usable update, or if the model gets much worse, its base is the old.

        `entries` are all of the round, folded or not. `chain` is the old base, if its own file may have been deleted.
        The caller commits `state`, together with the round's end. `Turn` says what a `fragment` changes.
        """
        verdicts = self.state.verdicts
        self._drop_sums()
        if not self.state.stepped:
            shutil.rmtree(new, ignore_errors=True)
            new.mkdir(parents=True)
            with contextlib.ExitStack() as files:
                verdicts, more = self._jury.take(entries, verdicts, ledger, None, files)
                if parts := {entry.id: entry.tokens for entry in entries if verdicts[entry.id].weight}:
                    turn = Turn.of(self._moving, entries, verdicts, self._total(more, verdicts, files), fragment)
                    self._step(turn, Header(base, parts), old, new, rule, down_bits)
            if parts:
                sync_folder(new)
                sync_folder(new.parent)
                self._reach(replace(self.state, verdicts=verdicts, folds=0, stepped=True))
        loss, is_undone = self.held_out_loss, False
        if self.state.stepped:
            loss, is_undone = self._try(chain or Chain(old / BASE), old, new)
        else:
            for name in (BASE, *_OPTIMISER_FILES):
                if (old / name).exists():
                    link_or_copy(old / name, new / name)
        self.state = OuterState(loss)
        self._jury.end_round(is_undone)
        return [_entered(entry, verdicts[entry.id], ledger[entry.peer], is_undone) for entry in entries]

    def _total(self, more: Read, verdicts: Mapping[str, Verdict], files: contextlib.ExitStack) -> Read:
        if not any(verdicts[id].weight for id in self.state.verdicts):  # there is no sum yet, or it is thrown away
            return more
        before = files.enter_context(NarrowParams(self._sum(self.state.folds), self._moving))
        return lambda span: more(span).add_(before.read(span))

    def _step(self, turn: Turn, header: Header, old: Path, new: Path, rule: OuterRule, bits: int) -> None:
        """The step from each value's own mean, with error feedback: quantisation error joins the next round.

        What nobody trained does not move, and its momentum and error wait as they are. What has come out of its
        fragment's turn, from a volunteer that is late or leaving, waits in the error for that turn.
        """
        total, weighting = turn.total, turn.weighting
        with contextlib.ExitStack() as files:
            old_velocity, old_unsent = (self._stored(old, name, files) for name in (MOMENTUM, UNSENT))
            velocities = files.enter_context(NarrowParams(new / MOMENTUM, self._moving, new=True))
            unsent = files.enter_context(NarrowParams(new / UNSENT, self._moving, new=True))
            withheld = torch.empty(0)

            def step(span: Span) -> torch.Tensor:
                nonlocal withheld
                sums, velocity, withheld = total(span), old_velocity(span), old_unsent(span)
                pieces = weighting.at(span)
                for at, cover in pieces:
                    if cover:
                        withheld[at] += rule.step(span.name, sums[at].div_(cover.weight), velocity[at], cover)
                velocities.write(span, velocity)
                sent = withheld.clone()
                for at, cover in pieces:
                    if not cover:  # no code stands for zero, so a block is sent whole or not at all
                        sent[at.start // BLOCK * BLOCK : -(-at.stop // BLOCK) * BLOCK] = 0
                withheld -= sent
                return sent

            def keep_error(span: Span, error: torch.Tensor) -> None:
                unsent.write(span, error.add_(withheld))

            write_update(new / MERGED, header, shapes_of(turn.due), bits, step, keep_error)
            for span in spans({name: size for name, size in self._moving.items() if name not in turn.due}):
                velocities.write(span, old_velocity(span))
                waiting = old_unsent(span)
                unsent.write(span, waiting.add_(turn.mean(span)) if span.name in turn.arrived else waiting)

    def _try(self, base: Chain, old: Path, new: Path) -> tuple[float, bool]:
        """Write the next base. Return its held-out loss, and whether the step was undone."""
        for path in (new / BASE, *(old / name for name in _OPTIMISER_FILES)):
            path.unlink(missing_ok=True)
        loss = self.scorer.measure(base.then(new / MERGED))
        if not is_much_worse(loss, self.held_out_loss):
            base.then(new / MERGED).write(new / BASE, self._sizes)
            return loss, False
        for name in (MOMENTUM, UNSENT):
            (new / name).unlink(missing_ok=True)
        self.scorer.measure(base)
        base.write(new / BASE, self._sizes)
        return self.held_out_loss, True

    def _stored(self, generation: Path, name: str, files: contextlib.ExitStack) -> Read:
        if (generation / name).exists():
            return files.enter_context(NarrowParams(generation / name, self._moving)).read
        if (released := generation / _RELEASED[name]).exists():
            return files.enter_context(FlatParams(released, self._moving)).read
        return lambda span: torch.zeros(span.size)

    def _reach(self, state: OuterState) -> None:
        sync_folder(self._scratch)
        self.on_commit(state)
        self.state = state
        self._drop_sums()

    def _sum(self, folds: int) -> Path:
        return self._scratch / f"{folds}.{SUM}"

    def _drop_sums(self) -> None:
        for path in self._scratch.glob(f"*.{SUM}"):
            if path != self._sum(self.state.folds):
                path.unlink()


def _entered(entry: Entry, verdict: Verdict, account: Account, is_undone: bool) -> Verdict:
    """Enter an update in the ledger, and return its last verdict."""
    account.note(verdict)
    if is_undone:
        return Verdict(refusal=verdict.refusal or "undone")
    if verdict.weight:
        account.tokens += entry.tokens
        account.updates += 1
    return verdict
