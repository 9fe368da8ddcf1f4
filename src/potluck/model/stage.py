"""A stage: a range of a model's layers, with the state that they keep for each sequence."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch

from potluck.backends.cpu.backend import HOST
from potluck.errors import UnsupportedError
from potluck.memory.blocks import BlockStore
from potluck.memory.pager import Pager
from potluck.model import fused
from potluck.model.attention_hooks import NoCache, attention_in_use
from potluck.model.cached_attention import CachedAttention, hook_attention
from potluck.model.experts import PagedExperts
from potluck.model.forward_batch import ForwardBatch
from potluck.model.kv_cache import KVCache, Run
from potluck.model.layer_hooks import Call, LayerHooks
from potluck.model.meta_model import MetaModel
from potluck.model.recurrent import Recurrence
from potluck.model.weights import Weights
from potluck.model.whole import whole_bytes
from potluck.planner import budget
from potluck.planner.model_info import ModelInfo

_BATCH_SEQUENCES = 4  # from this many in a pass, the read-ahead is deepened
Homes = Mapping[int | None, Mapping[tuple[str, str], int]]


class Stage(Protocol):
    layers: range

    def pass_tokens(self) -> int:
        """The most tokens that `forward` takes at once."""

    def forward(self, hidden: torch.Tensor, batch: ForwardBatch) -> torch.Tensor:
        """Run the layers on (tokens, width)."""

    def can_keep(self, sequence: int, length: int) -> bool: ...

    def keep(self, sequence: int, slots: Sequence[int]) -> None:
        """Forget all of a sequence but one path from its first token."""

    def fork(self, source: int, target: int) -> None: ...

    def free(self, sequence: int) -> None: ...

    def reset(self, error: BaseException | None) -> None:
        """Drop every sequence after a failed pass. If `error` arose here and a retry may work, raise StateLostError."""

    def homes(self) -> Homes:
        """For each layer, and None for the head: bytes by kind of place (vram, ram, disk or member) and its name."""

    def close(self) -> None: ...


class LocalStage:
    """Layers on one of this machine's processors, inside the budget of its tier. With none, it holds only the head."""

    def __init__(
        self, meta: MetaModel, hooks: LayerHooks, info: ModelInfo, weights: Weights, store: KVCache | None = None
    ) -> None:
        layers, accelerator = weights.placement.layers, weights.placement.accelerator
        self.layers, self.weights, self.accelerator = layers, weights, accelerator
        self.store = store or KVCache(_open_blocks(weights, info), HOST)
        self._meta, self._hooks, self._info, self._tier = meta, hooks, info, weights.placement.tier
        self._state_bytes = sum(info.layers[index].fixed_bytes for index in layers if meta.recurrent[index])
        self._recurrence = Recurrence(meta, layers)
        self._reads_further = False
        if layers and layers.start not in info.cuts:
            raise UnsupportedError(f"layer {layers.start} needs more of the layers before it than a stage is given.")
        hook_attention(meta.stock_layers[layers.start : layers.stop])
        self.fused = None
        if layers and not accelerator:
            self.fused = fused.fuse(meta, hooks, weights, self.store, self._attend)

    def run_plainly(self) -> None:
        """From now on use the stock layers, and round no activations: that would magnify the smallest difference."""
        self.fused, self.weights.exact = None, True
        for module in (module for index in self.layers for module in self._meta.layers[index].modules()):
            if isinstance(module.forward, PagedExperts):
                module.forward.fused = None

    def load(self) -> Iterator[int]:
        """Read the resident weights, and yield the size of each tile."""
        if not self.accelerator:
            # Building the stage took memory, may have compiled a kernel, and read a few tiles for a self-check.
            pagers = [pager for pager in self.weights.pagers if isinstance(pager, Pager)]
            self._tier.observe(untouched_bytes=sum(pager.untouched_bytes for pager in pagers))
        self._reserve(1)
        for pager in self.weights.pagers:
            yield from pager.load()

    def homes(self) -> Homes:
        resident = self.weights.pager.homes()
        found = defaultdict[int | None, Counter[str]](Counter)
        for matrix, name in self.weights.names.items():
            layer = self._meta.layer_of(name)
            for tile in matrix.tiles:
                found[layer][resident.get(tile, "disk")] += tile.stored.size_bytes
        places = {self.accelerator.name: ("vram", self.accelerator.name)} if self.accelerator else {}
        places |= {"RAM": ("ram", ""), "disk": ("disk", "")}
        return {
            layer: {home: own[place] for place, home in places.items() if own[place]} for layer, own in found.items()
        }

    def pass_tokens(self) -> int:
        # A long prompt may take half of what is flexible, as resident weights are worth little while it runs.
        free_bytes = max(self._tier.idle_bytes, self._tier.flexible_bytes // 2)
        return budget.pass_tokens(self._info, free_bytes, accelerated=False)

    def forward(self, hidden: torch.Tensor, batch: ForwardBatch) -> torch.Tensor:
        runs = self.store.begin(batch)
        if not self.layers:
            return hidden
        if self._info.scored_bytes:
            if any(run.ancestry for run in runs):
                raise UnsupportedError("layers with indexers cannot check a tree of tokens, only a chain.")
            self._tier.reserve((self, "indexer"), self._info.scored_bytes * max(run.stop for run in runs))
        self._recurrence.advance(runs, batch.tentative_sequences())
        self._read_further(len(runs) >= _BATCH_SEQUENCES and self._tier.idle_bytes < 0)
        self._reserve(len(batch))
        if (out := self._run_fused(runs, hidden, batch)) is not None:
            return out
        hidden = hidden.to(self.weights.device, self.weights.dtype)
        calls = self._calls(batch)
        with self._recurrence.running(runs):
            for index in self.layers:
                hidden = self._attend(index, runs, hidden, calls[index])
        return hidden

    def can_keep(self, sequence: int, length: int) -> bool:
        return self._recurrence.can_keep(sequence, length)

    def keep(self, sequence: int, slots: Sequence[int]) -> None:
        self.store.keep(sequence, slots)
        self._recurrence.keep(sequence, len(slots))

    def fork(self, source: int, target: int) -> None:
        self.free(target)
        self.store.fork(source, target)
        if self._state_bytes:
            self._recurrence.fork(source, target)
            self._reserve(0)

    def recurrent_state(self, sequence: int, length: int) -> Any:
        return self._recurrence.cache_of(sequence, length)

    def restore_state(self, sequence: int, length: int, fill: Callable[[Any], Any]) -> None:
        """Give a sequence a stored state. Its room is made first."""
        cache = self._recurrence.restart(sequence, length)
        self._reserve(0)
        fill(cache)

    def free(self, sequence: int) -> None:
        self.store.free(sequence)
        self._recurrence.free(sequence)

    def reset(self, error: BaseException | None) -> None:
        self.store.clear()
        self._recurrence.clear()
        for pager in self.weights.pagers:
            pager.reset()

    def close(self) -> None:
        self.store.clear()
        self._recurrence.clear()
        for pager in self.weights.pagers:
            pager.close()

    def _run_fused(self, runs: list[Run], hidden: torch.Tensor, batch: ForwardBatch) -> torch.Tensor | None:
        """The output of fused layers, if there are some that take this pass."""
        if not self.fused:
            return None
        hidden = hidden.to(self.weights.device, self.weights.dtype)
        return self.fused.layers.forward(self.layers, runs, hidden, batch)

    def _read_further(self, wanted: bool) -> None:
        """Deepen the read-ahead. A batch's attention uses no weights for a long while, and the disk should not idle."""
        if wanted != self._reads_further and isinstance(self.weights.pager, Pager):
            size_bytes = budget.further_bytes(self._info, self._tier.flexible_bytes) if wanted else 0
            self.weights.pager.read_further(size_bytes)
            self._tier.reserve((self, "further"), size_bytes)
            self._reads_further = wanted

    def _reserve(self, tokens: int) -> None:
        lengths = self._recurrence.lengths
        states_bytes = max(0, len(lengths) - 1) * self._state_bytes  # the first is among the fixed bytes
        if self._meta.is_whole:
            states_bytes += whole_bytes(self._meta.config, lengths, tokens)
        self._tier.reserve(self, self._pass_bytes(tokens) + states_bytes)

    def _pass_bytes(self, tokens: int) -> int:
        return budget.pass_bytes(self._info, self.store.read_bytes, tokens)

    def _calls(self, batch: ForwardBatch) -> dict[int, Call]:
        return self._hooks.calls(batch, self.layers)

    def _attend(self, index: int, runs: list[Run], hidden: torch.Tensor, call: Call) -> torch.Tensor:
        token = attention_in_use.set(CachedAttention(self.store, runs, index))
        try:
            return self._hooks.run_layer(index, hidden, call, NoCache(call.named.get("position_ids")))
        finally:
            attention_in_use.reset(token)


def _open_blocks(weights: Weights, info: ModelInfo) -> BlockStore:
    """A draft model reads its small KV cache several times a step, so that grows in small steps and spills last."""
    if weights.placement.pinned:
        return BlockStore(weights.levels, budget.least_tile_bytes(info), displaces=True)
    return BlockStore(weights.levels, max(weights.tile_bytes, info.kv_bytes))
