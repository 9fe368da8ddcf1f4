"""The activations of the fused layers on a card."""

import copy
from typing import Any

import torch

from potluck.backends.accelerator import Accelerator
from potluck.backends.limits import FEW_TOKENS
from potluck.backends.paging import Heads


class Workspace:
    """Contiguous buffers with a row for each token. All the layers of a pass share them."""

    def __init__(self, config: Any, heads: Heads, card: Accelerator, dtype: torch.dtype, tokens: int) -> None:
        def rows(width: int, dtype: torch.dtype = dtype) -> torch.Tensor:
            return torch.empty(tokens, width, dtype=dtype, device=card.device)

        width, k = config.hidden_size, getattr(config, "num_experts_per_tok", 0)
        self.hidden, self.normed, self.change = rows(width, torch.float32), rows(width), rows(width)
        self.cos, self.sin = rows(heads.size, torch.float32), rows(heads.size, torch.float32)
        self.qkv, self.attended = rows((heads.count + 2 * heads.groups) * heads.size), rows(heads.count * heads.size)
        inner = max(config.intermediate_size, k * getattr(config, "moe_intermediate_size", config.intermediate_size))
        self._gate_up, self._gated = rows(2 * inner), rows(inner)
        if k:
            self.router_logits = rows(config.num_local_experts, torch.float32)
            self.ids, self.weights = rows(k, torch.int32), rows(k, torch.float32)
            self.expert_outputs = rows(k * width)
        if k and tokens <= FEW_TOKENS:
            self.rest = rows(width, torch.float32)  # what the CPU's experts add, which comes from `outbox`
            self.outbox = card.staging(self.rest.nbytes).view(torch.float32).view(tokens, width)

    @property
    def tokens(self) -> int:
        return len(self.hidden)

    @property
    def size_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in vars(self).values())

    def first(self, tokens: int) -> "Workspace":
        """The same memory, for fewer tokens."""
        part = copy.copy(self)
        vars(part).update({name: buffer[:tokens] for name, buffer in vars(self).items()})
        return part

    def inner(self, uses: int, width: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Buffers for the input and the output of an MLP's activation, with `uses` rows for each token."""
        count = self.tokens * uses * width
        return self._gate_up.flatten()[: 2 * count].view(-1, 2 * width), self._gated.flatten()[:count].view(-1, width)
