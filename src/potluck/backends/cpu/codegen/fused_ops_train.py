"""What a llama-shaped layer does between its products, and the gradients, for many tokens and on every thread."""

from typing import Any

from potluck.backends.cpu.codegen.fused_ops import emit_norm, emit_rotate, emit_swiglu
from potluck.backends.cpu.codegen.vectors import FLOAT, FLOATS, Value, Vectors, inline, next_task
from potluck.backends.cpu.target import LANES
from potluck.formats import F32, Format

_F32 = F32.name
_TASK_VALUES, _TASK_ROWS = 1 << 15, 16


def _emit_swiglu_back(
    v: Vectors, format: Format, gate: Value, up: Value, count: Value, grad: Value, of_gate: Value, of_up: Value
) -> None:
    b = v.b
    with v.loop(count, LANES) as index:
        x, y, gradient = (v.load(v.at(address, index, 4)) for address in (gate, up, grad))
        sigmoid = b.fdiv(FLOATS(1), b.fadd(FLOATS(1), v.exp(b.fneg(x))))
        scaled, bend = b.fmul(gradient, sigmoid), v.multiply_add(x, b.fsub(FLOATS(1), sigmoid), FLOATS(1))
        v.store(b.fmul(b.fmul(scaled, y), bend), v.at(of_gate, index, 4))
        v.store(b.fmul(scaled, x), v.at(of_up, index, 4))


def _emit_norm_back(
    v: Vectors, format: Format, x: Value, weight: Value, epsilon: Value, count: Value, grad: Value, out: Value
) -> None:
    b, squares, shared = v.b, v.variable(FLOATS(None)), v.variable(FLOATS(None))

    def load(index: Value) -> tuple[Value, Value]:
        values, gradient, factor = (v.load(v.at(address, index, 4)) for address in (x, grad, weight))
        return values, b.fmul(gradient, factor)

    with v.loop(count, LANES) as index:
        values, gradient = load(index)
        v.accumulate(squares, values, values)
        v.accumulate(shared, values, gradient)
    size = b.sitofp(count, FLOAT)
    variance = b.fadd(b.fdiv(v.total(b.load(squares)), size), v.load(epsilon, FLOAT))
    factor = v.splat(b.fdiv(FLOAT(1), v.call("llvm.sqrt.f32", FLOAT, variance)))
    along = v.splat(b.fneg(b.fdiv(v.total(b.load(shared)), b.fmul(size, variance))))
    with v.loop(count, LANES) as index:
        values, gradient = load(index)
        v.store(b.fmul(v.multiply_add(values, along, gradient), factor), v.at(out, index, 4))


_forth, _back = inline(emit_swiglu), inline(_emit_swiglu_back)
_norm, _norm_back, _rotate = inline(emit_norm), inline(_emit_norm_back), inline(emit_rotate)


def swiglu_train_kernel() -> Any:
    """Write the result to `first`; or, given its gradient `grad`, those of gate and up to `first` and `second`."""

    def gating(job: Any) -> None:
        gate, up, values, first, second, grad = job[1], job[2], job[3], job[4], job[5], job[6]
        while True:
            start = next_task(job) * _TASK_VALUES
            if start >= values:
                return
            count, at = min(_TASK_VALUES, values - start), start * 4
            if grad:
                _back(_F32, (gate + at, up + at, count, grad + at, first + at, second + at))
            else:
                _forth(_F32, (gate + at, up + at, count, first + at))

    return gating


def norm_train_kernel() -> Any:
    """out = RMSNorm(x); or, given that result's gradient `grad`, the gradient of x."""

    def norming(job: Any) -> None:
        x, weight, epsilon, rows, width, out, grad = job[1], job[2], job[3], job[4], job[5], job[6], job[7]
        while True:
            top = next_task(job) * _TASK_ROWS
            if top >= rows:
                return
            for at in range(top * width * 4, min(top + _TASK_ROWS, rows) * width * 4, width * 4):
                if grad:
                    _norm_back(_F32, (x + at, weight, epsilon, width, grad + at, out + at))
                else:
                    _norm(_F32, (x + at, weight, epsilon, width, out + at))

    return norming


def rotary_train_kernel() -> Any:
    """Rotate each head of (tokens, heads, size) in place."""

    def turning(job: Any) -> None:
        x, tokens, heads, size, cos, sin = job[1], job[2], job[3], job[4], job[5], job[6]
        while True:
            top = next_task(job) * _TASK_ROWS
            if top >= tokens:
                return
            for token in range(top, min(top + _TASK_ROWS, tokens)):
                for head in range(token * heads, (token + 1) * heads):
                    _rotate(_F32, (x + head * size * 4, cos + token * size * 4, sin + token * size * 4, size // 2))

    return turning
