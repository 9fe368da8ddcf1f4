"""Granite's routing on prose and code, recorded with stock transformers and kept with the benchmarks' other files."""

import heapq
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TOKENS = 512  # of each text
_ROOT = Path(__file__).parent.parent
_FOLDER = _ROOT / "build" / "bench" / "routing"
# Constants are fitted on the first four, and checked on the others.
FITTED = {
    "manual": _ROOT / "docs/usage.md",
    "licence": _ROOT / "LICENSE",
    "Python": _ROOT / "src/potluck/inference/scheduler.py",
    "JavaScript": _ROOT / "src/potluck/server/page/chat.js",
}
HELD_OUT: dict[str, Path | str] = {
    "essay": heapq.__about__,  # type: ignore[attr-defined]
    "reference": topics["objects"],
    "tests": _ROOT / "tests/net/test_links.py",
    "CSS": _ROOT / "src/potluck/server/page/style.css",
}


@dataclass(frozen=True)
class Trace:
    choices: np.ndarray  # (tokens, layers, top_k)
    guesses: np.ndarray  # the same, best first, from each router on the previous layer's input
    experts: int  # in a layer


def record(texts: dict[str, Path | str]) -> dict[str, Trace]:
    paths = {name: _FOLDER / f"{name}.npz" for name in texts}
    if missing := [name for name, path in paths.items() if not path.exists()]:
        _FOLDER.mkdir(parents=True, exist_ok=True)
        model = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
        for name in missing:
            source = texts[name]
            text = source.read_text(encoding="utf-8") if isinstance(source, Path) else source
            np.savez(paths[name], **vars(_trace(model, tokenizer(text, return_tensors="pt").input_ids[:, :TOKENS])))
    saved = {name: np.load(path) for name, path in paths.items()}
    return {name: Trace(one["choices"], one["guesses"], int(one["experts"])) for name, one in saved.items()}


@torch.inference_mode()
def _trace(model: transformers.PreTrainedModel, tokens: torch.Tensor) -> Trace:
    blocks = [layer.block_sparse_moe for layer in model.model.layers]
    inputs: list[torch.Tensor] = []
    hooks = [block.register_forward_pre_hook(lambda _, given: inputs.append(given[0][0])) for block in blocks]
    model.model(tokens, use_cache=False)
    for hook in hooks:
        hook.remove()
    routers = [next(block.router.parameters()) for block in blocks]

    def chosen(hidden: list[torch.Tensor]) -> np.ndarray:
        logits = torch.stack([x @ router.T for x, router in zip(hidden, routers, strict=True)], dim=1)
        return logits.topk(model.config.num_experts_per_tok).indices.numpy()

    return Trace(chosen(inputs), chosen(inputs[-1:] + inputs[:-1]), model.config.num_local_experts)
