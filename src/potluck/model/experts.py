"""Paged mixture-of-experts layers: only routed experts are read, and the next layer's are predicted and prefetched."""

from collections.abc import Container
from typing import Any

import torch
from torch import nn

from potluck.memory.tiles import Matrix
from potluck.model.weights import Weights

_PREFETCHED_EXPERTS = 2  # about what the ring of buffers holds
_MAX_PREFETCH_TOKENS = 4  # with more in a pass, there is plenty to read without prefetching
_MIN_ACCURACY = 0.6  # the share of predictions that must be right for prefetching to pay
_DECAY = 0.9  # of the accuracy's moving average


def is_experts(module: nn.Module) -> bool:
    """Whether a module follows transformers' interface for fused experts, in a form that `PagedExperts` computes."""
    flags = all(hasattr(module, flag) for flag in ("has_gate", "has_bias", "is_transposed", "down_proj"))
    return flags and not getattr(module, "has_post_expert_norm", False)


def expert_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


class PagedExperts:
    """A replacement for a stock experts module's `forward`."""

    def __init__(self, stock: Any, weights: Weights, ups: list[Matrix], downs: list[Matrix]) -> None:
        self.matrices = list(zip(ups, downs, strict=True))
        self.stock, self._weights = stock, weights
        self._router: Any = None
        self._following: PagedExperts | None = None
        self._predicted: list[int] = []
        self._accuracy = _MIN_ACCURACY

    def __call__(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        return self.without((), hidden_states, top_k_index, top_k_weights)

    def without(
        self, skipped: Container[int], hidden_states: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        """Run each other expert that any token chose, once, on all of its tokens."""
        choices, order = ids.flatten().sort(stable=True)
        experts, counts = (part.tolist() for part in choices.cpu().unique_consecutive(return_counts=True))
        picks = dict(zip(experts, (order // ids.shape[1]).split(counts), strict=True))
        scales = dict(zip(experts, weights.flatten()[order, None].split(counts), strict=True))
        experts = [expert for expert in experts if expert not in skipped]
        hits = [expert for expert in self._predicted if expert in picks]
        if self._predicted:
            self._accuracy = _DECAY * self._accuracy + (1 - _DECAY) * len(hits) / len(self._predicted)
            self._predicted = []
        experts = hits + [expert for expert in experts if expert not in hits]  # as they will arrive
        shares = {
            matrix: len(picks[expert]) / len(hidden_states) for expert in experts for matrix in self.matrices[expert]
        }
        self._weights.expect(shares | (self._following.predict(hidden_states) if self._following else {}))

        out = torch.zeros_like(hidden_states)
        for expert in experts:
            x = self.run(expert, hidden_states[picks[expert]])
            out.index_add_(0, picks[expert], (x * scales[expert]).to(out.dtype))
        return out

    def predict(self, earlier: torch.Tensor) -> dict[Matrix, float]:
        """The matrices to prefetch, from running this layer's router on the previous layer's input, which is close."""
        if self._router is None or len(earlier) > _MAX_PREFETCH_TOKENS:
            return {}
        weight = self._router.weight
        logits = nn.functional.linear(earlier.to(weight), weight, getattr(self._router, "bias", None))
        self._predicted = logits.amax(0).topk(min(_PREFETCHED_EXPERTS, len(self.matrices))).indices.tolist()
        prefetched = self._predicted if self._accuracy >= _MIN_ACCURACY else []
        return {matrix: 0.0 for expert in prefetched for matrix in self.matrices[expert]}

    def is_transposed(self, matrix: Matrix) -> bool:
        """Whether its rows are its inputs."""
        return self.stock.is_transposed and not matrix.tiles[0].stored.transposed

    def run(self, expert: int, x: torch.Tensor) -> torch.Tensor:
        stock = self.stock
        up, down = self.matrices[expert]
        x = self._weights.multiply(x, up, self.is_transposed(up))
        if stock.has_bias:
            x += getattr(stock, f"{expert_names(stock)[0]}_bias")[expert]
        x = stock._apply_gate(x) if stock.has_gate else stock.act_fn(x)
        x = self._weights.multiply(x, down, self.is_transposed(down))
        return x + stock.down_proj_bias[expert] if stock.has_bias else x


def link_experts(layers: list[nn.Module], width: int) -> None:
    """Tell the experts of a stage's layers about their router, and about those that follow them."""
    previous = None
    for block in (module for layer in layers for module in layer.modules()):
        for paged in (child.forward for child in block.children() if isinstance(child.forward, PagedExperts)):
            for sibling in block.children():
                weight = sibling._parameters.get("weight")
                if weight is not None and weight.shape == (len(paged.matrices), width):
                    paged._router = sibling
            if previous:
                previous._following = paged
            previous = paged
