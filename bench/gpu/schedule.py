"""The parts of a run, their order, and how they share its time."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

TOTAL_S = 465
_RESERVED = 0.4  # of a later part's limit, which earlier parts that hang cannot take from it


@dataclass(frozen=True)
class Part:
    kind: str
    row: str
    limit_s: float
    needs: tuple[str, ...] = ()
    threads: int = 2  # while it runs beside others


TOGETHER = {  # which time nothing
    "write-bf16": Part("quantise", "lora", 170, threads=4),
    "write-q4": Part("write", "q4", 170),
    "write-split": Part("write", "split", 170),
    "tests": Part("tests", "", 170, threads=1),
    "doctor": Part("doctor", "", 170),
    **{f"logits-{row}": Part("logits", row, 170) for row in ("q4", "bf16", "streamed", "split")},
}
IN_TURN = {
    "rates": Part("rates", "q4", 30),
    "q4": Part("decode", "q4", 70, ("write-q4", "rates")),
    "split": Part("decode", "split", 90, ("write-split", "rates")),
    "bf16": Part("decode", "bf16", 60, ("write-bf16", "rates")),
    "streamed": Part("decode", "streamed", 60, ("write-bf16", "rates")),
    "lora": Part("train", "lora", 100, ("write-bf16", "rates")),
    "peft": Part("peft", "lora", 50, ("write-bf16",)),
    "accelerate": Part("accelerate", "streamed", 60, ("write-bf16",)),
}
PARTS = TOGETHER | IN_TURN


def with_needs(names: Collection[str]) -> list[str]:
    """In the order in which they start."""
    needed = {need for name in names for need in PARTS[name].needs}
    return [name for name in PARTS if name in names or name in needed]


def limit_s(name: str, names: Sequence[str], left_s: float) -> float:
    """A part's own limit, less what it takes to leave each later one a chance."""
    later = [other for other in names[names.index(name) + 1 :] if other in IN_TURN]
    return min(PARTS[name].limit_s, left_s - _RESERVED * sum(PARTS[other].limit_s for other in later))
