"""For a family that the tests do not cover: check the pipeline against the family's own forward before trusting it."""

import torch

from potluck.errors import PotluckError, UnsupportedError, first_line
from potluck.memory.disk import Reader
from potluck.memory.tier import Tier
from potluck.model.assemble import assemble
from potluck.model.forward_batch import ForwardBatch
from potluck.model.layer_sample import keep_sample
from potluck.model.meta_model import MetaModel
from potluck.model.pipeline import Pipeline
from potluck.model.weight_map import Sources
from potluck.planner.budget import least_tile_bytes
from potluck.planner.machine import Allocation, Placement
from potluck.planner.model_info import ModelInfo

TESTED_FAMILIES = frozenset({
    "gemma2", "gemma3_text", "gpt2", "gpt_neox", "gpt_oss", "llama", "ministral3", "mistral", "mixtral", "olmo2",
    "phi3", "qwen2", "qwen3", "qwen3_5_text", "qwen3_moe", "qwen3_next",
})  # fmt: skip
_TOKENS = 8
_TOLERANCE = 2e-3  # of the logits' spread


def self_check(meta: MetaModel, sources: Sources, info: ModelInfo, ram_bytes: int, sampled: bool = False) -> None:
    """Refuse the family unless it passes. It takes three passes, in float32 on the CPU, and uses `meta` up.

    If `sampled`, the passes go through one layer of each kind.
    """
    if sampled:
        keep_sample(meta)
    # Nothing measures the process here, and it grows as the first passes bring library code back into memory.
    ram = Tier(ram_bytes // 2)
    # The last layers are a stage of their own, to catch layers that hand each other more than the hidden state.
    last, count = info.cuts[-2:]
    placements = [Placement(layers, ram) for layers in (range(last), range(last, count)) if layers]
    pipeline, stages = assemble(meta, sources, info, Allocation(placements, ram, least_tile_bytes(info)), Reader())
    for stage in stages:
        stage.run_plainly()
    try:
        error = _disagreement(pipeline, info.vocabulary)
    except UnsupportedError as failure:
        raise meta.refusal(str(failure)) from failure
    except PotluckError:
        raise
    except Exception as failure:
        raise meta.refusal(f"a check against transformers failed ({first_line(failure)})") from failure
    finally:
        pipeline.close()
    if not error <= _TOLERANCE:
        raise meta.refusal("in a check, its results differ from those of transformers")


def _disagreement(pipeline: Pipeline, vocabulary: int) -> float:
    """Feed a text as two sequences, each in two steps, and compare with the text fed whole."""
    tokens = [(index * 37 + 11) % vocabulary for index in range(_TOKENS)]
    with torch.inference_mode():
        expected = pipeline.hooks.stock_logits(tokens)
    halved, decoded = (ForwardBatch.text(pipeline.new_sequence(), 0, _TOKENS) for _ in range(2))
    half, most = _TOKENS // 2, _TOKENS - 1
    first = pipeline.forward(tokens[:half] + tokens[:most], halved[:half] + decoded[:most], range(half, half + most))
    last = pipeline.forward(tokens[half:] + tokens[most:], halved[half:] + decoded[most:], range(half + 1))
    differences = torch.cat([first - expected[:most], last - torch.cat([expected[half:], expected[most:]])])
    return float(differences.abs().max() / expected.std())
