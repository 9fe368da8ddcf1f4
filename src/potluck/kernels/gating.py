"""`silu(gate) * up` and its gradients for many tokens, each in one pass over memory."""

from functools import cache
from typing import Any

from potluck.formats import F32, Format
from potluck.kernels.jit import Kernel, next_task
from potluck.kernels.layer import emit_swiglu
from potluck.kernels.vectors import FLOATS, LANES, Value, Vectors, inline

_F32 = F32.name
_TASK_VALUES = 1 << 15


def _emit_back(
    v: Vectors, format: Format, gate: Value, up: Value, count: Value, slope: Value, of_gate: Value, of_up: Value
) -> None:
    b = v.b
    with v.loop(count, LANES) as index:
        x, y, gradient = (v.load(v.at(address, index, 4)) for address in (gate, up, slope))
        sigmoid = b.fdiv(FLOATS(1), b.fadd(FLOATS(1), v.exp(b.fneg(x))))
        scaled, bend = b.fmul(gradient, sigmoid), v.multiply_add(x, b.fsub(FLOATS(1), sigmoid), FLOATS(1))
        v.store(b.fmul(b.fmul(scaled, y), bend), v.at(of_gate, index, 4))
        v.store(b.fmul(scaled, x), v.at(of_up, index, 4))


_forth, _back = inline(emit_swiglu), inline(_emit_back)


@cache
def gating_kernel() -> Kernel:
    """Write the result to `first`; or, given its gradient `slope`, those of gate and up to `first` and `second`."""

    def gating(job: Any) -> None:
        gate, up, values, first, second, slope = job[1], job[2], job[3], job[4], job[5], job[6]
        while True:
            start = next_task(job) * _TASK_VALUES
            if start >= values:
                return
            count, at = min(_TASK_VALUES, values - start), start * 4
            if slope:
                _back(_F32, (gate + at, up + at, count, slope + at, first + at, second + at))
            else:
                _forth(_F32, (gate + at, up + at, count, first + at))

    return Kernel(gating)
