"""What a model's layers keep in the KV cache, and what they need beside the hidden state.

It is all read from the stock modules, so it is known before any weights are downloaded.
"""

from collections.abc import Sequence
from typing import Any

from torch import nn

from potluck.model.mixers import parameter_names

LAYER_INPUT = "per_layer_input"
HANDED_PREFIX = "prev_"  # of an argument that is the last output of the layer before
_GROUP_SETTINGS = ("compress_rate", "compress_ratio", "index_kpool")
_CHOICE_SETTINGS = ("index_topk", "token_budget")
_LATENT_COPIES, _CHOICE_COPIES = 5, 6
_MASK_VALUES = 1536  # of the stock layer's unused mask, in the longest pass


def is_latent(module: nn.Module) -> bool:
    """Whether an attention module expands one small vector for each token into all its keys and values."""
    return hasattr(module, "expand_kv") and hasattr(module, "kv_b_proj")


def is_indexer(module: nn.Module) -> bool:
    """Whether a module chooses what each token attends to, from keys of its own."""
    return type(module).__name__.endswith(("Indexer", "Compressor"))


def has_indexers(layers: Sequence[nn.Module]) -> bool:
    return any(is_indexer(module) for layer in layers for module in layer.modules())


def needs_tokens(layers: Sequence[nn.Module]) -> bool:
    return any(name.endswith("input_ids") for kind in set(map(type, layers)) for name in parameter_names(kind))


def handed_names(layer: nn.Module) -> list[str]:
    return [name for name in parameter_names(type(layer)) if name.startswith(HANDED_PREFIX)]


def lenders(layers: Sequence[nn.Module]) -> list[int]:
    """The layers that leave their keys and values for later ones."""
    return [index for index, layer in enumerate(layers) if _has_flag(layer, "store_full_length_kv")]


def borrowers(layers: Sequence[nn.Module]) -> list[bool]:
    """For each layer, whether it or a later one uses more of an earlier layer than the hidden state."""
    sharers = [index for index, layer in enumerate(layers) if _has_flag(layer, "is_kv_shared_layer")]
    sharing = range(min(lenders(layers), default=0) + 1, sharers[-1] + 1) if sharers else range(0)
    return [index in sharing or (index > 0 and _uses_handed(layer)) for index, layer in enumerate(layers)]


def cached_values(layer: nn.Module, usual: int) -> int:
    """The values that a token adds to a layer's KV cache. `usual` is the config's figure for keys and values."""
    stated = [values for module in layer.modules() if (values := _stated_values(module)) is not None]
    indexed = sum(_indexer_values(module) for module in layer.modules() if is_indexer(module))
    return (sum(stated) if stated else usual) + indexed


def attention_values(layer: nn.Module) -> int:
    """The values alive at once for each token in attention that is latent or has an indexer, and otherwise 0."""
    modules: list[Any] = list(layer.modules())
    queries = [one.num_heads * (one.kv_lora_rank + one.qk_head_dim) for one in modules if is_latent(one)]
    chosen = [max(getattr(one, name, 0) for name in _CHOICE_SETTINGS) for one in modules if is_indexer(one)]
    return _LATENT_COPIES * max(queries, default=0) + (_CHOICE_COPIES * max(chosen) + _MASK_VALUES if chosen else 0)


def latent_products(module: Any) -> int:
    """The multiplications of latent attention for each token of the context, or 0 for any other module."""
    return module.num_heads * (2 * module.kv_lora_rank + module.qk_rope_head_dim) if is_latent(module) else 0


def scored_values(layer: nn.Module) -> int:
    """The most values that an indexer holds at once for each token of the context: its keys, and one token's scores."""
    indexers: list[Any] = [module for module in layer.modules() if is_indexer(module)]
    return max((2 * _key_size(one) + 3 * index_heads(one) for one in indexers), default=0)


def index_heads(indexer: Any) -> int:
    names = ("n_heads", "num_heads", "index_n_heads")
    return max(getattr(module, name, 1) for module in indexer.modules() for name in names)


def _has_flag(layer: nn.Module, name: str) -> bool:
    return any(getattr(module, name, False) for module in layer.modules())


def _uses_handed(layer: nn.Module) -> bool:
    names = handed_names(layer)
    if names == ["prev_topk_indices"]:  # which only a layer without an indexer of its own looks at
        return any(getattr(module, "indexer", module) is None for module in layer.modules())
    return bool(names)


def _stated_values(module: Any) -> int | None:
    if getattr(module, "is_kv_shared_layer", False):
        return 0
    if is_latent(module):
        return module.kv_lora_rank + module.qk_rope_head_dim
    if not hasattr(module, "is_causal"):
        return None
    if hasattr(module, "compressor"):  # whose keys are also its values
        return module.head_dim
    keys = getattr(module, "k_proj", None)
    values = getattr(module, "v_proj", None) or keys
    sizes = [getattr(linear, "out_features", 0) for linear in (keys, values)]
    return sum(sizes) if all(sizes) else None


def _key_size(indexer: Any) -> int:
    return getattr(indexer, "head_dim", None) or getattr(indexer, "index_head_dim", 0)


def _indexer_values(indexer: Any) -> int:
    """One key for each group of tokens, and what each token brings to its group."""
    size, group = _key_size(indexer), max(getattr(indexer, name, 1) for name in _GROUP_SETTINGS)
    if group == 1:
        return size
    return -(-size // group) + 2 * (indexer.kv_proj.out_features if hasattr(indexer, "kv_proj") else size)
