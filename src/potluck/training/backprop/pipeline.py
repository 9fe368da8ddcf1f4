"""The embedding, the stages and the head, in training: from examples to a loss, gradients and an update."""

import itertools
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Protocol, TypeVar

import torch

from potluck.cache import seed_of
from potluck.data.examples import Example
from potluck.model.forward_batch import ForwardBatch
from potluck.model.layer_hooks import moved
from potluck.planner.machine import CPU
from potluck.planner.step_cost import save_interval_s
from potluck.planner.train_memory import HEAD_BATCHES, Chunking
from potluck.training.backprop.balancing import Tally, WholeExample
from potluck.training.backprop.head import Head
from potluck.training.backprop.layout import Layout
from potluck.training.backprop.objective import Objective, count_terms, summed_loss, token_weights
from potluck.training.backprop.parameters import Flat
from potluck.training.backprop.shard import Shard
from potluck.training.backprop.stage import MicroBatch, TrainStage
from potluck.training.optim.optimizers import Update

_Item = TypeVar("_Item")
_Work = tuple[MicroBatch, list[Example]]


class RemoteShard(TrainStage, Protocol):
    """Layers on other machines, with their own parameters and optimiser. Any method may raise StateLostError."""

    layout: Layout  # of the whole model
    needs_loss_scaling: bool
    state_bytes: int
    messages_bytes: int  # the RAM that this machine needs for their messages
    copy_s: float  # an estimate of what `copy_state` takes

    def fit(self, chunking: Chunking) -> Chunking:
        """A chunking that these machines can take too, and that keeps them all at work."""

    def begin(self, tokens: int, batches: int) -> None: ...
    def tally(self) -> Tally: ...
    def set_slopes(self, slopes: Sequence[float]) -> None: ...
    def squared_norm(self) -> float: ...
    def update(self, update: Update) -> None: ...
    def discard(self) -> None: ...
    def masters(self, changing: bool, only: Collection[str] | None = None) -> Iterator[Flat]: ...
    def freeze(self, names: Collection[str]) -> None: ...

    def copy_state(self, path: Path) -> str:
        """Write their parts of a file of state, and return a mark that names this copy."""

    def commit(self) -> None:
        """The copy is now the saved one."""


class TrainingPipeline:
    def __init__(self, shard: Shard, chunking: Chunking, remote: RemoteShard | None = None) -> None:
        """`remote` comes before this machine's layers."""
        self.parameters = shard.parameters
        self.layout = remote.layout if remote else shard.parameters.layout
        self.chunking = remote.fit(chunking) if remote else chunking
        self.needs_loss_scaling = shard.needs_loss_scaling or bool(remote and remote.needs_loss_scaling)
        self.on_layer: Callable[[float], None] = lambda done: None  # gets the fraction of this call that is done
        self.balancing_loss: float | None = None  # the routers', in the last call of `learn`, without its coefficient
        self._shard, self._remote = shard, remote
        self._head = Head(shard.meta, shard.hooks, shard.stages[-1])
        if remote:  # members cannot tell that a layer's arguments depend on weights trained here, so check it now
            with torch.enable_grad():
                moved(shard.hooks.calls(ForwardBatch.text(0, 0, 3), range(len(shard.meta.layers))), CPU, torch.float32)
        self._parts: list[Shard | RemoteShard] = [remote, shard] if remote else [shard]
        self._stages: list[TrainStage] = [remote] if remote else []
        self._stages += [stage for stage in shard.stages if stage.layers]

    def loss(self, examples: Sequence[Example], objective: Objective | None = None) -> float:
        """The summed loss, without dropout. With no objective it is the cross-entropy of the trained tokens."""
        return self._attempt(examples, None, None, objective)

    def learn(
        self, examples: Sequence[Example], scale: float, seed: str | None, objective: Objective | None = None
    ) -> float:
        """The summed loss. The gradients are now those of scale * loss. Dropout needs a `seed` that names the step."""
        self.discard()
        if not (balancing := self._shard.balancing):
            return self._attempt(examples, scale, seed, objective)
        total = self._attempt([*map(WholeExample.like, examples)], scale, seed, objective)
        assert self.balancing_loss is not None
        return total + balancing.coefficient * self.balancing_loss * count_terms(examples, objective)

    def squared_norm(self) -> float:
        return sum(part.squared_norm() for part in self._parts)

    def update(self, update: Update) -> None:
        for part in self._parts:
            part.update(update)

    def masters(self, changing: bool, only: Collection[str] | None = None) -> Iterator[Flat]:
        """The master weights, or `only` some, in no set order. If `changing`, writes to them are kept."""
        if changing:
            self.discard()
        for part in self._parts:
            yield from part.masters(changing, only)

    def freeze(self, names: Collection[str]) -> None:
        for part in self._parts:
            part.freeze(names)

    def reread_frozen(self) -> None:
        self._shard.reread_frozen()

    def discard(self) -> None:
        """Drop the gradients."""
        for part in self._parts:
            part.discard()

    @contextmanager
    def saving(self) -> Iterator[tuple[Path, str | None]]:
        """Give a file with the whole state, and its mark. Inside, the caller records that it is the saved one."""
        with self.parameters.state.saving() as path:
            yield path, self._remote.copy_state(path) if self._remote else None
        if self._remote:
            self._remote.commit()

    def save_interval_s(self, last_save_s: float) -> float:
        if remote := self._remote:
            return save_interval_s(remote.state_bytes, last_save_s or remote.copy_s)
        return save_interval_s(self.parameters.state.resident_bytes, last_save_s)

    @property
    def _micro_tokens(self) -> int:
        return min(self.chunking.micro_tokens, self._shard.memory.chunking.micro_tokens)

    def _attempt(
        self, examples: Sequence[Example], scale: float | None, seed: str | None, objective: Objective | None
    ) -> float:
        return self._shard.persist(lambda: self._run(examples, scale, seed, objective), self.discard)

    def _run(
        self, examples: Sequence[Example], scale: float | None, seed: str | None, objective: Objective | None
    ) -> float:
        shard = self._shard
        dropout = shard.has_dropout and seed is not None
        # Recurrent state would run on into the next example. Dropout must not depend on what an example is next to.
        micro_tokens = 0 if dropout or shard.recurrent else self._micro_tokens
        # A micro-batch has whole terms of the objective, or else a part of one.
        bundles = _pack_terms(examples, micro_tokens, lambda one: [one], objective)
        packed = [own for bundle in bundles for own in _pack(bundle, micro_tokens, len)]
        units = sum(len(stage.layers) for stage in shard.stages) + (1 if self._remote else 0)
        groups = list(_pack_terms(enumerate(packed), self.chunking.sweep_tokens, lambda pair: pair[1], objective))
        runs, balancing = len(packed) * units, shard.balancing
        if scale is not None:
            runs += len(packed) * (units - sum(len(stage.layers) for stage in shard.stages if stage.forward_only))
            runs += units * sum(map(len, groups[1:])) if balancing else 0
        done = itertools.count(1)
        for stage in self._stages:
            stage.on_layer = lambda: self.on_layer(next(done) / runs)
        for part in self._parts:
            part.begin(sum(map(len, examples)), len(packed))

        def work_of(group: Sequence[tuple[int, list[Example]]]) -> list[_Work]:
            return [
                (MicroBatch(number, _forward_batch(own), seed_of(f"{seed} {number}") if dropout else None), own)
                for number, own in group
            ]

        total, weight = 0.0, None
        with shard.working(dropout):
            if balancing and scale is not None:
                weight = balancing.coefficient * scale * count_terms(examples, objective)
                for group in groups[1:]:  # no gradient is known until the whole step's choices have been counted
                    deque(self._forward(work_of(group), learn=False), maxlen=0)
            for group in groups:
                total += self._accumulate(work_of(group), scale, objective, weight if group is groups[0] else None)
        return total

    def _forward(self, work: Sequence[_Work], learn: bool) -> Iterator[torch.Tensor]:
        hidden: Iterator[torch.Tensor] = map(self._embed, work)
        for stage in self._stages:
            hidden = stage.forward([batch for batch, _ in work], hidden, learn)
        return hidden

    def _balance(self, outputs: Iterator[torch.Tensor], weight: float) -> Iterator[torch.Tensor]:
        """Wait until the layers have run, and prepare the gradient of `weight` times the balancing loss."""
        arrived = list(outputs) if self._remote else [next(outputs)]
        tally = sum((part.tally() for part in self._parts), Tally())
        self.balancing_loss = tally.loss
        for part in self._parts:
            part.set_slopes((weight * tally.slopes()).tolist())
        return itertools.chain(arrived, outputs)

    def _accumulate(
        self, work: Sequence[_Work], scale: float | None, objective: Objective | None, balancing_weight: float | None
    ) -> float:
        """One accumulation group: its micro-batches all go forward, and then all go backward."""
        losses: list[torch.Tensor] = []  # of each token. Reading them waits for a card, so that comes last
        batches = [batch for batch, _ in work]
        hidden = self._forward(work, scale is not None)
        if balancing_weight is not None:
            hidden = self._balance(hidden, balancing_weight)
        gradients = self._through_head(work, hidden, scale, objective, losses)
        if scale is not None:
            for stage in reversed(self._stages):
                gradients = stage.backward(batches, gradients)
        for number, gradient in enumerate(gradients):
            if self._shard.full or self._shard.hooks.has_token_rows:
                with torch.enable_grad():
                    embedded = self._embed(work[number])
                embedded.backward(gradient.to(embedded))
        self.parameters.collect(None)
        self.parameters.gradients.flush()
        return sum(float(loss.cpu().double().sum()) for loss in losses)

    def _embed(self, work: _Work) -> torch.Tensor:
        batch, examples = work
        if batch.dropout_seed is not None:
            torch.manual_seed(batch.dropout_seed - 1)
        return self._shard.hooks.embed([token for one in examples for token in one.inputs.tolist()], batch.step)

    def _through_head(
        self,
        work: Sequence[_Work],
        outputs: Iterator[torch.Tensor],
        scale: float | None,
        objective: Objective | None,
        losses: list[torch.Tensor],
    ) -> Iterator[torch.Tensor]:
        """Yield the gradient of each output, if there is a scale. Only trained tokens need logits."""
        last = self._shard.stages[-1]
        most = 0 if self._remote else HEAD_BATCHES * self._micro_tokens  # other machines wait for each gradient
        terms = _terms(zip(work, outputs, strict=True), lambda pair: pair[0][1], objective)
        packs = _pack(terms, most, lambda term: sum(len(output) for _, output in term))
        groups = (list(itertools.chain(*pack)) for pack in packs)
        first = next(groups)  # the layers have all run by now, and let go of their weights
        with last.weights.holding(last.allotment.holds_head):
            for group in itertools.chain([first], groups):
                examples = [one for (_, own), _ in group for one in own]
                counted = torch.cat([torch.as_tensor(one.counted) for one in examples])
                targets = torch.cat([torch.as_tensor(one.targets) for one in examples])[counted].long()
                hidden = torch.cat([output for _, output in group]).to(self._head.device)
                rows = counted.nonzero()[:, 0].to(hidden.device)
                weigh = partial(token_weights, objective, examples) if objective else None
                loss, gradient = self._head.loss(hidden.index_select(0, rows), targets, scale, weigh)
                losses.append(summed_loss(objective, examples, loss) if objective else loss)
                if gradient is not None:
                    hidden.zero_().index_copy_(0, rows, gradient.to(hidden))
                    yield from hidden.split([len(output) for _, output in group])


def _forward_batch(examples: Sequence[Example]) -> ForwardBatch:
    sequences = (ForwardBatch.text(number, 0, len(one))[: len(one.inputs)] for number, one in enumerate(examples))
    return sum(sequences, ForwardBatch())


def _terms(
    items: Iterable[_Item], examples_of: Callable[[_Item], Sequence[Example]], objective: Objective | None
) -> Iterator[list[_Item]]:
    """The shortest runs of items that hold whole terms of the objective."""
    together = objective.together if objective else 1
    run: list[_Item] = []
    for item in items:
        run.append(item)
        if sum(len(examples_of(one)) for one in run) % together == 0:
            yield run
            run = []


def _pack_terms(
    items: Iterable[_Item], most: int, examples_of: Callable[[_Item], Sequence[Example]], objective: Objective | None
) -> Iterator[list[_Item]]:
    """Consecutive groups of at most `most` tokens, which never part the examples of one term."""

    def tokens(run: list[_Item]) -> int:
        return sum(len(one) for item in run for one in examples_of(item))

    for runs in _pack(_terms(items, examples_of, objective), most, tokens):
        yield list(itertools.chain(*runs))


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
        if total >= most:  # without waiting for the next
            yield group
            group, total = [], 0
    if group:
        yield group
