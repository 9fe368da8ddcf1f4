"""Choosing where drafts come from, and checking that a draft model suits its target."""

import warnings
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub

from potluck.errors import BudgetError, PotluckError, UsageError
from potluck.loading.files import ModelFiles
from potluck.planner import budget
from potluck.planner.shape import ModelShape
from potluck.progress import Progress
from potluck.units import MIB, format_size, round_up

DRAFT_QUANT, STAND_IN_QUANT = "int8", "int4"
LEAST_NEW_TOKENS = 8  # for a draft to be worth its loading
_SHARE_OF_ROOM = 0.8  # the most that a draft chosen automatically may take
_SIZE_RATIO = 4  # a sibling must be this many times smaller


@dataclass(frozen=True)
class _Sibling:
    name: str
    parameters: float
    families: tuple[str, ...]
    vocabularies: tuple[int, ...]


_SIBLINGS = (
    _Sibling("HuggingFaceTB/SmolLM2-135M-Instruct", 135e6, ("llama",), (49152,)),
    _Sibling("meta-llama/Llama-3.2-1B-Instruct", 1.2e9, ("llama",), (128256,)),
    _Sibling("Qwen/Qwen2.5-0.5B-Instruct", 0.5e9, ("qwen2",), (151936, 152064)),
    _Sibling("Qwen/Qwen3-0.6B", 0.6e9, ("qwen3", "qwen3_moe"), (151936,)),
    _Sibling("google/gemma-3-270m-it", 270e6, ("gemma3_text",), (262144, 262208)),
    _Sibling("distilbert/distilgpt2", 82e6, ("gpt2",), (50257,)),
)


def resident_bytes(shape: ModelShape) -> int:
    """What a draft takes. It is always resident: one that was paged would be no faster than its target."""
    working_bytes = budget.pass_bytes(shape, budget.least_tile_bytes(shape), budget.LEAST_PASS_TOKENS)
    return int(shape.paged_bytes * 1.02) + shape.fixed_bytes + working_bytes + budget.logits_bytes(shape, 1)


def open_draft(name: str, target: ModelFiles, trust_remote_code: bool, progress: Progress) -> ModelFiles:
    draft = ModelFiles(name, trust_remote_code, progress)
    if difference := target.prompter.differs_from(draft.prompter):
        raise UsageError(
            f"{name} cannot draft for {target.name}, as their vocabularies differ: {difference}. "
            "Use a small model of the same family, or --draft auto."
        )
    del draft.prompter  # tens of MB, and the target's does the work
    draft.compile(DRAFT_QUANT)
    return draft


def check_fit(draft: ModelFiles, spare_bytes: int, ram_bytes: int) -> None:
    size_bytes = resident_bytes(draft.shape(DRAFT_QUANT))
    if size_bytes > spare_bytes:
        needed = round_up(ram_bytes + size_bytes - spare_bytes + budget.NOISE_BYTES, MIB)
        raise BudgetError(
            f"the draft {draft.name} must stay in RAM, where it takes {format_size(size_bytes)}, and that does not fit "
            f"in {format_size(ram_bytes)}. Raise --ram to {format_size(needed)}, or use --draft auto.",
            needed,
        )


def stand_ins_fit(target: ModelFiles, spare_bytes: int) -> bool:
    return resident_bytes(target.shape(STAND_IN_QUANT)) <= _SHARE_OF_ROOM * spare_bytes


def find_sibling(target: ModelFiles, shape: ModelShape, spare_bytes: int, progress: Progress) -> ModelFiles | None:
    """The family's small model, if it is downloaded and fits. If it is not downloaded, say that it would help."""
    for sibling in _SIBLINGS:
        related = target.skeleton.family in sibling.families and shape.vocabulary in sibling.vocabularies
        small = sibling.parameters * _SIZE_RATIO < shape.paged_bytes / shape.weight_bytes
        if not (related and small and sibling.parameters * 1.2 < _SHARE_OF_ROOM * spare_bytes):
            continue
        weights = huggingface_hub.try_to_load_from_cache(sibling.name, "model.safetensors")
        if not isinstance(weights, str):
            warnings.warn(
                f"a draft model could make this several times faster: try --draft {sibling.name}", stacklevel=2
            )
            return None
        try:
            draft = open_draft(str(Path(weights).parent), target, False, progress)
        except PotluckError:
            return None
        draft.name = sibling.name
        return draft if resident_bytes(draft.shape(DRAFT_QUANT)) <= _SHARE_OF_ROOM * spare_bytes else None
    return None
