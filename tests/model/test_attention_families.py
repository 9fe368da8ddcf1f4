"""Shared, latent, chunked and indexed attention, residual streams and per-layer inputs, against stock in float32."""

import contextlib
import itertools
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.profiler import ProfilerActivity, profile

from attention_families import CONFIGS, INDEXED, TOP_K
from cards import REAL, kernel_card
from families import WINDOW, load_stock, random_tokens, stock_logits
from pipelines import TILE_BYTES, LazyCard, open_meta_model, open_pipeline
from potluck.backends.cpu.matmul import gemm_is_faster
from potluck.errors import UnsupportedError
from potluck.memory.disk import Reader
from potluck.memory.tier import Tier
from potluck.model.assemble import assemble
from potluck.model.forward_batch import ForwardBatch
from potluck.model.lora import Lora
from potluck.planner.budget import pass_bytes
from potluck.planner.machine import Allocation, Placement
from potluck.pool.messages import Forward
from potluck.units import GIB, KIB, MIB

LONG, SHORT = random_tokens(41, seed=1), random_tokens(11, seed=2)
assert max(WINDOW, TOP_K) < len(SHORT)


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


@pytest.mark.parametrize("family", ["gemma3n", "gemma4", "llama4", "deepseek_v3", *INDEXED[1:]])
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


@pytest.mark.parametrize("family", ["gemma4", "llama4", "deepseek_v3"])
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


@pytest.mark.parametrize("family", ["gemma3n", "deepseek_v4"])
def test_a_member_needs_only_its_layers_and_what_the_wire_carries(written, family):
    folder, stock = written(family)

    def part(layers):
        meta, sources, info = open_meta_model(folder)
        ram = Tier(GIB)
        allocation = Allocation([Placement(layers, ram)], ram, TILE_BYTES)
        pipeline, _ = assemble(meta, sources, info.only(layers, not layers), allocation, Reader())
        for module in meta.model.modules() if layers else ():
            if isinstance(module, torch.nn.Embedding):
                module.read_row = None
        return pipelines.enter_context(contextlib.closing(pipeline))

    def ring(hidden, batch):
        step = Forward.decode(Forward(step=batch).encode()).step
        assert (hidden.shape[1], bool(step.tokens)) == (client._info.width, family == "deepseek_v4")
        return members[1].carry(members[0].carry(hidden, step), step)

    count = stock.config.num_hidden_layers
    with contextlib.ExitStack() as pipelines, pytest.MonkeyPatch.context() as patch:
        client, members = part(range(count, count)), [part(range(1)), part(range(1, count))]
        patch.setattr(client.stages[0], "forward", ring)
        assert_close(feed(client, 0, 0, SHORT), stock_logits(stock, SHORT))


def test_latent_attention_takes_its_matrix_as_llama_cpp_splits_it(written, tmp_path):
    original, stock = written("deepseek_v3")
    folder, config = shutil.copytree(original, tmp_path / "model"), stock.config
    tensors = load_file(original / "model.safetensors")
    for name in [name for name in tensors if "kv_b_proj" in name]:
        by_head = tensors.pop(name).unflatten(0, (config.num_attention_heads, -1))
        keys, values = by_head.tensor_split([config.qk_nope_head_dim], dim=1)
        tensors[name.replace("weight", "k_b.weight")] = keys.mT.flatten(0, 1).contiguous()
        tensors[name.replace("weight", "v_b.weight")] = values.flatten(0, 1).contiguous()
    save_file(tensors, folder / "model.safetensors")
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"split_kv_b": True}))
    expected = stock_logits(stock, SHORT)
    with open_pipeline(folder, 0) as pipeline, torch.inference_mode():
        assert_close(feed(pipeline, 0, 0, SHORT), expected)
        assert_close(pipeline.hooks.stock_logits(SHORT), expected)


def test_an_adapter_on_the_latent_matrix_equals_the_merged_weights(written):
    folder, _ = written("deepseek_v2")
    stock = load_stock(folder)
    weight = stock.model.layers[1].self_attn.kv_b_proj.weight.data
    lora = Lora(weight.shape[1], weight.shape[0], 2, 0.5, 0.0)
    lora.A, lora.B = (torch.nn.Parameter(0.3 * torch.randn(one.shape), False) for one in (lora.A, lora.B))
    weight += lora.scale * lora.B @ lora.A
    with open_pipeline(folder) as pipeline:
        pipeline.hooks._meta.layers[1].self_attn.kv_b_proj.lora = lora
        assert_close(feed(pipeline, 0, 0, SHORT), stock_logits(stock, SHORT))


@pytest.mark.parametrize("family", ["gemma3n", "deepseek_v32"])
def test_activations_stay_below_the_planners_bound(written, family):
    tokens, tile_bytes = random_tokens(250, seed=0), 256 * KIB
    gemm_is_faster()  # which would race on large matrices in the pass
    with open_pipeline(written(family)[0], tile_bytes=tile_bytes) as pipeline:
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
            pipeline.forward(tokens, ForwardBatch.text(0, 0, len(tokens)), [])
        assert pipeline.passes == 1
    changes = [event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"]
    peak = max(itertools.accumulate(event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())))
    bound = pass_bytes(pipeline._info, tile_bytes, len(tokens))
    assert bound / 5 < peak < bound


@pytest.mark.parametrize("family", ["gemma3n", "deepseek_v32", "deepseek_v4"])
def test_half_precision_stays_near_stock(written, family):
    folder, stock = written(family)
    expected = stock_logits(stock, LONG[:20])
    with open_pipeline(folder, cards=(LazyCard(),), dtype=torch.bfloat16, tile_bytes=MIB) as pipeline:
        logits = torch.cat([feed(pipeline, 0, 0, LONG[:13]), feed(pipeline, 0, 13, LONG[13:20])])
    assert (logits - expected).abs().median() < 0.08 * expected.std()


@pytest.mark.skipif(not REAL, reason="Triton's interpreter takes minutes")
@pytest.mark.parametrize("family", CONFIGS)
def test_with_a_cards_kernels(written, family):
    folder, stock = written(family)
    expected = stock_logits(stock, SHORT)
    with open_pipeline(folder, cards=(kernel_card(),), tile_bytes=MIB, loaded=True) as pipeline:
        for start, stop in itertools.pairwise((0, 5, 10, 11)):
            assert_close(feed(pipeline, 0, start, SHORT[start:stop]), expected[start:stop])
