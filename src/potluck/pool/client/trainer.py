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
from potluck.planner.step_cost import DiskWrites
from potluck.planner.train_plan import TrainPlan
from potluck.pool.client.connect import PoolConnection
from potluck.pool.client.loader import open_files
from potluck.pool.client.shard import PoolShard
from potluck.pool.files import PoolFiles
from potluck.pool.messages import Lesson
from potluck.pool.pieces import messages_bytes, sweep_tokens
from potluck.training.backprop.layout import Layout
from potluck.training.callbacks import Callbacks
from potluck.training.options import Hyperparams, Options
from potluck.training.run import Trainer
from potluck.training.summary import RunSummary
from potluck.training.targets import attach_adapter


class PoolTrainer(Trainer):
    def __init__(
        self,
        connection: PoolConnection,
        data: Path,
        out: Path,
        options: Options,
        resources: Resources,
        callbacks: Callbacks,
    ) -> None:
        super().__init__(connection.named, data, out, options, resources, False, callbacks)
        self._connection = connection

    def _open_files(self) -> PoolFiles:
        files = open_files(self._connection, self._callbacks.progress)
        files.wants_all = self._options.full and not self._options.from_scratch  # for the state before the first step
        self._connection = replace(self._connection, local=None)
        return files

    def _own(self, layout: Layout) -> Layout:
        return layout.only(range(0), True)

    def _summary(self, counts: Counts, hyperparams: Hyperparams, layout: Layout, plan: TrainPlan) -> RunSummary:
        return replace(super()._summary(counts, hyperparams, layout, plan), writes=DiskWrites(0, 0, 0))

    def _take_steps(
        self, counts: Counts, hyperparams: Hyperparams, layout: Layout, plan: TrainPlan, sources: Mapping[str, Source]
    ) -> dict[str, float]:
        host_client, folder, options = self._connection.host_client, self.folder, self._options
        width, layers = plan.job.width, len(plan.job.info.layers)
        tied = self.files.meta.model.all_tied_weights_keys
        untied = frozenset(one.names[0] for one in layout.trained if one.names[0] in tied)
        sweep = sweep_tokens(plan.chunking, self._machine.room_bytes(), width)
        host_client.claim()
        self._callbacks.company = lambda: {
            "members": [{"name": hop.name, "layers": [*range(*hop.layers)]} for hop in host_client.route.hops]
        }
        while True:
            saved = folder.saved
            assert saved
            layout = self._layout(saved.file, untied)
            lesson = Lesson(
                options=options, longest=counts.longest, step_tokens=plan.job.step_tokens,
                untied=tuple(untied), layout=layout.digest, step=saved.step, mark=saved.mark,
            )  # fmt: skip
            with contextlib.closing(
                PoolShard(host_client, lesson, layout, layers, width, sweep, self._callbacks.progress)
            ) as remote:
                try:
                    own = self.files.sources(options.quant)
                    with sleeping_when_idle():  # a member may be at work on the same cores
                        figures = self._run_loop(
                            counts, hyperparams, layout, plan, own, remote, messages_bytes(sweep, width)
                        )
                    remote.finish()
                    host_client.claim(False)
                    return figures
                except StateLostError as error:
                    assert folder.saved
                    self._callbacks.note(f"Interrupted ({error}). Going on from step {folder.saved.step:,}.")
            self.files = self._open_files()  # the last meta model is used up
            self.files.fetch()
            attach_adapter(self.files.meta, options)
            gc.collect()
