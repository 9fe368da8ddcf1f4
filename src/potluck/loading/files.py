"""One model's files: its settings at once, and its weights' places when they are asked for."""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cached_property
from importlib.metadata import version

import torch

from potluck.cache import remember
from potluck.checkpoint.locate import Checkpoint
from potluck.data.prompts import Prompter
from potluck.formats import QUANT_FORMATS, WEIGHT_FORMATS, Format
from potluck.kernels.layer import attention_kernel, compile_layer_kernels
from potluck.kernels.product import compile_kernels
from potluck.memory.process import drop_library_code
from potluck.model.fused import can_fuse
from potluck.model.quantised import quantised_sources
from potluck.model.selfcheck import TESTED_FAMILIES, self_check
from potluck.model.sizes import quantised_formats, shape_of
from potluck.model.skeleton import Skeleton, read_config
from potluck.model.sources import Source, find_sources
from potluck.planner.shape import ModelShape
from potluck.progress import Progress


class ModelFiles:
    """Ask for shapes and sources before assembling `skeleton`, which changes its modules."""

    def __init__(self, name: str, trust_remote_code: bool, progress: Progress) -> None:
        self.name, self._trusted, self._progress = name, trust_remote_code, progress
        self._checkpoint = Checkpoint(name, trust_remote_code, progress)
        self.folder = self._checkpoint.folder
        with self._checkpoint.settings() as folder:
            self._config = read_config(folder, name, trust_remote_code)
            self.skeleton = Skeleton(self._config, trust_remote_code)
            self.prompter = Prompter(
                folder, name, self.skeleton.context, self.skeleton.config.vocab_size, trust_remote_code
            )
        self.formats = [self.skeleton.stated_format]  # of its matrices, the commonest first; a guess until `fetch`

    def shape(self, quant: str | None) -> ModelShape:
        return shape_of(self.skeleton, self.formats[0], QUANT_FORMATS[quant] if quant else None)

    def compile(self, quant: str | None) -> None:
        """The compiler's memory counts towards the budget, so it must be spent before the budget is checked."""
        modules = self.skeleton.model.modules()
        transposed = any(type(one).__name__ == "Conv1D" or getattr(one, "is_transposed", False) for one in modules)
        drop_library_code()
        for format in {*self.formats, *self._quantised(quant).values()}:
            compile_kernels(format, transposed)
        attention_kernel()
        if can_fuse(self.skeleton):
            compile_layer_kernels()

    def fetch(self) -> None:
        self.formats = _formats_by_size(self._stored.values()) or self.formats

    def check_family(self, room_bytes: int) -> None:
        def check() -> bool:
            self._progress(task := f"Checking the {self.skeleton.family} family against transformers", 0, 1)
            self_check(Skeleton(self._config, self._trusted), self._stored, self.shape(None), room_bytes)
            self._progress(task, 1, 1)
            return True

        if self.skeleton.model.is_custom_code():
            check()
        elif self.skeleton.family not in TESTED_FAMILIES:
            versions = (version("potluck"), version("transformers"), torch.__version__)
            remember("checks", repr((versions, str(self.folder), self._config.to_json_string())), check)

    def sources(self, quant: str | None) -> Mapping[str, Source]:
        if not quant:
            return self._stored
        return quantised_sources(self._stored, self._quantised(quant), self.name, quant, self._progress)

    @cached_property
    def _stored(self) -> dict[str, Source]:
        return find_sources(self.skeleton, self._checkpoint.tensors())

    def _quantised(self, quant: str | None) -> dict[str, Format]:
        return quantised_formats(self.skeleton, QUANT_FORMATS[quant]) if quant else {}


def _formats_by_size(sources: Iterable[Source]) -> list[Format]:
    sizes: Counter[Format] = Counter()
    for source in sources:
        for part in source.parts if len(source.shape) > 1 else ():
            sizes[part.format] += part.size_bytes
    return [format for format, _ in sizes.most_common() if format in WEIGHT_FORMATS]
