"""A run whose steps are taken by volunteers. Its folder, and its result, are those of any run."""

import contextlib
import json
import shutil
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from potluck.cache import write_whole
from potluck.data import tokenfile
from potluck.data.dataset import Counts
from potluck.data.examples import Example
from potluck.errors import PotluckError
from potluck.model.weight_map import Source
from potluck.net.membership.admission import SERVING_BYTES
from potluck.net.membership.catalogue import Catalogue
from potluck.net.membership.hosting import check_port, invite_all, listening
from potluck.net.membership.roster import HostFolder
from potluck.net.transport.address import Address
from potluck.net.transport.invite import Invite
from potluck.options import Resources
from potluck.planner.step_cost import DiskWrites
from potluck.planner.train_plan import TrainPlan
from potluck.training import start
from potluck.training.backprop.layout import Layout
from potluck.training.callbacks import Callbacks
from potluck.training.folder import METRICS_FILE, PLOT_FILE
from potluck.training.metrics import Metrics, read_metrics
from potluck.training.options import Hyperparams, Options
from potluck.training.order import Order
from potluck.training.run import Trained, Trainer
from potluck.training.summary import RunSummary
from potluck.units import counted
from potluck.updates.flat_params import WORKING_BYTES
from potluck.volunteer.host import latest, terms
from potluck.volunteer.host.coordinator import Coordinator
from potluck.volunteer.host.handlers import Handlers
from potluck.volunteer.host.host_state import HostState, write_host_state
from potluck.volunteer.host.merger import Merger, generation_folder
from potluck.volunteer.messages import Brief, Generation
from potluck.volunteer.outer_step import BASE, OuterStep, link_or_copy
from potluck.volunteer.pacing import RATE_FACTOR, RECEIVING, SENDING
from potluck.volunteer.rounds import Length, Rounds
from potluck.volunteer.store import Store
from potluck.volunteer.transfer import PART_BYTES, allow_many_files
from potluck.volunteer.weights import open_weights, sizes_of, sources_in, write_flat

_LEDGER_FILE, _LEDGER_VERSION = "ledger.json", 1
_PROBED_BATCHES, _LEAST_PROBED = 4, 8  # held out, that score a round's updates
_NOTE_EVERY_S, _PUBLISH_EVERY_S = 10.0, 5.0
_TRANSFERS_BYTES, _DAEMON_BYTES = 4 * (RECEIVING + SENDING) * PART_BYTES + SERVING_BYTES, 96 << 20


@dataclass(frozen=True)
class Hosting:
    listen: Address
    announce: Address | None
    wait_for: int
    sync_every: int | None
    up_rate: float | None
    show: Callable[[Invite], None]


@dataclass(frozen=True)
class TrainedTogether(Trained):
    """Its `losses` are of rounds. The bytes are means for one volunteer in one round."""

    bytes_up: int
    bytes_down: int
    host_bytes_sent: int


class VolunteerTrainer(Trainer):
    def __init__(
        self, model: str, data: Path, out: Path, options: Options, resources: Resources, callbacks: Callbacks,
        hosting: Hosting,
    ) -> None:  # fmt: skip
        super().__init__(model, data, out, options, resources, False, callbacks)
        self._hosting, self._admission = hosting, HostFolder(out)

    def train(self) -> TrainedTogether:
        result, out = super().train(), self.folder.path
        if self._admission.exists():  # its keys must not be passed on with the model

            def link_result(folder: Path) -> None:
                for name in self.folder.record["result"]:
                    link_or_copy(out / name, folder / name)

            latest.publish(out, link_result)
            latest.discard(out)
            self._admission.remove_keys()
        names = ("held_out_loss", "bytes_up", "bytes_down", "host_bytes_sent")
        return TrainedTogether(**asdict(result) | {name: self.folder.record[name] for name in names})

    def _settings(self) -> dict[str, Any]:
        return super()._settings() | {"volunteers": True, "sync_every": self._hosting.sync_every}

    def _run(self) -> None:
        check_port(self._hosting.listen, self._hosting.announce, 0)
        super()._run()

    def _open_model(self) -> None:
        super()._open_model()
        self._machine.set_aside(WORKING_BYTES + _TRANSFERS_BYTES + _DAEMON_BYTES)

    def _resolve_hyperparams(self, counts: Counts) -> Hyperparams:
        hyperparams = super()._resolve_hyperparams(counts)
        tunes_all = self._options.full and not self._options.from_scratch
        return hyperparams if self._options.lr or tunes_all else replace(hyperparams, lr=RATE_FACTOR * hyperparams.lr)

    def _summary(self, counts: Counts, hyperparams: Hyperparams, layout: Layout, plan: TrainPlan) -> RunSummary:
        sizes, moving = sizes_of(layout)
        out_bytes = terms.disk_bytes(sizes, moving) + tokenfile.size_bytes(counts.examples, counts.tokens)
        notes = self._terms(counts, hyperparams, layout, plan, 0).lines(self._length(hyperparams))
        writes = DiskWrites(plan.step.writes.spill_bytes, 0, 0)
        return RunSummary(counts, hyperparams, sum(moving.values()), out_bytes, writes, notes)

    def _length(self, hyperparams: Hyperparams) -> Length:
        return Length(hyperparams.steps, not self._options.steps, self._hosting.sync_every)

    def _terms(
        self, counts: Counts, hyperparams: Hyperparams, layout: Layout, plan: TrainPlan, model_bytes: int
    ) -> terms.Terms:
        options, job, (sizes, moving) = self._options, plan.job, sizes_of(layout)
        tied, flat_bytes = self.files.meta.model.all_tied_weights_keys, 4 * sum(sizes.values())
        brief = Brief(
            options=replace(options, columns={}),
            longest=counts.longest,
            batch_size=hyperparams.batch_size,
            step_tokens=job.step_tokens,
            lr=hyperparams.lr,
            warmup_steps=hyperparams.warmup_steps,
            steps=hyperparams.steps,
            untied=tuple(one.names[0] for one in layout.trained if one.names[0] in tied),
            layout=layout.digest,
            download_bytes=max(flat_bytes, model_bytes) if options.full else flat_bytes + model_bytes,
            disk_bytes=model_bytes + job.state_bytes + 4 * flat_bytes + 8 * sum(moving.values()),
            daily_up_bytes=0,
            daily_down_bytes=0,
        )
        step_s = plan.step.cost.seconds
        return terms.Terms(self.folder.state, moving, self._hosting.wait_for, self._hosting.up_rate, step_s, brief)

    def _take_steps(
        self, counts: Counts, hyperparams: Hyperparams, layout: Layout, plan: TrainPlan, sources: Mapping[str, Source]
    ) -> dict[str, float]:
        folder, hosting, callbacks, state = self.folder, self._hosting, self._callbacks, self.folder.state
        assert folder.saved
        allow_many_files()
        catalogue = Catalogue(self._model, None, state, callbacks.progress, not self._options.from_scratch)
        own = self._terms(counts, hyperparams, layout, plan, sum(f.size_bytes for f in catalogue.description.files))
        store = Store(state / "store")
        host_state = HostState.read(state) or self._begin(layout, hyperparams, store)
        own.incoming.mkdir(exist_ok=True)
        for path in filter(Path.is_dir, own.incoming.iterdir()):
            shutil.rmtree(path)
        examples = tokenfile.TokenFile(state, counts.examples, counts.tokens)
        order = Order(len(examples), replace(hyperparams, draws=1 << 62), self._options.shuffle, self._options.seed)
        held_out = [order.example(place) for place in order.held_out()[: 1 << 16]]
        probed = (held_out or range(len(examples)))[: max(_LEAST_PROBED, _PROBED_BATCHES * hyperparams.batch_size)]
        metrics = Metrics(folder.path / METRICS_FILE, host_state.metrics_bytes)

        def batch(number: int) -> Iterable[Example]:
            return map(examples.__getitem__, order.batch(number))

        def tokens_in(batches: Sequence[int]) -> int:
            return sum(examples.length(index) for number in batches for index in order.batch(number))

        with contextlib.ExitStack() as resources:
            weights = resources.enter_context(
                open_weights(
                    self._machine, self.files, sources, layout, plan, self._options, callbacks.progress,
                    [examples[index] for index in probed],
                )
            )  # fmt: skip
            callbacks.progress("Measuring the held-out loss", 0, 0)
            outer_step = OuterStep(weights, state, generation_folder(state, host_state.rounds.version), host_state.seed)
            folder.holds_work = True
            self._publish(host_state, layout)
            self._machine.set_aside(WORKING_BYTES + _TRANSFERS_BYTES)  # the daemon now counts by itself
            resources.enter_context(self._admission.claimed())
            node = resources.enter_context(
                listening(self._admission, hosting.listen, hosting.announce, hosting.up_rate, volunteers=True)
            )
            coordinator = resources.enter_context(
                contextlib.closing(Coordinator(node, self._admission, catalogue, host_state, own, callbacks.note))
            )
            coordinator.open(Handlers(coordinator, host_state, store, own, batch, callbacks.note).handlers)
            callbacks.company = coordinator.overview
            callbacks.warn("whoever has the invite can read the model and the training data.")
            invite_all(self._admission, hosting.show, callbacks.note)
            merger = Merger(host_state, coordinator, outer_step, store, state, metrics, tokens_in)
            merger.tidy()
            self._merge_rounds(host_state, coordinator, merger, layout, metrics)
            coordinator.see_off()
            figures: dict[str, Any] = self._figures(host_state)
            folder.note(
                **figures,
                held_out_loss=weights.learner.mean_loss(map(examples.__getitem__, held_out)) if held_out else None,
            )
        final = sources_in(generation_folder(state, host_state.rounds.version) / BASE, layout)
        start.write_state(layout, start.copied(final), callbacks.progress, anew=False)
        folder.save(replace(folder.saved, step=hyperparams.steps))
        return {name: figures[name] for name in ("tokens_per_s", "saving_s")}

    def _begin(self, layout: Layout, hyperparams: Hyperparams, store: Store) -> HostState:
        (first := generation_folder(self.folder.state, 0)).mkdir(parents=True, exist_ok=True)
        write_flat(first / BASE, layout, start.copied(layout.sources))
        host_state = HostState(
            Rounds(self._length(hyperparams)), [Generation(version=0, base=store.add(first / BASE), merged=None)]
        )
        write_host_state(self.folder.state, host_state.text())
        return host_state

    def _merge_rounds(
        self, host_state: HostState, coordinator: Coordinator, merger: Merger, layout: Layout, metrics: Metrics
    ) -> None:
        callbacks, rounds, out = self._callbacks, host_state.rounds, self.folder.path
        if rounds.version:
            callbacks.note(f"Going on after round {rounds.version:,}.")
        else:
            callbacks.note(f"Waiting for {counted(self._hosting.wait_for, 'volunteer')}.")
        noted_at, publish_at = -_NOTE_EVERY_S, 0.0
        while not rounds.ended:
            try:
                line = merger.next_round()
            except KeyboardInterrupt:
                callbacks.note(
                    f"Stopped after round {rounds.version:,}. The same command goes on, and volunteers wait."
                )
                raise
            coordinator.held_out_loss, now = line["held_out_loss"], time.monotonic()
            if "undone" in line["refused"]:
                callbacks.warn("a round made the model much worse, and was undone. If that goes on, --lr is too high.")
            if line["refused"] or rounds.ended or now > noted_at + _NOTE_EVERY_S:
                noted_at = now
                callbacks.note(_describe(line, rounds.expected))
            if now > publish_at and not rounds.ended:  # so that it takes a twentieth of the time at most
                self._publish(host_state, layout)
                publish_at = now + max(_PUBLISH_EVERY_S, 20 * (time.monotonic() - now))
                write_whole(out / PLOT_FILE, metrics.plot())
        with coordinator.lock:
            members = [one.model_dump(exclude={"state"}) for one in coordinator.ledger().members]
        write_whole(out / _LEDGER_FILE, json.dumps({"version": _LEDGER_VERSION, "members": members}, indent=2) + "\n")
        write_whole(out / PLOT_FILE, metrics.plot())

    def _publish(self, host_state: HostState, layout: Layout) -> None:
        trained = sources_in(generation_folder(self.folder.state, host_state.rounds.version) / BASE, layout)
        if next(iter(trained.values())).parts[0].path.stat().st_size != host_state.generations[-1].base.size_bytes:
            raise PotluckError(f"the weights in {self.folder.state} are damaged. Start a new run from `latest`.")
        latest.publish(self.folder.path, lambda folder: self._write_result(folder, trained, lambda *_: None))

    def _figures(self, host_state: HostState) -> dict[str, Any]:
        lines, totals = list(read_metrics(self.folder.path / METRICS_FILE)), host_state.totals
        merged = [one.merged.size_bytes for one in host_state.generations if one.merged] or [0]
        down_bytes = totals.merged_bytes // totals.merged_sends if totals.merged_sends else merged[-1]
        return {
            "tokens_per_s": sum(line["tokens"] for line in lines) / sum(line["seconds"] for line in lines),
            "saving_s": 0.0,
            "bytes_up": totals.up_bytes // max(1, totals.deliveries),
            "bytes_down": down_bytes + totals.data_bytes // max(1, totals.tasks),
            "host_bytes_sent": totals.sent_bytes,
        }


def _describe(line: Mapping[str, Any], rounds: int) -> str:
    refused = ", ".join(f"{count} {reason}" for reason, count in line["refused"].items())
    return (
        f"Round {line['step']:,} of {rounds:,}: {counted(line['updates'], 'update')}"
        f"{f' (refused: {refused})' if refused else ''}, held-out loss {line['held_out_loss']:.4f}, "
        f"{line['tokens_per_s']:,.0f} tokens/s."
    )
