"""Loading in two parts: first everything that can be refused from a model's small files, then its weights."""

import contextlib
import time
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from potluck.checkpoint.adapter import Adapter
from potluck.errors import PotluckError
from potluck.inference.defaults import read_defaults
from potluck.inference.speculative import candidates
from potluck.inference.speculative.drafters import Drafter, ModelDrafter, NgramDrafter, SelfDrafter
from potluck.memory.disk import Reader
from potluck.memory.tiles import cut
from potluck.model.assemble import Placement, assemble
from potluck.model.files import ModelFiles
from potluck.model.machine import Machine, Plan
from potluck.model.pipeline import Pipeline
from potluck.model.stage import LocalStage, Stage
from potluck.model.weight_map import Source
from potluck.options import Resources, check_quant
from potluck.planner import budget
from potluck.planner.forecast import USUAL_CONTEXT, Forecast, forecast
from potluck.planner.model_info import ModelInfo
from potluck.planner.placement import Workload
from potluck.progress import Progress

_DISK_SAMPLES = 6


@dataclass(frozen=True)
class Loaded:
    pipeline: Pipeline
    drafter: Drafter | None
    drafts_from: str | None  # in words
    residency: dict[str, int]  # bytes of weights in each place
    model_bytes: int  # with those in a pool
    load_s: float
    resources: contextlib.ExitStack

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.resources.close()


class Loader:
    """Making one reads the config and the tokenizer and checks the budget. It fetches no weights."""

    def __init__(
        self,
        name: str,
        resources: Resources,
        quant: str | None,
        draft: str,
        trust_remote_code: bool,
        progress: Progress,
        adapter: str | None = None,
    ) -> None:
        check_quant(quant)
        self._started = time.perf_counter()
        self.quant, self._draft_option, self._progress = quant, draft, progress
        self._machine = Machine(resources)
        self.files = files = self._open_files(name, trust_remote_code, None if adapter is None else Adapter(adapter))
        self.prompter = files.prompter
        ends = [getattr(files.meta.config, "eos_token_id", None), self.prompter.tokenizer.eos_token_id]
        self.defaults = read_defaults(files.settings_folder, ends)
        self._draft = (
            None if draft in ("auto", "none") else candidates.open_draft(draft, files, trust_remote_code, progress)
        )
        self._check_budget()

    def set_aside(self, size_bytes: int) -> None:
        """Keep this much of the budget for the caller's own work."""
        self._machine.set_aside(size_bytes)

    def forecast(self) -> Forecast:
        """The speed to expect without drafts."""
        hardware = self._machine.hardware(self.files.format_of(self.quant), self.files.formats[0])
        return forecast(self.files.info(self.quant), hardware, USUAL_CONTEXT)

    def load(self, workload: Workload) -> Loaded:
        files = self.files
        files.fetch()
        files.warn_if_slow(self.quant)
        info = self._check_budget()
        files.check_family(self._machine.room_bytes())
        sources, model_bytes = files.sources(self.quant), ModelFiles.info(files, self.quant).paged_bytes
        self_draft, draft_sources = self._prepare_drafts(info, workload)
        draft = self._draft
        draft_info = (
            draft.info(candidates.DRAFT_QUANT)
            if draft
            else files.info(candidates.SELF_DRAFT_QUANT)
            if self_draft
            else None
        )
        with contextlib.ExitStack() as resources:
            reader = resources.enter_context(contextlib.closing(Reader()))
            self._machine.settle(info)
            plan = self._machine.plan(
                info, files.layers, files.formats[0], workload,
                budget.draft_bytes(draft_info) if draft_info else 0,
                lambda tile_bytes: try_disk(reader, sources, tile_bytes),
            )  # fmt: skip
            pipeline, stages = assemble(
                files.meta,
                sources,
                info,
                plan.placements,
                plan.ram,
                reader,
                plan.tile_bytes,
                self_draft,
                self._remote_stages(resources),
            )
            resources.callback(pipeline.close)
            self.prompter.borrow = pipeline.lend

            drafter: Drafter | None = None
            drafts_from: str | None = None
            draft_stages: list[LocalStage] = []
            if draft and draft_sources and draft_info:
                small, draft_stages = _assemble_draft(draft, draft_sources, draft_info, plan)
                resources.callback(small.close)
                drafter, drafts_from = ModelDrafter(small), draft.name
            elif self_draft:
                drafter, drafts_from = SelfDrafter(), "a 4-bit copy in RAM"
            elif self._draft_option != "none":
                drafter = NgramDrafter()
            fill([*draft_stages, *stages], self._progress)
            load_s = time.perf_counter() - self._started
            return Loaded(
                pipeline, drafter, drafts_from, residency_of(stages), model_bytes, load_s, resources.pop_all()
            )

    def _open_files(self, name: str, trust_remote_code: bool, adapter: Adapter | None) -> ModelFiles:
        return ModelFiles(name, trust_remote_code, self._progress, adapter)

    def _remote_stages(self, resources: contextlib.ExitStack) -> list[Stage]:
        return []

    def _check_budget(self) -> ModelInfo:
        self.files.compile(self.quant)
        info = self.files.info(self.quant)
        self._machine.check(info)
        if self._draft:
            candidates.check_fit(self._draft, self._machine.spare_bytes(info), self._machine.ram_bytes)
        return info

    def _prepare_drafts(
        self, info: ModelInfo, workload: Workload
    ) -> tuple[Mapping[str, Source] | None, Mapping[str, Source] | None]:
        """The stand-ins' sources, or a draft model's, or neither."""
        if self._draft:
            return None, self._draft_sources(self._draft)
        files, machine = self.files, self._machine
        # With resident weights a pass is cheap, and so is a short answer: there, n-grams are all that pays.
        if (
            self._draft_option == "none"
            or self._passes_are_cheap(info)
            or workload.new_tokens < candidates.LEAST_NEW_TOKENS
        ):
            return None, None
        spare_bytes = machine.spare_bytes(info)
        try:
            if candidates.takes_self_draft(files, self.quant, machine.has_cards, spare_bytes):
                files.compile(candidates.SELF_DRAFT_QUANT)
                return files.sources(candidates.SELF_DRAFT_QUANT), None
            if sibling := candidates.find_sibling(files, spare_bytes, self._progress):
                sources, self._draft = self._draft_sources(sibling), sibling
                return None, sources
        except PotluckError as error:
            warnings.warn(f"{error} Going on with simpler drafts.", stacklevel=2)
        return None, None

    def _passes_are_cheap(self, info: ModelInfo) -> bool:
        return self._machine.holds(info)

    def _draft_sources(self, draft: ModelFiles) -> Mapping[str, Source]:
        draft.fetch()
        draft.compile(candidates.DRAFT_QUANT)
        draft.check_family(self._machine.room_bytes())
        return draft.sources(candidates.DRAFT_QUANT)


def fill(stages: Sequence[LocalStage], progress: Progress) -> None:
    done, total = 0, sum(stage.resident_bytes() for stage in stages)
    for stage in stages:
        for size in stage.load():
            done += size
            progress("Loading", min(done, total - 1), total)
    progress("Loading", 1, 1)


def _assemble_draft(
    draft: ModelFiles, sources: Mapping[str, Source], info: ModelInfo, plan: Plan
) -> tuple[Pipeline, list[LocalStage]]:
    placements = [Placement(range(len(info.layers)), plan.ram, pinned=True)]
    return assemble(draft.meta, sources, info, placements, plan.ram, Reader(), plan.tile_bytes)


def try_disk(reader: Reader, sources: Mapping[str, Source], tile_bytes: int) -> float:
    """Let the reader choose how to read, on tiles from all over the checkpoint. Return the disk's rate."""
    parts = {part: None for source in sources.values() if len(source.shape) > 1 for part in source.parts}
    large = sorted(parts, key=lambda part: (bool(part.recipe), -part.size_bytes))[:_DISK_SAMPLES]
    return reader.choose_mode([cut([part], tile_bytes).tiles[0].stored for part in large])


def residency_of(stages: Sequence[LocalStage]) -> dict[str, int]:
    places: Counter[str] = Counter()
    for stage in stages:
        for homes in stage.homes().values():
            places.update({name or kind.replace("ram", "RAM"): size for (kind, name), size in homes.items()})
    order = sorted(places, key=lambda place: (place == "disk", place == "RAM"))
    return {place: places[place] for place in order if places[place]}
