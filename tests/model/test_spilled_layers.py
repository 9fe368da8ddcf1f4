import pytest
import torch

from families import random_tokens, stock_logits
from pipelines import open_pipeline
from potluck.errors import PotluckError
from potluck.memory.blocks import BlockStore
from potluck.memory.spill import SpillFile
from potluck.memory.tier import Tier
from potluck.model.cpu import layers
from potluck.model.forward_batch import ForwardBatch
from potluck.units import KIB, MIB

TEXTS = [random_tokens(60, seed) for seed in range(3)]


def feed(pipeline, start, stop):
    batch = ForwardBatch.join([ForwardBatch.text(number, start, stop - start) for number in range(len(TEXTS))])
    tokens = [token for text in TEXTS for token in text[start:stop]]
    return pipeline.forward(tokens, batch, range(len(tokens))).unflatten(0, (len(TEXTS), -1))


@pytest.mark.parametrize("room_bytes", [0, 16 * KIB], ids=["all", "part"])
def test_the_kernels_attend_to_blocks_that_are_brought_from_the_disk(tiny, stock, monkeypatch, room_bytes):
    expected = torch.stack([stock_logits(stock("llama"), text) for text in TEXTS])
    with open_pipeline(tiny("llama"), ram_bytes=4 * MIB) as pipeline:
        feed(pipeline, 0, 18)
        pipeline.ram.reserve("others", pipeline.ram.room_for("others") + pipeline.ram.state_bytes - room_bytes)
        feed(pipeline, 18, 21)  # which finds that blocks have spilled
        monkeypatch.setattr(layers, "attend_rows", None)
        for start, stop in [(21, 22), (22, 40), (40, 48), (48, 49), (45, 60)]:
            for number in range(len(TEXTS)):
                pipeline.keep(number, range(start))
            torch.testing.assert_close(feed(pipeline, start, stop), expected[:, start:stop], atol=3e-4, rtol=0)
        assert pipeline.ram.state_bytes < 60 * KIB

        def full(*_):
            raise PotluckError("the disk is full")

        monkeypatch.setattr(SpillFile, "write_from", full)
        with pytest.raises(PotluckError, match="full"):
            pipeline.forward([1], ForwardBatch.text(0, 60, 1), [0])


def test_a_drafts_blocks_displace_the_models():
    tier = Tier(8 * KIB)
    model, draft = (BlockStore([(tier, torch.device("cpu"))], 8 * KIB, displaces) for displaces in (False, True))
    data = torch.arange(8 * KIB).to(torch.uint8)
    first, second, third = (store.write(store.new(), 0, data) for store in (model, draft, model))
    assert [block.memory is not None for block in (first, second, third)] == [False, True, False]
    assert torch.equal(model.read(first), data)
