"""A tiny Llama with a token for each character, as one flat tensor that `tiny_llama.c` trains."""

import ctypes
import math
import subprocess
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import torch

from potluck.training.optim.optimizers import MUON_MOMENTUM
from potluck.updates.flat_params import Sizes

POSITIONS, HEAD_WIDTH = 16, 8  # as in the C source
_FLAGS = ("-O3", "-march=native", "-fno-math-errno", "-Wno-psabi", "-shared", "-fPIC")


class Corpus:
    """A text's examples. A twentieth are held out, and the rest are shuffled anew for each epoch."""

    def __init__(self, text: str, seed: int) -> None:
        letters, tokens = np.unique(np.frombuffer(text.encode(), np.uint8), return_inverse=True)
        self.vocabulary = 8 * math.ceil(len(letters) / 8)
        self._chance = np.random.default_rng(seed)
        examples = tokens[: len(tokens) - len(tokens) % (POSITIONS + 1)].astype(np.uint8).reshape(-1, POSITIONS + 1)
        self.held_out, self._kept = np.split(self._chance.permutation(examples), [len(examples) // 20])
        self._drawn = self._kept

    def draws(self, first: int, count: int) -> np.ndarray:
        while len(self._drawn) < first + count:
            self._drawn = np.concatenate([self._drawn, self._chance.permutation(self._kept)])
        return self._drawn[first : first + count]


@dataclass(frozen=True)
class TinyLlama:
    vocabulary: int
    width: int = 16
    layers: int = 3
    hidden: int = 32

    @cached_property
    def sizes(self) -> Sizes:
        """The parameters under transformers' names, in the order of the flat tensor. `down_proj` is transposed."""
        layer = {f"self_attn.{name}_proj": self.width for name in "qkvo"}
        layer |= {f"mlp.{name}_proj": self.hidden for name in ("gate", "up", "down")}
        layer |= {"input_layernorm": 1, "post_attention_layernorm": 1}
        rows = {"model.embed_tokens": self.vocabulary}
        rows |= {f"model.layers.{n}.{name}": count for n in range(self.layers) for name, count in layer.items()}
        rows |= {"model.norm": 1, "lm_head": self.vocabulary}
        return {f"{name}.weight": count * self.width for name, count in rows.items()}

    def named(self, flat: torch.Tensor) -> dict[str, torch.Tensor]:
        """Views of the parameters, which lie along the last dimension."""
        return dict(zip(self.sizes, flat.split(list(self.sizes.values()), dim=-1), strict=True))

    def places(self, names: Collection[str]) -> torch.Tensor:
        """Where these parameters' values are in the flat tensor."""
        named = self.named(torch.arange(sum(self.sizes.values())))
        return torch.cat([places for name, places in named.items() if name in names])

    def initial(self, seed: int) -> torch.Tensor:
        weights = 0.02 * torch.randn(sum(self.sizes.values()), generator=torch.Generator().manual_seed(seed))
        for name, values in self.named(weights).items():
            if "norm" in name:
                values.fill_(1)
        return weights

    def state(self, seed: int) -> torch.Tensor:
        """The first weights, and two moments."""
        weights = self.initial(seed)
        return torch.cat([weights[None], torch.zeros(2, len(weights))])

    def loss(self, weights: torch.Tensor, examples: np.ndarray, grad: torch.Tensor | None = None) -> float:
        grad_at = None if grad is None else grad.data_ptr()
        return _compiled(self).loss(weights.data_ptr(), grad_at, examples.ctypes.data, len(examples))

    def train(
        self,
        state: torch.Tensor,
        examples: np.ndarray,
        rates: Sequence[float],
        taken: int,
        trained: Collection[str] | None = None,
        momentum: float = MUON_MOMENTUM,
    ) -> None:
        """Take a step for each rate, after `taken` others. `state` is (3, parameters): the weights and two moments."""
        table = _table(self, None if trained is None else frozenset(trained))
        each = np.asarray(rates, np.float32)
        batches = examples.ctypes.data, len(examples) // len(each)
        steps = each.ctypes.data, len(each), taken
        _compiled(self).train(state.data_ptr(), table.ctypes.data, len(table), *batches, *steps, momentum)


@cache
def _table(model: TinyLlama, trained: frozenset[str] | None) -> np.ndarray:
    table, first_row = [], 0
    for name, size in model.sizes.items():
        if trained is None or name in trained:
            table.append((first_row, size // model.width, "_proj" in name))
        first_row += size // model.width
    return np.array(table, np.int32)


@cache
def _compiled(model: TinyLlama) -> ctypes.CDLL:
    shape = [f"-D{name.upper()}={getattr(model, name)}" for name in ("vocabulary", "width", "layers", "hidden")]
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder, "tiny_llama.so")
        subprocess.run(["cc", *_FLAGS, *shape, Path(__file__).with_suffix(".c"), "-o", target, "-lm"], check=True)
        library = ctypes.CDLL(str(target))
    pointer, number = ctypes.c_void_p, ctypes.c_int
    library.loss.argtypes, library.loss.restype = [pointer, pointer, pointer, number], ctypes.c_double
    library.train.argtypes = [pointer, pointer, number, pointer, number, pointer, number, number, ctypes.c_float]
    return library
