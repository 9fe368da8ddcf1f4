"""The loss and its gradient, over slices of the vocabulary, so that all of a token's logits never exist at once."""

from collections.abc import Iterator
from contextlib import nullcontext

import torch

from potluck.backprop.weights import LearningWeights, add_outer
from potluck.errors import UnsupportedError
from potluck.kernels.product import widened
from potluck.memory.pager import Phase
from potluck.memory.shelf import Shelf
from potluck.model.gates import Gates
from potluck.model.paged import PagedLinear
from potluck.planner.training import LOGITS_IN_SLICE


class Head:
    def __init__(self, gates: Gates, linear: PagedLinear, weights: LearningWeights, shelf: Shelf) -> None:
        self._gates, self._linear, self._weights, self._shelf = gates, linear, weights, shelf
        probe = torch.linspace(-40, 40, 2 * linear.out_features).view(2, -1)
        whole, part = gates.after_head(probe.clone()), gates.after_head(probe[1:, 1:].clone())
        if linear.transposed or whole.shape != probe.shape or not torch.allclose(whole[1:, 1:], part):
            raise UnsupportedError("its logits depend on each other, so the loss cannot be taken in slices")
        self._plain = torch.equal(whole, probe)

    def loss(
        self, hidden: torch.Tensor, targets: torch.Tensor, scale: float | None, taped: bool
    ) -> tuple[float, torch.Tensor | None]:
        """The summed loss of the last layer's outputs. With a `scale`, also the gradient of that many times it."""
        weights = self._weights
        hidden = hidden.to("cpu", torch.float32).requires_grad_(scale is not None)
        with torch.set_grad_enabled(scale is not None):
            normed = self._gates.before_head(hidden.clone())
        x, targets = normed.detach().to(weights.device, weights.dtype), targets.to(weights.device)
        total = torch.full((len(x),), -torch.inf, device=x.device)  # the logarithm of each token's sum
        chosen = torch.zeros_like(total)
        for index, data in self._tiles(Phase.FORWARD):
            for first, values in self._slices(index, data, len(x)):
                products = self._products(x, first, values)
                if taped and scale is not None:
                    self._shelf.put(("logits", first), products, weights.levels)
                logits = self._logits(products)
                total = torch.logaddexp(total, logits.logsumexp(1))
                inside, columns = _find(targets, first, len(values))
                chosen += logits.gather(1, columns)[:, 0].where(inside, 0)
        if scale is not None:
            normed.backward(self._back(x, targets, total, scale, taped).to(normed))
        return float((total - chosen).cpu().double().sum()), hidden.grad

    def _back(
        self, x: torch.Tensor, targets: torch.Tensor, total: torch.Tensor, scale: float, taped: bool
    ) -> torch.Tensor:
        weights, matrix, bias = self._weights, self._linear.matrix, self._linear.bias
        result = torch.zeros_like(x, dtype=torch.float32)
        for index, data in self._tiles(Phase.BACKWARD):
            with weights.gradient(matrix, index) if weights.learns else nullcontext() as own:
                for first, values in self._slices(index, data, len(x)):
                    span = slice(first, first + len(values))
                    if taped:
                        self._shelf.fetch([("logits", span.start), ("logits", span.stop)])
                    products = (
                        self._shelf.take(("logits", first), x.device) if taped else self._products(x, first, values)
                    )
                    gradient = self._slope(products, total, *_find(targets, first, len(values)), scale).to(x.dtype)
                    add_outer(result, gradient.T, values)
                    if own is not None:
                        add_outer(own[first - matrix.tiles[index].first :][: len(values)], gradient, x)
                    if bias is not None and bias.requires_grad:
                        bias.grad = torch.zeros_like(bias) if bias.grad is None else bias.grad
                        bias.grad[span] += gradient.sum(0).to(bias)
        return result

    def _slope(
        self, products: torch.Tensor, total: torch.Tensor, inside: torch.Tensor, columns: torch.Tensor, scale: float
    ) -> torch.Tensor:
        """The gradient of a slice of products: the probabilities, less one at the target."""
        with torch.enable_grad():
            logits = self._logits(products.requires_grad_(not self._plain))
        slope = (logits.sub_(total[:, None]) if self._plain else logits - total[:, None]).exp_()
        slope.scatter_add_(1, columns, -inside[:, None].float()).mul_(scale)
        return slope if self._plain else torch.autograd.grad(logits, products, slope)[0]

    def _tiles(self, phase: Phase) -> Iterator[tuple[int, torch.Tensor]]:
        return enumerate(data for _, data in self._weights.tiles(self._linear.matrix, phase))

    def _slices(self, index: int, data: torch.Tensor, tokens: int) -> Iterator[tuple[int, torch.Tensor]]:
        tile = self._linear.matrix.tiles[index]
        most = max(1, LOGITS_IN_SLICE // tokens)
        for top, values in widened(data, tile.stored.format, tile.stored.shape[0], self._weights.dtype, most):
            yield tile.first + top, values

    def _products(self, x: torch.Tensor, first: int, values: torch.Tensor) -> torch.Tensor:
        products, bias = x @ values.T, self._linear.bias
        return products if bias is None else products.add_(bias[first : first + len(values)].to(x))

    def _logits(self, products: torch.Tensor) -> torch.Tensor:
        return products.float() if self._plain else self._gates.after_head(products.to(torch.float32, copy=True))


def _find(targets: torch.Tensor, first: int, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Whether each target is in a slice, and its column there, or else any column."""
    columns = targets - first
    return (columns >= 0) & (columns < count), columns.clamp(0, count - 1)[:, None]
