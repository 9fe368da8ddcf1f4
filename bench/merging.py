"""What merging keeps of the gain from averaging every step: undisturbed, with churn, under attack, and with 200."""

import multiprocessing
import os
from argparse import Namespace
from concurrent.futures import ProcessPoolExecutor
from statistics import mean

import torch

from bench import report
from bench.replicas import STEPS, TINY, alone, together
from bench.tools import log, sample_text

_ATTACKS = ("noise", "reversed", "huge", "copied")
_ONE_RATE, _AVERAGED_RATE = 0.01, 0.02  # the best of those tried, by factors of two or three
_SHORT_STEPS = 300


def run(options: Namespace) -> None:
    text, seeds, attacked = sample_text(options.text), range(options.rounds), options.attack_seeds
    cases = {
        "one machine": (alone, {"rate": _ONE_RATE}),
        "8, averaged every step": (alone, {"rate": _AVERAGED_RATE, "machines": 8}),
        "8 volunteers": (together, {}),
        "8, with churn and a slow one": (together, {"disturbed": True}),
        "6 volunteers": (together, {"count": 6}),
    } | {f"6, and 2 {attack}": (together, {"attack": attack}) for attack in _ATTACKS}
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(os.cpu_count(), context, torch.set_num_threads, [1]) as workers:
        running = {
            name: [
                workers.submit(work, text, seed, **named) for seed in seeds[: attacked if "attack" in named else None]
            ]
            for name, (work, named) in cases.items()
        }
        short = [workers.submit(together, text, 0, count, steps=_SHORT_STEPS, size=TINY) for count in (200, 8)]
        results = {}
        for name, own in running.items():
            results[name] = [one.result() for one in own]
            log(f"  {name}: {results[name]}")
        many, few = (one.result().loss for one in short)
    print(f"\nThe tiny model after {_SHORT_STEPS} steps, one seed: {many:.4f} with 200, and {few:.4f} with 8.")
    each = {name: [getattr(one, "loss", one) for one in own] for name, own in results.items()}
    one, averaged, crowd, disturbed, _, *others = map(mean, each.values())
    six = mean(each["6 volunteers"][:attacked])
    notes = ["", "", f"{report.against((one - crowd) / (one - averaged), 0.7, '{:.1%}')} of averaging's gain"]
    notes += [f"{report.against((one - disturbed) / (one - crowd), 0.8, '{:.1%}')} of the undisturbed gain", ""]
    notes += [f"{report.at_most(loss / six - 1, 0.02, '{:+.2%}')} on 6 alone" for loss in others]
    rows = [
        [name, ", ".join(f"{loss:.3f}" for loss in losses), f"{mean(losses):.3f}", note]
        for (name, losses), note in zip(each.items(), notes, strict=True)
    ]
    report.table(f"Held-out loss after {STEPS} steps", ["", "Seeds", "Mean", ""], rows)
