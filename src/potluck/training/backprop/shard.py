"""This machine's shard of a model in training: its stages, their parameters, and the memory that they work in."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from potluck.backends.cpu import scratch
from potluck.model.layer_hooks import LayerHooks
from potluck.model.lora import Lora
from potluck.model.meta_model import MetaModel
from potluck.planner.machine import CPU
from potluck.training.backprop.parameters import Parameters
from potluck.training.backprop.stage import LocalTrainStage
from potluck.training.backprop.step_memory import StepMemory
from potluck.training.optim.optimizers import Update


class Shard:
    def __init__(
        self, meta: MetaModel, hooks: LayerHooks, stages: list[LocalTrainStage], params: Parameters, memory: StepMemory
    ) -> None:
        self.meta, self.hooks, self.stages, self.parameters, self.memory = meta, hooks, stages, params, memory
        placements = [stage.placement for stage in stages]
        self.full = stages[0].weights.full  # whether the matrices themselves are trained
        self.needs_loss_scaling = any(placement.dtype == torch.float16 for placement in placements)
        self.has_dropout = _has_dropout(meta)
        self.recurrent = any(meta.recurrent)
        self._cards = [(placement.tier, placement.accelerator) for placement in placements if placement.accelerator]

    def begin(self, tokens: int, batches: int) -> None:
        """Share out the memory for a step of this size."""
        self.memory.allot(tokens, batches)

    @contextmanager
    def working(self, dropout: bool) -> Iterator[None]:
        """The context in which the stages run."""
        cards = [card.device.index for _, card in self._cards if card.device.type == "cuda"]
        if self.meta.model.training != dropout:
            self.meta.model.train(dropout)
        # Autograd's own threads would see neither the attention in use nor Ctrl-C.
        with torch.random.fork_rng(cards, dropout), torch.autograd.set_multithreading_enabled(False), torch.no_grad():
            token = scratch.source.set(lambda shape: self.memory.store.pool.empty(shape, torch.float32, CPU))
            try:
                yield
            finally:
                scratch.source.reset(token)

    def squared_norm(self) -> float:
        return self.parameters.gradients.squared_norm()

    def update(self, update: Update) -> None:
        self.reset_pagers()
        self.parameters.update(update)

    def reset_pagers(self) -> None:
        """Drop what has been read ahead, which goes stale when the master weights change."""
        if self.full:
            for stage in self.stages:
                stage.weights.pager.reset()

    def discard(self) -> None:
        self.parameters.clear()
        for stage in self.stages:
            stage.pending.clear()

    def ran_out(self, error: BaseException) -> bool:
        return any(card.is_full(error) for _, card in self._cards)

    def shrink(self) -> None:
        """Plan for less of the cards' memory."""
        for stage in self.stages:
            stage.weights.pager.reset()
        for tier, card in self._cards:
            tier.shrink()
            card.release()

    def close(self) -> None:
        self.discard()
        self.memory.store.close()
        for stage in self.stages:
            stage.weights.pager.close()
        for _, card in self._cards:
            card.release()
            card.limit(None)


def _has_dropout(meta: MetaModel) -> bool:
    own = {key: rate for key, rate in meta.config.to_dict().items() if not key.startswith(("summary", "classifier"))}
    rates = [rate for name, rate in own.items() if "drop" in name or "jitter" in name]
    rates += [module.dropout for module in meta.model.modules() if isinstance(module, Lora)]
    return any(isinstance(rate, float) and rate > 0 for rate in rates)
