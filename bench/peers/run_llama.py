"""Greedy decoding with llama.cpp. Reads a job as JSON, and prints the tokens and their speed."""

import json
import sys
import time

import llama_cpp

job = json.load(sys.stdin)
context = len(job["prompt"]) + job["count"] + 1
model = llama_cpp.Llama(
    job["model"],
    n_ctx=context,
    n_batch=min(context, 512),
    n_threads=job["threads"],
    n_threads_batch=job["threads"],
    verbose=False,
    **job["settings"],
)
tokens, times = [], []
for token in model.generate(job["prompt"], temp=0.0, repeat_penalty=1.0):
    tokens.append(token)
    times.append(time.perf_counter())
    if len(tokens) == job["count"]:
        break
print(json.dumps({"token_ids": tokens, "decode_tokens_per_s": (len(times) - 1) / (times[-1] - times[0])}))
