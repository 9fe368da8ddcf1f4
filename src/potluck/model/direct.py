"""The `weight` of a paged linear module, for families that compute with it and do not call the module."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch.nn import functional
from torch.utils._pytree import tree_map_only

_DESCRIPTIONS = {"size", "dim", "numel", "is_floating_point", "__len__", "__repr__", "__hash__"}
_ATTRIBUTES = {"shape", "dtype", "device", "ndim", "is_meta", "requires_grad"}
_CASTS = {"to", "type", "float"}


class Linear(Protocol):
    def multiply(self, x: torch.Tensor) -> torch.Tensor: ...
    def expand(self) -> torch.Tensor: ...


class PagedWeight(torch.Tensor):
    """A matrix's shape without its memory. A product with it is paged, and anything else reads it whole."""

    linear: Linear

    @classmethod
    def of(cls, linear: Linear, shape: Sequence[int], dtype: torch.dtype) -> "PagedWeight":
        weight = torch.full((), torch.nan, dtype=dtype).expand(*shape).as_subclass(cls)
        weight.linear = linear
        return weight

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        with torch._C.DisableTorchFunctionSubclass():
            if name in _DESCRIPTIONS or (name == "__get__" and func.__self__.__name__ in _ATTRIBUTES):  # type: ignore[attr-defined]
                return func(*args, **kwargs)
            match args:
                case [PagedWeight() as weight, *rest] if name in _CASTS:
                    dtype = func(torch.empty(0, dtype=weight.dtype), *rest, **kwargs).dtype
                    return cls.of(weight.linear, weight.shape, dtype)
                case [x, PagedWeight() as weight] if func is functional.linear and not kwargs:
                    return weight.linear.multiply(x)
                case [PagedWeight() as weight, x] if name in ("matmul", "__matmul__") and x.dim() > 1:
                    return weight.linear.multiply(x.mT).mT
            args, kwargs = tree_map_only(cls, lambda weight: weight.linear.expand().to(weight.dtype), (args, kwargs))
            return func(*args, **kwargs)
