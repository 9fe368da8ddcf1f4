"""A whole volunteer, two that train halves and a pool of two, behind NATs, beside one machine with the same steps.

One of the pool's members is killed halfway. Stock transformers scores every result, on text that no process was given.
"""

import contextlib
import sys
import tempfile
import time
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from bench import report
from bench.cap import run_json_lines
from bench.homes import POOL_HOST, open_home_run
from bench.pools import ENVIRONMENT
from bench.tools import WORK, Tools, sample_text
from potluck.units import format_size

_MEMBERS = ("first", "second")
_HOMES = {"a": ["host"], "b": ["whole"], "c": ["half1"], "d": ["half2"], "e": ["pooled", POOL_HOST, *_MEMBERS]}
_ROUND_TRIP_S, _BITS_PER_S = 0.03, 200e6
_RATES = (3e-5, 5e-5, 7e-5, 1e-4)  # that one machine tries on the first seed. Its best is then everyone's
_TRAINED_LETTERS, _UNSEEN_LETTERS = 200_000, 20_000


@dataclass(frozen=True)
class Size:
    rounds: int = 5
    sync_every: int = 8
    batch_size: int = 2
    seq_len: int = 128
    scored_tokens: int = 4096
    seed: int = 0

    @property
    def flags(self) -> list[object]:
        batches = ["--batch-size", self.batch_size, "--seq-len", self.seq_len, "--seed", self.seed]
        return ["--method", "full", "--steps", self.rounds * self.sync_every, *batches]


class Trial:
    """One model and one text, whose start is trained on and whose end is scored."""

    def __init__(self, model: Path, text: str, size: Size, folder: Path) -> None:
        self._model, self._size, self._folder = model, size, folder
        self._data = folder / "data.txt"
        self._data.write_text(text[:-_UNSEEN_LETTERS][:_TRAINED_LETTERS])
        tokens = transformers.AutoTokenizer.from_pretrained(model).encode(text[-_UNSEEN_LETTERS:])
        self._unseen = torch.tensor(tokens[: size.scored_tokens]).view(-1, size.seq_len)

    def score(self, model: Path) -> float:
        stock = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        with torch.no_grad():
            losses = [stock(rows, labels=rows).loss for rows in self._unseen.split(4)]
        return float(torch.stack(losses).mean())

    def alone(self, rate: float) -> float:
        with tempfile.TemporaryDirectory(dir=self._folder) as out:
            command = [sys.executable, "-m", "potluck", "train", self._model, "--data", self._data, "--out", out]
            command += [*self._size.flags, "--lr", rate, "--holdout", 0, "--device", "cpu", "--json"]
            run_json_lines(command, None, "", ENVIRONMENT)
            return self.score(Path(out))

    def together(self, rate: float) -> dict[str, Any]:
        """The `loss`, the host's `rounds` and `ledger`, the `seconds`, each process's `peaks`, and what it `said`."""
        size, began, peaks = self._size, time.monotonic(), {}
        with open_home_run(self._model, _HOMES, _ROUND_TRIP_S, _BITS_PER_S) as run:

            def has_closed(rounds: int) -> bool:
                for name, party in run.parties.items():
                    with contextlib.suppress(Exception):  # it may end at any moment
                        peaks[name] = max(peaks.get(name, 0), party.memory_bytes("VmHWM"))
                return len(run.rounds()) >= rounds

            pool = run.form_pool(_MEMBERS, has_copy=True)
            options = ["--lr", rate, "--sync-every", size.sync_every, "--wait-for", 4, "--holdout", 0.01]
            run.host(self._data, *size.flags, *options, "--max-up", f"{_BITS_PER_S / 1e6}Mbit/s")
            volunteers = {"whole": ["--share", "all"], "half1": ["--share", "1/2"], "half2": ["--share", "1/2"]}
            volunteers["pooled"] = ["--pool", pool]
            for name, own in volunteers.items():
                run.join(name, *own, has_copy=True)
            run.wait(lambda: has_closed(size.rounds // 2), pause_s=0.5)
            run.parties[_MEMBERS[1]].kill()
            run.wait(lambda: has_closed(size.rounds), pause_s=0.5)
            found = {"ledger": run.finish(volunteers), "rounds": run.rounds(), "seconds": time.monotonic() - began}
            said = {name: [(when - began, line) for when, line in party.lines] for name, party in run.parties.items()}
            return found | {"loss": self.score(run.out), "peaks": peaks, "said": said}


def run(options: Namespace) -> None:
    model, rates = Tools(options.draft).folder, list(_RATES)
    for seed in range(1, 1 + options.rounds):
        with tempfile.TemporaryDirectory(dir=WORK) as folder:
            trial = Trial(model, sample_text(options.text), Size(seed=seed), Path(folder))
            alone = {rate: trial.alone(rate) for rate in rates}
            rates = [min(alone, key=alone.__getitem__)]
            show(trial.score(model), alone, trial.together(rates[0]))


def show(untrained: float, alone: dict[float, float], crowd: dict[str, Any]) -> None:
    rows = [["untrained", f"{untrained:.4f}"], *([f"alone, --lr {rate:g}", f"{alone[rate]:.4f}"] for rate in alone)]
    rows.append(["the crowd", report.at_most(crowd["loss"], min(alone.values()), "{:.4f}")])
    report.table(f"The crowd took {crowd['seconds']:.0f} s", ["", "Loss on unseen text"], rows)
    rows = []
    for name, peak_bytes in crowd["peaks"].items():
        counts = [str(crowd["ledger"].get(name, {}).get(key, "")) for key in ("updates", "refused", "tokens")]
        rows.append([name, *counts, format_size(peak_bytes)])
    report.table("Each process", ["", "Updates", "Refused", "Tokens", "Peak RAM"], rows)
