"""Attention over rows of keys and values, with an online softmax. The size of a head is a multiple of 2 * LANES.

The kernels of the fused step find the rows through `blocks`: the addresses of a layer's KV blocks. They do nothing if
the first is zero. `steps` describes their table of tokens.
"""

import math
from typing import Any

from potluck.backends.cpu import steps
from potluck.backends.cpu.codegen.fused_ops import clear, copy
from potluck.backends.cpu.codegen.intrinsics import (
    fields,
    flags,
    floats,
    inline,
    ints,
    next_task,
    stack_floats,
    subroutine,
    words,
)
from potluck.backends.cpu.codegen.vectors import FLOAT, FLOATS, I64, Value, Vectors
from potluck.backends.cpu.steps import MOST_HEAD_SIZE, TOKEN_BYTES
from potluck.backends.cpu.target import LANES, PANEL, WIDE_LANES

_TASK_HEADS = 8
_HEAD_PAIRS = 2 * _TASK_HEADS
_SLOTS = 32  # scored at a time
_SCORES = _TASK_HEADS * _SLOTS
_LEAST = -1e30  # the largest score before any has been seen
_VECTORS = PANEL // WIDE_LANES  # of tokens in a panel
_ROWS = 8 // _VECTORS  # eight sums keep the multipliers busy
_PANEL_VALUES, _CHUNK_VALUES, _PANEL_SCORES = MOST_HEAD_SIZE * PANEL, MOST_HEAD_SIZE * _SLOTS, _SLOTS * PANEL


@inline
def _score(v: Vectors, query: Value, key: Value, count: Value, ahead: Value, out: Value) -> None:
    total = v.variable(FLOATS(None))
    with v.loop(count, 2 * LANES) as index:
        v.prefetch(v.at(v.at(key, index, 4), ahead), near=False)
        for place in (index, v.at(index, LANES)):
            v.accumulate(total, v.load(v.at(query, place, 4)), v.load(v.at(key, place, 4)))
    v.store(v.total(v.b.load(total)), out)


@inline
def _scale_scores(v: Vectors, scores: Value, count: Value, scale: Value, cap: Value) -> None:
    """scores *= scale, and then cap * tanh(scores / cap) if `cap` is an address."""
    b, factor = v.b, v.splat(v.load(scale, FLOAT))
    with v.loop(count, LANES) as index:
        v.store(b.fmul(v.load(v.at(scores, index, 4)), factor), v.at(scores, index, 4))
    with b.if_then(b.icmp_unsigned("!=", cap, I64(0))), v.loop(count, LANES) as index:
        limit = v.splat(v.load(cap, FLOAT))
        power = v.exp(b.fdiv(b.fmul(v.load(v.at(scores, index, 4)), FLOATS(2)), limit))
        v.store(b.fmul(b.fdiv(b.fsub(power, FLOATS(1)), b.fadd(power, FLOATS(1))), limit), v.at(scores, index, 4))


@inline
def _exp_scores(v: Vectors, scores: Value, top: Value) -> None:
    """scores = exp(scores - top)"""
    top = v.splat(v.load(top, FLOAT))
    for lane in range(0, _SLOTS, LANES):
        v.store(v.exp(v.b.fsub(v.load(v.at(scores, lane, 4)), top)), v.at(scores, lane, 4))


@inline
def _add_value(v: Vectors, out: Value, value: Value, count: Value, ahead: Value, weight: Value) -> None:
    factor = v.splat(v.load(weight, FLOAT))
    with v.loop(count, 2 * LANES) as index:
        v.prefetch(v.at(v.at(value, index, 4), ahead), near=False)
        for place in (index, v.at(index, LANES)):
            target = v.at(out, place, 4)
            v.store(v.multiply_add(v.load(v.at(value, place, 4)), factor, v.load(target)), target)


@subroutine
def _start_heads(low: int, high: int, size: int, sinks: int, out: int, tops: int, sums: int) -> None:
    for head in range(low, high):
        floats(tops)[head], floats(sums)[head] = (floats(sinks)[head], 1.0) if sinks else (_LEAST, 0.0)
    clear(out + low * size * 4, (high - low) * size)


@subroutine
def _add_slots(work: tuple[int, ...], scale: int, cap: int, rows: int, count: int, row_bytes: int) -> None:
    """Add `count` rows to one token's heads from `low` to `high`. It reads them in memory order.

    `tops` and `sums` carry each head's largest score and sum of weights from call to call.
    """
    query, low, high, shared, groups, size, out, tops, sums = work
    scores, head_bytes = stack_floats(_SCORES), size * 4
    to_value, to_next_key = groups * head_bytes, _SLOTS * row_bytes - groups * head_bytes  # which are prefetched
    offsets = words(stack_floats(_HEAD_PAIRS))
    for head in range(low, high):
        offsets[head - low] = head // shared * head_bytes
    clear(scores, _SCORES)
    for start in range(0, count, _SLOTS):
        slots = min(_SLOTS, count - start)
        for slot in range(slots):
            for head in range(low, high):
                key = rows + (start + slot) * row_bytes + offsets[head - low]
                _score(query + head * head_bytes, key, size, to_value, scores + ((head - low) * _SLOTS + slot) * 4)
        _scale_scores(scores, (high - low) * _SLOTS, scale, cap)
        for head in range(low, high):
            address = scores + (head - low) * _SLOTS * 4
            own, top, total = floats(address), floats(tops)[head], floats(sums)[head]
            for slot in range(slots):
                top = max(top, own[slot])
            if top > floats(tops)[head]:
                rescale = math.exp(floats(tops)[head] - top)
                floats(tops)[head], total = top, total * rescale
                for index in range(head * size, (head + 1) * size):
                    floats(out)[index] *= rescale
            _exp_scores(address, tops + head * 4)
            for slot in range(slots):
                total += own[slot]
            floats(sums)[head] = total
        for slot in range(slots):
            for head in range(low, high):
                value = rows + (start + slot) * row_bytes + groups * head_bytes + offsets[head - low]
                _add_value(
                    out + head * head_bytes, value, size, to_next_key, scores + ((head - low) * _SLOTS + slot) * 4
                )


@subroutine
def _finish_heads(low: int, high: int, size: int, out: int, sums: int) -> None:
    for head in range(low, high):
        total = floats(sums)[head]
        for index in range(head * size, (head + 1) * size):
            floats(out)[index] /= total


def attention_kernel(job: Any) -> None:
    """One token's attention over one block of rows. `state` carries the softmax on, and the last block ends it."""
    query, heads, groups, size, scale, rows, count, row_bytes, out, state, is_first, is_last = fields(job, 12)
    tops, sums = state, state + heads * 4
    while True:
        low = next_task(job) * _TASK_HEADS
        if low >= heads:
            return
        high = min(heads, low + _TASK_HEADS)
        if is_first:
            _start_heads(low, high, size, 0, out, tops, sums)
        _add_slots((query, low, high, heads // groups, groups, size, out, tops, sums), scale, 0, rows, count, row_bytes)
        if is_last:
            _finish_heads(low, high, size, out, sums)


@subroutine
def _sees(token: Any, slot: int, window: int) -> bool:
    if slot > token[steps.TOKEN_SLOT]:
        return False
    if token[steps.TOKEN_SEES]:
        return flags(token[steps.TOKEN_SEES])[slot] != 0 and ints(token[steps.TOKEN_DISTANCES])[slot] < window
    return token[steps.TOKEN_SLOT] - slot < window


def attend_tokens_kernel(job: Any) -> None:
    """Attention for the `count` tokens whose numbers are `listed`, each by itself."""
    qkv, stride, table, heads, groups, size, scale, cap, sinks, window, blocks, block_rows = fields(job, 15)[:12]
    out, listed, count = fields(job, 15)[12:]
    state, row_bytes, parts = stack_floats(_HEAD_PAIRS), 2 * groups * size * 4, -(-heads // _TASK_HEADS)
    while words(blocks)[0]:
        task = next_task(job)
        if task >= count * parts:
            return
        number, low = words(listed)[task // parts], task % parts * _TASK_HEADS
        token, high = words(table + number * TOKEN_BYTES), min(heads, low + _TASK_HEADS)
        target, tops, sums = out + number * heads * size * 4, state - low * 4, state + (_TASK_HEADS - low) * 4
        work = (qkv + number * stride, low, high, heads // groups, groups, size, target, tops, sums)
        _start_heads(low, high, size, sinks, target, tops, sums)
        first, end = max(0, token[steps.TOKEN_POSITION] - window + 1), token[steps.TOKEN_SLOT] + 1
        while first < end:
            block, row = first // block_rows, first % block_rows
            stop = last = min(end, (block + 1) * block_rows)
            if token[steps.TOKEN_SEES]:
                stop = first
                while stop < last and _sees(token, stop, window):
                    stop += 1
            if stop > first:
                rows = words(blocks)[token[steps.TOKEN_BLOCKS] + block] + row * row_bytes
                _add_slots(work, scale, cap, rows, stop - first, row_bytes)
            first = max(stop, first + 1)
        _finish_heads(low, high, size, target, sums)


def _emit_multiply(v: Vectors, rescales: bool, *work: Value) -> None:
    """out[row] = sum(matrix[row, term] * panel[term]) for _ROWS rows, plus out[row] * rescale if it `rescales`."""
    matrix, row_bytes, term_bytes, panel, terms, out, rescale = work
    lanes = [vector * v.lanes for vector in range(_VECTORS)]
    places = [[v.at(out, row * PANEL + lane, 4) for lane in lanes] for row in range(_ROWS)]

    def start(place: Value, lane: int) -> Value:
        return v.b.fmul(v.load(place), v.load(v.at(rescale, lane, 4))) if rescales else v.floats(None)

    totals = [[v.variable(start(place, lane)) for place, lane in zip(own, lanes, strict=True)] for own in places]
    with v.loop(terms) as term:
        inputs = [v.load(v.at(v.at(panel, term, PANEL * 4), lane, 4)) for lane in lanes]
        for row, own in enumerate(totals):
            factor = v.splat(v.load(v.at(v.at(matrix, term, term_bytes), row, row_bytes), FLOAT))
            for total, input in zip(own, inputs, strict=True):
                v.accumulate(total, factor, input)
    for own, variables in zip(places, totals, strict=True):
        for place, total in zip(own, variables, strict=True):
            v.store(v.b.load(total), place)


_score_panel, _weigh_panel = (inline(_emit_multiply, rescales, lanes=WIDE_LANES) for rescales in (False, True))


@inline
def _softmax_panel(v: Vectors, scores: Value, count: Value, tops: Value, sums: Value, rescale: Value) -> None:
    """Turn (count, PANEL) scores into weights, and give the factor by which the earlier ones shrink."""
    b = v.b

    def exp(x: Value) -> Value:
        return b.select(b.fcmp_ordered("<", x, FLOATS(-60)), FLOATS(0), v.exp(x))  # subnormals are slow

    for lane in range(0, PANEL * 4, LANES * 4):
        before = v.load(v.at(tops, lane))
        top = v.variable(before)
        with v.loop(count) as slot:
            b.store(v.maximum(v.load(v.at(v.at(scores, lane), slot, PANEL * 4)), b.load(top)), top)
        shrink = exp(b.fsub(before, b.load(top)))
        total = v.variable(b.fmul(v.load(v.at(sums, lane)), shrink))
        with v.loop(count) as slot:
            place = v.at(v.at(scores, lane), slot, PANEL * 4)
            weight = exp(b.fsub(v.load(place), b.load(top)))
            v.store(weight, place)
            b.store(b.fadd(b.load(total), weight), total)
        for value, target in ((b.load(top), tops), (b.load(total), sums), (shrink, rescale)):
            v.store(value, v.at(target, lane))


def attend_panels_kernel(job: Any) -> None:
    """Attention for `count` panels, each `listed` as its first token and its number of tokens, all of one sequence.

    A vector holds one value for many tokens, so nothing is ever summed across a vector.
    """
    qkv, stride, table, heads, groups, size, scale, cap, sinks, window, blocks, block_rows = fields(job, 15)[:12]
    out, listed, count = fields(job, 15)[12:]
    queries, totals = stack_floats(_PANEL_VALUES), stack_floats(_PANEL_VALUES)
    keys, values, scores = stack_floats(_CHUNK_VALUES), stack_floats(_CHUNK_VALUES), stack_floats(_PANEL_SCORES)
    tops, sums, rescale = stack_floats(PANEL), stack_floats(PANEL), stack_floats(PANEL)
    head_bytes, row_bytes = size * 4, 2 * groups * size * 4
    clear(keys, _SLOTS * size)
    while words(blocks)[0]:
        task = next_task(job)
        if task >= count * heads:
            return
        head, panel = task // count, words(listed + task % count * 16)
        number, tokens = panel[0], panel[1]
        first = oldest = words(table + number * TOKEN_BYTES)[steps.TOKEN_SLOT]
        for lane in range(PANEL):
            own = number + min(lane, tokens - 1)
            first = min(first, max(0, words(table + own * TOKEN_BYTES)[steps.TOKEN_POSITION] - window + 1))
            floats(tops)[lane], floats(sums)[lane] = (floats(sinks)[head], 1.0) if sinks else (_LEAST, 0.0)
            query = floats(qkv + own * stride + head * head_bytes)
            for index in range(size):
                floats(queries)[index * PANEL + lane] = query[index]
        clear(totals, size * PANEL)
        while first < oldest + tokens:
            block, row = first // block_rows, first % block_rows
            slots = min(_SLOTS, oldest + tokens - first, block_rows - row)
            rows = words(blocks)[words(table + number * TOKEN_BYTES)[steps.TOKEN_BLOCKS] + block] + row * row_bytes
            # Rows are often 4 KiB apart, and would all fall in the same sets of the cache.
            for slot in range(slots):
                key = rows + slot * row_bytes + head // (heads // groups) * head_bytes
                copy(keys + slot * head_bytes, key, size)
                copy(values + slot * head_bytes, key + groups * head_bytes, size)
            for slot in range(0, slots, _ROWS):
                _score_panel(keys + slot * head_bytes, head_bytes, 4, queries, size, scores + slot * PANEL * 4, 0)
            _scale_scores(scores, slots * PANEL, scale, cap)
            for lane in range(tokens):
                token = words(table + (number + lane) * TOKEN_BYTES)
                if token[steps.TOKEN_SEES] or not (first + slots - 1 <= oldest + lane < first + window):
                    for slot in range(slots):
                        if not _sees(token, first + slot, window):
                            floats(scores)[slot * PANEL + lane] = -math.inf
            _softmax_panel(scores, slots, tops, sums, rescale)
            for index in range(0, size, _ROWS):
                _weigh_panel(values + index * 4, 4, head_bytes, scores, slots, totals + index * PANEL * 4, rescale)
            first += slots
        for lane in range(tokens):
            target, share = floats(out + ((number + lane) * heads + head) * head_bytes), 1 / floats(sums)[lane]
            for index in range(size):
                target[index] = floats(totals)[index * PANEL + lane] * share
