"""KL divergence from float32 on the same file's weights: what each tool's arithmetic loses, beyond what the file has.

llama-server gives only a few probabilities, so llama.cpp's are from llama-perplexity, which has the same kernels.
"""

from argparse import Namespace
from pathlib import Path

import numpy as np
import torch

import potluck
from bench import llama, report
from bench.decode import PROMPT
from bench.formats import chosen_files
from bench.reference import float32_logits
from bench.tools import WORK, Tools, log, sample_text
from potluck.cache import digest, file_stamp
from potluck.model.forward_batch import ForwardBatch

WINDOW = 128
_SCORED = slice(WINDOW // 2, WINDOW - 1)  # the positions that llama-perplexity saves
_PATHS = {"a prompt": WINDOW, "decoding": 1}  # tokens in a pass
_DEPTH = 15  # llama-perplexity saves no logit that is more than 16 below the largest


def run(options: Namespace) -> None:
    rows, text = [], sample_text(options.text)[: 40 * WINDOW * options.windows]
    for tools, format in chosen_files(options):
        file = tools.gguf(format)
        attention = tools.best_settings("llama.cpp", PROMPT, None, format)["--flash-attn"]
        # Neither llama.cpp's logits nor the reference depend on potluck, so they are kept.
        folder = WORK / "logits" / digest(repr((file.name, file_stamp(file), text, options.windows, attention)))
        theirs = {}
        for path, step in _PATHS.items():
            windows, theirs[path] = _llama_logits(file, text, options.windows, step, attention, folder)
        reference = _reference(tools, file, windows, folder)
        with potluck.load(file, device="cpu", draft="none") as model:
            ours = {path: _potluck_logits(model, windows, step) for path, step in _PATHS.items()}
        for path in _PATHS:
            mine, peers = divergences(reference, ours[path]), divergences(reference, theirs[path])
            means = [f"{one.mean():.2e}" for one in (mine, peers)]
            ratio = report.at_most(float(mine.mean() / peers.mean()), 1, "{:.2f}")
            rows.append([file.stem, path, *means, ratio, f"{(mine < peers).float().mean():.0%}"])
            log("  " + ", ".join(rows[-1]))
    header = ["File", "", "potluck", "llama.cpp", "Ratio", "Tokens where potluck is closer"]
    report.table(f"Mean KL divergence from float32, in nats, over {len(mine)} tokens", header, rows)


def divergences(reference: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    """For each row, among the tokens to which the reference gives any real chance."""
    unlikely = reference < reference.amax(-1, keepdim=True) - _DEPTH
    expected, found = (one.double().masked_fill(unlikely, -1e9).log_softmax(-1) for one in (reference, logits))
    return (expected.exp() * (expected - found)).sum(-1)


def _llama_logits(
    file: Path, text: str, count: int, step: int, attention: str, folder: Path
) -> tuple[list[list[int]], torch.Tensor]:
    """The windows that it cut the text into, and its logits for their scored positions."""
    path = folder / f"llama.cpp-{step}"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "text").write_text(text, encoding="utf-8")
        flags = {"--model": file, "--file": folder / "text", "--chunks": count, "--flash-attn": attention}
        flags |= {"--ctx-size": WINDOW, "--batch-size": WINDOW, "--ubatch-size": step, "--no-warmup": True}
        flags |= {"--override-kv": "tokenizer.ggml.add_bos_token=bool:false"}  # or it would change the saved tokens
        llama.run("llama-perplexity", *llama.words(flags), "--save-all-logits", folder / "partial")
        (folder / "partial").rename(path)
    data = path.read_bytes()
    _, vocabulary, count = np.frombuffer(data, "<i4", 3, offset=8).tolist()
    windows = np.frombuffer(data, "<i4", count * WINDOW, offset=20).reshape(count, WINDOW)
    row = np.dtype([("step", "<f4"), ("least", "<f4"), ("levels", "<u2", vocabulary + vocabulary % 2)])
    rows = np.frombuffer(data, row, offset=20 + windows.nbytes)
    return windows.tolist(), torch.from_numpy(rows["step"][:, None] * rows["levels"][:, :vocabulary])


def _reference(tools: Tools, file: Path, windows: list[list[int]], folder: Path) -> torch.Tensor:
    path = folder / "float32.pt"
    if not path.exists():
        torch.save(float32_logits(tools.folder, file, windows)[:, _SCORED].flatten(0, 1).clone(), folder / "partial")
        (folder / "partial").rename(path)
    return torch.load(path)


def _potluck_logits(model: potluck.Model, windows: list[list[int]], step: int) -> torch.Tensor:
    pipeline, found = model._loaded.pipeline, []
    for window in windows:
        sequence, logits = pipeline.new_sequence(), []
        for start in range(0, WINDOW, step):
            batch = ForwardBatch.text(sequence, start, step)
            logits.append(pipeline.forward(window[start : start + step], batch, range(step)).clone())
        pipeline.free(sequence)
        found.append(torch.cat(logits)[_SCORED])
    return torch.cat(found)
