"""The state of a stage's mixers, for each sequence. It cannot be truncated, so rolling tokens back needs a snapshot.

A mixer would carry its state from one sequence of a batch into the next, so it runs on each alone. Its projections
before and after the state still take the whole batch at once: a pass reads them once, and a replay does not read them.
"""

import contextlib
import copy
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from potluck.errors import StateLostError, UnsupportedError
from potluck.model.kv_cache import Run
from potluck.model.meta_model import MetaModel
from potluck.model.mixers import CACHE_NAMES, is_stepwise, parameter_names
from potluck.model.paged import PagedLinear

_OUTPUT_PROJECTIONS = ("out_proj", "o_proj")
_MOST_CHUNK_TOKENS = 64  # Mamba 2 pads to whole chunks, and its work and memory grow with their square
_MOST_REREADS = 8  # of a stepwise mixer's inner matrices in a pass. Past that they are expanded once


@dataclass
class _Inputs:
    """A mixer's arguments for some tokens, and those projections of its hidden state that have been computed."""

    hidden: torch.Tensor  # (1, tokens, width)
    named: dict[str, Any]
    projected: dict[nn.Module, torch.Tensor] = field(default_factory=dict)

    def __len__(self) -> int:
        return self.hidden.shape[1]

    def __getitem__(self, span: slice) -> "_Inputs":
        def cut(value: Any) -> Any:
            is_by_token = isinstance(value, torch.Tensor) and value.shape[:2] == (1, len(self))
            return value[:, span] if is_by_token else value

        named = {name: cut(value) for name, value in self.named.items()}
        return _Inputs(cut(self.hidden), named, {linear: cut(value) for linear, value in self.projected.items()})

    def detached(self) -> "_Inputs":
        """A copy, where views would keep a whole batch's activations alive."""
        projected = {linear: value.clone() for linear, value in self.projected.items()}
        return _Inputs(self.hidden.clone(), self.named, projected)


class _Mixer:
    """A stock mixer that can run on part of a batch, and leave out its output projection."""

    def __init__(self, module: nn.Module) -> None:
        self.stock, self._module = module.forward, module
        self._chunk_tokens: int | None = getattr(module, "chunk_size", None)
        self._is_stepwise = is_stepwise(module)
        linears = {name: child for name, child in module.named_children() if isinstance(child, PagedLinear)}
        self._output = next((linears[name] for name in _OUTPUT_PROJECTIONS if name in linears), None)
        self._inner = [linears[name] for name in ("x_proj", "dt_proj") if name in linears]
        self._running: tuple[_Inputs, slice, torch.Tensor] | None = None  # a batch, part of it, and that part's input
        self._deferred: torch.Tensor | None = None
        self._extra_outputs: int | None = None  # how many follow the first, if it returns a tuple
        for linear in linears.values():
            linear.forward = partial(self._project, linear)  # type: ignore[method-assign]

    def mix(self, inputs: _Inputs, parts: Sequence[tuple[slice, Any]]) -> list[torch.Tensor]:
        """Run each span of the inputs with its cache. The results have not been through the output projection."""
        with contextlib.ExitStack() as stack:
            if self._is_stepwise and len(inputs) > 1:
                parts = [(slice(at, at + 1), cache) for span, cache in parts for at in range(span.start, span.stop)]
                for linear in self._inner if len(inputs) > _MOST_REREADS else ():
                    stack.enter_context(linear.expanded())
            return [self._mix(inputs, span, cache) for span, cache in parts]

    def finish(self, results: Sequence[torch.Tensor]) -> Any:
        out = results[0] if len(results) == 1 else torch.cat(list(results), dim=1)
        out = self._output(out) if self._output else out
        return out if self._extra_outputs is None else (out, *[None] * self._extra_outputs)

    def _mix(self, inputs: _Inputs, span: slice, cache: Any) -> torch.Tensor:
        own = inputs[span]
        self._running = inputs, span, own.hidden
        self._set_chunk(min(len(own), _MOST_CHUNK_TOKENS))
        try:
            out = self.stock(own.hidden, **own.named | {name: cache for name in CACHE_NAMES if name in own.named})
            if isinstance(out, tuple):
                out, self._extra_outputs = out[0], len(out) - 1
            if self._output and out is not self._deferred:
                raise UnsupportedError("its recurrent layers go on after their output projection")
            return out
        finally:
            self._running = self._deferred = None
            self._set_chunk(self._chunk_tokens)

    def _set_chunk(self, tokens: int | None) -> None:
        if self._chunk_tokens and tokens:
            self._module.__dict__["chunk_size"] = min(tokens, self._chunk_tokens)

    def _project(self, linear: PagedLinear, x: torch.Tensor) -> torch.Tensor:
        if self._running is None:
            return PagedLinear.forward(linear, x)
        inputs, span, hidden = self._running
        if linear is self._output:
            self._deferred = x
            return x
        if x is not hidden:
            return PagedLinear.forward(linear, x)
        if linear not in inputs.projected:
            inputs.projected[linear] = PagedLinear.forward(linear, inputs.hidden)
        return inputs.projected[linear][:, span]


@dataclass
class _State:
    cache: Any  # transformers' own
    length: int = 0
    # From before the tentative tokens, if there are any: the cache, its length, and each mixer's inputs since.
    snapshot: Any = None
    snapshot_length: int = 0
    calls: list[tuple[_Mixer, int, _Inputs]] = field(default_factory=list)  # with the position of the first token

    def settle(self) -> None:
        self.snapshot, self.calls = None, []


class Recurrence:
    """The mixers of a range of layers, and their state for each sequence."""

    def __init__(self, meta: MetaModel, layers: range) -> None:
        self._meta = meta
        self._states: dict[int, _State] = {}
        self._runs: Sequence[Run] = ()
        self._modules = [module for index in layers for module in meta.mixers[index]]
        for module in self._modules:
            module.forward = partial(self._forward, _Mixer(module), parameter_names(type(module)))

    @property
    def lengths(self) -> list[int]:
        """The tokens behind each state that is held, snapshots included."""
        states = self._states.values()
        snapshots = [state.snapshot_length for state in states if state.snapshot is not None]
        return [state.length for state in states] + snapshots

    def advance(self, runs: Sequence[Run], tentative: Container[int]) -> None:
        """Count a pass's tokens, and take the snapshots that it needs."""
        for run in runs if self._modules else ():
            if run.ancestry:
                raise UnsupportedError("recurrent layers cannot check a tree of tokens, only a chain.")
            if run.sequence not in self._states:
                self._states[run.sequence] = _State(self._meta.new_cache())
            state = self._states[run.sequence]
            if run.sequence not in tentative:
                state.settle()
            elif state.snapshot is None:
                state.snapshot, state.snapshot_length = copy.deepcopy(state.cache), state.length
            state.length += run.tokens

    @contextlib.contextmanager
    def running(self, runs: Sequence[Run]) -> Iterator[None]:
        """The layers run once on these tokens inside it. Outside, the mixers are the stock ones."""
        self._runs = runs
        try:
            yield
        finally:
            self._runs = ()

    def can_keep(self, sequence: int, length: int) -> bool:
        state = self._states.get(sequence)
        if state is None or length == state.length:
            return True
        return state.snapshot is not None and state.snapshot_length <= length < state.length

    def keep(self, sequence: int, length: int) -> None:
        """Go back to `length` tokens, by replaying the mixers from the snapshot."""
        if (state := self._states.get(sequence)) is None:
            return
        if length < state.length:
            state.cache, state.length = state.snapshot, length
            for mixer, start, inputs in state.calls:
                if kept := len(range(start, min(length, start + len(inputs)))):
                    mixer.mix(inputs[:kept], [(slice(0, kept), state.cache)])
        state.settle()

    def fork(self, source: int, target: int) -> None:
        if state := self._states.get(source):
            cache, snapshot = copy.deepcopy((state.cache, state.snapshot))
            self._states[target] = _State(cache, state.length, snapshot, state.snapshot_length, list(state.calls))

    def cache_of(self, sequence: int, length: int) -> Any:
        """The state after `length` tokens, or None if these layers have no mixers."""
        state = self._states.get(sequence)
        if self._modules and (state is None or state.length != length):
            raise StateLostError(f"sequence {sequence} has no state after {length} tokens.")
        return state.cache if state else None

    def restart(self, sequence: int, length: int) -> Any:
        """An empty cache, which the caller fills with the state after `length` tokens."""
        self._states[sequence] = _State(self._meta.new_cache(), length)
        return self._states[sequence].cache

    def free(self, sequence: int) -> None:
        self._states.pop(sequence, None)

    def clear(self) -> None:
        self._states.clear()

    def _forward(self, mixer: _Mixer, names: Sequence[str], *positional: Any, **named: Any) -> Any:
        if not self._runs:
            return mixer.stock(*positional, **named)
        named |= zip(names, positional, strict=False)
        inputs = _Inputs(named.pop(names[0]), named)
        states = [(run, self._states[run.sequence]) for run in self._runs]
        results = mixer.mix(inputs, [(run.span, state.cache) for run, state in states])
        for run, state in states:
            if state.snapshot is not None:
                own = inputs[run.span]
                state.calls.append((mixer, run.start, own if len(states) == 1 else own.detached()))
        return mixer.finish(results)
