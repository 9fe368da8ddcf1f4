"""RMSNorm, RoPE, SwiGLU and attention of a llama-shaped layer, for a few tokens. Widths are multiples of LANES."""

import math
from typing import Any

from potluck.backends.cpu.codegen.intrinsics import fields, floats, inline, next_task, stack_floats
from potluck.backends.cpu.codegen.vectors import FLOAT, FLOATS, Value, Vectors
from potluck.backends.cpu.target import LANES

_TASK_HEADS = 8
_SLOTS = 32  # scored at a time
_SCORES = _TASK_HEADS * _SLOTS
_AHEAD_SLOTS = 2


@inline
def _add(v: Vectors, target: Value, source: Value, count: Value) -> None:
    with v.loop(count, LANES) as index:
        v.store(v.b.fadd(v.load(v.at(target, index, 4)), v.load(v.at(source, index, 4))), v.at(target, index, 4))


@inline
def rms_norm(v: Vectors, x: Value, weight: Value, epsilon: Value, count: Value, out: Value) -> None:
    b, squares = v.b, v.variable(FLOATS(None))
    with v.loop(count, LANES) as index:
        values = v.load(v.at(x, index, 4))
        v.accumulate(squares, values, values)
    variance = b.fadd(b.fdiv(v.total(b.load(squares)), b.sitofp(count, FLOAT)), v.load(epsilon, FLOAT))
    factor = v.splat(b.fdiv(FLOAT(1), v.call("llvm.sqrt.f32", FLOAT, variance)))
    with v.loop(count, LANES) as index:
        v.store(b.fmul(b.fmul(v.load(v.at(x, index, 4)), factor), v.load(v.at(weight, index, 4))), v.at(out, index, 4))


@inline
def rotate(v: Vectors, head: Value, cos: Value, sin: Value, half: Value) -> None:
    b = v.b
    with v.loop(half, LANES) as index:
        places = v.at(head, index, 4), v.at(head, b.add(index, half), 4)
        first, second, c, s = (v.load(place) for place in (*places, v.at(cos, index, 4), v.at(sin, index, 4)))
        v.store(b.fsub(b.fmul(first, c), b.fmul(second, s)), places[0])
        v.store(b.fadd(b.fmul(second, c), b.fmul(first, s)), places[1])


@inline
def swiglu(v: Vectors, gate: Value, up: Value, count: Value, out: Value) -> None:
    b = v.b
    with v.loop(count, LANES) as index:
        x = v.load(v.at(gate, index, 4))
        silu = b.fdiv(x, b.fadd(FLOATS(1), v.exp(b.fneg(x))))
        v.store(b.fmul(silu, v.load(v.at(up, index, 4))), v.at(out, index, 4))


@inline
def _score(v: Vectors, query: Value, key: Value, count: Value, ahead: Value, out: Value) -> None:
    total = v.variable(FLOATS(None))
    with v.loop(count, 2 * LANES) as index:
        v.prefetch(v.at(v.at(key, index, 4), ahead))
        for place in (index, v.at(index, LANES)):
            v.accumulate(total, v.load(v.at(query, place, 4)), v.load(v.at(key, place, 4)))
    v.store(v.total(v.b.load(total)), out)


@inline
def _exp_scores(v: Vectors, scores: Value, scale: Value, top: Value) -> None:
    """scores = exp(scores * scale - top)"""
    scale, top = v.splat(v.load(scale, FLOAT)), v.splat(v.load(top, FLOAT))
    for lane in range(0, _SLOTS, LANES):
        v.store(v.exp(v.b.fsub(v.b.fmul(v.load(v.at(scores, lane, 4)), scale), top)), v.at(scores, lane, 4))


@inline
def _add_value(v: Vectors, out: Value, value: Value, count: Value, ahead: Value, weight: Value) -> None:
    factor = v.splat(v.load(weight, FLOAT))
    with v.loop(count, 2 * LANES) as index:
        v.prefetch(v.at(v.at(value, index, 4), ahead))
        for place in (index, v.at(index, LANES)):
            target = v.at(out, place, 4)
            v.store(v.multiply_add(v.load(v.at(value, place, 4)), factor, v.load(target)), target)


def norm_kernel(job: Any) -> None:
    """hidden += addend, if there is one; then out = RMSNorm(hidden). Run it alone."""
    hidden, addend, weight, epsilon, out, tokens, width = fields(job, 7)
    for offset in range(0, tokens * width * 4, width * 4):
        if addend:
            _add(hidden + offset, addend + offset, width)
        rms_norm(hidden + offset, weight, epsilon, width, out + offset)


def rotary_kernel(job: Any) -> None:
    """Rotate each token's query and key heads in place, after their norms if they have any. Run it alone."""
    heads, stride, tokens, queries, keys, size, cos, sin, query_norm, key_norm, epsilon = fields(job, 11)
    for token in range(tokens):
        for index in range(queries + keys):
            head = heads + token * stride + index * size * 4
            if query_norm:
                rms_norm(head, query_norm if index < queries else key_norm, epsilon, size, head)
            rotate(head, cos + token * size * 4, sin + token * size * 4, size // 2)


def swiglu_kernel(job: Any) -> None:
    """out = silu(gate) * up, where each token's gate and up lie side by side. Run it alone."""
    both, out, tokens, width = fields(job, 4)
    for token in range(tokens):
        gate = both + token * width * 8
        swiglu(gate, gate + width * 4, width, out + token * width * 4)


def attention_kernel(job: Any) -> None:
    """One token's attention over a block of rows of keys and values. The size of a head is a multiple of 2 * LANES.

    `state` carries the online softmax from block to block: each head's largest score and sum of weights. After the
    last block, `out` is final.
    """
    query, heads, groups, size, scale, rows, count, row_bytes, out, state, is_first, is_last = fields(job, 12)
    scores = stack_floats(_SCORES)
    head_bytes, ahead = size * 4, _AHEAD_SLOTS * row_bytes
    shared = heads // groups  # query heads for each KV head
    tops, sums, result = floats(state), floats(state + heads * 4), floats(out)
    while True:
        low = next_task(job) * _TASK_HEADS
        if low >= heads:
            return
        high = min(heads, low + _TASK_HEADS)
        if is_first:
            for head in range(low, high):
                tops[head], sums[head] = -1e30, 0
            for index in range(low * size, high * size):
                result[index] = 0
        for start in range(0, count, _SLOTS):
            slots = min(_SLOTS, count - start)
            for slot in range(slots):
                for head in range(low, high):
                    key = rows + (start + slot) * row_bytes + head // shared * head_bytes
                    _score(query + head * head_bytes, key, size, ahead, scores + ((head - low) * _SLOTS + slot) * 4)
            for head in range(low, high):
                address = scores + (head - low) * _SLOTS * 4
                own, top = floats(address), tops[head]
                for slot in range(slots):
                    top = max(top, own[slot] * floats(scale)[0])
                if top > tops[head]:
                    rescale = math.exp(tops[head] - top)
                    tops[head], sums[head] = top, sums[head] * rescale
                    for index in range(head * size, (head + 1) * size):
                        result[index] *= rescale
                _exp_scores(address, scale, state + head * 4)
                total = sums[head]
                for slot in range(slots):
                    total += own[slot]
                sums[head] = total
            for slot in range(slots):
                for head in range(low, high):
                    value = rows + (start + slot) * row_bytes + (groups + head // shared) * head_bytes
                    _add_value(out + head * head_bytes, value, size, ahead, scores + ((head - low) * _SLOTS + slot) * 4)
        if is_last:
            for head in range(low, high):
                total = sums[head]
                for index in range(head * size, (head + 1) * size):
                    result[index] /= total
