"""A checkpoint's tensors as they would be in the unquantised one: each matrix is one tensor, made as it is read."""

from potluck.checkpoint.packed import floats, integers, mlx
from potluck.checkpoint.packed.parts import BYTE, E4M3, Tensors
from potluck.checkpoint.packed.schemes import Settings, method_of, settings_of
from potluck.checkpoint.safetensors import DTYPES
from potluck.checkpoint.tensors import StoredTensor
from potluck.errors import UnsupportedError, UsageError
from potluck.formats import FP8, NF4

# What may lie beside a matrix's parts. All but the bias is for rounding activations, keys or values, which stay exact.
_BESIDE = ("bias", "weight_shape", "input_", "output_", "q_scale", "k_scale", "v_scale", "kv_scale", "k_bias", "v_bias")
_ACTIVATION_SCALES = ("pre_quant_scale", ".act.scales", ".gelu_impl.scales")


def unpack(tensors: Tensors, config: Settings) -> Tensors:
    settings, rest, found = settings_of(config), dict(tensors), {}
    for name, tensor in tensors.items():
        try:
            if matrix := _matrix(tensor, rest, settings):
                rest.pop(name, None)
                found[matrix.name] = matrix
        except UsageError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError, OSError) as error:
            raise UsageError(
                f"{tensor.path} has the quantised tensor {name}, whose scales are missing or do not fit it. "
                "Download the model again."
            ) from error
    if found:
        _check_nothing_is_left(rest, found)
    return mlx.renamed(rest | found, config) if method_of(settings) == "MLX" else rest | found


def _matrix(tensor: StoredTensor, rest: Tensors, settings: Settings) -> StoredTensor | None:
    """The matrix whose levels or notes this tensor holds, if it is such a one. Its parts are taken out of `rest`."""
    name, format = tensor.name, tensor.format
    module, _, ending = name.rpartition(".")
    if name.endswith("_blocks") and format == BYTE:
        return floats.gpt_oss_experts(name.removesuffix("_blocks"), rest)
    if name.endswith(floats.NF4_STATE):
        return floats.nf4(name.removesuffix(floats.NF4_STATE), rest)
    if ending == "qweight":
        return integers.turned(module, rest, settings)
    if ending == "weight_packed":
        return floats.fp4(tensor, rest) if format == BYTE else integers.compressed(tensor, rest, settings)
    if format == E4M3 and not name.endswith("_scale"):
        return floats.fp8(tensor, rest, settings)
    if ending == "weight" and format == DTYPES["U32"]:
        return mlx.matrix(module, rest, settings)
    if ending == "weight" and format == BYTE and f"{name}_scale_2" in rest:
        return floats.fp4(tensor, rest)
    if ending == "weight" and format == DTYPES["I8"] and method_of(settings) == "compressed-tensors":
        return integers.compressed(tensor, rest, settings)
    if ending == "weight" and format == DTYPES["I8"] and method_of(settings) == "fp8":
        return floats.fp4_beside_fp8(tensor, rest)
    return None


def _check_nothing_is_left(rest: Tensors, found: Tensors) -> None:
    for name, tensor in rest.items():
        module, _, ending = name.rpartition(".")
        matrix = found.get(f"{module}.weight")
        is_part = matrix and matrix.format not in (FP8, NF4) and not ending.startswith(_BESIDE)
        if is_part or name.endswith(_ACTIVATION_SCALES):
            raise UnsupportedError(
                f"{tensor.path} has {name}, from a kind of quantisation that potluck cannot run. Use the original."
            )
