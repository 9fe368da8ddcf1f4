"""A training pipeline's parameters, as the flat spans that replicas and the outer step work on."""

import math
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import torch

from potluck.checkpoint.tensors import StoredTensor
from potluck.data.examples import Example
from potluck.formats import F32
from potluck.model.lora import FACTORS
from potluck.model.values import Values
from potluck.model.weight_map import Source
from potluck.training.backprop.layout import Layout
from potluck.training.learner import Learner
from potluck.updates.flat_params import SPAN_VALUES, FlatParams, Sizes, Span
from potluck.volunteer.replica import SpanValues


def sizes_of(layout: Layout, both_factors: bool = True) -> tuple[Sizes, Sizes]:
    """The sizes of all parameters, and of the unfrozen. Without `both_factors`, LoRA's A is frozen."""
    sizes = {one.names[0]: math.prod(one.source.shape) for one in layout.trained}
    return sizes, {name: size for name, size in sizes.items() if both_factors or not name.endswith(FACTORS[0])}


def write_flat(path: Path, layout: Layout, values: Values) -> None:
    with FlatParams(path, sizes_of(layout)[0], new=True) as flat:
        for name in flat.starts:
            start = 0
            for piece in values(name):
                flat.write(Span(name, start, piece.numel()), piece)
                start += piece.numel()


def sources_in(path: Path, layout: Layout) -> dict[str, Source]:
    """The parameters in a `FlatParams` file."""
    sources, offset = dict[str, Source](), 0
    for one in layout.trained:
        stored = StoredTensor(one.names[0], one.source.shape, F32, path, offset)
        sources |= dict.fromkeys(one.names, Source.of(stored))
        offset += stored.size_bytes
    return sources


class LearnerWeights:
    """A learner as a `Probe`. Its state is scratch, and changes in place: after a stop, it restarts from a base."""

    def __init__(self, learner: Learner, probed: Sequence[Example] = (), both_factors: bool = True) -> None:
        self.learner, self.pipeline, self._probed = learner, learner.pipeline, probed
        self.sizes, self.moving = sizes_of(learner.layout, both_factors)
        learner.freeze(self.sizes.keys() - self.moving.keys())

    def show(self, only: Collection[str] | None = None) -> SpanValues:
        return _in_spans(self.learner.parameters(only=only))

    def edit(self, only: Collection[str] | None = None) -> SpanValues:
        return _in_spans(self.learner.parameters(write=True, only=only))

    def measure(self) -> tuple[float, SpanValues]:
        loss, norm = self.learner.learn(self._probed, 0)
        return loss if math.isfinite(norm) else math.inf, _in_spans(self.pipeline.parameters.grads())


def _in_spans(tiles: Iterator[tuple[str, int, torch.Tensor]]) -> SpanValues:
    for name, start, values in tiles:
        for number, piece in enumerate(values.split(SPAN_VALUES)):
            yield Span(name, start + number * SPAN_VALUES, len(piece)), piece
