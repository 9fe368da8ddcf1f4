"""RMSNorm, RoPE and SwiGLU of a llama-shaped layer, with their gradients, for many tokens and on every thread."""

from typing import Any

from potluck.backends.cpu.codegen.fused_ops import rms_norm, rotate, swiglu
from potluck.backends.cpu.codegen.intrinsics import fields, inline, next_task
from potluck.backends.cpu.codegen.vectors import FLOAT, FLOATS, Value, Vectors
from potluck.backends.cpu.target import LANES

_TASK_VALUES, _TASK_ROWS = 1 << 15, 16


@inline
def _swiglu_backward(
    v: Vectors, gate: Value, up: Value, count: Value, grad: Value, gate_grad: Value, up_grad: Value
) -> None:
    b = v.b
    with v.loop(count, LANES) as index:
        x, y, gradient = (v.load(v.at(address, index, 4)) for address in (gate, up, grad))
        sigmoid = b.fdiv(FLOATS(1), b.fadd(FLOATS(1), v.exp(b.fneg(x))))
        scaled = b.fmul(gradient, sigmoid)
        bend = v.multiply_add(x, b.fsub(FLOATS(1), sigmoid), FLOATS(1))  # silu'(x) / sigmoid(x)
        v.store(b.fmul(b.fmul(scaled, y), bend), v.at(gate_grad, index, 4))
        v.store(b.fmul(scaled, x), v.at(up_grad, index, 4))


@inline
def _norm_backward(v: Vectors, x: Value, weight: Value, epsilon: Value, count: Value, grad: Value, out: Value) -> None:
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


def swiglu_train_kernel(job: Any) -> None:
    """Write the result to `first`; or, given its gradient `grad`, those of gate and up to `first` and `second`."""
    gate, up, values, first, second, grad = fields(job, 6)
    while True:
        start = next_task(job) * _TASK_VALUES
        if start >= values:
            return
        count, at = min(_TASK_VALUES, values - start), start * 4
        if grad:
            _swiglu_backward(gate + at, up + at, count, grad + at, first + at, second + at)
        else:
            swiglu(gate + at, up + at, count, first + at)


def norm_train_kernel(job: Any) -> None:
    """out = RMSNorm(x); or, given that result's gradient `grad`, the gradient of x."""
    x, weight, epsilon, rows, width, out, grad = fields(job, 7)
    while True:
        top = next_task(job) * _TASK_ROWS
        if top >= rows:
            return
        for at in range(top * width * 4, min(top + _TASK_ROWS, rows) * width * 4, width * 4):
            if grad:
                _norm_backward(x + at, weight, epsilon, width, grad + at, out + at)
            else:
                rms_norm(x + at, weight, epsilon, width, out + at)


def rotary_train_kernel(job: Any) -> None:
    """Rotate each head of (tokens, heads, size) in place."""
    x, tokens, heads, size, cos, sin = fields(job, 6)
    while True:
        top = next_task(job) * _TASK_ROWS
        if top >= tokens:
            return
        for token in range(top, min(top + _TASK_ROWS, tokens)):
            for head in range(token * heads, (token + 1) * heads):
                rotate(x + head * size * 4, cos + token * size * 4, sin + token * size * 4, size // 2)
