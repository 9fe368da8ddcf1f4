"""What a crowd is worth: its share of the gain from averaging every step, whole, in slices and under attack."""

import tempfile
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import torch

from bench import report
from bench.crowd.averaging import RECIPES, SLICES_RECIPE, WIDE_RECIPES, averaged_loss, averaged_slices_loss, worth
from bench.crowd.real_host import ATTACKS, RealHost
from bench.crowd.replicas import train_together
from bench.crowd.setting import STEPS, STREAMED, UNSTREAMED, Setting
from bench.crowd.stacked_host import StackedHost
from bench.crowd.tiny_llama import Corpus
from bench.tools import log, sample_text

_FORTNIGHT = {"group_size": 8, "down_bits": 2}  # how a large crowd's updates travel
_CROWDS = {8: ({}, 0.85), 64: (_FORTNIGHT, 0.75), 200: (_FORTNIGHT, 0.75)}  # and the targets
_HOSTILE = {"of four kinds": ATTACKS * 4, "all reversed": ("reversed",) * 16}


def run(options: Namespace) -> None:
    """The rules and the recipes were tuned on seed 0, which is left out."""
    torch.set_num_threads(1)
    runs = Runs(sample_text(options.text), range(1, 1 + options.rounds))
    averaged = {count: runs.averaged(count) for count in RECIPES}
    rows = [[str(count), *_cells(losses)] for count, losses in averaged.items()]
    report.table(f"Averaged every step: held-out loss after {STEPS} steps", ["Machines", "Seeds", "Mean"], rows)
    yardstick = {count: mean(losses) for count, losses in averaged.items()}
    for table in (_whole, _sliced, _attacked):
        table(runs, yardstick)
    _wide(runs)


class Runs:
    """Each method gives a held-out loss for each seed."""

    def __init__(self, text: str, seeds: Sequence[int]) -> None:
        self._corpora = {seed: Corpus(text, seed) for seed in seeds}

    def averaged(self, count: int, is_wide: bool = False) -> list[float]:
        recipe = (WIDE_RECIPES if is_wide else RECIPES)[count]
        return self._each(f"{count} averaged", partial(averaged_loss, machines=count, recipe=recipe, is_wide=is_wide))

    def averaged_slices(self, count: int, share: float) -> list[float]:
        def loss_of(corpus: Corpus, seed: int) -> float:
            return averaged_slices_loss(Setting(corpus, seed, count, share=share), SLICES_RECIPE)

        return self._each(f"{count} averaged in slices", loss_of)

    def crowd(self, count: int, **named: Any) -> list[float]:
        return self._each(f"{count} {named}", lambda corpus, seed: _crowd_loss(Setting(corpus, seed, count, **named)))

    def _each(self, name: str, loss_of: Callable[[Corpus, int], float]) -> list[float]:
        losses = [loss_of(corpus, seed) for seed, corpus in self._corpora.items()]
        log(f"  {name}: {_cells(losses)[0]}")
        return losses


def _crowd_loss(setting: Setting) -> float:
    if not setting.attacks:
        return train_together(setting, StackedHost(setting))
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        host = RealHost(setting, Path(folder))
        loss = train_together(setting, host)
    dropped = [host.attacks.get(int(peer), "honest") for peer, account in host.ledger.items() if account.dropped]
    log(f"    {len(host.false_mergers)} of {host.lies} false sums were caught. Dropped: {sorted(dropped)}")
    return loss


def _whole(runs: Runs, yardstick: Mapping[int, float]) -> None:
    rows = []
    for timing in (STREAMED, UNSTREAMED):
        for count, (travel, target) in _CROWDS.items():
            losses = runs.crowd(count, timing=timing, **travel)
            share = (yardstick[1] - mean(losses)) / (yardstick[1] - yardstick[count])
            notes = report.against(share, target, "{:.0%}"), f"{worth(mean(losses), yardstick):.1f}"
            rows.append([str(count), str(timing.fragments), *_cells(losses), *notes])
    header = ["Volunteers", "Fragments", "Seeds", "Mean", "Share of averaging's gain", "Worth in machines"]
    report.table("Volunteers that train the whole model", header, rows)


def _sliced(runs: Runs, yardstick: Mapping[int, float]) -> None:
    cases = {"all": runs.crowd(16), "a quarter": runs.crowd(16, share=0.25)}
    cases["a quarter, averaged every step"] = runs.averaged_slices(16, 0.25)
    rows = [[name, *_cells(losses), f"{worth(mean(losses), yardstick):.1f}"] for name, losses in cases.items()]
    report.table("16 volunteers", ["Each trains", "Seeds", "Mean", "Worth in machines"], rows)
    whole, sliced, limit = (yardstick[1] - mean(losses) for losses in cases.values())
    print(f"\nSlices keep {report.against(sliced / whole, 0.85, '{:.0%}')} of the gain over one machine.")
    print(f"Averaged at every step they would keep {limit / whole:.0%}.")


def _attacked(runs: Runs, yardstick: Mapping[int, float]) -> None:
    honest = {count: runs.crowd(count, share=0.25, **_FORTNIGHT) for count in (48, 64)}
    rows = [[f"{count} honest", *_cells(losses), "", ""] for count, losses in honest.items()]
    for name, attacks in _HOSTILE.items():
        losses = runs.crowd(64, share=0.25, attacks=attacks, **_FORTNIGHT)
        costs = [report.at_most(mean(losses) / mean(own) - 1, 0.02, "{:+.1%}") for own in honest.values()]
        rows.append([f"48, and 16 hostile {name}", *_cells(losses), *costs])
    report.table("Quarter slices, in groups", ["", "Seeds", "Mean", "Against 48", "Against 64"], rows)


def _wide(runs: Runs) -> None:
    averaged = {count: runs.averaged(count, is_wide=True) for count in WIDE_RECIPES}
    alone, rows = mean(averaged[1]), [["1", f"{mean(averaged[1]):.3f}", "", "", ""]]
    for count in (8, 64):
        (travel, target), best = _CROWDS[count], mean(averaged[count])
        losses = runs.crowd(count, is_wide=True, **travel)
        share = report.against((alone - mean(losses)) / (alone - best), target, "{:.0%}")
        rows.append([str(count), f"{best:.3f}", *_cells(losses), share])
    report.table("A model that the rules were not tuned on", ["Machines", "Averaged", "Seeds", "Mean", "Share"], rows)


def _cells(losses: Sequence[float]) -> list[str]:
    return [", ".join(f"{loss:.3f}" for loss in losses), f"{mean(losses):.3f}"]
