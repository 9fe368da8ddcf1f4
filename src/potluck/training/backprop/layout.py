"""Which parameters are trained, and where each lies in a file of training state.

The file has three regions of equal size: master weights, first moments, second moments. In each, the parameters come
in the model's order as float32, and every parameter, and every expert of one, starts on a page.
"""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from potluck.cache import digest
from potluck.checkpoint.tensors import StoredTensor
from potluck.formats import F32
from potluck.memory.buffers import ALIGNMENT
from potluck.memory.tiles import Matrix, cut
from potluck.model.lora import is_factor
from potluck.model.meta_model import MetaModel
from potluck.model.paged import paged_names
from potluck.model.weight_map import Source
from potluck.units import round_up

REGIONS = 3


@dataclass(frozen=True, eq=False)
class TrainedParam:
    names: tuple[str, ...]  # more than one if it is tied
    source: Source  # its master weights, with a part for each expert
    layer: int | None
    paged: bool

    @property
    def is_hidden_matrix(self) -> bool:
        """Whether Muon applies to it: a layer's matrix or LoRA factor."""
        return self.layer is not None and (self.paged or is_factor(self.names[0]))

    def regions(self, muon: bool) -> int:
        """How many regions of the file it uses. Muon has no second moment."""
        return 2 if muon and self.is_hidden_matrix else REGIONS

    def matrices(self, tile_bytes: int) -> list[Matrix]:
        return [cut([part], tile_bytes, whole_pages=True) for part in self.source.parts]


@dataclass(frozen=True)
class Layout:
    trained: tuple[TrainedParam, ...]
    region_bytes: int
    path: Path

    def only(self, layers: range, outside: bool) -> "Layout":
        """One machine's parameters, in the places that they have in the whole."""
        own = tuple(one for one in self.trained if (outside if one.layer is None else one.layer in layers))
        return replace(self, trained=own)

    def without(self, layers: range) -> "Layout":
        return replace(self, trained=tuple(one for one in self.trained if one.layer not in layers))

    def extents(self, muon: bool) -> list[tuple[int, int]]:
        """The offset and size of each part of the file that is in use."""
        return [
            (part.offset + order * self.region_bytes, part.size_bytes)
            for order in range(REGIONS)
            for one in self.trained
            if order < one.regions(muon)
            for part in one.source.parts
        ]

    @property
    def sources(self) -> dict[str, Source]:
        return {name: one.source for one in self.trained for name in one.names}

    @property
    def digest(self) -> str:
        return digest(repr([(one.names, one.source.shape, one.source.parts[0].offset) for one in self.trained]))

    def is_whole(self) -> bool:
        return self.path.exists() and self.path.stat().st_size == REGIONS * self.region_bytes

    def sources_in(self, path: Path) -> dict[str, Source]:
        """The master weights in another file of this layout."""
        return {
            name: replace(source, parts=tuple(replace(part, path=path) for part in source.parts))
            for name, source in self.sources.items()
        }

    @property
    def parameters(self) -> int:
        return sum(math.prod(one.source.shape) for one in self.trained)

    def state_bytes(self, muon: bool) -> int:
        return sum(size for _, size in self.extents(muon))


def lay_out(meta: MetaModel, full: bool, path: Path, untied: frozenset[str] = frozenset()) -> Layout:
    """The layout of a meta model that is not yet paged. `untied` names are tied in the config, not the checkpoint."""
    model = meta.model
    ties = {target: source for target, source in model.all_tied_weights_keys.items() if target not in untied}
    layers = {module: index for index, layer in enumerate(meta.layers) for module in layer.modules()}
    trained, offset = [], 0
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name in ties or not (full or is_factor(name)):
            continue
        prefix, _, leaf = name.rpartition(".")
        module = model.get_submodule(prefix)
        paged = leaf in paged_names(module)
        shape, parts = tuple(parameter.shape), []
        count, inner = (shape[0], shape[1:]) if paged and len(shape) == 3 else (1, shape)
        for _ in range(count):
            parts.append(Source.of(StoredTensor(name, inner, F32, path, offset)).parts[0])
            offset += round_up(parts[-1].size_bytes, ALIGNMENT)
        names = (name, *(target for target, source in ties.items() if source == name))
        trained.append(TrainedParam(names, Source(shape, tuple(parts)), layers.get(module), paged))
    return Layout(tuple(trained), offset, path)
