"""A stock layer's parts, by their roles. It reads no weights, so it describes a meta model too."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from potluck.backends.cpu import steps
from potluck.backends.cpu.mlp import Activation
from potluck.backends.cpu.target import BLOCK, LANES
from potluck.model.experts import is_experts
from potluck.model.meta_model import MetaModel

# A comparison on a few tokens cannot see what a family does only at far positions or to large values. So the step is
# kept to families whose code has been read, and which are tested.
FAMILIES = (
    *("llama", "mistral", "qwen2", "qwen3", "granite", "smollm3", "phi3", "olmo2", "olmo3"),
    *("gemma", "gemma2", "gemma3_text"),
    *("mixtral", "qwen2_moe", "qwen3_moe", "granitemoe", "granitemoeshared", "olmoe", "glm4_moe", "minimax_m2"),
    "gpt_oss",
)
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)  # as tanh(x) + 1 is 2 * sigmoid(2 * x)


class _Unknown(Exception):
    """A layer has a part that the fused step cannot compute."""


@dataclass(frozen=True)
class Mlp:
    up: tuple[Any, ...]  # linear layers, whose outputs lie side by side
    down: Any
    activation: Activation


@dataclass(frozen=True)
class Mixture:
    experts: Any
    router: Any
    choice_bias: torch.Tensor | None  # only routers that score by a sigmoid have one
    groups: tuple[int, int]  # of experts, and how many of them a token may use
    is_normed: bool
    scale: float
    shared: Mlp | None
    shared_gate: Any


@dataclass(frozen=True)
class LayerShape:
    """A norm that a layer lacks is None."""

    qkv: tuple[Any, ...]
    o: Any
    head_size: int
    head_norms: tuple[Any, Any]
    rotates: bool
    scale: float
    softcap: float | None
    sinks: torch.Tensor | None
    mlp: Mlp | Mixture
    attention_norms: tuple[Any, Any]  # of its input, and of its output
    mlp_norms: tuple[Any, Any]
    residual_factor: float


def layer_shapes(meta: MetaModel, layers: range) -> dict[int, LayerShape] | None:
    """The shapes of these layers, if the fused step can compute all of them."""
    if meta.family not in FAMILIES or meta.model.is_custom_code() or getattr(meta.config, "clip_qkv", None):
        return None
    try:
        return {index: _layer(meta.layers[index], meta.family) for index in layers}
    except _Unknown:
        return None


def has_fused_step(meta: MetaModel) -> bool:
    return layer_shapes(meta, range(len(meta.layers))) is not None


def norm_weight(norm: Any) -> torch.Tensor:
    """What an RMSNorm multiplies by, which for Gemma is not its `weight`. Epsilon vanishes beside so large an input."""
    return norm(torch.full(norm.weight.shape, 2.0**20))


def experts_activation(experts: Any, inner: int) -> Activation | None:
    if not experts.has_gate:
        return _recognise(experts.act_fn, inner, [Activation(steps.SQUARED_RELU)])
    candidates = _gated()
    if isinstance(limit := _part(experts, "limit", "swiglu_limit"), float | int):
        slope = _part(experts, "alpha", "swiglu_alpha") or 1.0
        layouts = (steps.HALVES, steps.INTERLEAVED)
        candidates += [Activation(layout, limit, slope, 0.0, offset) for layout in layouts for offset in (0.0, 1.0)]
    return _recognise(experts._apply_gate, inner, candidates)


def _gated() -> list[Activation]:
    return [Activation(), Activation(slope=_GELU_SLOPE, cubic=0.044715 * _GELU_SLOPE)]


def _recognise(
    function: Callable[[torch.Tensor], torch.Tensor], width: int, candidates: list[Activation]
) -> Activation | None:
    """The candidate that gives a function's values, on inputs of all sizes."""
    count = candidates[0].inputs(width)
    x = torch.randn(4, count, generator=torch.Generator().manual_seed(0)) * torch.tensor([[1], [3], [30], [1000]])
    expected = function(x.clone())
    return next((one for one in candidates if torch.allclose(_activate(one, x), expected, 1e-5, 1e-4)), None)


def _activate(activation: Activation, x: torch.Tensor) -> torch.Tensor:
    if activation.layout == steps.SQUARED_RELU:
        return functional.relu(x).square()
    gate, up = x.chunk(2, 1) if activation.layout == steps.HALVES else (x[:, ::2], x[:, 1::2])
    gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
    return gate * torch.sigmoid(gate * (activation.slope + activation.cubic * gate**2)) * (up + activation.offset)


def _layer(stock: Any, family: str) -> LayerShape:
    attention = stock.self_attn
    qkv = _parts(attention, "qkv_proj") or _parts(attention, "q_proj", "k_proj", "v_proj")
    _need(not attention.head_dim % (2 * LANES) and attention.head_dim <= steps.MOST_HEAD_SIZE)
    _need_blocks(*qkv, attention.o_proj)
    before, between = _part(stock, "input_layernorm"), stock.post_attention_layernorm
    after = _part(stock, "post_feedforward_layernorm")
    block = _part(stock, "mlp", "block_sparse_moe")
    is_dense = _part(block, "down_proj") is not None
    return LayerShape(
        qkv=qkv,
        o=attention.o_proj,
        head_size=attention.head_dim,
        head_norms=(_part(attention, "q_norm"), _part(attention, "k_norm")),
        rotates=bool(getattr(attention, "use_rope", True)),
        scale=attention.scaling,
        softcap=attention.attn_logit_softcapping if family == "gemma2" else None,
        sinks=_part(attention, "sinks"),
        mlp=_mlp(block) if is_dense else _mixture(block, _part(stock, "shared_mlp")),
        attention_norms=(before, None if after is None else between),
        mlp_norms=(between if after is None else _part(stock, "pre_feedforward_layernorm"), after),
        residual_factor=getattr(stock, "residual_multiplier", 1.0),
    )


def _mlp(stock: Any) -> Mlp:
    up = _parts(stock, "gate_up_proj", "input_linear") or _parts(stock, "gate_proj", "up_proj")
    down, function = _part(stock, "down_proj", "output_linear"), _part(stock, "act_fn", "activation_fn", "activation")
    _need_blocks(*up, down)
    activation = _recognise(lambda x: function(x[:, :BLOCK]) * x[:, BLOCK:], BLOCK, _gated())
    if activation is None:
        raise _Unknown
    return Mlp(up, down, activation)


def _mixture(stock: Any, shared_outside: Any) -> Mixture:
    experts, router = _part(stock, "experts"), _part(stock, "gate", "router")
    _need(experts is not None and is_experts(experts) and _part(router, "top_k") is not None)
    _need(_part(router, "weight") is not None and len(router.weight) <= steps.MOST_EXPERTS)
    shared = _part(stock, "shared_expert", "shared_experts") or shared_outside
    choice_bias = _part(router, "e_score_correction_bias")
    return Mixture(
        experts=experts,
        router=router,
        choice_bias=_part(stock, "e_score_correction_bias") if choice_bias is None else choice_bias,
        groups=(_part(router, "num_group") or 1, _part(router, "topk_group") or 1),
        is_normed=bool(getattr(router, "norm_topk_prob", True)),
        scale=getattr(router, "routed_scaling_factor", 1.0),
        shared=_mlp(shared) if shared else None,
        shared_gate=_part(stock, "shared_expert_gate"),
    )


def _parts(module: Any, *names: str) -> tuple[Any, ...]:
    return tuple(part for name in names if (part := getattr(module, name, None)) is not None)


def _part(module: Any, *names: str) -> Any:
    """The first that the module has of these, or None."""
    return next(iter(_parts(module, *names)), None)


def _need_blocks(*linears: Any) -> None:
    _need(all(linear.in_features and not linear.in_features % BLOCK for linear in linears))


def _need(condition: bool) -> None:
    if not condition:
        raise _Unknown
