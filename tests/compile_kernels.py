"""Compile the Triton kernels for cards that are not here: `python tests/compile_kernels.py [--all] [TARGET ...]`.

What is compiled is what `launches(card)` launches, in each module of tests/backends/cuda. Each kernel goes to every
target. With --all so does each of its variants, and else the variants are dealt out among the targets.
"""

import argparse
import ast
import importlib
import pkgutil
import re
import runpy
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from potluck.backends import cuda
from potluck.backends.accelerator import Accelerator
from potluck.backends.cuda.kernels import Kernels

KIB = 1024


@dataclass(frozen=True)
class Target:
    gpu: GPUTarget
    shared_bytes: int  # that one program may have
    multiprocessors: int


TARGETS = {
    "sm_75": Target(GPUTarget("cuda", 75, 32), 64 * KIB, 40),
    "sm_86": Target(GPUTarget("cuda", 86, 32), 99 * KIB, 28),
    "sm_90": Target(GPUTarget("cuda", 90, 32), 227 * KIB, 132),
    "sm_120": Target(GPUTarget("cuda", 120, 32), 99 * KIB, 170),
    "gfx1100": Target(GPUTarget("hip", "gfx1100", 32), 64 * KIB, 48),
}


class CompilingCard(Accelerator):
    """A card on the meta device, which notes what Triton's JIT would compile for each launch."""

    def __init__(self, name, thorough=False):
        super().__init__(torch.device("meta"))
        self.name, self.target, self.thorough = name, TARGETS[name], thorough
        self.has_bf16, self.multiprocessors = name != "sm_75", self.target.multiprocessors
        self.is_amd = self.target.gpu.backend == "hip"
        self.variants, self._turns = {}, cycle(TARGETS)
        self.kernels = Kernels(self)

    def trusts(self, path, make_trial):
        return True

    def launch(self, kernel, grid, *arguments, **constants):
        assert all(size <= 65535 for size in grid[1:]), f"{kernel} has the grid {grid}"
        backend = make_backend(self.target.gpu)
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        bound, specialisation, extras = bind(*arguments, **constants)
        options, *described = kernel._pack_args(backend, constants, bound, specialisation, extras)
        variant = Variant(ASTSource(kernel, *described), options, constants, next(self._turns))
        self.variants.setdefault((kernel, repr((specialisation, extras))), variant)

    def compile(self, variant):
        with mock.patch("triton.language.target_info.driver") as driver:  # which a kernel asks for its target
            driver.active.get_current_target.return_value = self.target.gpu
            return triton.compile(variant.source, self.target.gpu, variant.options.__dict__)


@dataclass(frozen=True)
class Variant:
    source: ASTSource
    options: object
    constants: dict
    dealt_to: str  # a target

    def __str__(self):
        types = dict.fromkeys(kind for kind in self.source.signature.values() if str(kind).startswith("*"))
        return " ".join([self.source.name, *types, *(f"{name}={value}" for name, value in self.constants.items())])


def dump(compiled, option):
    """What cuobjdump says of a kernel for an NVIDIA card."""
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(compiled.asm["cubin"])
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, file.name], text=True)


def resources(compiled):
    if "cubin" in compiled.asm:
        registers, spilled = re.search(r"REG:(\d+) STACK:(\d+)", dump(compiled, "-res-usage")).groups()
    else:
        registers, spilled = re.search(r"NumVgprs: (\d+).*?ScratchSize: (\d+)", compiled.asm["amdgcn"], re.S).groups()
    return f"{registers} registers, {spilled} bytes spilled, {compiled.metadata.shared} bytes shared"


def share_of(card):
    """Each kernel's first variant, and those dealt to this target."""
    seen = set()
    for (kernel, _), variant in card.variants.items():
        if card.thorough or kernel not in seen or variant.dealt_to == card.name:
            yield variant
        seen.add(kernel)


def never_launched(card):
    """The kernels in backends/cuda that were not launched, and that no other calls."""
    names = [module.name for module in pkgutil.walk_packages(cuda.__path__, f"{cuda.__name__}.")]
    members = [member for name in names for member in vars(importlib.import_module(name)).values()]
    functions = {member for member in members if isinstance(member, JITFunction)}
    nodes = [node for function in functions for node in ast.walk(function.parse())]
    called = {getattr(node, "id", None) or getattr(node, "attr", None) for node in nodes}
    unlaunched = functions - {kernel for kernel, _ in card.variants}
    return sorted(function.__name__ for function in unlaunched if function.__name__ not in called)


def check(name, thorough, modules, has_every_module):
    """Yield this target's faults."""
    card = CompilingCard(name, thorough)
    for module in modules:
        if "launches" in module:
            module["launches"](card)
    if has_every_module:
        yield from (f"{name}: no launches() reaches {kernel}" for kernel in never_launched(card))
    for variant in share_of(card):
        try:
            compiled = card.compile(variant)
        except Exception as error:  # a compiler may raise anything
            yield f"{name}: {variant} does not compile: {error}\n{error.__cause__ or ''}"
            continue
        print(f"{name}: {variant}: {resources(compiled)}", flush=True)
        if compiled.metadata.shared > card.target.shared_bytes:
            yield f"{name}: {variant} takes {compiled.metadata.shared} bytes of shared memory"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=list(TARGETS), help=", ".join(TARGETS))
    parser.add_argument("--all", action="store_true")
    parser.add_argument("--modules", default="test_*.py", help="a pattern, to compile the kernels of some only")
    options = parser.parse_args()
    paths = sorted((Path(__file__).parent / "backends" / "cuda").glob(options.modules))
    modules = [runpy.run_path(str(path)) for path in paths]
    has_every_module = options.modules == parser.get_default("modules")
    faults = [fault for name in options.targets for fault in check(name, options.all, modules, has_every_module)]
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
