"""torch's own operations on the stand-in, counted as CUDA would run them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from bench.counts.card import StandIn, is_pinned
from bench.counts.values import address, are_indices, held, is_weights, touched_bytes

aten = torch.ops.aten
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "set_"}
_ALLOCATIONS |= {"resize_", "record_stream"}
_SHAPED_BY_VALUES = {"nonzero", "masked_select", "_unique2", "unique_consecutive", "unique_dim", "bincount", "equal"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}  # which take indices from RAM too
_GATHERS = {"index", "index_select", "gather", "embedding"}
_SCATTERS = {"index_put_", "_index_put_impl_", "index_copy_", "index_add_", "index_fill_", "scatter_", "scatter_add_"}
_OVERWRITES = {"copy_", "fill_", "zero_", "zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}


@contextlib.contextmanager
def counting(card: StandIn) -> Iterator[None]:
    with _Functions(), _Operators(card):
        yield


class _Functions(TorchFunctionMode):
    """Where torch takes another way for the meta device than for CUDA, before any operator is called."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (torch.tensor, torch.as_tensor) and str(kwargs.get("device")) == "meta":
            if not isinstance(args[0], torch.Tensor):
                return function(*args, **kwargs | {"device": "cpu"}).to("meta")
        elif function is torch.Tensor.data_ptr and args[0].is_meta:
            return address(args[0])
        elif function is torch.Tensor.new_tensor and args[0].is_meta:
            return torch.tensor(args[1], dtype=kwargs.get("dtype", args[0].dtype)).to("meta")
        elif function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and args[0].is_meta:
            parts = args[1] if isinstance(args[1], tuple) else (args[1],)
            index = tuple(torch.tensor(part) if isinstance(part, list | range) and part else part for part in parts)
            args = (args[0], index, *args[2:])
        elif function is torch.nn.functional.scaled_dot_product_attention and args[0].is_meta:
            return _fused_attention(*args, **kwargs)
        return function(*args, **kwargs)


def _fused_attention(query: Any, key: Any, value: Any, attn_mask: Any = None, *_: Any, **options: Any) -> torch.Tensor:
    """One launch, where the meta device would take the long way."""
    if type(attn_mask) is not torch.Tensor:
        attn_mask = None
    elif attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype)
    return aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, attn_mask=attn_mask)[0]


class _Operators(TorchDispatchMode):
    def __init__(self, card: StandIn) -> None:
        super().__init__()
        self._card = card

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        card, kwargs, name = self._card, kwargs or {}, operator.overloadpacket.__name__
        if card.is_inside:
            return operator(*args, **kwargs)
        inputs = _tensors((args, kwargs))
        if not any(one.is_meta for one in inputs) and str(kwargs.get("device")) != "meta" and name != "to":
            return self._in_ram(operator, args, kwargs)
        # In inference mode an operator that is made of others arrives whole. CUDA has one kernel for this norm.
        if name != "rms_norm" and operator.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            with self:
                return operator._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if operator.is_view or name in _ALLOCATIONS or torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs)
        if name == "_to_copy":
            options = {key: kwargs[key] for key in ("dtype", "device", "memory_format") if key in kwargs}
            return self._copy(torch.empty_like(args[0], **options), args[0], kwargs.get("non_blocking", False))
        if name == "clone":
            return self._copy(torch.empty_like(*args, **kwargs), args[0])
        if name == "copy_":
            return self._copy(*args, **kwargs)
        if name == "_local_scalar_dense":
            return self._copy(torch.empty((), dtype=args[0].dtype), args[0].reshape(())).item()
        if name in _INDEXING:
            args = (args[0], self._indices(args[1]), *args[2:])
            inputs = _tensors((args, kwargs))
        if any(not one.is_meta and one.dim() for one in inputs):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found the card and the CPU")
        if name in _SHAPED_BY_VALUES:
            return self._shaped_by_values(operator, args, kwargs)
        return self._launch(operator, args, kwargs, inputs)

    def _in_ram(self, operator: Any, args: Any, kwargs: Any) -> Any:
        if operator is aten.copy_.default and args[1].dtype == torch.uint8:
            if self._card.experts:
                self._card.experts.note_copy(args[1], args[0])
            if is_weights(args[1]):  # pages that are never written take no RAM
                return args[0]
        return operator(*args, **kwargs)

    def _copy(self, target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
        card = self._card
        torch.broadcast_shapes(source.shape, target.shape)

        def effect() -> int:
            card.move(source, target)
            return touched_bytes(source) + touched_bytes(target)

        if target.is_meta and (source.is_meta or source.dim() == 0 < target.dim()):
            card.queue("copy", effect)
        elif target.is_meta or source.is_meta:
            card.transfer(source, target, not non_blocking or not (is_pinned(source) or is_pinned(target)))
        else:
            target.copy_(source)
        return target

    def _indices(self, indices: list[torch.Tensor | None]) -> list[torch.Tensor | None]:
        """CUDA turns a mask into positions, and moves those to the card."""
        result = []
        for index in indices:
            if index is not None and index.dtype == torch.bool:
                result += self._shaped_by_values(aten.nonzero.default, (index,), {}).unbind(1)
            elif index is not None and not index.is_meta:
                result.append(self._copy(torch.empty_like(index, device="meta"), index))
            else:
                result.append(index)
        return result

    def _shaped_by_values(self, operator: Any, args: Any, kwargs: Any) -> Any:
        def to_card(values: torch.Tensor) -> torch.Tensor:
            tensor = torch.empty_like(values, device="meta")
            self._card.move(values, tensor)
            return tensor

        self._card.queue(operator.overloadpacket.__name__, lambda: sum(map(touched_bytes, _tensors(args))))
        self._card.wait(operator.overloadpacket.__name__)
        return tree_map_only(torch.Tensor, to_card, operator(*tree_map_only(torch.Tensor, held, args), **kwargs))

    def _launch(self, operator: Any, args: Any, kwargs: Any, inputs: list[torch.Tensor]) -> Any:
        name, experts = operator.overloadpacket.__name__, self._card.experts
        result = operator(*args, **kwargs)
        outputs = _tensors(result) or (_tensors(args[0]) if name.endswith("_") else [])
        size_bytes = _moved_bytes(name, [one for one in inputs if one is not kwargs.get("out")], outputs)

        def effect() -> int:
            if (
                name == "topk"
                and experts
                and (args[0].shape[-1], args[1]) == (experts.shape.experts, experts.shape.top_k)
            ):
                held(result[1]).copy_(experts.route(len(args[0])))
            elif are_indices(inputs + outputs):
                in_ram = tree_map_only(
                    torch.Tensor, held, (args, kwargs | ({"device": "cpu"} if "device" in kwargs else {}))
                )
                for output, values in zip(outputs, _tensors(operator(*in_ram[0], **in_ram[1])), strict=False):
                    held(output).copy_(values)
            return size_bytes

        if any(one.numel() for one in outputs):
            self._card.queue(name, effect)
        return result


def _moved_bytes(name: str, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> int:
    read, written = [touched_bytes(one) for one in inputs], sum(map(touched_bytes, outputs))
    if name in _GATHERS:
        return sum(read[1:]) + 2 * written
    if name in _SCATTERS:
        return sum(read[1:]) + read[-1]
    return sum(read[1:] if name in _OVERWRITES else read) + written


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [one for one in tree_leaves(tree) if isinstance(one, torch.Tensor)]
