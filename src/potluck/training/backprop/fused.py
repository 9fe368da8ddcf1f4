"""A llama-shaped layer for training in float32 on the CPU.

Between matmuls a layer is bound by memory bandwidth, and the stock one makes some sixty passes over its activations.
"""

from typing import Any

import torch

from potluck.backends.cpu import scratch
from potluck.backends.cpu.jit import get_kernel
from potluck.model.attention import Rule
from potluck.model.attention_hooks import attention_in_use


def fused_layer(layer: Any, hidden: torch.Tensor, arguments: dict[str, Any]) -> torch.Tensor:
    """A layer's output, for the families that `can_fuse` accepts. `hidden` is (tokens, width), and is not changed."""
    attention, mlp = layer.self_attn, layer.mlp
    normed = _normed(layer.input_layernorm, hidden)
    cos, sin = (table[0].contiguous() for table in arguments["position_embeddings"])

    def rotated(x: torch.Tensor, norm: Any) -> torch.Tensor:
        x = x.view(len(x), -1, attention.head_dim)
        return _Rotary.apply(_normed(norm, x) if norm else x, cos, sin)

    query = rotated(attention.q_proj(normed), getattr(attention, "q_norm", None))
    key = rotated(attention.k_proj(normed), getattr(attention, "k_norm", None))
    value = attention.v_proj(normed).view(key.shape)
    dropout = attention.attention_dropout if attention.training else 0.0
    rule = Rule(attention.scaling, arguments["attention_mask"].window, dropout=dropout)
    attended = attention_in_use.get()(rule, query, key, value).flatten(1)
    hidden = _Add.apply(attention.o_proj(attended), hidden)
    normed = _normed(layer.post_attention_layernorm, hidden)
    return _Add.apply(mlp.down_proj(_SwiGLU.apply(mlp.gate_proj(normed), mlp.up_proj(normed))), hidden)


def _normed(norm: Any, x: torch.Tensor) -> torch.Tensor:
    return _RMSNorm.apply(x, norm.weight, norm.variance_epsilon)


class _Add(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
        return torch.add(one, other, out=scratch.empty(*one.shape))

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return gradients[0], gradients[0]


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
        ctx.epsilon = torch.tensor(epsilon, dtype=torch.float32)
        x = x.contiguous()
        ctx.save_for_backward(x, weight)
        return _norm(x, weight, ctx.epsilon, 0)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None, None]:
        x, weight = ctx.saved_tensors
        grad, grad_weight = gradients[0].contiguous(), None
        if ctx.needs_input_grad[1]:
            grad_weight = _norm(x, torch.ones_like(weight), ctx.epsilon, 0).mul_(grad).flatten(0, -2).sum(0)
        return _norm(x, weight, ctx.epsilon, grad.data_ptr()), grad_weight, None


def _norm(x: torch.Tensor, weight: torch.Tensor, epsilon: torch.Tensor, grad: int) -> torch.Tensor:
    out = scratch.empty(*x.shape)
    sizes = x.numel() // len(weight), len(weight)
    get_kernel("norm_train").run(x.data_ptr(), weight.data_ptr(), epsilon.data_ptr(), *sizes, out.data_ptr(), grad)
    return out


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        ctx.tables = cos, sin
        return _rotate(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _rotate(gradients[0], ctx.tables[0], -ctx.tables[1]), None, None


def _rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    out = scratch.empty(*x.shape).copy_(x)
    get_kernel("rotary_train").run(out.data_ptr(), *out.shape, cos.data_ptr(), sin.data_ptr())
    return out


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        gate, up = gate.contiguous(), up.contiguous()
        ctx.save_for_backward(gate, up)
        out = scratch.empty(*gate.shape)
        get_kernel("swiglu_train").run(gate.data_ptr(), up.data_ptr(), gate.numel(), out.data_ptr(), 0, 0)
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        (gate, up), grad = ctx.saved_tensors, gradients[0].contiguous()
        grad_gate, grad_up = scratch.empty(*gate.shape), scratch.empty(*gate.shape)
        results = grad_gate.data_ptr(), grad_up.data_ptr()
        get_kernel("swiglu_train").run(gate.data_ptr(), up.data_ptr(), gate.numel(), *results, grad.data_ptr())
        return grad_gate, grad_up
