"""The targets of `make counts`, held on a few layers of the real widths."""

import statistics
from dataclasses import replace

import pytest

from bench.counts import rows
from bench.counts.figures import TARGETS, figures
from bench.shapes import LLAMA_8B, QWEN_30B

pytest.importorskip("triton")


def cut(shape, layers):
    return replace(shape, layers=layers, vocabulary=4096)


@pytest.mark.parametrize(("name", "shape"), [("dense", LLAMA_8B), ("mixture", QWEN_30B)])
def test_a_resident_token_meets_its_targets(tmp_path, name, shape):
    # With 2 layers and with 4, as in the whole model, half of them have Q6_K matrices.
    two, four = (figures(name, rows.decode(tmp_path, cut(shape, layers), 1), layers) for layers in (2, 4))
    a_layer = (four["launches"] - two["launches"]) / 2
    whole = four | {"launches": four["launches"] + a_layer * (shape.layers - 4)}
    assert a_layer > 0
    assert {label: whole[label] for label, most in TARGETS[name].items() if whole[label] > most} == {}
    assert four["graph replays"] == 1


def test_a_split_mixture_waits_once_a_layer_and_leaves_most_absent_experts_in_ram(tmp_path):
    counted = rows.decode(tmp_path, cut(QWEN_30B, 2), 8, vram="1GiB", ram="8GiB")
    assert 0.1 < counted.share_on_card < 0.9
    # The median, as a token that moves an expert which is larger than a tile waits for its pieces.
    assert statistics.median(tally.waits.total() for tally in counted.tallies) == 2 + 1
    absent = (1 - counted.share_on_card) * 8 * 2 * QWEN_30B.top_k
    assert len({one.expert for one in counted.crossings}) < absent / 4


def test_a_lora_step_meets_its_target(tmp_path):
    launches = figures("lora", rows.train(tmp_path, cut(LLAMA_8B, 2), 512), 2)["launches"]
    assert 0 < launches * LLAMA_8B.layers / 2 <= TARGETS["lora"]["launches"]
