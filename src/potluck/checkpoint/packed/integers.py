"""Matrices of integers with a scale and a zero point for each group: GPTQ, AWQ and compressed-tensors."""

import math
import re

from potluck.checkpoint.packed.parts import Tensors, affine_format, as_byte_rows, as_rows, require
from potluck.checkpoint.packed.repacking import TURNED_ROWS, Affine, Turned, WithPackedZeros, WithZeros
from potluck.checkpoint.packed.schemes import Settings, gptq_rules, gptq_version, method_of
from potluck.checkpoint.recipes import made
from potluck.checkpoint.safetensors import DTYPES
from potluck.checkpoint.tensors import StoredTensor
from potluck.errors import UnsupportedError
from potluck.formats import FLOAT_FORMATS

_WORD, _SIGNED_BYTE = DTYPES["I32"], DTYPES["I8"]


def turned(module: str, rest: Tensors, settings: Settings) -> StoredTensor:
    """GPTQ or AWQ. The bits and the group are found from shapes, as each module may have its own."""
    method = method_of(settings)
    if method not in ("gptq", "awq"):
        raise UnsupportedError(
            f"{module} is quantised, and config.json does not say whether with GPTQ or AWQ. "
            "Add the model's quantization_config to it."
        )
    levels, zeros, scales = (rest.pop(f"{module}.{part}") for part in ("qweight", "qzeros", "scales"))
    groups, rows = scales.shape
    bits = 32 * zeros.shape[1] // rows
    require(levels.format == zeros.format == _WORD and scales.format in FLOAT_FORMATS)
    if rows % TURNED_ROWS:
        raise UnsupportedError(
            f"{module} has {rows} outputs, and in {method.upper()} they must divide by {TURNED_ROWS}."
        )
    require(bits in ((4,) if method == "awq" else (4, 8)) and zeros.shape == (groups, rows * bits // 32))
    columns = levels.shape[0] if method == "awq" else levels.shape[0] * 32 // bits
    require(len(levels.shape) == 2 and 8 * levels.size_bytes == rows * columns * bits)
    rules = gptq_rules(settings)
    sizes = [*(rule.get("group_size", 0) for rule in rules), columns // groups]
    group = [size for size in sizes if size > 0 and -(-columns // size) == groups][0]  # noqa: RUF015
    format = affine_format(module, bits, columns, group)
    recipe = Turned(
        levels=levels,
        scales=scales,
        zeros=zeros,
        format=format,
        group=group,
        column_groups=_column_groups(rest, f"{module}.g_idx", columns),
        is_sorted=method == "gptq" and any(rule.get("desc_act", True) for rule in rules),
        is_awq=method == "awq",
        zeros_less_one=method == "gptq" and gptq_version(settings) == "gptq",
    )
    return made(levels, recipe, name=f"{module}.weight", shape=(rows, columns), format=format)


def compressed(levels: StoredTensor, rest: Tensors, settings: Settings) -> StoredTensor:
    """compressed-tensors: words of unsigned levels, or signed bytes."""
    module, is_signed = levels.name.rpartition(".")[0], levels.format == _SIGNED_BYTE
    scales, zeros = as_rows(rest.pop(f"{module}.weight_scale")), rest.pop(f"{module}.weight_zero_point", None)
    body = as_byte_rows(levels)
    (rows, row_bytes), (down, across) = body.shape, scales.shape
    require((is_signed or levels.format == _WORD) and scales.format in FLOAT_FORMATS and not rows % down)
    rules = _compressed_rules(module, settings, is_signed)
    fitting = (
        rule for rule in rules if _fits(rule, row_bytes if is_signed else 8 * row_bytes // rule["num_bits"], across)
    )
    rule = [*fitting][0]  # noqa: RUF015
    bits = 8 if is_signed else rule["num_bits"]
    columns = 8 * row_bytes // bits
    group = columns if across == 1 else rule["group_size"]
    format = affine_format(module, bits, columns, group)
    column_groups = _column_groups(rest, f"{module}.weight_g_idx", columns)
    recipe = Affine(body, scales, format, bits, group, is_signed, column_groups)
    if zeros is None:
        require(rule.get("symmetric", True))
    elif zeros.format == _WORD:
        require(not levels.shape[-2] % (32 // bits) and as_rows(zeros).shape == (rows * bits // 32, across))
        recipe = WithPackedZeros(**vars(recipe), zeros=as_rows(zeros))
    else:
        require(zeros.format == _SIGNED_BYTE and math.prod(zeros.shape) == down * across)
        recipe = WithZeros(**vars(recipe), zeros=as_rows(zeros))
    return made(levels, recipe, name=f"{module}.weight", shape=(*levels.shape[:-1], columns), format=format)


def _compressed_rules(module: str, settings: Settings, is_signed: bool) -> list[Settings]:
    """The settings for integers that may be a module's: first by its name, then by a pattern, then by its class."""

    def distance(group: Settings) -> int:
        targets = group.get("targets") or ()
        if module in targets:
            return 0
        if any(target.startswith("re:") and re.match(target[3:], module) for target in targets):
            return 1
        return 2 if any(target.isidentifier() for target in targets) else 3

    groups = sorted(settings["config_groups"].values(), key=distance)
    rules = [rule for group in groups if (rule := group.get("weights")) and rule.get("type", "int") == "int"]
    return [rule for rule in rules if is_signed or rule["num_bits"] in (4, 8)]


def _fits(rule: Settings, columns: int, groups: int) -> bool:
    size = rule.get("group_size") or -1
    return bool(groups == (-(-columns // size) if size > 0 else 1))


def _column_groups(rest: Tensors, name: str, columns: int) -> StoredTensor | None:
    if tensor := rest.pop(name, None):
        require(tensor.format == _WORD and tensor.shape == (columns,))
    return tensor
