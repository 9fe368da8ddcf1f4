"""The embedding, the stages and the head, in training: from examples to a loss, gradients and an update."""

import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch

from potluck.backprop.head import Head
from potluck.backprop.parameters import Parameters
from potluck.backprop.rooms import Rooms
from potluck.backprop.stage import LocalLearningStage, MicroBatch
from potluck.cache import digest
from potluck.data.examples import Example
from potluck.errors import BudgetError
from potluck.kernels import scratch
from potluck.model.assemble import CPU, Seat
from potluck.model.gates import Gates
from potluck.model.skeleton import Skeleton
from potluck.model.step import Step
from potluck.optim.rules import Update
from potluck.planner.training import HEAD_BATCHES, Grain

_Item = TypeVar("_Item")
_Work = tuple[MicroBatch, list[Example]]
_SHRINK, _ATTEMPTS = 0.85, 6  # of a card's budget, each time that it runs out


class LearningChain:
    def __init__(
        self, skeleton: Skeleton, gates: Gates, stages: Sequence[tuple[Seat, LocalLearningStage]], head: Head,
        parameters: Parameters, rooms: Rooms, grain: Grain, noisy: bool,
    ) -> None:  # fmt: skip
        """`noisy` says whether the model has dropout."""
        self.parameters, self.rooms, self.grain = parameters, rooms, grain
        self.needs_loss_scaling = any(seat.dtype == torch.float16 for seat, _ in stages)
        self.on_layer: Callable[[float], None] = lambda share: None  # is told how much of the present call is done
        self._model, self._gates, self._head, self._noisy = skeleton.model, gates, head, noisy
        self._seats, self._stages = [seat for seat, _ in stages], [stage for _, stage in stages]
        self._recurrent = any(skeleton.recurrent)

    def loss(self, examples: Sequence[Example]) -> float:
        """The summed loss of the trained tokens, without dropout."""
        return self._attempt(examples, None, "")

    def learn(self, examples: Sequence[Example], scale: float, noise: str) -> float:
        """The summed loss. The gradients are now those of `scale` times it. `noise` names the step, for dropout."""
        self.discard()
        return self._attempt(examples, scale, noise)

    def squared_norm(self) -> float:
        return self.parameters.gradients.squared_norm()

    def update(self, update: Update) -> None:
        if self._stages[0].weights.learns:
            for stage in self._stages:
                stage.weights.pager.reset()  # what it has read ahead is about to be stale
        self.parameters.update(update)

    def discard(self) -> None:
        """Drop the gradients."""
        self.parameters.clear()

    def close(self) -> None:
        self.discard()
        self.rooms.shelf.close()
        for seat, stage in zip(self._seats, self._stages, strict=True):
            stage.weights.pager.close()
            if seat.accelerator:
                seat.accelerator.release()
                seat.accelerator.limit(None)

    def _attempt(self, examples: Sequence[Example], scale: float | None, noise: str) -> float:
        for _ in range(_ATTEMPTS):
            try:
                return self._run(examples, scale, noise)
            except RuntimeError as error:
                full = [seat for seat in self._seats if seat.accelerator and seat.accelerator.is_full(error)]
                if not full:
                    raise
                traceback.clear_frames(error.__traceback__)  # which hold the failed pass's tensors
            self.discard()
            for seat, stage in zip(self._seats, self._stages, strict=True):
                stage.weights.pager.reset()
                if seat.accelerator:
                    seat.tier.capacity_bytes -= int(max(0, seat.tier.flexible_bytes) * (1 - _SHRINK))
                    seat.accelerator.release()
        raise BudgetError("the card keeps running out of memory. Close other programs that use it, or lower --vram.")

    def _run(self, examples: Sequence[Example], scale: float | None, noise: str) -> float:
        noisy = self._noisy and scale is not None
        # Recurrent state would run on into the next example. Dropout must not depend on what an example is next to.
        groups = list(_pack(examples, 0 if noisy or self._recurrent else self.grain.micro_tokens, len))
        sweeps = list(_pack(enumerate(groups), self.grain.sweep_tokens, lambda group: sum(map(len, group[1]))))
        self.rooms.share(sum(map(len, examples)), len(groups))
        total, visits, done = 0.0, len(groups) * self._stages[-1].layers.stop * (1 if scale is None else 2), 0

        def count() -> None:
            nonlocal done
            self.rooms.watch()
            self.on_layer((done := done + 1) / visits)

        for seat, stage in zip(self._seats, self._stages, strict=True):
            stage.allotment, stage.on_layer = self.rooms.allotments[seat.tier], count
        with self._mode(noisy):
            for sweep in sweeps:
                seeds = [int(digest(f"{noise} {number}")[:15], 16) if noisy else None for number, _ in sweep]
                work = [(MicroBatch(_step(group), seed), group) for (_, group), seed in zip(sweep, seeds, strict=True)]
                total += self._sweep(work, scale)
        return total

    def _sweep(self, work: Sequence[_Work], scale: float | None) -> float:
        losses: list[float] = []
        hidden: Iterable[torch.Tensor] = map(self._embed, work)
        for stage in self._stages:
            hidden = stage.forward([batch for batch, _ in work], hidden, scale is not None)
        gradients = self._through_head(work, iter(hidden), scale, losses)
        for stage in reversed(self._stages) if scale is not None else ():
            gradients = stage.backward(gradients)
        for number, gradient in enumerate(gradients):
            if self._stages[0].weights.learns:
                with torch.enable_grad():
                    embedded = self._embed(work[number])
                embedded.backward(gradient.to(embedded))
        self.parameters.collect(None)
        self.parameters.gradients.settle()
        return sum(losses)

    def _embed(self, work: _Work) -> torch.Tensor:
        batch, examples = work
        if batch.noise is not None:
            torch.manual_seed(batch.noise - 1)
        return self._gates.embed([token for one in examples for token in one.inputs.tolist()], batch.step)

    def _through_head(
        self, work: Sequence[_Work], outputs: Iterator[torch.Tensor], scale: float | None, losses: list[float]
    ) -> Iterator[torch.Tensor]:
        """Yield the gradient of each output, if there is a scale. Only trained tokens need logits."""
        last = self._stages[-1]
        most = HEAD_BATCHES * self.grain.micro_tokens
        groups = _pack(zip(work, outputs, strict=True), most, lambda pair: len(pair[1]))
        first = next(groups)  # the layers have all run by now, and let go of their weights
        with last.weights.holding(last.allotment.holds_head):
            for group in (group for part in ([first], groups) for group in part):
                examples = [one for (_, own), _ in group for one in own]
                counted, targets = (
                    torch.cat([torch.as_tensor(getattr(one, name)) for one in examples])
                    for name in ("counted", "targets")
                )
                hidden = torch.cat([output for _, output in group]).cpu()
                taped = last.allotment.taped_share == 1
                loss, gradient = self._head.loss(hidden[counted], targets[counted].long(), scale, taped)
                losses.append(loss)
                if gradient is not None:
                    hidden.zero_()[counted] = gradient.to(hidden)
                    yield from hidden.split([len(output) for _, output in group])

    @contextmanager
    def _mode(self, noisy: bool) -> Iterator[None]:
        cards = [seat.device.index for seat in self._seats if seat.device.type == "cuda"]
        if self._model.training != noisy:
            self._model.train(noisy)
        # Autograd's own threads would see neither the attention in use nor Ctrl-C.
        with torch.random.fork_rng(cards, noisy), torch.autograd.set_multithreading_enabled(False), torch.no_grad():
            token = scratch.source.set(lambda shape: self.rooms.shelf.pool.empty(shape, torch.float32, CPU))
            try:
                yield
            finally:
                scratch.source.reset(token)


def _step(examples: Sequence[Example]) -> Step:
    return sum((Step.text(number, 0, len(one))[: len(one.inputs)] for number, one in enumerate(examples)), Step())


def _pack(items: Iterable[_Item], most: int, size: Callable[[_Item], int]) -> Iterator[list[_Item]]:
    """Consecutive groups whose sizes add up to at most `most`. A larger item is a group by itself."""
    group: list[_Item] = []
    total = 0
    for item in items:
        if group and total + size(item) > most:
            yield group
            group, total = [], 0
        group.append(item)
        total += size(item)
    if group:
        yield group
