"""Blocks as small pages of one size. On the card they are cut from a few large slabs, where kernels can find them."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from potluck.memory.blocks import Block, BlockStore
from potluck.memory.tier import Levels, Tier


@dataclass(eq=False)
class _Slab:
    memory: torch.Tensor
    free: list[int]  # offsets of pages


class PageStore(BlockStore):
    """One empty slab is kept, or a sequence that ends near a slab's edge would push weights out again and again."""

    def __init__(self, levels: Levels, page_bytes: int, slab_bytes: int) -> None:
        super().__init__(levels, page_bytes)
        self._slab_pages = max(1, slab_bytes // page_bytes)
        self._slabs: list[_Slab] = []
        self._places: dict[Block, tuple[_Slab, int]] = {}
        self._spare_slabs = 1
        self.changes = 0  # pages that came or went

    @property
    def has_left_card(self) -> bool:
        """Whether any page has."""
        return len(self._places) < len(self._blocks)

    def shed(self, tier: Tier, size_bytes: int) -> None:
        goal = self.held_in(tier) - size_bytes
        self._spare_slabs = 0 if tier is self._levels[0][0] else 1
        try:
            self._drop_empty_slabs()
            super().shed(tier, self.held_in(tier) - goal)
        finally:
            self._spare_slabs = 1

    def bring_back(self, pages: Iterable[Block]) -> None:
        """Move pages that have left the card back to it, if it has room for them all."""
        absent = [page for page in dict.fromkeys(pages) if page.level]
        slabs = -(-(len(absent) - sum(len(slab.free) for slab in self._slabs)) // self._slab_pages)
        if slabs * self._slab_pages * self.block_bytes > max(0, self._levels[0][0].room_for(self)):
            return
        for page in absent:
            data = self.read(page).clone()
            self._vacate(page)
            self._move(page, self.block_bytes, 0)
            self._put(page, 0, data)

    def clear(self) -> None:
        super().clear()
        self._slabs.clear()
        self._places.clear()

    def _capacity_for(self, size_bytes: int) -> int:
        return self.block_bytes

    def _allocate(self, block: Block, size_bytes: int) -> bool:
        self.changes += 1
        if block.level:
            return super()._allocate(block, size_bytes)
        slab = next((slab for slab in self._slabs if slab.free), None) or self._new_slab()
        if slab is None:
            return False
        offset = slab.free.pop()
        self._places[block] = slab, offset
        block.memory = slab.memory[offset : offset + size_bytes]
        block.address = block.memory.data_ptr()
        return True

    def _release(self, block: Block) -> None:
        if block.level:
            return super()._release(block)
        slab, offset = self._places.pop(block)
        slab.free.append(offset)
        block.address = 0
        self.changes += 1
        if len(slab.free) == self._slab_pages:
            self._drop_empty_slabs()
        return None

    def _new_slab(self) -> _Slab | None:
        memory = self._take(0, self._slab_pages * self.block_bytes)
        if memory is None:
            return None
        self._slabs.append(_Slab(memory, list(reversed(range(0, len(memory), self.block_bytes)))))
        return self._slabs[-1]

    def _drop_empty_slabs(self) -> None:
        empty = [slab for slab in self._slabs if len(slab.free) == self._slab_pages]
        for slab in empty[self._spare_slabs :]:
            self._slabs.remove(slab)
            self._held[0] -= len(slab.memory)
