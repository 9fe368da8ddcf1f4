"""A card that runs potluck's Triton kernels: a real one if there is one, and else the CPU with Triton's interpreter."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from potluck.backends.accelerator import Accelerator
from potluck.backends.cuda.backend import Cuda
from potluck.units import GIB

REAL = torch.cuda.is_available()
DTYPE = torch.float16  # the interpreter's bf16 products are wrong


class InterpretedCard(Accelerator):
    has_bf16 = False
    multiprocessors = 4

    def __init__(self, size_bytes=GIB):
        super().__init__(torch.device("cpu"))
        self.name, self.size_bytes = "interpreter", size_bytes
        self._graph = None

    def free_bytes(self):
        return self.size_bytes

    def launch(self, kernel, grid, *arguments, **constants):
        work = partial(_interpret, kernel[tuple(grid)], *arguments, **constants)
        work() if self._graph is None else self._graph.append(work)

    def capture(self, work):
        """As in a CUDA graph, nothing is run, and a replay uses the same memory with none of the Python around it."""
        graph = self._graph = []
        try:
            with _Recording(graph):
                work()
        finally:
            self._graph = None
        return lambda: [node() for node in graph]

    def upload(self, source, target=None):
        assert self._graph is None, "a graph cannot hold an upload"
        return super().upload(source, target)


def _interpret(launch, *arguments, **constants):
    """The interpreter patches Triton's language at each call of a function. Once for each module is enough."""
    from triton.runtime import interpreter

    patch, scopes = interpreter._patch_lang, {}

    def patch_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch(function)
        return scopes[function.__module__]

    with mock.patch.object(interpreter, "_patch_lang", patch_once):
        launch(*arguments, **constants)


class _Recording(TorchDispatchMode):
    def __init__(self, graph):
        super().__init__()
        self._graph = graph

    def __torch_dispatch__(self, operator, types, arguments=(), named=None):
        work = partial(operator, *arguments, **named or {})
        if operator._schema.is_mutable:
            self._graph.append(work)
            return (named or {}).get("out", arguments[0])
        result = work()
        assert isinstance(result, torch.Tensor), f"{operator} would wait for the card"
        if not operator.is_view and "empty" not in operator.__name__:
            self._graph.append(lambda: result.copy_(work()))
        return result


def kernel_card(trusting=True):
    """A `trusting` card takes every fast path untried, so that a test sees that path's own results."""
    pytest.importorskip("triton")
    from potluck.backends.cuda.kernels import Kernels

    card = Cuda(0) if REAL else InterpretedCard()
    card.kernels = Kernels(card)
    if trusting:
        card.trusts = lambda path, make_trial: True
    return card
