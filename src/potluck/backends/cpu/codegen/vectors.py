"""Writing vector code in LLVM's IR, for numba intrinsics.

The vectors are LLVM's generic ones, so the same code becomes AVX-512, AVX2, SSE2 or NEON instructions.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from potluck.backends.cpu.target import FEATURES, LANES, UNREPORTED_FEATURES, has_feature

Value = Any  # an llvmlite value
Grid = list[list[Value]]  # a value for each row of weights and each token, or vector of tokens
_HALVES = "potluck.halves"
FLOAT = ir.FloatType()
I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
FLOATS, INTS = ir.VectorType(FLOAT, LANES), ir.VectorType(I32, LANES)


class Vectors:
    """An IR builder with vector operations. Addresses are plain 64-bit integers."""

    def __init__(self, builder: Any, lanes: int) -> None:
        self.b, self.lanes = builder, lanes
        self.floats, self.ints = self.vector(FLOAT), self.vector(I32)

    def vector(self, element: Any) -> Any:
        return ir.VectorType(element, self.lanes)

    def at(self, address: Value, index: Value | int, stride_bytes: Value | int = 1) -> Value:
        """address + index * stride_bytes"""
        index, stride_bytes = (I64(n) if isinstance(n, int) else n for n in (index, stride_bytes))
        return self.b.add(address, self.b.mul(index, stride_bytes))

    def opaque(self, value: Value) -> Value:
        """The same integer, with its origin hidden: LLVM can neither unroll on it nor fold it into an address."""
        return self.b.asm(ir.FunctionType(I64, [I64]), "", "=r,0", [value], side_effect=False)

    def load(self, address: Value, kind: Any = None) -> Value:
        return self.b.load(self.b.inttoptr(address, (kind or self.floats).as_pointer()), align=1)

    def store(self, value: Value, address: Value) -> None:
        self.b.store(value, self.b.inttoptr(address, value.type.as_pointer()), align=1)

    def call(self, name: str, result: Any, *arguments: Value, fast: bool = False) -> Value:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.b.module, kind, name)
        return self.b.call(function, arguments, fastmath=("reassoc",) if fast else ())

    def call_neon(self, name: str, *arguments: Value) -> Value:
        """Call an ARM intrinsic that gives four int32, on each 128 bits of its arguments."""
        if UNREPORTED_FEATURES:  # numba does not know of them, and llvmlite's own `add` refuses such an attribute
            features = ",".join(filter(None, FEATURES + UNREPORTED_FEATURES))
            set.add(self.b.function.attributes, f'"target-features"="{features}"')
        count = self.lanes // 4
        registers = zip(*(self._split(argument, count) for argument in arguments), strict=True)
        return self.join([self.call(f"llvm.aarch64.neon.{name}", ir.VectorType(I32, 4), *own) for own in registers])

    def _split(self, vector: Value, count: int) -> list[Value]:
        size = vector.type.count // count
        return [self.pick(vector, range(first, first + size)) for first in range(0, vector.type.count, size)]

    def prefetch(self, address: Value, near: bool = True) -> None:
        """Prefetch into L1, or without `near` into L2."""
        pointer = self.b.inttoptr(address, I8.as_pointer())
        self.call("llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3 if near else 2), I32(1))

    def splat(self, scalar: Value) -> Value:
        kind = self.vector(scalar.type)
        first = self.b.insert_element(kind(ir.Undefined), scalar, I32(0))
        return self.b.shuffle_vector(first, first, self.ints(None))

    def pick(self, vector: Value, lanes: Iterable[int]) -> Value:
        order = list(lanes)
        return self.b.shuffle_vector(vector, vector, ir.VectorType(I32, len(order))(order))

    def join(self, parts: list[Value]) -> Value:
        """Vectors of one type end to end. Their number is a power of two."""
        while len(parts) > 1:
            order = list(range(2 * parts[0].type.count))
            mask = ir.VectorType(I32, len(order))(order)
            parts = [self.b.shuffle_vector(*parts[index : index + 2], mask) for index in range(0, len(parts), 2)]
        return parts[0]

    def multiply_add(self, a: Value, b: Value, c: Value) -> Value:
        return self.call(f"llvm.fmuladd.v{self.lanes}f32", self.floats, a, b, c)

    def total(self, vector: Value) -> Value:
        return self.call(f"llvm.vector.reduce.fadd.v{self.lanes}f32", FLOAT, FLOAT(-0.0), vector, fast=True)

    def variable(self, value: Value) -> Value:
        """A slot that LLVM will keep in a register."""
        return cgutils.alloca_once_value(self.b, value)

    def accumulate(self, variable: Value, a: Value, b: Value) -> None:
        self.b.store(self.multiply_add(a, b, self.b.load(variable)), variable)

    @contextmanager
    def loop(self, stop: Value, step: int = 1) -> Iterator[Value]:
        with cgutils.for_range_slice(self.b, I64(0), stop, I64(step)) as (index, _):
            yield index

    def maximum(self, a: Value, b: Value) -> Value:
        return self.b.select(self.b.fcmp_ordered(">", a, b), a, b)

    def exp(self, x: Value) -> Value:
        """exp(x) to about one ulp, as 2**n * exp(rest). Arguments are clamped to 87 either way."""
        b = self.b
        x = b.fneg(self.maximum(self.floats(-87.0), b.fneg(self.maximum(self.floats(-87.0), x))))
        biased = self.multiply_add(x, self.floats(1 / math.log(2)), self.floats(128.5))  # so that truncation rounds
        n = b.sub(b.fptosi(biased, self.ints), self.ints(128))
        high = 0.693359375  # log(2) in few enough bits that n * high is exact
        for part in (high, math.log(2) - high):
            x = self.multiply_add(b.sitofp(n, self.floats), self.floats(-part), x)
        series = self.floats(1 / math.factorial(7))
        for power in reversed(range(7)):
            series = self.multiply_add(series, x, self.floats(1 / math.factorial(power)))
        return b.fmul(series, b.bitcast(b.shl(b.add(n, self.ints(127)), self.ints(23)), self.floats))

    def half(self, address: Value) -> Value:
        """Load a float16 as a float32. A lookup table spares the vector units, which are the bottleneck."""
        b = self.b
        if _HALVES not in b.module.globals:
            with np.errstate(invalid="ignore"):  # ARM reports the signalling NaNs
                values = bytearray(np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32).tobytes())
            cgutils.global_constant(b, _HALVES, cgutils.make_bytearray(values))
        table = b.ptrtoint(b.module.globals[_HALVES], I64)
        return self.load(self.at(table, b.zext(self.load(address, I16), I64), 4), FLOAT)

    def look_up(self, table: Sequence[float], places: Value) -> Value:
        """table[places], for a table of 16 values."""
        b = self.b
        if self.lanes == 16:
            return self.call("llvm.x86.avx512.permvar.sf.512", self.floats, self.floats(table), places)
        if has_feature("avx2"):
            halves = (self.call("llvm.x86.avx2.permps", FLOATS, FLOATS(table[at : at + 8]), places) for at in (0, 8))
            return b.select(b.icmp_unsigned("<", places, INTS(8)), *halves)
        values, whole = self.floats(ir.Undefined), ir.VectorType(FLOAT, 16)(table)
        for lane in map(I32, range(self.lanes)):
            values = b.insert_element(values, b.extract_element(whole, b.extract_element(places, lane)), lane)
        return values

    def from_half(self, bits: Value) -> Value:
        if any(map(has_feature, ("f16c", "aarch64", "arm64"))):
            return self.b.fpext(self.b.bitcast(bits, self.vector(ir.HalfType())), self.floats)
        # In integer arithmetic, or LLVM would call a library that numba does not link.
        b = self.b
        bits = b.zext(bits, self.ints)
        magnitude = b.and_(bits, self.ints(0x7FFF))
        special = b.icmp_unsigned(">=", magnitude, self.ints(0x7C00))  # infinity and NaN
        normal = b.add(b.shl(magnitude, self.ints(13)), b.select(special, self.ints(224 << 23), self.ints(112 << 23)))
        subnormal = b.bitcast(b.fmul(b.sitofp(magnitude, self.floats), self.floats(2.0**-24)), self.ints)
        result = b.select(b.icmp_unsigned("<", magnitude, self.ints(0x400)), subnormal, normal)
        return b.bitcast(b.or_(result, b.shl(b.and_(bits, self.ints(0x8000)), self.ints(16))), self.floats)
