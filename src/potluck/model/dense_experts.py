"""Mixtures whose stock code runs every expert on every token, as Llama 4's does, brought to the experts' interface."""

from functools import partial
from typing import Any

import torch
from torch import nn

_BLOCKS = ("Llama4TextMoe",)


def route_dense_experts(model: nn.Module) -> None:
    """Make them run only the experts that the router chose, so that only those are read."""
    for block in model.modules():
        if type(block).__name__ in _BLOCKS:
            experts: Any = block.experts
            experts.has_gate, experts.has_bias, experts.is_transposed = True, False, True
            experts._apply_gate = partial(_gated, experts.act_fn)
            block.forward = partial(_routed, block)


def _gated(activation: nn.Module, gate_up: torch.Tensor) -> torch.Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return activation(gate) * up


def _routed(block: Any, hidden_states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The router's score scales an expert's input, so each of a token's choices is a row of its own."""
    hidden = hidden_states.flatten(0, -2)
    scores, logits = block.router(hidden)
    ids = logits.topk(block.top_k, dim=1).indices
    inputs = hidden[:, None] * scores.gather(1, ids)[..., None]  # (tokens, choices, width)
    outputs = block.experts(inputs.flatten(0, 1), ids.view(-1, 1), hidden.new_ones(ids.numel(), 1))
    return block.shared_expert(hidden) + outputs.view(inputs.shape).sum(1), logits
