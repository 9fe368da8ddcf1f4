"""The processor that kernels are compiled for, and the sizes and layouts that they share with their callers."""

import ctypes
import os

from llvmlite import binding

from potluck.formats import GGML_FORMATS, HEADED_FORMATS, Q8_0, Format

TRIPLE = binding.get_process_triple()
CPU_NAME = os.environ.get("NUMBA_CPU_NAME") or binding.get_host_cpu_name()
_WITHOUT_AVX = ("corei7-avx", "core-avx-i", "sandybridge", "ivybridge", "nocona")  # numba does not use theirs
_AT_HWCAP, _HWCAP_ASIMDDP = 16, 1 << 20


def _features_are_given() -> bool:
    """By the user. A processor that LLVM does not know is also named "generic", but keeps its features."""
    return "NUMBA_CPU_FEATURES" in os.environ or os.environ.get("NUMBA_CPU_NAME", "").lower() == "generic"


def _features() -> list[str]:
    """As numba chooses them, such as "+avx2". `codegen.compiler` checks that it does."""
    if _features_are_given():
        return os.environ.get("NUMBA_CPU_FEATURES", "").split(",")
    features = binding.get_host_cpu_features().flatten().split(",")
    uses_avx = os.environ.get("NUMBA_ENABLE_AVX", "0" if CPU_NAME in _WITHOUT_AVX else "1") != "0"
    return features if uses_avx else [feature.replace("+avx", "-avx") for feature in features]


def _has_dotprod() -> bool:
    """Whether this ARM processor has `sdot`. LLVM does not report that on Linux, nor any feature on macOS."""
    if TRIPLE.startswith("arm64-apple"):
        return True
    if TRIPLE.startswith("aarch64") and "linux" in TRIPLE:
        return bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(_AT_HWCAP)) & _HWCAP_ASIMDDP)
    return False


FEATURES = _features()
UNREPORTED_FEATURES = ["+dotprod"] if not _features_are_given() and _has_dotprod() else []


def has_feature(name: str) -> bool:
    """Whether the processor has a feature, or is of an architecture."""
    return f"+{name}" in FEATURES + UNREPORTED_FEATURES or TRIPLE.startswith(name)


_MULTIPLIES_BYTES = has_feature("avx2") or has_feature("dotprod")
# Q8_0 is promised to give exact tokens. RAM limits its decoding, so rounding would gain little there.
_ROUNDING_FORMATS = {*GGML_FORMATS, *HEADED_FORMATS} - {Q8_0} if _MULTIPLIES_BYTES else set()


def rounds_activations(format: Format) -> bool:
    """Whether its weights are multiplied as integers, with activations that are rounded to 8 bits."""
    return format in _ROUNDING_FORMATS


LANES = 8
WIDE_LANES = 16 if has_feature("avx512bw") else LANES  # for the kernels that arithmetic limits
BLOCK = 32  # kernels take this many columns at a time, which is also a block of quantised values
HALF = BLOCK // 2
LONG = 256  # the values in a long block, such as a K-quant's
PANEL = 2 * LANES  # tokens

# Rounded activations have three layouts.
AS_SPANS, AS_LONG_BLOCKS, AS_PANELS = range(3)
# A span is as many blocks as a vector holds halves of. For one token it is five vectors, in which each block has 16
# bytes: its first half, its second half, its scale, and each lane's share of the negated, scaled sum of either half.
SPAN_BLOCKS = WIDE_LANES // 4
SPAN_BYTES = 5 * WIDE_LANES * 4
# One token's inputs for a long block: the first two vectors of each of its spans, and then its parts' scales, its
# parts' 32-bit sums, and their halves' 16-bit sums.
# With AVX2 alone the values follow again, woven: 64 bytes for parts 0 and 4, then for 1 and 5, and so on.
WEAVES = has_feature("avx2") and WIDE_LANES == LANES and not has_feature("avxvnni")
LONG_SCALES, LONG_SUMS, LONG_HALF_SUMS, LONG_WOVEN = 256, 288, 320, 384
LONG_BYTES = LONG_WOVEN + LONG if WEAVES else LONG_WOVEN
# A block of a panel has 12 rows, with 4 bytes for each token: 8 of values, the two 16-bit sums of each half of the
# block (as `multiply_pairs` pairs them), the scale, and the scaled sum.
PANEL_HALF_SUMS, PANEL_SCALES, PANEL_SUMS = 8, 10, 11
PANEL_BLOCK_BYTES = 12 * PANEL * 4

# In training, the registers hold the sums of GROUP tokens by WIDTH columns, over DEPTH terms. Timed on AVX-512.
GROUP = 6
WIDTH, DEPTH = (64, 512) if WIDE_LANES == 16 else (16, 256)
STRIP = 128  # the most columns of the result in a task
