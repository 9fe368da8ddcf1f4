"""Real volunteers that merge in groups over slow uplinks, and the simulator beside them."""

import itertools
import tempfile
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from statistics import mean, median
from typing import Any

import transformers
from tokenizers import Tokenizer, models

from bench import report
from bench.crowds import train_together
from bench.fortnight import COSTS, EXCHANGE_S, PARAMETERS
from bench.simulator import Costs, Machine, Simulation
from bench.tools import sample_text
from potluck.updates.update_file import coded_bytes
from potluck.volunteer.pacing import Traffic
from potluck.volunteer.replica import DOWN_BITS, UP_BITS
from potluck.volunteer.rounds import Rounds
from potluck.volunteer.tasks import Length

_VOLUNTEERS, _REACHABLE, _GROUP_SIZE = 9, 3, 3
_ROUNDS, _STEPS, _TOKENS = 7, 4, 16
_UP_RATE, _LOOPBACK_RATE = 5e5, 1e8  # every uplink is held to 4 Mbit/s, so that the links set the pace


def run(options: Namespace) -> None:
    text, limit = sample_text(options.text)[:100_000], ("--max-up", f"{_UP_RATE / 1e6}MB/s")
    with tempfile.TemporaryDirectory() as folder:
        parameters = _write_config(Path(folder), text)
        command = ["--from-scratch", "--optimizer", "adamw", "--seq-len", _TOKENS, "--batch-size", 1, *limit]
        command += ["--holdout", 0.002, "--steps", _ROUNDS * _STEPS, "--sync-every", _STEPS]
        command += ["--group-size", _GROUP_SIZE]
        volunteers = [(*limit, "--share", "all")] * _VOLUNTEERS
        volunteers[:_REACHABLE] = [(*own, "--listen", "127.0.0.1:0") for own in volunteers[:_REACHABLE]]
        real = train_together(Path(folder), text, command, volunteers)
    for line in real["rounds"]:
        print(line, flush=True)
    rows = [[name, f"{own:.1f}", f"{other:.1f}"] for name, own, other in _compare(real, parameters)]
    report.table(f"{parameters:,} parameters", ["", "Real", "Simulated"], rows)


def _write_config(folder: Path, text: str) -> int:
    letters = {letter: number for number, letter in enumerate([*sorted(set(text)), "<end>"])}
    tokenizer = Tokenizer(models.BPE(letters, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=len(letters),
        hidden_size=256,
        intermediate_size=768,
        num_hidden_layers=2,
        num_attention_heads=4,
        bos_token_id=None,
        eos_token_id=len(letters) - 1,
    )
    config.save_pretrained(folder)
    return transformers.LlamaForCausalLM(config).num_parameters()


def _compare(real: Any, parameters: int) -> list[tuple[str, float, float]]:
    """The simulator gets the real step and merge times. Its other costs are the fortnight's, for this model's size."""
    lines = real["rounds"]
    step_s, merge_s = (median(line[key] for line in lines) for key in ("step_s", "merge_s"))
    machines = [
        Machine(
            str(number), step_s, number < _REACHABLE, _UP_RATE, _LOOPBACK_RATE, EXCHANGE_S * parameters / PARAMETERS
        )
        for number in range(_VOLUNTEERS)
    ]
    sizes = (coded_bytes({"": parameters}, bits) for bits in (UP_BITS, DOWN_BITS))
    traffic, rounds = Traffic(*sizes, _UP_RATE, merge_s, _GROUP_SIZE), Rounds(Length(_ROUNDS * _STEPS, False, _STEPS))
    costs = replace(COSTS, batch_bytes=4 * _TOKENS, room=Costs.room)
    (simulated := Simulation(rounds, traffic, machines, 0.02, host_down_rate=_LOOPBACK_RATE, costs=costs)).run()
    totals, gaps = simulated.totals, [b - a for a, b in itertools.pairwise(simulated.closed_at)]
    received_bytes = totals["volunteers_sent"] + totals["mergers_sent"]
    return [
        ("Seconds between merges", mean(line["seconds"] for line in lines[1:]), mean(gaps)),
        ("Rounds", len(lines), len(simulated.closed_at)),
        ("Accepted steps", sum(line["tokens"] for line in lines) / _TOKENS, totals["accepted_steps"]),
        ("Groups", sum(line["groups"] for line in lines), totals["groups"]),
        ("MB into the host", real["host_bytes_received"] / 1e6, received_bytes / 1e6),
        ("MB out of the host", real["host_bytes_sent"] / 1e6, totals["host_sent"] / 1e6),
    ]
