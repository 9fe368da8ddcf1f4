"""A llama-shaped layer for a few tokens on the CPU, in a dozen kernel calls and few of torch's."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from potluck.backends.cpu.jit import get_kernel
from potluck.backends.cpu.matmul import PANEL_TOKENS, Operand
from potluck.backends.cpu.target import BLOCK, LANES, rounds_activations
from potluck.backends.generic.attention import Rule
from potluck.formats import FUSED_FORMATS
from potluck.model.attention import attend_rows
from potluck.model.forward_batch import ForwardBatch
from potluck.model.kv_cache import KVCache, Run
from potluck.model.layer_hooks import Call, LayerHooks
from potluck.model.meta_model import MetaModel
from potluck.model.paged import PagedLinear
from potluck.model.weights import Weights

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")  # whose layers differ from each other in nothing but their window
MAX_TOKENS = PANEL_TOKENS
TRIAL_SEQUENCE = -1  # on which fused layers are checked
RunStock = Callable[[int, list[Run], torch.Tensor, Call], torch.Tensor]  # runs the layer of this number


def can_fuse(meta: MetaModel) -> bool:
    if meta.family not in _FAMILIES or meta.model.is_custom_code():
        return False
    config, size = meta.config, meta.layers[0].self_attn.head_dim
    widths = (config.hidden_size, config.intermediate_size, config.num_attention_heads * size)
    return config.hidden_act == "silu" and not size % (2 * LANES) and not any(width % BLOCK for width in widths)


@torch.inference_mode()
def checked_layers(
    meta: MetaModel, hooks: LayerHooks, weights: Weights, store: KVCache, run_stock: RunStock
) -> "FusedLayers | None":
    """A stage's fused layers, if the first of them agrees with the stock one."""
    matrices = [*weights.matrices, *weights.self_draft.values()]
    if not {tile.stored.format for matrix in matrices for tile in matrix.tiles} <= {*FUSED_FORMATS}:
        return None
    indices, batch = weights.placement.layers, ForwardBatch.text(TRIAL_SEQUENCE, 0, 3)
    calls, first = hooks.calls(batch, indices), indices[0]
    hidden = torch.randn(len(batch), meta.config.hidden_size, generator=torch.Generator().manual_seed(0))
    layers = FusedLayers(meta, calls, weights, store)
    expected = run_stock(first, store.begin(batch), hidden, calls[first])
    store.free(TRIAL_SEQUENCE)
    actual = layers.forward(indices[:1], store.begin(batch), hidden, calls[first])
    store.clear()
    # Rounding activations to 8 bits magnifies the smallest difference.
    rounds = any(rounds_activations(matrix.tiles[0].stored.format) for matrix in weights.matrices)
    tolerance = 2e-2 if rounds else 1e-4
    return layers if (actual - expected).norm() <= tolerance * (expected - hidden).norm() else None


class _Layer:
    def __init__(self, stock: Any, window: int | None) -> None:
        attention, mlp = stock.self_attn, stock.mlp
        self.rule = Rule(attention.scaling, window)
        self.qkv, self.o = (attention.q_proj, attention.k_proj, attention.v_proj), (attention.o_proj,)
        self.gate_up, self.down = (mlp.gate_proj, mlp.up_proj), (mlp.down_proj,)
        self.norms = stock.input_layernorm.weight.data_ptr(), stock.post_attention_layernorm.weight.data_ptr()
        has_norms = hasattr(attention, "q_norm")
        self.head_norms = (
            (attention.q_norm.weight.data_ptr(), attention.k_norm.weight.data_ptr()) if has_norms else (0, 0)
        )
        groups = (self.qkv, self.o, self.gate_up, self.down)
        self.biases = {group: torch.cat([one.bias for one in group]) for group in groups if group[0].bias is not None}


class FusedLayers:
    def __init__(self, meta: MetaModel, calls: dict[int, Call], weights: Weights, store: KVCache) -> None:
        self._layers = {
            index: _Layer(meta.layers[index], call.named["attention_mask"].window) for index, call in calls.items()
        }
        self._weights, self._store = weights, store
        config = meta.config
        self._heads = config.num_attention_heads
        self._groups = config.num_key_value_heads
        self._inner = config.intermediate_size
        self._size: int = meta.layers[0].self_attn.head_dim
        self._epsilon = torch.tensor(config.rms_norm_eps, dtype=torch.float32)

    def forward(self, layers: range, runs: Sequence[Run], hidden: torch.Tensor, call: Call) -> torch.Tensor:
        """`call` is any layer's: they share their rotary tables."""
        (tokens, width), heads, groups, size = hidden.shape, self._heads, self._groups, self._size
        cos, sin = (table.contiguous() for table in call.named["position_embeddings"])
        hidden = hidden.clone(memory_format=torch.contiguous_format)
        normed, change = torch.empty(tokens, width), torch.zeros(tokens, width)
        qkv = torch.empty(tokens, (heads + 2 * groups) * size)
        query, rows = qkv[:, : heads * size].unflatten(1, (heads, size)), qkv[:, heads * size :]
        gate_up, gated = torch.empty(tokens, 2 * self._inner), torch.empty(tokens, self._inner)

        norm, rotary, swiglu = (get_kernel(name).run_alone for name in ("norm", "rotary", "swiglu"))
        epsilon = self._epsilon.data_ptr()
        residual, into = (hidden.data_ptr(), change.data_ptr()), (epsilon, normed.data_ptr(), tokens, width)
        rotated = (qkv.data_ptr(), qkv.shape[1] * 4, tokens, heads, groups, size, cos.data_ptr(), sin.data_ptr())
        gating = (gate_up.data_ptr(), gated.data_ptr(), tokens, self._inner)
        for index in layers:
            layer = self._layers[index]
            norm(*residual, layer.norms[0], *into)
            self._project(normed, layer, layer.qkv, qkv)
            rotary(*rotated, *layer.head_norms, epsilon)
            attended = attend_rows(self._store, runs, (index, 0), layer.rule, query, rows, groups)
            self._project(attended.reshape(tokens, -1).contiguous(), layer, layer.o, change)
            norm(*residual, layer.norms[1], *into)
            self._project(normed, layer, layer.gate_up, gate_up)
            swiglu(*gating)
            self._project(gated, layer, layer.down, change)
        return hidden.add_(change)

    def _project(self, x: torch.Tensor, layer: _Layer, linears: tuple[PagedLinear, ...], out: torch.Tensor) -> None:
        """Write the linear layers' outputs side by side."""
        operand, address, stride = Operand(x), out.data_ptr(), out.shape[1] * 4
        for linear in linears:
            for tile, data in self._weights.read(linear.matrix):
                operand.multiply(
                    data.data_ptr(), tile.stored.format, tile.stored.shape[0], address + tile.first * 4, stride
                )
            if linear.lora:
                first = (address - out.data_ptr()) // 4
                linear.lora.add(x, out[:, first : first + linear.out_features])
            address += linear.out_features * 4
        if linears in layer.biases:
            out += layer.biases[linears]
