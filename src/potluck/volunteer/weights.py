"""A learning chain's parameters, as volunteers and the referee see them."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch

from potluck.checkpoint.tensors import StoredTensor
from potluck.data.examples import Example
from potluck.formats import F32
from potluck.model.files import ModelFiles
from potluck.model.lora import FACTORS
from potluck.model.machine import Machine
from potluck.model.values import Values
from potluck.model.weight_map import Source
from potluck.progress import Progress
from potluck.training import setup
from potluck.training.backprop.assemble import chain_of
from potluck.training.backprop.layout import Layout
from potluck.training.backprop.pipeline import LearningChain
from potluck.training.learner import Stepper
from potluck.training.options import Options
from potluck.updates.flat_params import SPAN_VALUES, Sheet, Sizes, Span
from potluck.volunteer.replica import Visitor


def sizes_of(layout: Layout) -> tuple[Sizes, Sizes]:
    """Of all its parameters, and of those that move. With one frozen A, the mean of B is the mean of the products."""
    sizes = {one.names[0]: math.prod(one.source.shape) for one in layout.trained}
    return sizes, {name: size for name, size in sizes.items() if not name.endswith(FACTORS[0])}


def write_sheet(path: Path, layout: Layout, values: Values) -> None:
    with Sheet(path, sizes := sizes_of(layout)[0], new=True) as sheet:
        for name in sizes:
            start = 0
            for piece in values(name):
                sheet.write(Span(name, start, piece.numel()), piece)
                start += piece.numel()


def sources_in(path: Path, layout: Layout) -> dict[str, Source]:
    """A sheet's parameters."""
    sources, offset = dict[str, Source](), 0
    for one in layout.trained:
        stored = StoredTensor(one.names[0], one.source.shape, F32, path, offset)
        sources |= dict.fromkeys(one.names, Source.of(stored))
        offset += stored.size_bytes
    return sources


class ChainWeights:
    def __init__(self, chain: LearningChain, options: Options, probed: Sequence[Example]) -> None:
        self.chain, self.stepper, self._probed = chain, Stepper(chain, options), probed
        self.sizes, self.moving = sizes_of(chain.parameters.layout)
        chain.parameters.freeze(self.sizes.keys() - self.moving.keys())

    def show(self, visit: Visitor) -> None:
        _in_spans(self.chain.parameters.masters(changing=False), visit)

    def edit(self, visit: Visitor) -> None:
        _in_spans(self.chain.changing(), visit)

    def measure(self, visit: Visitor) -> float:
        loss, norm = self.stepper.learn(self._probed, 0)
        _in_spans(self.chain.parameters.slopes(), visit)
        return loss if math.isfinite(norm) else math.inf


def _in_spans(tiles: Iterator[tuple[str, int, torch.Tensor]], visit: Visitor) -> None:
    for name, start, values in tiles:
        for number, piece in enumerate(values.split(SPAN_VALUES)):
            visit(Span(name, start + number * SPAN_VALUES, len(piece)), piece)


@contextlib.contextmanager
def open_weights(
    machine: Machine, files: ModelFiles, sources: Mapping[str, Source], layout: Layout,
    arrangement: setup.Arrangement, options: Options, progress: Progress, probed: Sequence[Example] = (),
) -> Iterator[ChainWeights]:  # fmt: skip
    """The state is scratch, and changes in place: after a stop, all begins again from a base."""
    with contextlib.closing(setup.open_state(layout, arrangement.grain, in_place=True)) as state:
        share = setup.open_share(machine, files, sources, layout, state, arrangement, options.muon, progress)
        with contextlib.closing(share):
            yield ChainWeights(chain_of(files.skeleton, share, arrangement.grain), options, probed)
