"""How far a row's logits are from those of stock transformers in float32, beside stock bf16's, on a cut model."""

import functools
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers

from bench.gpu import models
from bench.gpu.meters import Figures
from bench.gpu.setting import Row, Setting
from bench.shapes import Shape, config_of, stored_tensors
from potluck import start
from potluck.checkpoint.tensors import StoredTensor
from potluck.model.forward_batch import ForwardBatch
from potluck.options import ModelSpec, Resources
from potluck.progress import Reporter

_PROMPT_TOKENS, _DECODED_TOKENS = 65, 31  # a prompt that ends just past a kernel's block


def compare(setting: Setting, whole: Row) -> Iterator[Figures]:
    row = whole.cut()
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(row.shape.vocabulary, (_PROMPT_TOKENS + _DECODED_TOKENS,), generator=generator)
    with tempfile.TemporaryDirectory(dir=setting.folder) as scratch:
        path = models.write(row, Path(scratch))
        truth = _stock_logits(path, row, tokens.to(setting.device), torch.float32)
        rounded = _stock_logits(path, row, tokens.to(setting.device), torch.bfloat16)
        yield {"stock_error": _error(rounded, truth)}
        torch.cuda.empty_cache()
        ours, placement = _our_logits(path, Resources.parse(threads=None, **setting.resources(row)), tokens.tolist())
    yield {"error": _error(ours, truth), "placement": placement}


def _error(logits: torch.Tensor, truth: torch.Tensor) -> dict[str, float]:
    """Each token's, as a share of its logits' norm. A mixture's worst token is one that chose another expert."""
    errors = (logits - truth).norm(dim=1) / truth.norm(dim=1)
    prompt, decoded = errors[:_PROMPT_TOKENS], errors[_PROMPT_TOKENS:]
    return {"prompt": float(prompt.median()), "decoding": float(decoded.median()), "worst": float(errors.max())}


def _our_logits(path: Path, resources: Resources, tokens: list[int]) -> tuple[torch.Tensor, dict[str, int]]:
    loaded = start.open_loader(ModelSpec(str(path), draft="none"), resources, Reporter()).load()
    with closing(loaded.resources):
        pipeline, parts = loaded.pipeline, []
        sequence = pipeline.new_sequence()
        for first, count in [(0, _PROMPT_TOKENS), *((first, 1) for first in range(_PROMPT_TOKENS, len(tokens)))]:
            batch = ForwardBatch.text(sequence, first, count)
            parts.append(pipeline.forward(tokens[first : first + count], batch, range(count)).to("cpu", copy=True))
    return torch.cat(parts), loaded.residency


def stock_model(path: Path, row: Row, device: torch.device, dtype: torch.dtype) -> transformers.PreTrainedModel:
    if not row.is_gguf:
        return transformers.AutoModelForCausalLM.from_pretrained(path, dtype=dtype).to(device)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config_of(row.shape), dtype=dtype)
    model.load_state_dict(_state_of(path, row.shape, tuple(model.state_dict())))
    return model.eval()


@torch.inference_mode()
def _stock_logits(path: Path, row: Row, tokens: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return stock_model(path, row, tokens.device, dtype)(tokens[None], use_cache=False).logits[0].float().cpu()


@functools.cache
def _state_of(path: Path, shape: Shape, names: tuple[str, ...]) -> dict[str, torch.Tensor]:
    """A GGUF file's weights under transformers' names, as the gguf package expands them."""
    stored = {tensor.name.removesuffix(".weight"): _expand(tensor) for tensor in stored_tensors(path)}
    known = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3MOE if shape.experts else gguf.MODEL_ARCH.LLAMA, shape.layers)
    state = {}
    for name in names:
        if ".experts." in name:
            parts = ("gate", "up") if "gate_up" in name else ("down",)
            values = torch.cat([stored.pop(f"blk.{name.split('.')[2]}.ffn_{part}_exps") for part in parts], dim=1)
        else:
            values = stored.pop(known.get_name(name.removesuffix(".weight")))
        if name.endswith(("q_proj.weight", "k_proj.weight")) and not shape.experts:  # llama.cpp pairs up their rows
            values = values.view(-1, shape.head_size // 2, 2, shape.width).transpose(1, 2).reshape(values.shape)
        state[name] = values
    return state


def _expand(tensor: StoredTensor) -> torch.Tensor:
    data = np.fromfile(tensor.path, np.uint8, tensor.size_bytes, offset=tensor.offset)
    if not tensor.format.quantised:
        return torch.from_numpy(data.view(np.float32)).view(tensor.shape)
    blocks = data.reshape(-1, tensor.format.size_bytes(tensor.shape[-1]))
    return torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType[tensor.format.name.upper()])).view(
        tensor.shape
    )
