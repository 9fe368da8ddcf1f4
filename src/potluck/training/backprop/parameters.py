"""One machine's trained parameters: their master weights, moments and gradients."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from potluck.backends.generic.adamw8bit import join, split
from potluck.checkpoint.tensors import StoredTensor
from potluck.memory.tiles import Matrix, Tile
from potluck.memory.train_state import TrainState
from potluck.model.paged import PagedEmbedding
from potluck.model.stacked_lora import is_stacked
from potluck.model.weights import Weights
from potluck.planner.machine import CPU
from potluck.planner.train_plan import TrainPlan
from potluck.training.backprop.gradients import Gradients
from potluck.training.backprop.layout import Layout, TrainedParam, place_of

Flat = tuple[str, int, torch.Tensor]  # a parameter's name, an offset in its flattened values, and the values from there
_Stages = Mapping[int | None, Weights]  # those that each layer is among; None is what lies outside the layers


class Parameters:
    """A paged model's trained parameters. A small one also has a copy in its module, where autograd sets `.grad`.

    The factors of experts are not small, so their copies have values only while they are lent.
    """

    def __init__(
        self, model: nn.Module, layout: Layout, state: TrainState, grads: Gradients, plan: TrainPlan, stages: _Stages
    ) -> None:
        self.layout, self.state, self.gradients = layout, state, grads
        self._muon, self.stages = plan.job.muon, stages
        self._matrices = {one: one.matrices(plan.chunking.tile_bytes) for one in layout.trained}
        self._copies: defaultdict[int | None, dict[TrainedParam, list[torch.Tensor]]] = defaultdict(dict)
        for one in layout.trained:
            for name in one.names:
                module: Any = model.get_submodule(name.rpartition(".")[0])
                if isinstance(module, PagedEmbedding):
                    module.read_row = partial(self._read_row, self._matrices[one][0])
                    module.learn = partial(self._add_row_grads, self._matrices[one][0], module.padding_idx)
                elif not one.paged:
                    self._copies[one.layer].setdefault(one, []).append(model.get_parameter(name).requires_grad_())

    def load(self) -> None:
        """Keep in memory what fits. Master weights are read most often, so they go first."""
        for order in range(len(self.layout.regions)):
            for one, _, tile in self._tiles():
                if order < one.regions(self._muon):
                    self.state.load(self.layout.in_region(tile.stored, order), self.stages[one.layer].levels)

    @contextlib.contextmanager
    def lending(self, layer: int) -> Iterator[None]:
        """Inside, the factors of this layer's experts have their values."""
        with contextlib.ExitStack() as returns:
            for one, (copy, *_) in self._copies[layer].items():
                if is_stacked(one.names[0]):
                    returns.callback(setattr, copy, "data", copy.data)
                    copy.data = self.state.pool.empty(one.source.shape, copy.dtype, copy.device)
                    for tile in self._matrices[one][0].tiles:
                        rows_of(copy.data, tile).copy_(self._take_master(one, tile, copy.device)[0])
            yield

    def collect(self, layer: int | None) -> None:
        """Add the `.grad` of a layer's unpaged parameters to the gradients, which hold it until they are flushed."""
        parts: dict[StoredTensor, torch.Tensor] = {}
        for one, copies in self._copies[layer].items():
            for copy in copies:
                if copy.grad is not None:
                    own = {tile.stored: rows_of(copy.grad, tile) for tile in self._matrices[one][0].tiles}
                    if own.keys() & parts.keys():  # a tied parameter has a copy in each of its modules
                        self.gradients.add(own, self.stages[layer])
                    else:
                        parts |= own
                    copy.grad = None
        if parts:
            self.gradients.add(parts, self.stages[layer])

    def clear(self) -> None:
        """Drop the gradients. This is safe after an exception at any point."""
        self.gradients.clear()
        for _, copy in self._all_copies():
            copy.grad = None

    def freeze(self, names: Collection[str]) -> None:
        """Give these unpaged parameters no gradient, so that only weight decay moves them."""
        for one, copy in self._all_copies():
            if one.names[0] in names:
                copy.requires_grad_(False)

    def masters(self, changing: bool, only: Collection[str] | None = None) -> Iterator[Flat]:
        """The master weights, between steps. If `changing`, writes to them are kept, and the state must be in place."""
        with self.state.updating() if changing else contextlib.nullcontext():
            for one, start, tile in self._tiles():
                if only is not None and one.names[0] not in only:
                    continue
                master, stored = self._take_master(one, tile, CPU)
                yield one.names[0], start, master.view(-1)
                if changing and self.layout.compact:
                    split(master, place_of(tile.stored), *stored)
                    self.put_planes(one, tile, stored)
                elif changing:
                    self.put_masters([(one, tile)], [master])

    def grads(self) -> Iterator[Flat]:
        """The gradients, each dropped as it is read."""
        for one, start, tile in self._tiles():
            yield one.names[0], start, self.gradients.take(tile.stored, CPU).view(-1)

    def matrices(self) -> Iterator[tuple[TrainedParam, Matrix]]:
        return ((one, matrix) for one, matrices in self._matrices.items() for matrix in matrices)

    def pieces(self, one: TrainedParam, tile: Tile) -> list[StoredTensor]:
        """A tile's master weights and moments."""
        return [self.layout.in_region(tile.stored, order) for order in range(one.regions(self._muon))]

    def put_masters(self, tiles: Sequence[tuple[TrainedParam, Tile]], masters: Sequence[torch.Tensor]) -> None:
        """Give changed master weights back to the state, and bring the modules' copies up to date."""
        alike = defaultdict(list)  # torch copies a list at once only if all of it has one dtype and one device
        for (one, tile), master in zip(tiles, masters, strict=True):
            self.state.put(tile.stored, master)
            for copy in self._kept_copies(one):
                alike[copy.dtype, copy.device].append((rows_of(copy.data, tile), master.to(copy.device)))
        for pairs in alike.values():
            torch._foreach_copy_([target for target, _ in pairs], [master for _, master in pairs])

    def put_planes(self, one: TrainedParam, tile: Tile, planes: Sequence[torch.Tensor]) -> None:
        """The same for a tile of compact state: the two planes of its master weights, and perhaps its moments."""
        for copy in self._kept_copies(one):
            rows_of(copy.data, tile).copy_(join(*planes[:2]))
        for piece, plane in zip(self.pieces(one, tile), planes, strict=False):
            self.state.put(piece, plane)

    def _take_master(
        self, one: TrainedParam, tile: Tile, device: torch.device
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """A tile's master weights in float32, and the pieces that they are stored as."""
        stored = [self.state.take(piece, device) for piece in self.pieces(one, tile)[: 2 if self.layout.compact else 1]]
        return join(*stored) if self.layout.compact else stored[0], stored

    def _kept_copies(self, one: TrainedParam) -> Sequence[torch.Tensor]:
        return () if is_stacked(one.names[0]) else self._copies[one.layer].get(one, ())

    def _tiles(self) -> Iterator[tuple[TrainedParam, int, Tile]]:
        for one, matrices in self._matrices.items():
            for number, matrix in enumerate(matrices):
                for tile in matrix.tiles:
                    yield one, (number * matrix.rows + tile.first) * matrix.columns, tile

    def _all_copies(self) -> Iterator[tuple[TrainedParam, torch.Tensor]]:
        return ((one, copy) for layer in self._copies.values() for one, copies in layer.items() for copy in copies)

    def _read_row(self, table: Matrix, index: int) -> torch.Tensor:
        tile = table.tiles[index // table.tiles[0].stored.shape[0]]
        return self.state.read_row(tile.stored, index - tile.first)

    def _add_row_grads(self, table: Matrix, padding: int | None, ids: list[int], gradient: torch.Tensor) -> None:
        places = defaultdict(list)
        for place, index in enumerate(ids):
            if index != padding:
                places[index // table.tiles[0].stored.shape[0]].append(place)
        for number, own in places.items():
            tile = table.tiles[number]
            with self.gradients.adding(tile.stored, self.stages[None], hold=False) as total:
                rows = torch.tensor([ids[place] - tile.first for place in own], device=total.device)
                total.index_add_(0, rows, gradient[own].to(total))


def rows_of(tensor: torch.Tensor, tile: Tile) -> torch.Tensor:
    rows, columns = tile.stored.shape
    return tensor.reshape(-1, columns)[tile.first : tile.first + rows]
