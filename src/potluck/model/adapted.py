"""Attaching a saved LoRA adapter to a meta model, with checks that it was made for that model."""

import re

from potluck.checkpoint.adapter import Adapter
from potluck.errors import UnsupportedError, UsageError
from potluck.model.lora import attach, is_linear
from potluck.model.meta_model import MetaModel
from potluck.model.weight_map import Source, renamer
from potluck.model.weights import floating_parts

_FACTOR = re.compile(r"(.+)\.lora_([AB])(?:\.default)?\.weight")
_VISION = re.compile(r"(^|\.)(vision_tower|visual|multi_modal_projector)\.")
_WRAPPERS = re.compile(r"\.(base_layer|modules_to_save(\.default)?)(?=\.)")


def fit_adapter(meta: MetaModel, adapter: Adapter, model_name: str) -> dict[str, Source]:
    """Attach the factors. Return their sources, and those of the parameters that the adapter replaces whole."""
    rename = renamer(meta)
    modules = dict(meta.model.named_modules())
    sources, layers = {}, set()

    def misfit(reason: str) -> UsageError:
        made_for = f" It was made for {adapter.base_name}." if adapter.base_name else ""
        return UsageError(f"the adapter in {adapter.folder} does not fit {model_name}: {reason}.{made_for}")

    for saved, tensor in adapter.tensors.items():
        if meta.wrapper and _VISION.search(saved):
            continue
        if "lora_embedding" in saved or (".experts." in saved and ".lora_" in saved):
            raise UnsupportedError(
                f"the adapter in {adapter.folder} changes an embedding or experts ({saved}), and potluck adapts "
                "linear layers only. Merge it with peft instead."
            )
        if match := _FACTOR.fullmatch(saved):
            prefix = rename(f"{match[1]}.weight")[0].removesuffix(".weight")
            if prefix not in modules or not is_linear(modules[prefix]):
                raise misfit(f"the model has no linear layer named {prefix}")
            if match[2] == "A" and len(tensor.shape) == 2 and tensor.shape[0]:
                attach(modules[prefix], tensor.shape[0], adapter.scale(match[1], tensor.shape[0]))
            name = f"{prefix}.lora.{match[2]}"
            layers.add(prefix)
        else:
            name = rename(_WRAPPERS.sub("", saved))[0]
        sources[name] = Source.of(tensor)
        floating_parts(sources[name])
    if not layers:
        raise UsageError(f"the adapter in {adapter.folder} holds no LoRA weights.")
    if halves := [prefix for prefix in layers for one in "AB" if f"{prefix}.lora.{one}" not in sources]:
        raise UsageError(f"the adapter in {adapter.folder} is incomplete: it has one factor for {min(halves)}.")
    wanted = meta.model.state_dict()
    for name, source in sources.items():
        if name not in wanted:
            raise misfit(f"the model has no {name}")
        if source.shape != tuple(wanted[name].shape):
            raise misfit(f"its {name} has the shape {list(source.shape)}, not {list(wanted[name].shape)}")
    return sources
