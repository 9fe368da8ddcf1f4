"""The fused step's work between matmuls: norms, RoPE and activations. Widths are multiples of LANES.

A float is passed by its address, and an address of zero leaves its part out.
"""

from typing import Any

from potluck.backends.cpu import steps
from potluck.backends.cpu.codegen.intrinsics import fields, floats, inline, next_task, words
from potluck.backends.cpu.codegen.vectors import FLOAT, FLOATS, Value, Vectors
from potluck.backends.cpu.target import LANES, PANEL


@inline
def clear(v: Vectors, target: Value, count: Value) -> None:
    with v.loop(count, LANES) as index:
        v.store(FLOATS(None), v.at(target, index, 4))


@inline
def copy(v: Vectors, target: Value, source: Value, count: Value) -> None:
    with v.loop(count, LANES) as index:
        v.store(v.load(v.at(source, index, 4)), v.at(target, index, 4))


@inline
def add_scaled(v: Vectors, target: Value, source: Value, factor: Value, count: Value) -> None:
    factor = v.splat(v.load(factor, FLOAT))
    with v.loop(count, LANES) as index:
        place = v.at(target, index, 4)
        v.store(v.multiply_add(v.load(v.at(source, index, 4)), factor, v.load(place)), place)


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


def _emit_gate(v: Vectors, layout: int, both: Value, count: Value, constants: Value, out: Value) -> None:
    b = v.b
    limit, slope, cubic, offset = (v.splat(v.load(v.at(constants, index, 4), FLOAT)) for index in range(4))

    def at_most(x: Value) -> Value:
        return b.select(b.fcmp_ordered(">", x, limit), limit, x)

    with v.loop(count, LANES) as index:
        if layout == steps.INTERLEAVED:
            pairs = v.join([v.load(v.at(v.at(both, index, 8), half, LANES * 4)) for half in (0, 1)])
            gate, up = (v.pick(pairs, range(first, 2 * LANES, 2)) for first in (0, 1))
        else:
            gate, up = (v.load(v.at(both, v.at(index, half, count), 4)) for half in (0, 1))
        gate, up = at_most(gate), b.fadd(v.maximum(b.fneg(limit), at_most(up)), offset)
        power = v.exp(b.fneg(b.fmul(gate, v.multiply_add(b.fmul(gate, gate), cubic, slope))))
        v.store(b.fmul(b.fdiv(gate, b.fadd(FLOATS(1), power)), up), v.at(out, index, 4))


_gate_halves, _gate_interleaved = (inline(_emit_gate, layout) for layout in (steps.HALVES, steps.INTERLEAVED))


@inline
def _squared_relu(v: Vectors, x: Value, count: Value, out: Value) -> None:
    with v.loop(count, LANES) as index:
        positive = v.maximum(FLOATS(0), v.load(v.at(x, index, 4)))
        v.store(v.b.fmul(positive, positive), v.at(out, index, 4))


def norm_kernel(job: Any) -> None:
    """hidden += factor * change, after the change's own norm; then out = RMSNorm(hidden)."""
    hidden, change, change_weight, factor, weight, epsilon, out, tokens, width = fields(job, 9)
    while True:
        offset = next_task(job) * width * 4
        if offset >= tokens * width * 4:
            return
        if change_weight:
            rms_norm(change + offset, change_weight, epsilon, width, change + offset)
        if change:
            add_scaled(hidden + offset, change + offset, factor, width)
        if weight:
            rms_norm(hidden + offset, weight, epsilon, width, out + offset)


def rotary_kernel(job: Any) -> None:
    """Norm and rotate each token's queries and keys in place, and copy its keys and values to the KV cache.

    The first 2 * `half` values of a head turn, by the cosines and then sines at `offset` in the token's tables. With
    `is_whole`, a norm covers all heads at once. `steps` describes the table of tokens.
    """
    qkv, stride, table, heads, groups, size, tokens, half, offset, query_norm, key_norm = fields(job, 15)[:11]
    is_whole, epsilon, blocks, block_rows = fields(job, 15)[11:]
    while True:
        number = next_task(job)
        if number >= tokens:
            return
        token, queries = words(table + number * steps.TOKEN_BYTES), qkv + number * stride
        keys, cos = queries + heads * size * 4, token[steps.TOKEN_ROTARY] + offset
        if query_norm and is_whole:
            rms_norm(queries, query_norm, epsilon, heads * size, queries)
            rms_norm(keys, key_norm, epsilon, groups * size, keys)
        for index in range(heads + groups):
            head = queries + index * size * 4
            if query_norm and not is_whole:
                rms_norm(head, query_norm if index < heads else key_norm, epsilon, size, head)
            rotate(head, cos, cos + half * 4, half)
        if words(blocks)[0]:
            slot, values = token[steps.TOKEN_SLOT], 2 * groups * size
            block = words(blocks)[token[steps.TOKEN_BLOCKS] + slot // block_rows]
            copy(block + slot % block_rows * values * 4, keys, values)


def activation_kernel(job: Any) -> None:
    """An MLP's activation. A gated one is gate * sigmoid(gate * (slope + cubic * gate**2)) * (up + offset).

    The `constants` are a limit, which bounds the gate from above and `up` from both sides, and then those three.
    """
    x, tokens, width, layout, constants, out = fields(job, 6)
    while True:
        offset = next_task(job) * width * 4
        if offset >= tokens * width * 4:
            return
        if layout == steps.HALVES:
            _gate_halves(x + 2 * offset, width, constants, out + offset)
        elif layout == steps.INTERLEAVED:
            _gate_interleaved(x + 2 * offset, width, constants, out + offset)
        else:
            _squared_relu(x + offset, width, out + offset)


def bias_kernel(job: Any) -> None:
    """out += bias, for any width."""
    out, stride, tokens, bias, width = fields(job, 5)
    while True:
        token = next_task(job)
        if token >= tokens:
            return
        row = floats(out + token * stride)
        for index in range(width):
            row[index] += floats(bias)[index]


def pack_kernel(job: Any) -> None:
    """(tokens, columns) to (panels, columns, PANEL), padded with zeros."""
    x, tokens, columns, out = fields(job, 4)
    while True:
        first = next_task(job) * PANEL
        if first >= tokens:
            return
        count, source, target = min(PANEL, tokens - first), x + first * columns * 4, out + first * columns * 4
        if count < PANEL:
            clear(target, columns * PANEL)
        for left in range(0, columns, 16):  # a line of the cache
            for lane in range(count):
                for column in range(left, left + 16):
                    floats(target)[column * PANEL + lane] = floats(source)[lane * columns + column]
