"""One machine's trained parameters: their master weights, moments and gradients, and the optimiser step."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from potluck.checkpoint.tensors import StoredTensor
from potluck.memory.process import trim_heap
from potluck.memory.tier import Levels
from potluck.memory.tiles import Matrix, Tile
from potluck.memory.train_state import TrainState
from potluck.model.paged import PagedEmbedding
from potluck.planner.machine import CPU
from potluck.planner.train_memory import TILES_AHEAD
from potluck.planner.train_plan import TrainPlan
from potluck.training.backprop.gradients import Gradients
from potluck.training.backprop.layout import REGIONS, Layout, TrainedParam
from potluck.training.optim.optimizers import Update, adamw_step, muon_direction, muon_step, orthogonalise

Flat = tuple[str, int, torch.Tensor]  # a parameter's name, an offset in its flattened values, and the values from there
_Levels = Mapping[int | None, Levels]  # where a layer's state may live; None is what lies outside the layers


class Parameters:
    """A paged model's trained parameters. A small one also has a copy in its module, where autograd sets `.grad`."""

    def __init__(
        self, model: nn.Module, layout: Layout, state: TrainState, grads: Gradients, plan: TrainPlan, levels: _Levels
    ) -> None:
        self.layout, self.state, self.gradients = layout, state, grads
        self._muon, self._levels = plan.job.muon, levels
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
        for order in range(REGIONS):
            for one, _, tile in self._tiles():
                if order < one.regions(self._muon):
                    self.state.load(self._pieces(one, tile)[order], self._levels[one.layer])

    def collect(self, layer: int | None) -> None:
        """Add the `.grad` of a layer's unpaged parameters to the gradients, which hold it until they are flushed."""
        for one, copies in self._copies[layer].items():
            for copy in copies:
                if copy.grad is not None:
                    for tile in self._matrices[one][0].tiles:
                        with self.gradients.adding(tile.stored, self._levels[layer], hold=True) as total:
                            total += _rows(copy.grad, tile).to(total.device)
                    copy.grad = None

    def clear(self) -> None:
        """Drop the gradients. This is safe after an exception at any point."""
        self.gradients.clear()
        for _, copy in self._all_copies():
            copy.grad = None

    def update(self, update: Update) -> None:
        """Apply the gradients, and drop them."""
        if self._muon:
            trim_heap()  # its matrices take the place of the layers' activations
        with self.state.updating():
            reads = self._read_ahead()
            for _ in range(TILES_AHEAD):
                next(reads, None)
            for one, matrix in self._all_matrices():
                optimiser = self._muon_tiles if self._muon and one.is_hidden_matrix else self._adamw_tiles
                for _ in optimiser(one, matrix, update):
                    next(reads, None)

    def freeze(self, names: Collection[str]) -> None:
        """Give these unpaged parameters no gradient, so that only weight decay moves them."""
        for one, copy in self._all_copies():
            if one.names[0] in names:
                copy.requires_grad_(False)

    def masters(self, changing: bool) -> Iterator[Flat]:
        """The master weights, between steps. If `changing`, writes to them are kept, and the state must be in place."""
        with self.state.updating() if changing else contextlib.nullcontext():
            for one, start, tile in self._tiles():
                master = self.state.take(tile.stored, CPU)
                yield one.names[0], start, master.view(-1)
                if changing:
                    self._put_master(one, tile, master)

    def grads(self) -> Iterator[Flat]:
        """The gradients, each dropped as it is read."""
        for one, start, tile in self._tiles():
            yield one.names[0], start, self.gradients.take(tile.stored, CPU).view(-1)

    def _tiles(self) -> Iterator[tuple[TrainedParam, int, Tile]]:
        for one, matrices in self._matrices.items():
            for number, matrix in enumerate(matrices):
                for tile in matrix.tiles:
                    yield one, (number * matrix.rows + tile.first) * matrix.columns, tile

    def _all_matrices(self) -> Iterator[tuple[TrainedParam, Matrix]]:
        return ((one, matrix) for one, matrices in self._matrices.items() for matrix in matrices)

    def _all_copies(self) -> Iterator[tuple[TrainedParam, torch.Tensor]]:
        return ((one, copy) for layer in self._copies.values() for one, copies in layer.items() for copy in copies)

    def _read_ahead(self) -> Iterator[None]:
        """Start the reads for one more tile at each `next`, in the order in which the optimisers take them."""
        for one, matrix in self._all_matrices():
            muon = self._muon and one.is_hidden_matrix
            for tile in matrix.tiles:
                pieces = self._pieces(one, tile)
                self.state.fetch(pieces[1:] if muon else pieces)
                self.gradients.store.fetch([tile.stored])
                yield
            if muon:  # which needs the master weights only in its second pass
                for tile in matrix.tiles:
                    self.state.fetch([tile.stored])
                    yield

    def _adamw_tiles(self, one: TrainedParam, matrix: Matrix, update: Update) -> Iterator[None]:
        """AdamW's step, with a pause after each tile."""
        device = self._levels[one.layer][0][1]
        if len(one.source.shape) <= 1:  # biases and norms do not decay
            update = replace(update, weight_decay=0.0)
        for tile in matrix.tiles:
            pieces = self._pieces(one, tile)
            master, mean, square = (self.state.take(piece, device) for piece in pieces)
            adamw_step(master, self.gradients.take(tile.stored, device), mean, square, update)
            self.state.put(pieces[1], mean)
            self.state.put(pieces[2], square)
            self._put_master(one, tile, master)
            del master, mean, square  # so that the next reads reuse their buffers
            yield

    def _muon_tiles(self, one: TrainedParam, matrix: Matrix, update: Update) -> Iterator[None]:
        """Muon's step, with a pause after each tile. One pass gathers the whole direction, and another applies it."""
        device = self._levels[one.layer][0][1]
        direction = torch.empty(matrix.rows, matrix.columns, device=device)
        for tile in matrix.tiles:
            piece = self._pieces(one, tile)[1]
            momentum = self.state.take(piece, device)
            _rows(direction, tile).copy_(muon_direction(self.gradients.take(tile.stored, device), momentum, update))
            self.state.put(piece, momentum)
            del momentum
            yield
        fast = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        orthogonalise(direction, torch.bfloat16 if fast else torch.float32)
        for tile in matrix.tiles:
            master = self.state.take(tile.stored, device)
            muon_step(master, _rows(direction, tile), update)
            self._put_master(one, tile, master)
            del master
            yield

    def _put_master(self, one: TrainedParam, tile: Tile, master: torch.Tensor) -> None:
        self.state.put(tile.stored, master)
        for copy in self._copies[one.layer].get(one, ()):
            _rows(copy.data, tile).copy_(master)

    def _pieces(self, one: TrainedParam, tile: Tile) -> list[StoredTensor]:
        """A tile's master weights and moments."""
        offsets = (tile.stored.offset + order * self.layout.region_bytes for order in range(one.regions(self._muon)))
        return [replace(tile.stored, offset=offset) for offset in offsets]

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
            with self.gradients.adding(tile.stored, self._levels[None], hold=False) as total:
                rows = torch.tensor([ids[place] - tile.first for place in own], device=total.device)
                total.index_add_(0, rows, gradient[own].to(total))


def _rows(tensor: torch.Tensor, tile: Tile) -> torch.Tensor:
    rows, columns = tile.stored.shape
    return tensor.reshape(-1, columns)[tile.first : tile.first + rows]
