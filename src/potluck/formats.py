"""The formats that tensors are stored in."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Format:
    name: str  # as torch names the dtype, or ggml the layout
    block_bytes: int
    block: int = 1  # values that are stored together

    @property
    def quantised(self) -> bool:
        return self.block > 1

    @property
    def alignment(self) -> int:
        return 2 if self.quantised else self.block_bytes

    def size_bytes(self, values: int) -> int:
        return values // self.block * self.block_bytes


F32 = Format("float32", 4)
F16 = Format("float16", 2)
BF16 = Format("bfloat16", 2)
# A block starts with a float16 scale. Then come 32 signed bytes, or 16 bytes whose low halves are the first 16 values
# and whose high halves are the rest, each stored plus 8.
Q8_0 = Format("q8_0", 34, 32)
Q4_0 = Format("q4_0", 18, 32)
WEIGHT_FORMATS = (F32, F16, BF16, Q8_0, Q4_0)
QUANT_FORMATS = {"int8": Q8_0, "int4": Q4_0}
