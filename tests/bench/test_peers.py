"""What the comparisons with llama.cpp rest on: the search for its settings, and the measure of divergence."""

import pytest
import torch

from bench import llama, tuning
from bench.cap import RunFailed
from bench.divergence import divergences
from bench.reference import float32_logits
from families import load_stock, random_tokens, stock_logits
from ggufs import write_gguf


def test_changes_that_help_add_up_and_luck_or_failure_does_not(tmp_path):
    speeds = {"": [10, 10], "a": [20, 31], "a lucky": [30, 15], "a b": [40, 40]}  # the first of "a" was disturbed

    def speed(settings):
        if "failing" in settings:
            raise RunFailed("killed for memory")
        return speeds[" ".join(settings)].pop(0)

    changes = [{name: True} for name in ("a", "lucky", "failing", "b")]
    for _ in range(2):  # the second search has only the record
        assert tuning.fastest(tmp_path / "trials.json", {}, changes, speed) == {"a": True, "b": True}


def test_a_peer_that_never_runs_is_an_error_and_is_tried_again(tmp_path):
    def speed(settings):
        raise RunFailed("killed for memory")

    with pytest.raises(RunFailed, match="none of its settings"):
        tuning.fastest(tmp_path / "trials.json", {}, [{"a": 1}], speed)
    assert tuning.fastest(tmp_path / "trials.json", {}, [{"a": 1}], lambda settings: 1 + len(settings)) == {"a": 1}


def test_a_flag_of_zero_is_not_a_switch():
    flags = {"--cache-ram": 0, "--threads": 1, "--no-ui": True, "--no-repack": False}
    assert llama.words(flags) == ["--cache-ram", "0", "--threads", "1", "--no-ui"]


def test_divergence_is_torchs():
    reference, logits = torch.randn(2, 5, 300, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    expected = torch.nn.functional.kl_div(logits.log_softmax(-1), reference.softmax(-1), reduction="none").sum(-1)
    torch.testing.assert_close(divergences(reference, logits + 7), expected)


def test_the_reference_on_an_unquantised_file_is_stock(tiny, tmp_path):
    tokens = random_tokens(12, seed=1)
    logits = float32_logits(tiny("llama"), write_gguf(tiny("llama"), tmp_path / "a.gguf"), [tokens])
    torch.testing.assert_close(logits[0], stock_logits(load_stock(tiny("llama")), tokens), atol=1e-4, rtol=0)
