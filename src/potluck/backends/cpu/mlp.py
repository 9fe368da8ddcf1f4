"""The steps of an MLP's activation, and of a layer's experts."""

import itertools
import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from potluck.backends.cpu import steps
from potluck.backends.cpu.matmul import choose_kernel
from potluck.backends.cpu.program import Builder, Field, Rows, Variable, constants, give_way
from potluck.formats import Format

_PIECE_TOKENS = 128  # what `gemm` multiplies for each time that it unpacks a weight
Tiling = tuple[tuple[Format, int, int], ...]  # of a matrix: each tile's format, first row and number of rows


class Activation(NamedTuple):
    """As `activation_kernel` describes it. The defaults are SwiGLU's."""

    layout: int = steps.HALVES
    limit: float = math.inf
    slope: float = 1.0
    cubic: float = 0.0
    offset: float = 0.0

    def inputs(self, width: int) -> int:
        """The values from which it makes `width`."""
        return width if self.layout == steps.SQUARED_RELU else 2 * width

    def add(self, builder: Builder, x: Field, tokens: Field, width: int, out: Field) -> None:
        builder.add("activation", x, tokens, width, self.layout, constants(*self[1:]), out)


class ExpertShape(NamedTuple):
    """What a layer's experts share. Each has a row of addresses: its tiles, and then its two biases if it has them."""

    width: int
    inner: int
    up: Tiling
    down: Tiling
    activation: Activation
    has_bias: bool

    @property
    def tiles(self) -> int:
        return len(self.up) + len(self.down)

    @property
    def addresses(self) -> int:
        return self.tiles + (2 if self.has_bias else 0)


class ExpertSteps(NamedTuple):
    """What `add_experts` wrote. The buffers are filled once the steps before `step` have run."""

    step: int  # runs the experts that have addresses. It may be repeated as others get theirs
    counts: Variable  # of each expert's tokens
    rows: Variable  # each pair's output, for `mix_kernel`
    places: Variable  # each pair's row


def add_experts(
    builder: Builder, shape: ExpertShape, table: np.ndarray, x: Field, ids: Field, tokens: int, chosen: int
) -> ExpertSteps:
    """`table` has a row of addresses for each expert, which starts with zero while the expert is absent."""
    experts, pairs, most = len(table), tokens * chosen, min(tokens, _PIECE_TOKENS)
    templates = _templates(shape, most)
    builder.kept += [templates, table]
    count = min(pairs, experts + pairs // most)  # the most pieces
    slots = min(count, max(2, max(tokens, _PIECE_TOKENS) // most))
    sizes = {
        "counts": 8 * experts,
        "places": 8 * pairs,
        "picks": 8 * pairs,
        "pieces": (1 + count) * steps.PIECE_BYTES,
        "pairs": pairs * shape.width * 4,
        "programs": count * templates.program_bytes,
        "slots": slots * templates.scratch_bytes,
    }
    counts, places, picks, pieces, rows, programs, scratch = itertools.starmap(builder.buffer, sizes.items())
    builder.add("sort_pairs", ids, tokens, chosen, experts, most, counts, places, picks, pieces)
    work = (pieces, picks, table.ctypes.data, shape.addresses, x, rows, shape.width * 4)
    memory = (programs, templates.program_bytes, scratch, templates.scratch_bytes, slots)
    step = builder.add("experts", *work, templates.by_count.ctypes.data, *memory, give_way())
    return ExpertSteps(step, counts, rows, places)


class _Templates:
    """A piece's program for each count of tokens. Counts that take the same kernels share one."""

    def __init__(self, shape: ExpertShape, most: int) -> None:
        formats = {format for format, _, _ in shape.up + shape.down}
        kinds = itertools.groupby(range(1, most + 1), lambda count: [choose_kernel(one, count) for one in formats])
        self.by_count = np.zeros(most + 1, np.int64)
        self.program_bytes = self.scratch_bytes = 0
        self._programs: list[np.ndarray] = []
        for counts in (list(counts) for _, counts in kinds):
            builder = _piece(shape, counts[-1])
            self._programs.append(builder.template())
            self.by_count[counts] = self._programs[-1].ctypes.data
            self.program_bytes = max(self.program_bytes, len(builder) * steps.STEP_BYTES)
            self.scratch_bytes = max(self.scratch_bytes, builder.scratch_bytes)


_templates = lru_cache(64)(_Templates)


def _piece(shape: ExpertShape, most: int) -> Builder:
    builder, width, wide = Builder(), shape.width, shape.activation.inputs(shape.inner)
    tokens, out = Variable(steps.PIECE_TOKENS), Variable(steps.PIECE_OUTPUT)
    addresses = map(Variable, itertools.count(steps.PIECE_ADDRESSES))
    up, down = ([Rows(next(addresses), *tile) for tile in tiling] for tiling in (shape.up, shape.down))
    x, inner = builder.buffer("x", most * width * 4), builder.buffer("inner", most * wide * 4)
    gated = builder.buffer("gated", most * shape.inner * 4)

    builder.add("gather", Variable(steps.PIECE_INPUT), Variable(steps.PIECE_PICKS), tokens, width, x)
    builder.multiply(x, tokens, most, width, up, inner, wide * 4)
    if shape.has_bias:
        builder.add("bias", inner, wide * 4, tokens, next(addresses), wide)
    shape.activation.add(builder, inner, tokens, shape.inner, gated)
    builder.multiply(gated, tokens, most, shape.inner, down, out, width * 4)
    if shape.has_bias:
        builder.add("bias", out, width * 4, tokens, next(addresses), width)
    return builder
