"""Files that llama.cpp itself saved, which have every key that it knows."""

import subprocess
from pathlib import Path

import pytest
import torch

from bench import llama
from families import random_tokens, stock_logits
from gguf_cases import CASES, load_case, write_case
from learning import export
from pipelines import logits_of

TOKENS = random_tokens(20, seed=1)
FAMILIES = ("llama", "mixtral", "ministral3", "qwen2", "qwen3", "qwen3_moe", "gemma2", "gemma3_text", "phi3", "gpt_oss")


@pytest.fixture(scope="module")
def saver(tmp_path_factory):
    program, root = tmp_path_factory.mktemp("saver") / "save", llama.FOLDER.absolute()
    folders = [f"-I{root}/include", f"-I{root}/ggml/include", f"-L{root}/build/bin", f"-Wl,-rpath,{root}/build/bin"]
    subprocess.run(["cc", Path(__file__).with_name("save.c"), *folders, "-lllama", "-o", program], check=True)
    return program


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case[0] in FAMILIES])
def test_a_saved_file_gives_stock_logits(saver, tmp_path, name):
    folder = write_case(tmp_path / "tiny", name)
    export(folder, tmp_path / "a.gguf")
    subprocess.run([saver, tmp_path / "a.gguf", tmp_path / "saved.gguf"], check=True, capture_output=True)
    tokens = TOKENS[:5] if name == "phi3" else TOKENS  # llama.cpp has no window for it, so its context ends there
    expected = stock_logits(load_case(folder, name), tokens)
    torch.testing.assert_close(logits_of(tmp_path / "saved.gguf", tokens), expected, atol=3e-4, rtol=0)
