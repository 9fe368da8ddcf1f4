"""A volunteer's model while it is open for training: whole, or one slice with the rest frozen."""

import contextlib
import gc
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from potluck.memory.process import trim_heap
from potluck.model.files import ModelFiles
from potluck.planner.machine import Machine
from potluck.planner.train_memory import StepSize
from potluck.progress import Progress, silent
from potluck.training import start
from potluck.training.backprop.layout import Layout, lay_out
from potluck.training.learner import Learner
from potluck.training.setup import Setup, open_learner, set_up, set_up_as_told
from potluck.volunteer.fragments import Fragments
from potluck.volunteer.messages import Brief
from potluck.volunteer.replica import Replica
from potluck.volunteer.slices import Ranges, Slice, Units
from potluck.volunteer.units import cut_units
from potluck.volunteer.weights import LearnerWeights, sizes_of
from potluck.volunteer.worker.lean_base import LEAN_FILE, LeanBase

STATE_FILE = "state.bin"


@dataclass(frozen=True)
class Session:
    weights: LearnerWeights
    replica: Replica
    ranges: Ranges | None  # of its slice

    def rebase(
        self, base: Path, lean: LeanBase | None, lacks_sent: bool = False, only: Collection[str] | None = None
    ) -> None:
        """Go on from a new base: the one in this file, or for a slice the one that `lean` is."""
        if lean and self.ranges:
            with lean.reading(self.ranges) as read:
                self.replica.rebase(read, lacks_sent, only)
            self.weights.pipeline.reread_frozen()
        else:
            self.replica.rebase(base, lacks_sent, only)


class Sessions:
    """Opens one session after another. Each starts with new moments, and has no weights until it is rebased."""

    def __init__(
        self,
        machine: Machine,
        files: ModelFiles,
        open_files: Callable[[], ModelFiles],
        brief: Brief,
        folder: Path,
        progress: Progress,
        in_pool: Callable[[Setup], AbstractContextManager[Learner]] | None = None,
    ) -> None:
        """The first session uses `files` up, and each later one opens its own."""
        self._machine, self._open_files, self._brief = machine, open_files, brief
        self._folder, self._progress, self._in_pool = folder, progress, in_pool
        whole = set_up_as_told(machine, files, brief, folder / STATE_FILE)
        self._whole: Setup | None = whole  # until its meta model is used up
        self.layout, self.vocabulary = whole.layout, whole.files.meta.config.vocab_size
        moving = sizes_of(self.layout, brief.both_factors)[1]
        self.units = Units(moving, cut_units(whole.files.meta, self.layout) if brief.units else ())
        self.fragments = Fragments(moving, brief.fragments)
        self.lean_layout = _lean_layout(whole, brief, folder / LEAN_FILE)

    def clear(self, keep_lean: bool) -> None:
        """Delete what an earlier process left, which may have had another share."""
        (self._folder / STATE_FILE).unlink(missing_ok=True)
        if not keep_lean:
            LeanBase(self.lean_layout).delete()

    def plan(self, slice: Slice | None) -> Setup:
        brief = self._brief
        if not self._whole:
            gc.collect()  # an earlier session's memory
            trim_heap()
            self._whole = set_up_as_told(self._machine, self._open_files(), brief, self._folder / STATE_FILE)
        if not (ranges := self.units.ranges(slice) if slice else None):
            return self._whole
        layout, size = self.layout.sliced(ranges, self.lean_layout), StepSize(brief.longest, brief.step_tokens)
        return set_up(self._machine, self._whole.files, brief.options, layout, size, None)

    @contextlib.contextmanager
    def open(self, slice: Slice | None) -> Iterator[Session]:
        setup, progress = self.plan(slice), self._progress
        self._whole, self._progress = None, silent
        start.write_state(setup.layout.only(range(0), False), start.copied({}))  # all holes
        with self._in_pool(setup) if self._in_pool else open_learner(setup, progress, in_place=True) as learner:
            weights = LearnerWeights(learner, both_factors=self._brief.both_factors)
            with contextlib.closing(Replica(self._folder, weights)) as replica:
                yield Session(weights, replica, self.units.ranges(slice))


def _lean_layout(whole: Setup, brief: Brief, path: Path) -> Layout:
    trained = whole.layout.sources
    return lay_out(whole.files.meta, trained.__contains__, path, frozenset(brief.untied), compact=True)
