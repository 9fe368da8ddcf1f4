"""Products for a few tokens, where reading the weights is the limit: each weight is widened in a register and used."""

from functools import cache
from typing import Any

from potluck.formats import Format
from potluck.kernels import integer
from potluck.kernels.jit import Kernel, next_task
from potluck.kernels.vectors import BLOCK, FLOAT, FLOATS, LANES, Value, Vectors, inline

_TASK_ROWS = 64
_AHEAD_BYTES = 512


def _dot(
    v: Vectors, format: Format, rows: int, tokens: int,
    weights: Value, row_bytes: Value, gap: Value, x: Value, first_token: Value, columns: Value,
    out: Value, out_stride: Value,
) -> None:  # fmt: skip
    """out[token, row] = x[token] . weights[row], for `rows` rows that are `gap` apart. All sums stay in registers."""
    if format.quantised and rows * tokens > 8:  # unpacking needs registers too
        for row in (0, rows // 2):
            half, target = v.at(weights, row, v.b.mul(gap, row_bytes)), v.at(out, gap, row * 4)
            _dot(v, format, rows // 2, tokens, half, row_bytes, gap, x, first_token, columns, target, out_stride)
        return
    starts = [v.at(weights, row, v.b.mul(gap, row_bytes)) for row in range(rows)]
    sums = [[v.variable(FLOATS(None)) for _ in range(tokens)] for _ in range(rows)]
    with v.loop(columns, BLOCK) as first:
        blocks = [v.block(format, start, first) for start in starts]
        for block in blocks:
            v.prefetch(v.at(block, _AHEAD_BYTES))
        places = [v.at(first, v.at(first_token, token), columns) for token in range(tokens)]
        (_add_rounded if integer.rounds_activations(format) else _add_exact)(v, format, blocks, x, places, sums)
    for row in range(rows):
        for token in range(tokens):
            v.store(v.total(v.b.load(sums[row][token])), v.at(v.at(out, token, out_stride), gap, row * 4))


def _add_exact(
    v: Vectors, format: Format, blocks: list[Value], x: Value, places: list[Value], sums: list[list[Value]]
) -> None:
    if format.quantised and len(places) == 1:  # scale each block's sum, rather than its weights
        inputs = {lane: v.load(v.at(x, v.at(places[0], lane), 4)) for lane in range(0, BLOCK, LANES)}
        for block, (total,) in zip(blocks, sums, strict=True):
            part = FLOATS(-0.0)
            for lane, input in inputs.items():
                part = v.multiply_add(v.weights(format, block, lane, scaled=False), input, part)
            v.accumulate(total, part, v.scale(block))
        return
    for lane in range(0, BLOCK, LANES):
        activations = [v.load(v.at(x, v.at(place, lane), 4)) for place in places]
        for block, totals in zip(blocks, sums, strict=True):
            values = v.weights(format, block, lane)
            for total, input in zip(totals, activations, strict=True):
                v.accumulate(total, values, input)


def _add_rounded(
    v: Vectors, format: Format, blocks: list[Value], x: Value, places: list[Value], sums: list[list[Value]]
) -> None:
    inputs = [v.at(x, v.b.lshr(place, place.type(5)), integer.ROW_BLOCK_BYTES) for place in places]
    for block, totals in zip(blocks, sums, strict=True):
        levels, scale = integer.levels(v, block), v.scale(block)
        for total, input in zip(totals, inputs, strict=True):
            products = integer.add_pairs(v, integer.multiply_pairs(v, levels, v.load(input, integer.BYTES)))
            factor, offset = (v.splat(v.load(v.at(input, place), FLOAT)) for place in (32, 36))
            v.accumulate(total, v.multiply_add(products, factor, offset), scale)


_dot_1x1, _dot_4x1, _dot_4x2, _dot_4x3 = (inline(_dot, *block) for block in ((1, 1), (4, 1), (4, 2), (4, 3)))


@cache
def dot_kernel(name: str) -> Kernel:
    """out = x @ weights.T, for x that is contiguous, and rounded if the format takes it so."""

    def dot(job: Any) -> None:
        weights, rows, columns, row_bytes = job[1], job[2], job[3], job[4]
        x, tokens, out, out_stride = job[5], job[6], job[7], job[8]
        while True:
            top = next_task(job) * _TASK_ROWS
            if top >= rows:
                return
            # The four rows of a block come from the task's four quarters: long streams, which RAM serves fastest.
            height = min(_TASK_ROWS, rows - top)
            gap = height // 4
            for index in range(gap + height % 4):
                whole = index < gap
                row = top + (index if whole else index + 3 * gap)
                token = 0
                while token < tokens:
                    width = min(tokens - token, 3) if whole else 1
                    block = (
                        weights + row * row_bytes, row_bytes, gap, x, token, columns,
                        out + token * out_stride + row * 4, out_stride,
                    )  # fmt: skip
                    if not whole:
                        _dot_1x1(name, block)
                    elif width == 1:
                        _dot_4x1(name, block)
                    elif width == 2:
                        _dot_4x2(name, block)
                    else:
                        _dot_4x3(name, block)
                    token += width

    return Kernel(dot, name)


def _add_rows(
    v: Vectors, format: Format, rows: int,
    weights: Value, row_bytes: Value, x: Value, first: Value, count: Value, out: Value,
) -> None:  # fmt: skip
    """out[first : first + count] += x[:rows] @ weights[:rows, first : first + count]"""
    factors = [v.splat(v.load(v.at(x, row, 4), FLOAT)) for row in range(rows)]
    with v.loop(count, BLOCK) as offset:
        column = v.at(first, offset)
        for lane in range(0, BLOCK, LANES):
            total = v.load(place := v.at(out, v.at(column, lane), 4))
            for row in range(rows):
                block = v.block(format, v.at(weights, row, row_bytes), column)
                total = v.multiply_add(v.weights(format, block, lane), factors[row], total)
            v.store(total, place)


_add_1_row, _add_8_rows = inline(_add_rows, 1), inline(_add_rows, 8)


@cache
def transposed_dot_kernel(name: str) -> Kernel:
    """out += x @ weights. A task is a strip of `strip` columns."""

    def transposed_dot(job: Any) -> None:
        weights, rows, columns, row_bytes = job[1], job[2], job[3], job[4]
        x, x_stride, tokens, out, strip = job[5], job[6], job[7], job[8], job[9]
        while True:
            first = next_task(job) * strip
            if first >= columns:
                return
            row = 0
            while row < rows:
                height = 8 if rows - row >= 8 else 1
                for token in range(tokens):
                    block = (
                        weights + row * row_bytes, row_bytes, x + token * x_stride + row * 4,
                        first, min(strip, columns - first), out + token * columns * 4,
                    )  # fmt: skip
                    if height == 8:
                        _add_8_rows(name, block)
                    else:
                        _add_1_row(name, block)
                row += height

    return Kernel(transposed_dot, name)
