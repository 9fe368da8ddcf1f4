"""An example: one sequence of tokens, and which of them count in the loss."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np


@dataclass(frozen=True, eq=False)
class Example:
    tokens: np.ndarray
    trained: np.ndarray  # of booleans. The first is never set, as nothing comes before it

    @classmethod
    def of(cls, tokens: Sequence[int], trained: Sequence[bool] | None = None) -> Self:
        flags = np.ones(len(tokens), bool) if trained is None else np.array(trained, bool)
        flags[:1] = False
        return cls(np.array(tokens, np.int32), flags)

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def trained_tokens(self) -> int:
        return int(self.trained.sum())

    @cached_property
    def inputs(self) -> np.ndarray:
        """The tokens that the model must see: all before the last trained one."""
        return self.tokens[: np.flatnonzero(self.trained)[-1]]

    @property
    def targets(self) -> np.ndarray:
        return self.tokens[1 : len(self.inputs) + 1]

    @property
    def counted(self) -> np.ndarray:
        """For each input, whether its target is trained."""
        return self.trained[1 : len(self.inputs) + 1]
