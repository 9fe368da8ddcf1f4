"""A stage on an accelerator, whose memory may run out, and whose weights are dear to move."""

import traceback
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import torch

from potluck.backends.accelerator import Accelerator
from potluck.backends.limits import FEW_TOKENS
from potluck.errors import BudgetError, StateLostError
from potluck.memory.device_pager import DevicePager
from potluck.model.card.kv_cache import PagedKVCache, open_kv_cache
from potluck.model.card.layer import can_fuse_on_card
from potluck.model.card.step import CardHead, CardStep
from potluck.model.card.trial import checked_head, checked_step, trusts_graphs
from potluck.model.forward_batch import ForwardBatch
from potluck.model.kv_cache import Run
from potluck.model.layer_hooks import Call, LayerHooks, moved
from potluck.model.meta_model import MetaModel
from potluck.model.stage import LocalStage
from potluck.model.weights import Weights
from potluck.planner import budget
from potluck.planner.model_info import ModelInfo

_RESIDENT_TOKENS, _STREAMING_TOKENS = 256, 4096  # of a prompt's chunk: enough to fill a card, and to hide PCIe


class CardStage(LocalStage):
    accelerator: Accelerator

    def __init__(self, meta: MetaModel, hooks: LayerHooks, info: ModelInfo, weights: Weights) -> None:
        # A card holds the activations of all of a token's experts at once.
        values = max(layer.matmul_inputs + layer.matmul_outputs for layer in info.layers) if info.has_experts else 0
        info = replace(info, token_bytes=max(info.token_bytes, values * weights.dtype.itemsize))
        super().__init__(meta, hooks, info, weights, open_kv_cache(weights, info))
        self._decoded_tokens = self._logit_rows = 0  # the most so far

    @cached_property
    def step(self) -> CardStep | None:
        """The fused layers. Their trial uses weights, so it waits until those are loaded or needed."""
        if not self.layers or not isinstance(self.store, PagedKVCache) or not can_fuse_on_card(self._meta):
            return None
        if self._tier.room_for(self) < self._pass_bytes(2 * FEW_TOKENS):  # for the workspace, and for the trial
            return None
        with torch.inference_mode():
            step = checked_step(self._meta, self._hooks, self.weights, self.store, self._attend)
        self._tier.reserve((self, "workspace"), step.workspace.size_bytes if step else 0)
        return step

    @cached_property
    def head(self) -> CardHead | None:
        """For the last stage, if the logits can stay on its card."""
        if not self.step or self._meta.model.get_output_embeddings().weights is not self.weights:
            return None
        return checked_head(self._meta, self._hooks, self.weights)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        assert self.head
        if len(hidden) > self._logit_rows:
            self._logit_rows = len(hidden)
            self._tier.reserve((self, "logits"), budget.logits_bytes(self._info, len(hidden)))
        return self.head(hidden)

    def load(self) -> Iterator[int]:
        while True:
            try:
                yield from super().load()
                self._try_fast_paths()
                return
            except RuntimeError as error:
                if not self.accelerator.is_full(error):
                    raise
            self.weights.pager.reset()
            self._shrink()

    def pass_tokens(self) -> int:
        """Weights that a prompt pushes out must cross PCIe twice more, and the KV cache must not leave at all."""
        tier = self._tier
        tokens = _RESIDENT_TOKENS if tier.idle_bytes >= 0 else _STREAMING_TOKENS
        taken_bytes = min(tokens * self._info.token_bytes, tier.room_for(self) // 2)
        return budget.pass_tokens(self._info, max(tier.idle_bytes, taken_bytes), accelerated=True)

    def forward(self, hidden: torch.Tensor, batch: ForwardBatch) -> torch.Tensor:
        self._try_fast_paths()
        return super().forward(hidden, batch)

    def reset(self, error: BaseException | None) -> None:
        super().reset(error)
        if error and self.accelerator.is_full(error):
            traceback.clear_frames(error.__traceback__)  # which hold the failed pass's tensors
            self._shrink()
            raise StateLostError(f"{self.accelerator.name} ran out of memory.") from error

    def close(self) -> None:
        self.step = self.head = None
        super().close()
        self.accelerator.release()
        self.accelerator.limit(None)

    @property
    def _pager(self) -> DevicePager:
        pager = self.weights.pager_in_use
        assert isinstance(pager, DevicePager)
        return pager

    def _try_fast_paths(self) -> None:
        """Graphs can be tried only once the dense weights are resident."""
        step, _ = self.step, self.head
        if step and step.replays is None and self._pager.has_all_dense:
            assert isinstance(self.store, PagedKVCache)
            with torch.inference_mode():
                step.replays = trusts_graphs(step, self._meta, self._hooks, self.weights, self.store, self._attend)

    def _run_fused(self, runs: list[Run], hidden: torch.Tensor, batch: ForwardBatch) -> torch.Tensor | None:
        if isinstance(self.store, PagedKVCache):
            self.store.bring_back(runs)
        self._pager.fill_if_all_fit()
        return self.step.forward(runs, hidden, self._hooks.first_call(batch)) if self.step else None

    def _shrink(self) -> None:
        """Plan for less of the accelerator's memory than there seemed to be."""
        self._decoded_tokens = 0
        while self._tier.flexible_bytes >= self._pass_bytes(budget.LEAST_PASS_TOKENS):
            self._tier.shrink()
            self.accelerator.release()
            try:
                return self._reserve(0)  # weights may take the room of the KV cache, which has gone
            except RuntimeError as error:
                if not self.accelerator.is_full(error):
                    raise
        raise BudgetError(
            f"{self.accelerator.name} keeps running out of memory. Close other programs that use it, "
            "lower --vram, or pass --device cpu."
        )

    def _reserve(self, tokens: int) -> None:
        if tokens <= FEW_TOKENS:  # drafts vary in size, and weights must not come and go with them
            tokens = self._decoded_tokens = max(tokens, self._decoded_tokens)
        super()._reserve(tokens)

    def _calls(self, batch: ForwardBatch) -> dict[int, Call]:
        return moved(super()._calls(batch), self.weights.device, self.weights.dtype)
