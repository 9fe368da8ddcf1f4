import itertools
from dataclasses import replace

import pytest
from torch.profiler import ProfilerActivity, profile

from families import FAMILIES, write_checkpoint
from learning import examples, learn, open_learner
from pipelines import open_meta_model
from potluck.planner.train_memory import Chunking, Job, token_bytes
from potluck.units import MIB

TOKENS = 512


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "phi3", "qwen3_moe", "gpt_oss", "qwen3_5"])
def test_a_layers_graph_stays_below_the_planners_bound(tmp_path, monkeypatch, family):
    """In full training with nothing taped, which holds the most."""
    monkeypatch.setattr("potluck.backends.cpu.scratch._LARGE_VALUES", 1 << 60)  # the profiler does not see the pool
    model_type, settings, dtype = FAMILIES[family]
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "max_position_embeddings": 1024, "num_hidden_layers": 2}
    sizes |= {"head_dim": 64, "moe_intermediate_size": 128, "linear_key_head_dim": 64, "linear_value_head_dim": 64}
    sizes |= {"layer_types": settings["layer_types"][:2]} if "layer_types" in settings else {}
    write_checkpoint(tmp_path, model_type, settings | sizes, dtype)
    with (
        open_learner(tmp_path, True, ram_bytes=0, chunking=Chunking(MIB, TOKENS, TOKENS), spills=False) as pipeline,
        profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run,
    ):
        learn(pipeline, examples([TOKENS]))
    changes = [event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"]
    peak = max(itertools.accumulate(event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())))
    info = replace(open_meta_model(tmp_path)[2], fused=family == "llama")
    bound = TOKENS * token_bytes(Job(info, True, TOKENS, TOKENS, (), 0))
    assert bound / 3 < peak < bound
