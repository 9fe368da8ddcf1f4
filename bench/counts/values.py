"""The few values that the stand-in holds: those of small tensors, which are zeros until something is copied there."""

import itertools

import torch

from potluck.units import GIB, KIB, MIB

_SMALL_BYTES, _WEIGHTS_BYTES = MIB, 256 * KIB
_BASES = itertools.count(64 * GIB, 64 * GIB)


def held(tensor: torch.Tensor) -> torch.Tensor | None:
    """A tensor in RAM that stands for this one, and shares memory as it does. A large one on the card has none."""
    if not tensor.is_meta:
        return tensor
    storage = tensor.untyped_storage()
    if storage.nbytes() > _SMALL_BYTES:
        return None
    if not hasattr(storage, "values") or storage.values.nbytes() < storage.nbytes():
        storage.values = torch.zeros(storage.nbytes(), dtype=torch.uint8).untyped_storage()
    return torch.empty(0, dtype=tensor.dtype).set_(
        storage.values, tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def address(tensor: torch.Tensor) -> int:
    """On the meta device every allocation is at 0, which in a table of addresses means that there is nothing."""
    base = vars(tensor.untyped_storage()).setdefault("address", next(_BASES))
    return base + tensor.storage_offset() * tensor.itemsize


def copy_values(source: torch.Tensor, target: torch.Tensor) -> None:
    if is_weights(source) or (into := held(target)) is None:
        return
    values = held(source)
    if values is None:
        into.zero_()
    else:
        into.copy_(values)


def is_weights(tensor: torch.Tensor) -> bool:
    """Many plain bytes are taken for weights. Those are all zeros, so they need no copying."""
    return tensor.dtype == torch.uint8 and tensor.numel() > _WEIGHTS_BYTES


def are_indices(tensors: list[torch.Tensor]) -> bool:
    """Whether all are small, and whole numbers. Operations on those are really computed, as the host acts on them."""
    kinds = (torch.int32, torch.int64, torch.bool)
    return all(one.dtype in kinds and one.untyped_storage().nbytes() <= _SMALL_BYTES for one in tensors)


def touched_bytes(tensor: torch.Tensor) -> int:
    """A dimension that is broadcast is read once."""
    size_bytes = tensor.element_size()
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        size_bytes *= size if stride else min(size, 1)
    return size_bytes
