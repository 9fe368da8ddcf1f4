"""What a round's updates carry of the flat weights, and the real codec's rounding of it."""

from collections.abc import Sequence

import torch

from bench.crowd.tiny_llama import TinyLlama
from potluck.updates import codec
from potluck.volunteer.slices import Ranges


class Cargo:
    """Its *columns* are the values of the tensors that any volunteer sends, in the model's order."""

    def __init__(self, model: TinyLlama, sent: Sequence[Ranges | None]) -> None:
        self.sent = sent
        self.sizes = {name: size for name, size in model.sizes.items() if any(name in (one or [name]) for one in sent)}
        self.columns = model.places(self.sizes)
        has = torch.tensor([[name in (one or [name]) for name in self.sizes] for one in sent])
        self.masks = has.repeat_interleave(torch.tensor([*self.sizes.values()]), dim=1).float()  # (volunteers, columns)
        blocked, self._padded_size = [], 0
        for size in self.sizes.values():  # each starts a block
            blocked.append(torch.arange(self._padded_size, self._padded_size + size))
            self._padded_size += size + -size % codec.BLOCK
        self._blocked = torch.cat(blocked)

    def named(self, values: torch.Tensor) -> dict[str, torch.Tensor]:
        return dict(zip(self.sizes, values.split([*self.sizes.values()]), strict=True))

    def rounded(self, values: torch.Tensor, bits: int) -> torch.Tensor:
        """(rows, columns)"""
        results = []
        for rows in values.split(32):  # which stay in the processor's cache
            padded = torch.zeros(len(rows), self._padded_size).index_copy_(1, self._blocked, rows)
            decoded = codec.decode(codec.encode(padded.view(-1), bits), bits).view_as(padded)
            results.append(decoded.index_select(1, self._blocked))
        return torch.cat(results)
