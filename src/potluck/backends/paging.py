"""What a card's attention kernels are told about a pass: where each token's pages are, and what it sees."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from potluck.backends.accelerator import Accelerator
from potluck.backends.limits import FEW_TOKENS

NO_LIMIT = 2**31 - 1
TREE_SLOTS = 256  # the most slots from a draft tree's first fork to its end
# The columns of a plan. Kernels take an item, some tokens of one sequence, at a time: item i is in row i.
PLAN_COLUMNS = 6
FIRST_PAGE, SLOT, POSITION, TREE_START, ITEM_FIRST, ITEM_COUNT = range(PLAN_COLUMNS)
_LEAST_PAGES = 256


@dataclass(frozen=True)
class Heads:
    count: int
    groups: int  # of queries, which share keys and values
    size: int
    page_rows: int

    @property
    def share(self) -> int:
        return self.count // self.groups

    def queries(self, tokens: int) -> int:
        """How many queries, each of one token and one head, a program takes in a pass of this many tokens."""
        return 16 if tokens <= FEW_TOKENS else 64 // -(-self.size // 128)

    def item_tokens(self, tokens: int) -> int:
        return self.queries(tokens) // self.share

    def __str__(self) -> str:
        return f"{self.count} heads of {self.size} in {self.groups} groups, pages of {self.page_rows}"


@dataclass(frozen=True)
class Span:
    """New tokens of one sequence, which take the slots from `start` on."""

    start: int
    tokens: int
    # For a tree, both (tokens, slots): whether a slot is the token or its ancestor, and how many positions back it is.
    ancestry: tuple[torch.Tensor, torch.Tensor] | None = None

    @property
    def tree_start(self) -> int:
        """The slots before this one are plain text, which every token sees."""
        return int(self.ancestry[0].all(0).byte().argmin()) if self.ancestry else NO_LIMIT


@dataclass(frozen=True)
class Paging:
    heads: Heads
    items: int
    plan: torch.Tensor  # (tokens, PLAN_COLUMNS)
    tree: torch.Tensor | None  # (tokens, TREE_SLOTS): how far back each slot from TREE_START on is, or -1 if unseen
    pages: torch.Tensor  # (pages, layers): addresses


@dataclass(frozen=True)
class Rotary:
    cos: torch.Tensor  # (tokens, size), float32
    sin: torch.Tensor
    query_norm: torch.Tensor | None
    key_norm: torch.Tensor | None
    epsilon: float


def can_page(spans: Sequence[Span]) -> bool:
    """Whether the draft trees among them are small enough."""
    trees = [span for span in spans if span.ancestry]
    if trees and sum(span.tokens for span in spans) > FEW_TOKENS:
        return False
    return all(span.start + span.tokens - span.tree_start <= TREE_SLOTS for span in trees)


class PagedBatch:
    """Uploads the description of each pass. For few tokens it stays at one place on the card, until `pages` grows."""

    def __init__(self, card: Accelerator, heads: Heads, layers: int) -> None:
        self._card, self.heads = card, heads
        self._plan = torch.empty(FEW_TOKENS, PLAN_COLUMNS, dtype=torch.int32, device=card.device)
        self._tree = torch.empty(FEW_TOKENS, TREE_SLOTS, dtype=torch.int32, device=card.device)
        self.pages = torch.empty(_LEAST_PAGES, layers, dtype=torch.int64, device=card.device)
        self._addresses: object = None  # that `pages` holds

    def upload(self, spans: Sequence[Span], addresses: Sequence[Sequence[Sequence[int]]]) -> Paging:
        """`addresses` are those of the pages, for each span and each layer."""
        tokens = sum(span.tokens for span in spans)
        self.upload_pages(addresses)
        plan, items = self._make_plan(spans, [len(own[0]) for own in addresses], tokens)
        if tokens > FEW_TOKENS:
            return Paging(self.heads, items, self._card.upload(plan), None, self.pages)
        if any(span.ancestry for span in spans):
            self._card.upload(torch.cat([_tree_rows(span) for span in spans]), self._tree[:tokens])
        return Paging(self.heads, tokens, self._card.upload(plan, self._plan[:tokens]), self._tree, self.pages)

    def upload_pages(self, addresses: Sequence[Sequence[Sequence[int]]]) -> None:
        if addresses is self._addresses:
            return
        pages = torch.from_numpy(np.concatenate([np.array(own, np.int64).T for own in addresses]))
        if len(pages) > len(self.pages):
            self.pages = self.pages.new_empty(2 * len(pages), pages.shape[1])
        self._card.upload(pages, self.pages[: len(pages)])
        self._addresses = addresses

    def _make_plan(self, spans: Sequence[Span], page_counts: Sequence[int], tokens: int) -> tuple[torch.Tensor, int]:
        plan = np.zeros((tokens, PLAN_COLUMNS), np.int32)
        step = self.heads.item_tokens(tokens)
        first = first_page = item = 0
        for span, page_count in zip(spans, page_counts, strict=True):
            own = plan[first : first + span.tokens]
            own[:, FIRST_PAGE], own[:, TREE_START] = first_page, span.tree_start
            own[:, SLOT] = np.arange(span.start, span.start + span.tokens)
            own[:, POSITION] = span.ancestry[1][:, 0].numpy() if span.ancestry else own[:, SLOT]
            for top in range(0, span.tokens, step):
                plan[item, ITEM_FIRST], plan[item, ITEM_COUNT] = first + top, min(step, span.tokens - top)
                item += 1
            first += span.tokens
            first_page += page_count
        return torch.from_numpy(plan), item


def _tree_rows(span: Span) -> torch.Tensor:
    rows = torch.full((span.tokens, TREE_SLOTS), -1, dtype=torch.int32)
    if span.ancestry:
        sees, distances = (table[:, span.tree_start :] for table in span.ancestry)
        rows[:, : sees.shape[1]] = distances.where(sees, -1)
    return rows
