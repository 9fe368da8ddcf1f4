"""The gating of a llama-shaped layer as one operation. Its tensors are the layer's largest, and RAM limits it."""

from typing import Any

import torch

from potluck.kernels import scratch
from potluck.kernels.gating import gating_kernel


def fuse_gating(mlp: Any) -> None:
    """For float32 on the CPU, in the families that `can_fuse` accepts."""
    mlp.forward = lambda x: mlp.down_proj(_Gating.apply(mlp.gate_proj(x), mlp.up_proj(x)))


class _Gating(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        gate, up = gate.contiguous(), up.contiguous()
        ctx.save_for_backward(gate, up)
        out = scratch.empty(*gate.shape)
        gating_kernel().run(gate.data_ptr(), up.data_ptr(), gate.numel(), out.data_ptr(), 0, 0)
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        (gate, up), slope = ctx.saved_tensors, gradients[0].contiguous()
        of_gate, of_up = scratch.empty(*gate.shape), scratch.empty(*gate.shape)
        results = of_gate.data_ptr(), of_up.data_ptr()
        gating_kernel().run(gate.data_ptr(), up.data_ptr(), gate.numel(), *results, slope.data_ptr())
        return of_gate, of_up
