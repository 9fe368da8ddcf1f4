"""GEMM: matmul for many tokens, which is compute-bound.

A few rows of weights are dequantised into L1, and used there for whole panels of tokens. Unlike a library's GEMM this
never copies a tile to memory, which is most of the cost for tens of tokens.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

from llvmlite import ir

from potluck.backends.cpu import target as layouts
from potluck.backends.cpu.codegen import integer
from potluck.backends.cpu.codegen.blocks import CENTRES, WITH_MINIMUM, Block
from potluck.backends.cpu.codegen.intrinsics import fields, floats, inline, next_task, stack_floats
from potluck.backends.cpu.codegen.vectors import FLOAT, I8, I16, I32, I64, Grid, Value, Vectors
from potluck.backends.cpu.target import BLOCK, PANEL, WIDE_LANES, rounds_activations
from potluck.formats import Q6_K, Format

_VECTORS = PANEL // WIDE_LANES  # of tokens in a panel
_ROWS = 12 // _VECTORS  # 12 sums are what 16 registers hold
_DEPTH = 256  # columns dequantised at a time
_UNROLLED = 4  # columns
_PITCH = _DEPTH + 16  # keeps the dequantised rows in different cache sets
_GROUPS = 48 // _ROWS  # of _ROWS rows in a task
_PANELS = 8  # in a task
_TASK_ROWS = _ROWS * _GROUPS
_SUMS = _ROWS * PANEL
_TASK_SUMS = _GROUPS * _PANELS * _SUMS
_BUFFER_VALUES = _ROWS * _PITCH
_Fetch = Callable[[int, Value], None]  # prefetches a row of the next weights, at a column


def _emit_dequantise(v: Vectors, format: Format, row: Value, first: Value, count: Value, out: Value) -> None:
    """Unpack part of a row. For integer math a block is its levels, its scale, and a second scale or its centre."""
    size = max(BLOCK, format.block)
    with v.loop(count, size) as start:
        long = Block(v, format, row, v.at(first, start)).address
        for part in range(0, size, BLOCK):
            block = Block(v, format, long, I64(part))
            target = v.at(out, v.at(start, part), 4)
            if not rounds_activations(format):
                for lane in range(0, BLOCK, v.lanes):
                    v.store(block.weights(lane), v.at(target, lane, 4))
                continue
            v.store(block.levels, target)
            scale = block.scale()
            v.store(scale, v.at(target, BLOCK))
            if format in WITH_MINIMUM:
                v.store(v.b.fsub(v.b.fmul(scale, FLOAT(CENTRES[format])), block.minimum()), v.at(target, BLOCK + 4))
            elif format == Q6_K:
                v.store(block.scale(BLOCK // 2), v.at(target, BLOCK + 4))


def _emit_multiply(
    v: Vectors, format: Format, buffer: Value, panel: Value, count: Value, sums: Value, *ahead: Value
) -> None:
    """sums[row, token] += buffer[row, :count] @ panel[:count, token], while the next weights come from RAM."""
    next_rows, row_bytes, next_first = ahead

    def fetch(row: Value | int, start: Value) -> None:
        offset = v.b.udiv(v.b.mul(v.at(next_first, start), I64(format.size_bytes(_DEPTH))), I64(_DEPTH))
        v.prefetch(v.at(v.at(next_rows, row, row_bytes), offset))

    places = [[v.at(sums, row * PANEL + vector * v.lanes, 4) for vector in range(_VECTORS)] for row in range(_ROWS)]
    if rounds_activations(format):
        _multiply_rounded(v, format, buffer, panel, count, places, fetch)
        return
    totals = [[v.variable(v.load(place)) for place in own] for own in places]
    steps = BLOCK // _UNROLLED  # in a block
    fetched = -(-_ROWS // steps)
    with v.loop(count, _UNROLLED) as start:
        turn = v.b.urem(v.b.udiv(start, I64(_UNROLLED)), I64(steps))
        for row in range(fetched):
            fetch(v.at(I64(row), turn, fetched), start)
        # An address with an index costs x86 an extra operation in each multiply-add.
        weights = v.opaque(v.at(buffer, start, 4))
        tokens = v.opaque(v.at(panel, start, PANEL * 4))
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
    v: Vectors, format: Format, buffer: Value, panel: Value, count: Value, places: Grid, fetch: _Fetch
) -> None:
    """Products that share a scale are summed as integers. Taken from the levels' centre, they fit in 16 bits."""
    b = v.b
    bytes_, words = ir.VectorType(I8, 4 * v.lanes), ir.VectorType(I16, 2 * v.lanes)
    by_fours = integer.has_dot_product()
    spans = [(0,), (1,)] if format == Q6_K else [(0, 1)]  # the halves of a block that share a scale
    with v.loop(count, BLOCK) as start:
        inputs = v.at(panel, start, layouts.PANEL_BLOCK_BYTES // BLOCK)
        rows = [v.at(buffer, v.at(start, row * _PITCH), 4) for row in range(_ROWS)]

        def part(group: Value | int, vector: int, kind: Any = None) -> Value:
            return v.load(v.at(v.at(inputs, group, PANEL * 4), vector, v.lanes * 4), kind)

        def offset(halves: tuple[int, ...], vector: int) -> Value:
            sums = reduce(b.add, (part(layouts.PANEL_HALF_SUMS + half, vector, words) for half in halves))
            sums = b.mul(sums, words(-CENTRES[format]))
            return integer.add_pairs(v, sums) if by_fours else sums

        def add(total: Value, levels: Value, values: Value) -> Value:
            if by_fours:
                return integer.multiply_fours(v, total, levels, values)
            return b.add(total, integer.multiply_pairs(v, levels, values))

        for halves in spans:
            totals = [[v.variable(offset(halves, vector)) for vector in range(_VECTORS)] for _ in rows]
            # LLVM would unroll a loop of known length, and reorder the sums until they no longer fit in registers.
            with v.loop(v.opaque(I64(4 * len(halves)))) as step:
                group = v.at(step, 4 * halves[0])
                values = [part(group, vector, bytes_) for vector in range(_VECTORS)]
                for row, own in zip(rows, totals, strict=True):
                    levels = b.bitcast(v.splat(v.load(v.at(row, group, 4), I32)), bytes_)
                    for total, value in zip(own, values, strict=True):
                        b.store(add(b.load(total), levels, value), total)
            for index, (row, own, targets) in enumerate(zip(rows, totals, places, strict=True)):
                if not halves[0]:
                    fetch(index, start)
                first, second = (v.splat(v.load(v.at(row, BLOCK + at), FLOAT)) for at in (0, 4))
                for vector, target in enumerate(targets):
                    whole = b.load(own[vector]) if by_fours else integer.add_pairs(v, b.load(own[vector]))
                    scale = b.fmul(second if halves[0] else first, part(layouts.PANEL_SCALES, vector))
                    total = v.multiply_add(b.sitofp(whole, v.floats), scale, v.load(target))
                    if format in WITH_MINIMUM:
                        total = v.multiply_add(second, part(layouts.PANEL_SUMS, vector), total)
                    v.store(total, target)


def _emit_clear(v: Vectors, address: Value, count: Value) -> None:
    with v.loop(count, v.lanes) as index:
        v.store(v.floats(None), v.at(address, index, 4))


def gemm_kernel(format: Format) -> Any:
    """out = x @ weights.T, from x in panels: packed, or rounded if the format takes it so."""
    dequantise, multiply = (inline(emit, format, lanes=WIDE_LANES) for emit in (_emit_dequantise, _emit_multiply))
    clear = inline(_emit_clear, lanes=WIDE_LANES)
    column_bytes = layouts.PANEL_BLOCK_BYTES // BLOCK if rounds_activations(format) else PANEL * 4

    def gemm(job: Any) -> None:
        weights, rows, columns, row_bytes, packed, tokens, out, out_stride = fields(job, 8)
        buffer, sums = stack_floats(_BUFFER_VALUES), stack_floats(_TASK_SUMS)
        row_tasks = (rows + _TASK_ROWS - 1) // _TASK_ROWS
        while True:
            task = next_task(job)
            top, first_token = task % row_tasks * _TASK_ROWS, task // row_tasks * _PANELS * PANEL
            if first_token >= tokens:
                return
            height = min(_TASK_ROWS, rows - top)
            width = min(_PANELS * PANEL, tokens - first_token)
            groups, panels = (height + _ROWS - 1) // _ROWS, (width + PANEL - 1) // PANEL
            clear(sums, groups * panels * _SUMS)
            for first in range(0, columns, _DEPTH):
                count = min(_DEPTH, columns - first)
                for group in range(groups):
                    for row in range(_ROWS):
                        source = weights + min(top + group * _ROWS + row, rows - 1) * row_bytes
                        dequantise(source, first, count, buffer + row * _PITCH * 4)
                    following, next_first = (group + 1, first) if group + 1 < groups else (0, first + _DEPTH)
                    ahead = (weights + (top + following * _ROWS) * row_bytes, row_bytes, next_first)
                    for index in range(panels):
                        inputs = packed + ((first_token // PANEL + index) * columns + first) * column_bytes
                        multiply(buffer, inputs, count, sums + (group * panels + index) * _SUMS * 4, *ahead)
            for token in range(width):
                target = floats(out + (first_token + token) * out_stride + top * 4)
                totals = floats(sums + (token // PANEL * _SUMS + token % PANEL) * 4)
                for row in range(height):
                    target[row] = totals[row // _ROWS * panels * _SUMS + row % _ROWS * PANEL]

    return gemm
