"""Random matrices as quantised checkpoints store them. `compare_packers.py` holds the readers to the real packers.

Each packer takes a matrix's shape, and gives its tensors by the endings of their names, and its values.
"""

import json

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from potluck.formats import MXFP4, TABLES

SPREAD = 0.12
_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def bit_stream(levels, bits):
    """Along the last axis, lowest bit first, in int32 words."""
    digits = (levels.numpy()[..., None] >> np.arange(bits) & 1).reshape(*levels.shape[:-1], -1)
    return torch.from_numpy(np.ascontiguousarray(np.packbits(digits, axis=-1, bitorder="little")).view(np.int32))


def _integers(shape, bits, group, order=None, symmetric=False, dtype=torch.float16):
    """Levels, scales, zero points, the group of each column, and the values."""
    *rows, columns = shape
    groups = torch.arange(columns) // (group if group > 0 else columns)
    factors = (*rows, int(groups[-1]) + 1)
    groups = groups if order is None else groups[order]
    levels = torch.randint(2**bits, shape)
    scales = ((0.5 + torch.rand(factors)) * SPREAD * 2 / 2**bits).to(dtype)
    zeros = torch.full(factors, 2 ** (bits - 1)) if symmetric else torch.randint(2**bits, factors)
    return levels, scales, zeros, groups.int(), scales.float()[..., groups] * (levels - zeros[..., groups])


def _act_order(columns):
    """The same for a layer's gate and up matrices, as their inputs are."""
    return torch.randperm(columns, generator=torch.Generator().manual_seed(columns))


def gptq(shape, bits=4, group=32, version=1, act_order=False):
    levels, scales, zeros, groups, values = _integers(shape, bits, group, _act_order(shape[1]) if act_order else None)
    words = bit_stream(zeros.T, bits)
    words -= bit_stream(torch.ones_like(zeros.T), bits) if version == 1 else 0
    return {"qweight": bit_stream(levels, bits).T, "qzeros": words, "scales": scales.T, "g_idx": groups}, values


def awq(shape, group=32):
    levels, scales, zeros, _, values = _integers(shape, 4, group)
    qweight, qzeros = (
        bit_stream(one.T.unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1), 4) for one in (levels, zeros)
    )
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, values


def compressed(shape, bits=4, group=32, symmetric=True, act_order=False, packed=True):
    order = _act_order(shape[1]) if act_order else None
    levels, scales, zeros, groups, values = _integers(shape, bits, group, order, symmetric, torch.bfloat16)
    if packed:
        tensors = {"weight_packed": bit_stream(levels, bits), "weight_shape": torch.tensor(shape)}
    else:
        tensors = {"weight": (levels - 2 ** (bits - 1)).to(torch.int8), "input_scale": torch.ones(1)}
    if not symmetric:
        signed = (zeros - 2 ** (bits - 1)).to(torch.int8)
        tensors["weight_zero_point"] = bit_stream(zeros.T, bits).T if packed else signed
    return tensors | {"weight_scale": scales} | ({"weight_g_idx": groups} if act_order else {}), values


def _small_floats(shape, group):
    """Bytes of E2M1 pairs, a byte of scale for each group, and the values without a factor."""
    places, factors = torch.randint(16, shape), (*shape[:-1], shape[-1] // group)
    if group == 32:
        codes = torch.randint(121, 124, factors, dtype=torch.uint8)
        scales = 2.0 ** (codes.float() - 127)
    else:
        codes = torch.randint(40, factors, dtype=torch.uint8)  # some are subnormal
        scales = codes.view(torch.float8_e4m3fn).float()
    return bit_stream(places, 4), codes, torch.tensor(TABLES[MXFP4])[places] * scales.repeat_interleave(group, -1)


def nvfp4(shape, modelopt=False):
    words, codes, values = _small_floats(shape, 16)
    levels, scales = words.view(torch.uint8), codes.view(torch.float8_e4m3fn)
    factor = 2.0 ** -torch.randint(1, 3, ()).float()  # so that dividing is exact
    if modelopt:
        return {"weight": levels, "weight_scale": scales, "weight_scale_2": factor}, values * factor
    return {"weight_packed": levels, "weight_scale": scales, "weight_global_scale": 1 / factor[None]}, values * factor


def mxfp4(shape):
    words, codes, values = _small_floats(shape, 32)
    return {"weight_packed": words.view(torch.uint8), "weight_scale": codes}, values


def mlx(shape, bits=4, group=32, mode="affine"):
    if mode != "affine":
        words, codes, values = _small_floats(shape, group)
        return {"weight": words.view(torch.uint32), "scales": codes}, values
    levels, scales, zeros, groups, _ = _integers(shape, bits, group, dtype=torch.bfloat16)
    biases = (-scales * (zeros + 0.3)).bfloat16()
    values = scales.float()[..., groups] * levels + biases.float()[..., groups]
    return {"weight": bit_stream(levels, bits).view(torch.uint32), "scales": scales, "biases": biases}, values


def compressed_settings(format, *weights, targets=("Linear",)):
    groups = {f"group_{number}": {"targets": list(targets), "weights": own} for number, own in enumerate(weights)}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


def save(folder, tensors, **settings):
    """Replace a folder's tensors, and add to its config."""
    folder.mkdir(exist_ok=True)
    copies = {name: one.clone(memory_format=torch.contiguous_format) for name, one in tensors.items()}
    save_file(copies, folder / "model.safetensors", {"format": "pt"})
    path = folder / "config.json"
    path.write_text(json.dumps((json.loads(path.read_bytes()) if path.exists() else {}) | settings))
    return folder


def pack_model(folder, packer):
    """Replace the layers' matrices by a packer's. Return the tensors as packed, and with their values."""
    plain, packed = load_file(folder / "model.safetensors"), {}
    for name, tensor in plain.items():
        if name.endswith("proj.weight"):
            parts, plain[name] = packer(tensor.shape)
            packed |= {name.removesuffix("weight") + ending: part for ending, part in parts.items()}
        else:
            packed[name] = tensor
    return packed, plain
