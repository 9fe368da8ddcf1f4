"""A run from beginning to end. All that can be refused from small files is refused before any weights are fetched."""

import contextlib
import os
import statistics
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from potluck.cache import disk_bytes
from potluck.checkpoint.locate import config_digest
from potluck.data import tokenfile
from potluck.data.dataset import Counts, Dataset
from potluck.data.examples import Example
from potluck.data.files import contents_digest, data_files
from potluck.errors import PotluckError, UsageError
from potluck.memory.spill import is_in_memory
from potluck.model.files import ModelFiles
from potluck.model.machine import Machine
from potluck.model.values import untied_names
from potluck.model.weight_map import Source
from potluck.options import Resources
from potluck.planner.train_memory import Chunking
from potluck.planner.train_plan import TrainPlan
from potluck.progress import Progress
from potluck.training import outputs, setup, start
from potluck.training.backprop.assemble import pipeline_of
from potluck.training.backprop.layout import Layout, lay_out
from potluck.training.backprop.pipeline import RemoteShard
from potluck.training.callbacks import Callbacks
from potluck.training.folder import METRICS_FILE, STATE_FILES, RunFolder, Saved
from potluck.training.loop import Loop
from potluck.training.metrics import read_metrics
from potluck.training.options import Hyperparams, Options, resolve_hyperparams
from potluck.training.summary import RunSummary
from potluck.training.targets import attach_adapter
from potluck.units import format_size


@dataclass(frozen=True)
class Trained:
    """A finished run. Its speed and memory are those of the process that finished it."""

    out: str
    method: str
    losses: list[float]  # of each step
    held_out_loss: float | None
    tokens_per_s: float
    saving_s: float
    peak_ram_bytes: int


@dataclass(frozen=True)
class _Origin:
    """What a result takes over from its base."""

    stored: Mapping[str, Source]
    untied: frozenset[str]
    template: object
    end_tokens: list[int]


class Trainer:
    def __init__(
        self, model: str, data: Path, out: Path, options: Options, resources: Resources, trust_remote_code: bool,
        callbacks: Callbacks,
    ) -> None:  # fmt: skip
        self._options, self._callbacks, self._resources, self._trusted = (
            options,
            callbacks,
            resources,
            trust_remote_code,
        )
        self._model = model
        self.base_name = os.path.abspath(path) if os.path.exists(path := os.path.expanduser(model)) else model
        self.folder = RunFolder(out)
        self._data_files = data_files(data, out, callbacks.warn)
        self._data = contents_digest(self._data_files)

    def preview(self) -> tuple[RunSummary, list[tuple[str, bool]]]:
        """What the run would be, and its first example as pieces of text, each with whether it is trained."""
        self._open_model()
        dataset = self._dataset()
        examples = iter(dataset)
        first = next(examples)
        sum(1 for _ in examples)
        hyperparams = self._resolve_hyperparams(dataset.counts)
        layout = self._layout(STATE_FILES[0], frozenset())
        plan = self._plan_training(dataset.counts, hyperparams, layout)
        return self._summary(dataset.counts, hyperparams, layout, plan), self._marked(first)

    def train(self) -> Trained:
        folder, settings = self.folder, self._settings()
        folder.check(settings, data=self._data)
        if not folder.finished or folder.record.get("model") != self.base_name:
            self._open_model()
            folder.check(settings, config=self._config)
            if folder.finished:
                folder.check(settings, fingerprint=self._fingerprint())
        if folder.finished:
            folder.tidy()
            self._callbacks.note(f"The run in {folder.path} has already finished.")
        else:
            record = {"model": self.base_name, "settings": settings, "data": self._data, "config": self._config}
            with folder.claimed(record):
                self._run()
        lines = [(line["loss"], line.get("held_out_loss")) for line in read_metrics(folder.path / METRICS_FILE)]
        figures = [folder.record[name] for name in ("tokens_per_s", "saving_s", "peak_ram_bytes")]
        return Trained(
            str(folder.path), settings["method"], [loss for loss, _ in lines], lines[-1][1] if lines else None, *figures
        )

    def _settings(self) -> dict[str, Any]:
        return self._options.settings()

    def _open_model(self) -> None:
        options = self._options
        self._machine = Machine(self._resources)
        self.files = files = self._open_files()
        self._config = config_digest(files.folder)
        if (context := files.prompter.context) and options.seq_len and options.seq_len > context:
            raise UsageError(
                f"--seq-len is {options.seq_len:,}, and the context of {files.name} holds {context:,}. Lower it."
            )
        self._targets = attach_adapter(files.meta, options)

    def _open_files(self) -> ModelFiles:
        return ModelFiles(self._model, self._trusted, self._callbacks.progress)

    def _own(self, layout: Layout) -> Layout:
        """The parameters that this machine steps."""
        return layout

    def _run(self) -> None:
        folder, files, options = self.folder, self.files, self._options
        saved = folder.saved
        counts = Counts(**saved.counts) if saved else self._tokenise()
        hyperparams = Hyperparams(**saved.course) if saved else self._resolve_hyperparams(counts)
        if counts.chats:
            files.prompter.ensure_template()
        template, end_tokens = files.prompter.tokenizer.chat_template, [*counts.end_tokens, files.prompter.end_token]
        del files.prompter  # tens of MB
        file = saved.file if saved else STATE_FILES[0]
        self._plan_training(counts, hyperparams, self._layout(file, frozenset()))  # before the download

        fingerprint = self._fingerprint()
        folder.check({}, fingerprint=fingerprint)
        stored = {} if options.from_scratch else files.sources(None)
        untied = untied_names(files.meta, stored) if stored and options.full else frozenset()
        layout = self._layout(file, untied)
        plan = self._plan_training(counts, hyperparams, layout)
        if not saved or saved.step < hyperparams.steps:
            self._announce(self._summary(counts, hyperparams, layout, plan))
        if not saved:
            folder.note(fingerprint=fingerprint, base_is_rounded=files.is_rounded, chats=counts.chats)
            self._write_start(layout, stored)
            saved = Saved(0, file, layout.digest, asdict(counts), asdict(hyperparams), {})
        elif saved.layout != layout.digest or not layout.is_whole():
            raise PotluckError(f"{folder.state / file} is damaged, or does not fit {files.name}. Give another --out.")
        files.check_family(self._machine.room_bytes(), layout.sources if options.from_scratch else None)
        sources = stored if options.full else files.sources(options.quant)
        folder.save(replace(saved, grain=asdict(plan.chunking)))

        self._origin = _Origin(stored, untied, template, [token for token in end_tokens if token is not None])
        figures = {"tokens_per_s": 0.0, "saving_s": 0.0}
        if saved.step < hyperparams.steps:
            figures = self._take_steps(counts, hyperparams, layout, plan, sources)
        self._finish(figures, layout)

    def _take_steps(
        self, counts: Counts, hyperparams: Hyperparams, layout: Layout, plan: TrainPlan, sources: Mapping[str, Source]
    ) -> dict[str, float]:
        return self._run_loop(counts, hyperparams, layout, plan, sources)

    def _run_loop(
        self, counts: Counts, hyperparams: Hyperparams, layout: Layout, plan: TrainPlan, sources: Mapping[str, Source],
        remote: RemoteShard | None = None, messages_bytes: int = 0,
    ) -> dict[str, float]:  # fmt: skip
        folder, options, callbacks, own = self.folder, self._options, self._callbacks, self._own(layout)
        examples = tokenfile.TokenFile(folder.state, counts.examples, counts.tokens)
        with contextlib.closing(setup.open_state(own, plan.chunking)) as state:
            shard = setup.open_shard(
                self._machine, self.files, sources, own, state, plan, options.muon, callbacks.progress,
                messages_bytes,
            )  # fmt: skip
            with contextlib.closing(shard):
                pipeline = pipeline_of(self.files.meta, shard, plan.chunking, remote)
                loop = Loop(pipeline, examples, options, hyperparams, folder, callbacks)
                loop.run()
        return {"tokens_per_s": loop.tokens / loop.seconds, "saving_s": loop.saving_s}

    def _write_start(self, layout: Layout, stored: Mapping[str, Source]) -> None:
        values = start.first_values(self._options, layout, stored, self.files.new_meta_model)
        for name in STATE_FILES:
            (self.folder.state / name).unlink(missing_ok=True)
        start.write_state(layout, values, self._callbacks.progress)

    def _finish(self, figures: dict[str, float], layout: Layout) -> None:
        folder = self.folder
        assert folder.saved
        trained = layout.sources_in(folder.state / folder.saved.file)
        if not figures["tokens_per_s"]:  # the last step was taken before a stop
            figures["tokens_per_s"] = statistics.median(
                [line["tokens_per_s"] for line in read_metrics(folder.path / METRICS_FILE)] or [0.0]
            )
        with folder.finishing(**figures, settings=self._settings()) as result:
            self._write_result(result, trained, self._callbacks.progress)

    def _write_result(self, result: Path, trained: Mapping[str, Source], progress: Progress) -> None:
        options, origin, meta = self._options, self._origin, self.files.new_meta_model()
        values = start.copied({**origin.stored, **trained}, meta)
        with self.files.checkpoint.settings() as base:
            if options.full:
                format = outputs.format_named(options.dtype)
                outputs.write_model(result, base, meta, values, format, origin.untied, progress)
            else:
                outputs.write_adapter(result, self.base_name, meta, self._targets, trained, values, options, progress)
            outputs.write_text_settings(result, base, base, origin.template, origin.end_tokens)

    def _fingerprint(self) -> str:
        if self._options.from_scratch:
            return self._config
        self.files.fetch()
        return self.files.fingerprint()

    def _dataset(self) -> Dataset:
        options, callbacks = self._options, self._callbacks
        return Dataset(
            self._data_files, options.columns, self.files.prompter, options.seq_len, callbacks.warn, callbacks.progress
        )

    def _tokenise(self) -> Counts:
        tokenfile.write_examples(self.folder.state, dataset := self._dataset())
        return dataset.counts

    def _resolve_hyperparams(self, counts: Counts) -> Hyperparams:
        return resolve_hyperparams(self._options, counts.examples, counts.tokens, self.files.meta.config.hidden_size)

    def _layout(self, file: str, untied: frozenset[str]) -> Layout:
        return lay_out(self.files.meta, self._options.full, self.folder.state / file, untied)

    def _plan_training(self, counts: Counts, hyperparams: Hyperparams, layout: Layout) -> TrainPlan:
        earlier = Chunking(**self.folder.saved.grain) if self.folder.saved else None
        step_tokens = -(-counts.tokens * hyperparams.batch_size // counts.examples)
        return setup.plan_training(
            self._machine, self.files, self._own(layout), self._options, counts.longest, step_tokens, earlier
        )

    def _summary(self, counts: Counts, hyperparams: Hyperparams, layout: Layout, plan: TrainPlan) -> RunSummary:
        out_bytes = 2 * layout.state_bytes(self._options.muon) + tokenfile.size_bytes(counts.examples, counts.tokens)
        return RunSummary(counts, hyperparams, layout.parameters, out_bytes, plan.step.writes)

    def _announce(self, summary: RunSummary) -> None:
        folder = self.folder
        for line in summary.lines():
            self._callbacks.note(line)
        if summary.out_bytes > self._machine.ram_bytes // 4 and is_in_memory(folder.state):
            size = format_size(summary.out_bytes)
            self._callbacks.warn(f"{folder.path} is in memory (tmpfs), so it will take {size} beyond --ram.")
        there = sum(map(disk_bytes, folder.state.iterdir()))
        setup.check_disk(folder.path, summary.out_bytes - there, summary.writes.spill_bytes)
        if folder.saved:
            self._callbacks.note(f"Going on from step {folder.saved.step:,}.")

    def _marked(self, example: Example) -> list[tuple[str, bool]]:
        tokenizer, edges = (
            self.files.prompter.tokenizer,
            [0, *(1 + (example.trained[1:] != example.trained[:-1]).nonzero()[0])],
        )
        spans = zip(edges, [*edges[1:], len(example)], strict=True)
        return [
            (tokenizer.decode(example.tokens[left:right].tolist()), bool(example.trained[left]))
            for left, right in spans
        ]
