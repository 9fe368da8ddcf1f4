"""Greedy decoding with llama.cpp. Reads a job as JSON, and prints the tokens and their speed."""

import itertools
import json
import sys
import time

import llama_cpp
import numpy as np
from llama_cpp.llama_speculative import LlamaDraftModel

DRAFTED = 7  # tokens a pass. Under a cap, llama.cpp checks up to 8 for about the price of one.

job = json.load(sys.stdin)
settings = job["settings"]
context = len(job["prompt"]) + job["count"] + 2 * DRAFTED
common = {"n_ctx": context, "n_batch": min(context, 512), "verbose": False}
common |= {"n_threads": job["threads"], "n_threads_batch": job["threads"]}


class Draft(LlamaDraftModel):
    def __init__(self, path: str) -> None:
        self.model = llama_cpp.Llama(path, use_mmap=False, **common)

    def __call__(self, input_ids: np.ndarray, /, **_: object) -> np.ndarray:
        tokens = self.model.generate(input_ids.tolist(), temp=0.0, repeat_penalty=1.0)
        return np.array(list(itertools.islice(tokens, DRAFTED)), dtype=np.intc)


if "draft" in settings:
    settings |= {"draft_model": Draft(settings.pop("draft")), "logits_all": True}
model = llama_cpp.Llama(job["model"], **common, **settings)
tokens, times = [], [time.perf_counter()]
for token in itertools.islice(model.generate(job["prompt"], temp=0.0, repeat_penalty=1.0), job["count"]):
    tokens.append(token)
    times.append(time.perf_counter())
result = {"token_ids": tokens, "decode_tokens_per_s": (len(tokens) - 1) / (times[-1] - times[1])}
print(json.dumps(result | {"prompt_tokens_per_s": len(job["prompt"]) / (times[1] - times[0])}))
