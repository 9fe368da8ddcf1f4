"""Products for many tokens, where arithmetic is the limit.

A few rows of weights are widened into the first-level cache, and used there for whole panels of tokens. Unlike a
library's GEMM this never copies a tile to memory, which is most of the cost for tens of tokens.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from llvmlite import ir

from potluck.formats import Q4_0, Format
from potluck.kernels import integer
from potluck.kernels.integer import PANEL
from potluck.kernels.jit import Kernel, floats, next_task, stack_floats
from potluck.kernels.vectors import BLOCK, FLOAT, I8, I16, I32, I64, WIDE_LANES, Value, Vectors, inline

_VECTORS = PANEL // WIDE_LANES  # of tokens in a panel
_ROWS = 12 // _VECTORS  # 12 sums are what 16 registers hold
_DEPTH = 256  # columns widened at a time
_UNROLLED = 4  # columns
_PITCH = _DEPTH + 16  # keeps the widened rows in different cache sets
_GROUPS = 48 // _ROWS  # of _ROWS rows in a task
_PANELS = 8  # in a task
_TASK_ROWS = _ROWS * _GROUPS
_SUMS = _ROWS * PANEL
_TASK_SUMS = _GROUPS * _PANELS * _SUMS
_WIDENED = _ROWS * _PITCH


def pack(x: torch.Tensor) -> torch.Tensor:
    """(tokens, columns) to (panels, columns, PANEL), padded with zeros."""
    tokens, columns = x.shape
    whole, rest = divmod(tokens, PANEL)
    packed = torch.empty(whole + bool(rest), columns, PANEL)
    packed[:whole] = x[: whole * PANEL].view(whole, PANEL, columns).transpose(1, 2)
    if rest:
        packed[whole, :, :rest] = x[whole * PANEL :].T
        packed[whole, :, rest:] = 0
    return packed


def _emit_widen(v: Vectors, format: Format, row: Value, first: Value, count: Value, out: Value) -> None:
    with v.loop(count, BLOCK) as start:
        block, target = v.block(format, row, v.at(first, start)), v.at(out, start, 4)
        if integer.rounds_activations(format):
            v.store(integer.levels(v, block), target)
            v.store(v.scale(block), v.at(target, BLOCK))
        else:
            for lane in range(0, BLOCK, v.lanes):
                v.store(v.weights(format, block, lane), v.at(target, lane, 4))


def _emit_multiply(
    v: Vectors, format: Format, widened: Value, panel: Value, count: Value, sums: Value,
    next_rows: Value, row_bytes: Value, next_first: Value,
) -> None:  # fmt: skip
    """sums[row, token] += widened[row, :count] @ panel[:count, token], while the next weights come from RAM."""

    def fetch(row: Value | int, start: Value) -> None:
        v.prefetch(v.block(format, v.at(next_rows, row, row_bytes), v.at(next_first, start)))

    places = [[v.at(sums, row * PANEL + vector * v.lanes, 4) for vector in range(_VECTORS)] for row in range(_ROWS)]
    if integer.rounds_activations(format):
        _multiply_rounded(v, widened, panel, count, places, fetch)
        return
    totals = [[v.variable(v.load(place)) for place in own] for own in places]
    steps = BLOCK // _UNROLLED  # in a block
    fetched = -(-_ROWS // steps)
    with v.loop(count, _UNROLLED) as start:
        turn = v.b.urem(v.b.udiv(start, I64(_UNROLLED)), I64(steps))
        for row in range(fetched):
            fetch(v.at(I64(row), turn, fetched), start)
        # An address with an index costs x86 an extra operation in each multiply-add.
        weights, tokens = v.opaque(v.at(widened, start, 4)), v.opaque(v.at(panel, start, PANEL * 4))
        for step in range(_UNROLLED):
            inputs = [v.load(v.at(tokens, step * PANEL + vector * v.lanes, 4)) for vector in range(_VECTORS)]
            for row in range(_ROWS):
                weight = v.splat(v.load(v.at(weights, step + row * _PITCH, 4), FLOAT))
                for vector in range(_VECTORS):
                    v.accumulate(totals[row][vector], weight, inputs[vector])
    for own, variables in zip(places, totals, strict=True):
        for place, variable in zip(own, variables, strict=True):
            v.store(v.b.load(variable), place)


def _multiply_rounded(
    v: Vectors,
    widened: Value,
    panel: Value,
    count: Value,
    places: list[list[Value]],
    fetch: Callable[[int, Value], None],
) -> None:
    """A block's products are summed in 16 bits, which 16 of them cannot overflow, and only then scaled."""
    b, bytes_, words = v.b, ir.VectorType(I8, 4 * v.lanes), ir.VectorType(I16, 2 * v.lanes)
    with v.loop(count, BLOCK) as start:
        inputs = v.at(panel, start, integer.PANEL_BLOCK_BYTES // BLOCK)
        rows = [v.at(widened, v.at(start, row * _PITCH), 4) for row in range(_ROWS)]

        def part(group: Value | int, vector: int, kind: Any) -> Value:
            return v.load(v.at(v.at(inputs, group, PANEL * 4), vector, v.lanes * 4), kind)

        totals = [[v.variable(part(8, vector, words)) for vector in range(_VECTORS)] for _ in rows]
        # LLVM would unroll a loop of known length, and reorder the sums until they no longer fit in registers.
        with v.loop(v.opaque(I64(8))) as group:
            values = [part(group, vector, bytes_) for vector in range(_VECTORS)]
            for row, own in zip(rows, totals, strict=True):
                levels = b.bitcast(v.splat(v.load(v.at(row, group, 4), I32)), bytes_)
                for total, value in zip(own, values, strict=True):
                    b.store(b.add(b.load(total), integer.multiply_pairs(v, levels, value)), total)
        for index, (row, own, targets) in enumerate(zip(rows, totals, places, strict=True)):
            fetch(index, start)
            for vector in range(_VECTORS):
                scale = b.fmul(v.load(v.at(row, BLOCK)), part(9, vector, v.floats))
                total = v.multiply_add(integer.add_pairs(v, b.load(own[vector])), scale, v.load(targets[vector]))
                v.store(total, targets[vector])


def _emit_clear(v: Vectors, format: Format, address: Value, count: Value) -> None:
    with v.loop(count, v.lanes) as index:
        v.store(v.floats(None), v.at(address, index, 4))


_widen, _multiply, _clear = (inline(emit, lanes=WIDE_LANES) for emit in (_emit_widen, _emit_multiply, _emit_clear))


@cache
def panel_kernel(name: str) -> Kernel:
    """out = x @ weights.T, from x in panels: packed, or rounded if the format takes it so."""
    rounded = name == Q4_0.name and integer.rounds_activations(Q4_0)
    column_bytes = integer.PANEL_BLOCK_BYTES // BLOCK if rounded else PANEL * 4

    def panel(job: Any) -> None:
        weights, rows, columns, row_bytes = job[1], job[2], job[3], job[4]
        packed, tokens, out, out_stride = job[5], job[6], job[7], job[8]
        widened, sums = stack_floats(_WIDENED), stack_floats(_TASK_SUMS)
        row_tasks = (rows + _TASK_ROWS - 1) // _TASK_ROWS
        while True:
            task = next_task(job)
            top, first_token = task % row_tasks * _TASK_ROWS, task // row_tasks * _PANELS * PANEL
            if first_token >= tokens:
                return
            height, width = min(_TASK_ROWS, rows - top), min(_PANELS * PANEL, tokens - first_token)
            groups, panels = (height + _ROWS - 1) // _ROWS, (width + PANEL - 1) // PANEL
            _clear(name, (sums, groups * panels * _SUMS))
            for first in range(0, columns, _DEPTH):
                count = min(_DEPTH, columns - first)
                for group in range(groups):
                    for row in range(_ROWS):
                        source = weights + min(top + group * _ROWS + row, rows - 1) * row_bytes
                        _widen(name, (source, first, count, widened + row * _PITCH * 4))
                    following, next_first = (group + 1, first) if group + 1 < groups else (0, first + _DEPTH)
                    ahead = (weights + (top + following * _ROWS) * row_bytes, row_bytes, next_first)
                    for index in range(panels):
                        inputs = packed + ((first_token // PANEL + index) * columns + first) * column_bytes
                        _multiply(name, (widened, inputs, count, sums + (group * panels + index) * _SUMS * 4, *ahead))
            for token in range(width):
                target = floats(out + (first_token + token) * out_stride + top * 4)
                totals = floats(sums + (token // PANEL * _SUMS + token % PANEL) * 4)
                for row in range(height):
                    target[row] = totals[row // _ROWS * panels * _SUMS + row % _ROWS * PANEL]

    return Kernel(panel, name)
