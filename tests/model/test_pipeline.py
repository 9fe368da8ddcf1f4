"""Trees, taking tokens back, forks and failures."""

import itertools

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from families import FAMILIES, random_tokens, stock_greedy, stock_logits, write_checkpoint
from pipelines import LazyCard, greedy, open_meta_model, open_pipeline
from potluck.backends.accelerator import Accelerator
from potluck.backends.cpu.matmul import gemm_is_faster
from potluck.errors import BudgetError, StateLostError, UnsupportedError
from potluck.model import cached_attention, fused
from potluck.model.forward_batch import ForwardBatch
from potluck.planner.budget import pass_bytes
from potluck.units import GIB, KIB

TEXT = random_tokens(30, seed=3)
BUDGETS = pytest.mark.parametrize("ram_bytes", [GIB, 0], ids=["resident", "spilled"])


def feed(pipeline, sequence, start, tokens, tentative=False):
    return pipeline.forward(tokens, ForwardBatch.text(sequence, start, len(tokens), tentative), [len(tokens) - 1])[0]


def assert_follows(logits, model, tokens):
    torch.testing.assert_close(logits, stock_logits(model, tokens)[-1], atol=3e-4, rtol=0)


@BUDGETS
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt_oss", "gpt2"])
def test_each_node_of_a_tree_sees_its_own_path_and_one_path_is_kept(tiny, stock, family, ram_bytes):
    paths = [[1], [2], [1, 3], [2, 4], [2, 5], *([2, 5] + [6] * depth for depth in range(1, 7))]
    slots = {(): 29} | {tuple(path): 30 + index for index, path in enumerate(paths)}
    positions, parents = [29 + len(path) for path in paths], [slots[tuple(path[:-1])] for path in paths]
    tree = ForwardBatch((0,) * len(paths), tuple(positions), tuple(parents), (40,) * len(paths), tentative=True)
    with open_pipeline(tiny(family), ram_bytes, cuts=(2,)) as pipeline:
        feed(pipeline, 0, 0, TEXT)
        tokens = [path[-1] for path in paths]
        logits = torch.cat(
            [pipeline.forward(tokens[:3], tree[:3], range(3)), pipeline.forward(tokens[3:], tree[3:], range(8))]
        )
        for path, row in zip(paths, logits, strict=True):
            assert_follows(row, stock(family), TEXT + path)
        assert pipeline.keep(0, [*range(30), slots[2,], slots[2, 5], slots[2, 5, 6]]) == 33
        assert_follows(feed(pipeline, 0, 33, [9]), stock(family), [*TEXT, 2, 5, 6, 9])


@BUDGETS
@pytest.mark.parametrize("family", ["mistral", "qwen3_next", "qwen3_5"])
def test_tentative_tokens_can_be_taken_back(tiny, stock, family, ram_bytes):
    with open_pipeline(tiny(family), ram_bytes, cuts=(1, 2)) as pipeline:
        feed(pipeline, 0, 0, TEXT[:10])
        for start, kept in itertools.pairwise([10, 13, 13, 14, 19]):
            feed(pipeline, 0, start, TEXT[start : start + 2], tentative=True)
            feed(pipeline, 0, start + 2, TEXT[start + 2 : start + 5], tentative=True)
            assert pipeline.keep(0, range(kept)) == kept
        assert_follows(feed(pipeline, 0, 19, [7]), stock(family), [*TEXT[:19], 7])


def test_recurrent_layers_refuse_what_they_cannot_do(tiny):
    with open_pipeline(tiny("qwen3_5")) as pipeline:
        feed(pipeline, 0, 0, TEXT)
        assert pipeline.keep(0, range(10)) == 0
        with pytest.raises(UnsupportedError, match="tree"):
            pipeline.forward([1, 2, 3], ForwardBatch((0, 0, 0), (0, 1, 1), (-1, 0, 0), (2, 2, 2)), [2])


@BUDGETS
@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_forks_go_their_own_ways(tiny, stock, family, ram_bytes):
    with open_pipeline(tiny(family), ram_bytes) as pipeline:
        source = pipeline.new_sequence()
        feed(pipeline, source, 0, TEXT)
        copy = pipeline.fork(source)
        feed(pipeline, source, 30, [1])
        feed(pipeline, copy, 30, [2])
        assert_follows(feed(pipeline, source, 31, [3]), stock(family), [*TEXT, 1, 3])
        pipeline.free(source)
        feed(pipeline, pipeline.new_sequence(), 0, TEXT[::-1])
        assert_follows(feed(pipeline, copy, 31, [3]), stock(family), [*TEXT, 2, 3])


def test_a_batch_that_follows_nothing_is_refused(tiny):
    with open_pipeline(tiny("llama")) as pipeline, pytest.raises(StateLostError):
        feed(pipeline, 0, 5, [1])


def test_keeping_more_than_a_sequence_holds_is_refused(tiny):
    with open_pipeline(tiny("llama")) as pipeline:
        feed(pipeline, 0, 0, TEXT[:5])
        with pytest.raises(StateLostError, match="no slot 5"):
            pipeline.keep(0, range(6))


@pytest.mark.parametrize("family", ["llama", "qwen3_next"])
def test_a_card_that_runs_out_shrinks_and_gives_the_same_tokens(tiny, stock, family):
    card = LazyCard()
    with open_pipeline(tiny(family), cuts=(2,), cards=(None, card), vram_bytes=900 * KIB) as pipeline:
        tier, tokens = pipeline.stages[1]._tier, greedy(pipeline, TEXT)
        card.failures = 1
        list(pipeline.stages[1].load())
        got = [next(tokens) for _ in range(3)]
        assert 700 * KIB < tier.capacity_bytes < 800 * KIB
        tier.reserve("another program", 690 * KIB)  # so that tiles stream
        card.failures = 2
        got += [next(tokens) for _ in range(3)]
        assert tier.capacity_bytes < 600 * KIB
        assert got == stock_greedy(stock(family), TEXT, 6)
        card.failures = 1000
        with pytest.raises(BudgetError, match="keeps running out of memory"):
            next(tokens)


def test_sequences_recover_from_an_interrupted_pass(tiny, stock, monkeypatch):
    def interrupt(store, runs, layer, *rest, attend=cached_attention.attend_rows):
        if layer[0] == 2:
            raise KeyboardInterrupt
        return attend(store, runs, layer, *rest)

    with open_pipeline(tiny("gpt2"), ram_bytes=0) as pipeline:
        victim, one, other = greedy(pipeline, TEXT), greedy(pipeline, TEXT[:10]), greedy(pipeline, TEXT[:20])
        pairs = [(next(one), next(other))]
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(cached_attention, "attend_rows", interrupt)
            next(victim)
        pairs += [(next(one), next(other)) for _ in range(3)]
        assert pipeline.epoch == 1  # neither sequence's recovery disturbs the other
    assert pairs == list(zip(*(stock_greedy(stock("gpt2"), TEXT[:length], 4) for length in (10, 20)), strict=True))


def test_a_fused_layer_that_disagrees_with_stock_is_not_used(tiny, stock, monkeypatch):
    monkeypatch.setattr(fused, "Rule", lambda scale, *rest, rule=fused.Rule: rule(scale * 1.01, *rest))
    with open_pipeline(tiny("llama")) as pipeline:
        assert not pipeline.stages[0].fused
        assert_follows(feed(pipeline, 0, 0, TEXT), stock("llama"), TEXT)


def test_an_embedding_that_the_stock_forward_changes_is_not_taken_directly(tiny, monkeypatch):
    with open_pipeline(tiny("llama")) as pipeline, torch.inference_mode():
        hooks, batch = pipeline.hooks, ForwardBatch.text(0, 0, 2)
        expected = 2 * hooks.embed(TEXT[:2], batch)
        monkeypatch.setattr(hooks, "embed", lambda *arguments, embed=hooks.embed: 2 * embed(*arguments))
        assert all(torch.equal(hooks.embed_directly(TEXT[:2], batch), expected) for _ in range(2))


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_decoding_after_a_context_of_many_blocks(tiny, stock, family):
    text = random_tokens(200, seed=5)
    with open_pipeline(tiny(family), tile_bytes=20 * KIB) as pipeline:
        feed(pipeline, 0, 0, text[:-1])
        assert_follows(feed(pipeline, 0, 199, text[-1:]), stock(family), text)


def test_a_token_reads_only_its_own_experts_and_a_few_prefetched(tmp_path):
    settings = {"num_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
    write_checkpoint(tmp_path, "qwen3_moe", settings, torch.bfloat16)
    with open_pipeline(tmp_path, ram_bytes=2000 * KIB, tile_bytes=64 * KIB) as pipeline:
        list(pipeline.stages[0].load())
        before = pipeline.reader.bytes_read
        for position, token in enumerate(TEXT):
            feed(pipeline, 0, position, [token])
        active_bytes = 4 * 4 * 3 * (256 * 64 * 2 + 4 * KIB)
        assert 0.5 < (pipeline.reader.bytes_read - before) / len(TEXT) / active_bytes < 1.2


@pytest.mark.parametrize("family", ["llama", "gemma2", "gemma3", "longrope", "gpt2", "qwen3_5"])
def test_a_stage_on_another_device_never_mixes_in_the_cpu(tiny, family):
    """The meta device has no values, but like a card it refuses operations with tensors from elsewhere."""
    card = Accelerator(torch.device("meta"))
    card.trusts = lambda path, make_trial: True
    with (
        open_pipeline(tiny(family), cuts=(1,), cards=(card, None), dtype=torch.bfloat16) as pipeline,
        torch.inference_mode(),
    ):
        first = pipeline.stages[0]
        for batch in ForwardBatch.text(0, 0, 20) + ForwardBatch.text(1, 0, 3), ForwardBatch.text(0, 20, 1):
            hidden = first.forward(torch.zeros(len(batch), 64), batch)
            assert (hidden.device.type, hidden.dtype, len(hidden)) == ("meta", torch.bfloat16, len(batch))


@pytest.mark.parametrize("family", FAMILIES)
def test_activations_stay_below_the_planners_bound(tmp_path, family):
    model_type, settings, dtype = FAMILIES[family]
    proportions = {"intermediate_size": 256, "max_position_embeddings": 1024}
    proportions |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64} if "linear_key_head_dim" in settings else {}
    write_checkpoint(tmp_path, model_type, settings | proportions, dtype)
    gemm_is_faster()  # the loader runs this race before any pass
    with open_pipeline(tmp_path, tile_bytes=64 * KIB) as pipeline:
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
            feed(pipeline, 0, 0, random_tokens(512, seed=0))
        assert pipeline.passes == 1
    changes = [event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"]
    peak = max(itertools.accumulate(event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())))
    bound = pass_bytes(open_meta_model(tmp_path)[2], 64 * KIB, 512)
    assert bound / 5 < peak < bound


def test_a_batch_runs_when_the_caller_has_taken_more_than_the_whole_budget(tiny):
    batch = sum((ForwardBatch.text(sequence, 0, 1) for sequence in range(4)), ForwardBatch())
    with open_pipeline(tiny("llama")) as pipeline:
        expected = pipeline.forward([1, 2, 3, 4], batch, range(4))
    with open_pipeline(tiny("llama"), ram_bytes=0) as pipeline:
        pipeline.ram._gauge = lambda: 2**30
        torch.testing.assert_close(pipeline.forward([1, 2, 3, 4], batch, range(4)), expected, atol=3e-4, rtol=0)
