"""Where each trained parameter lies in a file of training state.

The file is a few regions that each have a value for every parameter: master weights and two moments in float32, or the
four planes of 8-bit AdamW. In each, the parameters come in the model's order, and every parameter, and every expert of
one, starts on a page.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch

from potluck.backends.generic.adamw8bit import join
from potluck.cache import digest
from potluck.checkpoint.safetensors import DTYPES
from potluck.checkpoint.tensors import Bytes, StoredTensor
from potluck.formats import BF16, F32, Format
from potluck.memory.buffers import ALIGNMENT
from potluck.memory.tiles import Matrix, cut
from potluck.model.lora import is_factor
from potluck.model.meta_model import MetaModel
from potluck.model.paged import paged_names
from potluck.model.weight_map import Source, Sources
from potluck.training.backprop.trainable import ParamFilter, trainable_for
from potluck.training.options import Options
from potluck.units import round_up

_PLAIN_REGIONS = (F32, F32, F32)
_COMPACT_REGIONS = (BF16, DTYPES["I8"], DTYPES["I8"], DTYPES["U8"])  # as `adamw8bit.Planes`
_MOMENTS = 2  # the last regions of either


class Extent(NamedTuple):
    offset: int
    size_bytes: int
    format: Format


@dataclass(frozen=True, eq=False)
class TrainedParam:
    names: tuple[str, ...]  # more than one if it is tied
    source: Source  # in the first region, which the passes multiply by. It has a part for each expert
    layer: int | None
    paged: bool
    has_moments: bool = field(default=True, kw_only=True)
    experts: range | None = None  # if `source` has only these of a stack

    @property
    def is_hidden_matrix(self) -> bool:
        """Whether Muon applies to it: a layer's matrix or LoRA factor."""
        return self.layer is not None and (self.paged or is_factor(self.names[0]))

    def regions(self, muon: bool) -> int:
        """How many regions of the file it uses. Muon has no second moment."""
        if not self.has_moments:
            return len(_regions_of(self.source.parts[0])) - _MOMENTS
        return 2 if muon and self.is_hidden_matrix else len(_regions_of(self.source.parts[0]))

    def matrices(self, tile_bytes: int) -> list[Matrix]:
        return [cut_masters(part, tile_bytes) for part in self.source.parts]


def cut_masters(part: StoredTensor, tile_bytes: int, sparse: bool = False) -> Matrix:
    """Tiles that take at most `tile_bytes` in float32, and that share no page in any region."""
    own_bytes = tile_bytes * part.format.block_bytes // F32.block_bytes
    return cut([part], own_bytes, sparse, _page_values(_regions_of(part)))


def place_of(masters: StoredTensor) -> int:
    """The number of values before a piece of the first region."""
    return masters.offset // masters.format.block_bytes


@dataclass(frozen=True)
class Layout:
    trained: tuple[TrainedParam, ...]
    region_values: int  # padding included
    path: Path
    compact: bool = False  # whether it is for 8-bit AdamW
    frozen: "Layout | None" = None  # of a volunteer's slice: the whole model, from which the rest is read

    @property
    def regions(self) -> tuple[Format, ...]:
        return _COMPACT_REGIONS if self.compact else _PLAIN_REGIONS

    @property
    def file_bytes(self) -> int:
        return self._start(len(self.regions))

    @property
    def layers(self) -> range:
        """From the first that has a trained parameter to the last."""
        own = [one.layer for one in self.trained if one.layer is not None]
        return range(min(own, default=0), max(own, default=-1) + 1)

    @property
    def has_ends(self) -> bool:
        return any(one.layer is None for one in self.trained)

    def only(self, layers: range, outside: bool) -> "Layout":
        """One machine's parameters, in the places that they have in the whole."""
        own = tuple(one for one in self.trained if (outside if one.layer is None else one.layer in layers))
        return replace(self, trained=own)

    def named(self, names: Collection[str] | None) -> "Layout":
        """These parameters, or all for None."""
        return replace(self, trained=tuple(one for one in self.trained if names is None or one.names[0] in names))

    def names_at(self, numbers: Collection[int]) -> set[str]:
        chosen = set(numbers)
        return {one.names[0] for number, one in enumerate(self.trained) if number in chosen}

    def without(self, layers: range) -> "Layout":
        return replace(self, trained=tuple(one for one in self.trained if one.layer not in layers))

    def without_moments(self) -> "Layout":
        """For a model that is given its weights, and takes no steps."""
        return replace(self, trained=tuple(replace(one, has_moments=False) for one in self.trained))

    def in_region(self, masters: StoredTensor, order: int) -> StoredTensor:
        """What another region has for a piece of the first."""
        format = self.regions[order]
        return replace(masters, format=format, offset=self._start(order) + format.size_bytes(place_of(masters)))

    def extents(self, muon: bool) -> list[Extent]:
        """The parts of the file that are in use."""
        pieces = (
            self.in_region(part, order)
            for order in range(len(self.regions))
            for one in self.trained
            if order < one.regions(muon)
            for part in one.source.parts
        )
        return [Extent(piece.offset, piece.size_bytes, piece.format) for piece in pieces]

    @cached_property
    def sources(self) -> Sources:
        """The master weights, in float32."""
        return self.sources_in(self.path)

    @property
    def working_sources(self) -> Sources:
        """What the passes compute with. Paged weights do without their corrections."""
        frozen = self.frozen.working_sources if self.frozen else {}
        sources = {**frozen, **self.sources}
        for one in (one for one in self.trained if one.paged):
            source = one.source
            if one.experts:
                stack = frozen[one.names[0]]
                parts = stack.parts[: one.experts.start] + source.parts + stack.parts[one.experts.stop :]
                source = Source(stack.shape, parts)
            sources |= dict.fromkeys(one.names, source)
        return sources

    def sliced(self, ranges: Mapping[str, range], frozen: "Layout") -> "Layout":
        """A file for only these ranges of the flattened parameters, each of which is a whole one or whole experts."""
        trained, place = [], 0
        for one in (one for one in self.trained if one.names[0] in ranges):
            own, size = ranges[one.names[0]], math.prod(one.source.parts[0].shape)
            chosen, parts = range(own.start // size, own.stop // size), []
            for part in one.source.parts[chosen.start : chosen.stop]:
                parts.append(replace(part, offset=part.format.size_bytes(place)))
                place += round_up(size, _page_values(self.regions))
            if len(chosen) == len(one.source.parts):
                trained.append(replace(one, source=Source(one.source.shape, tuple(parts))))
            else:
                source = Source((len(chosen), *one.source.shape[1:]), tuple(parts))
                trained.append(replace(one, source=source, experts=chosen))
        return replace(self, trained=tuple(trained), region_values=place, frozen=frozen)

    def sources_in(self, path: Path) -> Sources:
        """The master weights in a file of this layout."""
        recipe = _Corrected(path, self._start(1)) if self.compact else None

        def moved(part: StoredTensor) -> StoredTensor:
            return replace(part, format=F32, path=path, offset=F32.size_bytes(place_of(part)), recipe=recipe)

        return {
            name: replace(one.source, parts=tuple(map(moved, one.source.parts)))
            for one in self.trained
            for name in one.names
        }

    @property
    def digest(self) -> str:
        places = [(one.names, one.source.shape, one.source.parts[0].offset) for one in self.trained]
        return digest(repr((places, "compact") if self.compact else places))

    def is_whole(self) -> bool:
        return self.path.exists() and self.path.stat().st_size == self.file_bytes

    @property
    def parameters(self) -> int:
        return sum(math.prod(one.source.shape) for one in self.trained)

    def state_bytes(self, muon: bool) -> int:
        return sum(extent.size_bytes for extent in self.extents(muon))

    def _start(self, order: int) -> int:
        return sum(format.size_bytes(self.region_values) for format in self.regions[:order])


@dataclass(frozen=True)
class _Corrected:
    """A recipe that makes the float32 master weights of a compact file."""

    path: Path
    corrections_offset: int
    unit_bytes: int = F32.block_bytes

    def inputs(self, first: int, count: int) -> list[StoredTensor]:
        high, correction = _COMPACT_REGIONS[:2]
        return [
            StoredTensor("master weights", (count,), high, self.path, high.size_bytes(first)),
            StoredTensor("corrections", (count,), correction, self.path, self.corrections_offset + first),
        ]

    def make(self, first: int, count: int, inputs: list[Bytes]) -> Bytes:
        high, correction = map(torch.from_numpy, inputs)
        return join(high.view(torch.bfloat16), correction.view(torch.int8)).view(torch.uint8).numpy()


def layout_for(meta: MetaModel, options: Options, path: Path, untied: frozenset[str] = frozenset()) -> Layout:
    return lay_out(meta, trainable_for(meta, options), path, untied, options.compact)


def lay_out(
    meta: MetaModel, trainable: ParamFilter, path: Path, untied: frozenset[str] = frozenset(), compact: bool = False
) -> Layout:
    """The layout of a meta model that is not yet paged. `untied` names are tied in the config, not the checkpoint."""
    model, regions = meta.model, _COMPACT_REGIONS if compact else _PLAIN_REGIONS
    ties = {target: source for target, source in model.all_tied_weights_keys.items() if target not in untied}
    layers = {module: index for index, layer in enumerate(meta.layers) for module in layer.modules()}
    trained, place = [], 0
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name in ties or not trainable(name):
            continue
        prefix, _, leaf = name.rpartition(".")
        module = model.get_submodule(prefix)
        paged = leaf in paged_names(module)
        shape, parts = tuple(parameter.shape), []
        count, inner = (shape[0], shape[1:]) if paged and len(shape) == 3 else (1, shape)
        for _ in range(count):
            parts.append(Source.of(StoredTensor(name, inner, regions[0], path, regions[0].size_bytes(place))).parts[0])
            place += round_up(math.prod(inner), _page_values(regions))
        names = (name, *(target for target, source in ties.items() if source == name))
        trained.append(TrainedParam(names, Source(shape, tuple(parts)), layers.get(module), paged))
    return Layout(tuple(trained), place, path, compact)


def _regions_of(masters: StoredTensor) -> tuple[Format, ...]:
    return _PLAIN_REGIONS if masters.format == F32 else _COMPACT_REGIONS


def _page_values(regions: tuple[Format, ...]) -> int:
    """The fewest values that fill whole pages in every region."""
    return ALIGNMENT // min(format.block_bytes for format in regions)
