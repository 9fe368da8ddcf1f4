"""GEMM for training: `x @ W.T` and `x @ W` for hundreds of tokens, with activations that are never rounded.

A task is a strip of the result's columns. It dequantises a block of weights into L2, already in the order in which the
registers take them, and runs every token past it while the next block comes from RAM. A library's GEMM would need the
tile dequantised in memory first, and would then copy it again.
"""

from typing import Any

from potluck.backends.cpu.codegen.blocks import Block
from potluck.backends.cpu.codegen.intrinsics import fields, floats, inline, next_task, stack_floats
from potluck.backends.cpu.codegen.vectors import FLOAT, I64, Value, Vectors
from potluck.backends.cpu.target import BLOCK, DEPTH, GROUP, STRIP, WIDE_LANES, WIDTH
from potluck.formats import Format

_VECTORS = WIDTH // WIDE_LANES
_FEW = 2  # the last tokens go this many at a time
_UNROLLED = 4
_LINE = 64
_PACKED = GROUP * DEPTH  # values in one block of a group's inputs
_PANEL = DEPTH * WIDTH  # and in one panel of dequantised weights
_BUFFER_VALUES, _SPARE = STRIP * DEPTH, GROUP * WIDTH


def _emit_spread(v: Vectors, format: Format, row: Value, first: Value, count: Value, out: Value) -> None:
    """Part of one row of weights, as one term of each panel."""
    with v.loop(count, BLOCK) as start:
        block = Block(v, format, row, v.at(first, start))
        for lane in range(0, BLOCK, v.lanes):
            column = v.at(start, lane)
            panel = v.at(out, v.b.udiv(column, I64(WIDTH)), _PANEL * 4)
            v.store(block.weights(lane), v.at(panel, v.b.urem(column, I64(WIDTH)), 4))


def _emit_transpose(
    v: Vectors, format: Format, top: Value, last: Value, row_bytes: Value, first: Value, count: Value, out: Value
) -> None:
    """Parts of a vector's worth of rows, transposed so that each is a column of a panel. Rows past `last` repeat it."""
    b, lanes = v.b, v.lanes
    rows = [v.at(top, b.select(b.icmp_signed("<", last, I64(row)), last, I64(row)), row_bytes) for row in range(lanes)]
    with v.loop(count, BLOCK) as start:
        blocks = [Block(v, format, row, v.at(first, start)) for row in rows]
        for lane in range(0, BLOCK, lanes):
            square = [block.weights(lane) for block in blocks]
            for span in (1 << bit for bit in range(lanes.bit_length() - 1)):
                low = v.ints([lanes + index - span if index & span else index for index in range(lanes)])
                high = v.ints([lanes + index if index & span else index + span for index in range(lanes)])
                for index in (index for index in range(lanes) if not index & span):
                    pair = square[index], square[index + span]
                    square[index] = b.shuffle_vector(*pair, low)
                    square[index + span] = b.shuffle_vector(*pair, high)
            for index, column in enumerate(square):
                v.store(column, v.at(v.at(out, start, WIDTH * 4), (lane + index) * WIDTH * 4))


def _emit_multiply(v: Vectors, height: int, *work: Value) -> None:
    """out[token, :WIDTH] (+)= inputs[token, :count] @ panel[:count], while fetching `pace` bytes for each term."""
    inputs, panel, count, out, stride, adding, ahead, pace = work
    places = [
        [v.at(v.at(out, token, stride), vector * v.lanes * 4) for vector in range(_VECTORS)] for token in range(height)
    ]
    for place in (place for own in places for place in own):
        v.prefetch(place, near=False)
    totals = [[v.variable(v.floats(None)) for _ in own] for own in places]
    with v.loop(count, _UNROLLED) as start:
        v.prefetch(v.at(ahead, start, pace), near=False)
        # An address with an index costs x86 an extra operation.
        tokens = v.opaque(v.at(inputs, start, 4))
        weights = v.opaque(v.at(panel, start, WIDTH * 4))
        for step in range(_UNROLLED):
            vectors = [v.load(v.at(weights, step * WIDTH + vector * v.lanes, 4)) for vector in range(_VECTORS)]
            for token, own in enumerate(totals):
                value = v.splat(v.load(v.at(tokens, token * DEPTH + step, 4), FLOAT))
                for total, vector in zip(own, vectors, strict=True):
                    v.accumulate(total, value, vector)
    with v.b.if_then(v.b.icmp_signed("!=", adding, I64(0))):
        for own, variables in zip(places, totals, strict=True):
            for place, total in zip(own, variables, strict=True):
                v.b.store(v.b.fadd(v.b.load(total), v.load(place)), total)
    for own, variables in zip(places, totals, strict=True):
        for place, total in zip(own, variables, strict=True):
            v.store(v.b.load(total), place)


@inline
def _fetch(v: Vectors, address: Value, size_bytes: Value) -> None:
    with v.loop(v.at(size_bytes, _LINE - 1), _LINE) as offset:
        v.prefetch(v.at(address, offset), near=False)


_multiply_group, _multiply_few = (inline(_emit_multiply, height, lanes=WIDE_LANES) for height in (GROUP, _FEW))


def gemm_train_kernel(format: Format) -> Any:
    spread, transpose = (inline(emit, format, lanes=WIDE_LANES) for emit in (_emit_spread, _emit_transpose))

    def gemm(job: Any) -> None:
        arguments = fields(job, 12)
        weights, rows, columns, row_bytes, block_bytes, transposed = arguments[:6]
        packed, tokens, out, stride, strip, share = arguments[6:]
        buffer, spare = stack_floats(_BUFFER_VALUES), stack_floats(_SPARE)
        terms, width = (rows, columns) if transposed else (columns, rows)
        across, groups = (width + strip - 1) // strip, (tokens + GROUP - 1) // GROUP
        while True:
            task = next_task(job)
            left, top = task % across * strip, task // across * share
            if top >= tokens:
                return
            size, bottom = min(strip, width - left), min(tokens, top + share)
            panels = (size + WIDTH - 1) // WIDTH
            for first in range(0, terms, DEPTH):
                count = min(DEPTH, terms - first)
                following = min(DEPTH, terms - first - count)
                if transposed:
                    count = (count + _UNROLLED - 1) // _UNROLLED * _UNROLLED
                    if size % WIDTH:  # what the stack held there may be denormal, which is slow
                        unused = floats(buffer + (panels - 1) * _PANEL * 4)
                        for index in range(_PANEL):
                            unused[index] = 0
                    for term in range(count):
                        source = weights + min(first + term, rows - 1) * row_bytes
                        spread(source, left, size, buffer + term * WIDTH * 4)
                    coming = weights + (first + DEPTH) * row_bytes + left // BLOCK * block_bytes
                    coming_rows, coming_bytes = following, size // BLOCK * block_bytes
                else:
                    for column in range(0, panels * WIDTH, WIDE_LANES):
                        row = min(left + column, rows - 1)
                        target = buffer + (column // WIDTH * _PANEL + column % WIDTH) * 4
                        transpose(weights + row * row_bytes, rows - 1 - row, row_bytes, first, count, target)
                    coming = weights + left * row_bytes + (first + DEPTH) // BLOCK * block_bytes
                    coming_rows = size if following else 0
                    coming_bytes = following // BLOCK * block_bytes
                calls = (bottom - top + GROUP - 1) // GROUP * panels
                each, fetched = (coming_rows + calls - 1) // calls, 0
                adding = 1 if transposed or first else 0
                pace = (GROUP * 4 + panels - 1) // panels
                token = top
                while token < bottom:
                    height = GROUP if bottom - token > GROUP - _FEW and token % GROUP == 0 else _FEW
                    inputs = packed + (first // DEPTH * groups * GROUP + token) * DEPTH * 4
                    for index in range(panels):
                        for _ in range(min(each, coming_rows - fetched)):
                            _fetch(coming + fetched * row_bytes, coming_bytes)
                            fetched += 1
                        target = out + token * stride + (left + index * WIDTH) * 4
                        filled = min(WIDTH, size - index * WIDTH)
                        whole = filled == WIDTH and token + height <= bottom
                        place, pitch, add = (target, stride, adding) if whole else (spare, WIDTH * 4, 0)
                        ahead = inputs + _PACKED * 4 + index * pace * DEPTH
                        work = (inputs, buffer + index * _PANEL * 4, count, place, pitch, add, ahead, pace)
                        if height == GROUP:
                            _multiply_group(*work)
                        else:
                            _multiply_few(*work)
                        for edge in range(0 if whole else min(height, bottom - token)):
                            into = floats(target + edge * stride)
                            sums = floats(spare + edge * WIDTH * 4)
                            for column in range(filled):
                                into[column] = into[column] + sums[column] if adding else sums[column]
                    token += height

    return gemm
