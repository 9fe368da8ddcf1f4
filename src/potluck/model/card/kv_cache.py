"""The KV cache of a card that has attention kernels: small pages, which they find through tables of addresses."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from potluck.backends.accelerator import Accelerator
from potluck.backends.generic.attention import Rule
from potluck.backends.limits import CARD_ALIGNMENT
from potluck.backends.paging import Heads, PagedBatch, Paging, Span, can_page
from potluck.memory.blocks import BlockStore
from potluck.memory.pages import PageStore
from potluck.model.forward_batch import ForwardBatch
from potluck.model.kv_cache import BlockTable, KVCache, Run
from potluck.model.weights import Weights
from potluck.planner.model_info import ModelInfo
from potluck.units import MIB, round_up

_PAGE_ROWS = 64
_SLAB_BYTES = 32 * MIB
_BLOCK_BYTES = 16 * MIB  # a block starts at a fraction of this, for each layer of each sequence
Addresses = list[list[list[int]]]  # of pages, for each run and each layer


class PagedKVCache(KVCache):
    def __init__(self, pages: PageStore, card: Accelerator, read_bytes: int) -> None:
        super().__init__(pages, card)
        assert card.kernels
        self._pages, self._card, self._kernels = pages, card, card.kernels.attention
        self.read_bytes = max(read_bytes, pages.block_bytes)
        self._batches: dict[Heads, PagedBatch] = {}
        self._pagings: dict[Heads, Paging] = {}  # of the present pass, for stock layers
        self._listed: tuple[object, Addresses | None] = None, None

    def begin(self, batch: ForwardBatch) -> list[Run]:
        self._pagings.clear()
        return super().begin(batch)

    def bring_back(self, runs: Sequence[Run]) -> None:
        """Call it once a pass has its room. One page that has left the card keeps the kernels from the whole batch."""
        if self._pages.has_left_card:
            tables = [table for run in runs for table in self._sequences[run.sequence].tables.values()]
            self._pages.bring_back(page for table in tables for page in table.blocks)

    def reserve(self, runs: Sequence[Run], layers: Sequence[Hashable], row_bytes: int) -> Addresses | None:
        """Make room for rows that a kernel will write. None if the kernels cannot take this pass."""
        if not can_page(spans_of(runs)):
            return None
        tables = [[self._extend(run, layer, row_bytes) for layer in layers] for run in runs]
        state = self._pages.changes, [(own[0], len(own), len(own[0].blocks)) for own in tables]
        if state != self._listed[0]:  # most tokens need no new page, and a long context has thousands
            self._listed = state, _addresses(tables)
        return self._listed[1]

    def attend(
        self, runs: Sequence[Run], layer: Hashable, rule: Rule, query: torch.Tensor, groups: int
    ) -> torch.Tensor | None:
        tables = [self._sequences[run.sequence].tables[layer] for run in runs]
        heads = Heads(query.shape[1], groups, query.shape[2], tables[0].block_rows)
        is_even = tables[0].row_bytes == 2 * groups * heads.size * query.itemsize  # values are as wide as keys
        if rule.chunk and max(run.stop for run in runs) > rule.chunk:
            return None
        if not is_even or not can_page(spans_of(runs)) or not self._kernels.takes(heads, query.dtype, rule):
            return None
        if (addresses := _addresses([[table] for table in tables])) is None:
            return None
        query = query.flatten(1).contiguous()
        out = torch.empty_like(query)
        self._kernels.attend(query, self._paging(heads, runs, addresses), 0, rule, out)
        return out.unflatten(1, (heads.count, heads.size))

    def read(self, run: Run, layer: Hashable, first_slot: int) -> Iterator[tuple[int, torch.Tensor]]:
        """Pages are gathered into larger blocks on the card, wherever they are."""
        table = self._sequences[run.sequence].tables[layer]
        step = self.read_bytes // self.blocks.block_bytes
        for first in range(first_slot // table.block_rows, len(table.blocks), step):
            pages = table.blocks[first : first + step]
            gathered = self._card.allocate(sum(page.size_bytes for page in pages))
            for page, part in zip(pages, gathered.split([page.size_bytes for page in pages]), strict=True):
                part.copy_(self.blocks.read(page))
            yield first * table.block_rows, gathered.view(-1, table.row_bytes)

    def _paging(self, heads: Heads, runs: Sequence[Run], addresses: Addresses) -> Paging:
        """Layers differ only in their pages, so the rest is uploaded once a pass."""
        if heads not in self._batches:
            self._batches[heads] = PagedBatch(self._card, heads, 1)
        batch = self._batches[heads]
        if heads in self._pagings:
            batch.upload_pages(addresses)
        else:
            self._pagings[heads] = batch.upload(spans_of(runs), addresses)
        return replace(self._pagings[heads], pages=batch.pages)

    def _extend(self, run: Run, layer: Hashable, row_bytes: int) -> BlockTable:
        table = self._table(run, layer, row_bytes)
        rows = table.block_rows
        for index in range(run.start // rows, -(-run.stop // rows)):
            if index == len(table.blocks):
                table.blocks.append(self.blocks.new())
            start, stop = max(0, run.start - index * rows), min(rows, run.stop - index * rows)
            table.blocks[index] = self.blocks.extend(table.blocks[index], start * row_bytes, stop * row_bytes)
        return table

    def _compact(self, tables: Sequence[BlockTable], unmoved: int, moved: Sequence[int]) -> None:
        if not moved or not self._can_move(tables, unmoved):
            return super()._compact(tables, unmoved, moved)
        rows, row_bytes = tables[0].block_rows, tables[0].row_bytes
        first = unmoved // rows
        pages = np.array([[page.address for page in table.blocks[first:]] for table in tables], np.int64)
        slots = np.array([moved, range(unmoved, unmoved + len(moved))]).T
        self._kernels.move_rows(torch.from_numpy(pages[:, slots // rows - first] + slots % rows * row_bytes), row_bytes)
        return super()._compact(tables, unmoved + len(moved), ())

    def _can_move(self, tables: Sequence[BlockTable], first_slot: int) -> bool:
        """Whether one launch can move the rows from this slot on, in place, in every layer."""
        pages = [page for table in tables for page in table.blocks[first_slot // table.block_rows :]]
        are_alike = len({table.row_bytes for table in tables}) == 1
        return are_alike and all(page.owners == 1 and not page.level for page in pages) and self._kernels.moves_rows()


def open_kv_cache(weights: Weights, info: ModelInfo) -> KVCache:
    """Pages for an accelerator with attention kernels, and else blocks that grow."""
    card, block_bytes = weights.placement.accelerator, max(min(weights.tile_bytes, _BLOCK_BYTES), info.kv_bytes)
    if not card or not card.kernels:
        return KVCache(BlockStore(weights.levels, block_bytes), weights.backend)
    row_bytes = info.kv_bytes * weights.dtype.itemsize // torch.float32.itemsize
    page_bytes = round_up(min(_PAGE_ROWS * row_bytes, block_bytes), CARD_ALIGNMENT)
    pages = PageStore(weights.levels, page_bytes, min(weights.tile_bytes, _SLAB_BYTES))
    return PagedKVCache(pages, card, block_bytes)


def spans_of(runs: Sequence[Run]) -> list[Span]:
    return [Span(run.start, run.tokens, run.ancestry) for run in runs]


def _addresses(tables: Sequence[Sequence[BlockTable]]) -> Addresses | None:
    """None if any page has left the card."""
    addresses = [[[page.address for page in table.blocks] for table in own] for own in tables]
    return addresses if all(all(pages) for own in addresses for pages in own) else None
