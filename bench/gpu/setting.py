"""The sizes and budgets of a run on a card, and those of its rehearsal on the CPU."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path

from bench.shapes import LLAMA_8B, QWEN_30B, SMALL_LLAMA, SMALL_QWEN, Shape
from potluck.units import GIB, MIB


@dataclass(frozen=True)
class Row:
    """A way to run a model."""

    shape: Shape
    is_gguf: bool  # Q4_K_M, and else bf16
    vram_bytes: int | None = None
    ram_bytes: int | None = None
    tokens: int = 128  # that are timed, after as many that are not
    cut_vram_bytes: int | None = None  # leaves a part of the cut model off the card

    def path(self, folder: Path) -> Path:
        return folder / (f"{self.shape.name}-Q4_K_M.gguf" if self.is_gguf else f"{self.shape.name}-bf16")

    def cut(self) -> "Row":
        """Few enough layers and tokens for stock transformers to hold it in float32."""
        shape = replace(self.shape, layers=2, vocabulary=min(self.shape.vocabulary, 8192))
        return replace(self, shape=shape, vram_bytes=self.cut_vram_bytes)


@dataclass(frozen=True)
class Setting:
    folder: Path  # for the checkpoints
    is_rehearsal: bool

    @property
    def device(self) -> str:
        return "cpu" if self.is_rehearsal else "cuda:0"

    @property
    def batch(self) -> tuple[int, int]:
        """The examples in a training step, and the tokens in each."""
        return (2, 32) if self.is_rehearsal else (4, 512)

    @functools.cached_property
    def rows(self) -> dict[str, Row]:
        dense, mixture = (SMALL_LLAMA, SMALL_QWEN) if self.is_rehearsal else (LLAMA_8B, QWEN_30B)
        rows = {
            "q4": Row(dense, True),
            "bf16": Row(dense, False),
            "streamed": Row(dense, False, 6 * GIB, tokens=8, cut_vram_bytes=1200 * MIB),
            "split": Row(mixture, True, 11 * GIB, 24 * GIB, cut_vram_bytes=1200 * MIB),
            "lora": Row(dense, False, 6 * GIB),
        }
        if self.is_rehearsal:
            return {name: replace(row, ram_bytes=row.ram_bytes and GIB, tokens=8) for name, row in rows.items()}
        return rows

    def resources(self, row: Row) -> dict[str, object]:
        """As `potluck.load` and `potluck.train` take them."""
        return {"device": self.device, "vram": row.vram_bytes, "ram": row.ram_bytes}
