"""Checkpoints whose weights are already quantised: MXFP4, FP8 with scales, and bitsandbytes' NF4."""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from potluck.checkpoint.recipes import FlatScaled, Scaled, TwiceScaled, made
from potluck.checkpoint.safetensors import DTYPES
from potluck.checkpoint.tensors import StoredTensor
from potluck.errors import UnsupportedError, UsageError
from potluck.formats import F32, FLOAT_FORMATS, FP8, MXFP4_PAIRS, NF4

Tensors = dict[str, StoredTensor]
NF4_STATE = ".quant_state.bitsandbytes__nf4"  # a tensor whose bytes are JSON, and which indexing reads
_BYTE, _E4M3 = DTYPES["U8"], DTYPES["F8_E4M3"]
_MOST_STATE_BYTES = 4096


def check_scheme(config: Mapping[str, Any], name: str) -> None:
    scheme = config.get("quantization_config") or config.get("quantization")
    if not scheme:
        return
    settings = scheme if isinstance(scheme, dict) else {"quant_method": scheme}
    method = str(settings.get("quant_method", "MLX or an unnamed scheme"))
    if method == "bitsandbytes" or "load_in_4bit" in settings:
        kind = settings.get("bnb_4bit_quant_type", "fp4") if settings.get("load_in_4bit") else "int8"
        method = f"bitsandbytes {kind}"
    elif method == "compressed-tensors":
        method += f" ({settings.get('format')})"
    if method not in ("mxfp4", "fp8", "fbgemm_fp8", "compressed-tensors (float-quantized)", "bitsandbytes nf4"):
        raise UnsupportedError(
            f"{name} is quantised with {method[:60]}, and potluck reads MXFP4, FP8, bitsandbytes NF4 and GGUF. "
            "Use one of those, or the original."
        )
    if settings.get("transform_config"):
        raise UnsupportedError(f"{name} has rotated weights (transform_config). Use the original.")


def unpack(tensors: Tensors, config: Mapping[str, Any]) -> Tensors:
    """Add each quantised matrix, under the name that it has in the unquantised checkpoint."""
    found = dict(tensors)
    for name, tensor in tensors.items():
        try:
            if name.endswith("_blocks") and tensor.format == _BYTE:
                stem = name.removesuffix("_blocks")
                found[stem] = _mxfp4(stem, tensors)
            elif name.endswith(NF4_STATE):
                stem = name.removesuffix(NF4_STATE)
                found[stem] = _nf4(stem, tensors)
            elif tensor.format == _E4M3:
                found[name] = _fp8(tensor, tensors, config)
        except UsageError:
            raise
        except (KeyError, TypeError, ValueError, IndexError, ArithmeticError, RecursionError, OSError) as error:
            raise UsageError(
                f"{tensor.path} has the quantised tensor {name}, whose scales are missing or do not fit it. "
                "Download the model again."
            ) from error
    return found


def _mxfp4(name: str, tensors: Tensors) -> StoredTensor:
    """gpt-oss's experts. Their blocks run along the inputs, which the model has before the outputs."""
    blocks, scales = tensors[f"{name}_blocks"], tensors[f"{name}_scales"]
    experts, rows, count, size = blocks.shape
    _require(size == 16 and scales.shape == blocks.shape[:3] and scales.format.block_bytes == 1)
    recipe = Scaled(replace(blocks, shape=(experts * rows, count, 16)), _flat(scales))
    return made(blocks, recipe, name=name, shape=(experts, rows, 32 * count), format=MXFP4_PAIRS, transposed=True)


def _fp8(weight: StoredTensor, tensors: Tensors, config: Mapping[str, Any]) -> StoredTensor:
    """An FP8 matrix with a scale for the whole, each row or each block. A scale multiplies, even as `_scale_inv`."""
    scales = tensors.get(f"{weight.name}_scale_inv") or tensors[f"{weight.name}_scale"]
    *stacked, rows, columns = weight.shape
    experts = math.prod(stacked)
    down, across = (*scales.shape[len(stacked) :], 1, 1)[:2]
    height, width = rows // down, columns // across
    if (stated := _block_size(config)) and (down, across) == (-(-rows // stated[0]), -(-columns // stated[1])):
        height, width = stated if not stacked or not rows % stated[0] else (0, 0)
    else:
        _require(not rows % down and not columns % across)
    _require(height > 0 and scales.format in FLOAT_FORMATS and math.prod(scales.shape) == experts * down * across)
    _check_blocks(weight.name, columns, width)
    body = replace(weight, shape=(experts * rows, columns // 32, 32), format=_BYTE)
    return made(weight, Scaled(body, _flat(scales), width // 32, height), format=FP8)


def _block_size(config: Mapping[str, Any]) -> list[int] | None:
    scheme = config.get("quantization_config") or {}
    groups = [group["weights"].get("block_structure") for group in (scheme.get("config_groups") or {}).values()]
    return next((size for size in (scheme.get("weight_block_size"), *groups) if size), None)


def _nf4(name: str, tensors: Tensors) -> StoredTensor:
    weight, scales, note = tensors[name], _flat(tensors[f"{name}.absmax"]), tensors[name + NF4_STATE]
    with note.path.open("rb") as file:
        file.seek(note.offset)
        state = json.loads(file.read(min(note.size_bytes, _MOST_STATE_BYTES)))
    rows, columns = map(int, state["shape"])
    span = int(state["blocksize"])
    _require(min(rows, span) > 0 and 2 * weight.size_bytes == rows * columns)
    _require(scales.shape[0] == -(-rows * columns // span))
    _check_blocks(name, columns, span)
    body = replace(weight, shape=(rows, columns // 32, 16), format=_BYTE)
    recipe = FlatScaled(body, scales, span // 32)
    if "nested_offset" in state:
        table, factors = (_flat(tensors[f"{name}.nested_{part}"]) for part in ("quant_map", "absmax"))
        group, shift = int(state["nested_blocksize"]), float(state["nested_offset"])
        _require((scales.format, table.format, factors.format) == (_BYTE, F32, F32) and table.shape == (256,))
        _require(factors.shape[0] == -(-scales.shape[0] // group))
        recipe = TwiceScaled(body, scales, span // 32, table=table, factors=factors, group=group, shift=shift)
    else:
        _require(scales.format in FLOAT_FORMATS)
    return made(weight, recipe, shape=(rows, columns), format=NF4)


def _flat(tensor: StoredTensor) -> StoredTensor:
    return replace(tensor, shape=(math.prod(tensor.shape),))


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError


def _check_blocks(name: str, columns: int, span: int) -> None:
    if columns % 32 or span % 32:
        raise UnsupportedError(f"{name} has rows of {columns} and a scale for each {span}: both must divide by 32.")
