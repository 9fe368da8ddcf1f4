"""Real volunteer processes on the small model: their traffic, the host's share of it, and the simulator beside them."""

import tempfile
from argparse import Namespace
from pathlib import Path
from statistics import mean, median
from typing import Any

import transformers
from tokenizers import Tokenizer, models

from bench import report
from bench.crowds import train_together
from bench.simulator import Machine, Simulation
from bench.tools import sample_text
from potluck.volunteer.pacing import Traffic
from potluck.volunteer.rounds import Rounds
from potluck.volunteer.tasks import Length

_LOOPBACK_RATE, _SLOW_RATE = 1e8, 1e5
_WIDTH, _LAYERS, _HEADS, _HIDDEN = 64, 2, 4, 176
_BATCH, _LENGTH, _STEPS, _SYNC_EVERY = 8, 48, 900, 15
_SEEDS = ("--listen", "127.0.0.1:0")


def run(options: Namespace) -> None:
    text, rows, checks = sample_text(options.text), [], []
    cases = {  # volunteers, those of them that are reachable, rounds, and the host's uplink
        "8": (8, 0, _STEPS // _SYNC_EVERY, _LOOPBACK_RATE),
        "8, the host at 0.8 Mbit/s": (8, 0, 8, _SLOW_RATE),
        "24, 5 of them reachable": (24, 5, 8, _LOOPBACK_RATE),
    }
    with tempfile.TemporaryDirectory() as folder:
        parameters = _write_config(Path(folder), text)
        for name, (count, seeders, rounds, rate) in cases.items():
            command = ["--from-scratch", "--seq-len", _LENGTH, "--batch-size", _BATCH]
            command += ["--holdout", 0.044]
            command += ["--steps", rounds * _SYNC_EVERY, "--sync-every", _SYNC_EVERY]
            command += ["--max-up", f"{rate / 1e6}MB/s"]
            real = train_together(Path(folder), text, command, [_SEEDS] * seeders + [()] * (count - seeders))
            up, down = (8 * real[key] / parameters for key in ("bytes_up", "bytes_down"))
            copies = real["host_bytes_sent"] / (rounds - 1) / real["bytes_down"]
            rows.append([
                name, str(rounds), f"{real['held_out_loss']:.3f}", report.at_most(up, 2.5, "{:.2f}"),
                report.at_most(down, 4.5, "{:.2f}"),
                report.at_most(copies, 8, "{:.1f}") if seeders else f"{copies:.1f}",
            ])  # fmt: skip
            checks.append([name, *_beside_the_simulator(real, count, seeders, rate)])
            print(rows[-1], checks[-1], flush=True)
    header = ["Volunteers", "Rounds", "Held-out loss", "Bits up", "Bits down", "Copies from the host"]
    report.table(f"{parameters:,} parameters", header, rows)
    header = ["Volunteers", "Seconds a round", "Accepted steps a round", "The host's KB a round"]
    report.table("Real, and simulated from the real step and merge times", header, checks)


def _write_config(folder: Path, text: str) -> int:
    letters = {letter: number for number, letter in enumerate([*sorted(set(text)), "<end>"])}
    tokenizer = Tokenizer(models.BPE(letters, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=len(letters), hidden_size=_WIDTH, intermediate_size=_HIDDEN, bos_token_id=None,
        num_hidden_layers=_LAYERS, num_attention_heads=_HEADS, eos_token_id=len(letters) - 1,
    )  # fmt: skip
    config.save_pretrained(folder)
    return transformers.LlamaForCausalLM(config).num_parameters()


def _beside_the_simulator(real: Any, count: int, seeders: int, rate: float) -> list[str]:
    lines = real["rounds"]
    step_s, merge_s = (median(line[key] for line in lines) for key in ("step_s", "merge_s"))
    machines = [Machine(str(n), step_s, n < seeders, _LOOPBACK_RATE, _LOOPBACK_RATE) for n in range(count)]
    rounds = Rounds(Length(len(lines) * _SYNC_EVERY, sync_every=_SYNC_EVERY))
    traffic = Traffic(real["bytes_up"], real["bytes_down"], rate, merge_s)
    (simulated := Simulation(rounds, traffic, machines, 0.005, host_down_rate=_LOOPBACK_RATE)).run()
    steps = mean(line["tokens"] for line in lines) / _BATCH / _LENGTH
    return [
        f"{mean(line['seconds'] for line in lines):.1f}, {simulated.now / len(lines):.1f}",
        f"{steps:.0f}, {simulated.totals['accepted_steps'] / len(lines):.0f}",
        f"{real['host_bytes_sent'] / len(lines) / 1e3:.0f}, {simulated.totals['host_sent'] / len(lines) / 1e3:.0f}",
    ]
