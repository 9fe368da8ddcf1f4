"""Mixers: the modules of a layer that carry a state from token to token, such as Mamba's or a short convolution."""

import inspect
from functools import cache
from typing import Any

from torch import nn

CACHE_NAMES = ("cache", "past_key_values", "cache_params", "layer_past")


def find_mixers(module: nn.Module) -> list[nn.Module]:
    if _is_mixer(module):
        return [module]
    return [mixer for child in module.children() for mixer in find_mixers(child)]


def is_stepwise(module: nn.Module) -> bool:
    """Whether it must be given one token at a time. Mamba 1's scan of several tokens starts from an empty state."""
    return hasattr(module, "time_step_rank") and not hasattr(module, "chunk_size")


def _is_mixer(module: nn.Module) -> bool:
    """Nearly all have a convolution. Lightning attention has none, and decays its state by `slope_rate`."""
    has_state = "slope_rate" in module._buffers or any(isinstance(child, nn.Conv1d) for child in module.children())
    return has_state and not set(CACHE_NAMES).isdisjoint(parameter_names(type(module)))


def parameter_names(module_class: Any) -> tuple[str, ...]:
    """Those of its `forward`, after `self`."""
    return _names(module_class.forward)


@cache
def _names(function: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)[1:]
