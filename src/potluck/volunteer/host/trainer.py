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
from potluck.planner.step_cost import Wear
from potluck.planner.train_plan import Arrangement
from potluck.training import start
from potluck.training.backprop.layout import Layout
from potluck.training.callbacks import Watcher
from potluck.training.folder import METRICS_FILE, PLOT_FILE
from potluck.training.metrics import Metrics, read_metrics
from potluck.training.options import Course, Options
from potluck.training.order import Order
from potluck.training.run import Trained, Trainer
from potluck.training.summary import Statement
from potluck.units import counted
from potluck.updates.flat_params import WORKING_BYTES
from potluck.volunteer.host import latest, terms
from potluck.volunteer.host.coordinator import Desk
from potluck.volunteer.host.handlers import Errands
from potluck.volunteer.host.host_state import Book, write_book
from potluck.volunteer.host.merger import Merger, generation_folder
from potluck.volunteer.messages import Brief, Generation
from potluck.volunteer.outer_step import BASE, Referee, link_or_copy
from potluck.volunteer.pacing import RATE_FACTOR, RECEIVING, SENDING
from potluck.volunteer.rounds import Length, Rounds
from potluck.volunteer.store import Store
from potluck.volunteer.transfer import PART_BYTES, allow_many_files
from potluck.volunteer.weights import open_weights, sizes_of, sources_in, write_sheet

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


class CrowdTrainer(Trainer):
    def __init__(
        self, model: str, data: Path, out: Path, options: Options, resources: Resources, watcher: Watcher,
        hosting: Hosting,
    ) -> None:  # fmt: skip
        super().__init__(model, data, out, options, resources, False, watcher)
        self._hosting, self._door = hosting, HostFolder(out)

    def train(self) -> TrainedTogether:
        result, out = super().train(), self.folder.path
        if self._door.exists():  # its keys must not be passed on with the model

            def link_result(folder: Path) -> None:
                for name in self.folder.record["result"]:
                    link_or_copy(out / name, folder / name)

            latest.publish(out, link_result)
            latest.discard(out)
            self._door.remove_keys()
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

    def _plan_course(self, counts: Counts) -> Course:
        course = super()._plan_course(counts)
        tunes_all = self._options.full and not self._options.from_scratch
        return course if self._options.lr or tunes_all else replace(course, lr=RATE_FACTOR * course.lr)

    def _statement(self, counts: Counts, course: Course, layout: Layout, arrangement: Arrangement) -> Statement:
        sizes, moving = sizes_of(layout)
        out_bytes = terms.disk_bytes(sizes, moving) + tokenfile.size_bytes(counts.examples, counts.tokens)
        notes = self._terms(counts, course, layout, arrangement, 0).lines(self._length(course))
        wear = Wear(arrangement.step.wear.spill_bytes, 0, 0)
        return Statement(counts, course, sum(moving.values()), out_bytes, wear, notes)

    def _length(self, course: Course) -> Length:
        return Length(course.steps, not self._options.steps, self._hosting.sync_every)

    def _terms(
        self, counts: Counts, course: Course, layout: Layout, arrangement: Arrangement, model_bytes: int
    ) -> terms.Terms:
        options, job, (sizes, moving) = self._options, arrangement.job, sizes_of(layout)
        tied, sheet_bytes = self.files.skeleton.model.all_tied_weights_keys, 4 * sum(sizes.values())
        brief = Brief(
            options=replace(options, columns={}), longest=counts.longest, batch_size=course.batch_size,
            step_tokens=job.step_tokens, lr=course.lr, warmup_steps=course.warmup_steps, steps=course.steps,
            untied=tuple(one.names[0] for one in layout.trained if one.names[0] in tied), layout=layout.digest,
            download_bytes=max(sheet_bytes, model_bytes) if options.full else sheet_bytes + model_bytes,
            disk_bytes=model_bytes + job.state_bytes + 4 * sheet_bytes + 8 * sum(moving.values()),
            daily_up_bytes=0, daily_down_bytes=0,
        )  # fmt: skip
        step_s = arrangement.step.cost.seconds
        return terms.Terms(self.folder.state, moving, self._hosting.wait_for, self._hosting.up_rate, step_s, brief)

    def _take_steps(
        self, counts: Counts, course: Course, layout: Layout, arrangement: Arrangement, sources: Mapping[str, Source]
    ) -> dict[str, float]:
        folder, hosting, watcher, state = self.folder, self._hosting, self._watcher, self.folder.state
        assert folder.saved
        allow_many_files()
        catalogue = Catalogue(self._model, None, state, watcher.progress, not self._options.from_scratch)
        own = self._terms(counts, course, layout, arrangement, sum(f.size_bytes for f in catalogue.description.files))
        store = Store(state / "store")
        book = Book.read(state) or self._begin(layout, course, store)
        own.incoming.mkdir(exist_ok=True)
        for path in filter(Path.is_dir, own.incoming.iterdir()):
            shutil.rmtree(path)
        examples = tokenfile.TokenFile(state, counts.examples, counts.tokens)
        order = Order(len(examples), replace(course, draws=1 << 62), self._options.shuffle, self._options.seed)
        held_out = [order.example(place) for place in order.held_out()[: 1 << 16]]
        probed = (held_out or range(len(examples)))[: max(_LEAST_PROBED, _PROBED_BATCHES * course.batch_size)]
        metrics = Metrics(folder.path / METRICS_FILE, book.metrics_bytes)

        def batch(number: int) -> Iterable[Example]:
            return map(examples.__getitem__, order.batch(number))

        def tokens_in(batches: Sequence[int]) -> int:
            return sum(examples.length(index) for number in batches for index in order.batch(number))

        with contextlib.ExitStack() as resources:
            weights = resources.enter_context(
                open_weights(
                    self._machine, self.files, sources, layout, arrangement, self._options, watcher.progress,
                    [examples[index] for index in probed],
                )
            )  # fmt: skip
            watcher.progress("Measuring the held-out loss", 0, 0)
            referee = Referee(weights, state, generation_folder(state, book.rounds.version), book.seed)
            folder.holds_work = True
            self._publish(book, layout)
            self._machine.set_aside(WORKING_BYTES + _TRANSFERS_BYTES)  # the daemon now counts by itself
            resources.enter_context(self._door.claimed())
            node = resources.enter_context(
                listening(self._door, hosting.listen, hosting.announce, hosting.up_rate, volunteers=True)
            )
            desk = resources.enter_context(
                contextlib.closing(Desk(node, self._door, catalogue, book, own, watcher.note))
            )
            desk.open(Errands(desk, book, store, own, batch, watcher.note).handlers)
            watcher.company = desk.overview
            watcher.warn("whoever has the invite can read the model and the training data.")
            invite_all(self._door, hosting.show, watcher.note)
            merger = Merger(book, desk, referee, store, state, metrics, tokens_in)
            merger.tidy()
            self._merge_rounds(book, desk, merger, layout, metrics)
            desk.see_off()
            figures: dict[str, Any] = self._figures(book)
            folder.note(
                **figures,
                held_out_loss=weights.stepper.mean_loss(map(examples.__getitem__, held_out)) if held_out else None,
            )
        final = sources_in(generation_folder(state, book.rounds.version) / BASE, layout)
        start.write_state(layout, start.copied(final), watcher.progress, anew=False)
        folder.save(replace(folder.saved, step=course.steps))
        return {name: figures[name] for name in ("tokens_per_s", "saving_s")}

    def _begin(self, layout: Layout, course: Course, store: Store) -> Book:
        (first := generation_folder(self.folder.state, 0)).mkdir(parents=True, exist_ok=True)
        write_sheet(first / BASE, layout, start.copied(layout.sources))
        book = Book(Rounds(self._length(course)), [Generation(version=0, base=store.add(first / BASE), merged=None)])
        write_book(self.folder.state, book.text())
        return book

    def _merge_rounds(self, book: Book, desk: Desk, merger: Merger, layout: Layout, metrics: Metrics) -> None:
        watcher, rounds, out = self._watcher, book.rounds, self.folder.path
        if rounds.version:
            watcher.note(f"Going on after round {rounds.version:,}.")
        else:
            watcher.note(f"Waiting for {counted(self._hosting.wait_for, 'volunteer')}.")
        noted_at, publish_at = -_NOTE_EVERY_S, 0.0
        while not rounds.ended:
            try:
                line = merger.next_round()
            except KeyboardInterrupt:
                watcher.note(f"Stopped after round {rounds.version:,}. The same command goes on, and volunteers wait.")
                raise
            desk.held_out_loss, now = line["held_out_loss"], time.monotonic()
            if "undone" in line["refused"]:
                watcher.warn("a round made the model much worse, and was undone. If that goes on, --lr is too high.")
            if line["refused"] or rounds.ended or now > noted_at + _NOTE_EVERY_S:
                noted_at = now
                watcher.note(_describe(line, rounds.expected))
            if now > publish_at and not rounds.ended:  # so that it takes a twentieth of the time at most
                self._publish(book, layout)
                publish_at = now + max(_PUBLISH_EVERY_S, 20 * (time.monotonic() - now))
                write_whole(out / PLOT_FILE, metrics.plot())
        with desk.lock:
            members = [one.model_dump(exclude={"state"}) for one in desk.ledger().members]
        write_whole(out / _LEDGER_FILE, json.dumps({"version": _LEDGER_VERSION, "members": members}, indent=2) + "\n")
        write_whole(out / PLOT_FILE, metrics.plot())

    def _publish(self, book: Book, layout: Layout) -> None:
        trained = sources_in(generation_folder(self.folder.state, book.rounds.version) / BASE, layout)
        if next(iter(trained.values())).parts[0].path.stat().st_size != book.generations[-1].base.size_bytes:
            raise PotluckError(f"the weights in {self.folder.state} are damaged. Start a new run from `latest`.")
        latest.publish(self.folder.path, lambda folder: self._write_result(folder, trained, lambda *_: None))

    def _figures(self, book: Book) -> dict[str, Any]:
        lines, totals = list(read_metrics(self.folder.path / METRICS_FILE)), book.totals
        merged = [one.merged.size_bytes for one in book.generations if one.merged] or [0]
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
