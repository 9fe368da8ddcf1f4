"""Checkpoints that mlx-lm has converted and quantised."""

import re
from dataclasses import replace

from potluck.checkpoint.gguf.recipes import Alternating, LessOne
from potluck.checkpoint.joined import join
from potluck.checkpoint.packed import floats
from potluck.checkpoint.packed.parts import BYTE, Tensors, affine_format, as_byte_rows, as_rows, require
from potluck.checkpoint.packed.repacking import WithBiases
from potluck.checkpoint.packed.schemes import Settings
from potluck.checkpoint.recipes import made
from potluck.checkpoint.tensors import StoredTensor
from potluck.errors import UsageError
from potluck.formats import F32, FLOAT_FORMATS

_STACKED = re.compile(r"(.*)\.(switch_mlp|experts\.switch_glu|(?<=mlp\.)experts)\.(\w+_proj|fc1|fc2)\.(weight|bias)")
_NORMS_PLUS_ONE = ("qwen3_next", "qwen3_5", "qwen3_5_moe")
_NORMS = ("_layernorm.weight", "model.norm.weight", ".q_norm.weight", ".k_norm.weight")


def matrix(module: str, rest: Tensors, settings: Settings) -> StoredTensor:
    levels, scales = rest.pop(f"{module}.weight"), as_rows(rest.pop(f"{module}.scales"))
    if scales.format == BYTE:
        return floats.fp4_matrix(levels, scales)
    rule = own if isinstance(own := settings.get(module), dict) else settings
    body, biases, bits = as_byte_rows(levels), as_rows(rest.pop(f"{module}.biases")), rule.get("bits", 4)
    columns, group = 8 * body.shape[1] // bits, rule.get("group_size", 64)
    require(scales.shape == biases.shape and scales.shape[0] == body.shape[0] and scales.shape[1] * group == columns)
    require(scales.format in FLOAT_FORMATS and biases.format in FLOAT_FORMATS and columns * bits == 8 * body.shape[1])
    format = affine_format(module, bits, columns, group)
    recipe = WithBiases(body, scales, format, bits, group, biases=biases)
    return made(levels, recipe, shape=(*levels.shape[:-1], columns), format=format)


def renamed(tensors: Tensors, config: Settings) -> Tensors:
    """With the names, shapes and values that transformers saves."""
    family = str(config.get("model_type"))
    found: Tensors = {}
    for name, tensor in tensors.items():
        if match := _STACKED.fullmatch(name):
            block, stack, part, kind = match.groups()
            found |= _experts(tensors, block, stack, part, kind, family)
        elif name.endswith(("conv1d.weight", "conv.weight")) and tensor.shape[2:] == (1,):
            found[name] = replace(tensor, shape=(tensor.shape[0], 1, tensor.shape[1]))
        elif family in _NORMS_PLUS_ONE and name.endswith(_NORMS) and tensor.format in FLOAT_FORMATS:
            found[name] = made(tensor, LessOne(tensor), format=F32)
        else:
            found[name] = tensor
    return found


def _experts(tensors: Tensors, block: str, stack: str, part: str, kind: str, family: str) -> Tensors:
    """mlx-lm keeps the experts' gates apart from their up matrices."""
    tensor, ending = tensors[f"{block}.{stack}.{part}.{kind}"], "_bias" if kind == "bias" else ""
    if part == "up_proj":
        return {}
    if part != "gate_proj":
        name = f"{block}.experts.{'up_proj' if part == 'fc1' else 'down_proj'}{ending}"
        return {name: replace(tensor, transposed=family == "gpt_oss" and kind == "weight")}
    name, up = f"{block}.experts.gate_up_proj{ending}", tensors.get(f"{block}.{stack}.up_proj.{kind}")
    if not up or up.shape != tensor.shape or (family == "gpt_oss" and up.format != tensor.format):
        raise UsageError(f"the experts of {block} have no up matrices like their gates. Download the model again.")
    experts, rows, *columns = up.shape
    shape = (experts, 2 * rows, *columns)
    if family != "gpt_oss":
        return {name: join(shape, (stacked.item(expert) for expert in range(experts) for stacked in (tensor, up)))}
    even, odd = (replace(stacked, shape=(experts * rows, *columns)) for stacked in (tensor, up))
    return {name: made(tensor, Alternating(even, odd), shape=shape, transposed=kind == "weight")}
