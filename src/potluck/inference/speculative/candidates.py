"""Choosing where drafts come from, and checking that a draft model suits its target."""

import warnings
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub

from potluck.errors import BudgetError, PotluckError, UsageError
from potluck.formats import QUANT_FORMATS
from potluck.model.files import ModelFiles
from potluck.planner import budget
from potluck.planner.model_info import LayerInfo, ModelInfo
from potluck.progress import Progress
from potluck.units import MIB, format_size, round_up

DRAFT_QUANT, SELF_DRAFT_QUANT = "int8", "int4"
LEAST_NEW_TOKENS = 8  # for a draft to be worth its loading
_SHARE_OF_ROOM = 0.8  # the most that a draft chosen automatically may take
_SIZE_RATIO = 4  # a sibling must be this many times smaller


@dataclass(frozen=True)
class Sibling:
    name: str
    parameters: float
    layers: int
    families: tuple[str, ...]
    vocabularies: tuple[int, ...]

    def folder(self) -> Path | None:
        weights = huggingface_hub.try_to_load_from_cache(self.name, "model.safetensors")
        return Path(weights).parent if isinstance(weights, str) else None

    def info(self) -> ModelInfo:
        """Near enough for a forecast, without its config."""
        weight_bytes = QUANT_FORMATS[DRAFT_QUANT].value_bytes
        size_bytes = int(self.parameters * weight_bytes / self.layers)
        layers = (LayerInfo(size_bytes, size_bytes, 0),) * self.layers
        return ModelInfo(layers, LayerInfo(0, 0, 0), weight_bytes, 0, 0, 0, self.vocabularies[0], fused=True)


_SIBLINGS = (
    Sibling("HuggingFaceTB/SmolLM2-135M-Instruct", 135e6, 30, ("llama",), (49152,)),
    Sibling("meta-llama/Llama-3.2-1B-Instruct", 1.2e9, 16, ("llama",), (128256,)),
    Sibling("Qwen/Qwen2.5-0.5B-Instruct", 0.5e9, 24, ("qwen2",), (151936, 152064)),
    Sibling("Qwen/Qwen3-0.6B", 0.6e9, 28, ("qwen3", "qwen3_moe"), (151936,)),
    Sibling("google/gemma-3-270m-it", 270e6, 18, ("gemma3_text",), (262144, 262208)),
    Sibling("distilbert/distilgpt2", 82e6, 6, ("gpt2",), (50257,)),
)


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
    size_bytes = budget.draft_bytes(draft.info(DRAFT_QUANT))
    if size_bytes > spare_bytes:
        needed = round_up(ram_bytes + size_bytes - spare_bytes + budget.NOISE_BYTES, MIB)
        raise BudgetError(
            f"the draft {draft.name} must stay in RAM, where it takes {format_size(size_bytes)}, and that does not fit "
            f"in {format_size(ram_bytes)}. Raise --ram to {format_size(needed)}, or use --draft auto.",
            needed,
        )


def takes_self_draft(target: ModelFiles, quant: str | None, accelerated: bool, spare_bytes: int) -> bool:
    if quant == SELF_DRAFT_QUANT or accelerated or not target.layers:
        return False
    return budget.draft_bytes(target.info(SELF_DRAFT_QUANT)) <= _SHARE_OF_ROOM * spare_bytes


def sibling_of(target: ModelFiles, spare_bytes: int) -> Sibling | None:
    """The family's small model, if it would fit."""
    for sibling in _SIBLINGS:
        related = target.meta.family in sibling.families and target.meta.config.vocab_size in sibling.vocabularies
        small = sibling.parameters * _SIZE_RATIO < target.parameters
        if related and small and sibling.parameters * 1.2 < _SHARE_OF_ROOM * spare_bytes:
            return sibling
    return None


def find_sibling(target: ModelFiles, spare_bytes: int, progress: Progress) -> ModelFiles | None:
    """The family's small model, if it is downloaded and fits. If it is not downloaded, say that it would help."""
    if not (sibling := sibling_of(target, spare_bytes)):
        return None
    if not (folder := sibling.folder()):
        warnings.warn(f"a draft model could make this several times faster: try --draft {sibling.name}", stacklevel=2)
        return None
    try:
        draft = open_draft(str(folder), target, False, progress)
    except PotluckError:
        return None
    draft.name = sibling.name
    return draft if budget.draft_bytes(draft.info(DRAFT_QUANT)) <= _SHARE_OF_ROOM * spare_bytes else None
