"""This machine's shard of a model in training: its stages, their parameters, and the memory that they work in."""

import math
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TypeVar

import torch

from potluck.backends.accelerator import explaining_full
from potluck.backends.cpu import scratch
from potluck.model.layer_hooks import LayerHooks
from potluck.model.lora import Lora
from potluck.model.meta_model import MetaModel
from potluck.model.values import read_whole
from potluck.planner.machine import CPU
from potluck.training.backprop.balancing import Balancing, Tally
from potluck.training.backprop.parameters import Flat, Parameters
from potluck.training.backprop.stage import LocalTrainStage
from potluck.training.backprop.step_memory import StepMemory
from potluck.training.backprop.updater import Updater
from potluck.training.optim.optimizers import Update

_ATTEMPTS = 6  # when a card runs out of memory
_Result = TypeVar("_Result")


class Shard:
    def __init__(
        self, meta: MetaModel, hooks: LayerHooks, stages: list[LocalTrainStage], params: Parameters, memory: StepMemory
    ) -> None:
        self.meta, self.hooks, self.stages, self.parameters, self.memory = meta, hooks, stages, params, memory
        self._updater = Updater(params, memory.plan)
        placements = [stage.placement for stage in stages]
        self.full = memory.plan.job.trains(None)  # whether the embedding and the head are trained
        self.needs_loss_scaling = any(placement.dtype == torch.float16 for placement in placements)
        self.has_dropout = _has_dropout(meta)
        self.recurrent = any(meta.recurrent)
        self.balancing: Balancing | None = None
        self._cards = [(placement.tier, placement.accelerator) for placement in placements if placement.accelerator]

    def load(self) -> None:
        """Bring in the state and the weights that will be resident, and fuse the layers."""
        plan = self.memory.plan
        batches = math.ceil(plan.job.step_tokens / self.memory.chunking.micro_tokens)
        self.memory.allot(plan.job.step_tokens, batches, loading=True)
        self.parameters.load()
        for stage in self.stages:
            sum(stage.weights.pager.load())  # runs the generator, which yields its progress
        with self.working(dropout=False):
            for stage in self.stages:
                if stage.layers and plan.job.info.fused:
                    stage.fuse(self.meta.layers, plan)
                    stage.weights.pager.reset()
        self.discard()

    def balance_routers(self, coefficient: float) -> None:
        """From now on add the routers' balancing loss, times this."""
        self.balancing = Balancing(self.meta, coefficient)
        for stage in self.stages:
            stage.balancing = self.balancing

    def tally(self) -> Tally:
        """The routers' choices in this step's forward passes."""
        return self.balancing.tally() if self.balancing else Tally()

    def set_slopes(self, slopes: Sequence[float]) -> None:
        """Give the backward pass the gradient of a token's probability for each expert."""
        if self.balancing:
            self.balancing.slopes = slopes

    def residency(self) -> tuple[int, int]:
        """The bytes of weights that are resident, and of those that are paged."""
        resident_bytes = paged_bytes = 0
        for stage in self.stages:
            homes = stage.weights.pager.homes()
            for tile in (tile for matrix in stage.weights.names for tile in matrix.tiles):
                if tile in homes or stage.weights.is_resident(tile):
                    resident_bytes += tile.stored.size_bytes
                else:
                    paged_bytes += tile.stored.size_bytes
        return resident_bytes, paged_bytes

    def begin(self, tokens: int, batches: int) -> None:
        """Share out the memory for a step of this size."""
        self.parameters.state.check_whole()
        if self.balancing:
            self.balancing.clear()
        self.memory.allot(tokens, batches)

    @contextmanager
    def working(self, dropout: bool) -> Iterator[None]:
        """The context in which the stages run."""
        if self.meta.model.training != dropout:
            self.meta.model.train(dropout)
            for module in self.meta.model.modules():
                if hasattr(module, "correction_coefs"):  # AltUp has no dropout, and would clip its paged weights
                    module.training = False
        # Autograd's own threads would see neither the attention in use nor Ctrl-C.
        with ExitStack() as stack, torch.autograd.set_multithreading_enabled(False), torch.no_grad():
            for stage in self.stages:
                stack.enter_context(stage.weights.backend.fork_rng(dropout))
            token = scratch.source.set(lambda shape: self.memory.store.pool.empty(shape, torch.float32, CPU))
            stack.callback(scratch.source.reset, token)
            yield

    def persist(self, work: Callable[[], _Result], discard: Callable[[], None]) -> _Result:
        """Do work that can be repeated after `discard`, with less of a card's memory each time that it runs out."""
        for _ in range(_ATTEMPTS - 1):
            try:
                return work()
            except RuntimeError as error:
                if not self.ran_out(error):
                    raise
                traceback.clear_frames(error.__traceback__)  # which hold the failed pass's tensors
            discard()
            self._shrink()
        with self._explaining_full():
            return work()

    def _explaining_full(self) -> AbstractContextManager[None]:
        """For work that cannot be repeated: a card that runs out of memory raises a BudgetError."""
        return explaining_full([card for _, card in self._cards])

    def squared_norm(self) -> float:
        with self._explaining_full():
            return self.parameters.gradients.squared_norm()

    def update(self, update: Update) -> None:
        """This changes the state in place, so after a failure only the saved state is of use."""
        with self._explaining_full():
            self.reset_pagers()
            self._updater.update(update)

    def masters(self, changing: bool, only: Collection[str] | None = None) -> Iterator[Flat]:
        if changing:
            self.reset_pagers()
        return self.parameters.masters(changing, only)

    def freeze(self, names: Collection[str]) -> None:
        self.parameters.freeze(names)

    def reset_pagers(self) -> None:
        """Drop what has been read ahead, which goes stale when the master weights change."""
        for stage in self.stages:
            if stage.weights.full:
                stage.weights.pager.reset()

    def reread_frozen(self) -> None:
        """A slice's frozen weights have changed in their file."""
        for stage in self.stages:
            stage.weights.pager.forget()
        layout = self.parameters.layout
        assert layout.frozen
        trained = layout.sources
        for one in layout.frozen.trained:
            if not one.paged and one.names[0] not in trained:
                values = read_whole(layout.frozen.sources[one.names[0]])
                for name in one.names:
                    self.meta.model.get_parameter(name).data.copy_(values)

    def discard(self) -> None:
        self.parameters.clear()
        for stage in self.stages:
            stage.pending.clear()
            stage.mixtures.clear()

    def ran_out(self, error: BaseException) -> bool:
        return any(card.is_full(error) for _, card in self._cards)

    def _shrink(self) -> None:
        """Plan for less of the cards' memory."""
        for stage in self.stages:
            stage.weights.pager.reset()
        for tier, card in self._cards:
            self.memory.shrink(tier, card)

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
