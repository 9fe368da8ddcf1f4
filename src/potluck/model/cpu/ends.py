"""The embedding and the head of a fused family, without the stock forward's walk through its layers."""

from collections.abc import Sequence

import torch

from potluck.backends.cpu.program import Variable, constants
from potluck.model.cpu.script import FIRST_VARIABLE, Script, Scripts
from potluck.model.cpu.shapes import norm_weight
from potluck.model.forward_batch import ForwardBatch
from potluck.model.layer_hooks import LayerHooks
from potluck.model.meta_model import MetaModel
from potluck.model.weights import Weights

_HIDDEN, _LOGITS = Variable(FIRST_VARIABLE), Variable(FIRST_VARIABLE + 1)
_KEPT_SCRIPTS = 16


class Embedding:
    def __init__(self, meta: MetaModel) -> None:
        self._rows = meta.model.get_input_embeddings()
        self._factor = getattr(meta.config, "embedding_multiplier", 1.0)

    def __call__(self, tokens: Sequence[int]) -> torch.Tensor:
        hidden = self._rows.forward(torch.tensor(tokens))
        return hidden if self._factor == 1 else hidden.mul_(self._factor)

    def agrees(self, hooks: LayerHooks) -> bool:
        return torch.equal(self([0, 1]), hooks.embed([0, 1], ForwardBatch.text(0, 0, 2)))


class Head:
    def __init__(self, meta: MetaModel, weights: Weights) -> None:
        config = meta.config
        self._linear, self._weight = meta.model.get_output_embeddings(), norm_weight(meta.model.get_decoder().norm)
        self._epsilon: float = config.rms_norm_eps
        self._divisor = getattr(config, "logits_scaling", 1.0)
        self._cap = getattr(config, "final_logit_softcapping", None)
        self._scripts = Scripts(weights, self._write, _KEPT_SCRIPTS)

    def __call__(self, hidden: torch.Tensor) -> torch.Tensor:
        hidden, logits = hidden.contiguous(), torch.empty(len(hidden), self._linear.out_features)
        self._scripts.get(len(hidden)).run([hidden.data_ptr(), logits.data_ptr()])
        return self._finish(logits)

    def agrees(self, hooks: LayerHooks) -> bool:
        """On either side of the matmul, so that no weight is read."""
        x = 30 * torch.randn(1, len(self._weight), generator=torch.Generator().manual_seed(0))
        normed = torch.rms_norm(x, x.shape[1:], self._weight, self._epsilon)
        pairs = (normed, hooks.before_head(x)), (self._finish(x.clone()), hooks.after_head(x.clone()))
        return all(torch.allclose(own, stock, 1e-5, 1e-6) for own, stock in pairs)

    def _write(self, script: Script) -> None:
        width = len(self._weight)
        normed = script.rows("normed", width)
        script.add(
            "norm", _HIDDEN, 0, 0, 0, self._weight.data_ptr(), constants(self._epsilon), normed, script.tokens, width
        )
        script.project(normed, [self._linear], _LOGITS)

    def _finish(self, logits: torch.Tensor) -> torch.Tensor:
        if self._divisor != 1:
            logits.div_(self._divisor)
        return logits.div_(self._cap).tanh_().mul_(self._cap) if self._cap else logits
