"""Checkpoints that mlx-lm has converted and quantised."""

import re
from dataclasses import replace

from potluck.checkpoint.joined import join
from potluck.checkpoint.packed import floats
from potluck.checkpoint.packed.parts import BYTE, Tensors, affine_format, as_byte_rows, as_rows, require
from potluck.checkpoint.packed.repacking import WithBiases
from potluck.checkpoint.packed.schemes import Settings
from potluck.checkpoint.recipes import made
from potluck.checkpoint.tensors import StoredTensor
from potluck.errors import UsageError
from potluck.formats import FLOAT_FORMATS

_STACKED = re.compile(r"(.*)\.switch_mlp\.down_proj\.weight")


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
    """Under transformers' names, and in its shapes."""
    found = dict(tensors)
    for name in tensors:
        if match := _STACKED.fullmatch(name):
            _join_experts(found, match[1])
    return found


def _join_experts(tensors: Tensors, block: str) -> None:
    gate, up, down = (tensors.pop(f"{block}.switch_mlp.{part}_proj.weight", None) for part in ("gate", "up", "down"))
    if not gate or not up or not down or gate.shape != up.shape or len(gate.shape) != 3:
        raise UsageError(f"the experts of {block} lack a matrix, or differ in shape. Download the model again.")
    experts, rows, columns = gate.shape
    pieces = [stacked.item(expert) for expert in range(experts) for stacked in (gate, up)]
    tensors[f"{block}.experts.gate_up_proj"] = join((experts, 2 * rows, columns), pieces)
    tensors[f"{block}.experts.down_proj"] = replace(down, name=f"{block}.experts.down_proj")
