"""Writing vector code in LLVM's IR, for numba intrinsics.

The vectors are LLVM's generic ones, so the same code becomes AVX2, SSE2 or NEON instructions.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from potluck.formats import BF16, F32, WEIGHT_FORMATS, Format

Value = Any  # an llvmlite value
LANES = 8
FLOAT, I8, I16, I32, I64 = ir.FloatType(), ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64)
FLOATS, INTS, SHORTS = (ir.VectorType(element, LANES) for element in (FLOAT, I32, I16))


class Vectors:
    """An IR builder with vector operations. Addresses are plain 64-bit integers."""

    def __init__(self, context: Any, builder: Any) -> None:
        self.b = builder
        triple, _, features = context.codegen().magic_tuple()
        self._converts_half = triple.startswith(("aarch64", "arm64")) or "+f16c" in features.split(",")

    def at(self, address: Value, index: Value | int, stride_bytes: Value | int = 1) -> Value:
        """address + index * stride_bytes"""
        index, stride_bytes = (I64(n) if isinstance(n, int) else n for n in (index, stride_bytes))
        return self.b.add(address, self.b.mul(index, stride_bytes))

    def load(self, address: Value, kind: Any = FLOATS) -> Value:
        return self.b.load(self.b.inttoptr(address, kind.as_pointer()), align=1)

    def store(self, value: Value, address: Value) -> None:
        self.b.store(value, self.b.inttoptr(address, value.type.as_pointer()), align=1)

    def call(self, name: str, result: Any, *arguments: Value, fast: bool = False) -> Value:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.b.module, kind, name)
        return self.b.call(function, arguments, fastmath=("reassoc",) if fast else ())

    def prefetch(self, address: Value) -> None:
        self.call("llvm.prefetch.p0", ir.VoidType(), self.b.inttoptr(address, I8.as_pointer()), I32(0), I32(3), I32(1))

    def splat(self, scalar: Value) -> Value:
        kind = ir.VectorType(scalar.type, LANES)
        first = self.b.insert_element(kind(ir.Undefined), scalar, I32(0))
        return self.b.shuffle_vector(first, first, INTS(None))

    def multiply_add(self, a: Value, b: Value, c: Value) -> Value:
        return self.call(f"llvm.fmuladd.v{LANES}f32", FLOATS, a, b, c)

    def total(self, vector: Value) -> Value:
        return self.call(f"llvm.vector.reduce.fadd.v{LANES}f32", FLOAT, FLOAT(-0.0), vector, fast=True)

    def variable(self, value: Value) -> Value:
        """A slot that LLVM will keep in a register."""
        return cgutils.alloca_once_value(self.b, value)

    def accumulate(self, variable: Value, a: Value, b: Value) -> None:
        self.b.store(self.multiply_add(a, b, self.b.load(variable)), variable)

    @contextmanager
    def loop(self, stop: Value, step: int = 1) -> Iterator[Value]:
        with cgutils.for_range_slice(self.b, I64(0), stop, I64(step)) as (index, _):
            yield index

    def weights(self, format: Format, row: Value, column: Value) -> Value:
        """LANES weights of the row at address `row`, from `column` on, as float32."""
        b = self.b
        address = self.at(row, column, format.item_bytes)
        if format == F32:
            return self.load(address)
        if format == BF16:
            return b.bitcast(b.shl(b.zext(self.load(address, SHORTS), INTS), INTS(16)), FLOATS)
        if self._converts_half:
            return b.fpext(self.load(address, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
        return self._widen_half(b.zext(self.load(address, SHORTS), INTS))

    def _widen_half(self, bits: Value) -> Value:
        """float16 to float32 in integer arithmetic. Without it LLVM would call a library that numba does not link."""
        b = self.b
        magnitude = b.and_(bits, INTS(0x7FFF))
        special = b.icmp_unsigned(">=", magnitude, INTS(0x7C00))  # infinity and NaN
        normal = b.add(b.shl(magnitude, INTS(13)), b.select(special, INTS(224 << 23), INTS(112 << 23)))
        subnormal = b.bitcast(b.fmul(b.sitofp(magnitude, FLOATS), FLOATS(2.0**-24)), INTS)
        result = b.select(b.icmp_unsigned("<", magnitude, INTS(0x400)), subnormal, normal)
        return b.bitcast(b.or_(result, b.shl(b.and_(bits, INTS(0x8000)), INTS(16))), FLOATS)


def inline(emit: Callable[..., None], *constants: Any) -> Any:
    """Make `emit(vectors, format, *constants, *integers)` callable from a kernel, as `f(format_name, (integer, ...))`.

    The format goes by name because numba keys its cache on a kernel's pickled closure, which must be plain data.
    """

    def typer(typing_context: Any, name: Any, integers: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Value:
            format = next(format for format in WEIGHT_FORMATS if format.name == name.literal_value)
            emit(Vectors(context, builder), format, *constants, *cgutils.unpack_tuple(builder, arguments[1]))
            return context.get_dummy_value()

        return types.void(name, types.UniTuple(types.int64, len(integers))), generate

    return intrinsic(prefer_literal=True)(typer)
