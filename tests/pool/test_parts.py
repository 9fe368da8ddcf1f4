"""A model cut between machines that each have only their own weights."""

import contextlib

import pytest
import torch

from chains import TILE_BYTES, open_skeleton
from families import FAMILIES, random_tokens, stock_logits
from potluck.memory.disk import Reader
from potluck.memory.tier import Tier
from potluck.model.assemble import Seat, assemble
from potluck.model.forward_batch import Step
from potluck.pool.files import layer_of
from potluck.units import GIB


@pytest.mark.parametrize("family", FAMILIES)
def test_the_parts_add_up_to_stock(tiny, stock, family):
    def part(layers):
        (skeleton, sources, shape), ram = open_skeleton(tiny(family)), Tier(GIB)
        own = {name: source for name, source in sources.items() if layer_of(skeleton, name) in (None, *layers)}
        chain, _ = assemble(
            skeleton, own, shape.only(layers, not layers), [Seat(layers, ram)], ram, Reader(), TILE_BYTES
        )
        return chains.enter_context(contextlib.closing(chain))

    tokens, step = random_tokens(9, 0), Step.text(0, 0, 9)
    with contextlib.ExitStack() as chains, torch.inference_mode():
        client = part(range(4, 4))
        hidden = part(range(1, 4)).carry(part(range(1)).carry(client.gates.embed(tokens, step), step), step)
        assert torch.allclose(client.gates.head(hidden), stock_logits(stock(family), tokens), atol=2e-4)
