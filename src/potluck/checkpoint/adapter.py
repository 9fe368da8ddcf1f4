"""A LoRA adapter's folder, as peft writes it."""

import math
import os
import re
from pathlib import Path
from typing import Any

from potluck.checkpoint.safetensors import index_file, read_json
from potluck.errors import UnsupportedError, UsageError

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
RECORD_FILE = "potluck.json"  # in whatever potluck has trained
PREFIX = "base_model.model."
# Settings that are followed, or that do not change what a trained adapter computes. Any other that is set is refused.
_UNDERSTOOD = (
    "alpha_pattern auto_mapping base_model_name_or_path bias enable_lora ensure_weight_tying eva_config "
    "exclude_modules fan_in_fan_out inference_mode init_lora_weights layers_pattern layers_to_transform lora_alpha "
    "lora_dropout megatron_core merge_weights modules_to_save peft_type peft_version qalora_group_size r rank_pattern "
    "revision runtime_config target_modules task_type use_rslora"
)
_KEEPING_THE_BASE = (None, True, False, "gaussian", "eva", "orthogonal")  # other initialisations change its weights


class Adapter:
    def __init__(self, name: str) -> None:
        self.folder = folder = Path(os.path.expanduser(name))
        if not (folder / CONFIG_FILE).is_file():
            if (folder / "config.json").is_file():
                raise UsageError(f"{name} is a whole model, not an adapter. Give it as MODEL.")
            if (folder / RECORD_FILE).is_file():
                raise UsageError(f"the training in {name} has not finished. Run its command again to go on.")
            raise UsageError(f"{name} is not an adapter's folder: it has no {CONFIG_FILE}.")
        self._settings = settings = read_json(folder / CONFIG_FILE)
        odd = [key for key, value in settings.items() if value and key not in _UNDERSTOOD.split()]
        if (start := settings.get("init_lora_weights")) not in _KEEPING_THE_BASE:
            odd.append(f"init_lora_weights={start}")
        if (kind := settings.get("peft_type")) != "LORA" or odd:
            feature = odd[0] if kind == "LORA" else kind
            raise UnsupportedError(f"{name} uses {feature}, and potluck reads plain LoRA. Merge it with peft instead.")
        if not (folder / WEIGHTS_FILE).exists() and (folder / "adapter_model.bin").exists():
            raise UnsupportedError(f"{name} holds a pickle, adapter_model.bin. Save it again with a recent peft.")
        self.tensors = {one.name.removeprefix(PREFIX): one for one in index_file(folder / WEIGHTS_FILE)}
        self.base_name = str(settings.get("base_model_name_or_path") or "")
        record = read_json(folder / RECORD_FILE) if (folder / RECORD_FILE).exists() else {}
        self.base_fingerprint: str | None = record.get("fingerprint")
        self.base_is_rounded = bool(record.get("base_is_rounded"))

    def scale(self, module: str, rank: int) -> float:
        try:
            patterns: dict[str, Any] = self._settings.get("alpha_pattern") or {}
            matching = (alpha for key, alpha in patterns.items() if re.match(rf"(.*\.)?({key})$", module))
            alpha = float(next(matching, self._settings.get("lora_alpha", 8)))
        except (AttributeError, TypeError, ValueError, re.error) as error:
            raise UsageError(f"{self.folder / CONFIG_FILE} has an alpha that cannot be used: {error}.") from error
        return alpha / (math.sqrt(rank) if self._settings.get("use_rslora") else rank)
