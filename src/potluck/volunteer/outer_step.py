"""DiLoCo's outer step, from a round's updates (pseudo-gradients) to the next base, a span at a time to bound memory.

A generation is a folder with the base, the merged update that led to it, and the outer optimiser's state.
"""

import contextlib
import math
import os
import random
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch

from potluck.errors import UsageError
from potluck.updates.flat_params import FlatParams, Span, spans
from potluck.updates.update_file import Header, UpdateFile, header_bytes, specs_of, write_update
from potluck.volunteer.replica import DOWN_BITS, UP_BITS, SpanValues, Weights, advance, load, shapes_of
from potluck.volunteer.update_filter import Account, UpdateStats, Verdict, filter_updates

BASE, MERGED = "base.bin", "merged.safetensors"
_MOMENTUM, _UNSENT = "momentum.bin", "unsent.bin"
_SKETCH_VALUES = 1024
_UNDO_FACTOR, _UNDO_MARGIN = 1.1, 0.1  # a round is undone if the held-out loss exceeds factor * before + margin


class Probe(Weights, Protocol):
    def measure(self) -> tuple[float, SpanValues]:
        """The held-out loss, and its gradient."""


@dataclass(frozen=True)
class Entry:
    """An update that has arrived."""

    path: Path
    id: str
    peer: str
    base: str | None  # the base that its header must name
    tokens: int
    steps: int
    late: int  # staleness, in rounds


class OuterStep:
    def __init__(self, probe: Probe, scratch: Path, generation: Path, seed: int) -> None:
        """`seed` must be secret, as it picks the values by which copied updates are found."""
        self._probe, self._grad = probe, scratch / "slope.bin"
        self._earlier: list[UpdateStats] = []
        total = sum(probe.moving.values())
        self._places = torch.tensor(sorted(random.Random(seed).sample(range(total), min(total, _SKETCH_VALUES))))
        self.held_out_loss = self._measure(generation)

    def close_round(
        self, entries: Sequence[Entry], ledger: Mapping[str, Account], old: Path, new: Path, base: str, momentum: float
    ) -> list[Verdict]:
        """Write the generation `new`. Without a usable update, or if the model gets much worse, its base is the old."""
        shutil.rmtree(new, ignore_errors=True)
        new.mkdir(parents=True)
        with contextlib.ExitStack() as files:
            updates = [self._open(entry, files) for entry in entries]
            stats = self._inspect(entries, updates)
            verdicts = filter_updates(stats, self._earlier, ledger)
            used = [index for index, verdict in enumerate(verdicts) if verdict.weight]
            if not used:
                _repeat(old, new, BASE, _MOMENTUM, _UNSENT)
                return verdicts
            total = sum(verdict.weight for verdict in verdicts)
            shares = [(one, v.weight * v.clip / total) for one, v in zip(updates, verdicts, strict=True) if one]
            # Momentum overshoots on updates that have not seen its last steps.
            momentum /= 1 + sum(one.late * v.weight for one, v in zip(entries, verdicts, strict=True)) / total
            header = Header(base, {entries[index].id: entries[index].tokens for index in used})
            self._merge([(one, share) for one, share in shares if share], header, old, new, momentum)
        advance(old / BASE, new / MERGED, new / BASE, self._probe.sizes)
        loss = self._measure(new)
        if not loss <= self.held_out_loss * _UNDO_FACTOR + _UNDO_MARGIN:  # true of NaN too
            self._measure(old)
            _repeat(old, new, BASE)
            return [Verdict(refusal=verdict.refusal or "undone") for verdict in verdicts]
        self.held_out_loss = loss
        self._earlier = [stats[index] for index in used]
        for index in used:
            ledger[entries[index].peer].tokens += entries[index].tokens
            ledger[entries[index].peer].updates += 1
        return verdicts

    def _measure(self, generation: Path) -> float:
        load(self._probe, generation / BASE)
        loss, gradient = self._probe.measure()
        with FlatParams(self._grad, self._probe.moving, new=True) as grad:
            for span, values in gradient:
                if span.name in grad.starts:
                    grad.write(span, values)
        return loss

    def _open(self, entry: Entry, files: contextlib.ExitStack) -> UpdateFile | None:
        with contextlib.suppress(UsageError):
            update = files.enter_context(UpdateFile(entry.path, header_bytes(self._probe.moving)))
            fits = update.bits == UP_BITS and update.specs == specs_of(shapes_of(self._probe.moving), UP_BITS)
            if fits and update.header.base == entry.base:
                update.verify()
                return update
        return None

    def _inspect(self, entries: Sequence[Entry], updates: Sequence[UpdateFile | None]) -> list[UpdateStats]:
        """One gradient scores them all: an update's dot product with it is its first-order effect on the loss."""
        squares, products = [0.0] * len(updates), [0.0] * len(updates)
        grad_square = 0.0
        sketches = torch.zeros(len(updates), len(self._places))
        with FlatParams(self._grad, self._probe.moving) as grad:
            for span in spans(self._probe.moving):
                first, gradient = grad.starts[span.name] + span.start, grad.read(span)
                low, high = torch.searchsorted(self._places, torch.tensor([first, first + span.size])).tolist()
                grad_square += float(gradient.dot(gradient))
                for index, update in enumerate(updates):
                    if update:
                        values = update.read(span)
                        squares[index] += float(values.dot(values))
                        products[index] += float(values.dot(gradient))
                        sketches[index, low:high] = values[self._places[low:high] - first]
        sketches = torch.nn.functional.normalize(sketches, eps=1e-30)
        stats = []
        for index, entry in enumerate(entries):
            norm = math.sqrt(squares[index]) if updates[index] and math.isfinite(squares[index]) else math.inf
            score = -products[index] / (norm * math.sqrt(grad_square) or 1)
            score = score if math.isfinite(score) else 0.0
            stats.append(UpdateStats(entry.peer, entry.tokens, entry.steps, entry.late, norm, score, sketches[index]))
        return stats

    def _merge(
        self, shares: Sequence[tuple[UpdateFile, float]], header: Header, old: Path, new: Path, momentum: float
    ) -> None:
        """Nesterov momentum on the weighted mean, with error feedback: quantisation error joins the next round."""
        moving = self._probe.moving
        with contextlib.ExitStack() as files:
            names = _MOMENTUM, _UNSENT
            before = [files.enter_context(FlatParams(old / name, moving)) for name in names if (old / name).exists()]
            velocities, unsent = (files.enter_context(FlatParams(new / name, moving, new=True)) for name in names)

            def step(span: Span) -> torch.Tensor:
                mean = torch.zeros(span.size)
                for update, share in shares:
                    mean.add_(update.read(span), alpha=share)
                velocity = mean.add(before[0].read(span), alpha=momentum) if before else mean.clone()
                velocities.write(span, velocity)
                mean.add_(velocity, alpha=momentum)
                return mean.add_(before[1].read(span)) if before else mean

            write_update(new / MERGED, header, shapes_of(moving), DOWN_BITS, step, unsent.write)


def _repeat(old: Path, new: Path, *kept: str) -> None:
    for path in list(new.iterdir()):
        path.unlink()
    for name in kept:
        if (old / name).exists():
            link_or_copy(old / name, new / name)


def link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # a file system without links
        shutil.copyfile(source, target)
