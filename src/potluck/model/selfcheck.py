"""For a family that the tests do not cover: check the chain against the family's own forward before trusting it."""

from collections.abc import Mapping

import torch

from potluck.errors import PotluckError, UnsupportedError, first_line
from potluck.memory.disk import Reader
from potluck.memory.tier import Tier
from potluck.model.assemble import Seat, assemble
from potluck.model.forward_batch import Step
from potluck.model.meta_model import Skeleton
from potluck.model.pipeline import Chain
from potluck.model.weight_map import Source
from potluck.planner.budget import least_tile_bytes
from potluck.planner.model_info import ModelShape

TESTED_FAMILIES = frozenset({
    "gemma2", "gemma3_text", "gpt2", "gpt_neox", "gpt_oss", "llama", "ministral3", "mistral", "mixtral", "olmo2",
    "phi3", "qwen2", "qwen3", "qwen3_5_text", "qwen3_moe", "qwen3_next",
})  # fmt: skip
_TOKENS = 8
_TOLERANCE = 2e-3  # of the logits' spread


def self_check(skeleton: Skeleton, sources: Mapping[str, Source], shape: ModelShape, ram_bytes: int) -> None:
    """Refuse the family unless it passes. This takes three passes, in float32 on the CPU, and uses the skeleton up."""
    ram = Tier(ram_bytes)
    # The last layer is a stage of its own, to catch layers that hand each other more than the hidden state.
    last = len(shape.layers) - 1
    seats = [Seat(layers, ram) for layers in (range(last), range(last, last + 1)) if layers]
    chain, _ = assemble(skeleton, sources, shape, seats, ram, Reader(), least_tile_bytes(shape))
    try:
        error = _disagreement(chain, shape.vocabulary)
    except UnsupportedError as failure:
        raise skeleton.refusal(str(failure)) from failure
    except PotluckError:
        raise
    except Exception as failure:
        raise skeleton.refusal(f"a check against transformers failed ({first_line(failure)})") from failure
    finally:
        chain.close()
    if not error <= _TOLERANCE:
        raise skeleton.refusal("in a check, its results differ from those of transformers")


def _disagreement(chain: Chain, vocabulary: int) -> float:
    """Feed a text in two steps, each after some of another sequence, and compare with the text fed whole."""
    tokens = [(index * 37 + 11) % vocabulary for index in range(_TOKENS)]
    with torch.inference_mode():
        expected = chain.gates.stock_logits(tokens)
    other, text, most = chain.new_sequence(), chain.new_sequence(), _TOKENS - 1
    first = chain.forward(
        tokens[-2:] + tokens[:most], Step.text(other, 0, 2) + Step.text(text, 0, most), range(2, 2 + most)
    )
    last = chain.forward(tokens[:2] + tokens[most:], Step.text(other, 2, 2) + Step.text(text, most, 1), [2])
    return float((torch.cat([first, last]) - expected).abs().max() / expected.std())
