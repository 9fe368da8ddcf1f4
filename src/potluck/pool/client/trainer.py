"""A training run whose layers are in a pool. Its folder is that of a local run, and either kind can go on with it."""

import contextlib
import gc
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from potluck.backends.cpu.jit import sleeping_when_idle
from potluck.data.dataset import Counts
from potluck.errors import StateLostError
from potluck.model.weight_map import Source
from potluck.options import Resources
from potluck.planner.step_cost import Wear
from potluck.planner.train_plan import Arrangement
from potluck.pool.client.connect import Visit
from potluck.pool.client.loader import open_files
from potluck.pool.client.shard import PoolShare
from potluck.pool.files import PoolFiles
from potluck.pool.messages import Lesson
from potluck.pool.pieces import messages_bytes, sweep_tokens
from potluck.training.backprop.layout import Layout
from potluck.training.callbacks import Watcher
from potluck.training.options import Course, Options
from potluck.training.run import Trainer
from potluck.training.summary import Statement
from potluck.training.targets import attach_adapter


class PoolTrainer(Trainer):
    def __init__(
        self, visit: Visit, data: Path, out: Path, options: Options, resources: Resources, watcher: Watcher
    ) -> None:
        super().__init__(visit.named, data, out, options, resources, False, watcher)
        self._visit = visit

    def _open_files(self) -> PoolFiles:
        files = open_files(self._visit, self._watcher.progress)
        files.wants_all = self._options.full and not self._options.from_scratch  # for the state before the first step
        self._visit = replace(self._visit, local=None)
        return files

    def _own(self, layout: Layout) -> Layout:
        return layout.only(range(0), True)

    def _statement(self, counts: Counts, course: Course, layout: Layout, arrangement: Arrangement) -> Statement:
        return replace(super()._statement(counts, course, layout, arrangement), wear=Wear(0, 0, 0))

    def _take_steps(
        self, counts: Counts, course: Course, layout: Layout, arrangement: Arrangement, sources: Mapping[str, Source]
    ) -> dict[str, float]:
        guide, folder, options = self._visit.guide, self.folder, self._options
        width, layers = arrangement.job.width, len(arrangement.job.shape.layers)
        tied = self.files.skeleton.model.all_tied_weights_keys
        untied = frozenset(one.names[0] for one in layout.trained if one.names[0] in tied)
        sweep = sweep_tokens(arrangement.grain, self._machine.room_bytes(), width)
        guide.claim()
        self._watcher.company = lambda: {
            "members": [{"name": hop.name, "layers": [*range(*hop.layers)]} for hop in guide.route.hops]
        }
        while True:
            saved = folder.saved
            assert saved
            layout = self._layout(saved.file, untied)
            lesson = Lesson(
                options=options, longest=counts.longest, step_tokens=arrangement.job.step_tokens,
                untied=tuple(untied), layout=layout.digest, step=saved.step, mark=saved.mark,
            )  # fmt: skip
            with contextlib.closing(
                PoolShare(guide, lesson, layout, layers, width, sweep, self._watcher.progress)
            ) as remote:
                try:
                    own = self.files.sources(options.quant)
                    with sleeping_when_idle():  # a member may be at work on the same cores
                        figures = self._run_loop(
                            counts, course, layout, arrangement, own, remote, messages_bytes(sweep, width)
                        )
                    remote.finish()
                    guide.claim(False)
                    return figures
                except StateLostError as error:
                    assert folder.saved
                    self._watcher.note(f"Interrupted ({error}). Going on from step {folder.saved.step:,}.")
            self.files = self._open_files()  # the last skeleton is used up
            self.files.fetch()
            attach_adapter(self.files.skeleton, options)
            gc.collect()
