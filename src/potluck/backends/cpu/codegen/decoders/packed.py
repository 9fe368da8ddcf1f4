"""Decoders for the blocks that AWQ, GPTQ, compressed-tensors, NVFP4 and MLX checkpoints are read into."""

from collections.abc import Sequence

from potluck import formats
from potluck.backends.cpu.codegen.decoders.base import Decoder, Index, Part
from potluck.backends.cpu.codegen.vectors import FLOAT, I8, Value
from potluck.backends.cpu.target import BLOCK, HALF
from potluck.formats import AFFINE_FORMATS, HEAD_BYTES, TABLES, Format


class Neighbours(Decoder):
    """Nibbles in the order of their weights, after a head that starts with a float32."""

    def levels(self, parts: Sequence[Part], half: int) -> Value:
        packed = self.load(parts, HEAD_BYTES, lambda part: self.place(part, HALF))
        count, both = packed.type.count, self.v.join([self.nibbles(packed, 0), self.nibbles(packed, 1)])
        own = (
            first + (HALF * half + at) // 2 + at % 2 * count for first in range(0, count, HALF) for at in range(HALF)
        )
        return self.v.pick(both, own)

    def scale(self, part: Part, half: int) -> Value:
        return self.v.load(part.block, FLOAT)

    def place(self, part: Part, part_bytes: int) -> Index:
        return self.bits_of(part, 0, 2, part_bytes)


class Affine4(Neighbours):
    has_minimum = True

    def minimum(self, part: Part, half: int) -> Value:
        return self.b.fneg(self.v.load(self.v.at(part.block, 4), FLOAT))


class Affine8(Affine4):
    lowest, highest = -128, 127

    def levels(self, parts: Sequence[Part], half: int) -> Value:
        return self.load(parts, HEAD_BYTES + HALF * half, lambda part: self.place(part, BLOCK))


class Nvfp4(Neighbours):
    """Its values are doubled to make them whole, and its scales are halved."""

    highest, centre, group = 24, 12, HALF

    def levels(self, parts: Sequence[Part], half: int) -> Value:
        table = [int(2 * value) + self.centre for value in TABLES[formats.NVFP4_PAIRS]]
        return self.v.look_up_bytes(table, super().levels(parts, half))

    def scale(self, part: Part, half: int) -> Value:
        v = self.v
        table = v.table("halved e4m3", lambda: [value / 2 for value in formats.E4M3], "float32")
        code = v.index(v.at(v.at(part.block, 4 + half), self.place(part, 2)), I8)
        return self.b.fmul(v.load(v.at(table, code, 4), FLOAT), super().scale(part, half))


DECODERS: dict[Format, type[Decoder]] = {
    **dict.fromkeys(AFFINE_FORMATS[4], Affine4),
    **dict.fromkeys(AFFINE_FORMATS[8], Affine8),
    formats.NVFP4_PAIRS: Nvfp4,
}
