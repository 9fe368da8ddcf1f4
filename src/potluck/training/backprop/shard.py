"""This machine's share of a model in training: its stages, their parameters, and the memory that they work in."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from potluck.backends.cpu import scratch
from potluck.model.layer_hooks import LayerHooks
from potluck.model.lora import Lora
from potluck.model.meta_model import MetaModel
from potluck.planner.machine import CPU, Placement
from potluck.training.backprop.parameters import Parameters
from potluck.training.backprop.stage import LocalTrainStage
from potluck.training.backprop.step_memory import StepMemory
from potluck.training.optim.optimizers import Update


class Shard:
    def __init__(
        self, meta: MetaModel, hooks: LayerHooks, placements: Sequence[Placement], stages: Sequence[LocalTrainStage],
        parameters: Parameters, memory: StepMemory,
    ) -> None:  # fmt: skip
        self.hooks, self.stages, self.parameters, self.memory = hooks, stages, parameters, memory
        self.learns = stages[0].weights.learns  # whether the matrices themselves are trained
        self.needs_loss_scaling = any(placement.dtype == torch.float16 for placement in placements)
        self.has_dropout, self.recurrent = _has_dropout(meta), any(meta.recurrent)
        self.on_layer: Callable[[], None] = lambda: None
        self._model, self._placements = meta.model, placements
        self._cards = [(placement.tier, placement.accelerator) for placement in placements if placement.accelerator]

    def begin(self, tokens: int, batches: int) -> None:
        """Share out the memory for a step of this size."""
        self.memory.share(tokens, batches)
        for placement, stage in zip(self._placements, self.stages, strict=True):
            stage.allotment, stage.on_layer = self.memory.allotments[placement.tier], self._between_layers

    @contextmanager
    def working(self, noisy: bool) -> Iterator[None]:
        """The stages run inside this. `noisy` turns dropout on."""
        cards = [placement.device.index for placement in self._placements if placement.device.type == "cuda"]
        if self._model.training != noisy:
            self._model.train(noisy)
        # Autograd's own threads would see neither the attention in use nor Ctrl-C.
        with torch.random.fork_rng(cards, noisy), torch.autograd.set_multithreading_enabled(False), torch.no_grad():
            token = scratch.source.set(lambda shape: self.memory.store.pool.empty(shape, torch.float32, CPU))
            try:
                yield
            finally:
                scratch.source.reset(token)

    def squared_norm(self) -> float:
        return self.parameters.gradients.squared_norm()

    def update(self, update: Update) -> None:
        self.forget_reads()
        self.parameters.update(update)

    def forget_reads(self) -> None:
        """Before the masters change, which makes stale what has been read ahead."""
        for stage in self.stages if self.learns else ():
            stage.weights.pager.reset()

    def discard(self) -> None:
        self.parameters.clear()
        for stage in self.stages:
            stage.clear()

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

    def _between_layers(self) -> None:
        self.memory.watch()
        self.on_layer()


def _has_dropout(meta: MetaModel) -> bool:
    rates = [rate for name, rate in meta.config.to_dict().items() if _is_noise(name)]
    rates += [module.dropout for module in meta.model.modules() if isinstance(module, Lora)]
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


def _is_noise(setting: str) -> bool:
    return ("drop" in setting or "jitter" in setting) and not setting.startswith(("summary", "classifier"))
