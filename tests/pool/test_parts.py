"""A model cut between machines that each have only their own weights."""

import contextlib

import pytest
import torch

from families import FAMILIES, random_tokens, stock_logits
from pipelines import TILE_BYTES, open_meta_model
from potluck.memory.disk import Reader
from potluck.memory.tier import Tier
from potluck.model.assemble import assemble
from potluck.model.forward_batch import ForwardBatch
from potluck.planner.machine import Allocation, Placement
from potluck.units import GIB


@pytest.mark.parametrize("family", FAMILIES)
def test_the_parts_add_up_to_stock(tiny, stock, family):
    def part(layers):
        meta, sources, info = open_meta_model(tiny(family))
        ram = Tier(GIB)
        own = {name: source for name, source in sources.items() if meta.layer_of(name) in (None, *layers)}
        allocation = Allocation([Placement(layers, ram)], ram, TILE_BYTES)
        pipeline, _ = assemble(meta, own, info.only(layers, not layers), allocation, Reader())
        return pipelines.enter_context(contextlib.closing(pipeline))

    tokens, step = random_tokens(9, 0), ForwardBatch.text(0, 0, 9)
    with contextlib.ExitStack() as pipelines, torch.inference_mode():
        client = part(range(4, 4))
        hidden = part(range(1, 4)).carry(part(range(1)).carry(client.hooks.embed(tokens, step), step), step)
        assert torch.allclose(client.hooks.head(hidden), stock_logits(stock(family), tokens), atol=2e-4)
