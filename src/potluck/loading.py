"""Loading in two parts: first everything that can be refused from a model's small files, then its weights."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version

import torch

from potluck.cache import remember
from potluck.checkpoint.locate import Checkpoint
from potluck.data.prompts import Prompter
from potluck.formats import WEIGHT_FORMATS, Format
from potluck.generation.defaults import read_defaults
from potluck.kernels.product import compile_kernels
from potluck.machine import Machine
from potluck.memory.disk import Reader
from potluck.memory.process import drop_library_code
from potluck.memory.tiles import cut
from potluck.model.assemble import assemble
from potluck.model.chain import Chain
from potluck.model.selfcheck import TESTED_FAMILIES, self_check
from potluck.model.sizes import shape_of
from potluck.model.skeleton import Skeleton, read_config
from potluck.model.sources import Source, find_sources
from potluck.model.stage import LocalStage
from potluck.planner.placement import Workload
from potluck.planner.shape import ModelShape
from potluck.progress import Progress
from potluck.resources import Resources

_DISK_SAMPLES = 6


@dataclass(frozen=True)
class Loaded:
    chain: Chain
    placement: dict[str, int]  # bytes of weights in each place
    ram_bytes: int
    load_s: float


class Loader:
    """Making one reads the config and the tokenizer and checks the budget. It fetches no weights."""

    def __init__(self, name: str, resources: Resources, trust_remote_code: bool, progress: Progress) -> None:
        self._started = time.perf_counter()
        self._trusted, self._progress = trust_remote_code, progress
        self._machine = Machine(resources)
        self._checkpoint = Checkpoint(name, trust_remote_code, progress)
        with self._checkpoint.settings() as folder:
            self._config = read_config(folder, name, trust_remote_code)
            self._skeleton = skeleton = Skeleton(self._config, trust_remote_code)
            self.prompter = Prompter(folder, name, skeleton.context, trust_remote_code)
        ends = [getattr(skeleton.config, "eos_token_id", None), self.prompter.tokenizer.eos_token_id]
        self.defaults = read_defaults(self._checkpoint.folder, ends)
        self._prepare([skeleton.stated_format])

    def load(self, workload: Workload) -> Loaded:
        skeleton = self._skeleton
        sources = find_sources(skeleton, self._checkpoint.tensors())
        formats = _formats_by_size(sources)
        shape = self._prepare(formats)
        if skeleton.family not in TESTED_FAMILIES or skeleton.model.is_custom_code():
            self._self_check(sources, shape)

        reader = Reader()
        try:
            plan = self._machine.plan(shape, formats[0], workload, lambda size: _try_disk(reader, sources, size))
            chain, stages = assemble(skeleton, sources, shape, plan.seats, plan.ram, reader, plan.tile_bytes)
        except BaseException:
            reader.close()
            raise
        try:
            self._fill(stages)
        except BaseException:
            chain.close()
            raise
        return Loaded(chain, _placement(stages), self._machine.ram_bytes, time.perf_counter() - self._started)

    def _prepare(self, formats: Sequence[Format]) -> ModelShape:
        """Compile the kernels, whose compiler counts towards the budget, and check the budget."""
        modules = self._skeleton.model.modules()
        transposed = any(type(one).__name__ == "Conv1D" or getattr(one, "is_transposed", False) for one in modules)
        drop_library_code()
        for format in formats:
            compile_kernels(format, transposed)
        shape = shape_of(self._skeleton, formats[0])
        self._machine.check(shape)
        return shape

    def _self_check(self, sources: Mapping[str, Source], shape: ModelShape) -> None:
        def check() -> bool:
            self._progress(task := f"Checking the {self._skeleton.family} family against transformers", 0, 1)
            self_check(Skeleton(self._config, self._trusted), sources, shape, self._machine.room_bytes())
            self._progress(task, 1, 1)
            return True

        if self._skeleton.model.is_custom_code():
            check()
        else:
            versions = (version("potluck"), version("transformers"), torch.__version__)
            remember("checks", repr((versions, str(self._checkpoint.folder), self._config.to_json_string())), check)

    def _fill(self, stages: Sequence[LocalStage]) -> None:
        done, total = 0, sum(size for place, size in _placement(stages).items() if place != "disk")
        for stage in stages:
            for size in stage.load():
                done += size
                self._progress("Loading", min(done, total - 1), total)
        self._progress("Loading", total, total)


def _formats_by_size(sources: Mapping[str, Source]) -> list[Format]:
    """The formats of the matrices, the one with most bytes first."""
    sizes: Counter[Format] = Counter()
    for source in sources.values():
        for part in source.parts if len(source.shape) > 1 else ():
            sizes[part.format] += part.size_bytes
    return [format for format, _ in sizes.most_common() if format in WEIGHT_FORMATS] or [WEIGHT_FORMATS[0]]


def _try_disk(reader: Reader, sources: Mapping[str, Source], tile_bytes: int) -> float:
    """Let the reader choose how to read, on tiles from all over the checkpoint. Return the disk's rate."""
    parts = {part: None for source in sources.values() if len(source.shape) > 1 for part in source.parts}
    large = sorted(parts, key=lambda part: -part.size_bytes)[:_DISK_SAMPLES]
    return reader.choose_mode([cut([part], tile_bytes).tiles[0].stored for part in large])


def _placement(stages: Sequence[LocalStage]) -> dict[str, int]:
    places: Counter[str] = Counter()
    for stage in stages:
        places.update(stage.placement())
    return {
        place: places[place]
        for place in sorted(places, key=lambda place: (place == "disk", place == "RAM"))
        if places[place]
    }
