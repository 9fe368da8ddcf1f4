"""The formats that tensors are stored in."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Format:
    name: str  # as torch names the dtype
    item_bytes: int

    def size_bytes(self, values: int) -> int:
        return values * self.item_bytes


F32 = Format("float32", 4)
F16 = Format("float16", 2)
BF16 = Format("bfloat16", 2)
WEIGHT_FORMATS = (F32, F16, BF16)
