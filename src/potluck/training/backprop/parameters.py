"""One machine's trained parameters: their masters, moments and gradients, and the sweep that updates them."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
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
from potluck.training.backprop.gradients import Gradients
from potluck.training.backprop.layout import Layout, Trained
from potluck.training.optim.optimizers import Update, adamw_step, muon_direction, muon_step, orthogonalise

Flat = tuple[str, int, torch.Tensor]  # a parameter's name, a place among its values, and those from there on


class Parameters:
    """A parameter that is not paged also has a copy in its module, which computes and gathers its gradient."""

    def __init__(
        self, model: nn.Module, layout: Layout, state: TrainState, gradients: Gradients, tile_bytes: int, muon: bool,
        levels: Callable[[int | None], Levels],
    ) -> None:  # fmt: skip
        """`model` is paged. `levels` says where a layer's state may live; None is what lies outside the layers."""
        self.layout, self.state, self.gradients = layout, state, gradients
        self._muon, self._levels = muon, levels
        self._matrices = {one: one.matrices(tile_bytes) for one in layout.trained}
        self._copies: defaultdict[int | None, dict[Trained, list[torch.Tensor]]] = defaultdict(dict)
        for one in layout.trained:
            for name in one.names:
                module: Any = model.get_submodule(name.rpartition(".")[0])
                if isinstance(module, PagedEmbedding):
                    module.read_row = partial(self._read_row, self._matrices[one][0])
                    module.learn = partial(self._learn_rows, self._matrices[one][0], module.padding_idx)
                elif not one.paged:
                    self._copies[one.layer].setdefault(one, []).append(model.get_parameter(name).requires_grad_())

    def load(self) -> Iterator[int]:
        """Keep in memory what fits, and yield the size of each piece. Masters are read most often, so they go first."""
        for order in range(3):
            for one, matrices in self._matrices.items():
                for tile in (tile for matrix in matrices for tile in matrix.tiles):
                    pieces = self._pieces(one, tile)
                    if order < len(pieces) and self.state.load(pieces[order], self._levels(one.layer)):
                        yield pieces[order].size_bytes

    def collect(self, layer: int | None) -> None:
        """Move what autograd left on a layer's small parameters into the sums. They stay at hand until settled."""
        for one, copies in self._copies[layer].items():
            for copy in copies:
                if copy.grad is not None:
                    for tile in self._matrices[one][0].tiles:
                        with self.gradients.adding(tile.stored, self._levels(layer), hold=True) as total:
                            total += _rows(copy.grad, tile).to(total.device)
                    copy.grad = None

    def clear(self) -> None:
        """Drop the gradients. This is safe after an exception at any point."""
        self.gradients.clear()
        for layer in self._copies.values():
            for copy in itertools.chain(*layer.values()):
                copy.grad = None

    def update(self, update: Update) -> None:
        """Apply the gradients, and drop them."""
        if self._muon:
            trim_heap()  # its matrices take the place of the layers' activations
        with self.state.updating():
            visits = [visit for one, matrices in self._matrices.items() for visit in self._visits(one, matrices)]
            upcoming = (fetch for fetch, _ in visits)
            for fetch in itertools.islice(upcoming, TILES_AHEAD):
                fetch()
            for _, work in visits:
                work(update)
                next(upcoming, lambda: None)()

    def freeze(self, names: Collection[str]) -> None:
        """Small parameters that get no gradient, and so move only by weight decay."""
        for layer in self._copies.values():
            for one, copies in layer.items():
                for copy in copies if one.names[0] in names else ():
                    copy.requires_grad_(False)

    def masters(self, changing: bool) -> Iterator[Flat]:
        """Between steps. If `changing`, what the caller writes into each is kept, and the state must be in place."""
        with self.state.updating() if changing else contextlib.nullcontext():
            for one, start, tile in self._tiles():
                yield one.names[0], start, (master := self.state.take(tile.stored, CPU)).view(-1)
                if changing:
                    self._put_master(one, tile, master)

    def grads(self) -> Iterator[Flat]:
        """The gradients, which are then gone."""
        for one, start, tile in self._tiles():
            yield one.names[0], start, self.gradients.take(tile.stored, CPU).view(-1)

    def _tiles(self) -> Iterator[tuple[Trained, int, Tile]]:
        for one, matrices in self._matrices.items():
            for number, matrix in enumerate(matrices):
                for tile in matrix.tiles:
                    yield one, (number * matrix.rows + tile.first) * matrix.columns, tile

    def _visits(
        self, one: Trained, matrices: Sequence[Matrix]
    ) -> Iterator[tuple[Callable[[], None], Callable[[Update], None]]]:
        """Pairs of starting some reads, and the work that needs them."""
        for matrix in matrices:
            if not (self._muon and one.is_hidden_matrix):
                for tile in matrix.tiles:
                    yield partial(self._fetch, self._pieces(one, tile), tile), partial(self._adamw, one, tile)
                continue
            whole: list[torch.Tensor] = []  # the direction, between its two passes
            for tile in matrix.tiles:
                fetch = partial(self._fetch, self._pieces(one, tile)[1:], tile)
                yield fetch, partial(self._gather_direction, one, matrix, tile, whole)
            for tile in matrix.tiles:
                yield (
                    partial(self.state.fetch, [tile.stored]),
                    partial(self._follow_direction, one, matrix, tile, whole),
                )

    def _fetch(self, pieces: Sequence[StoredTensor], tile: Tile) -> None:
        self.state.fetch(pieces)
        self.gradients.fetch(tile.stored)

    def _adamw(self, one: Trained, tile: Tile, update: Update) -> None:
        device, pieces = self._levels(one.layer)[0][1], self._pieces(one, tile)
        master, mean, square = (self.state.take(piece, device) for piece in pieces)
        adamw_step(master, self.gradients.take(tile.stored, device), mean, square, _for(one, update))
        self.state.put(pieces[1], mean)
        self.state.put(pieces[2], square)
        self._put_master(one, tile, master)

    def _gather_direction(
        self, one: Trained, matrix: Matrix, tile: Tile, whole: list[torch.Tensor], update: Update
    ) -> None:
        device, piece = self._levels(one.layer)[0][1], self._pieces(one, tile)[1]
        if not whole:
            whole.append(torch.empty(matrix.rows, matrix.columns, device=device))
        momentum = self.state.take(piece, device)
        _rows(whole[0], tile).copy_(muon_direction(self.gradients.take(tile.stored, device), momentum, update))
        self.state.put(piece, momentum)
        if tile is matrix.tiles[-1]:
            fast = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
            orthogonalise(whole[0], torch.bfloat16 if fast else torch.float32)

    def _follow_direction(
        self, one: Trained, matrix: Matrix, tile: Tile, whole: list[torch.Tensor], update: Update
    ) -> None:
        master = self.state.take(tile.stored, whole[0].device)
        muon_step(master, _rows(whole[0], tile), update)
        self._put_master(one, tile, master)
        if tile is matrix.tiles[-1]:
            whole.clear()

    def _put_master(self, one: Trained, tile: Tile, master: torch.Tensor) -> None:
        self.state.put(tile.stored, master)
        for copy in self._copies[one.layer].get(one, ()):
            _rows(copy.data, tile).copy_(master)

    def _pieces(self, one: Trained, tile: Tile) -> list[StoredTensor]:
        """A tile's master and moments."""
        count = 2 if self._muon and one.is_hidden_matrix else 3
        return [self.layout.moment(tile.stored, order) for order in range(count)]

    def _read_row(self, table: Matrix, index: int) -> torch.Tensor:
        tile = table.tiles[index // table.tiles[0].stored.shape[0]]
        return self.state.read_row(tile.stored, index - tile.first)

    def _learn_rows(self, table: Matrix, padding: int | None, ids: list[int], gradient: torch.Tensor) -> None:
        places = defaultdict(list)
        for place, index in enumerate(ids):
            if index != padding:
                places[index // table.tiles[0].stored.shape[0]].append(place)
        for number, own in places.items():
            tile = table.tiles[number]
            with self.gradients.adding(tile.stored, self._levels(None), hold=False) as total:
                rows = torch.tensor([ids[place] - tile.first for place in own], device=total.device)
                total.index_add_(0, rows, gradient[own].to(total))


def _rows(tensor: torch.Tensor, tile: Tile) -> torch.Tensor:
    rows, columns = tile.stored.shape
    return tensor.reshape(-1, columns)[tile.first : tile.first + rows]


def _for(one: Trained, update: Update) -> Update:
    """Biases and norms do not decay."""
    return update if len(one.source.shape) > 1 else Update(update.number, update.rate, update.scale)
