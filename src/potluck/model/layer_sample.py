"""A model cut down to one layer of each kind, so that checking it costs the same however deep it is."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

from torch import nn

from potluck.model.meta_model import MetaModel

_NUMBERINGS = ("idx", "index", "layer_id", "layer_num")  # in the names of settings that differ in every layer


def keep_sample(meta: MetaModel) -> None:
    """Make all layers but the first of each kind and the last hand on their input. Call it before `assemble`."""
    depth = getattr(meta.config, "num_hidden_layers", None)
    stacks = [one for one in meta.model.modules() if isinstance(one, nn.ModuleList) and len(one) == depth]
    layers = list(stacks[0]) if meta.is_whole and stacks else meta.layers
    types = getattr(meta.config, "layer_types", None) or ()
    firsts: dict[Hashable, nn.Module] = {}
    for index, layer in enumerate(layers):
        firsts.setdefault((tuple(types[index : index + 1]), _kind(layer)), layer)
    latest: Any = None  # some families' layers return more than the hidden state

    def run(forward: Callable[..., Any], *positional: Any, **named: Any) -> Any:
        nonlocal latest
        latest = forward(*positional, **named)
        return latest

    def skip(hidden_states: Any, *_: Any, **__: Any) -> Any:
        return (hidden_states, *latest[1:]) if isinstance(latest, tuple) else hidden_states

    kept = {*firsts.values(), layers[-1]}
    for layer in layers:
        layer.forward = functools.partial(run, layer.forward) if layer in kept else skip


def _kind(layer: nn.Module) -> tuple[Any, ...]:
    """Its modules' classes and discrete settings, and its parameters' shapes."""
    settings = [
        (prefix, type(module), name, value)
        for prefix, module in layer.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, int | str | None) and not any(mark in name for mark in _NUMBERINGS)
    ]
    return tuple(settings), tuple((name, weight.shape) for name, weight in layer.named_parameters())
