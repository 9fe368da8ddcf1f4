"""A stock transformers model without weights, built from a checkpoint's config, or a refusal that names the family."""

import copy
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from potluck.checkpoint.packed import check_scheme
from potluck.checkpoint.safetensors import read_json
from potluck.errors import RemoteCodeError, UnsupportedError, UsageError, first_line
from potluck.formats import BF16, F32, FLOAT_FORMATS
from potluck.model.attention_hooks import IMPLEMENTATION

_STATELESS = ("full_attention", "sliding_attention", "attention", "moe", "mlp")
_RECURRENT = ("linear_attention", "mamba", "conv")
_WRAPPERS = ("gemma3", "mistral3", "qwen3_5", "qwen3_5_moe")  # whose text model is all that text goes through
_CAUSAL_NAMES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


def read_config(folder: Path, name: str, trust_remote_code: bool) -> Any:
    settings = read_json(folder / "config.json")
    family = str(settings.get("model_type", "unnamed"))
    check_scheme(settings, name)
    own_code = "AutoModelForCausalLM" in (settings.get("auto_map") or ())
    if family not in transformers.CONFIG_MAPPING and not (own_code and trust_remote_code):
        if own_code:
            raise RemoteCodeError(f"{name} runs its own code. If you trust its authors, pass --trust-remote-code.")
        raise UnsupportedError(
            f"transformers {transformers.__version__} does not know {name}'s family, {family}. Try a newer one."
        )
    try:
        if own_code and trust_remote_code:
            return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise UsageError(f"cannot use the config.json of {name}: {first_line(error)}.") from error
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(_unwrapped(config)), None)
    saved_as = config.architectures[0] if config.architectures else None
    if (
        causal is None
        or config.is_encoder_decoder
        or (saved_as and saved_as != causal.__name__ and not saved_as.endswith(_CAUSAL_NAMES))
    ):
        raise UnsupportedError(
            f"{name} is a {saved_as or family}, not a causal language model. potluck runs models that continue text."
        )
    return config


class MetaModel:
    """`model` has its parameters on the meta device, and real buffers."""

    def __init__(self, config: Any, trust_remote_code: bool = False) -> None:
        self.wrapper: str | None = config.model_type if config.model_type in _WRAPPERS else None
        config = _unwrapped(config)
        self.family: str = config.model_type
        stated = str(config.dtype).removeprefix("torch.") if config.dtype else F32.name
        self.stated_format = next((format for format in FLOAT_FORMATS if format.name == stated), BF16)
        try:
            self.model = _build(config, trust_remote_code)
        except Exception as error:
            raise self.refusal(f"building it without weights failed ({first_line(error)})") from error
        self.config = self.model.config.get_text_config(decoder=True)
        self.parameters = sum(parameter.numel() for parameter in self.model.parameters())
        self.layers_name, self.layers = self._find_layers()
        kinds = getattr(self.config, "layer_types", None) or ["full_attention"] * len(self.layers)
        if unknown := set(kinds) - {*_STATELESS, *_RECURRENT}:
            raise self.refusal(f"it has layers of the kind {min(unknown)}")
        self.recurrent = [kind in _RECURRENT for kind in kinds]
        if not all(self.recurrent) and not self.model._can_set_attn_implementation():
            raise self.refusal("it does not use transformers' attention interface")

    def refusal(self, reason: str) -> UnsupportedError:
        return UnsupportedError(f"potluck cannot run the {self.family} family: {reason}.")

    @property
    def context(self) -> int | None:
        """The most tokens in a sequence, if the model has a limit."""
        context = getattr(self.config, "max_position_embeddings", None) or None
        rope = getattr(self.config, "rope_parameters", None) or {}
        if context and rope.get("rope_type") == "yarn" and rope.get("factor"):
            return max(context, int(rope["factor"] * rope.get("original_max_position_embeddings", context)))
        return context if context and context > 0 else None

    @property
    def rope_switch(self) -> int | None:
        """A text longer than this has other rotary frequencies at every position (longrope)."""
        rope = getattr(self.config, "rope_parameters", None) or {}
        switches = rope.get("rope_type") == "longrope" and rope["short_factor"] != rope["long_factor"]
        return rope["original_max_position_embeddings"] if switches else None

    def stays_float32(self, name: str, dtype: torch.dtype) -> bool:
        """Whether transformers keeps this parameter in float32 when the rest is in `dtype`."""
        marks = [*(self.model._keep_in_fp32_modules_strict or ())]
        if dtype == torch.float16:
            marks += self.model._keep_in_fp32_modules or ()
        return any(mark in name for mark in marks)

    def stock_name(self, name: str) -> str:
        """A module's or a parameter's, in the model that transformers opens from the checkpoint, wrapper and all."""
        stays_wrapped = self.wrapper in ("gemma3", "mistral3") and name.startswith("model.")
        return f"model.language_model.{name.removeprefix('model.')}" if stays_wrapped else name

    def layer_of(self, name: str) -> int | None:
        """The layer that a parameter or a module is in."""
        prefix = f"{self.layers_name}."
        return int(name.removeprefix(prefix).partition(".")[0]) if name.startswith(prefix) else None

    def new_cache(self) -> Any:
        """transformers' own cache, which holds one sequence's recurrent state."""
        return transformers.DynamicCache(config=self.config)

    def _find_layers(self) -> tuple[str, list[Any]]:
        count = getattr(self.config, "num_hidden_layers", None)
        lists = [(name, module) for name, module in self.model.named_modules() if isinstance(module, nn.ModuleList)]
        found = [(name, list(module)) for name, module in lists if len(module) == count]
        if not found or not count:
            raise self.refusal("its layers are not one list")
        return max(found, key=lambda item: sum(weight.numel() for layer in item[1] for weight in layer.parameters()))


def _unwrapped(config: Any) -> Any:
    """A copy of the text model's config. The head is the wrapper's, which says whether it is tied."""
    if config.model_type not in _WRAPPERS:
        return copy.deepcopy(config)
    text = copy.deepcopy(config.text_config)
    text.tie_word_embeddings, text.dtype = config.tie_word_embeddings, config.dtype or text.dtype
    text.eos_token_id = getattr(config, "eos_token_id", None) or text.eos_token_id
    return text


def _build(config: Any, trust_remote_code: bool) -> Any:
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, attn_implementation=IMPLEMENTATION, trust_remote_code=trust_remote_code
        )
    # As from_pretrained does: give buffers memory, then let the family's initialiser fill them.
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            module._buffers[name] = torch.zeros_like(buffer, device="cpu")
    for parameter in model.parameters():
        parameter._is_hf_initialized = True  # drawing random numbers is slow even on the meta device
    model.initialize_weights()
    return model.eval().requires_grad_(False)
