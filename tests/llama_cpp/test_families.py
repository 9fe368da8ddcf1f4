"""Every GGUF family against llama.cpp's own converter and server, with stock transformers as the truth."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import gguf
import pytest
import torch

from bench import llama
from families import VOCABULARY, random_tokens, stock_logits
from gguf_cases import CASES, load_case, write_case
from learning import export
from pipelines import logits_of
from potluck.checkpoint.gguf.rules import MERGED

TOKENS = random_tokens(41, seed=1)
EXACT = {"--flash-attn": "off", "--cache-type-k": "f32", "--cache-type-v": "f32", "--threads": 1, "--no-warmup": True}
PIECES = MERGED | {"ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps")}
pytestmark = [pytest.mark.parametrize("name", CASES), pytest.mark.filterwarnings("ignore:the model has")]


@pytest.fixture(scope="module")
def folders(request, tmp_path_factory):
    """The checkpoints of the tests that were chosen, each with the converter's file beside it."""
    root = Path(os.environ.get("CONVERTED") or tmp_path_factory.mktemp("converted"))
    names = {item.callspec.params["name"] for item in request.session.items if item.module is request.module}
    new = [write_case(root / name, name) for name in sorted(names) if not (root / f"{name}.gguf").exists()]
    if new:
        subprocess.run([sys.executable, Path(__file__).with_name("convert.py"), llama.FOLDER, *new], check=True)
    return root


@pytest.fixture
def converted(folders, name):
    assert (folders / f"{name}.gguf").exists(), (folders / f"{name}.error").read_text()
    return folders / f"{name}.gguf"


@pytest.fixture(scope="module")
def exported(folders, tmp_path_factory):
    def write(name):
        folder = tmp_path_factory.mktemp(name)
        (folder / "tiny").symlink_to(folders / name)  # by the name phi3, llama.cpp would look for Phi-3's tokens
        export(folder / "tiny", folder / "a.gguf")
        return folder / "a.gguf"

    return functools.cache(write)


def served(path, prompt, flags, count=4):
    """llama-server's log-probabilities after each of a prompt's last tokens."""
    request = {"n_predict": 1, "n_probs": VOCABULARY, "temperature": 0, "cache_prompt": False}
    request["logit_bias"] = [[64, 100]]  # a letter, as the server reports nothing for part of a character
    with llama.serving(path, len(prompt) + count, flags=flags) as server:
        steps = [
            server.ask("/completion", request | {"prompt": prompt[: len(prompt) - back]})
            for back in reversed(range(count))
        ]
    tops = [step["completion_probabilities"][0]["top_logprobs"] for step in steps]
    return torch.tensor([[one["logprob"] for one in sorted(top, key=lambda one: one["id"])] for top in tops])


def by_sample_deviation(x):
    """Gemma 3n's sparsity as llama.cpp has it: it divides by n - 1, and transformers by n."""
    return (x - x.mean(-1, keepdim=True) - 1.6448534 * x.std(-1, keepdim=True)).relu()


def test_the_converters_file_gives_stock_logits(folders, converted, name):
    expected = stock_logits(load_case(folders / name, name), TOKENS)
    torch.testing.assert_close(logits_of(converted, TOKENS, ram_bytes=0), expected, atol=3e-4, rtol=0)


def test_export_writes_the_converters_tensors(converted, exported, name):
    ours, theirs = (
        {one.name: torch.tensor(one.data).squeeze() for one in gguf.GGUFReader(path).tensors}
        for path in (exported(name), converted)
    )
    for merged in theirs.keys() - ours.keys():  # which the newest converter merges for speed
        block, part, _ = merged.rsplit(".", 2)
        ours[merged] = torch.cat([ours.pop(f"{block}.{piece}.weight") for piece in PIECES[part]], dim=-2)
    torch.testing.assert_close({name: one for name, one in ours.items() if name in theirs or one.any()}, theirs)


def test_llama_server_runs_the_export_as_stock_does(folders, exported, name):
    tokens = TOKENS[:5] if name == "phi3" else TOKENS  # llama.cpp has no window for it, so its context ends there
    stock = load_case(folders / name, name)
    if name == "gpt_oss":  # llama.cpp rounds the ends of YaRN's ramp, which this family does not
        stock.config.rope_parameters["truncate"] = True
        stock.model.rotary_emb = type(stock.model.rotary_emb)(stock.config)
    if name == "gemma3n":
        for layer in stock.model.layers:
            layer.mlp._gaussian_topk = by_sample_deviation
    # llama.cpp has MiniMax-M3's sparse attention only as flash attention, which is in float16.
    flags, tolerance = ({"--flash-attn": "on"}, 5e-2) if name == "minimax_m3" else (EXACT, 5e-3)
    expected = stock_logits(stock, tokens).log_softmax(-1)[-4:]
    torch.testing.assert_close(served(exported(name), tokens, flags), expected, atol=tolerance, rtol=0)


def test_llama_server_runs_a_quantised_export(folders, tmp_path, name):
    (tmp_path / "tiny").symlink_to(folders / name)
    export(tmp_path / "tiny", tmp_path / "a.gguf", "int8")
    expected = logits_of(tmp_path / "a.gguf", TOKENS[:5]).log_softmax(-1)[-4:]

    def errors(path, flags):
        return (served(path, TOKENS[:5], flags) - expected).norm(dim=1) / expected.std(dim=1) / VOCABULARY**0.5

    # It rounds activations, which can send some tokens to other experts. Gemma 3n's 25 layers magnify that.
    assert errors(tmp_path / "a.gguf", {}).min() < {"gemma3n": 0.7, "minimax_m2": 0.2}.get(name, 0.1)
    if name == "minimax_m2":  # that rounding alone is the cause
        paths = tmp_path / "a.gguf", tmp_path / "b.gguf"
        subprocess.run([llama.FOLDER / "build/bin/llama-quantize", "--allow-requantize", *paths, "F32"], check=True)
        assert errors(paths[1], EXACT).max() < 5e-3
