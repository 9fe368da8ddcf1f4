import json

import pytest
import torch
from transformers import generation

from potluck.errors import PotluckError, UsageError
from potluck.inference import sampling
from potluck.inference.defaults import read_defaults
from potluck.inference.logits_processors import processors
from potluck.options import GenerationOptions, Sampling

LOGITS = torch.tensor([1.0, -0.5, 2.0, 0.3, 1.6, -2.0, 0.9, 0.0])
HISTORY = [2, 1, 2]


def sample(logits, settings, history, prompt_length=0):
    return sampling.sample(logits, processors(settings, prompt_length, None), history)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.0},
        {"temperature": 0.5, "top_k": 3},
        {"temperature": 2.0, "top_p": 0.7},
        {"temperature": 1.0, "top_k": 4, "top_p": 0.8},
        {"temperature": 1.0, "min_p": 0.2, "repetition_penalty": 1.7},
    ],
    ids=str,
)
def test_the_distribution_is_that_of_transformers(settings):
    expected = LOGITS[None].clone()
    for name, step in (
        ("repetition_penalty", generation.RepetitionPenaltyLogitsProcessor),
        ("temperature", generation.TemperatureLogitsWarper),
        ("top_k", generation.TopKLogitsWarper),
        ("top_p", generation.TopPLogitsWarper),
        ("min_p", generation.MinPLogitsWarper),
    ):
        expected = step(settings[name])(torch.tensor([HISTORY]), expected) if name in settings else expected
    expected = expected[0].softmax(0)
    draws = torch.tensor([sample(LOGITS, Sampling(seed=seed, **settings), HISTORY) for seed in range(5000)])
    shares = draws.bincount(minlength=len(LOGITS)) / len(draws)
    assert torch.equal(shares > 0, expected > 0)
    torch.testing.assert_close(shares, expected, atol=0.02, rtol=0)


def test_bias_and_repetition_are_those_of_transformers():
    expected = generation.SequenceBiasLogitsProcessor([[[1], 3.0], [[4], -100.0]])(
        torch.tensor([HISTORY]), LOGITS[None]
    )
    expected = generation.RepetitionPenaltyLogitsProcessor(1.5)(torch.tensor([HISTORY]), expected)
    steps = processors(Sampling(repetition_penalty=1.5, logit_bias=((1, 3.0), (4, -100.0))), 0, None)
    assert sampling.noisy_scores(LOGITS, steps, HISTORY) == pytest.approx(expected[0].tolist())


def test_frequency_and_presence_count_the_answer_alone():
    steps = processors(Sampling(frequency_penalty=0.5, presence_penalty=0.25), 2, None)
    lowered = LOGITS.numpy() - sampling.noisy_scores(LOGITS, steps, [0, 2, 2, 1, 2])
    assert lowered.tolist() == [0, 0.75, 1.25, 0, 0, 0, 0, 0]


def test_processors_leave_their_input_alone():
    settings = Sampling(0.5, 3, 0.9, 0.1, 1.2, 1, frequency_penalty=1, logit_bias=((0, 1.0),))
    for step in processors(settings, 0, None):
        scores = (LOGITS.double() - 2).numpy()
        scores.flags.writeable = False
        assert step(HISTORY, scores).tolist() != scores.tolist()


def test_penalties_and_biases_do_not_turn_sampling_on(tmp_path):
    (tmp_path / "generation_config.json").write_text("{}")
    defaults = read_defaults(tmp_path, [])
    for temperature in (None, 0):
        options = GenerationOptions(temperature=temperature, presence_penalty=1, logit_bias={"3": 2})
        found = defaults.resolve(options.sampling)
        assert (found.temperature, found.presence_penalty, found.logit_bias) == (0, 1, ((3, 2.0),))
    assert [defaults.resolve({"min_p": min_p}).temperature for min_p in (0, 0.1)] == [0, 1]


@pytest.mark.parametrize(
    "options", [{"presence_penalty": 3}, {"logit_bias": {"word": 1}}, {"logit_bias": {-1: 1}}, {"logit_bias": {1: 101}}]
)
def test_bad_options(options):
    with pytest.raises(UsageError, match=r"presence-penalty must|logit-bias"):
        GenerationOptions(**options)


def test_noise_depends_on_the_seed_and_the_position_alone():
    def draws(seed, filler):
        return [sample(LOGITS, Sampling(temperature=1, seed=seed), [filler] * length) for length in range(30)]

    assert draws(1, filler=0) == draws(1, filler=5) != draws(2, filler=0)
    assert len(set(draws(1, filler=0))) > 3


def test_logits_that_are_not_numbers_are_an_error():
    with pytest.raises(PotluckError, match="not a number"):
        sample(torch.tensor([1.0, torch.nan]), Sampling(), [])


@pytest.mark.parametrize(
    "settings", [{"temperature": -1}, {"temperature": torch.nan}, {"top_p": 0}, {"top_k": -1}, {"seed": -1}]
)
def test_bad_settings(settings):
    with pytest.raises(UsageError, match="must be"):
        Sampling(**settings)


def test_the_models_defaults_give_way_to_the_users(tmp_path):
    path = tmp_path / "generation_config.json"
    path.write_text(
        json.dumps({"do_sample": True, "temperature": 0.7, "repetition_penalty": 1.1, "eos_token_id": [4.0, "5"]})
    )
    defaults = read_defaults(tmp_path, [6, None])
    assert defaults.end_tokens == {4, 5, 6}
    assert defaults.resolve({"top_p": 0.9, "seed": 3}) == Sampling(0.7, 50, 0.9, repetition_penalty=1.1, seed=3)
    assert defaults.resolve({"temperature": 0, "seed": 3}) == Sampling()

    path.write_text(json.dumps({"temperature": 0.7}))
    defaults = read_defaults(tmp_path, [])
    assert defaults.resolve({"seed": 3}).temperature == 0
    assert defaults.resolve({"top_k": 5, "seed": 3}) == Sampling(0.7, top_k=5, seed=3)
