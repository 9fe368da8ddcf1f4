"""The work that is counted: decoding and training, through potluck's public interface."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import potluck
from bench.counts.card import StandIn
from bench.counts.experts import Crossing, Experts
from bench.counts.machine import machine_with
from bench.counts.peak import Peak
from bench.counts.tally import Tally
from bench.shapes import Shape, lay_out_gguf, token_bytes
from potluck.training.backprop.assemble import assemble
from potluck.training.backprop.shard import Shard

PROMPT_TOKENS, WARMING_TOKENS = 100, 4


@dataclass(frozen=True)
class Counted:
    tallies: list[Tally]  # one for each token or step
    weights_bytes: int  # that one token reads
    crossings: list[Crossing]  # of experts, during those tokens
    share_on_card: float = 1.0  # of the experts that those tokens chose
    peak_bytes: int = 0  # of tensors on the card, in training


class _Enough(Exception):
    pass


def decode(
    folder: Path, shape: Shape, tokens: int, later_tokens: int = 0, triton: bool = True, **budgets: str
) -> Counted:
    """Sample `tokens`, after a prompt and a few more. Experts that they move are watched for `later_tokens` more."""
    path = folder / f"{shape.name}.gguf"
    tensors = lay_out_gguf(path, shape)
    experts = Experts(shape, tensors)
    card = StandIn(experts=experts if shape.experts else None, triton=triton)
    with machine_with(card, path), potluck.load(path, draft="none", **budgets) as model:
        # The stand-in's token is always the first, which is one character. So each piece of text is one token.
        pieces = model.stream("a" * PROMPT_TOKENS, raw=True, temperature=0.8, top_p=0.95, ignore_eos=True)
        list(itertools.islice(pieces, WARMING_TOKENS))
        experts.crossings.clear()
        experts.choices = experts.choices_on_card = 0
        tallies = []
        for _ in range(tokens):
            card.tally = Tally()
            tallies.append(card.tally)
            next(pieces)
        card.tally = Tally()
        crossings, share = list(experts.crossings), experts.choices_on_card / max(1, experts.choices)
        list(itertools.islice(pieces, later_tokens))
        pieces.close()
    return Counted(tallies, token_bytes(tensors, shape), crossings, share)


def train(folder: Path, shape: Shape, tokens: int, triton: bool = True, **settings: Any) -> Counted:
    """The second step, with one example of `tokens`: LoRA on every linear layer, unless `settings` say otherwise."""
    path, data = folder / f"{shape.name}.gguf", folder / "data.txt"
    tensors = lay_out_gguf(path, shape)
    data.write_text("a" * 32 * tokens)
    card, tallies, peak = StandIn(triton=triton), [], Peak()

    def metered_assemble(*arguments: Any) -> Shard:
        peak.start()
        return assemble(*arguments)

    def on_step(line: dict) -> None:
        tallies.append(card.tally)
        card.tally = Tally()
        if line["step"] == 2:
            raise _Enough

    options = {"steps": 3, "batch_size": 1, "seq_len": tokens, "holdout": 0, "shuffle": False, "save_every": 3}
    try:
        with peak, machine_with(card, path), mock.patch("potluck.training.setup.assemble", metered_assemble):
            potluck.train(path, data, folder / "run", on_step=on_step, **options | settings)
    except _Enough:
        return Counted(tallies[1:], token_bytes(tensors, shape), [], peak_bytes=peak.size_bytes)
    raise AssertionError("the run ended before its second step")
