"""Matrices of small floats with scales: MXFP4, NVFP4, FP8 and bitsandbytes' NF4. Each takes its parts out of `rest`."""

import json
import math
from dataclasses import replace

from potluck.checkpoint.packed.parts import (
    BYTE,
    E4M3,
    E8M0,
    Tensors,
    as_byte_rows,
    as_rows,
    check_blocks,
    flat,
    require,
)
from potluck.checkpoint.packed.repacking import Nvfp4
from potluck.checkpoint.packed.schemes import Settings
from potluck.checkpoint.recipes import FlatScaled, PowerScaled, Scaled, TwiceScaled, made
from potluck.checkpoint.tensors import StoredTensor
from potluck.errors import UnsupportedError
from potluck.formats import F32, FLOAT_FORMATS, FP8, MXFP4_PAIRS, NF4, NVFP4_PAIRS

NF4_STATE = ".quant_state.bitsandbytes__nf4"  # a tensor whose bytes are JSON, and which indexing reads
_MOST_STATE_BYTES = 4096


def gpt_oss_experts(name: str, rest: Tensors) -> StoredTensor:
    """MXFP4. The blocks run along the inputs, which the model has before the outputs."""
    blocks, scales = rest.pop(f"{name}_blocks"), rest.pop(f"{name}_scales")
    experts, rows, count, size = blocks.shape
    require(size == 16 and scales.shape == blocks.shape[:3] and scales.format.block_bytes == 1)
    recipe = Scaled(replace(blocks, shape=(experts * rows, count, 16)), flat(scales))
    return made(blocks, recipe, name=name, shape=(experts, rows, 32 * count), format=MXFP4_PAIRS, transposed=True)


def fp4(levels: StoredTensor, rest: Tensors) -> StoredTensor:
    """From compressed-tensors, whose factor for the whole matrix divides, or from ModelOpt, whose factor multiplies."""
    module = levels.name.rpartition(".")[0]
    scales, divisors = as_rows(rest.pop(f"{module}.weight_scale")), rest.pop(f"{module}.weight_global_scale", None)
    factors = divisors or rest.pop(f"{module}.weight_scale_2", None)
    if scales.format != (E4M3 if factors else BYTE):
        require(factors is not None)
        raise UnsupportedError(
            f"{module} has 4-bit weights with {scales.format.name} scales, in no scheme that potluck knows."
        )
    return fp4_matrix(replace(levels, name=f"{module}.weight"), scales, factors, divisors is not None)


def fp4_matrix(
    levels: StoredTensor, scales: StoredTensor, factors: StoredTensor | None = None, divides: bool = False
) -> StoredTensor:
    """MXFP4 if a byte of `scales` serves 32 values, and NVFP4 if it serves 16."""
    body = as_byte_rows(levels)
    rows, columns = body.shape[0], 2 * body.shape[1]
    shape = (*levels.shape[:-1], columns)
    if not factors and scales.shape == (rows, columns / 32):
        recipe = Scaled(replace(body, shape=(rows, columns // 32, 16)), flat(scales))
        return made(levels, recipe, shape=shape, format=MXFP4_PAIRS)
    require(scales.shape == (rows, columns / 16))
    if columns % NVFP4_PAIRS.block:
        raise UnsupportedError(f"{levels.name} is NVFP4 with rows of {columns}, which must divide by 64.")
    if factors:
        factors = replace(factors, shape=(math.prod(factors.shape), 1))
        require(factors.format in FLOAT_FORMATS and not rows % factors.shape[0])
    return made(levels, Nvfp4(body, scales, factors, divides), shape=shape, format=NVFP4_PAIRS)


def fp8(weight: StoredTensor, rest: Tensors, settings: Settings) -> StoredTensor:
    """An FP8 matrix with a scale for the whole, each row or each block. A scale multiplies, even as `_scale_inv`."""
    scales = _pop_scales(weight, rest)
    rest.pop(f"{weight.name}_zero_point", None)  # older compressed-tensors saved zeros, as FP8 is always symmetric
    *stacked, rows, columns = weight.shape
    experts = math.prod(stacked)
    down, across = (*scales.shape[len(stacked) :], 1, 1)[:2]
    height, width = rows // down, columns // across
    if (stated := _block_size(settings)) and (down, across) == (-(-rows // stated[0]), -(-columns // stated[1])):
        height, width = stated if not stacked or not rows % stated[0] else (0, 0)
    else:
        require(not rows % down and not columns % across)
    require(height > 0 and math.prod(scales.shape) == experts * down * across)
    require(scales.format in (*FLOAT_FORMATS, E8M0))
    check_blocks(weight.name, columns, width)
    body = replace(weight, shape=(experts * rows, columns // 32, 32), format=BYTE)
    recipe = PowerScaled if scales.format == E8M0 else Scaled
    return made(weight, recipe(body, flat(scales), width // 32, height), format=FP8)


def fp4_beside_fp8(levels: StoredTensor, rest: Tensors) -> StoredTensor:
    """DeepSeek V4's experts: MXFP4, in a checkpoint whose config says FP8."""
    scales = as_rows(_pop_scales(levels, rest))
    require(scales.format == E8M0 and 16 * scales.size_bytes == levels.size_bytes)
    return fp4_matrix(levels, scales)


def _pop_scales(weight: StoredTensor, rest: Tensors) -> StoredTensor:
    names = (f"{weight.name}_scale_inv", f"{weight.name}_scale", f"{weight.name.removesuffix('.weight')}.scale")
    return rest.pop(next((name for name in names if name in rest), names[0]))


def _block_size(settings: Settings) -> list[int] | None:
    groups = [
        (group.get("weights") or {}).get("block_structure") for group in (settings.get("config_groups") or {}).values()
    ]
    return next((size for size in (settings.get("weight_block_size"), *groups) if size), None)


def nf4(name: str, rest: Tensors) -> StoredTensor:
    weight, scales, note = rest.pop(name), flat(rest.pop(f"{name}.absmax")), rest.pop(name + NF4_STATE)
    with note.path.open("rb") as file:
        file.seek(note.offset)
        state = json.loads(file.read(min(note.size_bytes, _MOST_STATE_BYTES)))
    rows, columns = map(int, state["shape"])
    span = int(state["blocksize"])
    require(min(rows, span) > 0 and 2 * weight.size_bytes == rows * columns)
    require(scales.shape[0] == -(-rows * columns // span))
    check_blocks(name, columns, span)
    body = replace(weight, shape=(rows, columns // 32, 16), format=BYTE)
    recipe = FlatScaled(body, scales, span // 32)
    if "nested_offset" in state:
        table, factors = (flat(rest.pop(f"{name}.nested_{part}")) for part in ("quant_map", "absmax"))
        group, shift = int(state["nested_blocksize"]), float(state["nested_offset"])
        require((scales.format, table.format, factors.format) == (BYTE, F32, F32) and table.shape == (256,))
        require(factors.shape[0] == -(-scales.shape[0] // group))
        recipe = TwiceScaled(body, scales, span // 32, table=table, factors=factors, group=group, shift=shift)
    else:
        require(scales.format in FLOAT_FORMATS)
    return made(weight, recipe, shape=(rows, columns), format=NF4)
