"""Paged stand-ins for a model's linear, embedding and expert modules."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, Protocol

import torch
from torch import nn

from potluck.checkpoint.tensors import StoredTensor
from potluck.errors import UnsupportedError
from potluck.formats import WEIGHT_FORMATS
from potluck.kernels.product import Product
from potluck.memory.disk import Reader
from potluck.memory.tiles import Matrix, Tile, cut
from potluck.model.sources import Source

# While the stock forward runs only to reach the layers or the head, embeddings read nothing.
embeddings_muted = ContextVar("embeddings_muted", default=False)


class TileSource(Protocol):
    """A pager, in RAM or on an accelerator."""

    def read(self, matrix: Matrix) -> Iterator[tuple[Tile, torch.Tensor]]: ...
    def expect(self, matrices: Sequence[Matrix]) -> None: ...
    def load(self) -> Iterator[int]: ...
    def homes(self) -> dict[Tile, str]: ...
    def reset(self) -> None: ...
    def close(self) -> None: ...


class Weights:
    """The matrices of one stage. Modules add theirs, and then the stage's pager is made for the whole list."""

    pager: TileSource

    def __init__(self, product: type[Product], device: torch.device, dtype: torch.dtype, tile_bytes: int) -> None:
        self.device, self.dtype = device, dtype
        self.matrices: list[Matrix] = []
        self._product, self._tile_bytes = product, tile_bytes

    def add(self, source: Source, sparse: bool = False) -> Matrix:
        self.matrices.append(cut(_floating(source), self._tile_bytes, sparse))
        return self.matrices[-1]

    def multiply(self, x: torch.Tensor, matrix: Matrix, transposed: bool = False) -> torch.Tensor:
        """x @ matrix.T, or x @ matrix, for x as (tokens, width). The result is on x's device, in x's dtype."""
        if x.shape[1] != (matrix.rows if transposed else matrix.columns):
            raise ValueError(f"cannot multiply {tuple(x.shape)} with a matrix of {matrix.rows} by {matrix.columns}")
        product = self._product(x.to(self.device, self.dtype), matrix.rows, matrix.columns, transposed)
        for tile, data in self.pager.read(matrix):
            product.add(data, tile.stored.format, tile.first, tile.stored.shape[0])
        return product.out.to(x)


class PagedLinear(nn.Module):
    def __init__(self, stock: Any, source: Source, weights: Weights) -> None:
        super().__init__()
        self.transposed = not isinstance(stock, nn.Linear)  # GPT-2's Conv1D stores (inputs, outputs)
        self.out_features, self.in_features = source.shape[::-1] if self.transposed else source.shape
        self.weight, self.bias = _placeholder(source.shape, weights.dtype), stock.bias
        self.matrix, self.weights = weights.add(source), weights

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        out = self.weights.multiply(x.reshape(-1, x.shape[-1]), self.matrix, self.transposed)
        if self.bias is not None:
            out += self.bias
        return out.view(*x.shape[:-1], self.out_features)


class PagedEmbedding(nn.Embedding):
    """Reads the rows that it is asked for. It goes beneath a family's own subclass, which may scale its result."""

    table: StoredTensor
    reader: Reader

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if embeddings_muted.get():
            return torch.zeros(()).expand(*input.shape, self.embedding_dim)
        ids = input.flatten().tolist()
        if outside := [index for index in ids if not 0 <= index < self.num_embeddings]:
            raise UnsupportedError(
                f"the model has {self.num_embeddings} embeddings and was asked for number {outside[0]}. "
                "Check that its tokenizer is its own."
            )
        rows = {index: self.reader.read_small(self.table.item(index)) for index in set(ids)}
        return torch.stack([rows[index] for index in ids]).to(input.device, self.weight.dtype).view(*input.shape, -1)


def _run_experts(
    stock: Any, weights: Weights, ups: list[Matrix], downs: list[Matrix],
    hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor,
) -> torch.Tensor:  # fmt: skip
    """Run each expert that any token chose, once, on all of its tokens."""
    choices, order = top_k_index.flatten().sort(stable=True)
    experts, counts = (part.tolist() for part in choices.cpu().unique_consecutive(return_counts=True))
    weights.pager.expect([matrix for expert in experts for matrix in (ups[expert], downs[expert])])
    out = torch.zeros_like(hidden_states)
    for expert, picks in zip(experts, order.split(counts), strict=True):
        tokens = picks // top_k_index.shape[1]
        x = weights.multiply(hidden_states[tokens], ups[expert], stock.is_transposed)
        if stock.has_bias:
            x += getattr(stock, f"{paged_names(stock)[0]}_bias")[expert]
        x = stock._apply_gate(x) if stock.has_gate else stock.act_fn(x)
        x = weights.multiply(x, downs[expert], stock.is_transposed)
        if stock.has_bias:
            x += stock.down_proj_bias[expert]
        out.index_add_(0, tokens, (x * top_k_weights.flatten()[picks, None]).to(out.dtype))
    return out


def is_experts(module: nn.Module) -> bool:
    """Whether a module follows transformers' interface for fused experts, in a form that `_run_experts` computes."""
    flags = all(hasattr(module, flag) for flag in ("has_gate", "has_bias", "is_transposed", "down_proj"))
    return flags and not getattr(module, "has_post_expert_norm", False)


def paged_names(module: nn.Module) -> tuple[str, ...]:
    """Which of a stock module's own parameters are read from the checkpoint as they are needed."""
    if is_experts(module):
        return ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
    linear = type(module).forward is nn.Linear.forward or type(module).__name__ == "Conv1D"
    return ("weight",) if linear or isinstance(module, nn.Embedding) else ()


def page(
    module: nn.Module, prefix: str, sources: Mapping[str, Source], weights: Weights, reader: Reader,
    target: Callable[[str], tuple[torch.device, torch.dtype]], skip: Sequence[nn.Module] = (),
) -> nn.Module:  # fmt: skip
    """Give a stock module, and all below it but `skip`, its weights. `target` places those that are not paged."""
    paged = paged_names(module)
    for name, tensor in [*module._parameters.items(), *module._buffers.items()]:
        if tensor is None or name in paged:
            continue
        device, dtype = target(prefix + name)
        value: torch.Tensor = tensor
        if source := sources.get(prefix + name):
            value = torch.cat([reader.read_small(part).to(tensor.dtype) for part in source.parts]).view(source.shape)
        if name in module._buffers:
            module._buffers[name] = value.to(device)
        else:
            module._parameters[name] = nn.Parameter(value.to(device, dtype), requires_grad=False)
    for name, child in module._modules.items():
        if child is not None and child not in skip:
            module._modules[name] = page(child, f"{prefix}{name}.", sources, weights, reader, target, skip)
    if not paged:
        return module

    found = [sources[prefix + name] for name in paged]
    if is_experts(module):
        ups, downs = ([weights.add(one, sparse=True) for one in source.split(source.shape[0])] for source in found)
        module.forward = partial(_run_experts, module, weights, ups, downs)
    elif isinstance(module, nn.Embedding):
        stock = type(module)
        module.__class__ = (
            PagedEmbedding if stock is nn.Embedding else type(stock.__name__, (stock, PagedEmbedding), {})
        )
        module.__dict__.update(table=_floating(found[0])[0], reader=reader)
    else:
        return PagedLinear(module, found[0], weights)
    for name, source in zip(paged, found, strict=True):
        module._parameters[name] = nn.Parameter(
            _placeholder(source.shape, target(prefix + name)[1]), requires_grad=False
        )
    return module


def _placeholder(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Answers questions about a weight's shape. A family that computes with it gets NaN, and fails its self-check."""
    return torch.full((), torch.nan, dtype=dtype).expand(shape)


def _floating(source: Source) -> tuple[StoredTensor, ...]:
    for part in source.parts:
        if part.format not in WEIGHT_FORMATS:
            raise UnsupportedError(
                f"{part.name} is stored as {part.format.name}. potluck reads float32, float16 and bfloat16 weights."
            )
    return source.parts
