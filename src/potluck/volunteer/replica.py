"""A DiLoCo worker's replica: it sends its pseudo-gradient, and takes in each new base while it goes on training.

The anchor is the weights as they last were when nothing was left to send. So at any moment the weights less the anchor
are progress that the host has not been given, and which survives a change of base. Until a base has the update
that was sent last, the weights keep a share of that update in its place. All of this holds for each tensor by itself,
so fragments can be sent and rebased at different times.
"""

import contextlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Protocol

import torch

from potluck.updates.flat_params import FlatParams, Read, Sizes, Span, spans
from potluck.updates.update_file import Header, UpdateFile, write_update

UP_BITS, DOWN_BITS = 2, 4
SpanValues = Iterator[tuple[Span, torch.Tensor]]


class Weights(Protocol):
    """The parameters of a model in training."""

    sizes: Sizes
    moving: Sizes  # those that are not frozen

    def show(self, only: Collection[str] | None = None) -> SpanValues:
        """Every parameter or `only` some, span by span, on the CPU."""

    def edit(self, only: Collection[str] | None = None) -> SpanValues:
        """As `show`, and what is written into the spans is kept."""


def shapes_of(sizes: Sizes) -> dict[str, tuple[int, ...]]:
    return {name: (size,) for name, size in sizes.items()}


def advance(base: Path, merged: Path, result: Path, sizes: Sizes) -> None:
    """Write the next base. The host and every volunteer compute it this way, and get the same bits."""
    with FlatParams(base, sizes) as old, UpdateFile(merged) as update, FlatParams(result, sizes, new=True) as new:
        for span in spans(sizes):
            new.write(span, old.read(span).add_(update.read(span)) if span.name in update.tensors else old.read(span))


def load(weights: Weights, base: Path) -> None:
    with FlatParams(base, weights.sizes) as flat:
        for span, values in weights.edit():
            values.copy_(flat.read(span))


class Replica:
    def __init__(self, folder: Path, weights: Weights) -> None:
        self._weights = weights
        self._anchor = FlatParams(folder / "anchor.bin", weights.moving, new=True)
        self._unsent = FlatParams(folder / "unsent.bin", weights.moving, new=True)
        self.has_progress = False  # its owner sets it after a step, and clears it to make `rebase` drop the steps
        self._kept: tuple[Path, float] | None = None  # the last update, and the share of it that the weights have

    def send(self, path: Path, header: Header, sizes: Sizes | None = None) -> None:
        """Write the progress, or that of some tensors, as an update. Its quantisation error joins their next."""
        sizes, anchor, unsent = sizes or self._weights.moving, self._anchor, self._unsent
        for span, values in self._weights.show(sizes):
            unsent.write(span, unsent.read(span).add_(values - anchor.read(span)))
            anchor.write(span, values)
        self._kept = None
        write_update(path, header, shapes_of(sizes), UP_BITS, unsent.read, unsent.write)
        if sizes == self._weights.moving:
            self.has_progress = False

    def keep(self, path: Path, share: float) -> None:
        """Take back all but a share of the update that has just been written. Its file must stay until the next."""
        self._kept = path, share
        if share == 1:
            return
        with UpdateFile(path) as update:
            for span, values in self._weights.edit(update.tensors):
                values.sub_(update.read(span), alpha=1 - share)
                self._anchor.write(span, values)

    def rebase(self, base: Path | Read, lacks_sent: bool = False, only: Collection[str] | None = None) -> None:
        """Put the unsent progress on top of this base: a file of the weights, or a reader of them."""
        moving, anchor = self._weights.moving, self._anchor
        with contextlib.ExitStack() as files:
            read = files.enter_context(FlatParams(base, self._weights.sizes)).read if isinstance(base, Path) else base
            sent, share = None, 0.0
            if lacks_sent and self._kept:
                sent, share = files.enter_context(UpdateFile(self._kept[0])), self._kept[1]
            for span, values in self._weights.edit(only):
                new = read(span)
                if sent and span.name in sent.tensors:
                    new = new.add(sent.read(span), alpha=share)
                values.copy_(values - anchor.read(span) + new if self.has_progress and span.name in moving else new)
                if span.name in moving:
                    anchor.write(span, new)

    def close(self) -> None:
        for flat in (self._anchor, self._unsent):
            flat.close()
            flat.path.unlink(missing_ok=True)
