"""Families with mixers, converted weights or the general path, and the table that lists every family."""

import functools
import json

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import potluck
from families import load_stock, stock_greedy, write_tokenizer
from learning import assert_same, examples, gradients, learn, open_learner, stock_gradients
from model_tables import PAGE, REFUSED, page_with, read_verdicts, swept_families
from pipelines import LazyCard, logits_of, open_pipeline
from potluck.checkpoint.locate import Checkpoint
from potluck.model.files import ModelFiles
from potluck.model.forward_batch import ForwardBatch
from potluck.model.rearranged import _runs
from potluck.training.options import Options
from potluck.training.targets import attach_adapter
from sweep_families import LONG, SHORT, prepare, try_family

VERSION, VERDICTS = read_verdicts()
as_swept = pytest.mark.skipif(transformers.__version__ != VERSION, reason="the table is for another transformers")

# One for each mechanism.
SAMPLE = {
    "nemotron_h": "Mamba 2, and experts with no gate",
    "falcon_h1": "a mixer beside attention",
    "jamba": "Mamba 1, which computes with a weight directly",
    "minimax": "lightning attention",
    "lfm2_moe": "short convolutions",
    "ergo": "transposed weights, and a norm after each expert",
    "inkling2_text": "interleaved weights, and a head that is cut short",
    "sarvam_moe": "a matrix that is split unequally",
    "llama4": "a wrapper, and experts whose input is scaled",
    "glm5_next": "a wrapper that holds the head",
    "diffllama": "attention that runs twice on the same keys",
    "bloom": "the general path",
    "openai-gpt": "the general path with no cache",
}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def write(family):
        if family not in transformers.CONFIG_MAPPING:
            pytest.skip(f"this transformers has no {family}")
        prepare(family, folder := tmp_path_factory.mktemp(family))
        write_tokenizer(folder)
        return folder

    return write


@as_swept
def test_the_tables_are_up_to_date():
    assert sorted(VERDICTS) == swept_families(), "run make families"
    assert PAGE.read_text("utf-8") == page_with(VERDICTS, VERSION), "run make families ARGS=--tables"


@as_swept
@pytest.mark.parametrize("family", SAMPLE)
def test_a_family_does_as_the_table_says(folder_of, family):
    assert try_family(family, folder_of(family)) == (VERDICTS[family], "")


@pytest.mark.parametrize("family", [family for family, verdict in VERDICTS.items() if verdict == REFUSED])
def test_a_refusal_needs_only_the_config(tmp_path, family):
    transformers.AutoConfig.for_model(family).save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(potluck.UnsupportedError, match=f"cannot run the {family} family"):
        potluck.load(tmp_path)


def test_a_batch_reads_a_mixers_projections_once_and_a_replay_does_not(folder_of):
    with open_pipeline(folder_of("granitemoehybrid"), tile_bytes=1 << 20) as pipeline:
        weights, reads = pipeline.stages[0].weights, []
        read = weights.pager.read
        weights.pager.read = lambda matrix, *rest: reads.append(weights.names[matrix]) or read(matrix, *rest)
        batch = ForwardBatch.text(0, 0, 5, tentative=True) + ForwardBatch.text(1, 0, 4)
        pipeline.forward(LONG[:9], batch, [8])
        assert pipeline.keep(0, range(3)) == 3
    of_mixers = [name for name in reads if ".mamba." in name]
    assert len(of_mixers) == len(set(of_mixers)) == 3 * 2


@pytest.mark.parametrize("family", ["nemotron_h", "bloom"])
def test_a_draft_and_a_batch_give_stock_tokens(folder_of, family):
    folder, prompts = folder_of(family), ["one two, one two, one", "three"]
    options = {"raw": True, "max_tokens": 12, "ignore_eos": True, "temperature": 0}
    with potluck.load(folder, device="cpu", draft=folder) as model:
        expected = [
            stock_greedy(load_stock(folder), model._loader.prompter.encode(one, raw=True), 12) for one in prompts
        ]
        assert model.generate(prompts[0], **options).token_ids == expected[0]
        assert [one.token_ids for one in model.generate(prompts, **options)] == expected


@pytest.mark.parametrize("family", ["jamba", "bloom"])
def test_half_precision_on_a_card_stays_near_stock(folder_of, family):
    expected = prepare(family, folder_of(family))[0]
    logits = logits_of(folder_of(family), LONG, cards=(LazyCard(),), dtype=torch.bfloat16)
    assert (logits - expected).abs().median() < 0.08 * expected.std()


def test_a_weight_that_is_used_directly_is_trained(folder_of):
    folder, batch = folder_of("jamba"), examples((9, 6))
    with open_learner(folder, full=True) as pipeline:
        learn(pipeline, batch)
        assert_same(gradients(pipeline), stock_gradients(folder, True, batch)[1])


def test_the_general_path_is_not_trained(folder_of):
    with pytest.raises(potluck.UnsupportedError, match="runs the bloom family but cannot train it"):
        attach_adapter(ModelFiles(Checkpoint(str(folder_of("bloom")))).meta, Options())


def test_kimi_k2_runs_as_deepseek_without_its_own_code(folder_of):
    folder = folder_of("deepseek_v3")
    own = {"model_type": "kimi_k2", "auto_map": {"AutoModelForCausalLM": "absent.Model"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))
    torch.testing.assert_close(logits_of(folder, SHORT), prepare("deepseek_v3", folder)[1], atol=3e-4, rtol=0)


@as_swept
def test_experts_that_were_saved_transposed(folder_of):
    """As Qwen3-VL's were published. The square ones stay as they are, since stock goes by the shape."""
    folder = folder_of("qwen3_vl_moe")
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    downs = {name: one.mT.contiguous() for name, one in tensors.items() if name.endswith("experts.down_proj")}
    assert {one.shape for one in downs.values()} == {(12, 32, 64)}
    save_file(tensors | downs, folder / "model.safetensors", {"format": "pt"})
    torch.testing.assert_close(logits_of(folder, SHORT), prepare("qwen3_vl_moe", folder)[1], atol=3e-4, rtol=0)


@given(st.lists(st.sampled_from([1, 1, 2, 2, 0, 5, -3]), min_size=1))
def test_runs_of_rows_spell_the_rows(steps):
    numbers = torch.tensor(steps).cumsum(0)
    runs = list(_runs(numbers.numpy()))
    assert [first + index * step for first, count, step in runs for index in range(count)] == numbers.tolist()
