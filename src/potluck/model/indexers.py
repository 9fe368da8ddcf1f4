"""Running a family's own indexer, which chooses what each token attends to, against potluck's KV cache.

The stock module scores every token against the whole context at once. So it is called for a few tokens of one sequence
at a time, with a stand-in for its cache. Its linear layers still run once, on the whole pass.
"""

import contextlib
import inspect
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from potluck.model.attention import Selection
from potluck.model.kv_cache import KVCache, Run
from potluck.model.paged import PagedLinear
from potluck.model.snapshots import dtype_name
from potluck.model.structure import index_heads

_COMPRESSOR = "compressor"  # transformers' name for compressed keys that are attended to, and not only scored


@dataclass
class Indexer:
    module: Any
    stock_forward: Callable[..., Any]

    def __call__(
        self, store: KVCache, runs: list[Run], layer: Hashable, *positional: Any, **named: Any
    ) -> tuple[Any, Selection | None]:
        """What the stock layer expects of its indexer, and the choice among compressed keys, if it made one."""
        bound = inspect.signature(self.stock_forward).bind(*positional, **named)
        hidden = bound.arguments["hidden_states"]
        pieces = [piece for run in runs for piece in self._pieces(run, store.read_bytes)]
        outputs = []
        with self._projected(bound) if len(pieces) > 1 else contextlib.nullcontext(lambda span: None) as show:
            for piece in pieces:
                show(piece.span)
                cache = _Keys(store, piece, layer, hidden)
                outputs.append(_reduced(self._call(bound, piece.span, piece.stop, cache)))
        slots = _joined([slots for slots, _ in outputs])
        stock = outputs[0][1]
        if isinstance(stock, torch.Tensor):
            return slots, None
        if stock[1] is None:
            return (slots, None), None
        # The layer will join these to its own keys and mask. They are empty, as attention reads them in the cache.
        nothing = stock[0][:, :, :0], stock[1].new_empty(1, hidden.shape[1], 0)
        return nothing, Selection(slots, table=(layer, _COMPRESSOR))

    def _pieces(self, run: Run, size_bytes: int) -> Iterator[Run]:
        step = max(1, size_bytes // (4 * index_heads(self.module) * run.stop))
        for top in range(0, run.tokens, step):
            start = run.span.start + top
            yield Run(run.sequence, slice(start, min(start + step, run.span.stop)), run.start + top)

    def _call(self, bound: inspect.BoundArguments, span: slice, length: int, cache: Any) -> Any:
        """The stock module on some of the pass's tokens, which end a text of this length."""
        hidden = bound.arguments["hidden_states"]

        def part(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(part, value))
            return value[:, span] if isinstance(value, torch.Tensor) else value

        counts = torch.arange(length + 1, device=hidden.device)[None]  # its mask: the tokens up to each slot
        arguments = {name: part(value) for name, value in bound.arguments.items()}
        own = inspect.BoundArguments(bound.signature, arguments | {"attention_mask": counts, "cache": cache})
        return self.stock_forward(*own.args, **own.kwargs)

    @contextlib.contextmanager
    def _projected(self, bound: inspect.BoundArguments) -> Iterator[Callable[[slice], None]]:
        """Run the linear layers on all tokens. Inside, they give their results for the span that was last shown."""
        linears = [module for module in self.module.modules() if isinstance(module, PagedLinear)]
        results: dict[PagedLinear, torch.Tensor] = {}
        shown = slice(None)

        def show(span: slice) -> None:
            nonlocal shown
            shown = span

        def remembering(linear: PagedLinear) -> Callable[[torch.Tensor], torch.Tensor]:
            def forward(x: torch.Tensor) -> torch.Tensor:
                if linear not in results:
                    results[linear] = PagedLinear.forward(linear, x)
                return results[linear][:, shown].clone()

            return forward

        for linear in linears:
            linear.__dict__["forward"] = remembering(linear)
        try:
            self._call(bound, shown, bound.arguments["hidden_states"].shape[1], _OneKey())
            yield show
        finally:
            for linear in linears:
                del linear.__dict__["forward"]


class _OneKey:
    """A cache that leaves an indexer next to nothing to score."""

    def get_compression_tail(self, *_: Any, **__: Any) -> None:
        return None

    def update_compressed_states(self, states: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return states[:, :1]


@dataclass(frozen=True)
class _Keys:
    """transformers' cache of compressed states, for one run.

    A table has the key of each whole group. Another has what each token brought to its group, from which an
    unfinished group can be made again, wherever the text is cut.
    """

    store: KVCache
    run: Run
    layer: Hashable
    like: torch.Tensor  # for the device, and the dtype of stored rows

    def get_compression_tail(self, layer_idx: int, name: str = "indexer") -> torch.Tensor | None:
        """The inputs of the group that the run's first token is in, with zeros for the tokens that it lacks."""
        start = self.run.start
        if not start:
            return None
        table = self.layer, name, "inputs"
        group_size, history, dtype = self.store.note(self.run, table)
        stop = start - start % group_size + group_size
        first = stop - history
        rows = self._read(table, max(0, first), start)
        return functional.pad(rows, (0, 0, max(0, -first), stop - start))[None].to(getattr(torch, dtype))

    def update_compressed_states(
        self,
        states: torch.Tensor,
        layer_idx: int,
        attention_mask: torch.Tensor,
        query_length: int,
        group_size: int = 1,
        name: str = "indexer",
        tail: torch.Tensor | None = None,
        groups: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Store the keys of the groups that the run completes. Return all keys, (1, groups, size)."""
        run, table = self.run, (self.layer, name)
        if tail is not None and groups is not None:
            history = tail.shape[1]  # the tokens that go into a key, if groups overlap
            inputs = torch.cat([groups[0, :, -group_size:].flatten(0, 1), tail[0, -group_size:]])
            rows = self._stored(inputs[run.start % group_size :][: run.tokens])
            self.store.append(run, (*table, "inputs"), rows, note=(group_size, history, dtype_name(tail.dtype)))
        before, after = run.start // group_size, run.stop // group_size
        self.store.append(run, table, self._stored(states[0, : after - before]), group_size)
        if name == _COMPRESSOR:  # of which the stock module uses only the number
            return states[:, :1].expand(-1, before + states.shape[1], -1)
        return torch.cat([self._read(table, 0, before).to(states), states[0]])[None]

    def _stored(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.to(self.like.dtype).contiguous()

    def _read(self, table: Hashable, first: int, stop: int) -> torch.Tensor:
        return self.store.rows(self.run, table, first, stop).view(self.like.dtype)


def _reduced(output: Any) -> tuple[torch.Tensor, Any]:
    """An indexer's choice as numbers, with -1 for none, and an output of the same form that takes no memory."""
    if isinstance(output, torch.Tensor):
        return output, output
    first, mask = output
    if mask is None:
        return first, output
    chosen, slots = mask.byte().topk(int(mask.sum(-1).max()), dim=-1)
    return slots.masked_fill(chosen == 0, -1), (first, mask.new_empty(0))


def _joined(choices: list[torch.Tensor]) -> torch.Tensor:
    """Along the tokens, which are the last axis but one."""
    width = max(one.shape[-1] for one in choices)
    return torch.cat([functional.pad(one, (0, width - one.shape[-1]), value=-1) for one in choices], dim=-2)
