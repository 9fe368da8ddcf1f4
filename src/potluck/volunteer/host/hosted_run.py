"""What follows from a run's settings for its host: its terms, its disk, its held-out sample and its `latest`."""

import math
from dataclasses import replace

from potluck.data import tokenfile
from potluck.net.membership.hosting import Volunteers
from potluck.planner.step_cost import DiskWrites
from potluck.progress import silent
from potluck.training import outputs
from potluck.training.loop import PreparedRun
from potluck.training.staging import shares_spill_disk
from potluck.training.summary import RunSummary
from potluck.units import format_size
from potluck.volunteer.host import disk, latest
from potluck.volunteer.host.generations import generation_folder
from potluck.volunteer.host.host_state import HostState
from potluck.volunteer.host.probe import probe_setup
from potluck.volunteer.host.terms import Terms
from potluck.volunteer.messages import Brief
from potluck.volunteer.outer_rules import momentum_share
from potluck.volunteer.outer_step import BASE
from potluck.volunteer.pacing import MOST_VOLUNTEERS, fragments_for
from potluck.volunteer.slices import Units
from potluck.volunteer.tasks import Length
from potluck.volunteer.units import cut_units
from potluck.volunteer.weights import sizes_of, sources_in

_PROBED_BATCHES, _LEAST_PROBED = 4, 8  # the held-out batches, and the fewest examples, that score a round's updates
_MOST_PROBED_TOKENS = 16384  # of a large model, whose volunteers wait for the host's passes


class HostedRun:
    def __init__(self, run: PreparedRun, volunteers: Volunteers) -> None:
        self.run, self.hosting, self._wait_for = run, volunteers.hosting, volunteers.wait_for
        self._group_size = volunteers.group_size
        self._folder, self._layout = run.request.folder, run.setup.layout
        earlier = HostState.read(self._folder.state)
        self.both_factors = earlier.both_factors if earlier else True
        fragments = earlier.rounds.length.fragments if earlier else self._first_fragments(volunteers)
        self.length = Length(run.hyperparams.steps, not run.setup.options.steps, volunteers.sync_every, fragments)
        self.is_large = disk.is_large(sizes_of(self._layout)[0])
        dtype = run.setup.options.dtype
        self._latest_dtype = "bfloat16" if self.is_large and dtype == "float32" else dtype

    def _first_fragments(self, volunteers: Volunteers) -> int:
        """Who sets the steps in a round means whole rounds, unless they set the fragments too."""
        usual = 1 if volunteers.sync_every else fragments_for(disk.update_bytes(sizes_of(self._layout)[1]))
        return volunteers.fragments or usual

    def summarise(self, usual: RunSummary) -> RunSummary:
        footprint, spill_bytes = self._footprint(), 0
        if not shares_spill_disk(self._folder.path):  # on one disk, it takes turns with the rest
            footprint, spill_bytes = replace(footprint, spill_bytes=0), footprint.spill_bytes
        own_bytes, most_bytes = (disk.disk_bytes(footprint, count) for count in (self._wait_for, MOST_VOLUNTEERS))
        out_bytes = own_bytes + tokenfile.size_bytes(usual.counts.examples, usual.counts.tokens)
        notes = self.terms(0).lines(self.length)
        if most_bytes > own_bytes:
            notes.insert(0, f"More volunteers, however many, need up to {format_size(most_bytes - own_bytes)} more.")
        parameters, writes = sum(footprint.moving.values()), DiskWrites(spill_bytes, 0, 0)
        return replace(usual, parameters=parameters, out_bytes=out_bytes, writes=writes, notes=notes)

    def _footprint(self) -> disk.Footprint:
        """Without the model's own files, which are not in the output folder."""
        setup = probe_setup(self.run, self.is_large)
        sizes, moving = sizes_of(self._layout, self.both_factors)
        written = sum(sizes.values())
        if setup.options.layer_span:  # the result has the frozen layers too
            written = sum(math.prod(one.shape) for one in setup.files.meta.model.parameters())
        dtypes = self._latest_dtype, setup.options.dtype
        latest_bytes, result_bytes = (outputs.format_named(dtype).size_bytes(written) for dtype in dtypes)
        masters_bytes, spill_bytes = setup.plan.job.state_bytes, setup.plan.step.writes.spill_bytes
        return disk.Footprint(
            sizes, moving, 0, latest_bytes, result_bytes, masters_bytes, spill_bytes, self.length.fragments
        )

    def terms(self, model_bytes: int) -> Terms:
        options, plan, hyperparams = self.run.setup.options, self.run.setup.plan, self.run.hyperparams
        sizes, moving = sizes_of(self._layout, self.both_factors)
        flat_bytes = 4 * sum(sizes.values())
        units = Units(moving, cut_units(self.run.setup.files.meta, self._layout) if options.full else ())
        brief = Brief(
            **self.run.terms(),
            batch_size=hyperparams.batch_size,
            lr=hyperparams.lr,
            warmup_steps=hyperparams.warmup_steps,
            steps=hyperparams.steps,
            download_bytes=max(flat_bytes, model_bytes) if options.full else flat_bytes + model_bytes,
            disk_bytes=model_bytes + plan.job.state_bytes + 4 * flat_bytes + 8 * sum(moving.values()),
            daily_up_bytes=0,
            daily_down_bytes=0,
            units=units.sizes,
            both_factors=self.both_factors,
            fragments=self.length.fragments,
        )
        step_s, up_rate = plan.step.cost.seconds, self.hosting.up_rate
        shares = {
            one.names[0]: momentum_share(len(one.source.shape) > 1, one.layer is not None)
            for one in self._layout.trained
        }
        return Terms(
            self._folder.state, moving, self._wait_for, up_rate, step_s, brief, units, self._group_size, shares
        )

    def probed_count(self) -> int:
        """A large model's cycle costs the same passes with any number of fragments."""
        count = _PROBED_BATCHES * self.run.hyperparams.batch_size
        if not self.is_large:
            return max(_LEAST_PROBED, count)
        count = min(count, _MOST_PROBED_TOKENS * self.run.counts.examples // self.run.counts.tokens)
        return max(_LEAST_PROBED, count) // self.length.fragments

    def publish(self, version: int) -> None:
        """Make `latest` the base after so many rounds."""
        base = generation_folder(self._folder.state, version) / BASE
        trained = sources_in(base, self._layout)
        dtype = self._latest_dtype
        latest.publish(self._folder.path, lambda folder: self.run.write_result(folder, trained, dtype, silent))
