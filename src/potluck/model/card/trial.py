"""Checking the fused layers, and their graphs, against the stock layers on the user's own card."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch

from potluck.backends.verdicts import Trial
from potluck.cache import digest
from potluck.model.card.kv_cache import PagedKVCache
from potluck.model.card.step import CardHead, CardStep
from potluck.model.forward_batch import ForwardBatch
from potluck.model.fused import TRIAL_SEQUENCE, RunStock
from potluck.model.kv_cache import Run
from potluck.model.layer_hooks import Call, LayerHooks, moved
from potluck.model.meta_model import MetaModel
from potluck.model.weights import Weights, self_draft_in_use

_INPUT_SCALE = 0.02  # small, so that rounding the residual does not hide what the layer adds
# On SmolLM2's weights, a stock layer in bf16 is 0.015 from float32. The CPU's experts round activations to 8 bits.
_TOLERANCES = {torch.bfloat16: 0.1, torch.float16: 0.04, torch.float32: 0.04}
_NEAR_TIE = 0.95  # of the weight that the best experts have


def checked_step(
    meta: MetaModel, hooks: LayerHooks, weights: Weights, store: PagedKVCache, run_stock: RunStock
) -> CardStep | None:
    """A stage's fused layers, if one of each kind agrees with the stock layer and is no slower."""
    card = weights.placement.accelerator
    assert card
    step = CardStep(
        meta, hooks.calls(ForwardBatch.text(TRIAL_SEQUENCE, 0, 1), weights.placement.layers), weights, store
    )
    if not _for_both_copies(step.can_launch):
        return None
    for index, name in _samples(step, meta, weights):
        if not card.trusts(f"fused {name}", _LayerTrials(meta, hooks, weights, store, run_stock, index).against_stock):
            return None
    return step


def trusts_graphs(
    step: CardStep, meta: MetaModel, hooks: LayerHooks, weights: Weights, store: PagedKVCache, run_stock: RunStock
) -> bool:
    """Whether a replayed layer of each kind agrees with one that is launched. The dense weights must be resident."""
    card = weights.placement.accelerator
    assert card
    return all(
        card.trusts(f"graph of a {name}", _LayerTrials(meta, hooks, weights, store, run_stock, index).replayed)
        for index, name in _samples(step, meta, weights)
    )


def _samples(step: CardStep, meta: MetaModel, weights: Weights) -> Iterator[tuple[int, str]]:
    """A layer of each kind, and a name for all that its verdicts depend on."""
    for kind in dict.fromkeys(type(layer.mlp) for layer in step.layers.values()):
        alike = [index for index, layer in step.layers.items() if type(layer.mlp) is kind]
        index = alike[len(alike) // 2]  # the first and last layers have outliers, which magnify rounding
        shapes = digest(repr({name: weight.shape for name, weight in meta.layers[index].named_parameters()}))
        yield index, f"{meta.family} layer ({step.layers[index].mlp}, {step.heads}, {weights.dtype}, {shapes[:8]})"


def checked_head(meta: MetaModel, hooks: LayerHooks, weights: Weights) -> CardHead | None:
    """The head on the card, if it agrees with the stock one. The layers' trials cover its kernels at other lengths."""
    card, head = weights.placement.accelerator, CardHead(meta, weights)
    assert card

    def make_trial() -> Trial:
        hidden = _noise(2, meta.config.hidden_size)
        fast = torch.inference_mode()(lambda length: head(card.upload(hidden[:length])))
        plain = torch.inference_mode()(lambda length: hooks.head(hidden[:length]))
        return Trial(fast, plain, _TOLERANCES[weights.dtype], None, (1, 2))

    path = f"fused {meta.family} head ({meta.config.hidden_size} to {head.projection.width}, {weights.dtype})"
    return head if _for_both_copies(head.projection.can_launch) and card.trusts(path, make_trial) else None


def _noise(tokens: int, width: int) -> torch.Tensor:
    return torch.randn(tokens, width, generator=torch.Generator().manual_seed(0))


def _for_both_copies(check: Callable[[], bool]) -> bool:
    """Whether something holds for the model's weights, and for the self-draft's if there is one."""
    for is_self_draft in (False, True):
        token = self_draft_in_use.set(is_self_draft)
        try:
            if not check():
                return False
        finally:
            self_draft_in_use.reset(token)
    return True


class _LayerTrials:
    """Each way gives what one layer adds to a new sequence."""

    def __init__(
        self, meta: MetaModel, hooks: LayerHooks, weights: Weights, store: PagedKVCache, run_stock: RunStock, index: int
    ) -> None:
        self._hooks, self._weights, self._store, self._run_stock, self._index = hooks, weights, store, run_stock, index
        self._calls: dict[int, Call] = {}
        self._step = CardStep(meta, {index: self._call(1)}, weights, store)
        self._router = getattr(meta.layers[index].mlp, "gate", None)
        self._hidden = (_INPUT_SCALE * _noise(65, meta.config.hidden_size)).to(weights.dtype).float()
        self._tolerance = _TOLERANCES[weights.dtype]

    def against_stock(self) -> Trial:
        """If either way must wait for weights or for the CPU's experts, a race would time only that."""
        pager = self._weights.pager_in_use
        is_resident = all(pager.keeps(tile) for matrix in self._weights.matrices for tile in matrix.tiles)
        return Trial(self._fused, self._stock, self._tolerance, 1 if is_resident else None)

    def replayed(self) -> Trial:
        def replay(length: int) -> torch.Tensor:
            if length not in warmed:
                warmed.add(length)
                self._fused(length, replays=True)
            return self._fused(length, replays=True)

        warmed: set[int] = set()
        return Trial(replay, self._fused, self._tolerance, None, (1, 2, 63, 64))

    def _fused(self, length: int, replays: bool = False) -> torch.Tensor:
        self._step.replays = replays
        return self._added(length, lambda runs, hidden: self._step.forward(runs, hidden, self._call(length)))

    def _stock(self, length: int) -> torch.Tensor:
        device, dtype = self._weights.device, self._weights.dtype
        call = moved({0: self._call(length)}, device, dtype)[0]
        with ExitStack() as stack:
            if self._router:
                stack.enter_context(self._router.register_forward_hook(self._follow_near_ties))
            return self._added(length, lambda runs, x: self._run_stock(self._index, runs, x.to(device, dtype), call))

    @torch.inference_mode()
    def _added(self, length: int, run: Callable[[list[Run], torch.Tensor], torch.Tensor | None]) -> torch.Tensor:
        hidden = self._hidden[:length]
        try:
            out = run(self._store.begin(ForwardBatch.text(TRIAL_SEQUENCE, 0, length)), hidden)
        finally:
            self._store.free(TRIAL_SEQUENCE)
        if out is None:
            raise torch.OutOfMemoryError("out of memory for the KV cache of a trial")
        return out.cpu().float() - hidden

    def _follow_near_ties(self, router: Any, inputs: Any, outputs: Any) -> tuple[torch.Tensor, ...]:
        """Where rounding could decide between experts, the stock router chooses as the fused one just did."""
        assert self._step.last_ids is not None
        logits, weights, ids = outputs
        shares, fused = logits.float().softmax(1), self._step.last_ids.long()
        is_near = shares.gather(1, fused).sum(1) >= _NEAR_TIE * shares.gather(1, ids).sum(1)
        chosen = fused.where(is_near[:, None], ids)
        scale = weights.sum(1, keepdim=True) / shares.gather(1, ids).sum(1, keepdim=True)
        return logits, (shares.gather(1, chosen) * scale).to(weights.dtype), chosen

    def _call(self, length: int) -> Call:
        if length not in self._calls:
            batch = ForwardBatch.text(TRIAL_SEQUENCE, 0, length)
            self._calls[length] = self._hooks.calls(batch, range(self._index, self._index + 1))[self._index]
        return self._calls[length]
