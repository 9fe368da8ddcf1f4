"""Shared, latent, chunked and indexed attention, residual streams and per-layer inputs, against stock in float32."""

import functools
import itertools

import pytest
import torch

from attention_families import CONFIGS, INDEXED, TOP_K, write_family
from families import WINDOW, load_stock, random_tokens, stock_logits
from pipelines import LazyCard, open_meta_model, open_pipeline
from potluck.errors import UnsupportedError
from potluck.model.forward_batch import ForwardBatch
from potluck.units import KIB, MIB

LONG, SHORT = random_tokens(41, seed=1), random_tokens(11, seed=2)
assert max(WINDOW, TOP_K) < len(SHORT)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """A family's folder, and its stock model."""

    @functools.cache
    def write(name):
        folder = write_family(tmp_path_factory.mktemp(name), name)
        return folder, load_stock(folder)

    return write


def assert_close(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected, atol=3e-4, rtol=0)


def feed(pipeline, sequence, start, tokens, tentative=False):
    return pipeline.forward(tokens, ForwardBatch.text(sequence, start, len(tokens), tentative), range(len(tokens)))


@pytest.mark.parametrize("family", CONFIGS)
def test_resident_and_in_batches(written, family):
    folder, stock = written(family)
    long, short = stock_logits(stock, LONG), stock_logits(stock, SHORT)
    one, other = ForwardBatch.text(0, 0, len(LONG)), ForwardBatch.text(1, 0, len(SHORT))
    with open_pipeline(folder, tile_bytes=MIB) as pipeline:
        prompts = pipeline.forward(SHORT[:-1] + LONG[:-1], other[:-1] + one[:-1], range(len(SHORT + LONG) - 2))
        assert_close(prompts, torch.cat([short[:-1], long[:-1]]))
        last = pipeline.forward([LONG[-1], SHORT[-1]], one[-1:] + other[-1:], [0, 1])
        assert_close(last, torch.stack([long[-1], short[-1]]))

        tables = pipeline.stages[0].store._sequences[0].tables.values()
        held_bytes = sum(block.size_bytes for table in tables for block in table.blocks)
        info = pipeline._info
        assert held_bytes == pytest.approx(len(LONG) * sum(map(info.kv_bytes_of, info.layers)), rel=0.02)


@pytest.mark.parametrize("family", CONFIGS)
def test_paged_in_chunks_over_two_stages_with_tokens_taken_back(written, family):
    """Every tile streams, and the KV cache spills in blocks of a few rows. The later stage is on a card."""
    folder, stock = written(family)
    expected = stock_logits(stock, LONG)
    with open_pipeline(folder, 0, cuts=(2,), cards=(None, LazyCard()), vram_bytes=90 * KIB) as pipeline:
        text = pipeline.new_sequence()
        for start, stop in itertools.pairwise((0, 2, 3, 22)):
            assert_close(feed(pipeline, text, start, LONG[start:stop]), expected[start:stop])
        feed(pipeline, text, 22, LONG[22:25] + SHORT[:5], tentative=True)
        assert pipeline.keep(text, range(25)) == 25
        copy = pipeline.fork(text)
        feed(pipeline, text, 25, SHORT[:4])
        assert_close(feed(pipeline, copy, 25, LONG[25:26]), expected[25:26])
        assert_close(feed(pipeline, copy, 26, LONG[26:]), expected[26:])


@pytest.mark.parametrize("family", ["gemma3n", "gemma4", "llama4", "deepseek_v3"])
def test_each_node_of_a_tree_sees_its_own_path(written, family):
    """The tree crosses the end of a chunk."""
    (folder, stock), text = written(family), LONG[:22]
    paths = [[1], [2], [1, 3], [2, 4], [2, 4, 5], [2, 4, 5, 6]]
    slots = {(): 21} | {tuple(path): 22 + index for index, path in enumerate(paths)}
    positions, parents = [21 + len(path) for path in paths], [slots[tuple(path[:-1])] for path in paths]
    tree = ForwardBatch((0,) * len(paths), tuple(positions), tuple(parents), (30,) * len(paths), tentative=True)
    with open_pipeline(folder, tile_bytes=16 * KIB) as pipeline:
        feed(pipeline, 0, 0, text)
        logits = pipeline.forward([path[-1] for path in paths], tree, range(len(paths)))
        expected = stock_logits(stock, text + paths[-1])
        assert_close(logits[[1, 3, 4, 5]], expected[22:])
        assert_close(logits[[0, 2]], stock_logits(stock, text + paths[2])[22:])
        pipeline.keep(0, [*range(22), slots[2,], slots[2, 4]])
        assert_close(feed(pipeline, 0, 24, [5]), expected[24:25])


def test_an_indexer_takes_only_chains(written):
    with open_pipeline(written(INDEXED[0])[0]) as pipeline:
        assert not pipeline.takes_trees
        with pytest.raises(UnsupportedError, match="tree"):
            pipeline.forward([1, 2, 3], ForwardBatch((0, 0, 0), (0, 1, 1), (-1, 0, 0), (2, 2, 2)), [2])


@pytest.mark.parametrize(("family", "cuts"), [("gemma4", [0, 1, 2, 6]), ("glm_moe_dsa", [0, 2, 4])])
def test_a_stage_cannot_start_at_a_layer_that_borrows(written, family, cuts):
    folder, _ = written(family)
    assert open_meta_model(folder)[2].cuts == cuts
    with pytest.raises(UnsupportedError, match="layer 3 needs"), open_pipeline(folder, cuts=(3,)):
        pass
