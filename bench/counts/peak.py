"""The most that tensors take on the stand-in at once."""

import weakref
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from potluck.units import round_up

_BLOCK_BYTES = 512  # CUDA's allocator rounds up to this


class Peak(TorchDispatchMode):
    """It sees neither what a library takes inside one operation, nor the allocator's fragmentation."""

    def __init__(self) -> None:
        super().__init__()
        self.size_bytes = self._used_bytes = 0
        self._started = False
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def start(self) -> None:
        """A stock model is built on the meta device too, so count only from when that is over."""
        self._started = True

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        if self._started and not any(one.alias_info for one in operator._schema.returns):
            for tensor in tree_leaves(result):
                if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                    self._note(tensor.untyped_storage())
        return result

    def _note(self, storage: torch.UntypedStorage) -> None:
        if storage not in self._storages:
            self._storages.add(storage)
            size_bytes = round_up(storage.nbytes(), _BLOCK_BYTES)
            self._change(size_bytes)
            weakref.finalize(storage, self._change, -size_bytes)

    def _change(self, size_bytes: int) -> None:
        self._used_bytes += size_bytes
        self.size_bytes = max(self.size_bytes, self._used_bytes)
