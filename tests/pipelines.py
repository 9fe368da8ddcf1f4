"""Chains with budgets of a few KiB, and an accelerator made of the CPU."""

from contextlib import contextmanager

import torch

from potluck.backends.accelerator import Accelerator
from potluck.checkpoint.locate import Checkpoint
from potluck.formats import BF16
from potluck.inference.cached_sequence import CachedSequence
from potluck.inference.decoding import Decoder
from potluck.inference.request_state import RequestState
from potluck.inference.sampler import Sampler
from potluck.memory.disk import Reader
from potluck.memory.tier import Tier
from potluck.model.assemble import assemble, load_weights
from potluck.model.forward_batch import ForwardBatch
from potluck.model.meta_model import MetaModel, read_config
from potluck.model.sizes import model_info
from potluck.model.weight_map import find_sources
from potluck.options import Sampling
from potluck.planner.machine import Allocation, Placement
from potluck.progress import silent
from potluck.units import GIB, KIB

TILE_BYTES = 4 * KIB  # 16 tokens of a tiny model's keys and values, and a fraction of most of its matrices


class LazyCard(Accelerator):
    """A card whose copies happen as late as the marks allow, and which notices a slot that is refilled too early."""

    has_bf16 = False  # so that it computes in float32, where a tree or another processor cannot break a near tie

    def __init__(self, name="card", size_bytes=GIB):
        super().__init__(torch.device("cpu"))
        self.name, self.size_bytes = name, size_bytes
        self.queue, self.copies, self.clock, self.last_use = [], 0, 0, {}
        self.failures = 0  # this many of the next copies run out of memory

    def free_bytes(self):
        return self.size_bytes

    def copy(self, source, target, after):
        if self.failures:
            self.failures -= 1
            raise torch.OutOfMemoryError("CUDA out of memory")
        assert after > self.last_use.get(target.data_ptr(), -1), "a slot is refilled while it may be in use"
        self.last_use[target.data_ptr()] = self.clock
        self.copies += 1
        self.queue.append((self.copies, source, target))
        return self.copies

    def mark_compute(self):
        self.clock += 1
        return self.clock

    def compute_waits(self, mark):
        while self.queue and self.queue[0][0] <= mark:
            _, source, target = self.queue.pop(0)
            target.copy_(source)

    host_waits = compute_waits

    def has_passed(self, mark):
        return not self.queue or self.queue[0][0] > mark

    def synchronize(self):
        self.compute_waits(self.copies)
        self.last_use.clear()


def greedy(pipeline, prompt):
    text, decoder = RequestState(CachedSequence(pipeline), list(prompt), Sampler(Sampling()), 256), Decoder(pipeline)
    while True:
        if decoder.advance([text]):
            assert not text.error
            yield text.tokens[-1]


def open_meta_model(folder):
    checkpoint = Checkpoint(str(folder))
    meta = MetaModel(read_config(checkpoint.folder, str(folder), False))
    return meta, find_sources(meta, checkpoint.tensors()), model_info(meta, BF16)


@contextmanager
def open_pipeline(
    folder, ram_bytes=GIB, cuts=(), cards=(), vram_bytes=GIB, dtype=torch.float32, tile_bytes=TILE_BYTES, loaded=False
):
    """`cuts` are the layers at which later stages start, and `cards` has an accelerator or None for each stage."""
    meta, sources, info = open_meta_model(folder)
    edges = [0, *cuts, len(info.layers)]
    ram, placements = Tier(ram_bytes), []
    for index in range(len(edges) - 1):
        layers, card = range(edges[index], edges[index + 1]), cards[index] if cards else None
        placements.append(
            Placement(layers, ram if card.shares_ram else Tier(vram_bytes), card, dtype)
            if card
            else Placement(layers, ram)
        )
    pipeline, stages = assemble(meta, sources, info, Allocation(placements, ram, tile_bytes), Reader())
    try:
        if loaded:
            load_weights(stages, silent)
        yield pipeline
    finally:
        pipeline.close()


def logits_of(model, tokens, **arrangement):
    """From a prompt, and then one token at a time, which takes other kernels."""
    with open_pipeline(model, **arrangement) as pipeline:
        step, most = ForwardBatch.text(0, 0, len(tokens)), len(tokens) - 2
        spans = [slice(most), slice(most, most + 1), slice(most + 1, None)]
        return torch.cat([pipeline.forward(tokens[span], step[span], range(len(tokens[span]))) for span in spans])
