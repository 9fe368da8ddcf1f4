"""Reading numbers out of blocks' bytes, in torch."""

from functools import cache

import torch

Unpacked = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]  # levels, and their float32 scales and offsets


def fields(packed: torch.Tensor, bits: int) -> torch.Tensor:
    """The lowest bits of all the bytes along the last axis, then the next, and so on."""
    shifts = constant(tuple(range(0, 8, bits)), torch.uint8, packed.device)
    return (packed[..., None, :] >> shifts[:, None]).contiguous().bitwise_and_((1 << bits) - 1).flatten(-2)


def fields_in_order(packed: torch.Tensor, bits: int) -> torch.Tensor:
    """All the fields of the first byte along the last axis, lowest first, and then those of the next."""
    return fields(packed[..., None], bits).flatten(-2)


def numbers(data: torch.Tensor, dtype: torch.dtype = torch.float16) -> torch.Tensor:
    is_aligned = data.storage_offset() % dtype.itemsize == 0
    return (data if is_aligned else data.clone(memory_format=torch.contiguous_format)).view(dtype)


@cache
def constant(values: tuple[object, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Kept, as copying it to a card waits for the card."""
    return torch.tensor(values, dtype=dtype, device=device)
